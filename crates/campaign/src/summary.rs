//! A campaign's verdict. The field names are its JSON.

use crate::{Rate, Shard};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use warpguard_device::DeviceKind;
use warpguard_fault::{Duration, Group, Model, Outcome};
use warpguard_protect::KernelProtection;

/// The most runs of missing shards that are named.
const NAMED: usize = 50;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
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
    pub sdc_rate: Rate,
    pub kernels: Vec<KernelSummary>,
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

impl Summary {
    /// The shards that a merge lacks, for people.
    pub fn missing(&self) -> Option<String> {
        let runs = self.missing_shards.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, _, .., last] => format!("{first} to {last}"),
            _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        });
        let names: Vec<String> = runs.collect();
        let more = if names.len() > NAMED { ", and more that the JSON lists" } else { "" };
        let names = names[..names.len().min(NAMED)].join(", ");
        (!names.is_empty()).then(|| format!("The verdict lacks the missing shards: {names}{more}."))
    }

    /// What a reader must know beside the verdict, a sentence each.
    pub fn caveats(&self) -> Vec<String> {
        let shard = self.shard.map(|own| {
            format!("This is only the shard {own}; `merge` gives the campaign's verdict.")
        });
        let none = (self.outcomes.corruptions().1 == 0)
            .then(|| "No trial counts, so the rate is unknown.".into());
        let lasting = self.duration.lasts().then(|| "A fault that lasts counts for the kernel in which it first fired; the harm may come from a later one. One that never fired is listed with the first kernel.".into());
        let changed = self.protection.iter().filter(|row| row.changed);
        let mut changed: Vec<&str> = changed.map(|row| &*row.name).collect();
        changed.dedup();
        let stale = (!changed.is_empty())
            .then(|| format!("The plan was made for other code of `{}`.", changed.join("`, `")));
        [none, lasting, stale, left_out(self.launches_left_out), shard, self.missing()]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The SDC rate, for a sentence about "… of faults".
    pub fn estimate(&self) -> String {
        match self.outcomes.corruptions().1 {
            0 => "an unknown share".into(),
            _ => crate::percent(self.sdc_rate.estimate),
        }
    }

    /// What the rate is of, for the end of that sentence.
    pub fn scope(&self) -> String {
        let covered = crate::percent(self.covered);
        match self.launches_left_out {
            0 => format!("with {covered} of device time covered"),
            _ if self.covered < 1.0 => {
                format!(
                    "in the chosen launches; without a choice, {covered} of device time would be covered"
                )
            }
            _ => "in the chosen launches".into(),
        }
    }

    /// How faults change a value, and for how long if they last.
    pub fn manner(&self) -> String {
        match self.duration {
            Duration::Transient => self.model.to_string(),
            Duration::Permanent => format!("{} (permanent)", self.model),
            Duration::Intermittent(percent) => {
                format!("{} (intermittent, active in {percent}% of kernel runs)", self.model)
            }
        }
    }

    /// How many trials took each path, for people.
    pub fn paths(&self) -> String {
        let (block, process) = (self.block_trials, self.process_trials);
        let launch = self.trials - block - process;
        format!("{block} by block replay, {launch} by launch replay, {process} in the real program")
    }

    /// Takes in the trials of another shard. The rate of trials is left to the caller.
    pub(crate) fn add(&mut self, other: Summary) {
        self.outcomes.add(&other.outcomes);
        self.voter.outcomes.add(&other.voter.outcomes);
        (self.trials, self.voter.trials) = (self.outcomes.total(), self.voter.outcomes.total());
        self.sdc_rate = self.outcomes.sdc_rate();
        self.block_trials += other.block_trials;
        self.launch_trials += other.launch_trials;
        self.process_trials += other.process_trials;
        // Shards of one campaign have the same kernels in the same order.
        for (own, other) in self.kernels.iter_mut().zip(other.kernels) {
            own.outcomes.add(&other.outcomes);
            (own.trials, own.sdc_rate) = (own.outcomes.total(), own.outcomes.sdc_rate());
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

/// What a verdict adds about the launches that the user left out.
pub fn left_out(launches: u64) -> Option<String> {
    let ending = if launches == 1 { "" } else { "es" };
    (launches > 0).then(|| {
        format!(
            "That says nothing of the {launches} launch{ending} that --kernel or --launch left out."
        )
    })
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uncovered {
    pub name: String,
    pub reason: String,
    pub launches: u64,
}

impl Uncovered {
    /// The kernels that have PTX, and that protection can't cover.
    pub fn by_protection(summary: &warpguard_protect::Summary) -> Vec<Uncovered> {
        let entry = |row: &KernelProtection| {
            Some(Uncovered {
                name: row.name.clone(),
                reason: row.uncovered.clone()?,
                launches: row.launches,
            })
        };
        summary.kernels.iter().filter_map(entry).collect()
    }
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

    pub fn sdc_rate(&self) -> Rate {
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
