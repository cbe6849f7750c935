//! The execution that the configuration file names, and the lock that keeps a second job from it.

use super::configuration_lock::must_be_writable;
use crate::config::{self, Config};
use std::fs;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;
use warpguard_store::{Error, Folder, PLACES, Result, StoreFolders, make_folder, replace, utc};

/// The values of `failure` in the configuration: start afresh, resume an unfinished execution, or
/// resume from the last checkpoint of a finished one.
pub const FRESH: i32 = 0;
pub const UNFINISHED: i32 = 1;
pub const KEPT: i32 = 2;

/// A job from its first start through all its restarts, with the folders of its checkpoints.
pub struct Execution {
    /// The configuration file.
    pub file: PathBuf,
    pub name: String,
    pub places: StoreFolders,
    pub failure: i32,
    /// Rank 0 holds it, so that no second job resumes the execution.
    lock: Option<Folder>,
}

/// The name of a new execution: the time, and this process's ID.
pub fn new_name() -> String {
    let now = utc(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    format!("{}_{}", now.replace(' ', "_").replace(':', "-"), std::process::id())
}

impl Execution {
    pub fn new(
        file: PathBuf,
        config: &Config,
        node: usize,
        name: String,
        failure: i32,
    ) -> Execution {
        let mut folders = config.folders.clone();
        folders[0].extend(config.simulated_node_size.map(|_| format!("node{node}")));
        let [local, global, meta] =
            std::array::from_fn(|at| folders[at].join(&name).join(PLACES[at]));
        Execution { file, name, places: StoreFolders { local, global, meta }, failure, lock: None }
    }

    /// Makes the folders, and takes the lock if this rank `leads`. So a folder that can't be
    /// written shows now, and not hours later at the first checkpoint.
    pub fn claim(&mut self, leads: bool) -> Result<()> {
        let StoreFolders { local, global, meta } = &self.places;
        let places = [local, global, meta].into_iter().take(if leads { 3 } else { 1 });
        places.filter_map(|place| place.ancestors().nth(2)).try_for_each(make_folder)?;
        if leads {
            let running = || {
                Error(format!(
                    "another job is running the execution {}; give each job a configuration of its own",
                    self.name
                ))
            };
            self.lock = Some(Folder::take(meta)?.ok_or_else(running)?);
        }
        Ok(())
    }

    /// Writes `failure` and this execution's name into the configuration.
    pub fn mark(&self, failure: i32) -> Result<()> {
        let text = fs::read(&self.file).map_err(Error::io(&self.file))?;
        let marked = config::with_restart(&text, failure, &self.name);
        if marked == text {
            Ok(())
        } else {
            replace(&self.file, &marked, 0).map_err(must_be_writable)
        }
    }

    /// Removes the lock, and those of its folders that are empty.
    pub fn remove_folders(&mut self) {
        self.lock.take().into_iter().for_each(Folder::give_up);
        let StoreFolders { local, global, meta } = &self.places;
        let folders = [local, global, meta].into_iter().flat_map(|place| place.ancestors().take(2));
        folders.for_each(|folder| _ = fs::remove_dir(folder));
    }
}
