//! An instantiated graph: a copy of its nodes, the updates to them, and its launch.

use super::memory::{self, Changes};
use super::{Node, capture};
use crate::constants::*;
use crate::driver::{events, launch, opaque, order};
use crate::entry::{Call, INVALID, Status};
use crate::process::{self, lock};
use crate::serve::{self, serve};
use crate::work::Work;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use warpguard_cuda::driver::Handle;
use warpguard_device::layout::ORIGIN;
use warpguard_runtime::{Error, GRAPH_LAUNCH, Graph, Region, Result, Runtime};

const FOREIGN_COPY: &str =
    "a copy or memset in an array or other memory that warpguard doesn't model";
const WHOLE: &str = "it launches a CUDA graph, whose kernels only a supervised run looks at";

static EXECUTABLES: Mutex<BTreeMap<Handle, Arc<Mutex<Executable>>>> = Mutex::new(BTreeMap::new());

pub struct Executable {
    pub flags: u64,
    nodes: Vec<Instance>,
    memory: Changes,
    /// The work in the order in which it runs; `None` before the first launch, and after an update.
    parts: Option<Vec<Part>>,
}

/// A node of an executable graph.
struct Instance {
    /// Its handle in the graph that was instantiated.
    handle: Handle,
    work: Work,
    /// The indices of the nodes that it depends on.
    after: Vec<usize>,
    is_enabled: bool,
    /// The nodes of a child graph.
    children: Vec<Instance>,
}

/// Work that runs together.
enum Part {
    /// It needs only the device. The runtime's graph for it exists once it has run.
    Device(Vec<Work>, Option<Arc<Graph>>),
    Alone(Work),
}

/// Copies the nodes of a graph and of its children, and adds their changes to `memory`.
fn instances(graph: Handle, memory: &mut Changes) -> Status<Vec<Instance>> {
    let nodes = super::nodes(graph)?;
    memory.extend(memory::changes_of(graph));
    let indices: HashMap<Handle, usize> = nodes.iter().map(|node| node.handle).zip(0..).collect();
    let instance = |Node { handle, work, after }| {
        let children =
            if let Work::Graph(child) = work { instances(child, memory)? } else { Vec::new() };
        let after = after.iter().map(|earlier| indices[earlier]).collect();
        Ok(Instance { handle, work, after, is_enabled: true, children })
    };
    let nodes = nodes.into_iter().map(instance).collect::<Status<Vec<_>>>()?;
    if sorted(&nodes).len() == nodes.len() { Ok(nodes) } else { Err(INVALID) }
}

/// The nodes, each after those that it depends on and otherwise as they were added. Those on a cycle
/// are missing.
fn sorted(nodes: &[Instance]) -> Vec<&Instance> {
    let mut waits: Vec<usize> = nodes.iter().map(|node| node.after.len()).collect();
    let mut dependents = vec![Vec::new(); nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        node.after.iter().for_each(|&earlier| dependents[earlier].push(index));
    }
    let mut ready: BTreeSet<usize> = (0..nodes.len()).filter(|&index| waits[index] == 0).collect();
    let mut order = Vec::new();
    while let Some(index) = ready.pop_first() {
        order.push(&nodes[index]);
        for &later in &dependents[index] {
            waits[later] -= 1;
            ready.extend((waits[later] == 0).then_some(later));
        }
    }
    order
}

fn add_parts(nodes: &[Instance], parts: &mut Vec<Part>) {
    let is_on_device = |end: &Region| end.address >= ORIGIN && Runtime::is_ours(end.address);
    for node in sorted(nodes).into_iter().filter(|node| node.is_enabled) {
        let needs_only_device = match &node.work {
            Work::Graph(_) | Work::Empty => {
                add_parts(&node.children, parts);
                continue;
            }
            Work::Launch(_) => true,
            Work::Fill(fill) => is_on_device(&fill.to),
            Work::Copy(copy) => {
                [copy.to, copy.from].iter().all(|end| end.as_ref().is_some_and(is_on_device))
            }
            _ => false,
        };
        match parts.last_mut() {
            _ if !needs_only_device => parts.push(Part::Alone(node.work.clone())),
            Some(Part::Device(works, _)) => works.push(node.work.clone()),
            _ => parts.push(Part::Device(vec![node.work.clone()], None)),
        }
    }
}

