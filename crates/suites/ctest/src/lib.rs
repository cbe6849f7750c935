//! Runs a C program's test suite: cases in, verdicts out.
//!
//! ```text
//! sources ─ config ─ compile ─► WebAssembly ─► device ─┐
//!                            └► a host program ─► native ─┤
//! cases ──────────────► batches ──────────────────────────┴► outcomes ─► verdicts ─► files
//! ```
//!
//! Reading, running and judging work side by side on a few batches, so memory doesn't grow with
//! the suite.

mod batch;
mod cases;
mod checks;
mod compile;
mod config;
mod cross_check;
mod device;
mod engine;
mod expected;
mod files;
mod ir;
mod junit;
mod lines;
mod native;
mod outcome;
mod run;
mod suite;
mod summary;
mod tally;
mod verdict;

pub use batch::Batch;
pub use cases::{CaseFile, Format};
pub use checks::Checks;
pub use compile::{Module, Sources, Toolchain};
pub use config::Interface;
pub use device::{DeviceEngine, Settings};
pub use outcome::{Ending, Limits, Outcome};
pub use suite::{Event, Runner, Suite};
pub use summary::{CrossCheck, Difference, Failure, Summary, Times};
pub use verdict::Status;

use std::path::Path;

/// Why a suite could not be run. A case that fails is not an error.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An argument or a file is wrong.
    #[error("{0}")]
    Input(String),
    /// The program can't be handled, or a tool or the device has failed.
    #[error("{0}")]
    Target(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn file(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| Error::Input(format!("{}: {cause}", path.display()))
    }

    fn at(path: &Path, line: u64, problem: impl std::fmt::Display) -> Error {
        Error::Input(format!("{}:{line}: {problem}", path.display()))
    }
}

impl From<warpguard_device::Error> for Error {
    fn from(error: warpguard_device::Error) -> Error {
        Error::Target(error.to_string())
    }
}
