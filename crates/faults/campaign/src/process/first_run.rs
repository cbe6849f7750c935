//! What the program did to files when it was recorded. That run used the user's real files.

use super::private::is_driver_cache;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_tracer::Accesses;

/// Files that describe the machine or the login. They differ between the nodes of a cluster, so
/// they don't count as inputs.
const MACHINE_FILES: [&str; 18] = [
    "/dev",
    "/etc/group",
    "/etc/host.conf",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/ld.so.cache",
    "/etc/locale.alias",
    "/etc/localtime",
    "/etc/machine-id",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/resolv.conf",
    "/run/systemd",
    "/run/udev",
    "/usr/lib/locale",
    "/usr/share/locale",
    "/usr/share/zoneinfo",
    "/var/lib/sss",
];

/// Whether the outcome of a run may depend on this file, which it has read.
pub(super) fn is_input(path: &Path) -> bool {
    let is_machines = MACHINE_FILES.iter().any(|prefix| path.starts_with(prefix))
        || path.ends_with("gconv-modules.cache");
    (!is_machines || path.starts_with("/dev/shm"))
        && !is_driver_cache(path)
        && !warpguard_launcher::is_shim(path)
        && path.is_file()
}

/// The inode, length and modification time that some files had at one point.
#[derive(Debug, Clone, Default)]
pub(super) struct Stamps(BTreeMap<PathBuf, Option<[i64; 4]>>);

fn stamp(path: &Path) -> Option<[i64; 4]> {
    let data = path.metadata().ok()?;
    Some([data.ino() as i64, data.len() as i64, data.mtime(), data.mtime_nsec()])
}

impl Stamps {
    pub fn add<'a>(&mut self, paths: impl IntoIterator<Item = &'a PathBuf>) {
        for path in paths.into_iter().filter(|path| is_input(path)) {
            self.0.entry(path.clone()).or_insert_with(|| stamp(path));
        }
    }

    /// Fails if one of the files in `read` has changed since it was added.
    pub fn require_unchanged(&self, read: &BTreeSet<PathBuf>) -> Result<()> {
        let has_changed =
            |path: &&PathBuf| self.0.get(*path).is_some_and(|known| *known != stamp(path));
        read.iter().find(has_changed).map_or(Ok(()), |path| {
            Err(Error::Input(format!(
                "{} has changed while the campaign ran, and trials read it; leave the program and its files alone until the end",
                path.display()
            )))
        })
    }
}

/// The files that the recorded run used.
#[derive(Debug, Clone, Default)]
pub(super) struct FirstRun {
    pub accesses: Accesses,
    pub stamps: Stamps,
    /// The file with its standard output; its standard error is beside it.
    pub stdout: PathBuf,
}

impl FirstRun {
    /// `ours` are the files and folders through which the run talked to warpguard. They are left
    /// out.
    pub fn new(mut accesses: Accesses, ours: &[&Path], stdout: PathBuf) -> FirstRun {
        let ours: Vec<PathBuf> = ours.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let is_ours = |path: &Path| ours.iter().any(|prefix| path.starts_with(prefix));
        accesses.read.retain(|path| is_input(path) && !is_ours(path));
        accesses.written.retain(|path| !is_driver_cache(path) && !is_ours(path));
        let mut stamps = Stamps::default();
        stamps.add(accesses.read.iter().chain(&accesses.executed));
        FirstRun { accesses, stamps, stdout }
    }

    /// Whether the run wrote this file, or a folder above it.
    pub fn wrote(&self, path: &Path) -> bool {
        path.ancestors().any(|ancestor| self.accesses.written.contains(ancestor))
    }

    /// The sets of this run's outputs to try hiding from a trial, so that it starts as this run
    /// did; the best set comes first.
    ///
    /// There are several, since a program may need its files to exist, and those outside the
    /// working folder are often caches. A file that the run read and then wrote is an input too,
    /// and is never hidden.
    pub fn sets_to_hide(&self, here: &Path) -> Vec<BTreeSet<PathBuf>> {
        let all = &self.accesses.written - &self.accesses.updated;
        let near = all.iter().filter(|path| path.starts_with(here)).cloned().collect();
        let mut sets = vec![near, all, BTreeSet::new()];
        sets.dedup();
        sets
    }
}
