//! Seeded inputs, heavy in special values. The recording holds only results, so any change here
//! needs a new one.

use warpguard_device::pages::{hash, mix};
use warpguard_ptx::Type;

/// See `forms.txt`.
#[derive(Debug, Clone, Copy)]
pub enum Input {
    Value(Type),
    Count,
    Few,
    Mask,
    Member,
    Tile,
    Segment,
}

impl Input {
    pub fn named(name: &str) -> Input {
        match name {
            "n" => Input::Count,
            "few" => Input::Few,
            "mask" => Input::Mask,
            "member" => Input::Member,
            "tile" => Input::Tile,
            "segment" => Input::Segment,
            _ => panic!("there is no input `${name}`"),
        }
    }

    pub fn ty(self) -> Type {
        if let Input::Value(ty) = self { ty } else { Type::B32 }
    }
}

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = mix(0, self.0);
        self.0
    }

    fn below(&mut self, end: u64) -> u64 {
        self.next() % end
    }

    fn pick(&mut self, values: &[u64]) -> u64 {
        values[self.below(values.len() as u64) as usize]
    }
}

/// The inputs of one case, which is one thread's.
pub fn generate(form: &str, inputs: &[Input], case: u64) -> Vec<u64> {
    let seed = hash(form.as_bytes());
    let (mut random, mut of_warp) = (Random(mix(case, seed)), Random(mix(case / 32, !seed)));
    let lane = case % 32;
    // A partition of the warp, whose fourth group takes no part.
    let groups = 1 + of_warp.below(4);
    let group_of: Vec<u64> = (0..32).map(|_| of_warp.below(groups)).collect();
    let members: Vec<u64> =
        (0..32).filter(|&l| group_of[l as usize] == group_of[lane as usize]).collect();
    let width = 2 << of_warp.below(4);
    let idle_tile = of_warp.below(32) / width;
    let (least, spread) = (of_warp.below(2), of_warp.pick(&[1, 2, 8]));

    let mut values: Vec<u64> = Vec::new();
    for (index, &input) in inputs.iter().enumerate() {
        let related = index > 0 && inputs[index - 1].ty() == input.ty() && random.below(5) == 0;
        values.push(match input {
            Input::Value(Type::Pred) => random.below(2),
            // Equal, opposite and neighbouring values make ties and cancellations.
            Input::Value(ty) if related => {
                values[index - 1]
                    ^ random.pick(&[0, 0, 1, 1 << (ty.bits() - 1), 1 << (ty.bits() - 1) | 1])
            }
            Input::Value(ty) => value(&mut random, ty),
            Input::Count => match random.below(8) {
                0 => random.pick(&[
                    0,
                    31,
                    32,
                    63,
                    64,
                    255,
                    256,
                    257,
                    1 << 16,
                    1 << 31,
                    u32::MAX.into(),
                ]),
                1 | 2 => random.below(70),
                _ => random.below(33),
            },
            Input::Few => least + random.below(spread),
            Input::Mask if group_of[lane as usize] == 3 => 0,
            Input::Mask => members.iter().map(|lane| 1 << lane).sum(),
            Input::Member => random.pick(&members),
            Input::Tile if lane / width == idle_tile => 0,
            Input::Tile => ((1 << width) - 1) << (lane / width * width),
            Input::Segment => (32 - width) << 8,
        });
    }
    values
}

/// The bits of the exponent and of the fraction of a float's elements.
pub fn float_layout(ty: Type) -> Option<(u32, u32)> {
    match ty {
        Type::F16 | Type::F16x2 => Some((5, 10)),
        Type::BF16 | Type::BF16x2 => Some((8, 7)),
        Type::F32 | Type::TF32 => Some((8, 23)),
        Type::F64 => Some((11, 52)),
        _ => None,
    }
}

fn value(random: &mut Random, ty: Type) -> u64 {
    match (ty, float_layout(ty)) {
        (Type::F16x2 | Type::BF16x2, Some(layout)) => {
            float(random, layout) | float(random, layout) << 16
        }
        (_, Some(layout)) => float(random, layout),
        (Type::U16x2 | Type::S16x2, _) => integer(random, 16) | integer(random, 16) << 16,
        // What lies above a byte in its register must not matter.
        (Type::U8 | Type::S8, _) => integer(random, 8) | random.below(256) << 8,
        _ => integer(random, ty.bits()),
    }
}

fn integer(random: &mut Random, bits: u32) -> u64 {
    let top = 1u64 << (bits - 1);
    let value = match random.below(6) {
        0 | 1 => random.pick(&[0, 0, 1, 2, u64::MAX, u64::MAX - 1, top, top - 1, top + 1]),
        2 => (1u64 << random.below(bits.into())).wrapping_add(random.below(3)).wrapping_sub(1),
        3 => ((random.next() as i64 >> (64 - bits)) >> random.below(bits.into())) as u64,
        _ => random.next(),
    };
    value & (top | (top - 1))
}

fn float(random: &mut Random, (exponent, fraction): (u32, u32)) -> u64 {
    let (highest, full) = ((1u64 << exponent) - 1, (1u64 << fraction) - 1);
    let bias = highest / 2;
    let near_one = |offset: i64| bias.saturating_add_signed(offset).min(highest - 1);
    // The edges of the integer types and of the narrower formats.
    let edges = [7, 8, 15, 16, 23, 31, 32, 63, 64, 126, 127, -14, -15, -24, -25, -126, -127, -149];
    let binade = match random.below(10) {
        0 | 1 => random.pick(&[0, 0, 1, 1, highest - 1]),
        2 => highest,
        3 | 4 => random.pick(&edges.map(near_one)),
        5 => random.below(highest),
        6 | 7 => near_one(random.below(3) as i64 - 1),
        _ => near_one(random.below(16) as i64 - 6),
    };
    let digits = match random.below(8) {
        0 | 1 => 0,
        2 | 3 => random.pick(&[1, full, full, full - 1, full / 2 + 1]),
        4 => random.next() << random.below(fraction.into()),
        _ => random.next(),
    };
    (random.below(2) << exponent | binade) << fraction | digits & full
}
