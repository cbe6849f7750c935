//! With `head = 1`, the first rank of each node is a head, which runs none of the program. The
//! other ranks write a checkpoint at level 1, and the heads raise it to the wanted level while the
//! program goes on.

use serde::{Deserialize, Serialize};
use warpguard_store::{KeptCheckpoint, Level, Manifest, Result, Store, StoreFolders, Team};

/// Asks a head to raise a checkpoint to `level`.
#[derive(Serialize, Deserialize)]
struct RaiseRequest {
    manifest: Manifest,
    level: Level,
    kept: Vec<KeptCheckpoint>,
    /// The folders change if a restart finds nothing to recover, and begins a new execution.
    places: StoreFolders,
}

type RaiseResult = Result<(Manifest, Vec<KeptCheckpoint>)>;

/// The connection between a head and the next rank of its node.
pub struct HeadLink {
    pub everyone: Box<dyn Team>,
    pub peer: usize,
}

/// Runs a head: answers requests until it is told to shut down.
pub fn serve(mut store: Store, link: &HeadLink) {
    while let Some(RaiseRequest { manifest, level, kept, places }) =
        link.everyone.receive(link.peer)
    {
        store.move_to(places);
        store.kept = kept;
        let result: RaiseResult =
            store.raise(manifest, level).map(|raised| (raised, store.kept.clone()));
        link.everyone.send(link.peer, &result);
    }
}

/// The heads, as the program's ranks see them. All of those ranks make each call.
pub struct Heads {
    link: HeadLink,
    busy: bool,
}

impl Heads {
    pub fn new(link: HeadLink) -> Heads {
        Heads { link, busy: false }
    }

    fn send(&self, store: &Store, request: Option<RaiseRequest>) {
        if store.leads_node() {
            self.link.everyone.send(self.link.peer, &request);
        }
    }

    pub fn raise(&mut self, store: &Store, manifest: &Manifest, level: Level) {
        self.send(
            store,
            Some(RaiseRequest {
                manifest: manifest.clone(),
                level,
                kept: store.kept.clone(),
                places: store.places().clone(),
            }),
        );
        self.busy = true;
    }

    /// Waits for the heads, and returns the checkpoint that they have raised, or `None` if they
    /// were idle. Nothing else may change the folders while they work.
    pub fn wait(&mut self, store: &mut Store) -> Result<Option<Manifest>> {
        if !std::mem::take(&mut self.busy) {
            return Ok(None);
        }
        let result: Option<RaiseResult> =
            store.leads_node().then(|| self.link.everyone.receive(self.link.peer));
        let (manifest, kept) =
            store.team().broadcast(0, || result).expect("rank 0 leads its node")?;
        store.kept = kept;
        Ok(Some(manifest))
    }

    pub fn shut_down(self, store: &Store) {
        self.send(store, None);
    }
}
