//! Each command of warpguard as a library call. Nothing here prints: messages and progress go to an
//! [`Observer`].

mod checkpoint;
pub mod cluster;
mod combined;
mod demo;
mod devices;
mod doctor;
mod follow;
mod harden;
mod inject;
mod merge;
mod out_folder;
mod output;
mod plan;
mod profile;
mod protection;
mod ptx;
mod rates;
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
    CheckpointDetails, CheckpointInfo, CheckpointSummary, UninterruptedKernel, checkpoints,
    library_flags,
};
pub use combined::{CombinedOptions, CombinedResult, inject_combined};
pub use demo::unpack_demo;
pub use doctor::{Diagnosis, KernelCoverage, Machine, SelfTest, TargetDiagnosis, doctor};
pub use follow::follow;
pub use harden::{HardenOptions, HardenResult, harden};
pub use inject::{CampaignResult, InjectOptions, inject};
pub use merge::merge;
pub use plan::read_plan;
pub use profile::profile;
pub use ptx::{Pass, ptx};
pub use rates::read_rates;
pub use record::{RecordSummary, record};
pub use report::{ReportFiles, report};
pub use run::{FaultSummary, RunResult, RunSummary, run, run_checkpointed};
pub use session::{Observer, Session};
pub use simulate::{SIMULATION_REPORT, read_gpu, simulate};
pub use target::Target;
pub use test::{save_module, test};
pub use warpguard_error::{Error, Result};
pub use warpguard_launcher::{Board, Checkpointing, DETECTED};
pub use warpguard_store::Condition;
