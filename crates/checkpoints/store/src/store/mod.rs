//! The protocol for taking a checkpoint: write the images, add the level's copies or parity,
//! publish the manifest, and only then remove older checkpoints.

mod recover;
#[cfg(test)]
mod tests;

use crate::erasure::Group;
use crate::image::ImageWriter;
use crate::manifest::{self, MANIFEST, Piece, Rank, VERSION};
use crate::transfer::{Transfer, copy_files};
use crate::{
    Alone, Checksum, Error, Image, Level, Manifest, Result, Team, Topology, Variable, disk,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

/// The three folders in which one execution keeps its checkpoints.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoreFolders {
    /// For levels 1 to 3, on this member's node.
    pub local: PathBuf,
    /// For level 4, shared by all nodes.
    pub global: PathBuf,
    /// For one more copy of each manifest.
    pub meta: PathBuf,
}

/// A committed checkpoint that has not been removed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptCheckpoint {
    number: u64,
    level: Level,
    bases: Vec<u64>,
}

impl From<&Manifest> for KeptCheckpoint {
    fn from(manifest: &Manifest) -> KeptCheckpoint {
        KeptCheckpoint {
            number: manifest.number,
            level: manifest.level,
            bases: manifest.bases.clone(),
        }
    }
}

/// The checkpoints of one execution. Calls that change them are collective: all members of the team
/// make the call, and get the same result. [`open`](Store::open) involves only the caller.
pub struct Store {
    team: Box<dyn Team>,
    places: StoreFolders,
    topology: Topology,
    /// The member that works on each rank's files.
    workers: Vec<usize>,
    /// The committed checkpoints, oldest first.
    pub kept: Vec<KeptCheckpoint>,
    /// If set, no checkpoint of level 4 is ever removed.
    pub keeps_global: bool,
    /// If set, a differential checkpoint keeps the earlier checkpoints of its chain, for a restart
    /// to fall back to.
    pub keeps_layers: bool,
    /// The number of the next checkpoint.
    next: u64,
    /// The latest checkpoint of level 4 that this store has written or checked. The next
    /// differential one is compared with it.
    base: Option<u64>,
}

/// One rank's part of a checkpoint that is being written. A failure shows when it is committed.
pub struct Draft {
    writer: ImageWriter,
    number: u64,
    level: Level,
    /// For a differential checkpoint, the one that it is compared with.
    previous: Option<u64>,
    /// The prefix of [`LOG`](crate::LOG) that belongs to the checkpoint. The caller must have
    /// synced it.
    pub log: Option<Checksum>,
}

