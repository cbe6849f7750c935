//! Rows for a failure modes, effects and diagnostic analysis (FMEDA), from the hardware's raw failure rates.
//!
//! `docs/assessment.md` defines each figure. A FIT is one failure in 10⁹ hours.

use crate::{CampaignPart, LaunchScope, Rate, Summary};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use warpguard_fault::{Duration, Group, Outcome};

/// What a reader of the rows must know, a sentence each.
const LEFT_OUT: [&str; 8] = [
    "The raw rates are yours, and warpguard has not checked them. The bounds allow only for random sampling.",
    "Only the listed groups took faults. Schedulers, instruction fetch, caches, the memory controller, the host and the link to it did not, and ECC is not modelled.",
    "Faults hit PTX, and not the machine code, which has other instructions and registers.",
    "Each trial has one fault. Latent faults, several faults at once and common causes, such as power and clocks, are left out.",
    "Only the listed inputs ran, and only the chosen kernels that have PTX or can be run again took faults.",
    "A crash counts as detected, so the system must act on CUDA's errors and on exit code 86. The time until detection is not measured.",
    "A protected program is taken to do the same work in an hour, so its raw rate grows with its fault sites.",
    "warpguard has no safety certification or tool qualification. These rows are input to an analysis, and not one themselves.",
];

/// How often one kind of fault hits the unprotected program.
#[derive(Debug, Clone, PartialEq)]
pub struct RawRate {
    pub name: String,
    pub group: Group,
    /// The share of an intermittent fault's activity doesn't count here.
    pub duration: Duration,
    pub fit: f64,
}

