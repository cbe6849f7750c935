//! A campaign's verdict. The field names are its JSON.

mod text;

pub use text::left_out;

use crate::validity::BLIND_AFTER;
use crate::{Cause, Invalid, Over, Rate, Setup, Shard, Store, Strata, TAIL};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use warpguard_device::DeviceKind;
use warpguard_fault::{Duration, Group, Model, Outcome};
use warpguard_protect::KernelProtection;
use warpguard_replay::Uncovered;

/// Results of version 1 lack the fields that have a default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(default)]
    pub gate: Option<Gate>,
    #[serde(default)]
    pub invalid: Vec<Invalid>,
    #[serde(flatten)]
    pub setup: Option<Setup>,
    pub device: DeviceKind,
    pub device_name: String,
    pub seed: u64,
    pub group: Group,
    pub model: Model,
    #[serde(default, skip_serializing_if = "Duration::is_transient")]
    pub duration: Duration,
    pub trials: u64,
    pub trials_per_second: f64,
    /// Trials that an earlier command had finished.
    pub resumed_trials: u64,
    /// Trials by where they were settled: in single blocks, in whole launches, in the real program.
    #[serde(default)]
    pub block_trials: u64,
    #[serde(default)]
    pub launch_trials: u64,
    pub process_trials: u64,
    /// The places from which faults were drawn.
    pub sites: u64,
    pub outcomes: Counts,
    pub voter: Voter,
    pub covered: f64,
    /// Covered launches that took no faults, since they are not among the chosen.
    #[serde(default)]
    pub launches_left_out: u64,
    /// The share of the launches whose results nothing reads.
    #[serde(default)]
    pub unread_launches: f64,
    /// By how many times protection has multiplied the sites.
    #[serde(default)]
    pub exposure: Option<f64>,
    /// For each fault; per run; and per run over the launches that are read.
    pub sdc_rate: Rate,
    #[serde(default)]
    pub sdc_rate_per_run: Option<Rate>,
    #[serde(default)]
    pub sdc_rate_read: Option<Rate>,
    /// What each end of the intervals leaves out. It is smaller where the campaign has stopped by itself.
    #[serde(default = "usual_tail")]
    pub tail: f64,
    pub kernels: Vec<KernelSummary>,
    #[serde(default)]
    pub strata: Strata,
    pub uncovered: Vec<Uncovered>,
    /// How each kernel is protected; empty if the program isn't.
    #[serde(default)]
    pub protection: Vec<KernelProtection>,
    pub notes: Vec<String>,
    /// The part of the campaign that this is; and after a merge, the parts that it lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_shards: Vec<u32>,
}

fn usual_tail() -> f64 {
    TAIL
}

/// A limit, and whether the results keep it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub limit: f64,
    /// Never in an invalid experiment.
    pub passed: bool,
}

impl Store {
    pub fn set_summary(&self, summary: &Summary) -> warpguard_error::Result<()> {
        self.set("summary", summary)
    }
}

impl Summary {
    /// Works out all that follows from the counts: the rates, whether the judge is blind, and whether a
    /// gate with this `limit` passes.
    pub fn conclude(&mut self, limit: Option<f64>) {
        let (strata, tail) = (&self.strata, self.tail);
        let is_stratified = !strata.0.is_empty();
        self.sdc_rate = match is_stratified {
            true => strata.corruptions(Over::All).rate(tail),
            false => self.outcomes.sdc_rate(),
        };
        [self.sdc_rate_per_run, self.sdc_rate_read] =
            [Over::All, Over::Read].map(|over| is_stratified.then(|| strata.per_run(over, tail)));
        for row in &mut self.kernels {
            row.trials = row.outcomes.total();
            row.sdc_rate = match is_stratified && self.duration.is_transient() {
                true => strata.corruptions_in(&row.mangled, Over::All).rate(tail),
                false => row.outcomes.sdc_rate(),
            };
        }
        // A little wrong data that goes unseen proves nothing, but no gate may pass because of it.
        let unseen = strata.never_seen();
        let decides =
            |limit| strata.gated(tail).high <= limit && strata.gated_with_unseen(tail).high > limit;
        let is_known = self.invalid.iter().any(|own| own.cause == Cause::BlindJudge);
        if !is_known && (unseen >= BLIND_AFTER || unseen > 0 && limit.is_some_and(decides)) {
            self.invalid.push(Invalid::never_seen(unseen));
        }
        let passes = |limit| self.invalid.is_empty() && strata.gated(tail).high <= limit;
        self.gate = limit.map(|limit| Gate { limit, passed: passes(limit) });
    }

