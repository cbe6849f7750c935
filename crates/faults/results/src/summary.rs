//! A campaign's verdict. The field names are its JSON.

mod text;

pub use text::left_out;

use crate::validity::BLIND_AFTER;
use crate::{Cause, Counts, Invalid, LaneAim, LaunchScope, Rate, Setup, Shard, Strata, TAIL};
use serde::{Deserialize, Serialize};
use warpguard_device::DeviceKind;
use warpguard_fault::{BitErrorRate, Duration, Group, Model, Shape};
use warpguard_protect::KernelProtection;
use warpguard_replay::Uncovered;

/// The summary of a finished campaign. Results of version 1 lack the fields that have a default.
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
    #[serde(default, skip_serializing_if = "Shape::is_element")]
    pub shape: Shape,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub buffer: Option<String>,
    /// Where lasting faults were aimed.
    #[serde(default, skip_serializing_if = "LaneAim::is_anywhere")]
    pub aim: LaneAim,
    /// These two are set if a trial has several faults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub faults_per_trial: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bit_error_rates: Vec<BitErrorRate>,
    /// With `--top-k`, the rows of scores that each trial is judged by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    pub trials: u64,
    pub trials_per_second: f64,
    /// Trials that an earlier command had finished.
    pub resumed_trials: u64,
    /// Trials by where they were settled: in single blocks, side by side, in whole launches, in the real program.
    #[serde(default)]
    pub block_trials: u64,
    #[serde(default)]
    pub parallel_trials: u64,
    #[serde(default)]
    pub launch_trials: u64,
    pub process_trials: u64,
    /// Of those that the latest command ran in the real program, the ones whose calls a replay answered.
    #[serde(default)]
    pub answered_trials: u64,
    /// The blocks that it ran in views.
    #[serde(default)]
    pub blocks_in_views: u64,
    /// The number of places from which faults were drawn.
    pub sites: u64,
    pub outcomes: Counts,
    pub voter: Voter,
    /// The share of device time in launches that are covered.
    pub covered: f64,
    /// Covered launches that took no faults, since they are not among the chosen.
    #[serde(default)]
    pub launches_left_out: u64,
    /// The share of the launches whose results nothing reads.
    #[serde(default)]
    pub unread_launches: f64,
    /// The factor by which protection has multiplied the sites.
    #[serde(default)]
    pub exposure: Option<f64>,
    /// The rate of silent corruptions per fault.
    pub sdc_rate: Rate,
    /// The rate per run. See [`Strata::exposure`].
    #[serde(default)]
    pub sdc_rate_per_run: Option<Rate>,
    /// The rate per run, over the launches that are read.
    #[serde(default)]
    pub sdc_rate_read: Option<Rate>,
    /// What each end of the intervals leaves out. It is smaller where the campaign has stopped by itself.
    #[serde(default = "usual_tail")]
    pub tail: f64,
    /// The level that all intervals have at least.
    #[serde(default = "usual_confidence")]
    pub confidence: f64,
    pub kernels: Vec<KernelSummary>,
    /// The innermost NVTX ranges, in the order of their first launches.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerSummary>,
    #[serde(default)]
    pub strata: Strata,
    pub uncovered: Vec<Uncovered>,
    /// How each kernel is protected; empty if the program isn't.
    #[serde(default)]
    pub protection: Vec<KernelProtection>,
    pub notes: Vec<String>,
    /// The part of the campaign that this is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<Shard>,
    /// After a merge, the shards that it lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_shards: Vec<u32>,
}

fn usual_confidence() -> f64 {
    crate::CONFIDENCE
}

fn usual_tail() -> f64 {
    TAIL
}

/// A limit, and whether the results keep it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub limit: f64,
    /// It is never set in an invalid experiment.
    pub passed: bool,
}

