//! Atomic writes and scratch folders.
//!
//! A draft is a temporary file that is renamed to its target once it is complete. The names of
//! drafts and scratch folders identify the process that made them, so a later command can remove
//! those that a killed process has left behind.

use crate::process_tag::{self, Creator};
use std::collections::BTreeSet;
use std::fs::{self, DirEntry};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tempfile::{Builder, NamedTempFile, TempDir, TempPath};
use warpguard_error::SCRATCH;

/// How the names of drafts start.
const DRAFT: &str = ".warpguard-";
/// A draft from another machine counts as abandoned when nothing was written to it for this long.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// Removes the drafts or scratch folders of processes that have ended. A command may write
/// thousands of files to a folder, so each folder is searched only once.
fn clear_abandoned(folder: &Path, kind: &'static str) {
    static CLEARED: Mutex<BTreeSet<(PathBuf, &str)>> = Mutex::new(BTreeSet::new());
    if !CLEARED.lock().unwrap_or_else(PoisonError::into_inner).insert((folder.into(), kind)) {
        return;
    }
    let age = |entry: &DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match process_tag::creator(&entry.file_name().to_string_lossy(), kind) {
            Some(Creator::Ended) if kind == SCRATCH => _ = fs::remove_dir_all(entry.path()),
            Some(Creator::Ended) => _ = fs::remove_file(entry.path()),
            Some(Creator::Unknown) if kind == DRAFT && age(&entry) > Some(ABANDONED) => {
                _ = fs::remove_file(entry.path())
            }
            _ => {}
        }
    }
}

/// Creates an empty file beside `path`, which can be renamed to it. Errors leave out the draft's
/// name, which means nothing to the user.
fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    clear_abandoned(&folder, DRAFT);
    let (prefix, permissions) = (process_tag::prefix(DRAFT), PermissionsExt::from_mode(0o666));
    let draft = Builder::new().prefix(&prefix).permissions(permissions).tempfile_in(folder);
    draft.map_err(|error| error.kind().into())
}

/// A file that is being written, and replaces its target when it is [committed](Self::commit).
/// If it is dropped before that, it is removed and the target stays as it was.
pub struct Draft {
    path: TempPath,
    target: PathBuf,
}

impl Draft {
    /// Creates an empty draft of `target`, and returns it with its open file.
    pub fn create(target: &Path) -> io::Result<(Draft, fs::File)> {
        let (file, path) = draft_for(target)?.into_parts();
        Ok((Draft { path, target: target.to_owned() }, file))
    }

    /// Where the draft is until it is committed.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Renames the draft to its target. Buffered writers must have been flushed.
    pub fn commit(self) -> io::Result<()> {
        self.path.persist(self.target).map_err(|failure| failure.error)
    }
}

/// Creates or replaces the file at `path`. `write` gets the path of an empty draft to fill.
///
/// Readers see either the old file or the complete new one, even if `write` fails or several
/// commands write at once. Nothing is synced, so this doesn't protect against a power failure.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let (draft, _) = Draft::create(path)?;
    write(draft.path())?;
    draft.commit()
}

/// Creates a folder inside `folder` that only this user can read.
pub fn scratch_in(folder: &Path) -> io::Result<TempDir> {
    clear_abandoned(folder, SCRATCH);
    let (prefix, permissions) = (process_tag::prefix(SCRATCH), PermissionsExt::from_mode(0o700));
    Builder::new().prefix(&prefix).permissions(permissions).tempdir_in(folder)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::SystemTime;

    #[test]
    fn a_file_is_replaced_only_by_a_complete_write() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        write_atomically(&path, |draft| fs::write(draft, "old")).unwrap();

        let fail_midway = |draft: &Path| fs::write(draft, "ne").and(Err(io::Error::other("full")));
        assert_eq!(write_atomically(&path, fail_midway).unwrap_err().to_string(), "full");
        assert_eq!(fs::read(&path).unwrap(), b"old");

        write_atomically(&path, |draft| fs::write(draft, "new")).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "a draft was left behind");
    }

    #[test]
    fn only_what_nobody_is_writing_is_cleared() {
        let folder = tempfile::tempdir().unwrap();
        let make = |name: String, age| {
            let file = fs::File::create(folder.path().join(&name)).unwrap();
            file.set_modified(SystemTime::now() - age).map(|()| folder.path().join(name)).unwrap()
        };
        let (old, remote) = (2 * ABANDONED, format!("{DRAFT}0123456789ab-7-7-"));
        let kept = [
            make(process_tag::prefix(DRAFT) + "ours", old),
            make(remote.clone() + "fresh", Duration::ZERO),
            make(format!("{DRAFT}notes-1-2-3"), old),
        ];
        let scratch = folder.path().join(process_tag::prefix_of_ended(SCRATCH));
        fs::create_dir_all(scratch.join("inner")).unwrap();
        let ended = make(process_tag::prefix_of_ended(DRAFT), Duration::ZERO);
        let cleared = [ended, make(remote + "old", old), scratch];
        draft_for(&folder.path().join("out")).unwrap();
        scratch_in(folder.path()).unwrap();
        assert!(kept.iter().all(|path| path.exists()) && !cleared.iter().any(|path| path.exists()));
    }
}
