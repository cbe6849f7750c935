//! Device memory that warpguard maps for itself on demand.

use crate::layout::GRANULE;
use crate::{Backing, Device, Result};

/// An area of device memory that is mapped only as far as it has been needed.
pub struct GrowingArea {
    start: u64,
    mapped: u64,
}

impl GrowingArea {
    pub fn at(start: u64) -> GrowingArea {
        GrowingArea { start, mapped: 0 }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn reserve(&mut self, device: &dyn Device, len: u64) -> Result<()> {
        let size = len.next_multiple_of(GRANULE);
        if size > self.mapped {
            device.map(self.start + self.mapped..self.start + size, Backing::Device)?;
            self.mapped = size;
        }
        Ok(())
    }

    /// Sets the first `len` bytes to zero.
    pub fn clear(&mut self, device: &dyn Device, len: u64) -> Result<()> {
        self.reserve(device, len).and_then(|()| device.fill(self.start, len, 0))
    }

    pub fn write(&mut self, device: &dyn Device, data: &[u8]) -> Result<()> {
        self.reserve(device, data.len() as u64).and_then(|()| device.write(self.start, data))
    }
}
