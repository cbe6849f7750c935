//! The bytes that a program has appended to a file, and how to take them out again.

use std::fs::File;
use std::io;
use std::ops;
use std::os::unix::fs::FileExt;
use twox_hash::XxHash3_64;

/// This many bytes at each end of a range tell whether a file still has it.
const SAMPLE: u64 = 256;

#[derive(Debug, Clone, Copy, Default)]
pub struct Range {
    /// The number of the file's entry.
    pub entry: u64,
    pub start: u64,
    pub end: u64,
    /// A write has begun, which may have made it longer.
    pub is_open: bool,
    /// The hashes of its first and last bytes.
    head: u64,
    tail: u64,
}

/// What a file has of a range.
pub enum Found {
    Nothing,
    /// Other bytes, as when the file was replaced.
    Other,
    /// Its start, but not its end.
    Edited,
    Exactly(ops::Range<u64>),
    /// It goes on at least to the range's end, and perhaps to the file's.
    AtLeast(ops::Range<u64>),
}

fn hash(file: &File, bytes: ops::Range<u64>) -> io::Result<u64> {
    let mut sample = [0; SAMPLE as usize];
    let sample = &mut sample[..(bytes.end - bytes.start) as usize];
    file.read_exact_at(sample, bytes.start).map(|()| XxHash3_64::oneshot(sample))
}

impl Range {
    /// It divides a disk's sector, so that no range is written in part.
    pub const SIZE: usize = 64;

    pub fn at(entry: usize, start: u64) -> Range {
        Range { entry: entry as u64, start, end: start, ..Range::default() }
    }

    fn first_bytes(&self) -> ops::Range<u64> {
        self.start..self.end.min(self.start + SAMPLE)
    }

    fn last_bytes(&self) -> ops::Range<u64> {
        self.start.max(self.end.saturating_sub(SAMPLE))..self.end
    }

    /// `file` now has the range's bytes up to `end`.
    pub fn extend(&mut self, file: &File, end: u64) -> io::Result<()> {
        let has_head = self.end - self.start >= SAMPLE;
        (self.end, self.is_open) = (end, false);
        if !has_head {
            self.head = hash(file, self.first_bytes())?;
        }
        self.tail = hash(file, self.last_bytes())?;
        Ok(())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let Range { entry, start, end, is_open, head, tail } = self;
        let mut bytes =
            [entry, start, end, is_open.into(), head, tail, 0].map(u64::to_le_bytes).concat();
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        bytes
    }

    /// `None` if one is damaged. After a machine's failure, the latest may be zeros.
    pub fn parse_all(bytes: &[u8]) -> Option<Vec<Range>> {
        let parse = |bytes: &[u8; Range::SIZE]| {
            let [entry, start, end, is_open, head, tail] =
                std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
            let range = Range { entry, start, end, is_open: is_open != 0, head, tail };
            (range.to_bytes() == bytes && start <= end).then_some(range)
        };
        bytes.as_chunks().0.iter().filter(|bytes| **bytes != [0; Range::SIZE]).map(parse).collect()
    }

    pub fn find_in(&self, file: &File) -> io::Result<Found> {
        let len = file.metadata()?.len();
        let has = |bytes: ops::Range<u64>, wanted| {
            bytes.is_empty() || hash(file, bytes).is_ok_and(|found| found == wanted)
        };
        Ok(match () {
            () if len <= self.start => Found::Nothing,
            () if !has(self.first_bytes(), self.head) => Found::Other,
            () if self.is_open => Found::AtLeast(self.start..self.end.min(len)),
            () if has(self.last_bytes(), self.tail) => Found::Exactly(self.start..self.end),
            () => Found::Edited,
        })
    }
}

/// Splits the bytes from the first of `cuts` up to `len` into those that go and those that stay, in order.
pub fn divide(mut cuts: Vec<ops::Range<u64>>, len: u64) -> [Vec<ops::Range<u64>>; 2] {
    cuts.sort_by_key(|cut| cut.start);
    let (mut go, mut stay) = (Vec::new(), Vec::new());
    let mut reached = cuts.first().map_or(len, |cut| cut.start);
    for cut in cuts.into_iter().chain(std::iter::once(len..len)) {
        stay.push(reached..cut.start);
        go.push(reached.max(cut.start)..cut.end);
        reached = reached.max(cut.end);
    }
    [go, stay].map(|parts| parts.into_iter().filter(|part| !part.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn overlapping_cuts_remove_each_byte_once() {
        let [go, stay] = super::divide(vec![8..9, 2..5, 3..4, 4..6], 12);
        assert_eq!((go, stay), (vec![2..5, 5..6, 8..9], vec![6..8, 9..12]));
    }
}
