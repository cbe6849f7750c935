//! The graph calls that warpguard must see on both devices: those about executable graphs and memory
//! nodes. On a GPU the driver gets each call too, and checks its arguments.

use super::executable::{self, Executable};
use super::params::{self, AllocationParams, AnyParams, HostParams, KernelParams, MemsetParams};
use super::{capture, memory, note_kernel, takes_apart};
use crate::args::{In, Out};
use crate::constants::*;
use crate::cpu::graphs as store;
use crate::driver::copy::Copy3d;
use crate::entry::{Call, Code, Status, entries};
use crate::handles;
use crate::process::real_driver;
use crate::work::Work;
use warpguard_cuda::driver::Handle;

fn instantiate(call: &Call, out: Out<Handle>, graph: Handle, flags: u64) -> Status {
    (if call.is_on_cpu() { out.set(handles::fresh()) } else { call.forward() })?;
    if takes_apart()? { executable::instantiate(out.get()?, graph, flags) } else { Ok(()) }
}

/// Changes an executable graph, after the driver has accepted the change.
fn change(call: &Call, graph: Handle, change: impl FnOnce(&mut Executable) -> Status) -> Status {
    call.forward_if_gpu().and_then(|()| executable::with(graph, change))
}

pub fn set_work(
    call: &Call,
    graph: Handle,
    node: Handle,
    work: impl FnOnce() -> Status<Work>,
) -> Status {
    change(call, graph, |executable| {
        let work = work()?;
        if let Work::Launch(launch) = &work {
            note_kernel(launch.handle)?;
        }
        executable.set(node, work)
    })
}

/// `result` is a `CUgraphExecUpdateResult`.
fn update(call: &Call, executable: Handle, graph: Handle, result: Out<u32>) -> Status {
    change(call, executable, |executable| {
        if executable.update(graph)? {
            return result.set_optional(CU_GRAPH_EXEC_UPDATE_SUCCESS);
        }
        result.set_optional(CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED)?;
        Err(Code(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE))
    })
}

/// Where a new node goes.
#[derive(Clone, Copy)]
pub struct NewNode {
    pub out: Out<Handle>,
    pub graph: Handle,
    pub after: In<Handle>,
    pub count: usize,
}

impl NewNode {
    /// Adds the node on the CPU device.
    pub fn add(self, work: Work) -> Status {
        self.out.set(store::add(self.graph, self.after.to_vec(self.count)?, work)?)
    }

    /// Adds the node that stands for an allocation or a free.
    fn add_empty(self) -> Status {
        let Some(driver) = real_driver() else { return self.add(Work::Empty) };
        let mut node = 0;
        // SAFETY: the graph and the list are the program's, which vouches for them.
        unsafe {
            driver.cuGraphAddEmptyNode(&mut node, self.graph, self.after.pointer(), self.count)
        }?;
        self.out.set(node)
    }

    fn add_allocation(self, call: &Call, params: In<AllocationParams>) -> Status {
        if !takes_apart()? {
            return call.forward();
        }
        let mut allocation = params.get()?;
        self.add_empty()?;
        allocation.address = memory::add_allocation(self.graph, allocation.size, None)?;
        params.writable().set(allocation)
    }

    fn add_free(self, call: &Call, address: u64) -> Status {
        if !takes_apart()? {
            return call.forward();
        }
        memory::add_free(self.graph, address, None).and_then(|()| self.add_empty())
    }

    /// Adds a node of any kind. `work` reads the parameters on the CPU device.
    pub fn add_any(
        self,
        call: &Call,
        params: In<AnyParams>,
        work: fn(In<AnyParams>) -> Status<Work>,
    ) -> Status {
        match params.get()?.kind {
            CU_GRAPH_NODE_TYPE_MEM_ALLOC => self.add_allocation(call, params::body(params)),
            CU_GRAPH_NODE_TYPE_MEM_FREE => self.add_free(call, params::body(params).get()?),
            _ if call.is_on_cpu() => self.add(work(params)?),
            _ => forward_any(call, params),
        }
    }
}

fn forward_kernel(call: &Call, params: In<KernelParams>) -> Status {
    call.forward().and_then(|()| note_kernel(params::kernel_handle(params)?))
}

fn forward_any(call: &Call, params: In<AnyParams>) -> Status {
    match params.get()?.kind {
        CU_GRAPH_NODE_TYPE_KERNEL => forward_kernel(call, params::body(params)),
        _ => call.forward(),
    }
}

