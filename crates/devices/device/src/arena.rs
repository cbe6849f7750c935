//! The allocator. The same requests give the same addresses on every device.

use crate::Backing;
use crate::layout::{BASE, FIRST_ALLOCATION, GRANULE, ORIGIN, PROGRAM_END};
use std::collections::BTreeMap;
use std::ops::Range;

/// The alignment of allocations. CUDA's allocator gives this much in practice, and programs rely on
/// at least 256.
pub const ALIGN: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocation {
    pub address: u64,
    pub size: u64,
}

/// Hands out addresses, and tracks how much must be mapped. It touches no memory.
#[derive(Debug, Clone)]
pub struct Arena {
    /// The address and size of each allocation.
    live: BTreeMap<u64, u64>,
    /// Free ranges, as start and end. None crosses the origin.
    free: BTreeMap<u64, u64>,
    extent: Range<u64>,
}

impl Default for Arena {
    fn default() -> Self {
        let free = BTreeMap::from([(BASE, ORIGIN), (FIRST_ALLOCATION, PROGRAM_END)]);
        Arena { live: BTreeMap::new(), free, extent: ORIGIN..ORIGIN + GRANULE }
    }
}

impl Arena {
    /// The free address nearest the origin that has room: above it for device memory, below it for
    /// host memory. `None` if the address space is full.
    pub fn find(&self, size: u64, backing: Backing) -> Option<u64> {
        let size = padded(size)?;
        let fits = |(start, end): &(&u64, &u64)| *end - *start >= size;
        match backing {
            Backing::Device => self.free.range(ORIGIN..).find(fits).map(|(start, _)| *start),
            Backing::Host => self.free.range(..ORIGIN).rev().find(fits).map(|(_, end)| end - size),
        }
    }

    /// Takes a range that [`find`](Self::find) gave, now or in a recorded run. `None` if it isn't
    /// free.
    pub fn claim(&mut self, address: u64, size: u64) -> Option<()> {
        let end = address.checked_add(padded(size)?)?;
        let (&free_start, &free_end) = self.free.range(..=address).next_back()?;
        if end > free_end {
            return None;
        }
        self.free.remove(&free_start);
        self.free
            .extend([(free_start, address), (end, free_end)].into_iter().filter(|(a, b)| a < b));
        self.live.insert(address, size);
        self.extent = Arena::extent_with(self.extent(), address, size);
        Some(())
    }

    /// [`find`](Self::find), then [`claim`](Self::claim).
    pub fn allocate(&mut self, size: u64, backing: Backing) -> Option<u64> {
        let address = self.find(size, backing)?;
        self.claim(address, size).map(|()| address)
    }

    /// Frees an allocation and returns its size. `None` if no allocation starts at `address`.
    pub fn release(&mut self, address: u64) -> Option<u64> {
        let size = self.live.remove(&address)?;
        let (mut start, mut end) = (address, address + padded(size)?);
        if let Some((&before, _)) =
            self.free.range(..start).next_back().filter(|(_, e)| **e == start)
        {
            start = before;
        }
        end = self.free.remove(&end).unwrap_or(end);
        self.free.insert(start, end);
        Some(size)
    }

    /// The live allocation that holds `address`.
    pub fn containing(&self, address: u64) -> Option<Allocation> {
        let (&start, &size) = self.live.range(..=address).next_back()?;
        (address - start < size).then_some(Allocation { address: start, size })
    }

    /// Live allocations, by address.
    pub fn allocations(&self) -> impl Iterator<Item = Allocation> {
        self.live.iter().map(|(&address, &size)| Allocation { address, size })
    }

    /// The whole granules that hold everything allocated so far. It never shrinks.
    pub fn extent(&self) -> Range<u64> {
        self.extent.clone()
    }

    /// What `extent` becomes with one more allocation.
    pub fn extent_with(extent: Range<u64>, address: u64, size: u64) -> Range<u64> {
        let end = (address + size.max(1)).next_multiple_of(GRANULE);
        extent.start.min(address / GRANULE * GRANULE)..extent.end.max(end)
    }
}

fn padded(size: u64) -> Option<u64> {
    size.max(1).checked_next_multiple_of(ALIGN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_regions_grow_away_from_the_origin() {
        let mut arena = Arena::default();
        assert_eq!(arena.allocate(100, Backing::Device), Some(FIRST_ALLOCATION));
        assert_eq!(arena.allocate(GRANULE, Backing::Device), Some(FIRST_ALLOCATION + 512));
        assert_eq!(arena.allocate(100, Backing::Host), Some(ORIGIN - 512));
        assert_eq!(arena.extent(), ORIGIN - GRANULE..ORIGIN + 2 * GRANULE);
        assert_eq!(arena.allocate(u64::MAX, Backing::Device), None);
    }

    #[test]
    fn freed_neighbours_merge_and_are_used_again() {
        let mut arena = Arena::default();
        let [a, b, c, _] = [(); 4].map(|()| arena.allocate(512, Backing::Device).unwrap());
        for address in [a, c, b] {
            assert_eq!(arena.release(address), Some(512));
        }
        assert_eq!(arena.release(a), None);
        assert_eq!(arena.allocate(1536, Backing::Device), Some(a));
        assert_eq!(arena.claim(b, 1), None);
        assert_eq!(arena.containing(c), Some(Allocation { address: a, size: 1536 }));
    }
}
