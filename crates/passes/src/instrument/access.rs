//! Checks each access to memory.

use super::abi::Order;
use super::emitter::{Emitter, state::*};
use super::symbols::{LOCAL_WINDOW, SHARED_WINDOW, STACK_START};
use super::{Group, Mode, Options, Standing, sites::Value};
use crate::Refusal;
use crate::build::{condition, op};
use warpguard_device::layout;
use warpguard_ptx::{Guard, Instruction, Opcode, Operand, Space, Type};

/// One address of an instruction.
struct Access {
    operand: usize,
    space: Option<Space>,
    bytes: u32,
    writes: bool,
}

pub struct Located {
    pub real: String,
    /// Predicates: the address is in no memory of the program; it is not in the arena.
    outside: String,
    not_global: String,
}

/// The accesses of an instruction; `None` if it has an address that we don't understand.
fn accesses(instruction: &Instruction) -> Option<Vec<Access>> {
    use Opcode::*;
    let addresses = instruction.operands.iter().enumerate();
    let mut operands = addresses.filter(|(_, operand)| matches!(operand, Operand::Address { .. }));
    let Some((operand, _)) = operands.next() else { return Some(Vec::new()) };
    let (space, opcode) = (instruction.space(), instruction.opcode());
    let mut all = match (opcode, instruction.operands.get(2)) {
        (Ld | Ldu | St | Atom | Red, _) => {
            let bytes = instruction.ty()?.bytes() * instruction.vector();
            vec![Access { operand, space, bytes, writes: !matches!(opcode, Ld | Ldu) }]
        }
        (Ldmatrix | Stmatrix, _) => {
            vec![Access { operand, space: Some(space?), bytes: 16, writes: false }]
        }
        (Cp, Some(&Operand::Int(bytes @ (4 | 8 | 16)))) => {
            let access = |operand, space| Access {
                operand,
                space: Some(space),
                bytes: bytes as u32,
                writes: false,
            };
            vec![access(operand, Space::Shared), access(operands.next()?.0, Space::Global)]
        }
        _ => return None,
    };
    // A parameter that is reached through a register has been copied to the frame.
    all.iter_mut()
        .filter(|a| a.space == Some(Space::Param))
        .for_each(|a| a.space = Some(Space::Local));
    operands.next().is_none().then_some(all)
}

impl Emitter<'_, '_> {
    /// Emits the checks, and gives the instruction with real addresses, to run only if they passed.
    pub fn check_access(
        &mut self,
        mut instruction: Instruction,
        original: &Instruction,
    ) -> Result<Instruction, Refusal> {
        let is_param = instruction.space() == Some(Space::Param);
        let base = instruction.address().and_then(|(base, _)| base);
        if is_param && base.is_some_and(|name| self.names.register(name).is_none()) {
            return self.check_parameter(&instruction).map(|()| instruction);
        }
        let accesses = accesses(&instruction)
            .ok_or_else(|| Refusal::of(original, "can't be guarded against faults"))?;
        if accesses.is_empty() {
            return Ok(instruction);
        }
        simplify(&mut instruction);
        let guard = instruction.guard.clone();
        let addresses: Vec<Value> = accesses
            .iter()
            .map(|a| self.effective(&instruction.operands[a.operand], a.space))
            .collect();
        if let Some(sites) =
            self.sites.filter(|s| s.group == Group::Address && original.line != 0 && !is_param)
        {
            let admitted: Vec<_> =
                addresses.iter().filter(|(_, width)| sites.admits(*width)).cloned().collect();
            self.hook(original, &guard, &admitted)?;
        }
        self.note_line(original.line);
        let mut marks = Vec::new();
        for (access, (address, width)) in accesses.iter().zip(&addresses) {
            let mut located = self.locate(access, address, &instruction);
            let low = if *width == 64 {
                self.code.value(Type::B32, op!("cvt.u32.u64", address))
            } else {
                address.clone()
            };
            let low = self.code.value(Type::B32, op!("and.b32", low, access.bytes - 1));
            let mut wrong =
                self.code.value(Type::Pred, op!("setp.ne.or.u32", low, 0, located.outside));
            if instruction.opcode() == Opcode::Cp && access.space == Some(Space::Global) {
                wrong = self.check_partial_copy(&instruction, &wrong, access.bytes);
            }
            self.code.guarded(guard.clone(), op!("or.pred", BAD, BAD, wrong));
            let (global, mode) =
                (matches!(access.space, None | Some(Space::Global)), self.shared.options.mode);
            if global && mode != Mode::Whole {
                let made = self.is_made(&guard, &located.not_global);
                if mode == Mode::Survey {
                    self.note_access(address, access.bytes, access.writes, &made);
                } else {
                    let both = [address.as_str(), &located.real];
                    located.real = self.keep_private(both, access.bytes, access.writes, &made);
                }
            }
            instruction.operands[access.operand] = Operand::address(located.real, 0);
            if access.writes && global && mode != Mode::Jobs {
                marks.push((address, access.space.is_none().then_some(located.not_global)));
            }
        }
        let good = self.while_good(&guard);
        for (address, not_global) in marks {
            self.mark_store(original, address, good.clone(), not_global);
        }
        // The others check `BAD` before they wait.
        if !matches!(instruction.opcode(), Opcode::Ldmatrix | Opcode::Stmatrix) {
            // A result that is always written doesn't have to be kept alive up to here.
            let sources = instruction.sources();
            for name in
                instruction.destinations().into_iter().filter(|name| !sources.contains(name))
            {
                self.clear(&guard, name);
            }
            instruction.guard = good;
        }
        Ok(instruction)
    }

