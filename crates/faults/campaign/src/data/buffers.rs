//! The buffers that a script has at each launch.

use super::Buffer;
use std::collections::BTreeMap;
use std::ops::Range;
use warpguard_device::ElementType;
use warpguard_device::layout::ORIGIN;
use warpguard_recording::Op;
use warpguard_replay::{Named, Script};

/// Follows a script's steps. The first of its buffers are the script's named ones, in their order.
pub struct Buffers<'s> {
    named: &'s [Named],
    pub all: Vec<Buffer>,
    /// The indices of the names that have not begun yet. The next is last.
    coming: Vec<usize>,
    /// The indices of the named buffers that exist, and of the allocations, by their addresses.
    names: BTreeMap<u64, usize>,
    allocations: BTreeMap<u64, usize>,
    /// The indices of the current launch's named outputs.
    pub outputs: Vec<usize>,
}

/// The buffer in `by_address` that holds an address, and where the next one starts.
fn around(by_address: &BTreeMap<u64, usize>, all: &[Buffer], address: u64) -> (Option<usize>, u64) {
    let holder = by_address.range(..=address).next_back().map(|(_, index)| *index);
    let next = by_address.range(address + 1..).next().map_or(u64::MAX, |(start, _)| *start);
    (holder.filter(|index| address < all[*index].range.end), next)
}

impl<'s> Buffers<'s> {
    pub fn new(script: &'s Script) -> Buffers<'s> {
        let named = &script.labels.buffers[..];
        let describe = |Named { buffer, .. }: &Named| Buffer {
            name: buffer.name.clone(),
            range: buffer.range(),
            shape: buffer.shape.clone(),
        };
        let mut coming: Vec<usize> = (0..named.len()).collect();
        coming.sort_by_key(|&index| std::cmp::Reverse((named[index].launches.start, index)));
        let (names, allocations, outputs) = Default::default();
        Buffers {
            named,
            all: named.iter().map(describe).collect(),
            coming,
            names,
            allocations,
            outputs,
        }
    }

    /// The type that the program has given to a buffer.
    pub fn dtype(&self, buffer: usize) -> Option<ElementType> {
        self.named.get(buffer).map(|named| named.buffer.dtype)
    }

    pub fn follow(&mut self, op: &Op<&[u8]>) {
        match *op {
            Op::Alloc { address, size } => {
                let name = format!("allocation {}", self.all.len() - self.named.len());
                self.allocations.insert(address, self.all.len());
                self.all.push(Buffer { name, range: address..address + size, shape: Vec::new() });
            }
            Op::Free { address } => _ = self.allocations.remove(&address),
            _ => {}
        }
    }

    /// Moves on to a launch.
    pub fn begin_launch(&mut self, launch: usize) {
        let named = self.named;
        self.outputs.clear();
        self.names.retain(|_, index| named[*index].launches.contains(&launch));
        while let Some(index) = self.coming.pop_if(|index| named[*index].launches.start <= launch) {
            let range = &self.all[index].range;
            let overlaps = |other: &usize| {
                self.all[*other].range.start < range.end && range.start < self.all[*other].range.end
            };
            match &named[index] {
                Named { launches, .. } if !launches.contains(&launch) => {}
                Named { is_output: true, .. } if self.outputs.iter().any(overlaps) => {}
                Named { is_output: true, .. } => self.outputs.push(index),
                Named { buffer, .. } => _ = self.names.insert(buffer.address, index),
            }
        }
    }

    /// The named buffers that exist.
    pub fn named(&self) -> impl Iterator<Item = usize> {
        self.names.values().copied()
    }

    /// Those, and the allocations of device memory that hold none of them.
    pub fn existing(&self) -> impl Iterator<Item = usize> {
        let is_unnamed =
            |index: &usize| self.names.range(self.all[*index].range.clone()).next().is_none();
        self.named()
            .chain(self.allocations.range(ORIGIN..).map(|(_, index)| *index).filter(is_unnamed))
    }

    /// Splits memory at the borders of buffers, and gives each part with its buffer. What lies in none
    /// is left out.
    pub fn split(&self, Range { mut start, end }: Range<u64>) -> Vec<(Range<u64>, usize)> {
        let mut parts = Vec::new();
        while start < end {
            let (name, next_name) = around(&self.names, &self.all, start);
            let (allocation, next_allocation) = around(&self.allocations, &self.all, start);
            let holder = name.or(allocation);
            let border = holder.map_or(next_allocation, |index| self.all[index].range.end);
            let stop = border.min(next_name).min(end);
            parts.extend(holder.map(|index| (start..stop, index)));
            start = stop;
        }
        parts
    }
}
