//! Every change that the store makes to a disk. A file appears under its final name only when it is
//! complete.

use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use twox_hash::XxHash3_64;

const BUFFER: usize = 256 << 10;
/// After each this many bytes, the disk is told to start writing them while the next are produced.
const WRITEBACK_STEP: u64 = 8 << 20;
/// How far back an uncached file looks for pages that the disk has finished. On a slow disk, looking
/// at all of them each time would take quadratic time.
const EVICTION_WINDOW: u64 = 8 * WRITEBACK_STEP;

/// A file's length and its XXH3-64.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub len: u64,
    pub hash: u64,
}

#[cfg(test)]
thread_local! {
    /// A hook that runs before each change to the disk. Tests use it to fail the change, or to kill
    /// the thread before it.
    pub static BEFORE_STEP: std::cell::RefCell<Box<dyn FnMut() -> io::Result<()>>> =
        std::cell::RefCell::new(Box::new(|| Ok(())));
}

/// Makes one change to the disk, at which tests can inject a failure.
fn step<T>(path: &Path, change: impl FnOnce() -> io::Result<T>) -> Result<T> {
    #[cfg(test)]
    BEFORE_STEP.with_borrow_mut(|hook| hook()).map_err(Error::io(path))?;
    change().map_err(Error::io(path))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn sync_folder(folder: &Path) -> Result<()> {
    step(folder, || match File::open(folder)?.sync_all() {
        // Some network file systems refuse to sync a folder, since they make names durable anyway.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        other => other,
    })
}

/// Creates a folder and its missing parents, and syncs each of them.
pub fn make_folder(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    } else if folder.is_file() {
        return Err(Error(format!("{} is a file; name a folder", folder.display())));
    }
    make_folder(parent(folder))?;
    step(folder, || fs::create_dir_all(folder))?;
    sync_folder(parent(folder))
}

/// A file that is being written, under a temporary name. After a failure it ignores further writes,
/// and [`finish`](Self::finish) returns the error. A rank can then stay in step with the others.
pub struct NewFile {
    path: PathBuf,
    part: PathBuf,
    out: Result<BufWriter<File>>,
    hasher: XxHash3_64,
    len: u64,
    is_cached: bool,
}

impl NewFile {
    /// Nodes may share a folder, so the temporary name includes `writer`, the number of the member
    /// that writes.
    pub fn create(path: &Path, writer: usize) -> NewFile {
        let part = path.with_added_extension(format!("{writer}.part"));
        let file = make_folder(parent(path)).and_then(|()| step(path, || File::create(&part)));
        let out = file.map(|file| BufWriter::with_capacity(BUFFER, file));
        let hasher = XxHash3_64::new();
        NewFile { path: path.to_owned(), part, out, hasher, len: 0, is_cached: true }
    }

    /// Marks a file that only a recovery reads. Its pages leave the page cache once they are on the
    /// disk, so the same few serve the whole file, and the system need not find fresh memory for
    /// it.
    pub fn uncached(self) -> NewFile {
        NewFile { is_cached: false, ..self }
    }

    pub fn position(&self) -> u64 {
        self.len
    }

