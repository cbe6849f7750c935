//! Tests of the store with a thread for each rank. The jobs are killed, run out of room and lose
//! files.

use super::*;
use crate::disk::BEFORE_STEP;
use crate::{Condition, inspect};
use std::fs;
use std::panic::resume_unwind;
use std::sync::mpsc::{Receiver, Sender, channel};
use tempfile::TempDir;

const LEVELS: [Level; 4] = [Level::Local, Level::Partner, Level::Parity, Level::Global];

/// A team of threads. A member that waits for a dead one dies too, as under `mpirun`.
struct Threads {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

fn die() -> ! {
    resume_unwind(Box::new(Killed))
}

struct Killed;

impl Team for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn all_reduce_max(&self, values: &mut [u64]) {
        let mine: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let mut all = vec![0; mine.len() * self.size()];
        self.gather_bytes(&mine, &mut all);
        for (word, at) in all.as_chunks().0.iter().zip((0..values.len()).cycle()) {
            values[at] = values[at].max(u64::from_le_bytes(*word));
        }
    }

    fn gather_bytes(&self, mine: &[u8], all: &mut [u8]) {
        let sends: Vec<_> = (0..self.size()).map(|peer| (peer, mine)).collect();
        self.exchange(&sends, &mut all.chunks_mut(mine.len()).enumerate().collect::<Vec<_>>());
    }

    fn broadcast_bytes(&self, root: usize, bytes: &mut [u8]) {
        let mut all = vec![0; bytes.len() * self.size()];
        self.gather_bytes(bytes, &mut all);
        bytes.copy_from_slice(&all[root * bytes.len()..][..bytes.len()]);
    }

    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]) {
        sends.iter().for_each(|(peer, bytes)| _ = self.to[*peer].send(bytes.to_vec()));
        for (peer, bytes) in receives {
            bytes.copy_from_slice(&self.from[*peer].recv().unwrap_or_else(|_| die()));
        }
    }
}

struct Job {
    folder: TempDir,
    topology: Topology,
    /// The size of the first rank's data. The other ranks have more.
    size: usize,
}

impl Job {
    fn new(nodes: &[usize], group_size: usize) -> Job {
        // In memory where that can be, since these tests sync tens of thousands of files.
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        Job { folder, topology: Topology { nodes: nodes.into(), group_size }, size: 9000 }
    }

    fn node(&self, node: usize) -> PathBuf {
        self.folder.path().join(format!("node{node}/job/local"))
    }

    fn places(&self, node: usize) -> StoreFolders {
        let [global, meta] = ["job/global", "job/meta"].map(|place| self.folder.path().join(place));
        StoreFolders { local: self.node(node), global, meta }
    }

    /// Runs `work` on each member of a new team. The result is `None` for a member that was killed.
    fn start<T: Send>(
        &self,
        size: usize,
        work: impl Fn(Box<dyn Team>) -> T + Sync,
    ) -> Vec<Option<T>> {
        let mut members: Vec<_> =
            (0..size).map(|rank| Threads { rank, to: Vec::new(), from: Vec::new() }).collect();
        for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
            let (sender, receiver) = channel();
            members[from].to.push(sender);
            members[to].from.push(receiver);
        }
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                members.into_iter().map(|member| scope.spawn(|| work(Box::new(member)))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().map_err(|why| assert!(why.is::<Killed>())).ok())
                .collect()
        })
    }

    fn run<T: Send>(&self, work: impl Fn(&mut Store) -> T + Sync) -> Vec<Option<T>> {
        self.start(self.topology.nodes.len(), |team| {
            let places = self.places(self.topology.nodes[team.rank()]);
            work(&mut Store::new(team, places, self.topology.clone()))
        })
    }

    /// A rank's data. Only its first page depends on the version.
    fn data(&self, rank: usize, version: i64) -> Vec<u8> {
        let byte = |at: usize| {
            (at.wrapping_mul(2654435761 + 2 * rank) >> 13) as u8
                ^ (if at < 99 { version as u8 } else { 0 })
        };
        (0..self.size + 1777 * rank).map(byte).collect()
    }

    /// Takes a checkpoint, which is differential if `level` is `None`.
    fn write(&self, store: &mut Store, version: i64, level: Option<Level>) -> Result<Manifest> {
        let data = self.data(store.team.rank(), version);
        let len = data.len() as u64;
        let mut draft = match level {
            Some(level) => store.begin(level, len),
            None => store.begin_differential(len),
        };
        let fetch = |at, part: &mut [u8]| {
            part.copy_from_slice(&data[at as usize..][..part.len()]);
            Ok::<_, Error>(())
        };
        draft.add(Variable { id: 5, name: None, len }, fetch)?;
        store.commit(draft, version, version.into())
    }

    fn save(&self, version: i64, level: Option<Level>) -> Manifest {
        let saved = self.run(|store| {
            store.recover(|_| {}).and_then(|_| self.write(store, version, level)).unwrap()
        });
        saved.into_iter().next().flatten().unwrap()
    }

    /// Recovers, checks every byte on all ranks, and returns the version that was restored.
    fn restart(&self) -> Result<i64> {
        let versions = self.run(|store| {
            let manifest = store.recover(|_| {})?.unwrap();
            let (image, mut data) = (store.open(&manifest)?, Vec::<u8>::new());
            image.read(5, |_, part| {
                data.extend(part);
                Ok::<_, Error>(())
            })?;
            assert!(
                data == self.data(store.team.rank(), manifest.id) && *image.state() == manifest.id
            );
            Ok(manifest.id)
        });
        assert!(versions.iter().all(|version| *version == versions[0]));
        versions[0].clone().unwrap()
    }

    fn conditions(&self) -> Vec<Condition> {
        inspect(&[self.folder.path().into()], true)
            .unwrap()
            .iter()
            .map(|found| found.condition)
            .collect()
    }

    fn files(&self) -> Vec<PathBuf> {
        let (mut open, mut files) = (vec![self.folder.path().to_owned()], Vec::new());
        while let Some(path) = open.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => open.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => files.push(path),
            }
        }
        files.sort();
        files
    }
}

