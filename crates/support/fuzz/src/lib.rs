//! Fuzz targets for warpguard's readers. Whatever its input, a reader must return a value or an
//! error, and quickly.
//!
//! A target repairs the checksums of its format, which would otherwise stop nearly every input.

mod cases;
mod checkpoint;
mod fatbin;
mod mutate;
mod ptx;
mod recording;

pub use mutate::mutate;

use std::path::Path;

pub struct Target {
    pub name: &'static str,
    /// Good inputs, to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics at a bug. Otherwise it says whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 5] = [
    Target { name: "ptx", seeds: ptx::seeds, check: ptx::check },
    Target { name: "fatbin", seeds: fatbin::seeds, check: fatbin::check },
    Target { name: "recording", seeds: recording::seeds, check: recording::check },
    Target { name: "checkpoint", seeds: checkpoint::seeds, check: checkpoint::check },
    Target { name: "cases", seeds: cases::seeds, check: cases::check },
];

/// Reads a file of the repository.
fn sample(path: &str) -> Vec<u8> {
    std::fs::read(warpguard_testkit::root().join(path))
        .unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// A temporary folder, in memory if the system has such a place.
fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).expect("a temporary folder")
}

fn with_file<T>(bytes: &[u8], work: impl FnOnce(&Path) -> T) -> T {
    let folder = folder();
    let path = folder.path().join("input");
    std::fs::write(&path, bytes).expect("room for the input");
    work(&path)
}
