//! Runs a program on its real files, and tells the journal of each change that its system calls are about to make.

use super::at;
use super::format::HEARTBEAT;
use super::writer::{Change, Journal};
use crate::calls::{Call, PathArg, Purpose, WritePosition};
use crate::resolve::{self, Real, open_flags, socket_name};
use crate::tracee::{Registers, Tracee};
use crate::tracer::{Handler, Root, trace};
use crate::{Error, Result};
use std::ffi::c_int;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};

/// Returns true for the files that the journal leaves out: their changes are not the program's own,
/// or are not to be undone.
pub type Unjournaled<'a> = &'a (dyn Fn(&Path) -> bool + Sync);

/// Runs `command` and journals its changes, until it has ended or `must_end` returns true. In the
/// second case the command is killed, and the result is `None`.
///
/// `takes_signal` is offered each signal that an outside process sends to the program. If it
/// returns true, the program doesn't get the signal.
pub fn follow(
    command: &mut Command,
    journal: &mut Journal,
    unjournaled: Unjournaled,
    takes_signal: &(dyn Fn(c_int) -> bool + Sync),
    must_end: impl FnMut(Root) -> bool,
) -> Result<Option<ExitStatus>> {
    let (heartbeat, (running, ended)) =
        (journal.heartbeat().map_err(Error::Folder)?, mpsc::channel::<()>());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                _ = heartbeat.beat();
            }
        });
        let termination =
            trace(command, &mut JournalHandler { journal, unjournaled, takes_signal }, must_end);
        drop(running);
        termination.map(|termination| termination.status)
    })
}

/// Tells the journal of each call before it runs.
struct JournalHandler<'a> {
    journal: &'a mut Journal,
    unjournaled: Unjournaled<'a>,
    takes_signal: &'a (dyn Fn(c_int) -> bool + Sync),
}

/// A write at the end of a file.
struct Append {
    path: PathBuf,
    /// The file, open for reading.
    file: File,
    descriptor: c_int,
    /// The file's length before the write.
    start: u64,
}

