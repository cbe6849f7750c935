// For clang with none of NVIDIA's headers. It is compiled, never run.
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))

struct Pair {
    short key;
    double value;
};

__device__ long long counter = -1;
__device__ long long *pointer = &counter;
__constant__ float scale[3] = {0.5f, -2.0f, 1e10f};

__device__ __attribute__((noinline)) Pair swap(Pair p) { return {(short)p.value, (double)p.key}; }
__device__ __attribute__((noinline)) int depth(int n) { return n > 0 ? depth(n / 2) ^ n : 0; }
__device__ int negate(int n) { return -n; }
__device__ int (*steps[])(int) = {depth, negate};

__global__ void reverse(float *data, Pair *pairs, int *cases, int n) {
    __shared__ float tile[64];
    int i = __nvvm_read_ptx_sreg_tid_x();
    tile[i] = data[i] * scale[n % 3];
    __syncthreads();
    data[i] = __nvvm_shfl_sync_bfly_f32(~0u, tile[63 - i], 1, 31);
    pairs[i] = swap(pairs[n]);
    switch (cases[i]) {
    case 0: cases[1] = steps[n & 1](n); break;
    case 1: data[2] = __builtin_sqrtf(data[3]); break;
    case 2: __atomic_fetch_add(pointer, 1, __ATOMIC_RELAXED); break;
    case 3: cases[4] = __builtin_popcount(n); break;
    case 4: pairs[5].value /= n; break;
    default: __builtin_trap();
    }
}
