//! Numbers as the file writes them, and as the device stores them.

use half::{bf16, f16};
use std::ops::RangeInclusive;
use warpguard_device::ElementType::{self, *};

use warpguard_input::toml::Number;

/// A number as a value of one of the device's types.
pub trait Typed {
    /// Appends the little-endian form. The number must [fit](Self::check).
    fn store(self, ty: ElementType, bytes: &mut Vec<u8>);

    /// Fails if the type can't hold this number. Rounding a float is fine, but overflow is not.
    fn check(self, ty: ElementType) -> Result<(), String>;
}

impl Typed for Number {
    fn store(self, ty: ElementType, bytes: &mut Vec<u8>) {
        // The `const` conversions are in software. The others round differently by processor.
        let bits: u64 = match (ty, self) {
            (F16, _) => f16::from_f64_const(self.to_f64()).to_bits().into(),
            (Bf16, _) => bf16::from_f64_const(self.to_f64()).to_bits().into(),
            (F32, _) => (self.to_f64() as f32).to_bits().into(),
            (F64, _) => self.to_f64().to_bits(),
            (_, Number::Int(value)) => value as u64,
            (_, Number::Float(value)) => value as i64 as u64,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..ty.size()]);
    }

    fn check(self, ty: ElementType) -> Result<(), String> {
        let largest = match ty {
            F16 => f16::MAX.to_f64(),
            Bf16 => bf16::MAX.to_f64(),
            // 3.4028235e38, as C prints FLT_MAX, lies just above it.
            F32 => 3.4028235e38,
            F64 => f64::MAX,
            _ => return check_integer(self, ty),
        };
        match self.to_f64() {
            value if value.is_finite() && value.abs() > largest => {
                Err(format!("{value:e} is too large for {ty}; use a wider type, or `inf`"))
            }
            _ => Ok(()),
        }
    }
}

fn check_integer(number: Number, ty: ElementType) -> Result<(), String> {
    let range = integer_range(ty);
    let (low, high) = (range.start(), range.end());
    match number {
        Number::Int(value) if range.contains(&value) => Ok(()),
        Number::Int(value) => Err(format!("{value} doesn't fit {ty}, which holds {low} to {high}")),
        Number::Float(value) => Err(format!("{ty} takes a whole number, not {value:?}")),
    }
}

fn integer_range(ty: ElementType) -> RangeInclusive<i128> {
    let bits = 8 * ty.size();
    match ty {
        I8 | I16 | I32 | I64 => -(1 << (bits - 1))..=(1 << (bits - 1)) - 1,
        _ => 0..=(1 << bits) - 1,
    }
}
