//! Runs the blocks of a launch in *views*: copies of the program's memory, one for each trial.
//!
//! A *whole* view holds all memory, and all blocks of the launch run in it. A *sparse* view holds only
//! its private lines. Its blocks are [jobs](super::jobs) of a traced launch, with the same rules, and one
//! that strays halts.

use super::access_map::{Cell, LINE_BITS};
use super::cells::{HELD_ORIGIN, first_word, offsets};
use super::jobs::{OWNED, RECORD, strays, substitute_grid};
use crate::sandbox::{BAD, CheckedAccess, Emitter, Extension, Isolation, Param};
use crate::specials::{GRID, check_single_axes};
use crate::word_struct::word_struct;
use warpguard_device::layout::{VIEW_HEADER, VIEW_PRIVATE_BITS, VIEWS};
use warpguard_ir::Type::{B32, B64, Pred};
use warpguard_ir::analysis::Scheduling;
use warpguard_ir::{Builder, Coordinates, Instruction, Module, Opcode, Operand, Reg, Type};
use warpguard_ir::{at, op, when};

word_struct! {
    /// What one launch in views needs besides its parameters. It lies at `layout::VIEW_HEADER`, and
    /// the [`ViewRecord`]s follow it.
    ViewHeader, HeaderField {
        /// The address of the jobs. Each is a view and a block, of 32 bits each.
        jobs Jobs,
        /// The program's grid.
        grid_x GridX,
        grid_y GridY,
        grid_z GridZ,
        /// View `n` starts `n` times this many bytes after `layout::VIEWS`.
        view_size ViewSize,
        /// As for a [`BlockJob`](super::BlockJob) and its trace.
        epoch Epoch,
        in_turn InTurn,
        /// If this is not 0, each row of the real grid has a job, and runs all blocks in its view.
        /// Otherwise each block has one.
        is_whole IsWhole,
        /// The lengths of the lists that the kernels around the launch make.
        job_count JobCount,
        line_count LineCount,
        kept_count KeptCount,
    }
}

