//! Runs programs in a private view of the file system, so that they change no real file.

use crate::calls::{Call, Purpose};
use crate::listing::{Batch, Listings};
use crate::redirect::{Action, Argument, Redirect};
use crate::resolve::resolve;
use crate::tracee::{Registers, Tracee};
use crate::tracer::{Handler, Termination, time_limit, trace};
use crate::view::{Change, RedirectError, Shared, View};
use crate::{Error, Result, inherited};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

/// The limits at which a run is killed.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub time: Duration,
    /// The most bytes that the program may write.
    pub written: u64,
}

impl Limits {
    pub const NONE: Limits = Limits { time: Duration::MAX, written: u64::MAX };
}

/// The result of one isolated run.
#[derive(Debug, Clone)]
pub struct Run {
    /// The exit status. `None` if the run was killed at a limit.
    pub status: Option<ExitStatus>,
    /// Whether one of its processes died of a signal that is sent by others, such as `SIGKILL`.
    pub was_killed: bool,
    /// The bytes that the program wrote.
    pub written: u64,
    /// The real paths that it tried to read or execute.
    pub read: BTreeSet<PathBuf>,
}

/// A private view of the file system. Each run in it sees the changes of the runs before.
pub struct FileIsolation(View);

impl FileIsolation {
    /// Keeps the private files in `folder/files`. Programs may write anywhere else in `folder`, and
    /// don't see the files in `hidden`, whose paths must have no links.
    pub fn new(folder: &Path, shared: Shared, hidden: &BTreeSet<PathBuf>) -> Result<FileIsolation> {
        View::new(folder, shared, hidden).map(FileIsolation).map_err(Error::Folder)
    }

    /// Runs `command` in this view. It gets a process group of its own, so the terminal's signals
    /// don't reach it. Its standard streams must not write to a real file.
    pub fn run(&mut self, command: &mut Command, limits: Limits) -> Result<Run> {
        inherited::replace(command, &self.0.folder)?;
        let (listings, read) = Default::default();
        let mut handler = Redirector { view: &mut self.0, listings, read, written: 0, limits };
        let Termination { status, was_killed } =
            trace(command.process_group(0), &mut handler, time_limit(limits.time))?;
        Ok(Run { status, was_killed, written: handler.written, read: handler.read })
    }

    /// The changes that the runs have made, by paths without links. An inherited descriptor is
    /// listed as `/dev/fd/N`.
    pub fn changes(&self) -> Result<BTreeMap<PathBuf, Change>> {
        let mut changes = self.0.changes().map_err(Error::Folder)?;
        for (descriptor, file) in inherited::private_files(&self.0.folder) {
            if file.metadata().is_ok_and(|data| data.len() > 0) {
                changes.insert(format!("/dev/fd/{descriptor}").into(), Change::Written(file));
            }
        }
        Ok(changes)
    }

    /// Where a path leads for a run in our working folder. Its last part need not exist.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let (us, name) = (Tracee(std::process::id() as i32), path.as_os_str().as_bytes());
        resolve(&self.0, us, libc::AT_FDCWD, name, true).map(|found| found.path)
    }
}

/// Carries out what [`Redirect`] decides for each call of one run.
struct Redirector<'a> {
    view: &'a mut View,
    listings: Listings,
    read: BTreeSet<PathBuf>,
    written: u64,
    limits: Limits,
}

/// A call that needs more work once the kernel has run it.
enum Pending {
    /// Its arguments were replaced. These are the program's, which must be restored.
    Rewritten([u64; 6]),
    Write(c_int),
    List(Batch),
}

/// The value that a system call returns for this error.
fn as_result(error: &io::Error) -> i64 {
    -i64::from(error.raw_os_error().unwrap_or(libc::EIO))
}

