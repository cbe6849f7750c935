//! CUDA arrays: their creation, and copies to and from them.
//!
//! An array of a plain format is *modelled*: the runtime has a copy of it, which all copies and
//! covered kernels use. Any other, such as a cubemap or a mipmap's level, is left to the driver.

use super::copy::{self, Transfer};
use crate::args::{In, Out};
use crate::constants::*;
use crate::entry::{BAD_HANDLE, Call, INVALID, Status, entries};
use crate::process::{self, lock, real_driver};
use crate::serve::{query_runtime, serve, serve_if_started};
use crate::{gpu, handles};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use warpguard_cuda::driver::{Driver, Handle};
use warpguard_runtime::textures::{Array, ArrayShape, Direction, DriverArray, Format, Number};
use warpguard_runtime::{Extent, Region, Side};

/// The formats that are modelled, with the kind and the bytes of a channel.
pub const FORMATS: [(u32, Number, u8); 8] = [
    (CU_AD_FORMAT_UNSIGNED_INT8, Number::Unsigned, 1),
    (CU_AD_FORMAT_UNSIGNED_INT16, Number::Unsigned, 2),
    (CU_AD_FORMAT_UNSIGNED_INT32, Number::Unsigned, 4),
    (CU_AD_FORMAT_SIGNED_INT8, Number::Signed, 1),
    (CU_AD_FORMAT_SIGNED_INT16, Number::Signed, 2),
    (CU_AD_FORMAT_SIGNED_INT32, Number::Signed, 4),
    (CU_AD_FORMAT_HALF, Number::Float, 2),
    (CU_AD_FORMAT_FLOAT, Number::Float, 4),
];
const MODELLED_FLAGS: u32 =
    CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_TEXTURE_GATHER;

/// `CUDA_ARRAY3D_DESCRIPTOR`
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct Description {
    pub size: [u64; 3],
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
}

/// `CUDA_ARRAY_DESCRIPTOR`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct FlatDescription {
    size: [u64; 2],
    format: u32,
    channels: u32,
}

/// On the CPU device, each array as the program has described it.
static DESCRIPTIONS: Mutex<BTreeMap<Handle, Description>> = Mutex::new(BTreeMap::new());

/// A `CUarray_format` with this many channels, if it is modelled.
pub fn format(code: u32, channels: u32) -> Option<Format> {
    let &(_, number, channel_bytes) = FORMATS.iter().find(|(known, ..)| *known == code)?;
    matches!(channels, 1 | 2 | 4).then_some(Format {
        number,
        channel_bytes,
        channels: channels as u8,
    })
}

/// The array with this handle, if it is modelled.
pub fn modelled(handle: Handle) -> Option<Array> {
    query_runtime(|runtime| runtime.array(handle as u64))
}

/// The end of a copy that starts at this byte, row and slice of an array. `None` if the array isn't
/// modelled.
pub fn region(handle: Handle, position: [u64; 3], extent: Extent) -> Status<Option<Region>> {
    modelled(handle).map(|array| array.region(position, extent).or(Err(INVALID))).transpose()
}

/// The bytes of a texel of the first of these arrays that is modelled, or else 1.
pub fn texel_bytes(handles: [Handle; 2]) -> u64 {
    handles.into_iter().find_map(modelled).map_or(1, |array| array.shape.format.bytes())
}

/// One end of a copy of bytes that follow each other.
#[derive(Clone, Copy)]
pub enum End {
    Memory(Side, u64),
    /// It starts at this byte and row of an array, and goes on in the following rows.
    Array(Handle, [u64; 2]),
}

impl End {
    /// The region `done` bytes further on, and how many bytes of it follow each other.
    fn after(self, done: u64) -> Status<(Option<Region>, u64)> {
        match self {
            End::Memory(side, address) => {
                Ok((Some(Region::linear(side, address.saturating_add(done))), u64::MAX))
            }
            End::Array(handle, [x, y]) => {
                let Some(array) = modelled(handle) else { return Ok((None, u64::MAX)) };
                let Extent { width, height, .. } = array.shape.extent();
                let offset = y.saturating_mul(width).saturating_add(x).saturating_add(done);
                let position = [offset % width, offset / width, 0];
                let region = array.region(position, Extent::linear(1)).or(Err(INVALID))?;
                let has_gaps = array.shape.pitch() != width;
                Ok((
                    Some(region),
                    if has_gaps { width - position[0] } else { width * height - offset },
                ))
            }
        }
    }
}

pub fn copy_bytes(call: &Call, stream: Option<Handle>, to: End, from: End, len: u64) -> Status {
    let (mut transfers, mut done) = (Vec::new(), 0);
    while done < len {
        let ((to, room), (from, left)) = (to.after(done)?, from.after(done)?);
        let piece = (len - done).min(room).min(left);
        transfers.push(Transfer { to, from, extent: Extent::linear(piece) });
        done += piece;
    }
    copy::transfer(call, stream, &transfers)
}

/// The real driver's array, and the context that it belongs to.
struct RealArray {
    driver: &'static Driver,
    context: Handle,
    handle: Handle,
}

impl DriverArray for RealArray {
    fn copy(&self, array: &Array, direction: Direction) -> warpguard_runtime::Result<()> {
        let (driver, mut stream) = (self.driver, 0);
        let whole = copy::whole_array(self.handle, array, direction);
        // SAFETY: the copy lies within the array and its allocation. The stream is this block's
        // own, so no capture of the program's sees it, and the push is undone.
        let copied = unsafe {
            driver.cuCtxPushCurrent_v2(self.context).and_then(|()| {
                let copied =
                    driver.cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING).and_then(|()| {
                        let queued = driver.cuMemcpy3DAsync_v2((&raw const whole).cast(), stream);
                        queued
                            .and(driver.cuStreamSynchronize(stream))
                            .and(driver.cuStreamDestroy_v2(stream))
                    });
                copied.and(driver.cuCtxPopCurrent_v2(&mut 0))
            })
        };
        copied.map_err(|failure| warpguard_device::Error::from(failure).into())
    }
}

