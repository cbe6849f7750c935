//! Sends each access to the replica's mirror.
//!
//! An argument that only ever serves as an address is moved once, where it is loaded, and its
//! accesses cost nothing more; a comparison gets it moved back. Any other address is translated at each access, so pointers in
//! memory stay the program's own. Where inputs are shared, each address is, if it lies in an output.

use super::abi::{self, ReplicaParams};
use super::rewriter::{OFFSET, Rewriter};
use warpguard_device::layout::{BASE, PROGRAM_END, STRAY_STORE_FLAG};
use warpguard_ir::{Address, Base, Instruction, Operand, Predicate, Reg, ToOperand, Type};
use warpguard_ir::{at, op, unless, when};

impl Rewriter<'_, '_> {
    /// Moves the instruction's access to global memory into the mirror, unless its pointer is moved already.
    pub fn translate(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(access) = instruction.global_access() else { return };
        let Address { base, offset } = access.address;
        let base = match base {
            // All variables that are left are shared or local.
            Base::Variable(_) => return,
            Base::Reg(base) => base,
            Base::Zero => self.code.compute(op!(Mov.B64, 0)),
        };
        let address = &original.operands[access.operand];
        let is_moved = self.pointers().is_some_and(|pointers| pointers.origin(address) != 0);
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

    fn move_address(&mut self, address: Reg, generic: bool) -> Reg {
        let in_arena = if self.context.traits.addresses_parameters {
            // Hardware counts a parameter's generic address as global.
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

    /// Whether an address lies in none of the outputs. The argument that it came from can't tell: the
    /// end of one buffer is the start of the next.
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

    /// Keeps a store within the outputs, since a stray one could hit the inputs that all replicas
    /// share. Returns the predicate under which it may be made.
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

    /// Gives a comparison the values that the program has, and not the moved ones.
    pub fn move_back(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(pointers) =
            self.pointers().filter(|pointers| pointers.needs_true_values(original))
        else {
            return;
        };
        // These subtractions are no fault sites. Stored fault IDs count only the comparison.
        let origin = std::mem::take(&mut self.code.origin);
        for operand in instruction.operands.iter_mut().skip(1) {
            if pointers.origin(operand) != 0 {
                let value = self.code.compute(op!(Sub.S64, *operand, OFFSET));
                *operand = Operand::Reg(value);
            }
        }
        self.code.origin = origin;
    }

    /// Moves the roots that an instruction has just loaded.
    pub fn move_roots(&mut self, original: &Instruction) {
        let Some(pointers) = self.pointers() else { return };
        for (root, _) in pointers.sources_in(original) {
            self.code.push_if(original.predicate, op!(Add.S64, root, root, OFFSET));
        }
    }
}
