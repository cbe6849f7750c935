// Experiments that are valid or not, by the first argument. It never looks at CUDA's errors.
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <string>

const int N = 32;

__global__ void divide(float *x, float by) { x[threadIdx.x] = x[threadIdx.x] * by / by + 1; }

__global__ void reverse(const float *from, float *to) { to[threadIdx.x] = from[N - 1 - threadIdx.x]; }

__global__ void add_one(float *sum) { atomicAdd(sum, 1.0f); }

int main(int, char **argv) {
    std::string mode = argv[1];
    int host[N];
    float *x, *y, *z;
    for (float **buffer : {&x, &y, &z}) cudaMalloc(buffer, sizeof host);
    for (int i = 0; i < N; i++) host[i] = mode != "integers" ? 0x40000000 : i % 4 ? -i : i % 8 ? i : INT_MAX;
    cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice);

    if (mode != "integers") divide<<<1, N>>>(x, mode == "nan" ? 0 : 2);
    if (mode == "no_blocks") divide<<<0, N>>>(x, 2);
    if (mode == "too_much_shared") divide<<<1, N, 1 << 20>>>(x, 2);
    if (mode == "cleared") cudaMemset(x, 0, sizeof host);
    if (mode == "atomics_in_results") add_one<<<1, N>>>(x);
    reverse<<<1, N>>>(x, y);
    // The host reads this sum in one copy with the results, which don't depend on it.
    if (mode == "atomics_beside_results") add_one<<<1, N>>>(y);
    // The results reach the host only by way of a copy on the device, if at all.
    if (mode != "unread") cudaMemcpy(z, y, sizeof host, cudaMemcpyDeviceToDevice);
    cudaMemcpy(host, z, sizeof host, cudaMemcpyDeviceToHost);
    for (int i = 0; i < N && mode != "silent"; i++) std::printf("%d\n", host[i]);
    std::puts("done");
}
