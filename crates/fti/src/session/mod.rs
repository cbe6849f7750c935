//! One rank's life between `FTI_Init` and `FTI_Finalize`.

mod kernels;
mod start;

use crate::config::{self, Config};
use crate::heads::Heads;
use crate::mpi::Mpi;
use crate::schedule::{KINDS, Schedule};
use crate::slices::{Progress, Slices};
use crate::variables::Variables;
use crate::{REFUSED, say};
use serde_json::Value;
use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::time::Instant;
use warpguard_checkpoint::{
    Draft, Error, Folder, Image, Level, Manifest, Places, Result, Store, make_folder, replace,
};

/// What `failure` in the configuration says.
const FRESH: i32 = 0;
const UNFINISHED: i32 = 1;
const KEPT: i32 = 2;

#[derive(Clone, Copy)]
enum Restart {
    None,
    /// The program has yet to recover its variables.
    Pending,
    /// It has tried, and they didn't fit. It may try again, but not save over what it couldn't use.
    Unfit,
    /// The program has yet to come to this kernel, and until then its state is none that may be saved.
    InKernel {
        progress: Progress,
        recovered: bool,
    },
    /// What is on the disk can't be used, and must stay as it is.
    Refused,
}

struct Execution {
    /// The configuration.
    file: PathBuf,
    name: String,
    places: Places,
    failure: i32,
    /// Rank 0 holds it, so that no second job resumes the execution.
    lock: Option<Folder>,
}

impl Execution {
    /// Finds out now what the first checkpoint would, hours later.
    fn check(&mut self, leads: bool) -> Result<()> {
        let Places { local, global, meta } = &self.places;
        for folder in [local, global, meta]
            .into_iter()
            .take(if leads { 3 } else { 1 })
            .filter_map(|own| own.ancestors().nth(2))
        {
            make_folder(folder)?;
        }
        if leads {
            let running = || {
                Error(format!(
                    "another job is running the execution {}; give each job a configuration of its own",
                    self.name
                ))
            };
            self.lock = Some(Folder::take(meta)?.ok_or_else(running)?);
        }
        if leads && self.failure == FRESH { self.mark(FRESH) } else { Ok(()) }
    }

