//! The cuckoo table in which a job finds its private lines.

use warpguard_passes::block_replay::{LINE, MULTIPLIERS};

/// How often a table may double beyond its least size.
const MOST_GROWTH: u32 = 4;
/// The most entries that one insertion may displace.
const MOST_MOVES: usize = 64;

/// A line's key and its offset in private memory, as the device reads them.
pub type Entry = [u8; 8];

fn entry((key, offset): (u32, u32)) -> Entry {
    (u64::from(offset) << 32 | u64::from(key)).to_le_bytes()
}

fn key_of(entry: Entry) -> u32 {
    u64::from_le_bytes(entry) as u32
}

fn slot(key: u32, which: usize, shift: u32) -> usize {
    (key.wrapping_mul(MULTIPLIERS[which]) >> shift) as usize
}

/// Appends a table for the lines with these keys, which lie one after another from `offset` on.
/// Returns the shift of its hash function, or `None` if the keys collide in every size.
pub fn append(
    tables: &mut Vec<Entry>,
    keys: impl ExactSizeIterator<Item = u32> + Clone,
    offset: u32,
) -> Option<u32> {
    let (start, least) = (tables.len(), (2 * keys.len()).max(2).next_power_of_two().ilog2());
    (least..=least + MOST_GROWTH).map(|bits| 32 - bits).find(|&shift| {
        tables.resize(start + (1 << (32 - shift)), [0; 8]);
        let mut entries = keys.clone().zip((offset..).step_by(LINE as usize));
        let fits = entries.all(|pair| insert(&mut tables[start..], entry(pair), shift));
        if !fits {
            tables.truncate(start);
        }
        fits
    })
}

/// Returns whether the entry, and all that it displaced, found a slot.
fn insert(table: &mut [Entry], mut entry: Entry, shift: u32) -> bool {
    let mut at = slot(key_of(entry), 0, shift);
    for _ in 0..MOST_MOVES {
        std::mem::swap(&mut table[at], &mut entry);
        if key_of(entry) == 0 {
            return true;
        }
        at ^= slot(key_of(entry), 0, shift) ^ slot(key_of(entry), 1, shift);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rows_of_any_tile_are_found_at_one_of_their_two_places() {
        for (rows, columns) in [(0, 1), (1, 1), (16, 1), (1, 64), (33, 3), (128, 8), (512, 8)] {
            for pitch in (0..16).map(|bits| 64 << bits).chain([100, 1000, 4097]) {
                let keys: Vec<u32> = (0..rows * columns)
                    .map(|index| 777 + index / columns * pitch + index % columns)
                    .collect();
                let mut tables = vec![[9; 8]];
                let shift = append(&mut tables, keys.iter().copied(), 640).unwrap();
                for (key, line) in keys.into_iter().zip(10..) {
                    let entries = [0, 1].map(|which| tables[1 + slot(key, which, shift)]);
                    assert!(entries.contains(&entry((key, 64 * line))));
                }
            }
        }
    }
}
