//! Finds the file that a call names, as the kernel would if the private files were the real ones.

use crate::calls::{Follow, PathArg};
use crate::tracee::{Registers, Tracee};
use std::ffi::{OsStr, OsString, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

const MAX_LINKS: u32 = 40;

/// Maps between the paths that a program sees and the private files that stand for them.
pub trait Layers {
    /// The private file that stands for `path`, whether or not it exists. `None` if the program
    /// sees the real file.
    fn private(&self, _path: &Path) -> Option<PathBuf> {
        None
    }

    /// The path that a private file stands for. `None` for any other file.
    fn stands_for(&self, _file: &Path) -> Option<PathBuf> {
        None
    }
}

/// The file system as it is.
pub struct Real;

impl Layers for Real {}

/// The file that a path in a call leads to.
pub struct Resolved {
    /// Absolute, and without links or `..`. Its last part may not exist.
    pub path: PathBuf,
    /// Whether resolving it passed through a private file, so that the kernel would find something
    /// else.
    pub is_diverted: bool,
    pub ends_in_slash: bool,
}

pub fn errno<T>(number: c_int) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(number))
}

impl PathArg {
    /// The descriptor of the folder in which a relative path starts.
    pub fn descriptor(&self, registers: Registers) -> c_int {
        self.folder.map_or(libc::AT_FDCWD, |index| registers.int(index))
    }

    /// This argument, following a final link only if `open` does so with these flags.
    pub fn opened_with(self, flags: c_int) -> PathArg {
        let exclusive = libc::O_CREAT | libc::O_EXCL;
        let stays = flags & libc::O_NOFOLLOW != 0 || flags & exclusive == exclusive;
        PathArg { follow: if stays { Follow::Never } else { Follow::Always }, ..self }
    }

    /// Reads the path from the program and resolves it. `None` if it is empty or null, which stands
    /// for the descriptor's own file.
    pub fn resolve(
        &self,
        layers: &impl Layers,
        tracee: Tracee,
        registers: Registers,
    ) -> io::Result<Option<Resolved>> {
        let name = match registers.argument(self.path) {
            0 => Vec::new(),
            address => tracee.read_string(address)?,
        };
        let follow = match self.follow {
            Follow::Always => true,
            Follow::Never => false,
            Follow::Unless(flags) => registers.int(flags) & libc::AT_SYMLINK_NOFOLLOW == 0,
            Follow::If(flags) => registers.int(flags) & libc::AT_SYMLINK_FOLLOW != 0,
        };
        let descriptor = self.descriptor(registers);
        (!name.is_empty()).then(|| resolve(layers, tracee, descriptor, &name, follow)).transpose()
    }
}

/// The flags of a call that opens a file.
pub fn open_flags(index: Option<usize>, registers: Registers) -> c_int {
    let creat = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
    match index.map_or(creat, |index| registers.int(index)) {
        flags if flags & libc::O_PATH != 0 => flags & (libc::O_PATH | libc::O_NOFOLLOW),
        flags => flags,
    }
}

/// The path in the address that `bind` or `connect` is given, if that is of a socket with a file.
pub fn socket_name(tracee: Tracee, registers: Registers) -> io::Result<Option<Vec<u8>>> {
    let len = (registers.int(2) as usize).min(size_of::<libc::sockaddr_un>());
    let address = tracee.read(registers.argument(1), len)?;
    let path = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes());
    let name = path.and_then(|path| path.split(|byte| *byte == 0).next());
    Ok(name.filter(|name| !name.is_empty()).map(Vec::from))
}

/// Resolves `name`, which starts in the folder with this descriptor if it is relative. `follow`
/// says whether a link at its end is followed.
pub fn resolve(
    layers: &impl Layers,
    tracee: Tracee,
    descriptor: c_int,
    name: &[u8],
    follow: bool,
) -> io::Result<Resolved> {
    let ends_in_slash = name.ends_with(b"/") || name.ends_with(b"/.");
    let found = Resolved { path: "/".into(), is_diverted: false, ends_in_slash };
    let mut walk = Walk { layers, tracee, found, remaining: Vec::new() };
    if !name.starts_with(b"/") {
        let start = tracee.path_of(descriptor)?;
        if start.is_relative() {
            return errno(libc::ENOTDIR);
        }
        walk.found.path = walk.visible_path(start);
    }
    walk.prepend(OsStr::from_bytes(name).into());
    walk.finish(follow || ends_in_slash)
}

/// A path that is being resolved, one component at a time.
struct Walk<'a, L> {
    layers: &'a L,
    tracee: Tracee,
    found: Resolved,
    /// The parts still to go, the next one last.
    remaining: Vec<OsString>,
}

impl<L: Layers> Walk<'_, L> {
    /// The path by which the program knows `file`. Links in `/proc` give the paths of private
    /// files, which must be mapped back.
    fn visible_path(&mut self, file: PathBuf) -> PathBuf {
        self.layers.stands_for(&file).inspect(|_| self.found.is_diverted = true).unwrap_or(file)
    }

    /// Puts the components of `path` before those that remain.
    fn prepend(&mut self, path: PathBuf) {
        let path = self.visible_path(path);
        if path.is_absolute() {
            self.found.path = "/".into();
        }
        let parts = path.components().rev();
        let parts = parts.filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
        self.remaining.extend(parts.map(|part| part.as_os_str().to_owned()));
    }

    fn finish(mut self, follow: bool) -> io::Result<Resolved> {
        let mut links = 0;
        while let Some(part) = self.remaining.pop() {
            if part == ".." {
                self.found.path.pop();
                continue;
            }
            let path = &mut self.found.path;
            path.push(part);
            let private = self.layers.private(path);
            self.found.is_diverted |= private.is_some();
            let is_last = self.remaining.is_empty();
            if is_last && !follow {
                break;
            }
            if path == Path::new("/proc/self") || path == Path::new("/proc/thread-self") {
                *path = self.tracee.proc();
                continue;
            }
            let file = private.as_deref().unwrap_or(path);
            match file.symlink_metadata() {
                Ok(data) if data.is_symlink() => {}
                _ if is_last => break,
                Ok(data) if data.is_dir() => continue,
                Ok(_) => return errno(libc::ENOTDIR),
                Err(error) => return Err(error),
            }
            let target = file.read_link()?;
            // Such a link leads to a pipe, a socket or a file that has been removed.
            if is_last && path.starts_with("/proc") && !target.exists() {
                break;
            }
            links += 1;
            if links > MAX_LINKS {
                return errno(libc::ELOOP);
            }
            path.pop();
            self.prepend(target);
        }
        Ok(self.found)
    }
}
