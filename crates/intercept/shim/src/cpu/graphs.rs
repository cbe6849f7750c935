//! The graphs that a program builds on the CPU device.

use crate::entry::{INVALID, Status};
use crate::graphs::Node;
use crate::handles;
use crate::locks::lock;
use crate::work::Work;
use std::collections::BTreeMap;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;

struct Store {
    /// The nodes of each graph, in the order in which they were added.
    graphs: BTreeMap<Handle, Vec<Node>>,
    /// By each node: its graph, and the node that it is a clone of or else 0.
    owners: BTreeMap<Handle, (Handle, Handle)>,
}

static STORE: Mutex<Store> = Mutex::new(Store { graphs: BTreeMap::new(), owners: BTreeMap::new() });

impl Store {
    fn graph(&mut self, graph: Handle) -> Status<&mut Vec<Node>> {
        self.graphs.get_mut(&graph).ok_or(INVALID)
    }

    fn node(&mut self, handle: Handle) -> Status<&mut Node> {
        let (graph, _) = *self.owners.get(&handle).ok_or(INVALID)?;
        self.graph(graph)?.iter_mut().find(|node| node.handle == handle).ok_or(INVALID)
    }

    fn require_in(&self, graph: Handle, node: Handle) -> Status {
        self.owners.get(&node).filter(|(owner, _)| *owner == graph).map(drop).ok_or(INVALID)
    }

    /// The work with a clone in place of a child graph, since a node owns its child.
    fn owned(&mut self, work: Work) -> Status<Work> {
        if let Work::Graph(child) = work {
            self.duplicate(child).map(Work::Graph)
        } else {
            Ok(work)
        }
    }

    fn duplicate(&mut self, original: Handle) -> Status<Handle> {
        let (graph, mut nodes) = (handles::fresh(), self.graph(original)?.clone());
        let clones: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.handle, handles::fresh())).collect();
        for node in &mut nodes {
            self.owners.insert(clones[&node.handle], (graph, node.handle));
            node.after
                .iter_mut()
                .chain([&mut node.handle])
                .for_each(|handle| *handle = clones[handle]);
            node.work = self.owned(node.work.clone())?;
        }
        self.graphs.insert(graph, nodes);
        Ok(graph)
    }

    fn discard(&mut self, node: Node) {
        self.owners.remove(&node.handle);
        if let Work::Graph(child) = node.work {
            self.graphs.remove(&child).into_iter().flatten().for_each(|node| self.discard(node));
        }
    }
}

pub fn create() -> Handle {
    let graph = handles::fresh();
    lock(&STORE).graphs.insert(graph, Vec::new());
    graph
}

pub fn duplicate(graph: Handle) -> Status<Handle> {
    lock(&STORE).duplicate(graph)
}

pub fn destroy(graph: Handle) -> Status {
    let mut store = lock(&STORE);
    store.graphs.remove(&graph).ok_or(INVALID)?.into_iter().for_each(|node| store.discard(node));
    Ok(())
}

pub fn nodes(graph: Handle) -> Status<Vec<Node>> {
    lock(&STORE).graph(graph).cloned()
}

/// The graph that has this node.
pub fn owner(node: Handle) -> Status<Handle> {
    lock(&STORE).owners.get(&node).map(|(graph, _)| *graph).ok_or(INVALID)
}

/// The node of `graph` that is a clone of `original`.
pub fn find_clone(original: Handle, graph: Handle) -> Status<Handle> {
    let store = lock(&STORE);
    store
        .owners
        .iter()
        .find(|(_, from)| **from == (graph, original))
        .map(|(node, _)| *node)
        .ok_or(INVALID)
}

pub fn add(graph: Handle, after: Vec<Handle>, work: Work) -> Status<Handle> {
    let (mut store, handle) = (lock(&STORE), handles::fresh());
    after.iter().try_for_each(|&earlier| store.require_in(graph, earlier))?;
    let work = store.owned(work)?;
    store.graph(graph)?.push(Node { handle, work, after });
    store.owners.insert(handle, (graph, 0));
    Ok(handle)
}

pub fn remove(handle: Handle) -> Status {
    let (graph, mut store) = (owner(handle)?, lock(&STORE));
    let nodes = store.graph(graph)?;
    nodes.iter_mut().for_each(|node| node.after.retain(|&earlier| earlier != handle));
    let removed: Vec<Node> = nodes.extract_if(.., |node| node.handle == handle).collect();
    removed.into_iter().for_each(|node| store.discard(node));
    Ok(())
}

/// Calls `access` on a node.
pub fn with_node<T>(node: Handle, access: impl FnOnce(&mut Node) -> Status<T>) -> Status<T> {
    access(lock(&STORE).node(node)?)
}

/// Gives a node other work of the same kind. A launch keeps its attributes.
pub fn set(node: Handle, work: Work) -> Status {
    let mut store = lock(&STORE);
    let work = store.owned(work)?;
    store.node(node)?.work.replace(work)
}

/// Adds dependencies, each from an earlier node to a later one, or removes them.
pub fn set_edges(graph: Handle, edges: Vec<(Handle, Handle)>, are_wanted: bool) -> Status {
    let mut store = lock(&STORE);
    for (from, to) in edges {
        store.require_in(graph, from).and(store.require_in(graph, to))?;
        let after = &mut store.node(to)?.after;
        if after.contains(&from) == are_wanted {
            return Err(INVALID);
        }
        after.retain(|&earlier| earlier != from);
        after.extend(are_wanted.then_some(from));
    }
    Ok(())
}
