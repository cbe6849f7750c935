// Kernels reach host memory by pointers that don't point into it. Each argument names one way.
#include "check.h"
#include <atomic>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <thread>

constexpr int N = 1024, BYTES = N * sizeof(int);
constexpr uintptr_t KEY = 0x5a5a5a5a5a5a5a5a;

__global__ void at_offset(int *base, ptrdiff_t offset) { base[offset + threadIdx.x] *= 3; }
__global__ void through(int *const *pointer, int offset) { (*pointer)[offset + (int)threadIdx.x] *= 3; }
__global__ void encoded(const uintptr_t *code) { ((int *)(*code ^ KEY))[threadIdx.x] *= 3; }
__global__ void publish(const int *in, int *out, volatile int *ready, int round) {
    *out = *in + round;
    __threadfence_system();
    *ready = round;
}
__global__ void keep(int *pointer, int **kept) { *kept = pointer; }
__global__ void even_bytes(unsigned char *bytes) { bytes[2 * threadIdx.x] += 1; }
__global__ void allocate(int **kept) { memset(*kept = (int *)malloc(BYTES), 1, BYTES); }
__global__ void first_through(int *const *pointer, int *out) { *out = **pointer; }

static int *numbered(int *data) {
    for (int i = 0; i < N; i++) data[i] = i + 1;
    return data;
}

static int *pinned() {
    int *data;
    CHECK(cudaMallocHost(&data, BYTES));
    return numbered(data);
}

static int *registered() {
    int *data = (int *)aligned_alloc(4096, 2 * BYTES) + 3;
    CHECK(cudaHostRegister(data, BYTES, cudaHostRegisterMapped));
    return numbered(data);
}

template <class T> static T *uploaded(T value) {
    T *data;
    CHECK(cudaMalloc(&data, BYTES));
    CHECK(cudaMemcpy(data, &value, sizeof value, cudaMemcpyHostToDevice));
    return data;
}

static void expect_times(int factor, const int *data) {
    CHECK(cudaDeviceSynchronize());
    for (int i = 0; i < N; i++) EXPECT(data[i] == factor * (i + 1));
}

// Each kernel's pointer leads into a neighbour, or to no buffer at all.
static void biased() {
    for (ptrdiff_t bias : {N, -N, 3 * N, -1000000}) {
        int *above = pinned(), *data = pinned(), *below = pinned();
        at_offset<<<1, N>>>(data + bias, -bias);
        expect_times(3, data);
        expect_times(1, above);
        expect_times(1, below);
    }
}

static void end() {
    int *data = pinned();
    through<<<1, N>>>(uploaded(data + N), -N);
    expect_times(3, data);
}

static void offset() {
    int *base = uploaded(0), *data = pinned();
    at_offset<<<1, N>>>(base, data - base);
    expect_times(3, data);
}

static void code() {
    for (int round = 0; round < 2; round++) {
        int *data = pinned();
        encoded<<<1, N>>>(uploaded((uintptr_t)data ^ KEY));
        expect_times(3, data);
    }
}

// The first launch keeps to device memory, and nothing tells that the second doesn't.
static void late() {
    int *base = uploaded(0), *data = pinned();
    at_offset<<<1, N>>>(base, 0);
    at_offset<<<1, N>>>(base, data - base);
    expect_times(3, data);
}

static void same_pointer() {
    int *data = registered(), *mapped, **kept = uploaded((int *)nullptr);
    CHECK(cudaHostGetDevicePointer(&mapped, data, 0));
    EXPECT(mapped == data);
    at_offset<<<1, N>>>(mapped + N, -N);
    expect_times(3, data);
    keep<<<1, 1>>>(mapped, kept);
    numbered(mapped);
    through<<<1, N>>>(kept, 0);
    expect_times(3, data);

    int *unasked = registered();
    through<<<1, N>>>(uploaded(unasked), 0);
    expect_times(3, unasked);
    CHECK(cudaHostUnregister(data));
    at_offset<<<1, N>>>(unasked, 0);
    expect_times(9, unasked);
}

// Small, so that it needs no sign.
static void registered_code() {
    int *data = registered();
    encoded<<<1, N>>>(uploaded((uintptr_t)data ^ KEY));
    expect_times(3, data);
}

