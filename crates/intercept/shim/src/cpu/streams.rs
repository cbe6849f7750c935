//! Streams and events. Work is done when its call returns, so they keep only what they were given.

use crate::args::Out;
use crate::entry::{BAD_HANDLE, Status, entries};
use crate::handles;
use crate::process::lock;
use crate::serve::healthy;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;
use warpguard_cuda::driver::Handle;

const DISABLE_TIMING: u32 = 2;

/// Each one's flags.
static STREAMS: Mutex<BTreeMap<Handle, u32>> = Mutex::new(BTreeMap::new());
/// Each one's flags, and when it was recorded.
static EVENTS: Mutex<BTreeMap<Handle, (u32, Option<Instant>)>> = Mutex::new(BTreeMap::new());

fn flags(stream: Handle) -> Status<u32> {
    // The default stream, the legacy one and the per-thread one.
    if stream <= 2 { Ok(0) } else { lock(&STREAMS).get(&stream).copied().ok_or(BAD_HANDLE) }
}

pub fn check_stream(stream: Handle) -> Status {
    flags(stream).map(drop)
}

pub fn check_event(event: Handle) -> Status {
    lock(&EVENTS).get(&event).map(drop).ok_or(BAD_HANDLE)
}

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
    fn cuStreamGetPriority | cuStreamGetDevice | cuStreamIsCapturing(_, on: Handle, out: Out<i32>) {
        check_stream(on).and_then(|()| out.set(0))
    }
    fn cuStreamGetCaptureInfo | cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v3(
        call, stream: Handle, status: Out<i32>
    ) {
        cuStreamGetPriority(call, stream, status)
    }
    fn cuStreamGetId(_, stream: Handle, out: Out<Handle>) {
        check_stream(stream).and_then(|()| out.set(stream))
    }
    fn cuStreamGetCtx(_, stream: Handle, out: Out<Handle>) {
        check_stream(stream).and_then(|()| out.set(super::CONTEXT))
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
            Some(&(flags, Some(time))) if flags & DISABLE_TIMING == 0 => Ok(time),
            _ => Err(BAD_HANDLE),
        };
        let (start, end) = (time(start)?, time(end)?);
        let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
        out.set(crate::checkpoint::repeatable_time(seconds * 1e3))
    }
}
