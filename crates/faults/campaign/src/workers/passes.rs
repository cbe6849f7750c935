//! Takes a batch of trials through the recording, in several passes: one turns draws into faults, one runs
//! them by block replay, some run them in views, and one replays whole launches for the trials that are left.

use super::{
    FLUSH_EVERY, Message, NumberedTrial, QUEUED_MESSAGES, TRIALS_PER_MESSAGE, Worker, WorkerPool,
};
use crate::launch_replay::Ending;
use crate::runner::BegunTrial;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};
use warpguard_error::{Error, Result};
use warpguard_fault::{
    Evidence, Fault, Outcome, OutvotedReplica, ReplayResult, Unit, ViewRequest, in_parallel,
};
use warpguard_replay::Machine;
use warpguard_results::{Draw, Isolation};

/// A launch with fewer trials than this isn't worth an access trace.
const WORTH_A_TRACE: usize = 4;
/// A sweep gives its results only at its end. So a worker's first sweep is small, and its sweeps
/// grow as long as they end within this time.
const LONG_SWEEP: Duration = Duration::from_secs(3);

/// The draws of one launch, and their faults once someone has needed them.
struct LaunchTrials<'a> {
    draws: &'a [Draw],
    faults: OnceLock<Result<Vec<Fault>>>,
}

/// The trials of one launch, and an index into them.
type TrialRef<'a> = (&'a LaunchTrials<'a>, usize);