impl Draft {
    /// Appends a variable. `fetch` fills each part of it, given the part's offset. If that fails,
    /// drop the draft or [`fail`](Self::fail) it.
    pub fn add<E>(
        &mut self,
        variable: Variable,
        fetch: impl FnMut(u64, &mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.writer.add(variable, fetch)
    }

    /// Makes the commit fail with `error`, on all ranks.
    pub fn fail(&mut self, error: Error) {
        self.writer.fail(error);
    }

    /// Whether the variable with this ID has been added.
    pub fn has(&self, id: i64) -> bool {
        self.writer.has(id)
    }
}

impl Store {
    /// A store whose team is the program's ranks.
    pub fn new(team: Box<dyn Team>, places: StoreFolders, topology: Topology) -> Store {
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
    pub fn of_nodes(team: Box<dyn Team>, places: StoreFolders, topology: Topology) -> Store {
        Store { workers: topology.nodes.clone(), ..Store::new(team, places, topology) }
    }

    /// For one process, whose checkpoints are all of level 4.
    pub fn alone(folder: &Path) -> Store {
        let [local, global, meta] = [(); 3].map(|()| folder.to_owned());
        Store::new(
            Box::new(Alone),
            StoreFolders { local, global, meta },
            Topology { nodes: vec![0], group_size: 1 },
        )
    }

    pub fn team(&self) -> &dyn Team {
        &*self.team
    }

    pub fn places(&self) -> &StoreFolders {
        &self.places
    }

    /// Switches to other folders. The checkpoints in the present ones are left as they are.
    pub fn move_to(&mut self, places: StoreFolders) {
        (self.places, self.kept, self.next, self.base) = (places, Vec::new(), 1, None);
    }

    /// Whether this member is the first of its node, and so manages the node's folder.
    pub fn leads_node(&self) -> bool {
        let my_rank = self.workers.iter().position(|worker| *worker == self.team.rank());
        my_rank
            .is_some_and(|rank| !self.topology.nodes[..rank].contains(&self.topology.nodes[rank]))
    }

    /// The folders that this member manages.
    fn roots(&self) -> Vec<&Path> {
        let StoreFolders { local, global, meta } = &self.places;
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

    /// Opens this rank's image of a checkpoint.
    pub fn open(&self, manifest: &Manifest) -> Result<Image> {
        Image::open(self.root(manifest.level), manifest.number, self.team.rank())
    }

    /// Starts a checkpoint. `total` is roughly the size of this rank's variables.
    pub fn begin(&mut self, level: Level, total: u64) -> Draft {
        self.draft(level, total, None)
    }

    /// Starts a checkpoint of level 4 that stores only the pages which differ from the newest one
    /// of that level.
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

    /// Completes a checkpoint, and removes those that it replaces. `state` is stored in this rank's
    /// image. After a failure, the earlier checkpoints are as they were.
    pub fn commit(&mut self, draft: Draft, id: i64, state: Value) -> Result<Manifest> {
        let Draft { writer, number, level, previous, log } = draft;
        let written = self.team.agree(self.topology.require(level).and(writer.finish(state)));
        let committed = written.and_then(|(sum_and_bases, file)| {
            let (data, bases): (Vec<Checksum>, Vec<Vec<u64>>) =
                self.team.gather(&sum_and_bases).into_iter().unzip();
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
        committed.inspect_err(|_| self.remove(|other| other == number, |other| other == number))
    }

    /// The checkpoints that a restart may fall back to if this differential one is damaged: the one before it, and
    /// each older one whose files those two need anyway.
    fn earlier_layers(&self, manifest: &Manifest, previous: Option<u64>) -> Vec<u64> {
        let previous = self.kept.iter().find(|kept| Some(kept.number) == previous);
        let Some(previous) = previous.filter(|_| self.keeps_layers) else { return Vec::new() };
        let files = [&manifest.bases[..], &previous.bases, &[previous.number]].concat();
        let has_its_files = |kept: &&KeptCheckpoint| {
            kept.bases.iter().chain([&kept.number]).all(|file| files.contains(file))
        };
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
        let stays = |kept: &KeptCheckpoint| {
            kept.level > level
                || kept.level == Level::Global && self.keeps_global
                || layers.contains(&kept.number)
        };
        self.kept.retain(|kept| kept.number != number && stays(kept));
        self.kept.push((&manifest).into());
        self.base = (level == Level::Global).then_some(number).or(self.base);
        self.prune();
        if moves && self.leads_node() {
            let folder = manifest::folder(&self.places.local, number);
            remove_files(&folder, |name| name != MANIFEST);
        }
        Ok(manifest)
    }

    /// Adds the copies or the parity that `level` needs, and enters them in the manifest.
    fn protect(&self, manifest: &mut Manifest, level: Level) -> Result<()> {
        if level == manifest.level {
            return Ok(());
        }
        let [local, global] = [&self.places.local, &self.places.global]
            .map(|root| manifest::folder(root, manifest.number));
        let groups = if level == Level::Parity { self.topology.groups() } else { Vec::new() };
        (manifest.level, manifest.groups) =
            (level, groups.into_iter().filter(|group| group.len() > 1).collect());
        for (rank, partner) in manifest.ranks.iter_mut().zip(self.topology.partners()) {
            (rank.partner, rank.parity) = ((level != Level::Global).then_some(partner), None);
        }
        manifest.groups.iter().flatten().for_each(|rank| manifest.ranks[*rank].partner = None);
        let transfers = manifest.ranks.iter().enumerate().filter_map(|(rank, files)| {
            let to = match level {
                Level::Global => (self.workers[rank], Piece::Data(rank).within(&global)),
                _ => (self.workers[files.partner?], Piece::Copy(rank).within(&local)),
            };
            Some(Transfer {
                from: (self.workers[rank], Piece::Data(rank).within(&local)),
                to,
                sum: files.data,
            })
        });
        self.team.agree(copy_files(self.team(), &transfers.collect::<Vec<_>>()))?;
        let made = self.complete(manifest, |piece| matches!(piece, Piece::Parity(_)))?;
        for (rank, sum) in self.team.gather(&made).concat() {
            manifest.ranks[rank].parity = Some(sum);
        }
        Ok(())
    }

    /// Rebuilds the missing pieces of each group. Returns the rank and the checksum of each parity
    /// file that this member has made.
    fn complete(
        &self,
        manifest: &Manifest,
        missing: impl Fn(Piece) -> bool,
    ) -> Result<Vec<(usize, Checksum)>> {
        let folder = manifest::folder(&self.places.local, manifest.number);
        let made = manifest.groups.iter().map(|ranks| {
            let group = Group {
                team: self.team(),
                manifest,
                ranks,
                workers: &self.workers,
                folder: &folder,
            };
            let my_rank =
                ranks.iter().copied().find(|rank| self.workers[*rank] == self.team.rank());
            Ok(my_rank.zip(group.complete(&missing)?))
        });
        // A failure in one group must not keep this member from the next.
        let made: Vec<Result<_>> = made.collect();
        self.team.agree(made.into_iter().filter_map(Result::transpose).collect())
    }

    /// Writes the copies of the manifest. The checkpoint is committed as soon as any one of them
    /// exists.
    fn publish(&self, manifest: &Manifest) -> Result<()> {
        let StoreFolders { local, global, meta } = &self.places;
        let wanted = |root: &&Path| {
            manifest.level == Level::Global || *root != global || *root == local || *root == meta
        };
        let bytes = manifest.to_bytes();
        let write = |root| {
            let path = manifest::folder(root, manifest.number).join(MANIFEST);
            let is_there = std::fs::read(&path).is_ok_and(|stored| stored == bytes);
            if is_there { Ok(()) } else { disk::replace(&path, &bytes, self.team.rank()) }
        };
        self.team.agree(self.roots().into_iter().filter(wanted).try_for_each(write))
    }

    /// Removes all that no kept checkpoint needs.
    fn prune(&self) {
        let kept = |number| self.kept.iter().any(|kept| kept.number == number);
        let needed = |number| self.kept.iter().any(|kept| kept.bases.contains(&number));
        self.remove(|number| !kept(number), |number| !kept(number) && !needed(number));
    }

    /// Removes the chosen checkpoints' manifests, and then the chosen checkpoints' data. In that
    /// order, no manifest outlives its data.
    fn remove(&self, manifests: impl Fn(u64) -> bool, data: impl Fn(u64) -> bool) {
        let folders: Vec<_> =
            self.roots().into_iter().flat_map(|root| folders(root).unwrap_or_default()).collect();
        folders
            .iter()
            .filter(|(number, _)| manifests(*number))
            .for_each(|(_, folder)| remove_files(folder, |name| name == MANIFEST));
        self.team.barrier();
        for (_, folder) in folders.iter().filter(|(number, _)| data(*number)) {
            remove_files(folder, |_| true);
            disk::remove(folder);
        }
        self.team.barrier();
    }

    /// The execution is over: removes its checkpoints, but for those that [`keeps_global`](Self::keeps_global) keeps.
    pub fn clear(&mut self) {
        self.kept.retain(|kept| kept.level == Level::Global && self.keeps_global);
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
        .filter(|name| manifest::is_ours(name) && chosen(name))
        .for_each(|name| disk::remove(&folder.join(name)));
}
