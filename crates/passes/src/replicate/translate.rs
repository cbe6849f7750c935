//! Sends each access to the replica's mirror.
//!
//! An argument that only ever serves as an address is moved once, where it is loaded, and its
//! accesses cost nothing more; a comparison gets it moved back. Any other address is translated at each access, so pointers in
//! memory stay the program's own. Where inputs are shared, each address is, if it lies in an output.

use super::abi::{self, Assignment};
use super::rewriter::{OFFSET, Rewriter};
use crate::build::{op, unless, when};
use warpguard_device::layout::{BASE, PROGRAM_END, STRAYED};
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Guard, Instruction, Opcode, Operand, Space, Type};

/// An address that may lie in global memory.
#[derive(Debug, Clone, Copy)]
pub struct Access {
    pub operand: usize,
    pub generic: bool,
    pub writes: bool,
}

/// An instruction has one at most.
pub fn accesses(instruction: &Instruction) -> Option<Access> {
    let is_address = |operand: &Operand| matches!(operand, Operand::Address { .. });
    let operand = instruction.operands.iter().rposition(is_address)?;
    let space = match instruction.opcode() {
        Opcode::Cp => Some(Space::Global),
        Opcode::Ldmatrix | Opcode::Stmatrix => return None,
        _ => instruction.space(),
    };
    let writes = matches!(instruction.opcode(), Opcode::St | Opcode::Atom | Opcode::Red);
    matches!(space, None | Some(Space::Global)).then_some(Access {
        operand,
        generic: space.is_none(),
        writes,
    })
}

/// Whether a generic access names its variable. In a prepared module, that is shared or local.
pub(crate) fn names_a_variable(instruction: &Instruction, names: &Declarations) -> bool {
    let base = instruction.address().and_then(|(base, _)| base);
    instruction.space().is_none() && base.is_some_and(|name| names.register(name).is_none())
}

impl Rewriter<'_, '_> {
    pub fn translate(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(access) = accesses(instruction) else { return };
        // Where replicas share a block, a register has already taken a shared variable's place.
        if names_a_variable(original, &self.names) && instruction.address() == original.address() {
            return;
        }
        let origin =
            self.pointers().map_or(0, |own| own.origin(&original.operands[access.operand]));
        let Operand::Address { base, offset } = instruction.operands[access.operand].clone() else {
            return;
        };
        let base = base.unwrap_or_else(|| self.code.value(Type::B64, op!("mov.b64", 0)));
        if let Some(outputs) = self.common.options.outputs {
            let address = self.code.value(Type::B64, op!("add.s64", base, offset));
            let outside = self.is_outside(&address, outputs);
            let moved = self.code.value(Type::B64, op!("add.s64", address, OFFSET));
            if access.writes {
                let guard = instruction.guard.take();
                instruction.guard = self.confine(outside, guard);
            } else {
                self.code.push(op!("selp.b64", moved, address, moved, outside));
            }
            instruction.operands[access.operand] = Operand::address(moved, 0);
        } else if origin == 0 {
            let moved = self.move_address(&base, access.generic);
            instruction.operands[access.operand] = Operand::address(moved, offset);
        }
    }

    fn move_address(&mut self, address: &str, generic: bool) -> String {
        let in_arena = if self.common.traits.addresses_parameters {
            // Hardware counts a parameter's generic address as global.
            let above = self.code.value(Type::B64, op!("sub.s64", address, BASE));
            self.code.value(Type::Pred, op!("setp.lt.u64", above, PROGRAM_END - BASE))
        } else if generic {
            self.code.value(Type::Pred, op!("isspacep.global", address))
        } else {
            return self.code.value(Type::B64, op!("add.s64", address, OFFSET));
        };
        let offset = self.code.value(Type::B64, op!("selp.b64", OFFSET, 0, in_arena));
        self.code.value(Type::B64, op!("add.s64", address, offset))
    }

    /// Whether an address lies in none of the outputs. The argument that it came from can't tell: the
    /// end of one buffer is the start of the next.
    fn is_outside(&mut self, address: &str, outputs: u32) -> String {
        let code = &mut self.code;
        let outside = code.value(Type::Pred, op!("mov.pred", 1));
        for bounds in (0..outputs).map(|own| Assignment::SIZE as u64 + 16 * u64::from(own)) {
            let [start, size] =
                [bounds, bounds + 8].map(|offset| abi::load(code, Type::B64, offset));
            let within = code.value(Type::B64, op!("sub.s64", address, start));
            code.push(op!("setp.ge.and.u64", outside, within, size, outside));
        }
        outside
    }

    /// Keeps a store within the outputs, since a stray one could hit the inputs that all replicas
    /// share. Gives the guard under which it may be made.
    fn confine(&mut self, outside: String, guard: Option<Guard>) -> Option<Guard> {
        let code = &mut self.code;
        let (mut strays, mut skipped) = (outside.clone(), outside.clone());
        if let Some(Guard { predicate, negated }) = guard {
            let other = code.value(Type::Pred, op!("not.pred", predicate));
            let (made, left_out) = if negated { (other, predicate) } else { (predicate, other) };
            strays = code.value(Type::Pred, op!("and.pred", outside, made));
            skipped = code.value(Type::Pred, op!("or.pred", outside, left_out));
        }
        let flag = code.value(Type::B64, op!("add.s64", OFFSET, STRAYED));
        code.guarded(when(&strays), op!("st.global.u32", Operand::address(flag, 0), 1));
        unless(&skipped)
    }

    /// Gives a comparison the values that the program has, and not the moved ones.
    pub fn move_back(&mut self, instruction: &mut Instruction, original: &Instruction) {
        let Some(pointers) = self.pointers().filter(|all| all.needs_true_values(original)) else {
            return;
        };
        // Fault IDs count the instructions that have a line, and the comparison stands for these.
        let line = std::mem::take(&mut self.code.line);
        for operand in instruction.operands.iter_mut().skip(1) {
            if pointers.origin(operand) != 0 {
                let value = self.code.value(Type::B64, op!("sub.s64", *operand, OFFSET));
                *operand = Operand::Name(value);
            }
        }
        self.code.line = line;
    }

    /// Moves the roots that an instruction has just loaded.
    pub fn move_roots(&mut self, original: &Instruction) {
        let Some(pointers) = self.pointers() else { return };
        for (name, _) in pointers.sources_in(original) {
            self.code.guarded(original.guard.clone(), op!("add.s64", name, name, OFFSET));
        }
    }
}
