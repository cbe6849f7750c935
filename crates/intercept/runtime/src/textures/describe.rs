//! CUDA's arrays, textures and surfaces as the program describes them, and the descriptor of each
//! object for warpguard's kernels.
//!
//! An object gets a descriptor only if the hardware's results for it are known to the bit.

use crate::{Error, Extent, Region, Result, Side};
use warpguard_passes::texture_table::{Access, AddressMode, Descriptor, Geometry, Reading};

/// The architecture whose filtering and normalised coordinates were measured.
const MEASURED: u32 = 90;
/// The widest access to a surface, to which an array's rows are aligned.
const ROW_ALIGNMENT: u64 = 16;

const OTHER_GPU: &str = "a texture has filtering or normalised coordinates, whose exact results \
                         warpguard knows only for compute capability 9.0; use point sampling and \
                         plain coordinates";
const FILTERED_INTEGERS: &str = "a texture filters integers; read it as normalised floats";
const ODD_BORDER: &str = "a texture's border colour is a NaN, or is outside the normal range of \
                          its halves; use another colour";
const TOO_LARGE: &str = "a texture is larger than warpguard's model allows; use a smaller one";

/// The kind of number in a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Number {
    Unsigned,
    Signed,
    Float,
}

/// What one texel consists of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Format {
    pub number: Number,
    /// 1, 2 or 4.
    pub channel_bytes: u8,
    /// 1, 2 or 4.
    pub channels: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ArrayShape {
    pub format: Format,
    /// The width, the height and the depth in texels, with 0 for a dimension that it lacks.
    pub size: [u64; 3],
    /// Whether the depth counts layers.
    pub is_layered: bool,
}

/// A CUDA array's copy in the arena, where its rows follow each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Array {
    pub address: u64,
    pub shape: ArrayShape,
}

/// The memory behind a texture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Array(Array),
    Linear { address: u64, format: Format, bytes: u64 },
    Pitched { address: u64, format: Format, width: u64, height: u64, pitch: u64 },
}

/// How a texture is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sampling {
    pub address_modes: [AddressMode; 3],
    pub filters: bool,
    pub normalised_coordinates: bool,
    /// Whether integers of 8 and 16 bits become floats between -1 and 1.
    pub normalised_values: bool,
    /// The bits of each channel's border colour.
    pub border: [u32; 4],
}

/// A descriptor, or why the object can't have one, with the remedy.
pub type Described = std::result::Result<Descriptor, &'static str>;

impl Format {
    pub fn bytes(self) -> u64 {
        u64::from(self.channel_bytes * self.channels)
    }
}

impl ArrayShape {
    /// The whole array, as a copy would give it.
    pub fn extent(&self) -> Extent {
        let [width, height, depth] = self.size.map(|size| size.max(1));
        Extent { width: width.saturating_mul(self.format.bytes()), height, depth }
    }

    pub fn pitch(&self) -> u64 {
        self.extent().width.checked_next_multiple_of(ROW_ALIGNMENT).unwrap_or(u64::MAX)
    }

    pub(super) fn bytes(&self) -> u64 {
        let Extent { height, depth, .. } = self.extent();
        self.pitch().saturating_mul(height).saturating_mul(depth)
    }

    fn geometry(&self) -> Geometry {
        match self.size {
            [_, 0, _] if self.is_layered => Geometry::LayeredLine,
            _ if self.is_layered => Geometry::LayeredPlane,
            [_, 0, 0] => Geometry::Line,
            [_, _, 0] => Geometry::Plane,
            _ => Geometry::Volume,
        }
    }
}

impl Array {
    /// One end of a copy, which starts at this byte, row and slice. Fails unless it all lies inside.
    pub fn region(&self, [x, y, z]: [u64; 3], copied: Extent) -> Result<Region> {
        let whole = self.shape.extent();
        let ends = [
            (x, copied.width, whole.width),
            (y, copied.height, whole.height),
            (z, copied.depth, whole.depth),
        ];
        if ends.iter().any(|&(start, len, size)| start.saturating_add(len) > size) {
            return Err(Error::InvalidValue);
        }
        let strides = [self.shape.pitch(), self.shape.pitch() * whole.height];
        let address = self.address + x + y * strides[0] + z * strides[1];
        Ok(Region { side: Side::Device, address, strides })
    }

    /// The descriptor of a surface on it.
    pub(super) fn surface(&self) -> Described {
        let (geometry, [_, height, _]) = (self.shape.geometry(), self.shape.size);
        let mut descriptor = Resource::Array(*self).layout()?;
        descriptor.accesses = vec![Access::SurfaceQuery, Access::Surface(geometry)];
        descriptor
            .accesses
            .extend((geometry == Geometry::Plane).then_some(Access::Surface(Geometry::Line)));
        if geometry == Geometry::Line {
            descriptor.reported[0] = height as u32;
        }
        Ok(descriptor)
    }
}

impl Resource {
    pub fn address(&self) -> u64 {
        match *self {
            Resource::Array(Array { address, .. })
            | Resource::Linear { address, .. }
            | Resource::Pitched { address, .. } => address,
        }
    }

    pub fn format(&self) -> Format {
        match *self {
            Resource::Array(array) => array.shape.format,
            Resource::Linear { format, .. } | Resource::Pitched { format, .. } => format,
        }
    }

