// The second unit of linked.cu.
#include "linked.h"

__device__ int counter = 7;
__constant__ int table[4] = {10, 20, 30, 40};
static __device__ int offset = 3;
static __device__ __noinline__ int helper(int value) { return value * offset; }
static __global__ void finish(int *data) { data[threadIdx.x] += 1000; }

__device__ int from_other_unit(int value) {
    if (value < 0) printf("a string that is private to this unit\n");
    return helper(twice(value)) + dynamic[31 - value];
}

__device__ int sides_of(const Shape &shape) { return shape.sides(); }

__device__ float other_residue(float a, float b) { return a * a - b; }

#ifdef NESTED
__global__ void nested(int *data) { finish<<<1, 32>>>(data); }
#endif

void launch_other_unit(int *data) {
    reverse<<<1, 32>>>(data);
    finish<<<1, 32>>>(data);
}
