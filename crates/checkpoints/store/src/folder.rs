//! A folder of checkpoints, which serves one run at a time.

use crate::manifest::number_of;
use crate::{Error, LOG, Result, Store, make_folder};
use std::fs;
use std::path::{Path, PathBuf};
use warpguard_input::{Claim, LOCK, claim};

/// A folder that stays locked for as long as this value lives.
pub struct Folder {
    pub path: PathBuf,
    _lock: Claim,
}

impl Folder {
    /// Creates and locks the folder. Returns `None` if another process has locked it.
    pub fn take(path: &Path) -> Result<Option<Folder>> {
        make_folder(path)?;
        let lock = claim(path).map_err(Error::io(path))?;
        Ok(lock.map(|_lock| Folder { path: path.to_owned(), _lock }))
    }

    /// Like [`take`](Self::take), but fails if another process has locked the folder.
    pub fn claim(path: &Path) -> Result<Folder> {
        Folder::take(path)?.ok_or_else(|| {
            Error(format!("another run is using {}; give each a folder of its own", path.display()))
        })
    }

    pub fn has_checkpoint(&self) -> Result<bool> {
        Store::alone(&self.path).has_any()
    }

    /// Whether a path in the folder is one of warpguard's, and not one of the program's.
    pub fn is_ours(folder: &Path, path: &Path) -> bool {
        let name = path.strip_prefix(folder).ok().and_then(|rest| rest.iter().next()?.to_str());
        name.is_some_and(|name| {
            name == LOCK || name.starts_with("warpguard-") || number_of(name).is_some()
        })
    }

    /// Unlocks the folder and removes its lock file. No process may lock the folder afterwards.
    pub fn give_up(self) {
        _ = fs::remove_file(self.path.join(LOCK));
    }

    /// Removes the checkpoints and the log after the program has succeeded, so that the next run
    /// starts afresh.
    pub fn clear(self) {
        Store::alone(&self.path).clear();
        _ = fs::remove_file(self.path.join(LOG));
    }
}
