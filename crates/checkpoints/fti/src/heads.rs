//! With `head = 1`, the first rank of each node takes checkpoints from level 1 to theirs, while the program goes on.

use serde::{Deserialize, Serialize};
use warpguard_store::{Kept, Level, Manifest, Places, Result, Store, Team};

#[derive(Serialize, Deserialize)]
struct Order {
    manifest: Manifest,
    level: Level,
    kept: Vec<Kept>,
    /// They change if a restart finds nothing to recover, and begins a new execution.
    places: Places,
}

type Answer = Result<(Manifest, Vec<Kept>)>;

/// The way between a head and the next rank of its node.
pub struct Line {
    pub everyone: Box<dyn Team>,
    pub peer: usize,
}

/// A head's whole life.
pub fn serve(mut store: Store, line: &Line) {
    while let Some(Order { manifest, level, kept, places }) = line.everyone.receive(line.peer) {
        store.move_to(places);
        store.kept = kept;
        let answer: Answer =
            store.raise(manifest, level).map(|raised| (raised, store.kept.clone()));
        line.everyone.send(line.peer, &answer);
    }
}

/// The heads, as the program's ranks see them. All of those make each call.
pub struct Heads {
    line: Line,
    busy: bool,
}

impl Heads {
    pub fn new(line: Line) -> Heads {
        Heads { line, busy: false }
    }

    fn send(&self, store: &Store, order: Option<Order>) {
        if store.leads_node() {
            self.line.everyone.send(self.line.peer, &order);
        }
    }

    pub fn raise(&mut self, store: &Store, manifest: &Manifest, level: Level) {
        self.send(
            store,
            Some(Order {
                manifest: manifest.clone(),
                level,
                kept: store.kept.clone(),
                places: store.places().clone(),
            }),
        );
        self.busy = true;
    }

    /// Gives the checkpoint that they were working on. Nothing else may change the folders until then.
    pub fn wait(&mut self, store: &mut Store) -> Result<Option<Manifest>> {
        if !std::mem::take(&mut self.busy) {
            return Ok(None);
        }
        let answer: Option<Answer> =
            store.leads_node().then(|| self.line.everyone.receive(self.line.peer));
        let (manifest, kept) = store.team().share(0, || answer).expect("rank 0 leads its node")?;
        store.kept = kept;
        Ok(Some(manifest))
    }

    pub fn dismiss(self, store: &Store) {
        self.send(store, None);
    }
}
