// What real programs do that a campaign has to cope with. The first argument chooses the habit.
#include <string.h>
#include <unistd.h>

#include "check.h"

const int N = 256;

__global__ void halve(float *data) { data[blockIdx.x * blockDim.x + threadIdx.x] *= 0.5f; }

__global__ void sum(const float *data, float *total) {
    atomicAdd(total, data[blockIdx.x * blockDim.x + threadIdx.x]);
}

// Each launch overwrites the scratch value, and adds to the count.
__global__ void tick(int *scratch, int *count, int step) {
    scratch[threadIdx.x] = step * 3 + threadIdx.x;
    if (threadIdx.x == 0) *count += 1;
}

struct Record {
    float value;
    int negative, positive;
};

struct Padded {
    char unused;
    double factor;
};

__device__ Record records[32];

__global__ void scale(Padded by) { records[threadIdx.x].value *= (float)by.factor; }

int scale_records() {
    Record host[32];
    for (int i = 0; i < 32; i++) host[i] = {3, -1 - i, 1000 + i};
    CHECK(cudaMemcpyToSymbol(records, host, sizeof host));
    Padded by;
    memset(&by, getpid(), sizeof by);
    by.factor = 2;
    scale<<<1, 32>>>(by);
    return cudaMemcpyFromSymbol(host, records, sizeof host);
}

int main(int argc, char **argv) {
    EXPECT(argc >= 2);
    auto has = [&](const char *habit) { return !strcmp(argv[1], habit); };
    if (has("fails")) return fprintf(stderr, "no input file\n"), 7;
    if (has("records")) return scale_records();
    float host[N], *data;
    CHECK(cudaMalloc(&data, (has("one_buffer") ? 2 : 64) * sizeof host));
    if (has("idle")) return 0;

    float seed = has("unseeded") ? getpid() : 1;
    if (has("stdin")) EXPECT(scanf("%f", &seed) == 1);
    if (has("files")) {
        FILE *input = fopen("../input.txt", "r");
        EXPECT(input && fscanf(input, "%f", &seed) == 1);
    }
    for (int i = 0; i < N; i++) host[i] = seed + 1.0f / (i + 1);
    CHECK(cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice));

    if (has("long")) {
        int *ints = (int *)data, launches = atoi(argv[2]), count;
        CHECK(cudaMemset(ints, 0, sizeof host));
        for (int step = 1; step <= launches; step++) {
            tick<<<1, 32>>>(ints + 1, ints, step);
            if (step % 100 == 0) CHECK(cudaMemcpy(&count, ints, 4, cudaMemcpyDeviceToHost));
        }
        return count == launches ? 0 : 1;
    }
    if (has("atomics")) {
        float total;
        for (int i = 1; i < 63; i++) {
            for (float &value : host) value *= -1.1f;
            CHECK(cudaMemcpy(data + i * N, host, sizeof host, cudaMemcpyHostToDevice));
        }
        CHECK(cudaMemset(data + 63 * N, 0, 4));
        sum<<<63 * N / 32, 32>>>(data, data + 63 * N);
        CHECK(cudaMemcpy(&total, data + 63 * N, 4, cudaMemcpyDeviceToHost));
        return printf("%.1e\n", total), 0;
    }

    if (has("one_buffer")) {
        CHECK(cudaMemset(data + N, 0, sizeof host));
        tick<<<1, 32>>>((int *)data + 1, (int *)data, 1);
        halve<<<1, 32>>>(data + 64);
        for (int i = 0; i < 2; i++) sum<<<1, 32>>>(data + N, data + N + 32);
        return cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost);
    }

    halve<<<N / 64, 64>>>(data);
    if (has("graph")) {
        cudaGraph_t graph;
        cudaGraphExec_t ready;
        CHECK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
        halve<<<N / 64, 64, 0, cudaStreamPerThread>>>(data);
        CHECK(cudaStreamEndCapture(cudaStreamPerThread, &graph));
        CHECK(cudaGraphInstantiate(&ready, graph));
        CHECK(cudaGraphLaunch(ready, 0));
    }
    if (has("silent")) return cudaFree(data);
    CHECK(cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost));
    // These react to the smallest error: `tries_again` runs a launch more, and the other two a launch less.
    bool is_exact = true;
    for (int i = 0; i < N; i++) is_exact &= host[i] == (seed + 1.0f / (i + 1)) * 0.5f;
    if (has("quits") && !is_exact) _exit(0);
    if (has("feedback") || has("quits") || has(is_exact ? "gives_up" : "tries_again")) {
        for (float &value : host) value *= 64;
        CHECK(cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice));
        halve<<<N / 64, 64>>>(data);
        CHECK(cudaMemcpy(host, data, sizeof host, cudaMemcpyDeviceToHost));
    }
    if (has("converges")) {
        // Its last read decides whether there is one more launch.
        float first = host[0];
        halve<<<1, 1>>>(data);
        CHECK(cudaMemcpy(host, data, 4, cudaMemcpyDeviceToHost));
        if (host[0] != first / 2) halve<<<1, 1>>>(data);
    }
    FILE *output = has("files") ? fopen("results/output.txt", "w") : stdout;
    EXPECT(output);
    // Only the first half is put out, and that to the last bit.
    for (int i = 0; i < N / 2; i++) fprintf(output, "%a\n", host[i]);
    if (has("files")) printf("took %d ms\n", getpid());
    return 0;
}
