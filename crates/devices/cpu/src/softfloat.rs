//! Floating-point formats and rounding modes that the processor doesn't offer.
//!
//! Formats up to `f32` are computed in `f64`, exactly or rounded to odd, and then rounded once.
//! Directed `f64` arithmetic is `rustc_apfloat`'s.

use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    /// To nearest, with ties away from zero.
    Away,
    Zero,
    Down,
    Up,
}

impl Rounding {
    /// Rounds to a whole number.
    pub fn integral(self, x: f64) -> f64 {
        match self {
            Rounding::Nearest => x.round_ties_even(),
            Rounding::Away => x.round(),
            Rounding::Zero => x.trunc(),
            Rounding::Down => x.floor(),
            Rounding::Up => x.ceil(),
        }
    }

    /// Whether this is a directed mode that rounds a number of this sign away from zero.
    fn enlarges(self, negative: bool) -> bool {
        self == if negative { Rounding::Down } else { Rounding::Up }
    }
}

/// A binary floating-point format, by the bits of its exponent and its fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Format {
    exponent: u32,
    pub fraction: u32,
    /// The bits of the largest finite value.
    pub largest: u64,
}

impl Format {
    pub const F16: Format = Format::ieee(5, 10);
    pub const BF16: Format = Format::ieee(8, 7);
    pub const TF32: Format = Format::ieee(8, 10);
    pub const F32: Format = Format::ieee(8, 23);
    pub const F64: Format = Format::ieee(11, 52);
    pub const E5M2: Format = Format::ieee(5, 2);
    /// It has no infinity, and one NaN of each sign.
    pub const E4M3: Format = Format { exponent: 4, fraction: 3, largest: 0x7E };

    const fn ieee(exponent: u32, fraction: u32) -> Format {
        Format { exponent, fraction, largest: (((1 << exponent) - 1) << fraction) - 1 }
    }

    pub const fn bits(self) -> u32 {
        1 + self.exponent + self.fraction
    }

    pub const fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The NaN that the GPU makes in all formats but `f64`.
    pub const fn nan(self) -> u64 {
        self.sign() - 1
    }

