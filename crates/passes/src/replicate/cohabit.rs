//! Shared memory and barriers, where one block of a launch stands for several of the program's:
//! side by side as its replicas, or one after another in a reshaped kernel.

use super::Form;
use super::abi::Field;
use super::identity::Split;
use super::rewriter::Rewriter;
use crate::build::{Arg, op, when};
use crate::roll_call::RollCall;
use warpguard_ptx::{Instruction, Opcode, Operand, Space, Type};

/// The one array that holds the shared memory of all replicas in a block.
pub const SHARED_ARRAY: &str = "rep$shared";
/// Where the replica's part of it starts, and the replica's number.
pub const SHARED: &str = "%rep_shared";
pub const REPLICA: &str = "%rep_replica";
/// Counts the threads of a reshaped block that haven't finished their piece.
pub const AT_WORK: RollCall = RollCall("rep$at_work");

impl Rewriter<'_, '_> {
    /// Finds the replica's own part of a block.
    pub fn move_in(&mut self, split: &Split) {
        if self.common.counts_apart() {
            let replica = split.times(&mut self.code, 1);
            self.code.push(op!("mov.b32", REPLICA, replica));
        }
        if self.common.moves_shared() {
            let stride = Field::SharedStride.word(&mut self.code);
            let start = split.times(&mut self.code, stride);
            let array = self.code.value(Type::B32, op!("mov.u32", SHARED_ARRAY));
            self.code.push(op!("add.u32", SHARED, array, start));
        }
    }

    /// Replaces shared variables by their addresses in the replica's part.
    pub fn resolve_shared(&mut self, instruction: &mut Instruction) {
        if !self.common.moves_shared() || instruction.opcode() == Opcode::Call {
            return;
        }
        let (wide, space) =
            (instruction.ty().is_some_and(|ty| ty.bits() == 64), instruction.space());
        for operand in &mut instruction.operands {
            let (name, offset, accessed) = match operand {
                Operand::Name(name) => (name, 0, false),
                Operand::Offset(name, offset) => (name, *offset, false),
                Operand::Address { base: Some(name), offset } => (name, *offset, true),
                _ => continue,
            };
            let hidden = self.names.get(name).is_some_and(|own| own.space != Space::Shared);
            let Some(&start) = self.common.shared.offsets.get(name).filter(|_| !hidden) else {
                continue;
            };
            let offset = start.wrapping_add(offset as u32);
            let mut address = self.code.value(Type::B32, op!("add.u32", SHARED, offset));
            if if accessed { space.is_none() } else { wide } {
                address = self.code.value(Type::B64, op!("cvt.u64.u32", address));
            }
            if accessed && space.is_none() {
                address = self.code.value(Type::B64, op!("cvta.shared.u64", address));
            }
            *operand = if accessed { Operand::address(address, 0) } else { address.operand() };
        }
    }

    /// Emits a barrier for the whole block.
    pub fn barrier(&mut self, barrier: Instruction) {
        let guard = barrier.guard.clone();
        match (self.common.options.form, barrier.operands.as_slice()) {
            (Form::Threads(_), [result, _, input]) => {
                // Each replica gets a count of its own. "All" is "none that doesn't".
                let mut counted =
                    self.code.value(Type::Pred, op!("mov.pred", input.names().concat()));
                if matches!(input, Operand::Not(_)) != barrier.has("and") {
                    counted = self.code.value(Type::Pred, op!("not.pred", counted));
                }
                let count = self.code.value(Type::B32, op!("mov.b32", 0));
                for replica in 0..self.common.options.copies {
                    let own = self.code.value(Type::Pred, op!("setp.eq.u32", REPLICA, replica));
                    let adds = self.code.value(Type::Pred, op!("and.pred", own, counted));
                    let found = self.code.register(Type::B32);
                    self.code.guarded(guard.clone(), op!("barrier.red.popc.u32", found, 0, adds));
                    self.code.push(op!("selp.b32", count, found, count, own));
                }
                let answer = match () {
                    () if barrier.has("and") => op!("setp.eq.u32", result, count, 0),
                    () if barrier.has("or") => op!("setp.ne.u32", result, count, 0),
                    () => op!("mov.b32", result, count),
                };
                self.code.guarded(guard, answer);
            }
            (Form::Reshaped { looped: true, .. }, _) => _ = AT_WORK.emit(&mut self.code, guard, 1),
            _ => self.keep(barrier),
        }
    }

    /// A thread that has finished its piece can't exit, which would release those that wait for it.
    /// So it attends their barriers until all have finished.
    pub fn wait_for_the_block(&mut self) {
        if self.common.waits_between_turns() {
            let again = self.code.label();
            self.code.place(&again);
            let working = AT_WORK.emit(&mut self.code, None, 0);
            let more = self.code.value(Type::Pred, op!("setp.ne.u32", working, 0));
            self.code.guarded(when(&more), op!("bra", again));
        }
    }
}
