//! What a campaign stores, and the statistics of it.
//!
//! [`Settings`] say which faults are drawn, and a [`Population`] draws them. A [`Store`] keeps each
//! [`Trial`]. [`Strata`] turn the counts into a [`Rate`] with its interval, and a [`Summary`] is the verdict.
//! Nothing here runs a kernel, so reports and `harden` can read results without a campaign.

mod combined;
mod counts;
mod fmeda;
mod goal;
mod identity;
mod inputs;
mod population;
mod provenance;
mod settings;
mod setup;
mod shard;
mod stats;
mod store;
mod strata;
mod summary;
mod trial;
mod validity;

pub use combined::{CampaignPart, Combined};
pub use counts::Counts;
pub use fmeda::{Fmeda, FmedaRow, RawRate, RawRates};
pub use goal::{Goal, Look, share_of_tail, trials_to_pass};
pub use identity::Identity;
pub use inputs::{InputHashes, InputRole, Inputs, STANDARD_INPUT, hash_file};
pub use population::{Draw, LaunchSites, Population, Sampler};
pub use provenance::{Lines, Provenance};
pub use settings::{Isolation, Judge, LaneAim, Settings, kernel_filter, name_filter};
pub use setup::Setup;
pub use shard::Shard;
pub use stats::{CONFIDENCE, Part, Rate, Sample, TAIL, level, percent};
pub use store::{FORMAT_VERSION, Row, Store};
pub use strata::{LAYER, LaunchScope, Strata, Stratum};
pub use summary::{Gate, KernelSummary, LayerSummary, Summary, Voter, left_out};
pub use trial::{Trial, launch_of};
pub use validity::{Cause, Invalid, require_valid};
