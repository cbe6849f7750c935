// Smooths an image several times: each step filters one array into another, through a surface.
// With `native`, some steps are done in ways that only a GPU has. With a number, a kernel fails.
#include "check.h"
#include <string.h>

constexpr int WIDTH = 13, HEIGHT = 6, STEPS = 4, ROW = WIDTH * sizeof(float);

__device__ int steps_done;

// Halfway between two texels, the filter gives their mean.
__global__ void smooth(cudaTextureObject_t from, cudaTextureObject_t bias, cudaSurfaceObject_t to) {
    int x = threadIdx.x, y = blockIdx.x;
    surf2Dwrite(tex2D<float>(from, x + 1.0f, y + 0.5f) + tex1Dfetch<short>(bias, x), to, 4 * x, y);
    if (x + y == 0) steps_done++;
}

// It does the same with an instruction that warpguard leaves to the hardware.
__global__ void smooth_level(cudaTextureObject_t from, cudaTextureObject_t bias, cudaSurfaceObject_t to) {
    int x = threadIdx.x, y = blockIdx.x;
    surf2Dwrite(tex2DLod<float>(from, x + 1.0f, y + 0.5f, 0) + tex1Dfetch<short>(bias, x), to, 4 * x, y);
    if (x + y == 0) steps_done++;
}

__global__ void misuse(int way, cudaTextureObject_t texture, cudaSurfaceObject_t surface) {
    if (way == 1) surf2Dwrite(1, surface, ROW, 0);
    if (way == 2) surf2Dwrite(tex2D<float>(texture + 1000, 0, 0), surface, 0, 0);
    if (way == 3) surf2Dwrite(tex3D<float>(texture, 0, 0, 0), surface, 0, 0);
}

// The calls that describe objects give back what the program has said, and refuse what is wrong.
static void check_descriptions(cudaArray_t array, cudaTextureObject_t texture, cudaResourceDesc shorts) {
    cudaChannelFormatDesc format;
    cudaExtent extent;
    cudaResourceDesc resource;
    cudaTextureDesc sampling;
    CHECK(cudaArrayGetInfo(&format, &extent, nullptr, array));
    EXPECT(format.x == 32 && format.y == 0 && format.f == cudaChannelFormatKindFloat);
    EXPECT(extent.width == WIDTH && extent.height == HEIGHT && extent.depth == 0);
    CHECK(cudaGetTextureObjectResourceDesc(&resource, texture));
    CHECK(cudaGetTextureObjectTextureDesc(&sampling, texture));
    EXPECT(resource.res.array.array == array && sampling.filterMode == cudaFilterModeLinear);
    EXPECT(cudaCreateTextureObject(&texture, &shorts, &sampling, nullptr) == cudaErrorInvalidFilterSetting);
    format = cudaCreateChannelDesc<float3>();
    EXPECT(cudaMallocArray(&array, &format, 4, 4) == cudaErrorInvalidChannelDescriptor);
    float row[WIDTH];
    EXPECT(cudaMemcpy2DFromArray(row, ROW, resource.res.array.array, 4, 0, ROW, 1, cudaMemcpyDefault) == cudaErrorInvalidValue);
    cudaGetLastError();
}

int main(int argc, char **argv) {
    bool is_native = argc > 1 && !strcmp(argv[1], "native");
    float image[HEIGHT][WIDTH], found[HEIGHT][WIDTH], *staged;
    short bias[WIDTH];
    for (int at = 0; at < WIDTH * HEIGHT; at++) image[at / WIDTH][at % WIDTH] = at * at % 97;
    for (int x = 0; x < WIDTH; x++) bias[x] = x - 5;

    cudaResourceDesc shorts = {cudaResourceTypeLinear};
    shorts.res.linear = {nullptr, cudaCreateChannelDesc<short>(), sizeof bias};
    CHECK(cudaMalloc(&shorts.res.linear.devPtr, sizeof bias));
    CHECK(cudaMemcpy(shorts.res.linear.devPtr, bias, sizeof bias, cudaMemcpyHostToDevice));
    cudaTextureDesc sampling = {};
    cudaTextureObject_t biases, textures[2];
    CHECK(cudaCreateTextureObject(&biases, &shorts, &sampling, nullptr));
    sampling.filterMode = cudaFilterModeLinear;
    cudaArray_t arrays[2];
    cudaSurfaceObject_t surfaces[2];
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    for (int at = 0; at < 2; at++) {
        cudaResourceDesc resource = {cudaResourceTypeArray};
        CHECK(cudaMallocArray(&arrays[at], &format, WIDTH, HEIGHT, cudaArraySurfaceLoadStore));
        resource.res.array.array = arrays[at];
        CHECK(cudaCreateTextureObject(&textures[at], &resource, &sampling, nullptr));
        CHECK(cudaCreateSurfaceObject(&surfaces[at], &resource));
    }
    check_descriptions(arrays[0], textures[0], shorts);

    // The image arrives in pieces, by each kind of copy.
    CHECK(cudaMalloc(&staged, sizeof image));
    CHECK(cudaMemcpy(staged, image, sizeof image, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyToArray(arrays[1], 0, 0, image, 8, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyToArray(arrays[1], 8, 0, &image[0][2], 3 * ROW - 8, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpy2DArrayToArray(arrays[0], 0, 0, arrays[1], 0, 0, ROW, 3));
    CHECK(cudaMemcpy2DToArrayAsync(arrays[0], 0, 3, staged + 3 * WIDTH, ROW, ROW, 3, cudaMemcpyDeviceToDevice));
    if (argc > 1 && !is_native) {
        misuse<<<1, 1>>>(atoi(argv[1]), textures[0], surfaces[1]);
        CHECK(cudaDeviceSynchronize());
    }

    for (int step = 0; step < STEPS; step++) {
        auto kernel = is_native && step == 1 ? smooth_level : smooth;
        kernel<<<HEIGHT, WIDTH>>>(textures[step % 2], biases, surfaces[1 - step % 2]);
        for (auto &row : image)
            for (int x = 0; x < WIDTH; x++) row[x] = (row[x] + row[x + (x + 1 < WIDTH)]) / 2 + bias[x];
        if (is_native && step == 2) {
            // A graph copies the first row of the latest image over its last.
            cudaStream_t stream;
            cudaGraph_t graph;
            cudaGraphExec_t ready;
            CHECK(cudaStreamCreate(&stream));
            CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
            CHECK(cudaMemcpy2DFromArrayAsync(staged, ROW, arrays[1], 0, 0, ROW, 1, cudaMemcpyDefault, stream));
            CHECK(cudaMemcpy2DToArrayAsync(arrays[1], 0, HEIGHT - 1, staged, ROW, ROW, 1, cudaMemcpyDefault, stream));
            CHECK(cudaStreamEndCapture(stream, &graph));
            CHECK(cudaGraphInstantiate(&ready, graph));
            CHECK(cudaGraphLaunch(ready, stream));
            memcpy(image[HEIGHT - 1], image[0], ROW);
        }
    }
    int steps;
    CHECK(cudaMemcpyFromArray(found, arrays[0], 0, 0, sizeof found, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpyFromSymbol(&steps, steps_done, sizeof steps));
    EXPECT(!memcmp(found, image, sizeof image) && steps == STEPS);
    CHECK(cudaDestroyTextureObject(textures[0]));
    CHECK(cudaDestroySurfaceObject(surfaces[0]));
    CHECK(cudaFreeArray(arrays[0]));
    CHECK(cudaDeviceReset());
    puts("ok");
}
