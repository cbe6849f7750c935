//! Linear filtering, with the arithmetic of Hopper's texture unit.
//!
//! NVIDIA documents only that weights have 8 bits after their point. The rest is what the hardware
//! was measured to do, and the tests compare it with results that were recorded there.
//!
//! A *tap* is one of the up to eight texels around a position, and a *slice* is four taps with the
//! same third coordinate.

use super::object::{Texels, normalise, widen_half};
use crate::texture_table::Reading;
use warpguard_ir::{Builder, Reg, ToOperand, op, unless, when};

/// Mantissas keep this many more bits when they are aligned to the largest of their slice.
const GUARD_BITS: u32 = 4;
const WEIGHT_BITS: u32 = 8;
const WHOLE: u32 = 1 << WEIGHT_BITS;

#[derive(Clone, Copy)]
pub struct Weight {
    /// In units of 1/256.
    value: Reg,
    /// Whether it was above 0 before it was rounded. A NaN or an infinity then reaches the result.
    counts: Reg,
}

#[derive(Clone, Copy)]
pub struct Tap {
    /// One channel, as it was loaded.
    pub value: Reg,
    pub weight: Weight,
}

/// The weight of each corner, from the weight of the second texel along each axis. Bit `n` of a
/// corner's index says which texel it takes along axis `n`. The weights add up to exactly 1.
pub fn corner_weights(code: &mut Builder, along: &[Reg]) -> Vec<Weight> {
    let whole = code.compute(op!(Mov.U32, WHOLE));
    let rest = |code: &mut Builder, total: Reg, part: Reg| code.compute(op!(Sub.U32, total, part));
    let share = |code: &mut Builder, total: Reg, weight: Reg| {
        let product = code.compute(op!(Mad.Lo.U32, total, weight, WHOLE / 2));
        code.compute(op!(Shr.U32, product, WEIGHT_BITS))
    };
    let slices = along.get(2).map_or(vec![whole], |&z| vec![rest(code, whole, z), z]);
    let mut values = Vec::new();
    for slice in slices {
        let Some(&x) = along.first() else {
            values.push(slice);
            continue;
        };
        let right = share(code, slice, x);
        let left = rest(code, slice, right);
        let Some(&y) = along.get(1) else {
            values.extend([left, right]);
            continue;
        };
        // The first and the last corner are rounded, and the other two take what is left.
        let before_y = rest(code, whole, y);
        let (first, last) = (share(code, left, before_y), share(code, right, y));
        values.extend([first, rest(code, right, last), rest(code, left, first), last]);
    }
    let weight = |(corner, value): (usize, Reg)| {
        let seconds = along.iter().enumerate().filter(|(axis, _)| corner >> axis & 1 == 1);
        let always = code.compute(op!(Mov.Pred, 1));
        let counts = seconds.fold(always, |so_far, (_, weight)| {
            code.compute(op!(Setp.Ne.And.U32, weight, 0, so_far))
        });
        Weight { value, counts }
    };
    values.into_iter().enumerate().map(weight).collect()
}

/// Sets `result` to the weighted sum of the taps, as a float.
pub fn blend(code: &mut Builder, texels: &Texels, taps: &[Tap], result: Reg) {
    let is_normalised = texels.reads_as(code, Reading::Normalised);
    let (floats, done) = (code.skip_unless(when(is_normalised)), code.label());
    blend_integers(code, texels, taps, result);
    code.push(op!(Bra, done));
    code.place(floats);
    let format = FloatFormat::of(code, texels);
    format.blend(code, taps, result);
    code.push_if(unless(format.is_half), op!(Bra, done));
    widen_half(code, result);
    code.place(done);
}

/// The sum is exact. It is then rounded to a normalised integer of 16 bits, whatever the texels have.
fn blend_integers(code: &mut Builder, texels: &Texels, taps: &[Tap], result: Reg) {
    let zero = code.compute(op!(Mov.B32, 0));
    let add = |sum, tap: &Tap| code.compute(op!(Mad.Lo.S32, tap.value, tap.weight.value, sum));
    let sum = taps.iter().fold(zero, add);
    // An unsigned byte is widened by repeating it, which is a multiplication by 257.
    let is_byte = code.compute(op!(Setp.Eq.U32, texels.bits, 8));
    let widening = code.compute(op!(Selp.B32, 257, 1, is_byte));
    let scaled = code.compute(op!(Mad.Lo.S32, sum, widening, WHOLE / 2));
    code.push(op!(Shr.S32, result, scaled, WEIGHT_BITS));
    // A sum of signed bytes is multiplied by about 1 + 1/128 + 1/32768 instead.
    let coarse = code.compute(op!(Shr.S32, sum, 12));
    let extra = code.compute(op!(Mad.Lo.S32, coarse, 16, sum));
    let extra = code.compute(op!(Add.S32, extra, 64));
    let extra = code.compute(op!(Shr.S32, extra, 7));
    let is_signed_byte = code.compute(op!(And.Pred, is_byte, texels.is_signed));
    code.push_if(when(is_signed_byte), op!(Add.S32, result, sum, extra));
    let largest = code.compute(op!(Selp.B32, 0x7fff, 0xffff, texels.is_signed));
    normalise(code, result, largest);
}

