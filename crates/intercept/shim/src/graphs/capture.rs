//! Stream capture: the work that the program gives to a captured stream goes into a graph, and doesn't
//! run until that is launched.

use crate::constants::*;
use crate::entry::{Call, Code, Status};
use crate::process::real_driver;
use crate::work::Work;
use crate::{cpu, watchdog};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use warpguard_cuda::driver::Handle;

/// The error for work that can't be captured.
pub const UNSUPPORTED: Code = Code(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Notes that the program begins a capture. Until then, no stream needs to be asked.
pub fn note_begin() {
    HAS_BEGUN.store(true, Relaxed);
}

pub fn is_capturing(stream: Handle) -> Status<bool> {
    let Some(driver) = real_driver() else {
        return cpu::check_stream(stream).map(|()| cpu::capture::graph_of(stream).is_some());
    };
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    if HAS_BEGUN.load(Relaxed) {
        // SAFETY: the stream is the program's, which vouches for it.
        unsafe { driver.cuStreamIsCapturing(stream, &mut status) }?;
    }
    Ok(status != CU_STREAM_CAPTURE_STATUS_NONE)
}

/// The graph that the stream is being captured into, if it is.
pub fn graph_of(stream: Handle) -> Status<Option<Handle>> {
    let (mut graph, is_capturing) = (0, is_capturing(stream)?);
    let Some(driver) = real_driver().filter(|_| is_capturing) else {
        return Ok(cpu::capture::graph_of(stream));
    };
    // SAFETY: the stream is the program's, and the results that aren't wanted are null.
    unsafe { driver.cuStreamGetCaptureInfo_v3(stream, &mut 0, 0, &mut graph, 0, 0, 0) }?;
    Ok(Some(graph))
}

/// Puts a call's work in a graph if its stream is being captured, and returns whether it is. Otherwise
/// the caller is to do the work now.
pub fn takes(call: &Call, stream: Handle, work: impl FnOnce() -> Status<Work>) -> Status<bool> {
    if !is_capturing(stream)? {
        watchdog::note_work(stream);
        return Ok(false);
    }
    (if call.is_on_cpu() { cpu::capture::add(stream, work()) } else { call.forward() })
        .map(|()| true)
}