impl Description {
    /// `None` if such an array isn't modelled.
    fn shape(&self) -> Option<ArrayShape> {
        let format =
            format(self.format, self.channels).filter(|_| self.flags & !MODELLED_FLAGS == 0)?;
        Some(ArrayShape {
            format,
            size: self.size,
            is_layered: self.flags & CUDA_ARRAY3D_LAYERED != 0,
        })
    }
}

/// Whether an H100 would make an array of this shape.
fn fits_cpu_device(shape: &ArrayShape) -> bool {
    let limits = match (shape.size, shape.is_layered) {
        ([0, _, _], _) | ([_, _, 0], true) | ([_, 0, 1..=u64::MAX], false) => return false,
        (_, true) => [32768, 32768, 2048],
        ([_, _, 0], false) => [131072, 65536, 0],
        (_, false) => [16384; 3],
    };
    shape.size.iter().zip(limits).all(|(size, limit)| *size <= limit)
}

fn create_on_cpu(out: Out<Handle>, description: Description) -> Status {
    let Some(shape) = description.shape() else {
        if !matches!(description.channels, 1 | 2 | 4) {
            return Err(INVALID);
        }
        process::unsupported(
            "the program makes a cubemap, a sparse array or one of a packed format, which the CPU \
             device lacks; run it on a GPU"
                .into(),
        );
    };
    let handle = fits_cpu_device(&shape).then(handles::fresh).ok_or(INVALID)?;
    out.set(handle)?;
    serve(|runtime| runtime.create_array(handle as u64, shape, None))?;
    lock(&DESCRIPTIONS).insert(handle, description);
    Ok(())
}

pub fn create(call: &Call, out: Out<Handle>, description: Description) -> Status {
    let Some(driver) = real_driver() else { return create_on_cpu(out, description) };
    call.forward()?;
    let Some(shape) = description.shape().filter(|_| !gpu::is_in_other_context()) else {
        return Ok(());
    };
    let handle = out.get()?;
    let real = Arc::new(RealArray { driver, context: driver.current_context(), handle });
    serve(|runtime| runtime.create_array(handle as u64, shape, Some(real))).inspect_err(|_| {
        // SAFETY: the driver has just made the array, and the program gets an error in its place.
        let _ = unsafe { driver.cuArrayDestroy(handle) };
    })
}

/// On the CPU device, how the program has described an array.
pub fn description(handle: Handle) -> Status<Description> {
    lock(&DESCRIPTIONS)
        .get(&handle)
        .copied()
        .filter(|_| modelled(handle).is_some())
        .ok_or(BAD_HANDLE)
}

entries! {
    ENTRIES: Served;

    fn cuArray3DCreate_v2(call, out: Out<Handle>, description: In<Description>) {
        create(call, out, description.get()?)
    }
    fn cuArrayCreate_v2(call, out: Out<Handle>, description: In<FlatDescription>) {
        let FlatDescription { size: [width, height], format, channels } = description.get()?;
        create(call, out, Description { size: [width, height, 0], format, channels, flags: 0 })
    }
    fn cuArrayDestroy(call, handle: Handle) {
        if call.is_on_cpu() {
            description(handle)?;
            lock(&DESCRIPTIONS).remove(&handle);
        }
        if modelled(handle).is_some() {
            serve_if_started(|runtime| runtime.destroy_array(handle as u64))?;
        }
        call.forward_if_gpu()
    }

    fn cuMemcpyDtoA_v2 | cuMemcpyHtoA_v2(call, to: Handle, offset: u64, from: u64, len: u64) {
        copy_bytes(call, None, End::Array(to, [offset, 0]), End::Memory(Side::Any, from), len)
    }
    fn cuMemcpyAtoD_v2 | cuMemcpyAtoH_v2(call, to: u64, from: Handle, offset: u64, len: u64) {
        copy_bytes(call, None, End::Memory(Side::Any, to), End::Array(from, [offset, 0]), len)
    }
    fn cuMemcpyHtoAAsync_v2(call, to: Handle, offset: u64, from: u64, len: u64, on: Handle) {
        copy_bytes(call, Some(on), End::Array(to, [offset, 0]), End::Memory(Side::Any, from), len)
    }
    fn cuMemcpyAtoHAsync_v2(call, to: u64, from: Handle, offset: u64, len: u64, on: Handle) {
        copy_bytes(call, Some(on), End::Memory(Side::Any, to), End::Array(from, [offset, 0]), len)
    }
    fn cuMemcpyAtoA_v2(call, to: Handle, to_offset: u64, from: Handle, from_offset: u64, len: u64) {
        copy_bytes(call, None, End::Array(to, [to_offset, 0]), End::Array(from, [from_offset, 0]), len)
    }
}

entries! {
    ON_GPU: Gpu;

    fn cuSurfRefSetArray(call, _reference: Handle, array: Handle, _flags: u32) {
        call.forward()?;
        serve_if_started(|runtime| {
            runtime.note_surface_reference(array as u64);
            Ok(())
        })
    }
}

entries! {
    ON_CPU: Cpu;

    fn cuArray3DGetDescriptor_v2(_, out: Out<Description>, handle: Handle) {
        out.set(description(handle)?)
    }
    fn cuArrayGetDescriptor_v2(_, out: Out<FlatDescription>, handle: Handle) {
        let Description { size: [width, height, _], format, channels, .. } = description(handle)?;
        out.set(FlatDescription { size: [width, height], format, channels })
    }
}
