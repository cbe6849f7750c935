//! Notes what a program changes in its real files, before it does, so that the changes can be undone.
//!
//! A restarted program repeats its host code from the beginning. So that it finds and leaves its files as
//! an unbroken run does, they are first put back as they were when the job began.
//!
//! For a file that is only appended to, the journal has the ranges that the program wrote, and undoing
//! removes those alone: a log may have other writers. Any other file is copied before its first change.
//! One that is only moved or removed is kept by a hard link, where the file system allows.

mod appended;
mod cut;
mod follow;
mod format;
mod launcher;
mod other_writers;
mod put_back;
mod undo;
mod writer;

pub use follow::{Unjournaled, follow};
pub use format::Stored;
pub use undo::{IfChanged, Undone, undo};
pub use writer::Journal;

use std::io;
use std::path::Path;

/// The journal's folder, inside the checkpoint's.
const FOLDER: &str = "warpguard-files";

/// Adds the file's name to an error.
fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// Deletes the journal in `folder`, if there is one. The changes that it lists are not undone.
pub fn discard(folder: &Path) -> io::Result<()> {
    let journal = folder.join(FOLDER);
    let removed = std::fs::remove_file(journal.join(format::ENTRIES));
    match removed.or_else(absent_is_fine).and_then(|()| std::fs::remove_dir_all(&journal)) {
        Err(error) => absent_is_fine(error).map_err(at(&journal)),
        Ok(()) => Ok(()),
    }
}

fn absent_is_fine(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

/// Copies a file or a symbolic link to a path that is free.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_symlink() {
        return std::os::unix::fs::symlink(from.read_link()?, to);
    }
    std::fs::copy(from, to)?;
    let copy = std::fs::File::open(to)?;
    copy.set_modified(from.metadata()?.modified()?).and_then(|()| copy.sync_all())
}
