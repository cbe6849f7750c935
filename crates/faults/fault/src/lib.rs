//! One fault: its ID, its injection, and the judgement of its effect.
//!
//! A campaign's replay and a trial inside the real program both build on this crate, so it holds
//! nothing that is too heavy for the shim.

mod answers;
mod blocks;
mod counts;
mod data;
mod duration;
mod expected;
mod id;
mod injector;
mod lasting;
mod launcher;
mod model;
mod outcome;
mod parallel;
mod process;
mod protected_run;
mod trial_config;
mod views;

pub use answers::{Answers, NEEDS_DEVICE, hash_of_change, hash_of_launch, hash_of_read};
pub use blocks::{ActiveTrial, BlockReplay, Delta, OutvotedReplica, ReplayResult, Verdict};
pub use counts::SiteCounts;
pub use data::{Amount, BitErrorRate, Damage, Elements, Moment, Patch, Patcher, Shape};
pub use duration::Duration;
pub use expected::{Expected, Reference};
pub use id::{Fault, Place, Unit};
pub use injector::{Injector, LaunchMode};
pub use lasting::Census;
pub use launcher::{InjectionTarget, SiteTally};
pub use model::{Corruption, Model};
pub use outcome::{Evidence, Fired, Outcome};
pub use parallel::{TRIALS_PER_THREAD, in_parallel};
pub use process::process_trial;
pub use protected_run::{ProtectedRun, RunSnapshot};
pub use trial_config::{ExpectedCall, TrialConfig, TrialRequest};
pub use views::{ViewRequest, ViewResult, Views};
pub use warpguard_device::{Contents, Difference, Tolerance};
pub use warpguard_passes::injection::{Group, SiteSelection};
pub use warpguard_passes::instrument::BuildKind;
pub use warpguard_passes::sandbox::Halt;
pub use warpguard_sandbox::{Halted, Limits, Sandbox, SandboxedLaunch};
