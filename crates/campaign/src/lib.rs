//! Fault-injection campaigns.
//!
//! A [`Script`] is a recording made ready for replay. A [`Campaign`] runs it without a fault to
//! learn what is right, draws faults, tries them, and keeps the results in a [`Store`].

mod baseline;
mod campaign;
mod error;
mod goal;
mod ledger;
mod machine;
mod population;
pub mod process;
mod protected;
mod provenance;
mod sample;
pub mod script;
mod settings;
mod setup;
mod shard;
mod stats;
mod store;
mod strata;
mod summary;
mod sweep;
mod targets;
mod trial;
mod trials;
mod type_map;
mod validity;
mod variation;
mod wgmma;
mod workers;

pub use campaign::{Asked, Campaign, Devices, OpenCpu, Progress, Replayed};
pub use error::{Error, Result};
pub use goal::{Goal, share_of_tail, trials_to_pass};
pub use population::Population;
pub use process::{InputHashes, Inputs};
pub use provenance::{Lines, Provenance};
pub use script::Script;
pub use settings::{Isolation, Judge, Settings};
pub use setup::Setup;
pub use shard::Shard;
pub use stats::{Part, Rate, Sample, TAIL, percent};
pub use store::{FORMAT_VERSION, Identity, Row, Store};
pub use strata::{Over, Strata, Stratum};
pub use summary::{Counts, Gate, KernelSummary, Summary, Uncovered, left_out};
pub use targets::kernel_filter;
pub use trial::Trial;
pub use validity::{Cause, Invalid, require_valid};
