//! Makes nvJitLink keep the PTX of the code that it links.
//!
//! Numba gives that library LTO code, so the PTX exists only inside it. With the option `-lineinfo`,
//! which doesn't change how code is optimised, the library leaves in the cubin the PTX that it has
//! assembled. NVIDIA's Python bindings look for a function among the process's global symbols
//! first, and so find this one.

use std::ffi::{CStr, c_char, c_void};

/// `NVJITLINK_ERROR_INTERNAL`
const INTERNAL_ERROR: i32 = 6;
const NAME: &CStr = c"nvJitLinkCreate";
const LIBRARIES: [&CStr; 2] = [c"libnvJitLink.so.13", c"libnvJitLink.so.12"];
/// With the first two, the PTX is kept already, and the library refuses `-lineinfo` twice. With the
/// last, the program gets PTX and no cubin.
const LEFT_ALONE: [&CStr; 3] = [c"-lineinfo", c"-g", c"-ptx"];

type Create = unsafe extern "C" fn(*mut c_void, u32, *const *const c_char) -> i32;

/// The function that the program would have found without the shim.
fn real_create() -> Option<Create> {
    // SAFETY: these only look among the libraries that are loaded, and the symbol has that type.
    unsafe {
        let open = |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let loaded = LIBRARIES.into_iter().map(open).filter(|library| !library.is_null());
        let libraries = std::iter::once(libc::RTLD_NEXT).chain(loaded);
        let mut found = libraries.map(|library| libc::dlsym(library, NAME.as_ptr()));
        Some(std::mem::transmute::<*mut c_void, Create>(found.find(|found| !found.is_null())?))
    }
}

/// # Safety
/// The arguments must be as nvJitLink's manual requires.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvJitLinkCreate(
    handle: *mut c_void,
    count: u32,
    options: *const *const c_char,
) -> i32 {
    let Some(real) = real_create() else { return INTERNAL_ERROR };
    // SAFETY: the caller vouches for its arguments, and the longer list outlives the call.
    unsafe {
        if options.is_null() || !warpguard_runtime::image::is_linking() {
            return real(handle, count, options);
        }
        let mut all = std::slice::from_raw_parts(options, count as usize).to_vec();
        let decides = |option: &*const c_char| {
            option.is_null() || LEFT_ALONE.contains(&CStr::from_ptr(*option))
        };
        if !all.iter().any(decides) {
            all.push(c"-lineinfo".as_ptr());
        }
        real(handle, all.len() as u32, all.as_ptr())
    }
}
