//! The runtime API's view of the device.

use crate::args::{Out, Text};
use crate::cpu::device::{self as cpu, attribute, check};
use crate::cpu::info;
use crate::driver::lookup::{self, KNOWN_VERSION};
use crate::driver::order;
use crate::entry::{Status, entries};
use warpguard_cuda::driver::Handle;

const NEWEST_12: i32 = 12090;

/// The size of `cudaDeviceProp` in versions 12 and 13.
const SIZES: [usize; 2] = [1032, 1008];
const TOTAL_MEMORY: usize = 288;
/// For each of its fields that isn't zero: the attribute, and the offset in each version, or 0.
const FIELDS: &[(i32, [usize; 2])] = &[
    (8, [296, 296]),   // sharedMemPerBlock
    (12, [304, 304]),  // regsPerBlock
    (10, [308, 308]),  // warpSize
    (11, [312, 312]),  // memPitch
    (1, [320, 320]),   // maxThreadsPerBlock
    (2, [324, 324]),   // maxThreadsDim[0]
    (3, [328, 328]),   // maxThreadsDim[1]
    (4, [332, 332]),   // maxThreadsDim[2]
    (5, [336, 336]),   // maxGridSize[0]
    (6, [340, 340]),   // maxGridSize[1]
    (7, [344, 344]),   // maxGridSize[2]
    (13, [348, 0]),    // clockRate
    (9, [352, 352]),   // totalConstMem
    (75, [360, 360]),  // major
    (76, [364, 364]),  // minor
    (14, [368, 368]),  // textureAlignment
    (51, [376, 376]),  // texturePitchAlignment
    (16, [388, 384]),  // multiProcessorCount
    (19, [400, 392]),  // canMapHostMemory
    (41, [604, 588]),  // unifiedAddressing
    (36, [608, 0]),    // memoryClockRate
    (37, [612, 592]),  // memoryBusWidth
    (38, [616, 596]),  // l2CacheSize
    (39, [624, 604]),  // maxThreadsPerMultiProcessor
    (81, [640, 624]),  // sharedMemPerMultiprocessor
    (82, [648, 632]),  // regsPerMultiprocessor
    (83, [652, 636]),  // managedMemory
    (89, [676, 656]),  // concurrentManagedAccess
    (91, [684, 664]),  // canUseHostPointerForRegisteredMem
    (95, [688, 668]),  // cooperativeLaunch
    (97, [696, 672]),  // sharedMemPerBlockOptin
    (106, [712, 688]), // maxBlocksPerMultiProcessor
    (99, [728, 704]),  // hostRegisterSupported
    (115, [744, 720]), // memoryPoolsSupported
];

/// `layout` is 0 for version 12, and 1 for 13.
fn properties(out: Out<u8>, device: i32, layout: usize) -> Status {
    check(device)?;
    (0..SIZES[layout]).try_for_each(|at| out.element(at).set(0))?;
    out.set_text(&info().name, 256)?;
    out.element(TOTAL_MEMORY).cast().set(info().memory)?;
    let mut fields = FIELDS.iter().filter(|(_, offsets)| offsets[layout] != 0);
    fields
        .try_for_each(|(which, offsets)| out.element(offsets[layout]).cast().set(attribute(*which)))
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
        order::end_context(cpu::CONTEXT)
    }

    fn cudaGetDriverEntryPoint(_, name: Text, out: Out<usize>, flags: u64, found: Out<u32>) {
        lookup::answer(name, out, KNOWN_VERSION, flags, found)
    }
    fn cudaGetDriverEntryPoint_cuda12(_, name: Text, out: Out<usize>, flags: u64, found: Out<u32>) {
        lookup::answer(name, out, NEWEST_12, flags, found)
    }
    fn cudaGetDriverEntryPointByVersion(
        _, name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>
    ) {
        lookup::answer(name, out, version, flags, found)
    }
}
