//! The parameters that the host passes to a sandboxed kernel, and the report that the kernel
//! leaves.
//!
//! The [parent module](super) defines fuel and halts. The *tallies* are sums of the fault sites
//! that threads have passed, and maxima of the fuel that they have used.

use crate::word_struct::word_struct;
use serde::{Deserialize, Serialize};
use strum::FromRepr;

word_struct! {
    /// The last parameter of a sandboxed kernel. Since the fault's place is a value here, one
    /// compiled kernel serves a whole campaign.
    KernelParams, Param {
        /// The start and the size of the global memory that the program may touch.
        low Low,
        size Size,
        /// About how many instructions a thread may run.
        fuel Fuel,
        /// How many times a thread may check for the threads that it waits for, before it reports a deadlock.
        patience Patience,
        /// The program's share of shared memory, and the dynamic part that it asked for.
        shared Shared,
        dynamic_shared DynamicShared,
        /// These blocks, by linear index, count fault sites. The rest run faster code.
        first_block FirstBlock,
        blocks Blocks,
        /// In those blocks, the fault hits this thread at its `target`-th site, counted from 1. A
        /// target of 0 injects no fault.
        thread Thread,
        target Target,
        /// Of an instruction's `n` results, number `pick % n` is hit.
        pick Pick,
        /// The value becomes `value & keep ^ flip`, with the `flip` for its width.
        keep Keep,
        flip1 Flip1,
        flip16 Flip16,
        flip19 Flip19,
        flip32 Flip32,
        flip64 Flip64,
        /// For a timed build, the nanoseconds that a thread may run.
        time Time,
        /// Where halts are reported, in bytes from `layout::CONTROL`: 0, or one of [`HALT_SLOTS`].
        /// A contained replica takes the slot that is as many further on as its number.
        halts Halts,
        /// A sum of the flags below.
        flags Flags,
        /// For block replay: the origin and stride of the
        /// [`AccessMap`](crate::block_replay::AccessMap), the number that stands for block 0 in it,
        /// and the size of the grid, with its z planes laid one below the other.
        origin Origin,
        stride Stride,
        epoch Epoch,
        width Width,
        height Height,
    }
}

impl Param {
    /// For the parameters that describe a fault, how far they lie after the first of those.
    pub(crate) fn offset_in_fault(self) -> Option<u64> {
        let offset = self.offset().checked_sub(Param::FirstBlock.offset())?;
        (self.offset() <= Param::Flip64.offset()).then_some(offset)
    }
}

impl KernelParams {
    /// Add up sites and fuel in the tallies.
    pub const TALLY: u64 = 1;
    /// Write each counting thread's number of sites to `layout::COUNTS`.
    pub const COUNT_THREADS: u64 = 2;
    /// Let `printf` print.
    pub const ECHO: u64 = 4;
    /// Note the type of each store in `layout::TYPE_MAP`. Only the blocks that count sites do so.
    pub const TYPES: u64 = 8;
}

word_struct! {
    /// The start of `layout::CONTROL`. Kernels only add to it, so it can gather several launches.
    ControlBlock, ControlField {
        /// The first [`Halt`], or 0. While it is set, kernels do nothing.
        halt Halt,
        /// The PTX line of that halt, where it is known.
        line Line,
        /// The site at which the fault fired, plus 1.
        site Site,
        /// The value before the fault.
        before Before,
        /// A sum of hashes of what `printf` was given.
        printed Printed,
        /// No kernel of the program writes these. They receive the digests of the arena and of the
        /// other mirrors, when the host has those updated.
        digest Digest,
        mirrors Mirrors,
    }
}

/// The offsets in `layout::CONTROL` of further pairs of a halt and its line. Replicas and the voter
/// report there when the halt of one must not stop the others.
pub const HALT_SLOTS: [u64; 4] = [64, 80, 96, 112];

/// The tallies lie at this offset in `layout::CONTROL`: so many sums of sites, then as many maxima of fuel used.
/// Blocks spread over the slots, so that their atomics don't all meet.
pub const TALLY_SLOTS: u64 = 32;
pub const TALLY_OFFSET: u64 = 256;

/// Why the sandbox stopped a thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, FromRepr)]
#[serde(rename_all = "snake_case")]
pub enum Halt {
    BadAddress = 1,
    Trap = 2,
    Assert = 3,
    StackOverflow = 4,
    /// A warp mask without its own thread, a barrier that doesn't exist, a jump out of a table.
    BadOperand = 5,
    OutOfFuel = 6,
    Deadlock = 7,
    /// A kernel that uses `wgmma` has loaded a value that decides a branch or an address, or has
    /// called `printf`, so it can't safely take faults. The thread reports this and goes on.
    Steered = 8,
}

impl Halt {
    pub fn from_code(code: u64) -> Option<Halt> {
        Halt::from_repr(code.try_into().ok()?)
    }

    pub fn is_hang(self) -> bool {
        matches!(self, Halt::OutOfFuel | Halt::Deadlock)
    }
}

impl std::fmt::Display for Halt {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Halt::BadAddress => "a bad or misaligned address",
            Halt::Trap => "a trap or a bad call target",
            Halt::Assert => "a failed assertion",
            Halt::StackOverflow => "a stack overflow",
            Halt::BadOperand => "a bad warp mask, barrier or jump",
            Halt::OutOfFuel => "a thread that runs too long",
            Halt::Steered => "a load that decides a branch or an address, or a printf",
            Halt::Deadlock => "threads that wait for each other",
        })
    }
}
