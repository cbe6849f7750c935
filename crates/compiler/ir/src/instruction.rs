//! One instruction: its mnemonic, its operands, and where it came from.

use crate::{Access, FunctionId, Label, Modifier, Opcode, Operand, Qualifier, Reg};
use crate::{Space, Special, ToOperand, Type};
use std::fmt::Write;
use std::sync::Arc;
use warpguard_ptx::SourceLine;

#[derive(Debug, Clone, PartialEq)]
pub struct Instruction {
    /// The instruction runs only in threads for which this holds.
    pub predicate: Option<Predicate>,
    pub opcode: Opcode,
    /// The opcode as written, if it is [`Opcode::Unknown`].
    pub unknown_opcode: Option<Arc<str>>,
    /// In their written order, on which fault IDs and the hashes in plans depend.
    pub modifiers: Vec<Modifier>,
    pub operands: Vec<Operand>,
    pub origin: Origin,
    /// If a pass has written out an instruction that loads, and this one delivers a result of it:
    /// the original's mnemonic. A fault then counts as one in that load.
    pub stands_for: Option<Arc<str>>,
}

/// Whose code an instruction or a function is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Origin {
    /// The program's own, or code that does the work of the program's. Faults can hit it.
    Program {
        /// The line of the PTX text, from 1.
        line: u32,
        /// The line of the source file that it was compiled from, if the PTX says so.
        source: Option<SourceLine>,
    },
    /// A pass has added it for its own purposes. No fault hits it.
    #[default]
    Added,
}

impl Origin {
    /// The syntax tree gives line 0 to code that was not parsed from the program's text.
    pub fn from_ptx(line: u32, source: Option<SourceLine>) -> Origin {
        if line == 0 { Origin::Added } else { Origin::Program { line, source } }
    }

    pub fn line(self) -> Option<u32> {
        match self {
            Origin::Program { line, .. } => Some(line),
            Origin::Added => None,
        }
    }

    pub fn source(self) -> Option<SourceLine> {
        match self {
            Origin::Program { source, .. } => source,
            Origin::Added => None,
        }
    }

    pub fn is_program(self) -> bool {
        self != Origin::Added
    }
}

/// `@p` or `@!p` in front of an instruction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Predicate {
    pub reg: Reg,
    pub negated: bool,
}

/// The predicate that holds where `reg` is true.
pub fn when(reg: Reg) -> Predicate {
    Predicate { reg, negated: false }
}

/// The predicate that holds where `reg` is false.
pub fn unless(reg: Reg) -> Predicate {
    Predicate { reg, negated: true }
}

impl std::ops::Not for Predicate {
    type Output = Predicate;

    fn not(self) -> Predicate {
        Predicate { negated: !self.negated, ..self }
    }
}

/// The operands of a `call`.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub returns: &'a [Operand],
    /// A function, or the register that holds its address.
    pub callee: &'a Operand,
    pub arguments: &'a [Operand],
    /// The prototype or the list of targets of an indirect call.
    pub prototype: Option<Label>,
}

impl Instruction {
    /// An instruction without a predicate that no fault hits. [`op!`](crate::op) is shorter.
    pub fn new(opcode: Opcode, modifiers: Vec<Modifier>, operands: Vec<Operand>) -> Instruction {
        let (origin, predicate, unknown_opcode, stands_for) = Default::default();
        Instruction { predicate, opcode, unknown_opcode, modifiers, operands, origin, stands_for }
    }

    /// An instruction without operands, from text such as `ld.global.f32`.
    pub fn from_mnemonic(mnemonic: &str) -> Instruction {
        let mut words = mnemonic.split('.');
        Instruction::from_words(words.next().unwrap_or_default(), words)
    }

