//! The steps since the mirrors last agreed as a whole, and the vote that ends them.
//!
//! Between epochs, all three mirrors are equal but for their [relocated](super::passes) words. What
//! an epoch does with them depends on its route:
//!
//! | | Mirror 0 | Mirror 1 | Mirror 2 |
//! | --- | --- | --- | --- |
//! | Shifted, `dmr` | First replica | Second replica | Snapshot |
//! | Shifted, `tmr` | First replica | Second replica | Third replica |
//! | Repeated | Each run in turn | The first run's result | Snapshot |
//!
//! A black box may have several right results, and a mixture of them need not be right. So replicas
//! are outvoted as a whole, and never word by word. After a launch, the first replica is never
//! outvoted: a pointer that wasn't shifted makes all replicas work in its mirror, and leaves the others
//! equal and wrong. So `tmr` also has a snapshot, in a [fourth copy](super::fourth_copy).

use super::BlackBoxes;
use super::check::Outcome;
use super::launch::BoxLaunch;
use super::passes::{self, Comparison, Pointers};
use super::pointers::Tables;
use crate::context::Context;
use crate::memory::{Layout, VECTOR, vectors};
use crate::replication::{EPOCH_BYTES, OUTSIDE_WRITE};
use crate::{Error, Result, Route, uncovered_message};
use std::ops::Range;
use std::sync::Arc;
use twox_hash::XxHash3_64;
use warpguard_device::layout::{MIRRORS, ORIGIN, mirror};
use warpguard_device::native::Place;
use warpguard_recording::Op;

pub const SNAPSHOT: u32 = 2;
/// An epoch is due to end after this many steps, and after one for each so many bytes of memory. The
/// vote then costs each step well under a microsecond.
const LEAST_STEPS: u64 = 1024;
const BYTES_PER_STEP: u64 = 256 << 10;

#[derive(Clone)]
pub enum Step {
    Launch(Arc<BoxLaunch>),
    Change(Op<Arc<[u8]>>),
    /// The host has read bytes with this hash. A retry must give it the same.
    Read(Range<u64>, u64),
    Graph(Arc<[Step]>),
}

#[derive(Default)]
pub struct Epoch {
    pub route: Route,
    pub copies: u32,
    steps: Vec<Step>,
    /// The number of steps, with each of a graph's counted.
    len: u64,
    uploaded: u64,
    /// The relocated words at its start.
    pub relocated: Vec<u64>,
    /// How many votes have found a mismatch in the whole run.
    mismatches: u64,
}

/// The steps, with each graph replaced by its own.
fn flatten(steps: &[Step]) -> impl Iterator<Item = &Step> {
    steps.iter().flat_map(|step| match step {
        Step::Graph(steps) => &steps[..],
        other => std::slice::from_ref(other),
    })
}

impl Epoch {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn is_repeated(&self) -> bool {
        self.route == Route::Repeated
    }

    /// Whether it has `times` as many steps as it should. At the plain limit it ends when the host
    /// waits anyway, and only at twice that is the host made to wait.
    pub fn is_over(&self, memory: &Layout, times: u64) -> bool {
        self.len >= times * LEAST_STEPS && self.len >= times * memory.size() / BYTES_PER_STEP
    }

    fn has_snapshot(&self) -> bool {
        self.is_repeated() || self.copies <= SNAPSHOT
    }

    /// The number of mirrors, from the first on, in which its steps run.
    fn replicas(&self) -> u32 {
        if self.is_repeated() { 1 } else { self.copies }
    }

    pub fn push(&mut self, step: Step) {
        self.len += if let Step::Graph(steps) = &step { steps.len() as u64 } else { 1 };
        self.steps.push(step);
    }

    /// Runs a step in all replicas, or on this set of SMs if the epoch is repeated.
    pub fn run(&self, context: &mut Context, step: &Step, set: u32) -> Result<()> {
        match step {
            Step::Launch(launch) if self.is_repeated() => {
                launch.start(context, 0, Place::Set(set))?
            }
            Step::Launch(launch) => launch.start_shifted(context, self.copies)?,
            Step::Change(op) => context.repeat_in_mirrors(&op.borrowed(), 0..self.replicas())?,
            Step::Read(range, hash) => require_same_read(context, range, *hash)?,
            Step::Graph(steps) => steps.iter().try_for_each(|step| self.run(context, step, set))?,
        }
        Ok(())
    }
}

