//! The folder and the tracer of one run whose changes to files are private.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use tempfile::TempDir;
use warpguard_error::{Error, Result};
use warpguard_tracer::{self as tracer, FileIsolation};

/// Where NVIDIA's driver keeps the kernels that it has compiled.
static DRIVER_CACHE: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let usual = || Some(std::env::home_dir()?.join(".nv/ComputeCache"));
    let folder = std::env::var_os("CUDA_CACHE_PATH").map(PathBuf::from).or_else(usual)?;
    Some(folder.canonicalize().unwrap_or(folder))
});

/// Whether a file belongs to the driver's cache. Trials share that, or each would compile the
/// sandboxed kernels anew. The user may keep other files in that folder, so only the driver's names
/// count: `index`, and `0/0/HASH` to `f/f/HASH`.
pub(super) fn is_driver_cache(path: &Path) -> bool {
    let rest = DRIVER_CACHE.as_ref().and_then(|cache| path.strip_prefix(cache).ok()?.to_str());
    let is_hash = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    rest.is_some_and(|rest| {
        rest == "index"
            || rest.split('/').take(2).all(|part| part.len() == 1) && rest.split('/').all(is_hash)
    })
}

/// A run with private copies of the files that it changes. They are removed when this is dropped.
pub(super) struct PrivateRun {
    pub tracer: FileIsolation,
    folder: TempDir,
}

impl PrivateRun {
    /// The run doesn't see the files in `hidden`.
    pub fn new(scratch: &Path, hidden: &BTreeSet<PathBuf>) -> Result<PrivateRun> {
        let folder = TempDir::new_in(scratch).map_err(Error::io(scratch))?;
        let tracer = FileIsolation::new(folder.path(), is_driver_cache, hidden);
        Ok(PrivateRun { tracer: tracer.map_err(failed(folder.path(), Path::new("")))?, folder })
    }

    /// The folder for warpguard's files about the run, such as its standard output.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

/// Turns the tracer's error into a message, for a run of `program` whose private files are in
/// `folder`.
pub(super) fn failed(folder: &Path, program: &Path) -> impl Fn(tracer::Error) -> Error {
    move |error| match error {
        tracer::Error::Folder(cause) => Error::io(folder)(cause),
        tracer::Error::Start(cause) => Error::input(program)(cause),
        tracer::Error::Forbidden(_) => Error::Target(format!(
            "{error}, so trials in the real program could overwrite your files. Run warpguard \
             outside any debugger or emulator, with kernel.yama.ptrace_scope at most 1; or leave out \
             --judge program, --isolate process and --unguarded"
        )),
        tracer::Error::UsedPipe(_) => {
            Error::Target(format!("{error}; save the data in a file, and give it that"))
        }
        tracer::Error::Unsupported(_) => Error::Target(format!(
            "{error}, so trials in it could overwrite your files. Give warpguard the command that \
             uses CUDA, and start warpguard itself inside any container"
        )),
    }
}
