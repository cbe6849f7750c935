//! Puts the embedded shims where the loader can find them.
//!
//! They go into a folder that only this user can write, since programs will run what lies there.
//! Its name is a hash of their content, so it never changes once it exists.

use crate::{Error, Result};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs, io};
use warpguard_device::DeviceKind;

macro_rules! embedded {
    ($folder:literal, $name:literal) => {
        (concat!($folder, $name), include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

const FOLDER: &str = concat!("shims-", env!("SHIMS_HASH"));

/// Each file's path and content. The stand-ins for the CUDA runtime have a folder of their own, so
/// that a program on a GPU can find NVIDIA's.
static FILES: [(&str, &[u8]); 9] = [
    embedded!("", "libwarpguard_shim.so"),
    embedded!("driver/", "libcuda.so.1"),
    embedded!("runtime/", "libcudart.so.12"),
    embedded!("runtime/", "libcudart.so.13"),
    embedded!("", "libwarpguard_host_inputs.so"),
    embedded!("fti/", "libwarpguard_fti.a"),
    embedded!("fti/", "fti.h"),
    embedded!("fti/", "cuda_backup.h"),
    embedded!("fti/", "warpguard_slice.h"),
];

/// The folders to put on the loader's search path, and the libraries to preload.
pub struct Shims {
    pub folders: Vec<PathBuf>,
    pub libraries: Vec<PathBuf>,
}

pub fn shims(device: DeviceKind) -> Result<Shims> {
    let root = unpacked()?;
    let (folders, files) = match device {
        DeviceKind::Cuda => (&["driver"][..], &FILES[1..2]),
        DeviceKind::Cpu => (&["driver", "runtime"][..], &FILES[1..4]),
    };
    Ok(Shims {
        folders: folders.iter().map(|folder| root.join(folder)).collect(),
        libraries: files.iter().map(|(name, _)| root.join(name)).collect(),
    })
}

/// The shim's own library, which the others load.
pub fn core_library() -> Result<PathBuf> {
    Ok(unpacked()?.join(FILES[0].0))
}

/// The library that logs what a checkpointed program learns from its host.
pub fn host_inputs_library() -> Result<PathBuf> {
    Ok(unpacked()?.join(FILES[4].0))
}

/// Whether a file that a program has loaded is ours.
pub fn is_shim(path: &Path) -> bool {
    path.iter().any(|part| part == FOLDER)
}

/// The folder that holds the checkpoint library's headers and its static library.
pub fn checkpoint_library() -> Result<PathBuf> {
    Ok(unpacked()?.join("fti"))
}

fn user() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

/// A folder that only this user can read or write.
pub fn cache_folder() -> Result<PathBuf> {
    in_cache(|folder| make_private(folder).map(|()| folder.to_owned()), "there is no cache folder")
}

fn unpacked() -> Result<PathBuf> {
    in_cache(unpack_in, "the shims can't be unpacked")
}

/// Runs `work` on warpguard's folder in the user's cache, and if that fails, on one in the
/// temporary folder.
fn in_cache(work: impl Fn(&Path) -> io::Result<PathBuf>, failure: &str) -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let temporary = env::temp_dir().join(format!("warpguard-{}", user()));
    let mut problems = Vec::new();
    for folder in cache.map(|cache| cache.join("warpguard")).into_iter().chain([temporary]) {
        match work(&folder) {
            Ok(root) => return Ok(root),
            Err(error) => problems.push(format!("{}: {error}", folder.display())),
        }
    }
    Err(Error::Cache(format!("{failure} ({})", problems.join("; "))))
}

fn make_private(cache: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(cache)?;
    let (link, folder) = (cache.symlink_metadata()?, cache.metadata()?);
    if link.uid() != user() || folder.uid() != user() || folder.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can write it"));
    }
    // The folder holds the user's programs, as modules, so others may not read it either.
    if folder.mode() & 0o077 != 0 {
        fs::set_permissions(cache, PermissionsExt::from_mode(0o700))?;
    }
    Ok(())
}

fn unpack_in(cache: &Path) -> io::Result<PathBuf> {
    if !cache.is_absolute() || cache.to_string_lossy().contains([' ', ':', ';', '$']) {
        return Err(io::Error::other("the loader takes no relative path, space, `:`, `;` or `$`"));
    }
    make_private(cache)?;
    let root = cache.join(FOLDER);
    if is_whole(&root) {
        return Ok(root);
    }
    let fresh = warpguard_input::scratch_in(cache)?;
    for (name, bytes) in FILES {
        let path = fresh.path().join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, bytes)?;
    }
    std::os::unix::fs::symlink("libcuda.so.1", fresh.path().join("driver/libcuda.so"))?;
    // Renaming fails if another process was first, or if something has cleaned out some files.
    if fs::rename(fresh.path(), &root).is_err() && !is_whole(&root) {
        fs::remove_dir_all(&root)?;
        fs::rename(fresh.path(), &root)?;
    }
    Ok(root)
}

/// Whether every file is there, with the right length.
fn is_whole(root: &Path) -> bool {
    let len = |name| root.join(name).metadata().map(|file| file.len() as usize).ok();
    FILES.iter().all(|(name, bytes)| len(name) == Some(bytes.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_folder_is_replaced_and_an_open_one_refused() {
        let folder = tempfile::tempdir().unwrap();
        let cache = folder.path().join("cache");
        let root = unpack_in(&cache).unwrap();
        fs::write(root.join(FILES[1].0), "").unwrap();
        assert_eq!(unpack_in(&cache).unwrap(), root);
        assert_eq!(fs::read(root.join("driver/libcuda.so")).unwrap(), FILES[1].1);
        assert_eq!(fs::read_dir(&cache).unwrap().count(), 1);

        fs::set_permissions(&cache, fs::Permissions::from_mode(0o755)).unwrap();
        unpack_in(&cache).unwrap();
        assert_eq!(cache.metadata().unwrap().mode() & 0o777, 0o700);

        fs::set_permissions(&cache, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(unpack_in(&cache).is_err());
        assert!(unpack_in(&folder.path().join("with space")).is_err());
    }
}
