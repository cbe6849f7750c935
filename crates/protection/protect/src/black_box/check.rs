//! Finds out, by running it, how a black box can be protected.
//!
//! A *check* runs one launch alone, from a snapshot, and compares all memory. Usually one shifted and
//! one unshifted run agree, and that is all. If they don't, the launch runs several more times on
//! each set of SMs, unshifted. That tells three causes apart:
//!
//! - A kernel that *varies* by itself gives different results on every set.
//! - A fault, even one that lasts, is confined to one set or to one run.
//! - A kernel that can't be shifted always gives the same result.

use super::launch::BoxLaunch;
use super::passes::{self, Comparison, Pointers};
use super::{BlackBoxes, FAILED_CHECK, HOST_POINTERS};
use crate::context::Context;
use crate::{Choice, Error, Policy, Result, Route, Scheme};
use warpguard_device::layout::MIRRORS;
use warpguard_device::native::{Call, PORTABLE_CLUSTER, Place};
use warpguard_device::pages;

pub const VARIES: &str = "its result varies from run to run without any fault; if that is only \
                          rounding, give --rtol or --atol, and --dtype";
/// How often a launch runs on each set after a mismatch.
const RUNS_PER_SET: usize = 6;
/// On a set, a launch may take so many times as long as on the whole device, and so many nanoseconds
/// more, before it counts as stuck.
const SLOWDOWN: u64 = 8;
const SPARE_TIME: u64 = 5_000_000;

pub enum Outcome {
    Protected {
        why_repeated: Option<&'static str>,
    },
    /// Memory is as it was before the launch.
    Uncovered(&'static str),
}

/// What the unshifted runs of a launch have shown.
enum Verdict {
    Varies,
    /// `sets` have both given the result with this hash. Any in `faulty` has given another too.
    Steady {
        hash: u64,
        sets: [u32; 2],
        faulty: Vec<u32>,
    },
}

/// Whether a kernel that varies can be compared. The type of what a black box writes isn't known.
pub fn has_tolerance(policy: &Policy) -> bool {
    !policy.tolerance.is_exact() && policy.tolerance.dtype.is_some()
}

/// A hash of printed text that ignores the order of its lines, which depends on scheduling.
fn hash_text(text: &[u8]) -> u64 {
    text.split(|&byte| byte == b'\n').fold(0, |sum, line| sum.wrapping_add(pages::hash(line)))
}

impl BlackBoxes {
    /// Protects one launch by itself, and learns from it.
    pub(super) fn check(&mut self, context: &mut Context, launch: &BoxLaunch) -> Result<Outcome> {
        self.end_epoch(context)?;
        let failed_before = self.facts(launch.key).must_repeat.then_some(FAILED_CHECK);
        let mut why_repeated = launch.why_repeated(&self.tables).or(failed_before);
        let route = |why: Option<_>| if why.is_some() { Route::Repeated } else { Route::Shifted };
        if self.try_pair(context, launch, route(why_repeated), [0, 1])? {
            return Ok(Outcome::Protected { why_repeated });
        }
        let varied = self.facts(launch.key).varies;
        let verdict = if varied { Verdict::Varies } else { self.run_on_each_set(context, launch)? };
        let (sets, mut is_fault) = match &verdict {
            Verdict::Varies => ([0, 1], varied),
            Verdict::Steady { sets, .. } => (*sets, true),
        };
        if let Verdict::Varies = verdict {
            self.facts(launch.key).varies = true;
            self.version += 1;
            if !has_tolerance(context.policy) {
                return Ok(Outcome::Uncovered(VARIES));
            }
        }
        let mut has_agreed = self.try_pair(context, launch, route(why_repeated), sets)?;
        let faulty = if let Verdict::Steady { faulty, .. } = &verdict { &faulty[..] } else { &[] };
        if !has_agreed && why_repeated.is_none() && faulty.iter().all(|set| !sets.contains(set)) {
            (self.facts(launch.key).must_repeat, is_fault) = (true, !faulty.is_empty());
            (why_repeated, self.version) = (Some(FAILED_CHECK), self.version + 1);
        }
        if !has_agreed && (self.tables.lead_to_host || launch.points_to_host_memory()) {
            return Ok(Outcome::Uncovered(HOST_POINTERS));
        }
        context.report.summary.detected += u64::from(is_fault);
        if is_fault && context.policy.retries == 0 && self.epoch.copies == 2 {
            return Err(self.give_up(launch, "two runs differed"));
        }
        for _ in 0..RUNS_PER_SET {
            has_agreed = has_agreed
                || match verdict {
                    Verdict::Varies => self.try_pair(context, launch, Route::Repeated, sets)?,
                    Verdict::Steady { hash, .. } => {
                        self.try_for_hash(context, launch, hash, sets[0])?
                    }
                };
        }
        if !has_agreed {
            context.report.summary.detected += u64::from(!is_fault);
            return Err(self.give_up(launch, "its runs differ by more than the tolerance"));
        }
        context.report.summary.corrected += u64::from(is_fault);
        let passes = self.passes.as_ref().expect("the check has used them");
        faulty.iter().try_for_each(|&set| self.sets.blame(context, passes, set))?;
        Ok(Outcome::Protected { why_repeated })
    }

