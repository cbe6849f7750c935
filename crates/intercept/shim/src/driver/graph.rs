//! The calls for CUDA graphs, and for other work that only NVIDIA's driver can do. Such work is
//! forwarded to the driver, and counts as an opaque launch.
//!
//! A program can build a graph by *capturing* a stream: the work that it then gives the stream goes
//! into the graph, and doesn't run until the graph is launched.

use crate::args::In;
use crate::constants::*;
use crate::entry::{Call, Status, entries};
use crate::process::{self, process};
use crate::serve::serve;
use crate::{gpu, handles};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::GRAPH_LAUNCH;

/// The reasons that users are given for why such work is not covered.
const GRAPH: &str = "it launches a CUDA graph; launch the kernels one by one, as most frameworks \
                     do when their graphs are switched off";
const OLD_LAUNCH: &str = "it is launched by a deprecated call; use cuLaunchKernel";
const DECOMPRESSION: &str = "the GPU's decompression engine runs no PTX; decompress in a kernel";

static CAPTURED: AtomicBool = AtomicBool::new(false);

/// The start of `CUDA_KERNEL_NODE_PARAMS`, as all its versions have it.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct KernelNode {
    function: Handle,
    rest: [u64; 6],
}

/// The start of `CUgraphNodeParams`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Node {
    kind: [u32; 4],
    kernel: KernelNode,
    library_kernel: Handle,
}

/// Whether the program has ever begun a capture.
pub fn may_be_capturing() -> bool {
    CAPTURED.load(Relaxed)
}

/// Forwards work that only the real driver can do, and reports it as not covered. `name` is what
/// the report calls the work, and `reason` tells the user why it is not covered.
fn opaque(call: &Call, stream: Handle, name: &str, reason: &str) -> Status {
    let stream = call.stream(stream);
    // `serves` is false in a plain run on a GPU. warpguard's runtime then has no part in the work,
    // so the launch is only counted, unless it has gone into a graph and has not run.
    if !process().serves {
        call.forward()?;
        if gpu::is_capturing(stream) != Ok(true) {
            process::count(name, Some(reason));
        }
        return Ok(());
    }
    // Captured work doesn't run now. The runtime is told of it when its graph is launched.
    if !gpu::wait_unless_capturing(stream)? {
        return call.forward();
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

/// Forwards a call that adds or changes a kernel node. If the node's function is null, it is a
/// later version of the structure, in which a `CUkernel` follows.
fn kernel_node(call: &Call, node: In<KernelNode>) -> Status {
    call.forward()?;
    match node.get()?.function {
        0 => runs_unchanged(node.cast::<Handle>().at(size_of::<KernelNode>() / 8)?),
        function => runs_unchanged(function),
    }
}

/// As [`kernel_node`], for a node of any type.
fn any_node(call: &Call, node: In<Node>) -> Status {
    call.forward()?;
    match node.get()? {
        Node {
            kind: [CU_GRAPH_NODE_TYPE_KERNEL, ..],
            kernel: KernelNode { function: 0, .. },
            library_kernel,
        } => runs_unchanged(library_kernel),
        Node { kind: [CU_GRAPH_NODE_TYPE_KERNEL, ..], kernel, .. } => {
            runs_unchanged(kernel.function)
        }
        _ => Ok(()),
    }
}

fn begin_capture(call: &Call) -> Status {
    CAPTURED.store(true, Relaxed);
    call.forward()
}

entries! {
    ENTRIES: Gpu;

    fn cuStreamBeginCapture | cuStreamBeginCapture_v2(call, _stream: Handle, _mode: i32) {
        begin_capture(call)
    }
    fn cuStreamBeginCaptureToGraph(
        call, _stream: Handle, _graph: Handle, _after: usize, _edges: usize, _count: usize,
        _mode: i32
    ) {
        begin_capture(call)
    }

    fn cuGraphLaunch(call, _graph: Handle, stream: Handle) {
        opaque(call, stream, GRAPH_LAUNCH, GRAPH)
    }

    fn cuGraphAddKernelNode | cuGraphAddKernelNode_v2(
        call, _out: usize, _graph: Handle, _after: usize, _count: usize, node: In<KernelNode>
    ) {
        kernel_node(call, node)
    }
    fn cuGraphKernelNodeSetParams | cuGraphKernelNodeSetParams_v2(
        call, _node: Handle, node: In<KernelNode>
    ) {
        kernel_node(call, node)
    }
    fn cuGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2(
        call, _graph: Handle, _node: Handle, node: In<KernelNode>
    ) {
        kernel_node(call, node)
    }

    fn cuGraphAddNode(call, _out: usize, _graph: Handle, _after: usize, _n: usize, node: In<Node>) {
        any_node(call, node)
    }
    fn cuGraphAddNode_v2(
        call, _out: usize, _graph: Handle, _after: usize, _edges: usize, _n: usize, node: In<Node>
    ) {
        any_node(call, node)
    }
    fn cuGraphNodeSetParams(call, _node: Handle, node: In<Node>) {
        any_node(call, node)
    }
    fn cuGraphExecNodeSetParams(call, _graph: Handle, _node: Handle, node: In<Node>) {
        any_node(call, node)
    }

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
