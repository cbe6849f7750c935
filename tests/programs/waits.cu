// A kernel waits for a later one on another stream. So that it can't hang a GPU, it gives up after 3 s.
#include "check.h"

__device__ unsigned long long now() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

__global__ void consume(volatile int *flag, int *seen) {
    for (const auto start = now(); *flag == 0 && now() - start < 3'000'000'000;) {}
    *seen = *flag;
}

__global__ void produce(volatile int *flag) { *flag = 1; }

int main() {
    int *words, seen;
    cudaStream_t streams[2];
    CHECK(cudaMalloc(&words, 8));
    CHECK(cudaMemset(words, 0, 8));
    for (cudaStream_t &stream : streams) CHECK(cudaStreamCreate(&stream));
    produce<<<1, 1>>>(words + 1);
    consume<<<1, 1, 0, streams[0]>>>(words, words + 1);
    produce<<<1, 1, 0, streams[1]>>>(words);
    CHECK(cudaMemcpy(&seen, words + 1, 4, cudaMemcpyDeviceToHost));
    EXPECT(seen == 1);
    puts("ok");
}
