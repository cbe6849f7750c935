//! Seeded contents for buffers.
//!
//! The values are part of the file format, since a fault's ID holds only for the same data. So they
//! come from the raw ChaCha8 stream by arithmetic that is written here and is the same on every
//! platform, and not from a library's distributions, which may change.

use crate::number::Typed;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use twox_hash::XxHash3_64;
use warpguard_device::ElementType;
use warpguard_input::suggest;
use warpguard_input::toml::Node;
use warpguard_input::toml::Number::{self, Float, Int};
use warpguard_input::toml::Result;

/// Each `fill`, and the keys that go with it.
pub const FILLS: [(&str, &[&str]); 5] = [
    ("zeros", &[]),
    ("constant", &["value"]),
    ("uniform", &["low", "high", "seed"]),
    ("normal", &["mean", "std", "seed"]),
    ("iota", &["start", "step"]),
];

/// Makes the elements of a buffer that has a `fill`.
#[derive(Debug, Clone)]
pub enum Generator {
    Constant(Number),
    Uniform { low: Number, high: Number, random: Box<ChaCha8Rng> },
    Normal { mean: f64, std: f64, random: Box<ChaCha8Rng> },
    Iota { start: Number, step: Number },
}

impl Generator {
    /// The keys that go with this value of `fill`.
    pub fn keys(fill: Node) -> Result<&'static [&'static str]> {
        let name = &*fill.word()?;
        let found = FILLS.iter().find(|(known, _)| *known == name).map(|(_, keys)| *keys);
        found.ok_or_else(|| {
            fill.error(format!("unknown fill `{name}`; {}", suggest(name, &FILLS.map(|f| f.0))))
        })
    }

    /// Reads the generator of a buffer that has `count` elements and a `fill` with known
    /// [keys](Self::keys). `seed` is the workload's.
    pub fn read(buffer: Node, fill: Node, ty: ElementType, count: u64, seed: u64) -> Result<Self> {
        let finite = |node: Node| match element(node, ty)? {
            number if number.to_f64().is_finite() => Ok(number),
            _ => Err(node.expected("a finite number")),
        };
        let or = |key, default| {
            Ok::<_, warpguard_input::toml::Error>(buffer.read(key, finite)?.unwrap_or(Int(default)))
        };
        Ok(match &*fill.word()? {
            "constant" => Generator::Constant(element(buffer.require("value", "1")?, ty)?),
            "uniform" => {
                let low = or("low", 0)?;
                let high = if ty.is_float() {
                    or("high", 1)?
                } else {
                    finite(buffer.require("high", "99")?)?
                };
                if matches!((low, high), (Int(low), Int(high)) if low > high)
                    || low.to_f64() > high.to_f64()
                {
                    return Err(
                        fill.error("`low` is above `high`; set both, with `low` the smaller")
                    );
                }
                Generator::Uniform { low, high, random: stream(buffer, seed)? }
            }
            "normal" if !ty.is_float() => {
                return Err(fill.error(format!("`normal` makes floats; for {ty} use `uniform`")));
            }
            "normal" => {
                let (mean, std) = (or("mean", 0)?.to_f64(), or("std", 1)?.to_f64());
                if std < 0.0 {
                    return Err(fill.error("`std` is negative; make it 0 or more"));
                }
                Generator::Normal { mean, std, random: stream(buffer, seed)? }
            }
            "iota" => {
                let start = or("start", 0)?;
                // An unsigned sequence may count down.
                let step_type = if ty.is_float() { ty } else { ElementType::I64 };
                let step = buffer.read("step", |node| element(node, step_type))?.unwrap_or(Int(1));
                let overflow =
                    |problem| fill.error(format!("the sequence goes too far: {problem}"));
                iota(ty, start, step, count - 1).check(ty).map_err(overflow)?;
                Generator::Iota { start, step }
            }
            _ => Generator::Constant(Int(0)),
        })
    }

    /// The element at `index`. Elements must be asked for in order, from 0.
    pub fn next(&mut self, ty: ElementType, index: u64) -> Number {
        match self {
            Generator::Constant(value) => *value,
            Generator::Uniform { low: Int(low), high: Int(high), random } if !ty.is_float() => {
                let choices = (*high - *low + 1) as u128;
                Int(*low + ((u128::from(random.next_u64()) * choices) >> 64) as i128)
            }
            Generator::Uniform { low, high, random } => {
                let share = unit(random);
                Float(low.to_f64() * (1.0 - share) + high.to_f64() * share)
            }
            Generator::Normal { mean, std, random } => {
                Float(*mean + *std * standard_normal(random))
            }
            Generator::Iota { start, step } => iota(ty, *start, *step, index),
        }
    }
}

/// Reads a number, and checks that it fits `ty`.
pub fn element(node: Node, ty: ElementType) -> Result<Number> {
    let number = node.number()?;
    number.check(ty).map_err(|problem| node.error(format!("`{}`: {problem}", node.key)))?;
    Ok(number)
}

/// The random stream of a buffer. It depends on the workload's seed and the buffer's name, so
/// adding or moving another buffer doesn't change it. If the buffer has its own `seed`, the stream
/// depends on that alone, so two buffers can be given equal contents.
fn stream(buffer: Node, seed: u64) -> Result<Box<ChaCha8Rng>> {
    let (seed, name) = match buffer.read("seed", |node| node.integer(0..=u64::MAX))? {
        Some(buffer_seed) => (buffer_seed, 0),
        None => (seed, XxHash3_64::oneshot(buffer.key.as_bytes())),
    };
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8..16].copy_from_slice(&name.to_le_bytes());
    Ok(Box::new(ChaCha8Rng::from_seed(key)))
}

/// A uniform number that is at least 0 and less than 1.
fn unit(random: &mut ChaCha8Rng) -> f64 {
    (random.next_u64() >> 11) as f64 / (1u64 << 53) as f64
}

/// Marsaglia's polar method. The logarithm is `libm`'s because the system's varies.
fn standard_normal(random: &mut ChaCha8Rng) -> f64 {
    loop {
        let (x, y) = (2.0 * unit(random) - 1.0, 2.0 * unit(random) - 1.0);
        let square = x * x + y * y;
        if square > 0.0 && square < 1.0 {
            return x * (-2.0 * libm::log(square) / square).sqrt();
        }
    }
}

fn iota(ty: ElementType, start: Number, step: Number, index: u64) -> Number {
    match (start, step) {
        (Int(start), Int(step)) if !ty.is_float() => Int(start + step * i128::from(index)),
        _ => Float(start.to_f64() + step.to_f64() * index as f64),
    }
}
