//! Where and when the copies of a kernel may run.

use serde::Serialize;
use std::ops::Range;
use strum::{Display, VariantArray};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum SchedulerPolicy {
    /// No redundancy.
    None,
    /// Two copies on a stream each, wherever there is room.
    Default,
    /// One after the other, round-robin from different SMs.
    Srrs,
    /// Each on its own half of the SMs, which has its own queue.
    Half,
    /// As `Default`, once software has made each launch fit into half of the device.
    Reshape,
}

impl SchedulerPolicy {
    pub(crate) fn copies(self) -> usize {
        if self == SchedulerPolicy::None { 1 } else { 2 }
    }

    pub(crate) fn stream(self, copy: usize) -> usize {
        if self == SchedulerPolicy::Srrs { 0 } else { copy }
    }

    /// The execution engine whose queue a copy joins.
    pub(crate) fn engine(self, copy: usize) -> usize {
        if self == SchedulerPolicy::Half { copy } else { 0 }
    }

    /// The SMs that may take a block.
    pub(crate) fn allowed_sms(self, sms: usize, copy: usize, block: usize) -> Range<usize> {
        let turn = (block + copy * (sms / 2)) % sms;
        match (self, copy) {
            (SchedulerPolicy::Srrs, _) => turn..turn + 1,
            (SchedulerPolicy::Half, 0) => 0..sms / 2,
            (SchedulerPolicy::Half, _) => sms / 2..sms,
            _ => 0..sms,
        }
    }
}
