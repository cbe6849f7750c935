//! How a trial's memory differs from that of the run without a fault.

use std::collections::BTreeMap;
use std::ops::Range;
use warpguard_passes::block_replay::LINE;

pub type Line = [u8; LINE as usize];
pub const CLEAN: Line = [0; LINE as usize];

/// The exclusive or of the trial's memory and the fault-free memory. In that form it can follow a
/// copy or a write without knowing the data. Lines are in ascending order of address, and none is
/// all zeros.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Delta(Vec<(u64, Line)>);

pub fn xor(a: &Line, b: &Line) -> Line {
    let mut both = *a;
    both.iter_mut().zip(b).for_each(|(byte, other)| *byte ^= other);
    both
}

/// The part of a line that lies in a range.
fn overlap(line: u64, range: &Range<u64>) -> Range<usize> {
    let [start, end] =
        [range.start, range.end].map(|address| address.clamp(line, line + LINE) - line);
    start as usize..end as usize
}

impl Delta {
    /// The lines must be in ascending order of address.
    pub fn of(lines: impl IntoIterator<Item = (u64, Line)>) -> Delta {
        Delta(lines.into_iter().filter(|(_, bits)| *bits != CLEAN).collect())
    }

    pub fn of_bytes(bytes: impl IntoIterator<Item = (u64, u8)>) -> Delta {
        let mut lines = BTreeMap::new();
        for (address, bits) in bytes {
            lines.entry(address / LINE * LINE).or_insert(CLEAN)[(address % LINE) as usize] = bits;
        }
        Delta::of(lines)
    }

    pub fn lines(&self) -> &[(u64, Line)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The indices of the lines that overlap a range of addresses.
    fn span(&self, range: &Range<u64>) -> Range<usize> {
        let start = self.0.partition_point(|(line, _)| line + LINE <= range.start);
        start..self.0.partition_point(|(line, _)| *line < range.end).max(start)
    }

    /// The part of the delta that lies in a range of addresses.
    pub fn within(&self, range: &Range<u64>) -> Delta {
        Delta::of(self.0[self.span(range)].iter().map(|(line, bits)| {
            let (mut kept, part) = (CLEAN, overlap(*line, range));
            kept[part.clone()].copy_from_slice(&bits[part]);
            (*line, kept)
        }))
    }

    /// Shifts all addresses, so that what was at `from` is at `to`.
    pub fn moved(mut self, to: u64, from: u64) -> Delta {
        let shift = to.wrapping_sub(from);
        if shift.is_multiple_of(LINE) {
            self.0.iter_mut().for_each(|(line, _)| *line = line.wrapping_add(shift));
            return self;
        }
        let bytes = self.0.iter().flat_map(|(line, bits)| (line.wrapping_add(shift)..).zip(*bits));
        Delta::of_bytes(bytes)
    }

    /// Removes the differences in a range, as when both runs write the same data there.
    pub fn clear(&mut self, range: &Range<u64>) {
        let span = self.span(range);
        if !span.is_empty() {
            self.0[span].iter_mut().for_each(|(line, bits)| bits[overlap(*line, range)].fill(0));
            self.0.retain(|(_, bits)| *bits != CLEAN);
        }
    }

    /// Follows a copy that both runs make: the destination then differs as the source does.
    pub fn copy(&mut self, to: u64, from: u64, len: u64) {
        let Delta(copied) = self.within(&(from..from + len)).moved(to, from);
        self.clear(&(to..to + len));
        if !copied.is_empty() {
            self.0.extend(copied);
            self.0.sort_by_key(|(line, _)| *line);
            self.0.dedup_by(|(line, bits), (kept, all)| {
                (line == kept).then(|| *all = xor(all, bits)).is_some()
            });
        }
    }

    /// Changes the fault-free bytes at `address` into the trial's.
    pub fn apply(&self, address: u64, bytes: &mut [u8]) {
        let range = address..address + bytes.len() as u64;
        for (line, bits) in &self.0[self.span(&range)] {
            let part = overlap(*line, &range);
            let rest = &mut bytes[(line + part.start as u64 - address) as usize..];
            rest.iter_mut().zip(&bits[part]).for_each(|(byte, bits)| *byte ^= bits);
        }
    }

    /// The ranges of consecutive corrupted lines that overlap `range`.
    pub fn runs(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.0[self.span(range)].chunk_by(|a, b| a.0 + LINE == b.0);
        runs.map(|run| run[0].0..run[run.len() - 1].0 + LINE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpguard_device::pages::mix;

    #[test]
    fn it_follows_writes_and_copies_as_plain_bytes_do() {
        const BASE: u64 = 1 << 20;
        for seed in 0..300 {
            let mut numbers = (0..).map(|step| mix(step, seed));
            let mut next = |below: u64| numbers.next().unwrap() % below;
            let mut plain = [0u8; 1024];
            (0..40).for_each(|_| plain[next(1024) as usize] = next(256) as u8);
            let mut delta = Delta::of_bytes((BASE..).zip(plain));
            for _ in 0..6 {
                let unit = [1, 64][next(2) as usize];
                let (to, from, len) = (next(700) / unit * unit, next(700) / unit * unit, next(300));
                if next(3) == 0 {
                    plain[to as usize..][..len as usize].fill(0);
                    delta.clear(&(BASE + to..BASE + to + len));
                } else {
                    plain.copy_within(from as usize..(from + len) as usize, to as usize);
                    delta.copy(BASE + to, BASE + from, len);
                }
                assert_eq!(delta, Delta::of_bytes((BASE..).zip(plain)), "seed {seed}");
                let mut window = vec![0; len as usize];
                delta.apply(BASE + from, &mut window);
                assert_eq!(window, plain[from as usize..][..len as usize]);
            }
        }
    }
}