    /// Whether an access that has been checked is made, and to global memory.
    fn is_made(&mut self, guard: &Option<Guard>, not_global: &str) -> String {
        let made = self.code.value(Type::Pred, op!("or.pred", BAD, not_global));
        self.code.push(op!("not.pred", made, made));
        if let Some(guard) = guard {
            self.code.push(op!("and.pred", made, made, condition(guard)));
        }
        made
    }

    /// A parameter's own name can't be corrupted, but hand-written PTX may reach past it.
    fn check_parameter(&self, instruction: &Instruction) -> Result<(), Refusal> {
        let fits = || {
            let (name, offset) = instruction.address()?;
            let bytes = u64::from(instruction.ty()?.bytes() * instruction.vector());
            Some(u64::try_from(offset).ok()? + bytes <= self.names.get(name?)?.size())
        };
        if fits() == Some(true) {
            Ok(())
        } else {
            Err(Refusal::of(instruction, "reaches outside its parameter"))
        }
    }

    /// The address in a register. Hardware ignores the upper half of shared and local ones.
    fn effective(&mut self, operand: &Operand, space: Option<Space>) -> Value {
        let Operand::Address { base, offset } = operand else {
            unreachable!("found as an address")
        };
        let bits = if matches!(space, Some(Space::Shared | Space::Local)) { 32 } else { 64 };
        let ty = if bits == 32 { Type::B32 } else { Type::B64 };
        let offset = if bits == 32 { i64::from(*offset as i32) } else { *offset };
        let Some(base) = base else {
            return (self.code.value(ty, op!(format!("mov.b{bits}"), offset)), bits);
        };
        let own =
            self.names.register(base).or_else(|| self.code.type_of(base)).map_or(bits, Type::bits);
        let base = if own == bits {
            base.clone()
        } else {
            self.code.value(ty, op!(format!("cvt.u{bits}.u{own}"), base))
        };
        // A hook may change the address for this one access, so then it can't be the program's register.
        if offset == 0 && self.sites.is_none_or(|sites| sites.group != Group::Address) {
            return (base, bits);
        }
        (self.code.value(ty, op!(format!("add.s{bits}"), base, offset)), bits)
    }

    fn locate(&mut self, access: &Access, address: &str, instruction: &Instruction) -> Located {
        let (real, outside) = match access.space {
            None => {
                return self.locate_generic(
                    address,
                    !matches!(instruction.opcode(), Opcode::Atom | Opcode::Red),
                    access.writes,
                );
            }
            Some(Space::Shared) => (address.to_owned(), self.shared_offset(address).1),
            Some(Space::Local) => self.local_address(address),
            Some(_) => (address.to_owned(), self.outside_arena(address, access.writes)),
        };
        Located { real, not_global: outside.clone(), outside }
    }

