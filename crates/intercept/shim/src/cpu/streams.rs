//! The CPU device's streams and events.
//!
//! Work is done by the time that its call returns, so neither needs a queue.

use crate::constants::*;
use crate::entry::{BAD_HANDLE, Status};
use crate::locks::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;
use warpguard_cuda::driver::Handle;

/// The flags of each stream that the program has created.
pub static STREAMS: Mutex<BTreeMap<Handle, u32>> = Mutex::new(BTreeMap::new());
/// The flags of each event, and when it was last recorded.
pub static EVENTS: Mutex<BTreeMap<Handle, (u32, Option<Instant>)>> = Mutex::new(BTreeMap::new());

/// A stream's flags. Fails if there is no such stream.
pub fn flags(stream: Handle) -> Status<u32> {
    match stream {
        0 | CU_STREAM_LEGACY | CU_STREAM_PER_THREAD => Ok(0),
        _ => lock(&STREAMS).get(&stream).copied().ok_or(BAD_HANDLE),
    }
}

pub fn check_stream(stream: Handle) -> Status {
    flags(stream).map(drop)
}

pub fn check_event(event: Handle) -> Status {
    lock(&EVENTS).get(&event).map(drop).ok_or(BAD_HANDLE)
}

/// Notes the time at which an event is recorded.
pub fn record(event: Handle) -> Status {
    lock(&EVENTS).get_mut(&event).map(|(_, time)| *time = Some(Instant::now())).ok_or(BAD_HANDLE)
}
