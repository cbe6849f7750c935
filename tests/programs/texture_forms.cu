// Runs each form of texture and surface instruction on seeded objects, and prints a hash of each
// form's results. Usage: texture_forms OBJECTS SAMPLES [v]. With `v`, it prints every sample.
#include "check.h"
#include <stdint.h>
#include <string.h>

typedef void (*Kernel)(unsigned long long object, uint4 *io, int count);

// The instruction has the results %0 to %3, the object %4 and the inputs %5 to %8. Stores are made by
// one thread, since their order matters.
#define KERNEL(name, instruction)                                                        \
    __global__ void name(unsigned long long object, uint4 *io, int count) {              \
        for (int at = threadIdx.x; at < count; at += blockDim.x) {                       \
            uint4 in = io[at], out = {};                                                 \
            asm volatile("{ .reg .b16 low, high; .reg .b64 wide; " instruction "; }"     \
                         : "+r"(out.x), "+r"(out.y), "+r"(out.z), "+r"(out.w)            \
                         : "l"(object), "r"(in.x), "r"(in.y), "r"(in.z), "r"(in.w));     \
            io[at] = out;                                                                \
        }                                                                                \
    }
#define ALL "{%0, %1, %2, %3}"
KERNEL(fetch, "tex.1d.v4.u32.s32 " ALL ", [%4, {%5}]")
KERNEL(line, "tex.1d.v4.f32.f32 " ALL ", [%4, {%5}]")
KERNEL(plane, "tex.2d.v4.s32.f32 " ALL ", [%4, {%5, %6}]")
KERNEL(volume, "tex.3d.v4.f32.f32 " ALL ", [%4, {%5, %6, %7, %7}]")
KERNEL(lines, "tex.a1d.v4.f32.f32 " ALL ", [%4, {%7, %5}]")
KERNEL(planes, "tex.a2d.v4.f32.f32 " ALL ", [%4, {%7, %5, %6, %6}]")
KERNEL(gather_r, "tld4.r.2d.v4.f32.f32 " ALL ", [%4, {%5, %6}]")
KERNEL(gather_g, "tld4.g.2d.v4.u32.f32 " ALL ", [%4, {%5, %6}]")
KERNEL(gather_a, "tld4.a.2d.v4.f32.f32 " ALL ", [%4, {%5, %6}]")
KERNEL(texture_size, "txq.width.b32 %0, [%4]; txq.height.b32 %1, [%4]; txq.depth.b32 %2, [%4]")
KERNEL(surface_size, "suq.width.b32 %0, [%4]; suq.height.b32 %1, [%4]; suq.depth.b32 %2, [%4]")
KERNEL(load_line, "suld.b.1d.b8.clamp {low}, [%4, {%5}]; cvt.u32.u16 %0, low")
KERNEL(load_plane, "suld.b.2d.cg.v4.b32.zero " ALL ", [%4, {%5, %6}]")
KERNEL(load_volume, "suld.b.3d.v2.b16.clamp {low, high}, [%4, {%5, %6, %7, %7}]; mov.b32 %0, {low, high}")
KERNEL(load_lines, "suld.b.a1d.b64.zero {wide}, [%4, {%7, %5}]; mov.b64 {%0, %1}, wide")
KERNEL(load_planes, "suld.b.a2d.b32.clamp {%0}, [%4, {%7, %5, %6, %6}]")
KERNEL(store_line, "sust.b.1d.b32.zero [%4, {%5}], {%8}")
KERNEL(store_plane, "mov.b32 {low, high}, %8; sust.b.2d.v2.b8.clamp [%4, {%5, %6}], {low, high}")
KERNEL(store_volume, "sust.b.3d.v2.b32.zero [%4, {%5, %6, %7, %7}], {%8, %5}")
KERNEL(store_lines, "mov.b32 {low, high}, %8; sust.b.a1d.b16.clamp [%4, {%7, %5}], {low}")
KERNEL(store_planes, "sust.b.a2d.v4.b32.clamp [%4, {%7, %5, %6, %6}], {%8, %5, %6, %7}")