    fn give_up(&mut self, launch: &BoxLaunch, what: &str) -> Error {
        let (number, name) = (launch.number, &self.facts(launch.key).names.0);
        Error::Detected(format!(
            "a fault could not be corrected: in launch {number} of `{name}`, {what}"
        ))
    }

    /// Puts the first mirror and the variables back as the snapshot has them.
    pub(super) fn undo(&self, context: &mut Context) -> Result<()> {
        self.restore(context, 0..1)?;
        self.distribute_variables(context)
    }

    /// Runs a launch alone, and brings the copies of the variables up to date. Returns what it has
    /// printed.
    pub(super) fn run_alone(
        &self,
        context: &Context,
        launch: &BoxLaunch,
        mirror: u32,
        place: Place,
    ) -> Result<Vec<u8>> {
        let ((), text) = launch.quietly(context, || launch.start_alone(context, mirror, place))?;
        self.collect_variables(context).map(|()| text)
    }

    /// Runs the launch on two sets. If the runs agree, the next epoch starts from their result.
    /// Otherwise memory is as before.
    fn try_pair(
        &mut self,
        context: &mut Context,
        launch: &BoxLaunch,
        route: Route,
        sets: [u32; 2],
    ) -> Result<bool> {
        let Some((found, text)) = self.run_pair(context, launch, route, sets)? else {
            self.undo(context)?;
            return self.restore(context, 1..2).map(|()| false);
        };
        context.report.output.push(text);
        let facts = self.facts(launch.key);
        facts.is_checked = true;
        if route == Route::Repeated {
            return self.accept_own_memory(context).map(|()| true);
        }
        facts.shifted.get_or_insert_default().extend(&launch.pointers);
        let first_outdated = if found.differs.is_some() { 1 } else { 2 };
        self.start_epoch(context, found.relocated, first_outdated..MIRRORS).map(|()| true)
    }

    /// Leaves one run's result in each of the first two mirrors. If they agree, this returns their
    /// comparison and what they have printed.
    fn run_pair(
        &mut self,
        context: &mut Context,
        launch: &BoxLaunch,
        route: Route,
        [first, second]: [u32; 2],
    ) -> Result<Option<(Comparison, Vec<u8>)>> {
        let (all, varies) = (context.program.memory.all(), self.facts(launch.key).varies);
        let (other_text, pointers) = if route == Route::Shifted {
            let text = self.run_alone(context, launch, 1, Place::Set(second))?;
            // It must have left the program's own memory alone, and the variables that all share.
            let pair = [[0, super::epoch::SNAPSHOT]];
            if self.passes().compare(context, &all, &pair, Pointers::Shifted)?.differs.is_some() {
                return Ok(None);
            }
            (text, Pointers::Shifted)
        } else {
            let text = self.run_alone(context, launch, 0, Place::Set(second))?;
            context.copy_mirror(&all, 0, [1])?;
            self.undo(context)?;
            (text, Pointers::Same)
        };
        let text = self.run_watching_host(context, launch, Place::Set(first))?;
        let found = self.passes().compare(context, &all, &[[0, 1]], pointers)?;
        let agrees = match &found.differs {
            Some(range) => varies && passes::is_tolerable(context, range)?,
            None => true,
        };
        Ok((agrees && hash_text(&text) == hash_text(&other_text)).then_some((found, text)))
    }

    /// Runs the launch unshifted. Returns the hash of its result, and what it has printed.
    fn run_and_hash(
        &self,
        context: &Context,
        launch: &BoxLaunch,
        set: u32,
    ) -> Result<(u64, Vec<u8>)> {
        let text = self.run_alone(context, launch, 0, Place::Set(set))?;
        Ok((passes::digest(context)?.wrapping_add(hash_text(&text)), text))
    }

    /// As [`try_pair`](Self::try_pair), for one run whose right result is known by its hash.
    fn try_for_hash(
        &mut self,
        context: &mut Context,
        launch: &BoxLaunch,
        right: u64,
        set: u32,
    ) -> Result<bool> {
        let (hash, text) = self.run_and_hash(context, launch, set)?;
        if hash != right {
            return self.undo(context).map(|()| false);
        }
        context.report.output.push(text);
        self.facts(launch.key).is_checked = true;
        self.accept_own_memory(context).map(|()| true)
    }

