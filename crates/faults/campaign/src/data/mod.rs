//! Where faults in data can hit, and what each of them does.
//!
//! A *region* is a run of elements of one type in one buffer, with the launch at which they take
//! faults. For the group `output` that launch has written them. For `memory` it is the first chosen
//! launch at which the buffer exists, so that the fault is there for the rest of the run.

mod buffers;
mod draw;
mod guard;
mod survey;
mod written;

pub use guard::Guard;
pub use survey::{Survey, survey};

use serde::{Deserialize, Serialize};
use std::ops::Range;

/// An array that the program has named, or else an allocation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Buffer {
    pub name: String,
    pub range: Range<u64>,
    /// Empty if it isn't known.
    pub shape: Vec<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Region {
    pub launch: usize,
    pub range: Range<u64>,
    /// The bytes of each element.
    pub size: u8,
    /// The elements are known to be floating-point numbers.
    pub is_float: bool,
    /// An index into the buffers.
    pub buffer: usize,
}

impl Region {
    pub fn elements(&self) -> u64 {
        (self.range.end - self.range.start) / u64::from(self.size)
    }
}

/// All regions that take faults.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Regions {
    pub buffers: Vec<Buffer>,
    /// In the order of their launches, and then of their addresses.
    regions: Vec<Region>,
    /// For each region, the number of elements in it and in those before it.
    ends: Vec<u64>,
    /// For each launch, how many copies of its regions there are. It is empty without protection.
    pub copies: Vec<u32>,
    /// The launches of black boxes whose results a later launch only makes again.
    pub unread: Vec<usize>,
    /// The launches with outputs that `--buffer` leaves out. Memory without a name doesn't count, as long as only
    /// named buffers are chosen: it is a library's scratch space.
    pub left_out: Vec<usize>,
}

impl Regions {
    fn push(&mut self, region: Region) {
        self.ends.push(self.total() + region.elements());
        self.regions.push(region);
    }

    /// The number of elements in all regions.
    pub fn total(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The number of elements in the regions before the one with this index.
    fn before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |previous| self.ends[previous])
    }

    /// The numbers of a launch's elements among all.
    pub fn of_launch(&self, launch: usize) -> Range<u64> {
        let first =
            |launch| self.before(self.regions.partition_point(|region| region.launch < launch));
        first(launch)..first(launch + 1)
    }

    pub fn all(&self) -> &[Region] {
        &self.regions
    }

    pub fn at_launch(&self, launch: usize) -> &[Region] {
        let first = |launch| self.regions.partition_point(|region| region.launch < launch);
        &self.regions[first(launch)..first(launch + 1)]
    }

    pub fn copies(&self, launch: usize) -> u32 {
        self.copies.get(launch).copied().unwrap_or(1)
    }

    pub fn first_launch(&self) -> Option<usize> {
        self.regions.first().map(|region| region.launch)
    }

    /// The region of the element with this number, and the element's address.
    fn element(&self, number: u64) -> (&Region, u64) {
        let index = self.ends.partition_point(|end| *end <= number);
        let region = &self.regions[index];
        (region, region.range.start + (number - self.before(index)) * u64::from(region.size))
    }

    /// The region of a launch that holds an address.
    pub fn holding(&self, launch: usize, address: u64) -> Option<&Region> {
        let next = self
            .regions
            .partition_point(|region| (region.launch, region.range.end) <= (launch, address));
        self.regions
            .get(next)
            .filter(|region| region.launch == launch && region.range.contains(&address))
    }
}