impl JournalHandler<'_> {
    fn is_journaled(&self, path: &Path) -> bool {
        let is_system = ["/dev", "/proc", "/sys"].iter().any(|folder| path.starts_with(folder));
        (!is_system || path.starts_with("/dev/shm")) && !(self.unjournaled)(path)
    }

    fn open(&mut self, path: &Path, flags: c_int) -> io::Result<()> {
        let (has, access) = (|flag| flags & flag != 0, flags & libc::O_ACCMODE);
        match path.symlink_metadata() {
            Err(_) if !has(libc::O_CREAT) => Ok(()),
            Err(_) if has(libc::O_APPEND) => self.journal.begin_append(path, None),
            Err(_) => self.journal.save(path, Change::Overwrite),
            Ok(data) if !data.is_file() || has(libc::O_EXCL) && has(libc::O_CREAT) => Ok(()),
            Ok(data) if has(libc::O_TRUNC) && data.len() > 0 => {
                self.journal.save(path, Change::Overwrite)
            }
            Ok(_) if has(libc::O_TRUNC) => self.journal.save_attributes(path),
            // Such a file may be written asynchronously, which we don't see.
            Ok(_) if has(libc::O_DIRECT) && access != libc::O_RDONLY => {
                self.journal.save(path, Change::Update)
            }
            Ok(data) if access != libc::O_WRONLY => {
                self.journal.note_read(&data);
                Ok(())
            }
            Ok(_) => Ok(()),
        }
    }

    /// The file that is about to be written through a descriptor, with the descriptor's position and flags.
    /// `None` if the journal needs to know nothing more of it.
    fn written(
        &mut self,
        tracee: Tracee,
        descriptor: c_int,
    ) -> io::Result<Option<(PathBuf, Metadata, u64, c_int)>> {
        let link = tracee.proc().join(format!("fd/{descriptor}"));
        let Some(data) = link.metadata().ok().filter(Metadata::is_file) else { return Ok(None) };
        self.journal.unshare(&data)?;
        let is_named =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|named| named.ino() == data.ino());
        let path = link
            .read_link()
            .ok()
            .filter(|path| !self.journal.is_saved(path) && self.is_journaled(path));
        let found = path
            .filter(is_named)
            .and_then(|path| Some((path, tracee.position_and_flags(descriptor)?)));
        let found = found.filter(|(_, (_, flags))| flags & libc::O_ACCMODE != libc::O_RDONLY);
        Ok(found.map(|(path, (position, flags))| (path, data, position, flags)))
    }

    /// Handles a write: an append is returned, to be completed when the call has run, and before
    /// any other write the file is saved. `fourth` is the call's fourth argument.
    fn write(
        &mut self,
        tracee: Tracee,
        descriptor: c_int,
        place: WritePosition,
        fourth: u64,
    ) -> io::Result<Option<Append>> {
        let Some((path, data, position, flags)) = self.written(tracee, descriptor)? else {
            return Ok(None);
        };
        let offset = match place {
            WritePosition::Anywhere | WritePosition::Nowhere => None,
            WritePosition::PositionOrPointer if fourth != 0 => None,
            _ if flags & libc::O_APPEND != 0 => Some(data.len()),
            WritePosition::Offset if fourth != u64::MAX => None,
            _ => Some(position),
        };
        if offset != Some(data.len()) {
            return self.journal.save(&path, Change::Update).map(|()| None);
        }
        let file = File::open(&path).map_err(at(&path))?;
        self.journal.begin_append(&path, Some(data.len()))?;
        Ok(Some(Append { path, file, descriptor, start: data.len() }))
    }

    /// Saves what the call is about to change. Returns `Some` if the call appends to a file.
    fn before(
        &mut self,
        tracee: Tracee,
        call: Call,
        registers: Registers,
    ) -> io::Result<Option<Append>> {
        let resolve = |arg: PathArg| Some(arg.resolve(&Real, tracee, registers).ok()??.path);
        let find = |arg| resolve(arg).filter(|path| self.is_journaled(path));
        let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
        let save = |journal: &mut Journal, path: Option<PathBuf>, change| {
            path.map_or(Ok(()), |path| journal.save(&path, change))
        };
        match call {
            Call::Open(arg, flags) => {
                let flags = open_flags(flags, registers);
                find(arg.opened_with(flags)).map_or(Ok(()), |path| self.open(&path, flags))?
            }
            Call::Create(arg) => {
                let path = find(arg).filter(|path| !exists(path));
                save(self.journal, path, Change::Overwrite)?
            }
            Call::Bind => {
                let name = socket_name(tracee, registers).unwrap_or_default();
                let found = name.and_then(|name| {
                    resolve::resolve(&Real, tracee, libc::AT_FDCWD, &name, false).ok()
                });
                let path = found
                    .map(|found| found.path)
                    .filter(|path| self.is_journaled(path) && !exists(path));
                save(self.journal, path, Change::Overwrite)?
            }
            Call::SetAttributes(_) | Call::SetOpenFileAttributes => {
                let named = if let Call::SetAttributes(arg) = call { resolve(arg) } else { None };
                let path = named.or_else(|| tracee.path_of(registers.int(0)).ok());
                let path = path.filter(|path| path.is_absolute() && self.is_journaled(path));
                path.map_or(Ok(()), |path| self.journal.save_attributes(&path))?
            }
            Call::Truncate(arg) => {
                let path = find(arg).filter(exists);
                save(self.journal, path, Change::Update)?
            }
            Call::Unlink(arg) | Call::RemoveFolder(arg) | Call::UnlinkAt(arg) => {
                let path = find(arg).filter(exists);
                save(self.journal, path, Change::Remove)?
            }
            Call::Rename(from, to) | Call::Link(from, to) => match (find(from), find(to)) {
                (Some(from), Some(to)) if exists(&from) && !to.starts_with(&from) => {
                    self.journal.save_moved(&from, &to)?;
                    // The call may exchange the two.
                    if exists(&to) && to.is_dir() && !from.starts_with(&to) {
                        self.journal.save_moved(&to, &from)?;
                    }
                }
                (Some(_), Some(_)) => {}
                (from, to) => {
                    save(self.journal, from.filter(exists), Change::Move)?;
                    save(self.journal, to, Change::Remove)?
                }
            },
            Call::Write(index, place) => {
                return self.write(tracee, registers.int(index), place, registers.argument(3));
            }
            Call::Resize => {
                let written = self.written(tracee, registers.int(0))?;
                // Fortran sets the length that a file has already when it closes it.
                let path = written.filter(|(_, data, ..)| data.len() != registers.argument(1));
                save(self.journal, path.map(|(path, ..)| path), Change::Update)?
            }
            Call::MapShared if registers.int(2) & libc::PROT_WRITE != 0 => {
                let path = self.written(tracee, registers.int(4))?.map(|(path, ..)| path);
                // Files in `/dev/shm` that are mapped are shared memory, and not output.
                save(
                    self.journal,
                    path.filter(|path| !path.starts_with("/dev/shm")),
                    Change::Update,
                )?
            }
            _ => {}
        }
        Ok(None)
    }
}

impl Handler for JournalHandler<'_> {
    const PURPOSE: Purpose = Purpose::Journal;
    const ONE_CALL_AT_A_TIME: bool = true;
    type Pending = Append;

    fn enter(
        &mut self,
        tracee: Tracee,
        call: Call,
        registers: Registers,
    ) -> Result<Option<Append>> {
        match call {
            Call::Unsupported(what) => Err(Error::Unsupported(what)),
            _ => self.before(tracee, call, registers).map_err(Error::Folder),
        }
    }

    fn leave(&mut self, tracee: Tracee, append: Append, registers: Registers) -> Result<()> {
        let Append { path, file, descriptor, start } = append;
        let len = registers.result().max(0) as u64;
        let is_alone = file.metadata().is_ok_and(|data| data.len() == start + len);
        // Another process has written too, and may even share the descriptor's position.
        let by_content = || {
            let (written, mut added) =
                (tracee.read(registers.argument(1), len as usize).ok()?, Vec::new());
            (&file)
                .seek(SeekFrom::Start(start))
                .and_then(|_| (&file).read_to_end(&mut added))
                .ok()?;
            memchr::memmem::find(&added, &written).map(|offset| start + offset as u64 + len)
        };
        let by_position = || tracee.position_and_flags(descriptor).map(|(position, _)| position);
        let end = (!is_alone).then(|| by_content().or_else(by_position)).flatten();
        let end = end.filter(|end| *end >= start + len).unwrap_or(start + len);
        self.journal.end_append(&path, &file, end - len..end).map_err(Error::Folder)
    }

    fn executed(&mut self, _: Tracee) {}

    fn takes_signal(&mut self, signal: c_int) -> bool {
        (self.takes_signal)(signal)
    }
}