    /// Takes in the trials of another shard. The rate of trials, and [`conclude`](Self::conclude), are left
    /// to the caller.
    pub fn add(&mut self, other: Summary) {
        self.outcomes.add(&other.outcomes);
        self.voter.outcomes.add(&other.voter.outcomes);
        (self.trials, self.voter.trials) = (self.outcomes.total(), self.voter.outcomes.total());
        self.strata.add(&other.strata);
        self.tail = self.tail.min(other.tail);
        for item in other.invalid {
            self.invalid.extend((!self.invalid.contains(&item)).then_some(item));
        }
        // One shard's judge may have seen what another's didn't.
        self.invalid.retain(|item| !item.is_from_trials());
        self.block_trials += other.block_trials;
        self.launch_trials += other.launch_trials;
        self.process_trials += other.process_trials;
        // Shards of one campaign have the same kernels in the same order.
        for (own, other) in self.kernels.iter_mut().zip(other.kernels) {
            own.outcomes.add(&other.outcomes);
            own.depends_on_scheduling =
                own.depends_on_scheduling.take().or(other.depends_on_scheduling);
        }
        let new: Vec<String> =
            other.notes.into_iter().filter(|own| !self.notes.contains(own)).collect();
        self.notes.extend(new);
        if !self.device_name.split(" and ").any(|own| own == other.device_name) {
            self.device_name += &format!(" and {}", other.device_name);
        }
    }
}

/// The trials that hit a comparison or a vote. An unprotected program has neither.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Voter {
    pub trials: u64,
    pub outcomes: Counts,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelSummary {
    /// Without parameters, unless another kernel has the same name.
    pub name: String,
    pub mangled: String,
    pub launches: u64,
    pub sites: u64,
    pub trials: u64,
    pub outcomes: Counts,
    pub sdc_rate: Rate,
    /// Why its results or its faults may differ from run to run, if they may.
    pub depends_on_scheduling: Option<String>,
}

/// The number of trials with each outcome.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts([u64; Outcome::ALL.len()]);

impl Counts {
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn add(&mut self, other: &Counts) {
        Outcome::ALL.into_iter().for_each(|outcome| self[outcome] += other[outcome]);
    }

    /// Silent corruptions, and the trials that count. A trial that couldn't be followed may have
    /// been one, so it is counted as one; a fault that never fired is no trial.
    pub fn corruptions(&self) -> (u64, u64) {
        (self[Outcome::Sdc] + self[Outcome::Unresolved], self.total() - self[Outcome::NotActivated])
    }

    /// Only for trials that are a uniform sample.
    fn sdc_rate(&self) -> Rate {
        let (hits, trials) = self.corruptions();
        Rate::of(hits, trials)
    }
}

impl Index<Outcome> for Counts {
    type Output = u64;

    fn index(&self, outcome: Outcome) -> &u64 {
        &self.0[outcome as usize]
    }
}

impl IndexMut<Outcome> for Counts {
    fn index_mut(&mut self, outcome: Outcome) -> &mut u64 {
        &mut self.0[outcome as usize]
    }
}

impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        Outcome::ALL
            .into_iter()
            .try_for_each(|outcome| map.serialize_entry(outcome.name(), &self[outcome]))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Counts, D::Error> {
        let named = HashMap::<Outcome, u64>::deserialize(deserializer)?;
        Ok(Counts(Outcome::ALL.map(|outcome| named.get(&outcome).copied().unwrap_or(0))))
    }
}