enum Memory { LINEAR, PITCHED, LINE, PLANE, VOLUME, LINES, PLANES };
enum Use { SAMPLE, GATHER, LOAD, STORE };
struct Form {
    const char *name;
    Kernel kernel;
    Memory memory;
    Use use;
    // The size of an access to a surface.
    int bytes;
};
#define FORM(kernel, memory, ...) {#kernel " of " #memory, kernel, memory, __VA_ARGS__}
static const Form FORMS[] = {
    FORM(fetch, LINEAR, SAMPLE), FORM(line, LINE, SAMPLE), FORM(line, PLANE, SAMPLE),
    FORM(line, PITCHED, SAMPLE), FORM(plane, LINE, SAMPLE), FORM(plane, PLANE, SAMPLE),
    FORM(plane, PITCHED, SAMPLE), FORM(volume, VOLUME, SAMPLE), FORM(lines, LINES, SAMPLE),
    FORM(planes, PLANES, SAMPLE), FORM(gather_r, PLANE, GATHER), FORM(gather_g, PLANE, GATHER),
    FORM(gather_a, PLANE, GATHER),
    FORM(texture_size, LINE, SAMPLE), FORM(texture_size, PLANE, SAMPLE),
    FORM(texture_size, PITCHED, SAMPLE), FORM(texture_size, VOLUME, SAMPLE),
    FORM(texture_size, LINES, SAMPLE), FORM(texture_size, PLANES, SAMPLE),
    FORM(surface_size, LINE, LOAD, 1), FORM(surface_size, PLANE, LOAD, 1),
    FORM(surface_size, VOLUME, LOAD, 1), FORM(surface_size, LINES, LOAD, 1),
    FORM(surface_size, PLANES, LOAD, 1), FORM(load_line, LINE, LOAD, 1),
    FORM(load_plane, PLANE, LOAD, 16), FORM(load_volume, VOLUME, LOAD, 4),
    FORM(load_lines, LINES, LOAD, 8), FORM(load_planes, PLANES, LOAD, 4),
    FORM(store_line, LINE, STORE, 4), FORM(store_plane, PLANE, STORE, 2),
    FORM(store_volume, VOLUME, STORE, 8), FORM(store_lines, LINES, STORE, 2),
    FORM(store_planes, PLANES, STORE, 16),
};

static uint64_t state, hash;
static uint32_t word() { return (state = state * 6364136223846793005 + 1442695040888963407) >> 32; }
static int below(int count) { return word() % count; }
template <class T, int N> static T one_of(const T (&values)[N]) { return values[below(N)]; }
static void add_to_hash(const void *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at++) hash = (hash ^ ((const uint8_t *)data)[at]) * 0x100000001b3;
}
static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static const uint32_t FLOATS[] = {0, 0x80000000, 1, 0x807fffff, 0x800000, 0xffffff, 0x80800000, 0x3f800000,
                                  0x7f7fffff, 0xff7fffff, 0x7f800000, 0xff800000, 0x7fc12345, 0xff800001};
static const uint32_t HALVES[] = {0, 0x8000, 1, 0x83ff, 0x400, 0x3c00, 0x7bff, 0x7c00, 0xfc00, 0x7e12, 0xfc01};

// One channel. The style is one of: any bits, special values, similar sizes, and tiny sizes.
static uint32_t channel(int style, int bits, bool is_float) {
    uint32_t any = word();
    if (style == 0 || (!is_float && style != 1)) return any;
    if (!is_float) return (1u << (bits - 1)) * below(2) + any % 3 - 1;
    if (style == 1) return bits == 16 ? one_of(HALVES) : one_of(FLOATS);
    uint32_t exponent = below(6) + (style == 3 ? 0 : bits == 16 ? 12 : 124);
    return bits == 16 ? (any & 0x83ff) | exponent << 10 : (any & 0x807fffff) | exponent << 23;
}

