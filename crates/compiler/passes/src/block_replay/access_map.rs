//! The data of block replay that both the host and the kernels read. The [parent module](super)
//! defines the terms.
//!
//! An access trace leaves a [`Cell`] for each word that its launch touches, which names the first
//! block to do so. Any further blocks are noted more coarsely, in the *bounds* of the word's
//! 64-byte line: a rectangle of the grid that holds them all.
//!
//! Each trace numbers its blocks from a higher number on, its *epoch*. So no map needs clearing: an
//! entry with a lower number is out of date.

use crate::word_struct::word_struct;
use std::ops::Range;
use warpguard_device::layout::{BOUNDS, OWNERS, PAGE, mirror};

/// The unit of bounds and of private memory.
pub const LINE: u64 = 1 << LINE_BITS;
pub(super) const LINE_BITS: u32 = 6;
/// Mirrors lie a whole number of these windows apart, and a program's memory fits in one.
pub(super) const WINDOW_BITS: u32 = 36;
const WINDOWS_APART: u64 = mirror(1) >> WINDOW_BITS;
const _: () = assert!(WINDOWS_APART << WINDOW_BITS == mirror(1));

/// Numbers the bytes of all mirrors without the gaps between them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AccessMap {
    /// The address that has the number 0.
    pub origin: u64,
    /// How far the numbers move on for each window.
    pub stride: u64,
    pub size: u64,
}

impl AccessMap {
    /// `None` if the memory is too large.
    pub fn new(extent: &Range<u64>, mirrors: u32) -> Option<AccessMap> {
        let len = extent.end - extent.start;
        let stride = len.div_ceil(WINDOWS_APART).next_multiple_of(PAGE);
        let size = len + u64::from(mirrors - 1) * WINDOWS_APART * stride;
        (size < OWNERS.end - OWNERS.start).then_some(AccessMap {
            origin: extent.start,
            stride,
            size,
        })
    }

    /// How far an address lies from the start of its own mirror's memory.
    pub fn within(&self, address: u64) -> u64 {
        (address - self.origin) % (1 << WINDOW_BITS)
    }

    fn index(&self, address: u64) -> u64 {
        self.within(address) + ((address - self.origin) >> WINDOW_BITS) * self.stride
    }

    /// The address of the cell of the word at `address`.
    pub fn cell(&self, address: u64) -> u64 {
        OWNERS.start + self.index(address)
    }

    /// The address of the bounds of the blocks that share a line. They are four words: the epoch plus the largest column, the largest distance from the last column, and
    /// the same for rows.
    pub fn bounds(&self, line: u64) -> u64 {
        BOUNDS + self.index(line) / LINE * 16
    }

    /// The key of a line in a job's table of private lines. It is never 0.
    pub fn key(&self, line: u64) -> u32 {
        (self.index(line) / LINE) as u32 + 1
    }
}

/// The first block to touch a word, and what has happened to it since.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cell(pub u32);

impl Cell {
    pub(super) const WRITTEN: u32 = 1;
    pub(super) const SHARED: u32 = 2;
    pub(super) const FLAG_BITS: u32 = 2;
    /// An epoch plus a block stays below this.
    pub const NUMBERS: u32 = 1 << (32 - Self::FLAG_BITS);

    /// The cell of a word that this block writes, and no other touches.
    pub fn owned_by(epoch: u32, block: u32) -> Cell {
        Cell((epoch + block) << Self::FLAG_BITS | Self::WRITTEN)
    }

    /// The first block that has touched the word; `None` if this epoch's launch hasn't touched it.
    pub fn first(self, epoch: u32) -> Option<u32> {
        (self.0 >> Self::FLAG_BITS).checked_sub(epoch)
    }

    /// Whether more than one block has touched the word.
    pub fn is_shared(self) -> bool {
        self.0 & Self::SHARED != 0
    }

    /// The block that has written the word, if no other has touched it.
    pub fn owner(self, epoch: u32) -> Option<u32> {
        self.first(epoch).filter(|&first| self == Cell::owned_by(epoch, first))
    }
}

/// A table's entry is a key and the line's offset in `layout::PRIVATE`, 32 bits each. It lies at one of
/// two places, `key * multiplier >> shift`, so a thread finds it without a loop.
pub const MULTIPLIERS: [u32; 2] = [0x9E37_79B1, 0x85EB_CA6B];

word_struct! {
    /// One block that is replayed. It starts as [`ControlBlock`](crate::sandbox::ControlBlock) does, and takes its place.
    BlockJob, JobField {
        halt Halt,
        line Line,
        site Site,
        before Before,
        /// Not 0 once the job has tried an access that only a replay of the whole launch gets
        /// right.
        strayed Strayed,
        /// Its coordinates, and the grid.
        x X,
        y Y,
        z Z,
        grid_x GridX,
        grid_y GridY,
        grid_z GridZ,
        /// The [`Cell`] of the words that it may write.
        owned Owned,
        /// Not 0 if the blocks before it count as finished, and those after it as not begun.
        in_turn InTurn,
        /// The address of the hash table of the job's private lines, and the shift that turns a
        /// hash into an index: see [`MULTIPLIERS`].
        table Table,
        shift Shift,
        /// All that is private, or that the launch writes, lies in this range of each mirror.
        hot_low HotLow,
        hot_size HotSize,
        /// In place of the [`KernelParams`](crate::sandbox::KernelParams) from `first_block` to `flip64`.
        first_block FirstBlock,
        blocks Blocks,
        thread Thread,
        target Target,
        pick Pick,
        keep Keep,
        flip1 Flip1,
        flip16 Flip16,
        flip19 Flip19,
        flip32 Flip32,
        flip64 Flip64,
    }
}
