//! Decides what becomes of each system call of an isolated run.
//!
//! One rule keeps the real files safe: a call that changes a file reaches the kernel only with a path
//! for which [`View::is_changeable`] holds, or to open a device or a pipe.

use crate::calls::{Call, PathArg};
use crate::listing::{Batch, Listings};
use crate::resolve::{Layers, Resolved, errno, open_flags, resolve, socket_name};
use crate::tracee::{Registers, Tracee};
use crate::view::{Content, RedirectError, View, require_access};
use libc::{O_ACCMODE, O_CREAT, O_EXCL, O_RDONLY, O_TMPFILE, O_TRUNC, W_OK, c_int};
use std::collections::BTreeSet;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// A new value for the argument with this index.
pub enum Argument {
    Number(usize, u64),
    /// The address of these bytes.
    Bytes(usize, Vec<u8>),
}

pub enum Action {
    /// The kernel runs the call as it is.
    Pass,
    /// The call gives this result, and the kernel does nothing.
    Answer(i64),
    /// The kernel runs the call with these arguments.
    Rewrite(Vec<Argument>),
    /// The kernel writes to the file with this descriptor.
    Write(c_int),
    /// The kernel lists a real folder.
    List(Batch),
    /// The call would get round the isolation. In the error message, the text follows "the
    /// program".
    Unsupported(&'static str),
}

type Result<T = Action> = std::result::Result<T, RedirectError>;

/// One call that is stopped at its entry, with the state that is needed to decide about it.
pub struct Redirect<'a> {
    pub view: &'a mut View,
    pub listings: &'a mut Listings,
    /// The real files that the program has opened for reading, or executed.
    pub read: &'a mut BTreeSet<PathBuf>,
    pub tracee: Tracee,
    pub registers: Registers,
}

fn path_argument(arg: PathArg, file: PathBuf, ends_in_slash: bool) -> Argument {
    let end: &[u8] = if ends_in_slash { b"/\0" } else { b"\0" };
    Argument::Bytes(arg.path, [&file.into_os_string().into_vec(), end].concat())
}

