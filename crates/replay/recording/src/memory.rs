//! Applies operations to a device's memory. A live run and a replay share this code.

use crate::Op;
use std::ops::Range;
use warpguard_device::layout::{GRID_WORKSPACE, ORIGIN, PAGE};
use warpguard_device::{Arena, Backing, Device, Error, RangeSet, Result, granules, pages};

/// A program's allocations on a device. Addresses are mapped as the arena grows.
#[derive(Debug)]
pub struct Memory {
    arena: Arena,
    mapped: RangeSet,
    /// What backs the region below the origin.
    below: Backing,
}

impl Memory {
    /// For a live program, whose host code uses the region below the origin directly.
    pub fn live(device: &dyn Device) -> Result<Memory> {
        Memory::new(device, Backing::Host)
    }

    /// For a replay, where all memory is the device's.
    pub fn replayed(device: &dyn Device) -> Result<Memory> {
        Memory::new(device, Backing::Device)
    }

    fn new(device: &dyn Device, below: Backing) -> Result<Memory> {
        let mut memory = Memory { arena: Arena::default(), mapped: RangeSet::default(), below };
        memory.grow(device, memory.arena.extent())?;
        Ok(memory)
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// As [`Arena::start_distant`].
    pub fn start_distant(&mut self) {
        self.arena.start_distant();
    }

    /// As [`Arena::end_host_memory_distant`].
    pub fn end_host_memory_distant(&mut self) {
        self.arena.end_host_memory_distant();
    }

    fn grow(&mut self, device: &dyn Device, range: Range<u64>) -> Result<()> {
        for part in self.mapped.missing(&range) {
            let backing = if part.start < ORIGIN { self.below } else { Backing::Device };
            device.map(part.clone(), backing)?;
            self.mapped.insert(part);
        }
        Ok(())
    }

    /// Does what `op` does to memory. The caller does reads and launches itself. An allocation that
    /// fails leaves the arena unchanged.
    pub fn apply(&mut self, device: &dyn Device, op: &Op<&[u8]>) -> Result<()> {
        match *op {
            Op::Alloc { address, size } => {
                let needed = match self.arena.is_apart(address) {
                    true => granules(address, size),
                    false => Arena::extent_with(self.arena.extent(), address, size),
                };
                self.grow(device, needed)?;
                let taken = || Error::Failed(format!("address {address:#x} is already allocated"));
                self.arena.claim(address, size).ok_or_else(taken)?;
            }
            Op::Free { address } => _ = self.arena.release(address),
            _ => {}
        }
        op.store(device)
    }

    /// The hash of each page of all the memory that was ever allocated; 0 for the grid workspace.
    pub fn page_hashes(&self, device: &dyn Device) -> Result<Vec<u64>> {
        let Range { start, end } = self.arena.extent();
        let mut hashes = device.hash_pages(start, end - start)?;
        hashes[((GRID_WORKSPACE - start) / PAGE) as usize] = 0;
        Ok(hashes)
    }

    /// One hash of those pages.
    pub fn digest(&self, device: &dyn Device) -> Result<u64> {
        Ok(pages::combine(&self.page_hashes(device)?))
    }
}

impl Op<&[u8]> {
    /// Makes the write that [`written`](Op::written) describes. Its addresses must be mapped.
    pub fn store(&self, device: &dyn Device) -> Result<()> {
        match *self {
            Op::Alloc { address, size } => device.fill(address, size, 0),
            Op::Write { address, data } | Op::Effect { address, data } => {
                device.write(address, data)
            }
            Op::Fill { address, len, pattern } => device.fill(address, len, pattern),
            Op::Copy { to, from, len } => device.copy(to, from, len),
            _ => Ok(()),
        }
    }
}
