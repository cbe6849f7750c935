//! Puts files back as they were before a run, and keeps what that takes from them.

use super::appended::{Found, Range, divide};
use super::format::{Before, Stored, copy_in};
use super::writer::{Change, Journal};
use super::{FOLDER, absent_is_fine, at, copy};
use crate::inherited;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use warpguard_files::have_same_content;

/// In the checkpoint's folder: the run's output, until a restart has made it again.
const SET_ASIDE: &str = "warpguard-set-aside";
/// The same, for what may be somebody else's. It is never removed.
const KEPT: &str = "warpguard-kept";

/// What to do about a file that the run has updated, and that somebody has changed since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfChanged {
    Refuse,
    Leave,
}

/// What undoing has taken away.
#[derive(Default)]
pub struct Undone {
    /// Each path, and where its file is now. `None` for one that didn't exist, or for a folder.
    files: Vec<(PathBuf, Option<PathBuf>)>,
    /// Each file, and one with the bytes that were taken out of it.
    cuts: Vec<(PathBuf, PathBuf)>,
    /// For the user.
    pub notes: Vec<String>,
}

/// One entry of one journal.
struct Step<'a> {
    journal: &'a Stored,
    number: usize,
    path: PathBuf,
    before: Before,
}

impl Step<'_> {
    fn copy(&self) -> PathBuf {
        copy_in(&self.journal.folder.join(FOLDER), self.number)
    }

    fn ranges(&self) -> Vec<Range> {
        let all = self.journal.ranges.iter().filter(|range| range.entry == self.number as u64);
        let mut ranges: Vec<Range> = all.copied().collect();
        ranges.last_mut().into_iter().for_each(|last| last.is_open |= self.journal.may_lag);
        ranges
    }
}

struct Undoing<'a> {
    folder: &'a Path,
    here: PathBuf,
    /// The files that were changed after the run, and not by it.
    changed: BTreeSet<PathBuf>,
    done: Undone,
}

/// Undoes the runs of all ranks together, the latest change first, and empties their journals. What it takes
/// away goes into the checkpoint's `folder`. It can be repeated if it is interrupted.
pub fn undo(journals: &[Stored], folder: &Path, if_changed: IfChanged) -> io::Result<Undone> {
    let here = std::env::current_dir()?;
    let mut steps = Vec::new();
    for journal in journals {
        let mut time = 0;
        for (number, entry) in journal.entries.iter().enumerate() {
            time = entry.time.max(time);
            steps.push((
                time,
                Step { journal, number, path: entry.path.path(&here), before: entry.before },
            ));
        }
    }
    steps.sort_by_key(|(time, _)| *time);
    let mut steps: Vec<Step> = steps.into_iter().rev().map(|(_, step)| step).collect();
    let end = journals.iter().map(|journal| journal.end).max();
    let is_changed = |step: &&Step| {
        let data =
            step.path.symlink_metadata().ok().filter(|data| data.is_file() && data.len() > 0);
        !matches!(step.before, Before::Shorter { .. })
            && data.and_then(|data| data.modified().ok()) > end
            && !have_same_content(&step.path, &step.copy()).unwrap_or(false)
    };
    let changed: BTreeSet<PathBuf> =
        steps.iter().filter(is_changed).map(|step| step.path.clone()).collect();
    let is_input = |step: &&Step| {
        matches!(step.before, Before::File { .. })
            && changed.contains(&step.path)
            && !inherited::has(&step.path)
    };
    match steps.iter().find(is_input) {
        Some(step) if if_changed == IfChanged::Refuse => return Err(changed_since(&step.path)),
        _ => steps.retain(|step| if_changed == IfChanged::Refuse || !changed.contains(&step.path)),
    }

    let mut undoing = Undoing { folder, here, changed, done: Undone::default() };
    let mut appended: BTreeMap<&Path, (Vec<Range>, bool)> = BTreeMap::new();
    for step in &steps {
        if let Before::Shorter { is_new } = step.before {
            let (ranges, was_absent) = appended.entry(&step.path).or_default();
            ranges.extend(step.ranges());
            *was_absent |= is_new;
        }
    }
    // A refusal comes before any change.
    let is_restored = |path: &Path| {
        steps.iter().any(|step| step.path == path && !matches!(step.before, Before::Shorter { .. }))
    };
    for (path, (ranges, _)) in appended.iter().filter(|_| if_changed == IfChanged::Refuse) {
        let Ok(file) = File::open(path) else { continue };
        if ranges.iter().any(|range| matches!(range.find_in(&file), Ok(Found::Edited)))
            && !is_restored(path)
        {
            return Err(changed_since(path));
        }
    }
    steps.iter().try_for_each(|step| undoing.restore(step).map_err(at(&step.path)))?;
    for (path, (ranges, was_absent)) in appended {
        undoing.cut(path, &ranges, was_absent).or_else(absent_is_fine).map_err(at(path))?;
    }
    for step in steps.iter().filter(|step| matches!(step.before, Before::Nothing)) {
        // It stays if it has files of others.
        _ = fs::remove_dir(&step.path);
    }
    journals
        .iter()
        .try_for_each(|journal| Journal::begin(&journal.folder, &journal.command)?.close())?;
    Ok(undoing.done)
}

