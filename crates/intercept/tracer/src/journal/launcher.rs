//! The files to which `mpirun` appends the output of its ranks.

use crate::tracee::Tracee;
use std::path::{Path, PathBuf};

const NAMES: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];

/// The files to which a launcher on this node appends our output. It is empty if no launcher
/// forwards our output.
pub fn appended_outputs() -> Vec<PathBuf> {
    let read = |process: &Tracee, name| {
        std::fs::read_to_string(process.proc().join(name)).unwrap_or_default()
    };
    let parent = |process: &Tracee| {
        read(process, "status")
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
            .map(Tracee)
    };
    let is_launcher =
        |process: &Tracee| NAMES.iter().any(|name| read(process, "comm").starts_with(name));
    let launcher =
        std::iter::successors(Some(Tracee(std::process::id() as i32)), parent).find(is_launcher);
    // A script in between may have sent our output elsewhere.
    let Some(launcher) = launcher.filter(|_| !Path::new("/proc/self/fd/1").is_file()) else {
        return Vec::new();
    };
    let appends = |descriptor: &_| {
        launcher
            .position_and_flags(*descriptor)
            .is_some_and(|(_, flags)| flags & libc::O_APPEND != 0)
    };
    let streams = [libc::STDOUT_FILENO, libc::STDERR_FILENO].into_iter().filter(appends);
    let mut files: Vec<PathBuf> = streams
        .filter_map(|stream| launcher.path_of(stream).ok())
        .filter(|path| path.is_file())
        .collect();
    files.dedup();
    files
}
