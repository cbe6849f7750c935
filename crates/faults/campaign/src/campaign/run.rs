//! Runs the trials that a store lacks for a goal.

use super::{Campaign, sites};
use crate::ledger::Ledger;
use crate::workers;
use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Instant;
use warpguard_error::{Error, Result};
use warpguard_fault::Outcome;
use warpguard_results::Look;
use warpguard_results::{Goal, Invalid, Provenance, Setup, Shard, Store, Summary};

/// The trials that go through the recording together.
const BATCH: u64 = 1 << 16;
/// Of the stored trials in the real program, this many of each outcome run again before any is reused.
const REPEATED_PER_OUTCOME: u32 = 5;

/// How far a campaign has come.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub done: u64,
    /// It may grow, where the campaign stops by itself.
    pub total: u64,
    /// Of `done`, those that an earlier command finished.
    pub resumed: u64,
}

/// One command's part in a campaign.
pub struct Asked {
    pub goal: Goal,
    /// What is known to make the experiment invalid before any trial.
    pub invalid: Vec<Invalid>,
    pub setup: Setup,
    pub provenance: Provenance,
}

impl Campaign<'_> {
    /// A resumed campaign must draw as it did before, although counts vary for kernels that wait for
    /// each other.
    fn agree_with(&mut self, store: &Store) -> Result<()> {
        if let Some(own) = &self.census {
            match store.get("census")? {
                None => store.set("census", own)?,
                stored => self.census = stored,
            }
            self.trials.lanes = sites::lanes(&self.trials.settings, self.census.as_ref());
        }
        if let Some(stored) = store.population()? {
            self.population = stored;
            return Ok(());
        }
        if !store.is_empty()? {
            // Results of version 1 are a uniform sample, and stay one.
            let stored = store.get::<Option<Vec<u64>>>("sites")?.flatten();
            self.population = sites::population(&self.trials, &self.plain_sites, stored)?;
            self.population.strata.allocate_uniformly();
        }
        store.set_population(&self.population)
    }

    /// Hashes of files don't cover all that a program goes by, such as its environment or a file that only a
    /// faulty run reads. So some of the stored trials run again, and must end as they did.
    fn require_stored_trials_to_repeat(&self, store: &Store) -> Result<()> {
        if self.trials.program.is_none() || self.trials.baseline.unsteady {
            return Ok(());
        }
        for stored in [Outcome::Masked, Outcome::Tolerable, Outcome::Sdc, Outcome::Detected] {
            for id in store.faults_in_program(stored, REPEATED_PER_OUTCOME)? {
                let fault = id.parse().map_err(|error| Error::Input(format!("{id}: {error}")))?;
                let repeat = || Ok::<_, Error>(self.trials.rerun()?.trial(&fault)?.0);
                let now = repeat()?;
                // A fault may cause a race, whose outcome varies.
                if now != stored && repeat()? == now {
                    return Err(Error::Input(format!(
                        "the stored trial {id} was {}, and is now {}, so the program's environment or files have changed; \
                         choose another --out, or remove {}",
                        stored.name(),
                        now.name(),
                        store.folder().display()
                    )));
                }
            }
        }
        Ok(())
    }

    /// If `store` is that of a shard, it runs only the shard's own trials.
    pub fn run(
        &mut self,
        store: &Store,
        Asked { goal, invalid, setup, mut provenance }: Asked,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Summary> {
        self.agree_with(store)?;
        if !std::mem::replace(&mut self.has_run, true) {
            self.require_stored_trials_to_repeat(store)?;
        }
        store.set("summary", &None::<Summary>)?;
        store.set("merged", &false)?;
        let (started, earlier_seconds) = (Instant::now(), store.get("seconds")?.unwrap_or(0.0));
        let shard = store.identity()?.and_then(|identity| identity.shard);
        let (own, sampler) = (shard.unwrap_or(Shard::WHOLE), self.population.sampler());
        let ledger = Ledger::new(self.trials.script, &self.population, &self.trials.settings.judge);
        let books = RefCell::new((ledger, Progress { done: 0, total: 0, resumed: 0 }, progress));
        let mut last = None;
        loop {
            let (reached, total) = {
                let (ledger, state, _) = &mut *books.borrow_mut();
                let Some(look) = goal.next(last, &ledger.strata) else { break };
                last = Some(look);
                (std::mem::replace(&mut state.total, own.share_of(look.trials)), state.total)
            };
            let batches = (reached..total).step_by(BATCH as usize).map(|start| {
                let (ledger, state, progress) = &mut *books.borrow_mut();
                let (batch, mut finished) = (start..total.min(start + BATCH), HashSet::new());
                store.rows_of(&(own.trial(start)..own.trial(batch.end - 1) + 1), |row| {
                    finished.insert(row.trial);
                    ledger.add_row(&row);
                    Ok(())
                })?;
                state.done += finished.len() as u64;
                state.resumed += finished.len() as u64;
                progress(*state);
                let missing = batch.map(|nth| own.trial(nth)).filter(|own| !finished.contains(own));
                Ok(missing.map(|trial| sampler.draw(self.trials.settings.seed, trial)).collect())
            });
            workers::run(&self.trials, &mut self.workers, batches, |trials| {
                let (ledger, state, progress) = &mut *books.borrow_mut();
                store.insert(trials, earlier_seconds + started.elapsed().as_secs_f64())?;
                trials.iter().for_each(|(_, trial)| ledger.add(trial));
                state.done += trials.len() as u64;
                progress(*state);
                Ok(())
            })?;
        }
        let (ledger, state, _) = books.into_inner();
        let Look { trials: end, tail } = last.expect("every goal has a first look");
        store.set("end", &end)?;
        crate::hit_lines::add_lines(&mut provenance, self.trials.script, &ledger, store)?;
        store.set_provenance(&provenance)?;
        let counted = self.summarise(store, &ledger, state)?;
        let mut summary = Summary { shard, invalid, tail, setup: Some(setup), ..counted };
        summary.conclude(goal.limit);
        if goal.excess(&summary.strata, tail) > 1.0 {
            let trials = summary.trials;
            summary
                .notes
                .push(format!("the interval is still wider than --margin after {trials} trials"));
        }
        if store.len()? > summary.trials {
            summary.notes.push(
                "the folder also holds trials of a larger -n, which this verdict leaves out".into(),
            );
        }
        store.set_summary(&summary).map(|()| summary)
    }
}
