//! What the `warpguard` command does to a folder of checkpoints, before and after the program runs.

use crate::host_inputs;
use crate::log::Log;
use crate::position::{Conventions, Position};
use std::path::Path;
use warpguard_store::{Error, Manifest, Result, Store, inspect};

/// Returns the latest checkpoint in `folder`, if there is one. The times and random numbers that it
/// has logged are put into `exchange`, for the restart to read.
pub fn prepare_run(folder: &Path, exchange: &Path) -> Result<Option<Manifest>> {
    let name = folder.canonicalize().map_err(Error::io(folder))?;
    let mut found = inspect(&[folder.to_owned()], false)?.into_iter().rev();
    let latest =
        found.find_map(|found| found.manifest.filter(|_| Path::new(&found.execution) == name));
    let log = latest.as_ref().and_then(|manifest| {
        let len = manifest.log?.len;
        Some(manifest.check_log(folder).and_then(|()| Log::open(folder, len)))
    });
    host_inputs::unpack(exchange, log.transpose()?).map(|()| latest)
}

/// Saves a checkpoint of the job's start, for a program that has not used the device.
pub fn save_start(folder: &Path) -> Result<()> {
    let mut store = Store::alone(folder);
    store.recover(|_| {})?;
    let mut draft = store.begin_differential(0);
    draft.log = Some(Log::open(folder, 0)?.sync()?);
    store
        .commit(draft, 0, Position { blocks: 0, conventions: Conventions::CURRENT }.to_json())
        .map(drop)
}
