//! When `FTI_Snapshot` and protected kernels take which checkpoint.

use std::time::{Duration, Instant};
use warpguard_store::{Level, Team};

/// The kinds of checkpoints: a level, and whether it is differential. Taking one also counts for
/// all kinds before it.
pub const KINDS: [(Level, bool); 5] = [
    (Level::Local, false),
    (Level::Partner, false),
    (Level::Parity, false),
    (Level::Global, true),
    (Level::Global, false),
];

/// The interval of each of [`KINDS`], and when each was last taken.
pub struct Schedule {
    intervals: [Option<Duration>; KINDS.len()],
    last: [Instant; KINDS.len()],
    /// Ranks compare their clocks only once in this many snapshots, since those may be microseconds
    /// apart.
    stride: u64,
    longest_stride: u64,
    calls: u64,
    compared: Instant,
}

impl Schedule {
    pub fn new(intervals: [Option<Duration>; KINDS.len()], longest_stride: u64) -> Schedule {
        let now = Instant::now();
        Schedule {
            intervals,
            last: [now; KINDS.len()],
            stride: 1,
            longest_stride: longest_stride.max(1),
            calls: 0,
            compared: now,
        }
    }

    /// Whether any checkpoint ever comes due.
    pub fn has_intervals(&self) -> bool {
        self.intervals.iter().any(Option::is_some)
    }

    /// The highest kind that is due by this rank's clock, as 1 more than its index in [`KINDS`]. 0
    /// if none is due. The ranks use the largest of their answers.
    pub fn due(&self) -> u64 {
        let is_due = |at: &usize| {
            self.intervals[*at].is_some_and(|interval| self.last[*at].elapsed() >= interval)
        };
        (0..KINDS.len()).rfind(is_due).map_or(0, |at| at as u64 + 1)
    }

    /// Like [`due`](Self::due), but all ranks call it and get the same answer.
    pub fn due_at_snapshot(&mut self, team: &dyn Team) -> u64 {
        self.calls += 1;
        let Some(shortest) =
            self.intervals.iter().flatten().min().filter(|_| self.calls >= self.stride)
        else {
            return 0;
        };
        let mut agreed = [self.due(), self.compared.elapsed().as_nanos() as u64];
        team.all_reduce_max(&mut agreed);
        let wanted = (*shortest / 20).min(Duration::from_secs(1)).as_nanos() as u64;
        self.stride = (self.stride * wanted / agreed[1].max(1))
            .clamp(1, self.longest_stride.min(2 * self.stride));
        (self.calls, self.compared) = (0, Instant::now());
        agreed[0]
    }

    /// Restarts the intervals after a checkpoint. They count from its end, so the program makes
    /// progress however long a checkpoint takes.
    pub fn taken(&mut self, due: u64) {
        self.last[..due as usize].fill(Instant::now());
    }
}