// Large, in two pieces, reached from before its start, and freed while it is still registered.
static void registered_pieces() {
    constexpr size_t HALF = 1 << 20;
    char *array = (char *)mmap(nullptr, 2 * HALF, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (char *piece : {array, array + HALF}) CHECK(cudaHostRegister(piece, HALF, 0));
    int *start = (int *)array, *data = numbered((int *)(array + HALF) - N / 2), *other = uploaded(0);
    at_offset<<<1, N>>>(start - 1, data - start + 1);
    expect_times(3, data);
    munmap(array, 2 * HALF);
    at_offset<<<1, N>>>(other, 0);
    CHECK(cudaDeviceSynchronize());
}

// Where these lie in the heap depends on what warpguard has allocated there.
static void registered_again() {
    for (int round = 1; round <= 3; round++) {
        int *data = numbered((int *)calloc(round, BYTES));
        CHECK(cudaHostRegister(data, round * BYTES, 0));
        at_offset<<<1, N>>>(data, 0);
        expect_times(3, data);
        CHECK(cudaHostUnregister(data));
        free(data);
    }
}

// With so many registrations, no launch is covered. THREADS and OFFSET change the launch, and nothing else.
static void many_registered() {
    int **table;
    CHECK(cudaMalloc(&table, BYTES));
    for (int i = 0; i < 65; i++) {
        int *data = registered();
        CHECK(cudaMemcpy(table + i, &data, sizeof data, cudaMemcpyHostToDevice));
    }
    const char *threads = getenv("THREADS"), *offset = getenv("OFFSET");
    through<<<1, threads ? 2 : 1>>>(table, offset ? 1 : 0);
    int *last = registered();
    at_offset<<<1, N>>>(last, 0);
    expect_times(3, last);
    at_offset<<<1, 1>>>(uploaded(0), 0);
    CHECK(cudaDeviceSynchronize());
}

static void kept_pointer() {
    int *data = registered(), *seen, **kept = uploaded((int *)nullptr);
    keep<<<1, 1>>>(data, kept);
    CHECK(cudaMemcpy(&seen, kept, sizeof seen, cudaMemcpyDeviceToHost));
    EXPECT(seen == data);
}

// Each launch overwrites the result of the one before, and the host makes no call in between.
static void poll(int *shared) {
    int *in = uploaded(100);
    volatile int *out = shared, *ready = shared + 1;
    *ready = 0;
    for (int round = 1; round <= 5; round++) {
        publish<<<1, 1>>>(in, shared, ready, round);
        while (*ready != round) {}
        EXPECT(*out == 100 + round);
    }
}

static void poll_pinned() { poll(pinned()); }

static void poll_managed() {
    int *shared;
    CHECK(cudaMallocManaged(&shared, BYTES));
    poll(shared);
}

// A host thread counts in the odd bytes of a managed buffer, while kernels count in the even ones.
static void concurrent() {
    constexpr int LAUNCHES = 100;
    unsigned char *bytes;
    CHECK(cudaMallocManaged(&bytes, 64));
    memset(bytes, 0, 64);
    std::atomic<bool> done(false);
    unsigned char counted = 0;
    std::thread counter([&] {
        for (volatile unsigned char *shared = bytes; !done; counted++) {
            for (int i = 1; i < 64; i += 2) shared[i] = shared[i] + 1;
        }
    });
    for (int i = 0; i < LAUNCHES; i++) even_bytes<<<1, 32>>>(bytes);
    CHECK(cudaDeviceSynchronize());
    done = true;
    counter.join();
    for (int i = 0; i < 64; i++) EXPECT(bytes[i] == (i % 2 ? counted : LAUNCHES));
}

// Only the CPU device lets the host write device memory.
static void device_write() {
    int *data = uploaded(1), seen;
    at_offset<<<1, 1>>>(data, 0);
    CHECK(cudaDeviceSynchronize());
    *data = 5;
    at_offset<<<1, 1>>>(data, 0);
    CHECK(cudaMemcpy(&seen, data, sizeof seen, cudaMemcpyDeviceToHost));
    EXPECT(seen == 15);
}

static void heap() {
    int **kept = uploaded((int *)nullptr), *out = uploaded(0), seen;
    allocate<<<1, 1>>>(kept);
    first_through<<<1, 1>>>(kept, out);
    at_offset<<<1, 1>>>(out, 0);
    CHECK(cudaMemcpy(&seen, out, sizeof seen, cudaMemcpyDeviceToHost));
    EXPECT(seen == 0x03030303);
}

int main(int argc, char **argv) {
    struct {
        const char *name;
        void (*run)();
    } ways[] = {{"biased", biased}, {"end", end}, {"offset", offset}, {"code", code}, {"late", late},
                {"same_pointer", same_pointer}, {"concurrent", concurrent}, {"device_write", device_write},
                {"kept_pointer", kept_pointer}, {"registered_code", registered_code},
                {"registered_pieces", registered_pieces}, {"registered_again", registered_again}, {"heap", heap},
                {"poll_pinned", poll_pinned}, {"poll_managed", poll_managed}, {"many_registered", many_registered}};
    for (int i = 1; i < argc; i++) {
        int found = 0;
        for (auto way : ways) {
            if (strcmp(argv[i], way.name) == 0) way.run(), found++;
        }
        EXPECT(found == 1);
    }
    puts("ok");
}
