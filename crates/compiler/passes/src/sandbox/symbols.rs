//! The addresses that a sandboxed program sees for shared and local memory.
//!
//! A *generic* address is one that can point to any kind of memory. Its upper half, the *window*,
//! says to which. The sandbox makes up its own windows and its own local addresses, so that a
//! flipped bit has the same effect on every device. [`access`](super::access) turns them into the
//! device's real addresses at each use.

use super::state::{FRAME, SHARED};
use super::{Emitter, Param};
use crate::specials::grid_barrier_in_arena;
use warpguard_ir::{
    Address, Base, Flow, Instruction, Opcode, Operand, Qualifier, Refusal, Reg, Space,
};
use warpguard_ir::{Special, ToOperand, Type, Var, at, op};

/// The upper halves of generic addresses. They differ in more than two bits, so that a flip of one
/// or two can't turn one into the other.
pub const SHARED_WINDOW: u32 = 0x7E00;
pub const LOCAL_WINDOW: u32 = 0x7E0F;
/// The local address of the stack's first byte.
pub const STACK_START: u32 = 0x00F0_0000;

impl Emitter<'_> {
    /// The space and the 32-bit address of a shared or local variable, plus `offset`.
    fn variable_address(&mut self, var: Var, offset: i64) -> Option<(Space, Reg)> {
        let (space, base, start) = match self.frame.offsets.get(&var) {
            Some(start) => (Space::Local, FRAME, STACK_START + start),
            None => (Space::Shared, SHARED, *self.plan.shared.offsets.get(&var)?),
        };
        Some((space, self.code.compute(op!(Add.U32, base, start.wrapping_add(offset as u32)))))
    }

    /// The generic form of a shared or local address.
    fn generic(&mut self, space: Space, address: Reg) -> Reg {
        let window = if space == Space::Shared { SHARED_WINDOW } else { LOCAL_WINDOW };
        let wide = self.code.compute(op!(Cvt.U64.U32, address));
        self.code.compute(op!(Or.B64, wide, u64::from(window) << 32))
    }

    /// Replaces variables, and the special registers that the sandbox changes, by their values.
    pub(super) fn resolve_symbols(&mut self, instruction: &mut Instruction) -> Result<(), Refusal> {
        if instruction.effects().flow == Flow::Call {
            return Ok(());
        }
        for index in 0..instruction.operands.len() {
            if let Some(resolved) = self.resolve(instruction, &instruction.operands[index])? {
                instruction.operands[index] = resolved;
            }
        }
        Ok(())
    }

    /// Returns the operand to use in place of this one, if it must change.
    fn resolve(
        &mut self,
        instruction: &Instruction,
        operand: &Operand,
    ) -> Result<Option<Operand>, Refusal> {
        let is_wide = instruction.ty().is_some_and(|ty| ty.bits() == 64);
        let takes_address = matches!(instruction.opcode, Opcode::Mov | Opcode::Cvta);
        Ok(match *operand {
            Operand::Address(_) if instruction.space() == Some(Space::Param) => None,
            Operand::Address(Address { base: Base::Variable(var), offset }) => {
                self.variable_address(var, offset).map(|(space, address)| {
                    let is_generic = instruction.space().is_none();
                    at(if is_generic { self.generic(space, address) } else { address }, 0)
                        .to_operand()
                })
            }
            Operand::Variable(var, offset) => match self.variable_address(var, offset) {
                Some((_, address)) if is_wide => {
                    Some(self.code.compute(op!(Cvt.U64.U32, address)).to_operand())
                }
                None if takes_address && var.space == Space::Param => {
                    return Err(Refusal::of(
                        instruction,
                        "takes the address of a call's parameter",
                    ));
                }
                found => found.map(|(_, address)| address.to_operand()),
            },
            Operand::Special(Special::DynamicSmemSize) => {
                Some(self.parameter(Param::DynamicShared, Type::B32).to_operand())
            }
            Operand::Special(special) => grid_barrier_in_arena(special),
            _ => None,
        })
    }

    /// Emits a `cvta` or an `isspacep` for the sandbox's generic addresses.
    pub(super) fn convert_address(&mut self, instruction: Instruction) -> Result<(), Refusal> {
        let ([result, address], Some(space)) =
            (instruction.operands.as_slice(), instruction.space())
        else {
            return Err(Refusal::of(&instruction, "is malformed"));
        };
        let replacement = if instruction.opcode == Opcode::Isspacep {
            let window = self.code.compute(op!(Shr.U64, address, 32));
            match space {
                Space::Shared => op!(Setp.Eq.U64, result, window, SHARED_WINDOW),
                Space::Local => op!(Setp.Eq.U64, result, window, LOCAL_WINDOW),
                Space::Global => {
                    let other = self.code.compute(op!(Setp.Ne.U64, window, SHARED_WINDOW));
                    op!(Setp.Ne.And.U64, result, window, LOCAL_WINDOW, other)
                }
                _ => {
                    return Err(Refusal::of(
                        &instruction,
                        "asks where parameters lie, and they have moved",
                    ));
                }
            }
        } else if instruction.ty() != Some(Type::U64) {
            return Err(Refusal::of(&instruction, "uses 32-bit generic addresses"));
        } else if space == Space::Global {
            op!(Mov.B64, result, address)
        } else if instruction.has(Qualifier::To) {
            op!(And.B64, result, address, u32::MAX)
        } else {
            let narrow = self.code.compute(op!(Cvt.U32.U64, address));
            op!(Mov.B64, result, self.generic(space, narrow))
        };
        self.code.push_if(instruction.predicate, replacement);
        Ok(())
    }
}
