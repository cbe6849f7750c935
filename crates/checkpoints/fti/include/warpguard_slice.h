/* What fti.h and cuda_backup.h share: a launch in slices of blocks, between which it can be saved.
 * Every slice has the whole grid, and the blocks outside it return at once. */
#ifndef WARPGUARD_SLICE_H
#define WARPGUARD_SLICE_H

#include <stdbool.h>
#include <stdint.h>

struct warpguard_slice {
    uint64_t start, end;
    /* Unless it is null, the kernel's CONTINUE sets it. */
    unsigned *reached;
};

struct warpguard_step {
    double quantum;
    uint64_t blocks, wave;
    bool failed, missed_continue;
};

#ifdef __CUDACC__
#include <cuda_runtime.h>

#include <type_traits>

extern "C" {
void warpguard_describe_launch(const void *site, const char *kernel, int line, const uint32_t shape[6], size_t shared);
void warpguard_describe_number(const void *bytes, size_t len);
void warpguard_describe_struct(const void *bytes, size_t len);
void warpguard_describe_target(const void *address);
void warpguard_describe_source(const void *address);
void warpguard_describe_handle(unsigned long long handle);
void warpguard_handle_created(unsigned long long handle);
void warpguard_handle_destroyed(unsigned long long handle);
void warpguard_module_variable(void **module, void *symbol, const char *name, size_t len, bool is_constant,
                               void *(*locate)(void **module, void *symbol));

/* CUDA has no call that lists a module's variables. The code that nvcc appends to this file registers each of them, so
 * these declarations send its calls through the two functions below. */
#define WARPGUARD_VARIABLE(symbol_type) \
    void **module, symbol_type symbol, char *address, const char *name, int external, size_t len, int constant, int global
void warpguard_cuda_register_variable(WARPGUARD_VARIABLE(char *)) __asm__("__cudaRegisterVar");
void warpguard_cuda_register_managed(WARPGUARD_VARIABLE(void **)) __asm__("__cudaRegisterManagedVar");
char warpguard_cuda_init_module(void **module) __asm__("__cudaInitModule");
#ifndef __CUDA_ARCH__
void __cudaRegisterVar(WARPGUARD_VARIABLE(char *)) __asm__("warpguard_register_variable");
void __cudaRegisterManagedVar(WARPGUARD_VARIABLE(void **)) __asm__("warpguard_register_managed");
#endif

static inline void *warpguard_locate_variable(void **, void *symbol) {
    void *address = nullptr;
    return cudaGetSymbolAddress(&address, (const void *)symbol) == cudaSuccess ? address : nullptr;
}

static inline void *warpguard_locate_managed(void **module, void *symbol) {
    return warpguard_cuda_init_module(module) ? *(void **)symbol : nullptr;
}

__attribute__((weak, visibility("hidden"))) void warpguard_register_variable(WARPGUARD_VARIABLE(char *)) {
    warpguard_cuda_register_variable(module, symbol, address, name, external, len, constant, global);
    if (!external) warpguard_module_variable(module, symbol, name, len, constant, warpguard_locate_variable);
}

__attribute__((weak, visibility("hidden"))) void warpguard_register_managed(WARPGUARD_VARIABLE(void **)) {
    warpguard_cuda_register_managed(module, symbol, address, name, external, len, constant, global);
    if (!external) warpguard_module_variable(module, symbol, name, len, constant, warpguard_locate_managed);
}
}

/* The memory behind a texture or a surface can't be found from its handle, so the library is told which handles exist. */
static inline cudaError_t warpguard_created(cudaError_t error, const unsigned long long *handle) {
    if (error == cudaSuccess) warpguard_handle_created(*handle);
    return error;
}

static inline cudaError_t warpguard_create_texture(cudaTextureObject_t *texture, const cudaResourceDesc *resource,
                                                   const cudaTextureDesc *sampling, const cudaResourceViewDesc *view) {
    return warpguard_created(cudaCreateTextureObject(texture, resource, sampling, view), texture);
}

static inline cudaError_t warpguard_create_surface(cudaSurfaceObject_t *surface, const cudaResourceDesc *resource) {
    return warpguard_created(cudaCreateSurfaceObject(surface, resource), surface);
}

static inline cudaError_t warpguard_destroy_texture(cudaTextureObject_t texture) {
    return warpguard_handle_destroyed(texture), cudaDestroyTextureObject(texture);
}

static inline cudaError_t warpguard_destroy_surface(cudaSurfaceObject_t surface) {
    return warpguard_handle_destroyed(surface), cudaDestroySurfaceObject(surface);
}

#define cudaCreateTextureObject warpguard_create_texture
#define cudaCreateSurfaceObject warpguard_create_surface
#define cudaDestroyTextureObject warpguard_destroy_texture
#define cudaDestroySurfaceObject warpguard_destroy_surface

