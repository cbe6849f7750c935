//! Which argument each of a kernel's addresses comes from.
//!
//! A root is followed only while adding a multiple of 2³² to it would change nothing but the
//! addresses that the kernel accesses, and [comparisons](Pointers::needs_true_values). One that is
//! stored, passed on, or used as a number is dropped, and what comes from it counts as any other value.
//!
//! What comes from a root need not be a pointer: a root minus a pointer from memory is a length.

use super::Layout;
use crate::{Function, Instruction, Opcode, Operand, Space};
use std::collections::{BTreeSet, HashMap};

/// A 64-bit value that may be a pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Root {
    /// By its offset in the packed parameters.
    Param(u64),
    Constant(u64),
}

/// A bit for each of a kernel's [roots](Root::all).
pub type RootSet = u64;

impl Root {
    /// The first 64 of a flat kernel, of whose constants those count that `is_address` accepts.
    pub fn all(kernel: &Function, is_address: impl Fn(u64) -> bool) -> Vec<Root> {
        let layout = Layout::of(&kernel.params);
        let found = kernel.instructions().flat_map(|i| defined(kernel, &layout, i));
        let roots: BTreeSet<Root> = found.map(|(_, root)| root).collect();
        let wanted = |root: &Root| !matches!(*root, Root::Constant(value) if !is_address(value));
        roots.into_iter().filter(wanted).take(RootSet::BITS as usize).collect()
    }

    pub fn value(self, params: &[u8]) -> u64 {
        match self {
            Root::Constant(value) => value,
            Root::Param(offset) => (params.get(offset as usize..).and_then(|at| at.first_chunk()))
                .map_or(0, |word| u64::from_le_bytes(*word)),
        }
    }
}

/// The registers that an instruction sets to a root.
fn defined<'a>(kernel: &Function, layout: &Layout, of: &'a Instruction) -> Vec<(&'a str, Root)> {
    let found = || match (of.opcode(), of.operands.as_slice()) {
        _ if !is_wide(of) => None,
        (Opcode::Mov, [Operand::Name(to), Operand::Int(value)]) => {
            Some(vec![(to.as_str(), Root::Constant(*value as u64))])
        }
        (Opcode::Ld, [to, Operand::Address { base: Some(name), offset }]) => {
            let param = kernel.params.iter().position(|param| param.name == *name)?;
            let first = layout.offsets[param].checked_add_signed(*offset)?;
            let roots = (first..).step_by(8).map(Root::Param);
            Some(to.names().into_iter().zip(roots).filter(|(name, _)| *name != "_").collect())
        }
        _ => None,
    };
    found().unwrap_or_default()
}

fn is_wide(instruction: &Instruction) -> bool {
    instruction.ty().is_some_and(|ty| ty.bits() == 64 && !ty.is_float())
}

pub struct Pointers<'a> {
    kernel: &'a Function,
    layout: Layout,
    roots: &'a [Root],
    /// The roots that could be followed everywhere.
    pub followed: RootSet,
    origins: HashMap<&'a str, RootSet>,
}

/// What an instruction does with the roots in its operands.
#[derive(Default)]
struct Effect {
    result: RootSet,
    lost: RootSet,
}

impl<'a> Pointers<'a> {
    /// Follows the `chosen` ones of a flat kernel's `roots`.
    pub fn trace(kernel: &'a Function, roots: &'a [Root], chosen: RootSet) -> Self {
        let (layout, origins) = (Layout::of(&kernel.params), HashMap::new());
        let mut pointers = Pointers { kernel, layout, roots, followed: chosen, origins };
        loop {
            while pointers.spread() {}
            let lost = pointers.check();
            if lost == 0 {
                return pointers;
            }
            pointers.followed &= !lost;
            pointers.origins.clear();
        }
    }

    /// The roots that a register, or the base of an address, comes from; 0 if from none.
    pub fn origin(&self, operand: &Operand) -> RootSet {
        operand.names().iter().filter_map(|name| self.origins.get(name)).fold(0, |a, b| a | b)
    }

    /// Whether an instruction's result could change if a multiple of 2³² were added to the followed
    /// roots. Such an instruction must be given its operands as the program has them.
    pub fn needs_true_values(&self, instruction: &Instruction) -> bool {
        let sources = instruction.operands.iter().skip(1);
        let followed = sources.filter(|operand| self.origin(operand) != 0).count();
        let equality = instruction.has("eq") || instruction.has("ne");
        match instruction.opcode() {
            Opcode::Setp => followed == 1 || followed == 2 && !equality,
            Opcode::Isspacep => followed == 1,
            _ => false,
        }
    }

    /// The registers that an instruction sets to a followed root, each with that root.
    pub fn sources_in(&self, instruction: &'a Instruction) -> Vec<(&'a str, RootSet)> {
        let bit = |root| self.roots.iter().position(|own| *own == root).map_or(0, |at| 1 << at);
        let all = defined(self.kernel, &self.layout, instruction).into_iter();
        let sets = all.map(|(name, root)| (name, bit(root) & self.followed));
        sets.filter(|(_, set)| *set != 0).collect()
    }

