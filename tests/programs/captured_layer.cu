// One layer runs at once, and the next goes into a graph. Both name their outputs.
#include "../../examples/common.h"
#include <nvtx3/nvToolsExt.h>

__global__ void twice(const float *in, float *out) { out[threadIdx.x] = 2 * in[threadIdx.x]; }

void layer(const char *name, const float *in, float *out, cudaStream_t stream) {
    char mark[100];
    snprintf(mark, sizeof mark, "warpguard output %p f32 32 %s", out, name);
    nvtxRangePushA(name);
    twice<<<1, 32, 0, stream>>>(in, out);
    nvtxMarkA(mark);
    nvtxRangePop();
}

int main() {
    DeviceArray<float> a(Random(1).uniform(32, 1, 2)), b(32);
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamCreate(&stream));
    layer("first", a.data(), b.data(), stream);
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    layer("second", b.data(), a.data(), stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaStreamSynchronize(stream));
    a.download();
}
