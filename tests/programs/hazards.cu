// Everything that a fault can turn into a hung or faulted card, in kernels that are right without
// one. The argument chooses the kernels: waits, pointers or blocks.
#include <assert.h>
#include <string.h>

#include <cooperative_groups.h>

#include "check.h"

namespace cg = cooperative_groups;

// A faulty trip count sends one lane to the barrier while the others wait for it in a shuffle.
__global__ void shuffles_and_barriers(int *data, int rounds) {
    __shared__ int sums[4];
    int value = data[threadIdx.x];
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
#pragma unroll 1
        for (int step = warpSize / 2; step > 0; step /= 2)
            value += __shfl_xor_sync(~0u, value, step) & 7;
        if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
        value += __syncthreads_count(value & 1);
        value += sums[(threadIdx.x / 32 + 1) % 3];
        value += __syncthreads_or(value == 5) + __syncthreads_and(value != 5);
        __syncthreads();
    }
    data[threadIdx.x] = value;
}

// Masks that are computed, lanes that have left, and partners at different instructions.
__global__ void partial_warps(int *data, int n) {
    if (threadIdx.x >= n) return;
    int value = data[threadIdx.x];
    value += __popc(__ballot_sync(~0u, value & 1));
    unsigned quarter = 0xffu << (threadIdx.x & 24);
    value += __shfl_sync(quarter, value, 0, 8);
    if (threadIdx.x & 1) {
        data[threadIdx.x] = value * 3;
        __syncwarp(quarter);
    } else {
        __syncwarp(quarter);
        data[threadIdx.x] = value + data[threadIdx.x + 1];
    }
}

__global__ void producer_and_consumer(int *data, int rounds, int pair) {
    __shared__ int slot[32];
    for (int round = 0; round < rounds; round++) {
        if (threadIdx.x < 32) {
            slot[threadIdx.x] = data[threadIdx.x] + round;
            asm volatile("bar.arrive 1, %0;" ::"r"(pair) : "memory");
            asm volatile("bar.sync %0, 64;" ::"r"(pair / 32) : "memory");
        } else {
            asm volatile("bar.sync 1, %0;" ::"r"(pair) : "memory");
            data[threadIdx.x] += slot[threadIdx.x - 32];
            asm volatile("bar.arrive %0, 64;" ::"r"(pair / 32) : "memory");
        }
    }
    asm volatile("bar.sync 3;" ::: "memory");
}

struct Table {
    int entries[12];
};

__constant__ int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};

__device__ __noinline__ void bump(int *anywhere, int by) { *anywhere += by; }

__device__ __noinline__ int descend(int depth, int *total) {
    int frame[2] = {depth, 1};
    if (depth > 0) frame[1] = descend(depth - 1, &frame[0]);
    *total += frame[0];
    return frame[1] * 3;
}

__device__ int twice(int x) { return 2 * x; }
__device__ int square(int x) { return x * x; }
__device__ int (*operations[2])(int) = {twice, square};

// Every state space, through one pointer; recursion; a call through a table; printf and assert.
__global__ void pointers(int *data, Table table) {
    __shared__ int shared[32];
    int local[8];
    int lane = threadIdx.x;
    for (int i = 0; i < 8; i++) local[i] = table.entries[(lane + i) % 12] * primes[(lane + i) % 8];
    shared[lane] = lane;
    bump(lane % 3 == 0 ? &shared[lane] : lane % 3 == 1 ? &local[lane % 8] : &data[lane], 5);
    int total = 0;
    int value = descend(lane % 5, &total) + operations[lane % 2](local[data[lane] & 7]);
    assert(total >= 0);
    data[lane] += value + total + shared[lane];
    if (lane == 3) printf("lane %d has %s%ld and %.1f\n", lane, "value ", (long)value, total * 0.5);
}

// Each block waits for the one before it.
__global__ void relay(int *data, volatile int *turn) {
    if (threadIdx.x == 0)
        while (*turn != blockIdx.x) {}
    __syncthreads();
    ((volatile int *)data)[threadIdx.x] = ((volatile int *)data)[threadIdx.x] * 3 + blockIdx.x;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) *turn = blockIdx.x + 1;
}

__global__ void whole_grid(int *data) {
    cg::grid_group grid = cg::this_grid();
    int other = data[grid.size() - 1 - grid.thread_rank()];
    grid.sync();
    data[grid.thread_rank()] = other + 1;
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    int host[128], *data, *turn;
    for (int i = 0; i < 128; i++) host[i] = i * 7 % 23;
    CHECK(cudaMalloc(&data, sizeof host));
    CHECK(cudaMalloc(&turn, sizeof(int)));
    CHECK(cudaMemset(turn, 0, sizeof(int)));
    CHECK(cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice));
    if (!strcmp(argv[1], "waits")) {
        shuffles_and_barriers<<<1, 96>>>(data, 2);
        partial_warps<<<1, 80>>>(data, 72);
        producer_and_consumer<<<1, 64>>>(data, 3, 64);
    } else if (!strcmp(argv[1], "pointers")) {
        pointers<<<1, 32>>>(data, Table{{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}});
    } else {
        void *arguments[] = {&data};
        relay<<<3, 32>>>(data, turn);
        CHECK(cudaLaunchCooperativeKernel((void *)whole_grid, 4, 32, arguments));
    }
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost));
    unsigned sum = 0;
    for (int value : host) sum = sum * 31 + value;
    printf("checksum %08x\nok\n", sum);
}