/// Calls `failure` before each of this thread's changes to the disk, from change number `step` on.
fn fail_from_step(mut step: u32, failure: fn() -> std::io::Result<()>) {
    BEFORE_STEP.set(Box::new(move || {
        step.checked_sub(1).map(|left| step = left).map_or_else(failure, Ok)
    }));
}

fn every_kind() -> impl Iterator<Item = Option<Level>> {
    LEVELS.map(Some).into_iter().chain([None])
}

#[test]
fn a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new_at_its_level() {
    for (level, victim) in every_kind().flat_map(|level| (0..4).map(move |victim| (level, victim)))
    {
        let mut seen = Vec::new();
        for step in 0.. {
            let job = Job::new(&[0, 0, 1, 2], 3);
            job.save(1, level);
            let ends = job.run(|store| {
                store.recover(|_| {}).unwrap();
                if store.team.rank() == victim {
                    fail_from_step(step, || die());
                }
                job.write(store, 2, level).unwrap();
            });
            if level != Some(Level::Local) {
                fs::remove_dir_all(job.node(step as usize % 3)).unwrap();
            }
            seen.push(job.restart().unwrap());
            job.save(3, level);
            assert_eq!(job.conditions(), [Condition::Whole]);
            if ends[victim].is_some() {
                break;
            }
        }
        assert!(seen.len() > 6 && seen[0] == 1 && seen.ends_with(&[2]), "{level:?}: {seen:?}");
    }
}

#[test]
fn a_full_disk_fails_on_all_ranks_and_keeps_the_old_checkpoint() {
    for (level, victim) in every_kind().flat_map(|level| (0..3).map(move |victim| (level, victim)))
    {
        for step in 0.. {
            let job = Job::new(&[0, 1, 1], 2);
            job.save(1, level);
            let ends = job.run(|store| {
                store.recover(|_| {}).unwrap();
                if store.team.rank() == victim {
                    fail_from_step(step, || Err(std::io::Error::from_raw_os_error(libc::ENOSPC)));
                }
                job.write(store, 2, level).map(drop)
            });
            assert!(ends.iter().all(|end| *end == ends[0]));
            match ends[0].clone().unwrap() {
                Ok(()) => {
                    assert!(job.restart() == Ok(2) && step > 5);
                    break;
                }
                Err(error) => {
                    assert!(
                        error.0.contains("No space")
                            && job.conditions()[0] == Condition::Whole
                            && job.restart().is_ok(),
                        "{error}"
                    )
                }
            }
        }
    }
}

#[test]
fn any_half_of_a_group_may_go_and_no_more() {
    for count in 2..=7 {
        for lost in 1..1u32 << count {
            let job = Job::new(&(0..count).collect::<Vec<_>>(), count);
            job.save(1, Some(Level::Parity));
            (0..count)
                .filter(|node| lost >> node & 1 == 1)
                .for_each(|node| fs::remove_dir_all(job.node(node)).unwrap());
            let (before, files) = (job.conditions(), job.files());
            if lost.count_ones() as usize <= count / 2 {
                assert_eq!((before, job.restart()), (vec![Condition::Repairable], Ok(1)));
                assert_eq!(job.conditions(), [Condition::Whole]);
            } else {
                assert!(job.restart().unwrap_err().0.contains("level 3 can't rebuild"));
                assert_eq!((before, job.files()), (vec![Condition::Broken], files));
            }
        }
    }
}

#[test]
fn files_of_many_stripes_are_rebuilt() {
    for level in [Level::Partner, Level::Parity] {
        let job =
            Job { size: (9 << 20) + 3, folder: TempDir::new().unwrap(), ..Job::new(&[0, 1, 2], 3) };
        job.save(1, Some(level));
        fs::remove_dir_all(job.node(1)).unwrap();
        assert_eq!((job.restart(), job.conditions()), (Ok(1), vec![Condition::Whole]));
    }
}

