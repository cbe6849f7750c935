//! Puts files back as they were before a run, and sets aside the output that this removes.

use super::appended::Range;
use super::cut::Appended;
use super::format::{Attributes, Before, Entry, Stored, copy_in};
use super::other_writers::open_alone;
use super::writer::Journal;
use super::{FOLDER, absent_is_fine, at, copy, launcher};
use crate::inherited;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use warpguard_input::have_same_content;

/// The folder, inside the checkpoint's, that holds the run's output until a restart has written it
/// again.
pub(super) const SET_ASIDE: &str = "warpguard-set-aside";
/// The folder for removed data that may be somebody else's. It is never deleted.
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
    pub(super) files: Vec<(PathBuf, Option<PathBuf>)>,
    /// Each file, and one with the bytes that were taken out of it.
    pub(super) cuts: Vec<(PathBuf, PathBuf)>,
    /// Messages for the user.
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
    /// The path of the file that the journal has saved for this entry.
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

/// The state of one call of [`undo`].
pub(super) struct Undoing<'a> {
    folder: &'a Path,
    working_folder: PathBuf,
    /// The files that were changed after the run, and not by it.
    changed: BTreeSet<PathBuf>,
    pub(super) done: Undone,
}

/// The entries of all journals, with the latest change first. A file that took the earlier run's
/// output, and doesn't take this run's, is left out.
fn steps_of<'a>(journals: &'a [Stored], working_folder: &Path) -> Vec<Step<'a>> {
    let outputs: Vec<PathBuf> =
        inherited::outputs().map(|(_, path)| path).chain(launcher::appended_outputs()).collect();
    let is_former_output =
        |entry: &Entry| entry.is_stream && !outputs.contains(&entry.path.path(working_folder));
    // We can't see where the output of other ranks goes, and take it to have moved if ours has.
    let has_moved =
        journals.iter().take(1).flat_map(|journal| &journal.entries).any(is_former_output);
    let mut steps = Vec::new();
    for journal in journals {
        let mut time = 0;
        for (number, entry) in journal.entries.iter().enumerate() {
            time = entry.time.max(time);
            if !(has_moved && is_former_output(entry)) {
                steps.push((
                    time,
                    Step {
                        journal,
                        number,
                        path: entry.path.path(working_folder),
                        before: entry.before,
                    },
                ));
            }
        }
    }
    steps.sort_by_key(|(time, _)| *time);
    steps.into_iter().rev().map(|(_, step)| step).collect()
}

