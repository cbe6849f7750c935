//! Reads an object's descriptor, and the texels that it describes.

use crate::texture_table::{Access, ENTRIES, ENTRY_BYTES, Reading, offset};
use warpguard_ir::{Builder, Instruction, Operand, Origin, Reg, ToOperand, Type, at, op, when};

/// A texture or a surface. The register holds the address of its descriptor.
#[derive(Clone, Copy)]
pub struct Object(pub Reg);

/// Where an object's texels lie, and what they consist of.
pub struct Texels {
    object: Object,
    base: Reg,
    channel_bytes: Reg,
    channels: Reg,
    /// The bits of one channel.
    pub bits: Reg,
    pub bytes: Reg,
    pub is_signed: Reg,
    pub reading: Reg,
}

/// Ends the launch where `condition` holds, at the line of the original instruction.
pub fn trap_if(code: &mut Builder, condition: Reg, origin: Origin) {
    code.push_if(when(condition), Instruction { origin, ..op!(Trap) });
}

impl Object {
    /// The object with this handle. The thread traps unless there is one that allows the access.
    pub fn find(
        code: &mut Builder,
        table: u64,
        handle: Reg,
        access: Access,
        origin: Origin,
    ) -> Object {
        let index = code.compute(op!(Cvt.U32.U64, handle));
        let index = code.compute(op!(Min.U32, index, ENTRIES - 1));
        let table = code.compute(op!(Mov.U64, table));
        let entry = code.compute(op!(Mad.Wide.U32, index, ENTRY_BYTES, table));
        let allowed = op!(Ld.Global.Nc.U16, at(entry, offset::ACCESSES));
        let allowed = code.compute_as(Type::B32, allowed);
        let allowed = code.compute(op!(And.B32, allowed, u32::from(access.bit())));
        let is_refused = code.compute(op!(Setp.Eq.B32, allowed, 0));
        trap_if(code, is_refused, origin);
        Object(entry)
    }

    /// A field of 32 bits.
    pub fn word(self, code: &mut Builder, field: i64) -> Reg {
        code.compute(op!(Ld.Global.Nc.U32, at(self.0, field)))
    }

    /// A field of 8 bits, in a register of 32.
    pub fn byte(self, code: &mut Builder, field: i64) -> Reg {
        code.compute_as(Type::B32, op!(Ld.Global.Nc.U8, at(self.0, field)))
    }

    pub fn flag(self, code: &mut Builder, field: i64) -> Reg {
        let value = self.byte(code, field);
        code.compute(op!(Setp.Ne.B32, value, 0))
    }

    /// The number of texels along an axis. The layers count as the third.
    pub fn size(self, code: &mut Builder, axis: usize) -> Reg {
        self.word(code, offset::SIZE + 4 * axis as i64)
    }

    pub fn texels(self, code: &mut Builder) -> Texels {
        let channel_bytes = self.byte(code, offset::CHANNEL_BYTES);
        let channels = self.byte(code, offset::CHANNELS);
        Texels {
            object: self,
            base: code.compute(op!(Ld.Global.Nc.U64, at(self.0, offset::BASE))),
            channel_bytes,
            channels,
            bits: code.compute(op!(Shl.B32, channel_bytes, 3)),
            bytes: code.compute(op!(Mul.Lo.U32, channel_bytes, channels)),
            is_signed: self.flag(code, offset::IS_SIGNED),
            reading: self.byte(code, offset::READING),
        }
    }
}

impl Texels {
    /// The address of a row, in a slice or a layer.
    pub fn row(&self, code: &mut Builder, y: Option<Reg>, z: Option<Reg>) -> Reg {
        let row = match (y, z) {
            (None, None) => return self.base,
            // An object without a second axis has one row in each layer.
            (Some(row), None) | (None, Some(row)) => row,
            (Some(y), Some(z)) => {
                let height = self.object.size(code, 1);
                code.compute(op!(Mad.Lo.U32, z, height, y))
            }
        };
        let pitch = self.object.word(code, offset::PITCH);
        code.compute(op!(Mad.Wide.U32, row, pitch, self.base))
    }

