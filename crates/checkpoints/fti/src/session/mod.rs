//! The state of one rank between `FTI_Init` and `FTI_Finalize`, and the taking of checkpoints.

mod configuration_lock;
mod execution;
mod kernels;
mod recovery;
mod start;

use crate::config::Config;
use crate::heads::Heads;
use crate::mpi::Mpi;
use crate::schedule::{KINDS, Schedule};
use crate::slices::Progress;
use crate::variables::{StoredImage, Types, Variables};
use crate::{REFUSED, lock, say};
use configuration_lock::ConfigurationLock;
use execution::{Execution, FRESH, KEPT, UNFINISHED};
use kernels::{Kernels, SavedLaunch};
use recovery::Restart;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Mutex, Once};
use std::time::Instant;
use warpguard_store::{Draft, Error, Image, Level, Manifest, Result, Store};

/// The IDs for which the latest `FTI_Protect` has failed.
pub static FAILED_PROTECTS: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// What a rank stores beside its variables. The field names are the stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    #[serde(flatten)]
    progress: Option<Progress>,
    launch: Option<SavedLaunch>,
    #[serde(default)]
    types: Types,
}

impl State {
    /// Reads an image's state. Version 1 has only the progress, or nothing.
    fn of(image: &Image) -> Result<State> {
        let state = Option::<State>::deserialize(image.state());
        state
            .map(Option::unwrap_or_default)
            .map_err(|error| Error(format!("fti.h didn't write this checkpoint: {error}")))
    }
}

/// A checkpoint that is being written.
pub struct OpenCheckpoint {
    draft: Draft,
    id: i32,
    /// The level to which the heads will raise the checkpoint. `None` if the ranks do all the work.
    later: Option<Level>,
    since: Instant,
}

pub struct Session {
    mpi: Mpi,
    config: Config,
    execution: Execution,
    store: Store,
    heads: Option<Heads>,
    schedule: Schedule,
    kernels: Kernels,
    restart: Option<Restart>,
    /// This is a restart, and the program has yet to call `FTI_Snapshot`. All ranks have the same value.
    awaits_first_snapshot: bool,
    /// A restart has found nothing to recover, and has begun a new execution.
    pub has_started_over: bool,
    /// The number of ranks, heads included.
    all_ranks: usize,
    /// Only rank 0 of all ranks, heads included, holds this lock.
    configuration_lock: Option<ConfigurationLock>,
    /// The latest checkpoint that was written or restored, and this rank's part once that is opened.
    latest: Option<Manifest>,
    stored: Option<StoredImage>,
    pub variables: Variables,
    /// The checkpoint between `FTI_InitICP` and `FTI_FinalizeICP`.
    pub incremental: Option<OpenCheckpoint>,
    /// The latest `FTI_InitICP` has failed.
    pub incremental_failed: bool,
}

impl OpenCheckpoint {
    pub fn add(&mut self, variables: &Variables, id: i32) -> Result<()> {
        if self.draft.has(id.into()) {
            return Err(Error(format!("{} is in this checkpoint already", variables.label(id))));
        }
        variables.save(&mut self.draft, id)
    }
}

impl Session {
    /// Prints a message that all ranks have, on rank 0 only.
    pub fn warn(&self, message: impl Display) {
        if self.store.team().rank() == 0 {
            say(message);
        }
    }

    /// Like [`warn`](Self::warn), but only if the configuration's verbosity asks for progress
    /// messages.
    fn inform(&self, message: impl Display) {
        if self.config.verbose {
            self.warn(message);
        }
    }

    /// Ends the job, which would otherwise go on with wrong data.
    pub fn abort(&self, error: impl Display) -> ! {
        say(format!("error: {error}. The job ends here, and its checkpoints are kept"));
        self.mpi.end(REFUSED)
    }

    /// Writes `failure` into the configuration, which decides whether the next run resumes.
    fn mark(&mut self, failure: i32) -> Result<()> {
        let team = self.store.team();
        team.agree(if team.rank() == 0 { self.execution.mark(failure) } else { Ok(()) })?;
        self.execution.failure = failure;
        Ok(())
    }

    fn wait_for_heads(&mut self) {
        match self.heads.as_mut().map(|heads| heads.wait(&mut self.store)) {
            Some(Ok(Some(raised))) => (self.latest, self.stored) = (Some(raised), None),
            Some(Err(error)) => {
                self.warn(format!("error: the latest checkpoint stays at level 1: {error}"))
            }
            _ => {}
        }
    }

    /// Starts a checkpoint. Returns `None` while a restart is on its way to the saved kernel, when
    /// none is taken.
    pub fn begin(
        &mut self,
        id: i32,
        level: Level,
        differential: bool,
    ) -> Result<Option<OpenCheckpoint>> {
        self.require_no_failed_load();
        if let Some(id) = lock(&FAILED_PROTECTS).first() {
            self.abort(format!(
                "a checkpoint would lack variable {id}, since FTI_Protect has failed for it"
            ));
        }
        if self.kernels.awaited.is_some() {
            return Ok(None);
        } else if self.incremental.is_some() {
            return Err(Error("another checkpoint is open; call FTI_FinalizeICP first".into()));
        }
        self.wait_for_heads();
        let (total, since) = (self.variables.bytes(), Instant::now());
        let differential = differential && self.config.differential;
        self.store.topology().require(level)?;
        let later =
            Some(level).filter(|level| !differential && !self.config.inline[*level as usize - 1]);
        let draft = match later {
            _ if differential => self.store.begin_differential(total),
            Some(_) => self.store.begin(Level::Local, total),
            None => self.store.begin(level, total),
        };
        Ok(Some(OpenCheckpoint { draft, id, later, since }))
    }