    const fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent - 1))
    }

    /// Zero in place of a subnormal number.
    #[inline]
    pub fn flush(self, bits: u64) -> u64 {
        if (bits & self.nan()) >> self.fraction == 0 { bits & self.sign() } else { bits }
    }

    /// The exact value. It ignores bits above the format's, and the payload of a NaN.
    #[inline]
    pub fn value(self, bits: u64) -> f64 {
        match self.bits() {
            64 => return f64::from_bits(bits),
            32 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let magnitude = bits & self.nan();
        let value = if magnitude == self.nan() || magnitude > self.largest + 1 {
            f64::NAN
        } else if magnitude > self.largest {
            f64::INFINITY
        } else {
            let binade = (magnitude >> self.fraction).saturating_sub(1);
            let exponent = binade as i32 + self.least_exponent() - self.fraction as i32;
            (magnitude - (binade << self.fraction)) as f64 * power_of_two(exponent)
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    #[inline]
    pub fn round(self, x: f64, mode: Rounding) -> u64 {
        if self.bits() == 32 && mode == Rounding::Nearest && !x.is_nan() {
            return (x as f32).to_bits().into();
        }
        let (bits, negative) = (x.abs().to_bits(), x.is_sign_negative());
        if x.is_nan() {
            self.nan()
        } else if x.is_infinite() {
            (self.largest + 1) | (u64::from(negative) * self.sign())
        } else {
            let binade = (bits >> 52).saturating_sub(1);
            self.round_scaled(negative, bits - (binade << 52), binade as i32 - 1074, mode)
        }
    }

    /// With `ftz`, gives zero if the result would be subnormal even with all its digits. That can
    /// be so for a value that [`round`](Self::round) takes up to the least normal number.
    #[inline]
    pub fn round_or_flush(self, x: f64, mode: Rounding, ftz: bool) -> u64 {
        let bits = self.round(x, mode);
        let small = |bits: u64| bits & self.nan() < 2 << self.fraction;
        let flushes = ftz && small(bits) && small(self.round(2.0 * x, mode));
        if flushes { bits & self.sign() } else { bits }
    }

    /// Rounds `digits * 2^exponent`.
    #[inline]
    pub fn round_scaled(self, negative: bool, digits: u64, exponent: i32, mode: Rounding) -> u64 {
        let sign = u64::from(negative) * self.sign();
        let Some(top) = digits.checked_ilog2() else { return sign };
        let binade = (exponent + top as i32).max(self.least_exponent());
        let dropped = binade - self.fraction as i32 - exponent;
        let fixed = (u128::from(digits) << 64 >> dropped.clamp(0, 127)) << (-dropped).max(0);
        let (kept, rest) = ((fixed >> 64) as u64, fixed as u64);
        let half = 1 << 63;
        let up = match mode {
            Rounding::Nearest => rest > half || (rest == half && kept & 1 == 1),
            Rounding::Away => rest >= half,
            _ => mode.enlarges(negative) && (rest != 0 || kept == 0),
        };
        let base = ((binade - self.least_exponent()) as u64) << self.fraction;
        let overflows =
            matches!(mode, Rounding::Nearest | Rounding::Away) || mode.enlarges(negative);
        sign | (base + kept + u64::from(up)).min(self.largest + u64::from(overflows))
    }
}

#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// `a + b`, such that rounding it to a narrower format in `mode` rounds the exact sum.
#[inline]
pub fn sum_to_odd(a: f64, b: f64, mode: Rounding) -> f64 {
    let sum = a + b;
    if sum == 0.0 && mode == Rounding::Down {
        return -(-a - b);
    }
    let from_b = sum - a;
    let error = (a - (sum - from_b)) + (b - from_b);
    if !sum.is_finite() || error == 0.0 || sum.to_bits() & 1 == 1 {
        sum
    } else if error > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}

/// Arithmetic on `f64` in one rounding mode. Which NaN it gives is unspecified.
#[derive(Clone, Copy)]
pub struct Directed(pub Rounding);

impl Directed {
    fn apply<const N: usize>(self, x: [f64; N], f: impl Fn([Double; N], Round) -> Double) -> f64 {
        let round = match self.0 {
            Rounding::Nearest => Round::NearestTiesToEven,
            Rounding::Away => Round::NearestTiesToAway,
            Rounding::Zero => Round::TowardZero,
            Rounding::Down => Round::TowardNegative,
            Rounding::Up => Round::TowardPositive,
        };
        f64::from_bits(f(x.map(|x| Double::from_bits(x.to_bits().into())), round).to_bits() as u64)
    }

    pub fn add(self, a: f64, b: f64) -> f64 {
        self.apply([a, b], |[a, b], round| a.add_r(b, round).value)
    }

    pub fn mul(self, a: f64, b: f64) -> f64 {
        self.apply([a, b], |[a, b], round| a.mul_r(b, round).value)
    }

    pub fn div(self, a: f64, b: f64) -> f64 {
        self.apply([a, b], |[a, b], round| a.div_r(b, round).value)
    }

    pub fn fma(self, a: f64, b: f64, c: f64) -> f64 {
        self.apply([a, b, c], |[a, b, c], round| a.mul_add_r(b, c, round).value)
    }

    pub fn sqrt(self, a: f64) -> f64 {
        // Scaling keeps the residual from underflowing. No root is subnormal, so it is exact.
        let scale = power_of_two(if a < 1.0 { 200 } else { 0 });
        let a = a * scale * scale;
        let root = a.sqrt();
        let excess = root.mul_add(root, -a);
        let root = match self.0 {
            Rounding::Up if excess < 0.0 => root.next_up(),
            Rounding::Down | Rounding::Zero if excess > 0.0 => root.next_down(),
            _ => root,
        };
        root / scale
    }
}
