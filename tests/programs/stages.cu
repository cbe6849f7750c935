// Launches of many kinds, none of which may run a block twice or not at all. Later ones depend on what the host
// has read. The argument changes its input.
#include <cooperative_groups.h>

#include "../../examples/common.h"

__device__ unsigned total;

struct Padded {
    char small;
    unsigned *values;
    const void *host;
};

__device__ __noinline__ unsigned place() { return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z); }

__global__ void rotate(Padded padded) {
    __shared__ unsigned near[32];
    unsigned *values = padded.values + place() * 32;
    near[threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = near[(threadIdx.x + 1) % 32] * 3 + blockIdx.y * 5 + blockIdx.z * gridDim.z + padded.small;
    atomicAdd(&total, values[threadIdx.x]);
}

__global__ void share(unsigned *shared, const unsigned *values) {
    shared[blockIdx.x * 1024 + threadIdx.x] += values[blockIdx.x] + total;
}

__global__ void swap(unsigned *values) {
    const unsigned other = values[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    values[blockIdx.x] += other;
}

int main(int argc, char **argv) {
    std::vector<unsigned> seen(3 * 2 * 4 * 32, argc > 1 ? std::atoi(argv[1]) : 1);
    const DeviceArray<unsigned> values(seen);
    unsigned *shared, *device_values = values.data();
    CHECK(cudaMallocManaged(&shared, 6 * 4096));
    cudaStream_t streams[2];
    for (auto &stream : streams) CHECK(cudaStreamCreate(&stream));
    for (int round = 0; round < 2; ++round) {
        rotate<<<dim3(3, 2, 4), 32, 0, streams[round]>>>({char(seen[7]), device_values, &seen});
        CHECK(cudaStreamSynchronize(streams[round]));
        share<<<6, 4, 0, streams[1 - round]>>>(shared, device_values);
        CHECK(cudaDeviceSynchronize());
        shared[1024] += shared[5 * 1024] >> 3;
        void *arguments[] = {&device_values};
        CHECK(cudaLaunchCooperativeKernel(swap, 4, 1, arguments));
        CHECK(cudaMemcpy(shared + 9, device_values, 8, cudaMemcpyDefault));
        seen = values.download();
        unsigned hash = shared[9] + shared[1024];
        for (unsigned value : seen) hash = hash * 31 + value;
        std::printf("%u %u\n", hash, shared[3 * 1024 + 1]);
    }
}
