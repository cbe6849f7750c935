//! Sends each access to global memory to the replica's mirror.
//!
//! A mirror lies [`OFFSET`] bytes above the arena, so an address is *moved* there by adding that
//! offset. There are three ways to do so:
//!
//! - A *root* is a kernel argument or constant that may be a pointer. If the
//!   [analysis](warpguard_ir::analysis::Pointers) shows that a root only serves to make addresses,
//!   the offset is added once, where the root is loaded. Its accesses then cost nothing more. Only
//!   a comparison may need the offset subtracted again.
//! - Any other address, such as a pointer that is loaded from memory, is moved at each access. The
//!   kernel's registers keep the unmoved value, so the pointers that it stores are the same in all
//!   mirrors.
//! - If the replicas share their inputs, the mirrors hold only the *outputs*, the buffers that the
//!   kernel writes. Each address is then tested at its access, and moved only if it lies in one.

use super::abi::{self, ReplicaParams};
use super::rewriter::{OFFSET, Rewriter};
use warpguard_device::layout::{BASE, PROGRAM_END, STRAY_STORE_FLAG};
use warpguard_ir::{Address, Base, Instruction, Operand, Origin, Predicate, Reg, ToOperand, Type};
use warpguard_ir::{at, op, unless, when};

impl Rewriter<'_, '_> {
    /// Moves the instruction's access to global memory into the mirror, unless its address comes
    /// from a root that has been moved. `original` is the instruction as the pointer analysis saw
    /// it, before any rewriting.
    pub fn translate(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(access) = instruction.global_access() else { return };
        let Address { base, offset } = access.address;
        let base = match base {
            // `prepare` has replaced global variables by addresses, so this one is shared or local.
            Base::Variable(_) => return,
            Base::Reg(base) => base,
            Base::Zero => self.code.compute(op!(Mov.B64, 0)),
        };
        let address = &original.operands[access.operand];
        let is_moved = self.pointers().is_some_and(|pointers| pointers.roots_of(address) != 0);
        if let Some(outputs) = self.context.options.outputs {
            let address = self.code.compute(op!(Add.S64, base, offset));
            let outside = self.is_outside(address, outputs);
            let moved = self.code.compute(op!(Add.S64, address, OFFSET));
            if access.writes() {
                instruction.predicate = Some(self.confine(outside, instruction.predicate));
            } else {
                self.code.push(op!(Selp.B64, moved, address, moved, outside));
            }
            instruction.operands[access.operand] = at(moved, 0).to_operand();
        } else if !is_moved {
            let moved = self.move_address(base, access.space.is_none());
            instruction.operands[access.operand] = at(moved, offset).to_operand();
        }
    }

    /// Returns the address in the mirror. A `generic` address may also point to shared or local
    /// memory, and then stays as it is.
    fn move_address(&mut self, address: Reg, generic: bool) -> Reg {
        let in_arena = if self.context.traits.addresses_parameters {
            // `isspacep` counts a parameter's generic address as global, so test the range instead.
            let above = self.code.compute(op!(Sub.S64, address, BASE));
            self.code.compute(op!(Setp.Lt.U64, above, PROGRAM_END - BASE))
        } else if generic {
            self.code.compute(op!(Isspacep.Global, address))
        } else {
            return self.code.compute(op!(Add.S64, address, OFFSET));
        };
        let offset = self.code.compute(op!(Selp.B64, OFFSET, 0, in_arena));
        self.code.compute(op!(Add.S64, address, offset))
    }

    /// Returns whether an address lies in none of the outputs. This is tested at run time, since a
    /// root doesn't tell the buffer: a pointer to the end of one is also the start of the next.
    fn is_outside(&mut self, address: Reg, outputs: u32) -> Reg {
        let code = &mut self.code;
        let outside = code.compute(op!(Mov.Pred, 1));
        for bounds in (0..outputs).map(|output| ReplicaParams::SIZE as u64 + 16 * u64::from(output))
        {
            let [start, size] =
                [bounds, bounds + 8].map(|offset| abi::load(code, Type::B64, offset));
            let within = code.compute(op!(Sub.S64, address, start));
            code.push(op!(Setp.Ge.And.U64, outside, within, size, outside));
        }
        outside
    }

    /// Suppresses a store that is `outside` the outputs, since it could hit the inputs that all
    /// replicas share, and sets a flag for the host. Returns the predicate under which the store is
    /// made.
    fn confine(&mut self, outside: Reg, predicate: Option<Predicate>) -> Predicate {
        let code = &mut self.code;
        let (mut strays, mut skipped) = (outside, outside);
        if let Some(Predicate { reg, negated }) = predicate {
            let other = code.compute(op!(Not.Pred, reg));
            let (made, left_out) = if negated { (other, reg) } else { (reg, other) };
            strays = code.compute(op!(And.Pred, outside, made));
            skipped = code.compute(op!(Or.Pred, outside, left_out));
        }
        let flag = code.compute(op!(Add.S64, OFFSET, STRAY_STORE_FLAG));
        code.push_if(when(strays), op!(St.Global.U32, at(flag, 0), 1));
        unless(skipped)
    }

    /// Subtracts the offset from the moved operands of a comparison, if it could change the result.
    pub fn move_back(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(pointers) =
            self.pointers().filter(|pointers| pointers.needs_true_values(original))
        else {
            return;
        };
        // The subtractions are marked as added code, so that they are no fault sites. Stored fault
        // IDs count only the comparison.
        let saved_origin = std::mem::replace(&mut self.code.origin, Origin::Added);
        for operand in instruction.operands.iter_mut().skip(1) {
            if pointers.roots_of(operand) != 0 {
                let value = self.code.compute(op!(Sub.S64, *operand, OFFSET));
                *operand = Operand::Reg(value);
            }
        }
        self.code.origin = saved_origin;
    }

    /// Adds the offset to each followed root that the instruction has just loaded.
    pub fn move_roots(&mut self, original: &Instruction) {
        let Some(pointers) = self.pointers() else { return };
        for (root, _) in pointers.roots_loaded_by(original) {
            self.code.push_if(original.predicate, op!(Add.S64, root, root, OFFSET));
        }
    }
}
