// Prints what a kernel has gathered. The argument says what it does about CUDA's errors:
//
//   ignores  nothing
//   launch   exits 1 if the launch itself has failed, which says nothing about the kernel
//   exits    exits 1 if the copy has failed
//   aborts   aborts then
//   repairs  computes the result on the host then
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const int N = 64;

__global__ void gather(const int *table, const int *index, int *out) {
    out[threadIdx.x] = table[index[threadIdx.x]];
}

int main(int, char **argv) {
    auto has = [&](const char *habit) { return !strcmp(argv[1], habit); };
    int index[N], out[N] = {}, *device;
    for (int i = 0; i < N; i++) index[i] = N - 1 - i;
    cudaMalloc(&device, 2 * sizeof index);
    cudaMemcpy(device, index, sizeof index, cudaMemcpyHostToDevice);
    for (int round = 0; round < 2; round++) {
        gather<<<1, N>>>(device, device, device + N);
        if (has("launch") && cudaGetLastError() != cudaSuccess) return 1;
    }
    cudaError_t error = cudaMemcpy(out, device + N, sizeof out, cudaMemcpyDeviceToHost);
    // The error stays, as CUDA's does.
    if (error == cudaErrorIllegalAddress && cudaDeviceSynchronize() == error) {
        if (has("exits")) return 1;
        if (has("aborts")) abort();
        for (int i = 0; has("repairs") && i < N; i++) out[i] = index[index[i]];
    }
    for (int value : out) printf("%d\n", value);
}
