//! The parameters that the host passes to a replica, and the layout of the memory in which blocks
//! claim their work.
//!
//! The [parent module](super) defines pieces and outputs, and [`claim`](super::claim) defines sets,
//! tickets and stamps.

use crate::word_struct::word_struct;
use std::ops::Range;
use warpguard_ir::{Builder, Reg, Space, Type, Var, at, op};

/// The parameter that holds the [`ReplicaParams`], and after them the bounds of any outputs.
pub const PARAM: Var = Var::reserved("rep$params", Space::Param);
/// The size of the record of a block's start: the time, and its SM plus 1.
pub const AUDIT_RECORD: u64 = 16;
/// The number of stamps. Blocks whose numbers are this far apart share one, which only makes them
/// wait more.
pub const STAMPS: u64 = 1 << 16;

/// The parts of `layout::PLACEMENT`.
pub mod placement {
    use warpguard_device::layout::PLACEMENT;

    /// The sets of SMs that have claimed all their blocks, over all launches.
    pub const FINISHED: u64 = PLACEMENT;
    /// Not 0 once blocks have given up waiting for an SM that never runs one.
    pub const STUCK: u64 = PLACEMENT + 8;
    /// For each block, when its latest copy started.
    pub const STAMPS: u64 = PLACEMENT + 4096;
    /// Counters of this size each, from here to the end of the granule. A launch needs one that is
    /// zero: the sets that have begun, those that have finished, and a ticket for each set.
    pub const COUNTERS: u64 = PLACEMENT + (1 << 20);
    pub const COUNTERS_SIZE: u64 = 8192;
    pub const FIRST_TICKET: u64 = 128;
    pub const TICKET_SIZE: u64 = 32;
}

word_struct! {
    /// The parameter that a replica's kernel gains.
    ReplicaParams, Field {
        /// For a launch of one replica: its number, and how far its mirror lies above the arena.
        replica Replica,
        offset Offset,
        /// A second source for the mirror's offset, against which the kernel checks the first. It
        /// is the offset again, or the length of one replica where they lie along an axis. A
        /// compiler can't know that the two agree, and so keeps the check.
        witness Witness,
        /// The address of the audit's records, by replica and block; 0 without an audit.
        audit Audit,
        /// The launch as the program made it.
        grid_x GridX,
        grid_y GridY,
        grid_z GridZ,
        block_x BlockX,
        block_y BlockY,
        block_z BlockZ,
        shared Shared,
        /// The blocks of one replica; if it is reshaped, those that are launched.
        blocks Blocks,
        /// For replicas in one block, the shared memory of each.
        shared_stride SharedStride,
        /// For a reshaped launch: the pieces that a block is divided into, the piece that the first
        /// real block begins with, and the number of all pieces.
        pieces Pieces,
        first First,
        end End,
        /// For claims: up to [`ReplicaParams::MOST_AVOIDED`] SMs that take no work, each as its number
        /// plus 1 in 16 bits. The other `sms` are numbered through, and number `s` is in the set
        /// `min((s + rotation) % sms / set_size, last_set)`.
        avoided Avoided,
        rotation Rotation,
        sms Sms,
        set_size SetSize,
        last_set LastSet,
        /// Ticket `t` of set `k` is block `k * set_block + t * step` of the replica
        /// `replica + k * set_replica`.
        set_block SetBlock,
        step Step,
        set_replica SetReplica,
        /// The sets that have a block to claim.
        busy_sets BusySets,
        /// The address of this launch's [counters](placement::COUNTERS).
        counters Counters,
        /// The least time between the starts of two copies of a block, in nanoseconds.
        stagger Stagger,
        /// This many of the launch's first blocks draw a ticket at once. The others wait a little
        /// first.
        eager Eager,
    }
}

impl ReplicaParams {
    pub const MOST_AVOIDED: usize = 4;

    /// The value of [`avoided`](Self::avoided).
    pub fn avoiding(sms: &[u32]) -> u64 {
        sms.iter().fold(0, |packed, sm| packed << 16 | u64::from(sm + 1))
    }

    /// Turns a kernel's parameters into a replica's. `bounds` are the addresses of the outputs if
    /// replicas share their inputs, and otherwise empty.
    pub fn append(&self, params: &mut Vec<u8>, bounds: &[Range<u64>]) {
        params.resize(params.len().next_multiple_of(8), 0);
        self.write(params);
        for Range { start, end } in bounds {
            params.extend([*start, end - start].map(u64::to_le_bytes).as_flattened());
        }
    }
}

impl Field {
    pub const GRID: [Field; 3] = [Field::GridX, Field::GridY, Field::GridZ];
    pub const BLOCK: [Field; 3] = [Field::BlockX, Field::BlockY, Field::BlockZ];

    /// Loads the low 32 bits of this field.
    pub fn word(self, code: &mut Builder) -> Reg {
        load(code, Type::B32, self.offset())
    }

    /// Loads all 64 bits.
    pub fn wide(self, code: &mut Builder) -> Reg {
        load(code, Type::B64, self.offset())
    }
}

/// Loads from this offset in the added parameter.
pub fn load(code: &mut Builder, ty: Type, offset: u64) -> Reg {
    code.compute(op!(Ld.Param[ty], at(PARAM, offset as i64)))
}
