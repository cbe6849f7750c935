//! Runs kernels two or three times, and lets no data out on which the copies disagree.
//!
//! A [`Protector`] is told of a program's device calls, in order. It keeps a mirror of the program's
//! memory for each replica, launches the replicas as a [`Policy`] says, and votes when data leaves
//! them. Kernels reach the device through a [`Launcher`], so a campaign runs this same code with a
//! guard and a fault.

mod agree;
mod audit;
mod builds;
mod choice;
mod code;
mod error;
mod helper;
mod launcher;
mod leads;
mod memory;
mod placement;
mod plan;
mod policy;
mod printed;
mod protector;
mod range;
mod replicas;
mod schemes;
mod self_test;
mod summary;
mod supervisor;
mod suspicion;
mod vote;
mod work;

pub use choice::{Bound, Choice, CpuCopies, Redundancy, Scheme, Sphere, Vote};
pub use code::code_hash;
pub use error::{Error, Result};
pub use helper::OpenCpu;
pub use launcher::{Ballot, Batch, Build, Launcher, On, Plain, Role, Stopped};
pub use plan::{Call, obstacle};
pub use policy::{Kernels, PlanEntry, Policy, Sample, kernel_filter, uncovered_message};
pub use protector::{Protector, State, Verdict};
pub use summary::{Audit, Class, KernelProtection, Reshaping, Summary, Suspect};
pub use supervisor::Protection;
