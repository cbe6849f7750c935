//! Block replay: many trials ride along with one run that has no fault.
//!
//! A trial is its [`Delta`] from that run. For each launch, a [`survey`] tells which blocks touch what
//! differs, and only those run again, in a [`batch`] and on private memory. That is exact while no such
//! block shares a written word with another, with its fault or without. A trial for which that, or
//! anything else, isn't certain is given up, and left to a replay of whole launches.

mod batch;
mod delta;
mod memory;
mod survey;
mod table;

pub use delta::Delta;

use crate::{Evidence, Fault, Fired, Injector, Place, SandboxedLaunch, Unit};
use batch::{Bench, BlockRequest, Finding};
use std::collections::HashMap;
use std::ops::Range;
use survey::{MOST_BLOCKS, Surveyor};
use warpguard_device::layout::{MIRRORS, ORIGIN, mirror};
use warpguard_device::{Device, Error, Result};
use warpguard_passes::block_replay::{AccessMap, runs_by_block};
use warpguard_passes::sandbox::ReplicaRole;
use warpguard_protect::VoteRequest;

/// Beyond this many lines that differ, or blocks that read them, whole launches are quicker.
const MOST_CHANGED: usize = 512;
const MOST_AFFECTED: usize = 256;
/// The most lines that differ in all trials together.
const MOST_HELD: usize = 1 << 20;

/// How a trial has left the run.
#[derive(Debug, Clone, PartialEq)]
pub enum ReplayResult {
    Settled(Evidence),
    /// A vote finds that one replica is wrong, and nothing else is.
    Outvoted(OutvotedReplica, Evidence),
    Unsure,
}

/// The step of a vote, its number in that step, and the replica that it finds to be wrong. What the
/// protector does next depends on these alone.
pub type OutvotedReplica = (usize, u32, u32);

/// A trial whose memory differs.
pub struct ActiveTrial {
    pub trial: usize,
    pub evidence: Evidence,
    pub delta: Delta,
}

pub struct BlockReplay {
    surveyor: Surveyor,
    bench: Bench,
    /// For each kernel, whether its blocks can be replayed alone.
    suits: HashMap<u32, bool>,
    /// The faults in the code of the launch that is due.
    waiting: Vec<(usize, Fault)>,
    active: Vec<ActiveTrial>,
    /// The trials that have left since the caller last took them.
    pub results: Vec<(usize, ReplayResult)>,
    /// The step that is being done, and the votes in it so far.
    position: (usize, u32),
}