word_struct! {
    /// One view. It starts as [`ControlBlock`](crate::sandbox::ControlBlock) does, and takes its place.
    ViewRecord, ViewField {
        halt Halt,
        line Line,
        site Site,
        before Before,
        is_whole IsWhole,
        /// The number of its corrupted lines, if those have been counted after the launch.
        lines Lines,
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

impl ViewHeader {
    /// The bytes before its counts.
    pub const BEFORE_COUNTS: usize = HeaderField::JobCount.offset() as usize;
}

pub const VIEW_ISOLATION: Isolation = Isolation {
    record: RECORD,
    offset_of: |param| Some(ViewField::FirstBlock.offset() + param.offset_in_fault()?),
};

/// How far the block's view lies after `layout::VIEWS`, and whether it is whole.
const VIEW_START: Reg = Reg::reserved("view_start", B64);
const IS_WHOLE: Reg = Reg::reserved("view_is_whole", Pred);

/// Whether a launch of this kernel does the same in a whole view, beside other views.
pub fn runs_in_views(prepared: &Module) -> bool {
    let is_unfit = |instruction: &Instruction| {
        instruction.opcode == Opcode::Wgmma
            || instruction.calls_printf()
            || check_single_axes(instruction, &GRID).is_err()
    };
    let Scheduling { polls, observes_hardware, .. } = Scheduling::of(prepared);
    !polls && !observes_hardware && !prepared.instructions().any(is_unfit)
}

fn header(code: &mut Builder, field: HeaderField, ty: Type) -> Reg {
    let header = code.compute(op!(Mov.B64, VIEW_HEADER));
    code.compute(op!(Ld.Global[ty], field.at(header)))
}

/// Makes each function find its view, its block's index and the grid's size. This is the last step.
pub fn take_identity_from_view(module: &mut Module) {
    for function in &mut module.functions {
        let mut code = Builder::new("view", function);
        let [column, row, _] =
            Coordinates::BlockIndex.axes().map(|axis| code.compute(op!(Mov.U32, axis)));
        let is_whole = header(&mut code, HeaderField::IsWhole, B32);
        code.push(op!(Setp.Ne.U32, IS_WHOLE, is_whole, 0));
        let number = code.compute(op!(Selp.B32, row, column, IS_WHOLE));
        let jobs = header(&mut code, HeaderField::Jobs, B64);
        let job = code.compute(op!(Mad.Wide.U32, number, 8, jobs));
        let [view, block] = [(); 2].map(|()| code.register(B32));
        code.push(op!(Ld.Global.V2.U32, Operand::vector([view, block]), at(job, 0)));
        code.push(op!(Selp.B32, block, column, block, IS_WHOLE));

        let records = VIEW_HEADER + ViewHeader::SIZE as u64;
        code.push(op!(Mad.Wide.U32, RECORD, view, ViewRecord::SIZE, records));
        let (size, view) =
            (header(&mut code, HeaderField::ViewSize, B64), code.compute(op!(Cvt.U64.U32, view)));
        code.push(op!(Mul.Lo.U64, VIEW_START, view, size));
        let epoch = header(&mut code, HeaderField::Epoch, B32);
        code.push(op!(Add.U32, OWNED, epoch, block));
        code.push(op!(Mad.Lo.U32, OWNED, OWNED, 1 << Cell::FLAG_BITS, Cell::WRITTEN));

        let [width, height, depth] = [HeaderField::GridX, HeaderField::GridY, HeaderField::GridZ]
            .map(|field| header(&mut code, field, B32));
        let (x, rows) =
            (code.compute(op!(Rem.U32, block, width)), code.compute(op!(Div.U32, block, width)));
        let (y, z) =
            (code.compute(op!(Rem.U32, rows, height)), code.compute(op!(Div.U32, rows, height)));
        substitute_grid(function, |index| [x, y, z, width, height, depth][index]);
        code.prepend_to(function);
    }
}

pub struct InViews;

impl Extension for InViews {
    fn held_parameters(&self) -> &[(Param, Reg)] {
        &HELD_ORIGIN
    }

    /// Sends the access to the view, unless that is sparse and the line is not private.
    fn before_global_access(&self, emitter: &mut Emitter, access: &CheckedAccess) -> Option<Reg> {
        let is_made = access.is_made(&mut emitter.code);
        let (offsets, code) = (offsets(emitter, access.address), &mut emitter.code);
        let in_views = code.compute(op!(Add.S64, offsets.in_mirror, VIEW_START));
        let private = code.compute(op!(Add.S64, in_views, VIEWS.start));
        let target = code.compute(op!(Selp.B64, private, access.real_address, is_made));
        let is_sparse = code.compute(op!(Not.Pred, IS_WHOLE));
        let needs_look_up = code.compute(op!(And.Pred, is_made, is_sparse));
        let done = code.skip_unless(when(needs_look_up));

        let line = code.compute(op!(Shr.U64, in_views, LINE_BITS));
        let line = code.compute(op!(Cvt.U32.U64, line));
        let word = code.compute(op!(Shr.U32, line, 5));
        let word = code.compute(op!(Mad.Wide.U32, word, 4, VIEW_PRIVATE_BITS));
        let (bits, position) =
            (code.compute(op!(Ld.Global.U32, at(word, 0))), code.compute(op!(And.B32, line, 31)));
        code.push(op!(Shr.U32, bits, bits, position));
        code.push(op!(And.B32, bits, bits, 1));
        let is_private = code.compute(op!(Setp.Ne.U32, bits, 0));
        code.push(op!(Selp.B64, target, private, access.real_address, is_private));
        let index = first_word(emitter, offsets, access.bytes);
        let in_turn = |code: &mut Builder| header(code, HeaderField::InTurn, B32);
        let strays = strays(emitter, access, index, (is_private, target), in_turn, done);
        emitter.code.push(op!(Or.Pred, BAD, BAD, strays));
        emitter.code.place(done);
        Some(target)
    }
}
