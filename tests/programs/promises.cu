// What CUDA's manual promises of calls that few programs make.
#include "check.h"
#include <cuda.h>
#include <string.h>

__device__ int symbol;

__global__ void increment(int *data) { ++*data; }

static void pool_memory_outlives_a_reset() {
    int *pooled, *later, value = 41;
    CHECK(cudaMallocAsync(&pooled, sizeof value, 0));
    CHECK(cudaMemcpy(pooled, &value, sizeof value, cudaMemcpyHostToDevice));
    CHECK(cudaDeviceReset());
    CHECK(cudaMalloc(&later, sizeof value));
    CHECK(cudaMemset(later, 0, sizeof value));
    increment<<<1, 1>>>(pooled);
    CHECK(cudaMemcpy(&value, pooled, sizeof value, cudaMemcpyDeviceToHost));
    EXPECT(value == 42);
    CHECK(cudaFreeAsync(pooled, 0));
    CHECK(cudaFree(later));
}

static unsigned long long id_of(const void *address) {
    unsigned long long id;
    CHECK(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, CUdeviceptr(address)));
    return id;
}

static void a_buffers_id_is_never_used_again() {
    char *first, *second;
    CHECK(cudaMalloc(&first, 100));
    const unsigned long long id = id_of(first);
    EXPECT(id_of(first + 99) == id);
    CHECK(cudaFree(first));
    CHECK(cudaMalloc(&second, 100));
    EXPECT(id_of(second) != id);
    CHECK(cudaFree(second));
}

static void only_mapped_memory_has_a_handle() {
    void *data;
    CUmemGenericAllocationHandle handle;
    CHECK(cudaMalloc(&data, 100));
    EXPECT(cuMemRetainAllocationHandle(&handle, data) == CUDA_ERROR_INVALID_VALUE);
    CHECK(cudaFree(data));
}

static void registered_memory_is_found_by_its_device_pointer() {
    static int registered[64];
    int *seen;
    cudaPointerAttributes found;
    CHECK(cudaHostRegister(registered, sizeof registered, cudaHostRegisterMapped));
    CHECK(cudaHostGetDevicePointer(&seen, registered, 0));
    CHECK(cudaPointerGetAttributes(&found, seen + 3));
    EXPECT(found.hostPointer == registered + 3 && found.devicePointer == seen + 3);
    EXPECT(id_of(seen) == id_of(registered));
    CHECK(cudaHostUnregister(registered));
}

static void a_pitch_may_be_left_out() {
    char rows[] = "abcdefghijkl", back[12];
    CUDA_MEMCPY3D up = {};
    CHECK(cuMemAlloc(&up.dstDevice, sizeof back));
    up.srcMemoryType = CU_MEMORYTYPE_HOST, up.srcHost = rows;
    up.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    up.WidthInBytes = 3, up.Height = 2, up.Depth = 2;
    CHECK(cuMemcpy3D(&up));
    CUDA_MEMCPY2D down = {};
    down.srcMemoryType = CU_MEMORYTYPE_DEVICE, down.srcDevice = up.dstDevice, down.srcPitch = 3;
    down.dstMemoryType = CU_MEMORYTYPE_HOST, down.dstHost = back;
    down.WidthInBytes = 2, down.Height = 4;
    CHECK(cuMemcpy2D(&down));
    EXPECT(memcmp(back, "abdeghjk", 8) == 0);
    CHECK(cuMemFree(up.dstDevice));
}

static void a_symbol_lies_on_the_device() {
    int value = 7;
    const cudaError_t wrong = cudaErrorInvalidMemcpyDirection;
    EXPECT(cudaMemcpyToSymbol(symbol, &value, 4, 0, cudaMemcpyHostToHost) == wrong);
    EXPECT(cudaMemcpyFromSymbol(&value, symbol, 4, 0, cudaMemcpyHostToHost) == wrong);
    CHECK(cudaMemcpyFromSymbol(&value, symbol, 4, 0, cudaMemcpyDefault));
    EXPECT(value == 0);
}

static void a_lookup_says_why_it_failed() {
    void *function;
    CUdriverProcAddressQueryResult why;
    CHECK(cuGetProcAddress("cuLaunchKernelEx", &function, 11000, 0, &why));
    EXPECT(!function && why == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    CHECK(cuGetProcAddress("cuNothing", &function, 13000, 0, &why));
    EXPECT(!function && why == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

static void the_compilers_log_is_filled_in() {
    char log[] = "leftovers";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_ERROR_LOG_BUFFER};
    void *values[] = {reinterpret_cast<void *>(sizeof log), log};
    CUmodule module;
    CHECK(cuModuleLoadDataEx(&module, ".version 8.0\n.target sm_75\n.address_size 64\n", 2, options,
                             values));
    EXPECT(!values[0] && !log[0]);
}

static void a_wait_checks_its_handle() {
    cudaStream_t stream;
    cudaEvent_t event;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaEventCreate(&event));
    CHECK(cudaEventSynchronize(event));
    CHECK(cudaStreamDestroy(stream));
    CHECK(cudaEventDestroy(event));
    const cudaError_t gone = cudaErrorInvalidResourceHandle;
    EXPECT(cudaStreamSynchronize(stream) == gone && cudaStreamQuery(stream) == gone);
    EXPECT(cudaEventSynchronize(event) == gone && cudaEventQuery(event) == gone);
}

int main() {
    pool_memory_outlives_a_reset();
    a_buffers_id_is_never_used_again();
    only_mapped_memory_has_a_handle();
    registered_memory_is_found_by_its_device_pointer();
    a_pitch_may_be_left_out();
    a_symbol_lies_on_the_device();
    a_lookup_says_why_it_failed();
    the_compilers_log_is_filled_in();
    a_wait_checks_its_handle();
    puts("ok");
}
