//! Runs batches of trials on all machines, while the calling thread stores the results.
//!
//! A batch takes up to three passes through the recording: one finds the faults, one follows them by
//! blocks, and one replays whole launches for the rest.

use crate::trials::Trials;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};
use warpguard_error::{Error, Result};
use warpguard_fault::{BlockReplay, Evidence, Fault, Outcome, OutvotedReplica, ReplayResult, Unit};
use warpguard_replay::Machine;
use warpguard_results::Draw;
use warpguard_results::{Isolation, Trial};

/// Results wait at most this long before they are stored.
const FLUSH_EVERY: Duration = Duration::from_millis(200);
/// They travel in parcels of this many. So many parcels may be on their way, and are stored together.
const PARCEL: usize = 2048;
const PARCELS: usize = 32;
/// A launch with fewer trials than this isn't worth a survey.
const WORTH_A_SURVEY: usize = 4;
/// A sweep gives its results at its end. So it starts with a parcel, and takes on more while it ends
/// within this time.
const LONG_SWEEP: Duration = Duration::from_secs(3);

pub struct Worker<'s> {
    pub machine: Machine<'s>,
    /// With block replay.
    pub block_replay: Option<BlockReplay>,
    appetite: usize,
}

impl<'s> Worker<'s> {
    pub fn new(machine: Machine<'s>, block_replay: Option<BlockReplay>) -> Self {
        Worker { machine, block_replay, appetite: PARCEL }
    }
}

/// With its number.
pub type Done = (u64, Trial);

enum Message {
    Done(Vec<Done>),
    /// A batch has begun, so the next can be drawn.
    Begun,
}

/// The draws of one launch, and their faults once someone has needed them.
struct LaunchTrials<'a> {
    draws: &'a [Draw],
    faults: OnceLock<Result<Vec<Fault>>>,
}

/// A lot, and a place in it.
type Ticket<'a> = (&'a LaunchTrials<'a>, usize);

struct WorkerPool<'a, 's> {
    trials: &'a Trials<'s>,
    results: mpsc::SyncSender<Message>,
    stopped: &'a AtomicBool,
}

