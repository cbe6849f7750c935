//! One rank's life between `FTI_Init` and `FTI_Finalize`.

mod configuration_lock;
mod execution;
mod kernels;
mod recovery;
mod start;

use crate::api::{FAILED_PROTECTS, lock};
use crate::config::Config;
use crate::heads::Heads;
use crate::mpi::Mpi;
use crate::schedule::{KINDS, Schedule};
use crate::slices::Progress;
use crate::variables::{Stored, Types, Variables};
use crate::{REFUSED, say};
use configuration_lock::ConfigurationLock;
use execution::{Execution, FRESH, KEPT, UNFINISHED};
use kernels::{Kernels, SavedLaunch};
use recovery::Restart;
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::sync::Once;
use std::time::Instant;
use warpguard_store::{Draft, Error, Image, Level, Manifest, Result, Store};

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
    /// Version 1 has only the progress, or nothing.
    fn of(image: &Image) -> Result<State> {
        let state = Option::<State>::deserialize(image.state());
        state
            .map(Option::unwrap_or_default)
            .map_err(|error| Error(format!("fti.h didn't write this checkpoint: {error}")))
    }
}

/// A checkpoint that is being written.
pub struct Begun {
    draft: Draft,
    id: i32,
    /// The level that the heads will take it to.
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
    /// Only rank 0 of all holds it.
    configuration_lock: Option<ConfigurationLock>,
    /// The latest checkpoint that was written or restored, and this rank's part once that is opened.
    latest: Option<Manifest>,
    stored: Option<Stored>,
    pub variables: Variables,
    pub incremental: Option<Begun>,
    /// The latest `FTI_InitICP` has failed.
    pub not_begun: bool,
}

impl Begun {
    pub fn add(&mut self, variables: &Variables, id: i32) -> Result<()> {
        if self.draft.has(id.into()) {
            return Err(Error(format!("{} is in this checkpoint already", variables.label(id))));
        }
        variables.save(&mut self.draft, id)
    }
}

impl Session {
    /// For what all ranks know.
    pub fn warn(&self, message: impl Display) {
        if self.store.team().rank() == 0 {
            say(message);
        }
    }

    fn tell(&self, message: impl Display) {
        if self.config.chatty {
            self.warn(message);
        }
    }

    /// Ends the job, which would otherwise go on with wrong data.
    pub fn abort(&self, error: impl Display) -> ! {
        say(format!("error: {error}. The job ends here, and its checkpoints are kept"));
        self.mpi.end(REFUSED)
    }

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

    /// `None` on the way to the kernel that the restart goes on in.
    pub fn begin(&mut self, id: i32, level: Level, differential: bool) -> Result<Option<Begun>> {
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
        Ok(Some(Begun { draft, id, later, since }))
    }

    pub fn commit(
        &mut self,
        Begun { mut draft, id, later, since }: Begun,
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
        self.tell(format!(
            "checkpoint {id} of level {level} took {:.3?} for {size:.1} MiB{rest}",
            since.elapsed()
        ));
        if let Some((heads, level)) = self.heads.as_mut().zip(later) {
            heads.raise(&self.store, &manifest, level);
        }
        (self.latest, self.stored, self.restart) = (Some(manifest), None, None);
        self.mark(UNFINISHED)
    }

    /// Gives whether it took one.
    pub fn checkpoint(
        &mut self,
        id: i32,
        level: Level,
        differential: bool,
        state: State,
    ) -> Result<bool> {
        let Some(mut begun) = self.begin(id, level, differential)? else { return Ok(false) };
        self.variables.save_all(&mut begun.draft);
        self.commit(begun, state).map(|()| true)
    }

    /// `due` is from the schedule.
    fn checkpoint_if(&mut self, due: u64, state: State) -> Result<bool> {
        let Some(&(level, differential)) = KINDS.get((due as usize).wrapping_sub(1)) else {
            return Ok(false);
        };
        let id = self.latest.as_ref().map_or(1, |manifest| (manifest.id as i32).wrapping_add(1));
        let taken = self.checkpoint(id, level, differential, state);
        self.schedule.taken(due);
        taken
    }

    /// Gives whether it took a checkpoint. The first call of a restart recovers, on each rank that has yet to.
    pub fn snapshot(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.awaits_first_snapshot) {
            let mut recovers = [u64::from(self.status() != FRESH)];
            self.store.team().largest(&mut recovers);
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

    pub fn finish(mut self) -> Result<()> {
        if let Some(cause) = self.missed_kernel() {
            self.abort(cause);
        }
        self.wait_for_heads();
        self.heads.take().into_iter().for_each(|heads| heads.dismiss(&self.store));
        // All ranks meet here, so none removes what a slower one would need after a failure.
        let mut is_unused = [u64::from(!self.has_loaded_all() || self.kernels.awaited.is_some())];
        self.store.team().largest(&mut is_unused);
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
