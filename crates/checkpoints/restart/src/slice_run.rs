//! What serial and overlapping slices have in common.

use std::time::Duration;

/// The most blocks in one slice. It leaves room for replicas, which may make a grid three times as
/// wide.
pub const MAX_SLICE_BLOCKS: u64 = 1 << 29;

/// The result of running slices up to a point at which the launch can be saved.
#[derive(Default)]
pub struct SliceRun {
    /// The first block that has not run.
    pub end: u64,
    pub slices: u64,
    /// The longest time from the launch of a slice until it and all earlier slices had ended.
    pub longest: Duration,
    /// Why the launch could not be protected, if it should have been.
    pub unprotected: Option<String>,
    /// Why the launch ran to its end in one piece, although it is longer than a slice.
    pub whole: Option<String>,
}
