//! The runtime API's arrays, and copies to and from them.

use super::memory::{Size, sides};
use crate::args::{In, Out};
use crate::constants::*;
use crate::driver::arrays::{self, Description, End, FORMATS, copy_bytes};
use crate::driver::copy::{self, Transfer, pitched};
use crate::entry::{Call, Code, Entry, Scope, Status, entries};
use std::sync::atomic::AtomicUsize;
use warpguard_cuda::driver::Handle;
use warpguard_runtime::textures::Number;
use warpguard_runtime::{Extent, Side};

const INVALID_CHANNELS: Code = Code(cudaError::cudaErrorInvalidChannelDescriptor as i32);
const INVALID_PITCH: Code = Code(cudaError::cudaErrorInvalidPitchValue as i32);
/// The first values of `cudaChannelFormatKind`.
const NUMBERS: [Number; 3] = [Number::Signed, Number::Unsigned, Number::Float];
/// `cudaChannelFormatKindNone`. The kinds after it are packed formats.
const NO_KIND: u32 = 3;

/// `cudaChannelFormatDesc`
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Channels {
    bits: [u32; 4],
    kind: u32,
}

impl Channels {
    /// The driver's format, and the number of channels. A packed format gets a code that isn't
    /// modelled.
    pub fn for_driver(self) -> Status<(u32, u32)> {
        if self.kind > NO_KIND {
            return Ok((0, 1));
        }
        let count = self.bits.iter().take_while(|bits| **bits == self.bits[0]).count();
        let is_regular = count != 3 && self.bits[count..].iter().all(|bits| *bits == 0);
        let fits = |(_, number, bytes): &&(u32, Number, u8)| {
            NUMBERS.get(self.kind as usize) == Some(number) && 8 * u32::from(*bytes) == self.bits[0]
        };
        let found = FORMATS.iter().find(fits).filter(|_| is_regular);
        found.map(|(code, ..)| (*code, count as u32)).ok_or(INVALID_CHANNELS)
    }

    pub fn of_driver(code: u32, count: u32) -> Channels {
        let Some(format) = arrays::format(code, count) else { return Channels::default() };
        let bits = |channel| {
            if (channel as u32) < count { 8 * u32::from(format.channel_bytes) } else { 0 }
        };
        let kind = NUMBERS.iter().position(|number| *number == format.number);
        Channels { bits: std::array::from_fn(bits), kind: kind.map_or(NO_KIND, |kind| kind as u32) }
    }
}

extern "C" fn create_channels(x: u32, y: u32, z: u32, w: u32, kind: u32) -> Channels {
    Channels { bits: [x, y, z, w], kind }
}

/// This function returns a struct and no status, so [`entries`] can't declare it.
pub static BY_VALUE: &[&Entry] = &[&CREATE_CHANNELS];
static CREATE_CHANNELS: Entry = Entry {
    name: "cudaCreateChannelDesc",
    scope: Scope::Cudart,
    hooks: || [create_channels as *const () as usize; 2],
    real: [const { AtomicUsize::new(0) }; 2],
};

/// One end of a copy of rows.
#[derive(Clone, Copy)]
enum Rows {
    /// An address and a pitch.
    Memory(u64, u64),
    /// An array, and the byte and the row at which the copy starts.
    Array(Handle, u64, u64),
}

fn copy_rows(
    call: &Call,
    stream: Option<Handle>,
    [to, from]: [Rows; 2],
    [width, height]: [u64; 2],
    kind: i32,
) -> Status {
    let (extent, [target, source]) = (Extent { width, height, depth: 1 }, sides(kind)?);
    let region = |side, end| match end {
        Rows::Memory(_, pitch) if height > 1 && pitch < width => Err(INVALID_PITCH),
        Rows::Memory(address, pitch) => Ok(Some(pitched(side, address, [0; 3], pitch, 0))),
        Rows::Array(array, x, y) => arrays::region(array, [x, y, 0], extent),
    };
    let transfer = Transfer { to: region(target, to)?, from: region(source, from)?, extent };
    copy::transfer(call, stream, &[transfer])
}

/// The end of a copy that is memory, and no array. `end` is 0 for the destination.
fn memory(address: u64, kind: i32, end: usize) -> Status<End> {
    sides(kind).map(|sides: [Side; 2]| End::Memory(sides[end], address))
}

