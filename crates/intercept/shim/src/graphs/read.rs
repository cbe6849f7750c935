//! Reads the nodes of a graph that the real driver has built.

use super::Node;
use super::params::{self, KernelParams, OTHER_NODE};
use crate::args::In;
use crate::constants::*;
use crate::driver::launch::set_attribute;
use crate::entry::Status;
use crate::work::Work;
use std::collections::HashMap;
use std::ptr::null_mut;
use warpguard_cuda::driver::{Driver, Handle};

pub fn nodes(driver: &Driver, graph: Handle) -> Status<Vec<Node>> {
    let (mut count, mut edges) = (0, 0);
    // SAFETY: the graph is the program's, and each list has room for the count that is given with it.
    let (handles, from, to) = unsafe {
        driver.cuGraphGetNodes(graph, null_mut(), &mut count)?;
        driver.cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), &mut edges)?;
        let (mut handles, mut from, mut to) = (vec![0; count], vec![0; edges], vec![0; edges]);
        if count > 0 {
            driver.cuGraphGetNodes(graph, handles.as_mut_ptr(), &mut count)?;
        }
        if edges > 0 {
            // Each edge is taken as a full dependency, whatever its data allows.
            let data = &mut vec![0; edges];
            driver.cuGraphGetEdges_v2(
                graph,
                from.as_mut_ptr(),
                to.as_mut_ptr(),
                data.as_mut_ptr(),
                &mut edges,
            )?;
        }
        (handles, from, to)
    };
    let mut after: HashMap<Handle, Vec<Handle>> = HashMap::new();
    to.into_iter().zip(from).for_each(|(to, from)| after.entry(to).or_default().push(from));
    let node = |handle| {
        Ok(Node {
            handle,
            work: work(driver, handle)?,
            after: after.remove(&handle).unwrap_or_default(),
        })
    };
    handles.into_iter().map(node).collect()
}

fn work(driver: &Driver, node: Handle) -> Status<Work> {
    let (mut kind, mut handle, mut room) = (0, 0, [0u64; 32]);
    let out = room.as_mut_ptr().cast();
    // SAFETY: the node is the program's, and `room` is larger than any node's parameters.
    unsafe {
        driver.cuGraphNodeGetType(node, &mut kind)?;
        match kind {
            CU_GRAPH_NODE_TYPE_KERNEL => driver.cuGraphKernelNodeGetParams_v2(node, out)?,
            CU_GRAPH_NODE_TYPE_MEMCPY => driver.cuGraphMemcpyNodeGetParams(node, out)?,
            CU_GRAPH_NODE_TYPE_MEMSET => driver.cuGraphMemsetNodeGetParams(node, out)?,
            CU_GRAPH_NODE_TYPE_HOST => driver.cuGraphHostNodeGetParams(node, out)?,
            CU_GRAPH_NODE_TYPE_GRAPH => driver.cuGraphChildGraphNodeGetGraph(node, &mut handle)?,
            CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                driver.cuGraphEventWaitNodeGetEvent(node, &mut handle)?
            }
            CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                driver.cuGraphEventRecordNodeGetEvent(node, &mut handle)?
            }
            _ => {}
        }
    }
    let found = In::to(&room);
    Ok(match kind {
        CU_GRAPH_NODE_TYPE_KERNEL => kernel(driver, node, found.cast())?,
        CU_GRAPH_NODE_TYPE_MEMCPY => params::copy(found.cast())?,
        CU_GRAPH_NODE_TYPE_MEMSET => params::memset(found.cast())?,
        CU_GRAPH_NODE_TYPE_HOST => params::host(found.cast())?,
        CU_GRAPH_NODE_TYPE_GRAPH => Work::Graph(handle),
        CU_GRAPH_NODE_TYPE_EMPTY => Work::Empty,
        CU_GRAPH_NODE_TYPE_WAIT_EVENT => Work::WaitForEvent(handle),
        CU_GRAPH_NODE_TYPE_EVENT_RECORD => Work::RecordEvent(handle),
        _ => Work::Other(OTHER_NODE),
    })
}

fn kernel(driver: &Driver, node: Handle, found: In<KernelParams>) -> Status<Work> {
    let attribute = |id| {
        let mut value = [0; 8];
        // SAFETY: the value has the size of a `CUlaunchAttributeValue`. It stays 0 if the driver is
        // too old to know the attribute.
        let _ = unsafe { driver.cuGraphKernelNodeGetAttribute(node, id, &mut value) };
        [value[0] as u32, (value[0] >> 32) as u32, value[1] as u32]
    };
    if attribute(CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)[0] != 0 {
        return Ok(Work::Other("a node that kernels may update"));
    }
    let mut work = found.get()?.to_work(params::kernel_handle(found)?)?;
    for id in [CU_LAUNCH_ATTRIBUTE_COOPERATIVE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION] {
        set_attribute(&mut work.shape, &mut work.cluster, id, &attribute(id));
    }
    Ok(Work::Launch(work))
}
