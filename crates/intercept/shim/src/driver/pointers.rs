//! Pointer queries and memory hints. The real driver can't answer these for warpguard's memory.

use crate::args::{In, Out};
use crate::constants::*;
use crate::entry::{Call, INVALID, Status, entries};
use crate::process::{self, real_driver};
use crate::serve::{healthy, query_runtime, serve};
use crate::{cpu, gpu};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Kind, Pointer, Runtime};

const PORTABLE_AND_MAPPED: u32 = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;

fn pointer(address: u64) -> Option<Pointer> {
    query_runtime(|runtime| runtime.pointer(address))
}

/// Whether to forward a query: there is a real driver, and the runtime doesn't know the address.
fn should_forward(call: &Call, address: u64) -> bool {
    !call.is_on_cpu() && !Runtime::is_ours(address) && pointer(address).is_none()
}

/// The allocation that holds `address`. After a fault, an address of warpguard's gives that fault's
/// error, so that no caller takes it for ordinary host memory.
fn classify(address: u64) -> Status<Option<Pointer>> {
    let found = pointer(address);
    if Runtime::is_ours(address) { healthy().map(|()| found) } else { Ok(found) }
}

/// Writes the value of a `CUpointer_attribute`, or its null value if the address lies in no
/// allocation.
pub fn attribute(out: Out<u64>, attribute: i32, address: u64) -> Status {
    let found = classify(address)?;
    let kind = found.map(|pointer| pointer.kind);
    let word = |value: i32| out.cast().set(value);
    match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => {
            let context = gpu::device().map_or(Some(cpu::CONTEXT), |device| device.context());
            out.set(found.and(context).unwrap_or(0) as u64)
        }
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => out.cast().set(match kind {
            None => 0,
            Some(Kind::Device | Kind::Managed) => CU_MEMORYTYPE_DEVICE,
            Some(Kind::Pinned | Kind::Registered) => CU_MEMORYTYPE_HOST,
        }),
        // Frameworks ask this of every pinned buffer, so the query exposes none of them to kernels.
        // A pointer to one is noticed when it is handed to a kernel.
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER if kind == Some(Kind::Registered) => {
            out.set(serve(|runtime| runtime.device_pointer(address))?)
        }
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => out.set(found.map_or(0, |_| address)),
        CU_POINTER_ATTRIBUTE_HOST_POINTER => {
            out.set(if kind == Some(Kind::Device) { 0 } else { address })
        }
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS | CU_POINTER_ATTRIBUTE_MAPPED => {
            word(found.is_some().into())
        }
        CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => {
            out.set(query_runtime(|runtime| runtime.serial(address)).unwrap_or(0))
        }
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR | CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => {
            out.set(found.map_or(0, |pointer| pointer.start))
        }
        CU_POINTER_ATTRIBUTE_IS_MANAGED => word((kind == Some(Kind::Managed)).into()),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => word(
            found.map_or(CU_DEVICE_INVALID, |_| gpu::device().map_or(0, |device| device.gpu())),
        ),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        | CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
        | CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE => word(0),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE | CU_POINTER_ATTRIBUTE_MAPPING_SIZE => {
            out.set(found.map_or(0, |pointer| pointer.len))
        }
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES | CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => {
            out.set(0)
        }
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => {
            word(found.map_or(CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE, |_| {
                CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
            }))
        }
        _ => Err(INVALID),
    }
}

/// Handles a prefetch or advice. Managed memory stays on the host, so only the range is checked.
pub fn hint(call: &Call, address: u64, len: u64) -> Status {
    if !Runtime::is_ours(address) {
        return call.forward();
    }
    let holds = |p: &Pointer| p.kind != Kind::Device && len <= p.start + p.len - address;
    pointer(address).filter(holds).map(drop).ok_or(INVALID)
}

/// [`hint`] for a batch, which is forwarded only if none of its ranges is warpguard's.
fn hints(call: &Call, addresses: In<u64>, sizes: In<u64>, count: usize) -> Status {
    let mut ours = false;
    for index in 0..count {
        if Runtime::is_ours(addresses.at(index)?) {
            hint(call, addresses.at(index)?, sizes.at(index)?)?;
            ours = true;
        }
    }
    if ours { Ok(()) } else { call.forward() }
}

/// Writes a `CUmem_range_attribute` as for memory that was given no advice.
fn range_attribute(out: Out<i32>, size: usize, attribute: i32) -> Status {
    let value = if matches!(
        attribute,
        CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY
            | CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE
            | CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE
    ) {
        0
    } else {
        CU_DEVICE_INVALID
    };
    (0..size / 4).try_for_each(|index| out.element(index).set(value))
}

