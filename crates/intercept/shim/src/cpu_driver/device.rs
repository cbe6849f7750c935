//! Queries about the CPU device, and the calls that manage its one context.

use crate::args::Out;
use crate::constants::*;
use crate::cpu::device::{self, CONTEXT, POOL, attribute, check};
use crate::cpu::info;
use crate::driver::order::end_context;
use crate::entry::{Code, Status, entries};
use crate::symbols::KNOWN_VERSION;
use crate::{process, serve};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use warpguard_cuda::driver::Handle;

/// How many references to the context the program holds through the driver API.
static CONTEXTS: AtomicUsize = AtomicUsize::new(0);
static USES_CUDART: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// This thread's stack of current contexts.
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// Notes that the program uses the runtime API, which keeps the context alive and makes it current
/// on every thread.
pub fn note_cudart_use() {
    USES_CUDART.store(true, Relaxed);
}

fn retain(out: Out<Handle>, device: i32) -> Status {
    check(device).and(out.set(CONTEXT))?;
    CONTEXTS.fetch_add(1, SeqCst);
    Ok(())
}

fn create(out: Out<Handle>, device: i32) -> Status {
    retain(out, device).map(|()| STACK.with_borrow_mut(|stack| stack.push(CONTEXT)))
}

fn release() -> Status {
    match CONTEXTS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)) {
        Ok(1) if !USES_CUDART.load(Relaxed) => end_context(CONTEXT),
        Ok(_) => Ok(()),
        Err(_) => Err(Code(CUDA_ERROR_INVALID_CONTEXT)),
    }
}

fn pop() -> Option<Handle> {
    STACK.try_with(|stack| stack.borrow_mut().pop()).ok()?
}

entries! {
    ENTRIES: Cpu;

    fn cuInit | cuProfilerStart | cuProfilerStop | cuCtxSetCacheConfig | cuCtxSetSharedMemConfig
        | cuDevicePrimaryCtxSetFlags | cuDevicePrimaryCtxSetFlags_v2 | cuCtxSetFlags
        | cuMemPoolDestroy | cuMemPoolSetAttribute | cuMemPoolSetAccess | cuMemPoolTrimTo
        | cuDeviceSetMemPool | cuCtxResetPersistingL2Cache(_)
    {
        Ok(())
    }

    /// Only the CUDA runtime and NVIDIA's libraries ask for the driver's private tables.
    fn cuGetExportTable(_) {
        process::unsupported(
            "the program, or a library of it, has its own copy of the CUDA runtime, which needs a \
             GPU; to run on the CPU device, link it with `-cudart shared`"
                .into(),
        )
    }

    fn cuDriverGetVersion(_, out: Out<i32>) {
        out.set(KNOWN_VERSION)
    }
    fn cuDeviceGetCount(_, out: Out<i32>) {
        out.set(1)
    }
    fn cuDeviceGet(_, out: Out<i32>, ordinal: i32) {
        check(ordinal).and_then(|()| out.set(0))
    }
    fn cuDeviceGetName(_, out: Out<u8>, len: i32, device: i32) {
        check(device).and_then(|()| out.set_text(&info().name, len.max(0) as usize))
    }
    fn cuDeviceGetPCIBusId(_, out: Out<u8>, len: i32, device: i32) {
        check(device).and_then(|()| out.set_text("0000:00:00.0", len.max(0) as usize))
    }
    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(_, out: Out<[u8; 16]>, device: i32) {
        check(device).and_then(|()| out.set([0; 16]))
    }
    fn cuDeviceTotalMem_v2(_, out: Out<u64>, device: i32) {
        check(device).and_then(|()| out.set(info().memory))
    }
    fn cuDeviceGetAttribute(_, out: Out<u32>, which: i32, device: i32) {
        check(device).and_then(|()| out.set(attribute(which)))
    }
    fn cuDeviceComputeCapability(_, major: Out<u32>, minor: Out<u32>, device: i32) {
        check(device)?;
        let wrote_major = major.set(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
        wrote_major.and(minor.set(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)))
    }
    fn cuDeviceCanAccessPeer(_, out: Out<i32>, device: i32, peer: i32) {
        check(device).and(check(peer)).and_then(|()| out.set(0))
    }
    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool(_, out: Out<Handle>, device: i32) {
        check(device).and_then(|()| out.set(POOL))
    }
    /// The attributes about reuse are 32-bit flags, and the others 64-bit sizes.
    fn cuMemPoolGetAttribute(_, _pool: Handle, which: i32, out: Out<u64>) {
        if which <= CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES {
            out.cast().set(1i32)
        } else {
            out.set(0)
        }
    }
    fn cuMemGetInfo_v2(_, free: Out<u64>, total: Out<u64>) {
        free.set_optional(info().memory - serve::query_runtime(|runtime| runtime.used()))?;
        total.set_optional(info().memory)
    }
    fn cuModuleGetLoadingMode(_, out: Out<i32>) {
        out.set(CU_MODULE_LAZY_LOADING)
    }

    fn cuDevicePrimaryCtxRetain(_, out: Out<Handle>, device: i32) {
        retain(out, device)
    }
    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(_, device: i32) {
        check(device).and_then(|()| release())
    }
    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(_, device: i32) {
        check(device).and_then(|()| end_context(CONTEXT))
    }
    fn cuDevicePrimaryCtxGetState(_, device: i32, flags: Out<u32>, active: Out<i32>) {
        check(device).and_then(|()| flags.set(0).and(active.set(1)))
    }

    fn cuCtxCreate_v2(_, out: Out<Handle>, _flags: u32, device: i32) {
        create(out, device)
    }
    fn cuCtxCreate_v3(_, out: Out<Handle>, _params: usize, _count: i32, _flags: u32, device: i32) {
        create(out, device)
    }
    fn cuCtxCreate_v4(_, out: Out<Handle>, _params: usize, _flags: u32, device: i32) {
        create(out, device)
    }
    fn cuCtxDestroy | cuCtxDestroy_v2(_, _context: Handle) {
        pop();
        release()
    }
    fn cuCtxPushCurrent | cuCtxPushCurrent_v2(_, context: Handle) {
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(context));
        Ok(())
    }
    fn cuCtxPopCurrent | cuCtxPopCurrent_v2(_, out: Out<Handle>) {
        out.set_optional(pop().ok_or(Code(CUDA_ERROR_INVALID_CONTEXT))?)
    }
    fn cuCtxSetCurrent(call, context: Handle) {
        pop();
        if context == 0 { Ok(()) } else { cuCtxPushCurrent(call, context) }
    }
    /// The runtime API makes the context current on every thread.
    fn cuCtxGetCurrent(_, out: Out<Handle>) {
        let top = STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten();
        out.set(top.unwrap_or(if USES_CUDART.load(Relaxed) { CONTEXT } else { 0 }))
    }

    fn cuCtxGetDevice | cuCtxGetDevice_v2 | cuCtxGetFlags | cuCtxGetCacheConfig
        | cuCtxGetSharedMemConfig(_, out: Out<i32>)
    {
        out.set(0)
    }
    fn cuCtxGetApiVersion(_, _context: Handle, out: Out<u32>) {
        out.set(3020)
    }
    fn cuCtxGetLimit(_, out: Out<u64>, limit: i32) {
        out.set(device::limit(limit)?)
    }
    fn cuCtxGetStreamPriorityRange(_, least: Out<i32>, greatest: Out<i32>) {
        least.set_optional(0).and(greatest.set_optional(0))
    }
}