impl RawRate {
    pub fn is_of(&self, group: Group, duration: Duration) -> bool {
        self.group == group
            && std::mem::discriminant(&self.duration) == std::mem::discriminant(&duration)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RawRates {
    pub rates: Vec<RawRate>,
    /// A watchdog finds a program that hangs.
    pub has_watchdog: bool,
}

/// The field names are the columns of `fmeda.csv`, and JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FmedaRow {
    /// The raw rate's name, or `total`.
    pub element: String,
    /// A total is `transient` or `permanent`, and the latter includes intermittent faults.
    pub duration: String,
    pub group: Option<Group>,
    /// The input with the highest bound, which the shares are of.
    pub input: Option<String>,
    pub raw_fit: f64,
    /// The raw rate, times the factor by which protection multiplies the fault sites.
    pub exposed_fit: f64,
    /// Shares of that.
    pub safe: f64,
    pub detected: f64,
    pub residual: f64,
    pub residual_fit: f64,
    pub residual_fit_at_most: f64,
    pub failures_per_hour: f64,
    pub failures_per_hour_at_most: f64,
    /// The share of the unprotected program's residual rate that protection removes. `None` without
    /// protection, or if no fault was residual without it.
    pub diagnostic_coverage: Option<f64>,
    pub diagnostic_coverage_at_least: Option<f64>,
    pub trials: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fmeda {
    pub hangs_are_detected: bool,
    /// For transient and then for permanent faults: a row for each raw rate, and their total.
    pub rows: Vec<FmedaRow>,
    pub left_out: Vec<String>,
}

/// Rates in FIT, which can be added.
#[derive(Clone, Copy, Default)]
struct Fits {
    raw: f64,
    exposed: f64,
    safe: f64,
    /// The estimate, and the upper end.
    residual: [f64; 2],
    /// Over all launches, and over those that are read.
    comparisons: [Comparison; 2],
    trials: u64,
}

/// The residual rates that a diagnostic coverage compares. Each has its estimate, and its less favourable end.
#[derive(Clone, Copy, Default)]
struct Comparison {
    protected: [f64; 2],
    reference: [f64; 2],
}

impl Fits {
    fn add(&mut self, other: &Fits) {
        let sum = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
        (self.raw, self.exposed, self.safe) =
            (self.raw + other.raw, self.exposed + other.exposed, self.safe + other.safe);
        self.residual = sum(self.residual, other.residual);
        for (total, other) in self.comparisons.iter_mut().zip(other.comparisons) {
            (total.protected, total.reference) =
                (sum(total.protected, other.protected), sum(total.reference, other.reference));
        }
        self.trials += other.trials;
    }

    fn row(&self, element: &str, duration: &str) -> FmedaRow {
        let share = |fit: f64| if self.exposed > 0.0 { fit / self.exposed } else { 0.0 };
        let removed = |at: usize| {
            let [all, read] = self.comparisons.map(|Comparison { protected, reference }| {
                (reference[at] > 0.0).then(|| 1.0 - protected[at] / reference[at])
            });
            Some(all?.min(read?))
        };
        FmedaRow {
            element: element.into(),
            duration: duration.into(),
            raw_fit: self.raw,
            exposed_fit: self.exposed,
            safe: share(self.safe),
            detected: share((self.exposed - self.safe - self.residual[0]).max(0.0)),
            residual: share(self.residual[0]),
            residual_fit: self.residual[0],
            residual_fit_at_most: self.residual[1],
            failures_per_hour: self.residual[0] * 1e-9,
            failures_per_hour_at_most: self.residual[1] * 1e-9,
            diagnostic_coverage: removed(0),
            diagnostic_coverage_at_least: removed(1),
            trials: self.trials,
            ..FmedaRow::default()
        }
    }
}

impl Fmeda {
    pub const FILE: &str = "fmeda.csv";

    /// Each rate must have a part.
    pub(crate) fn new(
        RawRates { rates, has_watchdog }: &RawRates,
        parts: &[(CampaignPart, Summary)],
    ) -> Fmeda {
        let residual =
            &[Outcome::Sdc, Outcome::Unresolved, Outcome::Hang][..3 - usize::from(*has_watchdog)];
        let mut rows = Vec::new();
        for (name, lasts) in [("transient", false), ("permanent", true)] {
            let (mut total, mut counted, before) = (Fits::default(), HashSet::new(), rows.len());
            for rate in rates.iter().filter(|rate| rate.duration.lasts() == lasts) {
                let (part, fits) = fits_of(rate, residual, parts);
                let (group, input) = (Some(rate.group), part.input.clone());
                rows.push(FmedaRow {
                    group,
                    input,
                    ..fits.row(&rate.name, &part.duration.to_string())
                });
                total.add(&Fits {
                    trials: if counted.insert(&part.folder) { fits.trials } else { 0 },
                    ..fits
                });
            }
            rows.extend((rows.len() > before).then(|| total.row("total", name)));
        }
        let hangs = match has_watchdog {
            true => "A hang counts as detected, since the rates say that there is a watchdog.",
            false => "A hang counts as residual, since the rates name no watchdog.",
        };
        let aim = &parts[0].1.aim;
        let aim = (!aim.is_anywhere()).then(|| format!("The raw rates are taken to be those of the faults that were aimed at: lasting ones{}.", aim.describe()));
        Fmeda {
            hangs_are_detected: *has_watchdog,
            rows,
            left_out: LEFT_OUT.into_iter().chain([hangs]).map(String::from).chain(aim).collect(),
        }
    }
}

/// The figures of one raw rate, and the part whose input gives the highest bound.
fn fits_of<'a>(
    rate: &RawRate,
    residual: &[Outcome],
    parts: &'a [(CampaignPart, Summary)],
) -> (&'a CampaignPart, Fits) {
    let of_rate = |is_reference: bool| {
        let has = move |(part, _): &&(CampaignPart, Summary)| {
            rate.is_of(part.group, part.duration) && part.is_reference == is_reference
        };
        parts.iter().filter(has).map(|(part, summary)| {
            let (scope, found) = summary.strata.highest_per_run(residual, summary.tail);
            (part, summary, scope, found.times(rate.fit))
        })
    };
    let (part, summary, scope, found) =
        of_rate(false).max_by(|a, b| a.3.high.total_cmp(&b.3.high)).expect("it has a part");
    let exposed = rate.fit * summary.strata.exposure(scope);
    let Rate { estimate: safe, .. } =
        summary.strata.sample_of(scope, &[Outcome::Masked, Outcome::Tolerable]).rate(summary.tail);
    let compare = |over: LaunchScope| {
        let rates = |is_reference| {
            of_rate(is_reference).map(move |(other, summary, ..)| {
                (
                    other.input == part.input,
                    summary.strata.per_run_of_all(residual, over, summary.tail).times(rate.fit),
                )
            })
        };
        let [with, without] = [false, true].map(|is_reference| {
            rates(is_reference)
                .find(|(is_same_input, _)| *is_same_input)
                .map_or(0.0, |(_, found)| found.estimate)
        });
        let highest = rates(false).map(|(_, found)| found.high).fold(0.0, f64::max);
        let lowest = rates(true).map(|(_, found)| found.low).reduce(f64::min).unwrap_or(0.0);
        Comparison { protected: [with, highest], reference: [without, lowest] }
    };
    let fits = Fits {
        raw: rate.fit,
        exposed,
        safe: exposed * safe,
        residual: [found.estimate, found.high],
        comparisons: [LaunchScope::All, LaunchScope::Read].map(compare),
        trials: part.outcomes.corruptions().1,
    };
    (part, fits)
}

#[test]
fn the_coverage_is_the_lower_of_the_two_comparisons() {
    let comparison = |protected, reference| Comparison { protected, reference };
    let comparisons = [comparison([3.0, 4.0], [2.0, 1.0]), comparison([3.0, 4.0], [12.0, 8.0])];
    let row = Fits { comparisons, ..Fits::default() }.row("a", "transient");
    assert_eq!(
        (row.diagnostic_coverage, row.diagnostic_coverage_at_least),
        (Some(-0.5), Some(-3.0))
    );
}
