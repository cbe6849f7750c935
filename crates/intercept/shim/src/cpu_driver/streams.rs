//! The calls that manage streams and events on the CPU device.
//!
//! Work there is done by the time that its call returns. So a stream is only a handle with flags,
//! and an event only holds the time at which it was recorded.

use crate::args::Out;
use crate::constants::*;
use crate::cpu::streams::{EVENTS, STREAMS, check_event, check_stream, flags};
use crate::entry::{BAD_HANDLE, entries};
use crate::handles;
use crate::locks::lock;
use crate::serve::healthy;
use std::time::Instant;
use warpguard_cuda::driver::Handle;

entries! {
    ENTRIES: Cpu;

    fn cuStreamCreate | cuStreamCreateWithPriority(_, out: Out<Handle>, flags: u32) {
        healthy()?;
        let stream = handles::fresh();
        out.set(stream).map(|()| _ = lock(&STREAMS).insert(stream, flags))
    }
    fn cuStreamDestroy | cuStreamDestroy_v2(_, stream: Handle) {
        lock(&STREAMS).remove(&stream).map(drop).ok_or(BAD_HANDLE)
    }
    fn cuStreamGetFlags(_, stream: Handle, out: Out<u32>) {
        out.set(flags(stream)?)
    }
    /// All three answers are 0: the default priority, the only device, and "not capturing".
    fn cuStreamGetPriority | cuStreamGetDevice | cuStreamIsCapturing(_, on: Handle, out: Out<i32>) {
        check_stream(on).and_then(|()| out.set(0))
    }
    /// No stream is ever captured. The status for that is 0, which is what the function above
    /// writes once it has checked the stream.
    fn cuStreamGetCaptureInfo | cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v3(
        call, stream: Handle, status: Out<i32>
    ) {
        cuStreamGetPriority(call, stream, status)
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
    fn cuStreamWaitEvent(_, stream: Handle, event: Handle) {
        healthy().and(check_stream(stream)).and(check_event(event))
    }
    /// Nothing is ever captured, so every mode is the same.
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
    fn cuEventRecord | cuEventRecordWithFlags(_, event: Handle, stream: Handle) {
        healthy().and(check_stream(stream))?;
        lock(&EVENTS).get_mut(&event).ok_or(BAD_HANDLE)?.1 = Some(Instant::now());
        Ok(())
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
