//! Work that only NVIDIA's driver can do. It is forwarded, and counts as an opaque launch.

use crate::args::In;
use crate::entry::{Call, Status, entries};
use crate::graphs::capture;
use crate::process::{self, process};
use crate::serve::serve;
use crate::{gpu, handles};
use warpguard_cuda::driver::Handle;

/// The reasons that users are given for why such work is not covered.
const OLD_LAUNCH: &str = "it is launched by a deprecated call; use cuLaunchKernel";
const DECOMPRESSION: &str = "the GPU's decompression engine runs no PTX; decompress in a kernel";

/// Forwards work that only the real driver can do, and reports it as not covered. `name` is what
/// the report calls the work, and `reason` tells the user why it is not covered.
pub fn opaque(call: &Call, stream: Handle, name: &str, reason: &str) -> Status {
    let stream = call.stream(stream);
    // `serves` is false in a plain run on a GPU. warpguard's runtime then has no part in the work,
    // so the launch is only counted, unless it has gone into a graph and has not run.
    if !process().serves {
        call.forward()?;
        if capture::is_capturing(stream) != Ok(true) {
            process::count(name, Some(reason));
        }
        return Ok(());
    }
    // Captured work doesn't run now. The runtime is told of it when its graph is launched.
    if capture::takes(call, stream, || Err(capture::UNSUPPORTED))? {
        return Ok(());
    }
    serve(|runtime| {
        // The supervisor may refuse the work, as protection does without `--allow-uncovered`.
        runtime.admit_opaque(name, reason)?;
        runtime.opaque(name, reason, || gpu::timed(stream, || call.forward()))
    })
}

/// Tells the runtime that the program's own build of this kernel will run, and can't be replaced.
fn runs_unchanged(handle: Handle) -> Status {
    if !process().serves {
        return Ok(());
    }
    let function = handles::function(handle)?;
    serve(|runtime| runtime.runs_unchanged(&function.kernel))
}

/// Forwards a launch by one of CUDA's deprecated calls, such as `cuLaunchGrid`.
fn old_launch(call: &Call, handle: Handle, stream: Handle) -> Status {
    runs_unchanged(handle)?;
    opaque(call, stream, &handles::function(handle)?.kernel.name, OLD_LAUNCH)
}

entries! {
    ENTRIES: Gpu;

    fn cuLaunch(call, function: Handle) {
        old_launch(call, function, 0)
    }
    fn cuLaunchGrid(call, function: Handle, _width: i32, _height: i32) {
        old_launch(call, function, 0)
    }
    fn cuLaunchGridAsync(call, function: Handle, _width: i32, _height: i32, stream: Handle) {
        old_launch(call, function, stream)
    }
    /// The launch is reported under its first kernel, which can't end before the others have run.
    fn cuLaunchCooperativeKernelMultiDevice(call, list: In<[Handle; 7]>, _count: u32, _flags: u32) {
        let [function, .., stream, _] = list.get()?;
        old_launch(call, function, stream)
    }

    fn cuMemBatchDecompressAsync(
        call, _list: usize, _count: usize, _flags: u32, _failed: usize, stream: Handle
    ) {
        opaque(call, stream, call.name, DECOMPRESSION)
    }
}