entries! {
    ENTRIES: Cudart;

    /// The runtime API's flags have the values of the driver's.
    fn cudaMalloc3DArray(call, out: Out<Handle>, channels: In<Channels>, size: Size, flags: u32) {
        let (format, channels) = channels.get()?.for_driver()?;
        arrays::create(call, out, Description { size: size.0, format, channels, flags })
    }
    fn cudaMallocArray(
        call, out: Out<Handle>, channels: In<Channels>, width: u64, height: u64, flags: u32
    ) {
        cudaMalloc3DArray(call, out, channels, Size([width, height, 0]), flags)
    }
    fn cudaFreeArray(call, array: Handle) {
        if array == 0 { Ok(()) } else { arrays::cuArrayDestroy(call, array) }
    }
    fn cudaArrayGetInfo(_, channels: Out<Channels>, size: Out<Size>, flags: Out<u32>, of: Handle) {
        let found = arrays::description(of)?;
        channels.set_optional(Channels::of_driver(found.format, found.channels))?;
        size.set_optional(Size(found.size)).and(flags.set_optional(found.flags))
    }
    fn cudaGetChannelDesc(_, out: Out<Channels>, array: Handle) {
        let found = arrays::description(array)?;
        out.set(Channels::of_driver(found.format, found.channels))
    }

    fn cudaMemcpyToArray(call, to: Handle, x: u64, y: u64, from: u64, len: u64, kind: i32) {
        copy_bytes(call, None, End::Array(to, [x, y]), memory(from, kind, 1)?, len)
    }
    fn cudaMemcpyToArrayAsync(
        call, to: Handle, x: u64, y: u64, from: u64, len: u64, kind: i32, on: Handle
    ) {
        copy_bytes(call, Some(on), End::Array(to, [x, y]), memory(from, kind, 1)?, len)
    }
    fn cudaMemcpyFromArray(call, to: u64, from: Handle, x: u64, y: u64, len: u64, kind: i32) {
        copy_bytes(call, None, memory(to, kind, 0)?, End::Array(from, [x, y]), len)
    }
    fn cudaMemcpyFromArrayAsync(
        call, to: u64, from: Handle, x: u64, y: u64, len: u64, kind: i32, on: Handle
    ) {
        copy_bytes(call, Some(on), memory(to, kind, 0)?, End::Array(from, [x, y]), len)
    }
    fn cudaMemcpyArrayToArray(
        call, to: Handle, to_x: u64, to_y: u64, from: Handle, x: u64, y: u64, len: u64, kind: i32
    ) {
        sides(kind)?;
        copy_bytes(call, None, End::Array(to, [to_x, to_y]), End::Array(from, [x, y]), len)
    }

    fn cudaMemcpy2DToArray(
        call, to: Handle, x: u64, y: u64, from: u64, pitch: u64, width: u64, rows: u64, kind: i32
    ) {
        copy_rows(call, None, [Rows::Array(to, x, y), Rows::Memory(from, pitch)], [width, rows], kind)
    }
    fn cudaMemcpy2DToArrayAsync(
        call, to: Handle, x: u64, y: u64, from: u64, pitch: u64, width: u64, rows: u64, kind: i32,
        on: Handle
    ) {
        let ends = [Rows::Array(to, x, y), Rows::Memory(from, pitch)];
        copy_rows(call, Some(on), ends, [width, rows], kind)
    }
    fn cudaMemcpy2DFromArray(
        call, to: u64, pitch: u64, from: Handle, x: u64, y: u64, width: u64, rows: u64, kind: i32
    ) {
        copy_rows(call, None, [Rows::Memory(to, pitch), Rows::Array(from, x, y)], [width, rows], kind)
    }
    fn cudaMemcpy2DFromArrayAsync(
        call, to: u64, pitch: u64, from: Handle, x: u64, y: u64, width: u64, rows: u64, kind: i32,
        on: Handle
    ) {
        let ends = [Rows::Memory(to, pitch), Rows::Array(from, x, y)];
        copy_rows(call, Some(on), ends, [width, rows], kind)
    }
    fn cudaMemcpy2DArrayToArray(
        call, to: Handle, to_x: u64, to_y: u64, from: Handle, x: u64, y: u64, width: u64, rows: u64,
        kind: i32
    ) {
        let ends = [Rows::Array(to, to_x, to_y), Rows::Array(from, x, y)];
        copy_rows(call, None, ends, [width, rows], kind)
    }
}
