//! Stream capture on the CPU device.
//!
//! A capture begins on one stream. Another joins it by waiting for an event that was recorded in it.

use super::graphs;
use crate::constants::*;
use crate::entry::{Code, Status};
use crate::graphs::capture::UNSUPPORTED;
use crate::locks::lock;
use crate::work::Work;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;

const INVALIDATED: Code = Code(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
const NOT_CAPTURING: Code = Code(CUDA_ERROR_ILLEGAL_STATE);

/// A place in a graph that is being captured.
#[derive(Clone)]
pub struct Position {
    pub graph: Handle,
    /// The nodes that the next one will depend on.
    pub after: Vec<Handle>,
}

struct Captures {
    streams: BTreeMap<Handle, Position>,
    events: BTreeMap<Handle, Position>,
    /// By its graph, the stream on which each capture began, and whether it has failed.
    origins: BTreeMap<Handle, (Handle, bool)>,
}

static CAPTURES: Mutex<Captures> = Mutex::new(Captures {
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    origins: BTreeMap::new(),
});

impl Captures {
    /// Makes the capture fail when it ends, and returns `code`.
    fn invalidate(&mut self, graph: Handle, code: Code) -> Code {
        self.origins.entry(graph).and_modify(|(_, has_failed)| *has_failed = true);
        code
    }
}

/// Begins a capture: into a new graph, or into this one after these nodes.
pub fn begin(stream: Handle, into: Option<(Handle, Vec<Handle>)>) -> Status {
    super::check_stream(stream)?;
    let mut captures = lock(&CAPTURES);
    if [0, CU_STREAM_LEGACY].contains(&stream) {
        return Err(UNSUPPORTED);
    } else if captures.streams.contains_key(&stream) {
        return Err(NOT_CAPTURING);
    }
    let (graph, after) = into.unwrap_or_else(|| (graphs::create(), Vec::new()));
    captures.origins.insert(graph, (stream, false));
    captures.streams.insert(stream, Position { graph, after });
    Ok(())
}

/// Ends a capture, and returns its graph.
pub fn end(stream: Handle) -> Status<Handle> {
    let mut captures = lock(&CAPTURES);
    let Position { graph, after } = captures.streams.get(&stream).ok_or(NOT_CAPTURING)?.clone();
    if captures.origins[&graph].0 != stream {
        return Err(captures.invalidate(graph, Code(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)));
    }
    let has_failed = captures.origins.remove(&graph).is_some_and(|(_, has_failed)| has_failed);
    captures.events.retain(|_, position| position.graph != graph);
    let branches: Vec<_> =
        captures.streams.extract_if(.., |_, position| position.graph == graph).collect();
    // In a capture, each node is added after those that it depends on.
    let mut joined: BTreeSet<Handle> = after.into_iter().collect();
    for node in graphs::nodes(graph)?.into_iter().rev() {
        if joined.contains(&node.handle) {
            joined.extend(node.after);
        }
    }
    match branches
        .iter()
        .flat_map(|(_, position)| &position.after)
        .all(|node| joined.contains(node))
    {
        _ if has_failed => Err(INVALIDATED),
        true => Ok(graph),
        false => Err(Code(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)),
    }
}

pub fn graph_of(stream: Handle) -> Option<Handle> {
    lock(&CAPTURES).streams.get(&stream).map(|position| position.graph)
}

/// Calls `access` with a captured stream's position, and whether its capture has failed.
pub fn with_position<T>(
    stream: Handle,
    access: impl FnOnce(&mut Position, bool) -> T,
) -> Option<T> {
    let Captures { streams, origins, .. } = &mut *lock(&CAPTURES);
    streams.get_mut(&stream).map(|position| access(position, origins[&position.graph].1))
}

/// Adds a node to a captured stream. An error in place of its work makes the capture fail.
pub fn add(stream: Handle, work: Status<Work>) -> Status {
    let mut captures = lock(&CAPTURES);
    let Position { graph, after } = captures.streams.get(&stream).ok_or(NOT_CAPTURING)?.clone();
    if captures.origins[&graph].1 {
        return Err(INVALIDATED);
    }
    let node = graphs::add(graph, after, work.map_err(|code| captures.invalidate(graph, code))?)?;
    captures.streams.insert(stream, Position { graph, after: vec![node] });
    Ok(())
}

/// Fails if the stream is being captured, for a call that waits for it.
pub fn forbid(stream: Handle) -> Status {
    graph_of(stream).map_or(Ok(()), |graph| Err(lock(&CAPTURES).invalidate(graph, UNSUPPORTED)))
}

/// Records an event. Returns whether that is within a capture, where it only marks a position.
pub fn record(event: Handle, stream: Handle) -> bool {
    let Captures { streams, events, .. } = &mut *lock(&CAPTURES);
    events.remove(&event);
    events.extend(streams.get(&stream).map(|position| (event, position.clone())));
    streams.contains_key(&stream)
}

/// Makes a stream wait for an event.
pub fn wait(stream: Handle, event: Handle) -> Status {
    let mut captures = lock(&CAPTURES);
    let (waiting, recorded) =
        (captures.streams.get(&stream).cloned(), captures.events.get(&event).cloned());
    let joined = match (waiting, recorded) {
        (None, None) => return Ok(()),
        (None, Some(recorded)) => recorded,
        (Some(Position { graph, .. }), None) => {
            return Err(captures.invalidate(graph, Code(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)));
        }
        (Some(Position { graph, .. }), Some(other)) if graph != other.graph => {
            return Err(captures.invalidate(graph, Code(CUDA_ERROR_STREAM_CAPTURE_MERGE)));
        }
        (Some(Position { graph, after }), Some(recorded)) => {
            let all: BTreeSet<Handle> = after.into_iter().chain(recorded.after).collect();
            Position { graph, after: all.into_iter().collect() }
        }
    };
    captures.streams.insert(stream, joined);
    Ok(())
}