impl Summary {
    /// Works out all that follows from the counts: the rates, whether the judge is blind, and whether a
    /// gate with this `limit` passes.
    pub fn conclude(&mut self, limit: Option<f64>) {
        let (strata, tail) = (&self.strata, self.tail);
        let is_stratified = !strata.0.is_empty();
        self.sdc_rate = match is_stratified {
            true => strata.corruptions(LaunchScope::All).rate(tail),
            false => self.outcomes.sdc_rate(tail),
        };
        [self.sdc_rate_per_run, self.sdc_rate_read] = [LaunchScope::All, LaunchScope::Read]
            .map(|over| is_stratified.then(|| strata.per_run(over, tail)));
        for row in &mut self.kernels {
            row.trials = row.outcomes.total();
            row.sdc_rate = match is_stratified && self.duration.is_transient() {
                true => strata.corruptions_in(&row.mangled, LaunchScope::All).rate(tail),
                false => row.outcomes.sdc_rate(tail),
            };
        }
        self.layers = LayerSummary::of(strata, tail);
        // A little wrong data that goes unseen proves nothing, but no gate may pass because of it.
        let unseen = strata.never_seen();
        let decides =
            |limit| strata.gated(tail).high <= limit && strata.gated_with_unseen(tail).high > limit;
        let is_known = self.invalid.iter().any(|invalid| invalid.cause == Cause::BlindJudge);
        if !is_known && (unseen >= BLIND_AFTER || unseen > 0 && limit.is_some_and(decides)) {
            self.invalid.push(Invalid::never_seen(unseen));
        }
        let passes = |limit| self.invalid.is_empty() && strata.gated(tail).high <= limit;
        self.gate = limit.map(|limit| Gate { limit, passed: passes(limit) });
    }

    /// Adds the trials of another shard. `trials_per_second` and [`conclude`](Self::conclude) are
    /// left to the caller.
    pub fn add(&mut self, other: Summary) {
        self.outcomes.add(&other.outcomes);
        self.voter.outcomes.add(&other.voter.outcomes);
        (self.trials, self.voter.trials) = (self.outcomes.total(), self.voter.outcomes.total());
        self.strata.add(&other.strata);
        (self.tail, self.confidence) =
            (self.tail.min(other.tail), self.confidence.max(other.confidence));
        for item in other.invalid {
            self.invalid.extend((!self.invalid.contains(&item)).then_some(item));
        }
        // One shard's judge may have seen what another's didn't.
        self.invalid.retain(|item| !item.is_from_trials());
        self.block_trials += other.block_trials;
        self.parallel_trials += other.parallel_trials;
        self.launch_trials += other.launch_trials;
        self.process_trials += other.process_trials;
        self.answered_trials += other.answered_trials;
        self.blocks_in_views += other.blocks_in_views;
        // Shards of one campaign have the same kernels in the same order.
        for (kernel, other) in self.kernels.iter_mut().zip(other.kernels) {
            kernel.outcomes.add(&other.outcomes);
            kernel.depends_on_scheduling =
                kernel.depends_on_scheduling.take().or(other.depends_on_scheduling);
        }
        let new: Vec<String> =
            other.notes.into_iter().filter(|note| !self.notes.contains(note)).collect();
        self.notes.extend(new);
        if !self.device_name.split(" and ").any(|name| name == other.device_name) {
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

/// The trials of one kernel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelSummary {
    /// The plain name, or the signature if another kernel has the same name.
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

/// The trials of the launches that have one innermost NVTX range.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LayerSummary {
    /// Empty for the launches outside all ranges.
    pub name: String,
    pub sites: u64,
    pub trials: u64,
    pub outcomes: Counts,
    pub sdc_rate: Rate,
}

impl LayerSummary {
    /// None if no launch lies in a range.
    fn of(strata: &Strata, tail: f64) -> Vec<LayerSummary> {
        let mut layers: Vec<LayerSummary> = Vec::new();
        for stratum in &strata.0 {
            let at =
                layers.iter().rposition(|layer| layer.name == stratum.layer).unwrap_or_else(|| {
                    layers.push(LayerSummary {
                        name: stratum.layer.clone(),
                        sites: 0,
                        trials: 0,
                        outcomes: Counts::default(),
                        sdc_rate: strata.corruptions_in_layer(&stratum.layer).rate(tail),
                    });
                    layers.len() - 1
                });
            layers[at].sites = layers[at].sites.saturating_add(stratum.sites);
            layers[at].trials += stratum.outcomes.total();
            layers[at].outcomes.add(&stratum.outcomes);
        }
        if layers.iter().all(|layer| layer.name.is_empty()) { Vec::new() } else { layers }
    }
}
