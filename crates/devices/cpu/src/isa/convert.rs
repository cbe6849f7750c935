//! Decodes `cvt`, which converts between number formats.

use super::float::{FloatModifiers, QUIET, canonical, elements, format_of};
use super::{Decoder, Result, integer_value, saturate};
use crate::program::{Class, Slot};
use crate::softfloat::{Format, Rounding};
use warpguard_ptx::Type::{self, *};

#[rustfmt::skip]
const CONVERTIBLE: &[Type] = &[
    U8, U16, U32, U64, S8, S16, S32, S64, F16, F16x2, BF16, BF16x2, TF32, F32, F64, E4M3x2, E5M2x2,
];
const SINGLE: &[Type] = &[F16, BF16, F32, F64];

impl Decoder<'_> {
    pub(super) fn convert(&mut self) -> Result {
        if self.flag("pack") {
            return self.convert_and_pack();
        }
        let (to, from) = (self.ty(CONVERTIBLE)?, self.ty(CONVERTIBLE)?);
        let a = self.input(1, from)?;
        let result = match (to.is_float(), from.is_float()) {
            (false, false) if self.flag("sat") => {
                self.scalar(Class::of(to), &[a], move |[a, ..]| {
                    saturate(to, integer_value(from, a))
                })
            }
            (false, false) if to.bits() <= from.bits() && a.class() == Class::of(to) => a,
            (false, false) => self.resize(a, from, Class::of(to)),
            (false, true) if SINGLE.contains(&from) => self.float_to_integer(to, from, a)?,
            (true, false) if SINGLE.contains(&to) => self.integer_to_float(to, from, a)?,
            (true, true) => self.float_to_float(to, from, a)?,
            _ => return Err("there is no such conversion".into()),
        };
        self.finish(to, result)
    }

    fn integer_rounding(&mut self) -> Option<Rounding> {
        self.take(|modifier| match modifier {
            "rni" => Some(Rounding::Nearest),
            "rzi" => Some(Rounding::Zero),
            "rmi" => Some(Rounding::Down),
            "rpi" => Some(Rounding::Up),
            _ => None,
        })
    }

    fn float_to_integer(&mut self, to: Type, from: Type, a: Slot) -> Result<Slot> {
        let mode = self.integer_rounding().ok_or("it lacks a rounding mode")?;
        // It saturates in any case.
        self.flag("sat");
        let ftz = from == F32 && self.flag("ftz");
        let a = self.flushed(a, ftz);
        if (to, from, mode) == (S32, F32, Rounding::Zero) {
            return Ok(self.map1(a, |a: f32| a as i32));
        }
        let format = format_of(from);
        let nan = if from == F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
        Ok(self.scalar(Class::of(to), &[a], move |[a, ..]| match format.value(a) {
            x if x.is_nan() => nan,
            x => saturate(to, mode.integral(x) as i128),
        }))
    }

    fn integer_to_float(&mut self, to: Type, from: Type, a: Slot) -> Result<Slot> {
        let mode = self.rounding().ok_or("it lacks a rounding mode")?;
        let finish = FloatModifiers {
            ftz: to == F32 && self.flag("ftz"),
            sat: self.flag("sat"),
            relu: false,
        };
        let plain = mode == Rounding::Nearest && !finish.sat;
        let format = format_of(to);
        Ok(match (to, from) {
            (F32, S32) if plain => self.map1(a, |a: i32| a as f32),
            (F32, U32) if plain => self.map1(a, |a: u32| a as f32),
            (F64, S32) if plain => self.map1(a, |a: i32| f64::from(a)),
            _ => self.scalar(Class::of(to), &[a], move |[a, ..]| {
                let value = integer_value(from, a);
                let bits = format.round_scaled(value < 0, value.unsigned_abs() as u64, 0, mode);
                finish.apply(format, bits)
            }),
        })
    }

    fn float_to_float(&mut self, to: Type, from: Type, a: Slot) -> Result<Slot> {
        let (source, target) = (format_of(from), format_of(to));
        let ftz = (from == F32 || to == F32) && self.flag("ftz");
        let integral = if to == from { self.integer_rounding() } else { None };
        let mode =
            if to == TF32 && self.flag("rna") { Some(Rounding::Away) } else { self.rounding() };
        let conversion = Conversion {
            source,
            target,
            integral,
            ftz,
            mode: mode.unwrap_or(Rounding::Nearest),
            finite: to != F64 && self.flag("satfinite"),
            finish: FloatModifiers {
                ftz: ftz && to == F32,
                sat: self.flag("sat"),
                relu: self.flag("relu"),
            },
        };
        if from == TF32 || (target.bits() == 8 && !conversion.finite) {
            return Err("there is no such conversion".into());
        }
        if mode.is_none() && target.bits() < source.bits() {
            return Err("it lacks a rounding mode".into());
        }
        let plain = conversion.mode == Rounding::Nearest
            && self.instruction.modifiers.len() == 2 + usize::from(mode.is_some());
        let only = |modifier| {
            (to, from) == (F32, F32) && self.instruction.modifiers == [modifier, "f32", "f32"]
        };
        let sources = match (elements(to), elements(from)) {
            _ if plain && (to, from) == (F64, F32) => return Ok(self.map1(a, widen)),
            _ if plain && (to, from) == (F32, F64) => return Ok(self.map1(a, narrow)),
            _ if plain && to == from && to.bits() >= 32 && elements(to) == 1 => return Ok(a),
            // `expf` and similar functions use these two forms.
            _ if only("sat") => {
                return Ok(self.map1(a, |a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }));
            }
            _ if only("rni") => return Ok(self.map1(a, |a: f32| canonical(a.round_ties_even()))),
            (1, 1) => vec![a],
            (2, 1) => vec![self.input(2, from)?, a],
            (2, 2) => vec![a, self.part(a, source.bits())],
            _ => return Err("there is no such conversion".into()),
        };
        let mut parts = Vec::new();
        for value in sources {
            let value = self.flushed(value, ftz && from == F32 && to != F16);
            parts.push(self.scalar(Class::of(to), &[value], move |[a, ..]| conversion.apply(a)));
        }
        Ok(self.pack(&parts, if target.bits() == 8 { B8 } else { B16 }))
    }

    /// `cvt.pack`
    fn convert_and_pack(&mut self) -> Result {
        self.required(&["sat"])?;
        let part = self.required(&["u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2"])?;
        let (signed, bits) = (part.starts_with('s'), part[1..].parse::<u32>().unwrap_or(16));
        let ty = self.ty(&[S32])?;
        let [a, b] = self.inputs(ty)?;
        let c = if bits == 16 {
            Slot::ZERO
        } else {
            self.ty(&[B32]).and_then(|ty| self.input(3, ty))?
        };
        let end = 1 << (bits - u32::from(signed));
        let fit = move |x: u64| {
            (x as i32).clamp(if signed { -end } else { 0 }, end - 1) as u64 & ((1 << bits) - 1)
        };
        let result = self.scalar(Class::Word, &[a, b, c], move |[a, b, c, _]| {
            (c << bits | fit(a)) << bits | fit(b)
        });
        self.finish(U32, result)
    }
}

