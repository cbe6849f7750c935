//! The calls that manage streams and events on the CPU device.
//!
//! Work there is done by the time that its call returns. So a stream is only a handle with flags,
//! and an event only holds the time at which it was recorded.

use crate::args::Out;
use crate::constants::*;
use crate::cpu::capture;
use crate::cpu::streams::{EVENTS, STREAMS, check_event, check_stream, flags, record};
use crate::entry::{BAD_HANDLE, entries};
use crate::handles;
use crate::locks::lock;
use crate::serve::healthy;
use crate::work::Work;
use warpguard_cuda::driver::Handle;

/// The flag that makes an event a node of a captured graph, for both recording and waiting.
const EXTERNAL: u32 = 1;

entries! {
    ENTRIES: Cpu;

    fn cuStreamCreate | cuStreamCreateWithPriority(_, out: Out<Handle>, flags: u32) {
        healthy()?;
        crate::watchdog::note_new_stream();
        let stream = handles::fresh();
        out.set(stream).map(|()| _ = lock(&STREAMS).insert(stream, flags))
    }
    fn cuStreamDestroy | cuStreamDestroy_v2(_, stream: Handle) {
        lock(&STREAMS).remove(&stream).map(drop).ok_or(BAD_HANDLE)
    }
    fn cuStreamGetFlags(_, stream: Handle, out: Out<u32>) {
        out.set(flags(stream)?)
    }
    /// Both answers are 0: the default priority, and the only device.
    fn cuStreamGetPriority | cuStreamGetDevice(_, on: Handle, out: Out<i32>) {
        check_stream(on).and_then(|()| out.set(0))
    }
    fn cuStreamGetId(_, stream: Handle, out: Out<Handle>) {
        check_stream(stream).and_then(|()| out.set(stream))
    }
    fn cuStreamGetCtx(_, stream: Handle, out: Out<Handle>) {
        check_stream(stream).and_then(|()| out.set(crate::cpu::CONTEXT))
    }
    fn cuStreamSetAttribute(_, stream: Handle) {
        check_stream(stream)
    }
    fn cuStreamWaitEvent(call, stream: Handle, event: Handle, flags: u32) {
        healthy().and(check_stream(stream)).and(check_event(event))?;
        let stream = call.stream(stream);
        match capture::graph_of(stream) {
            Some(_) if flags == EXTERNAL => capture::add(stream, Ok(Work::WaitForEvent(event))),
            _ => capture::wait(stream, event),
        }
    }
    /// No call on another stream disturbs a capture, so every mode is the same.
    fn cuThreadExchangeStreamCaptureMode(_) {
        Ok(())
    }

    fn cuEventCreate(_, out: Out<Handle>, flags: u32) {
        healthy()?;
        let event = handles::fresh();
        out.set(event).map(|()| _ = lock(&EVENTS).insert(event, (flags, None)))
    }
    fn cuEventDestroy | cuEventDestroy_v2(_, event: Handle) {
        lock(&EVENTS).remove(&event).map(drop).ok_or(BAD_HANDLE)
    }
    fn cuEventRecord(call, event: Handle, stream: Handle) {
        cuEventRecordWithFlags(call, event, stream, 0)
    }
    fn cuEventRecordWithFlags(call, event: Handle, stream: Handle, flags: u32) {
        healthy().and(check_stream(stream)).and(check_event(event))?;
        let stream = call.stream(stream);
        match capture::graph_of(stream) {
            Some(_) if flags == EXTERNAL => capture::add(stream, Ok(Work::RecordEvent(event))),
            _ if capture::record(event, stream) => Ok(()),
            _ => record(event),
        }
    }
    fn cuEventElapsedTime | cuEventElapsedTime_v2(_, out: Out<f32>, start: Handle, end: Handle) {
        healthy()?;
        let time = |event| match lock(&EVENTS).get(&event) {
            Some(&(flags, Some(time))) if flags & CU_EVENT_DISABLE_TIMING == 0 => Ok(time),
            _ => Err(BAD_HANDLE),
        };
        let (start, end) = (time(start)?, time(end)?);
        // The result is negative if `end` was recorded first. A difference of `Instant`s saturates
        // at zero, so one of these two terms is always zero.
        let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
        out.set(crate::checkpoint::repeatable_time(seconds * 1e3))
    }
}
