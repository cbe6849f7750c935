//! Several campaigns as one: a *part* for each input, duration and group, and one bound over them all.
//!
//! Nothing says how often each part's faults occur, so the bound is that of the worst part, which holds for
//! any mixture. The parts divide the tail among them, so all their intervals hold at once.

use crate::fmeda::{Fmeda, RawRates};
use crate::{Counts, Gate, Invalid, Rate, Summary, percent};
use serde::{Deserialize, Serialize};
use warpguard_fault::{Duration, Group};

/// One campaign among several. The field names here and below are the JSON of `combined.json`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CampaignPart {
    /// Its own folder, within that of them all.
    pub folder: String,
    /// The arguments that `--inputs` has added, as its file has them.
    pub input: Option<String>,
    pub group: Group,
    pub duration: Duration,
    /// It runs without the protection, only to show what that removes. It is no part of the bound.
    pub is_reference: bool,
    pub trials: u64,
    pub outcomes: Counts,
    /// The SDC rate per run, as a gate takes it.
    pub sdc_rate: Rate,
}

impl CampaignPart {
    pub fn new(
        folder: String,
        input: Option<String>,
        is_reference: bool,
        summary: &Summary,
    ) -> Self {
        let &Summary { group, duration, trials, outcomes, .. } = summary;
        let sdc_rate = summary.strata.gated(summary.tail);
        CampaignPart { folder, input, group, duration, is_reference, trials, outcomes, sdc_rate }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Combined {
    pub version: u32,
    /// The chance that all intervals hold at once.
    pub confidence: f64,
    /// The highest estimate and ends of the parts' rates.
    pub sdc_rate: Rate,
    /// The folder of the part with the highest upper end.
    pub worst: String,
    pub trials: u64,
    pub outcomes: Counts,
    pub gate: Option<Gate>,
    /// Those of all parts.
    pub invalid: Vec<Invalid>,
    pub parts: Vec<CampaignPart>,
    pub fmeda: Option<Fmeda>,
}

impl Combined {
    pub const FILE: &str = "combined.json";
    pub const VERSION: u32 = 1;

    /// There must be a part that is no reference, and `rates` must fit the parts.
    pub fn new(
        parts: Vec<(CampaignPart, Summary)>,
        confidence: f64,
        limit: Option<f64>,
        rates: Option<&RawRates>,
    ) -> Combined {
        let counted = || parts.iter().map(|(part, _)| part).filter(|part| !part.is_reference);
        let highest =
            |of: fn(&Rate) -> f64| counted().map(|part| of(&part.sdc_rate)).fold(0.0, f64::max);
        let sdc_rate = Rate {
            estimate: highest(|rate| rate.estimate),
            low: highest(|rate| rate.low),
            high: highest(|rate| rate.high),
        };
        let worst =
            counted().find(|part| part.sdc_rate.high == sdc_rate.high).expect("there is a part");
        let (mut outcomes, mut invalid) = (Counts::default(), Vec::new());
        counted().for_each(|part| outcomes.add(&part.outcomes));
        for cause in parts.iter().flat_map(|(_, summary)| &summary.invalid) {
            invalid.extend((!invalid.contains(cause)).then(|| cause.clone()));
        }
        Combined {
            version: Combined::VERSION,
            confidence,
            sdc_rate,
            worst: worst.folder.clone(),
            trials: outcomes.total(),
            outcomes,
            gate: limit
                .map(|limit| Gate { limit, passed: invalid.is_empty() && sdc_rate.high <= limit }),
            invalid,
            fmeda: rates.map(|rates| Fmeda::new(rates, &parts)),
            parts: parts.into_iter().map(|(part, _)| part).collect(),
        }
    }

    /// The bound, as a sentence.
    pub fn verdict(&self) -> String {
        format!(
            "With {} confidence, at most {} of faults per run corrupt the program's data silently, in any mixture of \
             these faults and inputs. The campaign {} sets that bound.",
            crate::level(self.confidence),
            self.sdc_rate.at_most(),
            self.worst
        )
    }

    pub fn gate_verdict(&self) -> Option<String> {
        let Gate { limit, passed } = self.gate?;
        let (high, limit) = (self.sdc_rate.at_most(), percent(limit));
        Some(match (passed, self.invalid.is_empty()) {
            (true, _) => format!("--max-sdc passed: the bound is {high}, within {limit}"),
            (false, true) => format!("--max-sdc failed: the bound is {high}, above {limit}"),
            (false, false) => {
                format!("--max-sdc {limit} is not decided, since the experiment is not valid")
            }
        })
    }
}
