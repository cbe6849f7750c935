//! The verdict of `harden`. The field names are its JSON.

use crate::{Goal, Model, Spread, Timing};
use serde::{Deserialize, Serialize};
use warpguard_device::DeviceKind;
use warpguard_profile::{Energy, Profile};
use warpguard_protect::{Audit, PlanEntry, Redundancy};
use warpguard_replay::Uncovered;
use warpguard_results::{Gate, Invalid, Rate, Setup, left_out, percent};

/// The result of one search, with all that its report shows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub version: u32,
    pub device: DeviceKind,
    #[serde(flatten)]
    pub goal: Goal,
    /// Whether the goal is met. If not, `miss` says how it is missed.
    pub met: bool,
    pub miss: Option<String>,
    /// The same verdict as a gate, whose limit is `max_sdc`, or else the target, or else the
    /// budget. Older summaries lack this and the other fields that have a default.
    #[serde(default)]
    pub gate: Option<Gate>,
    #[serde(default)]
    pub invalid: Vec<Invalid>,
    #[serde(flatten)]
    pub setup: Option<Setup>,
    /// The faults that the rates are of, for people.
    #[serde(default)]
    pub faults: Option<String>,
    /// These four rates are per run, so they can be compared. Crashes include hangs.
    pub sdc_before: Rate,
    pub sdc_after: Rate,
    #[serde(default)]
    pub crashes_before: Option<Rate>,
    #[serde(default)]
    pub crashes_after: Option<Rate>,
    /// The share of corruptions that is removed. Each end takes the worse ends of both rates.
    pub removed: Rate,
    pub overhead: f64,
    pub protected: Vec<String>,
    pub plan: Vec<PlanEntry>,
    pub timing: Timing,
    /// The energy of the protected run. That of the unprotected one is in the profile.
    pub energy: Option<Energy>,
    pub audit: Option<Audit>,
    /// The number of plans that were verified, each with faults of its own.
    pub verifications: u64,
    /// The folders of the first campaign and of the last.
    pub before: String,
    pub after: Option<String>,
    /// The best plans, as the model predicts them.
    pub curve: Vec<CurvePoint>,
    /// Whether `curve` comes from a full search. It doesn't if the kernels have too many different
    /// neighbours.
    pub exact: bool,
    pub model: Model,
    pub profile: Profile,
    pub covered: f64,
    #[serde(default)]
    pub launches_left_out: u64,
    #[serde(default)]
    pub unread_launches: f64,
    /// Whether corruptions are counted in the unread launches too, since some have started there.
    #[serde(default)]
    pub unread_counted: bool,
    /// What can't take faults, and the kernels that can't be protected.
    pub uncovered: Vec<Uncovered>,
    pub notes: Vec<String>,
}

impl Summary {
    /// The format version that this release writes.
    pub const VERSION: u32 = 1;
    /// The summary's name in the folder of results.
    pub const FILE: &str = "harden.json";
    /// The name of the file with a sample of the audit.
    pub const AUDIT: &str = "audit.csv";
}

/// One of the best plans: its cost, its gain and the kernels that it protects.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CurvePoint {
    pub overhead: f64,
    pub removed: f64,
    pub protected: Vec<String>,
}

impl Summary {
    /// What the plan chooses among: `kernel` or `layer`.
    pub fn unit(&self) -> &'static str {
        if self.plan.iter().any(|entry| entry.is_layer) { "layer" } else { "kernel" }
    }

    /// The verdict in a few sentences.
    pub fn verdict(&self) -> String {
        let is_counted = |name: &String| !name.is_empty() || self.protected.contains(name);
        let (count, all) = (
            self.protected.len(),
            self.plan.iter().filter(|entry| is_counted(&entry.name)).count(),
        );
        let (plural, kernel) = (if all == 1 { "" } else { "s" }, self.unit());
        let result = match count {
            0 if self.sdc_before.estimate == 0.0 => format!(
                "No fault corrupted data silently (at most {}), so the plan protects nothing.",
                self.sdc_before.at_most()
            ),
            0 => format!(
                "The plan protects nothing, and {} of faults corrupt data silently.",
                percent(self.sdc_before.estimate)
            ),
            _ if self.removed.estimate <= 0.0 => format!(
                "Protecting {count} of {all} {kernel}{plural} doesn't make silent corruptions rarer for a run."
            ),
            _ => format!(
                "Protecting {count} of {all} {kernel}{plural} removes {} of silent corruptions ({}) for {} more {}{}.",
                percent(self.removed.estimate),
                if self.removed.low > 0.0 {
                    format!("at least {}", self.removed.at_least())
                } else {
                    "too few trials to be sure of any".into()
                },
                percent(self.overhead),
                if self.device == DeviceKind::Cpu {
                    "time on the CPU device"
                } else {
                    "device time"
                },
                self.timing.spread.map_or(
                    String::new(),
                    |Spread { overhead: [low, high], .. }| {
                        format!(" ({})", Rate { estimate: self.overhead, low, high }.interval())
                    }
                )
            ),
        };
        let partly = (self.covered < 1.0)
            .then(|| format!(" Only {} of device time is covered.", percent(self.covered)));
        let miss = self.miss.as_ref().map(|how| format!(" The goal is not met: {how}."));
        let scope = left_out(self.launches_left_out).map(|sentence| format!(" {sentence}"));
        let unread = (self.unread_launches > 0.0).then(|| {
            let share = percent(self.unread_launches);
            let how = if self.unread_counted {
                "faults in them still corrupt data, and count"
            } else {
                "they are not counted"
            };
            format!(" Nothing reads the results of {share} of the launches; {how}.")
        });
        let crashes = self.crashes_before.zip(self.crashes_after).map(|(before, after)| {
            let [before, after] = [before, after]
                .map(|rate| format!("{} ({})", percent(rate.estimate), rate.interval()));
            format!(" Crashes and hangs per run are {before} before, and {after} after.")
        });
        let faults = self
            .faults
            .as_ref()
            .map(|faults| format!(" This is for {faults}; {}.", self.lasting()));
        [Some(result), crashes, faults, unread, scope, partly, miss].into_iter().flatten().collect()
    }

    /// What the verdict can say of lasting faults.
    fn lasting(&self) -> &'static str {
        let mut choices = self.plan.iter().filter_map(|entry| entry.choice);
        if self.protected.is_empty() || choices.all(|choice| choice.scheme.guarantees_diversity()) {
            "faults that last were not tried"
        } else if self
            .plan
            .iter()
            .flat_map(|entry| entry.choice)
            .any(|choice| choice.protect == Redundancy::Duplicate)
        {
            "duplicate computes both results in the same lane, so a fault that lasts may corrupt them alike"
        } else {
            "the plan doesn't guarantee that copies differ in SM and time, so a fault that lasts may corrupt them alike"
        }
    }
}