fn require_same_read(context: &Context, range: &Range<u64>, hash: u64) -> Result<()> {
    if XxHash3_64::oneshot(&context.read(range)?) == hash {
        return Ok(());
    }
    Err(Error::Detected(format!(
        "after a mismatch, the launches gave another result at {} than the program has already read \
         there. Either the hardware is broken, or a kernel's result varies; --eager finds out which",
        context.program.memory.describe(range.start)
    )))
}

impl BlackBoxes {
    pub fn has_unchecked_launch(&self) -> bool {
        !self.epoch.is_empty()
    }

    pub fn before_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        let uploaded = self.epoch.uploaded;
        let is_full =
            matches!(op, Op::Write { data, .. } if uploaded + data.len() as u64 > EPOCH_BYTES);
        let ends = is_full || self.epoch.is_over(&context.program.memory, 2);
        if self.is_active && ends {
            self.end_epoch(context)?;
        }
        if self.is_active && !self.epoch.relocated.is_empty() {
            self.save_start(context)
        } else {
            Ok(())
        }
    }

    /// Comes before each step. Before the first, it takes a snapshot if no mirror is free for that.
    pub(super) fn save_start(&mut self, context: &mut Context) -> Result<()> {
        if !self.epoch.is_empty() || self.epoch.has_snapshot() {
            return Ok(());
        }
        // The last vote may be long ago, and the snapshot must not keep a fault that has come since.
        if self.compare_replicas(context, &context.program.memory.all())?.differs.is_some() {
            self.vote(context)?;
        }
        self.fourth_copy.save(context)
    }

    /// Repeats in the other mirrors what the host has done to the program's memory.
    pub fn after_change(&mut self, context: &mut Context, op: &Op<&[u8]>) -> Result<()> {
        if !self.is_active {
            return Ok(());
        }
        let memory = &context.program.memory;
        if !op.written().is_some_and(|(address, _)| memory.holds(address)) {
            return Ok(());
        }
        self.version += u64::from(self.tables.follow(op, memory));
        if let Op::Alloc { .. } = op {
            context.map_mirrors()?;
        }
        // A change may move or overwrite relocated words, which only a vote lists again.
        if self.epoch.is_empty() && self.epoch.relocated.is_empty() && !self.epoch.is_repeated() {
            return Ok(context.repeat_change(op, 1..MIRRORS)?);
        }
        context.repeat_change(op, 1..self.epoch.replicas())?;
        self.epoch.uploaded += if let Op::Write { data, .. } = op { data.len() as u64 } else { 0 };
        self.epoch.push(Step::Change(op.owned()));
        Ok(())
    }

    /// Votes on the bytes that the host is about to read. Returns whether it has filled `data`.
    pub fn before_read(
        &mut self,
        context: &mut Context,
        address: u64,
        data: &mut [u8],
    ) -> Result<bool> {
        // Memory below `ORIGIN` was voted on after its launch, and the host may have changed it since.
        if !self.is_active || data.is_empty() || address < ORIGIN {
            return Ok(false);
        }
        let (range, len) = (vectors(address, data.len() as u64), data.len() as u64);
        if self.epoch.is_repeated() || self.epoch.is_over(&context.program.memory, 1) {
            self.end_epoch(context)?;
        } else if self.compare_replicas(context, &[range])?.differs.is_some() {
            self.vote(context)?;
        }
        context.device.read(address, data)?;
        if !self.epoch.is_empty() {
            self.epoch.push(Step::Read(address..address + len, XxHash3_64::oneshot(data)));
        }
        Ok(true)
    }

    fn compare_replicas(&self, context: &Context, ranges: &[Range<u64>]) -> Result<Comparison> {
        let pairs = &[[0, 1], [0, 2]][..self.epoch.copies as usize - 1];
        self.passes().compare(context, ranges, pairs, Pointers::Shifted)
    }

    /// Votes on all memory if anything has happened, and starts the next epoch.
    pub fn end_epoch(&mut self, context: &mut Context) -> Result<()> {
        if self.is_active && (!self.epoch.is_empty() || context.host.expects_outside_writes) {
            return self.vote(context);
        }
        self.epoch.route = Route::Shifted;
        Ok(())
    }

    /// Starts an epoch from the program's own memory. Any pointers in it are then the same in all
    /// mirrors.
    pub(super) fn accept_own_memory(&mut self, context: &mut Context) -> Result<()> {
        self.start_epoch(context, Vec::new(), 1..MIRRORS)?;
        let tables = Tables::find(context, self.passes())?;
        self.version += u64::from(tables != self.tables);
        self.tables = tables;
        Ok(())
    }

    /// Starts an epoch, after rebuilding the `outdated` mirrors from the first.
    pub(super) fn start_epoch(
        &mut self,
        context: &mut Context,
        relocated: Vec<u64>,
        mut outdated: Range<u32>,
    ) -> Result<()> {
        outdated.try_for_each(|to| self.passes().rebuild(context, to, 0, &relocated))?;
        let Epoch { copies, mismatches, .. } = self.epoch;
        self.epoch = Epoch { relocated, copies, mismatches, ..Epoch::default() };
        Ok(())
    }

    /// Puts these mirrors back as the snapshot has them.
    pub(super) fn restore(&self, context: &mut Context, mut mirrors: Range<u32>) -> Result<()> {
        mirrors
            .try_for_each(|to| self.passes().rebuild(context, to, SNAPSHOT, &self.epoch.relocated))
    }

    /// Goes back to the epoch's start in these mirrors, the first among them.
    fn rewind(&self, context: &mut Context, mirrors: u32) -> Result<()> {
        self.restore(context, 0..mirrors)?;
        self.distribute_variables(context)
    }

    fn run_again(&self, context: &mut Context, set: u32) -> Result<()> {
        self.rewind(context, self.epoch.replicas())?;
        self.epoch.steps.iter().try_for_each(|step| self.epoch.run(context, step, set))
    }

    /// Compares all memory. If the epoch is repeated, it first runs for the second time, on this set.
    fn compare_all(&self, context: &mut Context, set: u32) -> Result<Comparison> {
        let all = context.program.memory.all();
        self.collect_variables(context)?;
        if !self.epoch.is_repeated() {
            return self.compare_replicas(context, &all);
        }
        context.copy_mirror(&all, 0, [1])?;
        self.run_again(context, set)?;
        self.collect_variables(context)?;
        self.passes().compare(context, &all, &[[0, 1]], Pointers::Same)
    }

    /// Starts the next epoch after the replicas have agreed.
    fn accept(&mut self, context: &mut Context, agreed: Comparison) -> Result<()> {
        match self.epoch.route {
            Route::Repeated => self.accept_own_memory(context),
            Route::Shifted => {
                self.start_epoch(context, agreed.relocated, self.epoch.copies..MIRRORS)
            }
        }
    }

    /// Makes all mirrors agree, and starts the next epoch.
    pub(super) fn vote(&mut self, context: &mut Context) -> Result<()> {
        let found = self.compare_all(context, 1)?;
        let Some(Range { start, .. }) = found.differs else { return self.accept(context, found) };
        let place = context.program.memory.describe(start);
        let what = format!("the replicas differ at {place}, after {}", self.describe_launches());
        self.epoch.mismatches += 1;
        context.report.summary.detected += 1;
        // The mirrors that hold each replica's result.
        let mirrors =
            if self.epoch.is_repeated() { vec![1, 0] } else { (0..self.epoch.copies).collect() };
        let disputed =
            |context: &Context, k| context.read(&(start + mirror(k)..start + mirror(k) + VECTOR));
        let values =
            mirrors.into_iter().map(|k| disputed(context, k)).collect::<Result<Vec<_>, _>>()?;
        let first_before =
            context.host.expects_outside_writes.then(|| passes::digest(context)).transpose()?;
        let was_repeated = self.epoch.is_repeated();
        let is_fault = match self.epoch.has_snapshot() {
            true => self.retry(context, &what)?,
            false => self.outvote(context)?,
        };
        if !is_fault {
            context.report.summary.detected -= 1;
            return Ok(());
        }
        let right = disputed(context, 0)?;
        let wrong: Vec<u32> =
            (0..).zip(values).filter(|(_, v)| *v != right).map(|(k, _)| k).collect();
        let has_first_changed = match first_before {
            Some(_) if was_repeated => wrong.contains(&0),
            Some(before) => before != passes::digest(context)?,
            None => false,
        };
        if has_first_changed {
            return Err(Error::Detected(format!(
                "{what}. {OUTSIDE_WRITE}. Otherwise it is a fault"
            )));
        }
        context.report.summary.corrected += 1;
        let passes = self.passes.as_ref().expect("a vote has used them");
        if let [replica] = wrong[..] { self.sets.blame(context, passes, replica) } else { Ok(()) }
    }

    /// Rebuilds the replica that differs from the two others, or else goes back to the snapshot.
    /// Returns `false` if the mismatch was no fault.
    fn outvote(&mut self, context: &mut Context) -> Result<bool> {
        let has_launches = flatten(&self.epoch.steps).any(|step| matches!(step, Step::Launch(_)));
        let majorities = [[0, 1, 2], [0, 2, 1], [1, 2, 0]];
        for [first, second, odd] in
            majorities.into_iter().filter(|[.., odd]| *odd != 0 || !has_launches)
        {
            let all = context.program.memory.all();
            let found =
                self.passes().compare(context, &all, &[[first, second]], Pointers::Shifted)?;
            if found.differs.is_none() {
                self.passes().rebuild(context, odd, first, &found.relocated)?;
                self.distribute_variables(context)?;
                return self.accept(context, found).map(|()| true);
            }
        }
        if !has_launches {
            let what = "all three mirrors differ, with no launch since the last vote";
            return Err(Error::Detected(format!("a fault could not be corrected: {what}")));
        }
        self.fourth_copy.load(context)?;
        self.passes().rebuild(context, SNAPSHOT, 0, &self.epoch.relocated)?;
        self.check_each_launch(context)
    }

    /// Runs the epoch again until two runs agree. Returns `false` if the mismatch was no fault.
    fn retry(&mut self, context: &mut Context, what: &str) -> Result<bool> {
        let copies = self.epoch.copies;
        let retries = context.policy.retries.max(2 * (copies - 2));
        if retries == 0 {
            return Err(Error::Detected(format!(
                "a fault could not be corrected: {what}. If this happens in every run, a kernel's \
                 result varies; a run with retries finds out which"
            )));
        }
        // Faults are rare. If mismatches recur, checking each launch is worth its time now and then.
        let recurs = self.epoch.mismatches > 1 && self.epoch.mismatches.is_power_of_two();
        for attempt in (1..=retries).filter(|_| !recurs) {
            self.run_again(context, attempt % copies)?;
            let found = self.compare_all(context, (attempt + 1) % copies)?;
            if found.differs.is_none() {
                return self.accept(context, found).map(|()| true);
            }
        }
        self.check_each_launch(context)
    }

    /// Runs the epoch again with a check of each launch. Returns `false` if that has found a kernel
    /// which had been handled wrongly, and so explains the mismatch.
    fn check_each_launch(&mut self, context: &mut Context) -> Result<bool> {
        let explanations =
            |this: &Self| this.facts.values().filter(|f| f.varies || f.must_repeat).count();
        let (known, summary) = (explanations(self), &context.report.summary);
        let counts = (summary.detected, summary.corrected);
        self.rewind(context, SNAPSHOT)?;
        let (steps, relocated) =
            (std::mem::take(&mut self.epoch.steps), self.epoch.relocated.clone());
        self.start_epoch(context, relocated, 0..0)?;
        for step in flatten(&steps) {
            match step {
                Step::Launch(launch) => {
                    let Outcome::Uncovered(reason) = self.check(context, launch)? else { continue };
                    let name = &self.facts(launch.key).names.1;
                    if !context.policy.admits_uncovered(name) {
                        return Err(Error::Refused(uncovered_message(name, reason)));
                    }
                    self.run_alone(context, launch, 0, Place::Anywhere)?;
                    self.accept_own_memory(context)?;
                }
                Step::Change(op) => {
                    self.before_change(context, &op.borrowed())?;
                    context.repeat_in_mirrors(&op.borrowed(), 0..1)?;
                    self.after_change(context, &op.borrowed())?;
                }
                Step::Read(range, hash) => require_same_read(context, range, *hash)?,
                Step::Graph(_) => {}
            }
        }
        self.end_epoch(context)?;
        (context.report.summary.detected, context.report.summary.corrected) = counts;
        Ok(explanations(self) == known)
    }

    fn describe_launches(&self) -> String {
        const MOST_NAMES: usize = 5;
        let launches = flatten(&self.epoch.steps).filter_map(|step| match step {
            Step::Launch(launch) => Some(launch),
            _ => None,
        });
        let (mut count, mut keys) = (0, Vec::new());
        for launch in launches {
            count += 1;
            keys.extend(
                Some(launch.key).filter(|key| keys.len() <= MOST_NAMES && !keys.contains(key)),
            );
        }
        let names =
            keys.iter().take(MOST_NAMES).map(|key| format!("`{}`", self.facts[key].names.0));
        let names = names.collect::<Vec<_>>().join(", ");
        match count {
            0 => "the last vote, with no launch since".into(),
            1 => format!("a launch of {names}"),
            _ if keys.len() > MOST_NAMES => format!("{count} launches of {names} and others"),
            _ => format!("{count} launches of {names}"),
        }
    }
}
