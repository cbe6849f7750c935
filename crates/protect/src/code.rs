//! Tells versions of a kernel apart. Plans hold the hash, so it is fixed.

use std::collections::HashMap;
use std::hash::Hasher;
use std::ops::Range;
use twox_hash::XxHash3_64;
use warpguard_ptx::{Function, Module, Operand, Statement};

/// The numbers of functions and the addresses of variables, which depend on what was loaded before.
const PLACED: Range<i64> = 0x1000_0000_0000..0x3000_0000_0000;

/// The low 32 bits are of a prepared kernel's opcodes, and the next 20 of their operands. So it
/// stays exact as a JSON number.
pub fn code_hash(prepared: &Module) -> u64 {
    let instructions = prepared.definitions().flat_map(Function::instructions);
    let opcodes: String = instructions.map(|own| own.mnemonic() + " ").collect();
    let mut operands = Operands::default();
    for statement in prepared.definitions().flat_map(Function::statements) {
        match statement {
            Statement::Label(name) => operands.name(name),
            Statement::Instruction(own) => {
                if let Some(guard) = &own.guard {
                    operands.number(guard.negated.into());
                    operands.name(&guard.predicate);
                }
                own.operands.iter().for_each(|own| operands.add(own));
            }
            _ => {}
        }
    }
    let high = (operands.hasher.finish() >> 44).max(1);
    high << 32 | u64::from(XxHash3_64::oneshot(opcodes.as_bytes()) as u32)
}

/// A hash of only 32 bits says nothing of the operands.
pub fn has_changed(prepared: &Module, known: u64) -> bool {
    let mask = if known >> 32 == 0 { u32::MAX.into() } else { u64::MAX };
    code_hash(prepared) & mask != known
}

#[derive(Default)]
struct Operands<'a> {
    hasher: XxHash3_64,
    /// Names change with the rest of the file and with its path, so they count by their first use.
    names: HashMap<&'a str, i64>,
}

impl<'a> Operands<'a> {
    fn number(&mut self, value: i64) {
        self.hasher
            .write(&if PLACED.contains(&value) { PLACED.start } else { value }.to_le_bytes());
    }

    fn name(&mut self, name: &'a str) {
        if name.starts_with('%') && !name.contains(|own: char| own.is_ascii_digit()) {
            // A special register, such as `%tid.x`.
            return self.hasher.write(warpguard_passes::original_name(name).as_bytes());
        }
        let next = self.names.len() as i64;
        let number = *self.names.entry(name).or_insert(next);
        self.hasher.write(b"n");
        self.number(number);
    }

    fn add(&mut self, operand: &'a Operand) {
        match operand {
            Operand::Name(name) => self.name(name),
            Operand::Not(name) => {
                self.hasher.write(b"!");
                self.name(name);
            }
            Operand::Offset(name, offset) | Operand::Address { base: Some(name), offset } => {
                self.name(name);
                self.number(*offset);
            }
            Operand::Int(value) | Operand::Address { base: None, offset: value } => {
                self.number(*value)
            }
            Operand::F32(bits) => self.hasher.write(&bits.to_le_bytes()),
            Operand::F64(bits) => self.hasher.write(&bits.to_le_bytes()),
            Operand::Bracket(all) | Operand::Vector(all) | Operand::List(all) => {
                all.iter().for_each(|own| self.add(own))
            }
            Operand::Pair(first, second) => {
                [first, second].into_iter().for_each(|own| self.add(own))
            }
            Operand::Raw(text) => self.hasher.write(text.as_bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = ".version 8.0\n.target sm_90\n.entry k() {
        mov.u32 %r1, %tid.x; mov.u64 %rd1, 0x200000100000; ld.global.f32 %f1, [%rd1+4];
        L1: mul.f32 %f2, %f1, 3.9; min.u32 %r2, %r1, 7; add.u32 %r3, %r1, %r2; @%p1 bra L1; }";

    #[test]
    fn constants_and_wiring_count_but_names_and_addresses_do_not() {
        let parse = |text: &str| warpguard_ptx::parse(text).unwrap();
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