fn changed_since(path: &Path) -> io::Error {
    io::Error::other(format!(
        "{} was changed after the run that wrote it, and a restart would overwrite that; move the file away",
        path.display()
    ))
}

fn append_parts(
    from: &mut File,
    parts: &[ops::Range<u64>],
    to: &mut impl io::Write,
) -> io::Result<()> {
    parts.iter().try_for_each(|part| {
        from.seek(SeekFrom::Start(part.start))?;
        io::copy(&mut from.take(part.end - part.start), to).map(drop)
    })
}

/// Gives a file the content of another, so that its other names and open descriptors see that too.
fn overwrite(path: &Path, source: &Path) -> io::Result<()> {
    let data = source.metadata()?;
    // Only its owner can change its mode and time.
    _ = fs::set_permissions(path, PermissionsExt::from_mode(data.mode() | 0o200));
    let (old_len, mut file) = (path.metadata()?.len(), File::create(path)?);
    io::copy(&mut File::open(source)?, &mut file)?;
    inherited::follow_end(path, old_len);
    _ = file.set_modified(data.modified()?).and(file.set_permissions(data.permissions()));
    file.sync_all()
}

impl Undoing<'_> {
    /// A free path for what is taken from `path`.
    fn place_for(&mut self, path: &Path, may_be_others: bool) -> io::Result<PathBuf> {
        let name = path.strip_prefix(&self.here).or(path.strip_prefix("/")).unwrap_or(path);
        let folder = self.folder.join(if may_be_others { KEPT } else { SET_ASIDE });
        let mut places = (1..).map(|number: u32| folder.join(number.to_string()).join(name));
        let is_free = |place: &PathBuf| {
            place
                .symlink_metadata()
                .is_err_and(|error| error.kind() != io::ErrorKind::NotADirectory)
        };
        let place = places.find(is_free).expect("some number is free");
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(place.parent().unwrap_or(&folder))?;
        if may_be_others {
            let (path, place) = (path.display(), place.display());
            self.done.notes.push(format!(
                "{path} may have had changes that are not the job's; they are kept in {place}"
            ));
        }
        Ok(place)
    }

    /// Keeps the file at `path`, and removes it unless it `stays`.
    fn set_aside(&mut self, path: &Path, data: &Metadata, stays: bool) -> io::Result<()> {
        if data.is_file() || data.is_symlink() {
            let may_be_others = self.changed.remove(path);
            let place = self.place_for(path, may_be_others)?;
            // Under another name, the same file may be about to be restored.
            if stays || data.nlink() > 1 || fs::rename(path, &place).is_err() {
                copy(path, &place)?;
            }
            self.done.files.push((path.to_owned(), Some(place)));
        }
        if stays { Ok(()) } else { fs::remove_file(path).or_else(absent_is_fine) }
    }

    fn restore(&mut self, step: &Step) -> io::Result<()> {
        let (path, kept) = (&*step.path, step.copy());
        let now = path.symlink_metadata().ok();
        match (step.before, &now) {
            (Before::Shorter { .. }, _) | (Before::Nothing, None) => return Ok(()),
            (Before::Nothing | Before::Folder { .. }, Some(now)) if now.is_dir() => return Ok(()),
            (Before::File { .. }, Some(now))
                if now.ino() == kept.symlink_metadata()?.ino() && now.nlink() > 1 =>
            {
                return Ok(());
            }
            (Before::File { inode, .. }, Some(now))
                if now.is_file() && now.ino() == inode && !kept.is_symlink() =>
            {
                if !have_same_content(path, &kept)? {
                    self.set_aside(path, now, true)?;
                    overwrite(path, &kept)?;
                }
                return Ok(());
            }
            (_, Some(now)) if now.is_dir() => fs::remove_dir(path)?,
            (_, Some(now)) => self.set_aside(path, now, false)?,
            // It was on another node.
            (_, None) if !path.parent().is_some_and(Path::is_dir) => return Ok(()),
            (_, None) => self.done.files.push((path.to_owned(), None)),
        }
        match step.before {
            Before::Folder { mode } => fs::DirBuilder::new().mode(mode).create(path),
            Before::File { .. } => fs::hard_link(&kept, path).or_else(|_| copy(&kept, path)),
            Before::Unread => File::create(path).map(drop),
            Before::Nothing | Before::Shorter { .. } => Ok(()),
        }
    }

    /// Takes the ranges out of a file, and moves up what others have written.
    fn cut(&mut self, path: &Path, ranges: &[Range], was_absent: bool) -> io::Result<()> {
        let mut file = File::options().read(true).append(true).open(path)?;
        let (len, mut cuts, mut unsure, mut is_replaced) =
            (file.metadata()?.len(), Vec::new(), u64::MAX, false);
        for range in ranges {
            match range.find_in(&file)? {
                Found::Nothing => {}
                Found::Other | Found::Edited => is_replaced = true,
                Found::Exactly(bytes) => cuts.push(bytes),
                Found::AtLeast(bytes) => {
                    unsure = unsure.min(bytes.end);
                    cuts.push(bytes.start..len);
                }
            }
        }
        if is_replaced {
            self.done.notes.push(format!(
                "{} no longer has what the job wrote where it wrote it, so that is written again",
                path.display()
            ));
        }
        if unsure < len {
            let mut kept = File::create(self.place_for(path, true)?)?;
            append_parts(&mut file, std::slice::from_ref(&(unsure..len)), &mut kept)?;
        }
        let [go, stay] = divide(cuts, len);
        if let Some(first) = go.first() {
            let (place, mut others) = (self.place_for(path, false)?, Vec::new());
            append_parts(&mut file, &go, &mut File::create(&place)?)?;
            append_parts(&mut file, &stay, &mut others)?;
            // Another job may have added to the file meanwhile.
            file.seek(SeekFrom::Start(len)).and_then(|_| file.read_to_end(&mut others))?;
            file.set_len(first.start)?;
            io::Write::write_all(&mut file, &others).and_then(|()| file.sync_data())?;
            inherited::follow_end(path, len);
            self.done.cuts.push((path.to_owned(), place));
        }
        if was_absent && !inherited::has(path) && file.metadata()?.len() == 0 {
            self.done.cuts.extend(go.is_empty().then(|| (path.to_owned(), "/dev/null".into())));
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

impl Undone {
    /// Where what was taken away is, if there is any.
    pub fn place(folder: &Path) -> Option<PathBuf> {
        Some(folder.join(SET_ASIDE)).filter(|place| place.exists())
    }

    /// A restart has made the output again.
    pub fn forget(folder: &Path) {
        _ = fs::remove_dir_all(folder.join(SET_ASIDE));
    }

    /// Brings back what was taken away, as changes in `journal`. The files must be as undoing left them.
    pub fn put_back(self, journal: &mut Journal) -> io::Result<()> {
        for (path, place) in self.cuts {
            append_again(journal, &path, &place).map_err(at(&path))?;
        }
        for (path, place) in self.files.into_iter().rev() {
            replace_again(journal, &path, place.as_deref()).map_err(at(&path))?;
        }
        Ok(())
    }
}

fn make_parents(journal: &mut Journal, path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|parent| !parent.exists()) else { return Ok(()) };
    make_parents(journal, parent)?;
    journal.save(parent, Change::Overwrite).and_then(|()| fs::create_dir(parent))
}

fn append_again(journal: &mut Journal, path: &Path, bytes: &Path) -> io::Result<()> {
    if !path.exists() {
        make_parents(journal, path).and_then(|()| journal.begin_append(path, None))?;
    }
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let start = file.metadata()?.len();
    journal.begin_append(path, Some(start))?;
    let len = io::copy(&mut File::open(bytes)?, &mut file)?;
    inherited::follow_end(path, start);
    journal.end_append(path, &file, start..start + len)
}

fn replace_again(journal: &mut Journal, path: &Path, place: Option<&Path>) -> io::Result<()> {
    let is_file = |path: &Path| path.symlink_metadata().is_ok_and(|data| data.is_file());
    if let Some(place) = place.filter(|place| is_file(place) && is_file(path)) {
        return journal.save(path, Change::Update).and_then(|()| overwrite(path, place));
    }
    make_parents(journal, path).and_then(|()| journal.save(path, Change::Move))?;
    // A folder that has files of others stays.
    _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
    place.map_or(Ok(()), |place| fs::rename(place, path).or_else(|_| copy(place, path)))
}
