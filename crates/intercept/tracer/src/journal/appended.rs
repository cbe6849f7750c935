//! The bytes that a program has appended to a file, and where they are now.

use std::fs::File;
use std::io;
use std::ops;
use std::os::unix::fs::{FileExt, MetadataExt};
use twox_hash::XxHash3_64;

/// This many bytes at each end of a range tell whether a file still has it.
const SAMPLE: u64 = 256;

/// Consecutive bytes that the program has appended to one file.
#[derive(Debug, Clone, Copy, Default)]
pub struct Range {
    /// The number of the file's entry.
    pub entry: u64,
    pub start: u64,
    pub end: u64,
    /// Whether a write has begun that may have made the range longer.
    pub is_open: bool,
    /// The hashes of its first and last bytes.
    head: u64,
    tail: u64,
    /// The inode of the file that was written.
    inode: u64,
}

/// Where one run's ranges are in a file now.
#[derive(Default)]
pub struct Located {
    pub found: Vec<ops::Range<u64>>,
    /// The bytes from this offset to the file's end may be those of a write that was interrupted.
    pub unsure_from: Option<u64>,
    /// Whether the file has other bytes in place of some ranges, as when it was replaced.
    pub is_replaced: bool,
    /// Whether the file has the start of what was written, but not all that followed.
    pub is_edited: bool,
}

fn hash(file: &File, bytes: ops::Range<u64>) -> io::Result<u64> {
    let mut sample = [0; SAMPLE as usize];
    let sample = &mut sample[..(bytes.end - bytes.start) as usize];
    file.read_exact_at(sample, bytes.start).map(|()| XxHash3_64::oneshot(sample))
}

impl Range {
    /// The stored size of a range. It divides a disk's sector, so that no range is written in part.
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

    /// Extends the range to `end`, and hashes its first and last bytes in `file`.
    pub fn extend(&mut self, file: &File, end: u64) -> io::Result<()> {
        let has_head = self.end - self.start >= SAMPLE;
        (self.end, self.is_open) = (end, false);
        if !has_head {
            self.inode = file.metadata()?.ino();
            self.head = hash(file, self.first_bytes())?;
        }
        self.tail = hash(file, self.last_bytes())?;
        Ok(())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let Range { entry, start, end, is_open, head, tail, inode } = self;
        let mut bytes =
            [entry, start, end, is_open.into(), head, tail, inode].map(u64::to_le_bytes).concat();
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        bytes
    }

    /// Parses stored ranges; `None` if one is damaged. Records of zeros are skipped, since a
    /// machine's failure can leave the latest ones so.
    pub fn parse_all(bytes: &[u8]) -> Option<Vec<Range>> {
        let parse = |bytes: &[u8; Range::SIZE]| {
            let [entry, start, end, is_open, head, tail, inode] =
                std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
            let range = Range { entry, start, end, is_open: is_open != 0, head, tail, inode };
            (range.to_bytes() == bytes && start <= end).then_some(range)
        };
        bytes.as_chunks().0.iter().filter(|bytes| **bytes != [0; Range::SIZE]).map(parse).collect()
    }

    fn len(&self) -> u64 {
        self.end - self.start
    }

    /// Whether the file has the range's first and last bytes, if the range is taken to begin at `start`.
    fn ends_match(&self, file: &File, start: u64) -> [bool; 2] {
        let moved = Range { start, end: start + self.len(), ..*self };
        [(moved.first_bytes(), self.head), (moved.last_bytes(), self.tail)]
            .map(|(bytes, wanted)| bytes.is_empty() || hash(file, bytes).ok() == Some(wanted))
    }

    /// The highest offset up to `latest` at which the file has the range's bytes. A short range
    /// must begin a line, since the end of another line may well look like it.
    fn search(&self, file: &File, latest: u64) -> io::Result<Option<u64>> {
        const CHUNK: u64 = 1 << 16;
        let sample = self.len().min(SAMPLE);
        let mut last = latest;
        loop {
            let first = last.saturating_sub(CHUNK);
            let base = first.saturating_sub(1);
            let mut bytes = vec![0; (last + sample - base) as usize];
            file.read_exact_at(&mut bytes, base)?;
            let is_here = |start: &u64| {
                let index = (start - base) as usize;
                (sample == SAMPLE || *start == 0 || bytes[index - 1] == b'\n')
                    && XxHash3_64::oneshot(&bytes[index..][..sample as usize]) == self.head
                    && self.ends_match(file, *start) == [true; 2]
            };
            match (first..=last).rev().find(is_here) {
                None if first > 0 => last = first - 1,
                found => return Ok(found),
            }
        }
    }
}

