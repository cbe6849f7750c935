//! The two builds of a kernel that let a campaign replay single blocks in place of whole launches.
//!
//! Most faults change what one block writes and nothing else. So the launch first runs once with an
//! [access trace](access_trace), which notes in an [`AccessMap`] the blocks that touch each word. Then one
//! launch of [jobs] replays the blocks of many trials side by side, each with private copies of what it writes.

mod access_map;
mod access_trace;
mod cells;
mod jobs;

pub use access_map::{AccessMap, BlockJob, Cell, JobField, LINE, MULTIPLIERS};
pub(crate) use access_trace::AccessTrace;
pub use jobs::runs_by_block;
pub(crate) use jobs::{BlockJobs, JOB_ISOLATION, take_identity_from_job};
