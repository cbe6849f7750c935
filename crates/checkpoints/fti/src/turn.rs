//! Lets one host thread at a time be in a launch of the macros, since all share the state of its slices.

use crate::api::lock;
use std::sync::{Condvar, Mutex, PoisonError};

static HOLDER: Mutex<Option<libc::pthread_t>> = Mutex::new(None);
static FREED: Condvar = Condvar::new();

/// Gives whether another thread had it. An exception may have left it with this one.
pub fn take() -> bool {
    // SAFETY: it has no conditions.
    let me = unsafe { libc::pthread_self() };
    let is_held_by_another = |holder: &mut Option<_>| holder.is_some_and(|thread| thread != me);
    let mut holder = lock(&HOLDER);
    let waits = is_held_by_another(&mut holder);
    *FREED.wait_while(holder, is_held_by_another).unwrap_or_else(PoisonError::into_inner) =
        Some(me);
    waits
}

pub fn give_up() {
    *lock(&HOLDER) = None;
    FREED.notify_one();
}
