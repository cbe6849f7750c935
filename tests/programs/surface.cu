// A kernel keeps its state in a level of a mipmap, which lies outside the program's allocations.
__global__ void count(cudaSurfaceObject_t surface) { surf1Dwrite(surf1Dread<int>(surface, 0) + 1, surface, 0); }

__global__ void nothing() {}

int main() {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    cudaMipmappedArray_t mipmap;
    cudaMallocMipmappedArray(&mipmap, &format, make_cudaExtent(32, 0, 0), 1, cudaArraySurfaceLoadStore);
    cudaGetMipmappedArrayLevel(&resource.res.array.array, mipmap, 0);
    cudaSurfaceObject_t surface;
    cudaCreateSurfaceObject(&surface, &resource);
    nothing<<<1, 1>>>();
    count<<<1, 1>>>(surface);
    return cudaDeviceSynchronize();
}
