//! The `.approx` instructions. PTX bounds only their error, so the low bits differ from hardware's.

use super::float::{FloatModifiers, format_of};
use super::{Decoder, Result};
use crate::softfloat::{Format, Rounding};
use std::f64::consts::TAU;
use warpguard_ptx::Opcode;
use warpguard_ptx::Type::{self, *};

/// A function in full precision. Only a division uses the second operand.
type Function = fn(f64, f64) -> f64;

impl Decoder<'_> {
    pub(super) fn approximate(&mut self, opcode: Opcode) -> Result {
        let full = opcode == Opcode::Div && self.flag("full");
        if !full {
            self.required(&["approx"])?;
        }
        let halves: &[Type] = &[F32, F16, F16x2, BF16, BF16x2];
        let (function, types): (Function, &[Type]) = match opcode {
            Opcode::Div if full => (|a, b| a / b, &[F32]),
            Opcode::Div => (divide_fast, &[F32]),
            Opcode::Rcp => (|a, _| 1.0 / a, &[F32, F64]),
            Opcode::Rsqrt => (|a, _| 1.0 / a.sqrt(), &[F32, F64]),
            Opcode::Sqrt => (|a, _| a.sqrt(), &[F32]),
            Opcode::Sin => (|a, _| reduce(a).sin(), &[F32]),
            Opcode::Cos => (|a, _| reduce(a).cos(), &[F32]),
            Opcode::Lg2 => (|a, _| a.log2(), &[F32]),
            Opcode::Ex2 => (|a, _| a.exp2(), halves),
            Opcode::Tanh => (|a, _| a.tanh(), halves),
            _ => return Err("it has no approximate form".into()),
        };
        let ty = self.ty(types)?;
        let finish = FloatModifiers { ftz: self.flag("ftz"), ..FloatModifiers::default() };
        let a = self.input(1, ty)?;
        let b = if opcode == Opcode::Div { self.input(2, ty)? } else { a };
        // These are common, and the exact operation is vector code.
        let exact = match opcode {
            Opcode::Rcp => Some((Opcode::Div, [self.word_of(1f32.to_bits()), a, a])),
            _ => (full || opcode == Opcode::Sqrt).then_some((opcode, [a, b, b])),
        };
        if let (F32, Some((opcode, inputs))) = (ty, exact) {
            let result = self.single(opcode, inputs, finish.ftz);
            return self.finish(ty, result);
        }
        let format = format_of(ty);
        let result = self.each_element(ty, &[a, b], finish, move |[a, b, _]| match ty {
            F64 if finish.ftz => upper_half(function, a),
            F64 => {
                let a = f64::from_bits(a);
                super::float::propagate(function(a, a), [a]).to_bits()
            }
            _ => {
                let x = function(format.value(a), format.value(b));
                format.round_or_flush(x, Rounding::Nearest, finish.ftz)
            }
        });
        self.finish(ty, result)
    }
}

/// Hardware multiplies by a reciprocal, which is zero if it would be subnormal.
fn divide_fast(a: f64, b: f64) -> f64 {
    if b.abs() > 1.0 / f64::from(f32::MIN_POSITIVE) { a * 0f64.copysign(b) } else { a / b }
}

/// Reduces an angle as hardware does. That counts turns in an `f32`, so a large angle loses its
/// digits.
fn reduce(angle: f64) -> f64 {
    let turns = angle * f64::from((1.0 / TAU) as f32);
    let turns = Format::F32.value(Format::F32.flush(Format::F32.round(turns, Rounding::Zero)));
    turns % 1.0 * TAU
}

/// The fast `f64` functions read and write only the upper 32 bits.
fn upper_half(function: Function, bits: u64) -> u64 {
    let upper = |bits: u64| bits >> 32 << 32;
    let result = function(f64::from_bits(upper(bits)), 0.0);
    upper(if result.is_nan() { Format::F64.nan() } else { result.to_bits() })
}
