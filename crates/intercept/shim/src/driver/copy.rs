//! Copies and memsets, in all their forms.

use super::arrays;
use crate::args::In;
use crate::constants::*;
use crate::entry::{Call, INVALID, Status, entries};
use crate::gpu;
use crate::graphs::capture;
use crate::serve::serve;
use crate::work::{Fill, Work};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::Side::{Any, Device};
use warpguard_runtime::textures::{Array, Direction};
use warpguard_runtime::{Extent, Region, Runtime, Side};

const UNMODELLED: &str = "it copies between the program's memory and an array or other memory that \
                          warpguard doesn't model; use memory from cudaMalloc";

/// One copy. An end is `None` if it is a CUDA array that isn't modelled.
#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    pub to: Option<Region>,
    pub from: Option<Region>,
    pub extent: Extent,
}

/// `CUDA_MEMCPY2D`'s fields for one end.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct End2d {
    x: u64,
    y: u64,
    memory: Memory,
    pitch: u64,
}

/// The fields of `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER` for one end.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct End3d {
    position: [u64; 3],
    level: u64,
    memory: Memory,
    context: Handle,
    pitch: u64,
    height: u64,
}

/// Where one end lies. `kind` is a `CUmemorytype`, which says which of the other fields counts.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
struct Memory {
    kind: u32,
    host: u64,
    device: u64,
    array: Handle,
}

/// The layout that CUDA's descriptions of 2D and 3D copies share.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct CopyParams<End, const N: usize> {
    from: End,
    to: End,
    extent: [u64; N],
}

/// `CUmemcpy3DOperand`. For an array, the fields after `kind` are its handle and a position.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Operand {
    kind: u32,
    address: u64,
    row: u64,
    rows: u64,
    location: u64,
}

/// `CUDA_MEMCPY3D_BATCH_OP`. The fourth word of its extent holds the access order and the flags.
pub type BatchOp = CopyParams<Operand, 4>;

/// The region that starts at `[x, y, z]` in a pitched allocation. On overflow the address
/// saturates, so that the runtime refuses the region.
pub fn pitched(side: Side, address: u64, [x, y, z]: [u64; 3], pitch: u64, rows: u64) -> Region {
    let strides = [pitch, pitch.saturating_mul(rows)];
    let offsets = [x, y.saturating_mul(strides[0]), z.saturating_mul(strides[1])];
    Region { side, address: offsets.into_iter().fold(address, u64::saturating_add), strides }
}

/// The program's pitch or height, or `packed` if that is 0, which means that rows or slices have no
/// gaps.
fn or_packed(given: u64, packed: u64) -> u64 {
    if given == 0 { packed } else { given }
}

impl Memory {
    /// The region at `position`, or `None` for a CUDA array that isn't modelled.
    fn region(
        self,
        position: [u64; 3],
        [pitch, rows]: [u64; 2],
        of: Extent,
    ) -> Status<Option<Region>> {
        let (side, address) = match self.kind {
            CU_MEMORYTYPE_HOST => (Any, self.host),
            CU_MEMORYTYPE_DEVICE => (Device, self.device),
            CU_MEMORYTYPE_ARRAY => return arrays::region(self.array, position, of),
            CU_MEMORYTYPE_UNIFIED => (Any, self.device),
            _ => return Err(INVALID),
        };
        // With an offset, the manual doesn't say what a missing pitch is.
        let [pitch, rows] = match position {
            [0, 0, 0] => [or_packed(pitch, of.width), or_packed(rows, of.height)],
            _ => [pitch, rows],
        };
        Ok(Some(pitched(side, address, position, pitch, rows)))
    }
}

/// Whether the runtime can access this region itself.
pub fn is_modelled(runtime: &Runtime, region: &Region) -> bool {
    runtime.is_variable(region.address) || !gpu::is_foreign_device_memory(region.address)
}

/// The `CUDA_MEMCPY3D` that copies all of an array between the driver and the arena.
pub fn whole_array(handle: Handle, array: &Array, direction: Direction) -> CopyParams<End3d, 3> {
    let Extent { width, height, depth } = array.shape.extent();
    let end = |kind| {
        let memory = Memory { kind, host: 0, device: array.address, array: handle };
        End3d { position: [0; 3], level: 0, memory, context: 0, pitch: array.shape.pitch(), height }
    };
    let [from, to] = match direction {
        Direction::ToDriver => [CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_ARRAY],
        Direction::FromDriver => [CU_MEMORYTYPE_ARRAY, CU_MEMORYTYPE_DEVICE],
    };
    CopyParams { from: end(from), to: end(to), extent: [width, height, depth] }
}

