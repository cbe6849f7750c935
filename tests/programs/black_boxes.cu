// Kernels that need each of the ways in which black boxes are protected. The arguments name the
// features to run. With -DVARIABLES, the module has variables.
#include "check.h"
#include <cooperative_groups.h>
#include <string.h>
#include <vector>

constexpr int N = 512, THREADS = 64, BLOCKS = N / THREADS;
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

__host__ __device__ unsigned mixed(unsigned value, unsigned round) { return value * 1664525 + round; }

// A buffer that starts with 0, 1, 2 and so on, and what the host expects in it.
struct Buffer {
    unsigned *data;
    std::vector<unsigned> expected;

    explicit Buffer(int count = N) {
        for (int i = 0; i < count; i++) expected.push_back(i);
        CHECK(cudaMalloc(&data, 4 * count));
        CHECK(cudaMemcpy(data, expected.data(), 4 * count, cudaMemcpyHostToDevice));
    }
    void expect_round(unsigned round) {
        for (unsigned &value : expected) value = mixed(value, round);
    }
    void check() const {
        std::vector<unsigned> found(expected.size());
        CHECK(cudaMemcpy(found.data(), data, 4 * found.size(), cudaMemcpyDeviceToHost));
        EXPECT(found == expected);
    }
};

__global__ void mix(unsigned *data, unsigned round) { data[INDEX] = mixed(data[INDEX], round); }

struct __attribute__((packed, aligned(4))) Packed {
    unsigned round;
    unsigned *end;
};

__global__ void mix_backwards(Packed packed) {
    unsigned &value = packed.end[-1 - (int)INDEX];
    value = mixed(value, packed.round);
}

// Every address comes from a parameter. Between the launches, the host changes and reads memory.
void parameters() {
    Buffer first, second;
    for (unsigned round = 0; round < 6; round++) {
        mix<<<BLOCKS, THREADS>>>(first.data, round);
        first.expect_round(round);
        CHECK(cudaMemcpy(second.data, first.data, 4 * N, cudaMemcpyDeviceToDevice));
        CHECK(cudaMemset(first.data, 0, 4));
        second.expected = first.expected;
        first.expected[0] = 0;
        mix_backwards<<<BLOCKS, THREADS>>>({7, second.data + N});
        second.expect_round(7);
        if (round % 2) second.check();
    }
    first.check();
}

__global__ void mix_each(unsigned **table, unsigned round) {
    unsigned *data = table[blockIdx.y];
    data[INDEX] = mixed(data[INDEX], round);
}

// The host uploads a table of pointers, as for a batched product.
void table() {
    Buffer buffers[2];
    unsigned *pointers[] = {buffers[0].data, buffers[1].data}, **table;
    mix<<<BLOCKS, THREADS>>>(pointers[0], 9);
    buffers[0].expect_round(9);
    CHECK(cudaMalloc(&table, sizeof pointers));
    CHECK(cudaMemcpy(table, pointers, sizeof pointers, cudaMemcpyHostToDevice));
    for (unsigned round = 0; round < 4; round++) {
        mix_each<<<dim3(BLOCKS, 2), THREADS>>>(table, round);
        mix<<<BLOCKS, THREADS>>>(pointers[1], 9);
        for (Buffer &buffer : buffers) buffer.expect_round(round);
        buffers[1].expect_round(9);
    }
    for (Buffer &buffer : buffers) buffer.check();
    CHECK(cudaFree(table));
}

__global__ void store(unsigned **slot, unsigned *pointer) { *slot = pointer; }
__global__ void mix_stored(unsigned **slot, unsigned round) { (*slot)[INDEX] = mixed((*slot)[INDEX], round); }

// One kernel stores a pointer, another follows it, and the host reads it.
void stored() {
    Buffer buffer;
    unsigned **slot, *seen;
    CHECK(cudaMalloc(&slot, sizeof *slot));
    for (unsigned round = 0; round < 4; round++) {
        store<<<1, 1>>>(slot, buffer.data);
        mix_stored<<<BLOCKS, THREADS>>>(slot, round);
        buffer.expect_round(round);
    }
    CHECK(cudaMemcpy(&seen, slot, sizeof seen, cudaMemcpyDeviceToHost));
    EXPECT(seen == buffer.data);
    buffer.check();
    CHECK(cudaFree(slot));
}

__global__ void mix_disguised(size_t inverted, unsigned round) {
    unsigned *data = reinterpret_cast<unsigned *>(~inverted);
    data[INDEX] = mixed(data[INDEX], round);
}

// No parameter looks like a pointer.
void disguised() {
    Buffer buffer;
    for (unsigned round = 0; round < 4; round++) {
        mix_disguised<<<BLOCKS, THREADS>>>(~reinterpret_cast<size_t>(buffer.data), round);
        buffer.expect_round(round);
    }
    buffer.check();
}

__global__ void stamp(unsigned long long *time) { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*time)); }