    /// Makes [`finish`](Self::finish) return `error`, unless there was an earlier one.
    pub fn fail(&mut self, error: Error) {
        if self.out.is_ok() {
            self.out = Err(error);
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        let Ok(out) = &mut self.out else { return };
        self.hasher.write(bytes);
        let (before, file) =
            (self.len / WRITEBACK_STEP * WRITEBACK_STEP, out.get_ref().as_raw_fd());
        self.len += bytes.len() as u64;
        match step(&self.path, || out.write_all(bytes)) {
            Err(error) => self.fail(error),
            // SAFETY: they only start the writing of an open file, and drop pages that are written.
            // An error shows when the file is synced.
            Ok(()) if self.len >= before + WRITEBACK_STEP => unsafe {
                libc::sync_file_range(file, before as _, 0, libc::SYNC_FILE_RANGE_WRITE);
                if !self.is_cached && before > 0 {
                    let len = before.min(EVICTION_WINDOW);
                    let (start, advice) = (before - len, libc::POSIX_FADV_DONTNEED);
                    libc::posix_fadvise(file, start as _, len as _, advice);
                }
            },
            Ok(()) => {}
        }
    }

    /// Syncs the file and then renames it, so it can safely replace an existing file. Fails if its
    /// checksum is not the `expected` one.
    pub fn finish(self, expected: Option<Checksum>) -> Result<Checksum> {
        let (sum, closed) = self.close(expected, File::sync_all)?;
        sync_folder(parent(&closed.path)).map(|()| sum)
    }

    /// Renames the file without syncing it, which is safe only for a name that is new. Other work
    /// can then go on while the disk catches up.
    pub fn finish_unsynced(self) -> Result<(Checksum, Unsynced)> {
        self.close(None, |_| Ok(()))
    }

    fn close(
        self,
        expected: Option<Checksum>,
        sync: fn(&File) -> io::Result<()>,
    ) -> Result<(Checksum, Unsynced)> {
        let NewFile { path, part, out, hasher, len, .. } = self;
        let sum = Checksum { len, hash: hasher.finish() };
        let closed = out.and_then(|mut out| {
            if expected.is_some_and(|expected| expected != sum) {
                return Err(Error(format!(
                    "{}: its source doesn't match its checksum",
                    path.display()
                )));
            }
            step(&path, || out.flush().and_then(|()| sync(out.get_ref())))?;
            step(&path, || fs::rename(&part, &path))?;
            Ok((sum, Unsynced { file: out.into_parts().0, path }))
        });
        closed.inspect_err(|_| _ = fs::remove_file(&part))
    }
}

/// A file that has its final name, but may not be on the disk yet.
#[must_use]
pub struct Unsynced {
    file: File,
    path: PathBuf,
}

impl Unsynced {
    pub fn sync(self) -> Result<()> {
        step(&self.path, || self.file.sync_all()).and_then(|()| sync_folder(parent(&self.path)))
    }
}

/// Durably replaces a file's contents and keeps its permissions. After a failure or a crash, the
/// file is either as it was or complete.
pub fn replace(path: &Path, bytes: &[u8], writer: usize) -> Result<()> {
    let mut file = NewFile::create(path, writer);
    if let Ok(old) = path.metadata() {
        _ = fs::set_permissions(&file.part, old.permissions());
    }
    file.write(bytes);
    file.finish(None).map(drop)
}

/// A file to read from, which is padded with zeros beyond its end. After a failure, reads do
/// nothing, and [`finish`](Self::finish) returns the error.
pub struct SourceFile {
    path: PathBuf,
    file: Result<File>,
    len: u64,
}

impl SourceFile {
    pub fn open(path: &Path, len: u64) -> SourceFile {
        SourceFile { path: path.to_owned(), file: File::open(path).map_err(Error::io(path)), len }
    }

    pub fn read(&mut self, at: u64, bytes: &mut [u8]) {
        let (inside, beyond) =
            bytes.split_at_mut(self.len.saturating_sub(at).min(bytes.len() as u64) as usize);
        beyond.fill(0);
        if let Ok(Err(error)) = self.file.as_ref().map(|file| file.read_exact_at(inside, at)) {
            self.file = Err(Error::io(&self.path)(error));
        }
    }

    pub fn finish(self) -> Result<()> {
        self.file.map(drop)
    }
}

/// The checksum of a file's first `len` bytes, or of all of a shorter file.
fn sum_of_start(path: &Path, len: u64) -> Result<Checksum> {
    let mut file = File::open(path).map_err(Error::io(path))?.take(len);
    let (mut hasher, mut buffer, mut len) = (XxHash3_64::new(), vec![0; BUFFER], 0);
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(Checksum { len, hash: hasher.finish() }),
            Ok(read) => (_, len) = (hasher.write(&buffer[..read]), len + read as u64),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::io(path)(error)),
        }
    }
}

/// Fails unless the file has this checksum.
pub fn check(path: &Path, sum: Checksum) -> Result<()> {
    check_start(path, u64::MAX, sum)
}

/// Fails unless the file's first `len` bytes have this checksum.
pub fn check_start(path: &Path, len: u64, sum: Checksum) -> Result<()> {
    if sum_of_start(path, len)? == sum { Ok(()) } else { Err(Error::damaged(path)) }
}

/// Removes a file or an empty folder. A failure is ignored, since the next checkpoint tries again.
pub fn remove(path: &Path) {
    _ = step(path, || if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) });
}

/// The names in a folder, except those that aren't UTF-8. A missing folder counts as empty.
pub fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.and_then(|entries| entries.collect::<io::Result<Vec<_>>>()),
    };
    let entries = entries.map_err(Error::io(folder))?.into_iter();
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_uncached_file_keeps_all_its_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let (path, words) = (folder.path().join("file"), 0..3 * WRITEBACK_STEP / 8);
        let bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        let mut file = NewFile::create(&path, 0).uncached();
        // No part ends on a page's border.
        bytes.chunks(100_003).for_each(|part| file.write(part));
        check(&path, file.finish(None).unwrap()).unwrap();
        assert!(fs::read(&path).unwrap() == bytes);
    }
}
