//! Decodes integer arithmetic.

use super::{Decoder, Result, integer_value, saturate};
use crate::program::{Class, Slot};
use warpguard_ptx::Opcode;
use warpguard_ptx::Type::{self, *};

const INTEGERS: &[Type] = &[U16, U32, U64, S16, S32, S64];
const WITH_PAIRS: &[Type] = &[U16, U32, U64, S16, S32, S64, U16x2, S16x2];

impl Decoder<'_> {
    pub(super) fn sum(&mut self, terms: [Slot; 2]) -> Slot {
        match terms[0].class() {
            Class::Wide => self.map2(terms, u64::wrapping_add),
            _ => self.map2(terms, u32::wrapping_add),
        }
    }

    fn difference(&mut self, terms: [Slot; 2]) -> Slot {
        match terms[0].class() {
            Class::Wide => self.map2(terms, u64::wrapping_sub),
            _ => self.map2(terms, u32::wrapping_sub),
        }
    }

    /// `f` of two integers, or of each half of two pairs.
    fn elementwise(
        &mut self,
        ty: Type,
        inputs: [Slot; 2],
        f: impl Fn(i128, i128) -> i128 + Send + Sync + 'static,
    ) -> Slot {
        self.scalar(Class::of(ty), &inputs, move |[a, b, ..]| {
            let one = |ty, a, b| f(integer_value(ty, a), integer_value(ty, b)) as u64;
            let both = |ty| one(ty, a, b) & 0xFFFF | one(ty, a >> 16, b >> 16) << 16;
            match ty {
                U16x2 => both(U16),
                S16x2 => both(S16),
                _ => one(ty, a, b),
            }
        })
    }

    /// `add`, `sub`, `addc` and `subc`
    pub(super) fn add(&mut self, opcode: Opcode) -> Result {
        let subtract = matches!(opcode, Opcode::Sub | Opcode::Subc);
        let carry_in = matches!(opcode, Opcode::Addc | Opcode::Subc);
        let ty = self.ty(if opcode == Opcode::Add { WITH_PAIRS } else { INTEGERS })?;
        let terms = self.inputs(ty)?;
        let result = if carry_in || self.instruction.has("cc") {
            self.add_with_carry(ty, terms, subtract, carry_in)?
        } else if ty == S32 && self.flag("sat") {
            self.elementwise(ty, terms, move |a, b| {
                saturate(S32, if subtract { a - b } else { a + b }).into()
            })
        } else if matches!(ty, U16x2 | S16x2) {
            self.elementwise(ty, terms, |a, b| a + b)
        } else if subtract {
            self.difference(terms)
        } else {
            self.sum(terms)
        };
        self.finish(ty, result)
    }

    /// As in hardware, a subtraction adds the complement, so its flag is set if it doesn't borrow.
    fn add_with_carry(
        &mut self,
        ty: Type,
        [a, b]: [Slot; 2],
        subtract: bool,
        carry_in: bool,
    ) -> Result<Slot> {
        if !matches!(ty, U32 | S32 | U64 | S64) {
            return Err(format!("a `.{}` has no carry", ty.name()));
        }
        let flag = self.named("carry flag", Class::Word);
        let inputs = [a, b, if carry_in { flag } else { self.word_of(subtract.into()) }];
        let complement = if subtract { u64::MAX >> (64 - ty.bits()) } else { 0 };
        let total = move |[a, b, carry, _]: [u64; 4]| {
            u128::from(a) + u128::from(b ^ complement) + u128::from(carry)
        };
        let result = self.scalar(Class::of(ty), &inputs, move |x| total(x) as u64);
        if self.flag("cc") {
            let carry = self.scalar(Class::Word, &inputs, move |x| (total(x) >> ty.bits()) as u64);
            self.copy_to(flag, carry);
        }
        Ok(result)
    }

    /// `mul`, `mad`, `madc`, `mul24` and `mad24`
    pub(super) fn multiply(&mut self, opcode: Opcode) -> Result {
        let short = matches!(opcode, Opcode::Mul24 | Opcode::Mad24);
        let ty = self.ty(if short { &[U32, S32] } else { INTEGERS })?;
        let halves: &[_] =
            if short || ty.bits() == 64 { &["lo", "hi"] } else { &["lo", "hi", "wide"] };
        let half = self.required(halves)?;
        let result_type = match (half, ty.bits()) {
            ("wide", 16) => U32,
            ("wide", _) => U64,
            _ => ty,
        };
        let [a, b] = self.extended_inputs(ty)?;
        let adds = !matches!(opcode, Opcode::Mul | Opcode::Mul24);
        let carries = opcode == Opcode::Madc || self.instruction.has("cc");
        if opcode == Opcode::Mad && half == "lo" && ty.bits() <= 32 && !carries {
            let c = self.input(3, ty)?;
            let result = self.map3([a, b, c], |a: u32, b, c| a.wrapping_mul(b).wrapping_add(c));
            return self.finish(ty, result);
        }
        let mut result = match (half, ty) {
            _ if short => {
                let shift = if half == "hi" { 16 } else { 0 };
                let cut = move |x: i128| integer_value(ty, (x as u64) << 8) >> 8;
                self.elementwise(ty, [a, b], move |a, b| (cut(a) * cut(b)) >> shift)
            }
            ("lo", U64 | S64) => self.map2([a, b], u64::wrapping_mul),
            ("lo", _) | ("wide", U16 | S16) => self.map2([a, b], u32::wrapping_mul),
            ("wide", U32) => self.map2([a, b], |a: u32, b: u32| u64::from(a) * u64::from(b)),
            ("wide", _) => self.map2([a, b], |a: i32, b: i32| i64::from(a) * i64::from(b)),
            (_, U32) => self.map2([a, b], |a: u32, b: u32| ((a as u64 * b as u64) >> 32) as u32),
            (_, S32) => self.map2([a, b], |a: i32, b: i32| ((a as i64 * b as i64) >> 32) as i32),
            _ => self.elementwise(ty, [a, b], move |a, b| a.wrapping_mul(b) >> ty.bits()),
        };
        if adds {
            let terms = [result, self.input(3, result_type)?];
            result = if carries {
                self.add_with_carry(result_type, terms, false, opcode == Opcode::Madc)?
            } else if (half, ty) == ("hi", S32) && self.flag("sat") {
                self.map2(terms, i32::saturating_add)
            } else {
                self.sum(terms)
            };
        }
        self.finish(result_type, result)
    }

    /// `div` and `rem`. PTX leaves a division by zero to the machine, which gives all ones.
    pub(super) fn divide(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(INTEGERS)?;
        let inputs = self.extended_inputs(ty)?;
        macro_rules! divide {
            ($int:ty) => {
                if opcode == Opcode::Div {
                    self.map2(inputs, |a: $int, b| if b == 0 { !0 } else { a.wrapping_div(b) })
                } else {
                    self.map2(inputs, |a: $int, b| if b == 0 { !0 } else { a.wrapping_rem(b) })
                }
            };
        }
        let result = match ty {
            U16 | U32 => divide!(u32),
            S16 | S32 => divide!(i32),
            U64 => divide!(u64),
            _ => divide!(i64),
        };
        self.finish(ty, result)
    }

    /// `abs` and `neg`
    pub(super) fn integer_sign(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(&[S16, S32, S64])?;
        let [a] = self.extended_inputs(ty)?;
        let result = match (opcode, ty) {
            (Opcode::Abs, S64) => self.map1(a, i64::wrapping_abs),
            (Opcode::Abs, _) => self.map1(a, i32::wrapping_abs),
            _ => {
                let zero = self.constant(a.class(), 0);
                self.difference([zero, a])
            }
        };
        self.finish(ty, result)
    }

    /// `min` and `max`
    pub(super) fn integer_extreme(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(WITH_PAIRS)?;
        let inputs = self.extended_inputs(ty)?;
        let max = opcode == Opcode::Max;
        let relu = matches!(ty, S32 | S16x2) && self.flag("relu");
        macro_rules! extreme {
            ($int:ty) => {
                if max { self.map2(inputs, <$int>::max) } else { self.map2(inputs, <$int>::min) }
            };
        }
        let result = match ty {
            U16 | U32 => extreme!(u32),
            S16 | S32 if !relu => extreme!(i32),
            U64 => extreme!(u64),
            S64 => extreme!(i64),
            _ => {
                let least = if relu { 0 } else { i128::MIN };
                let pick = if max { i128::max } else { i128::min };
                self.elementwise(ty, inputs, move |a, b| pick(a, b).max(least))
            }
        };
        self.finish(ty, result)
    }

    pub(super) fn absolute_difference(&mut self) -> Result {
        let ty = self.ty(INTEGERS)?;
        let [a, b, c] = self.inputs(ty)?;
        let distance = self.elementwise(ty, [a, b], |a, b| (a - b).abs());
        let result = self.sum([distance, c]);
        self.finish(ty, result)
    }

    /// `dp2a` and `dp4a`
    pub(super) fn dot_product(&mut self, opcode: Opcode) -> Result {
        let (left, right) = (self.ty(&[U32, S32])?, self.ty(&[U32, S32])?);
        let pairs = opcode == Opcode::Dp2a;
        let skipped = if pairs && self.required(&["lo", "hi"])? == "hi" { 16 } else { 0 };
        let byte = |ty| if ty == S32 { S8 } else { U8 };
        let left = if !pairs {
            byte(left)
        } else if left == S32 {
            S16
        } else {
            U16
        };
        let inputs: [_; 3] = self.inputs(U32)?;
        let result = self.scalar(Class::Word, &inputs, move |[a, b, c, _]| {
            let term = |i: u32| {
                integer_value(left, a >> (i * left.bits()))
                    * integer_value(byte(right), b >> (skipped + 8 * i))
            };
            c.wrapping_add((0..32 / left.bits()).map(term).sum::<i128>() as u64)
        });
        self.finish(U32, result)
    }
}
