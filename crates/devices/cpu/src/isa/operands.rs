//! Reads and writes an instruction's operands.

use super::{Decoder, Result};
use crate::compile::Symbol;
use crate::exec::vector::TruthTable;
use crate::machine::PARAM_START;
use crate::program::{Class, Slot};
use warpguard_ptx::{Operand, Space, Type};

const ELEMENTS: [&str; 4] = ["x", "y", "z", "w"];

impl Decoder<'_> {
    /// A register's slot and type; `None` if `name` isn't a declared register. The elements of a
    /// vector, and the halves of a `.b128`, are separate registers.
    pub(super) fn register(&mut self, name: &str) -> Result<Option<(Slot, Type)>> {
        let Some(variable) = self.declarations.get(name).filter(|v| v.space == Space::Reg) else {
            return Ok(None);
        };
        let (ty, count) = match variable.ty {
            Type::B128 => (Type::B64, 2),
            ty => (ty, variable.vector as usize),
        };
        let known = match name.split_once('.') {
            Some((_, element)) => count > 1 && ELEMENTS.iter().take(count).any(|e| *e == element),
            None => count == 1,
        };
        if !known || !variable.dims.is_empty() {
            return Err(format!("the register `{name}` can't be used so"));
        }
        Ok(Some((self.named(name, Class::of(ty)), ty)))
    }

    /// The virtual register with this name, which is created at its first use.
    pub(super) fn named(&mut self, name: &str, class: Class) -> Slot {
        self.registers.get(name).copied().unwrap_or_else(|| {
            let slot = self.temporary(class);
            self.registers.insert(name.into(), slot);
            slot
        })
    }

    pub(super) fn predicate(&mut self, name: &str) -> Result<Slot> {
        match self.register(name)? {
            Some((slot, Type::Pred)) => Ok(slot),
            _ => Err(format!("`{name}` isn't a predicate")),
        }
    }

    /// The variable of that name, unless a register hides it.
    pub(super) fn symbol(&self, name: &str) -> Option<Symbol> {
        let local = self.symbols.functions[self.function].variables.get(name);
        let symbol = local.or_else(|| self.symbols.variables.get(name));
        symbol.copied().filter(|_| self.declarations.register(name).is_none())
    }

    pub(super) fn is_kernel(&self) -> bool {
        self.symbols.functions[self.function].source.is_kernel
    }

    /// The local address of the running function's frame.
    pub(super) fn frame(&self) -> Slot {
        if self.is_kernel() { Slot::ZERO } else { Slot::FRAME }
    }

    /// Operand `index` as a value of `ty`.
    pub(super) fn input(&mut self, index: usize, ty: Type) -> Result<Slot> {
        let operand = self.operand(index)?;
        self.value(operand, ty)
    }

    /// The operands that follow the result, all of one type.
    pub(super) fn inputs<const N: usize>(&mut self, ty: Type) -> Result<[Slot; N]> {
        let mut slots = [Slot::ZERO; N];
        for (slot, index) in slots.iter_mut().zip(1..) {
            *slot = self.input(index, ty)?;
        }
        Ok(slots)
    }

    /// As [`inputs`](Self::inputs), with narrow integers extended to 32 bits.
    pub(super) fn extended_inputs<const N: usize>(&mut self, ty: Type) -> Result<[Slot; N]> {
        Ok(self.inputs(ty)?.map(|slot| self.resize(slot, ty, Class::of(ty))))
    }

    /// Reads an operand as a value of `ty`. The slot has the class of `ty`.
    pub(super) fn value(&mut self, operand: &Operand, ty: Type) -> Result<Slot> {
        let class = Class::of(ty);
        let bits = match (operand, ty) {
            (Operand::Name(name), _) => return self.value_of_name(name, 0, ty),
            (Operand::Offset(name, offset), _) => return self.value_of_name(name, *offset, ty),
            (Operand::Not(name), Type::Pred) => {
                let slot = self.predicate(name)?;
                return Ok(self.combine([slot, slot], TruthTable::of(|a, _| !a)));
            }
            (Operand::Int(value), Type::Pred) => (*value != 0).into(),
            (Operand::Int(value), _) if !ty.is_float() || *value == 0 => *value as u64,
            // `ptxas` keeps the bits of a `0f` literal, even in an `.f64`.
            (Operand::F32(bits), Type::F32 | Type::B32 | Type::F64) => (*bits).into(),
            (Operand::F64(bits), Type::F64 | Type::B64) => *bits,
            (Operand::F64(bits), Type::F32) => (f64::from_bits(*bits) as f32).to_bits().into(),
            _ => return Err(format!("`{operand}` isn't supported as a `.{}`", ty.name())),
        };
        Ok(self.constant(class, bits))
    }

    fn value_of_name(&mut self, name: &str, offset: i64, ty: Type) -> Result<Slot> {
        let class = Class::of(ty);
        let mismatch = || format!("`{name}` can't be read as a `.{}`", ty.name());
        if let Some(symbol) = self.symbol(name) {
            let (base, address) = match symbol {
                _ if class == Class::Pred => return Err(mismatch()),
                Symbol::Shared(address) => (Slot::ZERO, address),
                Symbol::KernelParam(offset) => (Slot::ZERO, PARAM_START + offset),
                Symbol::Frame { offset, .. } => (self.frame(), offset),
            };
            let address = self.constant(class, i64::from(address).wrapping_add(offset) as u64);
            if base == Slot::ZERO {
                return Ok(address);
            }
            let base = self.resize(base, Type::U32, class);
            return Ok(self.sum([base, address]));
        }
        let slot = match self.register(name)? {
            Some((slot, _)) => slot,
            None => self.special(name)?,
        };
        let slot = match (slot.class(), class) {
            (Class::Wide, Class::Word) => self.resize(slot, Type::B64, class),
            (found, _) if found == class => slot,
            _ => return Err(mismatch()),
        };
        match offset {
            0 => Ok(slot),
            _ if class == Class::Pred || ty.is_float() => Err(mismatch()),
            _ => {
                let offset = self.constant(class, offset as u64);
                Ok(self.sum([slot, offset]))
            }
        }
    }

    /// Writes the first operand.
    pub(super) fn finish(&mut self, ty: Type, value: Slot) -> Result {
        let operand = self.operand(0)?;
        self.assign(operand, ty, value)
    }

    /// Writes a value of `ty`, extended if the register is wider.
    pub(super) fn assign(&mut self, operand: &Operand, ty: Type, value: Slot) -> Result {
        let mismatch = || format!("`{operand}` can't take a `.{}`", ty.name());
        let name = operand.as_name().ok_or_else(mismatch)?;
        if name == "_" {
            return Ok(());
        }
        let (register, register_type) = self.register(name)?.ok_or_else(mismatch)?;
        let wider = register_type.bits() > ty.bits();
        let value = if wider { self.resize(value, ty, register.class()) } else { value };
        if value.class() != register.class() {
            return Err(mismatch());
        }
        self.copy_to(register, value);
        Ok(())
    }

    /// The first operand, as the two sides of `a|b`.
    pub(super) fn results(&mut self) -> Result<(Operand, Option<Operand>)> {
        Ok(match self.operand(0)? {
            Operand::Pair(first, second) => ((**first).clone(), Some((**second).clone())),
            single => (single.clone(), None),
        })
    }

    /// The parts of an operand that is a vector of `count` elements.
    pub(super) fn elements(&mut self, index: usize, count: usize) -> Result<Vec<Operand>> {
        match self.operand(index)? {
            Operand::Vector(parts) if parts.len() == count => Ok(parts.clone()),
            operand if count == 1 => Ok(vec![operand.clone()]),
            Operand::Name(name) if name == "_" => Ok(vec![Operand::Name(name.clone()); count]),
            Operand::Name(name) if count <= ELEMENTS.len() => {
                Ok(ELEMENTS[..count].iter().map(|e| Operand::Name(format!("{name}.{e}"))).collect())
            }
            operand => Err(format!("`{operand}` doesn't have {count} elements")),
        }
    }

    /// Takes the type and any `.vN`, and gives the elements' type and number.
    pub(super) fn vector_type(&mut self, allowed: &[Type]) -> Result<(Type, usize)> {
        if self.flag("b128") {
            return Ok((Type::B64, 2));
        }
        let count = self.optional(&["v2", "v4", "v8"]).map_or(1, |_| self.instruction.vector());
        Ok((self.ty(allowed)?, count as usize))
    }
}
