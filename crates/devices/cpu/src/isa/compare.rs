//! Decodes comparisons and selections.

use super::float::{elements, format_of};
use super::{Decoder, Result, SCALARS};
use crate::exec::vector::TruthTable;
use crate::program::{Class, Slot};
use crate::softfloat::Rounding;
use warpguard_ptx::Opcode;
use warpguard_ptx::Type::{self, *};

const COMPARABLE: &[Type] =
    &[B16, B32, B64, U16, U32, U64, S16, S32, S64, F16, F16x2, BF16, BF16x2, F32, F64];

/// The tests that there is code for. The others swap the operands, or negate the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Test {
    Equal,
    Less,
    LessOrEqual,
    LessOrGreater,
    Unordered,
}

#[derive(Clone, Copy)]
struct Relation {
    test: Test,
    swapped: bool,
    negated: bool,
}

fn relation(name: &str, ty: Type) -> Option<Relation> {
    use Test::*;
    let (test, swapped, negated) = match (name, ty.is_float()) {
        ("eq", _) => (Equal, false, false),
        ("lo" | "ls" | "hi" | "hs", _) if ty.is_signed() => return None,
        ("lt", _) | ("lo", false) => (Less, false, false),
        ("gt", _) | ("hi", false) => (Less, true, false),
        ("ne", false) | ("neu", true) => (Equal, false, true),
        ("ge" | "hs", false) | ("geu", true) => (Less, false, true),
        ("le" | "ls", false) | ("leu", true) => (Less, true, true),
        ("le", true) => (LessOrEqual, false, false),
        ("ge", true) => (LessOrEqual, true, false),
        ("gtu", true) => (LessOrEqual, false, true),
        ("ltu", true) => (LessOrEqual, true, true),
        ("ne", true) => (LessOrGreater, false, false),
        ("equ", true) => (LessOrGreater, false, true),
        ("nan", true) => (Unordered, false, false),
        ("num", true) => (Unordered, false, true),
        _ => return None,
    };
    Some(Relation { test, swapped, negated })
}

