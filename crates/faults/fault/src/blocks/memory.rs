//! The device memory of block replay, and how scattered parts of it are fetched.

use warpguard_device::layout::GRANULE;
use warpguard_device::{Backing, Device, Result};

/// Starting a transfer costs about as much as moving this many bytes, so smaller gaps are read
/// along.
const GAP: u64 = 32 << 10;
/// The most bytes that are read in one transfer.
pub const PIECE: u64 = 4 << 20;

/// An area of device memory that is mapped only as far as it has been needed.
pub struct GrowingArea {
    pub start: u64,
    mapped: u64,
}

impl GrowingArea {
    pub fn at(start: u64) -> GrowingArea {
        GrowingArea { start, mapped: 0 }
    }

    pub fn reserve(&mut self, device: &dyn Device, len: u64) -> Result<()> {
        let size = len.next_multiple_of(GRANULE);
        if size > self.mapped {
            device.map(self.start + self.mapped..self.start + size, Backing::Device)?;
            self.mapped = size;
        }
        Ok(())
    }

    pub fn clear(&mut self, device: &dyn Device, len: u64) -> Result<()> {
        self.reserve(device, len).and_then(|()| device.fill(self.start, len, 0))
    }

    pub fn write(&mut self, device: &dyn Device, data: &[u8]) -> Result<()> {
        self.reserve(device, data.len() as u64).and_then(|()| device.write(self.start, data))
    }
}

/// Reads the `N` bytes at each address, in few transfers. The addresses must be in ascending order.
pub fn gather<const N: usize>(
    device: &dyn Device,
    addresses: impl Iterator<Item = u64>,
) -> Result<Vec<[u8; N]>> {
    let addresses: Vec<u64> = addresses.collect();
    let (mut found, mut piece) = (Vec::with_capacity(addresses.len()), Vec::new());
    for run in addresses.chunk_by(|a, b| b - a <= GAP && a / PIECE == b / PIECE) {
        piece.resize((run[run.len() - 1] - run[0]) as usize + N, 0);
        device.read(run[0], &mut piece)?;
        let part = |address: &u64| piece[(address - run[0]) as usize..].first_chunk().copied();
        found.extend(run.iter().filter_map(part));
    }
    Ok(found)
}

pub fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}
