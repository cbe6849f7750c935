//! The driver API's calls that allocate and free memory.

use crate::args::{In, Out};
use crate::constants::*;
use crate::entry::{Call, INVALID, Status, entries};
use crate::graphs::{capture, memory as graph_memory};
use crate::process::lock;
use crate::serve::{self, serve};
use crate::{foreign_memory, gpu, handles};
use std::collections::BTreeMap;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Error, Kind, Runtime};

/// The alignment of the rows of a pitched allocation.
const PITCH: u64 = 512;

/// The kind of memory in each pool that the program has asked for. Any other pool holds device
/// memory.
static POOLS: Mutex<BTreeMap<Handle, Kind>> = Mutex::new(BTreeMap::new());

pub fn allocate(call: &Call, out: Out<u64>, size: u64, kind: Kind) -> Status {
    allocate_by(Runtime::allocate, call, out, size, kind)
}

fn allocate_by(
    how: fn(&mut Runtime, u64, Kind) -> Result<u64, Error>,
    call: &Call,
    out: Out<u64>,
    size: u64,
    kind: Kind,
) -> Status {
    // Device memory in a second context is left to the real driver.
    if kind == Kind::Device && gpu::is_in_other_context() {
        foreign_memory::note_unlisted();
        return call.forward();
    }
    out.set(0)?;
    match size {
        0 => Ok(()),
        _ => out.set(serve(|runtime| how(runtime, size, kind))?),
    }
}

/// Frees an allocation, which must be of one of these kinds.
fn free(
    how: fn(&mut Runtime, u64) -> Result<(), Error>,
    call: &Call,
    address: u64,
    kinds: &[Kind],
) -> Status {
    if !Runtime::is_ours(address) {
        (if address == 0 { call.forward_if_gpu() } else { call.forward() })?;
        return serve::synchronized();
    } else if let Some(freed) = graph_memory::free(address) {
        return freed.and_then(|()| serve::synchronized());
    }
    serve(|runtime| match runtime.pointer(address) {
        Some(pointer) if kinds.contains(&pointer.kind) => how(runtime, address),
        _ => Err(Error::InvalidValue),
    })
}

/// Handles a call that returns a pool, and notes which kind of memory the pool holds.
fn note_pool(call: &Call, pool: Out<Handle>, allocation: i32, location: i32) -> Status {
    (if call.is_on_cpu() { pool.set(handles::fresh()) } else { call.forward() })?;
    let kind = match (allocation, location) {
        (CU_MEM_ALLOCATION_TYPE_MANAGED, _) => Kind::Managed,
        (_, CU_MEM_LOCATION_TYPE_DEVICE) => Kind::Device,
        _ => Kind::Pinned,
    };
    lock(&POOLS).insert(pool.get()?, kind);
    Ok(())
}

entries! {
    ENTRIES: Served;

    fn cuMemAlloc_v2(call, out: Out<u64>, size: u64) {
        if size == 0 { call.forward() } else { allocate(call, out, size, Kind::Device) }
    }

    fn cuMemAllocPitch_v2(
        call, out: Out<u64>, pitch: Out<u64>, width: u64, height: u64, _element: u32
    ) {
        let row = width.checked_next_multiple_of(PITCH).ok_or(INVALID)?;
        pitch.set(row)?;
        allocate(call, out, row.saturating_mul(height), Kind::Device)
    }

    fn cuMemAllocManaged(call, out: Out<u64>, size: u64, _flags: u32) {
        allocate(call, out, size, Kind::Managed)
    }

    fn cuMemAllocHost_v2(call, out: Out<u64>, size: u64) {
        allocate(call, out, size, Kind::Pinned)
    }

    fn cuMemHostAlloc(call, out: Out<u64>, size: u64, _flags: u32) {
        allocate(call, out, size, Kind::Pinned)
    }

    fn cuMemAllocAsync(call, out: Out<u64>, size: u64, stream: Handle) {
        cuMemAllocFromPoolAsync(call, out, size, 0, stream)
    }

    fn cuMemAllocFromPoolAsync(call, out: Out<u64>, size: u64, pool: Handle, stream: Handle) {
        let stream = call.stream(stream);
        if let Some(graph) = capture::graph_of(stream)? {
            return match crate::graphs::takes_apart()? {
                true => out.set(graph_memory::add_allocation(graph, size, Some(stream))?),
                false => call.forward(),
            };
        }
        let kind = lock(&POOLS).get(&pool).copied().unwrap_or(Kind::Device);
        allocate_by(Runtime::allocate_from_pool, call, out, size, kind)
    }

    fn cuMemPoolCreate(call, pool: Out<Handle>, properties: In<[i32; 3]>) {
        let [allocation, _, location] = properties.get()?;
        note_pool(call, pool, allocation, location)
    }

    fn cuMemGetDefaultMemPool | cuMemGetMemPool(
        call, pool: Out<Handle>, location: In<i32>, allocation: i32
    ) {
        note_pool(call, pool, allocation, location.get()?)
    }

    fn cuMemFree_v2(call, address: u64) {
        free(Runtime::free, call, address, &[Kind::Device, Kind::Managed])
    }

    fn cuMemFreeHost(call, address: u64) {
        free(Runtime::free, call, address, &[Kind::Pinned])
    }

    fn cuMemFreeAsync(call, address: u64, stream: Handle) {
        let stream = call.stream(stream);
        if let Some(graph) = capture::graph_of(stream)? {
            return match Runtime::is_ours(address) {
                true => graph_memory::add_free(graph, address, Some(stream)),
                false => call.forward(),
            };
        }
        free(Runtime::free_in_order, call, address, &[Kind::Device, Kind::Managed, Kind::Pinned])
    }

    fn cuMemHostGetDevicePointer_v2(call, out: Out<u64>, address: u64, _flags: u32) {
        if serve::query_runtime(|runtime| runtime.pointer(address)).is_none() {
            return if Runtime::is_ours(address) { Err(INVALID) } else { call.forward() };
        }
        out.set(serve(|runtime| runtime.device_pointer(address))?)
    }
}