    pub fn commit(
        &mut self,
        OpenCheckpoint { mut draft, id, later, since }: OpenCheckpoint,
        state: State,
    ) -> Result<()> {
        let absent: Vec<i32> =
            self.variables.ids().filter(|variable| !draft.has((*variable).into())).collect();
        for &variable in &absent {
            if self
                .stored()
                .is_ok_and(|(stored, variables)| variables.find(&stored.image, variable).is_some())
            {
                let label = self.variables.label(variable);
                draft.fail(Error(format!(
                    "checkpoint {id} lacks {label}, which the one that it would replace has"
                )));
            }
        }
        let state = serde_json::to_value(State { types: self.variables.types.clone(), ..state });
        let manifest =
            self.store.commit(draft, id.into(), state.expect("it has only plain fields"))?;
        for label in absent.into_iter().map(|variable| self.variables.label(variable)) {
            say(format!("checkpoint {id} lacks {label}, so only FTI_RecoverVar can restore it"));
        }
        let (level, size) =
            (later.unwrap_or(manifest.level) as u8, manifest.stored() as f64 / f64::from(1 << 20));
        let rest = if later.is_some() { "; the heads do the rest" } else { "" };
        self.inform(format!(
            "checkpoint {id} of level {level} took {:.3?} for {size:.1} MiB{rest}",
            since.elapsed()
        ));
        if let Some((heads, level)) = self.heads.as_mut().zip(later) {
            heads.raise(&self.store, &manifest, level);
        }
        (self.latest, self.stored, self.restart) = (Some(manifest), None, None);
        self.mark(UNFINISHED)
    }

    /// Saves all protected variables. Returns whether a checkpoint was taken, as
    /// [`begin`](Self::begin) decides.
    pub fn checkpoint(
        &mut self,
        id: i32,
        level: Level,
        differential: bool,
        state: State,
    ) -> Result<bool> {
        let Some(mut checkpoint) = self.begin(id, level, differential)? else { return Ok(false) };
        self.variables.save_all(&mut checkpoint.draft);
        self.commit(checkpoint, state).map(|()| true)
    }

    /// Takes the kind of checkpoint that [`Schedule::due`] has given, if any. Returns whether one
    /// was taken.
    fn checkpoint_if(&mut self, due: u64, state: State) -> Result<bool> {
        let Some(&(level, differential)) = KINDS.get((due as usize).wrapping_sub(1)) else {
            return Ok(false);
        };
        let id = self.latest.as_ref().map_or(1, |manifest| (manifest.id as i32).wrapping_add(1));
        let taken = self.checkpoint(id, level, differential, state);
        self.schedule.taken(due);
        taken
    }

    /// `FTI_Snapshot`. Returns whether it took a checkpoint. The first call of a restart recovers
    /// instead, on each rank that has not done so.
    pub fn snapshot(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.awaits_first_snapshot) {
            let mut recovers = [u64::from(self.status() != FRESH)];
            self.store.team().all_reduce_max(&mut recovers);
            if self.status() != FRESH && self.recover().is_err() {
                self.require_no_failed_load();
            }
            if recovers != [0] {
                return Ok(false);
            }
        }
        static NO_INTERVAL: Once = Once::new();
        if !self.schedule.has_intervals() {
            NO_INTERVAL.call_once(|| self.warn("FTI_Snapshot will never save, since [Basic] sets no interval; give it one, such as `ckpt_l1 = 10`"));
        }
        let due = self.schedule.due_at_snapshot(self.store.team());
        self.checkpoint_if(due, State::default())
    }

    /// `FTI_Finalize`. It removes the checkpoints, except those that the configuration keeps,
    /// unless the restart has not loaded all variables.
    pub fn finish(mut self) -> Result<()> {
        if let Some(cause) = self.missed_kernel() {
            self.abort(cause);
        }
        self.wait_for_heads();
        self.heads.take().into_iter().for_each(|heads| heads.shut_down(&self.store));
        // All ranks meet here, so none removes what a slower one would need after a failure.
        let mut is_unused = [u64::from(!self.has_loaded_all() || self.kernels.awaited.is_some())];
        self.store.team().all_reduce_max(&mut is_unused);
        if is_unused != [0] {
            self.warn("the checkpoint is kept, since the program has not loaded all of it");
            return Ok(());
        }
        match self.latest.take().filter(|_| self.config.keep_last) {
            Some(latest) => self.store.raise(latest, Level::Global).and_then(|_| self.mark(KEPT)),
            None => self.mark(FRESH).map(|()| {
                self.store.clear();
                self.execution.remove_folders();
                self.configuration_lock.iter().for_each(ConfigurationLock::forget_refused_jobs);
            }),
        }
    }
}
