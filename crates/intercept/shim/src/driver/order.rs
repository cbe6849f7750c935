//! Waiting, host callbacks, stream memory operations, and the end of a context.
//!
//! All work goes through one queue in the order of its calls, so waits between streams need no help.

use crate::args::{In, Out};
use crate::driver::launch;
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::process::{self, process, real};
use crate::serve::{self, serve, serve_if_started, synchronized};
use crate::{callbacks, checkpoint, cpu, gpu};
use std::time::{Duration, Instant};
use warpguard_cuda::driver::{Handle, STACK_LIMIT, code};
use warpguard_runtime::{Error, Extent, Region, Runtime, Side};

const PATIENCE: Duration = Duration::from_secs(10);

/// `CUstreamBatchMemOpParams`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct MemoryOperation {
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
    rest: [u64; 2],
}

fn wait(call: &Call) -> Status {
    serve::healthy()?;
    call.pass().and_then(|()| synchronized())
}

fn query(call: &Call) -> Status {
    if callbacks::are_pending() { Err(Code(code::NOT_READY)) } else { wait(call) }
}

/// The real driver checks its own handles.
fn known(call: &Call, check: fn(Handle) -> Status, handle: Handle) -> Status {
    if call.real == 0 { check(handle) } else { Ok(()) }
}

fn add_callback(call: &Call, stream: Handle, callback: impl FnOnce() + Send + 'static) -> Status {
    if !gpu::turn_comes(call.stream(stream))? {
        return call.forward();
    }
    serve::before_callback()?;
    callbacks::add(Box::new(callback));
    Ok(())
}

/// Copies a word of `len` bytes to or from `address`, in the runtime.
fn access(address: u64, len: u64, mut word: u64, writes: bool) -> Status<u64> {
    if gpu::is_foreign_device_memory(address) {
        process::unsupported(
            "the program has a stream wait on or write a word in memory that warpguard doesn't \
             model; use memory from cudaMalloc"
                .into(),
        );
    }
    let ends =
        [Region::linear(Side::Device, address), Region::linear(Side::Any, &raw mut word as u64)];
    let [to, from] = if writes { ends } else { [ends[1], ends[0]] };
    // SAFETY: the host's end is the word.
    serve(|runtime| unsafe { runtime.copy(to, from, Extent::linear(len)) })?;
    Ok(word)
}

/// The caller waits in the stream's place, so only another thread can meet the condition.
fn wait_for(address: u64, len: u64, value: u64, flags: u32) -> Status {
    let (start, unused) = (Instant::now(), 64 - 8 * len);
    loop {
        let (now, value) = (access(address, len, 0, false)? << unused, value << unused);
        let met = match flags & 3 {
            0 => now.wrapping_sub(value) as i64 >= 0,
            1 => now == value,
            2 => now & value != 0,
            _ => !(now | value) >> unused != 0,
        };
        if met {
            return Ok(());
        } else if start.elapsed() > PATIENCE {
            process::unsupported(
                "a stream waits for a value that only the program's later calls write, and \
                 warpguard does each call before the next; order the work with events"
                    .into(),
            );
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn operate(
    call: &Call,
    stream: Handle,
    operations: impl Iterator<Item = Status<MemoryOperation>>,
) -> Status {
    if !gpu::turn_comes(call.stream(stream))? {
        return call.forward();
    }
    for operation in operations {
        match operation? {
            MemoryOperation { kind: 1, address, value, flags, .. } => {
                wait_for(address, 4, value, flags)?
            }
            MemoryOperation { kind: 4, address, value, flags, .. } => {
                wait_for(address, 8, value, flags)?
            }
            MemoryOperation { kind: 2, address, value, .. } => _ = access(address, 4, value, true)?,
            MemoryOperation { kind: 5, address, value, .. } => _ = access(address, 8, value, true)?,
            // Flushes and barriers.
            MemoryOperation { kind: 3 | 6, .. } => {}
            _ => return Err(INVALID),
        }
    }
    Ok(())
}

fn operate_once(
    call: &Call,
    stream: Handle,
    kind: u32,
    address: u64,
    value: u64,
    flags: u32,
) -> Status {
    operate(
        call,
        stream,
        [Ok(MemoryOperation { kind, address, value, flags, rest: [0; 2] })].into_iter(),
    )
}

/// Frees what the program has in a context that is about to end. It may have faulted.
pub fn end_context(context: Handle) -> Status {
    launch::context_ends(context);
    let device = gpu::device().filter(|device| device.context() == Some(context));
    if real().is_none() || device.is_some() {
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
        known(call, cpu::check_stream, stream).and_then(|()| wait(call))
    }
    fn cuEventSynchronize(call, event: Handle) {
        known(call, cpu::check_event, event).and_then(|()| wait(call))
    }
    fn cuStreamQuery(call, stream: Handle) {
        known(call, cpu::check_stream, stream).and_then(|()| query(call))
    }
    fn cuEventQuery(call, event: Handle) {
        known(call, cpu::check_event, event).and_then(|()| query(call))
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
        add_callback(call, stream, move || function(stream, 0, data))
    }

    fn cuStreamWaitValue32 | cuStreamWaitValue32_v2(
        call, on: Handle, at: u64, value: u32, how: u32
    ) {
        operate_once(call, on, 1, at, value.into(), how)
    }
    fn cuStreamWaitValue64 | cuStreamWaitValue64_v2(
        call, on: Handle, at: u64, value: u64, how: u32
    ) {
        operate_once(call, on, 4, at, value, how)
    }
    fn cuStreamWriteValue32 | cuStreamWriteValue32_v2(
        call, stream: Handle, address: u64, value: u32, flags: u32
    ) {
        operate_once(call, stream, 2, address, value.into(), flags)
    }
    fn cuStreamWriteValue64 | cuStreamWriteValue64_v2(
        call, stream: Handle, address: u64, value: u64, flags: u32
    ) {
        operate_once(call, stream, 5, address, value, flags)
    }
    fn cuStreamBatchMemOp | cuStreamBatchMemOp_v2(
        call, stream: Handle, count: u32, list: In<MemoryOperation>, _flags: u32
    ) {
        operate(call, stream, (0..count as usize).map(|index| list.at(index)))
    }

    fn cuCtxSetLimit(call, limit: i32, value: u64) {
        (if call.real == 0 { cpu::set_limit(limit, value) } else { call.forward() })?;
        if limit != STACK_LIMIT || gpu::is_elsewhere() {
            return Ok(());
        }
        serve(|runtime| runtime.set_stack_limit(value.try_into().or(Err(Error::InvalidValue))?))
    }
}

entries! {
    CONTEXTS: Gpu;

    /// The program may time its launches with it.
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
        let primary = real().and_then(|driver| gpu::primary_context(driver, device).ok()?);
        primary.map_or(Ok(()), end_context).and_then(|()| call.forward())
    }

    /// The arena is mapped by hand, so peer access doesn't reach it by itself.
    fn cuCtxEnablePeerAccess(call, peer: Handle, _flags: u32) {
        call.forward()?;
        let (Some(driver), mut here) = (real().filter(|_| process().serves), 0) else {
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
