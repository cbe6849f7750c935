//! The program's memory as a protector sees it, and the mirrors of it.
//!
//! A *vector* is the 16 bytes that the voter compares at a time, and a *granule* is the 2 MiB in
//! which devices map memory. A *shared* buffer here is host memory that kernels can reach, such as
//! managed or pinned memory. It has nothing to do with a block's shared memory.

use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{
    FIRST_ALLOCATION, GRANULE, MIRRORS, ORIGIN, PAGE, PROGRAM_END, mirror,
};
use warpguard_device::{Allocation, Arena, Backing, Device, RangeSet};
use warpguard_recording::Op;
use warpguard_runtime::NEAR;

/// The device's voter compares this many bytes at a time.
pub const VECTOR: u64 = 16;

/// The program's allocations at one point of its run.
#[derive(Clone, Default)]
pub struct Layout {
    /// A replay keeps a layout for each launch, and few launches change it.
    arena: Arc<Arena>,
    /// The end of all device memory that was ever allocated within the arena's extent.
    high: u64,
    /// Start and end of each host buffer that kernels can reach, and the lowest there ever was.
    shared: BTreeMap<u64, u64>,
    low: Option<u64>,
    /// Whether those host buffers count to the end of their last page, as they do in a live run.
    pub whole_pages: bool,
}

/// The whole vectors that hold a range. Allocations have room for them.
pub fn vectors(address: u64, len: u64) -> Range<u64> {
    address / VECTOR * VECTOR..(address + len).next_multiple_of(VECTOR)
}

impl Layout {
    /// Updates the layout for one of the program's calls. `Expose` makes a host buffer reachable
    /// for kernels.
    pub fn follow(&mut self, op: &Op<&[u8]>) {
        match *op {
            Op::Alloc { address, size } => {
                Arc::make_mut(&mut self.arena).claim(address, size);
                if !self.arena.is_apart(address) {
                    self.high = self.high.max(vectors(address, size).end);
                }
            }
            Op::Free { address } => {
                _ = (Arc::make_mut(&mut self.arena).release(address), self.shared.remove(&address))
            }
            Op::Expose { address } => {
                let unit = if self.whole_pages { PAGE } else { VECTOR };
                let buffer = self.buffer(address);
                self.shared
                    .extend(buffer.map(|range| (range.start, range.end.next_multiple_of(unit))));
                self.low = Some(self.low.unwrap_or(address).min(address));
            }
            _ => {}
        }
    }

    /// The allocation that holds an address.
    pub fn buffer(&self, address: u64) -> Option<Range<u64>> {
        self.arena.containing(address).map(|found| vectors(found.address, found.size))
    }

    /// Whether kernels can reach an address.
    pub fn holds(&self, address: u64) -> bool {
        let below = self.shared.range(..=address).next_back();
        address >= ORIGIN || below.is_some_and(|(_, end)| address < *end)
    }

    pub fn has_shared(&self) -> bool {
        !self.shared.is_empty()
    }

    /// The host buffer that starts at `address`; empty unless kernels can reach it.
    pub fn shared_buffer(&self, address: u64) -> Range<u64> {
        address..self.shared.get(&address).copied().unwrap_or(address)
    }

    /// All that kernels may use. It takes in the gaps between buffers, which real programs read.
    pub fn all(&self) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (&start, &end) in &self.shared {
            match ranges.last_mut() {
                Some(last) if self.whole_pages && last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        ranges.push(FIRST_ALLOCATION..self.high);
        ranges.extend_from_slice(self.areas());
        ranges.retain(|range| !range.is_empty());
        ranges
    }

    /// The granules that lie [apart](Arena::is_apart) from the extent.
    pub fn areas(&self) -> &[Range<u64>] {
        self.arena.areas()
    }

    /// The granules of device memory that starts at a distance from the origin, if it does.
    pub fn distant(&self) -> Option<&Range<u64>> {
        self.areas().first().filter(|area| area.start < PROGRAM_END)
    }

    /// Whether device memory starts at the origin, where addresses are hard to tell from numbers.
    pub fn has_plain_addresses(&self) -> bool {
        self.high > FIRST_ALLOCATION
    }

    /// A range that holds all host buffers that kernels can reach, their ends, and what lies
    /// [near](NEAR) before them.
    pub fn shared_span(&self) -> Range<u64> {
        let ends = self.shared.keys().next().zip(self.shared.values().next_back());
        ends.map_or(0..0, |(&start, &end)| start - NEAR..end + 1)
    }

    /// The whole pages from the first host buffer to the last, whether kernels can reach them or not.
    pub fn host_span(&self) -> Range<u64> {
        let buffers = self.arena.allocations().take_while(|buffer| buffer.address < ORIGIN);
        let ranges = buffers.map(|buffer| buffer.address..buffer.address + buffer.size);
        let all = ranges.reduce(|all, next| all.start..next.end);
        all.map_or(0..0, |all| all.start / PAGE * PAGE..all.end.next_multiple_of(PAGE))
    }

    /// The bytes that a mirror of everything takes.
    pub fn size(&self) -> u64 {
        self.areas().iter().chain([&self.extent()]).map(|range| range.end - range.start).sum()
    }

    /// The whole granules that a mirror of everything takes, apart from the [areas](Self::areas).
    pub fn extent(&self) -> Range<u64> {
        self.low.unwrap_or(ORIGIN) / GRANULE * GRANULE..self.arena.extent().end
    }

    /// An address in words, for a message.
    pub fn describe(&self, address: u64) -> String {
        let Some(Allocation { address: start, size }) = self.arena.containing(address) else {
            return format!("the address {address:#x}, which is in no buffer");
        };
        format!("byte {} of the {size}-byte buffer at {start:#x}", address - start)
    }
}

/// Some mirrors on one device, and the granules that are mapped in them.
pub struct Mirrors {
    mirrors: Range<u32>,
    granules: RangeSet,
    /// The gap before distant memory has been filled.
    has_filler: bool,
}

impl Mirrors {
    pub fn new(mirrors: Range<u32>) -> Mirrors {
        Mirrors { mirrors, granules: RangeSet::default(), has_filler: false }
    }

