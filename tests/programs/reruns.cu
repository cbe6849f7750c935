// Programs that give a wrong result if a failed launch is run again carelessly. The argument chooses one.
#include <string.h>

#include "../../examples/common.h"

constexpr int N = 128;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void mix(const unsigned *from, unsigned *to) { to[thread()] = from[thread()] * 5 + from[(thread() + 1) % N]; }

// A wrong input makes it write where a right one doesn't.
__global__ void mark(const unsigned *from, unsigned *marks) {
    if (from[thread()] % 3 == 0) marks[thread()] = 1;
}

__global__ void accumulate(const unsigned *from, unsigned *sums) { sums[thread()] = sums[thread()] * 3 + from[thread()]; }

// The same as `mark`, with an input that comes from another thread of the block.
__global__ void mark_by_neighbour(const unsigned *from, unsigned *marks) {
    __shared__ unsigned values[64];
    values[threadIdx.x] = from[thread()] * 7 + 1;
    __syncthreads();
    const unsigned value = values[63 - threadIdx.x];
    if ((value + __shfl_xor_sync(~0u, value, 1)) % 3 == 0) marks[thread()] = 1;
}

__global__ void count(const unsigned *from, unsigned *bins) { atomicAdd(&bins[from[thread()] % N], 1); }

__noinline__ __device__ unsigned scramble(unsigned value, unsigned *also) { return (*also += value) * 9; }
__global__ void call(unsigned *values, unsigned *sums) { values[thread()] = scramble(values[thread()], sums + thread()); }

// Only the high word is stored, so an error in the low ones shows only through the carries.
__global__ void carry(const unsigned *from, unsigned *to) {
    const unsigned a = from[thread()], b = from[N - 1 - thread()];
    unsigned high;
    asm("{ .reg .b32 low; add.cc.u32 low, %1, %2; addc.cc.u32 low, %2, -1; addc.u32 %0, %1, 0; }" : "=r"(high) : "r"(a), "r"(b));
    to[thread()] = high;
}

// It reads back what it has stored, until that is small.
__noinline__ __device__ void halve(unsigned *value) { *value >>= 4; }
__global__ void shrink(unsigned *values) {
    while (values[thread()] > 999) halve(values + thread());
}

__global__ void predicated(const unsigned *from, unsigned *to) {
    asm("{ .reg .pred odd; setp.ne.u32 odd, %0, 0; @odd st.u32 [%1], 7; }" ::"r"(from[thread()] & 1), "l"(to + thread()) : "memory");
}

// These three reach a buffer through a pointer into its neighbour. Running them twice gives no third result.
__global__ void take(unsigned *before, unsigned *to) { to[thread()] = before[thread() + 1], before[thread() + 1] = 0; }
__global__ void fill(unsigned *end) { end[-1 - thread()] = 5; }
__global__ void saturate(const unsigned *end, unsigned *to) { to[thread()] = end[thread() - N] >> 20; }

// It changes its input through its output's pointer.
__global__ void stray(const unsigned *from, unsigned *to, long offset) {
    to[thread()] = from[thread()];
    to[offset + thread()] = from[thread()] + 1;
}

int main(int, char **words) {
    std::vector<unsigned> start(N);
    for (int at = 0; at < N; at++) start[at] = at * 2654435761u;
    DeviceArray<unsigned> first(start), second(start), third(std::vector<unsigned>(N, 0));
    unsigned *a = first.data(), *b = second.data(), *c = third.data();
    const auto is = [&](const char *name) { return !strcmp(words[1], name); };
    for (int round = 0; round < 3; round++) {
        if (is("chain")) mix<<<2, 64>>>(a, b), mark<<<2, 64>>>(b, c), mix<<<2, 64>>>(b, a);
        if (is("in_place")) mix<<<2, 64>>>(a, b), accumulate<<<2, 64>>>(b, a), accumulate<<<2, 64>>>(a, c);
        if (is("neighbour")) mark_by_neighbour<<<2, 64>>>(a, c);
        if (is("count")) count<<<2, 64>>>(a, c), cudaMemset(a, round, N), mix<<<2, 64>>>(c, b);
        if (is("call")) call<<<2, 64>>>(a, c);
        if (is("carry")) carry<<<2, 64>>>(a, b);
        if (is("shrink")) mix<<<2, 64>>>(b, a), shrink<<<2, 64>>>(a);
        if (is("predicated")) predicated<<<2, 64>>>(a, b);
        if (is("take") && round == 0) take<<<2, 64>>>(b - 1, c);
        if (is("fill")) accumulate<<<2, 64>>>(a, b), fill<<<2, 64>>>(a + N), accumulate<<<2, 64>>>(a, b);
        if (is("saturate") && round == 0) saturate<<<2, 64>>>(a + N, a);
        if (is("stray")) stray<<<2, 64>>>(a, b, a - b);
    }
    unsigned hash = 0;
    for (auto *array : {&first, &second, &third})
        for (unsigned value : array->download()) hash = hash * 31 + value;
    printf("%x\n", hash);
}
