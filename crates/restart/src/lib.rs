//! Checkpoints of an unmodified program.
//!
//! Such a program declares no state, so it restarts by replay. A checkpoint is the device's memory, and a log of
//! the calls that led to it. The host code runs again, no kernel does, and each read gets its data from the log.
//! Where the log ends, the memory is loaded and the launch goes on from the block at which it stopped.

mod fingerprint;
mod log;
mod moved;
mod overlap;
mod slices;
mod supervisor;
mod trust;

pub use supervisor::Checkpointer;

use warpguard_runtime::Stop;

/// A failure of the store.
struct Failure(Stop);

impl From<warpguard_checkpoint::Error> for Failure {
    fn from(error: warpguard_checkpoint::Error) -> Failure {
        Failure(failed(error))
    }
}

fn failed(error: warpguard_checkpoint::Error) -> Stop {
    Stop::Failed(format!(
        "checkpointing failed: {error}. Any earlier checkpoint is kept, and the same command resumes from it"
    ))
}