/// Finds the ranges of one run, which are in the order of their writes. They lie earlier than where they were
/// written if the restart of another job has taken its bytes out of the same file.
pub fn locate(ranges: &[Range], file: &File) -> io::Result<Located> {
    let data = file.metadata()?;
    let (mut located, mut limit, mut shift) = (Located::default(), data.len(), 0);
    let mut lacks_later = false;
    for range in ranges.iter().rev() {
        let is_at =
            |start| start + range.len() <= limit && range.ends_match(file, start) == [true; 2];
        let likely = [range.start.saturating_sub(shift), range.start];
        let mut start = likely.into_iter().find(|start| is_at(*start));
        if let (None, Some(latest)) = (start, limit.checked_sub(range.len()))
            && range.inode == data.ino()
            && !lacks_later
        {
            start = range.search(file, latest.min(range.start))?;
        }
        let has_head = range.start < limit && range.ends_match(file, range.start)[0];
        match start.or(Some(range.start).filter(|_| range.is_open && has_head)) {
            Some(start) => {
                let end = limit.min(start + range.len());
                located.found.push(start..end);
                located.is_edited |= lacks_later && start < end;
                if range.is_open {
                    located.unsure_from = Some(end);
                }
                (limit, shift) = (start, range.start - start);
            }
            None if range.len() == 0 => {}
            None if has_head => located.is_edited = true,
            None => {
                located.is_replaced |= range.start < data.len();
                // After a machine's failure, the file may lack the latest writes.
                lacks_later |= range.start < data.len();
            }
        }
    }
    Ok(located)
}

/// Splits the bytes from the first of `cuts` up to `len` into the parts to remove and the parts to
/// keep, each in order.
pub fn divide(mut cuts: Vec<ops::Range<u64>>, len: u64) -> [Vec<ops::Range<u64>>; 2] {
    cuts.sort_by_key(|cut| cut.start);
    let (mut removed, mut kept) = (Vec::new(), Vec::new());
    let mut reached = cuts.first().map_or(len, |cut| cut.start);
    for cut in cuts.into_iter().chain(std::iter::once(len..len)) {
        kept.push(reached..cut.start);
        removed.push(reached.max(cut.start)..cut.end);
        reached = reached.max(cut.end);
    }
    [removed, kept].map(|parts| parts.into_iter().filter(|part| !part.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn overlapping_cuts_remove_each_byte_once() {
        let [removed, kept] = divide(vec![8..9, 2..5, 3..4, 4..6], 12);
        assert_eq!((removed, kept), (vec![2..5, 5..6, 8..9], vec![6..8, 9..12]));
    }

    /// Where `ours` of the text `written` are found once the file has the text `now`.
    fn located(written: &str, ours: &[[u64; 2]], now: &str) -> Located {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(written.as_bytes()).unwrap();
        let range = |&[start, end]: &[u64; 2]| {
            let mut range = Range::at(0, start);
            range.extend(&file, end).map(|()| range).unwrap()
        };
        let ranges: Vec<Range> = ours.iter().map(range).collect();
        file.write_all_at(now.as_bytes(), 0).and_then(|()| file.set_len(now.len() as u64)).unwrap();
        locate(&ranges, &file).unwrap()
    }

    #[test]
    fn ranges_are_found_after_another_job_has_taken_out_its_own() {
        let found = located("a\n1\nb\n2\n", &[[2, 4], [6, 8]], "1\n2\n12\n").found;
        assert_eq!(found, [2..4, 0..2]);
    }

    #[test]
    fn a_file_that_has_only_the_first_ranges_is_edited() {
        assert!(located("1\na\n2\n", &[[0, 2], [4, 6]], "1\na\n3\n").is_edited);
        let rotated = located("1\na\n2\n", &[[0, 2], [4, 6]], "b\n");
        assert!(!rotated.is_edited && rotated.found.is_empty());
    }
}
