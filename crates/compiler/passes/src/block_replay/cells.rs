//! Emits the code that finds the [cells](Cell) of an access: the entries of the access map that say
//! which block first touched each of its words.
//!
//! It computes on the device what [`AccessMap`](super::AccessMap) does on the host.

use super::access_map::{Cell, WINDOW_BITS};
use crate::sandbox::{Emitter, Param, ReplicaRole};
use warpguard_device::layout;
use warpguard_ir::{Address, Builder, Reg, Type, at, op};

/// The address that has the map's index 0.
const MAP_ORIGIN: Reg = Reg::reserved("replay_origin", Type::B64);
pub const HELD_ORIGIN: [(Param, Reg); 1] = [(Param::Origin, MAP_ORIGIN)];

/// Where an address lies.
#[derive(Clone, Copy)]
pub struct Offsets {
    /// From the start of its own mirror's memory.
    pub in_mirror: Reg,
    /// From the map's origin. It is the same register where there is only one mirror.
    from_origin: Reg,
}

pub fn offsets(emitter: &mut Emitter, address: Reg) -> Offsets {
    let from_origin = emitter.code.compute(op!(Sub.S64, address, MAP_ORIGIN));
    if emitter.config.mirrors == 1 && emitter.config.role == ReplicaRole::Unreplicated {
        return Offsets { in_mirror: from_origin, from_origin };
    }
    let in_mirror = emitter.code.compute(op!(And.B64, from_origin, (1u64 << WINDOW_BITS) - 1));
    Offsets { in_mirror, from_origin }
}

/// Returns the map's index of the first word of an access.
pub fn first_word(emitter: &mut Emitter, offsets: Offsets, bytes: u32) -> Reg {
    let mut index = offsets.in_mirror;
    if index != offsets.from_origin {
        let window = emitter.code.compute(op!(Shr.U64, offsets.from_origin, WINDOW_BITS));
        let stride = emitter.parameter(Param::Stride, Type::B64);
        index = emitter.code.compute(op!(Mad.Lo.U64, window, stride, index));
    }
    emitter.code.compute(op!(And.B64, index, -i64::from(bytes.max(4))))
}

/// Returns the addresses of the cells of an access whose first word has this index.
pub fn cells(code: &mut Builder, index: Reg, bytes: u32) -> Vec<Address> {
    let first = code.compute(op!(Add.S64, index, layout::OWNERS.start));
    (0..bytes.into()).step_by(4).map(|offset| at(first, offset)).collect()
}

/// Returns the lowest value of a cell that belongs to this launch. Lower ones are left from earlier launches.
pub fn lowest_current(emitter: &mut Emitter) -> Reg {
    let epoch = emitter.parameter(Param::Epoch, Type::B32);
    emitter.code.compute(op!(Shl.B32, epoch, Cell::FLAG_BITS))
}
