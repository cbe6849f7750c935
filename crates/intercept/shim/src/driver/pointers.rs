//! Questions and hints about memory, which the driver can't answer for ours.

use crate::args::{In, Out};
use crate::entry::{Call, INVALID, Status, entries};
use crate::process::{self, real};
use crate::serve::{consult, healthy, serve};
use crate::{cpu, gpu};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Kind, Pointer, Runtime};

const PORTABLE_AND_MAPPED: u32 = 3;

fn pointer(address: u64) -> Option<Pointer> {
    consult(|runtime| runtime.pointer(address))
}

/// Whether the driver knows better than we do.
fn is_the_drivers(call: &Call, address: u64) -> bool {
    call.real != 0 && !Runtime::is_ours(address) && pointer(address).is_none()
}

/// After a fault our memory gives that error, so that no caller takes it for ordinary host memory.
fn classify(address: u64) -> Status<Option<Pointer>> {
    let found = pointer(address);
    if Runtime::is_ours(address) { healthy().map(|()| found) } else { Ok(found) }
}

/// Writes a `CUpointer_attribute`; its null value if the address lies in no allocation.
pub fn attribute(out: Out<u64>, attribute: i32, address: u64) -> Status {
    let found = classify(address)?;
    let kind = found.map(|pointer| pointer.kind);
    let word = |value: i32| out.cast().set(value);
    match attribute {
        // The context.
        1 => out
            .set(found.and(gpu::device().map_or(Some(cpu::CONTEXT), |d| d.context())).unwrap_or(0)
                as u64),
        // The memory type: none, host or device.
        2 => word(
            kind.map_or(0, |kind| if matches!(kind, Kind::Device | Kind::Managed) { 2 } else { 1 }),
        ),
        // The device's pointer. Frameworks ask this of every pinned buffer, so it exposes none:
        // a pointer is noticed when it is handed to a kernel.
        3 if kind == Some(Kind::Registered) => {
            out.set(serve(|runtime| runtime.device_pointer(address))?)
        }
        3 => out.set(found.map_or(0, |_| address)),
        // The host's pointer.
        4 => out.set(if kind == Some(Kind::Device) { 0 } else { address }),
        // Synchronous copies, mapped.
        6 | 13 => word(found.is_some().into()),
        // The IDs of the buffer and of the block.
        7 | 20 => out.set(consult(|runtime| runtime.serial(address)).unwrap_or(0)),
        // The starts of the range and of the mapping.
        11 | 19 => out.set(found.map_or(0, |pointer| pointer.start)),
        8 => word((kind == Some(Kind::Managed)).into()),
        // The device's ordinal.
        9 => word(found.map_or(-2, |_| gpu::device().map_or(0, |device| device.gpu()))),
        // Capable of IPC, of RDMA, of decompression.
        10 | 15 | 21 => word(0),
        // The sizes of the range and of the mapping.
        12 | 18 => out.set(found.map_or(0, |pointer| pointer.len)),
        // Handle types, the pool.
        14 | 17 => out.set(0),
        // Access: none, or read and write.
        16 => word(found.map_or(0, |_| 3)),
        _ => Err(INVALID),
    }
}

/// Managed memory stays on the host, so a hint about it is only checked.
pub fn hint(call: &Call, address: u64, len: u64) -> Status {
    if !Runtime::is_ours(address) {
        return call.forward();
    }
    let holds = |p: &Pointer| p.kind != Kind::Device && len <= p.start + p.len - address;
    pointer(address).filter(holds).map(drop).ok_or(INVALID)
}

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
    const NO_DEVICE: i32 = -2;
    let value = if matches!(attribute, 1 | 5 | 7) { 0 } else { NO_DEVICE };
    (0..size / 4).try_for_each(|index| out.element(index).set(value))
}

/// Another process or device could then change the memory, unseen.
fn export(call: &Call, address: u64) -> Status {
    if Runtime::is_ours(address) || real().is_none() {
        process::unsupported(format!(
            "the program exports its device memory with `{}`, and warpguard can't see what others \
             do to it; run the part that needs no sharing",
            call.name
        ));
    }
    call.forward()
}

entries! {
    ENTRIES: Served;

    fn cuPointerGetAttribute(call, out: Out<u64>, which: i32, address: u64) {
        if is_the_drivers(call, address) {
            return call.forward();
        }
        classify(address)?.filter(|p| which != 4 || p.kind != Kind::Device).ok_or(INVALID)?;
        attribute(out, which, address)
    }

    fn cuPointerGetAttributes(call, count: u32, which: In<i32>, outs: In<Out<u64>>, address: u64) {
        if is_the_drivers(call, address) {
            return call.forward();
        }
        (0..count as usize).try_for_each(|at| attribute(outs.at(at)?, which.at(at)?, address))
    }

    /// Its one attribute, `SYNC_MEMOPS`, is what a library sets before another device accesses the memory.
    fn cuPointerSetAttribute(call, _value: usize, _which: i32, address: u64) {
        if Runtime::is_ours(address) { serve(Runtime::expect_outside_writes) } else { call.forward() }
    }

    fn cuMemGetAddressRange_v2(call, start: Out<u64>, len: Out<u64>, address: u64) {
        if is_the_drivers(call, address) {
            return call.forward();
        }
        let found = pointer(address).ok_or(INVALID)?;
        start.offer(found.start).and(len.offer(found.len))
    }

    fn cuMemHostGetFlags(call, flags: Out<u32>, address: u64) {
        if is_the_drivers(call, address) {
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

    /// Only what the program has mapped itself has a handle. Libraries ask, to tell the two apart.
    fn cuMemRetainAllocationHandle(call, _handle: usize, address: u64) {
        if Runtime::is_ours(address) { Err(INVALID) } else { call.forward() }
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
