//! Finds which kernel argument each address comes from.
//!
//! A *root* is a 64-bit kernel argument or constant that may be a pointer. The analysis *follows* a
//! root from its load, through moves and address arithmetic, to the accesses that use it.
//! Replication can then add a mirror's offset once, to the root, and protection can tell which
//! buffers a kernel writes.
//!
//! That offset is a multiple of 2³². So a root is followed only if adding such a number to it would
//! change nothing but the addresses that the kernel accesses, and
//! [comparisons](Pointers::needs_true_values). A root that is stored, passed to a function or used
//! as a number is *lost*, and what comes from it counts as any other value.
//!
//! What comes from a root need not be a pointer: a root minus a pointer from memory is a length.

use crate::{Address, Base, Function, Instruction, Opcode, Operand, Qualifier, Reg, Space};
use std::collections::{BTreeSet, HashMap};
use warpguard_ptx::analysis::Layout;

/// A 64-bit kernel argument or constant that may be a pointer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Root {
    /// The word at this offset in the packed parameters.
    Param(u64),
    /// A literal in the code, such as the address of a module variable.
    Constant(u64),
}

/// A bit for each of a kernel's [roots](Root::all).
pub type RootSet = u64;

impl Root {
    /// The first 64 roots of a kernel. A constant counts only if `is_address` accepts it.
    pub fn all(kernel: &Function, is_address: impl Fn(u64) -> bool) -> Vec<Root> {
        let layout = Layout::of(&kernel.params);
        let found = kernel
            .instructions()
            .flat_map(|instruction| loaded_roots(kernel, &layout, instruction));
        let roots: BTreeSet<Root> = found.map(|(_, root)| root).collect();
        let wanted = |root: &Root| !matches!(*root, Root::Constant(value) if !is_address(value));
        roots.into_iter().filter(wanted).take(RootSet::BITS as usize).collect()
    }

    /// The root's value in a launch with these parameters.
    pub fn value(self, params: &[u8]) -> u64 {
        match self {
            Root::Constant(value) => value,
            Root::Param(offset) => (params.get(offset as usize..).and_then(|at| at.first_chunk()))
                .map_or(0, |word| u64::from_le_bytes(*word)),
        }
    }
}

/// The registers that an instruction sets to a root.
fn loaded_roots(kernel: &Function, layout: &Layout, instruction: &Instruction) -> Vec<(Reg, Root)> {
    let found = || match (instruction.opcode, instruction.operands.as_slice()) {
        _ if !is_wide(instruction) => None,
        (Opcode::Mov, [Operand::Reg(to), Operand::Int(value)]) => {
            Some(vec![(*to, Root::Constant(*value as u64))])
        }
        (Opcode::Ld, [to, Operand::Address(Address { base: Base::Variable(var), offset })]) => {
            let index = kernel.params.iter().position(|param| param.var == *var)?;
            let first = layout.offsets[index].checked_add_signed(*offset)?;
            let loaded = to.elements().iter().zip((first..).step_by(8).map(Root::Param));
            Some(loaded.filter_map(|(to, root)| Some((to.register()?, root))).collect())
        }
        _ => None,
    };
    found().unwrap_or_default()
}

fn is_wide(instruction: &Instruction) -> bool {
    instruction.ty().is_some_and(|ty| ty.bits() == 64 && !ty.is_float())
}

/// The result of the analysis: the roots that each register of a kernel comes from.
pub struct Pointers<'a> {
    kernel: &'a Function,
    layout: Layout,
    roots: &'a [Root],
    /// The roots that could be followed everywhere.
    pub followed: RootSet,
    roots_by_register: HashMap<Reg, RootSet>,
}

/// What an instruction does with the roots in its operands.
#[derive(Default)]
struct Propagation {
    /// The roots that its result comes from.
    result: RootSet,
    /// The roots that it uses in a way that can't be followed.
    lost: RootSet,
}

impl<'a> Pointers<'a> {
    /// Follows the `chosen` ones of a kernel's `roots`.
    pub fn trace(kernel: &'a Function, roots: &'a [Root], chosen: RootSet) -> Self {
        let (layout, roots_by_register) = (Layout::of(&kernel.params), HashMap::new());
        let mut pointers = Pointers { kernel, layout, roots, followed: chosen, roots_by_register };
        // Losing one root can lose others, such as one that is compared with it. So start again
        // until none is lost.
        loop {
            while pointers.spread() {}
            let lost = pointers.lost_roots();
            if lost == 0 {
                return pointers;
            }
            pointers.followed &= !lost;
            pointers.roots_by_register.clear();
        }
    }

    /// The roots that a register, or the base of an address, comes from; 0 if from none.
    pub fn roots_of(&self, operand: &Operand) -> RootSet {
        operand
            .registers()
            .iter()
            .filter_map(|reg| self.roots_by_register.get(reg))
            .fold(0, |a, b| a | b)
    }

