//! Where and when the copies of a kernel may run.

use serde::Serialize;
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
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

impl Policy {
    pub const ALL: [Policy; 5] =
        [Policy::None, Policy::Default, Policy::Srrs, Policy::Half, Policy::Reshape];

    pub(crate) fn copies(self) -> usize {
        if self == Policy::None { 1 } else { 2 }
    }

    pub(crate) fn stream(self, copy: usize) -> usize {
        if self == Policy::Srrs { 0 } else { copy }
    }

    pub(crate) fn engine(self, copy: usize) -> usize {
        if self == Policy::Half { copy } else { 0 }
    }

    /// The SMs that may take a block.
    pub(crate) fn choices(self, sms: usize, copy: usize, block: usize) -> Range<usize> {
        let turn = (block + copy * (sms / 2)) % sms;
        match (self, copy) {
            (Policy::Srrs, _) => turn..turn + 1,
            (Policy::Half, 0) => 0..sms / 2,
            (Policy::Half, _) => sms / 2..sms,
            _ => 0..sms,
        }
    }
}

impl std::fmt::Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
