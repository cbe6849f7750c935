//! Checks each access to memory, so that a corrupted address can't fault the device.
//!
//! An access must be aligned, and lie in the program's part of the arena, of shared memory or of
//! the stack. One that fails sets [`BAD`], which suppresses it and all later accesses until the
//! thread can stop. The check also turns the [address that the program sees](super::symbols) into
//! the device's *real* one.

use super::state::*;
use super::symbols::{LOCAL_WINDOW, SHARED_WINDOW, STACK_START};
use super::{CheckedAccess, Config, Emitter, ReplicaRole};
use warpguard_device::layout;
use warpguard_ir::{Access, AccessKind, Address, Base, Instruction, Modifier, Predicate};
use warpguard_ir::{Qualifier, Refusal, Reg, Space, ToOperand, Type, at, op};

/// Where an address points.
pub struct Located {
    /// The device's own form of the address.
    pub real: Reg,
    /// Whether it lies in no memory of the program.
    outside: Reg,
    outside_arena: Reg,
}

impl Emitter<'_> {
    /// Emits the checks of an instruction's accesses. Returns the instruction with the device's addresses,
    /// and with a predicate that lets it run only if all checks so far have passed.
    pub(super) fn check_accesses(
        &mut self,
        mut instruction: Instruction,
        original: &Instruction,
    ) -> Result<Instruction, Refusal> {
        match instruction.effects().accesses().next() {
            None => return Ok(instruction),
            Some(access @ Access { space: Some(Space::Param), address, .. }) => {
                if let Base::Variable(_) = address.base {
                    return self.check_parameter(&instruction, access).map(|()| instruction);
                }
            }
            Some(_) => {}
        }
        simplify(&mut instruction);
        let (effects, predicate) = (instruction.effects(), instruction.predicate);
        let addresses: Vec<Reg> = effects.accesses().map(|access| self.effective(access)).collect();
        for extension in self.extensions {
            extension.before_checks(self, original, predicate, &addresses)?;
        }
        self.note_line(original.origin);
        let mut stores = Vec::new();
        for (access, address) in effects.accesses().zip(addresses) {
            let bytes = access.bytes.ok_or_else(|| Refusal::of(original, "has no size"))?;
            let Located { mut real, outside_arena, .. } =
                self.check_access(&instruction, access, address, bytes);
            if access.may_be_global {
                let writes = access.writes();
                for extension in self.extensions {
                    let checked = CheckedAccess {
                        address,
                        real_address: real,
                        bytes,
                        writes,
                        predicate,
                        outside_arena,
                    };
                    real = extension.before_global_access(self, &checked).unwrap_or(real);
                }
                if writes && self.config.isolation.is_none() {
                    stores.push((address, access.space.is_none().then_some(outside_arena)));
                }
            }
            instruction.operands[access.operand] = at(real, 0).to_operand();
        }
        let is_made = self.unless_bad(predicate);
        for (address, outside_arena) in stores {
            self.mark_store(original, address, is_made, outside_arena);
        }
        // An instruction that waits for other lanes is never reached after a failed check.
        if effects.wait.is_none() {
            self.suppress_if_bad(&mut instruction, is_made);
        }
        Ok(instruction)
    }

    /// Sets [`BAD`] if the access is made, and is misaligned or outside the program's memory.
    fn check_access(
        &mut self,
        instruction: &Instruction,
        access: Access,
        address: Reg,
        bytes: u32,
    ) -> Located {
        let located = self.locate(access, address);
        let is_wide = address.bits() == 64;
        let low = if is_wide { self.code.compute(op!(Cvt.U32.U64, address)) } else { address };
        let low = self.code.compute(op!(And.B32, low, bytes - 1));
        let mut is_wrong = self.code.compute(op!(Setp.Ne.Or.U32, low, 0, located.outside));
        if instruction.has(Qualifier::Async) && access.kind == AccessKind::Read {
            is_wrong = self.check_partial_copy(instruction, is_wrong, bytes);
        }
        self.code.push_if(instruction.predicate, op!(Or.Pred, BAD, BAD, is_wrong));
        located
    }

    /// Makes the instruction run only where `is_made` holds. Its results are cleared first. They
    /// are then written on every path, so `ptxas` need not keep their old values.
    fn suppress_if_bad(&mut self, instruction: &mut Instruction, is_made: Predicate) {
        let read = instruction.reads();
        for result in instruction.writes().into_iter().filter(|result| !read.contains(result)) {
            self.code.clear_if(instruction.predicate, result);
        }
        instruction.predicate = Some(is_made);
    }

    /// Checks an access that names its parameter, at compile time. No fault can change such an
    /// address, but hand-written PTX may reach past the parameter.
    fn check_parameter(&self, instruction: &Instruction, access: Access) -> Result<(), Refusal> {
        let fits = || {
            let size = self.body.parameter_sizes.get(&access.address.to_operand().variable()?)?;
            Some(u64::try_from(access.address.offset).ok()? + u64::from(access.bytes?) <= *size)
        };
        match fits() {
            Some(true) => Ok(()),
            _ => Err(Refusal::of(instruction, "reaches outside its parameter")),
        }
    }

    /// Returns the whole address in one register. Hardware ignores the upper half of shared and local ones.
    fn effective(&mut self, access: Access) -> Reg {
        let Address { base, offset } = access.address;
        let is_narrow = matches!(access.space, Some(Space::Shared | Space::Local));
        let (bits, offset) = if is_narrow { (32, i64::from(offset as i32)) } else { (64, offset) };
        let base = match base {
            Base::Zero => return self.code.compute(op!(Mov[Type::untyped(bits)], offset)),
            Base::Reg(base) if base.bits() == bits => base,
            Base::Reg(base) => {
                self.code.compute(op!(Cvt[Type::unsigned(bits)][Type::unsigned(base.bits())], base))
            }
            Base::Variable(var) => self.code.compute(op!(Mov[Type::untyped(bits)], var)),
        };
        // An extension may change the address for this one access, so then it can't be the program's register.
        if offset == 0 && !self.extensions.iter().any(|extension| extension.changes_addresses(self))
        {
            return base;
        }
        self.code.compute(op!(Add[Type::signed(bits)], base, offset))
    }

    fn locate(&mut self, access: Access, address: Reg) -> Located {
        let (real, outside) = match access.space {
            // Hardware has no atomics on local memory.
            None => {
                let may_be_local = access.kind != AccessKind::Update;
                return self.locate_generic(address, may_be_local, access.writes());
            }
            Some(Space::Shared) => (address, self.outside_shared(address)),
            Some(Space::Local) => self.local_address(address),
            Some(_) => (address, self.outside_arena(address, access.writes())),
        };
        Located { real, outside, outside_arena: outside }
    }

    /// Returns whether an address lies outside the program's memory, in all the mirrors that the
    /// thread may reach. Sizes are multiples of any access's alignment, so the first byte decides.
    fn outside_arena(&mut self, address: Reg, writes: bool) -> Reg {
        let Config { mirrors, role, .. } = *self.config;
        let mut offset = self.code.compute(op!(Sub.S64, address, ARENA_START));
        if role == ReplicaRole::Contained && (writes || mirrors == 1) {
            offset = self.code.compute(op!(Sub.S64, offset, MIRROR));
        } else {
            // Subtracting too much wraps round, so the minimum is the offset within the mirror.
            for _ in 1..mirrors {
                let lower = self.code.compute(op!(Sub.S64, offset, layout::mirror(1)));
                offset = self.code.compute(op!(Min.U64, offset, lower));
            }
        }
        self.code.compute(op!(Setp.Ge.U64, offset, ARENA_SIZE))
    }

    fn outside_shared(&mut self, address: Reg) -> Reg {
        let offset = self.code.compute(op!(Sub.U32, address, SHARED));
        self.code.compute(op!(Setp.Ge.U32, offset, SHARED_SIZE))
    }

    /// Returns the device's form of a local address, and whether it lies outside the open frames.
    fn local_address(&mut self, address: Reg) -> (Reg, Reg) {
        let offset = self.code.compute(op!(Sub.U32, address, STACK_START));
        let outside = self.code.compute(op!(Setp.Ge.U32, offset, TOP));
        let offset = self.code.compute(op!(Cvt.U64.U32, offset));
        (self.code.compute(op!(Add.U64, STACK, offset)), outside)
    }

    /// Locates a generic address, which may point to global, shared or local memory.
    pub(super) fn locate_generic(
        &mut self,
        address: Reg,
        may_be_local: bool,
        writes: bool,
    ) -> Located {
        let outside_arena = self.outside_arena(address, writes);
        let mut located = Located { real: address, outside: outside_arena, outside_arena };
        let low = self.code.compute(op!(Cvt.U32.U64, address));
        let window = self.code.compute(op!(Shr.U64, address, 32));
        let mut others = Vec::new();
        if !self.plan.shared.offsets.is_empty() {
            let outside = self.outside_shared(low);
            let wide = self.code.compute(op!(Cvt.U64.U32, low));
            others.push((SHARED_WINDOW, self.code.compute(op!(Cvta.Shared.U64, wide)), outside));
        }
        if self.plan.stack > 0 && may_be_local {
            let (real, outside) = self.local_address(low);
            others.push((LOCAL_WINDOW, self.code.compute(op!(Cvta.Local.U64, real)), outside));
        }
        for (space_window, real, outside) in others {
            let elsewhere = self.code.compute(op!(Setp.Ne.Or.U64, window, space_window, outside));
            located.real = self.code.compute(op!(Selp.B64, located.real, real, elsewhere));
            located.outside = self.code.compute(op!(And.Pred, located.outside, elsewhere));
        }
        located
    }

    /// `cp.async` may be told to read fewer bytes, or none; then its source need not be valid.
    fn check_partial_copy(&mut self, copy: &Instruction, wrong: Reg, bytes: u32) -> Reg {
        let Some(amount) = copy.operands.get(3) else { return wrong };
        if amount.register().is_some_and(|reg| reg.ty == Type::Pred) {
            let reads = self.code.compute(op!(Not.Pred, amount));
            return self.code.compute(op!(And.Pred, wrong, reads));
        }
        let wrong = self.code.compute(op!(Setp.Ne.And.U32, amount, 0, wrong));
        self.code.compute(op!(Setp.Gt.Or.U32, amount, bytes, wrong))
    }
}

/// Drops a cache policy, which a fault could make invalid and which changes no result. A parameter that is
/// reached through a register has been copied to the frame, so such an access becomes a local one.
fn simplify(instruction: &mut Instruction) {
    if instruction.has(Qualifier::CacheHint) {
        instruction.remove(Qualifier::CacheHint);
        let needed = instruction.effects().accesses().count() + 1;
        instruction.operands.truncate((instruction.operands.len() - 1).max(needed));
    }
    for modifier in &mut instruction.modifiers {
        if modifier.space() == Some(Space::Param) {
            *modifier = Modifier::Space(Space::Local);
        }
    }
}
