//! The chain of calls by which the host has come to a launch. It tells apart the callers of a function that launches
//! a kernel, which all give the same ID and line.

use std::ffi::{c_int, c_void};
use std::hash::Hasher;
use twox_hash::XxHash3_64;

const MAX_DEPTH: usize = 64;

/// Return addresses, from the innermost.
#[derive(Default, Clone, PartialEq, Eq)]
pub struct CallPath(Vec<usize>);

/// Where the program or shared library that holds `address` begins.
fn module_start(address: usize) -> Option<usize> {
    // SAFETY: all-zero is a valid `Dl_info`, and `dladdr` only writes to it.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(info.dli_fbase as usize)
    }
}

impl CallPath {
    /// The calling thread's present call path.
    pub fn here() -> CallPath {
        let mut frames = [std::ptr::null_mut(); MAX_DEPTH];
        // SAFETY: it writes at most as many addresses as it is told.
        let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), MAX_DEPTH as c_int) };
        CallPath(frames[..depth as usize].iter().map(|frame| *frame as usize).collect())
    }

    /// A hash that is the same in each run of one build. It leaves out the C library, which may differ between nodes.
    pub fn stable_hash(&self) -> u64 {
        // SAFETY: it has no conditions, and gives a string in the C library's own data.
        let c_library = module_start(unsafe { libc::gnu_get_libc_version() } as usize);
        let mut hasher = XxHash3_64::new();
        for &address in &self.0 {
            if let Some(start) = module_start(address).filter(|start| Some(*start) != c_library) {
                hasher.write(&(address - start).to_le_bytes());
            }
        }
        hasher.finish()
    }
}
