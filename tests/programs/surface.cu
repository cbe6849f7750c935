// A kernel keeps its state in an array, which lies outside the program's allocations.
__global__ void count(cudaSurfaceObject_t surface) { surf1Dwrite(surf1Dread<int>(surface, 0) + 1, surface, 0); }

__global__ void nothing() {}

int main() {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    cudaMallocArray(&resource.res.array.array, &format, 32, 0, cudaArraySurfaceLoadStore);
    cudaSurfaceObject_t surface;
    cudaCreateSurfaceObject(&surface, &resource);
    nothing<<<1, 1>>>();
    count<<<1, 1>>>(surface);
    return cudaDeviceSynchronize();
}
