// Each of 12 blocks prints its number.
#include "check.h"

__global__ void report(int *marks) {
    marks[blockIdx.x] = 1;
    printf("block %d\n", blockIdx.x);
}

int main() {
    int *marks;
    CHECK(cudaMalloc(&marks, 12 * sizeof(int)));
    report<<<12, 1>>>(marks);
    CHECK(cudaDeviceSynchronize());
}
