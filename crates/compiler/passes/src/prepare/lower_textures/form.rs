//! Reads an instruction on a texture or a surface, if it has a form that can be written out.

use crate::texture_table::{Access, Geometry, Usage};
use warpguard_ir::{Address, Base, Instruction, Opcode, Operand, Qualifier, Reg, Type};

pub struct Form<'a> {
    pub operation: Operation,
    pub access: Access,
    pub handle: Reg,
    pub layer: Option<&'a Operand>,
    pub coordinates: &'a [Operand],
    /// The results, or the values that a store writes.
    pub data: &'a [Operand],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    /// `tex`
    Read,
    /// `tld4`, of this channel.
    Gather(usize),
    /// `txq` or `suq`, of the size along this axis.
    Query(usize),
    Load(Transfer),
    Store(Transfer),
}

/// What an access to a surface moves.
#[derive(Clone, Copy, PartialEq)]
pub struct Transfer {
    /// The type of each element.
    pub ty: Type,
    pub outside: Outside,
    pub cache_operator: Option<Qualifier>,
}

/// What an access outside a surface does.
#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    Trap,
    Clamp,
    /// A load gives zero, and a store is dropped.
    Zero,
}

impl Form<'_> {
    pub fn of(instruction: &Instruction) -> Option<Form<'_>> {
        if Usage::of_opcode(instruction.opcode) == Usage::None {
            return None;
        }
        let (operation, access) = operation(instruction)?;
        let (data, place) = match (operation, &instruction.operands[..]) {
            (Operation::Store(_), [place, data]) | (_, [data, place]) => (data.elements(), place),
            _ => return None,
        };
        let (handle, position) = match place {
            Operand::Address(Address { base: Base::Reg(handle), offset: 0 }) => (*handle, &[][..]),
            Operand::Bracket(parts) if parts.len() == 2 => {
                (parts[0].as_reg()?, parts[1].elements())
            }
            _ => return None,
        };
        let (is_layered, axes) = match access {
            Access::Sample(geometry) | Access::Surface(geometry) => {
                (geometry.is_layered(), geometry.axes())
            }
            Access::Fetch => (false, 1),
            Access::Gather => (false, 2),
            Access::TextureQuery | Access::SurfaceQuery => (false, 0),
        };
        let (layer, coordinates) = position.split_at_checked(is_layered.into())?;
        let (layer, coordinates) = (layer.first(), coordinates.get(..axes)?);
        let form = Form { operation, access, handle, layer, coordinates, data };
        (data.len() as u32 == instruction.vector() && form.has_plain_operands()).then_some(form)
    }

    /// Whether each operand is a literal or a whole register of the usual width.
    fn has_plain_operands(&self) -> bool {
        let has_bits = |operand: &Operand, bits| match operand {
            Operand::Reg(reg) => reg.bits() == bits && reg.elements == 1,
            _ => false,
        };
        let is_position = |operand: &Operand, is_float: bool| match operand {
            Operand::F32(_) | Operand::F64(_) => is_float,
            Operand::Int(_) => !is_float,
            other => has_bits(other, 32),
        };
        let is_data = |operand: &Operand| match (self.operation, operand) {
            (Operation::Store(_), Operand::Int(_)) => true,
            (Operation::Store(_), Operand::Sink) => false,
            (_, Operand::Sink) => true,
            (Operation::Load(transfer) | Operation::Store(transfer), _) => {
                has_bits(operand, transfer.ty.bits().max(16))
            }
            _ => has_bits(operand, 32),
        };
        let is_float = matches!(self.access, Access::Sample(_) | Access::Gather);
        self.handle.bits() == 64
            && self.layer.is_none_or(|layer| is_position(layer, false))
            && self.coordinates.iter().all(|coordinate| is_position(coordinate, is_float))
            && self.data.iter().all(is_data)
    }
}

fn operation(instruction: &Instruction) -> Option<(Operation, Access)> {
    let mnemonic = instruction.mnemonic();
    let words: Vec<&str> = mnemonic.split('.').skip(1).filter(|word| *word != "base").collect();
    let position = |names: &[&str], name: &str| names.iter().position(|known| *known == name);
    Some(match (instruction.opcode, &words[..]) {
        (Opcode::Tex, ["1d", "v4", "f32" | "s32" | "u32", "s32"]) => {
            (Operation::Read, Access::Fetch)
        }
        (Opcode::Tex, [shape, "v4", "f32" | "s32" | "u32", "f32"]) => {
            (Operation::Read, Access::Sample(geometry(shape)?))
        }
        (Opcode::Tld4, [channel, "2d", "v4", "f32" | "s32" | "u32", "f32"]) => {
            let channel = position(&["r", "g", "b", "a"], channel)?;
            (Operation::Gather(channel), Access::Gather)
        }
        (opcode @ (Opcode::Txq | Opcode::Suq), [size, "b32"]) => {
            let axis = position(&["width", "height", "depth"], size)?;
            let is_texture = opcode == Opcode::Txq;
            let access = if is_texture { Access::TextureQuery } else { Access::SurfaceQuery };
            (Operation::Query(axis), access)
        }
        (Opcode::Suld, ["b", shape, rest @ ..]) => {
            (Operation::Load(transfer(instruction, rest)?), Access::Surface(geometry(shape)?))
        }
        (Opcode::Sust, ["b", shape, rest @ ..]) => {
            (Operation::Store(transfer(instruction, rest)?), Access::Surface(geometry(shape)?))
        }
        _ => return None,
    })
}

fn geometry(name: &str) -> Option<Geometry> {
    Some(match name {
        "1d" => Geometry::Line,
        "2d" => Geometry::Plane,
        "3d" => Geometry::Volume,
        "a1d" => Geometry::LayeredLine,
        "a2d" => Geometry::LayeredPlane,
        _ => return None,
    })
}

/// `words` are the modifiers after the geometry.
fn transfer(instruction: &Instruction, words: &[&str]) -> Option<Transfer> {
    use Qualifier::{Ca, Cg, Cs, Cv, Wb, Wt};
    let cache_operator = [Ca, Cg, Cs, Cv, Wb, Wt].into_iter().find(|found| instruction.has(*found));
    let skipped = usize::from(cache_operator.is_some()) + usize::from(instruction.vector() > 1);
    let outside = match words.get(skipped..)? {
        ["b8" | "b16" | "b32" | "b64", "trap"] => Outside::Trap,
        ["b8" | "b16" | "b32" | "b64", "clamp"] => Outside::Clamp,
        ["b8" | "b16" | "b32" | "b64", "zero"] => Outside::Zero,
        _ => return None,
    };
    let ty = instruction.ty().filter(|ty| ty.bytes() * instruction.vector() <= 16)?;
    Some(Transfer { ty, outside, cache_operator })
}
