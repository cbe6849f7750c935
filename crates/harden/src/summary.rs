//! The verdict of `harden`. The field names are its JSON.

use crate::{Goal, Model};
use serde::{Deserialize, Serialize};
use warpguard_campaign::{Rate, Uncovered, left_out, percent};
use warpguard_device::DeviceKind;
use warpguard_profile::{Energy, Profile, Times};
use warpguard_protect::{Audit, PlanEntry};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub version: u32,
    pub device: DeviceKind,
    #[serde(flatten)]
    pub goal: Goal,
    /// `miss` says how the goal is missed, if it is.
    pub met: bool,
    pub miss: Option<String>,
    pub sdc_before: Rate,
    /// Scaled by the added instructions, so that it compares with `sdc_before` for each run.
    pub sdc_after: Rate,
    /// The share of corruptions that is removed. Each end takes the worse ends of both rates.
    pub removed: Rate,
    pub overhead: f64,
    pub protected: Vec<String>,
    pub plan: Vec<PlanEntry>,
    pub timing: Timing,
    /// Of the protected run. That of the other is in the profile.
    pub energy: Option<Energy>,
    pub audit: Option<Audit>,
    /// The plans that were verified, each with faults of its own.
    pub verifications: u64,
    /// The folders of the first campaign and of the last.
    pub before: String,
    pub after: Option<String>,
    /// As the model predicts it; `exact` unless the program is too tangled to search in full.
    pub curve: Vec<CurvePoint>,
    pub exact: bool,
    pub model: Model,
    pub profile: Profile,
    pub covered: f64,
    #[serde(default)]
    pub launches_left_out: u64,
    /// With the kernels that can't be protected.
    pub uncovered: Vec<Uncovered>,
    pub notes: Vec<String>,
}

impl Summary {
    /// The format version that this release writes.
    pub const VERSION: u32 = 1;
    /// Its name in the folder of results, and that of a sample of the audit.
    pub const FILE: &str = "harden.json";
    pub const AUDIT: &str = "audit.csv";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CurvePoint {
    pub overhead: f64,
    pub removed: f64,
    pub protected: Vec<String>,
}

/// In nanoseconds, each without protection and then with it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub device_ns: [u64; 2],
    pub to_device_ns: [u64; 2],
    pub to_host_ns: [u64; 2],
}

impl Timing {
    pub fn of(both: [&Times; 2]) -> Timing {
        Timing {
            device_ns: both.map(|own| own.device),
            to_device_ns: both.map(|own| own.to_device),
            to_host_ns: both.map(|own| own.to_host),
        }
    }

    pub fn overhead(&self) -> f64 {
        let [plain, protected] = self.device_ns.map(|own| own.max(1) as f64);
        protected / plain - 1.0
    }
}

impl Summary {
    /// In a sentence or two.
    pub fn verdict(&self) -> String {
        let (count, all) = (self.protected.len(), self.plan.len());
        let plural = if all == 1 { "" } else { "s" };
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
                "Protecting {count} of {all} kernel{plural} doesn't make silent corruptions rarer for a run."
            ),
            _ => format!(
                "Protecting {count} of {all} kernel{plural} removes {} of silent corruptions ({}) for {} more {}.",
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
                }
            ),
        };
        let partly = (self.covered < 1.0)
            .then(|| format!(" Only {} of device time is covered.", percent(self.covered)));
        let miss = self.miss.as_ref().map(|how| format!(" The goal is not met: {how}."));
        let scope = left_out(self.launches_left_out).map(|own| format!(" {own}"));
        [Some(result), scope, partly, miss].into_iter().flatten().collect()
    }
}
