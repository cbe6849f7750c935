//! The slices of the launch that a macro is running.

use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use warpguard_store::{Error, Pace, Result};

/// Every slice also starts the blocks outside it, which return at once. A slice runs at least this
/// many times as long as that overhead takes.
const MIN_WORK_TO_OVERHEAD: u32 = 10;

/// The start of the header's `warpguard_slice`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Slice {
    start: u64,
    pub end: u64,
}

/// Where a launch was saved. The field names are the stored format.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Progress {
    pub kernel: i64,
    pub done: u64,
    pub blocks: u64,
}

/// The arguments of each step of the macro's loop.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Step {
    pub quantum: f64,
    pub blocks: u64,
    pub wave: u64,
    /// The latest slice gave an error.
    pub failed: bool,
    /// The latest slice did not come to its `CONTINUE`.
    pub missed_continue: bool,
}

struct Timing {
    pace: Pace,
    /// The times of slices with no blocks, which measure the overhead. The first may also include
    /// loading the kernel.
    empty: Vec<Duration>,
}

/// The progress of the running launch, and the timings of all launches so far.
#[derive(Default)]
pub struct Slices {
    /// Indexed by `key`, the number of blocks and the size of a wave.
    timings: HashMap<(i64, u64, u64), Timing>,
    kernel: i64,
    /// Identifies the running kernel in `timings`.
    key: i64,
    done: u64,
    blocks: Option<u64>,
    running: Option<(Slice, Instant)>,
    /// CUDA has reported an error since the launch began, so its data may be anything.
    pub failed: bool,
}

impl Slices {
    pub fn begin(&mut self, kernel: i64, key: i64, resumed: Option<Progress>) {
        let (done, blocks) =
            (resumed.map_or(0, |progress| progress.done), resumed.map(|progress| progress.blocks));
        *self = Slices {
            timings: std::mem::take(&mut self.timings),
            kernel,
            key,
            done,
            blocks,
            running: None,
            failed: false,
        };
    }

    pub fn progress(&self) -> Progress {
        Progress { kernel: self.kernel, done: self.done, blocks: self.blocks.unwrap_or(0) }
    }

    pub fn is_over(&self) -> bool {
        Some(self.done) >= self.blocks
    }

    fn timing(&mut self, step: Step) -> &mut Timing {
        let new = || Timing { pace: Pace::new(step.wave), empty: Vec::new() };
        self.timings.entry((self.key, step.blocks, step.wave)).or_insert_with(new)
    }

    /// Records that the running slice, if any, has ended. Returns whether a checkpoint may be taken
    /// here.
    pub fn finish_slice(&mut self, step: Step) -> Result<bool> {
        let (kernel, blocks) = (self.kernel, *self.blocks.get_or_insert(step.blocks));
        if blocks != step.blocks {
            return Err(Error(format!(
                "kernel {kernel} began with {blocks} blocks, and now has {}",
                step.blocks
            )));
        }
        self.failed |= step.failed;
        let Some((Slice { start, end }, began)) = self.running.take() else {
            return Ok(self.is_over());
        };
        let timing = self.timing(step);
        match timing.empty.iter().min() {
            _ if start == end => timing.empty.push(began.elapsed()),
            empty => timing.pace.note(
                end - start,
                began
                    .elapsed()
                    .saturating_sub(empty.copied().unwrap_or_default())
                    .max(began.elapsed() / MIN_WORK_TO_OVERHEAD),
            ),
        }
        self.done = end;
        Ok(start < end)
    }

    /// Returns the whole grid as one slice, and `None` at the next call. This is for a launch that
    /// is not saved.
    pub fn all_at_once(&mut self, step: Step) -> Option<Slice> {
        self.blocks.replace(step.blocks).is_none().then_some(Slice { start: 0, end: step.blocks })
    }

    /// The slice that [`next`](Self::next) would start. The first two of a kernel are empty, to
    /// measure the overhead.
    pub fn planned(&mut self, step: Step) -> Slice {
        let (start, failed) = (self.done, self.failed);
        let quantum = Duration::try_from_secs_f64(step.quantum.max(0.0)).unwrap_or(Duration::MAX);
        let timing = self.timing(step);
        let count = match timing.empty[..] {
            _ if failed || step.blocks <= step.wave => u64::MAX,
            [first, second] => {
                timing.pace.blocks(quantum.max(first.min(second) * MIN_WORK_TO_OVERHEAD))
            }
            _ => 0,
        };
        Slice { start, end: start.saturating_add(count).min(step.blocks) }
    }

    pub fn next(&mut self, step: Step) -> Slice {
        let slice = self.planned(step);
        self.running = Some((slice, Instant::now()));
        slice
    }
}
