//! Runs the trials that a store lacks for a goal.

use super::{Campaign, sites};
use crate::trial_counts::TrialCounts;
use crate::{hit_lines, workers};
use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Instant;
use warpguard_error::{Error, Result};
use warpguard_fault::{Outcome, TRIALS_PER_THREAD, in_parallel};
use warpguard_replay::BlackBoxRole;
use warpguard_results::{Goal, Invalid, Look, Provenance, Setup, Shard, Store, Summary};

/// The most trials that go through the recording together.
const BATCH: u64 = 1 << 16;
/// Of the stored trials in the real program, this many of each outcome run again before any is reused.
const REPEATED_PER_OUTCOME: u32 = 5;

/// How far a campaign has come.
#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub done: u64,
    /// The total may grow, in a campaign that decides by itself when to stop.
    pub total: u64,
    /// Of `done`, those that an earlier command finished.
    pub resumed: u64,
}

/// What one command asks of a campaign.
pub struct RunRequest {
    pub goal: Goal,
    /// What is known to make the experiment invalid before any trial.
    pub invalid: Vec<Invalid>,
    pub setup: Setup,
    pub provenance: Provenance,
}

impl Campaign<'_> {
    /// Takes the census and the population from the store, or stores them. A resumed campaign must
    /// draw as it did before, although the counts of sites vary for kernels that wait for each
    /// other.
    fn sync_population(&mut self, store: &Store) -> Result<()> {
        if let Some(census) = &self.census {
            match store.get("census")? {
                None => store.set("census", census)?,
                stored => self.census = stored,
            }
            self.runner.lanes = sites::lanes(&self.runner.settings, self.census.as_ref());
        }
        if let Some(stored) = store.population()? {
            self.population = stored;
            return Ok(());
        }
        if !store.is_empty()? {
            // Results of version 1 are a uniform sample, and stay one.
            let stored = store.get::<Option<Vec<u64>>>("sites")?.flatten();
            self.population = sites::population(&self.runner, &self.plain_sites, stored)?;
            self.population.strata.allocate_uniformly();
        }
        store.set_population(&self.population)
    }

    /// Runs some of the stored trials again, and fails unless they end as they did. Hashes of files
    /// don't cover all that a program depends on, such as its environment or a file that only a
    /// faulty run reads.
    fn require_stored_trials_to_repeat(&mut self, store: &Store) -> Result<()> {
        if self.runner.program.is_none() || self.runner.baseline.unsteady {
            return Ok(());
        }
        for stored in [Outcome::Masked, Outcome::Tolerable, Outcome::Sdc, Outcome::Detected] {
            for id in store.faults_in_program(stored, REPEATED_PER_OUTCOME)? {
                let fault = id.parse().map_err(|error| Error::Input(format!("{id}: {error}")))?;
                let has_black_boxes = self.runner.script.black_box_role != BlackBoxRole::Skipped;
                let replay = has_black_boxes
                    .then(|| self.runner.replay(&mut self.workers[0].machine, &fault));
                let may_reach = replay
                    .transpose()?
                    .is_some_and(|replay| self.runner.may_reach_black_boxes(&replay));
                let fault = self.runner.trial_fault(&fault, may_reach)?;
                let repeat = || Ok::<_, Error>(self.runner.rerun()?.trial(&fault)?.0);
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

    /// Runs the trials that `store` lacks for the goal, and stores the summary. If `store` is that
    /// of a shard, only the shard's trials run.
    pub fn run(
        &mut self,
        store: &Store,
        RunRequest { goal, invalid, setup, mut provenance }: RunRequest,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Summary> {
        self.sync_population(store)?;
        if !std::mem::replace(&mut self.has_run, true) {
            self.require_stored_trials_to_repeat(store)?;
        }
        store.set("summary", &None::<Summary>)?;
        store.set("merged", &false)?;
        let (started, earlier_seconds) = (Instant::now(), store.get("seconds")?.unwrap_or(0.0));
        let shard = store.identity()?.and_then(|identity| identity.shard);
        let (part, sampler) = (shard.unwrap_or(Shard::WHOLE), self.population.sampler());
        let counts =
            TrialCounts::new(self.runner.script, &self.population, &self.runner.settings.judge);
        let shared = RefCell::new((counts, Progress { done: 0, total: 0, resumed: 0 }, progress));
        let (mut last, seed, threads) = (None, self.runner.settings.seed, self.runner.threads);
        loop {
            let (reached, total) = {
                let (counts, state, _) = &mut *shared.borrow_mut();
                let Some(look) = goal.next(last, &counts.strata) else { break };
                last = Some(look);
                (std::mem::replace(&mut state.total, part.share_of(look.trials)), state.total)
            };
            let batches = (reached..total).step_by(BATCH as usize).map(|start| {
                let (counts, state, progress) = &mut *shared.borrow_mut();
                let (batch, mut finished) = (start..total.min(start + BATCH), HashSet::new());
                store.rows_of(&(part.trial(start)..part.trial(batch.end - 1) + 1), |row| {
                    finished.insert(row.trial);
                    counts.add_row(&row);
                    Ok(())
                })?;
                state.done += finished.len() as u64;
                state.resumed += finished.len() as u64;
                progress(*state);
                let missing =
                    batch.map(|nth| part.trial(nth)).filter(|trial| !finished.contains(trial));
                let draw = |trials: &[u64]| {
                    Vec::from_iter(trials.iter().map(|trial| sampler.draw(seed, *trial)))
                };
                Ok(in_parallel(
                    threads,
                    Vec::from_iter(missing).chunks(4 * TRIALS_PER_THREAD),
                    draw,
                )
                .concat())
            });
            workers::run(&self.runner, &mut self.workers, batches, |groups| {
                let (counts, state, progress) = &mut *shared.borrow_mut();
                let seconds = earlier_seconds + started.elapsed().as_secs_f64();
                store.insert(groups.iter().flatten(), seconds, threads)?;
                groups.iter().flatten().for_each(|(_, trial)| counts.add(trial));
                state.done += groups.iter().map(Vec::len).sum::<usize>() as u64;
                in_parallel(threads, groups, drop);
                progress(*state);
                Ok(())
            })?;
        }
        let (counts, state, _) = shared.into_inner();
        let Look { trials: end, tail } = last.expect("every goal has a first look");
        store.set("end", &end)?;
        hit_lines::add_lines(&mut provenance, self.runner.script, &counts, store)?;
        store.set_provenance(&provenance)?;
        let counted = self.summarise(store, &counts, state)?;
        let mut summary = Summary {
            shard,
            invalid,
            tail,
            confidence: goal.confidence,
            setup: Some(setup),
            ..counted
        };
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
