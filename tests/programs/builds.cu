// Prints what its build decides: whether products are fused into sums, and which body a kernel has.
#include <cstdio>
#include <cuda_fp16.h>

// (1 + e)² - (1 + 2e) is e² if the two steps are fused, and 0 if the product is rounded first.
template <typename T> __global__ void residue(T *v) { v[2] = v[0] * v[0] + v[1]; }

__global__ void architecture(int *out) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
    *out = 901;
#elif defined(__CUDA_ARCH__)
    *out = __CUDA_ARCH__;
#endif
}

template <typename T> const char *fusing(float e) {
    T host[3] = {1 + e, -(1 + 2 * e), 1.0f}, *device;
    cudaMalloc(&device, sizeof host);
    cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);
    residue<<<1, 1>>>(device);
    cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost);
    return float(host[2]) == 0 ? "rounded" : float(host[2]) == e * e ? "fused" : "wrong";
}

int main() {
    int *device, host = 0;
    cudaMalloc(&device, sizeof host);
    architecture<<<1, 1>>>(device);
    cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost);
    const char *of_half = fusing<__half>(0x1p-10f);
    printf("%d %s %s\n", host, of_half, fusing<float>(0x1p-20f));
}
