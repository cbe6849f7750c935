//! The `__device__`, `__constant__` and `__managed__` variables of the files that include our headers.

use crate::lock;
use crate::memory::{Buffer, Region};
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use warpguard_store::{Error, Result};

/// Gives a variable's address on the current device, or 0.
type Locate = extern "C" fn(module: usize, symbol: usize) -> usize;

struct Registered {
    module: usize,
    symbol: usize,
    name: String,
    len: u64,
    is_constant: bool,
    locate: Locate,
}

static ALL: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_module_variable(
    module: usize,
    symbol: usize,
    name: *const c_char,
    len: u64,
    is_constant: bool,
    locate: Locate,
) {
    // SAFETY: nvcc's code gives a string literal.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    if !name.contains("warpguard_reached") {
        lock(&ALL).push(Registered { module, symbol, name, len, is_constant, locate });
    }
}

/// The variables in the order in which they were registered, which is the same in each run.
pub fn all() -> Result<Vec<Buffer>> {
    let locate = |variable: &Registered| {
        let label = format!("the module variable `{}`", variable.name);
        match (variable.locate)(variable.module, variable.symbol) {
            0 => Err(Error(format!("CUDA gives no address for {label}"))),
            address => Ok(Buffer {
                region: Region { address, len: variable.len },
                label,
                is_const: variable.is_constant,
            }),
        }
    };
    lock(&ALL).iter().map(locate).collect()
}
