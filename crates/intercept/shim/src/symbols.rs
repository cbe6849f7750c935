//! The driver API's exported symbols, and which of them a name means in each CUDA version.

use crate::constants::*;
use std::collections::HashMap;
use std::sync::LazyLock;

/// The CUDA version whose functions `driver.txt` lists.
pub const KNOWN_VERSION: i32 = 13000;
/// The last release of CUDA 12, which the stand-in for `libcudart.so.12` claims to be.
pub const NEWEST_12: i32 = 12090;
const PER_THREAD: u64 = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;

/// For each function's base name, its symbols and the CUDA version from which each applies.
static SYMBOLS: LazyLock<HashMap<&str, Vec<(&str, i32)>>> = LazyLock::new(|| {
    let mut symbols = HashMap::<_, Vec<_>>::new();
    let lines = include_str!("../symbols/driver.txt").lines().filter(|line| !line.starts_with('#'));
    for (symbol, since) in lines.filter_map(|line| line.split_once(' ')) {
        let since = since.parse().expect("the tests read the list");
        symbols.entry(base_name(symbol)).or_default().push((symbol, since));
    }
    symbols
});

/// A symbol without its suffixes: `cuMemAlloc` for `cuMemAlloc_v2`.
fn base_name(symbol: &str) -> &str {
    symbol.split('_').next().unwrap_or(symbol)
}

/// Whether `driver.txt` lists this symbol.
pub fn is_known(symbol: &str) -> bool {
    SYMBOLS.get(base_name(symbol)).is_some_and(|all| all.iter().any(|(known, _)| *known == symbol))
}

/// The exported symbol that `cuGetProcAddress` selects for these arguments.
pub fn symbol(name: &str, version: i32, flags: u64) -> Option<&'static str> {
    let fits = |&&(symbol, since): &&(&str, i32)| {
        since <= version && (flags & PER_THREAD != 0 || !split_stream_suffix(symbol).1)
    };
    let newest = |&&(symbol, since): &&(&str, i32)| (since, split_stream_suffix(symbol).1);
    SYMBOLS.get(name)?.iter().filter(fits).max_by_key(newest).map(|&(symbol, _)| symbol)
}

/// Whether some CUDA version has a function with this base name.
pub fn is_known_name(name: &str) -> bool {
    SYMBOLS.contains_key(name)
}

/// Removes the suffix `_ptsz` or `_ptds` from a symbol. The bool is true if there was one, which
/// marks the variant that uses the per-thread default stream.
pub fn split_stream_suffix(symbol: &str) -> (&str, bool) {
    let bare = symbol.strip_suffix("_ptsz").or(symbol.strip_suffix("_ptds"));
    (bare.unwrap_or(symbol), bare.is_some())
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
