//! Calls that import or register memory from outside the arena.

use crate::args::Out;
use crate::constants::*;
use crate::entry::{Call, Code, Status, entries};
use crate::foreign_memory;
use crate::process::{self, process, real_driver};
use crate::serve::serve;
use warpguard_runtime::{Error, Mapping, Runtime};

/// `CUipcMemHandle`, which is passed by value.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct IpcHandle([u8; 64]);

/// Forwards a call that imports memory and writes its address to `out`, and notes the range.
fn import(call: &Call, out: Out<u64>) -> Status {
    forward(call, 0)?;
    let (mut start, mut len) = (out.get()?, 1);
    // SAFETY: it only writes its results, and leaves them alone if it fails.
    real_driver().map(|driver| unsafe {
        driver.cuMemGetAddressRange_v2(&mut start, &mut len, out.get().unwrap_or(0))
    });
    foreign_memory::add(start, len);
    Ok(())
}

fn remove(call: &Call, address: u64, len: u64) -> Status {
    forward(call, address)?;
    foreign_memory::remove(address, len);
    Ok(())
}

/// Forwards a call about the mapping at `address`, unless that is one of the arena's own.
fn forward(call: &Call, address: u64) -> Status {
    if call.is_on_cpu() {
        process::unsupported(format!(
            "the program calls `{}`, which the CPU device lacks; run it on a GPU",
            call.name
        ));
    }
    if process().serves && Runtime::is_ours(address) {
        Err(crate::entry::INVALID)
    } else {
        call.forward()
    }
}

fn driver_error(Code(code): Code) -> Error {
    Error::Driver(code)
}

pub fn register(call: &Call, address: u64, len: u64, flags: u32) -> Status {
    if !process().serves {
        return call.forward();
    }
    let mapping = if flags & CU_MEMHOSTREGISTER_DEVICEMAP == 0 {
        Mapping::NotRequested
    } else {
        Mapping::Requested
    };
    serve(|runtime| {
        // SAFETY: the program vouches for the memory, and the driver checks it if there is one.
        unsafe { runtime.register(address, len, mapping) }?;
        call.forward_if_gpu()
            .or_else(|code| runtime.unregister(address).and(Err(driver_error(code))))
    })
}

pub fn unregister(call: &Call, address: u64) -> Status {
    if process().serves {
        serve(|runtime| runtime.unregister(address))?;
    }
    call.forward_if_gpu()
}

entries! {
    ENTRIES: Always;

    fn cuGraphicsResourceGetMappedPointer_v2 | cuExternalMemoryGetMappedBuffer | cuMemPoolImportPointer(
        call, _out: usize, _second: usize, _third: usize
    ) {
        foreign_memory::note_unlisted();
        forward(call, 0)
    }

    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(
        call, out: Out<u64>, _of: IpcHandle, _flags: u32
    ) {
        import(call, out)
    }
    fn cuIpcCloseMemHandle(call, address: u64) {
        remove(call, address, 1)
    }

    fn cuMemHostRegister_v2 | cuMemHostRegister(call, address: u64, len: u64, flags: u32) {
        register(call, address, len, flags)
    }
    fn cuMemHostUnregister(call, address: u64) {
        unregister(call, address)
    }
}
