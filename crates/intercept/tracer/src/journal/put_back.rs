//! Restores the output that undoing has set aside, for a restart that ends before it has written
//! that output again.

use super::undo::{SET_ASIDE, Undone, overwrite};
use super::writer::{Change, Journal};
use super::{at, copy};
use crate::inherited;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

impl Undone {
    /// The folder with the output that was set aside, if there is any.
    pub fn place(folder: &Path) -> Option<PathBuf> {
        Some(folder.join(SET_ASIDE)).filter(|place| place.exists())
    }

    /// Deletes the output that was set aside, once a restart has written it again.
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

/// Appends the content of the file `bytes` to `path`.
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

/// Puts the file that was set aside at `place` back at `path`. Without a `place`, removes `path`.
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
