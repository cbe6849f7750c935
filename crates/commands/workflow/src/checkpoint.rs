//! `run --checkpoint`, from outside the program; and `checkpoint list` and `verify`.

mod files;
mod ranks;
mod rehearsal;
mod run;

pub(crate) use rehearsal::why_not_resumable;
pub(crate) use run::run;
pub use run::{CheckpointDetails, Checkpointed, Uninterrupted};

use serde::Serialize;
use std::path::{Path, PathBuf};
use warpguard_error::{Error, Result};
use warpguard_store::{Condition, Found, utc};

fn input(error: warpguard_store::Error) -> Error {
    Error::Input(error.0)
}

/// The field names are its JSON. Those that may be `None` are where no manifest is whole.
#[derive(Debug, Clone, Serialize)]
pub struct Listed {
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

/// With `verify`, it reads every byte of them.
pub fn checkpoints(folders: &[PathBuf], verify: bool) -> Result<Vec<Listed>> {
    let listed = |Found { execution, number, manifest, mut condition, mut problems }| {
        let manifest = manifest.as_ref();
        if verify && let Err(error) = files::read_journal(Path::new(&execution), manifest) {
            condition = Condition::Broken;
            problems.push(error.to_string());
        }
        Listed {
            execution,
            number,
            id: manifest.map(|own| own.id),
            level: manifest.map(|own| own.level as u8),
            ranks: manifest.map(|own| own.ranks.len()),
            bytes: manifest.map(|own| own.stored()),
            differential: manifest.map(|own| !own.bases.is_empty()),
            time: manifest.map(|own| utc(own.time)),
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