impl Decoder<'_> {
    /// Compares `a` with `b`, and gives `combine` of the answer and `c`. The operands are whole
    /// words or wide values of type `ty`.
    fn relate(
        &mut self,
        relation: Relation,
        ty: Type,
        [a, b, c]: [Slot; 3],
        combine: fn(bool, bool) -> bool,
    ) -> Slot {
        let inputs = if relation.swapped { [b, a, c] } else { [a, b, c] };
        let table = TruthTable::of(|holds, c| combine(holds != relation.negated, c));
        macro_rules! floats {
            ($float:ty) => {
                match relation.test {
                    Test::Equal => self.test(inputs, table, |a: $float, b| a == b),
                    Test::Less => self.test(inputs, table, |a: $float, b| a < b),
                    Test::LessOrEqual => self.test(inputs, table, |a: $float, b| a <= b),
                    Test::LessOrGreater => {
                        self.test(inputs, table, |a: $float, b| (a < b) | (b < a))
                    }
                    Test::Unordered => {
                        self.test(inputs, table, |a: $float, b| a.is_nan() | b.is_nan())
                    }
                }
            };
        }
        match (a.class(), relation.test, ty.is_signed()) {
            (Class::Wide, ..) if ty.is_float() => floats!(f64),
            _ if ty.is_float() => floats!(f32),
            (Class::Wide, Test::Equal, _) => self.test(inputs, table, |a: u64, b| a == b),
            (Class::Wide, _, false) => self.test(inputs, table, |a: u64, b| a < b),
            (Class::Wide, _, true) => self.test(inputs, table, |a: i64, b| a < b),
            (_, Test::Equal, _) => self.test(inputs, table, |a: u32, b| a == b),
            (.., false) => self.test(inputs, table, |a: u32, b| a < b),
            (.., true) => self.test(inputs, table, |a: i32, b| a < b),
        }
    }

    /// Element `index` of a value, as a whole word or wide value. Halves become `f32`.
    fn comparable(&mut self, value: Slot, ty: Type, index: u32, ftz: bool) -> Slot {
        if ty.is_half() {
            let format = format_of(ty);
            self.scalar(Class::Word, &[value], move |[bits, ..]| {
                let bits = bits >> (16 * index);
                (format.value(if ftz { format.flush(bits) } else { bits }) as f32).to_bits().into()
            })
        } else if ty == F32 {
            self.flushed(value, ftz)
        } else {
            self.resize(value, ty, Class::of(ty))
        }
    }

    /// `set` and `setp`
    pub(super) fn set(&mut self, opcode: Opcode) -> Result {
        let results = [U16, S16, U32, S32, F16, F16x2, BF16, BF16x2, F32];
        let result_type = if opcode == Opcode::Set { self.ty(&results)? } else { Pred };
        let ty = self.ty(COMPARABLE)?;
        let relation = self.take(|name| relation(name, ty)).ok_or("it lacks a comparison")?;
        let ftz = matches!(ty, F16 | F16x2 | F32) && self.flag("ftz");
        let (combine, c): (fn(bool, bool) -> bool, _) = match self.optional(&["and", "or", "xor"]) {
            None => (|a, _| a, Slot::TRUE),
            Some("and") => (|a, c| a & c, self.input(3, Pred)?),
            Some("or") => (|a, c| a | c, self.input(3, Pred)?),
            Some(_) => (|a, c| a ^ c, self.input(3, Pred)?),
        };
        let inputs: [_; 2] = self.inputs(ty)?;
        let (first, second) = self.results()?;
        let mut answers = Vec::new();
        for index in 0..elements(ty) {
            let [a, b] = inputs.map(|value| self.comparable(value, ty, index, ftz));
            answers.push(self.relate(relation, ty, [a, b, c], combine));
            if second.is_some() && elements(ty) == 1 {
                let opposite = Relation { negated: !relation.negated, ..relation };
                answers.push(self.relate(opposite, ty, [a, b, c], combine));
            }
        }
        if opcode == Opcode::Setp {
            let targets = [Some(first), second].into_iter().flatten();
            return targets.zip(answers).try_for_each(|(to, holds)| self.assign(&to, Pred, holds));
        }
        let truth = match result_type.is_float() {
            true => format_of(result_type).round(1.0, Rounding::Nearest),
            false => u32::MAX.into(),
        };
        let truth = self.constant(Class::Word, truth);
        let parts: Vec<_> =
            answers.iter().map(|&holds| self.select([truth, Slot::ZERO, holds])).collect();
        let result = self.pack(&parts, B16);
        self.finish(result_type, result)
    }

    /// `selp` and `slct`
    pub(super) fn choose(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(SCALARS)?;
        let [a, b] = self.inputs(ty)?;
        let condition = if opcode == Opcode::Selp {
            self.input(3, Pred)?
        } else {
            let tested = self.ty(&[S32, F32])?;
            let ftz = tested == F32 && self.flag("ftz");
            let c = self.input(3, tested)?;
            let inputs = [self.flushed(c, ftz), Slot::ZERO, Slot::TRUE];
            let at_least = relation("ge", tested).expect("all numbers have it");
            self.relate(at_least, tested, inputs, |a, _| a)
        };
        let result = self.select([a, b, condition]);
        self.finish(ty, result)
    }

    /// `testp`
    pub(super) fn classify(&mut self) -> Result {
        let ty = self.ty(&[F32, F64])?;
        let classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"];
        let format = format_of(ty);
        let (normal, infinity) = (1 << format.fraction, format.largest + 1);
        // Zero counts as normal.
        let (magnitudes, zero) = match self.required(&classes)? {
            "finite" => (0..infinity, true),
            "infinite" => (infinity..infinity + 1, false),
            "number" => (0..infinity + 1, true),
            "notanumber" => (infinity + 1..format.sign(), false),
            "normal" => (normal..infinity, true),
            _ => (1..normal, false),
        };
        let inputs: [_; 1] = self.inputs(ty)?;
        let result = self.scalar(Class::Pred, &inputs, move |[a, ..]| {
            let magnitude = a & !format.sign();
            u64::from(if magnitude == 0 { zero } else { magnitudes.contains(&magnitude) })
        });
        self.finish(Pred, result)
    }
}