impl BlockReplay {
    /// `None` if the device has no room for it.
    pub fn new(
        device: &dyn Device,
        extent: &Range<u64>,
        mirrors: u32,
    ) -> Result<Option<BlockReplay>> {
        let Some(atlas) = AccessMap::new(extent, mirrors) else { return Ok(None) };
        let surveyor = match Surveyor::new(device, atlas, extent, mirrors) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            surveyor => surveyor?,
        };
        Ok(Some(BlockReplay {
            surveyor,
            bench: Bench::default(),
            suits: HashMap::new(),
            waiting: Vec::new(),
            active: Vec::new(),
            results: Vec::new(),
            position: (0, 0),
        }))
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.active.is_empty()
    }

    /// Comes before each step, with the faults in the replicas or the memory of its launch.
    pub fn begin(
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
        words.sort_unstable_by_key(|own| own.0);
        let pairs = memory::gather(device, words.iter().map(|own| own.0 / 8 * 8))?;
        for ((address, trial, fault), pair) in words.into_iter().zip(pairs) {
            let width = 8 * Fault::word_size(fault.selection()) as u32;
            let before = u64::from_le_bytes(pair) >> (address % 8 * 8) & u64::MAX >> (64 - width);
            let after = fault.corruption.apply(before, width);
            let fired =
                Some(Fired { instruction: None, source: None, width, before, after, launch: None });
            let delta = Delta::of_bytes((address..).zip((before ^ after).to_le_bytes()));
            self.active.push(ActiveTrial {
                trial,
                evidence: Evidence { fired, ..Evidence::default() },
                delta,
            });
        }
        Ok(())
    }

    /// Comes after each step.
    pub fn end(&mut self) {
        self.results.extend(self.waiting.drain(..).map(|(trial, _)| (trial, ReplayResult::Unsure)));
        self.dismiss(|own| own.delta.is_empty().then(|| own.settle()));
    }

    /// Those for which `fate` gives one leave.
    pub fn dismiss(&mut self, mut fate: impl FnMut(&mut ActiveTrial) -> Option<ReplayResult>) {
        let results = &mut self.results;
        self.active
            .retain_mut(|own| fate(own).map(|fate| results.push((own.trial, fate))).is_none());
    }

    pub fn give_up(&mut self) {
        self.dismiss(|own| {
            Some(if own.delta.is_empty() { own.settle() } else { ReplayResult::Unsure })
        });
        self.end();
    }

    pub fn wrote(&mut self, address: u64, len: u64) {
        self.active.iter_mut().for_each(|own| own.delta.clear(&(address..address + len)));
    }

    pub fn copied(&mut self, to: u64, from: u64, len: u64) {
        self.active.iter_mut().for_each(|own| own.delta.copy(to, from, len));
    }

    pub fn votes(&mut self, &VoteRequest { ranges, mirrors, exact, scope }: &VoteRequest) {
        let (step, vote) = self.position;
        self.position.1 += 1;
        self.dismiss(|ActiveTrial { delta, evidence, .. }| {
            let seen = |copy: u32, range: &Range<u64>| {
                let offset = mirror(copy);
                delta.within(&(range.start + offset..range.end + offset)).moved(0, offset)
            };
            let agree =
                |own| mirrors[1..].iter().all(|copy| seen(*copy, own) == seen(mirrors[0], own));
            if ranges.iter().all(agree) {
                return None;
            }
            // Mending the host's own memory has rules of its own.
            let mended = scope.iter().filter(|own| own.start >= ORIGIN);
            let holds_all = |copy: &u32| {
                let (mut rest, offset) = (delta.clone(), mirror(*copy));
                mended.clone().for_each(|own| rest.clear(&(own.start + offset..own.end + offset)));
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

    /// Whether these launches, which are of one kernel, are to go through [`launch`](Self::launch). If
    /// not, they concern no trial any more.
    pub fn takes(&mut self, launches: &[SandboxedLaunch]) -> bool {
        if self.is_idle() {
            return false;
        }
        let mut suits = |sandboxed: &SandboxedLaunch| {
            let code = sandboxed.launch.code;
            *self.suits.entry(code.id).or_insert_with(|| runs_by_block(code.prepared))
                && !sandboxed.launch.shape.cooperative
                && sandboxed.grid().count() <= MOST_BLOCKS
        };
        if !launches.iter().all(&mut suits) {
            self.give_up();
        }
        let mut held = 0;
        self.dismiss(|own| {
            let lines = own.delta.lines().len();
            let stays = lines <= MOST_CHANGED && held + lines <= MOST_HELD;
            held += if stays { lines } else { 0 };
            (!stays).then_some(ReplayResult::Unsure)
        });
        !self.is_idle()
    }

    /// Does the launch without a fault, and for each trial. `blocks` are those of one replica, as
    /// faults count them.
    pub fn launch(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        blocks: u64,
    ) -> Result<()> {
        let copies =
            if launch.role.replica == ReplicaRole::Unreplicated { 1 } else { MIRRORS.into() };
        let survey = self.surveyor.survey(device, injector, launch, copies * blocks)?;

        let mut waiting: Vec<_> = self
            .waiting
            .drain(..)
            .map(|(trial, fault)| {
                let (through, block) = fault.through_replicas(blocks);
                (block, trial, fault, through)
            })
            .collect();
        waiting.sort_unstable_by_key(|own| own.0);
        let seats = survey.seats(waiting.iter().map(|own| own.0))?;
        let (untouched, mut requests, mut trials) = (Delta::default(), Vec::new(), Vec::new());
        for ((_, trial, fault, through), seat) in waiting.iter().zip(seats) {
            let Some(block) = seat else {
                self.waiting.push((*trial, *fault));
                continue;
            };
            requests.push(BlockRequest {
                blocks: vec![block],
                delta: &untouched,
                fault: Some(through),
            });
            trials.push((*trial, Evidence::default()));
        }

        let touchers = survey.touchers(self.active.iter().map(|own| &own.delta))?;
        let mut affected = Vec::new();
        for rider in std::mem::take(&mut self.active) {
            match survey.affected(&touchers, &rider.delta, MOST_AFFECTED) {
                None => self.results.push((rider.trial, ReplayResult::Unsure)),
                Some(blocks) if blocks.is_empty() => self.active.push(rider),
                Some(blocks) => {
                    trials.push((rider.trial, rider.evidence));
                    affected.push((blocks, rider.delta));
                }
            }
        }
        let later = affected.iter_mut();
        requests.extend(later.map(|(blocks, delta)| BlockRequest {
            blocks: std::mem::take(blocks),
            delta,
            fault: None,
        }));
        let findings = self.bench.run(&survey, injector, launch, &requests)?;

        for ((trial, mut evidence), finding) in trials.into_iter().zip(findings) {
            let Some(Finding { fired, halted, delta }) = finding else {
                self.results.push((trial, ReplayResult::Unsure));
                continue;
            };
            (evidence.fired, evidence.halted) = (evidence.fired.or(fired), halted);
            // What becomes of a replica that is contained is for the protector to say.
            let contained = launch.role.replica == ReplicaRole::Contained;
            match halted {
                _ if evidence.fired.is_none() => self.results.push((trial, ReplayResult::Unsure)),
                Some(_) if contained => self.results.push((trial, ReplayResult::Unsure)),
                None if !delta.is_empty() => {
                    self.active.push(ActiveTrial { trial, evidence, delta })
                }
                _ => self.results.push((trial, ReplayResult::Settled(evidence))),
            }
        }
        Ok(())
    }
}

impl ActiveTrial {
    /// Its evidence is complete.
    pub fn settle(&mut self) -> ReplayResult {
        ReplayResult::Settled(std::mem::take(&mut self.evidence))
    }
}
