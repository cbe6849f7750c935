// A shared library with one function, for a Python callable that needs no framework.
#include "check.h"

__global__ void sum_up(const float *values, float *sums) {
    float sum = 0;
    for (int i = 0; i <= threadIdx.x; i++) sum += values[i];
    sums[threadIdx.x] = sum;
}

extern "C" void running_sums(float *values, int count) {
    float *data;
    CHECK(cudaMalloc(&data, 8 * count));
    CHECK(cudaMemcpy(data, values, 4 * count, cudaMemcpyHostToDevice));
    sum_up<<<1, count>>>(data, data + count);
    CHECK(cudaMemcpy(values, data + count, 4 * count, cudaMemcpyDeviceToHost));
    CHECK(cudaFree(data));
}
