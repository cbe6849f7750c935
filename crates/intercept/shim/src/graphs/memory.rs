//! The memory that graphs allocate and free.
//!
//! Its address is fixed when the node is added, so it is taken from the arena then, and the driver gets
//! an empty node at most. It goes back to the arena once no graph allocates it any more and the
//! program has freed it.

use crate::entry::{INVALID, Status};
use crate::process::lock;
use crate::serve::{serve, serve_if_started};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use warpguard_cuda::driver::Handle;
use warpguard_runtime::Kind;

pub struct Buffer {
    address: u64,
    size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Allocate,
    Free,
}

/// What a launch of a graph does to buffers, in order.
pub type Changes = Vec<(Arc<Buffer>, Change)>;

struct State {
    /// Each buffer, by its address, and whether the program now has it.
    buffers: BTreeMap<u64, (Arc<Buffer>, bool)>,
    graphs: BTreeMap<Handle, Changes>,
    /// For each graph and stream of a capture, the buffers that it has freed. Later work on the same
    /// stream can use them again.
    reusable: BTreeMap<(Handle, Handle), Vec<Arc<Buffer>>>,
}

static STATE: Mutex<State> = Mutex::new(State {
    buffers: BTreeMap::new(),
    graphs: BTreeMap::new(),
    reusable: BTreeMap::new(),
});

/// Adds an allocation to a graph, and returns its address. `stream` is given in a capture.
pub fn add_allocation(graph: Handle, size: u64, stream: Option<Handle>) -> Status<u64> {
    let reused = stream.and_then(|stream| {
        let mut state = lock(&STATE);
        let free = state.reusable.get_mut(&(graph, stream))?;
        let fitting = (0..free.len()).filter(|&index| free[index].size >= size);
        let best = fitting.min_by_key(|&index| free[index].size)?;
        Some(free.remove(best))
    });
    let allocate = || serve(|runtime| runtime.allocate_from_pool(size, Kind::Device));
    let buffer =
        reused.map_or_else(|| allocate().map(|address| Arc::new(Buffer { address, size })), Ok)?;
    let (mut state, address) = (lock(&STATE), buffer.address);
    state.buffers.entry(address).or_insert((buffer.clone(), false));
    state.graphs.entry(graph).or_default().push((buffer, Change::Allocate));
    Ok(address)
}

/// Adds the freeing of a buffer to a graph. That must be one which a graph allocates.
pub fn add_free(graph: Handle, address: u64, stream: Option<Handle>) -> Status {
    let State { buffers, graphs, reusable } = &mut *lock(&STATE);
    let (buffer, _) = buffers.get(&address).ok_or(INVALID)?;
    let changes = graphs.entry(graph).or_default();
    if let Some(stream) = stream.filter(|_| changes.iter().any(|(own, _)| own.address == address)) {
        reusable.entry((graph, stream)).or_default().push(buffer.clone());
    }
    changes.push((buffer.clone(), Change::Free));
    Ok(())
}

pub fn changes_of(graph: Handle) -> Changes {
    lock(&STATE).graphs.get(&graph).cloned().unwrap_or_default()
}

/// Notes that a graph with these changes has been launched.
pub fn launched(changes: &Changes) {
    let mut state = lock(&STATE);
    for (buffer, change) in changes {
        state
            .buffers
            .entry(buffer.address)
            .and_modify(|(_, is_live)| *is_live = *change == Change::Allocate);
    }
}

/// Frees a buffer outside any graph. `None` if no graph has allocated it.
pub fn free(address: u64) -> Option<Status> {
    let was_live = std::mem::take(&mut lock(&STATE).buffers.get_mut(&address)?.1);
    Some(if was_live { release_unused() } else { Err(INVALID) })
}

pub fn graph_is_destroyed(graph: Handle) -> Status {
    let mut state = lock(&STATE);
    state.graphs.remove(&graph);
    state.reusable.retain(|(owner, _), _| *owner != graph);
    drop(state);
    release_unused()
}

/// Gives the buffers that nothing can use any more back to the arena.
pub fn release_unused() -> Status {
    let is_unused = |_: &u64, (buffer, is_live): &mut (Arc<Buffer>, bool)| {
        !*is_live && Arc::strong_count(buffer) == 1
    };
    let unused: Vec<u64> =
        lock(&STATE).buffers.extract_if(.., is_unused).map(|(address, _)| address).collect();
    unused
        .into_iter()
        .try_for_each(|address| serve_if_started(|runtime| runtime.free_in_order(address)))
}

/// Forgets all graphs. What the program still has of their memory stays until it is freed.
pub fn forget_all() {
    let mut state = lock(&STATE);
    state.graphs.clear();
    state.reusable.clear();
}
