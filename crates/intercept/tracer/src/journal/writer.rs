//! Writes the journal. Each method must be called before the change that it records.

use super::appended::Range;
use super::format::{
    self, ALIVE, Attributes, Before, CLOSED, ENTRIES, Entry, Header, Name, RANGES, copy_in,
};
use super::{FOLDER, at, copy, launcher};
use crate::inherited;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

/// A file up to this size is always copied before it is overwritten or removed. A larger one is
/// copied only if the program has opened it for reading.
const ALWAYS_COPIED: u64 = 64 << 20;

/// How long a launcher may take to forward the program's last output.
const FORWARDING_DELAY: Duration = Duration::from_millis(100);

/// A file by its device and inode.
type FileId = (u64, u64);

fn id(data: &Metadata) -> FileId {
    (data.dev(), data.ino())
}

/// What is about to happen to a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    /// Some of its bytes change.
    Update,
    /// It is made, or all its bytes are dropped.
    Overwrite,
    /// It is removed, or another file takes its name.
    Remove,
    /// Its file gets another name.
    Move,
}

/// What the journal has of one path.
enum State {
    /// All of its earlier state is in the journal.
    Saved,
    /// It has only been appended to. `range` is the latest range, and `slot` its index in
    /// [`RANGES`].
    Appended { range: Range, slot: u64 },
}

/// The journal of a run that is in progress.
pub struct Journal {
    folder: PathBuf,
    /// The working folder, to which stored paths are relative.
    working_folder: PathBuf,
    entries: File,
    ranges: File,
    /// The number of entries so far.
    count: usize,
    /// The number of ranges so far.
    slots: u64,
    paths: HashMap<PathBuf, State>,
    /// The paths whose attributes are in the journal.
    attributed: HashSet<PathBuf>,
    /// The files that are kept by a hard link, and so must be copied before they are written.
    linked: HashMap<FileId, Vec<PathBuf>>,
    /// The files larger than [`ALWAYS_COPIED`] that the program has opened for reading.
    read: HashSet<FileId>,
    /// The files to which a launcher appends the program's output, and their lengths at the start.
    launchers_output: Vec<(PathBuf, u64)>,
}

/// Shows that the run is alive, and syncs the entries that were written without a sync. It holds
/// the files [`ALIVE`], [`ENTRIES`] and [`RANGES`].
pub(super) struct Heartbeat([File; 3]);

impl Heartbeat {
    pub fn beat(&self) -> io::Result<()> {
        self.0[0].write_all_at(b"alive", 0)?;
        self.0.iter().try_for_each(File::sync_all)
    }
}