    /// A descriptor that says where the texels lie, and allows no access yet.
    fn layout(&self) -> Described {
        let (size, pitch, reported) = match *self {
            Resource::Linear { format, bytes, .. } => ([bytes / format.bytes(), 1, 1], 0, [0, 0]),
            Resource::Pitched { width, height, pitch, .. } => {
                ([width, height, 1], pitch, [height, 0])
            }
            Resource::Array(Array { shape, .. }) => {
                let size @ [_, height, depth] = shape.size.map(|size| size.max(1));
                let reported = match shape.geometry() {
                    Geometry::LayeredLine => [depth, 0],
                    _ => [height, shape.size[2]],
                };
                (size, shape.pitch(), reported)
            }
        };
        if size.iter().chain([&pitch]).any(|&number| number > i32::MAX as u64) {
            return Err(TOO_LARGE);
        }
        let Format { number, channel_bytes, channels } = self.format();
        Ok(Descriptor {
            base: self.address(),
            size: size.map(|size| size as u32),
            pitch: pitch as u32,
            reported: reported.map(|size| size as u32),
            channel_bytes,
            channels,
            is_signed: number == Number::Signed,
            ..Descriptor::default()
        })
    }

    /// The descriptor of a texture on it, on a device of this architecture.
    pub(super) fn texture(&self, sampling: &Sampling, architecture: u32) -> Described {
        let (mut descriptor, format) = (self.layout()?, self.format());
        descriptor.reading = match (format.number, format.channel_bytes) {
            (Number::Float, 2) => Reading::Half,
            (Number::Float, _) => Reading::Float,
            (_, 1 | 2) if sampling.normalised_values => Reading::Normalised,
            _ => Reading::Integer,
        };
        let geometry = match self {
            // A fetch ignores all other settings.
            Resource::Linear { .. } => {
                return Ok(Descriptor { accesses: vec![Access::Fetch], ..descriptor });
            }
            Resource::Pitched { .. } => Geometry::Plane,
            Resource::Array(array) => array.shape.geometry(),
        };
        if sampling.filters && descriptor.reading == Reading::Integer {
            return Err(FILTERED_INTEGERS);
        } else if (sampling.filters || sampling.normalised_coordinates) && architecture != MEASURED
        {
            return Err(OTHER_GPU);
        }
        let geometries = match geometry {
            Geometry::Line | Geometry::Plane => vec![Geometry::Line, Geometry::Plane],
            other => vec![other],
        };
        descriptor.accesses = geometries.into_iter().map(Access::Sample).collect();
        descriptor.accesses.push(Access::TextureQuery);
        if geometry == Geometry::Plane && matches!(self, Resource::Array(_)) {
            descriptor.accesses.push(Access::Gather);
        }
        descriptor.filters = sampling.filters;
        descriptor.address_modes = sampling.address_modes.map(|mode| match mode {
            AddressMode::Wrap | AddressMode::Mirror if !sampling.normalised_coordinates => {
                AddressMode::Clamp
            }
            mode => mode,
        });
        if sampling.normalised_coordinates {
            let [width, height, depth] = descriptor.size;
            let depth = if geometry == Geometry::Volume { depth } else { 1 };
            let largest = width.max(height).max(depth);
            descriptor.fraction_bits = [largest, largest, depth].map(fraction_bits);
        }
        if sampling.address_modes.contains(&AddressMode::Border) {
            for channel in 0..usize::from(format.channels) {
                descriptor.border[channel] = as_texel(sampling.border[channel], &descriptor)?;
            }
        }
        Ok(descriptor)
    }
}

/// The bits that a normalised coordinate keeps after its point, in a texture of this size.
fn fraction_bits(size: u32) -> u8 {
    match size {
        ..=8192 => 21,
        8193..=65536 => 22,
        _ => 23,
    }
}

/// A border colour as a channel of the texture would hold it, extended to 32 bits.
fn as_texel(colour: u32, texture: &Descriptor) -> std::result::Result<u32, &'static str> {
    let (bits, value) = (8 * u32::from(texture.channel_bytes), f32::from_bits(colour));
    Ok(match texture.reading {
        Reading::Float => colour,
        Reading::Integer if texture.is_signed => {
            ((colour << (32 - bits)) as i32 >> (32 - bits)) as u32
        }
        Reading::Integer => colour << (32 - bits) >> (32 - bits),
        // The mantissa is cut, and the exponent gets the bias of a half.
        Reading::Half => match colour & 0x7fff_ffff {
            0 => colour >> 16,
            magnitude @ 0x3880_0000..0x4780_0000 => {
                colour >> 16 & 0x8000 | (magnitude - 0x3800_0000) >> 13
            }
            _ => return Err(ODD_BORDER),
        },
        Reading::Normalised if value.is_nan() => return Err(ODD_BORDER),
        // The colour is cut to four bits more than a channel has, and a tie is rounded towards zero.
        Reading::Normalised => {
            let bits = bits - u32::from(texture.is_signed);
            let lowest = if texture.is_signed { -1.0 } else { 0.0 };
            let (value, scale) = (f64::from(value).clamp(lowest, 1.0), f64::from(1 << (bits + 4)));
            let cut = (value.abs() * scale).trunc() / scale;
            (cut * f64::from((1 << bits) - 1) - 0.5).ceil().copysign(value) as i32 as u32
        }
    })
}