/// Undoes the runs of all ranks together, this rank's being the first, and empties their journals. What it takes
/// away goes into the checkpoint's `folder`. It can be repeated if it is interrupted.
pub fn undo(journals: &[Stored], folder: &Path, if_changed: IfChanged) -> io::Result<Undone> {
    let working_folder = std::env::current_dir()?;
    let mut steps = steps_of(journals, &working_folder);
    let end = journals.iter().map(|journal| journal.end).max();
    let is_changed = |step: &&Step| {
        let data =
            step.path.symlink_metadata().ok().filter(|data| data.is_file() && data.len() > 0);
        step.before.is_whole()
            && data.and_then(|data| data.modified().ok()) > end
            && !have_same_content(&step.path, &step.copy()).unwrap_or(false)
    };
    let changed: BTreeSet<PathBuf> =
        steps.iter().filter(is_changed).map(|step| step.path.clone()).collect();
    let is_input = |step: &&Step| {
        matches!(step.before, Before::File { .. })
            && changed.contains(&step.path)
            && !inherited::is_output(&step.path)
    };
    match steps.iter().find(is_input) {
        Some(step) if if_changed == IfChanged::Refuse => return Err(changed_since(&step.path)),
        _ => steps.retain(|step| if_changed == IfChanged::Refuse || !changed.contains(&step.path)),
    }

    let mut undoing = Undoing { folder, working_folder, changed, done: Undone::default() };
    let mut appended: BTreeMap<&Path, Appended> = BTreeMap::new();
    for step in &steps {
        if let Before::Shorter { is_new, is_shared } = step.before {
            let all = appended.entry(&step.path).or_default();
            all.ranges.push(step.ranges());
            (all.is_new, all.is_shared) = (all.is_new || is_new, all.is_shared || is_shared);
        }
    }
    // A refusal comes before any change.
    let is_restored =
        |path: &Path| steps.iter().any(|step| step.path == path && step.before.is_whole());
    for (path, all) in appended.iter().filter(|(path, _)| !is_restored(path)) {
        let Ok(file) = File::open(path) else { continue };
        if if_changed == IfChanged::Refuse && all.locate(&file).map_err(at(path))?.is_edited {
            return Err(changed_since(path));
        }
        drop(file);
        match open_alone(path) {
            // The job may have made the file read-only, which is undone below.
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                return Err(at(path)(error));
            }
            _ => {}
        }
    }
    steps.iter().try_for_each(|step| undoing.restore(step).map_err(at(&step.path)))?;
    for (path, all) in &appended {
        undoing.cut(path, all).or_else(absent_is_fine).map_err(at(path))?;
    }
    for step in &steps {
        if let Before::Attributes(attributes) = step.before {
            // Only its owner can change a file's mode and time.
            _ = restore_attributes(&step.path, attributes);
        }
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

/// Restores a file's mode and time. A file that others have added to keeps its new time, since it
/// really is newer.
fn restore_attributes(path: &Path, attributes: Attributes) -> io::Result<()> {
    let Attributes { mode, modified, len } = attributes;
    if path.symlink_metadata()?.is_symlink() {
        return Ok(());
    }
    fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
    let file = File::open(path)?;
    if file.metadata()?.len() == len { file.set_modified(modified) } else { Ok(()) }
}

/// Gives a file the content of another, so that its other names and open descriptors see that too.
pub(super) fn overwrite(path: &Path, source: &Path) -> io::Result<()> {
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
    /// Chooses a free path at which to set aside what is removed from `path`. If that may be
    /// somebody else's, the path is in [`KEPT`] and the user is told.
    pub(super) fn place_for(&mut self, path: &Path, may_be_others: bool) -> io::Result<PathBuf> {
        let name =
            path.strip_prefix(&self.working_folder).or(path.strip_prefix("/")).unwrap_or(path);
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

    /// Sets aside the file at `path`. With `stays` it is copied, and otherwise it is removed.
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

    /// Gives one path its earlier state, except for appended bytes, which are cut later.
    fn restore(&mut self, step: &Step) -> io::Result<()> {
        let (path, kept) = (&*step.path, step.copy());
        let now = path.symlink_metadata().ok();
        match (step.before, &now) {
            (Before::Shorter { .. }, _) | (Before::Nothing, None) => return Ok(()),
            (Before::Attributes(attributes), _) => {
                return Ok(_ = restore_attributes(path, attributes));
            }
            (Before::Nothing | Before::Folder { .. }, Some(now)) if now.is_dir() => return Ok(()),
            (Before::File { .. }, Some(now))
                if now.ino() == kept.symlink_metadata()?.ino() && now.nlink() > 1 =>
            {
                return Ok(());
            }
            // The file that takes this run's output must stay the one that we have open.
            (Before::File { inode, .. }, Some(now))
                if now.is_file()
                    && (now.ino() == inode || inherited::is_output(path))
                    && !kept.is_symlink() =>
            {
                if have_same_content(path, &kept)? {
                    return Ok(_ = restore_attributes(path, Attributes::of(&kept.metadata()?)?));
                }
                return self.set_aside(path, now, true).and_then(|()| overwrite(path, &kept));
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
            Before::Unread(attributes) => {
                File::create(path)?.set_len(attributes.len)?;
                restore_attributes(path, attributes)
            }
            Before::Nothing | Before::Shorter { .. } | Before::Attributes(_) => Ok(()),
        }
    }
}
