// Launches that can't be covered, each for a reason of its own. It needs a GPU with clusters.
#include "check.h"
#include <cuda.h>

constexpr int N = 64, BYTES = N * sizeof(int);

__global__ void add(int *to, const int *from, int amount) {
    to[threadIdx.x] = from[threadIdx.x] + amount;
}
__global__ void clustered(int *data) { atomicAdd(data + threadIdx.x, 1); }
__global__ void fetch(int *to, cudaTextureObject_t from) {
    to[threadIdx.x] = 2 * tex2D<int>(from, threadIdx.x, 0);
}

static void own_mapping(int *data) {
    constexpr size_t SIZE = 2 << 20;
    CUdeviceptr address;
    CUmemGenericAllocationHandle memory;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemAddressReserve(&address, SIZE, 0, 0, 0));
    CHECK(cuMemCreate(&memory, SIZE, &properties, 0));
    CHECK(cuMemMap(address, SIZE, 0, memory, 0));
    CHECK(cuMemSetAccess(address, SIZE, &access, 1));
    add<<<1, N>>>(reinterpret_cast<int *>(address), data, 10);
    CHECK(cudaMemcpy(data, reinterpret_cast<int *>(address), BYTES, cudaMemcpyDeviceToDevice));
}

static void texture(int *data) {
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    cudaResourceDesc resource = {cudaResourceTypeArray};
    cudaTextureDesc sampling = {};
    cudaTextureObject_t object;
    cudaArray_t &array = resource.res.array.array;
    cudaMipmappedArray_t mipmap;
    CHECK(cudaMallocMipmappedArray(&mipmap, &format, make_cudaExtent(N, 1, 0), 1));
    CHECK(cudaGetMipmappedArrayLevel(&array, mipmap, 0));
    CHECK(cudaMemcpy2DToArray(array, 0, 0, data, BYTES, BYTES, 1, cudaMemcpyDeviceToDevice));
    CHECK(cudaCreateTextureObject(&object, &resource, &sampling, nullptr));
    fetch<<<1, N>>>(data, object);
}

static void cluster(int *data) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {2, N, 0, 0, &attribute, 1};
    CHECK(cudaLaunchKernelEx(&config, clustered, data));
}

static void second_context(int *data) {
    int *other, values[N];
    CUcontext context;
    CHECK(cudaMemcpy(values, data, BYTES, cudaMemcpyDeviceToHost));
    CHECK(cuCtxCreate(&context, nullptr, 0, 0));
    CHECK(cudaMalloc(&other, BYTES));
    CHECK(cudaMemcpy(other, values, BYTES, cudaMemcpyHostToDevice));
    add<<<1, N>>>(other, other, 100);
    CHECK(cudaMemcpy(values, other, BYTES, cudaMemcpyDeviceToHost));
    CHECK(cuCtxDestroy(context));
    CHECK(cudaMemcpy(data, values, BYTES, cudaMemcpyHostToDevice));
}

int main() {
    int *data, result[N];
    CHECK(cudaMalloc(&data, BYTES));
    CHECK(cudaMemset(data, 0, BYTES));
    add<<<1, N>>>(data, data, 1);
    own_mapping(data);
    texture(data);
    cluster(data);
    second_context(data);
    add<<<1, N>>>(data, data, 1000);
    CHECK(cudaMemcpy(result, data, BYTES, cudaMemcpyDeviceToHost));
    for (int value : result) EXPECT(value == 1124);
    puts("ok");
}
