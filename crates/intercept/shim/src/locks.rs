//! The shim's locks, and whether this thread holds one.
//!
//! A signal's handler may call `exit` in the middle of a CUDA call. The program's destructors then
//! call CUDA on the same thread, and would wait for ever for a lock that the interrupted call holds.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

thread_local! {
    static HELD: Cell<u32> = const { Cell::new(0) };
    static ALLOCATING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread holds a lock of the shim. At the start of a CUDA call, true means that a
/// signal handler has interrupted another call.
pub fn any_held() -> bool {
    HELD.get() > 0 || is_allocating()
}

/// Whether this thread is inside the shim's allocator, which has a lock too.
pub fn is_allocating() -> bool {
    ALLOCATING.get()
}

/// Makes [`any_held`] true while it lives. It is created before a lock is taken, and dropped after
/// the lock is released.
struct LockMarker(());

impl LockMarker {
    fn begin() -> LockMarker {
        HELD.set(HELD.get() + 1);
        compiler_fence(SeqCst);
        LockMarker(())
    }
}

impl Drop for LockMarker {
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        HELD.set(HELD.get() - 1);
    }
}

pub struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    _marker: LockMarker,
}

/// Locks a mutex so that [`any_held`] knows of it. No lock is ever poisoned, since a panic ends the
/// process.
pub fn lock<T>(mutex: &Mutex<T>) -> Locked<'_, T> {
    let _marker = LockMarker::begin();
    Locked { guard: mutex.lock().unwrap_or_else(PoisonError::into_inner), _marker }
}

impl<'a, T> Locked<'a, T> {
    /// Lends the guard to `wait`, which gives it to a condition variable.
    pub fn wait(self, wait: impl FnOnce(MutexGuard<'a, T>) -> MutexGuard<'a, T>) -> Locked<'a, T> {
        Locked { guard: wait(self.guard), _marker: self._marker }
    }
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// Wraps an allocator that has a lock of its own, so that [`is_allocating`] knows when it is in
/// use.
pub struct TrackedAllocator<A>(pub A);

fn allocating<T>(work: impl FnOnce() -> T) -> T {
    ALLOCATING.set(true);
    compiler_fence(SeqCst);
    let result = work();
    compiler_fence(SeqCst);
    ALLOCATING.set(false);
    result
}

// SAFETY: each method passes its arguments on, with the caller's guarantees.
unsafe impl<A: GlobalAlloc> GlobalAlloc for TrackedAllocator<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        allocating(|| unsafe { self.0.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        allocating(|| unsafe { self.0.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        allocating(|| unsafe { self.0.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        allocating(|| unsafe { self.0.dealloc(block, layout) })
    }
}
