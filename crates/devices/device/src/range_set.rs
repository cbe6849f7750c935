//! A set of addresses that is kept as a few ranges.

use std::ops::Range;

/// The ranges are in order, and no two touch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RangeSet(Vec<Range<u64>>);

impl RangeSet {
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.0
    }

    pub fn insert(&mut self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let first = self.0.partition_point(|known| known.end < range.start);
        let last = self.0.partition_point(|known| known.start <= range.end);
        let touched = self.0[first..last].iter();
        let joined =
            touched.fold(range, |all, known| all.start.min(known.start)..all.end.max(known.end));
        self.0.splice(first..last, [joined]);
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        let first = self.0.partition_point(|known| known.end <= range.start);
        let last = self.0.partition_point(|known| known.start < range.end);
        if first < last && !range.is_empty() {
            let ends = [self.0[first].start..range.start, range.end..self.0[last - 1].end];
            self.0.splice(first..last, ends.into_iter().filter(|rest| !rest.is_empty()));
        }
    }

    /// Whether the set has all of `range`.
    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.missing(range).is_empty()
    }

    pub fn contains(&self, address: u64) -> bool {
        let next = self.0.partition_point(|known| known.end <= address);
        self.0.get(next).is_some_and(|known| known.start <= address)
    }

    /// The parts of `range` that are not in the set, in order.
    pub fn missing(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let (mut parts, mut start) = (Vec::new(), range.start);
        let first = self.0.partition_point(|known| known.end <= range.start);
        for known in self.0[first..].iter().take_while(|known| known.start < range.end) {
            parts.extend(Some(start..known.start).filter(|part| !part.is_empty()));
            start = known.end;
        }
        parts.extend(Some(start..range.end).filter(|part| !part.is_empty()));
        parts
    }

    /// The number of addresses in the set.
    pub fn size(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pages::mix;

    #[test]
    fn it_agrees_with_a_list_of_flags() {
        for seed in 0..200 {
            let (mut set, mut flags) = (RangeSet::default(), [false; 48]);
            for step in 0..8 {
                let start = mix(seed, step) % 40;
                let range = start..start + mix(step, !seed) % 8;
                let missing: Vec<u64> = range.clone().filter(|&at| !flags[at as usize]).collect();
                assert_eq!(set.missing(&range).into_iter().flatten().collect::<Vec<_>>(), missing);
                missing.iter().for_each(|&at| flags[at as usize] = true);
                set.insert(range);
                let start = mix(!step, seed) % 40;
                let hole = start..start + mix(!seed, step) % 6;
                flags[hole.start as usize..hole.end as usize].fill(false);
                set.remove(&hole);
                assert_eq!(set.size(), flags.iter().filter(|flag| **flag).count() as u64);
                assert!(set.ranges().windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }
}
