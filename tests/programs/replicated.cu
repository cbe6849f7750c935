// What goes wrong when a kernel is simply run twice. The arguments choose the features, and each
// checks itself against the host.
#include <string.h>

#include <vector>

#include "check.h"

template <typename T> T *upload(const std::vector<T> &values) {
    T *device;
    CHECK(cudaMalloc(&device, values.size() * sizeof(T)));
    CHECK(cudaMemcpy(device, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return device;
}

template <typename T> std::vector<T> download(const T *device, size_t count) {
    CHECK(cudaGetLastError());
    std::vector<T> values(count);
    CHECK(cudaMemcpy(values.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
}

std::vector<int> ramp(int count) {
    std::vector<int> values(count);
    for (int i = 0; i < count; ++i) values[i] = i * 7 % 101;
    return values;
}

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void advance(int *values, int step) { values[thread_index()] += step; }

__global__ void twice(int *values) { values[thread_index()] *= 2; }

// Updates in place, with writes and copies of the host's between the launches.
void in_place() {
    auto expected = ramp(960);
    int *values = upload(expected);
    for (int step = 1; step <= 3; ++step) {
        advance<<<10, 96>>>(values, step);
        CHECK(cudaMemset(values + 8 * step, 0, 16));
        twice<<<10, 96>>>(values);
        CHECK(cudaMemcpy(values + 100, values + 500, 40, cudaMemcpyDeviceToDevice));
        CHECK(cudaMemcpy(values + 200 + step, &step, 4, cudaMemcpyHostToDevice));
        for (int i = 0; i < 960; ++i) expected[i] = i / 4 == 2 * step ? 0 : 2 * (expected[i] + step);
        memcpy(&expected[100], &expected[500], 40);
        expected[200 + step] = step;
    }
    EXPECT(download(values, 960) == expected);
}

__global__ void invert(int *values) { values[thread_index()] ^= -1; }

// Doing this update twice is the same as leaving it out.
void involution() {
    auto values = ramp(64);
    int *device = upload(values);
    invert<<<2, 32>>>(device);
    for (int &value : values) value = ~value;
    EXPECT(download(device, 64) == values);
}

__global__ void fold(int *begin, const int *end) {
    int value = end[-1 - (int)threadIdx.x];
    __syncthreads();
    begin[threadIdx.x] = value + 1;
}

// The end of one buffer is the start of the next.
void end_pointer() {
    auto values = ramp(128);
    int *device = upload(values), *next = upload(values);
    fold<<<1, 128>>>(device, device + 128);
    auto found = download(device, 128);
    for (int i = 0; i < 128; ++i) EXPECT(found[i] == values[127 - i] + 1);
    EXPECT(download(next, 128) == values);
}

// Ends without a synchronisation or an exit handler.
void abrupt() {
    int *device = upload(ramp(64));
    for (int launch = 0; launch < 10; ++launch) twice<<<1, 64>>>(device);
    _Exit(0);
}

__global__ void histogram(const int *values, int *bins) {
    __shared__ int block_bins[8];
    if (threadIdx.x < 8) block_bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&block_bins[values[thread_index()] % 8], 1);
    atomicMax(&bins[8], values[thread_index()]);
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(&bins[threadIdx.x], block_bins[threadIdx.x]);
}

void atomics() {
    std::vector<int> values = ramp(700), expected(9);
    int *bins = upload(expected);
    histogram<<<7, 100>>>(upload(values), bins);
    for (int value : values) ++expected[value % 8];
    expected[8] = 100;
    EXPECT(download(bins, 9) == expected);
}

__global__ void total(const int *values, float *sum, int *count) {
    atomicAdd(sum, 1.0f / (1 + values[thread_index()]));
    atomicAdd(count, 1);
}

void float_atomics() {
    auto values = ramp(2048);
    float *sum = upload(std::vector<float>(1));
    int *count = upload(std::vector<int>(1));
    total<<<32, 64>>>(upload(values), sum, count);
    double expected = 0;
    for (int value : values) expected += 1.0 / (1 + value);
    EXPECT(fabs(download(sum, 1)[0] / expected - 1) < 1e-4 && download(count, 1)[0] == 2048);
}

struct Node {
    Node *next;
    int *value;
};

struct List {
    int length;
    Node *nodes;
    int *values;
};

__global__ void link_nodes(List list) {
    int i = thread_index();
    list.nodes[i] = {i + 1 < list.length ? list.nodes + i + 1 : nullptr, list.values + i};
}

__global__ void walk(const List *list, int *const *rows) {
    int i = thread_index(), sum = 0;
    for (const Node *node = list->nodes + i; node; node = node->next) sum += *node->value;
    rows[i % 2][i / 2] = sum;
}

// Pointers in a parameter's fields, from the host in device memory, and stored by a kernel.
void pointers() {
    auto values = ramp(64);
    List list = {64, upload(std::vector<Node>(64)), upload(values)};
    std::vector<int *> rows = {upload(std::vector<int>(32)), upload(std::vector<int>(32))};
    link_nodes<<<2, 32>>>(list);
    walk<<<4, 16>>>(upload(std::vector<List>{list}), upload(rows));
    auto nodes = download(list.nodes, 64);
    EXPECT(nodes[5].next == list.nodes + 6 && nodes[5].value == list.values + 5 && !nodes[63].next);
    std::vector<int> sums[2] = {download(rows[0], 32), download(rows[1], 32)};
    for (int i = 63, sum = 0; i >= 0; --i) EXPECT(sums[i % 2][i / 2] == (sum += values[i]));
}

__constant__ int weights[4];
__device__ int ledger[128] = {5};
__device__ int *ledger_end = ledger + 127;

__global__ void book() {
    ledger[thread_index()] += weights[threadIdx.x % 4];
    if (thread_index() == 127) *ledger_end += 1000;
}

void variables() {
    int given[4] = {1, 2, 3, 4}, found[128];
    CHECK(cudaMemcpyToSymbol(weights, given, sizeof given));
    book<<<2, 64>>>();
    book<<<4, 32>>>();
    CHECK(cudaMemcpyFromSymbol(found, ledger, sizeof found));
    for (int i = 0; i < 128; ++i) {
        EXPECT(found[i] == 2 * given[i % 4] + 5 * (i == 0) + 2000 * (i == 127));
    }
}

__device__ __noinline__ void bump(int *anywhere) { *anywhere += thread_index(); }

__device__ __noinline__ int depth(int n) { return n < 2 ? n : depth(n - 1) + depth(n - 2); }

__global__ void anywhere(int *values) {
    __shared__ int shared[48];
    int local[2] = {1, 2}, *element = values + thread_index();
    shared[threadIdx.x] = 3;
    int *places[3] = {element, shared + threadIdx.x, local + 1};
    for (int k = 0; k < 4; ++k) bump(places[(threadIdx.x + k) % 3]);
    *element += 10 * shared[threadIdx.x] + 100 * local[1] + depth(threadIdx.x % 7);
}

// Generic addresses of every space, in functions that ask where their thread is.
void generic() {
    const int fibonacci[7] = {0, 1, 1, 2, 3, 5, 8};
    auto values = ramp(144);
    int *device = upload(values);
    anywhere<<<3, 48>>>(device);
    auto found = download(device, 144);
    for (int i = 0; i < 144; ++i) {
        int places[3] = {values[i], 3, 2};
        for (int k = 0; k < 4; ++k) places[(i % 48 + k) % 3] += i;
        EXPECT(found[i] == places[0] + 10 * places[1] + 100 * places[2] + fibonacci[i % 48 % 7]);
    }
}

__global__ void transpose(const int *in, int *out, int side) {
    __shared__ int tile[8][9];
    extern __shared__ int first_row[];
    int x = threadIdx.x, y = threadIdx.y;
    if (x >= 8) return;
    tile[y][x] = in[(blockIdx.y * 8 + y) * side + blockIdx.x * 8 + x];
    if (y == 0) first_row[x] = tile[0][x];
    __syncthreads();
    out[(blockIdx.x * 8 + y) * side + blockIdx.y * 8 + x] = tile[x][y] + 1000 * first_row[y];
}

__global__ void census(const int *in, int *out) {
    int value = in[thread_index()];
    out[thread_index()] = __syncthreads_count(value % 3 == 0) + 100 * __syncthreads_or(value == 7) +
                          1000 * __syncthreads_and(value != 14);
}

// Static and dynamic shared memory, threads that leave before a barrier, and barriers that count.
void shared() {
    const int side = 400;
    auto values = ramp(side * side);
    int *in = upload(values), *out = upload(values);
    transpose<<<dim3(side / 8, side / 8), dim3(12, 8), 32>>>(in, out, side);
    auto found = download(out, side * side);
    for (int i = 0; i < side * side; ++i) {
        int row = i % side, column = i / side;
        EXPECT(found[i] == values[row * side + column] + 1000 * values[row / 8 * 8 * side + column]);
    }
    census<<<4, 40>>>(in, out);
    found = download(out, 160);
    for (int i = 0; i < 160; ++i) {
        int thirds = 0, any = 0, all = 1;
        for (int k = i / 40 * 40; k < i / 40 * 40 + 40; ++k) {
            thirds += values[k] % 3 == 0, any |= values[k] == 7, all &= values[k] != 14;
        }
        EXPECT(found[i] == thirds + 100 * any + 1000 * all);
    }
}

__global__ void by_warp(const int *in, int *out) {
    int i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, sum = in[i];
    int odd = __popc(__ballot_sync(~0u, sum & 1));
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    out[i] = 100 * sum + odd;
}

// Each row of a block is half a warp.
void warps() {
    auto values = ramp(192);
    int *out = upload(values);
    by_warp<<<3, dim3(16, 4)>>>(upload(values), out);
    auto found = download(out, 192);
    for (int i = 0; i < 192; ++i) {
        int expected = 0;
        for (int k = i / 32 * 32; k < i / 32 * 32 + 32; ++k) expected += 100 * values[k] + values[k] % 2;
        EXPECT(found[i] == expected);
    }
}

__global__ void locate(int *out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[i] += i + gridDim.z;
}

void three_axes() {
    const int count = 5 * 3 * 2 * 7 * 3 * 4;
    int *out = upload(std::vector<int>(count));
    locate<<<dim3(5, 3, 2), dim3(7, 3, 4)>>>(out);
    auto found = download(out, count);
    for (int i = 0; i < count; ++i) EXPECT(found[i] == i + 2);
}

// Too large for the threads of two copies to share a block.
void large_blocks() {
    auto values = ramp(3072);
    int *device = upload(values);
    advance<<<3, 1024>>>(device, 5);
    for (int &value : values) value += 5;
    EXPECT(download(device, 3072) == values);
}

void streams() {
    auto values = ramp(256);
    int *device = upload(values), *found;
    cudaStream_t first, second;
    cudaEvent_t done;
    CHECK(cudaMallocHost(&found, 1024));
    CHECK(cudaStreamCreate(&first));
    CHECK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&done));
    advance<<<2, 64, 0, first>>>(device, 1);
    advance<<<2, 64, 0, second>>>(device + 128, 2);
    CHECK(cudaEventRecord(done, first));
    CHECK(cudaStreamWaitEvent(second, done));
    twice<<<4, 64, 0, second>>>(device);
    CHECK(cudaMemcpyAsync(found, device, 1024, cudaMemcpyDeviceToHost, second));
    CHECK(cudaStreamSynchronize(second));
    for (int i = 0; i < 256; ++i) EXPECT(found[i] == 2 * (values[i] + 1 + i / 128));
}

void managed() {
    int *values;
    CHECK(cudaMallocManaged(&values, 512));
    for (int round = 0; round < 2; ++round) {
        for (int i = 0; i < 128; ++i) values[i] = i + round;
        twice<<<2, 64>>>(values);
        CHECK(cudaDeviceSynchronize());
        for (int i = 0; i < 128; ++i) EXPECT(values[i] == 2 * (i + round));
    }
    CHECK(cudaFree(values));
}

__global__ void announce(const int *values) {
    int i = thread_index();
    if (i == 70) printf("%s %d has %5.2f, %lld%%\n", "thread", i, values[i] / 4.0, 1ll << 40);
}

void printing() {
    announce<<<3, 32>>>(upload(ramp(96)));
    CHECK(cudaDeviceSynchronize());
}

__global__ void fast_sine(float *out) { out[thread_index()] = __sinf(thread_index() / 64.0f); }

void approximate() {
    float *out = upload(std::vector<float>(64));
    fast_sine<<<1, 64>>>(out);
    EXPECT(fabs(download(out, 64)[32] - sin(0.5)) < 1e-5);
}

__global__ void append(int *list) { list[1 + atomicAdd(list, 1)] = thread_index(); }

// The order of the list differs from run to run.
void unordered() {
    int *list = upload(std::vector<int>(257));
    append<<<4, 64>>>(list);
    int sum = 0;
    for (int value : download(list, 257)) sum += value;
    EXPECT(sum == 256 + 255 * 128);
}

#define FEATURE(name) {#name, name}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*run)();
    } features[] = {FEATURE(in_place), FEATURE(atomics),      FEATURE(float_atomics),
                    FEATURE(pointers), FEATURE(variables),    FEATURE(generic),
                    FEATURE(shared),   FEATURE(warps),        FEATURE(three_axes),
                    FEATURE(streams),  FEATURE(large_blocks), FEATURE(managed),
                    FEATURE(printing), FEATURE(approximate),  FEATURE(unordered),
                    FEATURE(involution), FEATURE(end_pointer), FEATURE(abrupt)};
    for (int index = 1; index < argc; ++index) {
        int matches = 0;
        for (const auto &feature : features) {
            if (strcmp(feature.name, argv[index]) == 0) feature.run(), ++matches;
        }
        EXPECT(matches == 1);
    }
    puts("ok");
}
