// Kernels as programs write them, with NVIDIA's libraries.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

extern "C" __global__ void sort_and_scan(unsigned *data) {
    using Sort = cub::BlockRadixSort<unsigned, 96, 3>;
    using Scan = cub::BlockScan<unsigned, 96>;
    __shared__ Sort::TempStorage for_sort;
    __shared__ Scan::TempStorage for_scan;
    unsigned keys[3];
    for (int i = 0; i < 3; ++i) keys[i] = data[3 * threadIdx.x + i];
    Sort(for_sort).Sort(keys);
    Scan(for_scan).InclusiveSum(keys, keys);
    for (int i = 0; i < 3; ++i) data[3 * threadIdx.x + i] = keys[i];
}

// Three times, each thread takes its tile's sum of the words at the other end of the grid.
extern "C" __global__ void mirror(unsigned *data) {
    const auto grid = cg::this_grid();
    const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    for (int round = 0; round < 3; ++round) {
        const unsigned theirs = data[grid.size() - 1 - grid.thread_rank()];
        grid.sync();
        data[grid.thread_rank()] = cg::reduce(tile, theirs, cg::plus<unsigned>());
        grid.sync();
    }
}

struct Pair {
    double low;
    unsigned char high[5];
};

__device__ __noinline__ unsigned odd(unsigned n, unsigned *steps);
__device__ __noinline__ unsigned even(unsigned n, unsigned *steps) {
    unsigned inner_steps = 1;
    const unsigned answer = n == 0 ? 1 : odd(n - 1, &inner_steps);
    *steps += inner_steps;
    return answer;
}
__device__ __noinline__ unsigned odd(unsigned n, unsigned *steps) {
    const unsigned answer = n == 0 ? 0 : even(n - 1, steps);
    *steps += n;
    return answer;
}

__device__ __noinline__ Pair raised(Pair pair, unsigned at) {
    pair.high[at % 5] += 2;
    return pair;
}
__device__ __noinline__ Pair halved(Pair pair, unsigned) {
    pair.low = __half2float(__hmul(__double2half(pair.low), __float2half(0.5f)));
    return pair;
}
__device__ Pair (*changes[])(Pair, unsigned) = {raised, halved};

extern "C" __global__ void calls(unsigned *out) {
    const unsigned t = threadIdx.x;
    unsigned steps = 0;
    const unsigned is_even = even(t, &steps);
    const Pair pair = changes[is_even](Pair{double(t), {1, 1, 1, 1, 1}}, t);
    out[t] = 10000 * steps + 100 * pair.high[t % 5] + unsigned(pair.low);
}
