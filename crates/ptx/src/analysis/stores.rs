//! The type of the data that a store writes.
//!
//! A copy to the host is only bytes. To compare them as numbers we need their type, and a wrong
//! guess would hide errors (as floats, the integers -1 and -2 are both NaN). So this answers only
//! where all the evidence agrees.

use crate::{Function, Instruction, Opcode, Operand, Type};
use std::collections::{BTreeSet, HashMap};

type Definitions<'a> = HashMap<&'a str, Vec<&'a Instruction>>;

/// Answers for the stores and atomics of one flat function.
pub struct StoredTypes<'a> {
    definitions: Definitions<'a>,
}

impl<'a> StoredTypes<'a> {
    pub fn of(function: &'a Function) -> Self {
        let mut definitions = Definitions::new();
        for instruction in function.instructions() {
            for name in instruction.destinations() {
                definitions.entry(name).or_default().push(instruction);
            }
        }
        StoredTypes { definitions }
    }

    /// The scalar type of each element that `store` writes. Integers are given as signed.
    pub fn elements(&self, store: &Instruction) -> Vec<Option<Type>> {
        let Some(ty) = store.ty() else { return Vec::new() };
        let agreed = |element| {
            let types = evidence_of(store, ty, element, &self.definitions);
            types.first().copied()?.filter(|_| types.iter().all(|other| *other == types[0]))
        };
        stored_values(store).iter().map(agreed).collect()
    }

    /// For each element, whether it may be bits that were loaded and passed on without any arithmetic.
    /// Such a copy has the type of its registers, whatever that of the data is.
    pub fn copied(&self, store: &Instruction) -> Vec<bool> {
        let passes_on = store.opcode() == Opcode::St || store.has("exch") || store.has("cas");
        stored_values(store).iter().map(|value| passes_on && self.may_be_loaded(value)).collect()
    }

    fn may_be_loaded(&self, value: &Operand) -> bool {
        let (mut seen, mut pending) = (BTreeSet::new(), value.names());
        while let Some(name) = pending.pop() {
            let Some(definitions) = self.definitions.get(name) else { return true };
            for definition in definitions.iter().filter(|_| !seen.contains(name)) {
                let sources = match definition.opcode() {
                    Opcode::Ld | Opcode::Ldu | Opcode::Atom | Opcode::Call => return true,
                    Opcode::Mov | Opcode::Shfl => 1,
                    Opcode::Selp => 2,
                    _ => 0,
                };
                pending.extend(
                    definition.operands.iter().skip(1).take(sources).flat_map(Operand::names),
                );
            }
            seen.insert(name);
        }
        false
    }
}

/// The operand of each element that a store writes.
fn stored_values(store: &Instruction) -> &[Operand] {
    let mut operands =
        store.operands.iter().skip_while(|own| !matches!(own, Operand::Address { .. }));
    match operands.nth(1) {
        Some(Operand::Vector(parts)) if store.vector() > 1 => parts,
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

/// The types that one store speaks for; `None` among them if it might be of any.
fn evidence_of(
    store: &Instruction,
    ty: Type,
    value: &Operand,
    definitions: &Definitions,
) -> Vec<Option<Type>> {
    let computed = computed_types(value, definitions);
    if ty.is_float() || store.opcode() != Opcode::St && !ty.is_bits() {
        // A vector of floats may carry the bits of an integer field.
        let integer = ty.is_float()
            && computed.iter().any(|from| matches!(from, Source::Computed(own) if !own.is_float()));
        return vec![Some(scalar(ty)).filter(|_| !integer)];
    }
    let fit = |source: Source| match source {
        Source::Computed(found) if found.is_float() => (found.bits() <= ty.bits()).then_some(found),
        // An integer takes its width from the store.
        Source::Computed(_) => Type::from_name(&format!("s{}", ty.bits())),
        Source::Unknown => None,
    };
    computed.into_iter().map(fit).collect()
}

enum Source {
    Computed(Type),
    Unknown,
}

/// Where `value` may come from. Zero is a value of every type, and so says nothing.
fn computed_types(value: &Operand, definitions: &Definitions) -> Vec<Source> {
    let (mut sources, mut seen, mut pending) = (Vec::new(), BTreeSet::new(), vec![value]);
    while let Some(operand) = pending.pop() {
        let name = match operand {
            Operand::Vector(parts) => {
                pending.extend(parts);
                continue;
            }
            Operand::Name(name) if definitions.contains_key(name.as_str()) => name.as_str(),
            other => {
                sources.extend(match other {
                    Operand::Int(0) => None,
                    Operand::F32(_) => Some(Source::Computed(Type::F32)),
                    Operand::F64(_) => Some(Source::Computed(Type::F64)),
                    _ => Some(Source::Unknown),
                });
                continue;
            }
        };
        for definition in definitions.get(name).filter(|_| seen.insert(name)).into_iter().flatten()
        {
            match (definition.opcode(), definition.ty()) {
                (_, Some(ty)) if ty.is_float() => sources.push(Source::Computed(scalar(ty))),
                (Opcode::Mov | Opcode::Shfl, _) => pending.extend(definition.operands.get(1)),
                (Opcode::Selp, _) => pending.extend(definition.operands.iter().skip(1).take(2)),
                // Compilers copy floats with integer loads, and mask their bits with logic.
                (Opcode::Ld | Opcode::Ldu, _) => sources.push(Source::Unknown),
                (_, ty) => sources
                    .push(ty.filter(|ty| !ty.is_bits()).map_or(Source::Unknown, Source::Computed)),
            }
        }
    }
    sources
}
