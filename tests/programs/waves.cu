// Two launches of many waves of uneven blocks, which count how often they run. The argument is the grid's depth.
#include "../../examples/common.h"

constexpr unsigned WIDTH = 7, HEIGHT = 5, THREADS = 256;

__global__ void count(unsigned *runs, unsigned steps) {
    __shared__ unsigned noise[THREADS];
    const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    unsigned value = threadIdx.x;
    for (unsigned step = steps * (1 + block % 3); step > 0; --step) value = value * value + step;
    noise[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
        // The second launch must not begin before the first has ended.
        runs[2 * block] += 1 + runs[2 * block] * 9;
        runs[2 * block + 1] = noise[THREADS - 1];
    }
}

int main(int argc, char **argv) {
    const unsigned depth = size_argument(argc, argv, "the depth of the grid", 8, 1, 65535);
    DeviceArray<unsigned> runs(std::vector<unsigned>(2 * WIDTH * HEIGHT * depth));
    for (int launch = 0; launch < 2; ++launch) count<<<dim3(WIDTH, HEIGHT, depth), THREADS>>>(runs.data(), 100 + depth / 2);
    CHECK(cudaGetLastError());
    const auto seen = runs.download();
    for (size_t block = 0; block < seen.size() / 2; ++block) {
        if (seen[2 * block] != 11) return std::printf("block %zu has %u\n", block, seen[2 * block]), 1;
    }
    std::puts("each block ran once");
}
