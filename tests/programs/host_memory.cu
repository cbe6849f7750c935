// Memory that the host and the device both use with no copy: managed, mapped and registered.
#include "check.h"

constexpr int N = 64, BYTES = N * sizeof(int);

__managed__ int total = 5;

__global__ void twice(int *data) { data[threadIdx.x] *= 2; }
__global__ void twice_through(int **data) { (*data)[threadIdx.x] *= 2; }
__global__ void count() { atomicAdd(&total, 1); }

static void fill(int *data, int first) {
    for (int i = 0; i < N; i++) data[i] = first + i;
}

static void expect_twice(const int *data, int first) {
    for (int i = 0; i < N; i++) EXPECT(data[i] == 2 * (first + i));
}

static cudaMemoryType type_of(const void *pointer) {
    cudaPointerAttributes attributes;
    CHECK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
}

int main() {
    total += 2;
    count<<<1, 32>>>();
    CHECK(cudaDeviceSynchronize());
    EXPECT(total == 39);

    int *managed;
    CHECK(cudaMallocManaged(&managed, BYTES));
    fill(managed, 100);
    cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0};
    CHECK(cudaMemAdvise(managed, BYTES, cudaMemAdviseSetPreferredLocation, gpu));
    CHECK(cudaMemPrefetchAsync(managed, BYTES, gpu, 0));
    twice<<<1, N>>>(managed);
    CHECK(cudaStreamSynchronize(0));
    expect_twice(managed, 100);

    // Pinned memory that a launch's parameter points into.
    int *pinned;
    CHECK(cudaMallocHost(&pinned, BYTES));
    fill(pinned, 200);
    twice<<<1, N>>>(pinned);
    CHECK(cudaDeviceSynchronize());
    expect_twice(pinned, 200);

    // Pinned memory that only a pointer in device memory points into.
    int *hidden, **pointer;
    CHECK(cudaHostAlloc(&hidden, BYTES, cudaHostAllocMapped));
    CHECK(cudaMalloc(&pointer, sizeof hidden));
    CHECK(cudaMemcpy(pointer, &hidden, sizeof hidden, cudaMemcpyHostToDevice));
    fill(hidden, 300);
    twice_through<<<1, N>>>(pointer);
    CHECK(cudaDeviceSynchronize());
    expect_twice(hidden, 300);

    int *registered = static_cast<int *>(aligned_alloc(4096, 4096)) + 3, *mapped;
    CHECK(cudaHostRegister(registered, BYTES, cudaHostRegisterMapped));
    CHECK(cudaHostGetDevicePointer(&mapped, registered, 0));
    fill(registered, 400);
    twice<<<1, N>>>(mapped);
    CHECK(cudaDeviceSynchronize());
    expect_twice(registered, 400);

    // Copies between them, and a memset, are seen by the host.
    CHECK(cudaMemcpy(managed, registered, BYTES, cudaMemcpyDefault));
    expect_twice(managed, 400);
    CHECK(cudaMemset(managed, 0, 8));
    CHECK(cudaDeviceSynchronize());
    EXPECT(managed[1] == 0 && managed[2] == 804);

    EXPECT(type_of(managed) == cudaMemoryTypeManaged && type_of(pinned) == cudaMemoryTypeHost);
    EXPECT(type_of(pointer) == cudaMemoryTypeDevice && type_of(registered) == cudaMemoryTypeHost);
    EXPECT(type_of(&gpu) == cudaMemoryTypeUnregistered);

    CHECK(cudaHostUnregister(registered));
    CHECK(cudaFreeHost(pinned));
    CHECK(cudaFreeHost(hidden));
    CHECK(cudaFree(managed));
    puts("ok");
}
