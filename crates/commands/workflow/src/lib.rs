//! Each command as a library call. Nothing here knows a terminal.

mod checkpoint;
pub mod cluster;
mod demo;
mod devices;
mod doctor;
mod harden;
mod inject;
mod merge;
mod out_folder;
mod output;
mod plan;
mod profile;
mod protection;
mod ptx;
mod record;
mod report;
mod run;
mod saved_reads;
mod session;
mod simulate;
mod target;
mod test;
mod validity;

pub use checkpoint::{
    CheckpointDetails, Checkpointed, Listed, Uninterrupted, checkpoints, library_flags,
};
pub use demo::unpack_demo;
pub use doctor::{Diagnosis, KernelCoverage, Machine, SelfTest, TargetDiagnosis, doctor};
pub use harden::{Hardened, Hardening, harden};
pub use inject::{Injected, Injection, inject};
pub use merge::merge;
pub use plan::read_plan;
pub use profile::profile;
pub use ptx::{Pass, ptx};
pub use record::{Recorded, record};
pub use report::{Reported, report};
pub use run::{FaultSummary, Ran, RunSummary, run, run_checkpointed};
pub use session::{Observer, Session};
pub use simulate::{SIMULATION, read_gpu, simulate};
pub use target::Target;
pub use test::{save_module, test};
pub use warpguard_error::{Error, Result};
pub use warpguard_launcher::{Board, Checkpointing, DETECTED};
pub use warpguard_store::Condition;
