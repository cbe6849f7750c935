//! The code that runs before a replica's body, and that no fault hits.

use super::abi::{AUDIT_RECORD, Assignment, Field};
use super::identity::Split;
use super::{Form, Options, claim, dynamic_array};
use crate::build::{Arg, Code, axes, op, when};
use crate::extract::definitions_mut;
use warpguard_device::{Dim3, LaunchShape};
use warpguard_ptx::{Module, Operand, Statement, Type};

/// The registers that the prologue leaves to the body and to the guard.
pub mod seat {
    pub const REPLICA: &str = "%at_replica";
    /// The replica of a claimed block, read a second time.
    pub const WITNESS: &str = "%at_witness";
    /// The block's index over all replicas, the thread's in it, and their number. All have 64 bits.
    pub const BLOCK: &str = "%at_block";
    pub const THREAD: &str = "%at_thread";
    pub const THREADS: &str = "%at_threads";
    /// Its index in the [grid](super::Prologue::grid), in 64 bits.
    pub const UNIT: &str = "%at_unit";
    /// The coordinates of a claimed block.
    pub const CLAIMED: [&str; 3] = ["%at_x", "%at_y", "%at_z"];
}

pub struct Prologue {
    options: Options,
    /// The alignment of the dynamic shared memory, if the prologue uses its end.
    shared_align: Option<u32>,
}

impl Prologue {
    pub(super) fn new(options: &Options, shared_align: u32) -> Prologue {
        let shared_align = (options.form == Form::Claimed).then_some(shared_align);
        Prologue { options: *options, shared_align }
    }

    /// Whether blocks claim their work, in an order that their SMs decide.
    pub fn claims(&self) -> bool {
        self.options.form == Form::Claimed
    }

    /// The grid in which a block's coordinates say what work it does. Where blocks claim their work,
    /// that is the program's, with the replicas one behind the other.
    pub fn grid(&self, shape: &LaunchShape, params: &[u8]) -> Dim3 {
        let Options { form, copies, outputs, .. } = self.options;
        let end = params.len() - 16 * outputs.unwrap_or(0) as usize;
        match params[..end].last_chunk().map(Assignment::from_bytes) {
            Some(Assignment { grid_x, grid_y, grid_z, .. }) if form == Form::Claimed => {
                Dim3::new(grid_x as u32, grid_y as u32, grid_z as u32 * copies)
            }
            _ => shape.grid,
        }
    }

    /// Without `claims`, each block is told its place in the [grid](Self::grid).
    fn statements(&self, claims: bool) -> Vec<Statement> {
        let (options, code) = (&self.options, &mut Code::new("at"));
        [seat::BLOCK, seat::THREAD, seat::THREADS, seat::UNIT]
            .iter()
            .for_each(|n| code.declare(Type::B64, n));
        seat::CLAIMED
            .iter()
            .chain(&[seat::REPLICA, seat::WITNESS])
            .for_each(|n| code.declare(Type::B32, n));
        let (mut block, mut grid) = (axes("%ctaid"), Field::GRID.map(|field| field.word(code)));
        let (mut thread, mut threads) = (axes("%tid"), axes("%ntid"));
        let mut replica = Field::Replica.word(code);
        let mut split = |index: &mut String, size: &str, code: &mut Code| {
            let split = Split::new(code, index, size, options.copies);
            (replica, *index) = (split.times(code, 1), split.index);
        };
        match options.form {
            Form::Whole => {}
            Form::Blocks(axis) => split(&mut block[axis as usize], &grid[axis as usize], code),
            Form::Threads(axis) => {
                threads = Field::BLOCK.map(|field| field.word(code));
                split(&mut thread[axis as usize], &threads[axis as usize], code);
            }
            Form::Claimed if claims => {
                (replica, block) = (claim::emit(code), seat::CLAIMED.map(String::from))
            }
            Form::Claimed => {
                split(&mut block[2], &grid[2], code);
                for (name, value) in seat::CLAIMED.iter().zip(&block) {
                    code.push(op!("mov.u32", name, value));
                }
                code.push(op!("mov.b32", seat::WITNESS, replica));
            }
            Form::Reshaped { .. } => {
                let (first, own) =
                    (Field::First.word(code), code.value(Type::B32, op!("mov.u32", block[0])));
                block[0] = code.value(Type::B32, op!("add.u32", first, own));
                grid = axes("%nctaid");
            }
        }
        let numbers = |code: &mut Code| {
            let (block, _) = code.linear(block.clone(), grid.clone());
            (overall(code, &replica, &block), code.linear(thread.clone(), threads.clone()))
        };
        let (index, (thread, threads)) = numbers(code);
        code.push(op!("mov.b32", seat::REPLICA, replica));
        let unit = match options.form {
            Form::Claimed => index.clone(),
            _ => code.linear(axes("%ctaid"), axes("%nctaid")).0,
        };
        for (name, value) in [
            (seat::BLOCK, &index),
            (seat::THREAD, &thread),
            (seat::THREADS, &threads),
            (seat::UNIT, &unit),
        ] {
            code.push(op!("mov.b64", name, value));
        }
        if options.form != Form::Claimed {
            let (audit, done) = (Field::Audit.wide(code), code.label());
            let off = code.value(Type::Pred, op!("setp.eq.u64", audit, 0));
            code.guarded(when(&off), op!("bra", done));
            // Without a guard nothing uses the seat, so only an audit pays for the numbers. `ptxas`
            // would work them out before the branch, but can't move the look at the clock.
            let now = code.value(Type::B64, op!("mov.u64", "%globaltimer"));
            let (index, (thread, _)) = numbers(code);
            let follows = code.value(Type::Pred, op!("setp.ne.u64", thread, 0));
            code.guarded(when(&follows), op!("bra", done));
            record(code, &index, &now);
            code.place(&done);
        }
        std::mem::replace(code, Code::new("at")).finish()
    }