/// Does the copies; `stream` is `None` for a call that blocks.
pub fn transfer(call: &Call, stream: Option<Handle>, transfers: &[Transfer]) -> Status {
    let on = call.stream(stream.unwrap_or(0));
    let work =
        || if let [only] = transfers { Ok(Work::Copy(*only)) } else { Err(capture::UNSUPPORTED) };
    if capture::takes(call, on, work)? {
        return Ok(());
    }
    let ends = || transfers.iter().flat_map(|t| [(t.to, t.extent), (t.from, t.extent)]);
    serve(|runtime| {
        let is_modelled = |region: &Region| is_modelled(runtime, region);
        let modelled: Vec<_> =
            ends().filter_map(|(end, extent)| Some((end.filter(is_modelled)?, extent))).collect();
        modelled.iter().try_for_each(|&(region, extent)| runtime.check(region, extent))?;
        if modelled.len() == 2 * transfers.len() {
            for &[(to, extent), (from, _)] in modelled.as_chunks().0 {
                // SAFETY: the program vouches for its host memory.
                unsafe { runtime.copy(to, from, extent) }?;
            }
            // A library may read the driver's array by a route that the shim doesn't see.
            let uploads = |[(to, _), (from, _)]: &[(Region, Extent); 2]| {
                runtime.is_in_array(to.address) && !runtime.is_logged(from.address)
            };
            if !call.is_on_cpu()
                && !modelled.is_empty()
                && modelled.as_chunks().0.iter().all(uploads)
            {
                gpu::timed(on, || call.forward())?;
            }
        } else if modelled.iter().any(|(region, _)| runtime.is_logged(region.address)) {
            runtime.opaque(call.name, UNMODELLED, || gpu::timed(on, || call.forward()))?;
        } else {
            gpu::timed(on, || call.forward())?;
        }
        if stream.is_none() { runtime.synchronize() } else { Ok(()) }
    })
}

fn end(side: Side, address: u64) -> Option<Region> {
    Some(Region::linear(side, address))
}

pub fn linear(
    call: &Call,
    stream: Option<Handle>,
    to: Option<Region>,
    from: Option<Region>,
    len: u64,
) -> Status {
    transfer(call, stream, &[Transfer { to, from, extent: Extent::linear(len) }])
}

fn copy_2d(call: &Call, stream: Option<Handle>, copy: In<CopyParams<End2d, 2>>) -> Status {
    let CopyParams { from, to, extent: [width, height] } = copy.get()?;
    let extent = Extent { width, height, depth: 1 };
    let region = |end: End2d| end.memory.region([end.x, end.y, 0], [end.pitch, 0], extent);
    transfer(call, stream, &[Transfer { to: region(to)?, from: region(from)?, extent }])
}

/// `CUDA_MEMCPY3D`
pub type Copy3d = CopyParams<End3d, 3>;

impl Copy3d {
    pub fn to_transfer(self) -> Status<Transfer> {
        let CopyParams { from, to, extent: [width, height, depth] } = self;
        let extent = Extent { width, height, depth };
        let region = |end: End3d| end.memory.region(end.position, [end.pitch, end.height], extent);
        Ok(Transfer { to: region(to)?, from: region(from)?, extent })
    }
}

fn copy_3d(call: &Call, stream: Option<Handle>, copy: In<Copy3d>) -> Status {
    transfer(call, stream, &[copy.get()?.to_transfer()?])
}

pub fn batch(call: &Call, stream: Handle, [to, from, sizes]: [In<u64>; 3], count: usize) -> Status {
    let one = |at| {
        let extent = Extent::linear(sizes.at(at)?);
        Ok(Transfer { to: end(Any, to.at(at)?), from: end(Any, from.at(at)?), extent })
    };
    transfer(call, Some(stream), &(0..count).map(one).collect::<Status<Vec<_>>>()?)
}