impl Redirect<'_> {
    pub fn decide(&mut self, call: Call) -> Result {
        match call {
            Call::Inspect(arg) => {
                self.with_path(arg, |redirect, found| Ok(redirect.inspect(arg, &found)))
            }
            Call::Execute(arg) => {
                self.with_path(arg, |redirect, found| Ok(redirect.read(arg, found)))
            }
            Call::Open(arg, flags) => {
                let flags = open_flags(flags, self.registers);
                self.with_path(arg.opened_with(flags), |redirect, found| {
                    redirect.open(arg, found, flags)
                })
            }
            Call::Create(arg) => self.with_path(arg, |redirect, found| {
                redirect.view.prepare_new(&found.path).map(|()| redirect.rewrite(&[(arg, &found)]))
            }),
            Call::SetAttributes(arg) | Call::Truncate(arg) => match self.find(arg)? {
                Some(found) => self.change(arg, &found),
                None => self.change_open_file(arg.descriptor(self.registers)),
            },
            Call::SetOpenFileAttributes => self.change_open_file(self.registers.int(0)),
            Call::Unlink(arg) => self.remove(arg, false),
            Call::RemoveFolder(arg) => self.remove(arg, true),
            Call::UnlinkAt(arg) => {
                self.remove(arg, self.registers.int(2) & libc::AT_REMOVEDIR != 0)
            }
            Call::Rename(from, to) => self.rename(from, to),
            Call::Link(from, to) => self.link(from, to),
            Call::List => self.list(),
            Call::WorkingFolder => self.working_folder(),
            Call::Bind | Call::Connect => self.socket(matches!(call, Call::Bind)),
            Call::Write(index, _) => Ok(Action::Write(self.registers.int(index))),
            Call::ReadInput | Call::Resize | Call::MapShared => Ok(Action::Pass),
            Call::Unsupported(what) => Ok(Action::Unsupported(what)),
        }
    }

    fn find(&self, arg: PathArg) -> Result<Option<Resolved>> {
        Ok(arg.resolve(self.view, self.tracee, self.registers)?)
    }

    /// Resolves the call's path and passes it to `decide`. Without a path, the call runs unchanged,
    /// so it must then be harmless: it fails, or only inspects an open file.
    fn with_path(
        &mut self,
        arg: PathArg,
        decide: impl FnOnce(&mut Self, Resolved) -> Result,
    ) -> Result {
        self.find(arg)?.map_or(Ok(Action::Pass), |found| decide(self, found))
    }

    /// Replaces each of these path arguments by the file that the view has for it.
    fn rewrite(&self, paths: &[(PathArg, &Resolved)]) -> Action {
        let argument = |(arg, found): &(PathArg, &Resolved)| {
            path_argument(*arg, self.view.file(&found.path), found.ends_in_slash)
        };
        Action::Rewrite(paths.iter().map(argument).collect())
    }

    fn inspect(&self, arg: PathArg, found: &Resolved) -> Action {
        if found.is_diverted { self.rewrite(&[(arg, found)]) } else { Action::Pass }
    }

    fn read(&mut self, arg: PathArg, found: Resolved) -> Action {
        let action = self.inspect(arg, &found);
        if !self.view.is_changeable(&found.path) {
            self.read.insert(found.path);
        }
        action
    }

    fn open(&mut self, arg: PathArg, found: Resolved, flags: c_int) -> Result {
        let has = |wanted| flags & wanted == wanted;
        let writes = flags & O_ACCMODE != O_RDONLY || has(O_TRUNC);
        if !writes && !has(O_CREAT) {
            return Ok(self.read(arg, found));
        }
        let path = &found.path;
        match path.symlink_metadata() {
            _ if self.view.is_changeable(path) => {}
            Ok(data) if data.is_dir() && has(O_TMPFILE) => {
                require_access(path, W_OK)?;
                let folder = self.view.folder_for(path).map_err(RedirectError::Folder)?;
                return Ok(Action::Rewrite(vec![path_argument(arg, folder, false)]));
            }
            Ok(data) if data.is_file() && writes && !has(O_CREAT | O_EXCL) => {
                require_access(path, W_OK)?;
                let content = if has(O_TRUNC) { Content::Empty } else { Content::Whole };
                self.view.prepare_change(path, content)?;
            }
            // The call opens a device or a pipe, or only reads, or fails.
            Ok(_) => return Ok(self.read(arg, found)),
            Err(_) if has(O_CREAT) => self.view.prepare_new(path)?,
            Err(error) => Err(error)?,
        }
        Ok(self.rewrite(&[(arg, &found)]))
    }

    /// Handles a call that truncates a file or changes its attributes. A real folder or device
    /// keeps its attributes, and the program is told that the call succeeded.
    fn change(&mut self, arg: PathArg, found: &Resolved) -> Result {
        if !self.view.is_changeable(&found.path) {
            let data = found.path.symlink_metadata()?;
            if !data.is_file() && !data.is_symlink() {
                return Ok(Action::Answer(0));
            }
            self.view.prepare_change(&found.path, Content::Whole)?;
        }
        Ok(self.rewrite(&[(arg, found)]))
    }

    /// Handles a change of attributes through a descriptor. A real file can only be open for
    /// reading. It keeps its attributes, and the program is told that the call succeeded.
    fn change_open_file(&self, descriptor: c_int) -> Result {
        let is_private = self.tracee.path_of(descriptor)?.starts_with(&self.view.folder);
        Ok(if is_private { Action::Pass } else { Action::Answer(0) })
    }

    /// Prepares for a call that removes or replaces a file.
    fn prepare_removal(&mut self, path: &Path, is_folder: bool, content: Content) -> Result<()> {
        if self.view.is_changeable(path) {
            return Ok(());
        }
        match (path.symlink_metadata()?.is_dir(), is_folder) {
            (true, false) => errno(libc::EISDIR)?,
            (false, true) => errno(libc::ENOTDIR)?,
            (true, true) if !self.view.is_empty(path)? => errno(libc::ENOTEMPTY)?,
            _ => require_access(path.parent().unwrap_or(path), W_OK)?,
        }
        self.view.prepare_change(path, content)
    }

    fn remove(&mut self, arg: PathArg, is_folder: bool) -> Result {
        self.with_path(arg, |redirect, found| {
            redirect.prepare_removal(
                &found.path,
                is_folder || found.ends_in_slash,
                Content::Empty,
            )?;
            Ok(redirect.rewrite(&[(arg, &found)]))
        })
    }

    fn rename(&mut self, from: PathArg, to: PathArg) -> Result {
        let Some((source, target)) = self.find(from)?.zip(self.find(to)?) else {
            return Ok(errno(libc::ENOENT)?);
        };
        let is_folder = self.view.file(&source.path).symlink_metadata()?.is_dir();
        if !self.view.is_changeable(&source.path) {
            require_access(source.path.parent().unwrap_or(&source.path), W_OK)?;
            self.view.prepare_change(&source.path, Content::Whole)?;
        }
        // The call may fail or exchange the two, so the target keeps its content.
        match target.path.symlink_metadata() {
            Ok(_) => self.prepare_removal(&target.path, is_folder, Content::Whole)?,
            Err(_) => self.view.prepare_new(&target.path)?,
        }
        Ok(self.rewrite(&[(from, &source), (to, &target)]))
    }

    fn link(&mut self, from: PathArg, to: PathArg) -> Result {
        let Some(target) = self.find(to)? else { return Ok(errno(libc::ENOENT)?) };
        self.view.prepare_new(&target.path)?;
        let Some(source) = self.find(from)? else {
            // A link to a real file would let the program change that.
            let file = self.tracee.path_of(from.descriptor(self.registers))?;
            let is_private = file.starts_with(&self.view.folder);
            return Ok(if is_private {
                self.rewrite(&[(to, &target)])
            } else {
                errno(libc::EXDEV)?
            });
        };
        if self.view.file(&source.path).symlink_metadata()?.is_dir() {
            errno(libc::EPERM)?;
        }
        self.view.prepare_change(&source.path, Content::Whole)?;
        Ok(self.rewrite(&[(from, &source), (to, &target)]))
    }

    fn list(&mut self) -> Result {
        let (descriptor, buffer) = (self.registers.int(0), self.registers.argument(1));
        let folder = self.tracee.path_of(descriptor)?;
        let batch = Batch { descriptor, folder, buffer, room: self.registers.int(2) as usize };
        let served = self.listings.serve_waiting(self.tracee, &batch)?;
        Ok(served.map_or(Action::List(batch), Action::Answer))
    }

    fn working_folder(&self) -> Result {
        let file = self.tracee.path_of(libc::AT_FDCWD)?;
        let Some(path) = self.view.stands_for(&file) else { return Ok(Action::Pass) };
        let bytes = [path.as_os_str().as_bytes(), &[0]].concat();
        if bytes.len() as u64 > self.registers.argument(1) {
            errno(libc::ERANGE)?;
        }
        self.tracee.write(self.registers.argument(0), &bytes)?;
        Ok(Action::Answer(bytes.len() as i64))
    }

    /// Handles `bind` and `connect`, since the address of a Unix socket is a path too.
    fn socket(&mut self, binds: bool) -> Result {
        let Some(name) = socket_name(self.tracee, self.registers)? else { return Ok(Action::Pass) };
        let found = resolve(self.view, self.tracee, libc::AT_FDCWD, &name, !binds)?;
        if binds {
            if self.view.file(&found.path).symlink_metadata().is_ok() {
                errno(libc::EADDRINUSE)?;
            }
            self.view.prepare_new(&found.path)?;
        }
        let file = match self.view.private(&found.path) {
            Some(file) => self.view.short_path(&file).map_err(RedirectError::Folder)?,
            None if found.is_diverted => found.path,
            None => return Ok(Action::Pass),
        };
        let family = (libc::AF_UNIX as u16).to_ne_bytes();
        let address = [&family, file.as_os_str().as_bytes(), &[0]].concat();
        if address.len() > size_of::<libc::sockaddr_un>() {
            return Ok(Action::Unsupported("uses a socket whose name is too long to be moved"));
        }
        let len = Argument::Number(2, address.len() as u64);
        Ok(Action::Rewrite(vec![Argument::Bytes(1, address), len]))
    }
}
