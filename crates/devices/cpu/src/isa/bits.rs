//! Decodes logic, shifts and bit fields.

use super::{Decoder, Result, integer_value};
use crate::exec::vector::TruthTable;
use crate::program::{Class, Slot};
use warpguard_ptx::Opcode;
use warpguard_ptx::Type::*;

/// The lowest `count` bits.
fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count.min(64) as u32)
}

impl Decoder<'_> {
    /// `and`, `or`, `xor`, `not` and `cnot`
    pub(super) fn logic(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(&[Pred, B16, B32, B64])?;
        let a = self.input(1, ty)?;
        if opcode == Opcode::Cnot {
            let result =
                self.scalar(a.class(), &[a], move |[a, ..]| (integer_value(ty, a) == 0).into());
            return self.finish(ty, result);
        }
        let b = if opcode == Opcode::Not {
            self.constant(a.class(), u64::MAX)
        } else {
            self.input(2, ty)?
        };
        macro_rules! apply {
            ($operator:tt) => {
                match a.class() {
                    Class::Pred => self.combine([a, b], TruthTable::of(|a, b| a $operator b)),
                    Class::Word => self.map2([a, b], |a: u32, b: u32| a $operator b),
                    Class::Wide => self.map2([a, b], |a: u64, b: u64| a $operator b),
                }
            };
        }
        let result = match opcode {
            Opcode::And => apply!(&),
            Opcode::Or => apply!(|),
            _ => apply!(^),
        };
        self.finish(ty, result)
    }

    /// `shl` and `shr`
    pub(super) fn shift(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(&[B16, B32, B64, U16, U32, U64, S16, S32, S64])?;
        let [a] = self.extended_inputs(ty)?;
        let inputs = [a, self.input(2, U32)?];
        let result = match (opcode, a.class(), ty.is_signed()) {
            (Opcode::Shl, Class::Wide, _) => self.map2(inputs, u64::unbounded_shl),
            (Opcode::Shl, ..) => self.map2(inputs, u32::unbounded_shl),
            (_, Class::Wide, false) => self.map2(inputs, u64::unbounded_shr),
            (_, Class::Wide, true) => self.map2(inputs, |a: i64, n: u32| a >> n.min(63)),
            (.., false) => self.map2(inputs, u32::unbounded_shr),
            (.., true) => self.map2(inputs, |a: i32, n: u32| a >> n.min(31)),
        };
        self.finish(ty, result)
    }

    /// Takes `.clamp` or `.wrap`, and limits a number of bits accordingly.
    fn limited<const N: usize>(&mut self, counts: [Slot; N]) -> Result<[Slot; N]> {
        Ok(match self.required(&["clamp", "wrap"])? {
            "clamp" => counts.map(|count| self.map1(count, |n: u32| n.min(32))),
            _ => counts.map(|count| self.map1(count, |n: u32| n & 31)),
        })
    }

    pub(super) fn funnel_shift(&mut self) -> Result {
        let ty = self.ty(&[B32])?;
        let [low, high, count] = self.inputs(ty)?;
        let [count] = self.limited([count])?;
        let result = match self.required(&["l", "r"])? {
            "l" => self.map3([low, high, count], |low: u32, high: u32, n: u32| {
                high.unbounded_shl(n) | low.unbounded_shr(32u32.wrapping_sub(n))
            }),
            _ => self.map3([low, high, count], |low: u32, high: u32, n: u32| {
                low.unbounded_shr(n) | high.unbounded_shl(32u32.wrapping_sub(n))
            }),
        };
        self.finish(ty, result)
    }

    /// `popc`, `clz`, `brev` and `bfind`
    pub(super) fn count_bits(&mut self, opcode: Opcode) -> Result {
        let ty =
            self.ty(if opcode == Opcode::Bfind { &[U32, U64, S32, S64] } else { &[B32, B64] })?;
        let [a] = self.inputs(ty)?;
        let result = match (opcode, ty) {
            (Opcode::Popc, B32) => self.map1(a, u32::count_ones),
            (Opcode::Popc, _) => self.map1(a, u64::count_ones),
            (Opcode::Clz, B32) => self.map1(a, u32::leading_zeros),
            (Opcode::Clz, _) => self.map1(a, u64::leading_zeros),
            (Opcode::Brev, B32) => self.map1(a, u32::reverse_bits),
            (Opcode::Brev, _) => self.map1(a, u64::reverse_bits),
            _ => {
                let from_top = self.flag("shiftamt");
                self.scalar(Class::Word, &[a], move |[a, ..]| {
                    let value = integer_value(ty, a);
                    let top = value.max(!value).checked_ilog2();
                    top.map_or(u32::MAX, |top| if from_top { ty.bits() - 1 - top } else { top })
                        .into()
                })
            }
        };
        self.finish(if opcode == Opcode::Brev { ty } else { U32 }, result)
    }

    /// `bfe`, `bfi`, `bmsk`, `szext` and `fns`
    pub(super) fn bit_field(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(match opcode {
            Opcode::Bfe => &[U32, U64, S32, S64],
            Opcode::Bfi => &[B32, B64],
            Opcode::Szext => &[U32, S32],
            _ => &[B32],
        })?;
        let (class, bits) = (Class::of(ty), u64::from(ty.bits()));
        // PTX says that only a byte of a position or a length counts. For 64 bits, all of it does.
        let counted = if bits == 64 { u64::MAX } else { 0xFF };
        let a = self.input(1, ty)?;
        let result = match opcode {
            Opcode::Bfe => {
                let inputs = [a, self.input(2, U32)?, self.input(3, U32)?];
                if ty == U32 {
                    self.map3(inputs, |a: u32, start: u8, len: u8| {
                        a.unbounded_shr(start.into()) & !u32::MAX.unbounded_shl(len.into())
                    })
                } else {
                    self.scalar(class, &inputs, move |[a, start, len, _]| {
                        let rest = integer_value(ty, a) >> (start & counted).min(bits);
                        low_bits(rest as u64, len & counted, ty.is_signed())
                    })
                }
            }
            Opcode::Bfi => {
                let inputs = [a, self.input(2, ty)?, self.input(3, U32)?, self.input(4, U32)?];
                self.scalar(class, &inputs, move |[field, into, start, len]| {
                    let place = |x: u64| x.unbounded_shl((start & counted) as u32);
                    let mask = place(ones(len & counted));
                    into & !mask | place(field) & mask
                })
            }
            Opcode::Bmsk => {
                let len = self.input(2, U32)?;
                let inputs = self.limited([a, len])?;
                self.scalar(class, &inputs, |[start, len, ..]| ones(len) << start)
            }
            Opcode::Szext => {
                let len = self.input(2, U32)?;
                let [len] = self.limited([len])?;
                self.scalar(class, &[a, len], move |[a, len, ..]| low_bits(a, len, ty.is_signed()))
            }
            _ => {
                let inputs = [a, self.input(2, U32)?, self.input(3, S32)?];
                self.scalar(class, &inputs, |[mask, base, n, _]| nth_set_bit(mask, base, n as i32))
            }
        };
        self.finish(ty, result)
    }

    /// `lop3`
    pub(super) fn lookup(&mut self) -> Result {
        let ty = self.ty(&[B32])?;
        let combiner = self.optional(&["and", "or"]);
        let inputs: [_; 4] = self.inputs(ty)?;
        let result = self.scalar(Class::Word, &inputs, |[a, b, c, table]| {
            let side = |x: u64, row: u64, bit: u64| if row & bit == 0 { !x } else { x };
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            rows.fold(0, |all, row| all | side(a, row, 4) & side(b, row, 2) & side(c, row, 1))
        });
        let Some(combiner) = combiner else { return self.finish(ty, result) };
        let table =
            TruthTable::of(|zero, q| if combiner == "and" { !zero && q } else { !zero || q });
        let inputs = [result, Slot::ZERO, self.input(5, Pred)?];
        let holds = self.test(inputs, table, |a: u32, b| a == b);
        let (first, second) = self.results()?;
        self.assign(&second.ok_or("it lacks a predicate to set")?, Pred, holds)?;
        self.assign(&first, ty, result)
    }

    /// `prmt`
    pub(super) fn permute(&mut self) -> Result {
        let ty = self.ty(&[B32])?;
        let [a, b, mut selectors] = self.inputs(ty)?;
        let mode = self.take(|mode| match mode {
            "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
            "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
            "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
            "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
            "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
            "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
            _ => None,
        });
        if let Some(table) = mode {
            selectors =
                self.scalar(Class::Word, &[selectors], move |[c, ..]| table[c as usize & 3]);
        }
        let result = self.map3(
            [a, b, selectors],
            #[inline(always)]
            |a: u32, b: u32, selectors: u32| {
                let mut result = 0;
                for index in 0..4 {
                    let selector = selectors >> (4 * index);
                    let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3));
                    let byte = if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u32 };
                    result |= (byte & 0xFF) << (8 * index);
                }
                result
            },
        );
        self.finish(ty, result)
    }
}

/// The lowest `len` bits, extended.
fn low_bits(value: u64, len: u64, signed: bool) -> u64 {
    let negative = signed && len > 0 && value >> (len.min(64) - 1) & 1 == 1;
    if negative { value | !ones(len) } else { value & ones(len) }
}

/// The position of the `n`th set bit, or all ones if there is none. It counts upwards from `base`
/// for a positive `n`, and downwards for a negative one.
fn nth_set_bit(mask: u64, base: u64, n: i32) -> u64 {
    let set = |position: &u64| *position < 32 && mask >> position & 1 == 1;
    let skipped = n.unsigned_abs().saturating_sub(1) as usize;
    let found = match n {
        _ if base >= 32 => None,
        0 => Some(base).filter(set),
        1.. => (base..32).filter(set).nth(skipped),
        _ => (0..=base).rev().filter(set).nth(skipped),
    };
    found.unwrap_or(u64::MAX)
}
