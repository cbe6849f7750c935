//! The write protocol: write, raise to the level, publish, and only then prune.

mod recover;
#[cfg(test)]
mod tests;

use crate::erasure::Group;
use crate::image::ImageWriter;
use crate::manifest::{self, MANIFEST, Piece, Rank, VERSION};
use crate::ship::{Transfer, ship};
use crate::{Alone, Error, Image, Level, Manifest, Result, Sum, Team, Topology, Variable, disk};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

/// Three folders, each for the checkpoints of one execution.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Places {
    /// On this member's node.
    pub local: PathBuf,
    pub global: PathBuf,
    /// For one more copy of each manifest.
    pub meta: PathBuf,
}

/// A committed checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kept {
    number: u64,
    level: Level,
    bases: Vec<u64>,
}

impl From<&Manifest> for Kept {
    fn from(own: &Manifest) -> Kept {
        Kept { number: own.number, level: own.level, bases: own.bases.clone() }
    }
}

/// All members of its team make each call, and get the same result, but for [`open`](Store::open).
pub struct Store {
    team: Box<dyn Team>,
    places: Places,
    topology: Topology,
    /// The member that works on each rank's files.
    workers: Vec<usize>,
    /// Oldest first.
    pub kept: Vec<Kept>,
    /// No checkpoint of level 4 is ever pruned.
    pub keeps_global: bool,
    /// A differential checkpoint keeps the earlier layers of its chain, for a restart to fall back to.
    pub keeps_layers: bool,
    next: u64,
    /// The latest of level 4 that this store has written or checked.
    base: Option<u64>,
}

/// One rank's part of a checkpoint that is being written. A failure shows when it is committed.
pub struct Draft {
    writer: ImageWriter,
    number: u64,
    level: Level,
    /// For a differential checkpoint, the one that it is compared with.
    previous: Option<u64>,
    /// The start of [`LOG`](crate::LOG) that belongs to it. That must be synced.
    pub log: Option<Sum>,
}

impl Draft {
    /// `fetch` fills each part of the variable, given its offset. If that fails, drop the draft or [`fail`](Self::fail) it.
    pub fn add<E>(
        &mut self,
        variable: Variable,
        fetch: impl FnMut(u64, &mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.writer.add(variable, fetch)
    }

    pub fn fail(&mut self, error: Error) {
        self.writer.fail(error);
    }

    pub fn has(&self, id: i64) -> bool {
        self.writer.has(id)
    }
}

impl Store {
    /// For the ranks themselves.
    pub fn new(team: Box<dyn Team>, places: Places, topology: Topology) -> Store {
        let workers = (0..team.size()).collect();
        Store {
            team,
            places,
            topology,
            workers,
            kept: Vec::new(),
            keeps_global: false,
            keeps_layers: false,
            next: 1,
            base: None,
        }
    }

    /// For a team with a member on each node, which [raises](Store::raise) the ranks' checkpoints.
    pub fn of_nodes(team: Box<dyn Team>, places: Places, topology: Topology) -> Store {
        Store { workers: topology.nodes.clone(), ..Store::new(team, places, topology) }
    }

    /// For one process, whose checkpoints are all of level 4.
    pub fn alone(folder: &Path) -> Store {
        let [local, global, meta] = [(); 3].map(|()| folder.to_owned());
        Store::new(
            Box::new(Alone),
            Places { local, global, meta },
            Topology { nodes: vec![0], group_size: 1 },
        )
    }

    pub fn team(&self) -> &dyn Team {
        &*self.team
    }

    pub fn places(&self) -> &Places {
        &self.places
    }

    /// Goes on in other folders. What the present ones hold stays as it is.
    pub fn move_to(&mut self, places: Places) {
        (self.places, self.kept, self.next, self.base) = (places, Vec::new(), 1, None);
    }

    /// Whether this member looks after its node's folder.
    pub fn leads_node(&self) -> bool {
        let own = self.workers.iter().position(|own| *own == self.team.rank());
        own.is_some_and(|own| !self.topology.nodes[..own].contains(&self.topology.nodes[own]))
    }

    /// The folders that this member looks after.
    fn roots(&self) -> Vec<&Path> {
        let Places { local, global, meta } = &self.places;
        let shared = [global, meta].into_iter().filter(|_| self.team.rank() == 0);
        let mut roots: Vec<_> = self
            .leads_node()
            .then_some(local)
            .into_iter()
            .chain(shared)
            .map(PathBuf::as_path)
            .collect();
        roots.dedup();
        roots
    }