impl<'s> WorkerPool<'_, 's> {
    pub(super) fn batch(&self, workers: &mut [Worker<'s>], mut draws: Vec<Draw>) -> Result<()> {
        _ = self.results.send(Message::Begun);
        draws.sort_by_key(|draw| draw.launch);
        let launches = draws.chunk_by(|a, b| a.launch == b.launch);
        let launches: Vec<LaunchTrials> =
            launches.map(|draws| LaunchTrials { draws, faults: OnceLock::new() }).collect();
        if self.runner.needs_follower() {
            return self.follow(workers, &launches);
        }
        let has_block_replay = workers.iter().all(|worker| worker.block_replay.is_some());
        let (swept, others): (Vec<&LaunchTrials>, Vec<&LaunchTrials>) =
            launches.iter().partition(|launch| {
                let index = launch.draws[0].launch;
                has_block_replay
                    && launch.draws.len() >= WORTH_A_TRACE
                    && self.runner.suits_blocks(index)
                    && !(workers[0].has_view_for(index) && self.runner.prefers_views(index))
            });
        self.each(workers, &swept, |worker, launch| {
            self.faults(&mut worker.machine, launch).map(drop)
        })?;

        let (swept, mut left): (Vec<TrialRef>, Vec<TrialRef>) =
            entries(&swept).partition(|entry| {
                fault(entry).is_some_and(|fault| matches!(fault.unit, Unit::Replica(_)))
            });
        left.extend(entries(&others));
        let mut outvoted: BTreeMap<OutvotedReplica, Vec<(TrialRef, Box<Evidence>)>> =
            BTreeMap::new();
        for (entry, result) in self.sweep(workers, &swept)? {
            match result {
                ReplayResult::Outvoted(replica, evidence) => {
                    outvoted.entry(replica).or_default().push((entry, evidence))
                }
                _ => left.push(entry),
            }
        }

        let left = self.run_in_views(workers, left)?;

        // The protector's response to each outvoted replica is replayed for one trial. If that
        // trial is corrected, so are the others.
        let samples: Vec<TrialRef> =
            outvoted.values_mut().filter_map(|group| Some(group.pop()?.0)).collect();
        let outcomes = self.replay(workers, samples.iter().chain(&left).copied().collect())?;
        let mut left = Vec::new();
        for (sample, others) in samples.iter().zip(outvoted.into_values()) {
            if outcomes.get(&number(sample)) != Some(&Outcome::Corrected) {
                left.extend(others.into_iter().map(|(entry, _)| entry));
                continue;
            }
            let corrected = |(entry, evidence): (TrialRef, Box<Evidence>)| {
                let evidence = Evidence { corrected: true, ..*evidence };
                Some((
                    number(&entry),
                    self.runner.settled(fault(&entry)?, evidence, Isolation::Block),
                ))
            };
            self.send(others.into_iter().filter_map(corrected));
        }
        self.replay(workers, left).map(drop)
    }

    /// Runs all trials in the follower. Those that need the real program then share the workers.
    fn follow(&self, workers: &mut [Worker<'s>], launches: &[LaunchTrials]) -> Result<()> {
        let (mut numbers, mut faults, mut open) = (Vec::new(), Vec::new(), Vec::new());
        for launch in launches {
            numbers.extend(launch.draws.iter().map(|draw| draw.trial));
            faults.extend(self.faults(&mut workers[0].machine, launch)?);
        }
        self.runner.follow(&faults, &mut |replays| {
            let mut done = Vec::new();
            for (at, replay) in replays {
                if replay.ending == Ending::Settled && !self.runner.settings.needs_program() {
                    done.push((
                        numbers[at],
                        self.runner.settled(faults[at], replay.evidence, replay.path),
                    ));
                } else {
                    open.push((at, replay));
                }
            }
            self.send(done.into_iter());
            if self.stopped.load(Relaxed) {
                Err(Error::Tool("the campaign has stopped".into()))
            } else {
                Ok(())
            }
        })?;
        self.each(workers, &open, |_, (at, replay)| {
            let trial = self
                .runner
                .finish(self.runner.after_replay(&faults[*at], Some(replay.clone()))?)?;
            self.send(std::iter::once((numbers[*at], trial)));
            Ok(())
        })
    }

    fn send(&self, mut done: impl Iterator<Item = NumberedTrial>) {
        let mut next_group = || {
            Some(done.by_ref().take(TRIALS_PER_MESSAGE).collect::<Vec<_>>())
                .filter(|group| !group.is_empty())
        };
        while let Some(group) = next_group() {
            _ = self.results.send(Message::Done(group));
        }
    }

    /// The faults of a launch's trials, which are located on first use.
    fn faults<'l>(
        &self,
        machine: &mut Machine<'s>,
        launch: &'l LaunchTrials,
    ) -> Result<&'l [Fault]> {
        let faults = launch.faults.get_or_init(|| self.runner.locate(machine, launch.draws));
        faults.as_deref().map_err(Error::clone)
    }

    /// Runs the trials by block replay, and gives those that it hasn't settled.
    fn sweep<'l>(
        &self,
        workers: &mut [Worker<'s>],
        all: &[TrialRef<'l>],
    ) -> Result<Vec<(TrialRef<'l>, ReplayResult)>> {
        let (next, share) = (AtomicUsize::new(0), all.len().div_ceil(workers.len()).max(64));
        let open = Mutex::new(Vec::new());
        self.on_each_worker(workers, |worker| {
            let size = worker.sweep_size.min(share);
            let first = next.fetch_add(size, Relaxed);
            let Some(chunk) =
                all.get(first..all.len().min(first + size)).filter(|chunk| !chunk.is_empty())
            else {
                return Ok(false);
            };
            let (started, faults): (_, Vec<Fault>) =
                (Instant::now(), chunk.iter().filter_map(fault).collect());
            let results =
                self.runner.sweep(&mut worker.machine, &mut worker.block_replay, &faults)?;
            let left = self.send_settled(chunk, results, Isolation::Block);
            open.lock().expect("no worker panics").extend(left);
            if started.elapsed() < LONG_SWEEP {
                worker.sweep_size = (2 * chunk.len())
                    .clamp(worker.sweep_size, QUEUED_MESSAGES * TRIALS_PER_MESSAGE);
            }
            Ok(true)
        })?;
        Ok(open.into_inner().expect("no worker panics"))
    }

    /// Runs those trials in views for which that pays, and gives the ones that aren't settled.
    fn run_in_views<'l>(
        &self,
        workers: &mut [Worker<'s>],
        all: Vec<TrialRef<'l>>,
    ) -> Result<Vec<TrialRef<'l>>> {
        let (mut chosen, left): (Vec<TrialRef>, Vec<TrialRef>) = all
            .into_iter()
            .partition(|(launch, _)| workers[0].has_view_for(launch.draws[0].launch));
        chosen.sort_by_key(|(launch, at)| (launch.draws[0].launch, *at));
        self.each(workers, &chosen, |worker, (launch, _)| {
            self.faults(&mut worker.machine, launch).map(drop)
        })?;
        let (left, shares) = (Mutex::new(left), Vec::from_iter(0..workers.len().min(chosen.len())));
        self.each(workers, &shares, |Worker { machine, block_replay, views, .. }, share| {
            let (views, _) = views.as_mut().expect("all workers are alike");
            let request = |trial| {
                Some(ViewRequest { trial, fault: fault(&chosen[trial])?, stays_whole: false })
            };
            let requests =
                (*share..chosen.len()).step_by(shares.len()).filter_map(request).collect();
            let done = &mut |results: Vec<(usize, ReplayResult)>| {
                let open = self.send_settled(&chosen, results, Isolation::Parallel);
                left.lock()
                    .expect("no worker panics")
                    .extend(open.into_iter().map(|(entry, _)| entry));
                !self.stopped.load(Relaxed)
            };
            self.runner
                .run_in_views((machine, block_replay, views), requests, done)
                .map_err(|error| error.within("trials side by side, which --isolate launch avoids"))
        })?;
        Ok(left.into_inner().expect("no worker panics"))
    }

    /// Sends the trials that a replay has settled, and gives the others. `results` has indices into `all`.
    fn send_settled<'l>(
        &self,
        all: &[TrialRef<'l>],
        mut results: Vec<(usize, ReplayResult)>,
        path: Isolation,
    ) -> Vec<(TrialRef<'l>, ReplayResult)> {
        let of_chunk = |chunk: &mut [(usize, ReplayResult)]| {
            let (mut done, mut open) = (Vec::with_capacity(chunk.len()), Vec::new());
            for (at, result) in chunk {
                let entry = all[*at];
                match (std::mem::replace(result, ReplayResult::Unsure), fault(&entry)) {
                    (ReplayResult::Settled(evidence), Some(fault))
                        if !self.runner.needs_program(&evidence) =>
                    {
                        done.push((number(&entry), self.runner.settled(fault, *evidence, path)))
                    }
                    (result, _) => open.push((entry, result)),
                }
            }
            if !done.is_empty() {
                _ = self.results.send(Message::Done(done));
            }
            open
        };
        in_parallel(self.host_threads, results.chunks_mut(TRIALS_PER_MESSAGE), of_chunk)
            .into_iter()
            .flatten()
            .collect()
    }

    /// Runs the trials by whole launches, and gives their outcomes by trial number. They go in the
    /// order of their launches, so each machine passes through the recording once.
    fn replay(
        &self,
        workers: &mut [Worker<'s>],
        mut all: Vec<TrialRef>,
    ) -> Result<BTreeMap<u64, Outcome>> {
        all.sort_by_key(|(launch, at)| (launch.draws[0].launch, *at));
        let outcomes = Mutex::new(BTreeMap::new());
        let held = Mutex::new((Vec::new(), Instant::now()));
        let finish = |(number, begun): (u64, BegunTrial)| {
            let trial = self.runner.finish(begun)?;
            outcomes.lock().expect("no worker panics").insert(number, trial.outcome);
            let mut held = held.lock().expect("no worker panics");
            held.0.push((number, trial));
            if held.0.len() >= TRIALS_PER_MESSAGE || held.1.elapsed() >= FLUSH_EVERY / 2 {
                self.send(
                    std::mem::replace(&mut *held, (Vec::new(), Instant::now())).0.into_iter(),
                );
            }
            Ok(())
        };
        // The cores that have no machine run the real program, for trials that have their answers.
        let (spare_cores, failure) =
            (self.runner.threads.saturating_sub(workers.len()), OnceLock::new());
        let (sender, answered) = mpsc::sync_channel(spare_cores);
        let answered = Mutex::new(answered);
        let help = || {
            let next = || answered.lock().expect("no worker panics").recv().ok();
            std::iter::from_fn(next)
                .for_each(|trial| _ = finish(trial).map_err(|error| failure.set(error)))
        };
        let ran = std::thread::scope(|scope| {
            let (sender, helpers) = (sender, OnceLock::new());
            self.each(workers, &all, |Worker { machine, .. }, entry @ (launch, at)| {
                let fault = self.faults(machine, launch)?[*at];
                match self.runner.begin(machine, &fault)? {
                    begun @ BegunTrial::NeedsProgram(_, Some(_)) if spare_cores > 0 => {
                        helpers
                            .get_or_init(|| (0..spare_cores).for_each(|_| drop(scope.spawn(help))));
                        _ = sender.send((number(entry), begun));
                        failure.get().cloned().map_or(Ok(()), Err)
                    }
                    begun => finish((number(entry), begun)),
                }
            })
        });
        let ran = ran.and(failure.into_inner().map_or(Ok(()), Err));
        self.send(held.into_inner().expect("no worker panics").0.into_iter());
        ran?;
        Ok(outcomes.into_inner().expect("no worker panics"))
    }

    /// Divides the items among the workers.
    fn each<T: Sync>(
        &self,
        workers: &mut [Worker<'s>],
        items: &[T],
        work: impl Fn(&mut Worker<'s>, &T) -> Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        self.on_each_worker(workers, |worker| match items.get(next.fetch_add(1, Relaxed)) {
            Some(item) => work(worker, item).map(|()| true),
            None => Ok(false),
        })
    }

    /// Each worker repeats `work` on its own thread, until that returns `false`. An error stops
    /// them all.
    fn on_each_worker(
        &self,
        workers: &mut [Worker<'s>],
        work: impl Fn(&mut Worker<'s>) -> Result<bool> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        std::thread::scope(|scope| {
            for worker in workers {
                scope.spawn(|| {
                    while !self.stopped.load(Relaxed) && failure.get().is_none() {
                        match work(worker) {
                            Ok(true) => {}
                            Ok(false) => return,
                            Err(error) => _ = failure.set(error),
                        }
                    }
                });
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

fn entries<'l>(launches: &[&'l LaunchTrials<'l>]) -> impl Iterator<Item = TrialRef<'l>> {
    launches.iter().flat_map(|&launch| (0..launch.draws.len()).map(move |at| (launch, at)))
}

fn number((launch, at): &TrialRef) -> u64 {
    launch.draws[*at].trial
}

/// The trial's fault; `None` until the faults of its launch have been located.
fn fault((launch, at): &TrialRef) -> Option<Fault> {
    launch.faults.get()?.as_ref().ok().map(|faults| faults[*at])
}
