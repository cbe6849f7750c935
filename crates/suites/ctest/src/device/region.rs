//! Ranges of the device's addresses that grow on demand.

use crate::{Error, Result};
use warpguard_device::layout::{GRANULE, ORIGIN};
use warpguard_device::{Backing, Device};

const SPAN: u64 = 16 << 30;
const PINNED_SPAN: u64 = 2 << 30;

pub(super) struct Region {
    start: u64,
    len: u64,
    backing: Backing,
}

impl Region {
    /// Regions with different numbers lie apart.
    pub fn on_device(number: u64) -> Region {
        Region { start: ORIGIN + number * SPAN, len: 0, backing: Backing::Device }
    }

    pub fn pinned(number: u64) -> Region {
        Region { start: ORIGIN - (number + 1) * PINNED_SPAN, len: 0, backing: Backing::Host }
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    /// Gives the address of `len` bytes. What they hold is undefined.
    pub fn reserve(&mut self, device: &dyn Device, len: usize) -> Result<u64> {
        let mut len = (len as u64).max(1).next_multiple_of(GRANULE);
        if len > self.len {
            if self.backing == Backing::Host {
                // A transfer can't span two pinned mappings, so the old one is left behind.
                len = len.max(self.len * 3 / 2).next_multiple_of(GRANULE);
                (self.start, self.len) = (self.start + self.len, 0);
                if self.start % PINNED_SPAN + len >= PINNED_SPAN {
                    return Err(Error::Target("a batch of cases is too large to transfer".into()));
                }
            }
            device.map(self.start + self.len..self.start + len, self.backing)?;
            self.len = len;
        }
        Ok(self.start)
    }
}