    /// Runs the launch several times on each set, and leaves memory as it was.
    fn run_on_each_set(&mut self, context: &mut Context, launch: &BoxLaunch) -> Result<Verdict> {
        let mut results = vec![Vec::new(); self.epoch.copies as usize];
        for _ in 0..RUNS_PER_SET {
            for (set, hashes) in (0..).zip(&mut results) {
                hashes.push(self.run_and_hash(context, launch, set)?.0);
                self.undo(context)?;
            }
        }
        let is_steady = |hashes: &&Vec<u64>| hashes.iter().all(|hash| *hash == hashes[0]);
        let steady: Vec<u64> = results.iter().filter(is_steady).map(|hashes| hashes[0]).collect();
        for &hash in &steady {
            let count = |set: &u32| results[*set as usize].iter().filter(|h| **h == hash).count();
            let mut sets: Vec<u32> = (0..self.epoch.copies).collect();
            sets.sort_by_key(|set| std::cmp::Reverse(count(set)));
            if count(&sets[1]) > 0 {
                let faulty = sets.iter().copied().filter(|set| count(set) < RUNS_PER_SET).collect();
                return Ok(Verdict::Steady { hash, sets: [sets[0], sets[1]], faulty });
            }
        }
        // A broken SM gets other blocks in each run, so its set need not agree with itself.
        let name = &self.facts(launch.key).names.1;
        let may_vary = has_tolerance(context.policy) || context.policy.admits_uncovered(name);
        if steady.is_empty() || steady.len() == 1 && may_vary {
            return Ok(Verdict::Varies);
        }
        context.report.summary.detected += 1;
        Err(self.give_up(
            launch,
            "the sets of SMs never give the same result. Either an SM is broken, which --protect tmr \
             can outvote, or the result depends on which SMs run it; then use --scheme serial",
        ))
    }

    /// Whether the launch must have all SMs, if that is known without trying.
    pub(super) fn known_need_for_sms(
        &mut self,
        launch: &BoxLaunch,
        choice: Choice,
    ) -> Option<bool> {
        if choice.scheme == Scheme::Serial || !self.sets.is_divided() {
            return Some(true);
        }
        let key = (launch.shape, launch.cluster, self.sets.smallest().1);
        self.facts(launch.key).needs_all_sms.get(&key).copied()
    }

    /// Whether the launch must have all SMs. Libraries size some grids to fill the device exactly,
    /// and let their blocks wait for each other. Such a grid would never end on a set.
    pub(super) fn find_need_for_sms(
        &mut self,
        context: &mut Context,
        launch: &BoxLaunch,
    ) -> Result<bool> {
        let (device, (set, sms)) = (context.device.native(), self.sets.smallest());
        let (occupancy, blocks) = (device.occupancy(&launch.call())?, launch.shape.grid.count());
        // A cluster needs neighbouring SMs, so it can't use all of a set.
        let usable = if occupancy.cluster > 1 { sms / 2 } else { sms };
        let fits_on = |sms: u32| blocks <= u64::from(occupancy.resident) * u64::from(sms);
        let needs_all = match () {
            () if occupancy.cluster > PORTABLE_CLUSTER => true,
            () if fits_on(usable) => false,
            () if launch.shape.cooperative => true,
            () if !fits_on(device.info().sm_count) => false,
            () => !self.ends_on_set(context, launch, set)?,
        };
        self.facts(launch.key).needs_all_sms.insert((launch.shape, launch.cluster, sms), needs_all);
        Ok(needs_all)
    }

    /// Tries whether the launch ends on a set, and leaves memory as it was.
    fn ends_on_set(&mut self, context: &mut Context, launch: &BoxLaunch, set: u32) -> Result<bool> {
        // Through a stored pointer it could change the host's memory, which has no snapshot.
        if self.tables.lead_to_host && launch.why_repeated(&self.tables).is_some() {
            return Ok(false);
        }
        self.end_epoch(context)?;
        let (device, params) = (context.device.native(), launch.params_in(0));
        let call = &Call { params: &params, ..launch.call() };
        let (nanos, _) = launch.quietly(context, || {
            let started = device.start_timer()?;
            device.call(call, Place::Anywhere)?;
            device.stop_timer(started)
        })?;
        self.undo(context)?;
        let patience = SLOWDOWN * nanos + SPARE_TIME;
        let (ends, _) = launch.quietly(context, || device.ends_on_set(call, set, patience))?;
        self.undo(context).map(|()| ends)
    }
}
