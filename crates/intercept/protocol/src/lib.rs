//! What warpguard asks of the shim in a program, and what the shim reports.
//!
//! The two communicate through files in an exchange folder, which the environment variable
//! [`EXCHANGE`] names.

mod board;
mod report;

pub use board::{Board, Word};
pub use report::{Counter, Note, Report, Reporter, Uncovered};

use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;
use warpguard_device::DeviceKind;

pub const EXCHANGE: &str = "WARPGUARD_EXCHANGE";
/// The exit code of a program that the shim ends. The [`Report`] says why.
pub const ENDED: i32 = 3;
/// The exit code of a program that the shim ends after a fault that could not be corrected.
pub const DETECTED: i32 = 86;
/// The exit code of a run that has stopped on request, and has a checkpoint.
pub const SUSPENDED: i32 = 75;

const CONFIG_FILE: &str = "job.json";
const OWNER_FILE: &str = "owner";

/// How to run a program.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub device: DeviceKind,
    /// Host threads of the CPU device.
    pub threads: usize,
    pub mode: Mode,
}

/// What the shim does with the program's device calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Launches are counted and classified, and nothing more.
    Plain,
    /// Writes a recording. The file must not exist. It is created at the first use of the device,
    /// and left unsealed.
    Record { path: PathBuf },
    /// Runs one trial of a fault injection campaign, which the file `order` describes.
    Trial { order: PathBuf },
    /// Protects launches by a policy of `warpguard_protect`, given as JSON.
    Protect { policy: String },
    /// Takes checkpoints, and protects launches too if there is a policy. Requests and counts are
    /// on the [`Board`].
    Checkpoint { asked: Checkpointing, policy: Option<String> },
}

impl Mode {
    pub fn is_protected(&self) -> bool {
        matches!(self, Mode::Protect { .. } | Mode::Checkpoint { policy: Some(_), .. })
    }
}

/// The settings of a checkpointed run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpointing {
    pub folder: PathBuf,
    /// From the end of one checkpoint to the start of the next; `None` saves only on request.
    pub every: Option<Duration>,
    /// About how long a kernel runs before it can be stopped.
    pub quantum: Duration,
    /// A regular expression for the launches that aren't covered but that, by the user's word, keep
    /// no state outside the arena.
    pub stateless: Option<String>,
    /// The run only shows whether the program repeats itself. It saves its log when it exits, and no memory.
    pub is_rehearsal: bool,
    /// The program and its arguments, as warpguard was given them. The run fills this in.
    pub command: Vec<String>,
}

/// Everything that warpguard tells the shim.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShimConfig {
    pub job: Job,
    /// The program and its arguments, for people to read.
    pub command: Vec<String>,
    /// The real `libcuda.so.1`, on a GPU.
    pub driver: Option<PathBuf>,
}

impl ShimConfig {
    /// Writes this to the exchange folder, and removes what an earlier run left there.
    pub fn write(&self, exchange: &Path) -> io::Result<()> {
        fs::create_dir_all(exchange)?;
        for entry in fs::read_dir(exchange)? {
            let entry = entry?;
            let name = entry.file_name();
            if name == OWNER_FILE || name.to_string_lossy().starts_with(report::PREFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        fs::write(exchange.join(CONFIG_FILE), serde_json::to_vec(self)?)
    }

    pub fn read(exchange: &Path) -> io::Result<ShimConfig> {
        Ok(serde_json::from_slice(&fs::read(exchange.join(CONFIG_FILE))?)?)
    }
}

/// Claims the run for this process. Returns false if another process of the run has claimed it
/// first.
pub fn claim(exchange: &Path) -> io::Result<bool> {
    match File::create_new(exchange.join(OWNER_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        other => other.map(|_| true),
    }
}

/// Tells warpguard, if it has started this program, that the launches so far were those of an earlier run.
pub fn note_restart() {
    create_marker(report::RESTARTED);
}

/// Tells warpguard, if it has started this program, that this MPI rank is a head: it only serves
/// the checkpoint library.
pub fn note_head() {
    create_marker(report::HEAD);
}

fn create_marker(name: &str) {
    std::env::var_os(EXCHANGE).inspect(|exchange| _ = File::create(Path::new(exchange).join(name)));
}
