//! The stand-in for `libcudart.so.12` and `.13` on the CPU device, built on the driver API's calls.
//!
//! An entry whose name ends in `_cuda12` takes the place of the plain one in version 12.

mod device;
mod kernels;
mod memory;
mod streams;

use crate::cpu::errors::describe;
use crate::entry::{Code, entries};
use crate::serve::healthy;
use std::cell::Cell;
use warpguard_cuda::driver::code;

pub use kernels::is_in_use;

pub static TABLES: &[&[&crate::entry::Entry]] =
    &[ENTRIES, device::ENTRIES, kernels::ENTRIES, memory::ENTRIES, streams::ENTRIES];

thread_local!(static LAST_ERROR: Cell<i32> = const { Cell::new(0) });

pub fn remember(Code(code): Code) {
    LAST_ERROR.set(code);
}

/// A fault is sticky: once a call has reported it, it is the last error for good.
fn last_error(clear: bool) -> usize {
    let last = LAST_ERROR.get();
    if clear && (healthy() != Err(Code(last)) || last == code::NOT_INITIALIZED) {
        LAST_ERROR.set(0);
    }
    last as usize
}

entries! {
    ENTRIES: Cudart;

    fn cudaGetLastError(call) {
        call.give(last_error(true))
    }
    fn cudaPeekAtLastError(call) {
        call.give(last_error(false))
    }
    fn cudaGetErrorName(call, code: i32) {
        call.give(describe(code)[1])
    }
    fn cudaGetErrorString(call, code: i32) {
        call.give(describe(code)[2])
    }
}
