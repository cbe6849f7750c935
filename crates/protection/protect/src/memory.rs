//! The program's memory as a protector sees it, and the mirrors of it.
//!
//! A *vector* is the 16 bytes that the voter compares at a time, and a *granule* is the 2 MiB in
//! which devices map memory. A *shared* buffer here is host memory that kernels can reach, such as
//! managed or pinned memory. It has nothing to do with a block's shared memory.

use crate::{Error, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{FIRST_ALLOCATION, GRANULE, ORIGIN, PAGE, mirror};
use warpguard_device::{Allocation, Arena, Backing, Device};
use warpguard_recording::Op;

/// The device's voter compares this many bytes at a time.
pub const VECTOR: u64 = 16;

/// The program's allocations at one point of its run.
#[derive(Clone, Default)]
pub struct Layout {
    /// A replay keeps a layout for each launch, and few launches change it.
    arena: Arc<Arena>,
    /// The end of all device memory that was ever allocated.
    high: u64,
    /// Start and end of each host buffer that kernels can reach, and the lowest there ever was.
    shared: BTreeMap<u64, u64>,
    low: Option<u64>,
    /// Whether those host buffers count to the end of their last page.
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
                self.high = self.high.max(vectors(address, size).end);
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
        ranges.retain(|range| !range.is_empty());
        ranges
    }

    /// The whole granules that a mirror of everything takes.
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
    granules: BTreeSet<u64>,
    /// The latest range that was asked for, since the next is mostly the same.
    latest: Range<u64>,
}

impl Mirrors {
    pub fn new(mirrors: Range<u32>) -> Mirrors {
        Mirrors { mirrors, granules: BTreeSet::new(), latest: 0..0 }
    }

    /// How many there are, counting from mirror 0, which is the program's own memory.
    pub fn count(&self) -> u32 {
        self.mirrors.end
    }

    /// Maps these addresses of the arena in each mirror.
    pub fn map(&mut self, device: &dyn Device, range: &Range<u64>) -> Result<()> {
        let range = range.start / GRANULE * GRANULE..range.end.next_multiple_of(GRANULE);
        let granules = range.clone().step_by(GRANULE as usize);
        if self.latest.start <= range.start && range.end <= self.latest.end {
            return Ok(());
        }
        let missing: Vec<u64> =
            granules.filter(|granule| !self.granules.contains(granule)).collect();
        for run in missing.chunk_by(|a, b| a + GRANULE == *b) {
            let (start, end) = (run[0], run[run.len() - 1] + GRANULE);
            for offset in self.mirrors.clone().map(mirror) {
                let mapped = self.map_range(device, start + offset..end + offset);
                mapped.map_err(|error| self.explain(device, missing.len(), error))?;
            }
            self.granules.extend(run);
        }
        self.latest = range;
        Ok(())
    }

    fn map_range(&self, device: &dyn Device, range: Range<u64>) -> warpguard_device::Result<()> {
        // A device that maps lazily would only run out later, in the middle of a kernel.
        let each = self.granules.len() as u64 * GRANULE + (range.end - range.start);
        if each * u64::from(self.mirrors.end) > device.info().memory {
            return Err(warpguard_device::Error::OutOfMemory(String::new()));
        }
        device.map(range, Backing::Device)
    }

    /// Turns a lack of memory for `more` granules into a refusal that names the remedies.
    fn explain(&self, device: &dyn Device, more: usize, error: warpguard_device::Error) -> Error {
        if !matches!(error, warpguard_device::Error::OutOfMemory(_)) {
            return error.into();
        }
        let (each, copies) =
            (((self.granules.len() + more) as u64 * GRANULE) >> 20, self.mirrors.end);
        Error::Refused(format!(
            "protection doesn't fit: it needs {copies} copies of {each} MiB, and the device has {} \
             MiB, some of which may be in use. `--protect dmr --retries 0` needs two copies, and \
             `--sphere outputs` copies only what kernels write",
            device.info().memory >> 20
        ))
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
