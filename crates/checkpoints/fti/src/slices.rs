//! The slices of the launch that a macro is running.

use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use warpguard_store::{Error, Pace, Result};

/// Every slice also starts the blocks outside it. It runs at least this many times as long as those take.
const WORTH: u32 = 10;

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
    /// Of empty slices. The first may also load the kernel.
    empty: Vec<Duration>,
}

#[derive(Default)]
pub struct Slices {
    /// By kernel, blocks and wave.
    timings: HashMap<(i64, u64, u64), Timing>,
    kernel: i64,
    /// Tells its timing from that of other kernels.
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

    /// Takes note of the slice that has ended. Gives whether this is a place for a checkpoint.
    pub fn arrive(&mut self, step: Step) -> Result<bool> {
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
                    .max(began.elapsed() / WORTH),
            ),
        }
        self.done = end;
        Ok(start < end)
    }

    /// For a launch that nothing is saved of.
    pub fn all_at_once(&mut self, step: Step) -> Option<Slice> {
        self.blocks.replace(step.blocks).is_none().then_some(Slice { start: 0, end: step.blocks })
    }

    pub fn planned(&mut self, step: Step) -> Slice {
        let (start, failed) = (self.done, self.failed);
        let quantum = Duration::try_from_secs_f64(step.quantum.max(0.0)).unwrap_or(Duration::MAX);
        let timing = self.timing(step);
        let count = match timing.empty[..] {
            _ if failed || step.blocks <= step.wave => u64::MAX,
            [first, second] => timing.pace.blocks(quantum.max(first.min(second) * WORTH)),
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
