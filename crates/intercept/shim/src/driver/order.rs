//! Waiting for the device, host callbacks, and the end of a context.
//!
//! All work goes through one queue in the order of its calls, so waits between streams need no help.

use crate::args::Out;
use crate::constants::*;
use crate::driver::launch;
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::graphs::capture;
use crate::process::{lock, process, real_driver};
use crate::serve::{self, serve, serve_if_started, synchronized};
use crate::work::{HostFunction, Work};
use crate::{callbacks, checkpoint, cpu, gpu, protection, watchdog};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use warpguard_cuda::driver::Handle;
use warpguard_protocol::Mode;
use warpguard_runtime::{Error, Runtime};

const NOT_READY: Code = Code(CUDA_ERROR_NOT_READY);
/// A program that has polled for this long is made to wait, so that the watchdog sees it.
const LONGEST_POLLING: Duration = Duration::from_secs(1);

fn wait(call: &Call) -> Status {
    serve::healthy()?;
    serve::drain()?;
    call.forward_if_gpu().and_then(|()| synchronized())
}

fn wait_for_stream(call: &Call, stream: Handle) -> Status {
    if call.is_on_cpu() {
        cpu::check_stream(stream)?;
        crate::cpu::capture::forbid(call.stream(stream))?;
    }
    wait(call)
}

/// On a GPU, the work after the event goes on meanwhile.
fn wait_for_event(call: &Call, event: Handle) -> Status {
    let Some(driver) = real_driver() else {
        return cpu::check_event(event).and_then(|()| wait(call));
    };
    serve::healthy()?;
    // SAFETY: the event is the program's, which vouches for it.
    watchdog::waiting(|| unsafe { driver.cuEventSynchronize(event) })?;
    if serve::is_working() { serve(Runtime::waited) } else { callbacks::wait() }
}

/// Answers a query: `ask` says whether the work has ended, and `wait` waits for it.
///
/// Only a protected run on a GPU can be told that it hasn't. Any other may have to be repeated, and
/// must then get the same answers.
fn query(ask: impl FnOnce() -> Status, wait: impl FnOnce() -> Status) -> Status {
    static POLLING_SINCE: Mutex<Option<Instant>> = Mutex::new(None);
    if callbacks::are_pending() {
        return Err(NOT_READY);
    }
    let may_say_no =
        real_driver().is_some() && matches!(process().config.job.mode, Mode::Protect { .. });
    if may_say_no
        && ask() == Err(NOT_READY)
        && lock(&POLLING_SINCE).get_or_insert_with(Instant::now).elapsed() < LONGEST_POLLING
    {
        return Err(NOT_READY);
    }
    *lock(&POLLING_SINCE) = None;
    wait()
}

/// Runs a host function after all work so far. It doesn't wait for earlier ones.
pub fn add_callback(callback: impl FnOnce() + Send + 'static) -> Status {
    serve::if_working(Runtime::synchronize)?;
    callbacks::add(Box::new(callback));
    Ok(())
}

/// Frees what the program has in a context that is about to end. Errors are ignored, since a kernel
/// may have faulted.
pub fn end_context(context: Handle) -> Status {
    launch::context_ends(context);
    if gpu::is_runtime_context(context) {
        crate::graphs::context_ends();
    }
    let device = gpu::device().filter(|device| device.context() == Some(context));
    if real_driver().is_none() || device.is_some() {
        let _ = serve_if_started(Runtime::reset);
    }
    device.inspect(|device| device.leave());
    Ok(())
}

entries! {
    ENTRIES: Served;

    fn cuCtxSynchronize(call) {
        wait(call)
    }
    fn cuCtxSynchronize_v2(call, _context: Handle) {
        wait(call)
    }
    fn cuStreamSynchronize(call, stream: Handle) {
        wait_for_stream(call, stream)
    }
    fn cuEventSynchronize(call, event: Handle) {
        wait_for_event(call, event)
    }
    fn cuStreamQuery(call, stream: Handle) {
        // SAFETY: the stream is the runtime's.
        let ask = |_: &mut Runtime| gpu::on_runtime_stream(|driver, ours| unsafe { driver.cuStreamQuery(ours) });
        query(|| serve::if_working(ask), || wait_for_stream(call, stream))
    }
    fn cuEventQuery(call, event: Handle) {
        query(|| call.forward(), || wait_for_event(call, event))
    }

    fn cuLaunchHostFunc(call, stream: Handle, function: Option<HostFunction>, data: usize) {
        let function = function.ok_or(INVALID)?;
        if capture::takes(call, call.stream(stream), || Ok(Work::Host(function, data)))? {
            return Ok(());
        }
        add_callback(move || function(data))
    }

    fn cuStreamAddCallback(
        call, stream: Handle, function: Option<extern "C" fn(Handle, i32, usize)>, data: usize,
        _flags: u32
    ) {
        let function = function.ok_or(INVALID)?;
        if capture::takes(call, call.stream(stream), || Err(capture::UNSUPPORTED))? {
            return Ok(());
        }
        add_callback(move || function(stream, CUDA_SUCCESS, data))
    }

    fn cuCtxSetLimit(call, limit: i32, value: u64) {
        (if call.is_on_cpu() { cpu::set_limit(limit, value) } else { call.forward() })?;
        if limit != CU_LIMIT_STACK_SIZE || gpu::is_in_other_context() {
            return Ok(());
        }
        serve(|runtime| runtime.set_stack_limit(value.try_into().or(Err(Error::InvalidValue))?))
    }
}

entries! {
    CONTEXTS: Gpu;

    fn cuEventElapsedTime | cuEventElapsedTime_v2(call, out: Out<f32>, _start: Handle, _end: Handle) {
        call.forward().and_then(|()| out.set(checkpoint::repeatable_time(out.get()?)))
    }
    /// A program that takes a share of the device's memory, as JAX does, must leave room for mirrors.
    fn cuMemGetInfo_v2(call, free: Out<u64>, total: Out<u64>) {
        call.forward()?;
        let copies = protection::copies_of_memory();
        total.get().map_or(Ok(()), |bytes| total.set(bytes / copies))?;
        free.get().map_or(Ok(()), |bytes| free.set(checkpoint::repeatable(bytes / copies)))
    }

    fn cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach(call, context: Handle) {
        end_context(context).and_then(|()| call.forward())
    }

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(call, device: i32) {
        let primary = real_driver().and_then(|driver| gpu::primary_context(driver, device).ok()?);
        primary.map_or(Ok(()), end_context).and_then(|()| call.forward())
    }

    /// The arena is mapped with the virtual memory API, which enabling peer access doesn't affect.
    fn cuCtxEnablePeerAccess(call, peer: Handle, _flags: u32) {
        call.forward()?;
        let (Some(driver), mut here) = (real_driver().filter(|_| process().serves), 0) else {
            return Ok(());
        };
        // SAFETY: it only writes the result.
        unsafe { driver.cuCtxGetDevice(&mut here) }?;
        serve(|_| match gpu::device().filter(|device| device.context() == Some(peer)) {
            Some(device) => Ok(device.share_with(here)?),
            None => Ok(()),
        })
    }
}
