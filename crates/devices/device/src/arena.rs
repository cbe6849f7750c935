//! The allocator. The same requests give the same addresses on every device.

use crate::layout::{
    BASE, DISTANT_ALLOCATION, DISTANT_HOST_END, FIRST_ALLOCATION, GRANULE, ORIGIN, PROGRAM_END,
    RESERVATIONS,
};
use crate::{Backing, RangeSet};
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
    /// The granules of the allocations that lie apart from the extent.
    areas: RangeSet,
    /// The lowest address that [`find`](Self::find) gives for device memory.
    lowest: u64,
    /// The highest end that it gives for host memory.
    highest: u64,
}

impl Default for Arena {
    fn default() -> Self {
        let reservations = (RESERVATIONS.start, RESERVATIONS.end);
        Arena {
            live: BTreeMap::new(),
            free: BTreeMap::from([(BASE, ORIGIN), (FIRST_ALLOCATION, PROGRAM_END), reservations]),
            extent: ORIGIN..ORIGIN + GRANULE,
            areas: RangeSet::default(),
            lowest: FIRST_ALLOCATION,
            highest: ORIGIN,
        }
    }
}

impl Arena {
    /// Makes device memory start at [`DISTANT_ALLOCATION`]. None may have been allocated yet.
    pub fn start_distant(&mut self) {
        self.lowest = DISTANT_ALLOCATION;
    }

    /// Makes host memory end at [`DISTANT_HOST_END`].
    pub fn end_host_memory_distant(&mut self) {
        self.highest = DISTANT_HOST_END;
    }

    /// The free address nearest the origin that has room: above it for device memory, below it for
    /// host memory. `None` if the address space is full.
    pub fn find(&self, size: u64, backing: Backing) -> Option<u64> {
        let size = padded(size)?;
        let fits = |&(start, end): &(u64, u64)| end.saturating_sub(start) >= size;
        if backing == Backing::Host {
            let below = self
                .free
                .range(..ORIGIN)
                .rev()
                .map(|(&start, &end)| (start, end.min(self.highest)));
            return below.into_iter().find(fits).map(|(_, end)| end - size);
        }
        let above = self.free.range(ORIGIN..PROGRAM_END);
        above.map(|(&start, &end)| (start.max(self.lowest), end)).find(fits).map(|(start, _)| start)
    }

    /// Whether an allocation at this address lies apart from the [extent](Self::extent), with
    /// nothing mapped between the two.
    pub fn is_apart(&self, address: u64) -> bool {
        let is_distant = address >= DISTANT_ALLOCATION && self.extent.end == ORIGIN + GRANULE;
        is_distant || address >= RESERVATIONS.start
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
        if self.is_apart(address) {
            self.areas.insert(granules(address, size));
        } else {
            self.extent = Arena::extent_with(self.extent(), address, size);
        }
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

    /// The whole granules that hold everything allocated so far, except what lies
    /// [apart](Self::is_apart). It never shrinks.
    pub fn extent(&self) -> Range<u64> {
        self.extent.clone()
    }

    /// The whole granules that hold what was ever allocated apart from the extent, in order.
    pub fn areas(&self) -> &[Range<u64>] {
        self.areas.ranges()
    }

    /// What `extent` becomes with one more allocation.
    pub fn extent_with(extent: Range<u64>, address: u64, size: u64) -> Range<u64> {
        let added = granules(address, size);
        extent.start.min(added.start)..extent.end.max(added.end)
    }
}

/// The whole granules that hold an allocation.
pub fn granules(address: u64, size: u64) -> Range<u64> {
    address / GRANULE * GRANULE..(address + size.max(1)).next_multiple_of(GRANULE)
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
    fn distant_memory_and_reservations_leave_the_extent_alone() {
        let mut arena = Arena::default();
        arena.start_distant();
        assert_eq!(arena.allocate(GRANULE, Backing::Device), Some(DISTANT_ALLOCATION));
        arena.claim(RESERVATIONS.start + GRANULE, GRANULE).unwrap();
        let distant = granules(DISTANT_ALLOCATION, GRANULE);
        let mapped = RESERVATIONS.start + GRANULE..RESERVATIONS.start + 2 * GRANULE;
        assert_eq!(arena.areas(), [distant, mapped]);
        assert_eq!(arena.extent(), Arena::default().extent());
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