/// The format of the texels, which is that of a half or of a float. The result has it too.
struct FloatFormat {
    is_half: Reg,
    mantissa_bits: Reg,
    /// The bits of a mantissa's leading 1, of an infinity, and of the sign.
    leading_one: Reg,
    infinity: Reg,
    sign: Reg,
    /// All bits but the sign. This is also the NaN that a filter gives.
    magnitude: Reg,
}

/// One tap, taken apart.
struct Term {
    is_negative: Reg,
    /// The value's bits without its sign. A subnormal float counts as 0, and a subnormal half doesn't.
    magnitude: Reg,
    /// The biased exponent, which is at least 1. It is 0 if the tap has no weight.
    exponent: Reg,
    /// With its leading 1, if it has one.
    mantissa: Reg,
    weight: Weight,
}

/// A number that is `mantissa` in units of the last place of `exponent`, divided by 4096.
#[derive(Clone, Copy)]
struct Sum {
    mantissa: Reg,
    exponent: Reg,
}

impl FloatFormat {
    fn of(code: &mut Builder, texels: &Texels) -> FloatFormat {
        let is_half = texels.reads_as(code, Reading::Half);
        let mut choose = |half: u32, float: u32| code.compute(op!(Selp.B32, half, float, is_half));
        FloatFormat {
            is_half,
            mantissa_bits: choose(10, 23),
            leading_one: choose(1 << 10, 1 << 23),
            infinity: choose(0x7c00, 0x7f80_0000),
            sign: choose(1 << 15, 1 << 31),
            magnitude: choose(0x7fff, 0x7fff_ffff),
        }
    }

    fn blend(&self, code: &mut Builder, taps: &[Tap], result: Reg) {
        let terms: Vec<_> = taps.iter().map(|tap| self.term(code, tap)).collect();
        let slices: Vec<_> = terms.chunks(4).map(|slice| add_slice(code, slice)).collect();
        let sum = match &slices[..] {
            [front, back] => add_slices(code, [front, back]),
            _ => slices[0],
        };
        let magnitude = self.round(code, &sum);

        let is_below_zero = code.compute(op!(Setp.Lt.S64, sum.mantissa, 0));
        let [has_plus, has_minus] = [(); 2].map(|()| code.compute(op!(Mov.Pred, 0)));
        let all_are_minus_zero = code.compute(op!(Mov.Pred, 1));
        for Term { is_negative, magnitude, weight: Weight { counts, .. }, .. } in &terms {
            // A NaN counts as an infinity of both signs.
            let is_infinite = code.compute(op!(Setp.Ge.And.U32, magnitude, self.infinity, counts));
            for (found, has_sign) in
                [(has_plus, !when(*is_negative)), (has_minus, when(*is_negative))]
            {
                let fits = code.compute(op!(Setp.Gt.Or.U32, magnitude, self.infinity, has_sign));
                code.push_if(when(is_infinite), op!(Or.Pred, found, found, fits));
            }
            let is_minus_zero = code.compute(op!(Setp.Eq.And.U32, magnitude, 0, is_negative));
            let all = all_are_minus_zero;
            code.push_if(when(*counts), op!(And.Pred, all, all, is_minus_zero));
        }
        let is_negative = code.compute(op!(Or.Pred, is_below_zero, all_are_minus_zero));
        let sign = code.compute(op!(Selp.B32, self.sign, 0, is_negative));
        code.push(op!(Or.B32, result, magnitude, sign));
        code.push_if(when(has_plus), op!(Mov.B32, result, self.infinity));
        code.push_if(when(has_minus), op!(Or.B32, result, self.infinity, self.sign));
        let is_nan = code.compute(op!(And.Pred, has_plus, has_minus));
        code.push_if(when(is_nan), op!(Mov.B32, result, self.magnitude));
    }

    /// Replaces the magnitude of a subnormal float by 0.
    fn flush(&self, code: &mut Builder, magnitude: Reg) -> Reg {
        let is_kept = code.compute(op!(Setp.Ge.Or.U32, magnitude, self.leading_one, self.is_half));
        code.compute(op!(Selp.B32, magnitude, 0, is_kept))
    }

