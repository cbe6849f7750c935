// A classifier of 8 samples, which names its layers and buffers through NVTX. The arguments add
// features to it. With `hooks`, it uses no device: for each line BUFFER INDEX BITS of its input, it flips
// those bits in the host's own version of the network, and prints the outcome.
#include "check.h"
#include <algorithm>
#include <math.h>
#include <nvtx3/nvToolsExt.h>
#include <set>
#include <string.h>
#include <string>
#include <vector>

constexpr int SAMPLES = 8, WIDTH = 16, CLASSES = 5, BLOCKS = 5;
using Values = std::vector<float>;
std::set<std::string> features;
bool has(const char *feature) { return features.count(feature); }

__host__ __device__ float dot(const float *in, const float *weights) {
    float sum = 0;
    for (int i = 0; i < WIDTH; i++) sum = fmaf(in[i], weights[i], sum);
    return sum;
}

#define SAMPLE(array) (array + blockIdx.x * WIDTH)

__global__ void dense(const float *in, const float *weights, float *out) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = dot(SAMPLE(in), weights + threadIdx.x * WIDTH);
}

__global__ void relu(float *data) {
    float &value = SAMPLE(data)[threadIdx.x];
    value = value > 0 ? value : 0;
}

// Each sample depends on the next.
__global__ void blend(const float *in, float *out) {
    SAMPLE(out)[threadIdx.x] = SAMPLE(in)[threadIdx.x] + in[(blockIdx.x + 1) % SAMPLES * WIDTH + threadIdx.x] / 4;
}

// The samples depend on each other only once a value is huge.
__global__ void rescale(const float *in, float *out) {
    float scale = 1;
    for (int i = 0; i < SAMPLES * WIDTH; i++) scale = in[i] > 1e6f ? -1 : scale;
    SAMPLE(out)[threadIdx.x] = SAMPLE(in)[threadIdx.x] * scale;
}

// Two samples depend on each other, but only while the largest value lies in a narrow range.
__global__ void pairs(const float *in, float *out) {
    float largest = 0;
    for (int i = 0; i < WIDTH; i++) largest = fmaxf(largest, in[(blockIdx.x ^ 1) * WIDTH + i]);
    SAMPLE(out)[threadIdx.x] = largest > 30 && largest < 1e12f ? 0 : SAMPLE(in)[threadIdx.x];
}

__global__ void copy_through(float *const *in, float *out) { SAMPLE(out)[threadIdx.x] = SAMPLE(*in)[threadIdx.x]; }

__global__ void choose(int *order) { SAMPLE(order)[threadIdx.x] = WIDTH - 1 - threadIdx.x; }

__global__ void gather(const float *in, const int *order, float *out) {
    SAMPLE(out)[threadIdx.x] = SAMPLE(in)[SAMPLE(order)[threadIdx.x]];
}

// A huge value makes it use an address that isn't there, or wait for ever.
__global__ void fragile(const float *in, volatile float *out, bool waits) {
    const float value = SAMPLE(in)[threadIdx.x];
    while (waits && value > 1e6f && out[0] != -123) {}
    SAMPLE(out)[value > 1e6f ? 1ll << 44 : threadIdx.x] = value;
}

#ifdef VARIABLES
__device__ float largest[SAMPLES];
__global__ void remember(const float *in) { largest[blockIdx.x] = fmaxf(largest[blockIdx.x], *SAMPLE(in)); }
__global__ void recall(float *data) { *SAMPLE(data) += largest[blockIdx.x]; }
#endif

// It is in another module, which keeps its PTX where this one's is hidden.
void scale_with_ptx(float *data, int *order);

Values random_values(int count, unsigned seed) {
    Values values;
    while (count--) values.push_back((int)((seed = seed * 1664525 + 1013904223) >> 20) / 2400.f - 0.8f);
    return values;
}

void name(const char *kind, const void *data, const char *type, int rows, int columns, const std::string &name) {
    char text[200];
    snprintf(text, sizeof text, "warpguard %s %p %s %dx%d %s", kind, data, type, rows, columns, name.c_str());
    if (!has("unnamed")) nvtxMarkA(text);
}

float *upload(const Values &values, const std::string &buffer = "") {
    float *data;
    CHECK(cudaMalloc(&data, 4 * values.size()));
    CHECK(cudaMemcpy(data, values.data(), 4 * values.size(), cudaMemcpyHostToDevice));
    if (!buffer.empty()) name("buffer", data, "f32", values.size() / WIDTH, WIDTH, buffer);
    return data;
}

std::string layer(const char *kind, int block) { return kind + std::to_string(block); }
Values weights_of(int block) { return random_values((block == BLOCKS ? CLASSES : WIDTH) * WIDTH, block + 2); }

