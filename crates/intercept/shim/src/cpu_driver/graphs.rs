//! The calls that build, capture and inspect graphs on the CPU device. Those of the runtime API are
//! here too wherever they have the same arguments.

use crate::args::{In, Out};
use crate::constants::*;
use crate::cpu::capture::{self, Position};
use crate::cpu::{check_stream, graphs as store};
use crate::driver::copy::Copy3d;
use crate::driver::launch::{Pointers, set_attribute};
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::graphs::calls::NewNode;
use crate::graphs::params::{self, HostParams, KernelParams, MemsetParams};
use crate::graphs::{Node, executable};
use crate::locks::lock;
use crate::work::{KernelWork, Work};
use std::collections::BTreeMap;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;
use warpguard_device::{Dim3, LaunchShape};

/// Writes as many items as `count` asks for, and then their number. With a null list it only counts.
fn write_list(out: Out<Handle>, count: Out<usize>, items: &[Handle]) -> Status {
    if out.is_null() {
        return count.set(items.len());
    }
    let room = count.get()?;
    (0..room)
        .try_for_each(|index| out.element(index).set(items.get(index).copied().unwrap_or(0)))?;
    count.set(room.min(items.len()))
}

/// The handles of a graph's nodes that are `chosen`.
fn select(graph: Handle, chosen: impl Fn(&Node) -> bool) -> Status<Vec<Handle>> {
    Ok(store::nodes(graph)?.into_iter().filter(chosen).map(|node| node.handle).collect())
}

/// Zeroes the data of `count` edges, since all are full dependencies.
fn write_edge_data(data: Out<u64>, count: Out<usize>) -> Status {
    (0..count.get()?).try_for_each(|index| data.element(index).set_optional(0))
}

fn set_edges(graph: Handle, [from, to]: [In<Handle>; 2], count: usize, are_wanted: bool) -> Status {
    store::set_edges(
        graph,
        from.to_vec(count)?.into_iter().zip(to.to_vec(count)?).collect(),
        are_wanted,
    )
}

fn with_launch<T>(node: Handle, access: impl FnOnce(&mut KernelWork) -> Status<T>) -> Status<T> {
    store::with_node(node, |node| {
        if let Work::Launch(work) = &mut node.work { access(work) } else { Err(INVALID) }
    })
}

/// A node's parameters as the program gives them. They point into the node, until that is changed.
fn kernel_params(node: Handle) -> Status<KernelParams> {
    static POINTERS: Mutex<BTreeMap<Handle, Vec<usize>>> = Mutex::new(BTreeMap::new());
    with_launch(node, |work| {
        let offsets = work.function.kernel.signature().into_iter().flat_map(|found| &found.params);
        let addresses: Vec<_> =
            offsets.map(|(offset, _)| work.params.as_ptr() as usize + offset).collect();
        let params: Pointers = addresses.first().map_or(In::null(), |first| In::to(first).cast());
        lock(&POINTERS).insert(node, addresses);
        let (LaunchShape { grid, block, shared, .. }, axes) =
            (work.shape, |Dim3 { x, y, z }| [x, y, z]);
        let (grid, block) = (axes(grid), axes(block));
        Ok(KernelParams { function: work.handle, grid, block, shared, params, extra: In::null() })
    })
}

/// Writes a stream's `CUstreamCaptureStatus`, and the other results if it is being captured.
fn write_capture(
    stream: Handle,
    status: Out<i32>,
    [id, graph]: [Out<Handle>; 2],
    after: Out<In<Handle>>,
    count: Out<usize>,
) -> Status {
    check_stream(stream)?;
    let write = |position: &mut Position, has_failed| {
        id.set_optional(position.graph).and(graph.set_optional(position.graph))?;
        after.set_optional(position.after.first().map_or(In::null(), In::to))?;
        count.set_optional(position.after.len())?;
        status.set(if has_failed {
            CU_STREAM_CAPTURE_STATUS_INVALIDATED
        } else {
            CU_STREAM_CAPTURE_STATUS_ACTIVE
        })
    };
    capture::with_position(stream, write)
        .unwrap_or_else(|| status.set(CU_STREAM_CAPTURE_STATUS_NONE))
}

