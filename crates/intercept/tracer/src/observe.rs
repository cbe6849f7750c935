//! Notes which files a program uses, and lets it change the real ones.

use crate::calls::{Call, PathArg, Purpose};
use crate::resolve::{Real, open_flags};
use crate::tracee::{Registers, Tracee};
use crate::tracer::{Handler, time_limit, trace};
use crate::{Result, inherited};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

/// The files that a run has used and that still exist, by paths without links. `/proc` and `/sys`
/// are left out.
#[derive(Debug, Clone, Default)]
pub struct Accesses {
    /// Programs, scripts and their interpreters.
    pub executed: BTreeSet<PathBuf>,
    /// The regular files that it opened for reading.
    pub read: BTreeSet<PathBuf>,
    /// The files and links that it made or changed, and the folders that it made.
    pub written: BTreeSet<PathBuf>,
    /// Of `written`, those whose earlier content it had opened for reading, such as saved settings.
    pub updated: BTreeSet<PathBuf>,
    pub read_standard_input: bool,
}

/// Runs `command` to its end, and returns its exit status and the files that it used.
pub fn observe(command: &mut Command) -> Result<(Option<ExitStatus>, Accesses)> {
    let mut observer = Observer::default();
    observer.accesses.read.extend(inherited::files_to_read());
    let status = trace(command, &mut observer, time_limit(Duration::MAX))?.status;
    let Observer { mut accesses, before } = observer;
    let is_written = |path: &Path, before: &Option<Stamp>| match (stamp(path), before) {
        (Some(now), Some(before)) if path.is_dir() => now.inode != before.inode,
        (now, before) => now.is_some() && now != *before,
    };
    let written = before.into_iter().filter(|(path, before)| is_written(path, before));
    accesses.written.extend(written.map(|(path, _)| path));
    accesses.written.retain(|path| stamp(path).is_some());
    accesses.updated.retain(|path| accesses.written.contains(path));
    accesses.read.retain(|path| path.is_file());
    accesses.executed.retain(|path| path.is_file());
    Ok((status, accesses))
}

/// What changes when a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    len: u64,
    modified: (i64, i64),
}

/// The path's current stamp. `None` unless it is a file, a link or a folder.
fn stamp(path: &Path) -> Option<Stamp> {
    let data = path.symlink_metadata().ok()?;
    let modified = (data.mtime(), data.mtime_nsec());
    (data.is_file() || data.is_dir() || data.is_symlink()).then(|| Stamp {
        inode: data.ino(),
        len: data.len(),
        modified,
    })
}

#[derive(Default)]
struct Observer {
    accesses: Accesses,
    /// The paths that may have changed, as they were before.
    before: BTreeMap<PathBuf, Option<Stamp>>,
}

impl Observer {
    /// Whether the path is a file that still has its content from before the run.
    fn has_earlier_content(&self, path: &Path) -> bool {
        path.is_file()
            && !self.accesses.written.contains(path)
            && self.before.get(path).is_none_or(|before| *before == stamp(path))
    }

    /// Notes the state of a path that the program may be about to change, unless that is known
    /// already.
    fn note_before_change(&mut self, path: Option<PathBuf>) {
        if let Some(path) = path {
            self.before.entry(path).or_insert_with_key(|path| stamp(path));
        }
    }
}

impl Handler for Observer {
    const PURPOSE: Purpose = Purpose::Observe;
    type Pending = ();

    fn enter(&mut self, tracee: Tracee, call: Call, registers: Registers) -> Result<Option<()>> {
        let resolve = |arg: PathArg| Some(arg.resolve(&Real, tracee, registers).ok()??.path);
        let is_a_file = |path: &PathBuf| !path.starts_with("/proc") && !path.starts_with("/sys");
        let find = |arg| resolve(arg).filter(is_a_file);
        match call {
            Call::Execute(arg) => self.accesses.executed.extend(find(arg)),
            Call::Open(arg, flags) => {
                let flags = open_flags(flags, registers);
                let (path, access) = (resolve(arg.opened_with(flags)), flags & libc::O_ACCMODE);
                // That is where `/dev/stdin` leads if it is a pipe.
                self.accesses.read_standard_input |= path == Some(tracee.proc().join("fd/0"));
                let path = path.filter(is_a_file);
                if access != libc::O_WRONLY && flags & libc::O_PATH == 0 {
                    self.accesses.read.extend(path.clone());
                    if flags & libc::O_TRUNC == 0 {
                        let earlier = path.clone().filter(|path| self.has_earlier_content(path));
                        self.accesses.updated.extend(earlier);
                    }
                }
                // A coarse clock may give a file that is rewritten the time that it had.
                if flags & libc::O_TRUNC != 0 {
                    self.accesses.written.extend(path.clone().filter(|path| path.is_file()));
                }
                if access != libc::O_RDONLY || flags & libc::O_CREAT != 0 {
                    self.note_before_change(path);
                }
            }
            Call::Create(arg)
            | Call::SetAttributes(arg)
            | Call::Truncate(arg)
            | Call::Unlink(arg)
            | Call::RemoveFolder(arg)
            | Call::UnlinkAt(arg)
            | Call::Rename(_, arg)
            | Call::Link(_, arg) => self.note_before_change(find(arg)),
            Call::ReadInput => self.accesses.read_standard_input = true,
            _ => {}
        }
        Ok(None)
    }

    fn executed(&mut self, tracee: Tracee) {
        self.accesses.executed.extend(tracee.proc().join("exe").read_link().ok());
    }
}