void run_on_device() {
    float *weights[BLOCKS + 1], *images = upload(random_values(SAMPLES * WIDTH, 1), "images");
    for (int block = 0; block <= BLOCKS; block++) weights[block] = upload(weights_of(block), layer("dense", block) + ".weight");
    const Values zeros(SAMPLES * WIDTH);
    float *now = images, *next = upload(zeros), *spare = upload(zeros), *scores = upload(Values(SAMPLES * CLASSES));
    int *order = (int *)upload(zeros);
    float **table = (float **)upload(zeros);
    // Runs one launch as a layer. It must write `next`, or `now` if it works in place.
    const auto step = [&](const std::string &layer, bool is_in_place, auto launch) {
        nvtxRangePushA(layer.c_str());
        launch();
        if (!is_in_place) std::swap(now, next);
        if (next == images) next = spare;
        name("output", now, "f32", SAMPLES, WIDTH, layer + ":out");
        nvtxRangePop();
    };
    if (has("warm")) dense<<<SAMPLES, WIDTH>>>(now, weights[0], next);
    nvtxMarkA("warpguard start");
    for (int block = 0; block < BLOCKS; block++) {
        nvtxRangePushA(layer("block", block).c_str());
        step(layer("dense", block), false, [&] {
            for (int turn = has("repeated") ? 0 : 9; turn < 10; turn++) dense<<<SAMPLES, WIDTH>>>(now, weights[block], next);
        });
        step(layer("relu", block), true, [&] { relu<<<SAMPLES, WIDTH>>>(now); });
        nvtxRangePop();
#ifdef VARIABLES
        if (block == 1) remember<<<SAMPLES, 1>>>(now);
        if (block == 4) step("recall", true, [&] { recall<<<SAMPLES, 1>>>(now); });
#endif
        if (block != 2) continue;
        if (has("ptx")) step("scale", true, [&] { scale_with_ptx(now, order); });
        if (has("blend")) step("blend", false, [&] { blend<<<SAMPLES, WIDTH>>>(now, next); });
        if (has("rescale")) step("rescale", false, [&] { rescale<<<SAMPLES, WIDTH>>>(now, next); });
        if (has("pairs")) step("pairs", false, [&] { pairs<<<SAMPLES, WIDTH>>>(now, next); });
        if (has("table")) CHECK(cudaMemcpy(table, &now, sizeof now, cudaMemcpyHostToDevice));
        if (has("table")) step("table", false, [&] { copy_through<<<SAMPLES, WIDTH>>>(table, next); });
        if (has("indices")) choose<<<SAMPLES, WIDTH>>>(order), name("output", order, "i32", SAMPLES, WIDTH, "order");
        if (has("indices") || has("ptx")) step("gather", false, [&] { gather<<<SAMPLES, WIDTH>>>(now, order, next); });
        if (has("crash") || has("hang")) step("fragile", false, [&] { fragile<<<SAMPLES, WIDTH>>>(now, next, has("hang")); });
    }
    nvtxRangePushA("classifier");
    dense<<<SAMPLES, CLASSES>>>(now, weights[BLOCKS], scores);
    name("output", scores, "f32", SAMPLES, CLASSES, "classifier:out");
    nvtxRangePop();
    float found[SAMPLES][CLASSES];
    name("buffer", scores, "f32", SAMPLES, CLASSES, "scores");
    CHECK(cudaMemcpy(found, scores, sizeof found, cudaMemcpyDeviceToHost));
    for (float *row : found) printf("%td\n", std::max_element(row, row + CLASSES) - row);
}

Values run_on_host(const std::string &buffer, int index, unsigned bits) {
    const auto hook = [&](const std::string &name, Values values) {
        unsigned word;
        if (name == buffer) memcpy(&word, &values[index], 4), word ^= bits, memcpy(&values[index], &word, 4);
        return values;
    };
    Values now = hook("images", random_values(SAMPLES * WIDTH, 1));
    for (int block = 0;; block++) {
        const Values weights = hook(layer("dense", block) + ".weight", weights_of(block));
        Values next;
        for (int sample = 0; sample < SAMPLES; sample++)
            for (size_t row = 0; row < weights.size(); row += WIDTH) next.push_back(dot(&now[sample * WIDTH], &weights[row]));
        if (block == BLOCKS) return hook("classifier:out", next);
        now = hook(layer("dense", block) + ":out", next);
        for (float &value : now) value = value > 0 ? value : 0;
        now = hook(layer("relu", block) + ":out", now);
    }
}

void judge_hooks() {
    const Values right = run_on_host("", 0, 0);
    char buffer[100];
    for (unsigned index, bits; scanf("%99s %u %u", buffer, &index, &bits) == 3;) {
        const Values found = run_on_host(buffer, index, bits);
        int wrong = 0;
        for (int at = 0; at < SAMPLES * CLASSES; at += CLASSES) {
            const auto best = [&](const Values &all) { return std::max_element(&all[at], &all[at] + CLASSES) - &all[at]; };
            wrong += best(found) != best(right) || std::any_of(&found[at], &found[at] + CLASSES, [](float x) { return x != x; });
        }
        printf("%s %d\n", wrong ? "sdc" : memcmp(found.data(), right.data(), 4 * right.size()) ? "tolerable" : "masked", wrong);
    }
}

int main(int count, char **names) {
    features.insert(names + 1, names + count);
    if (has("bad_mark")) nvtxMarkA("warpguard buffer 0x10 f32 many weights");
    has("hooks") ? judge_hooks() : run_on_device();
}
