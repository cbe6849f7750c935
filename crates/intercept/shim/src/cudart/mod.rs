//! The stand-in for `libcudart.so.12` and `.13` on the CPU device, built on the driver API's calls.
//!
//! An entry whose name ends in `_cuda12` takes the place of the plain one in version 12.

mod arrays;
mod device;
mod graphs;
mod kernels;
mod memory;
mod streams;
mod textures;

use crate::constants::*;
use crate::cpu_driver::errors::describe;
use crate::entry::{Code, LAST_ERROR, entries};
use crate::serve::healthy;

pub static TABLES: &[&[&crate::entry::Entry]] = &[
    ENTRIES,
    arrays::ENTRIES,
    arrays::BY_VALUE,
    device::ENTRIES,
    graphs::ENTRIES,
    kernels::ENTRIES,
    memory::ENTRIES,
    streams::ENTRIES,
    textures::ENTRIES,
];

/// This thread's last error, which `clear` resets. A kernel's fault is sticky: once a call has
/// reported it, it can't be cleared.
fn last_error(clear: bool) -> usize {
    let last = LAST_ERROR.get();
    if clear && (healthy() != Err(Code(last)) || last == CUDA_ERROR_NOT_INITIALIZED) {
        LAST_ERROR.set(CUDA_SUCCESS);
    }
    last as usize
}

entries! {
    ENTRIES: Cudart;

    fn cudaGetLastError(call) {
        call.set_return_value(last_error(true))
    }
    fn cudaPeekAtLastError(call) {
        call.set_return_value(last_error(false))
    }
    fn cudaGetErrorName(call, code: i32) {
        call.set_return_value(describe(code).runtime_name.as_ptr() as usize)
    }
    fn cudaGetErrorString(call, code: i32) {
        call.set_return_value(describe(code).description.as_ptr() as usize)
    }
}
