//! Chooses slices that run at the same time. If each waited for the one before, most SMs would idle
//! while the slowest blocks of that end.

use crate::slices::{Ran, WIDEST};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use warpguard_store::Pace;

/// The pace is that of the slowest among so many slices. One alone may seem quick, since those
/// ahead of it were nearly done.
const REMEMBERED: usize = 8;

pub struct Overlap<'a> {
    pace: &'a mut Pace,
    quantum: Duration,
    /// The slices that share the blocks under way.
    pub lanes: usize,
    /// The blocks that are in no slice yet.
    pub left: Range<u64>,
    running: VecDeque<Slice>,
    /// For the latest that have ended: the blocks under way at its launch, and how long they took.
    latest: VecDeque<(u64, Duration)>,
    slices: u64,
    longest: Duration,
    is_ending: bool,
}

struct Slice {
    start: u64,
    launched: Instant,
    /// Its own blocks, and those of the slices that were running then.
    under_way: u64,
}

impl Overlap<'_> {
    /// The pace has been measured.
    pub fn new(pace: &mut Pace, quantum: Duration, lanes: usize, left: Range<u64>) -> Overlap<'_> {
        let (running, latest, slices, longest, is_ending) = Default::default();
        Overlap { pace, quantum, lanes, left, running, latest, slices, longest, is_ending }
    }

    /// The slice to launch now, when only so many of the latest ones are `running`. `is_due` is asked
    /// when one has ended, so there is always progress.
    pub fn next(
        &mut self,
        running: usize,
        now: Instant,
        is_due: impl Fn() -> bool,
    ) -> Option<Range<u64>> {
        for ended in self.running.drain(..self.running.len() - running) {
            self.latest.truncate(REMEMBERED - 1);
            self.latest.push_front((ended.under_way, now - ended.launched));
            self.pace.note_slowest(self.latest.iter().copied());
            self.longest = self.longest.max(now - ended.launched);
            self.is_ending |= is_due();
        }
        let (most, start) = (self.pace.under_way(self.quantum)?, self.left.start);
        let ahead = self.running.front().map_or(0, |oldest| start - oldest.start);
        let share = most.div_ceil(self.lanes as u64).min(WIDEST);
        let count = share.min(most.saturating_sub(ahead)).min(self.left.end - start);
        if count == 0 || self.is_ending {
            return None;
        }
        self.running.push_back(Slice { start, launched: now, under_way: ahead + count });
        (self.left.start, self.slices) = (start + count, self.slices + 1);
        Some(start..start + count)
    }

    /// Once no slice is running.
    pub fn ran(self) -> Ran {
        Ran { end: self.left.start, slices: self.slices, longest: self.longest, ..Ran::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    const WAVE: u64 = 114;
    const BLOCKS: u64 = 200 * WAVE + 7;

    /// On a device that starts blocks in order as its places come free, with a checkpoint due at `due`.
    /// Gives what ran, and when that had ended. Times are in microseconds.
    fn simulate(block_time: impl Fn(u64) -> u64, lanes: usize, due: u64) -> (Ran, u64) {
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
        let ran = overlap.ran();
        assert_eq!(ran.end, started);
        (ran, now)
    }

    #[test]
    fn a_stop_takes_at_most_a_wave_and_a_quantum_and_makes_progress() {
        for wave in [3, 90, 400, 740, 760, 5000] {
            for (lanes, due) in [1, 4].into_iter().flat_map(|own| [(own, 0), (own, 2345)]) {
                let (ran, ended) = simulate(|_| wave, lanes, due);
                assert!(ran.end >= 5 + WAVE && ended <= due + wave + 1000, "{wave} {lanes} {due}");
                assert!(ran.longest <= Duration::from_micros(wave + 1000), "{wave} {lanes}");
            }
        }
    }

    #[test]
    fn uneven_blocks_leave_no_place_idle() {
        let uneven = |block: u64| 50 + block * 2_654_435_761 % 4093 % 300;
        let least = (5..BLOCKS).map(uneven).sum::<u64>() as f64 / WAVE as f64;
        let [serial, overlapped] = [1, 4].map(|lanes| {
            let (ran, ended) = simulate(uneven, lanes, u64::MAX);
            assert_eq!(ran.end, BLOCKS);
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
        let (ran, ended) = simulate(slowing, 4, 50_000);
        assert!(ran.end < BLOCKS && ended <= 50_000 + slowing(ran.end) + 1000, "{ended}");
    }
}