// Most lie within a few units in the last place of where a weight or a texel changes.
static uint32_t coordinate(int size, bool is_normalised) {
    int style = below(16), step = style < 6 ? 256 : 1;
    if (style == 15) return one_of(FLOATS);
    if (style == 14) return word();
    int position = style % 2 ? below(512 * size / step + 1) : below(3072 * size / step) - 1280 * size / step;
    uint32_t bits = bits_of(position * (double)step / 512 / (is_normalised ? size : 1));
    return bits + below(5) - 2;
}

static int index_near(int size) {
    static const int FAR[] = {65536, 65537, 1 << 26, -65536};
    return below(16) ? below(size + 4) - 2 : one_of(FAR);
}

static cudaTextureDesc sampling(const cudaChannelFormatDesc &format) {
    cudaTextureDesc texture = {};
    bool is_float = format.f == cudaChannelFormatKindFloat;
    bool normalises = !is_float && format.x < 32 && below(4);
    for (auto &mode : texture.addressMode) mode = (cudaTextureAddressMode)below(4);
    texture.readMode = (cudaTextureReadMode)normalises;
    texture.filterMode = (cudaTextureFilterMode)((is_float || normalises) && below(4));
    texture.normalizedCoords = below(2);
    texture.maxAnisotropy = below(2);
    texture.mipmapFilterMode = (cudaTextureFilterMode)(texture.filterMode && below(2));
    texture.disableTrilinearOptimization = below(2);
    for (float &colour : texture.borderColor) {
        uint32_t bits = is_float || normalises ? bits_of((below(24001) - 12000) / 10000.0) : word();
        memcpy(&colour, &bits, sizeof bits);
    }
    return texture;
}

