//! Hashes a kernel's code, to tell whether a plan was made for another version of it.
//!
//! Users' plan files store these hashes. So the way in which they are computed must never change,
//! or every existing plan would seem out of date. The hash covers opcodes, constants and which
//! operands are the same. It leaves out what changes when only the rest of the program does: names
//! and addresses.

use std::collections::HashMap;
use std::hash::Hasher;
use std::ops::Range;
use twox_hash::XxHash3_64;
use warpguard_ir::{Address, Base, Function, Module, Operand, Reg, Statement, Var};

/// The numbers that `prepare` gives to functions, and the addresses of module variables. They
/// depend on what was loaded before, so all values in this range hash alike.
const PLACED: Range<i64> = 0x1000_0000_0000..0x3000_0000_0000;

/// The low 32 bits are a hash of a prepared kernel's opcodes, and the next 20 of their operands.
/// With 52 bits it stays exact as a JSON number.
pub fn code_hash(prepared: &Module) -> u64 {
    let opcodes: String =
        prepared.instructions().map(|instruction| instruction.mnemonic() + " ").collect();
    let mut operands = OperandHasher::default();
    for function in &prepared.functions {
        function.body.iter().for_each(|statement| operands.statement(function, statement));
    }
    let high = (operands.hasher.finish() >> 44).max(1);
    high << 32 | u64::from(XxHash3_64::oneshot(opcodes.as_bytes()) as u32)
}

/// Whether the kernel differs from the one whose hash is `known`.
///
/// Plans from older versions of warpguard have only the low 32 bits, so only opcodes are compared
/// with those. A newer hash always has some higher bit set.
pub fn has_changed(prepared: &Module, known: u64) -> bool {
    let mask = if known >> 32 == 0 { u32::MAX.into() } else { u64::MAX };
    code_hash(prepared) & mask != known
}

/// Something that an operand names, and that is hashed by its number.
#[derive(PartialEq, Eq, Hash)]
enum Symbol {
    /// A register, label, function or local variable. The same name in two functions counts as one
    /// symbol.
    Named(String),
    /// A variable that doesn't belong to one function. In a prepared kernel, that is a shared one.
    NonLocal(Var),
}

#[derive(Default)]
struct OperandHasher {
    hasher: XxHash3_64,
    /// Names change with the rest of the file and with its path, so symbols are numbered by their first use.
    numbers: HashMap<Symbol, i64>,
}

impl OperandHasher {
    fn statement(&mut self, function: &Function, statement: &Statement) {
        match statement {
            Statement::Label(label) => self.name(function.label_name(*label)),
            Statement::Instruction(instruction) => {
                if let Some(predicate) = instruction.predicate {
                    self.number(predicate.negated.into());
                    self.register(function, predicate.reg);
                }
                let leaves = instruction.operands.iter().flat_map(Operand::leaves);
                leaves.for_each(|leaf| self.leaf(function, leaf));
            }
            _ => {}
        }
    }

    fn leaf(&mut self, function: &Function, leaf: &Operand) {
        match *leaf {
            Operand::Reg(reg) => self.register(function, reg),
            Operand::Not(reg) => {
                self.hasher.write(b"!");
                self.register(function, reg);
            }
            Operand::Part(reg, ref suffix) => {
                self.name(&format!("{}.{suffix}", function.register_name(reg)))
            }
            Operand::Special(special) => self.name(&special.to_string()),
            Operand::Sink => self.name("_"),
            Operand::Function(ref callee) => self.name(callee.name()),
            Operand::Label(label) => self.name(function.label_name(label)),
            Operand::Variable(var, 0) => self.variable(function, var),
            Operand::Variable(var, offset)
            | Operand::Address(Address { base: Base::Variable(var), offset }) => {
                self.variable(function, var);
                self.number(offset);
            }
            Operand::Sum(reg, offset)
            | Operand::Address(Address { base: Base::Reg(reg), offset }) => {
                self.register(function, reg);
                self.number(offset);
            }
            Operand::Int(value) | Operand::Address(Address { base: Base::Zero, offset: value }) => {
                self.number(value)
            }
            Operand::F32(bits) => self.hasher.write(&bits.to_le_bytes()),
            Operand::F64(bits) => self.hasher.write(&bits.to_le_bytes()),
            Operand::Expression(ref text) => self.hasher.write(text.as_bytes()),
            Operand::Bracket(_) | Operand::Vector(_) | Operand::List(_) | Operand::Pair(_) => {
                unreachable!("a leaf holds no further operands")
            }
        }
    }

    fn number(&mut self, value: i64) {
        let value = if PLACED.contains(&value) { PLACED.start } else { value };
        self.hasher.write(&value.to_le_bytes());
    }

    fn register(&mut self, function: &Function, reg: Reg) {
        self.name(function.register_name(reg));
    }

    fn variable(&mut self, function: &Function, var: Var) {
        match function.variable_name(var) {
            Some(name) => self.name(name),
            None => self.symbol(Symbol::NonLocal(var)),
        }
    }

    /// Hashes a name. One that starts with `%` and has no digit, such as `%tid.x` or `%SP`, is
    /// hashed as text. Any other, such as `%r12` or a label, is hashed as the number of its symbol.
    fn name(&mut self, name: &str) {
        if name.starts_with('%') && !name.contains(|letter: char| letter.is_ascii_digit()) {
            self.hasher.write(name.as_bytes());
        } else {
            self.symbol(Symbol::Named(name.into()));
        }
    }

    fn symbol(&mut self, symbol: Symbol) {
        let next = self.numbers.len() as i64;
        let number = *self.numbers.entry(symbol).or_insert(next);
        self.hasher.write(b"n");
        self.number(number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = ".version 8.0\n.target sm_90\n.address_size 64\n.entry k() {
        .reg .b32 %r<10>, %f<3>; .reg .b64 %rd1; .reg .pred %p1;
        mov.u32 %r1, %tid.x; mov.u64 %rd1, 0x200000100000; ld.global.f32 %f1, [%rd1+4];
        L1: mul.f32 %f2, %f1, 3.9; min.u32 %r2, %r1, 7; add.u32 %r3, %r1, %r2; @%p1 bra L1; }";

    #[test]
    fn constants_and_wiring_count_but_names_and_addresses_do_not() {
        let parse =
            |text: &str| warpguard_ir::lower(&warpguard_ptx::parse(text).unwrap(), "k").unwrap();
        let known = code_hash(&parse(KERNEL));
        let changed = |(from, to), known| has_changed(&parse(&KERNEL.replace(from, to)), known);
        for edit in [
            ("3.9", "3.8"),
            (" 7", " 3"),
            ("+4", "+8"),
            ("tid.x", "tid.y"),
            ("%r1, %r2", "%r2, %r2"),
            ("@", "@!"),
        ] {
            assert!(changed(edit, known) && !changed(edit, known & 0xffff_ffff), "{edit:?}");
        }
        assert!(changed(("min", "max"), known & 0xffff_ffff));
        for edit in [("%r1", "%r9"), ("L1", "L7"), ("0x200000100000", "0x200000300200")] {
            assert!(!changed(edit, known), "{edit:?}");
        }
    }
}
