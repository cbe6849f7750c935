//! Floating-point arithmetic that IEEE 754 defines, with the NaNs of an H100.
//!
//! Rounding to nearest in `f32` and `f64` is vector code. All else goes through [`softfloat`].

use super::{Decoder, Result};
use crate::program::{Class, Slot};
use crate::softfloat::{self, Directed, Format, Rounding};
use warpguard_ptx::Opcode;
use warpguard_ptx::Type::{self, *};

pub const FLOATS: &[Type] = &[F16, F16x2, BF16, BF16x2, F32, F64];
/// The NaN that `f64` operations make out of numbers.
pub const DEFAULT_NAN: u64 = 0xFFF8 << 48;
pub const QUIET: u64 = 1 << 51;

/// The format of a type's elements.
pub fn format_of(ty: Type) -> Format {
    match ty {
        F16 | F16x2 => Format::F16,
        BF16 | BF16x2 => Format::BF16,
        E4M3x2 => Format::E4M3,
        E5M2x2 => Format::E5M2,
        TF32 => Format::TF32,
        F64 => Format::F64,
        _ => Format::F32,
    }
}

/// How many numbers a value of this type packs.
pub fn elements(ty: Type) -> u32 {
    if matches!(ty, F16x2 | BF16x2 | E4M3x2 | E5M2x2) { 2 } else { 1 }
}

/// The bits of `x`, with the GPU's NaN in place of any other.
#[inline(always)]
pub fn canonical(x: f32) -> u32 {
    if x.is_nan() { Format::F32.nan() as u32 } else { x.to_bits() }
}

/// [`Format::round_or_flush`] for vector code. `x` is the rounded result, and `twice` is the
/// rounded double of the exact one.
#[inline(always)]
fn unless_tiny(x: f32, twice: f32) -> u32 {
    if twice.abs() < 2.0 * f32::MIN_POSITIVE { x.to_bits() & 1 << 31 } else { canonical(x) }
}

/// In place of a NaN result, the first of `operands` that is a NaN, made quiet.
#[inline(always)]
pub fn propagate<const N: usize>(result: f64, operands: [f64; N]) -> f64 {
    let mut nan = DEFAULT_NAN;
    for operand in operands.into_iter().rev() {
        nan = if operand.is_nan() { operand.to_bits() | QUIET } else { nan };
    }
    if result.is_nan() { f64::from_bits(nan) } else { result }
}

/// The larger or the smaller of two values, where -0 is less than 0 and a NaN is no value.
pub fn extreme(format: Format, a: u64, b: u64, max: bool) -> u64 {
    let (x, y) = (format.value(a), format.value(b));
    let first = match (x.is_nan(), y.is_nan()) {
        (true, true) if format == Format::F64 => return b | QUIET,
        (true, true) => return format.nan(),
        (false, false) => x.total_cmp(&y).is_gt() == max,
        (_, second) => second,
    };
    (if first { a } else { b }) & (format.sign() | format.nan())
}

/// The modifiers that act on an operation's operands and result.
#[derive(Clone, Copy, Default)]
pub struct FloatModifiers {
    /// Subnormal operands and results become zero.
    pub ftz: bool,
    /// The result is clamped to [0, 1], and a NaN becomes 0.
    pub sat: bool,
    /// A negative result becomes 0.
    pub relu: bool,
}

impl FloatModifiers {
    #[inline]
    pub fn apply(self, format: Format, bits: u64) -> u64 {
        let bits = if self.ftz { format.flush(bits) } else { bits };
        if !self.sat && !self.relu {
            return bits;
        }
        match format.value(bits) {
            x if x.is_nan() && !self.sat => bits,
            x if x.is_nan() || x <= 0.0 => 0,
            x if x > 1.0 && self.sat => format.round(1.0, Rounding::Nearest),
            _ => bits,
        }
    }
}

