//! The file system as one program sees it: the real one, with its own changes on top.
//!
//! A path is either real or private. The private file for `/a/b` is `ROOT/a/b`, and if that is
//! missing, the program sees no `/a/b`. All that lies below a private path is private too.

use crate::resolve::{Layers, errno};
use libc::W_OK;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{CString, OsString};
use std::fs::{self, File, FileTimes, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use warpguard_input::have_same_content;

/// The longest path of a Unix socket.
const SOCKET_PATH: usize = 107;
const OPEN_FOLDERS: usize = 16;

/// Returns true for the paths whose real files a program may change.
pub type Shared = fn(&Path) -> bool;

/// What a program has done to a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    /// It was made or changed. The path is that of the private file with the content.
    Written(PathBuf),
    /// It was opened for writing, but has its earlier content. The path is that of the private
    /// file.
    Opened(PathBuf),
    /// It was made a symbolic link, with this target.
    Linked(PathBuf),
    Removed,
}

/// Why a call can't be redirected.
pub enum RedirectError {
    /// It would fail with this error without isolation too.
    Program(io::Error),
    /// The private folder has failed.
    Folder(io::Error),
}

impl From<io::Error> for RedirectError {
    fn from(error: io::Error) -> RedirectError {
        RedirectError::Program(error)
    }
}

/// How much of a real file its private one starts with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Whole,
    /// It is about to be truncated or removed.
    Empty,
}

pub struct View {
    /// The program's own folder, in which it works without redirection.
    pub folder: PathBuf,
    /// The folder that holds the private files.
    root: PathBuf,
    shared: Shared,
    private: BTreeSet<PathBuf>,
    /// The private paths that were hidden from the start.
    hidden: BTreeSet<PathBuf>,
    /// The private paths that began as whole copies of real files.
    copied: BTreeSet<PathBuf>,
    /// The folders that the latest [short paths](Self::short_path) lead through, which must stay
    /// open.
    open_folders: VecDeque<File>,
}

impl Layers for View {
    fn private(&self, path: &Path) -> Option<PathBuf> {
        path.ancestors()
            .any(|ancestor| self.private.contains(ancestor))
            .then(|| self.private_path(path))
    }

    fn stands_for(&self, file: &Path) -> Option<PathBuf> {
        file.strip_prefix(&self.root).ok().map(|rest| Path::new("/").join(rest))
    }
}