    /// The address of a texel in a row.
    pub fn texel(&self, code: &mut Builder, row: Reg, x: impl ToOperand) -> Reg {
        code.compute(op!(Mad.Wide.U32, x, self.bytes, row))
    }

    /// The border's value in a channel, which is 0 in a channel that the texels lack.
    pub fn border(&self, code: &mut Builder, channel: usize) -> Reg {
        self.object.word(code, offset::BORDER + 4 * channel as i64)
    }

    /// One channel of a texel, extended to 32 bits. It is `otherwise` unless the texel `is_inside`
    /// and has that channel.
    pub fn load(
        &self,
        code: &mut Builder,
        (texel, is_inside): (Reg, Reg),
        channel: usize,
        otherwise: impl ToOperand,
    ) -> Reg {
        // One load of the whole word serves channels of every width.
        let exists = code.compute(op!(Setp.Gt.And.U32, self.channels, channel, is_inside));
        let address = code.compute(op!(Mad.Wide.U32, self.channel_bytes, channel, texel));
        let aligned = code.compute(op!(And.B64, address, -4));
        let word = code.compute(op!(Mov.B32, 0));
        code.push_if(when(exists), op!(Ld.Global.B32, word, at(aligned, 0)));
        let first_byte = code.compute(op!(Cvt.U32.U64, address));
        let first_byte = code.compute(op!(And.B32, first_byte, 3));
        let first_bit = code.compute(op!(Shl.B32, first_byte, 3));
        let signed = code.compute(op!(Bfe.S32, word, first_bit, self.bits));
        let unsigned = code.compute(op!(Bfe.U32, word, first_bit, self.bits));
        let value = code.compute(op!(Selp.B32, signed, unsigned, self.is_signed));
        code.compute(op!(Selp.B32, value, otherwise, exists))
    }

    pub fn reads_as(&self, code: &mut Builder, reading: Reading) -> Reg {
        code.compute(op!(Setp.Eq.U32, self.reading, reading as u32))
    }

    /// Turns loaded channels into results, in place.
    pub fn convert(&self, code: &mut Builder, values: &[Reg]) {
        let is_normalised = self.reads_as(code, Reading::Normalised);
        let next = code.skip_unless(when(is_normalised));
        let sign_bits = code.compute(op!(Selp.B32, 1, 0, self.is_signed));
        let value_bits = code.compute(op!(Sub.U32, self.bits, sign_bits));
        let largest = low_bits(code, value_bits);
        values.iter().for_each(|value| normalise(code, *value, largest));
        code.place(next);
        let is_half = self.reads_as(code, Reading::Half);
        let done = code.skip_unless(when(is_half));
        values.iter().for_each(|value| widen_half(code, *value));
        code.place(done);
    }
}

/// A word whose lowest `count` bits are set.
fn low_bits(code: &mut Builder, count: Reg) -> Reg {
    let next = code.compute(op!(Shl.B32, 1, count));
    code.compute(op!(Sub.U32, next, 1))
}

/// Replaces an integer by the float that is its share of `largest`, and at least -1.
pub fn normalise(code: &mut Builder, value: Reg, largest: Reg) {
    let [part, whole] = [value, largest].map(|number| code.compute(op!(Cvt.Rn.F32.S32, number)));
    let share = code.compute(op!(Div.Rn.F32, part, whole));
    code.push(op!(Max.F32, value, share, Operand::F32((-1f32).to_bits())));
}

/// Replaces the bits of a half by those of a float. Unlike `cvt`, it keeps a NaN's sign and payload.
pub fn widen_half(code: &mut Builder, value: Reg) {
    let half = code.compute(op!(Cvt.U16.U32, value));
    let number = code.compute(op!(Cvt.F32.F16, half));
    let sign = code.compute(op!(And.B32, value, 0x8000));
    let sign = code.compute(op!(Shl.B32, sign, 16));
    let payload = code.compute(op!(Shl.B32, value, 13));
    let payload = code.compute(op!(And.B32, payload, 0x007f_e000));
    let nan = code.compute(op!(Or.B32, sign, payload));
    let nan = code.compute(op!(Or.B32, nan, 0x7f80_0000));
    let is_nan = code.compute(op!(Setp.Nan.F32, number, number));
    code.push(op!(Selp.B32, value, nan, number, is_nan));
}
