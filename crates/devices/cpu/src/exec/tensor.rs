//! The arithmetic of tensor cores.
//!
//! A fused sum takes exact products and the accumulator. With E the largest of their exponents, where
//! that of a product is the sum of its factors', each is cut toward zero at 2^(E - F). They are added
//! exactly, and the sum is cut toward zero for `f32` and rounded to nearest for `f16`. A long dot
//! product is a chain of such sums. All steps are exact in `f64`.

use super::context::{Context, ExecResult};
use super::extensions::Extensions;
use super::vector::Handler;
use crate::machine::{LANES, first_lane};
use crate::program::Op;
use crate::softfloat::power_of_two;
use half::{bf16, f16};
use warpguard_device::{FaultKind, TensorCores};
use warpguard_ir::{Mma, Type};

/// The staging area for A, B, and C or D. An `mma` has more registers than an [`Op`] can name, so
/// its operands are copied here first.
pub type StagingArea = [[u32; LANES]; 12];
/// The first row of A, of B, and of C or D in the staging area.
pub const OPERANDS: [usize; 3] = [0, 4, 8];

const INPUTS: [Type; 3] = [Type::F16, Type::BF16, Type::TF32];
/// The exponent of a zero, which takes no part in E.
const ZERO_EXPONENT: i32 = -400;

type Row = [f64; 8];

/// Encodes an `mma`'s form, and the tensor cores' arithmetic, as an operation's immediate.
pub fn pack(form: Mma, cores: TensorCores) -> i64 {
    let input = INPUTS.iter().position(|ty| *ty == form.input).unwrap_or(0) as u8;
    let (fused, fraction) = match cores {
        TensorCores::Hopper => (form.k, 25),
        TensorCores::Ampere => (4 * form.packing(), 24),
    };
    let half = u8::from(form.accumulator == Type::F16);
    i64::from_le_bytes([form.k as u8, input, half, fused as u8, fraction, 0, 0, 0])
}

impl Extensions {
    /// The handler that copies the four inputs to the staging area, from the row in the immediate
    /// on.
    pub fn stage(self) -> Handler {
        self.handler(
            #[inline(always)]
            |_, Context { registers, block, .. }, op, _| {
                let rows = block.stage[op.immediate as usize..].iter_mut();
                rows.zip(op.inputs).for_each(|(row, slot)| *row = *registers.row(slot));
                Ok(())
            },
        )
    }

    /// The handler that copies the staging area's row in the immediate to the output.
    pub fn unstage(self) -> Handler {
        self.handler(
            #[inline(always)]
            |_, Context { registers, block, .. }, op, on| {
                registers.set_row(op.outputs[0], block.stage[op.immediate as usize], on);
                Ok(())
            },
        )
    }

    /// The handler that multiplies the staged tiles. Its immediate comes from [`pack`].
    pub fn multiply_tiles(self) -> Handler {
        self.handler(
            #[inline(always)]
            |_, context, op, on| multiply(context, op, on),
        )
    }
}

/// A value's exponent. Subnormal numbers count as having the `least` one.
#[inline(always)]
fn exponent(value: f64, least: i32) -> i32 {
    let unbiased = (value.to_bits() >> 52 & 0x7FF) as i32 - 1023;
    if value == 0.0 { ZERO_EXPONENT } else { unbiased.clamp(least, 128) }
}

#[inline(always)]
fn element(register: u32, ty: Type, part: usize) -> f64 {
    let half = (register >> (16 * part)) as u16;
    match ty {
        Type::F16 => f16::from_bits(half).to_f32_const().into(),
        Type::BF16 => bf16::from_bits(half).to_f32().into(),
        Type::TF32 => f32::from_bits(register >> 13 << 13).into(),
        _ => f32::from_bits(register).into(),
    }
}

/// The nearest value of the accumulator's type, in the direction in which that is rounded.
#[inline(always)]
fn round(sum: f64, half: bool) -> f64 {
    let (least, digits, end) =
        if half { (-14, 10, 65536.0) } else { (-126, 23, power_of_two(128)) };
    let unit = exponent(sum, least).max(least) - digits;
    let units = sum * power_of_two(-unit);
    // Adding zero takes the sign off a zero.
    let near =
        if half { units.round_ties_even() } else { units.trunc() } * power_of_two(unit) + 0.0;
    if near.abs() >= end { near * f64::INFINITY } else { near }
}

