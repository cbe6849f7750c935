// Kernels of other_module.cu write this module's variable, whose address the host never asks for.
#include "check.h"

__device__ int total;
__global__ void publish(int **slot) { *slot = &total; }

void add_twice(int **slot, int *end, int amount);

int main() {
    int **slot, *address, found;
    CHECK(cudaMalloc(&slot, sizeof *slot));
    publish<<<1, 1>>>(slot);
    CHECK(cudaMemcpy(&address, slot, sizeof address, cudaMemcpyDeviceToHost));
    for (int amount = 0; amount < 4; amount++) {
        add_twice(slot, address + 1, amount);
        CHECK(cudaMemcpyFromSymbol(&found, total, sizeof found));
        EXPECT(found == amount * (amount + 1));
    }
    puts("ok");
}
