// Draws as many forms of PTX from nvcc as one small file can. It is compiled, never run.
#include <cassert>
#include <cstdio>

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

struct Node {
    char tag;
    const int *value;
    double weight;
};

struct __attribute__((packed)) Packed {
    char tag;
    const int *value;
};

struct Shape {
    __device__ virtual float area() const = 0;
};

struct Square : Shape {
    float side;
    __device__ float area() const override { return side * side; }
};

__device__ int table[4] = {1, -2, 3, -4};
__device__ Node node = {'a', &table[2], -0.5};
__device__ Packed packed = {'b', &table[1]};
__constant__ float weights[2][2] = {{1.5f, -0.0f}, {1e-40f, 3e38f}};
__managed__ unsigned long long total = ~0ull;

__device__ __noinline__ int fibonacci(int n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}
__device__ __noinline__ int twice(int n) { return 2 * n; }
__device__ __noinline__ Node heavier(Node n) { return {n.tag, n.value, n.weight * 2}; }
__device__ int (*operations[])(int) = {fibonacci, twice};

__global__ void calls(int *out, Node start, Shape **shapes) {
    Square square;
    square.side = out[1];
    shapes[1] = &square;
    assert(out[0] >= 0);
    out[2] = operations[out[0] & 1](*packed.value) + *node.value + shapes[0]->area();
    printf("%d %f\n", out[2], heavier(start).weight);
    free(malloc(out[3]));
    atomicAdd(&total, 1);
}

__global__ void __launch_bounds__(128, 2) arithmetic(float4 *f, double *d, __half2 *h, int *i) {
    extern __shared__ float dynamic[];
    float local[16];
#pragma unroll 1
    for (int k = 0; k < i[0]; ++k) local[i[k] & 15] = dynamic[k] * weights[k & 1][1];
    float4 v = __ldg(f + threadIdx.x);
    switch (i[1]) {
    case 0: v.x = sinf(v.y); break;
    case 1: v.y = __fadd_rz(v.z, local[i[2]]); break;
    case 2: d[0] = pow(d[1], d[2]); break;
    case 3: h[0] = __hfma2(h[1], h[2], h2exp(h[3])); break;
    case 4: v.z = __bfloat162float(__float2bfloat16(v.w)); break;
    case 5: i[3] = __byte_perm(i[4], i[5], 0x3210) + __dp4a(i[6], i[7], 1); break;
    default: __trap();
    }
    __stcg(f, v);
}

__global__ void collectives(int *out, cudaTextureObject_t texture, cudaSurfaceObject_t surface) {
    __shared__ int staged[32];
    __pipeline_memcpy_async(staged + threadIdx.x, out, sizeof(int));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    int same;
    int value = __shfl_down_sync(~0u, staged[0], 1) + __match_all_sync(~0u, out[1], &same);
    value += __syncthreads_count(same) + __ballot_sync(__activemask(), value) + clock64();
    cooperative_groups::this_grid().sync();
    surf2Dwrite(tex2D<float>(texture, value, 0.5f), surface, 0, 0);
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @!p mov.s32 %0, -1; }"
                 : "+r"(value)
                 : "r"(same));
    atomicCAS(out, value, same);
}

__global__ void tensor(const __half *a, const __half *b, float *c) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, __half, row_major> left;
    fragment<matrix_b, 16, 16, 16, __half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0.0f);
    load_matrix_sync(left, a, 16);
    load_matrix_sync(right, b, 16);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(c, sum, 16, mem_row_major);
}

#if __CUDA_ARCH__ >= 900
__global__ void __cluster_dims__(2, 1, 1) clusters(int *out, const __grid_constant__ Node start) {
    __shared__ int mine;
    auto cluster = cooperative_groups::this_cluster();
    mine = __reduce_add_sync(~0u, *start.value);
    cluster.sync();
    *out = *cluster.map_shared_rank(&mine, cluster.block_rank() ^ 1);
}
#endif
