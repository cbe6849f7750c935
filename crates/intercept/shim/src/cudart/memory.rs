//! The runtime API's allocations, copies and memsets.

use super::kernels::symbol;
use crate::args::{In, Out};
use crate::constants::*;
use crate::driver::copy::{self, BatchOp, Transfer, fill_2d, pitched};
use crate::driver::{arrays, memory, pointers, unmodelled};
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::serve::query_runtime;
use warpguard_cuda::driver::Handle;
use warpguard_runtime::Side::{Any, Device};
use warpguard_runtime::{Extent, Kind, Region, Side};

const INVALID_PITCH: Code = Code(cudaError::cudaErrorInvalidPitchValue as i32);
const INVALID_DIRECTION: Code = Code(cudaError::cudaErrorInvalidMemcpyDirection as i32);
const HOST_TO_HOST: i32 = cudaMemcpyKind::cudaMemcpyHostToHost as i32;
const HOST_TO_DEVICE: i32 = cudaMemcpyKind::cudaMemcpyHostToDevice as i32;
const DEVICE_TO_HOST: i32 = cudaMemcpyKind::cudaMemcpyDeviceToHost as i32;
const DEVICE_TO_DEVICE: i32 = cudaMemcpyKind::cudaMemcpyDeviceToDevice as i32;
const BY_ADDRESS: i32 = cudaMemcpyKind::cudaMemcpyDefault as i32;
/// Indices into the result of [`sides`].
pub const TARGET: usize = 0;
pub const SOURCE: usize = 1;

/// `cudaPitchedPtr`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Pitched {
    address: u64,
    pitch: u64,
    width: u64,
    height: u64,
}

/// `cudaExtent`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Size(pub [u64; 3]);

/// The fields of `cudaMemcpy3DParms` for its source or its destination.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
struct End {
    array: Handle,
    position: [u64; 3],
    pointer: Pitched,
}

/// `cudaMemcpy3DParms`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Copy3d {
    from: End,
    to: End,
    size: Size,
    kind: i32,
}

/// The start of `cudaPointerAttributes`, which is all that version 12 has.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct PointerAttributes {
    kind: i32,
    device: i32,
    on_device: u64,
    on_host: u64,
}

impl Size {
    fn extent(self) -> Extent {
        let [width, height, depth] = self.0;
        Extent { width, height, depth }
    }
}

/// Where a `cudaMemcpyKind` says that the destination and the source lie, in that order.
pub fn sides(kind: i32) -> Status<[Side; 2]> {
    match kind {
        HOST_TO_HOST | BY_ADDRESS => Ok([Any, Any]),
        HOST_TO_DEVICE => Ok([Device, Any]),
        DEVICE_TO_HOST => Ok([Any, Device]),
        DEVICE_TO_DEVICE => Ok([Device, Device]),
        _ => Err(INVALID_DIRECTION),
    }
}

pub fn linear_transfer(to: u64, from: u64, len: u64, kind: i32) -> Status<Transfer> {
    let [target, source] = sides(kind)?;
    let (to, from) = (Some(Region::linear(target, to)), Some(Region::linear(source, from)));
    Ok(Transfer { to, from, extent: Extent::linear(len) })
}

fn linear(call: &Call, stream: Option<Handle>, to: u64, from: u64, len: u64, kind: i32) -> Status {
    copy::transfer(call, stream, &[linear_transfer(to, from, len, kind)?])
}

fn copy_2d(
    call: &Call,
    stream: Option<Handle>,
    ends: [[u64; 2]; 2],
    [width, height]: [u64; 2],
    kind: i32,
) -> Status {
    if height > 1 && ends.iter().any(|&[_, pitch]| pitch < width) {
        return Err(INVALID_PITCH);
    }
    let sides = sides(kind)?;
    let [to, from] = [0, 1].map(|at| Some(pitched(sides[at], ends[at][0], [0; 3], ends[at][1], 0)));
    copy::transfer(
        call,
        stream,
        &[Transfer { to, from, extent: Extent { width, height, depth: 1 } }],
    )
}

impl Copy3d {
    pub fn to_transfer(self) -> Status<Transfer> {
        let Copy3d { from, to, size, kind } = self;
        // If an array takes part, the width counts its texels, and so does a position in it.
        let texel = arrays::texel_bytes([to.array, from.array]);
        let extent = Extent { width: size.0[0].saturating_mul(texel), ..size.extent() };
        let region = |side, End { array, position: position @ [x, y, z], pointer }| match array {
            0 => Ok(Some(pitched(side, pointer.address, position, pointer.pitch, pointer.height))),
            _ => arrays::region(array, [x.saturating_mul(texel), y, z], extent),
        };
        let [target, source] = sides(kind)?;
        Ok(Transfer { to: region(target, to)?, from: region(source, from)?, extent })
    }
}

fn copy_3d(call: &Call, stream: Option<Handle>, copy: In<Copy3d>) -> Status {
    copy::transfer(call, stream, &[copy.get()?.to_transfer()?])
}