/* Padding may hold anything, and must not count as a difference between two runs. */
template <typename T> void warpguard_clear_padding(T *, std::false_type) {}
template <typename T> void warpguard_clear_padding(T *value, std::true_type) {
    (void)value;
#if defined(__has_builtin) && !defined(__CUDA_ARCH__)
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(value);
#endif
#endif
}

template <typename T> void warpguard_argument(T &value) {
    if ((std::is_arithmetic<T>::value || std::is_enum<T>::value) && sizeof value <= 8) {
        warpguard_describe_number(&value, sizeof value);
    } else if (!std::is_same<T, decltype(nullptr)>::value) {
        warpguard_clear_padding(&value, std::is_trivially_copyable<T>());
        warpguard_describe_struct(&value, sizeof value);
    }
}

/* Textures and surfaces have this type. */
static inline void warpguard_argument(unsigned long long &value) {
    warpguard_describe_number(&value, sizeof value);
    warpguard_describe_handle(value);
}

template <typename T> void warpguard_argument(T *&pointer) {
    if (std::is_const<T>::value) warpguard_describe_source((const void *)pointer);
    else if (!std::is_function<T>::value) warpguard_describe_target((const void *)pointer);
}

static inline uint64_t warpguard_count(dim3 size) { return (uint64_t)size.x * size.y * size.z; }

/* No fewer than the blocks that the current device runs at once. */
static inline uint64_t warpguard_wave(dim3 block) {
    int device = 0, sms = 1, threads = 1;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device);
    return (uint64_t)sms * (threads / (warpguard_count(block) < 64 ? 64 : warpguard_count(block)));
}

/* Tells the library how the kernel is launched. `site` differs between all places that launch one. */
template <typename... T>
void warpguard_describe(warpguard_step *step, const void *site, const char *kernel, int line, double quantum, dim3 grid,
                        dim3 block, size_t shared, T... arguments) {
    const uint32_t shape[6] = {grid.x, grid.y, grid.z, block.x, block.y, block.z};
    warpguard_describe_launch(site, kernel, line, shape, shared);
    const int each[] = {0, (warpguard_argument(arguments), 0)...};
    (void)each;
    step->quantum = quantum, step->blocks = warpguard_count(grid), step->wave = warpguard_wave(block);
}

static __device__ unsigned warpguard_reached;

/* Gives CUDA's last error, which the program may have handled and may still ask for, so it is not cleared. */
static inline cudaError_t warpguard_before_slice(warpguard_slice *slice, cudaStream_t stream) {
    const cudaError_t earlier = cudaPeekAtLastError();
    if (cudaGetSymbolAddress((void **)&slice->reached, warpguard_reached) == cudaSuccess)
        cudaMemsetAsync(slice->reached, 0, sizeof(unsigned), stream);
    else slice->reached = nullptr;
    return earlier;
}

/* An earlier error hides a launch that fails with the same code, but that launch misses its CONTINUE. */
static inline void warpguard_after_slice(warpguard_step *step, warpguard_slice slice, cudaError_t earlier, cudaStream_t stream) {
    unsigned reached = 0;
    if (slice.reached) cudaMemcpyAsync(&reached, slice.reached, sizeof reached, cudaMemcpyDeviceToHost, stream);
    step->failed = cudaStreamSynchronize(stream) != cudaSuccess || cudaPeekAtLastError() != earlier;
    step->missed_continue = !reached;
}

__device__ static inline bool warpguard_is_outside(warpguard_slice slice) {
    const uint64_t block = blockIdx.x + gridDim.x * (blockIdx.y + (uint64_t)gridDim.y * blockIdx.z);
    if (slice.reached && block == 0) *slice.reached = 1;
    return block < slice.start || block >= slice.end;
}

#define WARPGUARD_KERNEL_DEF(name, ...) name(warpguard_slice warpguard_this_slice, ##__VA_ARGS__)

#define WARPGUARD_CONTINUE() \
    if (warpguard_is_outside(warpguard_this_slice)) return

/* `next` gives each slice, and is told how the one before has ended. */
#define WARPGUARD_SLICES(next, quantum, kernel, grid, block, shared, stream, ...)                                \
    do {                                                                                                         \
        static char warpguard_site;                                                                              \
        warpguard_slice warpguard_this_slice;                                                                    \
        warpguard_step warpguard_last = {};                                                                      \
        for (;;) {                                                                                               \
            warpguard_describe(&warpguard_last, &warpguard_site, #kernel, __LINE__, quantum, grid,               \
                               block, shared, ##__VA_ARGS__);                                                    \
            if (!next(&warpguard_this_slice, warpguard_last)) break;                                             \
            const cudaStream_t warpguard_stream = stream;                                                        \
            const cudaError_t warpguard_error = warpguard_before_slice(&warpguard_this_slice, warpguard_stream); \
            kernel<<<grid, block, shared, warpguard_stream>>>(warpguard_this_slice, ##__VA_ARGS__);              \
            warpguard_after_slice(&warpguard_last, warpguard_this_slice, warpguard_error, warpguard_stream);     \
        }                                                                                                        \
    } while (0)
#endif

#endif
