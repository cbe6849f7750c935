//! Keeps a configuration file to one job.
//!
//! A file names one execution, so two jobs that shared it would both resume the one that saved last. The file itself
//! is replaced when it is rewritten, so the lock is in a folder beside it. A job that is refused leaves a marker
//! there, which keeps it from resuming the other job's execution later.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use twox_hash::XxHash3_64;
use warpguard_store::{Error, Folder, Result};

/// The file that identifies the job that has last run from the configuration.
const OWNER: &str = "owner";
/// The start of a marker's name.
const REFUSED: &str = "refused-";
/// The variables in which schedulers number the tasks of a job array.
const TASK_NUMBERS: [&str; 5] =
    ["SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX", "SGE_TASK_ID"];
const REMEDY: &str = "give each job a configuration of its own";

pub struct ConfigurationLock(Folder);

/// Adds to an error why the configuration has to be writable.
pub fn must_be_writable(error: Error) -> Error {
    Error(format!(
        "{error}; the configuration and its folder must be writable, since it names the execution to resume"
    ))
}

/// A hash of this job's folder, command line and task number.
fn this_job() -> String {
    let folder = std::env::current_dir().unwrap_or_default().into_os_string();
    let tasks = TASK_NUMBERS.map(|name| std::env::var_os(name).unwrap_or_default());
    let words: Vec<OsString> = std::env::args_os().chain(tasks).chain([folder]).collect();
    format!("{:016x}", XxHash3_64::oneshot(words.join("\0".as_ref()).as_encoded_bytes()))
}

impl ConfigurationLock {
    pub fn take(file: &Path) -> Result<ConfigurationLock> {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let path = file.with_file_name(format!(".{name}.lock"));
        let Some(folder) = Folder::take(&path).map_err(must_be_writable)? else {
            let marker = path.join(format!("{REFUSED}{}", this_job()));
            fs::write(&marker, "").map_err(Error::io(&marker))?;
            return Err(Error(format!("another job is running from {}; {REMEDY}", file.display())));
        };
        Ok(ConfigurationLock(folder))
    }

    /// Makes this job the owner. It fails for a restart of a job that was refused while the owner ran.
    pub fn become_owner(&self, is_restart: bool) -> Result<()> {
        let (folder, job) = (&self.0.path, this_job());
        let (owner, marker) = (folder.join(OWNER), folder.join(format!("{REFUSED}{job}")));
        if fs::read_to_string(&owner).is_ok_and(|owner| owner == job) {
            return Ok(());
        } else if is_restart && marker.exists() {
            return Err(Error(format!(
                "the checkpoint is of another job, which ran from this configuration when this one was first started; {REMEDY}, or remove {} to resume it",
                marker.display()
            )));
        } else if is_restart {
            // Programs for FTI are often restarted with other arguments, so this can't be refused.
            crate::say(
                "the checkpoint was saved with another command line, folder or copy of the configuration; if this is a new job, stop it, and set `failure = 0`",
            );
        }
        fs::write(&owner, job).map_err(Error::io(&owner))
    }

    /// The execution has ended and its checkpoints are removed, so no job can resume it.
    pub fn forget_refused_jobs(&self) {
        let entries = fs::read_dir(&self.0.path).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(REFUSED))
            .for_each(|entry| _ = fs::remove_file(entry.path()));
    }
}
