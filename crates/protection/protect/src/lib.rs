//! Protects a program's kernels: detects faults while they run, and corrects them where it can.
//!
//! A [`Protector`] is fed the program's device calls as [`Event`]s, in order. Live runs, replays and
//! profiles all use it in that way. For each launch, its [`Policy`] names a kind of protection, and a
//! *method* carries that out: replication for `dmr` and `tmr`, two computations in each thread for
//! `duplicate`, sums of a product's rows for `checksum`, and a bound on sums for `range`.
//!
//! A kernel that can't be rewritten is protected as a *black box*, by `dmr` and `tmr` only.
//!
//! Rewritten kernels reach the device through a [`Launcher`]. So a campaign runs this same code, with a launcher
//! that injects faults.
//!
//! To add a kind of protection, write a file like `range.rs` and register it in [`Redundancy`].

mod black_box;
mod builds;
mod checksum;
mod choice;
mod code;
mod context;
mod dispatcher;
mod duplicate;
mod error;
mod kernel;
mod launcher;
mod live;
mod memory;
mod method;
mod policy;
mod protector;
mod range;
mod redundancy;
mod replication;
mod sandboxed;
mod summary;

pub use black_box::Plant;
pub use checksum::Product;
pub use choice::{Bound, Choice, CpuCopies, Scheme, Sphere, Vote};
pub use code::code_hash;
pub use context::OpenCpu;
pub use error::{Error, Result};
pub use kernel::obstacle;
pub use launcher::{Batch, BatchRole, Build, Launcher, PlainLauncher, Stopped, VoteRequest};
pub use live::LiveProtection;
pub use policy::{Kernels, PlanEntry, Policy, Sample, kernel_filter, uncovered_message};
pub use protector::{Event, Handled, Protector, Slice, Snapshot};
pub use redundancy::Redundancy;
pub use sandboxed::{Containment, launcher};
pub use summary::{Audit, Class, Diversity, KernelProtection, Reshaping, Route, Summary, Suspect};