static void run(const Form &form, uint4 *io, int samples, bool is_verbose) {
    static const int BITS[] = {8, 16, 32}, CHANNELS[] = {1, 2, 4}, LARGE[] = {1000, 8192, 8193, 16383};
    bool is_surface = form.use >= LOAD, is_array = form.memory >= LINE, is_layered = form.memory >= LINES;
    auto kind = (cudaChannelFormatKind)below(3);
    int bits = one_of(BITS), channels = one_of(CHANNELS);
    if (kind == cudaChannelFormatKindFloat && bits == 8) bits = 32;
    auto format = cudaCreateChannelDesc(bits, bits * (channels > 1), bits * (channels > 2), bits * (channels > 2), kind);
    int axes = form.memory == VOLUME ? 3 : form.memory == PLANE || form.memory == PITCHED || form.memory == PLANES ? 2 : 1;
    int size[3] = {1, 1, 1}, texel = bits / 8 * channels;
    for (int axis = 0; axis < 3; axis++)
        if (axis < axes || (axis == 2 && is_layered)) size[axis] = 1 + below(axes == 3 ? 5 : 9);
    if (!is_surface && below(12) == 0) {
        size[0] = size[1] = size[2] = 1;
        for (int axis = 0; axis < axes; axis++) size[axis] = 3 - (axes == 3);
        size[below(axes)] = form.memory == LINE && below(2) ? 65537 : one_of(LARGE);
    }
    while (is_surface && size[0] * texel % form.bytes) size[0]++;

    size_t row = size[0] * texel, bytes = row * size[1] * size[2];
    uint8_t *texels = (uint8_t *)malloc(bytes);
    int style = below(4);
    for (size_t at = 0; at < bytes; at += bits / 8) {
        uint32_t value = channel(style, bits, kind == cudaChannelFormatKindFloat);
        memcpy(texels + at, &value, bits / 8);
    }
    cudaResourceDesc resource = {};
    cudaMemcpy3DParms copy = {};
    void *memory = nullptr;
    if (is_array) {
        auto extent = make_cudaExtent(size[0], axes > 1 ? size[1] : 0, axes > 2 || is_layered ? size[2] : 0);
        int flags = is_layered * cudaArrayLayered | is_surface * cudaArraySurfaceLoadStore |
                    (form.use == GATHER) * cudaArrayTextureGather;
        CHECK(cudaMalloc3DArray(&copy.dstArray, &format, extent, flags));
        copy.srcPtr = make_cudaPitchedPtr(texels, row, size[0], size[1]);
        copy.extent = make_cudaExtent(size[0], size[1], size[2]);
        copy.kind = cudaMemcpyDefault;
        CHECK(cudaMemcpy3D(&copy));
        resource.res.array.array = copy.dstArray;
    } else {
        size_t pitch = (row + 63) / 32 * 32;
        CHECK(cudaMalloc(&memory, pitch * size[1]));
        CHECK(cudaMemset(memory, 0x5a, pitch * size[1]));
        CHECK(cudaMemcpy2D(memory, pitch, texels, row, row, size[1], cudaMemcpyDefault));
        resource.resType = form.memory == LINEAR ? cudaResourceTypeLinear : cudaResourceTypePitch2D;
        if (form.memory == LINEAR) resource.res.linear = {memory, format, row + below(texel)};
        else resource.res.pitch2D = {memory, format, (size_t)size[0], (size_t)size[1], pitch};
    }
    unsigned long long object;
    cudaTextureDesc texture = sampling(format);
    CHECK(is_surface ? cudaCreateSurfaceObject(&object, &resource) : cudaCreateTextureObject(&object, &resource, &texture, nullptr));

    uint4 *in = (uint4 *)malloc(2 * samples * sizeof(uint4)), *out = in + samples;
    for (int at = 0; at < samples; at++) {
        uint32_t *words = &in[at].x;
        for (int axis = 0; axis < 3; axis++) {
            bool is_index = is_surface || form.memory == LINEAR || (axis == 2 && is_layered);
            words[axis] = is_index ? index_near(size[axis]) : coordinate(size[axis], texture.normalizedCoords);
        }
        if (is_surface) words[0] = index_near(row / form.bytes) * form.bytes;
        words[3] = word();
    }
    CHECK(cudaMemcpy(io, in, samples * sizeof(uint4), cudaMemcpyDefault));
    form.kernel<<<1, form.use == STORE ? 1 : 64>>>(object, io, samples);
    CHECK(cudaMemcpy(out, io, samples * sizeof(uint4), cudaMemcpyDefault));
    add_to_hash(out, samples * sizeof(uint4));
    if (form.use == STORE) {
        copy = {copy.dstArray, {}, {}, nullptr, {}, copy.srcPtr, copy.extent, cudaMemcpyDefault};
        CHECK(cudaMemcpy3D(&copy));
        add_to_hash(texels, bytes);
    }
    for (int at = 0; is_verbose && at < samples; at++)
        printf("%s, kind %d, %d x %d bits, size %d %d %d, modes %d%d%d, filter %d, normalised %d %d: %x %x %x gives %x %x %x %x\n",
               form.name, kind, channels, bits, size[0], size[1], size[2], texture.addressMode[0], texture.addressMode[1],
               texture.addressMode[2], texture.filterMode, texture.normalizedCoords, texture.readMode, in[at].x, in[at].y,
               in[at].z, out[at].x, out[at].y, out[at].z, out[at].w);
    CHECK(is_surface ? cudaDestroySurfaceObject(object) : cudaDestroyTextureObject(object));
    CHECK(is_array ? cudaFreeArray(resource.res.array.array) : cudaFree(memory));
    free(texels);
    free(in);
}

int main(int argc, char **argv) {
    EXPECT(argc >= 3);
    int objects = atoi(argv[1]), samples = atoi(argv[2]);
    uint4 *io;
    CHECK(cudaMalloc(&io, samples * sizeof(uint4)));
    for (const Form &form : FORMS) {
        hash = 0;
        add_to_hash(form.name, strlen(form.name));
        state = hash;
        bool is_query = strstr(form.name, "size");
        for (int object = 0; object < (is_query ? 3 : objects); object++) run(form, io, is_query ? 1 : samples, argc > 3);
        printf("%s: %016llx\n", form.name, (unsigned long long)hash);
    }
}
