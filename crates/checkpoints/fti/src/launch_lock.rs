//! Lets only one host thread at a time run a launch macro, since all threads share the state of the
//! slices.

use crate::lock;
use std::sync::{Condvar, Mutex, PoisonError};

static HOLDER: Mutex<Option<libc::pthread_t>> = Mutex::new(None);
static FREED: Condvar = Condvar::new();

/// Takes the lock, and returns whether it had to wait for another thread. This thread may still
/// hold it, if an exception has left an earlier launch.
pub fn acquire() -> bool {
    // SAFETY: it has no conditions.
    let me = unsafe { libc::pthread_self() };
    let is_held_by_another = |holder: &mut Option<_>| holder.is_some_and(|thread| thread != me);
    let mut holder = lock(&HOLDER);
    let waits = is_held_by_another(&mut holder);
    *FREED.wait_while(holder, is_held_by_another).unwrap_or_else(PoisonError::into_inner) =
        Some(me);
    waits
}

pub fn release() {
    *lock(&HOLDER) = None;
    FREED.notify_one();
}
