//! Fault-injection campaigns.
//!
//! A [`Campaign`] replays a recording without a fault to learn what is right. It then draws faults,
//! runs a trial for each, and stores the outcomes.

mod baseline;
mod campaign;
mod data;
pub mod follower;
mod hit_lines;
mod in_views;
mod launch_replay;
mod metric;
pub mod process;
mod runner;
mod sample;
mod slots;
mod sweep;
mod targets;
mod trial_counts;
mod type_map;
mod validity;
mod variation;
mod workers;

pub use baseline::KeepRead;
pub use campaign::{Campaign, Devices, Progress, Replayed, RunRequest};
pub use targets::{script_for_faults, settings_for, sites_hash, targets};
pub use validity::invalid_causes;
