//! Checkpoints of an unmodified program.
//!
//! Such a program declares no state, so it restarts by replay. A checkpoint is the device's memory,
//! and a log of the calls that led to it. In a restart the host code runs again, but no kernel
//! does. Each read gets its data from the log, as do the clock and the sources of random numbers.
//! Where the log ends, the memory is loaded, and the launch goes on from the block at which it
//! stopped.

mod checkpointer;
mod confidence;
mod fingerprint;
mod graph;
mod host_inputs;
mod log;
mod moved;
mod overlap;
mod position;
mod replay;
mod save;
mod slice_run;
mod slices;
mod start;
mod supervisor;

pub use checkpointer::{Checkpointer, ProcessContext};
pub use start::{prepare_run, save_start};

use warpguard_runtime::Stop;

type Result<T> = std::result::Result<T, Stop>;

/// Wraps a [`Stop`], so that a callback of the store can return either that or the store's own
/// error.
struct Failure(Stop);

impl From<warpguard_store::Error> for Failure {
    fn from(error: warpguard_store::Error) -> Failure {
        Failure(failed(error))
    }
}

/// Converts the store's error to one that stops the program.
fn failed(error: warpguard_store::Error) -> Stop {
    Stop::Failed(format!(
        "checkpointing failed: {error}. Any earlier checkpoint is kept, and the same command resumes from it"
    ))
}