void varies() {
    unsigned long long *time;
    CHECK(cudaMalloc(&time, sizeof *time));
    for (int round = 0; round < 2; round++) stamp<<<1, 1>>>(time);
}

// The last bits of its result differ from run to run, as those of a sum of floats by atomics may.
__global__ void jitter(float *values) {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    values[INDEX] = __uint_as_float(0x3f800000 | (unsigned)((now + INDEX) * 0x9e3779b97f4a7c15 >> 62));
}

void rounding() {
    float *values, found[N];
    CHECK(cudaMalloc(&values, 4 * N));
    for (int round = 0; round < 3; round++) jitter<<<BLOCKS, THREADS>>>(values);
    CHECK(cudaMemcpy(found, values, sizeof found, cudaMemcpyDeviceToHost));
    for (float value : found) EXPECT(value >= 1 && value < 1.001);
}

__global__ void say(const unsigned *data) { printf("the kernel sees %u\n", data[5]); }

void printing() {
    Buffer buffer;
    for (int round = 0; round < 2; round++) say<<<1, 1>>>(buffer.data + round);
}

__global__ void reverse(unsigned *data) {
    const unsigned mine = data[INDEX];
    cooperative_groups::this_grid().sync();
    data[gridDim.x * blockDim.x - 1 - INDEX] = mine;
}

// Its blocks wait for each other, and there are more of them than half of the SMs hold.
void whole_device() {
    int sms, resident, threads = 1024;
    CHECK(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0));
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, reverse, threads, 0));
    const int blocks = sms * resident / 2 + 8;
    Buffer buffer(blocks * threads);
    void *params[] = {&buffer.data};
    CHECK(cudaLaunchCooperativeKernel((void *)reverse, blocks, threads, params));
    for (size_t i = 0; i < buffer.expected.size(); i++) buffer.expected[i] = buffer.expected.size() - 1 - i;
    buffer.check();
}

void managed() {
    unsigned *data;
    CHECK(cudaMallocManaged(&data, 4 * N));
    for (unsigned round = 0; round < 3; round++) {
        for (int i = 0; i < N; i++) data[i] = i + round;
        mix<<<BLOCKS, THREADS>>>(data, round);
        CHECK(cudaDeviceSynchronize());
        for (int i = 0; i < N; i++) EXPECT(data[i] == mixed(i + round, round));
    }
    CHECK(cudaFree(data));
}

struct Flag {
    unsigned round, *words;
};

__global__ void mix_and_report(unsigned *data, Flag flag) {
    data[INDEX] = mixed(data[INDEX], flag.round + flag.words[0]);
    if (flag.round == 19 && INDEX == 0) flag.words[1] = 77;
}

unsigned *mapped_words() {
    unsigned *words;
    CHECK(cudaHostAlloc(&words, 8, cudaHostAllocMapped));
    CHECK(cudaHostGetDevicePointer(&words, words, 0));
    words[0] = words[1] = 0;
    return words;
}

// A few bytes of mapped memory, which the host sets, and in which only the last launch reports.
unsigned *report_late(Buffer &buffer) {
    unsigned *words = mapped_words();
    for (unsigned round = 0; round < 20; round++) {
        if (round % 10 == 0) CHECK(cudaDeviceSynchronize());
        if (round % 10 == 0) words[0] = round + 1;
        mix_and_report<<<BLOCKS, THREADS>>>(buffer.data, {round, words});
        buffer.expect_round(round + words[0]);
    }
    return words;
}

struct Span {
    unsigned *begin, *end;
};

__global__ void fill(Span span) {
    if (span.begin + INDEX < span.end) span.begin[INDEX] = 7;
}

void flag() {
    Buffer buffer;
    unsigned *words = report_late(buffer);
    buffer.check();
    EXPECT(words[0] == 11 && words[1] == 77);
    fill<<<1, 4>>>({words, words + 2});
    CHECK(cudaDeviceSynchronize());
    EXPECT(words[0] == 7 && words[1] == 7);
    CHECK(cudaFreeHost(words));
}

struct Offset {
    unsigned *base;
    int index;
};

struct __attribute__((packed, aligned(4))) PackedOffset {
    int index;
    unsigned *base;
};

template <typename Place> __global__ void increment(Place place) { place.base[place.index]++; }

// The only pointer to a pinned buffer or a flag is to its end, is before its start, or is packed.
void pinned() {
    for (int way = 0; way < 6; way++) {
        const int count = way % 2 ? 2 : 100;
        unsigned *words = count == 2 ? mapped_words() : nullptr;
        if (!words) CHECK(cudaMallocHost(&words, 4 * count));
        words[0] = 0;
        if (way / 2 == 0) increment<<<1, 1>>>(Offset{words + count, -count});
        if (way / 2 == 1) increment<<<1, 1>>>(Offset{words - 1, 1});
        if (way / 2 == 2) increment<<<1, 1>>>(PackedOffset{0, words});
        CHECK(cudaDeviceSynchronize());
        EXPECT(words[0] == 1);
        CHECK(cudaFreeHost(words));
    }
}

