// Moves 16-bit floats as `float4`: in the kernel that computes them, or with "copied" in a later one.
#include <cuda_fp16.h>
#include <string.h>

#include "check.h"

__global__ void square_eight(float4 *data) {
    __align__(16) __half values[8];
    *(float4 *)values = data[threadIdx.x];
    for (__half &value : values) value = __hmul(value, value);
    data[threadIdx.x] = *(float4 *)values;
}

__global__ void square(__half *data) { data[threadIdx.x] = __hmul(data[threadIdx.x], data[threadIdx.x]); }

__global__ void gather(float4 *to, const float4 *from, int count) {
    to[threadIdx.x] = threadIdx.x < count ? from[count - 1 - threadIdx.x] : make_float4(0, 0, 0, 0);
}

int main(int, char **argv) {
    __half host[64];
    float4 *results, *scratch;
    for (__half &value : host) value = 1.5f;
    for (float4 **buffer : {&results, &scratch}) {
        CHECK(cudaMalloc(buffer, sizeof host));
        CHECK(cudaMemcpy(*buffer, host, sizeof host, cudaMemcpyHostToDevice));
    }
    if (strcmp(argv[1], "copied")) {
        square_eight<<<1, 8>>>(results);
    } else {
        square<<<1, 64>>>((__half *)scratch);
        gather<<<1, 8>>>(results, scratch, 8);
    }
    return cudaMemcpy(host, results, sizeof host, cudaMemcpyDeviceToHost);
}