pub fn batch_3d(call: &Call, stream: Handle, list: In<BatchOp>, count: usize) -> Status {
    let one = |at| {
        let CopyParams { from, to, extent: [width, height, depth, _] } = list.at(at)?;
        let array = |end: Operand| {
            (end.kind != CU_MEMCPY_OPERAND_TYPE_POINTER).then_some(end.address as Handle)
        };
        // If an array takes part, lengths along a row count its texels.
        let texel = arrays::texel_bytes([to, from].map(|end| array(end).unwrap_or(0)));
        let extent = Extent { width: width.saturating_mul(texel), height, depth };
        let region = |end: Operand| match array(end) {
            Some(array) => arrays::region(
                array,
                [end.row.saturating_mul(texel), end.rows, end.location],
                extent,
            ),
            None => {
                let pitch = or_packed(end.row, width).saturating_mul(texel);
                Ok(Some(pitched(Any, end.address, [0; 3], pitch, or_packed(end.rows, height))))
            }
        };
        Ok(Transfer { to: region(to)?, from: region(from)?, extent })
    };
    transfer(call, Some(stream), &(0..count).map(one).collect::<Status<Vec<_>>>()?)
}

impl Fill {
    /// `value` is one element, and `extent` counts the width in elements.
    pub fn new(to: Region, extent: Extent, value: &[u8]) -> Status<Fill> {
        let size = value.len() as u64;
        let aligned = to.address.is_multiple_of(size)
            && (extent.height < 2 || to.strides[0].is_multiple_of(size));
        let width = extent.width.checked_mul(size).filter(|_| aligned).ok_or(INVALID)?;
        let pattern = u32::from_le_bytes(std::array::from_fn(|at| value[at % value.len()]));
        Ok(Fill { to, extent: Extent { width, ..extent }, pattern, size: size as u32 })
    }
}

/// Does a memset, with the arguments of [`Fill::new`].
pub fn fill(
    call: &Call,
    stream: Option<Handle>,
    to: Region,
    extent: Extent,
    value: &[u8],
) -> Status {
    let (on, work) = (call.stream(stream.unwrap_or(0)), Fill::new(to, extent, value)?);
    if capture::takes(call, on, || Ok(Work::Fill(work)))? {
        return Ok(());
    }
    serve(|runtime| {
        if !is_modelled(runtime, &to) {
            return gpu::timed(on, || call.forward()).map(drop);
        }
        runtime.fill(to, work.extent, work.pattern)?;
        // A memset of memory that the host shares blocks, unless it names a stream.
        let blocks = stream.is_none()
            && runtime
                .pointer(to.address)
                .is_some_and(|p| p.kind != warpguard_runtime::Kind::Device);
        if blocks { runtime.synchronize() } else { Ok(()) }
    })
}

/// [`fill`] for rows of device memory. The pitch is in bytes, and the width in elements.
pub fn fill_2d(
    call: &Call,
    stream: Option<Handle>,
    to: u64,
    [pitch, width, height]: [u64; 3],
    value: &[u8],
) -> Status {
    fill(
        call,
        stream,
        pitched(Device, to, [0; 3], pitch, 0),
        Extent { width, height, depth: 1 },
        value,
    )
}

