//! Starts unmodified programs under the shims, and reads what the shims report.

mod inspect;
mod unpack;

pub use inspect::{CudaRuntime, InspectedKernel, Inspection, inspect, resolve};
pub use unpack::{cache_folder, checkpoint_library, is_shim};
pub use warpguard_protocol::{
    Board, Checkpointing, DETECTED, Job, Mode, Report, SUSPENDED, Uncovered, Word,
};

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpguard_cuda::driver::Driver;
use warpguard_device::DeviceKind;
use warpguard_protocol::{EXCHANGE, ShimConfig};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("there is no program `{}`; give its path, such as ./app", .0.display())]
    NoProgram(OsString),
    /// There is no folder that the shims can be unpacked into.
    #[error("{0}; set XDG_CACHE_HOME to a folder of your own, with no space in its path")]
    Cache(String),
    /// A job for a GPU, on a machine with no driver.
    #[error(transparent)]
    Device(#[from] warpguard_device::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn io(path: &Path) -> impl Fn(std::io::Error) -> Error {
        move |cause| Error::Io { path: path.to_owned(), cause }
    }
}

/// Names the library to which NVTX sends a program's ranges and marks.
const NVTX: &str = "NVTX_INJECTION64_PATH";

/// A command that runs the program under the shims. Its paths are absolute, so the caller may set
/// another working folder. `exchange_dir` is created if need be, and serves one run at a time.
pub fn command(
    program: &OsStr,
    args: &[OsString],
    job: &Job,
    exchange_dir: &Path,
) -> Result<Command> {
    let absolute = |path: &Path| std::path::absolute(path).map_err(Error::io(path));
    let mode = match &job.mode {
        mode @ (Mode::Plain | Mode::Protect { .. }) => mode.clone(),
        Mode::Record { path } => Mode::Record { path: absolute(path)? },
        Mode::Checkpoint { asked, policy } => Mode::Checkpoint {
            asked: Checkpointing { folder: absolute(&asked.folder)?, ..asked.clone() },
            policy: policy.clone(),
        },
        Mode::Trial { order } => Mode::Trial { order: absolute(order)? },
    };
    let words = std::iter::once(program).chain(args.iter().map(OsString::as_os_str));
    let config = ShimConfig {
        job: Job { mode, ..*job },
        command: words.map(|word| word.to_string_lossy().into_owned()).collect(),
        driver: match job.device {
            DeviceKind::Cuda => Some(Driver::system()?.path()?),
            DeviceKind::Cpu => None,
        },
    };
    let exchange = absolute(exchange_dir)?;
    config.write(&exchange).map_err(Error::io(&exchange))?;

    let mut shims = unpack::shims(job.device)?;
    let mut command = Command::new(inspect::resolve(program)?);
    command.arg0(program);
    if matches!(job.mode, Mode::Checkpoint { .. }) {
        shims.libraries.push(unpack::host_inputs_library()?);
    }
    if matches!(job.mode, Mode::Record { .. } | Mode::Trial { .. } | Mode::Checkpoint { .. }) {
        // Kernels see the host's pointers to registered memory, so a fault's effect can depend on
        // them, and a restart reads the host's pointers back from the device. This keeps them from
        // changing at random, unless a container forbids it.
        // SAFETY: `personality` is allowed between `fork` and `exec`.
        unsafe {
            command.pre_exec(|| {
                let current = libc::personality(0xffff_ffff);
                libc::personality((current | libc::ADDR_NO_RANDOMIZE) as _);
                Ok(())
            })
        };
    }
    // A profiler that the user has started keeps its ranges, except in a recording.
    if matches!(job.mode, Mode::Record { .. })
        || job.mode != Mode::Plain && env::var_os(NVTX).is_none()
    {
        command.env(NVTX, unpack::core_library()?);
    }
    command.args(args).env(EXCHANGE, exchange);
    // A program's DT_RPATH takes precedence over the search path, so the shims are preloaded too.
    // They come last among the preloads, since a sanitiser's runtime insists on being first.
    let preload =
        env::var_os("LD_PRELOAD").into_iter().chain(shims.libraries.into_iter().map(Into::into));
    command.env("LD_PRELOAD", join(preload));
    let search = shims.folders.into_iter().map(Into::into).chain(env::var_os("LD_LIBRARY_PATH"));
    command.env("LD_LIBRARY_PATH", join(search));
    Ok(command)
}

/// What the shims reported, once the program has ended.
pub fn report(exchange_dir: &Path) -> Result<Report> {
    Report::read(exchange_dir).map_err(Error::io(exchange_dir))
}

/// Joins the parts that aren't empty with colons, as the loader's variables need.
fn join(parts: impl Iterator<Item = OsString>) -> OsString {
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(OsStr::new(":"))
}

impl From<Error> for warpguard_error::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NoProgram(_) => Self::Input(error.to_string()),
            Error::Device(error) => error.into(),
            Error::Io { path, cause } => Self::io(&path)(cause),
            _ => Self::Tool(error.to_string()),
        }
    }
}