#[inline(always)]
fn multiply(context: &mut Context, op: &Op, on: u32) -> ExecResult {
    if on != u32::MAX {
        let what = "it needs all 32 threads of a warp at once".into();
        return Err(context.fault(FaultKind::IllegalInstruction, op, first_lane(on), what));
    }
    let [k, input, half, fused, fraction, ..] = op.immediate.to_le_bytes().map(usize::from);
    let (input, half, stage) = (INPUTS[input], half == 1, &mut context.block.stage);
    let (packing, least) =
        (32 / input.bits() as usize, if input == Type::F16 { -14 } else { -126 });
    // For a term: its register, its lane among four, and its part of that register.
    let position = |term: usize| (term / (4 * packing), term / packing % 4, term % packing);
    let (mut b, mut b_exponents) = ([[0.0; 8]; 16], [[0; 8]; 16]);
    for term in 0..k {
        let (register, lane, part) = position(term);
        for column in 0..8 {
            b[term][column] =
                element(stage[OPERANDS[1] + register][4 * column + lane], input, part);
            b_exponents[term][column] = exponent(b[term][column], least);
        }
    }
    for row in 0..16 {
        let (lanes, upper) = (4 * (row % 8), row / 8);
        let mut a = [0.0; 16];
        for (term, value) in a.iter_mut().enumerate().take(k) {
            let (register, lane, part) = position(term);
            *value = element(stage[OPERANDS[0] + 2 * register + upper][lanes + lane], input, part);
        }
        let place = |column: usize| OPERANDS[2] + if half { upper } else { 2 * upper + column % 2 };
        let mut sums: Row = [0.0; 8];
        for (column, value) in sums.iter_mut().enumerate() {
            let (ty, part) = if half { (Type::F16, column % 2) } else { (Type::F32, 0) };
            *value = element(stage[place(column)][lanes + column / 2], ty, part);
        }
        for first in (0..k).step_by(fused) {
            let terms = first..first + fused;
            let factors = (&a[terms.clone()], &b[terms.clone()], &b_exponents[terms]);
            fuse(&mut sums, factors, least, fraction as i32, half);
        }
        for (column, sum) in sums.into_iter().enumerate() {
            let register = &mut stage[place(column)][lanes + column / 2];
            let narrow =
                || if sum.is_nan() { 0x7FFF } else { f16::from_f32(sum as f32).to_bits().into() };
            *register = match (half, column % 2) {
                (true, 0) => narrow(),
                (true, _) => *register | narrow() << 16,
                _ if sum.is_nan() => 0x7FFF_FFFF,
                _ => (sum as f32).to_bits(),
            };
        }
    }
    Ok(())
}

/// Adds one fused sum of products to each of a row's sums. Infinities and NaNs go through the same
/// steps, and come out as they would of any sum.
#[inline(always)]
fn fuse(
    sums: &mut Row,
    (a, b, b_exponents): (&[f64], &[Row], &[[i32; 8]]),
    least: i32,
    fraction: i32,
    half: bool,
) {
    let mut largest = [0; 8];
    for column in 0..8 {
        largest[column] = exponent(sums[column], if half { -14 } else { -126 });
    }
    for (a, b) in a.iter().zip(b_exponents) {
        let a_exponent = exponent(*a, least);
        (0..8).for_each(|column| largest[column] = largest[column].max(a_exponent + b[column]));
    }
    let (mut scale, mut total) = ([0.0; 8], [0.0; 8]);
    for column in 0..8 {
        scale[column] = power_of_two(fraction - largest[column]);
        total[column] = (sums[column] * scale[column]).trunc();
    }
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|column| total[column] += (a * b[column] * scale[column]).trunc());
    }
    for column in 0..8 {
        sums[column] = round(total[column] * power_of_two(largest[column] - fraction), half);
    }
}
