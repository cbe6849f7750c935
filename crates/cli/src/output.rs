//! How a command delivers its result: the summary on standard output, files and the exit code.

use crate::terminal::printable;
use serde::Serialize;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use warpguard_workflow::{Error, Result};

/// The exit code of a command that ran to its end, but whose gate or check failed.
pub const GATE_FAILED: i32 = 1;

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("summaries have only plain fields") + "\n"
}

/// The standard output that the process was started with.
pub struct Stdout(File);

impl Stdout {
    /// If `exclusive`, everything else that warpguard or a program writes to standard output goes
    /// to standard error from now on.
    pub fn take(exclusive: bool) -> Result<Stdout> {
        let descriptor = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::io("standard output".as_ref()))?;
        if exclusive {
            // SAFETY: both descriptors stay open, so nothing that refers to them is left dangling.
            unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
        }
        Ok(Stdout(descriptor.into()))
    }

    /// A reader that has closed its pipe, as `head` does, is not an error.
    pub fn write(&self, text: &str) -> Result<()> {
        match (&self.0).write_all(text.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::io("standard output".as_ref())(error))
            }
            _ => Ok(()),
        }
    }

    /// Writes `summary` as JSON, or as the text that `describe` makes of it.
    pub fn write_summary<T: Serialize>(
        &self,
        as_json: bool,
        summary: &T,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        self.write(&if as_json { json(summary) } else { printable(&describe(summary)) })
    }
}

/// Removes what an earlier run wrote to `path`, so that it can't pass for this run's result if
/// this run fails. This also checks that the path can be written: finding that out after a long
/// run would lose the result.
pub fn clear_output_file(path: &Path) -> Result<()> {
    let clear = || {
        // A symbolic link is never removed. One such as /dev/stdout isn't truncated either, since
        // it may lead to a log that is only appended to.
        let is_link = path.is_symlink();
        let is_stream = is_link && ["/dev", "/proc"].iter().any(|folder| path.starts_with(folder));
        let file = File::options().create(true).append(true).open(path)?;
        match (file.metadata()?.is_file() && !is_stream, is_link) {
            (true, false) => std::fs::remove_file(path).or_else(|_| file.set_len(0)),
            (true, true) => file.set_len(0),
            (false, _) => Ok(()),
        }
    };
    clear().map_err(Error::input(path))
}