/// A NaN keeps its sign and the top of its payload between `f32` and `f64`.
#[inline(always)]
fn widen(a: f32) -> u64 {
    let bits = u64::from(a.to_bits());
    let nan = bits >> 31 << 63 | 0x7FF << 52 | QUIET | (bits & 0x7F_FFFF) << 29;
    if a.is_nan() { nan } else { f64::from(a).to_bits() }
}

#[inline(always)]
fn narrow(a: f64) -> u32 {
    let bits = a.to_bits();
    let nan = bits >> 63 << 31 | 0x7FC0_0000 | bits >> 29 & 0x7F_FFFF;
    if a.is_nan() { nan as u32 } else { (a as f32).to_bits() }
}

#[derive(Clone, Copy)]
struct Conversion {
    source: Format,
    target: Format,
    /// How the value is first rounded to a whole number, if it is.
    integral: Option<Rounding>,
    mode: Rounding,
    ftz: bool,
    /// Whether larger values are clamped to the largest finite one.
    finite: bool,
    finish: FloatModifiers,
}

impl Conversion {
    fn apply(self, bits: u64) -> u64 {
        let Conversion { source, target, .. } = self;
        let mut x = source.value(bits);
        if let Some(mode) = self.integral {
            x = mode.integral(x);
        }
        if self.finite {
            let largest = target.value(target.largest);
            x = x.clamp(-largest, largest);
        }
        let result = if x.is_nan() {
            self.nan(bits)
        } else {
            target.round_or_flush(x, self.mode, self.finish.ftz)
        };
        let result = self.finish.apply(target, result);
        if target == Format::TF32 { result << 13 } else { result }
    }

    /// What becomes of a NaN. This follows the instructions that `ptxas` picks for each case.
    fn nan(self, bits: u64) -> u64 {
        let Conversion { source, target, .. } = self;
        match (source, target) {
            (Format::F32, Format::F64) if self.ftz => widen(f32::from_bits(source.nan() as u32)),
            (Format::BF16, Format::F32) if !self.ftz => bits << 16,
            (_, Format::TF32) if self.mode == Rounding::Away => {
                (bits >> 13) - u64::from(self.finite)
            }
            (Format::F64, _) | (_, Format::F64) => {
                let payload = bits << (64 - source.fraction) | 1 << 63;
                let sign = if bits & source.sign() == 0 { 0 } else { target.sign() };
                sign | (target.largest + 1) | payload >> (64 - target.fraction)
            }
            _ => target.nan(),
        }
    }
}
