// One rank under FTI, which prints the sum of its counters. With the arguments `context STEPS`, a kernel in a context
// of the program's own is still at work on memory of a pool when that is saved.
#include <dlfcn.h>
#include <fti.h>

#include "../../examples/common.h"

constexpr int BLOCKS = 600;

__global__ void FTI_KERNEL_DEF(count, int *counters) {
    FTI_CONTINUE();
    if (threadIdx.x == 0) counters[blockIdx.x] += 1 + blockIdx.x;
}

__global__ void late(int *counters, unsigned steps) {
    unsigned noise = counters[1];
    while (steps > 0) noise = noise * noise + steps--;
    counters[0] = 7 + (noise == 12345);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (FTI_Init("config.fti", MPI_COMM_WORLD) != FTI_SCES) return 2;
    if (argc > 1) {
        void *context;
        const auto create = (int (*)(void **, unsigned, int))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2");
        CHECK(cudaFree(nullptr));
        if (!create || create(&context, 0, 0) != 0) return 2;
    }
    int *counters;
    CHECK(cudaMallocAsync(&counters, sizeof(int[BLOCKS]), 0));
    CHECK(cudaMemset(counters, 0, sizeof(int[BLOCKS])));
    FTI_Protect(0, counters, BLOCKS, FTI_INTG);
    if (argc > 1) {
        late<<<1, 1>>>(counters, std::atoi(argv[2]));
        if (FTI_Checkpoint(1, 1) != FTI_DONE) return 2;
        CHECK(cudaDeviceSynchronize());
        if (FTI_Recover() != FTI_SCES) return 2;
    } else {
        FTI_Protect_Kernel(1, 0, count, BLOCKS, 1024, 0, 0, counters);
    }
    int seen[BLOCKS], sum = 0;
    CHECK(cudaMemcpy(seen, counters, sizeof seen, cudaMemcpyDeviceToHost));
    for (int counter : seen) sum += counter;
    std::printf("%d\n", sum);
    FTI_Finalize();
    return MPI_Finalize();
}