/// Fails as the kernel would, if the program may not use the real file so.
pub fn require_access(path: &Path, mode: libc::c_int) -> io::Result<()> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: it only reads the name.
    if unsafe { libc::access(name.as_ptr(), mode) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

/// Lets us read and remove what the program has made, whatever permissions it gave.
fn unlock(file: &Path, data: &Metadata) -> io::Result<()> {
    let needed = if data.is_dir() { 0o700 } else { 0o400 };
    let mode = data.permissions().mode();
    if mode & needed == needed {
        return Ok(());
    }
    fs::set_permissions(file, PermissionsExt::from_mode(mode | needed))
}

impl View {
    pub fn new(folder: &Path, shared: Shared, hidden: &BTreeSet<PathBuf>) -> io::Result<View> {
        let folder = folder.canonicalize()?;
        let (private, copied, open_folders) = Default::default();
        let root = folder.join("files");
        let mut view =
            View { folder, root, shared, private, hidden: hidden.clone(), copied, open_folders };
        fs::create_dir(&view.root)?;
        hidden.iter().try_for_each(|path| view.make_private(path)).map(|()| view)
    }

    /// Where the private file for `path` lies, if it has one.
    fn private_path(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The file that the program gets for this path.
    pub fn file(&self, path: &Path) -> PathBuf {
        self.private(path).unwrap_or_else(|| path.to_owned())
    }

    /// Whether the kernel may change the file that the program gets for this path.
    pub fn is_changeable(&self, path: &Path) -> bool {
        let places = [Path::new("/proc"), Path::new("/sys"), &self.folder];
        places.iter().any(|place| path.starts_with(place))
            || self.private(path).is_some()
            || (self.shared)(path)
    }

    /// The private folder that holds the private entries of this real one.
    pub fn folder_for(&self, path: &Path) -> io::Result<PathBuf> {
        let folder = self.private_path(path);
        fs::create_dir_all(&folder).map(|()| folder)
    }

    /// Another path for a private file, which fits into a socket's address wherever our folder is.
    pub fn short_path(&mut self, file: &Path) -> io::Result<PathBuf> {
        let (folder, name) = (file.parent().unwrap_or(file), file.file_name().unwrap_or_default());
        let link = self.folder.join(folder.metadata()?.ino().to_string());
        if link.join(name).as_os_str().len() <= SOCKET_PATH {
            if link.read_link().ok().as_deref() != Some(folder) {
                _ = fs::remove_file(&link);
                std::os::unix::fs::symlink(folder, &link)?;
            }
            return Ok(link.join(name));
        }
        // A program in a user namespace of its own can't follow this one.
        let folder = File::open(folder)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), folder.as_raw_fd());
        self.open_folders.truncate(OPEN_FOLDERS);
        self.open_folders.push_front(folder);
        Ok(Path::new(&path).join(name))
    }

    /// Makes the path private, and so hides any real file.
    fn make_private(&mut self, path: &Path) -> io::Result<()> {
        if self.private(path).is_none() {
            self.folder_for(path.parent().unwrap_or(path))?;
            self.private.insert(path.to_owned());
        }
        Ok(())
    }

    /// Prepares for a call that makes a new file.
    pub fn prepare_new(&mut self, path: &Path) -> Result<(), RedirectError> {
        if self.is_changeable(path) {
            return Ok(());
        }
        match path.symlink_metadata() {
            Ok(_) => errno(libc::EEXIST)?,
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error)?,
            Err(_) => require_access(path.parent().unwrap_or(path), W_OK)?,
        }
        self.make_private(path).map_err(RedirectError::Folder)
    }

    /// Prepares for a call that changes a file. A folder is copied with all that it holds.
    pub fn prepare_change(&mut self, path: &Path, content: Content) -> Result<(), RedirectError> {
        if self.is_changeable(path) {
            return Ok(());
        }
        let data = path.symlink_metadata()?;
        if self.folder.starts_with(path) {
            errno(libc::EBUSY)?;
        }
        if data.is_dir() {
            for entry in entries(path)? {
                self.prepare_change(&entry, content)?;
            }
        }
        self.copy(path, &data, content).map_err(|error| {
            RedirectError::Folder(io::Error::new(
                error.kind(),
                format!("{}: {error}", path.display()),
            ))
        })
    }

    fn copy(&mut self, path: &Path, data: &Metadata, content: Content) -> io::Result<()> {
        self.make_private(path)?;
        let file = self.private_path(path);
        if data.is_dir() {
            fs::create_dir_all(&file)?;
            return fs::set_permissions(file, data.permissions());
        } else if data.is_symlink() {
            return std::os::unix::fs::symlink(path.read_link()?, file);
        }
        let mut copy = File::create_new(file)?;
        if data.is_file() && content == Content::Whole {
            io::copy(&mut File::open(path)?, &mut copy)?;
            self.copied.insert(path.to_owned());
        }
        copy.set_times(FileTimes::new().set_modified(data.modified()?))?;
        // We own the copy, and may have had the right to write only through our group.
        let by_group = copy.metadata()?.uid() != data.uid() && require_access(path, W_OK).is_ok();
        let mode = data.mode() & 0o777 | if by_group { 0o200 } else { 0 };
        copy.set_permissions(PermissionsExt::from_mode(mode))
    }

    /// The names of a real folder's private entries, whether or not they exist.
    pub fn private_names(&self, folder: &Path) -> BTreeSet<OsString> {
        let below = self.private.range(folder.to_owned()..);
        let below = below.take_while(|path| path.starts_with(folder));
        let children = below.filter(|path| path.parent() == Some(folder));
        children.filter_map(|path| path.file_name().map(Into::into)).collect()
    }

    /// Whether the program sees nothing in this real folder.
    pub fn is_empty(&self, folder: &Path) -> io::Result<bool> {
        let private = self.private_names(folder).into_iter().map(|name| folder.join(name));
        let mut all = entries(folder)?.into_iter().chain(private);
        Ok(all.all(|path| self.file(&path).symlink_metadata().is_err()))
    }

    pub fn changes(&self) -> io::Result<BTreeMap<PathBuf, Change>> {
        let mut changes = BTreeMap::new();
        self.visit(|file, data| {
            let path = self.stands_for(file).unwrap_or_default();
            let is_as_copied =
                || self.copied.contains(&path) && have_same_content(file, &path).unwrap_or(false);
            let change = match data.is_file() {
                true if is_as_copied() => Change::Opened(file.to_owned()),
                true => Change::Written(file.to_owned()),
                false if data.is_symlink() => Change::Linked(file.read_link()?),
                false => return Ok(()),
            };
            changes.insert(path, change);
            Ok(())
        })?;
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        let removed = self.private.difference(&self.hidden);
        let removed = removed.filter(|path| exists(path) && !exists(&self.private_path(path)));
        changes.extend(removed.map(|path| (path.clone(), Change::Removed)));
        Ok(changes)
    }

    /// Calls `visit` with each private file.
    fn visit(&self, mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
        let mut files = vec![self.root.clone()];
        while let Some(file) = files.pop() {
            let data = file.symlink_metadata()?;
            unlock(&file, &data)?;
            if data.is_dir() {
                files.extend(entries(&file)?);
            }
            visit(&file, &data)?;
        }
        Ok(())
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // Unlocks every folder, so that the owner of ours can remove it.
        _ = self.visit(|_, _| Ok(()));
    }
}
