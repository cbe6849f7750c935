//! Host functions that the program puts on streams.
//!
//! Callbacks run in order on a thread of the shim, as they natively do on a thread of the driver.
//! So the program may hold a lock while it adds a callback that takes the same lock. All later
//! device work waits for the callbacks.

use crate::constants::*;
use crate::entry::{Code, Status};
use crate::process::{self, lock};
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

type Callback = Box<dyn FnOnce() + Send>;

struct Queue {
    waiting: VecDeque<Callback>,
    /// Whether a thread is working through the queue.
    running: bool,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { waiting: VecDeque::new(), running: false });
static IDLE: Condvar = Condvar::new();

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub fn add(callback: Callback) {
    let mut queue = lock(&QUEUE);
    queue.waiting.push_back(callback);
    if !std::mem::replace(&mut queue.running, true) {
        let spawned = std::thread::Builder::new().stack_size(8 << 20).spawn(work);
        spawned.unwrap_or_else(|error| process::fail(format!("no thread for a callback: {error}")));
    }
}

/// The callback thread, which ends when the queue is empty.
fn work() {
    IN_CALLBACK.set(true);
    loop {
        let mut queue = lock(&QUEUE);
        let Some(callback) = queue.waiting.pop_front() else {
            queue.running = false;
            return IDLE.notify_all();
        };
        drop(queue);
        callback();
    }
}

pub fn are_pending() -> bool {
    lock(&QUEUE).running
}

/// Waits until no callback is pending. A callback may not call CUDA, so from inside one this fails
/// with CUDA's error.
pub fn wait() -> Status {
    if IN_CALLBACK.get() {
        return Err(Code(CUDA_ERROR_NOT_PERMITTED));
    }
    let timeout = Duration::from_secs(10);
    let queue = lock(&QUEUE).wait(|queue| {
        let waited = IDLE.wait_timeout_while(queue, timeout, |queue| queue.running);
        waited.unwrap_or_else(PoisonError::into_inner).0
    });
    if queue.running {
        process::print_line(
            "a stream callback has run for 10 s. Later CUDA calls wait for it, so if it waits for \
             one of them, the program can't run under warpguard",
        );
        queue.wait(|queue| {
            IDLE.wait_while(queue, |queue| queue.running).unwrap_or_else(PoisonError::into_inner)
        });
    }
    Ok(())
}