entries! {
    ENTRIES: Served;

    fn cuMemcpy(call, to: u64, from: u64, len: u64) {
        linear(call, None, end(Any, to), end(Any, from), len)
    }
    fn cuMemcpyAsync(call, to: u64, from: u64, len: u64, stream: Handle) {
        linear(call, Some(stream), end(Any, to), end(Any, from), len)
    }
    fn cuMemcpyHtoD_v2(call, to: u64, from: u64, len: u64) {
        linear(call, None, end(Device, to), end(Any, from), len)
    }
    fn cuMemcpyHtoDAsync_v2(call, to: u64, from: u64, len: u64, stream: Handle) {
        linear(call, Some(stream), end(Device, to), end(Any, from), len)
    }
    fn cuMemcpyDtoH_v2(call, to: u64, from: u64, len: u64) {
        linear(call, None, end(Any, to), end(Device, from), len)
    }
    fn cuMemcpyDtoHAsync_v2(call, to: u64, from: u64, len: u64, stream: Handle) {
        linear(call, Some(stream), end(Any, to), end(Device, from), len)
    }
    fn cuMemcpyDtoD_v2(call, to: u64, from: u64, len: u64) {
        linear(call, None, end(Device, to), end(Device, from), len)
    }
    fn cuMemcpyDtoDAsync_v2(call, to: u64, from: u64, len: u64, stream: Handle) {
        linear(call, Some(stream), end(Device, to), end(Device, from), len)
    }
    fn cuMemcpyPeer(call, to: u64, _to_in: Handle, from: u64, _from_in: Handle, len: u64) {
        cuMemcpyDtoD_v2(call, to, from, len)
    }
    fn cuMemcpyPeerAsync(
        call, to: u64, _to_in: Handle, from: u64, _from_in: Handle, len: u64, stream: Handle
    ) {
        cuMemcpyDtoDAsync_v2(call, to, from, len, stream)
    }

    fn cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2(call, copy: In<CopyParams<End2d, 2>>) {
        copy_2d(call, None, copy)
    }
    fn cuMemcpy2DAsync_v2(call, copy: In<CopyParams<End2d, 2>>, stream: Handle) {
        copy_2d(call, Some(stream), copy)
    }
    fn cuMemcpy3D_v2 | cuMemcpy3DPeer(call, copy: In<CopyParams<End3d, 3>>) {
        copy_3d(call, None, copy)
    }
    fn cuMemcpy3DAsync_v2 | cuMemcpy3DPeerAsync(call, copy: In<CopyParams<End3d, 3>>, stream: Handle) {
        copy_3d(call, Some(stream), copy)
    }

    fn cuMemcpyBatchAsync(
        call, to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, _attributes: usize,
        _indices: usize, _attribute_count: usize, _failed: usize, stream: Handle
    ) {
        batch(call, stream, [to, from, sizes], count)
    }
    fn cuMemcpyBatchAsync_v2(
        call, to: In<u64>, from: In<u64>, sizes: In<u64>, count: usize, _attributes: usize,
        _indices: usize, _attribute_count: usize, stream: Handle
    ) {
        batch(call, stream, [to, from, sizes], count)
    }
    fn cuMemcpy3DBatchAsync(
        call, count: usize, list: In<BatchOp>, _failed: usize, _flags: u64, stream: Handle
    ) {
        batch_3d(call, stream, list, count)
    }
    fn cuMemcpy3DBatchAsync_v2(call, count: usize, list: In<BatchOp>, _flags: u64, stream: Handle) {
        batch_3d(call, stream, list, count)
    }

    fn cuMemsetD8_v2(call, to: u64, value: u8, count: u64) {
        fill_2d(call, None, to, [0, count, 1], &[value])
    }
    fn cuMemsetD16_v2(call, to: u64, value: u16, count: u64) {
        fill_2d(call, None, to, [0, count, 1], &value.to_le_bytes())
    }
    fn cuMemsetD32_v2(call, to: u64, value: u32, count: u64) {
        fill_2d(call, None, to, [0, count, 1], &value.to_le_bytes())
    }
    fn cuMemsetD8Async(call, to: u64, value: u8, count: u64, stream: Handle) {
        fill_2d(call, Some(stream), to, [0, count, 1], &[value])
    }
    fn cuMemsetD16Async(call, to: u64, value: u16, count: u64, stream: Handle) {
        fill_2d(call, Some(stream), to, [0, count, 1], &value.to_le_bytes())
    }
    fn cuMemsetD32Async(call, to: u64, value: u32, count: u64, stream: Handle) {
        fill_2d(call, Some(stream), to, [0, count, 1], &value.to_le_bytes())
    }
    fn cuMemsetD2D8_v2(call, to: u64, pitch: u64, value: u8, width: u64, height: u64) {
        fill_2d(call, None, to, [pitch, width, height], &[value])
    }
    fn cuMemsetD2D16_v2(call, to: u64, pitch: u64, value: u16, width: u64, height: u64) {
        fill_2d(call, None, to, [pitch, width, height], &value.to_le_bytes())
    }
    fn cuMemsetD2D32_v2(call, to: u64, pitch: u64, value: u32, width: u64, height: u64) {
        fill_2d(call, None, to, [pitch, width, height], &value.to_le_bytes())
    }
    fn cuMemsetD2D8Async(
        call, to: u64, pitch: u64, value: u8, width: u64, height: u64, on: Handle
    ) {
        fill_2d(call, Some(on), to, [pitch, width, height], &[value])
    }
    fn cuMemsetD2D16Async(
        call, to: u64, pitch: u64, value: u16, width: u64, height: u64, stream: Handle
    ) {
        fill_2d(call, Some(stream), to, [pitch, width, height], &value.to_le_bytes())
    }
    fn cuMemsetD2D32Async(
        call, to: u64, pitch: u64, value: u32, width: u64, height: u64, stream: Handle
    ) {
        fill_2d(call, Some(stream), to, [pitch, width, height], &value.to_le_bytes())
    }
}
