//! The folder and the sandbox of one run whose changes to files are private.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use tempfile::TempDir;
use warpguard_error::{Error, Result};
use warpguard_tracer::{self as sandbox, Sandbox};

/// Where NVIDIA's driver keeps the kernels that it has compiled.
static DRIVER_CACHE: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let usual = || Some(std::env::home_dir()?.join(".nv/ComputeCache"));
    let folder = std::env::var_os("CUDA_CACHE_PATH").map(PathBuf::from).or_else(usual)?;
    Some(folder.canonicalize().unwrap_or(folder))
});

/// Trials share the driver's cache, or each would compile the guarded kernels anew. The user may keep
/// other files in that folder, so only the driver's names count: `index`, and `0/0/HASH` to `f/f/HASH`.
pub(super) fn is_driver_cache(path: &Path) -> bool {
    let rest = DRIVER_CACHE.as_ref().and_then(|cache| path.strip_prefix(cache).ok()?.to_str());
    let is_hash = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    rest.is_some_and(|rest| {
        rest == "index"
            || rest.split('/').take(2).all(|part| part.len() == 1) && rest.split('/').all(is_hash)
    })
}

/// All that the run wrote goes when this is dropped.
pub(super) struct PrivateRun {
    pub sandbox: Sandbox,
    folder: TempDir,
}

impl PrivateRun {
    /// The run doesn't see the files in `hidden`.
    pub fn new(scratch: &Path, hidden: &BTreeSet<PathBuf>) -> Result<PrivateRun> {
        let folder = TempDir::new_in(scratch).map_err(Error::io(scratch))?;
        let sandbox = Sandbox::new(folder.path(), is_driver_cache, hidden);
        Ok(PrivateRun { sandbox: sandbox.map_err(failed(folder.path(), Path::new("")))?, folder })
    }

    /// For our own files about the run, such as its standard output.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

/// For a run of `program` whose own files are in `folder`.
pub(super) fn failed(folder: &Path, program: &Path) -> impl Fn(sandbox::Error) -> Error {
    move |error| match error {
        sandbox::Error::Folder(cause) => Error::io(folder)(cause),
        sandbox::Error::Start(cause) => Error::input(program)(cause),
        sandbox::Error::Forbidden(_) => Error::Target(format!(
            "{error}, so trials in the real program could overwrite your files. Run warpguard \
             outside any debugger or emulator, with kernel.yama.ptrace_scope at most 1; or leave out \
             --judge program, --isolate process and --unguarded"
        )),
        sandbox::Error::UsedPipe(_) => {
            Error::Target(format!("{error}; save the data in a file, and give it that"))
        }
        sandbox::Error::Unsupported(_) => Error::Target(format!(
            "{error}, so trials in it could overwrite your files. Give warpguard the command that \
             uses CUDA, and start warpguard itself inside any container"
        )),
    }
}
