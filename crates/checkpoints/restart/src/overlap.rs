//! Chooses slices that run at the same time. If each slice waited for the one before, most SMs
//! would idle while that one's slowest blocks finish.

use crate::slice_run::{MAX_SLICE_BLOCKS, SliceRun};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use warpguard_store::Pace;

/// The pace follows the slowest of this many recent slices. A single slice may seem quick because
/// those ahead of it were nearly done.
const RECENT_SLICES: usize = 8;

/// Schedules the overlapping slices of one launch.
pub struct Overlap<'a> {
    pace: &'a mut Pace,
    quantum: Duration,
    /// How many slices run at once. They share the blocks that may be in flight.
    pub lanes: usize,
    /// The blocks that are in no slice yet.
    pub left: Range<u64>,
    running: VecDeque<Slice>,
    /// The slices that ended most recently: the blocks in flight when each was launched, and how
    /// long it took.
    latest: VecDeque<(u64, Duration)>,
    slices: u64,
    longest: Duration,
    /// A checkpoint is due, so no more slices are launched.
    is_ending: bool,
}

struct Slice {
    start: u64,
    launched: Instant,
    /// Its own blocks, and those of the slices that were running then.
    under_way: u64,
}

impl Overlap<'_> {
    /// `pace` must have been measured.
    pub fn new(pace: &mut Pace, quantum: Duration, lanes: usize, left: Range<u64>) -> Overlap<'_> {
        let (running, latest, slices, longest, is_ending) = Default::default();
        Overlap { pace, quantum, lanes, left, running, latest, slices, longest, is_ending }
    }

    /// The blocks to launch now, or `None` to wait or stop. `running` says how many of the latest
    /// slices have not ended. `is_due` is asked only after a slice has ended, so there is always
    /// progress.
    pub fn next(
        &mut self,
        running: usize,
        now: Instant,
        is_due: impl Fn() -> bool,
    ) -> Option<Range<u64>> {
        for ended in self.running.drain(..self.running.len() - running) {
            self.latest.truncate(RECENT_SLICES - 1);
            self.latest.push_front((ended.under_way, now - ended.launched));
            self.pace.note_slowest(self.latest.iter().copied());
            self.longest = self.longest.max(now - ended.launched);
            self.is_ending |= is_due();
        }
        let (most, start) = (self.pace.under_way(self.quantum)?, self.left.start);
        let ahead = self.running.front().map_or(0, |oldest| start - oldest.start);
        let share = most.div_ceil(self.lanes as u64).min(MAX_SLICE_BLOCKS);
        let count = share.min(most.saturating_sub(ahead)).min(self.left.end - start);
        if count == 0 || self.is_ending {
            return None;
        }
        self.running.push_back(Slice { start, launched: now, under_way: ahead + count });
        (self.left.start, self.slices) = (start + count, self.slices + 1);
        Some(start..start + count)
    }

    /// The result, once no slice is running.
    pub fn finish(self) -> SliceRun {
        SliceRun {
            end: self.left.start,
            slices: self.slices,
            longest: self.longest,
            ..SliceRun::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    const WAVE: u64 = 114;
    const BLOCKS: u64 = 200 * WAVE + 7;

    /// Simulates a device that starts blocks in order as its slots come free, with a checkpoint due
    /// at `due`. Returns what ran, and when it ended. Times are in microseconds.
    fn simulate(block_time: impl Fn(u64) -> u64, lanes: usize, due: u64) -> (SliceRun, u64) {
        let (origin, mut pace) = (Instant::now(), Pace::new(WAVE));
        pace.note(WAVE, Duration::from_micros((0..WAVE).map(&block_time).max().unwrap()));
        let mut overlap = Overlap::new(&mut pace, Duration::from_millis(1), lanes, 5..BLOCKS);
        let mut free = BinaryHeap::from(vec![Reverse(0); WAVE as usize]);
        let (mut ends, mut now, mut started) = (VecDeque::new(), 0, 5);
        loop {
            let next =
                || overlap.next(ends.len(), origin + Duration::from_micros(now), || now >= due);
            match (ends.len() < lanes).then(next).flatten() {
                Some(blocks) => {
                    assert_eq!(std::mem::replace(&mut started, blocks.end), blocks.start);
                    let run = |block| {
                        let end = free.pop().unwrap().0.max(now) + block_time(block);
                        free.push(Reverse(end));
                        end
                    };
                    ends.push_back(blocks.map(run).max().unwrap());
                }
                None if ends.is_empty() => break,
                None => now = now.max(ends.pop_front().unwrap()),
            }
        }
        let result = overlap.finish();
        assert_eq!(result.end, started);
        (result, now)
    }

    #[test]
    fn a_stop_takes_at_most_a_wave_and_a_quantum_and_makes_progress() {
        for wave in [3, 90, 400, 740, 760, 5000] {
            for (lanes, due) in [1, 4].into_iter().flat_map(|lanes| [(lanes, 0), (lanes, 2345)]) {
                let (result, ended) = simulate(|_| wave, lanes, due);
                assert!(
                    result.end >= 5 + WAVE && ended <= due + wave + 1000,
                    "{wave} {lanes} {due}"
                );
                assert!(result.longest <= Duration::from_micros(wave + 1000), "{wave} {lanes}");
            }
        }
    }

    #[test]
    fn uneven_blocks_leave_no_place_idle() {
        let uneven = |block: u64| 50 + block * 2_654_435_761 % 4093 % 300;
        let least = (5..BLOCKS).map(uneven).sum::<u64>() as f64 / WAVE as f64;
        let [serial, overlapped] = [1, 4].map(|lanes| {
            let (result, ended) = simulate(uneven, lanes, u64::MAX);
            assert_eq!(result.end, BLOCKS);
            ended as f64 / least
        });
        assert!(serial > 1.15 && overlapped < 1.02, "{serial} {overlapped}");
    }

    #[test]
    fn one_quick_slice_puts_no_more_blocks_under_way() {
        let (origin, mut pace) = (Instant::now(), Pace::new(100));
        pace.note(100, Duration::from_micros(500));
        let mut overlap = Overlap::new(&mut pace, Duration::from_millis(1), 1, 0..1000);
        let mut at = |micros| overlap.next(0, origin + Duration::from_micros(micros), || false);
        assert_eq!([0, 1000, 1600].map(&mut at), [0..200, 200..400, 400..600].map(Some));
    }

    #[test]
    fn slices_shrink_when_blocks_grow_slower() {
        let slowing = |block| 20 + block / 20;
        let (result, ended) = simulate(slowing, 4, 50_000);
        assert!(result.end < BLOCKS && ended <= 50_000 + slowing(result.end) + 1000, "{ended}");
    }
}