impl Decoder<'_> {
    pub(super) fn rounding(&mut self) -> Option<Rounding> {
        self.take(|modifier| match modifier {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    /// An `f32`; with `ftz`, zero in place of a subnormal one.
    pub(super) fn flushed(&mut self, value: Slot, ftz: bool) -> Slot {
        if !ftz {
            return value;
        }
        self.map1(value, |x: u32| if x & 0x7F80_0000 == 0 { x & 1 << 31 } else { x })
    }

    /// Applies `f` to the bits of each element of up to three inputs.
    pub(super) fn each_element(
        &mut self,
        ty: Type,
        inputs: &[Slot],
        finish: FloatModifiers,
        f: impl Fn([u64; 3]) -> u64 + Send + Sync + 'static,
    ) -> Slot {
        let format = format_of(ty);
        let all = format.sign() | format.nan();
        let operand = move |x: u64| if finish.ftz { format.flush(x & all) } else { x & all };
        self.scalar(Class::of(ty), inputs, move |[a, b, c, _]| {
            let mut result = 0;
            for shift in (0..elements(ty)).map(|index| 16 * index) {
                let operands = [operand(a >> shift), operand(b >> shift), operand(c >> shift)];
                result |= finish.apply(format, f(operands)) << shift;
            }
            result
        })
    }

    /// `add`, `sub`, `mul`, `mad`, `fma`, `div`, `rcp` and `sqrt`
    pub(super) fn float_arithmetic(&mut self, opcode: Opcode) -> Result {
        use Opcode::*;
        if self.instruction.has("approx") || self.instruction.has("full") {
            return self.approximate(opcode);
        }
        let divides = matches!(opcode, Div | Rcp | Sqrt);
        let ty = self.ty(if divides { &[F32, F64] } else { FLOATS })?;
        let mode = match self.rounding() {
            None if !matches!(opcode, Add | Sub | Mul) => {
                return Err("it lacks a rounding mode".into());
            }
            mode => mode.unwrap_or(Rounding::Nearest),
        };
        let finish = FloatModifiers {
            ftz: ty != F64 && self.flag("ftz"),
            sat: ty != F64 && self.flag("sat"),
            relu: ty.is_half() && self.flag("relu"),
        };
        let (opcode, inputs) = match opcode {
            Sqrt => (Sqrt, [self.input(1, ty)?; 3]),
            Rcp => {
                let (one, a) = (format_of(ty).round(1.0, mode), self.input(1, ty)?);
                (Div, [self.constant(a.class(), one), a, a])
            }
            Mad | Fma => (Fma, self.inputs(ty)?),
            _ => (opcode, self.inputs(ty).map(|[a, b]| [a, b, b])?),
        };
        let result = match ty {
            F32 if mode == Rounding::Nearest && !finish.sat => {
                self.single(opcode, inputs, finish.ftz)
            }
            F64 if mode == Rounding::Nearest => self.nearest_double(opcode, inputs),
            F64 => self.each_element(ty, &inputs, finish, move |x| {
                directed_double(opcode, Directed(mode), x.map(f64::from_bits)).to_bits()
            }),
            _ => {
                let format = format_of(ty);
                self.each_element(ty, &inputs, finish, move |[a, b, c]| {
                    let operands = [format.value(a), format.value(b), format.value(c)];
                    let x = before_rounding(opcode, mode, operands);
                    format.round_or_flush(x, mode, finish.ftz)
                })
            }
        };
        self.finish(ty, result)
    }

    /// An `f32` operation that rounds to nearest.
    pub(super) fn single(&mut self, opcode: Opcode, inputs: [Slot; 3], ftz: bool) -> Slot {
        if !ftz {
            return self.nearest_single(opcode, inputs);
        }
        let [mut a, mut b, mut c] = inputs;
        let used = match opcode {
            Opcode::Sqrt => 1,
            Opcode::Fma => 3,
            _ => 2,
        };
        for input in [&mut a, &mut b, &mut c].into_iter().take(used) {
            *input = self.flushed(*input, true);
        }
        self.flushing_single(opcode, [a, b, c])
    }

    fn nearest_single(&mut self, opcode: Opcode, [a, b, c]: [Slot; 3]) -> Slot {
        match opcode {
            Opcode::Add => self.map2([a, b], |a: f32, b: f32| canonical(a + b)),
            Opcode::Sub => self.map2([a, b], |a: f32, b: f32| canonical(a - b)),
            Opcode::Mul => self.map2([a, b], |a: f32, b: f32| canonical(a * b)),
            Opcode::Div => self.map2([a, b], |a: f32, b: f32| canonical(a / b)),
            Opcode::Sqrt => self.map1(a, |a: f32| canonical(a.sqrt())),
            _ => self.map3([a, b, c], |a: f32, b, c| canonical(a.mul_add(b, c))),
        }
    }

    fn flushing_single(&mut self, opcode: Opcode, [a, b, c]: [Slot; 3]) -> Slot {
        let result = match opcode {
            Opcode::Mul => self.map2([a, b], |a: f32, b: f32| unless_tiny(a * b, 2.0 * a * b)),
            Opcode::Div => self.map2([a, b], |a: f32, b: f32| unless_tiny(a / b, 2.0 * a / b)),
            Opcode::Fma => self.map3([a, b, c], |a: f32, b, c: f32| {
                unless_tiny(a.mul_add(b, c), (2.0 * a).mul_add(b, 2.0 * c))
            }),
            _ => self.nearest_single(opcode, [a, b, c]),
        };
        self.flushed(result, true)
    }

    fn nearest_double(&mut self, opcode: Opcode, [a, b, c]: [Slot; 3]) -> Slot {
        match opcode {
            Opcode::Add => self.map2([a, b], |a: f64, b: f64| propagate(a + b, [b, a])),
            Opcode::Sub => self.map2([a, b], |a: f64, b: f64| propagate(a - b, [b, a])),
            Opcode::Mul => self.map2([a, b], |a: f64, b: f64| propagate(a * b, [b, a])),
            Opcode::Div => self.map2([a, b], |a: f64, b: f64| propagate(a / b, [a, b])),
            Opcode::Sqrt => self.map1(a, |a: f64| propagate(a.sqrt(), [a])),
            _ => self.map3([a, b, c], |a: f64, b, c| propagate(a.mul_add(b, c), [b, c, a])),
        }
    }

    /// `abs`, `neg` and `copysign`
    pub(super) fn float_sign(&mut self, opcode: Opcode) -> Result {
        if opcode == Opcode::Copysign {
            let ty = self.ty(&[F32, F64])?;
            let inputs = self.inputs(ty)?;
            let result = match ty {
                F32 => self.map2(inputs, |sign: f32, x: f32| x.copysign(sign)),
                _ => self.map2(inputs, |sign: f64, x: f64| x.copysign(sign)),
            };
            return self.finish(ty, result);
        }
        let ty = self.ty(FLOATS)?;
        let finish =
            FloatModifiers { ftz: ty != F64 && self.flag("ftz"), ..FloatModifiers::default() };
        let [a] = self.inputs(ty)?;
        let a = self.flushed(a, finish.ftz && ty == F32);
        let (format, abs) = (format_of(ty), opcode == Opcode::Abs);
        let result = match ty {
            F32 if abs => self.map1(a, |a: f32| canonical(a.abs())),
            F32 => self.map1(a, |a: f32| canonical(-a)),
            F64 if abs => self.map1(a, |a: f64| propagate(a.abs(), [a])),
            F64 => self.map1(a, |a: f64| propagate(-a, [a])),
            _ => self.each_element(ty, &[a], finish, move |[a, ..]| {
                let x = format.value(a);
                format.round(if abs { x.abs() } else { -x }, Rounding::Nearest)
            }),
        };
        self.finish(ty, result)
    }

    /// `min` and `max`
    pub(super) fn float_extreme(&mut self, opcode: Opcode) -> Result {
        let ty = self.ty(FLOATS)?;
        let finish =
            FloatModifiers { ftz: ty != F64 && self.flag("ftz"), ..FloatModifiers::default() };
        let keeps_nan = ty != F64 && self.flag("NaN");
        let xorsign = ty != F64 && self.flag("xorsign");
        if xorsign {
            self.required(&["abs"])?;
        }
        let inputs: [_; 2] = self.inputs(ty)?;
        let (format, max) = (format_of(ty), opcode == Opcode::Max);
        let result = if ty == F32 && !keeps_nan && !xorsign {
            let inputs = inputs.map(|input| self.flushed(input, finish.ftz));
            let pick = |a: f32, b: f32, first: bool| {
                canonical(if b.is_nan() | (first & !a.is_nan()) { a } else { b })
            };
            if max {
                self.map2(inputs, move |a: f32, b: f32| pick(a, b, a.total_cmp(&b).is_gt()))
            } else {
                self.map2(inputs, move |a: f32, b: f32| pick(a, b, a.total_cmp(&b).is_lt()))
            }
        } else {
            self.each_element(ty, &inputs, finish, move |[a, b, _]| {
                let nan = |bits| format.value(bits).is_nan();
                if keeps_nan && (nan(a) || nan(b)) {
                    format.nan()
                } else if xorsign && !(nan(a) && nan(b)) {
                    let sign = format.sign();
                    extreme(format, a & !sign, b & !sign, max) | (a ^ b) & sign
                } else {
                    extreme(format, a, b, max)
                }
            })
        };
        self.finish(ty, result)
    }
}

/// For operands no wider than `f32`, a value that rounds to their format as the exact result does.
/// Products are exact, and `f64` has digits enough for quotients and roots.
#[inline]
fn before_rounding(opcode: Opcode, mode: Rounding, [a, b, c]: [f64; 3]) -> f64 {
    match opcode {
        Opcode::Add => softfloat::sum_to_odd(a, b, mode),
        Opcode::Sub => softfloat::sum_to_odd(a, -b, mode),
        Opcode::Mul => a * b,
        Opcode::Div => a / b,
        Opcode::Sqrt => a.sqrt(),
        _ => softfloat::sum_to_odd(a * b, c, mode),
    }
}

fn directed_double(opcode: Opcode, directed: Directed, [a, b, c]: [f64; 3]) -> f64 {
    match opcode {
        Opcode::Add => propagate(directed.add(a, b), [b, a]),
        Opcode::Sub => propagate(directed.add(a, -b), [b, a]),
        Opcode::Mul => propagate(directed.mul(a, b), [b, a]),
        Opcode::Div => propagate(directed.div(a, b), [a, b]),
        Opcode::Sqrt => propagate(directed.sqrt(a), [a]),
        _ => propagate(directed.fma(a, b, c), [b, c, a]),
    }
}
