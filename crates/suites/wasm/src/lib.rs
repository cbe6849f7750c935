//! Translates a WebAssembly command to a PTX kernel that runs one case a thread.
//!
//! The kernel is safe whatever the program does. Every access is checked, and every loop and call
//! counts against a limit on steps. The PTX has neither recursion nor indirect calls, so the driver
//! knows exactly how much stack it needs. `support.wat` implements WASI; it is linked in and
//! translated like the program.

pub mod abi;
mod calls;
mod emit;
mod layout;
mod load;
mod program;
pub mod shadow;
#[cfg(test)]
mod tests;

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

/// The options for one of a program's kernels. A case that runs to its end gives the same result
/// with all of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Build {
    /// Keeps each case's memory, with this much room, in the thread's local space, which hardware
    /// interleaves over the warp. With `None`, memory is global, and each launch gives its size.
    pub local: Option<Room>,
    /// Splits every access into single bytes. Otherwise an access whose address is less aligned than
    /// its instruction states stops the case.
    pub bytewise: bool,
    /// Steps are counted in 64 bits, as limits above [`abi::NARROW_STEPS`] need.
    pub wide_steps: bool,
    /// The device address of [`Layout::image`]. It is a multiple of 16.
    pub image: u64,
}
