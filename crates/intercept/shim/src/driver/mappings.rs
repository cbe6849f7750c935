//! CUDA's virtual memory API. Where the supervisor wants it, the runtime answers these calls, and the
//! program's mappings are part of the arena. Otherwise they go to the driver, and are foreign memory.

use crate::args::{In, Out};
use crate::constants::*;
use crate::entry::{Call, INVALID, Status, entries};
use crate::process::{self, process, real_driver};
use crate::serve::{query_runtime, serve};
use crate::{foreign_memory, gpu};
use warpguard_device::layout::GRANULE;
use warpguard_runtime::{Error, Runtime};

/// The start of `CUmemAllocationProp`: the type, the kinds of handle, and the location's type and ID.
type Properties = [i32; 4];
/// `CUmemAccessDesc`: the location's type and ID, and the flags.
type Access = [i32; 3];

fn is_modelled() -> Status<bool> {
    let has_context = real_driver().is_none_or(|driver| driver.current_context() != 0);
    if !process().serves || !has_context || gpu::is_in_other_context() {
        return Ok(false);
    }
    serve(Runtime::takes_native_state)
}

fn is_our_address(address: u64) -> bool {
    process().serves && Runtime::is_ours(address)
}

fn is_our_handle(handle: u64) -> bool {
    query_runtime(|runtime| runtime.is_physical(handle))
}

fn our_gpu() -> i32 {
    gpu::device().map_or(0, |device| device.gpu())
}

fn forward(call: &Call) -> Status {
    if call.is_on_cpu() {
        process::unsupported(format!(
            "the program calls `{}`, which the CPU device has only for device memory in a plain, \
             protected or checkpointed run; run it on a GPU",
            call.name
        ));
    }
    call.forward()
}

/// Ends a program that exports such memory, which another process could then change unseen.
fn export(call: &Call, handle: u64) -> Status {
    if is_our_handle(handle) { super::pointers::refuse_export(call) } else { forward(call) }
}

entries! {
    ENTRIES: Always;

    fn cuMemAddressReserve(call, out: Out<u64>, len: u64, alignment: u64, wanted: u64, _flags: u64) {
        if !is_modelled()? {
            return forward(call);
        }
        out.set(serve(|runtime| runtime.reserve(len, alignment, wanted))?)
    }
    fn cuMemAddressFree(call, address: u64, len: u64) {
        if !is_our_address(address) {
            return forward(call);
        }
        serve(|runtime| runtime.free_reservation(address, len))
    }

    fn cuMemCreate(call, out: Out<u64>, size: u64, properties: In<Properties>, _flags: u64) {
        let [_, _, location, device] = properties.get()?;
        if location != CU_MEM_LOCATION_TYPE_DEVICE || !is_modelled()? || device != our_gpu() {
            return forward(call);
        }
        out.set(serve(|runtime| runtime.create_physical(size))?)
    }
    fn cuMemRelease(call, handle: u64) {
        if is_our_handle(handle) { serve(|runtime| runtime.release_physical(handle)) } else { forward(call) }
    }
    /// Only what the program has mapped itself has a handle. Libraries ask, to tell the two apart.
    fn cuMemRetainAllocationHandle(call, out: Out<u64>, address: u64) {
        if !is_our_address(address) {
            return call.forward();
        }
        out.set(serve(|runtime| runtime.retain_physical(address))?)
    }
    fn cuMemGetAllocationPropertiesFromHandle(call, out: Out<[Properties; 2]>, handle: u64) {
        if !is_our_handle(handle) {
            return forward(call);
        }
        out.set([[CU_MEM_ALLOCATION_TYPE_PINNED, 0, CU_MEM_LOCATION_TYPE_DEVICE, our_gpu()], [0; 4]])
    }
    fn cuMemGetAllocationGranularity(call, out: Out<u64>, _properties: usize, _which: i32) {
        if call.is_on_cpu() { out.set(GRANULE) } else { call.forward() }
    }

    fn cuMemMap(call, address: u64, len: u64, offset: u64, handle: u64, _flags: u64) {
        match (is_our_address(address), is_our_handle(handle)) {
            (false, false) => forward(call).map(|()| foreign_memory::add(address, len)),
            (true, true) if offset == 0 => serve(|runtime| runtime.map(address, len, handle)),
            (true, true) => Err(INVALID),
            _ => process::unsupported(
                "the program maps memory of the host, another GPU or another process beside this \
                 GPU's, or uses the virtual memory API before it has a context; use cudaMalloc"
                    .into(),
            ),
        }
    }
    fn cuMemUnmap(call, address: u64, len: u64) {
        if is_our_address(address) {
            return serve(|runtime| runtime.unmap(address, len));
        }
        forward(call).map(|()| foreign_memory::remove(address, len))
    }

    /// The arena can always be read and written.
    fn cuMemSetAccess(call, address: u64, len: u64, list: In<Access>, count: usize) {
        if !is_our_address(address) {
            return forward(call);
        }
        let list = list.to_vec(count)?;
        serve(|runtime| {
            runtime.is_mapped(address, len).then_some(()).ok_or(Error::InvalidValue)?;
            let mut peers = list.iter().filter(|&&[location, device, _]| {
                location == CU_MEM_LOCATION_TYPE_DEVICE && device != our_gpu()
            });
            Ok(peers.try_for_each(|peer| gpu::device().map_or(Ok(()), |ours| ours.share_with(peer[1])))?)
        })
    }
    fn cuMemGetAccess(call, out: Out<u64>, _location: usize, address: u64) {
        if !is_our_address(address) {
            return forward(call);
        }
        out.set(CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    }

    fn cuMemExportToShareableHandle(call, _out: usize, handle: u64, _kind: i32, _flags: u64) {
        export(call, handle)
    }
    fn cuMulticastBindMem(call, _to: u64, _at: u64, handle: u64, _offset: u64, _len: u64, _flags: u64) {
        export(call, handle)
    }
}
