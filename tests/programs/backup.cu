// The macros for programs without MPI, on a grid of three dimensions. The variable STEP changes its
// input; with PLAIN, one output is not from BACKUP_cudaMalloc.
#include <cuda_backup.h>

#include "../../examples/common.h"

__global__ void BACKUP_KERNEL_DEF(count, unsigned *values, unsigned step) {
    BACKUP_CONTINUE();
    __syncthreads();
    if (threadIdx.x == 0) values[blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)] += step;
}

template <int FACTOR> __global__ void BACKUP_KERNEL_DEF(scale, unsigned *values, unsigned *sum) {
    BACKUP_CONTINUE_THREAD();
    if (threadIdx.x == 0) atomicAdd(sum, values[blockIdx.x] *= FACTOR);
}

int main() {
    const int blocks = 5 * 11 * 19;
    unsigned *values, *sum, first;
    CHECK(BACKUP_cudaMalloc((void **)&values, blocks * sizeof *values));
    CHECK(std::getenv("PLAIN") ? cudaMallocManaged(&sum, sizeof *sum) : BACKUP_cudaMallocManaged(&sum, sizeof *sum));
    *sum = 0;
    BACKUP_KERNEL_LAUNCH(count, dim3(5, 11, 19), 1024, 0, 0, values, std::getenv("STEP") ? 2 : 1);
    CHECK(cudaMemcpy(&first, values, sizeof first, cudaMemcpyDeviceToHost));
    BACKUP_KERNEL_LAUNCH_THREAD((scale<3>), blocks, 1024, 0, 0, values, sum);
    std::printf("%u\n", *sum + first);
    CHECK(BACKUP_cudaFree((void **)&values));
    CHECK(BACKUP_cudaFree(sum));
}
