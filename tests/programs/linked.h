// What the two units of linked.cu share.
#pragma once
#include "check.h"

extern __device__ int counter;
extern __constant__ int table[4];
extern __managed__ int managed;
extern __shared__ int dynamic[];

// Each unit has a copy of these, and the linker keeps one.
template <class T> __device__ __noinline__ T twice(T value) { return value + value; }
template <class T> __global__ void reverse(T *data) {
    __shared__ T tile[32];
    tile[threadIdx.x] = data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = twice(tile[31 - threadIdx.x]);
}

struct Shape {
    __device__ virtual int sides() const { return 0; }
};

__device__ int from_other_unit(int value);
__device__ int sides_of(const Shape &shape);
__device__ float other_residue(float a, float b);
void launch_other_unit(int *data);
