// A captured graph between ordinary launches, all of which share a variable.
#include "check.h"

constexpr int N = 256, BYTES = N * sizeof(int);

__device__ int launches;

__global__ void add(int *data, int amount) {
    data[threadIdx.x] += amount;
    if (threadIdx.x == 0) launches++;
}

int main() {
    int *data, *staging, *scratch, count;
    cudaStream_t stream;
    CHECK(cudaMalloc(&data, BYTES));
    CHECK(cudaMallocHost(&staging, BYTES));
    CHECK(cudaStreamCreate(&stream));
    for (int i = 0; i < N; i++) staging[i] = i;
    CHECK(cudaMemcpy(data, staging, BYTES, cudaMemcpyHostToDevice));
    add<<<1, N, 0, stream>>>(data, 1);

    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&scratch, BYTES, stream));
    CHECK(cudaMemcpyAsync(scratch, data, BYTES, cudaMemcpyDeviceToDevice, stream));
    add<<<1, N, 0, stream>>>(scratch, 10);
    CHECK(cudaMemcpyAsync(data, scratch, BYTES, cudaMemcpyDeviceToDevice, stream));
    CHECK(cudaMemcpyAsync(staging, data, BYTES, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaFreeAsync(scratch, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    for (int round = 0; round < 3; round++) CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT(staging[5] == 36);

    add<<<1, N, 0, stream>>>(data, 100);
    CHECK(cudaMemcpy(staging, data, BYTES, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpyFromSymbol(&count, launches, sizeof count));
    for (int i = 0; i < N; i++) EXPECT(staging[i] == i + 131);
    EXPECT(count == 5);
    puts("ok");
}