    pub(crate) fn from_words<'a>(
        opcode: &str,
        modifiers: impl Iterator<Item = &'a str>,
    ) -> Instruction {
        let (known, modifiers) = (Opcode::from_name(opcode), modifiers.map(Modifier::from_name));
        let unknown_opcode = (known == Opcode::Unknown).then(|| opcode.into());
        Instruction { unknown_opcode, ..Instruction::new(known, modifiers.collect(), Vec::new()) }
    }

    pub fn new_call(
        returns: Vec<Operand>,
        callee: FunctionId,
        arguments: Vec<Operand>,
    ) -> Instruction {
        let returns = (!returns.is_empty()).then_some(Operand::List(returns));
        let rest = [Operand::Function(callee), Operand::List(arguments)];
        Instruction::new(Opcode::Call, Vec::new(), returns.into_iter().chain(rest).collect())
    }

    /// The opcode and its modifiers, as written.
    pub fn mnemonic(&self) -> String {
        let mut text = self.opcode_name().to_owned();
        self.modifiers.iter().for_each(|modifier| _ = write!(text, ".{modifier}"));
        text
    }

    pub(crate) fn opcode_name(&self) -> &str {
        self.unknown_opcode.as_deref().unwrap_or(self.opcode.into())
    }

    /// Takes the opcode and the modifiers of `other`, and keeps all else.
    pub fn set_mnemonic(&mut self, other: Instruction) {
        (self.opcode, self.modifiers) = (other.opcode, other.modifiers);
    }

    pub fn has(&self, qualifier: Qualifier) -> bool {
        self.modifiers
            .iter()
            .any(|found| matches!(found, Modifier::Qualifier(q) if *q == qualifier))
    }

    pub fn has_any(&self, qualifiers: &[Qualifier]) -> bool {
        qualifiers.iter().any(|qualifier| self.has(*qualifier))
    }

    pub fn remove(&mut self, qualifier: Qualifier) {
        self.modifiers.retain(|modifier| *modifier != Modifier::Qualifier(qualifier));
    }

    /// The type modifiers in order. With two, the first is the result's.
    pub fn types(&self) -> impl Iterator<Item = Type> {
        self.modifiers.iter().filter_map(|modifier| match modifier {
            Modifier::Type(ty) => Some(*ty),
            _ => None,
        })
    }

    /// The first type modifier.
    pub fn ty(&self) -> Option<Type> {
        self.types().next()
    }

    /// The first state space that it names. An access that names none has a generic address.
    pub fn space(&self) -> Option<Space> {
        self.modifiers.iter().find_map(Modifier::space)
    }

    /// The N of `.vN`, or 1.
    pub fn vector(&self) -> u32 {
        let sizes = [(Qualifier::V2, 2), (Qualifier::V4, 4), (Qualifier::V8, 8)];
        sizes.into_iter().find(|(qualifier, _)| self.has(*qualifier)).map_or(1, |(_, size)| size)
    }

    /// The M, N and K of a matrix product.
    pub fn shape(&self) -> Option<[u32; 3]> {
        self.modifiers.iter().find_map(|modifier| match modifier {
            Modifier::Shape { m, n, k } => Some([*m, *n, *k]),
            _ => None,
        })
    }

    /// The operand that receives the result.
    pub fn result(&self) -> Option<&Operand> {
        self.operands.first().filter(|_| self.effects().has_result)
    }

    /// The operands other than the result.
    pub fn inputs(&self) -> &[Operand] {
        &self.operands[usize::from(self.effects().has_result)..]
    }

    /// The registers that it writes.
    pub fn writes(&self) -> Vec<Reg> {
        self.result().map(Operand::registers).unwrap_or_default()
    }

    /// The registers that it reads, with that of its predicate last.
    pub fn reads(&self) -> Vec<Reg> {
        let mut registers = Vec::new();
        for input in self.inputs() {
            input.for_each_leaf(&mut |leaf| registers.extend(leaf.register()));
        }
        registers.extend(self.predicate.map(|predicate| predicate.reg));
        registers
    }

    /// The special registers that it reads.
    pub fn specials(&self) -> impl Iterator<Item = Special> {
        self.operands.iter().flat_map(Operand::elements).filter_map(|operand| match operand {
            Operand::Special(special) => Some(*special),
            _ => None,
        })
    }

    /// Its access that may be to global memory. No instruction has two.
    pub fn global_access(&self) -> Option<Access> {
        self.effects().accesses().find(|access| access.may_be_global)
    }

    /// The destination and the source of a `mov` from one register to another.
    pub fn as_register_move(&self) -> Option<(Reg, Reg)> {
        match (self.opcode, self.operands.as_slice()) {
            (Opcode::Mov, [Operand::Reg(to), Operand::Reg(from)]) => Some((*to, *from)),
            _ => None,
        }
    }

    /// `None` unless this is a well-formed `call`.
    pub fn call(&self) -> Option<Call<'_>> {
        fn split_list(operands: &[Operand]) -> (&[Operand], &[Operand]) {
            match operands {
                [Operand::List(list), rest @ ..] => (list, rest),
                rest => (&[], rest),
            }
        }
        if self.opcode != Opcode::Call {
            return None;
        }
        let (returns, rest) = split_list(&self.operands);
        let (callee, rest) = rest.split_first()?;
        let (arguments, rest) = split_list(rest);
        let prototype = rest.first().and_then(Operand::as_label);
        Some(Call { returns, callee, arguments, prototype })
    }

    /// The function that a direct call runs.
    pub fn callee(&self) -> Option<&FunctionId> {
        if let Operand::Function(callee) = self.call()?.callee { Some(callee) } else { None }
    }

    pub fn calls_printf(&self) -> bool {
        self.callee().is_some_and(FunctionId::is_printf)
    }

    /// Makes a call run `callee`, with `extra` after its own arguments.
    pub fn redirect_call(
        &mut self,
        callee: FunctionId,
        extra: impl IntoIterator<Item = impl ToOperand>,
    ) {
        let Some(call) = self.call() else { return };
        let extra = extra.into_iter().map(|argument| argument.to_operand());
        let arguments = call.arguments.iter().cloned().chain(extra).collect();
        self.operands = Instruction::new_call(call.returns.to_vec(), callee, arguments).operands;
    }
}
