//! The code that runs before a replica's body, and finds which replica, block and thread it is.
//!
//! It leaves the answer in the [`position`] registers, where the body and the sandbox read it. It
//! is added after the sandbox pass, so no fault hits it. Under the schemes `half` and `srrs` it
//! [claims](claim) a block; otherwise the answer follows from the real indices and the parameters.

use super::abi::{AUDIT_RECORD, Field, ReplicaParams};
use super::identity::Split;
use super::{Arrangement, Options, claim, position};
use crate::{Prepared, verified};
use warpguard_device::{Dim3, LaunchShape};
use warpguard_ir::Coordinates::{self, BlockIndex, BlockSize, GridSize, ThreadIndex};
use warpguard_ir::{
    Builder, Module, Operand, Reg, Special, ToOperand, Variable, at, op, unless, when,
};

/// Sets the [`position`] registers, and notes the block's start for the audit.
pub struct Prologue {
    options: Options,
    /// The alignment of the dynamic shared memory, if the prologue uses its end.
    shared_align: Option<u32>,
}

impl Prologue {
    pub(super) fn new(options: &Options, shared_align: u32) -> Prologue {
        let shared_align = (options.arrangement == Arrangement::Claimed).then_some(shared_align);
        Prologue { options: *options, shared_align }
    }

    /// Whether blocks claim their work, in an order that their SMs decide.
    pub fn claims(&self) -> bool {
        self.options.arrangement == Arrangement::Claimed
    }

    /// The grid in which a block's coordinates say what work it does. Where blocks claim their work,
    /// that is the program's, with the replicas one behind the other.
    pub fn grid(&self, shape: &LaunchShape, params: &[u8]) -> Dim3 {
        let Options { arrangement, copies, outputs, .. } = self.options;
        let end = params.len() - 16 * outputs.unwrap_or(0) as usize;
        match params[..end].last_chunk().map(ReplicaParams::from_bytes) {
            Some(ReplicaParams { grid_x, grid_y, grid_z, .. })
                if arrangement == Arrangement::Claimed =>
            {
                Dim3::new(grid_x as u32, grid_y as u32, grid_z as u32 * copies)
            }
            _ => shape.grid,
        }
    }

    /// A replica's kernel for a run without the sandbox: this prologue, and then `body`.
    pub fn attach(&self, body: &Prepared) -> Module {
        let mut module = body.clone().into_module();
        self.prepend(&mut module, self.claims(), false);
        verified(module)
    }

    pub(crate) fn attach_to_sandboxed(&self, module: &mut Module) {
        // The sandbox clears all shared memory, so each thread must have read its claim first.
        self.prepend(module, self.claims(), self.claims());
    }

    /// For block replay, where each block is told its place in the [grid](Self::grid).
    pub(crate) fn attach_without_claims(&self, module: &mut Module) {
        self.prepend(module, false, false);
    }

    fn prepend(&self, module: &mut Module, claims: bool, ends_with_barrier: bool) {
        for kernel in module.kernels_mut() {
            let mut code = Builder::new("at", kernel);
            self.emit(&mut code, claims);
            if ends_with_barrier {
                code.push(op!(Bar.Sync, 0));
            }
            code.prepend_to(kernel);
            kernel.set_by_prologue.clear();
        }
        if let Some(align) = self.shared_align.filter(|_| claims) {
            module.variables.insert(0, Variable::reserved_bytes(claim::SHARED_ARRAY, align, None));
        }
    }

    fn emit(&self, code: &mut Builder, claims: bool) {
        let (place, is_claimed) = (self.find_place(code, claims), self.claims());
        let [block, thread, threads] = place.linear_indices(code);
        code.push(op!(Mov.B32, position::REPLICA, place.replica));
        let unit = if is_claimed {
            block
        } else {
            code.linear_index(BlockIndex.axes(), GridSize.axes()).0
        };
        code.push(op!(Mov.B64, position::BLOCK, block));
        code.push(op!(Mov.B64, position::THREAD, thread));
        code.push(op!(Mov.B64, position::THREADS, threads));
        code.push(op!(Mov.B64, position::UNIT, unit));
        // The code of a claim has already recorded the block's start for the audit.
        if !is_claimed {
            let audit = Field::Audit.wide(code);
            let is_off = code.compute(op!(Setp.Eq.U64, audit, 0));
            let done = code.skip_unless(unless(is_off));
            // Without the sandbox nothing uses the position, so only an audit should pay for the indices. `ptxas`
            // would work them out before the branch, but can't move them past the read of the clock.
            let now = code.compute(op!(Mov.U64, Special::Globaltimer));
            let [block, thread, _] = place.linear_indices(code);
            let is_not_first = code.compute(op!(Setp.Ne.U64, thread, 0));
            code.push_if(when(is_not_first), op!(Bra, done));
            record_start(code, block, now);
            code.place(done);
        }
    }

