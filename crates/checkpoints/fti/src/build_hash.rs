//! Tells one build of a program's kernels from another.

use crate::lock;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Mutex;
use twox_hash::XxHash3_64;

/// With this variable set to 1, the user vouches that another build has the same kernels.
pub const SAME_KERNELS: &str = "WARPGUARD_SAME_KERNELS";

pub fn has_same_kernels() -> bool {
    std::env::var_os(SAME_KERNELS).is_some_and(|value| value == "1")
}

/// The search for the loaded segment that contains `address`.
struct Search {
    address: usize,
    segment: &'static [u8],
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader gives a valid description with so many headers, and `of` gives its `Search`.
    let (base, headers, search) = unsafe {
        let headers = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
        ((*info).dlpi_addr as usize, headers, &mut *search.cast::<Search>())
    };
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
        let (start, len) = (base + header.p_vaddr as usize, header.p_filesz as usize);
        if (start..start + len).contains(&search.address) {
            // SAFETY: the segment is mapped, and is read-only since it holds a string literal.
            search.segment = unsafe { std::slice::from_raw_parts(start as *const u8, len) };
            return 1;
        }
    }
    0
}

/// A hash of the read-only segment that holds this string literal. The linker puts the kernels' code there too.
pub fn of(literal: &'static CStr) -> u64 {
    static KNOWN: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());
    let mut search = Search { address: literal.as_ptr() as usize, segment: &[] };
    // SAFETY: `visit` takes this pointer for a `Search`, and doesn't keep it.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    *lock(&KNOWN)
        .entry(search.segment.as_ptr() as usize)
        .or_insert_with(|| XxHash3_64::oneshot(search.segment))
}