    fn term(&self, code: &mut Builder, &Tap { value, weight }: &Tap) -> Term {
        let is_negative = code.compute(op!(Setp.Gt.U32, value, self.magnitude));
        let magnitude = code.compute(op!(And.B32, value, self.magnitude));
        let magnitude = self.flush(code, magnitude);
        let exponent = code.compute(op!(Shr.U32, magnitude, self.mantissa_bits));
        let exponent = code.compute(op!(Max.U32, exponent, 1));
        let above = self.above_mantissa(code, exponent);
        let mantissa = code.compute(op!(Sub.U32, magnitude, above));
        let has_weight = code.compute(op!(Setp.Ne.U32, weight.value, 0));
        let exponent = code.compute(op!(Selp.B32, exponent, 0, has_weight));
        Term { is_negative, magnitude, exponent, mantissa, weight }
    }

    /// What must be added to a mantissa with its leading 1 to give a value this exponent.
    fn above_mantissa(&self, code: &mut Builder, exponent: Reg) -> Reg {
        let less = code.compute(op!(Sub.U32, exponent, 1));
        code.compute(op!(Shl.B32, less, self.mantissa_bits))
    }

    /// The bits of the sum's magnitude. A tie is rounded away from zero.
    fn round(&self, code: &mut Builder, sum: &Sum) -> Reg {
        /// After cancellation a mantissa moves up by as many bits as it has, and one more is kept.
        const ROOM: u32 = 24;
        const EXTRA_BITS: u32 = GUARD_BITS + WEIGHT_BITS;
        let magnitude = code.compute(op!(Abs.S64, sum.mantissa));
        let highest = code.compute(op!(Bfind.U64, magnitude));
        let exponent = code.compute(op!(Add.S32, sum.exponent, highest));
        let exponent = code.compute(op!(Sub.S32, exponent, self.mantissa_bits));
        let exponent = code.compute(op!(Sub.S32, exponent, EXTRA_BITS));
        let exponent = code.compute(op!(Max.S32, exponent, 1));
        let shift = code.compute(op!(Sub.S32, exponent, sum.exponent));
        let shift = code.compute(op!(Add.S32, shift, EXTRA_BITS + ROOM - 1));
        let raised = code.compute(op!(Shl.B64, magnitude, ROOM));
        let doubled = code.compute(op!(Shr.U64, raised, shift));
        let doubled = code.compute(op!(Cvt.U32.U64, doubled));
        let doubled = code.compute(op!(Add.U32, doubled, 1));
        let mantissa = code.compute(op!(Shr.U32, doubled, 1));
        let above = self.above_mantissa(code, exponent);
        let bits = code.compute(op!(Add.U32, mantissa, above));
        let is_zero = code.compute(op!(Setp.Eq.S64, magnitude, 0));
        let bits = code.compute(op!(Selp.B32, 0, bits, is_zero));
        self.flush(code, bits)
    }
}

fn largest(code: &mut Builder, values: impl Iterator<Item = impl ToOperand>) -> Reg {
    let zero = code.compute(op!(Mov.B32, 0));
    values.fold(zero, |so_far, value| code.compute(op!(Max.U32, so_far, value)))
}

/// Aligns the mantissas to the largest exponent, cuts them towards zero, and adds their products.
fn add_slice(code: &mut Builder, terms: &[Term]) -> Sum {
    let exponent = largest(code, terms.iter().map(|term| term.exponent));
    let mut mantissa = code.compute(op!(Mov.B64, 0));
    for term in terms {
        let below = code.compute(op!(Sub.U32, exponent, term.exponent));
        let aligned = code.compute(op!(Shl.B32, term.mantissa, GUARD_BITS));
        let aligned = code.compute(op!(Shr.U32, aligned, below));
        code.push_if(when(term.is_negative), op!(Neg.S32, aligned, aligned));
        mantissa = code.compute(op!(Mad.Wide.S32, aligned, term.weight.value, mantissa));
    }
    Sum { mantissa, exponent }
}

/// Slices are added at an exponent that is a multiple of 4, and are rounded down to fit that.
fn add_slices(code: &mut Builder, slices: [&Sum; 2]) -> Sum {
    let highest = largest(code, slices.iter().map(|slice| slice.exponent));
    let top = code.compute(op!(Or.B32, highest, 3));
    let [front, back] = slices.map(|slice| {
        let below = code.compute(op!(Sub.U32, top, slice.exponent));
        let raised = code.compute(op!(Shl.B64, slice.mantissa, 3));
        code.compute(op!(Shr.S64, raised, below))
    });
    let exponent = code.compute(op!(Sub.U32, top, 3));
    Sum { mantissa: code.compute(op!(Add.S64, front, back)), exponent }
}