    /// Without `claims`, a kernel of [`Arrangement::Claimed`] takes its replica from the grid's z
    /// axis, as block replay needs.
    fn find_place(&self, code: &mut Builder, claims: bool) -> Place {
        let special = |vector: Coordinates| vector.axes().map(Operand::Special);
        let grid = Field::GRID.map(|field| field.word(code).to_operand());
        let (block, thread, threads) =
            (special(BlockIndex), special(ThreadIndex), special(BlockSize));
        let mut place = Place { replica: Field::Replica.word(code), block, grid, thread, threads };
        let mut split = |index: &mut Operand, size: &Operand, code: &mut Builder| {
            let split = Split::new(code, &*index, size, self.options.copies);
            (place.replica, *index) = (split.times(code, 1), split.index.to_operand());
        };
        match self.options.arrangement {
            Arrangement::Whole => {}
            Arrangement::Blocks(axis) => {
                split(&mut place.block[axis as usize], &place.grid[axis as usize], code)
            }
            Arrangement::Threads(axis) => {
                place.threads = Field::BLOCK.map(|field| field.word(code).to_operand());
                split(&mut place.thread[axis as usize], &place.threads[axis as usize], code);
            }
            Arrangement::Claimed if claims => {
                (place.replica, place.block) =
                    (claim::emit(code), position::CLAIMED.map(Operand::Reg))
            }
            Arrangement::Claimed => {
                split(&mut place.block[2], &place.grid[2], code);
                for (coordinate, value) in position::CLAIMED.iter().zip(&place.block) {
                    code.push(op!(Mov.U32, coordinate, value));
                }
                code.push(op!(Mov.B32, position::REPLICA_AGAIN, place.replica));
            }
            Arrangement::Reshaped { .. } => {
                let (first, launched) =
                    (Field::First.word(code), code.compute(op!(Mov.U32, BlockIndex.x())));
                place.block[0] = code.compute(op!(Add.U32, first, launched)).to_operand();
                place.grid = special(GridSize);
            }
        }
        place
    }

    /// The shape of a launch, with the shared memory that the prologue needs.
    pub fn fit(&self, shape: LaunchShape) -> LaunchShape {
        let extra = |_| shape.shared.next_multiple_of(claim::SHARED_SIZE) + claim::SHARED_SIZE;
        LaunchShape { shared: self.shared_align.map_or(shape.shared, extra), ..shape }
    }
}

/// A thread's replica, and its coordinates and sizes within that replica.
struct Place {
    replica: Reg,
    block: [Operand; 3],
    grid: [Operand; 3],
    thread: [Operand; 3],
    threads: [Operand; 3],
}

impl Place {
    /// Returns the block's index over all replicas, the thread's in its block, and the number of threads in that.
    fn linear_indices(&self, code: &mut Builder) -> [Reg; 3] {
        let (block, _) = code.linear_index(self.block.each_ref(), self.grid.each_ref());
        let block = overall_index(code, self.replica, block);
        let (thread, threads) = code.linear_index(self.thread.each_ref(), self.threads.each_ref());
        [block, thread, threads]
    }
}

/// Returns a block's index over all replicas.
pub(super) fn overall_index(code: &mut Builder, replica: Reg, block: Reg) -> Reg {
    let (replica, blocks) = (code.compute(op!(Cvt.U64.U32, replica)), Field::Blocks.wide(code));
    code.compute(op!(Mad.Lo.U64, replica, blocks, block))
}

/// Notes for the audit, if there is one, that the block with this overall index starts here `now`.
pub(super) fn record_start(code: &mut Builder, index: Reg, now: Reg) {
    let audit = Field::Audit.wide(code);
    let wanted = code.compute(op!(Setp.Ne.U64, audit, 0));
    let place = code.compute(op!(Mad.Lo.U64, index, AUDIT_RECORD, audit));
    let sm = code.compute(op!(Mov.U32, Special::Smid));
    // The record holds the SM plus 1, so that 0 means that the block never started.
    let sm = code.compute(op!(Mad.Wide.U32, sm, 1, 1));
    let both = Operand::vector([now, sm]);
    code.push_if(when(wanted), op!(St.Global.V2.U64, at(place, 0), both));
}
