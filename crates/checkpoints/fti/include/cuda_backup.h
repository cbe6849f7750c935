/* Checkpoints inside a kernel, for a CUDA program without MPI. Build it with nvcc and
 * `warpguard fti-config --cflags --libs`, and name a folder in the variable BACKUP_DIR. */
#ifndef WARPGUARD_CUDA_BACKUP_H
#define WARPGUARD_CUDA_BACKUP_H

#include <cuda_runtime.h>

#include "warpguard_slice.h"

extern "C" {
void warpguard_backup_track(void *address, uint64_t len);
void *warpguard_backup_forget(void *address);
void warpguard_backup_kernel(void);
bool warpguard_backup_slice(warpguard_slice *slice, warpguard_step step);
}

/* A restart checks that its input is the same, so new memory must not hold leftovers. */
static inline cudaError_t warpguard_tracked(cudaError_t error, void *const *address, size_t len) {
    if (error != cudaSuccess || len == 0) return error;
    warpguard_backup_track(*address, len);
    error = cudaMemset(*address, 0, len);
    return error != cudaSuccess ? error : cudaDeviceSynchronize();
}

template <typename T> cudaError_t BACKUP_cudaMalloc(T **address, size_t len) {
    return warpguard_tracked(cudaMalloc(address, len), (void **)address, len);
}

template <typename T>
cudaError_t BACKUP_cudaMallocManaged(T **address, size_t len, unsigned flags = cudaMemAttachGlobal) {
    return warpguard_tracked(cudaMallocManaged(address, len, flags), (void **)address, len);
}

template <typename T> cudaError_t BACKUP_cudaMallocPitch(T **address, size_t *pitch, size_t width, size_t height) {
    const cudaError_t error = cudaMallocPitch(address, pitch, width, height);
    return warpguard_tracked(error, (void **)address, error == cudaSuccess ? *pitch * height : 0);
}

static inline cudaError_t BACKUP_cudaMalloc3D(cudaPitchedPtr *pitched, cudaExtent extent) {
    const cudaError_t error = cudaMalloc3D(pitched, extent);
    return warpguard_tracked(error, &pitched->ptr, error == cudaSuccess ? pitched->pitch * extent.height * extent.depth : 0);
}

/* It takes the pointer, or the address of a pointer that lies in ordinary host memory. */
static inline cudaError_t BACKUP_cudaFree(void *address) { return cudaFree(warpguard_backup_forget(address)); }

#define BACKUP_KERNEL_DEF WARPGUARD_KERNEL_DEF
#define BACKUP_CONTINUE WARPGUARD_CONTINUE
#define BACKUP_KERNEL_LAUNCH(kernel, grid, block, shared, stream, ...)                                 \
    do {                                                                                               \
        warpguard_backup_kernel();                                                                     \
        WARPGUARD_SLICES(warpguard_backup_slice, 0, kernel, grid, block, shared, stream, ##__VA_ARGS__); \
    } while (0)

/* A slice needs no barrier and no flag for each thread, so one form serves blocks and threads. */
#define BACKUP_CONTINUE_THREAD BACKUP_CONTINUE
#define BACKUP_KERNEL_LAUNCH_THREAD BACKUP_KERNEL_LAUNCH

#endif
