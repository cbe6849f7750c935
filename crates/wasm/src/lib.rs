//! Translates a WebAssembly command to a PTX kernel that runs one case a thread.
//!
//! The kernel is safe whatever the program does. Every access is checked, every loop and call
//! spends steps, and the PTX has neither recursion nor indirect calls, so the driver knows exactly
//! how much stack it needs. WASI is `support.wat`, which is linked in and translated like the rest.

pub mod abi;
mod calls;
mod emit;
mod layout;
mod load;
mod program;
pub mod shadow;

pub use layout::{FITTED_DATA, Layout, MAX_MEMORY, Room};
pub use program::Program;

/// The name of the kernel.
pub const KERNEL: &str = "warpguard_cases";

/// Why a module can't be translated.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub type Result<T> = std::result::Result<T, Error>;

impl From<wasmparser::BinaryReaderError> for Error {
    fn from(error: wasmparser::BinaryReaderError) -> Error {
        Error(format!("not WebAssembly that warpguard can run: {error}"))
    }
}

/// One of a program's kernels. All give the same results, as far as they get.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Build {
    /// Memory of this size in the thread's local space, which hardware interleaves over the warp.
    /// Without it, memory is global, and each launch gives its size.
    pub local: Option<Room>,
    /// Accesses go a byte at a time. Otherwise one that is less aligned than it says stops the case.
    pub bytewise: bool,
    /// Steps are counted in 64 bits, as limits above [`abi::NARROW_STEPS`] need.
    pub wide_steps: bool,
    /// Where [`Layout::image`] lies on the device: a multiple of 16.
    pub image: u64,
}
