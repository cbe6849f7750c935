//! Makes a launch note which blocks touch each word of memory, in the cells and bounds that
//! [`access_map`](super::access_map) describes.
//!
//! If one block writes a word that another touches, both are marked as unfit for block replay,
//! whichever comes first: each changes the word's cell atomically, and the later one sees both
//! changes. A cell is first read with a plain load, which may give an older value from a cache.
//! That only costs an atomic that changes nothing.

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
const BLOCK_CELL: Reg = Reg::reserved("trace_own_cell", B32);
/// What this block adds to the four [bounds](super::AccessMap::bounds) of a line.
const BLOCK_BOUNDS: [Reg; 4] = [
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

    /// Notes for the host the [`UNIT`] of each block that a fault ID can name. Under protection the
    /// two numbers differ.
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
        code.push(op!(Add.U32, BLOCK_CELL, epoch, UNIT));
        code.push(op!(Shl.B32, BLOCK_CELL, BLOCK_CELL, Cell::FLAG_BITS));
        let axes = [(Opcode::Rem, width), (Opcode::Div, height)];
        for ((coordinate, size), [forward, back]) in
            axes.into_iter().zip(BLOCK_BOUNDS.as_chunks().0)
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
        let (lowest_valid, code) = (lowest_current(emitter), &mut emitter.code);
        let is_not_first = code.compute(op!(Mov.Pred, 0));
        for cell in cells(code, index, access.bytes) {
            let other_was_first = touch(code, cell, lowest_valid, access.writes);
            code.push(op!(Or.Pred, is_not_first, is_not_first, other_was_first));
        }
        code.push_if(unless(is_not_first), op!(Bra, done));
        widen_bounds(code, index);
        code.place(done);
        None
    }
}

/// Makes the bounds of the line with this index take in this block.
fn widen_bounds(code: &mut Builder, index: Reg) {
    let line = code.compute(op!(Shr.U64, index, LINE_BITS));
    let bounds = code.compute(op!(Mad.Lo.U64, line, 16, layout::BOUNDS));
    let known = BLOCK_BOUNDS.map(|_| code.register(B32));
    code.push(op!(Ld.Global.V4.U32, Operand::vector(known), at(bounds, 0)));
    for ((known, needed), offset) in known.iter().zip(BLOCK_BOUNDS).zip((0..).step_by(4)) {
        let is_beyond = code.compute(op!(Setp.Lt.U32, known, needed));
        code.push_if(when(is_beyond), op!(Red.Global.Max.U32, at(bounds, offset), needed));
    }
}

/// Enters this block's access in a cell, and returns whether another block was there first. Cells
/// below `lowest_valid` are left from earlier launches.
fn touch(code: &mut Builder, cell: Address, lowest_valid: Reg, writes: bool) -> Reg {
    let written = if writes { Cell::WRITTEN } else { 0 };
    let found = code.compute(op!(Ld.Global.U32, cell));
    let free = code.compute(op!(Setp.Lt.U32, found, lowest_valid));
    let new_cell = code.compute(op!(Or.B32, BLOCK_CELL, written));
    let state = code.compute(op!(Mov.B32, found));
    code.push_if(when(free), op!(Atom.Global.Cas.B32, state, cell, found, new_cell));
    let won = code.compute(op!(Setp.Lt.U32, state, lowest_valid));
    code.push(op!(Selp.B32, state, new_cell, state, won));

    let both = Cell::WRITTEN | Cell::SHARED;
    // The cell names another block if it differs from this block's in more than the flags.
    let apart = code.compute(op!(Xor.B32, state, BLOCK_CELL));
    let other = code.compute(op!(Setp.Gt.U32, apart, both));
    let flags = code.compute(op!(Selp.B32, written | Cell::SHARED, written, other));
    let wanted = code.compute(op!(Or.B32, state, flags));
    let lacks = code.compute(op!(Setp.Ne.U32, wanted, state));
    code.push_if(when(lacks), op!(Atom.Global.Or.B32, state, cell, flags));
    code.push(op!(Or.B32, state, state, flags));

    let (set, uncontested) = (code.compute(op!(And.B32, state, both)), code.label());
    let contested = code.compute(op!(Setp.Eq.U32, set, both));
    code.push_if(unless(contested), op!(Bra, uncontested));
    for cell_of_block in [state, BLOCK_CELL] {
        let block = code.compute(op!(Sub.U32, cell_of_block, lowest_valid));
        code.push(op!(Shr.U32, block, block, Cell::FLAG_BITS));
        let mark = code.compute(op!(Mad.Wide.U32, block, 1, layout::SHARES_MEMORY));
        code.push(op!(St.Global.U8, at(mark, 0), 1));
    }
    code.place(uncontested);
    other
}