fn find(nodes: &mut [Instance], handle: Handle) -> Option<&mut Instance> {
    nodes.iter_mut().find_map(|node| {
        if node.handle == handle { Some(node) } else { find(&mut node.children, handle) }
    })
}

/// Whether two graphs have the same kinds of nodes with the same dependencies.
fn match_up(old: &[Instance], new: &[Instance]) -> bool {
    let is_like = |(old, new): (&Instance, &Instance)| {
        let [a, b] = [old, new].map(|node| node.after.iter().collect::<BTreeSet<_>>());
        a == b
            && std::mem::discriminant(&old.work) == std::mem::discriminant(&new.work)
            && match_up(&old.children, &new.children)
    };
    old.len() == new.len() && old.iter().zip(new).all(is_like)
}

/// Gives each node the work of its counterpart. It keeps its handle, and stays enabled or not.
fn take_work(old: &mut [Instance], new: Vec<Instance>) {
    for (old, new) in old.iter_mut().zip(new) {
        old.work = new.work;
        take_work(&mut old.children, new.children);
    }
}

/// Replaces `old` by the nodes of a graph. Returns `false` if the two don't match.
fn update_nodes(old: &mut [Instance], graph: Handle, memory: &mut Changes) -> Status<bool> {
    let new = instances(graph, memory)?;
    let does_match = match_up(old, &new);
    if does_match {
        take_work(old, new);
    } else if process::real_driver().is_some() {
        process::unsupported(
            "the program updates a graph from one whose nodes were added in another order; build both \
             in the same order, or instantiate the new one"
                .into(),
        );
    }
    Ok(does_match)
}

pub fn instantiate(handle: Handle, graph: Handle, flags: u64) -> Status {
    let mut memory = Changes::new();
    let nodes = instances(graph, &mut memory)?;
    let executable = Executable { flags, nodes, memory, parts: None };
    lock(&EXECUTABLES).insert(handle, Arc::new(Mutex::new(executable)));
    Ok(())
}

/// Calls `change` on an executable graph. On a GPU, one that isn't known is left to the driver.
pub fn with<T: Default>(
    handle: Handle,
    change: impl FnOnce(&mut Executable) -> Status<T>,
) -> Status<T> {
    let found = lock(&EXECUTABLES).get(&handle).cloned();
    match found {
        Some(executable) => change(&mut lock(&executable)),
        None => process::real_driver().map(|_| T::default()).ok_or(INVALID),
    }
}

pub fn destroy(handle: Handle) -> Status {
    with(handle, |_| Ok(()))?;
    if lock(&EXECUTABLES).remove(&handle).is_some() {
        // The driver keeps what belongs to a graph only until its own launches of it have ended.
        let _ = serve::drain();
    }
    memory::release_unused()
}

pub fn forget_all() {
    lock(&EXECUTABLES).clear();
}

impl Executable {
    /// Takes all parameters from another graph. Returns `false` if that has other nodes.
    pub fn update(&mut self, graph: Handle) -> Status<bool> {
        let mut memory = Changes::new();
        let does_match = update_nodes(&mut self.nodes, graph, &mut memory)?;
        if does_match {
            (self.memory, self.parts) = (memory, None);
        }
        Ok(does_match)
    }

    pub fn set(&mut self, node: Handle, work: Work) -> Status {
        let node = find(&mut self.nodes, node).ok_or(INVALID)?;
        self.parts = None;
        match (&node.work, work) {
            // The driver will launch the graph, and has made the change.
            (Work::Other(_), _) => Ok(()),
            (Work::Graph(_), Work::Graph(child)) => {
                update_nodes(&mut node.children, child, &mut self.memory)?
                    .then_some(())
                    .ok_or(INVALID)
            }
            (_, work) => node.work.replace(work),
        }
    }

    pub fn is_enabled(&mut self, node: Handle) -> Status<bool> {
        Ok(find(&mut self.nodes, node).ok_or(INVALID)?.is_enabled)
    }