#[test]
fn a_cut_file_or_a_flipped_bit_is_mended_or_named() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes[150] ^= 4,
        |bytes| *bytes.last_mut().unwrap() ^= 1,
    ];
    for (level, damage) in every_kind().flat_map(|level| damages.map(|damage| (level, damage))) {
        let job = Job::new(&[0, 0, 1, 1], 2);
        job.save(1, level);
        job.save(2, level);
        for path in job.files() {
            let good = fs::read(&path).unwrap();
            let mut bad = good.clone();
            damage(&mut bad);
            fs::write(&path, bad).unwrap();
            let (before, outcome) = (job.conditions(), job.restart());
            if matches!(level, Some(Level::Partner | Level::Parity)) || path.ends_with(MANIFEST) {
                assert_eq!((before, outcome), (vec![Condition::Repairable], Ok(2)));
                assert!(fs::read(&path).unwrap() == good);
            } else if let Err(error) = outcome {
                assert!(
                    error.0.contains(&format!("{} is damaged", path.display()))
                        && before == [Condition::Broken]
                );
            } else {
                // Only the pages that are still in use count in an earlier file.
                assert!(level.is_none() && path.parent().unwrap().ends_with("checkpoint-1"));
            }
            fs::write(&path, good).unwrap();
        }
    }
}

#[test]
fn higher_levels_stay_and_recovery_falls_back_to_them() {
    let job = Job::new(&[0, 1, 2, 3], 4);
    for (level, version) in LEVELS.into_iter().chain(LEVELS.into_iter().rev()).zip(1..) {
        job.save(version, Some(level));
    }
    assert_eq!((job.conditions().len(), job.restart()), (4, Ok(8)));
    for (nodes, version) in [(&[0][..], 7), (&[0, 1], 6), (&[0, 1, 2], 5)] {
        nodes.iter().for_each(|node| fs::remove_dir_all(job.node(*node)).unwrap());
        assert_eq!(job.restart(), Ok(version));
    }
}

#[test]
fn ranks_find_their_files_on_other_nodes() {
    for level in LEVELS {
        let mut job = Job::new(&[0, 0, 1, 1, 2, 2], 3);
        job.save(1, Some(level));
        job.topology.nodes = vec![2, 1, 0, 2, 1, 0];
        assert_eq!(job.restart(), Ok(1));
        job.topology.nodes.pop();
        assert!(job.restart().unwrap_err().0.contains("of 6 ranks, and there are 5"));
    }
}

#[test]
fn one_member_for_each_node_raises_the_ranks_checkpoint() {
    for level in &LEVELS[1..] {
        let job = Job::new(&[0, 0, 0, 1, 1, 2, 2, 2], 3);
        let manifest = job.save(1, Some(Level::Local));
        job.start(3, |team| {
            let places = job.places(team.rank());
            Store::of_nodes(team, places, job.topology.clone())
                .raise(manifest.clone(), *level)
                .unwrap()
        });
        fs::remove_dir_all(job.node(0)).unwrap();
        assert_eq!(job.restart(), Ok(1));
    }
}

#[test]
fn a_differential_checkpoint_writes_its_changes_and_its_chain_stays_short() {
    let job = Job { size: 100 * 4096, ..Job::new(&[0], 2) };
    let sizes: Vec<u64> = (1..100).map(|version| job.save(version, None).stored()).collect();
    assert!(sizes.iter().filter(|size| **size > 3 * 4096).count() == 1, "{sizes:?}");
    assert!(job.restart() == Ok(99) && job.files().len() < 8);
}

#[test]
fn a_damaged_differential_falls_back_to_the_newest_whole_layer() {
    let job = Job { size: 20 * 4096, ..Job::new(&[0, 1], 2) };
    job.run(|store| {
        store.keeps_layers = true;
        (1..=9).for_each(|version| drop(job.write(store, version, None).unwrap()));
    });
    assert_eq!(job.conditions(), [Condition::Whole; 3]);
    let path = Piece::Data(1).within(&manifest::folder(&job.places(0).global, 9));
    let mut bytes = fs::read(&path).unwrap();
    bytes[100] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_eq!(job.restart(), Ok(8));
    fs::remove_file(Piece::Data(0).within(&manifest::folder(&job.places(0).global, 8))).unwrap();
    assert_eq!(job.restart(), Ok(1));
}

#[test]
fn no_layer_is_built_on_a_damaged_base() {
    let job = Job { size: 20 * 4096, ..Job::new(&[0], 2) };
    job.run(|store| {
        job.write(store, 1, None).unwrap();
        assert_eq!(job.write(store, 2, None).unwrap().bases, [1]);
        let path = Piece::Data(0).within(&manifest::folder(&job.places(0).global, 1));
        let mut bytes = fs::read(&path).unwrap();
        bytes[50_000] ^= 1;
        fs::write(path, bytes).unwrap();
        assert!(job.write(store, 3, None).unwrap().bases.is_empty());
    });
    assert_eq!(job.restart(), Ok(3));
}
