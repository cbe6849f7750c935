//! Checkpoints as seen from outside the program: `run --checkpoint`, `checkpoint list` and
//! `checkpoint verify`.

mod files;
mod ranks;
mod rehearsal;
mod run;

pub(crate) use rehearsal::why_not_resumable;
pub(crate) use run::run;
pub use run::{CheckpointDetails, CheckpointSummary, UninterruptedKernel};

use serde::Serialize;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_store::{Condition, Found, utc};

fn input(error: warpguard_store::Error) -> Error {
    Error::Input(error.0)
}

/// One row of `checkpoint list`. The field names are its JSON keys. The optional fields are `None`
/// if the checkpoint has no intact manifest.
#[derive(Debug, Clone, Serialize)]
pub struct CheckpointInfo {
    pub execution: String,
    pub number: u64,
    pub id: Option<i64>,
    pub level: Option<u8>,
    pub ranks: Option<usize>,
    pub bytes: Option<u64>,
    pub differential: Option<bool>,
    pub time: Option<String>,
    pub condition: Condition,
    pub problems: Vec<String>,
}

/// Lists the checkpoints in `folders`. With `verify`, it reads every byte of them.
pub fn checkpoints(folders: &[PathBuf], verify: bool) -> Result<Vec<CheckpointInfo>> {
    let listed = |Found { execution, number, manifest, mut condition, mut problems }| {
        let manifest = manifest.as_ref();
        if verify && let Err(error) = files::read_journal(Path::new(&execution), manifest) {
            condition = Condition::Broken;
            problems.push(error.to_string());
        }
        CheckpointInfo {
            execution,
            number,
            id: manifest.map(|manifest| manifest.id),
            level: manifest.map(|manifest| manifest.level as u8),
            ranks: manifest.map(|manifest| manifest.ranks.len()),
            bytes: manifest.map(|manifest| manifest.stored()),
            differential: manifest.map(|manifest| !manifest.bases.is_empty()),
            time: manifest.map(|manifest| utc(manifest.time)),
            condition,
            problems,
        }
    };
    Ok(warpguard_store::inspect(folders, verify).map_err(input)?.into_iter().map(listed).collect())
}

/// The compiler's flags for the C library: for compiling, and for linking.
pub fn library_flags() -> Result<(String, String)> {
    let folder = warpguard_launcher::checkpoint_library()?;
    Ok((
        format!("-I{}", folder.display()),
        format!("-L{} -lwarpguard_fti -ldl -lpthread -lm", folder.display()),
    ))
}