    /// Puts it in front of the kernel of a replica's body, which may be `guarded` by now.
    pub fn attach(&self, module: &mut Module, guarded: bool) {
        // The guard clears all shared memory, so each thread must have read its claim first.
        let barrier = (guarded && self.shared_align.is_some()).then(|| op!("bar.sync", 0));
        for kernel in definitions_mut(module).filter(|function| function.is_kernel) {
            let own = self
                .statements(true)
                .into_iter()
                .chain(barrier.clone().map(Statement::Instruction));
            kernel.body.get_or_insert_default().splice(0..0, own);
        }
        if let Some(align) = self.shared_align {
            module.items.insert(0, dynamic_array(claim::SHARED_ARRAY, align));
        }
    }

    /// As [`attach`](Self::attach), for a guarded kernel whose blocks are jobs.
    pub(crate) fn attach_to_jobs(&self, module: &mut Module) {
        for kernel in definitions_mut(module).filter(|function| function.is_kernel) {
            kernel.body.get_or_insert_default().splice(0..0, self.statements(false));
        }
    }

    /// The shape of a launch, with the shared memory that the prologue needs.
    pub fn fit(&self, shape: LaunchShape) -> LaunchShape {
        let extra = |_| shape.shared.next_multiple_of(claim::SHARED_SIZE) + claim::SHARED_SIZE;
        LaunchShape { shared: self.shared_align.map_or(shape.shared, extra), ..shape }
    }
}

/// A block's index over all replicas.
pub(super) fn overall(code: &mut Code, replica: &str, block: &str) -> String {
    let (replica, blocks) =
        (code.value(Type::B64, op!("cvt.u64.u32", replica)), Field::Blocks.wide(code));
    code.value(Type::B64, op!("mad.lo.u64", replica, blocks, block))
}

/// Notes for the audit, if there is one, that the block with this overall index starts here `now`.
pub(super) fn record(code: &mut Code, index: &str, now: &str) {
    let audit = Field::Audit.wide(code);
    let wanted = code.value(Type::Pred, op!("setp.ne.u64", audit, 0));
    let place = code.value(Type::B64, op!("mad.lo.u64", index, AUDIT_RECORD, audit));
    let sm = code.value(Type::B32, op!("mov.u32", "%smid"));
    let sm = code.value(Type::B64, op!("mad.wide.u32", sm, 1, 1));
    let both = Operand::Vector(vec![now.operand(), sm.operand()]);
    code.guarded(when(&wanted), op!("st.global.v2.u64", Operand::address(place, 0), both));
}