entries! {
    ENTRIES: Served;

    fn cuGraphInstantiateWithFlags | cudaGraphInstantiate | cudaGraphInstantiateWithFlags(
        call, out: Out<Handle>, graph: Handle, flags: u64
    ) {
        instantiate(call, out, graph, flags)
    }
    fn cuGraphInstantiate | cuGraphInstantiate_v2(
        call, out: Out<Handle>, graph: Handle, _failed: usize, _log: usize, _len: usize
    ) {
        instantiate(call, out, graph, 0)
    }
    /// The parameters are the flags, a stream, and then the node that failed and the result.
    fn cuGraphInstantiateWithParams | cudaGraphInstantiateWithParams(
        call, out: Out<Handle>, graph: Handle, params: Out<u64>
    ) {
        instantiate(call, out, graph, params.get()?)?;
        params.element(2).set(0).and(params.element(3).cast().set(0u32))
    }
    fn cuGraphExecDestroy | cudaGraphExecDestroy(call, graph: Handle) {
        executable::destroy(graph).and(call.forward_if_gpu())
    }
    fn cuGraphDestroy | cudaGraphDestroy(call, graph: Handle) {
        (if call.is_on_cpu() { store::destroy(graph) } else { call.forward() })?;
        memory::graph_is_destroyed(graph)
    }

    fn cuGraphExecUpdate_v2 | cudaGraphExecUpdate(call, executable: Handle, graph: Handle, result: Out<u32>) {
        update(call, executable, graph, result)
    }
    fn cuGraphExecUpdate(call, executable: Handle, graph: Handle, _failed: usize, result: Out<u32>) {
        update(call, executable, graph, result)
    }
    fn cuGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2(
        call, graph: Handle, node: Handle, params: In<KernelParams>
    ) {
        set_work(call, graph, node, || params::kernel(params))
    }
    fn cuGraphExecMemcpyNodeSetParams(call, graph: Handle, node: Handle, params: In<Copy3d>, _in: Handle) {
        set_work(call, graph, node, || params::copy(params))
    }
    fn cuGraphExecMemsetNodeSetParams | cudaGraphExecMemsetNodeSetParams(
        call, graph: Handle, node: Handle, params: In<MemsetParams>, _in: Handle
    ) {
        set_work(call, graph, node, || params::memset(params))
    }
    fn cuGraphExecHostNodeSetParams | cudaGraphExecHostNodeSetParams(
        call, graph: Handle, node: Handle, params: In<HostParams>
    ) {
        set_work(call, graph, node, || params::host(params))
    }
    fn cuGraphExecChildGraphNodeSetParams | cudaGraphExecChildGraphNodeSetParams(
        call, graph: Handle, node: Handle, child: Handle
    ) {
        set_work(call, graph, node, || Ok(Work::Graph(child)))
    }
    fn cuGraphExecEventRecordNodeSetEvent | cudaGraphExecEventRecordNodeSetEvent(
        call, graph: Handle, node: Handle, event: Handle
    ) {
        set_work(call, graph, node, || Ok(Work::RecordEvent(event)))
    }
    fn cuGraphExecEventWaitNodeSetEvent | cudaGraphExecEventWaitNodeSetEvent(
        call, graph: Handle, node: Handle, event: Handle
    ) {
        set_work(call, graph, node, || Ok(Work::WaitForEvent(event)))
    }
    fn cuGraphExecNodeSetParams(call, graph: Handle, node: Handle, params: In<AnyParams>) {
        set_work(call, graph, node, || params::any(params))
    }
    fn cuGraphNodeSetEnabled | cudaGraphNodeSetEnabled(call, graph: Handle, node: Handle, is_enabled: u32) {
        change(call, graph, |executable| executable.set_enabled(node, is_enabled != 0))
    }

    fn cuGraphAddMemAllocNode | cudaGraphAddMemAllocNode(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<AllocationParams>
    ) {
        NewNode { out, graph, after, count }.add_allocation(call, params)
    }
    fn cuGraphAddMemFreeNode | cudaGraphAddMemFreeNode(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, address: u64
    ) {
        NewNode { out, graph, after, count }.add_free(call, address)
    }
    fn cuGraphAddNode(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<AnyParams>
    ) {
        NewNode { out, graph, after, count }.add_any(call, params, params::any)
    }
    fn cuGraphAddNode_v2(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, _edges: usize, count: usize,
        params: In<AnyParams>
    ) {
        NewNode { out, graph, after, count }.add_any(call, params, params::any)
    }
    fn cuGraphAddKernelNode | cuGraphAddKernelNode_v2(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<KernelParams>
    ) {
        match call.is_on_cpu() {
            true => NewNode { out, graph, after, count }.add(params::kernel(params)?),
            false => forward_kernel(call, params),
        }
    }
    fn cuGraphKernelNodeSetParams | cuGraphKernelNodeSetParams_v2(call, node: Handle, params: In<KernelParams>) {
        if call.is_on_cpu() { store::set(node, params::kernel(params)?) } else { forward_kernel(call, params) }
    }
    fn cuGraphNodeSetParams(call, node: Handle, params: In<AnyParams>) {
        if call.is_on_cpu() { store::set(node, params::any(params)?) } else { forward_any(call, params) }
    }
}

entries! {
    IN_EVERY_RUN: Always;

    fn cuGraphLaunch | cudaGraphLaunch(call, graph: Handle, stream: Handle) {
        executable::launch(call, graph, stream)
    }

    fn cuStreamBeginCapture | cuStreamBeginCapture_v2 | cudaStreamBeginCapture(call, stream: Handle, _mode: i32) {
        capture::note_begin();
        if call.is_on_cpu() { crate::cpu::capture::begin(call.stream(stream), None) } else { call.forward() }
    }
    fn cuStreamBeginCaptureToGraph | cudaStreamBeginCaptureToGraph(
        call, stream: Handle, graph: Handle, after: In<Handle>, _edges: usize, count: usize, _mode: i32
    ) {
        capture::note_begin();
        if !call.is_on_cpu() {
            return call.forward();
        }
        crate::cpu::capture::begin(call.stream(stream), Some((graph, after.to_vec(count)?)))
    }
}
