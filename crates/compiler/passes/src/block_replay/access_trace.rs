//! Notes which blocks touch each word of memory. See [`access_map`](super::access_map).
//!
//! A block that writes a word which another touches is marked as unfit for block replay, whichever comes first: each
//! of them changes the cell atomically, and the later one sees both. A cached cell is only ever older
//! than the real one, which costs an atomic that changes nothing.

use super::access_map::{Cell, LINE_BITS};
use super::cells::{HELD_ORIGIN, cells, first_word, lowest_current, offsets};
use crate::replicate::position;
use crate::sandbox::{CheckedAccess, Emitter, Extension, Identity, Param, ReplicaRole};
use warpguard_device::layout;
use warpguard_ir::Type::B32;
use warpguard_ir::{Address, Builder, Opcode, Operand, Reg, at, op, unless, when};

/// The block's linear index in the grid by which block replay numbers blocks.
const UNIT: Reg = Reg::reserved("trace_unit", B32);
/// The cell of a word that this block has touched first, without flags.
const OWN_CELL: Reg = Reg::reserved("trace_own_cell", B32);
/// What this block adds to the four [bounds](super::AccessMap::bounds) of a line.
const OWN_BOUNDS: [Reg; 4] = [
    Reg::reserved("trace_right", B32),
    Reg::reserved("trace_left", B32),
    Reg::reserved("trace_down", B32),
    Reg::reserved("trace_up", B32),
];

pub struct AccessTrace;

impl Extension for AccessTrace {
    fn held_parameters(&self) -> &[(Param, Reg)] {
        &HELD_ORIGIN
    }

    fn inherited_registers(&self) -> &[Reg] {
        &[UNIT]
    }

    /// Notes which unit runs the block that a fault's ID names. Under protection the two differ.
    fn enter_kernel(&self, emitter: &mut Emitter, identity: Identity) -> Option<Reg> {
        let (is_replica, code) =
            (emitter.config.role != ReplicaRole::Unreplicated, &mut emitter.code);
        code.push(op!(Cvt.U32.U64, UNIT, if is_replica { position::UNIT } else { identity.block }));
        let is_first = code.compute(op!(Setp.Eq.U64, identity.thread, 0));
        let entry = code.compute(op!(Mad.Lo.U64, identity.block, 4, layout::BLOCK_POSITIONS));
        let number = code.compute(op!(Add.U32, UNIT, 1));
        code.push_if(when(is_first), op!(St.Global.U32, at(entry, 0), number));
        None
    }

    fn begin_body(&self, emitter: &mut Emitter) {
        let [epoch, width, height] =
            [Param::Epoch, Param::Width, Param::Height].map(|param| emitter.parameter(param, B32));
        let code = &mut emitter.code;
        code.push(op!(Add.U32, OWN_CELL, epoch, UNIT));
        code.push(op!(Shl.B32, OWN_CELL, OWN_CELL, Cell::FLAG_BITS));
        let axes = [(Opcode::Rem, width), (Opcode::Div, height)];
        for ((coordinate, size), [forward, back]) in axes.into_iter().zip(OWN_BOUNDS.as_chunks().0)
        {
            let index = code.compute(op!([coordinate].U32, UNIT, width));
            code.push(op!(Add.U32, forward, epoch, index));
            code.push(op!(Add.U32, back, epoch, size));
            code.push(op!(Sub.U32, back, back, index));
            code.push(op!(Sub.U32, back, back, 1));
        }
    }

    fn before_global_access(&self, emitter: &mut Emitter, access: &CheckedAccess) -> Option<Reg> {
        let is_made = access.is_made(&mut emitter.code);
        let done = emitter.code.skip_unless(when(is_made));
        let offsets = offsets(emitter, access.address);
        let index = first_word(emitter, offsets, access.bytes);
        let (fresh, code) = (lowest_current(emitter), &mut emitter.code);
        let follows = code.compute(op!(Mov.Pred, 0));
        for cell in cells(code, index, access.bytes) {
            let other_was_first = touch(code, cell, fresh, access.writes);
            code.push(op!(Or.Pred, follows, follows, other_was_first));
        }
        code.push_if(unless(follows), op!(Bra, done));
        widen_bounds(code, index);
        code.place(done);
        None
    }
}

/// Makes the bounds of the line with this index take in this block.
fn widen_bounds(code: &mut Builder, index: Reg) {
    let line = code.compute(op!(Shr.U64, index, LINE_BITS));
    let bounds = code.compute(op!(Mad.Lo.U64, line, 16, layout::BOUNDS));
    let known = OWN_BOUNDS.map(|_| code.register(B32));
    code.push(op!(Ld.Global.V4.U32, Operand::vector(known), at(bounds, 0)));
    for ((known, needed), offset) in known.iter().zip(OWN_BOUNDS).zip((0..).step_by(4)) {
        let is_beyond = code.compute(op!(Setp.Lt.U32, known, needed));
        code.push_if(when(is_beyond), op!(Red.Global.Max.U32, at(bounds, offset), needed));
    }
}

/// Enters this block's access in a cell, and returns whether another block was there first.
/// Cells below `fresh` are left from earlier launches.
fn touch(code: &mut Builder, cell: Address, fresh: Reg, writes: bool) -> Reg {
    let written = if writes { Cell::WRITTEN } else { 0 };
    let found = code.compute(op!(Ld.Global.U32, cell));
    let free = code.compute(op!(Setp.Lt.U32, found, fresh));
    let claim = code.compute(op!(Or.B32, OWN_CELL, written));
    let state = code.compute(op!(Mov.B32, found));
    code.push_if(when(free), op!(Atom.Global.Cas.B32, state, cell, found, claim));
    let won = code.compute(op!(Setp.Lt.U32, state, fresh));
    code.push(op!(Selp.B32, state, claim, state, won));

    let both = Cell::WRITTEN | Cell::SHARED;
    let apart = code.compute(op!(Xor.B32, state, OWN_CELL));
    let other = code.compute(op!(Setp.Gt.U32, apart, both));
    let flags = code.compute(op!(Selp.B32, written | Cell::SHARED, written, other));
    let wanted = code.compute(op!(Or.B32, state, flags));
    let lacks = code.compute(op!(Setp.Ne.U32, wanted, state));
    code.push_if(when(lacks), op!(Atom.Global.Or.B32, state, cell, flags));
    code.push(op!(Or.B32, state, state, flags));

    let (set, calm) = (code.compute(op!(And.B32, state, both)), code.label());
    let contested = code.compute(op!(Setp.Eq.U32, set, both));
    code.push_if(unless(contested), op!(Bra, calm));
    for party in [state, OWN_CELL] {
        let block = code.compute(op!(Sub.U32, party, fresh));
        code.push(op!(Shr.U32, block, block, Cell::FLAG_BITS));
        let mark = code.compute(op!(Mad.Wide.U32, block, 1, layout::SHARES_MEMORY));
        code.push(op!(St.Global.U8, at(mark, 0), 1));
    }
    code.place(calm);
    other
}
