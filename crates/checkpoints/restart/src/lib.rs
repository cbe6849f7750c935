//! Checkpoints of an unmodified program.
//!
//! Such a program declares no state, so it restarts by replay. A checkpoint is the device's memory, and a log of
//! the calls that led to it. The host code runs again, no kernel does, and each read gets its data from the log,
//! as do the clock and the sources of random numbers.
//! Where the log ends, the memory is loaded and the launch goes on from the block at which it stopped.

mod checkpointer;
mod fingerprint;
mod host_inputs;
mod log;
mod moved;
mod overlap;
mod printed;
mod replay;
mod save;
mod slices;
mod start;
mod supervisor;
mod trust;

pub use checkpointer::{Checkpointer, Surroundings};
pub use start::{prepare_run, save_start};

use warpguard_runtime::Stop;

type Result<T> = std::result::Result<T, Stop>;

/// A failure of the store.
struct Failure(Stop);

impl From<warpguard_store::Error> for Failure {
    fn from(error: warpguard_store::Error) -> Failure {
        Failure(failed(error))
    }
}

fn failed(error: warpguard_store::Error) -> Stop {
    Stop::Failed(format!(
        "checkpointing failed: {error}. Any earlier checkpoint is kept, and the same command resumes from it"
    ))
}
