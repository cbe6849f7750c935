//! Block replay: many trials advance together with one run that has no fault.
//!
//! A trial is kept as its [`Delta`] from that run. For each launch, an [`access_trace`] tells which
//! blocks access corrupted memory, and only those run again, in a [`batch`] and on private memory.
//! That is exact as long as no such block shares a written word with another block, with its fault
//! or without. Where that or anything else is uncertain, the trial is left to a replay of whole
//! launches.
//!
//! A fault can make a block read a word that another block of its launch writes. Such a stray read
//! gets the value that it would have if blocks ran one after another. The trial stays in block
//! replay, because launch replay would be no more exact, and because these reads are common: 6% of
//! the faults in `matmul 256` cause one.
//!
//! Faults in the voter, replicas that the sandbox stops, and replicas that the scheme `cpu` moves
//! always go to launch replay.

mod access_trace;
mod batch;
mod delta;
mod memory;
mod table;

pub(crate) use access_trace::{AccessTrace, MOST_BLOCKS, TraceRecorder};
pub use delta::Delta;
pub(crate) use memory::gather;

use crate::{Evidence, Fault, Fired, Injector, Place, SandboxedLaunch, Unit};
use crate::{TRIALS_PER_THREAD, in_parallel};
use batch::{BatchRunner, BlockRequest};
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{MIRRORS, ORIGIN, mirror};
use warpguard_device::{Device, Error, Result};
use warpguard_passes::block_replay::{AccessMap, runs_by_block};
use warpguard_passes::sandbox::ReplicaRole;
use warpguard_protect::VoteRequest;

/// With more corrupted lines than this, or more blocks that read them, whole launches are quicker.
const MOST_CHANGED: usize = 512;
const MOST_AFFECTED: usize = 256;
/// The most corrupted lines that are kept for all active trials together.
const MOST_HELD: usize = 1 << 20;

/// What block replay has found out about a trial.
#[derive(Debug, Clone, PartialEq)]
pub enum ReplayResult {
    /// The evidence is complete.
    Settled(Box<Evidence>),
    /// A vote finds one replica wrong, and no other memory is corrupted.
    Outvoted(OutvotedReplica, Box<Evidence>),
    /// Only a replay of whole launches can tell.
    Unsure,
}

/// How [`BlockReplay::judge`] ends a trial: as the [`ReplayResult`] of this name.
pub enum Verdict {
    Settled,
    Unsure,
}

/// The step of a vote, the vote's number within that step, and the replica that it finds wrong.
/// What the protector does next depends on these alone.
pub type OutvotedReplica = (usize, u32, u32);

/// A trial whose fault has fired, and whose memory still differs from the fault-free run's.
pub struct ActiveTrial {
    pub trial: usize,
    /// It is large, so it is boxed: an active trial is often moved from one list to another.
    pub evidence: Box<Evidence>,
    pub delta: Delta,
}

/// Keeps the active trials up to date. The caller reports each write, copy, vote and launch of the
/// fault-free run to it.
pub struct BlockReplay {
    recorder: TraceRecorder,
    batch_runner: BatchRunner,
    threads: usize,
    /// For each kernel, whether its blocks can be replayed alone.
    replayable: HashMap<u32, bool>,
    /// The trials whose fault is in the code of this step's launch, and is yet to be injected.
    waiting: Vec<(usize, Fault)>,
    active: Vec<ActiveTrial>,
    /// The trials that have finished since the caller last took them.
    pub results: Vec<(usize, ReplayResult)>,
    /// The current step, and the number of votes in it so far.
    position: (usize, u32),
}