    /// Whether an instruction's result could change if a multiple of 2³² were added to the followed
    /// roots. Such an instruction must be given its operands as the program has them.
    pub fn needs_true_values(&self, instruction: &Instruction) -> bool {
        let sources = instruction.operands.iter().skip(1);
        let followed = sources.filter(|operand| self.roots_of(operand) != 0).count();
        let equality = instruction.has_any(&[Qualifier::Eq, Qualifier::Ne]);
        match instruction.opcode {
            Opcode::Setp => followed == 1 || followed == 2 && !equality,
            Opcode::Isspacep => followed == 1,
            _ => false,
        }
    }

    /// The registers that an instruction sets to a followed root, each with that root.
    pub fn roots_loaded_by(&self, instruction: &Instruction) -> Vec<(Reg, RootSet)> {
        let bit = |root| self.roots.iter().position(|known| *known == root).map_or(0, |at| 1 << at);
        let all = loaded_roots(self.kernel, &self.layout, instruction).into_iter();
        let sets = all.map(|(reg, root)| (reg, bit(root) & self.followed));
        sets.filter(|(_, set)| *set != 0).collect()
    }

    fn results(&self, instruction: &Instruction, propagation: &Propagation) -> Vec<(Reg, RootSet)> {
        let sources = self.roots_loaded_by(instruction);
        let roots_of = |reg| {
            let loaded = sources.iter().find(|(target, _)| *target == reg);
            loaded.map_or(propagation.result, |(_, roots)| *roots)
        };
        instruction.writes().into_iter().map(|reg| (reg, roots_of(reg))).collect()
    }

    /// Passes roots on from operands to results once, and returns whether a register gained any.
    fn spread(&mut self) -> bool {
        let mut changed = false;
        for instruction in self.kernel.instructions() {
            for (reg, set) in self.results(instruction, &self.propagate(instruction)) {
                if set != 0 {
                    let known = self.roots_by_register.entry(reg).or_default();
                    changed |= set & !*known != 0;
                    *known |= set;
                }
            }
        }
        changed
    }

    /// Returns the roots that can't be followed.
    fn lost_roots(&self) -> RootSet {
        let mut lost = 0;
        for instruction in self.kernel.instructions() {
            let propagation = self.propagate(instruction);
            lost |= propagation.lost;
            for (reg, set) in self.results(instruction, &propagation) {
                // A register must hold a pointer always, or never.
                lost |= if set == 0 {
                    self.roots_by_register.get(&reg).copied().unwrap_or(0)
                } else {
                    0
                };
            }
        }
        lost
    }

    fn propagate(&self, instruction: &Instruction) -> Propagation {
        use Opcode::*;
        let sources = instruction.inputs();
        let sets: Vec<RootSet> = sources.iter().map(|operand| self.roots_of(operand)).collect();
        let all = sets.iter().fold(0, |a, b| a | b);
        if all == 0 {
            return Propagation::default();
        }
        let gives = |result| Propagation { result, ..Propagation::default() };
        let scalar =
            instruction.operands.iter().all(|operand| !matches!(operand, Operand::Vector(_)));
        let plain = scalar && !instruction.has_any(&[Qualifier::Cc, Qualifier::Sat]);
        let wide = plain && is_wide(instruction);
        let global = instruction.space() == Some(Space::Global);
        let equality = instruction.has_any(&[Qualifier::Eq, Qualifier::Ne]);
        match (instruction.opcode, sets.as_slice(), sources) {
            (Mov, _, _) if wide => gives(all),
            (Cvta, _, _) if wide && global => gives(all),
            (Add, [_, 0] | [0, _], _) | (Sub, [_, 0], _) if wide => gives(all),
            (Mad, [0, 0, _], _) if plain && (wide || instruction.has(Qualifier::Wide)) => {
                gives(all)
            }
            (Selp, [a, b, _], _) if wide && *a != 0 && *b != 0 => gives(all),
            // The offset cancels out of a difference, and a comparison can be given the true
            // values.
            (Sub | Setp, [a, b, ..], _) if wide && *a != 0 && *b != 0 => gives(0),
            (Setp, _, [_, Operand::Int(0), ..]) if equality => gives(0),
            // The offset changes only the upper half, which a mask may drop or keep as a whole.
            (And, _, [_, Operand::Int(mask)]) if wide && mask >> 32 == 0 => gives(0),
            (And, _, [_, Operand::Int(mask)]) if wide && mask >> 32 == -1 => gives(all),
            (Cvt, _, _) if plain && is_narrowing(instruction) => gives(0),
            (Isspacep, _, _) => gives(0),
            _ => {
                let first_source = instruction.operands.len() - sources.len();
                let address = instruction.global_access().map(|access| access.operand);
                let data = (first_source..).zip(&sets).filter(|(index, _)| Some(*index) != address);
                let lost = data.fold(0, |lost, (_, roots)| lost | roots);
                Propagation { lost, ..Propagation::default() }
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
        let module = warpguard_ptx::parse(&format!(
            ".version 8.0 .target sm_75 .address_size 64
            .entry k(.param .u64 a, .param .u64 b) {{
                .reg .b64 %a, %b, %c; .reg .b32 %r; .reg .pred %p;
                ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; {code}
            }}"
        ));
        let kernel = &crate::lower(&module.unwrap(), "k").unwrap().functions[0];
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