    fn mark(&self, failure: i32) -> Result<()> {
        let text = fs::read(&self.file).map_err(Error::io(&self.file))?;
        let marked = config::with_restart(&text, failure, &self.name);
        let explained = |error| {
            Error(format!(
                "{error}; this file and its folder must be writable, since it names the execution to resume"
            ))
        };
        if marked == text { Ok(()) } else { replace(&self.file, &marked, 0).map_err(explained) }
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
    slices: Slices,
    restart: Restart,
    /// The latest checkpoint that was written or restored, and this rank's part once that is opened.
    latest: Option<Manifest>,
    image: Option<Image>,
    pub variables: Variables,
    pub incremental: Option<Begun>,
    /// The latest `FTI_InitICP` has failed.
    pub not_begun: bool,
}

impl Begun {
    pub fn add(&mut self, variables: &Variables, id: i32) -> Result<()> {
        if self.draft.has(id.into()) {
            return Err(Error(format!("variable {id} is in this checkpoint already")));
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

    pub fn status(&self) -> i32 {
        match self.restart {
            Restart::None | Restart::InKernel { recovered: true, .. } => FRESH,
            _ => self.execution.failure,
        }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.restart, Restart::Refused)
    }

    fn mark(&mut self, failure: i32) -> Result<()> {
        let team = self.store.team();
        team.agree(if team.rank() == 0 { self.execution.mark(failure) } else { Ok(()) })?;
        self.execution.failure = failure;
        Ok(())
    }

    fn wait_for_heads(&mut self) {
        match self.heads.as_mut().map(|own| own.wait(&mut self.store)) {
            Some(Ok(Some(raised))) => (self.latest, self.image) = (Some(raised), None),
            Some(Err(error)) => {
                self.warn(format!("error: the latest checkpoint stays at level 1: {error}"))
            }
            _ => {}
        }
    }

    /// `None` on the way to the kernel that the restart goes on in.
    pub fn begin(&mut self, id: i32, level: Level, differential: bool) -> Result<Option<Begun>> {
        match self.restart {
            Restart::Refused | Restart::Unfit => {
                return Err(Error(
                    "the restart failed, so the checkpoints are left as they are".into(),
                ));
            }
            Restart::InKernel { .. } => return Ok(None),
            _ if self.incremental.is_some() => {
                return Err(Error("another checkpoint is open; call FTI_FinalizeICP first".into()));
            }
            _ => {}
        }
        self.wait_for_heads();
        let (total, since) = (self.variables.bytes(), Instant::now());
        let differential = differential && self.config.differential;
        self.store.topology().require(level)?;
        let later =
            Some(level).filter(|own| !differential && !self.config.inline[*own as usize - 1]);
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
        state: Value,
    ) -> Result<()> {
        let absent: Vec<i32> =
            self.variables.ids().filter(|own| !draft.has((*own).into())).collect();
        for &variable in &absent {
            if self.stored().is_ok_and(|own| own.0.variable(variable.into()).is_some()) {
                draft.fail(Error(format!("checkpoint {id} lacks variable {variable}, which the one that it would replace has")));
            }
        }
        let manifest = self.store.commit(draft, id.into(), state)?;
        for variable in absent {
            say(format!(
                "checkpoint {id} lacks variable {variable}, so only FTI_RecoverVar can restore it"
            ));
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
        (self.latest, self.image, self.restart) = (Some(manifest), None, Restart::None);
        self.mark(UNFINISHED)
    }

    /// Gives whether it took one.
    pub fn checkpoint(
        &mut self,
        id: i32,
        level: Level,
        differential: bool,
        state: Value,
    ) -> Result<bool> {
        let Some(mut begun) = self.begin(id, level, differential)? else { return Ok(false) };
        self.variables.save_all(&mut begun.draft);
        self.commit(begun, state).map(|()| true)
    }

    /// `due` is from the schedule.
    fn checkpoint_if(&mut self, due: u64, state: Value) -> Result<bool> {
        let Some(&(level, differential)) = KINDS.get((due as usize).wrapping_sub(1)) else {
            return Ok(false);
        };
        let id = self.latest.as_ref().map_or(1, |own| (own.id as i32).wrapping_add(1));
        let taken = self.checkpoint(id, level, differential, state);
        self.schedule.taken(due);
        taken
    }

    pub fn snapshot(&mut self) -> Result<bool> {
        let due = self.schedule.due_at_snapshot(self.store.team());
        self.checkpoint_if(due, Value::Null)
    }

    /// This rank's part of the latest checkpoint, and its variables.
    pub fn stored(&mut self) -> Result<(&Image, &mut Variables)> {
        let image = match &mut self.image {
            Some(image) => image,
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
                unopened.insert(self.store.open(latest).or_else(moved)?)
            }
        };
        Ok((image, &mut self.variables))
    }

    /// Without `all`, only the variables that are protected so far.
    fn load(&mut self, all: bool) -> Result<()> {
        self.wait_for_heads();
        let matching = self.stored().and_then(|(image, variables)| variables.matching(image, all));
        let matching = self.store.team().agree(matching)?;
        let loaded = self
            .stored()
            .and_then(|(image, _)| matching.iter().try_for_each(|(id, own)| own.load(image, *id)));
        loaded.unwrap_or_else(|error| self.abort(format!("the recovery broke off: {error}")));
        Ok(())
    }

    pub fn recover(&mut self) -> Result<()> {
        if self.is_refused() {
            return Err(Error("the restart failed".into()));
        }
        let in_kernel = matches!(self.restart, Restart::InKernel { .. });
        let loaded = self.load(!in_kernel).map(|()| self.recovered());
        if matches!(self.restart, Restart::Pending) {
            self.restart = Restart::Unfit;
        }
        loaded
    }

    /// For a program that can't mend what was wrong, since it doesn't know of the recovery.
    pub fn refuse(&mut self) {
        self.restart = Restart::Refused;
    }

    pub fn recovered(&mut self) {
        match &mut self.restart {
            Restart::InKernel { recovered, .. } => *recovered = true,
            own @ (Restart::Pending | Restart::Unfit) => *own = Restart::None,
            _ => {}
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if let Restart::InKernel { progress, .. } = self.restart {
            self.abort(format!(
                "the restart never came to kernel {}, so the results are wrong",
                progress.kernel
            ));
        }
        self.wait_for_heads();
        self.heads.take().into_iter().for_each(|own| own.dismiss(&self.store));
        // No rank may remove what a slower one would need after a failure.
        self.store.team().barrier();
        match self.latest.take().filter(|_| self.config.keep_last) {
            _ if matches!(self.restart, Restart::Refused | Restart::Unfit) => Ok(()),
            Some(latest) => self.store.raise(latest, Level::Global).and_then(|_| self.mark(KEPT)),
            None => self.mark(FRESH).map(|()| {
                self.store.clear();
                self.execution.lock.take().into_iter().for_each(Folder::give_up);
                let Places { local, global, meta } = &self.execution.places;
                [local, global, meta]
                    .into_iter()
                    .flat_map(|own| own.ancestors().take(2))
                    .for_each(|own| _ = fs::remove_dir(own));
            }),
        }
    }
}
