// Graphs, captured and built by hand. The arguments name the features to run.
#include "check.h"
#include <initializer_list>
#include <string.h>

constexpr int N = 128, BYTES = N * sizeof(unsigned);
cudaStream_t stream;

__host__ __device__ unsigned mixed(unsigned value, unsigned round) { return value * 1664525 + round; }
__global__ void mix(unsigned *data, unsigned round) { data[threadIdx.x] = mixed(data[threadIdx.x], round); }
__global__ void add(unsigned *to, const unsigned *from) { to[threadIdx.x] += from[threadIdx.x]; }

// A buffer that holds 0, 1, 2 and so on.
unsigned *counting() {
    unsigned values[N], *data;
    for (int i = 0; i < N; i++) values[i] = i;
    CHECK(cudaMalloc(&data, BYTES));
    CHECK(cudaMemcpy(data, values, BYTES, cudaMemcpyHostToDevice));
    return data;
}

template <typename Function> void check(const unsigned *data, Function expected) {
    unsigned found[N];
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaMemcpy(found, data, BYTES, cudaMemcpyDeviceToHost));
    for (unsigned i = 0; i < N; i++) EXPECT(found[i] == expected(i));
}

template <typename Function> cudaGraph_t capture(Function work) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    CHECK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

// The graph is destroyed, since the executable must not need it.
cudaGraphExec_t instantiate(cudaGraph_t graph) {
    cudaGraphExec_t executable;
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphDestroy(graph));
    return executable;
}

// Two streams part and meet again. It has 3 kernels, and is launched 8 times.
void captured() {
    unsigned *data = counting(), *other = counting();
    cudaStream_t side;
    cudaEvent_t parted, met;
    CHECK(cudaStreamCreate(&side));
    CHECK(cudaEventCreate(&parted));
    CHECK(cudaEventCreate(&met));
    const cudaGraphExec_t executable = instantiate(capture([&] {
        CHECK(cudaMemcpyAsync(other, data, BYTES, cudaMemcpyDeviceToDevice, stream));
        CHECK(cudaEventRecord(parted, stream));
        CHECK(cudaStreamWaitEvent(side, parted));
        mix<<<1, N, 0, side>>>(other, 1);
        mix<<<1, N, 0, stream>>>(data, 2);
        CHECK(cudaEventRecord(met, side));
        CHECK(cudaStreamWaitEvent(stream, met));
        add<<<1, N, 0, stream>>>(data, other);
    }));
    check(data, [](unsigned value) { return value; });
    for (int launch = 0; launch < 8; launch++) CHECK(cudaGraphLaunch(executable, stream));
    check(data, [](unsigned value) {
        for (int launch = 0; launch < 8; launch++) value = mixed(value, 1) + mixed(value, 2);
        return value;
    });
    CHECK(cudaGraphExecDestroy(executable));
}

// The parameters of a node that runs `mix`.
struct MixNode : cudaKernelNodeParams {
    unsigned *data, round;
    void *params[2] = {&data, &round};

    MixNode(unsigned *data, unsigned round) : cudaKernelNodeParams{}, data(data), round(round) {
        func = (void *)mix, gridDim = 1, blockDim = N, kernelParams = params;
    }
};

void double_each(void *values) {
    for (int i = 0; i < N; i++) static_cast<unsigned *>(values)[i] *= 2;
}

