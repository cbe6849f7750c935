//! The descriptors beyond the standard three that our caller has left open, as a shell does for `3>log`.
//!
//! Each isolated run must find them as the observed run did.

use crate::{Error, Result};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

enum Kind {
    FileToWrite,
    FileToRead {
        offset: u64,
    },
    /// A pipe that had data or a writer when we started.
    PipeToRead,
}

/// The inherited descriptors, as they were before the first run.
static INHERITED: LazyLock<Vec<(RawFd, Kind)>> = LazyLock::new(|| {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    open.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|descriptor| *descriptor > libc::STDERR_FILENO)
        .filter_map(|descriptor| Some((descriptor, kind_of(descriptor)?)))
        .collect()
});

fn link(descriptor: RawFd) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// `None` for a descriptor that a program doesn't inherit, or that needs no special handling.
fn kind_of(descriptor: RawFd) -> Option<Kind> {
    // SAFETY: these calls only ask about a descriptor.
    let (survives_exec, reads_only, offset) = unsafe {
        (
            libc::fcntl(descriptor, libc::F_GETFD) == 0,
            libc::fcntl(descriptor, libc::F_GETFL) & libc::O_ACCMODE == libc::O_RDONLY,
            libc::lseek(descriptor, 0, libc::SEEK_CUR) as u64,
        )
    };
    let file_type = link(descriptor).metadata().ok().filter(|_| survives_exec)?.file_type();
    match (file_type.is_file(), reads_only) {
        (true, false) => Some(Kind::FileToWrite),
        (true, true) => Some(Kind::FileToRead { offset }),
        (false, true) if file_type.is_fifo() && events(descriptor) != libc::POLLHUP => {
            Some(Kind::PipeToRead)
        }
        (false, _) => None,
    }
}

/// The events that `poll` reports for a descriptor now.
fn events(descriptor: RawFd) -> libc::c_short {
    let mut request = libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 };
    // SAFETY: `poll` writes only to the one entry, and doesn't wait.
    unsafe { libc::poll(&mut request, 1, 0) };
    request.revents
}

pub(crate) fn files_to_read() -> impl Iterator<Item = PathBuf> {
    let files = INHERITED.iter().filter(|(_, kind)| matches!(kind, Kind::FileToRead { .. }));
    files.filter_map(|(descriptor, _)| link(*descriptor).canonicalize().ok())
}

/// Each descriptor for writing, with the file in `folder` that an isolated run writes in its place.
pub(crate) fn private_files(folder: &Path) -> impl Iterator<Item = (RawFd, PathBuf)> {
    let files = INHERITED.iter().filter(|(_, kind)| matches!(kind, Kind::FileToWrite));
    files.map(|(descriptor, _)| (*descriptor, private_file(folder, *descriptor)))
}

fn private_file(folder: &Path, descriptor: RawFd) -> PathBuf {
    folder.join(format!("descriptor-{descriptor}"))
}

/// Gives `command` descriptors that it shares with no other run.
pub(crate) fn replace(command: &mut Command, folder: &Path) -> Result<()> {
    for &(descriptor, ref kind) in INHERITED.iter() {
        let file = match *kind {
            Kind::FileToWrite => {
                let mut options = File::options();
                options.read(true).append(true).create(true).open(private_file(folder, descriptor))
            }
            Kind::FileToRead { offset } => File::open(link(descriptor))
                .and_then(|mut file| file.seek(SeekFrom::Start(offset)).map(|_| file)),
            Kind::PipeToRead if events(descriptor) & libc::POLLHUP != 0 => {
                return Err(Error::UsedPipe(descriptor));
            }
            // The pipe still has a writer, as that of make's job server does, so the runs can share
            // it.
            Kind::PipeToRead => continue,
        };
        let file = file.map_err(Error::Folder)?;
        // SAFETY: `dup2` is allowed between `fork` and `exec`.
        unsafe { command.pre_exec(move || Ok(_ = libc::dup2(file.as_raw_fd(), descriptor))) };
    }
    Ok(())
}

/// The descriptors that we were given for writing, the standard ones included, with their paths.
pub(crate) fn outputs() -> impl Iterator<Item = (RawFd, PathBuf)> {
    let files = INHERITED.iter().filter(|(_, kind)| matches!(kind, Kind::FileToWrite));
    let all =
        files.map(|(descriptor, _)| *descriptor).chain([libc::STDOUT_FILENO, libc::STDERR_FILENO]);
    all.filter_map(|descriptor| Some((descriptor, link(descriptor).read_link().ok()?)))
}

/// Whether we were given this file open for writing.
pub(crate) fn is_output(path: &Path) -> bool {
    outputs().any(|(_, file)| file == path)
}

/// Moves our descriptors that were at the end of `path` to its new end, after its length has
/// changed from `old_len`.
pub(crate) fn follow_end(path: &Path, old_len: u64) {
    for (descriptor, _) in outputs().filter(|(_, file)| file == path) {
        // SAFETY: these calls take and give only numbers.
        unsafe {
            if libc::lseek(descriptor, 0, libc::SEEK_CUR) as u64 == old_len {
                libc::lseek(descriptor, 0, libc::SEEK_END);
            }
        }
    }
}
