//! Memory that doesn't come from the arena.
//!
//! Under a supervisor the driver is asked about each pointer. A plain run has no time for that, and
//! no arena to tell pointers by, so it keeps a list.

use crate::args::Out;
use crate::entry::{Call, Code, Status, entries};
use crate::process::{self, lock, process, real};
use crate::serve::serve;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use warpguard_runtime::{Error, Mapping, Runtime};

/// Starts and ends.
static RANGES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
static ANY: AtomicBool = AtomicBool::new(false);

/// `CUipcMemHandle`, which is passed by value.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct IpcHandle([u8; 64]);

pub fn any() -> bool {
    ANY.load(Relaxed)
}

pub fn points_into(params: &[u8]) -> bool {
    let ranges = lock(&RANGES);
    let inside = |word: u64| ranges.range(..=word).next_back().is_some_and(|(_, &end)| word < end);
    params.as_chunks().0.iter().copied().map(u64::from_le_bytes).any(inside)
}

fn add(address: u64, len: u64) {
    lock(&RANGES).insert(address, address.saturating_add(len));
    ANY.store(true, Relaxed);
}

/// Forwards a call that makes memory at `out`, whose size the driver knows.
fn import(call: &Call, out: Out<u64>) -> Status {
    forward(call, 0)?;
    let (mut start, mut len) = (out.get()?, 1);
    // SAFETY: it only writes its results, and leaves them alone if it fails.
    real().map(|driver| unsafe {
        driver.cuMemGetAddressRange_v2(&mut start, &mut len, out.get().unwrap_or(0))
    });
    add(start, len);
    Ok(())
}

fn remove(call: &Call, address: u64, len: u64) -> Status {
    forward(call, address)?;
    lock(&RANGES).retain(|start, _| !(address..address.saturating_add(len)).contains(start));
    Ok(())
}

/// Keeps the program's calls away from the arena's own mappings.
fn forward(call: &Call, address: u64) -> Status {
    if call.real == 0 {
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
    const DEVICE_MAP: u32 = 2;
    if !process().serves {
        return call.forward();
    }
    let mapping = if flags & DEVICE_MAP == 0 { Mapping::NotAsked } else { Mapping::Asked };
    serve(|runtime| {
        // SAFETY: the program vouches for the memory, and the driver checks it if there is one.
        unsafe { runtime.register(address, len, mapping) }?;
        call.pass().or_else(|code| runtime.unregister(address).and(Err(driver_error(code))))
    })
}

pub fn unregister(call: &Call, address: u64) -> Status {
    if process().serves {
        serve(|runtime| runtime.unregister(address))?;
    }
    call.pass()
}

entries! {
    ENTRIES: Always;

    fn cuMemMap(call, address: u64, len: u64, _offset: u64, _memory: u64, _flags: u64) {
        forward(call, address).map(|()| add(address, len))
    }
    fn cuMemUnmap(call, address: u64, len: u64) {
        remove(call, address, len)
    }
    fn cuMemSetAccess(call, address: u64, _len: u64, _access: usize, _count: usize) {
        forward(call, address)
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