    /// Sizes are multiples of any access's alignment, so the first byte decides.
    fn outside_arena(&mut self, address: &str, writes: bool) -> String {
        let Options { mirrors, standing, .. } = *self.shared.options;
        let mut offset =
            self.code.value(Type::B64, op!("sub.s64", address, Order::Low.register(Type::B64)));
        if standing == Standing::Contained && (writes || mirrors == 1) {
            offset = self.code.value(Type::B64, op!("sub.s64", offset, MIRROR));
        } else {
            for _ in 1..mirrors {
                let lower = self.code.value(Type::B64, op!("sub.s64", offset, layout::mirror(1)));
                offset = self.code.value(Type::B64, op!("min.u64", offset, lower));
            }
        }
        self.code.value(Type::Pred, op!("setp.ge.u64", offset, Order::Size.register(Type::B64)))
    }

    fn shared_offset(&mut self, address: &str) -> (String, String) {
        let offset = self.code.value(Type::B32, op!("sub.u32", address, SHARED));
        let outside = self
            .code
            .value(Type::Pred, op!("setp.ge.u32", offset, Order::Shared.register(Type::B32)));
        (offset, outside)
    }

    fn local_address(&mut self, address: &str) -> (String, String) {
        let offset = self.code.value(Type::B32, op!("sub.u32", address, STACK_START));
        let outside = self.code.value(Type::Pred, op!("setp.ge.u32", offset, TOP));
        let offset = self.code.value(Type::B64, op!("cvt.u64.u32", offset));
        (self.code.value(Type::B64, op!("add.u64", STACK, offset)), outside)
    }

    pub fn locate_generic(&mut self, address: &str, local_allowed: bool, writes: bool) -> Located {
        let not_global = self.outside_arena(address, writes);
        let mut located =
            Located { real: address.to_owned(), outside: not_global.clone(), not_global };
        let low = self.code.value(Type::B32, op!("cvt.u32.u64", address));
        let window = self.code.value(Type::B64, op!("shr.u64", address, 32));
        let mut others = Vec::new();
        if !self.plan.shared.offsets.is_empty() {
            let outside = self.shared_offset(&low).1;
            let wide = self.code.value(Type::B64, op!("cvt.u64.u32", low));
            others.push((
                SHARED_WINDOW,
                self.code.value(Type::B64, op!("cvta.shared.u64", wide)),
                outside,
            ));
        }
        if self.plan.stack > 0 && local_allowed {
            let (real, outside) = self.local_address(&low);
            others.push((
                LOCAL_WINDOW,
                self.code.value(Type::B64, op!("cvta.local.u64", real)),
                outside,
            ));
        }
        for (own, real, outside) in others {
            let elsewhere =
                self.code.value(Type::Pred, op!("setp.ne.or.u64", window, own, outside));
            located.real =
                self.code.value(Type::B64, op!("selp.b64", located.real, real, elsewhere));
            located.outside =
                self.code.value(Type::Pred, op!("and.pred", located.outside, elsewhere));
        }
        located
    }

    /// `cp.async` may be told to read fewer bytes, or none; then its source need not be valid.
    fn check_partial_copy(&mut self, copy: &Instruction, wrong: &str, bytes: u32) -> String {
        let Some(amount) = copy.operands.get(3) else { return wrong.to_owned() };
        if amount.names().first().and_then(|name| self.names.register(name)) == Some(Type::Pred) {
            let reads = self.code.value(Type::Pred, op!("not.pred", amount));
            return self.code.value(Type::Pred, op!("and.pred", wrong, reads));
        }
        let wrong = self.code.value(Type::Pred, op!("setp.ne.and.u32", amount, 0, wrong));
        self.code.value(Type::Pred, op!("setp.gt.or.u32", amount, bytes, wrong))
    }
}

/// Drops what a fault could make untrue or unsafe, and what has no effect on results.
fn simplify(instruction: &mut Instruction) {
    if instruction.has("L2::cache_hint") {
        instruction.modifiers.retain(|modifier| modifier != "L2::cache_hint");
        let needed = if instruction.opcode() == Opcode::Cp { 3 } else { 2 };
        instruction.operands.truncate((instruction.operands.len() - 1).max(needed));
    }
    for modifier in
        instruction.modifiers.iter_mut().filter(|modifier| modifier.starts_with("param"))
    {
        *modifier = "local".to_owned();
    }
}
