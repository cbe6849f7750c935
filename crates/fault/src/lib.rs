//! One fault: its name, its injection, and the judgement of its effect.
//!
//! A campaign's replay and a trial inside the real program both build on this crate, so it holds
//! nothing that a shim couldn't carry.

mod blocks;
mod escort;
mod expected;
mod guard;
mod guarded;
mod id;
mod lasting;
mod model;
mod order;
mod outcome;
mod process;
mod shield;

pub use blocks::{Delta, Fate, Follower, Rider, Verdict};
pub use escort::{Aim, Share, launcher};
pub use expected::{Expected, Reference};
pub use guard::{Guard, Strike};
pub use guarded::{Guarded, Limits, Role};
pub use id::{Fault, Place, Unit};
pub use lasting::{Census, Duration};
pub use model::{Corruption, Model};
pub use order::{Briefing, Event, Order};
pub use outcome::{Evidence, Fired, Halted, Outcome};
pub use process::process_trial;
pub use shield::{Saved, Shield};
pub use warpguard_device::{Contents, Difference, Tolerance};
pub use warpguard_passes::injection::{Group, SiteSelection};
pub use warpguard_passes::sandbox::{Halt};
pub use warpguard_passes::instrument::{BuildKind};