void polled_flag() {
    Buffer buffer;
    for (volatile unsigned *words = report_late(buffer); words[1] != 77;) {}
}

__global__ void add_disguised(size_t inverted, unsigned amount) {
    reinterpret_cast<unsigned *>(~inverted)[INDEX] += amount;
}

// The launch that is checked changes nothing, so the disguised pointer shows only at a later vote.
void disguised_later() {
    Buffer buffer;
    for (unsigned amount = 0; amount < 4; amount++)
        add_disguised<<<BLOCKS, THREADS>>>(~reinterpret_cast<size_t>(buffer.data), amount);
    for (unsigned &value : buffer.expected) value += 6;
    buffer.check();
}

void disguised_pinned() {
    unsigned *words;
    CHECK(cudaMallocHost(&words, 4 * N));
    memset(words, 0, 4 * N);
    add_disguised<<<BLOCKS, THREADS>>>(~reinterpret_cast<size_t>(words), 1);
    CHECK(cudaDeviceSynchronize());
    EXPECT(words[0] == 1);
}

// It computes wrongly on SM 17, as if that were broken.
__global__ void mix_badly(unsigned *data, unsigned round, bool is_broken, size_t inverted) {
    // On the CPU device, a wrong first replica can't be told from a write by the host.
    is_broken &= round == 0 || reinterpret_cast<size_t>(data) != ~inverted;
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    data[INDEX] = mixed(data[INDEX], round) ^ (is_broken && sm == 17);
}

void broken_from(unsigned first_round) {
    Buffer buffer(264);
    for (unsigned round = 0; round < 120; round++) {
        mix_badly<<<264, 1>>>(buffer.data, round, round >= first_round, ~reinterpret_cast<size_t>(buffer.data));
        buffer.expect_round(round);
        buffer.check();
    }
}

void broken_sm() { broken_from(0); }
void breaking_sm() { broken_from(1); }

void many() {
    Buffer buffer(1);
    for (unsigned round = 0; round < 5120; round++) {
        mix<<<1, 1>>>(buffer.data, round);
        buffer.expect_round(round);
    }
    buffer.check();
}

#ifdef VARIABLES
__device__ unsigned total;
__constant__ unsigned weights[2] = {3, 5};

__global__ void weigh(unsigned *data) { atomicAdd(&total, data[INDEX]++ * weights[INDEX % 2]); }

__device__ unsigned hits = 100;
__global__ void count(unsigned limit) { atomicAdd(&hits, INDEX >= limit); }
__global__ void take(unsigned *out) { *out = hits, hits = 100; }

void variables() {
    // No launch that is checked writes `hits`, and it has its first value again at each read.
    Buffer taken(1), buffer;
    for (unsigned limit = THREADS; limit > THREADS - 3; limit--) {
        count<<<1, THREADS>>>(limit);
        take<<<1, 1>>>(taken.data);
        taken.expected[0] = 100 + THREADS - limit;
        taken.check();
    }

    unsigned now[] = {3, 5}, expected = 0, found, *address;
    for (unsigned round = 0; round < 6; round++) {
        if (round == 3) now[1] = 11;
        if (round == 3) CHECK(cudaMemcpyToSymbol(weights, now + 1, 4, 4));
        weigh<<<BLOCKS, THREADS>>>(buffer.data);
        for (int i = 0; i < N; i++) expected += (i + round) * now[i % 2];
    }
    CHECK(cudaGetSymbolAddress((void **)&address, total));
    for (unsigned round = 0; round < 2; round++) mix<<<1, 1>>>(address, round);
    CHECK(cudaMemcpyFromSymbol(&found, total, 4));
    EXPECT(found == mixed(mixed(expected, 0), 1));
}
#else
void variables() { EXPECT(!"it was built without -DVARIABLES"); }
#endif

int main(int count, char **names) {
#define FEATURE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)();
    } features[] = {FEATURE(parameters), FEATURE(table),    FEATURE(stored),       FEATURE(disguised),
                    FEATURE(varies),     FEATURE(rounding), FEATURE(printing),     FEATURE(managed),
                    FEATURE(broken_sm),  FEATURE(many),     FEATURE(whole_device), FEATURE(variables),
                    FEATURE(breaking_sm), FEATURE(flag), FEATURE(polled_flag), FEATURE(disguised_later),
                    FEATURE(pinned), FEATURE(disguised_pinned)};
    for (int i = 1; i < count; i++) {
        int found = 0;
        for (const auto &feature : features)
            if (strcmp(names[i], feature.name) == 0) found++, feature.run();
        EXPECT(found == 1);
        CHECK(cudaDeviceSynchronize());
    }
    puts("ok");
}
