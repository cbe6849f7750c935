//! Turns a floating-point coordinate into the indices of texels, as the texture unit does.
//!
//! The unit works in fixed point. It cuts a normalised coordinate to a few bits before it multiplies
//! that by the size. It rounds the position between two texels to a multiple of 1/256.

use super::object::Object;
use crate::texture_table::{AddressMode, offset};
use warpguard_ir::{Builder, Operand, Reg, op, when};

/// A position has this many bits after its point, which is one more than a weight has.
const POSITION_BITS: u32 = 9;
/// A coordinate is limited to this, which is an even number of periods, and beyond any texture.
const LARGEST: f32 = (1 << 28) as f32;

/// One coordinate of a sample, and the texture along that axis.
pub struct Axis {
    /// In texels. It lies near the texture, or in the first two periods of a repeating one.
    position: Reg,
    size: Reg,
    mode: Reg,
    repeats: Reg,
}

/// A texel's index along one axis. It is always a valid one, even if the texel is in the border.
#[derive(Clone, Copy)]
pub struct Index {
    pub value: Reg,
    pub is_inside: Reg,
}

/// The two texels around a position.
pub struct Neighbours {
    pub indices: [Index; 2],
    /// The second's weight, from 0 to 255 in units of 1/256.
    pub weight: Reg,
}

fn float(value: f32) -> Operand {
    Operand::F32(value.to_bits())
}

impl Index {
    /// The texel in which a coordinate lies that isn't normalised. Most textures are read so, and
    /// this is much shorter than [`Axis::nearest`]. Such a texture never repeats.
    pub fn containing(code: &mut Builder, object: Object, axis: usize, coordinate: Reg) -> Index {
        let size = object.size(code, axis);
        let mode = object.byte(code, offset::ADDRESS_MODES + axis as i64);
        let index = code.compute(op!(Cvt.Rmi.Ftz.S32.F32, coordinate));
        Index::clamped(code, index, size, mode)
    }

    fn clamped(code: &mut Builder, index: Reg, size: Reg, mode: Reg) -> Index {
        let last = code.compute(op!(Sub.S32, size, 1));
        let value = code.compute(op!(Max.S32, index, 0));
        let value = code.compute(op!(Min.S32, value, last));
        let has_no_border = code.compute(op!(Setp.Ne.U32, mode, AddressMode::Border as u32));
        Index { value, is_inside: code.compute(op!(Setp.Eq.Or.S32, value, index, has_no_border)) }
    }
}

impl Axis {
    pub fn new(code: &mut Builder, object: Object, axis: usize, coordinate: Reg) -> Axis {
        let size = object.size(code, axis);
        let mode = object.byte(code, offset::ADDRESS_MODES + axis as i64);
        let wraps = code.compute(op!(Setp.Eq.U32, mode, AddressMode::Wrap as u32));
        let repeats = code.compute(op!(Setp.Eq.Or.U32, mode, AddressMode::Mirror as u32, wraps));
        let bits = object.byte(code, offset::FRACTION_BITS + axis as i64);
        let is_normalised = code.compute(op!(Setp.Ne.U32, bits, 0));
        let bits = code.compute(op!(Max.U32, bits, POSITION_BITS));

        // A NaN and a subnormal number count as 0.
        let is_nan = code.compute(op!(Setp.Nan.F32, coordinate, coordinate));
        let number = code.compute(op!(Selp.F32, float(0.0), coordinate, is_nan));
        let number = code.compute(op!(Min.F32, number, float(LARGEST)));
        let number = code.compute(op!(Max.F32, number, float(-LARGEST)));
        let scale = code.compute(op!(Mad.Lo.U32, bits, 1 << 23, 1f32.to_bits()));
        let scaled = code.compute(op!(Mul.Rn.Ftz.F32, number, scale));
        let fixed = code.compute(op!(Cvt.Rmi.S64.F32, scaled));

        let two_periods = code.compute(op!(Shl.B64, 2, bits));
        let last = code.compute(op!(Sub.S64, two_periods, 1));
        let within = code.compute(op!(And.B64, fixed, last));
        let fixed = code.compute(op!(Selp.B64, within, fixed, repeats));
        let fixed = code.compute(op!(Cvt.Sat.S32.S64, fixed));
        let texels_per_unit = code.compute(op!(Selp.B32, size, 1, is_normalised));
        let product = code.compute(op!(Mul.Wide.S32, fixed, texels_per_unit));
        let extra_bits = code.compute(op!(Sub.U32, bits, POSITION_BITS));
        let position = code.compute(op!(Shr.S64, product, extra_bits));

        // From two texels outside, all neighbours are the edge or the border.
        let margin = 2 << POSITION_BITS;
        let end = code.compute(op!(Mad.Lo.S32, size, 2 << POSITION_BITS, margin));
        let position = code.compute(op!(Cvt.Sat.S32.S64, position));
        let position = code.compute(op!(Max.S32, position, -margin));
        Axis { position: code.compute(op!(Min.S32, position, end)), size, mode, repeats }
    }

