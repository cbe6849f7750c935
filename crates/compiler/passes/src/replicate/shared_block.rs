//! Keeps shared memory and barriers right where one real block stands for several of the program's.
//!
//! - If the replicas lie side by side in one block, each gets its own part of one shared array, and
//!   its own result from a barrier that counts threads.
//! - If a reshaped block does several *pieces* of work (the program's blocks) one after another, no
//!   thread starts the next piece until all have finished this one.

use super::Arrangement;
use super::abi::Field;
use super::identity::Split;
use super::rewriter::Rewriter;
use crate::counting_barrier::{CountingBarrier, counted_predicate, result_from_count};
use warpguard_ir::{Address, Base, Instruction, Operand, Reg, Space, ToOperand, Type, Var};
use warpguard_ir::{at, op, when};

/// The one array that holds the shared memory of all replicas in a block.
pub const SHARED_ARRAY: Var = Var::reserved("rep$shared", Space::Shared);
/// Where the replica's part of it starts, and the replica's number.
pub const SHARED: Reg = Reg::reserved("rep_shared", Type::B32);
pub const REPLICA: Reg = Reg::reserved("rep_replica", Type::B32);
/// Counts the threads of a reshaped block that haven't finished their piece.
pub const AT_WORK: CountingBarrier = CountingBarrier("rep$at_work");

impl Rewriter<'_, '_> {
    /// Finds the replica's own part of a block.
    pub fn find_part_of_block(&mut self, split: &Split) {
        if self.context.counts_apart() {
            let replica = split.times(&mut self.code, 1);
            self.code.push(op!(Mov.B32, REPLICA, replica));
        }
        if self.context.moves_shared() {
            let stride = Field::SharedStride.word(&mut self.code);
            let start = split.times(&mut self.code, stride);
            let array = self.code.compute(op!(Mov.U32, SHARED_ARRAY));
            self.code.push(op!(Add.U32, SHARED, array, start));
        }
    }

    /// Replaces shared variables by their addresses in the replica's part.
    pub fn resolve_shared(&mut self, instruction: &mut Instruction) {
        if !self.context.moves_shared() {
            return;
        }
        let (wide, space) =
            (instruction.ty().is_some_and(|ty| ty.bits() == 64), instruction.space());
        for operand in &mut instruction.operands {
            let (var, offset, accessed) = match *operand {
                Operand::Variable(var, offset) => (var, offset, false),
                Operand::Address(Address { base: Base::Variable(var), offset }) => {
                    (var, offset, true)
                }
                _ => continue,
            };
            let Some(start) = self.context.shared.offsets.get(&var) else { continue };
            let offset = start.wrapping_add(offset as u32);
            let mut address = self.code.compute(op!(Add.U32, SHARED, offset));
            let needs_64_bits = if accessed { space.is_none() } else { wide };
            if needs_64_bits {
                address = self.code.compute(op!(Cvt.U64.U32, address));
            }
            if accessed && space.is_none() {
                address = self.code.compute(op!(Cvta.Shared.U64, address));
            }
            *operand = if accessed { at(address, 0).to_operand() } else { address.to_operand() };
        }
    }

    /// Emits a barrier for the whole block.
    pub fn emit_barrier(&mut self, barrier: Instruction) {
        let predicate = barrier.predicate;
        match (self.context.options.arrangement, barrier.operands.as_slice()) {
            (Arrangement::Threads(_), [result, _, input]) => {
                // Each replica gets a count of its own.
                let (tested, negated) = counted_predicate(&barrier, input);
                let mut counted = self.code.compute(op!(Mov.Pred, tested));
                if negated {
                    counted = self.code.compute(op!(Not.Pred, counted));
                }
                let count = self.code.compute(op!(Mov.B32, 0));
                for replica in 0..self.context.options.copies {
                    let is_own = self.code.compute(op!(Setp.Eq.U32, REPLICA, replica));
                    let adds = self.code.compute(op!(And.Pred, is_own, counted));
                    let found = self.code.register(Type::B32);
                    self.code.push_if(predicate, op!(Barrier.Red.Popc.U32, found, 0, adds));
                    self.code.push(op!(Selp.B32, count, found, count, is_own));
                }
                self.code.push_if(predicate, result_from_count(&barrier, result, count));
            }
            (Arrangement::Reshaped { looped: true, .. }, _) => {
                _ = AT_WORK.emit(&mut self.code, predicate, 1)
            }
            _ => self.keep(barrier),
        }
    }

    /// A thread that has finished its piece can't exit, which would release those that wait for it.
    /// So it attends their barriers until all have finished.
    pub fn wait_for_the_block(&mut self) {
        if self.context.waits_between_turns() {
            let again = self.code.label();
            self.code.place(again);
            let working = AT_WORK.emit(&mut self.code, None, 0);
            let more = self.code.compute(op!(Setp.Ne.U32, working, 0));
            self.code.push_if(when(more), op!(Bra, again));
        }
    }
}