    fn results(&self, instruction: &'a Instruction, effect: &Effect) -> Vec<(&'a str, RootSet)> {
        let sources = self.sources_in(instruction);
        let of = |name| sources.iter().find(|own| own.0 == name).map_or(effect.result, |own| own.1);
        instruction.destinations().into_iter().map(|name| (name, of(name))).collect()
    }

    /// Whether anything new was found.
    fn spread(&mut self) -> bool {
        let mut changed = false;
        for instruction in self.kernel.instructions() {
            for (name, set) in self.results(instruction, &self.effect(instruction)) {
                if set != 0 {
                    let known = self.origins.entry(name).or_default();
                    changed |= set & !*known != 0;
                    *known |= set;
                }
            }
        }
        changed
    }

    /// Gives the roots that can't be followed.
    fn check(&self) -> RootSet {
        let mut lost = 0;
        for instruction in self.kernel.instructions() {
            let effect = self.effect(instruction);
            lost |= effect.lost;
            for (name, set) in self.results(instruction, &effect) {
                // A register must hold a pointer always, or never.
                lost |= if set == 0 { self.origins.get(name).copied().unwrap_or(0) } else { 0 };
            }
        }
        lost
    }

    fn effect(&self, instruction: &Instruction) -> Effect {
        use Opcode::*;
        let sources = &instruction.operands[usize::from(instruction.result().is_some())..];
        let sets: Vec<RootSet> = sources.iter().map(|operand| self.origin(operand)).collect();
        let all = sets.iter().fold(0, |a, b| a | b);
        if all == 0 {
            return Effect::default();
        }
        let gives = |result| Effect { result, ..Effect::default() };
        let scalar = instruction.operands.iter().all(|own| !matches!(own, Operand::Vector(_)));
        let plain = scalar && !instruction.has("cc") && !instruction.has("sat");
        let wide = plain && is_wide(instruction);
        let global = instruction.space() == Some(Space::Global);
        let equality = instruction.has("eq") || instruction.has("ne");
        match (instruction.opcode(), sets.as_slice(), sources) {
            (Mov, _, _) if wide => gives(all),
            (Cvta, _, _) if wide && global => gives(all),
            (Add, [_, 0] | [0, _], _) | (Sub, [_, 0], _) if wide => gives(all),
            (Mad, [0, 0, _], _) if plain && (wide || instruction.has("wide")) => gives(all),
            (Selp, [a, b, _], _) if wide && *a != 0 && *b != 0 => gives(all),
            (Sub | Setp, [a, b, ..], _) if wide && *a != 0 && *b != 0 => gives(0),
            (Setp, _, [_, Operand::Int(0), ..]) if equality => gives(0),
            (And, _, [_, Operand::Int(mask)]) if wide && mask >> 32 == 0 => gives(0),
            (And, _, [_, Operand::Int(mask)]) if wide && mask >> 32 == -1 => gives(all),
            (Cvt, _, _) if plain && is_narrowing(instruction) => gives(0),
            (Isspacep, _, _) => gives(0),
            _ => {
                let reaches = global || instruction.space().is_none() || instruction.opcode() == Cp;
                let is_data = |own: &&Operand| !reaches || !matches!(own, Operand::Address { .. });
                let lost = sources.iter().filter(is_data).fold(0, |a, b| a | self.origin(b));
                Effect { lost, ..Effect::default() }
            }
        }
    }
}

fn is_narrowing(conversion: &Instruction) -> bool {
    conversion.types().all(|ty| !ty.is_float()) && conversion.ty().is_some_and(|ty| ty.bits() <= 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of the parameters `a` and `b` can be followed through this code.
    fn followed(code: &str) -> RootSet {
        let module = crate::parse(&format!(
            ".version 8.0 .target sm_75 .address_size 64
            .entry k(.param .u64 a, .param .u64 b) {{
                .reg .b64 %a, %b, %c; .reg .b32 %r; .reg .pred %p;
                ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; {code}
            }}"
        ));
        let kernel = module.as_ref().unwrap().function("k").unwrap();
        Pointers::trace(kernel, &Root::all(kernel, |_| false), 0b11).followed
    }

    #[test]
    fn a_pointer_is_followed_until_its_value_matters() {
        for (code, expected) in [
            ("add.s64 %c, %a, 8; ld.global.u32 %r, [%c]; st.u32 [%b+4], %r;", 0b11),
            ("l: add.s64 %a, %a, 4; setp.lt.u64 %p, %a, %b; @%p bra l;", 0b11),
            ("sub.s64 %c, %a, %b; st.global.u64 [%a], %c;", 0b11),
            ("and.b64 %c, %a, 15; st.global.u64 [%b], %c; setp.eq.s64 %p, %b, 0;", 0b11),
            ("add.s64 %c, %a, 8; st.global.u64 [%b], %c;", 0b10),
            ("shr.u64 %c, %b, 3;", 0b01),
            ("mov.b64 {%r, _}, %b;", 0b01),
            ("ld.global.u64 %c, [%a]; setp.eq.s64 %p, %c, %b;", 0b01),
            ("ld.global.u64 %a, [%a];", 0b10),
            ("shr.u64 %c, %b, 3; setp.lt.u64 %p, %a, %b;", 0),
        ] {
            assert_eq!(followed(code), expected, "{code}");
        }
    }
}
