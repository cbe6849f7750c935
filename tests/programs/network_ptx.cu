// The part of network.cu that keeps its PTX. Its kernel writes both numbers and indices.

__global__ void with_ptx(float *data, int *order) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    data[at] = data[at] * 0.75f + 0.125f;
    order[at] = blockDim.x - 1 - threadIdx.x;
}

void scale_with_ptx(float *data, int *order) { with_ptx<<<8, 16>>>(data, order); }