    fn root(&self, level: Level) -> &Path {
        if level == Level::Global { &self.places.global } else { &self.places.local }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// This rank's part.
    pub fn open(&self, manifest: &Manifest) -> Result<Image> {
        Image::open(self.root(manifest.level), manifest.number, self.team.rank())
    }

    /// `total` is about the size of this rank's variables.
    pub fn begin(&mut self, level: Level, total: u64) -> Draft {
        self.draft(level, total, None)
    }

    /// For level 4, with only the pages that differ from the newest checkpoint of that level.
    pub fn begin_differential(&mut self, total: u64) -> Draft {
        let previous = self.base.filter(|base| self.kept.iter().any(|kept| kept.number == *base));
        let base = previous
            .and_then(|number| Image::open(&self.places.global, number, self.team.rank()).ok());
        Draft { previous, ..self.draft(Level::Global, total, base) }
    }

    fn draft(&mut self, level: Level, total: u64, base: Option<Image>) -> Draft {
        let number = self.next;
        self.next += 1;
        let writer = ImageWriter::create(self.root(level), number, self.team.rank(), total, base);
        Draft { writer, number, level, previous: None, log: None }
    }

    /// After a failure, the earlier checkpoints are as they were.
    pub fn commit(&mut self, draft: Draft, id: i64, state: Value) -> Result<Manifest> {
        let Draft { writer, number, level, previous, log } = draft;
        let written = self.team.agree(self.topology.require(level).and(writer.finish(state)));
        let committed = written.and_then(|(own, file)| {
            let (data, bases): (Vec<Sum>, Vec<Vec<u64>>) =
                self.team.gather(&own).into_iter().unzip();
            let mut bases = bases.concat();
            bases.sort_unstable();
            bases.dedup();
            let mut manifest = Manifest {
                version: VERSION,
                number,
                id,
                level: if level == Level::Global { level } else { Level::Local },
                time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
                bases,
                ranks: data
                    .into_iter()
                    .map(|data| Rank { data, partner: None, parity: None })
                    .collect(),
                groups: Vec::new(),
                log,
            };
            self.protect(&mut manifest, level)?;
            self.team.agree(file.sync())?;
            let layers = self.earlier_layers(&manifest, previous);
            self.raise_keeping(manifest, level, &layers)
        });
        committed.inspect_err(|_| self.remove(|own| own == number, |own| own == number))
    }

    /// The checkpoints that a restart may fall back to if this differential one is damaged: the one before it, and
    /// each older one whose files those two need anyway.
    fn earlier_layers(&self, manifest: &Manifest, previous: Option<u64>) -> Vec<u64> {
        let previous = self.kept.iter().find(|kept| Some(kept.number) == previous);
        let Some(previous) = previous.filter(|_| self.keeps_layers) else { return Vec::new() };
        let files = [&manifest.bases[..], &previous.bases, &[previous.number]].concat();
        let has_its_files =
            |kept: &&Kept| kept.bases.iter().chain([&kept.number]).all(|file| files.contains(file));
        self.kept.iter().filter(has_its_files).map(|kept| kept.number).collect()
    }

    /// Takes a checkpoint whose data is written and synced to this level, and commits it there.
    pub fn raise(&mut self, manifest: Manifest, level: Level) -> Result<Manifest> {
        self.raise_keeping(manifest, level, &[])
    }

    fn raise_keeping(
        &mut self,
        mut manifest: Manifest,
        level: Level,
        layers: &[u64],
    ) -> Result<Manifest> {
        let moves = level == Level::Global && manifest.level != level;
        self.protect(&mut manifest, level)?;
        self.publish(&manifest)?;
        let number = manifest.number;
        let stays = |kept: &Kept| {
            kept.level > level
                || kept.level == Level::Global && self.keeps_global
                || layers.contains(&kept.number)
        };
        self.kept.retain(|own| own.number != number && stays(own));
        self.kept.push((&manifest).into());
        self.base = (level == Level::Global).then_some(number).or(self.base);
        self.prune();
        if moves && self.leads_node() {
            let folder = manifest::folder(&self.places.local, number);
            remove_files(&folder, |name| name != MANIFEST);
        }
        Ok(manifest)
    }

    fn protect(&self, manifest: &mut Manifest, level: Level) -> Result<()> {
        if level == manifest.level {
            return Ok(());
        }
        let [local, global] = [&self.places.local, &self.places.global]
            .map(|own| manifest::folder(own, manifest.number));
        let groups = if level == Level::Parity { self.topology.groups() } else { Vec::new() };
        (manifest.level, manifest.groups) =
            (level, groups.into_iter().filter(|own| own.len() > 1).collect());
        for (rank, partner) in manifest.ranks.iter_mut().zip(self.topology.partners()) {
            (rank.partner, rank.parity) = ((level != Level::Global).then_some(partner), None);
        }
        manifest.groups.iter().flatten().for_each(|rank| manifest.ranks[*rank].partner = None);
        let transfers = manifest.ranks.iter().enumerate().filter_map(|(rank, own)| {
            let to = match level {
                Level::Global => (self.workers[rank], Piece::Data(rank).within(&global)),
                _ => (self.workers[own.partner?], Piece::Copy(rank).within(&local)),
            };
            Some(Transfer {
                from: (self.workers[rank], Piece::Data(rank).within(&local)),
                to,
                sum: own.data,
            })
        });
        self.team.agree(ship(self.team(), &transfers.collect::<Vec<_>>()))?;
        let made = self.complete(manifest, |own| matches!(own, Piece::Parity(_)))?;
        for (rank, sum) in self.team.gather(&made).concat() {
            manifest.ranks[rank].parity = Some(sum);
        }
        Ok(())
    }

    /// Makes the pieces of each group that are missing, and gives the parity that this member has made.
    fn complete(
        &self,
        manifest: &Manifest,
        missing: impl Fn(Piece) -> bool,
    ) -> Result<Vec<(usize, Sum)>> {
        let folder = manifest::folder(&self.places.local, manifest.number);
        let made = manifest.groups.iter().map(|ranks| {
            let group = Group {
                team: self.team(),
                manifest,
                ranks,
                workers: &self.workers,
                folder: &folder,
            };
            let own = ranks.iter().copied().find(|own| self.workers[*own] == self.team.rank());
            Ok(own.zip(group.complete(&missing)?))
        });
        // A failure in one group must not keep this member from the next.
        let made: Vec<Result<_>> = made.collect();
        self.team.agree(made.into_iter().filter_map(Result::transpose).collect())
    }

    /// Any one copy commits it.
    fn publish(&self, manifest: &Manifest) -> Result<()> {
        let Places { local, global, meta } = &self.places;
        let wanted = |root: &&Path| {
            manifest.level == Level::Global || *root != global || *root == local || *root == meta
        };
        let bytes = manifest.to_bytes();
        let write = |root| {
            let path = manifest::folder(root, manifest.number).join(MANIFEST);
            let is_there = std::fs::read(&path).is_ok_and(|own| own == bytes);
            if is_there { Ok(()) } else { disk::replace(&path, &bytes, self.team.rank()) }
        };
        self.team.agree(self.roots().into_iter().filter(wanted).try_for_each(write))
    }

    /// Removes all that no kept checkpoint needs.
    fn prune(&self) {
        let kept = |number| self.kept.iter().any(|own| own.number == number);
        let needed = |number| self.kept.iter().any(|own| own.bases.contains(&number));
        self.remove(|own| !kept(own), |own| !kept(own) && !needed(own));
    }

    /// No manifest outlives its data.
    fn remove(&self, manifests: impl Fn(u64) -> bool, data: impl Fn(u64) -> bool) {
        let folders: Vec<_> =
            self.roots().into_iter().flat_map(|root| folders(root).unwrap_or_default()).collect();
        folders
            .iter()
            .filter(|own| manifests(own.0))
            .for_each(|own| remove_files(&own.1, |name| name == MANIFEST));
        self.team.barrier();
        for (_, folder) in folders.iter().filter(|own| data(own.0)) {
            remove_files(folder, |_| true);
            disk::remove(folder);
        }
        self.team.barrier();
    }

    /// The execution is over: removes its checkpoints, but for those that [`keeps_global`](Self::keeps_global) keeps.
    pub fn clear(&mut self) {
        self.kept.retain(|own| own.level == Level::Global && self.keeps_global);
        self.prune();
    }
}

/// The folders of checkpoints in `root`, with their numbers.
fn folders(root: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let numbered = |name: String| Some((manifest::number_of(&name)?, root.join(name)));
    Ok(disk::names(root)?.into_iter().filter_map(numbered).collect())
}

fn remove_files(folder: &Path, chosen: impl Fn(&str) -> bool) {
    let names = disk::names(folder).unwrap_or_default().into_iter();
    names
        .filter(|own| manifest::is_ours(own) && chosen(own))
        .for_each(|own| disk::remove(&folder.join(own)));
}