// Its nodes are added in the reverse of their order, and only the edges say which is first.
void built() {
    unsigned *data = counting(), *staging;
    CHECK(cudaMallocHost(&staging, BYTES));
    cudaGraph_t graph, child = capture([&] { mix<<<1, N, 0, stream>>>(data, 4); });
    CHECK(cudaGraphCreate(&graph, 0));
    const MixNode kernel(data, 3);
    const cudaHostNodeParams host = {double_each, staging};
    const cudaMemsetParams memset = {data, 0, 7, 4, 1, 1};
    cudaGraphNode_t nodes[7];
    CHECK(cudaGraphAddChildGraphNode(&nodes[6], graph, nullptr, 0, child));
    CHECK(cudaGraphAddEmptyNode(&nodes[5], graph, nullptr, 0));
    CHECK(cudaGraphAddMemcpyNode1D(&nodes[4], graph, nullptr, 0, data, staging, BYTES, cudaMemcpyDefault));
    CHECK(cudaGraphAddHostNode(&nodes[3], graph, nullptr, 0, &host));
    CHECK(cudaGraphAddMemcpyNode1D(&nodes[2], graph, nullptr, 0, staging, data, BYTES, cudaMemcpyDefault));
    CHECK(cudaGraphAddKernelNode(&nodes[1], graph, nullptr, 0, &kernel));
    CHECK(cudaGraphAddMemsetNode(&nodes[0], graph, nullptr, 0, &memset));
    CHECK(cudaGraphAddDependencies(graph, nodes, nodes + 1, nullptr, 6));
    CHECK(cudaGraphDestroy(child));
    const cudaGraphExec_t executable = instantiate(graph);
    for (int launch = 0; launch < 3; launch++) CHECK(cudaGraphLaunch(executable, stream));
    check(data, [](unsigned index) {
        unsigned value = index;
        for (int launch = 0; launch < 3; launch++) value = mixed(2 * mixed(index ? value : 7, 3), 4);
        return value;
    });
}

// An executable changes through a node, through a whole graph, and by turning a node off. A change to
// the graph alone leaves it as it is.
void updated() {
    unsigned *data = counting();
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    cudaGraphExecUpdateResultInfo result;
    const MixNode first(data, 1), second(data, 2), third(data, 3);
    const auto launch_thrice = [&] {
        for (int launch = 0; launch < 3; launch++) CHECK(cudaGraphLaunch(executable, stream));
    };
    CHECK(cudaGraphCreate(&graph, 0));
    CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &first));
    CHECK(cudaGraphInstantiate(&executable, graph));
    CHECK(cudaGraphKernelNodeSetParams(node, &third));
    launch_thrice();
    CHECK(cudaGraphExecKernelNodeSetParams(executable, node, &second));
    launch_thrice();
    CHECK(cudaGraphExecUpdate(executable, capture([&] { mix<<<1, N, 0, stream>>>(data, 4); }), &result));
    launch_thrice();
    CHECK(cudaGraphNodeSetEnabled(executable, node, 0));
    launch_thrice();
    const cudaGraph_t longer = capture([&] {
        for (unsigned round : {5, 6}) mix<<<1, N, 0, stream>>>(data, round);
    });
    EXPECT(cudaGraphExecUpdate(executable, longer, &result) == cudaErrorGraphExecUpdateFailure);
    EXPECT(result.result == cudaGraphExecUpdateErrorTopologyChanged);
    cudaGetLastError();
    check(data, [](unsigned value) {
        for (unsigned round : {1, 1, 1, 2, 2, 2, 4, 4, 4}) value = mixed(value, round);
        return value;
    });
}

// The graph allocates and frees memory.
void memory() {
    unsigned *data = counting(), *scratch;
    const cudaGraphExec_t executable = instantiate(capture([&] {
        CHECK(cudaMallocAsync(&scratch, BYTES, stream));
        CHECK(cudaMemsetAsync(scratch, 0, BYTES, stream));
        mix<<<1, N, 0, stream>>>(scratch, 10);
        add<<<1, N, 0, stream>>>(data, scratch);
        CHECK(cudaFreeAsync(scratch, stream));
    }));
    for (int launch = 0; launch < 4; launch++) CHECK(cudaGraphLaunch(executable, stream));
    check(data, [](unsigned value) { return value + 40; });
}

int main(int count, char **names) {
#define FEATURE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)();
    } features[] = {FEATURE(captured), FEATURE(built), FEATURE(updated), FEATURE(memory)};
    CHECK(cudaStreamCreate(&stream));
    for (int i = 1; i < count; i++) {
        int found = 0;
        for (const auto &feature : features)
            if (strcmp(names[i], feature.name) == 0) found++, feature.run();
        EXPECT(found == 1);
    }
    puts("ok");
}
