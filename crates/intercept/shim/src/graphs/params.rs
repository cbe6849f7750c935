//! The structures that describe a node, and the work that each stands for.
//!
//! The driver API and the runtime API share all of them, but for a kernel's handle and for copies.

use crate::args::In;
use crate::constants::*;
use crate::driver::copy::{Copy3d, pitched};
use crate::driver::launch::{Config, Pointers};
use crate::entry::{INVALID, Status};
use crate::work::{Fill, HostFunction, KernelWork, Work};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::{Extent, Side};

/// The start of `CUDA_KERNEL_NODE_PARAMS`, as all its versions have it, and `cudaKernelNodeParams`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct KernelParams {
    pub function: Handle,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub params: Pointers,
    pub extra: Pointers,
}

/// The later versions of `CUDA_KERNEL_NODE_PARAMS`. If the function is null, `kernel` counts.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct LibraryKernelParams {
    pub start: KernelParams,
    pub kernel: Handle,
    pub context: Handle,
}

/// `CUDA_MEMSET_NODE_PARAMS` and `cudaMemsetParams`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct MemsetParams {
    pub address: u64,
    pub pitch: u64,
    pub value: u32,
    pub size: u32,
    pub width: u64,
    pub height: u64,
}

/// `CUDA_HOST_NODE_PARAMS` and `cudaHostNodeParams`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct HostParams {
    pub function: Option<HostFunction>,
    pub data: usize,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS` and `cudaMemAllocNodeParams`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct AllocationParams {
    pool_and_access: [u64; 13],
    pub size: u64,
    pub address: u64,
}

/// The start of `CUgraphNodeParams` and `cudaGraphNodeParams`. The structure for its kind follows.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct AnyParams {
    pub kind: u32,
    reserved: [u32; 3],
}

/// The structure that follows the start of a node's parameters.
pub fn body<T: Copy>(params: In<AnyParams>) -> In<T> {
    params.element(1).cast()
}

/// The handle of the kernel in the driver API's parameters.
pub fn kernel_handle(params: In<KernelParams>) -> Status<Handle> {
    match params.get()?.function {
        0 => Ok(params.cast::<LibraryKernelParams>().get()?.kernel),
        function => Ok(function),
    }
}

impl KernelParams {
    pub fn to_work(self, handle: Handle) -> Status<KernelWork> {
        Config::new(self.grid, self.block, self.shared, 0)
            .launch(handle, self.params, self.extra)?
            .to_work()
    }
}

pub fn kernel(params: In<KernelParams>) -> Status<Work> {
    params.get()?.to_work(kernel_handle(params)?).map(Work::Launch)
}

pub fn copy(params: In<Copy3d>) -> Status<Work> {
    params.get()?.to_transfer().map(Work::Copy)
}

pub fn memset(params: In<MemsetParams>) -> Status<Work> {
    let MemsetParams { address, pitch, value, size, width, height } = params.get()?;
    let value = value.to_le_bytes();
    let element = value.get(..size as usize).filter(|_| size.is_power_of_two()).ok_or(INVALID)?;
    let to = pitched(Side::Device, address, [0; 3], pitch, 0);
    Fill::new(to, Extent { width, height, depth: 1 }, element).map(Work::Fill)
}

pub fn host(params: In<HostParams>) -> Status<Work> {
    let HostParams { function, data } = params.get()?;
    Ok(Work::Host(function.ok_or(INVALID)?, data))
}

/// The work of a node of any kind but one that allocates or frees, in the driver API's form.
pub fn any(params: In<AnyParams>) -> Status<Work> {
    Ok(match params.get()?.kind {
        CU_GRAPH_NODE_TYPE_KERNEL => kernel(body(params))?,
        // The copy's flags and context come first.
        CU_GRAPH_NODE_TYPE_MEMCPY => copy(body(params.element(1)))?,
        CU_GRAPH_NODE_TYPE_MEMSET => memset(body(params))?,
        CU_GRAPH_NODE_TYPE_HOST => host(body(params))?,
        CU_GRAPH_NODE_TYPE_GRAPH => Work::Graph(body(params).get()?),
        CU_GRAPH_NODE_TYPE_EMPTY => Work::Empty,
        CU_GRAPH_NODE_TYPE_WAIT_EVENT => Work::WaitForEvent(body(params).get()?),
        CU_GRAPH_NODE_TYPE_EVENT_RECORD => Work::RecordEvent(body(params).get()?),
        _ => Work::Other(OTHER_NODE),
    })
}

pub const OTHER_NODE: &str = "a conditional node, a semaphore or a stream memory operation";
