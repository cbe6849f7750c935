//! `cuGetProcAddress`, through which the CUDA runtime and NVIDIA's libraries get every function.

use super::{hook, spare_stub};
use crate::args::{Out, Text};
use crate::constants::*;
use crate::entry::{Code, Status, entries, status};
use crate::process::process;
use crate::symbols::{KNOWN_VERSION, NEWEST_12, is_known_name, symbol};
use std::ffi::c_char;

/// Replaces the function that the real driver has written to `out` by the shim's hook, if there is
/// one. `again` repeats the request for another CUDA version.
fn intercept(
    name: Text,
    out: Out<usize>,
    version: i32,
    flags: u64,
    again: impl Fn(i32, Out<usize>) -> Status,
) -> Status {
    let (name, real) = (name.get()?, out.get()?);
    if real == 0 {
        return Ok(());
    }
    // A newer driver may have a newer function under a name that we know.
    let same =
        version <= KNOWN_VERSION || Out::capture(|out| again(KNOWN_VERSION, out)) == Ok(real);
    out.set(match symbol(&name, version, flags).filter(|_| same) {
        Some(symbol) => match hook(symbol, real) {
            Some(hook) => hook,
            None if process().traces => spare_stub(symbol, real),
            None => real,
        },
        None => spare_stub(&format!("{name} of CUDA version {version}"), real),
    })
}

/// Answers a request on the CPU device. A function that the device lacks gets a stub, which reports
/// that when it is called.
fn answer(name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>) -> Status {
    let name = name.get()?;
    let symbol = symbol(&name, version, flags);
    found.set_optional(match symbol {
        Some(_) => CU_GET_PROC_ADDRESS_SUCCESS,
        None if is_known_name(&name) => CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT,
        None => CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
    })?;
    out.set(symbol.map_or(0, |s| hook(s, 0).unwrap_or_else(|| spare_stub(s, 0))))
}

/// Both versions of `cuGetProcAddress`. The first ignores the last argument.
type GetProcAddress = extern "C" fn(*const c_char, Out<usize>, i32, u64, Out<u32>) -> i32;

entries! {
    ENTRIES: Always;

    fn cuGetProcAddress_v2(
        call, name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>
    ) {
        if call.is_on_cpu() {
            return answer(name, out, version, flags, found);
        }
        call.forward()?;
        // SAFETY: it is the driver's function of either name.
        let real = unsafe { std::mem::transmute::<usize, GetProcAddress>(call.real) };
        intercept(name, out, version, flags, |version, out| {
            Out::capture(|found| status(real(name.pointer(), out, version, flags, found))).map(drop)
        })
    }

    fn cuGetProcAddress(call, name: Text, out: Out<usize>, version: i32, flags: u64) {
        match Out::capture(|found| cuGetProcAddress_v2(call, name, out, version, flags, found))? {
            CU_GET_PROC_ADDRESS_SUCCESS => Ok(()),
            _ => Err(Code(CUDA_ERROR_NOT_FOUND)),
        }
    }
}

entries! {
    CUDART: Cudart;

    fn cudaGetDriverEntryPoint(_, name: Text, out: Out<usize>, flags: u64, found: Out<u32>) {
        answer(name, out, KNOWN_VERSION, flags, found)
    }
    fn cudaGetDriverEntryPoint_cuda12(_, name: Text, out: Out<usize>, flags: u64, found: Out<u32>) {
        answer(name, out, NEWEST_12, flags, found)
    }
    fn cudaGetDriverEntryPointByVersion(
        _, name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>
    ) {
        answer(name, out, version, flags, found)
    }
}
