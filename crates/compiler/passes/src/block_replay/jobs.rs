//! Runs each block of a launch as a *job*: one block of an earlier, traced launch, replayed for one
//! trial with private copies of the memory that it writes. A [`BlockJob`] describes it, and the
//! [parent module](super) defines the other terms.
//!
//! A job only reads the arena, which holds what the traced launch has left, and the snapshot, which
//! holds memory from before that launch. A job that writes a word which its block doesn't own has
//! *strayed*: it stops and says so.
//!
//! A load of what another block writes is a race that the fault has made. It gets the value that it
//! would if blocks ran [one after another](BlockJob::in_turn), as they do on the CPU device and may
//! on any GPU.

use super::access_map::{BlockJob, Cell, JobField, LINE, LINE_BITS, MULTIPLIERS};
use super::cells::{HELD_ORIGIN, cells, first_word, lowest_current, offsets};
use crate::sandbox::{BAD, CheckedAccess, Emitter, Extension, Isolation, Param};
use crate::specials::{GRID, check_single_axes, substitute};
use warpguard_device::layout;
use warpguard_ir::Type::{B32, B64};
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{
    Builder, Coordinates, Function, Instruction, Label, Module, Opcode, Operand, Qualifier,
};
use warpguard_ir::{Reg, Type, at, op, unless, when};

/// The address of this block's job.
pub(super) const RECORD: Reg = Reg::reserved("job_record", B64);
/// The fields of the job that each access needs.
const HOT_LOW: Reg = Reg::reserved("job_hot_low", B64);
const HOT_SIZE: Reg = Reg::reserved("job_hot_size", B64);
const TABLE: Reg = Reg::reserved("job_table", B64);
const SHIFT: Reg = Reg::reserved("job_shift", B32);
pub(super) const OWNED: Reg = Reg::reserved("job_owned", B32);

pub const JOB_ISOLATION: Isolation = Isolation {
    record: RECORD,
    offset_of: |param| Some(JobField::FirstBlock.offset() + param.offset_in_fault()?),
};

/// Whether a block of this kernel does the same whenever and wherever it runs, given the same memory.
pub fn runs_by_block(prepared: &Module) -> bool {
    let is_unfit = |instruction: &Instruction| {
        matches!(instruction.opcode, Opcode::Activemask | Opcode::Wgmma)
            || instruction.calls_printf()
            || check_single_axes(instruction, &GRID).is_err()
    };
    Scheduling::of(prepared) == Scheduling::default() && !prepared.instructions().any(is_unfit)
}

fn load(code: &mut Builder, field: JobField, ty: Type) -> Reg {
    code.compute(op!(Ld.Global[ty], field.at(RECORD)))
}

/// Makes each function find its job, and take the block's index and the grid's size from there.
/// This is the last step for a build of jobs, after any replica's prologue.
pub fn take_identity_from_job(module: &mut Module) {
    use JobField::{GridX, GridY, GridZ, X, Y, Z};
    let fields = [X, Y, Z, GridX, GridY, GridZ];
    for function in &mut module.functions {
        let mut code = Builder::new("job", function);
        let number = code.compute(op!(Mov.U32, Coordinates::BlockIndex.x()));
        code.push(op!(Mad.Wide.U32, RECORD, number, BlockJob::SIZE, layout::JOBS));
        let mut loaded = [None; 6];
        substitute_grid(function, |index| {
            *loaded[index].get_or_insert_with(|| load(&mut code, fields[index], B32))
        });
        code.prepend_to(function);
    }
}

/// Replaces the three axes of the block's index, and then those of the grid's size, by `value` of 0 to 5.
pub(super) fn substitute_grid(function: &mut Function, mut value: impl FnMut(usize) -> Reg) {
    let specials = GRID.map(Coordinates::axes).concat();
    for instruction in function.instructions_mut() {
        substitute(instruction, |special| {
            Some(Operand::Reg(value(specials.iter().position(|replaced| *replaced == special)?)))
        });
    }
}

pub struct BlockJobs;

impl Extension for BlockJobs {
    fn held_parameters(&self) -> &[(Param, Reg)] {
        &HELD_ORIGIN
    }

    fn begin_body(&self, emitter: &mut Emitter) {
        for (reg, field) in [
            (HOT_LOW, JobField::HotLow),
            (HOT_SIZE, JobField::HotSize),
            (TABLE, JobField::Table),
            (SHIFT, JobField::Shift),
            (OWNED, JobField::Owned),
        ] {
            let value = load(&mut emitter.code, field, reg.ty);
            emitter.code.push(op!(Mov[reg.ty], reg, value));
        }
    }

    /// Sends the access to the job's private copy of its line, if there is one, and stops a job that strays.
    fn before_global_access(&self, emitter: &mut Emitter, access: &CheckedAccess) -> Option<Reg> {
        let mut needs_look_up = access.is_made(&mut emitter.code);
        let (offsets, code) = (offsets(emitter, access.address), &mut emitter.code);
        let target = code.compute(op!(Mov.B64, access.real_address));
        // Most loads lie outside the range of all that is private or written, and need no look-up.
        if !access.writes {
            let above = code.compute(op!(Sub.S64, offsets.in_mirror, HOT_LOW));
            needs_look_up = code.compute(op!(Setp.Lt.And.U64, above, HOT_SIZE, needs_look_up));
        }
        let done = code.skip_unless(when(needs_look_up));
        let (index, code) = (first_word(emitter, offsets, access.bytes), &mut emitter.code);
        let (private, is_private) = look_up(code, index, access.address);
        code.push_if(when(is_private), op!(Mov.B64, target, private));
        let in_turn = |code: &mut Builder| load(code, JobField::InTurn, B32);
        let strays = strays(emitter, access, index, (is_private, target), in_turn, done);
        let code = &mut emitter.code;
        code.push_if(when(strays), op!(St.Global.U32, JobField::Strayed.at(RECORD), 1));
        code.push(op!(Or.Pred, BAD, BAD, strays));
        code.place(done);
        Some(target)
    }
}

