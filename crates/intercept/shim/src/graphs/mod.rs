//! CUDA graphs.
//!
//! On a GPU the driver builds each graph as usual, and on the CPU device [`crate::cpu::graphs`] does.
//! When the program instantiates one, its nodes are copied into an [`Executable`](executable). A launch
//! then hands their work to the runtime in an order that respects their dependencies, so the kernels
//! are recorded, protected and checkpointed like any others.

pub mod calls;
pub mod capture;
pub mod executable;
pub mod memory;
pub mod params;
mod read;

use crate::entry::Status;
use crate::handles::{self, Function};
use crate::process::{lock, process, real_driver};
use crate::serve::serve;
use crate::work::Work;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use warpguard_cuda::driver::Handle;

#[derive(Clone)]
pub struct Node {
    pub handle: Handle,
    pub work: Work,
    /// The nodes that it depends on.
    pub after: Vec<Handle>,
}

/// The kernels that have been put in any graph on a GPU, by their handle.
static KERNELS: Mutex<BTreeMap<Handle, Weak<Function>>> = Mutex::new(BTreeMap::new());

/// The nodes of a graph, in the order in which they were added.
fn nodes(graph: Handle) -> Status<Vec<Node>> {
    match real_driver() {
        Some(driver) => read::nodes(driver, graph),
        None => crate::cpu::graphs::nodes(graph),
    }
}

/// Whether the runtime runs the nodes of graphs itself.
pub fn takes_apart() -> Status<bool> {
    let is_served = process().serves && !crate::gpu::is_in_other_context();
    Ok(is_served && !serve(|runtime| runtime.keeps_graphs_whole())?)
}

/// Takes note of a kernel that has been put in a graph.
pub fn note_kernel(handle: Handle) -> Status {
    if process().serves {
        let function = handles::function(handle)?;
        lock(&KERNELS).insert(handle, Arc::downgrade(&function));
    }
    Ok(())
}

/// Tells the runtime that the driver will launch a graph. The bodies of conditional nodes can't be
/// read, so any kernel of any graph may then run in the program's own build.
fn kernels_run_unchanged() -> Status {
    let all: Vec<_> = lock(&KERNELS).values().filter_map(Weak::upgrade).collect();
    serve(|runtime| all.iter().try_for_each(|function| runtime.runs_unchanged(&function.kernel)))
}

/// Forgets all graphs, since their context ends.
pub fn context_ends() {
    executable::forget_all();
    memory::forget_all();
}
