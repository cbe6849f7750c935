//! What each way of protecting each kernel costs and gains. The field names are its JSON.

use serde::{Deserialize, Serialize};
use warpguard_protect::{Choice, PlanEntry, Sphere};
use warpguard_results::{Over, Strata};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Of the unprotected run.
    pub device_ns: u64,
    /// In the order of their first launches. Launches with no PTX are one kernel with no offers.
    pub kernels: Vec<KernelCosts>,
    pub borders: Vec<Adjacency>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KernelCosts {
    pub name: String,
    /// Empty for the launches with no PTX.
    pub mangled: String,
    /// `None` where several kernels have this name, as static ones may.
    pub code: Option<u64>,
    pub time_ns: u64,
    /// The silent corruptions that started in it, counted in trials of the first campaign as if that were a
    /// uniform sample.
    pub sdc: f64,
    /// It took no faults, since it is not among the chosen.
    #[serde(default)]
    pub left_out: bool,
    pub offers: Vec<Offer>,
    /// Why it has no offers.
    pub obstacle: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    #[serde(flatten)]
    pub choice: Choice,
    /// Over all its launches, with the votes on what the host then reads.
    pub added_ns: u64,
    /// The kernel's corruptions that it lets through, as measured. Replicas are taken to let none.
    #[serde(default)]
    pub leaves: f64,
}

impl KernelCosts {
    pub(crate) fn gain(&self, offer: Option<Offer>) -> f64 {
        offer.map_or(0.0, |own| (self.sdc - own.leaves).max(0.0))
    }
}

/// A kernel's corruptions in `campaign`, counted in so many `trials` of the unprotected program. They are
/// rounded up to a binary fraction, so that their sums are exact in any order.
pub(crate) fn corruptions(campaign: &Strata, over: Over, kernel: &str, trials: u64) -> f64 {
    const STEPS: f64 = 65536.0;
    (campaign.per_run_in(kernel, over) * trials as f64 * STEPS - 1e-3).ceil().max(0.0) / STEPS + 0.0
}

/// What it costs, over all the places where one kernel directly follows another, if only the first or
/// only the second runs inside the mirrors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adjacency {
    pub from: usize,
    pub to: usize,
    pub leave_ns: u64,
    pub enter_ns: u64,
}

/// For each kernel, the offer that is taken.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan(pub Vec<Option<Offer>>);

/// A kernel that shares its inputs brings its own copies and vote, so to its neighbours it is like one
/// that isn't protected.
pub(crate) fn is_inside(offer: Option<Offer>) -> bool {
    offer.is_some_and(|own| own.choice.sphere == Sphere::All)
}

impl Adjacency {
    pub(crate) fn cost(&self, from_inside: bool, to_inside: bool) -> u64 {
        match (from_inside, to_inside) {
            (true, false) => self.leave_ns,
            (false, true) => self.enter_ns,
            _ => 0,
        }
    }
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}

impl Model {
    pub fn added_ns(&self, Plan(taken): &Plan) -> u64 {
        let border =
            |own: &Adjacency| own.cost(is_inside(taken[own.from]), is_inside(taken[own.to]));
        let kernels: u64 = taken.iter().flatten().map(|offer| offer.added_ns).sum();
        kernels + self.borders.iter().map(border).sum::<u64>()
    }

    pub fn overhead(&self, plan: &Plan) -> f64 {
        self.added_ns(plan) as f64 / self.device_ns.max(1) as f64
    }

    pub fn sdc(&self) -> f64 {
        self.kernels.iter().map(|kernel| kernel.sdc).sum()
    }

    /// The share of the corruptions that it is expected to remove; 1 if there are none at all.
    pub fn removed(&self, Plan(taken): &Plan) -> f64 {
        let left = self.kernels.iter().zip(taken).map(|(own, offer)| own.sdc - own.gain(*offer));
        1.0 - self.share(left.sum())
    }

    /// The share of all corruptions that so many are.
    pub fn share(&self, corruptions: f64) -> f64 {
        corruptions / self.sdc().max(f64::MIN_POSITIVE)
    }

    /// An entry for each kernel with PTX.
    pub fn entries(&self, Plan(taken): &Plan) -> Vec<PlanEntry> {
        let entry = |(kernel, offer): (&KernelCosts, &Option<Offer>)| PlanEntry {
            name: kernel.name.clone(),
            choice: offer.map(|own| own.choice),
            code: kernel.code,
        };
        self.kernels
            .iter()
            .zip(taken)
            .filter(|(own, _)| !own.mangled.is_empty())
            .map(entry)
            .collect()
    }
}
