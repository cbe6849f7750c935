//! The C library behind `fti.h` and `cuda_backup.h`.
//!
//! It links to neither MPI nor CUDA. The header passes in the MPI calls, and the CUDA driver is
//! used only if the program has loaded it.

mod api;
mod arguments;
mod backup;
mod build_hash;
mod call_path;
mod config;
mod heads;
mod launch;
mod launch_lock;
mod memory;
mod module_variables;
mod mpi;
mod pointers;
mod reach;
mod rotation;
mod schedule;
mod session;
mod slices;
mod textures;
mod variables;
mod writes;

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The exit code of a job that is ended because going on would give wrong results.
const REFUSED: i32 = 3;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Calls `handler` if this process exits with 0. A forked process doesn't call it.
fn on_success(handler: fn()) {
    extern "C" fn ended(code: c_int, argument: *mut c_void) {
        // SAFETY: it is the box that is leaked below.
        let (process, handler) = unsafe { *argument.cast::<(u32, fn())>() };
        if code == 0 && process == std::process::id() {
            handler();
        }
    }
    let argument = Box::into_raw(Box::new((std::process::id(), handler)));
    // SAFETY: `ended` is a plain function, and its argument is never freed.
    unsafe { on_exit(ended, argument.cast()) };
}

/// Locks a mutex, even one that is poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints a line to standard error in one write, so that the lines of several ranks don't mix.
fn say(message: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("warpguard: {message}\n").as_bytes());
}
