//! Events and streams on a GPU, and stream operations that only the driver can do.
//!
//! The program's streams stay empty, since the runtime does all their work on a stream of its own. So
//! that is where events are recorded and waited for.

use crate::args::Out;
use crate::entry::{Call, Status, entries};
use crate::graphs::capture;
use crate::process::{process, real_driver};
use crate::serve::{self, serve};
use crate::{cpu, gpu, watchdog};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Error, Result};

/// Records an event after all work so far.
pub fn record(event: Handle) -> Result<()> {
    match real_driver() {
        Some(_) => {
            // SAFETY: the event is the program's, which vouches for it.
            gpu::on_runtime_stream(|driver, ours| unsafe { driver.cuEventRecord(event, ours) })
        }
        None => cpu::streams::record(event).map_err(|code| Error::Driver(code.0)),
    }
}

/// Makes all later work wait for an event, which another process or context may have recorded.
pub fn wait_for(event: Handle) -> Result<()> {
    // SAFETY: the event is the program's, which vouches for it.
    gpu::on_runtime_stream(|driver, ours| unsafe { driver.cuStreamWaitEvent(ours, event, 0) })
}

/// Whether the runtime does this stream's work now.
fn is_served(stream: Handle) -> Status<bool> {
    let is_ours =
        || real_driver().is_some_and(|driver| gpu::runs_in_runtime_context(driver, stream));
    Ok(serve::is_working() && !capture::is_capturing(stream)? && is_ours())
}

fn record_on(call: &Call, event: Handle, stream: Handle) -> Status {
    if is_served(call.stream(stream))? {
        serve::if_working(|_| record(event))
    } else {
        call.forward()
    }
}

/// Forwards an operation that must come after all work so far, and waits for it.
fn in_order(call: &Call, stream: Handle) -> Status {
    let stream = call.stream(stream);
    if !process().serves || !is_served(stream)? {
        return call.forward();
    }
    serve(|_| gpu::timed(stream, || call.forward()).map(drop))
}

entries! {
    ENTRIES: Gpu;

    fn cuStreamCreate(call, _out: Out<Handle>, _flags: u32) {
        watchdog::note_new_stream();
        call.forward()
    }
    fn cuStreamCreateWithPriority(call, _out: Out<Handle>, _flags: u32, _priority: i32) {
        watchdog::note_new_stream();
        call.forward()
    }

    fn cuEventRecord(call, event: Handle, stream: Handle) {
        record_on(call, event, stream)
    }
    fn cuEventRecordWithFlags(call, event: Handle, stream: Handle, _flags: u32) {
        record_on(call, event, stream)
    }

    /// The driver gets the call in any case, since it may make the stream part of a capture.
    fn cuStreamWaitEvent(call, stream: Handle, event: Handle, _flags: u32) {
        call.forward()?;
        if is_served(call.stream(stream))? { serve::if_working(|_| wait_for(event)) } else { Ok(()) }
    }

    fn cuGraphicsMapResources | cuGraphicsUnmapResources | cuMemMapArrayAsync(
        call, _first: usize, _second: usize, stream: Handle
    ) {
        in_order(call, stream)
    }
    fn cuSignalExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync(
        call, _semaphores: usize, _params: usize, _count: u32, stream: Handle
    ) {
        in_order(call, stream)
    }
}
