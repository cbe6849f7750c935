//! The host's side of the schemes `half` and `srrs`: it provides their counters, and checks that
//! every block has run.
//!
//! Under these schemes the SMs are divided into *sets*, and each real block
//! [*claims*](warpguard_passes::replicate::Arrangement::Claimed) the next of the program's blocks
//! that is meant for its set, by incrementing a counter. If no block ever runs on some set, its
//! work stays undone.

use crate::context::Context;
use crate::{Error, Result};
use warpguard_device::layout::{GRANULE, PLACEMENT};
use warpguard_device::{Backing, Device};
use warpguard_passes::replicate::placement::{COUNTERS, COUNTERS_SIZE, FINISHED};

#[derive(Default)]
pub struct Placement {
    /// The counters that the next launch gets; `None` before the first.
    next: Option<u64>,
    /// The sets of all launches so far, and that number when it was last checked.
    sets: u64,
    checked: u64,
}

impl Placement {
    /// Counters that are zero, for a launch in which so many sets have work.
    pub fn counters(&mut self, device: &dyn Device, busy_sets: u64) -> Result<u64> {
        let end = PLACEMENT + GRANULE;
        let counters = match self.next {
            None => device.map(PLACEMENT..end, Backing::Device).map(|()| COUNTERS)?,
            Some(next) if next == end => {
                device.fill(COUNTERS, end - COUNTERS, 0).map(|()| COUNTERS)?
            }
            Some(next) => next,
        };
        (self.next, self.sets) = (Some(counters + COUNTERS_SIZE), self.sets + busy_sets);
        Ok(counters)
    }

    /// Fails unless every set has claimed all its blocks. Blocks that no replica ran would pass any
    /// vote, so this comes before the host gets any data.
    pub fn require_all_claimed(&mut self, context: &Context) -> Result<()> {
        if self.checked == self.sets {
            return Ok(());
        }
        let [finished, stuck] = context.read_words(FINISHED)?;
        if finished != self.sets || stuck != 0 {
            return Err(Error::Refused(format!(
                "not all of the device's {} SMs take this program's blocks, as under MPS, so `half` \
                 and `srrs` can't place them; use `--scheme serial`, or the whole device",
                context.device.info().sm_count
            )));
        }
        self.checked = self.sets;
        Ok(())
    }
}
