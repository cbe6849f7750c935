// A buffer that grows and shrinks by virtual-memory mappings, as PyTorch's expandable segments do.
#include "check.h"
#include <cuda.h>

constexpr int N = 256;

__global__ void add(unsigned *data, unsigned amount) { data[threadIdx.x] += amount; }

// Declares a function of the driver, so that the program need not be linked with it.
#define LOAD(name)       \
    decltype(&::name) name; \
    CHECK(cudaGetDriverEntryPointByVersion(#name, (void **)&name, 12000, cudaEnableDefault))

int main() {
    LOAD(cuMemGetAllocationGranularity);
    LOAD(cuMemAddressReserve);
    LOAD(cuMemAddressFree);
    LOAD(cuMemCreate);
    LOAD(cuMemRelease);
    LOAD(cuMemMap);
    LOAD(cuMemUnmap);
    LOAD(cuMemSetAccess);
    CHECK(cudaFree(nullptr));
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    size_t size;
    CUdeviceptr base;
    CHECK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    CHECK(cuMemAddressReserve(&base, 64ull << 30, 0, 0, 0));
    const auto map = [&](int piece) {
        CUmemGenericAllocationHandle handle;
        CHECK(cuMemCreate(&handle, size, &properties, 0));
        CHECK(cuMemMap(base + piece * size, size, 0, handle, 0));
        CHECK(cuMemSetAccess(base + piece * size, size, &access, 1));
        CHECK(cuMemRelease(handle));
    };
    unsigned found[N];
    map(0);
    for (int piece = 1; piece < 4; piece++) {
        map(piece);
        // It lies across the border of two mappings.
        unsigned *data = reinterpret_cast<unsigned *>(base + piece * size) - N / 2;
        CHECK(cudaMemset(data, 0, sizeof found));
        for (unsigned round = 1; round <= 3; round++) add<<<1, N>>>(data, piece * round);
        CHECK(cudaMemcpy(found, data, sizeof found, cudaMemcpyDeviceToHost));
        for (unsigned value : found) EXPECT(value == 6 * piece);
        CHECK(cuMemUnmap(base + (piece - 1) * size, size));
    }
    CHECK(cuMemUnmap(base + 3 * size, size));
    CHECK(cuMemAddressFree(base, 64ull << 30));
    puts("ok");
}
