//! The runtime API's view of the device.

use crate::args::Out;
use crate::constants::*;
use crate::cpu::device::{CONTEXT, attribute, check};
use crate::cpu::info;
use crate::cpu_driver::device as cpu;
use crate::driver::order;
use crate::entry::{Status, entries};
use crate::symbols::{KNOWN_VERSION, NEWEST_12};
use warpguard_cuda::driver::Handle;

/// The size of `cudaDeviceProp` in versions 12 and 13.
const SIZES: [usize; 2] = [1032, 1008];
/// The offset of `totalGlobalMem` in both versions.
const TOTAL_MEMORY: usize = 288;
/// The fields of `cudaDeviceProp` that aren't zero. Each has the attribute that gives its value,
/// and its offsets in versions 12 and 13. The offset is 0 where a version lacks the field.
const FIELDS: &[(i32, [usize; 2])] = &[
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, [296, 296]),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, [304, 304]),
    (CU_DEVICE_ATTRIBUTE_WARP_SIZE, [308, 308]),
    (CU_DEVICE_ATTRIBUTE_MAX_PITCH, [312, 312]),
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, [320, 320]),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, [324, 324]),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, [328, 328]),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, [332, 332]),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, [336, 336]),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, [340, 340]),
    (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, [344, 344]),
    (CU_DEVICE_ATTRIBUTE_CLOCK_RATE, [348, 0]),
    (CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, [352, 352]),
    (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, [360, 360]),
    (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, [364, 364]),
    (CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, [368, 368]),
    (CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT, [376, 376]),
    (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, [388, 384]),
    (CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, [400, 392]),
    (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, [604, 588]),
    (CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, [608, 0]),
    (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, [612, 592]),
    (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, [616, 596]),
    (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, [624, 604]),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, [640, 624]),
    (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, [648, 632]),
    (CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, [652, 636]),
    (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, [676, 656]),
    (CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, [684, 664]),
    (CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, [688, 668]),
    (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, [696, 672]),
    (CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, [712, 688]),
    (CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, [728, 704]),
    (CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, [744, 720]),
];

/// Fills in a `cudaDeviceProp`. `layout` is 0 for version 12, and 1 for version 13.
fn properties(out: Out<u8>, device: i32, layout: usize) -> Status {
    check(device)?;
    (0..SIZES[layout]).try_for_each(|at| out.element(at).set(0))?;
    out.set_text(&info().name, 256)?;
    out.element(TOTAL_MEMORY).cast().set(info().memory)?;
    let limits = crate::cpu::TEXTURE_LIMITS.iter().map(|&(which, _, offsets)| (which, offsets));
    let mut fields = FIELDS.iter().copied().chain(limits).filter(|(_, at)| at[layout] != 0);
    fields.try_for_each(|(which, at)| out.element(at[layout]).cast().set(attribute(which)))
}

entries! {
    ENTRIES: Cudart;

    fn cudaGetDeviceProperties(_, out: Out<u8>, device: i32) {
        properties(out, device, 1)
    }
    fn cudaGetDeviceProperties_v2 | cudaGetDeviceProperties_cuda12(_, out: Out<u8>, device: i32) {
        properties(out, device, 0)
    }
    fn cudaRuntimeGetVersion | cudaDriverGetVersion(_, out: Out<i32>) {
        out.set(KNOWN_VERSION)
    }
    fn cudaRuntimeGetVersion_cuda12(_, out: Out<i32>) {
        out.set(NEWEST_12)
    }

    fn cudaSetDevice | cudaInitDevice(_, device: i32) {
        check(device)
    }
    fn cudaGetDevice | cudaChooseDevice | cudaGetDeviceFlags | cudaDeviceGetCacheConfig
        | cudaDeviceGetSharedMemConfig(_, out: Out<i32>)
    {
        out.set(0)
    }
    fn cudaSetDeviceFlags | cudaSetValidDevices | cudaDeviceSetCacheConfig
        | cudaThreadSetCacheConfig | cudaDeviceSetSharedMemConfig | cudaProfilerStart
        | cudaProfilerStop | cudaCtxResetPersistingL2Cache | cudaMemPoolDestroy
        | cudaMemPoolSetAttribute | cudaMemPoolSetAccess | cudaMemPoolTrimTo
        | cudaDeviceSetMemPool(_)
    {
        Ok(())
    }

    fn cudaGetDeviceCount(call, out: Out<i32>) {
        cpu::cuDeviceGetCount(call, out)
    }
    fn cudaDeviceGetAttribute(call, out: Out<u32>, which: i32, device: i32) {
        cpu::cuDeviceGetAttribute(call, out, which, device)
    }
    fn cudaDeviceGetPCIBusId(call, out: Out<u8>, len: i32, device: i32) {
        cpu::cuDeviceGetPCIBusId(call, out, len, device)
    }
    fn cudaDeviceCanAccessPeer(call, out: Out<i32>, device: i32, peer: i32) {
        cpu::cuDeviceCanAccessPeer(call, out, device, peer)
    }
    fn cudaDeviceGetStreamPriorityRange(call, least: Out<i32>, greatest: Out<i32>) {
        cpu::cuCtxGetStreamPriorityRange(call, least, greatest)
    }
    fn cudaDeviceGetDefaultMemPool | cudaDeviceGetMemPool(call, out: Out<Handle>, device: i32) {
        cpu::cuDeviceGetDefaultMemPool(call, out, device)
    }
    fn cudaMemPoolGetAttribute(call, pool: Handle, which: i32, out: Out<u64>) {
        cpu::cuMemPoolGetAttribute(call, pool, which, out)
    }
    fn cudaMemGetInfo(call, free: Out<u64>, total: Out<u64>) {
        cpu::cuMemGetInfo_v2(call, free, total)
    }
    fn cudaDeviceGetLimit | cudaThreadGetLimit(call, out: Out<u64>, limit: i32) {
        cpu::cuCtxGetLimit(call, out, limit)
    }
    fn cudaDeviceSetLimit | cudaThreadSetLimit(call, limit: i32, value: u64) {
        order::cuCtxSetLimit(call, limit, value)
    }
    fn cudaDeviceSynchronize | cudaThreadSynchronize(call) {
        order::cuCtxSynchronize(call)
    }
    fn cudaDeviceReset | cudaThreadExit(_) {
        order::end_context(CONTEXT)
    }
}