    pub fn set_enabled(&mut self, node: Handle, is_enabled: bool) -> Status {
        find(&mut self.nodes, node).ok_or(INVALID)?.is_enabled = is_enabled;
        self.parts = None;
        Ok(())
    }

    /// Runs all nodes. If only the driver can, it does nothing and returns what the graph has.
    fn run(&mut self, stream: Handle) -> Status<Option<&'static str>> {
        if self.flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH != 0 {
            return Ok(Some("the flag that lets kernels launch it"));
        }
        let parts = self.parts.get_or_insert_with(|| {
            let mut parts = Vec::new();
            add_parts(&self.nodes, &mut parts);
            parts
        });
        let unmodelled = serve::query_runtime(|runtime| {
            parts.iter().find_map(|part| match part {
                Part::Alone(Work::Other(what)) => Some(*what),
                Part::Alone(work) => (!work.is_modelled(runtime)).then_some(FOREIGN_COPY),
                Part::Device(..) => None,
            })
        });
        if unmodelled.is_none() {
            parts.iter_mut().try_for_each(|part| part.run(stream))?;
        }
        memory::launched(&self.memory);
        Ok(unmodelled)
    }
}

impl Part {
    fn run(&mut self, stream: Handle) -> Status {
        match self {
            &mut Part::Alone(Work::Host(function, data)) => {
                order::add_callback(move || function(data))
            }
            Part::Alone(work) => serve(|runtime| run(runtime, work, stream)),
            Part::Device(works, graph) => serve(|runtime| {
                crate::nvtx::tell_ranges(runtime)?;
                let known = graph.take().filter(|graph| runtime.is_current(graph));
                if !known.as_ref().map_or(Ok(false), |graph| runtime.launch_graph(graph))? {
                    let each = |runtime: &mut Runtime| {
                        works.iter().try_for_each(|work| run(runtime, work, stream))
                    };
                    *graph = runtime.run_graph_steps(each)?;
                }
                *graph = known.or(graph.take());
                Ok(())
            }),
        }
    }
}

/// Does the work of one node, other than a host function.
fn run(runtime: &mut Runtime, work: &Work, stream: Handle) -> Result<()> {
    match work {
        Work::Launch(work) => {
            let obstacle = launch::obstacle(&work.function, work.handle, work.cluster, true);
            work.run(runtime, stream, obstacle, &|| Err(INVALID))
        }
        Work::Copy(copy) => {
            let (to, from) = copy.to.zip(copy.from).ok_or(Error::InvalidValue)?;
            // SAFETY: the program vouches for its host memory.
            unsafe { runtime.copy(to, from, copy.extent) }
        }
        Work::Fill(fill) => runtime.fill(fill.to, fill.extent, fill.pattern),
        Work::RecordEvent(event) => events::record(*event),
        Work::WaitForEvent(event) => events::wait_for(*event),
        Work::Host(..) | Work::Graph(_) | Work::Empty | Work::Other(_) => Ok(()),
    }
}

pub fn launch(call: &Call, handle: Handle, stream: Handle) -> Status {
    let on = call.stream(stream);
    if !process::process().serves {
        return opaque::opaque(call, stream, GRAPH_LAUNCH, WHOLE);
    } else if capture::takes(call, on, || Err(capture::UNSUPPORTED))? {
        return Ok(());
    }
    let (was_healthy, mut left) =
        (serve::healthy().is_ok(), Some("another context, or an earlier release's log"));
    let launched = with(handle, |executable| executable.run(on).map(|what| left = what));
    let Some(what) = left.filter(|_| launched.is_ok()) else {
        return launch::ignore_own_fault(launched, was_healthy);
    };
    let reason = format!("warpguard can't take this CUDA graph apart, because of {what}");
    if call.is_on_cpu() {
        process::unsupported(format!("{reason}; run it on a GPU"));
    }
    super::kernels_run_unchanged()?;
    opaque::opaque(call, stream, GRAPH_LAUNCH, &format!("{reason}; launch its kernels one by one"))
}