    /// The texel in which the position lies.
    pub fn nearest(&self, code: &mut Builder) -> Index {
        let index = code.compute(op!(Shr.S32, self.position, POSITION_BITS));
        self.resolve(code, index)
    }

    /// The texels whose centres lie around the position, for a gather.
    pub fn gathered(&self, code: &mut Builder) -> Neighbours {
        let from_centre = self.distance_from_first_centre(code);
        self.neighbours(code, from_centre)
    }

    /// As [`gathered`](Self::gathered), for a filter. Where that clamps, it clamps the position, so
    /// the texel at the edge gets the whole weight.
    pub fn filtered(&self, code: &mut Builder) -> Neighbours {
        let from_centre = self.distance_from_first_centre(code);
        let clamps = code.compute(op!(Setp.Eq.U32, self.mode, AddressMode::Clamp as u32));
        let last_centre = code.compute(op!(Mad.Lo.S32, self.size, 256, -256));
        code.push_if(when(clamps), op!(Max.S32, from_centre, from_centre, 0));
        code.push_if(when(clamps), op!(Min.S32, from_centre, from_centre, last_centre));
        self.neighbours(code, from_centre)
    }

    /// In units of 1/256 of a texel, rounded to the nearest.
    fn distance_from_first_centre(&self, code: &mut Builder) -> Reg {
        let shifted = code.compute(op!(Add.S32, self.position, 1 - 256));
        code.compute(op!(Shr.S32, shifted, 1))
    }

    fn neighbours(&self, code: &mut Builder, from_centre: Reg) -> Neighbours {
        let first = code.compute(op!(Shr.S32, from_centre, 8));
        let second = code.compute(op!(Add.S32, first, 1));
        let indices = [first, second].map(|index| self.resolve(code, index));
        Neighbours { indices, weight: code.compute(op!(And.B32, from_centre, 255)) }
    }

    /// Applies the address mode. Where the texture repeats, `index` is from -1 to twice the size.
    fn resolve(&self, code: &mut Builder, index: Reg) -> Index {
        let last = code.compute(op!(Sub.S32, self.size, 1));
        let twice = code.compute(op!(Add.S32, self.size, self.size));
        // Of a number and that number minus a period, the lesser as unsigned is the remainder.
        let remainder = |code: &mut Builder, number: Reg, period: Reg| {
            let reduced = code.compute(op!(Sub.S32, number, period));
            code.compute(op!(Min.U32, number, reduced))
        };
        let raised = code.compute(op!(Add.S32, index, twice));
        let in_two_periods = code.compute(op!(Min.U32, index, raised));
        let in_two_periods = remainder(code, in_two_periods, twice);
        let wrapped = remainder(code, in_two_periods, self.size);
        let reflected = code.compute(op!(Sub.S32, last, wrapped));
        let is_second = code.compute(op!(Setp.Ge.U32, in_two_periods, self.size));
        let mirror = AddressMode::Mirror as u32;
        let is_reflected = code.compute(op!(Setp.Eq.And.U32, self.mode, mirror, is_second));
        let repeated = code.compute(op!(Selp.B32, reflected, wrapped, is_reflected));

        let clamped = Index::clamped(code, index, self.size, self.mode);
        let value = code.compute(op!(Selp.B32, repeated, clamped.value, self.repeats));
        Index { value, ..clamped }
    }
}