/// Replaces a call's arguments. New paths are stored on the free part of the thread's stack.
fn rewrite(tracee: Tracee, mut registers: Registers, arguments: Vec<Argument>) -> io::Result<()> {
    let mut top = registers.free_stack();
    for argument in arguments {
        match argument {
            Argument::Number(index, value) => *registers.argument_mut(index) = value,
            Argument::Bytes(index, mut bytes) => {
                bytes.resize(bytes.len().next_multiple_of(8), 0);
                top = (top - bytes.len() as u64) & !7;
                tracee.write(top, &bytes)?;
                *registers.argument_mut(index) = top;
            }
        }
    }
    tracee.set_registers(registers)
}

/// Checks that a change to a stopped thread has succeeded. It is no failure if the thread was
/// killed meanwhile, since its call then never runs.
fn require_done(tracee: Tracee, done: io::Result<()>) -> Result<()> {
    match done {
        Err(error) if tracee.registers().is_ok() => Err(Error::Forbidden(error)),
        _ => Ok(()),
    }
}

impl Handler for Redirector<'_> {
    const PURPOSE: Purpose = Purpose::Redirect;
    type Pending = Pending;

    fn enter(
        &mut self,
        tracee: Tracee,
        call: Call,
        registers: Registers,
    ) -> Result<Option<Pending>> {
        let Redirector { view, listings, read, .. } = self;
        let action = match (Redirect { view, listings, read, tracee, registers }).decide(call) {
            Ok(action) => action,
            Err(RedirectError::Program(error)) => Action::Answer(as_result(&error)),
            Err(RedirectError::Folder(error)) => return Err(Error::Folder(error)),
        };
        match action {
            Action::Pass => Ok(None),
            Action::Answer(result) => {
                require_done(tracee, tracee.answer(registers, result)).map(|()| None)
            }
            Action::Rewrite(arguments) => {
                require_done(tracee, rewrite(tracee, registers, arguments))?;
                Ok(Some(Pending::Rewritten(std::array::from_fn(|index| registers.argument(index)))))
            }
            Action::Write(descriptor) => Ok(Some(Pending::Write(descriptor))),
            Action::List(batch) => Ok(Some(Pending::List(batch))),
            Action::Unsupported(what) => Err(Error::Unsupported(what)),
        }
    }

    fn leave(&mut self, tracee: Tracee, call: Pending, mut registers: Registers) -> Result<()> {
        let mut result = registers.result();
        if [libc::ENOSPC, libc::EDQUOT].contains(&(-result as c_int)) {
            let is_elsewhere = |descriptor| {
                tracee.path_of(descriptor).is_ok_and(|file| !file.starts_with(&self.view.folder))
            };
            if !matches!(call, Pending::Write(descriptor) if is_elsewhere(descriptor)) {
                return Err(Error::Folder(io::Error::from_raw_os_error(-result as c_int)));
            }
        }
        match call {
            // Compilers count on a system call to keep its arguments' registers.
            Pending::Rewritten(before) => {
                (0..6).for_each(|index| *registers.argument_mut(index) = before[index]);
            }
            Pending::List(batch) if result > 0 => {
                let corrected = self.listings.correct(self.view, tracee, &batch, result as usize);
                result = corrected.unwrap_or_else(|error| as_result(&error));
            }
            Pending::List(_) => return Ok(()),
            Pending::Write(_) => {
                self.written += result.max(0) as u64;
                return Ok(());
            }
        }
        *registers.result_mut() = result as u64;
        require_done(tracee, tracee.set_registers(registers))
    }

    fn executed(&mut self, tracee: Tracee) {
        let program = tracee.proc().join("exe").read_link();
        self.read.extend(program.ok().filter(|file| !file.starts_with(&self.view.folder)));
    }

    /// A write to a mapped file that finds no room gets no error, but this signal.
    fn bus_error(&mut self, tracee: Tracee, address: u64) -> Result<()> {
        if tracee.maps_file_in(address, &self.view.folder) {
            return Err(Error::Folder(io::Error::from_raw_os_error(libc::ENOSPC)));
        }
        Ok(())
    }

    fn is_over_limit(&self) -> bool {
        self.written > self.limits.written
    }
}
