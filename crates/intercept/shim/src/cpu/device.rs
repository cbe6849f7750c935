//! The one device, and its one context.

use super::info;
use crate::args::Out;
use crate::driver::lookup::KNOWN_VERSION;
use crate::driver::order::end_context;
use crate::entry::{Code, INVALID, Status, entries};
use crate::process::{self, lock};
use crate::serve;
use std::cell::RefCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use warpguard_cuda::driver::{Handle, code};

/// Every context that the program makes is this one. It ends with the last of them.
pub const CONTEXT: Handle = 0x100;
pub const POOL: Handle = 0x200;
pub const THREADS_PER_SM: u32 = 2048;
pub const BLOCKS_PER_SM: u32 = 32;
/// The shared memory that a block has without opting in to more.
pub const SHARED: u32 = 48 << 10;

static CONTEXTS: AtomicUsize = AtomicUsize::new(0);
/// By `CUlimit`: the stack, the printf buffer, the heap, and so on.
static LIMITS: Mutex<[u64; 7]> = Mutex::new([1024, 1 << 20, 8 << 20, 2, 2048, 64, 0]);

thread_local!(static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) });

/// A `CUdevice_attribute`, which is also a `cudaDeviceAttr`. Those not listed are features it
/// lacks.
pub fn attribute(which: i32) -> u32 {
    match which {
        // Threads in a block: in all, in x, in y, in z.
        1..=3 => 1024,
        4 => 64,
        // Blocks in x, and the pitch; blocks in y and z.
        5 | 11 => i32::MAX as u32,
        6 | 7 => 65535,
        8 => SHARED,
        // Constant memory; registers of a block and of an SM.
        9 | 12 | 82 => 65536,
        // The warp, and the alignment of a texture's pitch.
        10 | 51 => 32,
        // Clocks, in kHz.
        13 | 36 => 1_000_000,
        // The alignment of textures, and the width of the memory bus.
        14 | 37 => 512,
        16 => info().sm_count,
        // The L2 cache.
        38 => 4 << 20,
        39 => THREADS_PER_SM,
        75 => info().architecture / 10,
        76 => info().architecture % 10,
        // Shared memory of an SM, and of a block that opts in.
        81 | 97 => info().max_shared,
        106 => BLOCKS_PER_SM,
        // Mapped memory, unified addressing, managed memory and concurrent access to it,
        // the host's pointers for registered memory, cooperative launches, registering, pools.
        19 | 41 | 83 | 89 | 91 | 95 | 99 | 115 => 1,
        _ => 0,
    }
}

pub fn check(device: i32) -> Status {
    if device == 0 { Ok(()) } else { Err(Code(code::INVALID_DEVICE)) }
}

pub fn set_limit(limit: i32, value: u64) -> Status {
    lock(&LIMITS).get_mut(limit as usize).map(|limit| *limit = value).ok_or(INVALID)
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
        Ok(1) if !crate::cudart::is_in_use() => end_context(CONTEXT),
        Ok(_) => Ok(()),
        Err(_) => Err(Code(code::INVALID_CONTEXT)),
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
        check(device).and_then(|()| major.set(attribute(75)).and(minor.set(attribute(76))))
    }
    fn cuDeviceCanAccessPeer(_, out: Out<i32>, device: i32, peer: i32) {
        check(device).and(check(peer)).and_then(|()| out.set(0))
    }
    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool(_, out: Out<Handle>, device: i32) {
        check(device).and_then(|()| out.set(POOL))
    }
    /// The first three attributes are flags, and the others sizes.
    fn cuMemPoolGetAttribute(_, _pool: Handle, which: i32, out: Out<u64>) {
        if which <= 3 { out.cast().set(1i32) } else { out.set(0) }
    }
    fn cuMemGetInfo_v2(_, free: Out<u64>, total: Out<u64>) {
        free.offer(info().memory - serve::consult(|runtime| runtime.used()))?;
        total.offer(info().memory)
    }
    fn cuModuleGetLoadingMode(_, out: Out<i32>) {
        const LAZY: i32 = 2;
        out.set(LAZY)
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
        out.offer(pop().ok_or(Code(code::INVALID_CONTEXT))?)
    }
    fn cuCtxSetCurrent(call, context: Handle) {
        pop();
        if context == 0 { Ok(()) } else { cuCtxPushCurrent(call, context) }
    }
    /// The runtime API makes the context current on every thread.
    fn cuCtxGetCurrent(_, out: Out<Handle>) {
        let top = STACK.try_with(|stack| stack.borrow().last().copied()).ok().flatten();
        out.set(top.unwrap_or(if crate::cudart::is_in_use() { CONTEXT } else { 0 }))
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
        out.set(*lock(&LIMITS).get(limit as usize).ok_or(INVALID)?)
    }
    fn cuCtxGetStreamPriorityRange(_, least: Out<i32>, greatest: Out<i32>) {
        least.offer(0).and(greatest.offer(0))
    }
}