/// Returns whether an access strays, whose first word has this `index`. It may instead go to `done`, if the
/// access doesn't. A load's `target` may move to the snapshot.
pub(super) fn strays(
    emitter: &mut Emitter,
    access: &CheckedAccess,
    index: Reg,
    (is_private, target): (Reg, Reg),
    in_turn: impl FnOnce(&mut Builder) -> Reg,
    done: Label,
) -> Reg {
    let code = &mut emitter.code;
    let cells = cells(code, index, access.bytes).into_iter();
    let cell_values: Vec<Reg> = cells.map(|cell| code.compute(op!(Ld.Global.U32, cell))).collect();
    if access.writes {
        return check_store(code, &cell_values, is_private);
    }
    leave_unless_foreign(emitter, &cell_values, done);
    check_load(emitter, &cell_values, is_private, target, in_turn)
}

/// Returns whether a store strays: it may go only to private memory, and to words that the block owns.
fn check_store(code: &mut Builder, cell_values: &[Reg], is_private: Reg) -> Reg {
    let strays = code.compute(op!(Not.Pred, is_private));
    cell_values
        .iter()
        .for_each(|cell_value| code.push(op!(Setp.Ne.Or.U32, strays, cell_value, OWNED, strays)));
    strays
}

/// Goes to `done` unless another block writes one of these words. Nearly all loads go there.
fn leave_unless_foreign(emitter: &mut Emitter, cell_values: &[Reg], done: Label) {
    let (lowest_valid, code, mut any) = (lowest_current(emitter), &mut emitter.code, None);
    for cell_value in cell_values {
        let written = code.compute(op!(And.B32, cell_value, Cell::WRITTEN));
        let foreign = code.compute(op!(Setp.Ne.U32, written, 0));
        code.push(op!(Setp.Ge.And.U32, foreign, cell_value, lowest_valid, foreign));
        code.push(op!(Setp.Ne.And.U32, foreign, cell_value, OWNED, foreign));
        if let Some(earlier) = any.replace(foreign) {
            code.push(op!(Or.Pred, foreign, foreign, earlier));
        }
    }
    code.push_if(any.map(unless), op!(Bra, done));
}

/// Returns whether a load of another block's words strays. If a later block writes them, `address` moves to the snapshot.
fn check_load(
    emitter: &mut Emitter,
    cell_values: &[Reg],
    found: Reg,
    address: Reg,
    in_turn: impl FnOnce(&mut Builder) -> Reg,
) -> Reg {
    let (lowest_valid, code) = (lowest_current(emitter), &mut emitter.code);
    let in_turn = in_turn(code);
    let [earlier, later, contested] = [(); 3].map(|()| code.compute(op!(Mov.Pred, 0)));
    for cell_value in cell_values {
        let flags = code.compute(op!(And.B32, cell_value, Cell::WRITTEN | Cell::SHARED));
        let touched = code.compute(op!(Setp.Ge.U32, cell_value, lowest_valid));
        let [alone, shared] = [Cell::WRITTEN, Cell::WRITTEN | Cell::SHARED]
            .map(|wanted| code.compute(op!(Setp.Eq.And.U32, flags, wanted, touched)));
        code.push(op!(Or.Pred, contested, contested, shared));
        for (any, order) in [(earlier, Qualifier::Lt), (later, Qualifier::Gt)] {
            let this_word = code.compute(op!(Setp[order].And.U32, cell_value, OWNED, alone));
            code.push(op!(Or.Pred, any, any, this_word));
        }
    }
    // The value is unknown if blocks have no order, or if the line is private: another job of the
    // same trial may be writing it.
    let unknown = code.compute(op!(Setp.Eq.Or.U32, in_turn, 0, found));
    let strays = code.compute(op!(Or.Pred, earlier, later));
    code.push(op!(And.Pred, strays, strays, unknown));
    let both = code.compute(op!(And.Pred, earlier, later));
    code.push(op!(Or.Pred, strays, strays, both));
    code.push(op!(Or.Pred, strays, strays, contested));
    code.push_if(when(later), op!(Add.S64, address, address, layout::SNAPSHOT_OFFSET));
    strays
}

/// Returns the address of the private copy of the word with this index, and whether there is one.
fn look_up(code: &mut Builder, index: Reg, address: Reg) -> (Reg, Reg) {
    let line = code.compute(op!(Shr.U64, index, LINE_BITS));
    let key = code.compute(op!(Cvt.U32.U64, line));
    code.push(op!(Add.U32, key, key, 1));
    let [(first, offset), (second, other)] = MULTIPLIERS.map(|multiplier| {
        let hash = code.compute(op!(Mul.Lo.U32, key, multiplier));
        code.push(op!(Shr.U32, hash, hash, SHIFT));
        let entry = code.compute(op!(Mad.Wide.U32, hash, 8, TABLE));
        let [found, offset] = [(); 2].map(|()| code.register(B32));
        let both = Operand::vector([found, offset]);
        code.push(op!(Ld.Global.V2.U32, both, at(entry, 0)));
        (code.compute(op!(Setp.Eq.U32, found, key)), offset)
    });
    code.push(op!(Selp.B32, offset, offset, other, first));
    let within = code.compute(op!(Cvt.U32.U64, address));
    code.push(op!(And.B32, within, within, LINE - 1));
    code.push(op!(Add.U32, offset, offset, within));
    let private = code.compute(op!(Mad.Wide.U32, offset, 1, layout::PRIVATE));
    (private, code.compute(op!(Or.Pred, first, second)))
}