fn set_capture_position(call: &Call, stream: Handle, nodes: Vec<Handle>, flags: u32) -> Status {
    let update = |position: &mut Position, _| {
        position
            .after
            .retain(|node| flags != CU_STREAM_SET_CAPTURE_DEPENDENCIES && !nodes.contains(node));
        position.after.extend(&nodes);
    };
    capture::with_position(call.stream(stream), update).ok_or(Code(CUDA_ERROR_ILLEGAL_STATE))
}

entries! {
    ENTRIES: Cpu;

    fn cuGraphCreate | cudaGraphCreate(_, out: Out<Handle>) {
        out.set(store::create())
    }
    fn cuGraphClone | cudaGraphClone(_, out: Out<Handle>, graph: Handle) {
        if !crate::graphs::memory::changes_of(graph).is_empty() {
            return Err(Code(CUDA_ERROR_NOT_SUPPORTED));
        }
        out.set(store::duplicate(graph)?)
    }
    fn cuGraphNodeFindInClone | cudaGraphNodeFindInClone(_, out: Out<Handle>, node: Handle, graph: Handle) {
        out.set(store::find_clone(node, graph)?)
    }
    fn cuGraphDestroyNode | cudaGraphDestroyNode(_, node: Handle) {
        store::remove(node)
    }

    fn cuGraphAddEmptyNode | cudaGraphAddEmptyNode(_, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) {
        NewNode { out, graph, after, count }.add(Work::Empty)
    }
    fn cuGraphAddMemcpyNode(_, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<Copy3d>) {
        NewNode { out, graph, after, count }.add(params::copy(params)?)
    }
    fn cuGraphAddMemsetNode | cudaGraphAddMemsetNode(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<MemsetParams>
    ) {
        NewNode { out, graph, after, count }.add(params::memset(params)?)
    }
    fn cuGraphAddHostNode | cudaGraphAddHostNode(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<HostParams>
    ) {
        NewNode { out, graph, after, count }.add(params::host(params)?)
    }
    fn cuGraphAddChildGraphNode | cudaGraphAddChildGraphNode(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, child: Handle
    ) {
        NewNode { out, graph, after, count }.add(Work::Graph(child))
    }
    fn cuGraphAddEventRecordNode | cudaGraphAddEventRecordNode(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle
    ) {
        NewNode { out, graph, after, count }.add(Work::RecordEvent(event))
    }
    fn cuGraphAddEventWaitNode | cudaGraphAddEventWaitNode(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle
    ) {
        NewNode { out, graph, after, count }.add(Work::WaitForEvent(event))
    }

    fn cuGraphMemcpyNodeSetParams(_, node: Handle, params: In<Copy3d>) {
        store::set(node, params::copy(params)?)
    }
    fn cuGraphMemsetNodeSetParams | cudaGraphMemsetNodeSetParams(_, node: Handle, params: In<MemsetParams>) {
        store::set(node, params::memset(params)?)
    }
    fn cuGraphHostNodeSetParams | cudaGraphHostNodeSetParams(_, node: Handle, params: In<HostParams>) {
        store::set(node, params::host(params)?)
    }
    fn cuGraphEventRecordNodeSetEvent | cudaGraphEventRecordNodeSetEvent(_, node: Handle, event: Handle) {
        store::set(node, Work::RecordEvent(event))
    }
    fn cuGraphEventWaitNodeSetEvent | cudaGraphEventWaitNodeSetEvent(_, node: Handle, event: Handle) {
        store::set(node, Work::WaitForEvent(event))
    }
    fn cuGraphKernelNodeSetAttribute | cudaGraphKernelNodeSetAttribute(_, node: Handle, id: u32, value: In<[u32; 3]>) {
        with_launch(node, |work| value.get().map(|value| set_attribute(&mut work.shape, &mut work.cluster, id, &value)))
    }

    fn cuGraphKernelNodeGetParams | cudaGraphKernelNodeGetParams(_, node: Handle, out: Out<KernelParams>) {
        out.set(kernel_params(node)?)
    }
    /// The later version ends with a `CUkernel` and a context.
    fn cuGraphKernelNodeGetParams_v2(_, node: Handle, out: Out<KernelParams>) {
        out.set(kernel_params(node)?).and(out.element(1).cast::<[Handle; 2]>().set([0; 2]))
    }
    fn cuGraphMemsetNodeGetParams | cudaGraphMemsetNodeGetParams(_, node: Handle, out: Out<MemsetParams>) {
        let Work::Fill(fill) = store::with_node(node, |node| Ok(node.work.clone()))? else { return Err(INVALID) };
        let (address, pitch, size) = (fill.to.address, fill.to.strides[0], fill.size);
        let (width, height) = (fill.extent.width / u64::from(size), fill.extent.height);
        out.set(MemsetParams { address, pitch, value: fill.pattern >> (32 - 8 * size), size, width, height })
    }
    fn cuGraphHostNodeGetParams | cudaGraphHostNodeGetParams(_, node: Handle, out: Out<HostParams>) {
        store::with_node(node, |node| match node.work {
            Work::Host(function, data) => out.set(HostParams { function: Some(function), data }),
            _ => Err(INVALID),
        })
    }
    fn cuGraphChildGraphNodeGetGraph | cudaGraphChildGraphNodeGetGraph
        | cuGraphEventRecordNodeGetEvent | cudaGraphEventRecordNodeGetEvent
        | cuGraphEventWaitNodeGetEvent | cudaGraphEventWaitNodeGetEvent(_, node: Handle, out: Out<Handle>)
    {
        store::with_node(node, |node| match node.work {
            Work::Graph(handle) | Work::RecordEvent(handle) | Work::WaitForEvent(handle) => out.set(handle),
            _ => Err(INVALID),
        })
    }
    fn cuGraphNodeGetType | cudaGraphNodeGetType(_, node: Handle, out: Out<u32>) {
        store::with_node(node, |node| out.set(match node.work {
            Work::Launch(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Work::Copy(_) => CU_GRAPH_NODE_TYPE_MEMCPY,
            Work::Fill(_) => CU_GRAPH_NODE_TYPE_MEMSET,
            Work::Host(..) => CU_GRAPH_NODE_TYPE_HOST,
            Work::RecordEvent(_) => CU_GRAPH_NODE_TYPE_EVENT_RECORD,
            Work::WaitForEvent(_) => CU_GRAPH_NODE_TYPE_WAIT_EVENT,
            Work::Graph(_) => CU_GRAPH_NODE_TYPE_GRAPH,
            Work::Empty | Work::Other(_) => CU_GRAPH_NODE_TYPE_EMPTY,
        }))
    }

    fn cuGraphGetNodes | cudaGraphGetNodes(_, graph: Handle, out: Out<Handle>, count: Out<usize>) {
        write_list(out, count, &select(graph, |_| true)?)
    }
    fn cuGraphGetRootNodes | cudaGraphGetRootNodes(_, graph: Handle, out: Out<Handle>, count: Out<usize>) {
        write_list(out, count, &select(graph, |node| node.after.is_empty())?)
    }
    fn cuGraphGetEdges | cudaGraphGetEdges_cuda12(_, graph: Handle, from: Out<Handle>, to: Out<Handle>, count: Out<usize>) {
        let nodes = store::nodes(graph)?;
        let edges = nodes.iter().flat_map(|node| node.after.iter().map(|&earlier| (earlier, node.handle)));
        let (earlier, later): (Vec<_>, Vec<_>) = edges.unzip();
        write_list(from, count, &earlier).and_then(|()| write_list(to, count, &later))
    }
    fn cuGraphGetEdges_v2 | cudaGraphGetEdges | cudaGraphGetEdges_v2(
        call, graph: Handle, from: Out<Handle>, to: Out<Handle>, data: Out<u64>, count: Out<usize>
    ) {
        cuGraphGetEdges(call, graph, from, to, count).and_then(|()| write_edge_data(data, count))
    }
    fn cuGraphNodeGetDependencies | cudaGraphNodeGetDependencies_cuda12(_, node: Handle, out: Out<Handle>, count: Out<usize>) {
        store::with_node(node, |node| write_list(out, count, &node.after))
    }
    fn cuGraphNodeGetDependencies_v2 | cudaGraphNodeGetDependencies | cudaGraphNodeGetDependencies_v2(
        call, node: Handle, out: Out<Handle>, data: Out<u64>, count: Out<usize>
    ) {
        cuGraphNodeGetDependencies(call, node, out, count).and_then(|()| write_edge_data(data, count))
    }
    fn cuGraphNodeGetDependentNodes | cudaGraphNodeGetDependentNodes_cuda12(
        _, node: Handle, out: Out<Handle>, count: Out<usize>
    ) {
        write_list(out, count, &select(store::owner(node)?, |later| later.after.contains(&node))?)
    }
    fn cuGraphNodeGetDependentNodes_v2 | cudaGraphNodeGetDependentNodes | cudaGraphNodeGetDependentNodes_v2(
        call, node: Handle, out: Out<Handle>, data: Out<u64>, count: Out<usize>
    ) {
        cuGraphNodeGetDependentNodes(call, node, out, count).and_then(|()| write_edge_data(data, count))
    }

    fn cuGraphAddDependencies | cudaGraphAddDependencies_cuda12(_, graph: Handle, from: In<Handle>, to: In<Handle>, count: usize) {
        set_edges(graph, [from, to], count, true)
    }
    fn cuGraphAddDependencies_v2 | cudaGraphAddDependencies | cudaGraphAddDependencies_v2(
        _, graph: Handle, from: In<Handle>, to: In<Handle>, _data: usize, count: usize
    ) {
        set_edges(graph, [from, to], count, true)
    }
    fn cuGraphRemoveDependencies | cudaGraphRemoveDependencies_cuda12(
        _, graph: Handle, from: In<Handle>, to: In<Handle>, count: usize
    ) {
        set_edges(graph, [from, to], count, false)
    }
    fn cuGraphRemoveDependencies_v2 | cudaGraphRemoveDependencies | cudaGraphRemoveDependencies_v2(
        _, graph: Handle, from: In<Handle>, to: In<Handle>, _data: usize, count: usize
    ) {
        set_edges(graph, [from, to], count, false)
    }

    fn cuGraphUpload | cudaGraphUpload(_, graph: Handle) {
        executable::with(graph, |_| Ok(()))
    }
    fn cuGraphExecGetFlags | cudaGraphExecGetFlags(_, graph: Handle, out: Out<u64>) {
        executable::with(graph, |executable| out.set(executable.flags))
    }
    fn cuGraphNodeGetEnabled | cudaGraphNodeGetEnabled(_, graph: Handle, node: Handle, out: Out<u32>) {
        executable::with(graph, |executable| out.set(executable.is_enabled(node)?.into()))
    }
    /// Graphs keep no memory that they don't use.
    fn cuDeviceGraphMemTrim | cudaDeviceGraphMemTrim(_, device: i32) {
        crate::cpu::device::check(device)
    }

    fn cuStreamEndCapture | cudaStreamEndCapture(call, stream: Handle, out: Out<Handle>) {
        out.set_optional(0)?;
        out.set_optional(capture::end(call.stream(stream))?)
    }
    fn cuStreamIsCapturing | cudaStreamIsCapturing(call, stream: Handle, status: Out<i32>) {
        cuStreamGetCaptureInfo(call, stream, status, Out::null())
    }
    fn cuStreamGetCaptureInfo | cudaStreamGetCaptureInfo_cuda12(call, stream: Handle, status: Out<i32>, id: Out<Handle>) {
        write_capture(call.stream(stream), status, [id, Out::null()], Out::null(), Out::null())
    }
    fn cuStreamGetCaptureInfo_v2 | cudaStreamGetCaptureInfo_v2(
        call, stream: Handle, status: Out<i32>, id: Out<Handle>, graph: Out<Handle>,
        after: Out<In<Handle>>, count: Out<usize>
    ) {
        write_capture(call.stream(stream), status, [id, graph], after, count)
    }
    fn cuStreamGetCaptureInfo_v3 | cudaStreamGetCaptureInfo | cudaStreamGetCaptureInfo_v3(
        call, stream: Handle, status: Out<i32>, id: Out<Handle>, graph: Out<Handle>,
        after: Out<In<Handle>>, data: Out<usize>, count: Out<usize>
    ) {
        data.set_optional(0)?;
        write_capture(call.stream(stream), status, [id, graph], after, count)
    }
    fn cuStreamUpdateCaptureDependencies | cudaStreamUpdateCaptureDependencies_cuda12(
        call, stream: Handle, nodes: In<Handle>, count: usize, flags: u32
    ) {
        set_capture_position(call, stream, nodes.to_vec(count)?, flags)
    }
    fn cuStreamUpdateCaptureDependencies_v2 | cudaStreamUpdateCaptureDependencies
        | cudaStreamUpdateCaptureDependencies_v2(
        call, stream: Handle, nodes: In<Handle>, _data: usize, count: usize, flags: u32
    ) {
        set_capture_position(call, stream, nodes.to_vec(count)?, flags)
    }
}
