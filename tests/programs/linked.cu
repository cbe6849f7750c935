// A program for `-rdc=true`. Its second unit is linked_other.cu.
#include "linked.h"

__managed__ int managed = 5;
// The other unit has these three names too.
static __device__ int offset = 100;
static __device__ __noinline__ int helper(int value) { return value + offset; }
static __global__ void finish(int *data) { data[threadIdx.x] += 1; }

struct Square : Shape {
    __device__ int sides() const override { return 4; }
};

__global__ void combine(int *data, float a, float b) {
    int at = threadIdx.x;
    dynamic[at] = at;
    __syncthreads();
    data[at] = helper(at) + from_other_unit(at) + table[at % 4] + sides_of(Square()) + twice(managed);
    atomicAdd(&counter, 1);
    if (at == 0) printf("%s\n", other_residue(a, b) == 0 ? "rounded" : "fused");
}

int main() {
    int *data, values[32], count, new_offset = 200;
    CHECK(cudaMalloc(&data, sizeof values));
    CHECK(cudaMemcpyToSymbol(offset, &new_offset, sizeof(int)));
    managed = 6;
    // The product of the first with itself is the second, once it is rounded.
    combine<<<1, 32, sizeof values>>>(data, 1 + 0x1p-20f, 1 + 0x1p-19f);
    reverse<<<1, 32>>>(data);
    finish<<<1, 32>>>(data);
    launch_other_unit(data);
    CHECK(cudaMemcpy(values, data, sizeof values, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpyFromSymbol(&count, counter, sizeof count));
    for (int at = 0; at < 32; at++) {
        int combined = (at + 200) + (3 * 2 * at + 31 - at) + 10 * (at % 4 + 1) + 4 + 12;
        EXPECT(values[at] == 2 * (2 * combined + 1) + 1000);
    }
    EXPECT(count == 39);
    puts("ok");
}
