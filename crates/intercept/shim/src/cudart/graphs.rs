//! The runtime API's graph calls whose arguments differ from the driver's: those for kernels and copies.

use super::kernels::function;
use super::memory::{self, Copy3d, SOURCE, TARGET, within};
use crate::args::{In, Out};
use crate::constants::*;
use crate::cpu::graphs as store;
use crate::entry::{Status, entries};
use crate::graphs::calls::{NewNode, set_work};
use crate::graphs::params::{self, AnyParams, KernelParams};
use crate::work::Work;
use warpguard_cuda::driver::Handle;

fn kernel(params: In<KernelParams>) -> Status<Work> {
    let params = params.get()?;
    params.to_work(function(params.function)?).map(Work::Launch)
}

fn copy(params: In<Copy3d>) -> Status<Work> {
    params.get()?.to_transfer().map(Work::Copy)
}

fn linear(to: u64, from: u64, len: u64, kind: i32) -> Status<Work> {
    memory::linear_transfer(to, from, len, kind).map(Work::Copy)
}

fn to_symbol(variable: usize, from: u64, len: u64, offset: u64, kind: i32) -> Status<Work> {
    linear(within(variable, offset, len, kind, TARGET)?, from, len, kind)
}

fn from_symbol(to: u64, variable: usize, len: u64, offset: u64, kind: i32) -> Status<Work> {
    linear(to, within(variable, offset, len, kind, SOURCE)?, len, kind)
}

fn any(params: In<AnyParams>) -> Status<Work> {
    match params.get()?.kind {
        CU_GRAPH_NODE_TYPE_KERNEL => kernel(params::body(params)),
        // The copy's flags come first.
        CU_GRAPH_NODE_TYPE_MEMCPY => copy(params::body(params.element(1))),
        _ => params::any(params),
    }
}

entries! {
    ENTRIES: Cudart;

    fn cudaGraphAddKernelNode(_, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<KernelParams>) {
        NewNode { out, graph, after, count }.add(kernel(params)?)
    }
    fn cudaGraphKernelNodeSetParams(_, node: Handle, params: In<KernelParams>) {
        store::set(node, kernel(params)?)
    }
    fn cudaGraphExecKernelNodeSetParams(call, graph: Handle, node: Handle, params: In<KernelParams>) {
        set_work(call, graph, node, || kernel(params))
    }

    fn cudaGraphAddMemcpyNode(_, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<Copy3d>) {
        NewNode { out, graph, after, count }.add(copy(params)?)
    }
    fn cudaGraphMemcpyNodeSetParams(_, node: Handle, params: In<Copy3d>) {
        store::set(node, copy(params)?)
    }
    fn cudaGraphExecMemcpyNodeSetParams(call, graph: Handle, node: Handle, params: In<Copy3d>) {
        set_work(call, graph, node, || copy(params))
    }

    fn cudaGraphAddMemcpyNode1D(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, to: u64, from: u64,
        len: u64, kind: i32
    ) {
        NewNode { out, graph, after, count }.add(linear(to, from, len, kind)?)
    }
    fn cudaGraphMemcpyNodeSetParams1D(_, node: Handle, to: u64, from: u64, len: u64, kind: i32) {
        store::set(node, linear(to, from, len, kind)?)
    }
    fn cudaGraphExecMemcpyNodeSetParams1D(call, graph: Handle, node: Handle, to: u64, from: u64, len: u64, kind: i32) {
        set_work(call, graph, node, || linear(to, from, len, kind))
    }

    fn cudaGraphAddMemcpyNodeToSymbol(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, variable: usize,
        from: u64, len: u64, offset: u64, kind: i32
    ) {
        NewNode { out, graph, after, count }.add(to_symbol(variable, from, len, offset, kind)?)
    }
    fn cudaGraphMemcpyNodeSetParamsToSymbol(_, node: Handle, variable: usize, from: u64, len: u64, offset: u64, kind: i32) {
        store::set(node, to_symbol(variable, from, len, offset, kind)?)
    }
    fn cudaGraphExecMemcpyNodeSetParamsToSymbol(
        call, graph: Handle, node: Handle, variable: usize, from: u64, len: u64, offset: u64, kind: i32
    ) {
        set_work(call, graph, node, || to_symbol(variable, from, len, offset, kind))
    }

    fn cudaGraphAddMemcpyNodeFromSymbol(
        _, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, to: u64,
        variable: usize, len: u64, offset: u64, kind: i32
    ) {
        NewNode { out, graph, after, count }.add(from_symbol(to, variable, len, offset, kind)?)
    }
    fn cudaGraphMemcpyNodeSetParamsFromSymbol(_, node: Handle, to: u64, variable: usize, len: u64, offset: u64, kind: i32) {
        store::set(node, from_symbol(to, variable, len, offset, kind)?)
    }
    fn cudaGraphExecMemcpyNodeSetParamsFromSymbol(
        call, graph: Handle, node: Handle, to: u64, variable: usize, len: u64, offset: u64, kind: i32
    ) {
        set_work(call, graph, node, || from_symbol(to, variable, len, offset, kind))
    }

    fn cudaGraphAddNode | cudaGraphAddNode_v2(
        call, out: Out<Handle>, graph: Handle, after: In<Handle>, _edges: usize, count: usize,
        params: In<AnyParams>
    ) {
        NewNode { out, graph, after, count }.add_any(call, params, any)
    }
    fn cudaGraphAddNode_cuda12(call, out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<AnyParams>) {
        NewNode { out, graph, after, count }.add_any(call, params, any)
    }
    fn cudaGraphNodeSetParams(_, node: Handle, params: In<AnyParams>) {
        store::set(node, any(params)?)
    }
    fn cudaGraphExecNodeSetParams(call, graph: Handle, node: Handle, params: In<AnyParams>) {
        set_work(call, graph, node, || any(params))
    }
}
