//! The type of the data that a store writes.
//!
//! A copy to the host is only bytes. To compare them as numbers we need their type, and a wrong
//! guess would hide errors (as floats, the integers -1 and -2 are both NaN). So this answers only
//! where all the evidence agrees.

use crate::{AccessKind, Flow, Function, Instruction, Opcode, Operand, Qualifier, Reg, Type};
use std::collections::{HashMap, HashSet};

/// Answers questions about the stores and atomics of one function.
pub struct StoredTypes<'a> {
    /// The instructions that write each register.
    definitions: HashMap<Reg, Vec<&'a Instruction>>,
}

impl<'a> StoredTypes<'a> {
    pub fn of(function: &'a Function) -> Self {
        let mut definitions = HashMap::<_, Vec<_>>::new();
        for instruction in function.instructions() {
            for reg in instruction.writes() {
                definitions.entry(reg).or_default().push(instruction);
            }
        }
        StoredTypes { definitions }
    }

    /// The scalar type of each element that `store` writes, where it is clear. Integers are given as signed.
    pub fn elements(&self, store: &Instruction) -> Vec<Option<Type>> {
        let Some(ty) = store.ty() else { return Vec::new() };
        let agreed = |value| {
            let types = self.possible_types(store, ty, value);
            types.first().copied()?.filter(|_| types.iter().all(|other| *other == types[0]))
        };
        stored_values(store).iter().map(agreed).collect()
    }

    /// For each element, whether it may be bits that were loaded and passed on without any arithmetic.
    /// Such a copy has the type of its registers, whatever the type of the data is.
    pub fn copied(&self, store: &Instruction) -> Vec<bool> {
        let passes_on = !is_atomic(store) || store.has_any(&[Qualifier::Exch, Qualifier::Cas]);
        stored_values(store).iter().map(|value| passes_on && self.may_be_loaded(value)).collect()
    }

    fn may_be_loaded(&self, value: &Operand) -> bool {
        let (mut seen, mut pending) = (HashSet::new(), value.leaves());
        while let Some(leaf) = pending.pop() {
            if matches!(leaf, Operand::Int(_) | Operand::F32(_) | Operand::F64(_)) {
                continue;
            }
            let defined = leaf.register().and_then(|reg| self.definitions.get_key_value(&reg));
            let Some((reg, definitions)) = defined else { return true };
            for definition in if seen.insert(reg) { &definitions[..] } else { &[] } {
                let effects = definition.effects();
                let is_scalar_load =
                    effects.accesses().next().is_some() && !effects.shares_with_lanes;
                if is_scalar_load || effects.flow == Flow::Call {
                    return true;
                }
                pending.extend(passed_on(definition).iter().flat_map(Operand::leaves));
            }
        }
        false
    }

    /// The types that one stored value may have. `None` among them stands for any type.
    fn possible_types(&self, store: &Instruction, ty: Type, value: &Operand) -> Vec<Option<Type>> {
        let computed = self.computed_types(value);
        if ty.is_float() || is_atomic(store) && !ty.is_bits() {
            // A vector of floats may carry the bits of an integer field, or pairs of halves.
            let is_other = |from: &Type| !from.is_float() || from.bits() != scalar(ty).bits();
            let carries_other = ty.is_float() && computed.iter().flatten().any(is_other);
            return vec![Some(scalar(ty)).filter(|_| !carries_other)];
        }
        let as_stored = |computed: Type| match computed.is_float() {
            true => (computed.bits() <= ty.bits()).then_some(computed),
            // An integer takes its width from the store.
            false => (8..=64).contains(&ty.bits()).then(|| Type::signed(ty.bits())),
        };
        computed.into_iter().map(|computed| computed.and_then(as_stored)).collect()
    }

    /// The type of each computation that `value` may come from, or `None` for one that tells nothing.
    /// Zero is a value of every type, and so is left out.
    fn computed_types(&self, value: &Operand) -> Vec<Option<Type>> {
        let (mut types, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![value]);
        while let Some(operand) = pending.pop() {
            let definitions = match operand {
                Operand::Vector(elements) => {
                    pending.extend(elements);
                    continue;
                }
                Operand::Reg(reg) if !seen.insert(*reg) => continue,
                Operand::Reg(reg) if self.definitions.contains_key(reg) => &self.definitions[reg],
                Operand::Int(0) => continue,
                other => {
                    types.push(match other {
                        Operand::F32(_) => Some(Type::F32),
                        Operand::F64(_) => Some(Type::F64),
                        _ => None,
                    });
                    continue;
                }
            };
            for definition in definitions {
                let is_load = definition.effects().accesses().any(|a| a.kind == AccessKind::Read);
                match (definition.ty(), passed_on(definition)) {
                    (Some(ty), _) if ty.is_float() => types.push(Some(scalar(ty))),
                    // Compilers copy floats with integer loads, and mask their bits with logic.
                    (ty, []) => types.push(ty.filter(|ty| !ty.is_bits() && !is_load)),
                    (_, inputs) => pending.extend(inputs),
                }
            }
        }
        types
    }
}

fn is_atomic(store: &Instruction) -> bool {
    store.effects().accesses().any(|access| access.kind == AccessKind::Update)
}

/// The operands whose bits may become the instruction's result unchanged.
fn passed_on(instruction: &Instruction) -> &[Operand] {
    let count = match instruction.opcode {
        Opcode::Mov | Opcode::Shfl => 1,
        Opcode::Selp => 2,
        _ => 0,
    };
    instruction.operands.get(1..=count).unwrap_or_default()
}

/// The operand of each element that a store writes.
fn stored_values(store: &Instruction) -> &[Operand] {
    let access = store.effects().accesses().next();
    match access.and_then(|access| store.operands.get(access.operand + 1)) {
        Some(Operand::Vector(elements)) if store.vector() > 1 => elements,
        other => other.map_or(&[], std::slice::from_ref),
    }
}

fn scalar(ty: Type) -> Type {
    match ty {
        Type::F16x2 => Type::F16,
        Type::BF16x2 => Type::BF16,
        Type::F32x2 | Type::TF32 => Type::F32,
        Type::U32 => Type::S32,
        Type::U64 => Type::S64,
        other => other,
    }
}
