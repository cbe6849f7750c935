//! Drafts and scratch folders, which the next command removes if theirs was killed.

use crate::process_tag::{self, Maker};
use std::collections::BTreeSet;
use std::fs::{self, DirEntry};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tempfile::{Builder, NamedTempFile, TempDir};
use warpguard_error::SCRATCH;

const DRAFT: &str = ".warpguard-";
/// A draft from another machine counts as abandoned when nothing was written to it for this long.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// A command may write thousands of files to a folder, and looks through it only once.
fn clear_abandoned(folder: &Path, kind: &'static str) {
    static CLEARED: Mutex<BTreeSet<(PathBuf, &str)>> = Mutex::new(BTreeSet::new());
    if !CLEARED.lock().unwrap_or_else(PoisonError::into_inner).insert((folder.into(), kind)) {
        return;
    }
    let age = |entry: &DirEntry| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match process_tag::maker(&entry.file_name().to_string_lossy(), kind) {
            Some(Maker::Ended) if kind == SCRATCH => _ = fs::remove_dir_all(entry.path()),
            Some(Maker::Ended) => _ = fs::remove_file(entry.path()),
            Some(Maker::Unknown) if kind == DRAFT && age(&entry) > Some(ABANDONED) => {
                _ = fs::remove_file(entry.path())
            }
            _ => {}
        }
    }
}

/// An empty file that can be renamed to `path`. An error doesn't have the draft's name.
pub fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    clear_abandoned(&folder, DRAFT);
    let (prefix, permissions) = (process_tag::prefix(DRAFT), PermissionsExt::from_mode(0o666));
    let draft = Builder::new().prefix(&prefix).permissions(permissions).tempfile_in(folder);
    draft.map_err(|error| error.kind().into())
}

/// A new folder that only this user can read.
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
