//! What every command that uses a device needs.

use crate::devices::{self, ChosenDevice};
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use warpguard_campaign::Progress;
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_replay::Uncovered;

/// Receives a command's progress and messages.
pub trait Observer {
    /// What the command is doing now. An empty text ends the previous stage.
    fn stage(&self, _text: &str) {}
    /// Something that the user should know.
    fn note(&self, _text: &str) {}
    /// Called once the work is being saved, so that the same command would resume an interrupted
    /// one.
    fn resumable(&self) {}
    fn progress(&self, _progress: Progress) {}
}

/// The device choice, thread count, observer and scratch folder of one command.
pub struct Session<'a> {
    pub(crate) device: ChosenDevice,
    pub(crate) threads: usize,
    /// Whether anything that isn't covered is an error.
    pub(crate) strict: bool,
    pub(crate) observer: &'a dyn Observer,
    scratch: TempDir,
    /// The words of the command, which results keep so that it can be run again.
    pub command: Vec<String>,
}

impl<'a> Session<'a> {
    /// With no `device`, takes a GPU if there is one. With no `threads`, takes all cores.
    pub fn new(
        device: Option<DeviceKind>,
        threads: Option<usize>,
        strict: bool,
        observer: &'a dyn Observer,
    ) -> Result<Self> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, Into::into));
        let chosen = devices::choose(device)?;
        if device.is_none() {
            observer.note(&format!("using the {} device ({})", chosen.kind, chosen.why));
        }
        let temporary = std::env::temp_dir();
        let scratch = warpguard_input::scratch_in(&temporary).map_err(|error| {
            let (folder, cause) = (temporary.display(), error.kind());
            Error::Tool(format!("the temporary folder {folder} can't be used: {cause}; set TMPDIR"))
        })?;
        Ok(Session { device: chosen, threads, strict, observer, scratch, command: Vec::new() })
    }

    /// A private temporary folder, which is removed when the session is dropped.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// A new folder inside the scratch folder.
    pub(crate) fn new_folder(&self) -> Result<PathBuf> {
        TempDir::new_in(self.scratch()).map(TempDir::keep).map_err(Error::io(self.scratch()))
    }

    /// Under `--strict`, fails if any kernel is not covered.
    pub(crate) fn require_coverage(&self, uncovered: &[Uncovered]) -> Result<()> {
        if !self.strict || uncovered.is_empty() {
            return Ok(());
        }
        let list: String =
            uncovered.iter().map(|item| format!("\n  {}: {}", item.name, item.reason)).collect();
        Err(Error::Target(format!("--strict refuses what is not covered:{list}")))
    }
}
