//! `cuGetProcAddress`, through which the CUDA runtime and NVIDIA's libraries get every function.

use crate::args::{Out, Text};
use crate::bind::{self, split_stream_suffix};
use crate::entry::{Code, Status, entries, status};
use crate::process::process;
use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::LazyLock;
use warpguard_cuda::driver::code;

/// The CUDA version whose functions `driver.txt` lists.
pub const KNOWN_VERSION: i32 = 13000;
pub const PER_THREAD: u64 = 2;
const SYMBOL_NOT_FOUND: u32 = 1;
const VERSION_NOT_SUFFICIENT: u32 = 2;

/// For each plain name, its symbols and the versions from which they apply.
static SYMBOLS: LazyLock<HashMap<&str, Vec<(&str, i32)>>> = LazyLock::new(|| {
    let mut symbols = HashMap::<_, Vec<_>>::new();
    let lines =
        include_str!("../../symbols/driver.txt").lines().filter(|line| !line.starts_with('#'));
    for (symbol, since) in lines.filter_map(|line| line.split_once(' ')) {
        let since = since.parse().expect("the tests read the list");
        symbols.entry(plain(symbol)).or_default().push((symbol, since));
    }
    symbols
});

fn plain(symbol: &str) -> &str {
    symbol.split('_').next().unwrap_or(symbol)
}

pub fn is_known(symbol: &str) -> bool {
    SYMBOLS.get(plain(symbol)).is_some_and(|all| all.iter().any(|(known, _)| *known == symbol))
}

/// The exported symbol that a request means.
fn symbol(name: &str, version: i32, flags: u64) -> Option<&'static str> {
    let fits = |&&(symbol, since): &&(&str, i32)| {
        since <= version && (flags & PER_THREAD != 0 || !split_stream_suffix(symbol).1)
    };
    let newest = |&&(symbol, since): &&(&str, i32)| (since, split_stream_suffix(symbol).1);
    SYMBOLS.get(name)?.iter().filter(fits).max_by_key(newest).map(|&(symbol, _)| symbol)
}

/// Replaces what the real driver has answered. `again` asks it the same for another version.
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
        Some(symbol) => match bind::hook(symbol, real) {
            Some(hook) => hook,
            None if process().traces => bind::spare_stub(symbol, real),
            None => real,
        },
        None => bind::spare_stub(&format!("{name} of CUDA version {version}"), real),
    })
}

/// Answers for the CPU device. A function that it lacks says so when it is called.
pub fn answer(name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>) -> Status {
    let name = name.get()?;
    let symbol = symbol(&name, version, flags);
    found.offer(match symbol {
        Some(_) => 0,
        None if SYMBOLS.contains_key(&*name) => VERSION_NOT_SUFFICIENT,
        None => SYMBOL_NOT_FOUND,
    })?;
    out.set(symbol.map_or(0, |s| bind::hook(s, 0).unwrap_or_else(|| bind::spare_stub(s, 0))))
}

/// The first version ignores the last argument.
type GetProcAddress = extern "C" fn(*const c_char, Out<usize>, i32, u64, Out<u32>) -> i32;

entries! {
    ENTRIES: Always;

    fn cuGetProcAddress_v2(
        call, name: Text, out: Out<usize>, version: i32, flags: u64, found: Out<u32>
    ) {
        if call.real == 0 {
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
            0 => Ok(()),
            _ => Err(Code(code::NOT_FOUND)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{PER_THREAD, is_known, symbol};

    #[test]
    fn the_version_and_the_flags_choose_the_symbol() {
        assert_eq!(symbol("cuMemcpyHtoD", 3010, 0), Some("cuMemcpyHtoD"));
        assert_eq!(symbol("cuMemcpyHtoD", 13000, 0), Some("cuMemcpyHtoD_v2"));
        assert_eq!(symbol("cuMemcpyHtoD", 7000, PER_THREAD), Some("cuMemcpyHtoD_v2_ptds"));
        assert_eq!(symbol("cuMemAlloc", 13000, PER_THREAD), Some("cuMemAlloc_v2"));
        assert_eq!(
            symbol("cuMemcpyBatchAsync", 12090, PER_THREAD),
            Some("cuMemcpyBatchAsync_ptsz")
        );
        assert_eq!(symbol("cuCtxCreate", 13000, 0), Some("cuCtxCreate_v4"));
        assert_eq!(symbol("cuLaunchKernelEx", 11000, 0), None);
        assert!(is_known("cuCtxCreate_v4") && !is_known("cuCtxCreate_v5"));
    }
}
