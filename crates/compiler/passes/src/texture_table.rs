//! The table through which a prepared kernel finds its textures and surfaces.
//!
//! The table is an allocation in the arena, and an object's handle is its index. The host writes a
//! [`Descriptor`] there for each object. Recordings hold those bytes, so their layout is fixed.

use warpguard_ptx::{Function, Opcode};

/// The name under which a [`Placement`](crate::Placement) has the table's address. No variable of a
/// program can have it. Without this entry, instructions on textures and surfaces stay as they are.
pub const TABLE: &str = "texture table";
/// The entries of the table. The last stays empty, and stands for every larger handle too.
pub const ENTRIES: u64 = 4096;
pub const ENTRY_BYTES: u64 = 64;
pub const TABLE_BYTES: u64 = ENTRIES * ENTRY_BYTES;

/// The offsets of a [`Descriptor`]'s fields in an entry.
pub(crate) mod offset {
    /// 64 bits.
    pub const BASE: i64 = 0;
    /// These have 32 bits for each element.
    pub const SIZE: i64 = 8;
    pub const PITCH: i64 = 20;
    pub const REPORTED: i64 = 24;
    pub const BORDER: i64 = 32;
    /// 16 bits, one for each [`Access`](super::Access).
    pub const ACCESSES: i64 = 48;
    /// These have 8 bits for each element.
    pub const CHANNEL_BYTES: i64 = 50;
    pub const CHANNELS: i64 = 51;
    pub const IS_SIGNED: i64 = 52;
    pub const READING: i64 = 53;
    pub const FILTERS: i64 = 54;
    pub const ADDRESS_MODES: i64 = 55;
    pub const FRACTION_BITS: i64 = 58;
}

/// The coordinates that an instruction gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Geometry {
    Line,
    Plane,
    Volume,
    LayeredLine,
    LayeredPlane,
}

/// A way in which an instruction uses an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// It reads a texture on linear memory, by an integer index.
    Fetch,
    /// It reads a texture at floating-point coordinates.
    Sample(Geometry),
    /// It reads the four texels of a 2D array that lie around a position.
    Gather,
    Surface(Geometry),
    TextureQuery,
    SurfaceQuery,
}

/// What a coordinate outside a texture means. The values are those of `CUaddress_mode`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AddressMode {
    Wrap,
    #[default]
    Clamp,
    Mirror,
    Border,
}

/// How a channel's bits become a result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Reading {
    #[default]
    Integer,
    Float,
    Half,
    /// An integer is divided by the largest of its type.
    Normalised,
}

/// All that a kernel needs to know of a texture or a surface. The default allows no access.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Descriptor {
    /// The address of the first texel. Slices and layers follow each other without a gap.
    pub base: u64,
    /// The width, the height, and the depth or the number of layers, in texels. None is 0.
    pub size: [u32; 3],
    /// The bytes from one row to the next.
    pub pitch: u32,
    /// The height and the depth that a query gives.
    pub reported: [u32; 2],
    /// The border's value in each channel, as a texel would hold it, extended to 32 bits.
    pub border: [u32; 4],
    pub accesses: Vec<Access>,
    pub channel_bytes: u8,
    pub channels: u8,
    pub is_signed: bool,
    pub reading: Reading,
    /// Whether a sample is interpolated between neighbouring texels.
    pub filters: bool,
    pub address_modes: [AddressMode; 3],
    /// The bits that each normalised coordinate keeps after its point, or 0 if it isn't normalised.
    pub fraction_bits: [u8; 3],
}

impl Geometry {
    /// The number of coordinates, without the layer.
    pub fn axes(self) -> usize {
        match self {
            Geometry::Line | Geometry::LayeredLine => 1,
            Geometry::Plane | Geometry::LayeredPlane => 2,
            Geometry::Volume => 3,
        }
    }

    pub fn is_layered(self) -> bool {
        matches!(self, Geometry::LayeredLine | Geometry::LayeredPlane)
    }
}

impl Access {
    pub(crate) fn bit(self) -> u16 {
        match self {
            Access::Fetch => 1,
            Access::TextureQuery => 1 << 1,
            Access::SurfaceQuery => 1 << 2,
            Access::Gather => 1 << 13,
            Access::Sample(geometry) => 1 << (3 + geometry as u16),
            Access::Surface(geometry) => 1 << (8 + geometry as u16),
        }
    }
}

impl Descriptor {
    pub fn to_bytes(&self) -> [u8; ENTRY_BYTES as usize] {
        let mut entry = [0; ENTRY_BYTES as usize];
        let mut put =
            |at: i64, bytes: &[u8]| entry[at as usize..][..bytes.len()].copy_from_slice(bytes);
        let accesses = self.accesses.iter().fold(0, |all, access| all | access.bit());
        put(offset::BASE, &self.base.to_le_bytes());
        put(offset::SIZE, self.size.map(u32::to_le_bytes).as_flattened());
        put(offset::PITCH, &self.pitch.to_le_bytes());
        put(offset::REPORTED, self.reported.map(u32::to_le_bytes).as_flattened());
        put(offset::BORDER, self.border.map(u32::to_le_bytes).as_flattened());
        put(offset::ACCESSES, &accesses.to_le_bytes());
        put(offset::CHANNEL_BYTES, &[self.channel_bytes]);
        put(offset::CHANNELS, &[self.channels]);
        put(offset::IS_SIGNED, &[self.is_signed.into()]);
        put(offset::READING, &[self.reading as u8]);
        put(offset::FILTERS, &[self.filters.into()]);
        put(offset::ADDRESS_MODES, &self.address_modes.map(|mode| mode as u8));
        put(offset::FRACTION_BITS, &self.fraction_bits);
        entry
    }
}

/// What some code does with textures and surfaces.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    #[default]
    None,
    Reads,
    /// It writes a surface, and may read too.
    Writes,
}

impl Usage {
    pub fn of<'a>(functions: impl IntoIterator<Item = &'a Function>) -> Usage {
        let instructions = functions.into_iter().flat_map(Function::instructions);
        instructions.map(|found| Usage::of_opcode(found.opcode())).max().unwrap_or_default()
    }

    pub(crate) fn of_opcode(opcode: Opcode) -> Usage {
        match opcode {
            Opcode::Tex | Opcode::Tld4 | Opcode::Txq | Opcode::Suld | Opcode::Suq => Usage::Reads,
            Opcode::Sust | Opcode::Sured => Usage::Writes,
            _ => Usage::None,
        }
    }
}
