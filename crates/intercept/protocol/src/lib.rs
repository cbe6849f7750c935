//! What warpguard asks of the shim in a program, and what the shim reports.
//!
//! The two meet in an exchange folder, which the variable [`EXCHANGE`] names.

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
/// The same, after a fault that could not be corrected.
pub const DETECTED: i32 = 86;
/// The exit code of a run that has stopped on request, and has a checkpoint.
pub const SUSPENDED: i32 = 75;

const ASSIGNMENT: &str = "job.json";
const OWNER: &str = "owner";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub device: DeviceKind,
    /// Host threads of the CPU device.
    pub threads: usize,
    pub mode: Mode,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Launches are counted and classified, and nothing more.
    Plain,
    /// The file must not exist. It is created at the first use of the device, and left unsealed.
    Record {
        path: PathBuf,
    },
    Trial {
        order: PathBuf,
    },
    /// With a policy of `warpguard_protect`, as JSON.
    Protect {
        policy: String,
    },
    /// Requests and counts are on the [`Board`].
    Checkpoint {
        asked: Checkpointing,
        policy: Option<String>,
    },
}

impl Mode {
    pub fn is_protected(&self) -> bool {
        matches!(self, Mode::Protect { .. } | Mode::Checkpoint { policy: Some(_), .. })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpointing {
    pub folder: PathBuf,
    /// From the end of one checkpoint to the start of the next; `None` saves only on request.
    pub every: Option<Duration>,
    /// About how long a kernel runs before it can be stopped.
    pub quantum: Duration,
    /// A regular expression for launches that aren't covered, and keep nothing outside the arena.
    pub stateless: Option<String>,
    /// The run only shows whether the program repeats itself. It saves its log when it exits, and no memory.
    pub is_rehearsal: bool,
}

/// All that the shim is told.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub job: Job,
    /// The program and its arguments, for people to read.
    pub command: Vec<String>,
    /// The real `libcuda.so.1`, on a GPU.
    pub driver: Option<PathBuf>,
}

impl Assignment {
    /// Makes the folder ready for a run, and removes what an earlier run left in it.
    pub fn post(&self, exchange: &Path) -> io::Result<()> {
        fs::create_dir_all(exchange)?;
        for entry in fs::read_dir(exchange)? {
            let entry = entry?;
            let name = entry.file_name();
            if name == OWNER || name.to_string_lossy().starts_with(report::PREFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        fs::write(exchange.join(ASSIGNMENT), serde_json::to_vec(self)?)
    }

    pub fn read(exchange: &Path) -> io::Result<Assignment> {
        Ok(serde_json::from_slice(&fs::read(exchange.join(ASSIGNMENT))?)?)
    }
}

/// Whether this process is the first of the run to ask.
pub fn claim(exchange: &Path) -> io::Result<bool> {
    match File::create_new(exchange.join(OWNER)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        other => other.map(|_| true),
    }
}

/// Tells warpguard, if it has started this program, that the launches so far were those of an earlier run.
pub fn note_restart() {
    leave_mark(report::RESTARTED);
}

/// Tells warpguard, if it has started this program, that this rank only serves the library.
pub fn note_head() {
    leave_mark(report::HEAD);
}

fn leave_mark(name: &str) {
    std::env::var_os(EXCHANGE).inspect(|own| _ = File::create(Path::new(own).join(name)));
}