impl BlockReplay {
    /// Returns `None` if the device lacks the memory for block replay. The host's work may use `threads`.
    pub fn new(
        device: &dyn Device,
        extent: &Range<u64>,
        mirrors: u32,
        threads: usize,
    ) -> Result<Option<BlockReplay>> {
        let Some(access_map) = AccessMap::new(extent, mirrors) else { return Ok(None) };
        let recorder = match TraceRecorder::new(device, access_map, extent, mirrors) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            recorder => recorder?,
        };
        Ok(Some(BlockReplay {
            recorder,
            batch_runner: BatchRunner::new(threads),
            threads,
            replayable: HashMap::new(),
            waiting: Vec::new(),
            active: Vec::new(),
            results: Vec::new(),
            position: (0, 0),
        }))
    }

    /// What makes its traces. Views use them too.
    pub fn tracer(&mut self) -> &mut TraceRecorder {
        &mut self.recorder
    }

    /// Whether no trial is active or waiting for its fault.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.active.is_empty()
    }

    /// Starts a step. `faults` are those in the replicas or the memory of its launch, with their
    /// trials.
    pub fn begin_step(
        &mut self,
        device: &dyn Device,
        step: usize,
        faults: impl Iterator<Item = (usize, Fault)>,
    ) -> Result<()> {
        self.position = (step, 0);
        let mut words = Vec::new();
        for (trial, fault) in faults {
            match (fault.unit, fault.place) {
                (Unit::Replica(copy), Place::Memory { address }) => {
                    words.push((address + mirror(copy), trial, fault))
                }
                _ => self.waiting.push((trial, fault)),
            }
        }
        words.sort_unstable_by_key(|word| word.0);
        let pairs = memory::gather(device, words.iter().map(|word| word.0 / 8 * 8))?;
        for ((address, trial, fault), pair) in words.into_iter().zip(pairs) {
            let width = 8 * Fault::word_size(fault.selection()) as u32;
            let before = u64::from_le_bytes(pair) >> (address % 8 * 8) & u64::MAX >> (64 - width);
            let after = fault.corruption.apply(before, width);
            let fired =
                Some(Fired { instruction: None, source: None, width, before, after, launch: None });
            let delta = Delta::of_bytes((address..).zip((before ^ after).to_le_bytes()));
            self.active.push(ActiveTrial {
                trial,
                evidence: Box::new(Evidence { fired, ..Evidence::default() }),
                delta,
            });
        }
        Ok(())
    }

    /// Ends a step. A trial whose memory is right again is settled, and one whose fault could not
    /// be injected is left to launch replay.
    pub fn end_step(&mut self) {
        self.results.extend(self.waiting.drain(..).map(|(trial, _)| (trial, ReplayResult::Unsure)));
        self.remove_finished(|trial| trial.delta.is_empty().then(|| trial.settle()));
    }

    /// Calls `result_of` for each active trial, and moves those that get a result to `results`.
    pub fn remove_finished(
        &mut self,
        mut result_of: impl FnMut(&mut ActiveTrial) -> Option<ReplayResult>,
    ) {
        let results = &mut self.results;
        self.active.retain_mut(|active| {
            result_of(active).map(|result| results.push((active.trial, result))).is_none()
        });
    }

    /// Calls `judge` for each active trial, on several threads. Those that get a verdict end.
    pub fn judge(
        &mut self,
        judge: impl Fn(&mut ActiveTrial) -> Result<Option<Verdict>> + Sync,
    ) -> Result<()> {
        let of_chunk =
            |chunk: &mut [ActiveTrial]| chunk.iter_mut().map(&judge).collect::<Result<Vec<_>>>();
        let chunks = in_parallel(self.threads, self.active.chunks_mut(TRIALS_PER_THREAD), of_chunk);
        let verdicts = chunks.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten();
        for (active, verdict) in std::mem::take(&mut self.active).into_iter().zip(verdicts) {
            match verdict {
                None => self.active.push(active),
                Some(Verdict::Settled) => {
                    self.results.push((active.trial, ReplayResult::Settled(active.evidence)))
                }
                Some(Verdict::Unsure) => self.results.push((active.trial, ReplayResult::Unsure)),
            }
        }
        Ok(())
    }

    /// Leaves every trial that isn't settled to a replay of whole launches.
    pub fn give_up(&mut self) {
        self.remove_finished(|trial| {
            Some(if trial.delta.is_empty() { trial.settle() } else { ReplayResult::Unsure })
        });
        self.end_step();
    }

    /// A write from the host replaces corrupted bytes with right ones.
    pub fn wrote(&mut self, address: u64, len: u64) {
        self.active.iter_mut().for_each(|trial| trial.delta.clear(&(address..address + len)));
    }

    /// A copy carries corrupted bytes to its destination.
    pub fn copied(&mut self, to: u64, from: u64, len: u64) {
        self.active.iter_mut().for_each(|trial| trial.delta.copy(to, from, len));
    }

    /// Finishes the trials whose mirrors this vote would find to differ.
    pub fn before_vote(&mut self, &VoteRequest { ranges, mirrors, exact, scope }: &VoteRequest) {
        let (step, vote) = self.position;
        self.position.1 += 1;
        self.remove_finished(|ActiveTrial { delta, evidence, .. }| {
            let seen = |copy: u32, range: &Range<u64>| {
                let offset = mirror(copy);
                delta.within(&(range.start + offset..range.end + offset)).moved(0, offset)
            };
            let agree = |range| {
                mirrors[1..].iter().all(|copy| seen(*copy, range) == seen(mirrors[0], range))
            };
            if ranges.iter().all(agree) {
                return None;
            }
            // Host memory is repaired by other rules, so only device memory counts as repaired
            // here.
            let repaired = scope.iter().filter(|range| range.start >= ORIGIN);
            let holds_all = |copy: &u32| {
                let (mut rest, offset) = (delta.clone(), mirror(*copy));
                repaired
                    .clone()
                    .for_each(|range| rest.clear(&(range.start + offset..range.end + offset)));
                rest.is_empty()
            };
            Some(match mirrors.iter().copied().find(holds_all) {
                Some(copy) if exact && evidence.difference.is_none() => {
                    ReplayResult::Outvoted((step, vote, copy), std::mem::take(evidence))
                }
                _ => ReplayResult::Unsure,
            })
        });
    }

    /// Whether these launches, which are of one kernel, must go through [`launch`](Self::launch).
    /// If not, no trial is active any more. Trials that block replay can't take through them are
    /// given up.
    pub fn accepts(&mut self, launches: &[SandboxedLaunch]) -> bool {
        if self.is_idle() {
            return false;
        }
        let mut replayable = |sandboxed: &SandboxedLaunch| {
            let code = sandboxed.launch.code;
            *self.replayable.entry(code.id).or_insert_with(|| runs_by_block(code.prepared))
                && !sandboxed.launch.shape.cooperative
                && sandboxed.grid().count() <= MOST_BLOCKS
        };
        if !launches.iter().all(&mut replayable) {
            self.give_up();
        }
        let mut held = 0;
        self.remove_finished(|trial| {
            let lines = trial.delta.lines().len();
            let stays = lines <= MOST_CHANGED && held + lines <= MOST_HELD;
            held += if stays { lines } else { 0 };
            (!stays).then_some(ReplayResult::Unsure)
        });
        !self.is_idle()
    }

    /// Runs the launch without a fault, and then the blocks that each trial affects. `blocks` is
    /// the number of blocks in one replica.
    pub fn launch(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        blocks: u64,
    ) -> Result<()> {
        let copies =
            if launch.role.replica == ReplicaRole::Unreplicated { 1 } else { MIRRORS.into() };
        let trace = self.recorder.record(device, injector, launch, copies * blocks)?;

        let mut waiting: Vec<_> = self
            .waiting
            .drain(..)
            .map(|(trial, fault)| {
                let (renumbered, block) = fault.numbered_over_replicas(blocks);
                (block, trial, fault, renumbered)
            })
            .collect();
        waiting.sort_unstable_by_key(|entry| entry.0);
        let physical = trace.physical_blocks(waiting.iter().map(|entry| entry.0))?;
        let mut requests = Vec::with_capacity(waiting.len());
        for ((_, trial, fault, renumbered), ran_in) in waiting.iter().zip(physical) {
            let Some(block) = ran_in else {
                self.waiting.push((*trial, *fault));
                continue;
            };
            let trial =
                ActiveTrial { trial: *trial, evidence: Box::default(), delta: Delta::default() };
            requests.push(BlockRequest {
                blocks: vec![block],
                fault: Some(renumbered),
                trial,
                has_run: false,
            });
        }

        let accesses = trace.accesses(self.active.iter().map(|active| &active.delta))?;
        let of_chunk = |chunk: &[ActiveTrial]| {
            Vec::from_iter(
                chunk.iter().map(|trial| trace.affected(&accesses, &trial.delta, MOST_AFFECTED)),
            )
        };
        let affected = in_parallel(self.threads, self.active.chunks(TRIALS_PER_THREAD), of_chunk);
        for (trial, blocks) in
            std::mem::take(&mut self.active).into_iter().zip(affected.into_iter().flatten())
        {
            match blocks {
                None => self.results.push((trial.trial, ReplayResult::Unsure)),
                Some(blocks) if blocks.is_empty() => self.active.push(trial),
                Some(blocks) => {
                    requests.push(BlockRequest { blocks, fault: None, trial, has_run: false })
                }
            }
        }
        self.batch_runner.run(&trace, injector, launch, &mut requests)?;

        // Only the protector can say what follows when a contained replica halts.
        let contained = launch.role.replica == ReplicaRole::Contained;
        for BlockRequest { trial: active, has_run, .. } in requests {
            let Evidence { ref fired, halted, .. } = *active.evidence;
            if !has_run || fired.is_none() || halted.is_some() && contained {
                self.results.push((active.trial, ReplayResult::Unsure));
            } else if halted.is_none() && !active.delta.is_empty() {
                self.active.push(active);
            } else {
                self.results.push((active.trial, ReplayResult::Settled(active.evidence)));
            }
        }
        Ok(())
    }
}

impl ActiveTrial {
    /// Takes the trial's evidence as complete.
    pub fn settle(&mut self) -> ReplayResult {
        ReplayResult::Settled(std::mem::take(&mut self.evidence))
    }
}
