//! The snapshot for `tmr`, whose replicas take all three mirrors.

use crate::context::Context;
use crate::{Error, Result};
use std::ops::Range;
use warpguard_device::layout::{ORIGIN, PRIVATE_HOST_OFFSET, mirror};
use warpguard_device::{self as device, GrowingArea};

/// Only the first mirror uses these addresses for anything else.
const START: u64 = ORIGIN + mirror(1) + PRIVATE_HOST_OFFSET;

/// A copy of the program's own memory, with its ranges one after another.
pub struct FourthCopy {
    area: GrowingArea,
    ranges: Vec<Range<u64>>,
}

impl Default for FourthCopy {
    fn default() -> Self {
        FourthCopy { area: GrowingArea::at(START), ranges: Vec::new() }
    }
}

impl FourthCopy {
    /// The address of each range's copy, the range's own address, and its length.
    fn parts(&self) -> impl Iterator<Item = [u64; 3]> {
        self.ranges.iter().scan(START, |at, Range { start, end }| {
            Some([std::mem::replace(at, *at + (end - start)), *start, end - start])
        })
    }

    pub fn save(&mut self, context: &Context) -> Result<()> {
        self.ranges = context.program.memory.all();
        let size: u64 = self.parts().map(|[.., len]| len).sum();
        match self.area.reserve(context.device, size) {
            Err(device::Error::OutOfMemory(_)) => Err(Error::Refused(format!(
                "protection doesn't fit: for black boxes, tmr needs 4 copies of {} MiB, and the device \
                 has {} MiB, some of which may be in use. `--protect dmr` needs three",
                size >> 20,
                context.device.info().memory >> 20
            ))),
            other => Ok(other?),
        }?;
        Ok(self.parts().try_for_each(|[copy, own, len]| context.device.copy(copy, own, len))?)
    }

    pub fn load(&self, context: &Context) -> Result<()> {
        Ok(self.parts().try_for_each(|[copy, own, len]| context.device.copy(own, copy, len))?)
    }
}
