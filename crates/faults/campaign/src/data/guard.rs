//! Decides whether corrupted memory may reach a black box, which has no sandbox.
//!
//! Any floating-point number is a valid input, whereas a wrong index or pointer may fault the device.
//! So a trial goes on only if all memory that is not known to hold such numbers is as it should be.
//! What a black box has made of valid inputs is valid too.

use std::ops::Range;
use warpguard_device::{Device, RangeSet, Result, pages};
use warpguard_recording::Op;

/// With more separate ranges to compare, no trial goes on.
const MOST_RANGES: usize = 1024;

/// What is known of the data in memory at one point of a run.
#[derive(Default)]
pub struct Types {
    pub floats: RangeSet,
    /// What black boxes have written, and is not known to be floating-point.
    pub of_black_boxes: RangeSet,
}

impl Types {
    pub fn forget(&mut self, range: &Range<u64>) {
        self.floats.remove(range);
        self.of_black_boxes.remove(range);
    }

    /// A copy takes along what is known of its source.
    pub fn follow(&mut self, op: &Op<&[u8]>) {
        let Some((address, len)) = op.written() else { return };
        for known in [&mut self.floats, &mut self.of_black_boxes] {
            match *op {
                Op::Copy { from, .. } if known.covers(&(from..from + len)) => {
                    known.insert(address..address + len)
                }
                _ => known.remove(&(address..address + len)),
            }
        }
    }
}

/// Memory that must have the same hash in a trial.
struct Intact(Vec<Range<u64>>, u64);

fn hash(device: &dyn Device, ranges: &[Range<u64>]) -> Result<u64> {
    let hash = |range: &Range<u64>| {
        Ok(pages::combine(&device.hash_pages(range.start, range.end - range.start)?))
    };
    Ok(pages::combine(&ranges.iter().map(hash).collect::<Result<Vec<_>>>()?))
}

/// The test before one launch of a black box.
pub struct Guard {
    /// For a trial in which no black box has had corrupted data yet, and for one in which one has.
    intact: [Option<Intact>; 2],
}

impl Guard {
    /// The device must be before that launch, without a fault.
    pub fn new(
        device: &dyn Device,
        extent: &Range<u64>,
        types: &Types,
        named_floats: impl Iterator<Item = Range<u64>>,
    ) -> Result<Guard> {
        let all_but = |free: &RangeSet| {
            let ranges = Some(free.missing(extent)).filter(|ranges| ranges.len() <= MOST_RANGES);
            ranges.map(|ranges| hash(device, &ranges).map(|hash| Intact(ranges, hash))).transpose()
        };
        let mut free = types.floats.clone();
        named_floats.for_each(|range| free.insert(range));
        let first = all_but(&free)?;
        types.of_black_boxes.ranges().iter().for_each(|range| free.insert(range.clone()));
        Ok(Guard { intact: [first, all_but(&free)?] })
    }

    /// Whether the launch may run on what the device holds. `is_following` says that an earlier black
    /// box has had this trial's data, and nothing else was changed since.
    pub fn passes(&self, device: &dyn Device, is_following: bool) -> Result<bool> {
        let Some(Intact(ranges, right)) = &self.intact[usize::from(is_following)] else {
            return Ok(false);
        };
        Ok(hash(device, ranges)? == *right)
    }
}