    /// How many there are, counting from mirror 0, which is the program's own memory.
    pub fn count(&self) -> u32 {
        self.mirrors.end
    }

    /// Adds the mirrors that the policy alone doesn't need.
    pub fn use_all(&mut self, device: &dyn Device) -> Result<()> {
        let added = std::mem::replace(&mut self.mirrors.end, MIRRORS)..MIRRORS;
        let mut known = self.granules.ranges().iter();
        known.try_for_each(|range| self.map_in(device, range, added.clone(), self.granules.size()))
    }

    /// Maps these addresses of the arena in each mirror.
    pub fn map(&mut self, device: &dyn Device, range: &Range<u64>) -> Result<()> {
        let range = range.start / GRANULE * GRANULE..range.end.next_multiple_of(GRANULE);
        let missing = self.granules.missing(&range);
        let each =
            self.granules.size() + missing.iter().map(|run| run.end - run.start).sum::<u64>();
        for run in missing {
            self.map_in(device, &run, self.mirrors.clone(), each)?;
            self.granules.insert(run);
        }
        Ok(())
    }

    /// Maps all of the program's memory in each mirror.
    pub fn map_all(&mut self, device: &dyn Device, memory: &Layout) -> Result<()> {
        self.map(device, &memory.extent())?;
        memory.areas().iter().try_for_each(|area| self.map(device, area))
    }

    /// Makes the addresses before distant memory valid in every mirror, the program's own too. The
    /// sandbox accepts any address within one range.
    pub fn fill_gap(&mut self, device: &dyn Device, memory: &Layout) -> Result<()> {
        let Some(distant) = memory.distant().filter(|_| !self.has_filler) else { return Ok(()) };
        self.has_filler = true;
        for offset in (0..self.mirrors.end).map(mirror) {
            device.map(memory.extent().end + offset..distant.start + offset, Backing::Filler)?;
        }
        Ok(())
    }

    /// Maps a range in some mirrors, each of which will then have `each` bytes.
    fn map_in(
        &self,
        device: &dyn Device,
        range: &Range<u64>,
        mirrors: Range<u32>,
        each: u64,
    ) -> Result<()> {
        let (copies, size) = (self.mirrors.end, device.info().memory);
        let full = || {
            Error::Refused(format!(
                "protection doesn't fit: it needs {copies} copies of {} MiB, and the device has {} \
                 MiB, some of which may be in use. For kernels with PTX, `--protect dmr --retries 0` \
                 needs two copies, and `--sphere outputs` copies only what they write",
                each >> 20,
                size >> 20
            ))
        };
        for offset in mirrors.map(mirror) {
            // A device that maps lazily would only run out later, in the middle of a kernel.
            if each * u64::from(copies) > size {
                return Err(full());
            }
            match device.map(range.start + offset..range.end + offset, Backing::Device) {
                Err(warpguard_device::Error::OutOfMemory(_)) => return Err(full()),
                other => other?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_that_do_not_fit_are_refused_with_the_remedies() {
        let device = warpguard_cpu::CpuDevice::with_mirrors(1).unwrap();
        let large = ORIGIN..ORIGIN + device.info().memory * 2 / 5;
        let Err(Error::Refused(message)) = Mirrors::new(1..3).map(&device, &large) else {
            panic!("three copies of two fifths fit");
        };
        assert!(message.contains("needs 3 copies") && message.contains("--retries 0"), "{message}");
    }
}
