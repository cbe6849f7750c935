//! Updates the host's pointers in the log and in a checkpoint, when the memory that they point to
//! lies elsewhere in a restart.
//!
//! Runs have no random address layout, but the heap still differs: the driver uses it too, and has
//! less to do in a replay. So the log has each pointer that the host gave to the device. A restart
//! gives the same pointers in the same calls, which tells where each one points now.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};
use warpguard_device::layout::ADDRESSES_END;
use warpguard_runtime::Stop;

/// A range of the process's memory. It includes its end, since a pointer may point just past an
/// object.
type Mapping = RangeInclusive<u64>;

fn words(data: &[u8]) -> impl Iterator<Item = u64> {
    data.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

/// The process's readable mappings, in the order of their addresses.
fn mappings() -> Vec<Mapping> {
    let mapping = |line: &str| {
        let (range, access) = line.split_once(' ')?;
        let (start, end) = range.split_once('-').filter(|_| access.starts_with('r'))?;
        Some(u64::from_str_radix(start, 16).ok()?..=u64::from_str_radix(end, 16).ok()?)
    };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(mapping).collect()
}

fn mapping_of(mappings: &[Mapping], word: u64) -> Option<Mapping> {
    let found = mappings.get(mappings.partition_point(|mapping| *mapping.end() < word));
    found.filter(|mapping| mapping.contains(&word)).cloned()
}

/// The index of each word that is an address in this process, with the mapping that has it.
pub fn host_pointers(data: &[u8]) -> impl Iterator<Item = (usize, Mapping)> {
    let mut all = None;
    let candidates =
        words(data).enumerate().filter(|(_, word)| (ADDRESSES_END..1 << 48).contains(word));
    candidates.filter_map(move |(index, word)| {
        Some((index, mapping_of(all.get_or_insert_with(mappings), word)?))
    })
}

/// A record is four words: a key, a pointer, and the ends of its mapping.
fn record(key: u64, pointer: u64, mapping: &Mapping) -> impl Iterator<Item = u8> + use<> {
    [key, pointer, *mapping.start(), *mapping.end()].into_iter().flat_map(u64::to_le_bytes)
}

fn records(data: &[u8]) -> impl Iterator<Item = (u64, u64, Mapping)> {
    data.as_chunks::<32>().0.iter().map(|record| {
        let [key, pointer, start, end] =
            std::array::from_fn(|index| u64::from_le_bytes(record.as_chunks().0[index]));
        (key, pointer, start..=end)
    })
}

/// The log's attachment for a call: the host pointers in its data, each with the index of its word.
pub fn given_in(data: &[u8]) -> Vec<u8> {
    let pointer = |index: usize| u64::from_le_bytes(data.as_chunks().0[index]);
    host_pointers(data)
        .flat_map(|(index, mapping)| record(index as u64, pointer(index), &mapping))
        .collect()
}

#[derive(Clone)]
struct MovedPointer {
    /// The pointer's value in this run.
    now: u64,
    /// The mapping that held the pointer in the earlier run.
    mapping: Mapping,
    /// When the pointer was given. If two have the same address, the later counts, since the
    /// earlier one's memory was freed.
    order: usize,
}

/// The pointers that an earlier run gave to the device, by their values in that run.
#[derive(Default)]
pub struct Moves {
    pointers: BTreeMap<u64, MovedPointer>,
    count: usize,
    any_moved: bool,
}

impl Moves {
    /// Learns where the pointers of one call have moved. `logged` is what [`given_in`] returned in
    /// the earlier run, and `data` is the call's data now.
    pub fn learn(&mut self, logged: &[u8], data: &[u8]) {
        for (index, then, mapping) in records(logged) {
            let Some(now) = data.as_chunks().0.get(index as usize).copied().map(u64::from_le_bytes)
            else {
                continue;
            };
            self.count += 1;
            self.any_moved |= now != then;
            self.pointers.insert(then, MovedPointer { now, mapping, order: self.count });
        }
    }

    /// The attachment that maps the earlier pointers to this run's, whose values the log has from
    /// here on. Empty if no pointer has moved.
    pub fn into_record(self) -> Vec<u8> {
        let mut all: Vec<(u64, MovedPointer)> =
            self.pointers.into_iter().filter(|_| self.any_moved).collect();
        all.sort_by_key(|(_, moved)| moved.order);
        let mappings = if all.is_empty() { Vec::new() } else { mappings() };
        let entry = |(then, MovedPointer { now, .. })| {
            record(then, now, &mapping_of(&mappings, now).unwrap_or(now..=now))
        };
        all.into_iter().flat_map(entry).collect()
    }

    /// Applies an attachment from [`into_record`](Self::into_record), which an earlier restart has
    /// logged.
    pub fn follow(&mut self, logged: &[u8]) {
        let earlier = std::mem::take(&mut self.pointers);
        for (then, between, mapping) in records(logged) {
            let Some(moved) = earlier.get(&then) else { continue };
            self.any_moved |= moved.now != between;
            self.pointers.insert(between, MovedPointer { mapping, ..moved.clone() });
        }
    }

    /// Replaces the earlier run's pointers in the data at a device address by this run's.
    pub fn update(&self, address: u64, data: &mut [u8]) -> Result<(), Stop> {
        let aligned =
            data.get_mut(address.wrapping_neg() as usize % 8..).filter(|_| self.any_moved);
        for bytes in aligned.unwrap_or_default().as_chunks_mut().0 {
            let word = u64::from_le_bytes(*bytes);
            if (ADDRESSES_END..1 << 48).contains(&word) {
                *bytes = word.wrapping_add(self.shift_of(word)?).to_le_bytes();
            }
        }
        Ok(())
    }

    /// How far a pointer has moved. One that a kernel has computed moves as the known pointers on
    /// either side of it do, and it is an error if those disagree.
    fn shift_of(&self, word: u64) -> Result<u64, Stop> {
        let shift = |found: Option<(&u64, &MovedPointer)>| {
            let (then, moved) = found.filter(|(_, moved)| moved.mapping.contains(&word))?;
            Some(moved.now.wrapping_sub(*then))
        };
        if let Some(moved) = self.pointers.get(&word) {
            return Ok(moved.now.wrapping_sub(word));
        }
        let below = shift(self.pointers.range(..word).next_back());
        match (below, shift(self.pointers.range((Bound::Excluded(word), Bound::Unbounded)).next())) {
            (Some(below), Some(above)) if below != above => Err(Stop::Refused(
                "the checkpoint holds a pointer to the host's memory that a kernel has computed, and that memory lies \
                 elsewhere in this run. The checkpoint is kept; let kernels keep indices, or take the memory from cudaHostAlloc"
                    .into(),
            )),
            (below, above) => Ok(below.or(above).unwrap_or(0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(words: &[u64]) -> Vec<u8> {
        words.iter().copied().flat_map(u64::to_le_bytes).collect()
    }

    fn updated(moves: &Moves, words: &[u64]) -> Option<Vec<u64>> {
        let mut data = bytes(words);
        moves.update(0, &mut data).ok().map(|()| super::words(&data).collect())
    }

    #[test]
    fn pointers_follow_their_memory_over_two_restarts() {
        let heap = vec![0u8; 4096];
        let [first, second, third] = [0, 1000, 2000].map(|offset| heap.as_ptr() as u64 + offset);
        let logged = given_in(&bytes(&[7, first, first + 100, first + 200]));
        let restart = |base, last| {
            let mut moves = Moves::default();
            moves.learn(&logged, &bytes(&[7, base, base + 100, base + last]));
            moves
        };
        let moves = restart(second, 300);
        assert_eq!(
            updated(&moves, &[7, first + 200, first + 50]),
            Some(vec![7, second + 300, second + 50])
        );
        assert_eq!(updated(&moves, &[first + 150]), None);
        let mut later = restart(third, 400);
        later.follow(&moves.into_record());
        assert_eq!(updated(&later, &[second, second + 300]), Some(vec![third, third + 400]));
        assert!(restart(first, 200).into_record().is_empty());
    }
}
