//! The builds of a kernel that let a campaign replay single blocks in place of whole launches.
//!
//! Most faults change what one block writes and nothing else. So the launch first runs once without
//! a fault and with an [access trace](access_trace), which notes in an [`AccessMap`] the blocks
//! that touch each word. Then one launch of [jobs] replays the blocks of many trials side by side.
//! Trials whose errors have spread further run in [views].
//!
//! # Terms
//!
//! - A *job* is one block of the traced launch, run again for one trial.
//! - A *cell* is the map's entry for one 4-byte word: the first block to touch the word, whether it
//!   was written, and whether other blocks touched it too.
//! - A block *owns* a word that it writes and that no other block touches.
//! - A *line* is 64 bytes of memory. A job writes only to *private* copies of lines, so that trials
//!   don't see each other's errors.
//! - A job *strays* if it makes an access whose effect only a replay of the whole launch gets
//!   right.
//! - An *epoch* is the number that stands for block 0 in the cells of one trace. It has nothing to
//!   do with the epochs of protection.

mod access_map;
mod access_trace;
mod cells;
mod jobs;
mod views;

pub use access_map::{AccessMap, BlockJob, Cell, JobField, LINE, MULTIPLIERS};
pub(crate) use access_trace::AccessTrace;
pub use jobs::runs_by_block;
pub(crate) use jobs::{BlockJobs, JOB_ISOLATION, take_identity_from_job};
pub(crate) use views::{InViews, VIEW_ISOLATION, take_identity_from_view};
pub use views::{ViewHeader, ViewRecord, runs_in_views};