impl Journal {
    /// Starts an empty journal in the checkpoint's `folder`, in place of any that is there.
    pub fn begin(folder: &Path, command: &[String]) -> io::Result<Journal> {
        let journal = folder.join(FOLDER);
        let create = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&journal)?;
            for name in [ALIVE, RANGES] {
                File::options().append(true).create(true).open(journal.join(name))?;
            }
            // The old entries are replaced by a rename, since a missing journal would look like
            // damage.
            let draft = journal.join("draft");
            let mut entries = File::create(&draft)?;
            let header =
                Header { version: format::VERSION, command: command.into(), boot: format::boot() };
            entries.write_all(&format::line(&header)).and_then(|()| entries.sync_data())?;
            fs::rename(draft, journal.join(ENTRIES))?;
            [&journal, folder].iter().try_for_each(sync_folder)?;
            for old in fs::read_dir(&journal)?
                .flatten()
                .filter(|old| old.file_name().as_bytes().starts_with(b"copy-"))
            {
                fs::remove_file(old.path())?;
            }
            File::create(journal.join(RANGES)).map(|ranges| (entries, ranges))
        };
        let (entries, ranges) = create().map_err(at(&journal))?;
        let inherited = fs::read_dir("/proc/self/fd")?.flatten();
        let read = inherited.filter_map(|link| Some(id(&link.path().metadata().ok()?))).collect();
        let (working_folder, (count, slots, paths, attributed, linked, launchers_output)) =
            (std::env::current_dir()?, Default::default());
        Ok(Journal {
            folder: journal,
            working_folder,
            entries,
            ranges,
            count,
            slots,
            paths,
            attributed,
            linked,
            read,
            launchers_output,
        })
    }

    pub(super) fn heartbeat(&self) -> io::Result<Heartbeat> {
        let alive = File::create(self.folder.join(ALIVE))?;
        Ok(Heartbeat([alive, self.entries.try_clone()?, self.ranges.try_clone()?]))
    }

    /// Counts what `mpirun` appends to its standard output and error, from now on, as the program's
    /// output.
    pub fn follow_launcher(&mut self) -> io::Result<()> {
        launcher::appended_outputs().into_iter().try_for_each(|path| {
            let len = path.metadata()?.len();
            self.launchers_output.push((path.clone(), len));
            self.begin_append(&path, Some(len))
        })
    }

    /// Marks the journal as complete, once the program has ended.
    pub fn close(mut self) -> io::Result<()> {
        for (path, start) in std::mem::take(&mut self.launchers_output) {
            std::thread::sleep(FORWARDING_DELAY);
            let Ok(file) = File::open(&path) else { continue };
            self.end_append(&path, &file, start..file.metadata()?.len())?;
        }
        let closed = self.heartbeat().and_then(|Heartbeat([mut alive, entries, ranges])| {
            entries.sync_data().and_then(|()| ranges.sync_data())?;
            alive.write_all(CLOSED.as_bytes()).and_then(|()| alive.sync_all())
        });
        closed.map_err(at(&self.folder))
    }

    fn add(&mut self, path: &Path, before: Before) -> io::Result<()> {
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let is_stream =
            inherited::is_output(path) || matches!(before, Before::Shorter { is_shared: true, .. });
        let entry = Entry { time, path: Name::of(path, &self.working_folder), before, is_stream };
        self.entries.write_all(&format::line(&entry)).map_err(at(&self.folder))?;
        self.count += 1;
        // A new file that the journal misses is overwritten by the restart all the same.
        if matches!(before, Before::Nothing) { Ok(()) } else { self.entries.sync_data() }
    }

    pub(super) fn note_read(&mut self, data: &Metadata) {
        self.read.extend((data.len() > ALWAYS_COPIED).then(|| id(data)));
    }

    pub(super) fn is_saved(&self, path: &Path) -> bool {
        matches!(self.paths.get(path), Some(State::Saved))
    }

    /// Replaces the journal's hard links to a file by copies, since the file is about to be written
    /// under some name.
    pub(super) fn unshare(&mut self, data: &Metadata) -> io::Result<()> {
        for link in self.linked.remove(&id(data)).into_iter().flatten() {
            let draft = self.folder.join("draft");
            copy(&link, &draft).and_then(|()| fs::rename(&draft, &link)).map_err(at(&link))?;
            sync_folder(&self.folder)?;
        }
        Ok(())
    }

    /// Saves what is at `path`, unless its earlier state is saved already.
    pub(super) fn save(&mut self, path: &Path, change: Change) -> io::Result<()> {
        let data = path.symlink_metadata().ok();
        let is_written = matches!(change, Change::Update | Change::Overwrite);
        data.as_ref().filter(|_| is_written).map_or(Ok(()), |data| self.unshare(data))?;
        if self.is_saved(path) {
            return Ok(());
        }
        let linked = data.as_ref().filter(|data| is_written && data.is_file() && data.nlink() > 1);
        let other_names = linked.map(|data| self.other_names(data)).unwrap_or_default();
        let before = match data {
            None => Before::Nothing,
            Some(data) if data.is_dir() => Before::Folder { mode: data.mode() },
            Some(data) if !data.is_file() && !data.is_symlink() => return Ok(()),
            Some(data) => self.keep(path, &data, change).map_err(|error| {
                let (path, folder) = (path.display(), self.folder.display());
                io::Error::new(error.kind(), format!("{path} can't be copied to {folder}: {error}"))
            })?,
        };
        self.add(path, before)?;
        self.paths.insert(path.to_owned(), State::Saved);
        other_names.iter().try_for_each(|name| self.save(name, Change::Update))
    }

    /// The other paths under which the program has appended to this file.
    fn other_names(&self, data: &Metadata) -> Vec<PathBuf> {
        let is_same =
            |path: &Path| path.symlink_metadata().is_ok_and(|other| id(&other) == id(data));
        let appended =
            self.paths.iter().filter(|(_, state)| matches!(state, State::Appended { .. }));
        appended.map(|(path, _)| path).filter(|path| is_same(path)).cloned().collect()
    }

    /// Saves the mode and time of `path`, which are about to change. Programs such as `make` depend
    /// on them.
    pub(super) fn save_attributes(&mut self, path: &Path) -> io::Result<()> {
        let Ok(data) = path.symlink_metadata() else { return Ok(()) };
        self.unshare(&data)?;
        let is_ordinary = data.is_file() || data.is_dir();
        if !is_ordinary || self.is_saved(path) || !self.attributed.insert(path.to_owned()) {
            return Ok(());
        }
        self.add(path, Before::Attributes(Attributes::of(&data)?))
    }

    /// Keeps a file's content in the journal's folder, by a hard link or a copy, unless it is large
    /// and unread. Returns what its entry is to say.
    fn keep(&mut self, path: &Path, data: &Metadata, change: Change) -> io::Result<Before> {
        let (kept, inode) = (copy_in(&self.folder, self.count), data.ino());
        let is_dropped = matches!(change, Change::Overwrite | Change::Remove);
        let hash = if matches!(change, Change::Remove | Change::Move)
            && fs::hard_link(path, &kept).is_ok()
        {
            self.linked.entry(id(data)).or_default().push(kept);
            None
        } else if is_dropped && data.len() > ALWAYS_COPIED && !self.read.contains(&id(data)) {
            return Attributes::of(data).map(Before::Unread);
        } else {
            copy(path, &kept)?;
            data.is_file().then(|| format::hash_of(&kept)).transpose()?
        };
        sync_folder(&self.folder).map(|()| Before::File { inode, hash })
    }

    /// Saves all that is at `from` and `to`, before `from` is renamed or linked to `to`.
    pub(super) fn save_moved(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.save(to, Change::Remove)?;
        if from.symlink_metadata().is_ok_and(|data| data.is_dir()) {
            for entry in fs::read_dir(from).map_err(at(from))? {
                let name = entry.map_err(at(from))?.file_name();
                self.save_moved(&from.join(&name), &to.join(&name))?;
            }
        }
        self.save(from, Change::Move)
    }

    fn store(&mut self, path: &Path, range: Range, slot: u64) -> io::Result<()> {
        self.slots = self.slots.max(slot + 1);
        self.paths.insert(path.to_owned(), State::Appended { range, slot });
        let offset = slot * Range::SIZE as u64;
        self.ranges.write_all_at(&range.to_bytes(), offset).map_err(at(&self.folder))
    }

    /// Notes that bytes are about to be appended to a file of length `len`. `None` means that the
    /// file doesn't exist yet.
    pub(super) fn begin_append(&mut self, path: &Path, len: Option<u64>) -> io::Result<()> {
        let start = len.unwrap_or(0);
        let (range, slot, is_first) = match self.paths.get(path) {
            Some(State::Saved) => return Ok(()),
            Some(&State::Appended { range, slot }) if range.end == start => (range, slot, false),
            Some(State::Appended { range, .. }) => {
                (Range::at(range.entry as usize, start), self.slots, false)
            }
            None => {
                self.save_attributes(path)?;
                self.add(
                    path,
                    Before::Shorter {
                        is_new: len.is_none(),
                        is_shared: self.launchers_output.iter().any(|(file, _)| file == path),
                    },
                )?;
                (Range::at(self.count - 1, start), self.slots, true)
            }
        };
        let mut range = range;
        range.is_open = len.is_some();
        self.store(path, range, slot)?;
        if is_first { self.ranges.sync_data() } else { Ok(()) }
    }

    /// Notes that an append has added the bytes `added`, which `file` can read. They may start
    /// later than expected, if another writer came first.
    pub(super) fn end_append(
        &mut self,
        path: &Path,
        file: &File,
        added: std::ops::Range<u64>,
    ) -> io::Result<()> {
        let Some(&State::Appended { mut range, mut slot }) = self.paths.get(path) else {
            return Ok(());
        };
        range.is_open = false;
        if !added.is_empty() && added.start != range.end {
            self.store(path, range, slot)?;
            (range, slot) = (Range::at(range.entry as usize, added.start), self.slots);
        }
        // Another program may have emptied the file meanwhile, as one does to rotate a log.
        if !added.is_empty() && range.extend(file, added.end).is_err() {
            range = Range::at(range.entry as usize, added.end);
        }
        self.store(path, range, slot)
    }
}

fn sync_folder(folder: impl AsRef<Path>) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some file systems can't sync a folder.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        other => other,
    }
}