fn fill_3d(call: &Call, stream: Option<Handle>, to: Pitched, value: i32, size: Size) -> Status {
    let region = pitched(Device, to.address, [0; 3], to.pitch, to.height);
    copy::fill(call, stream, region, size.extent(), &[value as u8])
}

/// The address at `offset` in a variable, after checking that `len` bytes fit there. `end` says
/// whether the variable is the copy's [`TARGET`] or its [`SOURCE`], which `kind` must allow.
pub fn within(variable: usize, offset: u64, len: u64, kind: i32, end: usize) -> Status<u64> {
    let (address, size) = symbol(variable)?;
    if kind != BY_ADDRESS && sides(kind)?[end] != Device {
        return Err(INVALID_DIRECTION);
    }
    offset.checked_add(len).filter(|&end| end <= size).map(|_| address + offset).ok_or(INVALID)
}

entries! {
    ENTRIES: Cudart;

    fn cudaMalloc(call, out: Out<u64>, size: u64) {
        memory::allocate(call, out, size, Kind::Device)
    }
    fn cudaMallocManaged(call, out: Out<u64>, size: u64) {
        memory::allocate(call, out, size, Kind::Managed)
    }
    fn cudaMallocHost | cudaHostAlloc(call, out: Out<u64>, size: u64) {
        memory::allocate(call, out, size, Kind::Pinned)
    }
    fn cudaMallocPitch(call, out: Out<u64>, pitch: Out<u64>, width: u64, height: u64) {
        memory::cuMemAllocPitch_v2(call, out, pitch, width, height, 4)
    }
    fn cudaMalloc3D(call, out: Out<Pitched>, size: Size) {
        let ([width, height, depth], fields) = (size.0, out.cast::<u64>());
        out.set(Pitched { address: 0, pitch: 0, width, height })?;
        cudaMallocPitch(call, fields, fields.element(1), width, height.saturating_mul(depth))
    }
    fn cudaMallocAsync(call, out: Out<u64>, size: u64, stream: Handle) {
        memory::cuMemAllocAsync(call, out, size, stream)
    }
    fn cudaMallocFromPoolAsync(call, out: Out<u64>, size: u64, pool: Handle, stream: Handle) {
        memory::cuMemAllocFromPoolAsync(call, out, size, pool, stream)
    }
    fn cudaMemPoolCreate(call, pool: Out<Handle>, properties: In<[i32; 3]>) {
        memory::cuMemPoolCreate(call, pool, properties)
    }
    fn cudaMemGetDefaultMemPool | cudaMemGetMemPool(
        call, out: Out<Handle>, at: In<i32>, kind: i32
    ) {
        memory::cuMemGetDefaultMemPool(call, out, at, kind)
    }
    fn cudaFree(call, address: u64) {
        memory::cuMemFree_v2(call, address)
    }
    fn cudaFreeHost(call, address: u64) {
        memory::cuMemFreeHost(call, address)
    }
    fn cudaFreeAsync(call, address: u64, stream: Handle) {
        memory::cuMemFreeAsync(call, address, stream)
    }

    fn cudaHostRegister(call, address: u64, len: u64, flags: u32) {
        unmodelled::register(call, address, len, flags)
    }
    fn cudaHostUnregister(call, address: u64) {
        unmodelled::unregister(call, address)
    }
    fn cudaHostGetDevicePointer(call, out: Out<u64>, address: u64) {
        memory::cuMemHostGetDevicePointer_v2(call, out, address, 0)
    }
    fn cudaHostGetFlags(call, out: Out<u32>, address: u64) {
        pointers::cuMemHostGetFlags(call, out, address)
    }
    fn cudaPointerGetAttributes(_, out: Out<PointerAttributes>, address: u64) {
        let ask = |which| Out::capture(|out| pointers::attribute(out, which, address));
        let kind = match query_runtime(|runtime| runtime.pointer(address)).map(|pointer| pointer.kind) {
            None => cudaMemoryType::cudaMemoryTypeUnregistered,
            Some(Kind::Pinned | Kind::Registered) => cudaMemoryType::cudaMemoryTypeHost,
            Some(Kind::Device) => cudaMemoryType::cudaMemoryTypeDevice,
            Some(Kind::Managed) => cudaMemoryType::cudaMemoryTypeManaged,
        };
        out.set(PointerAttributes {
            kind: kind as i32,
            device: ask(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)? as i32,
            on_device: ask(CU_POINTER_ATTRIBUTE_DEVICE_POINTER)?,
            on_host: ask(CU_POINTER_ATTRIBUTE_HOST_POINTER)?,
        })
    }
    fn cudaMemPrefetchAsync | cudaMemPrefetchAsync_v2 | cudaMemAdvise | cudaMemAdvise_v2(
        call, address: u64, len: u64
    ) {
        pointers::hint(call, address, len)
    }
    fn cudaStreamAttachMemAsync(call, _stream: Handle, address: u64, len: u64) {
        pointers::hint(call, address, len)
    }
    fn cudaMemRangeGetAttribute(call, out: Out<i32>, size: usize, which: i32, at: u64, len: u64) {
        pointers::cuMemRangeGetAttribute(call, out, size, which, at, len)
    }

    fn cudaMemcpy(call, to: u64, from: u64, len: u64, kind: i32) {
        linear(call, None, to, from, len, kind)
    }
    fn cudaMemcpyAsync(call, to: u64, from: u64, len: u64, kind: i32, stream: Handle) {
        linear(call, Some(stream), to, from, len, kind)
    }
    fn cudaMemcpyPeer(call, to: u64, _to_on: i32, from: u64, _from_on: i32, len: u64) {
        copy::cuMemcpyDtoD_v2(call, to, from, len)
    }
    fn cudaMemcpyPeerAsync(call, to: u64, _a: i32, from: u64, _b: i32, len: u64, stream: Handle) {
        copy::cuMemcpyDtoDAsync_v2(call, to, from, len, stream)
    }
    fn cudaMemcpy2D(
        call, to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64, kind: i32
    ) {
        copy_2d(call, None, [[to, to_pitch], [from, from_pitch]], [width, height], kind)
    }
    fn cudaMemcpy2DAsync(
        call, to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64,
        kind: i32, stream: Handle
    ) {
        copy_2d(call, Some(stream), [[to, to_pitch], [from, from_pitch]], [width, height], kind)
    }
    fn cudaMemcpy3D(call, copy: In<Copy3d>) {
        copy_3d(call, None, copy)
    }
    fn cudaMemcpy3DAsync(call, copy: In<Copy3d>, stream: Handle) {
        copy_3d(call, Some(stream), copy)
    }

    fn cudaMemcpyBatchAsync(
        call, to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, _attributes: usize,
        _indices: usize, _attribute_count: usize, stream: Handle
    ) {
        copy::batch(call, stream, [to, from, sizes], count)
    }
    fn cudaMemcpyBatchAsync_cuda12(
        call, to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, _attributes: usize,
        _indices: usize, _attribute_count: usize, _failed: usize, stream: Handle
    ) {
        copy::batch(call, stream, [to, from, sizes], count)
    }
    fn cudaMemcpy3DBatchAsync(call, count: usize, list: In<BatchOp>, _flags: u64, stream: Handle) {
        copy::batch_3d(call, stream, list, count)
    }
    fn cudaMemcpy3DBatchAsync_cuda12(
        call, count: usize, list: In<BatchOp>, _failed: usize, _flags: u64, stream: Handle
    ) {
        copy::batch_3d(call, stream, list, count)
    }

    fn cudaGetSymbolAddress(_, out: Out<u64>, variable: usize) {
        out.set(symbol(variable)?.0)
    }
    fn cudaGetSymbolSize(_, out: Out<u64>, variable: usize) {
        out.set(symbol(variable)?.1)
    }
    fn cudaMemcpyToSymbol(call, variable: usize, from: u64, len: u64, offset: u64, kind: i32) {
        linear(call, None, within(variable, offset, len, kind, TARGET)?, from, len, kind)
    }
    fn cudaMemcpyFromSymbol(call, to: u64, variable: usize, len: u64, offset: u64, kind: i32) {
        linear(call, None, to, within(variable, offset, len, kind, SOURCE)?, len, kind)
    }
    fn cudaMemcpyToSymbolAsync(
        call, variable: usize, from: u64, len: u64, offset: u64, kind: i32, stream: Handle
    ) {
        linear(call, Some(stream), within(variable, offset, len, kind, TARGET)?, from, len, kind)
    }
    fn cudaMemcpyFromSymbolAsync(
        call, to: u64, variable: usize, len: u64, offset: u64, kind: i32, stream: Handle
    ) {
        linear(call, Some(stream), to, within(variable, offset, len, kind, SOURCE)?, len, kind)
    }

    fn cudaMemset(call, to: u64, value: i32, len: u64) {
        fill_2d(call, None, to, [0, len, 1], &[value as u8])
    }
    fn cudaMemsetAsync(call, to: u64, value: i32, len: u64, stream: Handle) {
        fill_2d(call, Some(stream), to, [0, len, 1], &[value as u8])
    }
    fn cudaMemset2D(call, to: u64, pitch: u64, value: i32, width: u64, height: u64) {
        fill_2d(call, None, to, [pitch, width, height], &[value as u8])
    }
    fn cudaMemset2DAsync(call, to: u64, pitch: u64, value: i32, width: u64, rows: u64, on: Handle) {
        fill_2d(call, Some(on), to, [pitch, width, rows], &[value as u8])
    }
    fn cudaMemset3D(call, to: Pitched, value: i32, size: Size) {
        fill_3d(call, None, to, value, size)
    }
    fn cudaMemset3DAsync(call, to: Pitched, value: i32, size: Size, stream: Handle) {
        fill_3d(call, Some(stream), to, value, size)
    }
}
