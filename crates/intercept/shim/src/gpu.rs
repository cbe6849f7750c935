//! The runtime's platform on a GPU: which context it works in, and how it runs work that only the
//! driver can do.

use crate::constants::*;
use crate::entry::{Code, Status};
use crate::process::{self, process, real_driver};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use warpguard_cuda::CudaDevice;
use warpguard_cuda::driver::{Driver, Failure, Handle, fault_kind};
use warpguard_device::{self as device, Device, KernelId, LaunchShape};
use warpguard_runtime::{Error, Platform, Result};

pub struct Gpu {
    device: CudaDevice,
    /// Whether kernels can reach the ordinary memory of the process.
    reaches_pageable: bool,
}

static GPU: OnceLock<Arc<Gpu>> = OnceLock::new();

impl Platform for Gpu {
    fn device(&self) -> &dyn Device {
        &self.device
    }

    fn timed_launch(
        &self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> device::Result<u64> {
        self.device.timed_launch(kernel, shape, params)
    }

    fn is_foreign(&self, address: u64) -> bool {
        memory_type(address).is_some()
    }

    fn is_pageable(&self, address: u64) -> bool {
        self.reaches_pageable && process::is_mapped(address..address.saturating_add(1))
    }

    fn may_reach_outside(&self) -> bool {
        self.reaches_pageable || crate::foreign_memory::may_exist()
    }

    fn is_mapped(&self, range: Range<u64>) -> bool {
        process::is_mapped(range)
    }

    fn host_limit(&self) -> u64 {
        crate::cpu::host_limit()
    }

    fn counter(&self, name: &str, uncovered: Option<&str>) -> usize {
        process::counter(name, uncovered).0
    }

    fn count(&self, counter: usize) {
        process().reporter.count(warpguard_protocol::Counter(counter));
    }
}

/// The GPU device, or `None` on the CPU device and before the runtime has started.
pub fn device() -> Option<&'static CudaDevice> {
    GPU.get().map(|gpu| &gpu.device)
}

/// Whether the device's context has ended, and the program has not yet used another.
pub fn is_between_contexts() -> bool {
    device().is_some_and(|device| device.context().is_none())
}

/// Whether the runtime does the work of this context. It takes over the first context that has any
/// work.
pub fn is_runtime_context(context: Handle) -> bool {
    device().and_then(CudaDevice::context).is_none_or(|ours| ours == context)
}

/// Whether the calling thread works in a second context. One that has none may still allocate from a
/// pool.
pub fn is_in_other_context() -> bool {
    real_driver()
        .map(Driver::current_context)
        .is_some_and(|own| own != 0 && !is_runtime_context(own))
}

/// Returns the device, first attaching it to the calling thread's context if it has none. The
/// runtime's lock must be held.
pub fn attach() -> Status<Arc<Gpu>> {
    if let Some(gpu) = GPU.get().filter(|gpu| gpu.device.context().is_some()) {
        return Ok(gpu.clone());
    }
    let driver = process().driver.clone().ok_or(Code(CUDA_ERROR_NOT_INITIALIZED))?;
    let (context, mut ordinal) = (driver.current_context(), 0);
    // SAFETY: it only writes the result. It fails if the thread has no context.
    unsafe { driver.cuCtxGetDevice(&mut ordinal) }?;
    keep_if_primary(&driver, ordinal, context)?;
    let failed = |error: device::Error| process::fail(format!("the GPU can't be set up: {error}"));
    if let Some(gpu) = GPU.get() {
        if gpu.device.gpu() != ordinal {
            process::unsupported(
                "the program ends its context and goes on with another GPU; show it one GPU with \
                 CUDA_VISIBLE_DEVICES"
                    .into(),
            );
        }
        // SAFETY: the calls that end a context are hooked, and make the device leave first.
        unsafe { gpu.device.enter(context) }.unwrap_or_else(failed);
        return Ok(gpu.clone());
    }
    let reaches_pageable =
        driver.attribute(ordinal, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) == Ok(1);
    // SAFETY: as above.
    let attached = unsafe { CudaDevice::attach(driver, context) };
    let device =
        attached.unwrap_or_else(|error| process::fail(format!("the GPU can't be set up: {error}")));
    Ok(GPU.get_or_init(|| Arc::new(Gpu { device, reaches_pageable })).clone())
}

/// Retains the context for good if it is the primary one, so that no release can end it.
fn keep_if_primary(driver: &Driver, gpu: i32, context: Handle) -> Status {
    if primary_context(driver, gpu)? == Some(context) {
        // SAFETY: it only writes the result.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut 0, gpu) }?;
    }
    Ok(())
}