/// What was finished before an error is kept too.
pub fn run<'s>(
    trials: &Trials<'s>,
    workers: &mut [Worker<'s>],
    mut batches: impl Iterator<Item = Result<Vec<Draw>>>,
    mut keep: impl FnMut(&[Done]) -> Result<()>,
) -> Result<()> {
    let ((results, finished), (orders, ordered)) = (mpsc::sync_channel(PARCELS), mpsc::channel());
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let crew = WorkerPool { trials, results, stopped };
        let work =
            scope.spawn(move || ordered.into_iter().try_for_each(|own| crew.batch(workers, own)));
        let mut orders = Some(orders);
        let order = || {
            match batches.next().transpose()? {
                Some(batch) => _ = orders.as_ref().map(|own| own.send(batch)),
                None => orders = None,
            }
            Ok(())
        };
        let kept = gather(finished, order, &mut keep);
        stopped.store(true, Relaxed);
        drop(orders);
        kept.and(work.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn gather(
    finished: mpsc::Receiver<Message>,
    mut order: impl FnMut() -> Result<()>,
    keep: &mut impl FnMut(&[Done]) -> Result<()>,
) -> Result<()> {
    order()?;
    loop {
        let (deadline, mut pending) = (Instant::now() + FLUSH_EVERY, Vec::new());
        let last = loop {
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.filter(|_| pending.len() < PARCELS * PARCEL);
            match left
                .map_or(Err(mpsc::RecvTimeoutError::Timeout), |own| finished.recv_timeout(own))
            {
                Ok(Message::Done(trials)) => pending.extend(trials),
                other => break other,
            }
        };
        if matches!(last, Ok(Message::Begun)) {
            order()?;
        }
        if !pending.is_empty() {
            pending.sort_by_cached_key(|(number, _)| *number);
            keep(&pending)?;
        }
        if matches!(last, Err(mpsc::RecvTimeoutError::Disconnected)) {
            return Ok(());
        }
    }
}

impl<'s> WorkerPool<'_, 's> {
    fn batch(&self, workers: &mut [Worker<'s>], mut draws: Vec<Draw>) -> Result<()> {
        _ = self.results.send(Message::Begun);
        draws.sort_by_key(|draw| draw.launch);
        let lots = draws.chunk_by(|a, b| a.launch == b.launch);
        let lots: Vec<LaunchTrials> =
            lots.map(|draws| LaunchTrials { draws, faults: OnceLock::new() }).collect();
        let can = workers.iter().all(|own| own.block_replay.is_some());
        let (swept, others): (Vec<&LaunchTrials>, Vec<&LaunchTrials>) =
            lots.iter().partition(|lot| {
                can && lot.draws.len() >= WORTH_A_SURVEY
                    && self.trials.suits_blocks(lot.draws[0].launch)
            });
        self.each(workers, &swept, |own, lot| self.faults(&mut own.machine, lot).map(drop))?;

        let (swept, mut left): (Vec<Ticket>, Vec<Ticket>) = tickets(&swept)
            .partition(|own| fault(own).is_some_and(|own| matches!(own.unit, Unit::Replica(_))));
        left.extend(tickets(&others));
        let mut verdicts: BTreeMap<OutvotedReplica, Vec<(Ticket, Evidence)>> = BTreeMap::new();
        for (ticket, fate) in self.sweep(workers, &swept)? {
            match fate {
                ReplayResult::Outvoted(verdict, own) => {
                    verdicts.entry(verdict).or_default().push((ticket, own))
                }
                _ => left.push(ticket),
            }
        }

        // The protector's answer to each verdict is played out for one trial. If that is corrected, all are.
        let samples: Vec<Ticket> =
            verdicts.values_mut().filter_map(|own| Some(own.pop()?.0)).collect();
        let outcomes = self.replay(workers, samples.iter().chain(&left).copied().collect())?;
        let mut left = Vec::new();
        for (sample, others) in samples.iter().zip(verdicts.into_values()) {
            if outcomes.get(&number(sample)) != Some(&Outcome::Corrected) {
                left.extend(others.into_iter().map(|(ticket, _)| ticket));
                continue;
            }
            let corrected = |(ticket, evidence): (Ticket, Evidence)| {
                let evidence = Evidence { corrected: true, ..evidence };
                Some((
                    number(&ticket),
                    self.trials.settled(fault(&ticket)?, evidence, Isolation::Block),
                ))
            };
            self.send(others.into_iter().filter_map(corrected));
        }
        self.replay(workers, left).map(drop)
    }

    fn send(&self, mut done: impl Iterator<Item = Done>) {
        let mut parcel =
            || Some(done.by_ref().take(PARCEL).collect::<Vec<_>>()).filter(|own| !own.is_empty());
        while let Some(own) = parcel() {
            _ = self.results.send(Message::Done(own));
        }
    }

    fn faults<'l>(&self, machine: &mut Machine<'s>, lot: &'l LaunchTrials) -> Result<&'l [Fault]> {
        let faults = lot.faults.get_or_init(|| self.trials.locate(machine, lot.draws));
        faults.as_deref().map_err(Error::clone)
    }

    /// Gives the trials that it hasn't settled.
    fn sweep<'l>(
        &self,
        workers: &mut [Worker<'s>],
        all: &[Ticket<'l>],
    ) -> Result<Vec<(Ticket<'l>, ReplayResult)>> {
        let (next, share) = (AtomicUsize::new(0), all.len().div_ceil(workers.len()).max(64));
        let open = Mutex::new(Vec::new());
        self.together(workers, |worker| {
            let size = worker.appetite.min(share);
            let first = next.fetch_add(size, Relaxed);
            let Some(own) =
                all.get(first..all.len().min(first + size)).filter(|own| !own.is_empty())
            else {
                return Ok(false);
            };
            let (started, faults): (_, Vec<Fault>) =
                (Instant::now(), own.iter().filter_map(fault).collect());
            let (mut done, mut left) = (Vec::with_capacity(own.len()), Vec::new());
            for (at, fate) in self.trials.sweep(worker, &faults)? {
                match fate {
                    ReplayResult::Settled(evidence) if !self.trials.needs_program(&evidence) => {
                        done.push((
                            number(&own[at]),
                            self.trials.settled(faults[at], evidence, Isolation::Block),
                        ))
                    }
                    fate => left.push((own[at], fate)),
                }
            }
            self.send(done.into_iter());
            open.lock().expect("no worker panics").extend(left);
            if started.elapsed() < LONG_SWEEP {
                worker.appetite = (2 * own.len()).clamp(worker.appetite, PARCELS * PARCEL);
            }
            Ok(true)
        })?;
        Ok(open.into_inner().expect("no worker panics"))
    }

    /// Trials go in the order of their launches, so each machine passes through the recording once.
    fn replay(
        &self,
        workers: &mut [Worker<'s>],
        mut all: Vec<Ticket>,
    ) -> Result<BTreeMap<u64, Outcome>> {
        all.sort_by_key(|own| (own.0.draws[0].launch, own.1));
        let outcomes = Mutex::new(BTreeMap::new());
        let held = Mutex::new((Vec::new(), Instant::now()));
        let ran = self.each(workers, &all, |Worker { machine, .. }, ticket @ (lot, at)| {
            let fault = self.faults(machine, lot)?[*at];
            let trial = self.trials.run(machine, &fault)?;
            outcomes.lock().expect("no worker panics").insert(number(ticket), trial.outcome);
            let mut held = held.lock().expect("no worker panics");
            held.0.push((number(ticket), trial));
            if held.0.len() >= PARCEL || held.1.elapsed() >= FLUSH_EVERY / 2 {
                self.send(
                    std::mem::replace(&mut *held, (Vec::new(), Instant::now())).0.into_iter(),
                );
            }
            Ok(())
        });
        self.send(held.into_inner().expect("no worker panics").0.into_iter());
        ran?;
        Ok(outcomes.into_inner().expect("no worker panics"))
    }

    fn each<T: Sync>(
        &self,
        workers: &mut [Worker<'s>],
        items: &[T],
        work: impl Fn(&mut Worker<'s>, &T) -> Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        self.together(workers, |worker| match items.get(next.fetch_add(1, Relaxed)) {
            Some(item) => work(worker, item).map(|()| true),
            None => Ok(false),
        })
    }

    /// Each worker does `work` until that gives `false`. An error stops all.
    fn together(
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

fn tickets<'l>(lots: &[&'l LaunchTrials<'l>]) -> impl Iterator<Item = Ticket<'l>> {
    lots.iter().flat_map(|&lot| (0..lot.draws.len()).map(move |at| (lot, at)))
}

fn number((lot, at): &Ticket) -> u64 {
    lot.draws[*at].trial
}

/// `None` until it has been found.
fn fault((lot, at): &Ticket) -> Option<Fault> {
    lot.faults.get()?.as_ref().ok().map(|faults| faults[*at])
}