/// Ends a program that exports warpguard's memory, which another process or device could then
/// change unseen.
fn export(call: &Call, address: u64) -> Status {
    if Runtime::is_ours(address) || real_driver().is_none() {
        refuse_export(call)
    } else {
        call.forward()
    }
}

pub fn refuse_export(call: &Call) -> ! {
    process::unsupported(format!(
        "the program exports its device memory with `{}`, and warpguard can't see what others do \
         to it; run the part that needs no sharing",
        call.name
    ))
}

entries! {
    ENTRIES: Served;

    fn cuPointerGetAttribute(call, out: Out<u64>, which: i32, address: u64) {
        if should_forward(call, address) {
            return call.forward();
        }
        let wants_host_pointer = which == CU_POINTER_ATTRIBUTE_HOST_POINTER;
        classify(address)?.filter(|p| !wants_host_pointer || p.kind != Kind::Device).ok_or(INVALID)?;
        attribute(out, which, address)
    }

    fn cuPointerGetAttributes(call, count: u32, which: In<i32>, outs: In<Out<u64>>, address: u64) {
        if should_forward(call, address) {
            return call.forward();
        }
        (0..count as usize).try_for_each(|at| attribute(outs.at(at)?, which.at(at)?, address))
    }

    /// Its one attribute, `SYNC_MEMOPS`, is what a library sets before another device accesses the memory.
    fn cuPointerSetAttribute(call, _value: usize, _which: i32, address: u64) {
        if Runtime::is_ours(address) { serve(Runtime::expect_outside_writes) } else { call.forward() }
    }

    fn cuMemGetAddressRange_v2(call, start: Out<u64>, len: Out<u64>, address: u64) {
        if should_forward(call, address) {
            return call.forward();
        }
        let found = pointer(address).ok_or(INVALID)?;
        start.set_optional(found.start).and(len.set_optional(found.len))
    }

    fn cuMemHostGetFlags(call, flags: Out<u32>, address: u64) {
        if should_forward(call, address) {
            return call.forward();
        }
        pointer(address).filter(|pointer| pointer.kind != Kind::Device).ok_or(INVALID)?;
        flags.set(PORTABLE_AND_MAPPED)
    }

    fn cuMemPrefetchAsync(call, address: u64, len: u64, _device: i32, _stream: Handle) {
        hint(call, address, len)
    }

    fn cuMemPrefetchAsync_v2(call, address: u64, len: u64, _to: u64, _flags: u32, _stream: Handle) {
        hint(call, address, len)
    }

    fn cuMemAdvise | cuMemAdvise_v2(call, address: u64, len: u64, _advice: i32, _location: u64) {
        hint(call, address, len)
    }

    fn cuStreamAttachMemAsync(call, _stream: Handle, address: u64, len: u64, _flags: u32) {
        hint(call, address, len)
    }

    fn cuMemPrefetchBatchAsync | cuMemDiscardAndPrefetchBatchAsync(
        call, addresses: In<u64>, sizes: In<u64>, count: usize, _locations: usize, _indices: usize,
        _location_count: usize, _flags: u64, _stream: Handle
    ) {
        hints(call, addresses, sizes, count)
    }

    fn cuMemDiscardBatchAsync(
        call, addresses: In<u64>, sizes: In<u64>, count: usize, _flags: u64, _stream: Handle
    ) {
        hints(call, addresses, sizes, count)
    }

    fn cuMemRangeGetAttribute(
        call, out: Out<i32>, size: usize, which: i32, address: u64, len: u64
    ) {
        hint(call, address, len)?;
        if Runtime::is_ours(address) { range_attribute(out, size, which) } else { Ok(()) }
    }

    fn cuMemRangeGetAttributes(
        call, outs: In<Out<i32>>, sizes: In<usize>, which: In<i32>, count: usize, address: u64,
        len: u64
    ) {
        hint(call, address, len)?;
        let count = if Runtime::is_ours(address) { count } else { 0 };
        (0..count).try_for_each(|at| range_attribute(outs.at(at)?, sizes.at(at)?, which.at(at)?))
    }

    fn cuIpcGetMemHandle | cuMemPoolExportPointer(call, _handle: usize, address: u64) {
        export(call, address)
    }

    fn cuMemGetHandleForAddressRange(
        call, _handle: usize, address: u64, _len: u64, _kind: i32, _flags: u64
    ) {
        export(call, address)
    }

    fn cuMulticastBindAddr(call, _handle: u64, _offset: u64, address: u64, _len: u64, _flags: u64) {
        export(call, address)
    }
}