/// The GPU's primary context, or `None` if that isn't active.
pub fn primary_context(driver: &Driver, gpu: i32) -> Status<Option<Handle>> {
    let (mut active, mut context) = (0, 0);
    // SAFETY: these only write their results, and the release undoes the retain.
    unsafe {
        driver.cuDevicePrimaryCtxGetState(gpu, &mut 0, &mut active)?;
        if active != 0 {
            driver.cuDevicePrimaryCtxRetain(&mut context, gpu)?;
            driver.cuDevicePrimaryCtxRelease_v2(gpu)?;
        }
    }
    Ok((active != 0).then_some(context))
}

/// The `CUmemorytype` of an address, or `None` if the real driver doesn't know the address.
fn memory_type(address: u64) -> Option<u64> {
    let (driver, mut kind) = (real_driver().filter(|_| (1 << 16..1 << 57).contains(&address))?, 0);
    // SAFETY: it writes 4 bytes of the result, and takes any address.
    unsafe { driver.cuPointerGetAttribute(&mut kind, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) }
        .ok()
        .map(|()| kind)
}

/// Whether `address` lies in device memory that the real driver has allocated and warpguard has
/// not.
pub fn is_foreign_device_memory(address: u64) -> bool {
    !warpguard_runtime::Runtime::is_ours(address)
        && memory_type(address) == Some(CU_MEMORYTYPE_DEVICE.into())
}

/// Puts this thread in the relaxed capture mode until it is dropped. The shim's own calls then
/// don't invalidate a stream capture that the program has begun.
pub struct RelaxedCapture<'a>(&'a Driver, i32);

impl RelaxedCapture<'_> {
    pub fn new(driver: &Driver) -> Status<RelaxedCapture<'_>> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it only swaps the value.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        Ok(RelaxedCapture(driver, mode))
    }
}

impl Drop for RelaxedCapture<'_> {
    fn drop(&mut self) {
        // SAFETY: it only swaps the value.
        let _ = unsafe { self.0.cuThreadExchangeStreamCaptureMode(&mut self.1) };
    }
}

/// Whether work on this stream runs in the runtime's context. The stream's context counts, and not
/// the thread's.
pub fn runs_in_runtime_context(driver: &Driver, stream: Handle) -> bool {
    let mut context = 0;
    // SAFETY: the stream is the program's, which vouches for it.
    let known = unsafe { driver.cuStreamGetCtx(stream, &mut context) };
    is_runtime_context(known.map_or_else(|_| driver.current_context(), |()| context))
}

/// Calls `enqueue` with the driver and the stream on which the runtime does all the program's work.
pub fn on_runtime_stream(
    enqueue: impl FnOnce(&Driver, Handle) -> std::result::Result<(), Failure>,
) -> Result<()> {
    let (Some(device), Some(driver)) = (device(), real_driver()) else { return Ok(()) };
    let enqueued = device.with_stream(|stream| enqueue(driver, stream))?;
    enqueued.map_err(|failure| match fault_kind(failure.code) {
        Some(_) => Error::Device(failure.into()),
        None => Error::Driver(failure.code),
    })
}

/// Runs `enqueue`, which forwards work to the stream, once the runtime's own work has ended. Waits for
/// it, and returns its device time in nanoseconds.
pub fn timed(stream: Handle, enqueue: impl FnOnce() -> Status) -> Result<u64> {
    let Some(driver) = real_driver() else { return Err(Error::InvalidValue) };
    device().filter(|device| device.context().is_some()).map_or(Ok(()), Device::synchronize)?;
    let (mut events, mut millis, start) = ([0; 2], 0.0, Instant::now());
    // SAFETY: the stream is the program's, and the events live within this block.
    let (outcome, timed) = unsafe {
        let mut mark = |index: usize| {
            driver.cuEventCreate(&mut events[index], CU_EVENT_DEFAULT)?;
            driver.cuEventRecord(events[index], stream)
        };
        let first = mark(0);
        let enqueued = enqueue();
        let marked = first.and_then(|()| mark(1));
        let outcome = enqueued.and_then(|()| Ok(driver.cuStreamSynchronize(stream)?));
        let timed =
            marked.and_then(|()| driver.cuEventElapsedTime(&mut millis, events[0], events[1]));
        events
            .iter()
            .filter(|&&event| event != 0)
            .for_each(|&event| drop(driver.cuEventDestroy_v2(event)));
        (outcome, timed)
    };
    match outcome {
        // A stream of another context refuses this context's events, so the host's clock is used.
        Ok(()) if timed.is_err() => Ok(start.elapsed().as_nanos() as u64),
        Ok(()) => Ok((f64::from(millis) * 1e6) as u64),
        Err(Code(code)) => Err(match driver.check("the launch", code) {
            Err(failure @ Failure { .. }) if fault_kind(code).is_some() => {
                Error::Device(failure.into())
            }
            _ => Error::Driver(code),
        }),
    }
}
