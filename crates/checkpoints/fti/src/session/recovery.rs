//! Loading variables. No call here involves another rank, so ranks may load at different times and in different ways.

use super::execution::FRESH;
use super::{Session, State};
use crate::variables::{StoredImage, Variables};
use std::collections::BTreeSet;
use warpguard_store::{Error, Level, Manifest, Result};

/// The state of a restart, from `FTI_Init` until it has resumed its kernel or taken a checkpoint.
#[derive(Default)]
pub struct Restart {
    /// The IDs of the checkpoint's variables that the program has yet to load.
    pub unloaded: BTreeSet<i32>,
    /// `FTI_Recover` has succeeded, so `FTI_Status` is 0.
    pub has_recovered: bool,
    /// Why a load has failed, with the variable's ID if the load was of one variable. A later load
    /// that succeeds may clear it.
    pub failure: Option<(Option<i32>, Error)>,
}

impl Session {
    pub fn status(&self) -> i32 {
        if self.restart.as_ref().is_some_and(|restart| !restart.has_recovered) {
            self.execution.failure
        } else {
            FRESH
        }
    }

    /// Whether the program has the checkpoint's state, or there was none.
    pub(super) fn has_loaded_all(&self) -> bool {
        self.restart.as_ref().is_none_or(|restart| restart.unloaded.is_empty())
    }

    /// This rank's part of the latest checkpoint, and its variables.
    pub fn stored(&mut self) -> Result<(&StoredImage, &mut Variables)> {
        let stored = match &mut self.stored {
            Some(stored) => stored,
            unopened => {
                let latest = self
                    .latest
                    .as_ref()
                    .ok_or_else(|| Error("there is no checkpoint to recover from".into()))?;
                // The heads may have moved it by now.
                let moved = |error| {
                    self.store
                        .open(&Manifest { level: Level::Global, ..latest.clone() })
                        .map_err(|_| error)
                };
                let image = self.store.open(latest).or_else(moved)?;
                unopened.insert(StoredImage { types: State::of(&image)?.types, image })
            }
        };
        Ok((stored, &mut self.variables))
    }

    fn copy_in(&mut self, id: i32) -> Result<()> {
        let (stored, variables) = self.stored()?;
        let (stored_id, region) = variables.matching(stored, id)?;
        region.load(&stored.image, stored_id)
    }

    /// Loads these variables. None is changed unless all match the checkpoint's.
    fn load(&mut self, ids: &[i32]) -> Result<()> {
        let (stored, variables) = self.stored()?;
        ids.iter().try_for_each(|id| variables.matching(stored, *id).map(drop))?;
        for &id in ids {
            // The heads may move the file meanwhile, so a second try opens it anew.
            let loaded = self.copy_in(id).or_else(|_| {
                self.stored = None;
                self.copy_in(id)
            });
            loaded.unwrap_or_else(|error| self.abort(format!("the recovery broke off: {error}")));
            self.restart.iter_mut().for_each(|restart| _ = restart.unloaded.remove(&id));
        }
        Ok(())
    }

    /// Loads every variable. The protected variables must be exactly those of the checkpoint.
    pub(super) fn load_all(&mut self) -> Result<()> {
        let (stored, variables) = self.stored()?;
        let saved = stored.image.variables().iter().map(|variable| variables.id_for(variable));
        let ids: BTreeSet<i32> = saved.chain(variables.ids()).collect();
        self.load(&Vec::from_iter(ids))
    }

    /// Loads the variables that match the checkpoint's. On the way to a saved kernel, the program
    /// may not have protected all of them yet.
    fn load_matching(&mut self) -> Result<()> {
        let (stored, variables) = self.stored()?;
        let ids: Vec<i32> =
            variables.ids().filter(|id| variables.matching(stored, *id).is_ok()).collect();
        self.load(&ids)
    }

    pub fn recover(&mut self) -> Result<()> {
        let loaded =
            if self.kernels.awaited.is_some() { self.load_matching() } else { self.load_all() };
        if let Some(restart) = &mut self.restart {
            restart.has_recovered |= loaded.is_ok();
            restart.failure = loaded.clone().err().map(|error| (None, error));
        }
        loaded
    }

    pub fn recover_variable(&mut self, id: i32) -> Result<()> {
        let loaded = self.load(&[id]);
        if let Some(restart) = &mut self.restart {
            let is_mended = |(failed, _): &mut (Option<i32>, Error)| {
                *failed == Some(id) || restart.unloaded.is_empty()
            };
            match &loaded {
                Ok(()) => _ = restart.failure.take_if(is_mended),
                // A program may ask for a variable that the checkpoint lacks, and go on without it.
                Err(error) if restart.unloaded.contains(&id) => {
                    _ = restart.failure.get_or_insert((Some(id), error.clone()))
                }
                Err(_) => {}
            }
        }
        loaded
    }

    /// A job that couldn't load its checkpoint must not save over it, nor run on without saving.
    pub(super) fn require_no_failed_load(&self) {
        if let Some((_, error)) = self.restart.as_ref().and_then(|restart| restart.failure.as_ref())
        {
            let file = self.execution.file.display();
            self.abort(format!("the checkpoint couldn't be loaded: {error}. To start afresh, set `failure = 0` in {file}"));
        }
    }
}
