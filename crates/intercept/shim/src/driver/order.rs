//! Waiting for the device, host callbacks, and the end of a context.
//!
//! All work goes through one queue in the order of its calls, so waits between streams need no help.

use crate::args::Out;
use crate::constants::*;
use crate::driver::launch;
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::process::{process, real_driver};
use crate::serve::{self, serve, serve_if_started, synchronized};
use crate::{callbacks, checkpoint, cpu, gpu};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Error, Runtime};

fn wait(call: &Call) -> Status {
    serve::healthy()?;
    call.forward_if_gpu().and_then(|()| synchronized())
}

fn query(call: &Call) -> Status {
    if callbacks::are_pending() { Err(Code(CUDA_ERROR_NOT_READY)) } else { wait(call) }
}

/// Checks a handle on the CPU device. The real driver checks its own.
fn check_on_cpu(call: &Call, check: fn(Handle) -> Status, handle: Handle) -> Status {
    if call.is_on_cpu() { check(handle) } else { Ok(()) }
}

fn add_callback(call: &Call, stream: Handle, callback: impl FnOnce() + Send + 'static) -> Status {
    if !gpu::wait_unless_capturing(call.stream(stream))? {
        return call.forward();
    }
    serve::before_callback()?;
    callbacks::add(Box::new(callback));
    Ok(())
}

/// Frees what the program has in a context that is about to end. Errors are ignored, since a kernel
/// may have faulted.
pub fn end_context(context: Handle) -> Status {
    launch::context_ends(context);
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
        check_on_cpu(call, cpu::check_stream, stream).and_then(|()| wait(call))
    }
    fn cuEventSynchronize(call, event: Handle) {
        check_on_cpu(call, cpu::check_event, event).and_then(|()| wait(call))
    }
    fn cuStreamQuery(call, stream: Handle) {
        check_on_cpu(call, cpu::check_stream, stream).and_then(|()| query(call))
    }
    fn cuEventQuery(call, event: Handle) {
        check_on_cpu(call, cpu::check_event, event).and_then(|()| query(call))
    }

    fn cuLaunchHostFunc(call, stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        let function = function.ok_or(INVALID)?;
        add_callback(call, stream, move || function(data))
    }

    fn cuStreamAddCallback(
        call, stream: Handle, function: Option<extern "C" fn(Handle, i32, usize)>, data: usize,
        _flags: u32
    ) {
        let function = function.ok_or(INVALID)?;
        add_callback(call, stream, move || function(stream, CUDA_SUCCESS, data))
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

    /// The program may time its launches with the event, so they must be over before it is
    /// recorded.
    fn cuEventRecord(call, _event: Handle, _stream: Handle) {
        serve::drain().and_then(|()| call.forward())
    }
    fn cuEventRecordWithFlags(call, _event: Handle, _stream: Handle, _flags: u32) {
        serve::drain().and_then(|()| call.forward())
    }

    fn cuEventElapsedTime | cuEventElapsedTime_v2(call, out: Out<f32>, _start: Handle, _end: Handle) {
        call.forward().and_then(|()| out.set(checkpoint::repeatable_time(out.get()?)))
    }
    fn cuMemGetInfo_v2(call, free: Out<u64>, _total: Out<u64>) {
        call.forward()?;
        free.get().map_or(Ok(()), |bytes| free.set(checkpoint::repeatable(bytes)))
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
