//! What each way of protecting each kernel costs and gains. The field names are its JSON.

use serde::{Deserialize, Serialize};
use warpguard_protect::{Choice, PlanEntry, Sphere};
use warpguard_results::{LAYER, LaunchScope, Strata};

/// The costs and gains of all kernels of one program.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// The device time of the unprotected run.
    pub device_ns: u64,
    /// The kernels or the layers, in the order of their first launches. Launches that take no faults are
    /// one kernel with no offers.
    pub kernels: Vec<KernelCosts>,
    pub borders: Vec<Adjacency>,
}

/// What one kernel takes and corrupts, and the ways to protect it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KernelCosts {
    pub name: String,
    /// Empty for the launches that take no faults. For a layer, its name after [`LAYER`].
    pub mangled: String,
    /// The hash of its code; `None` where several kernels have this name, as static ones may.
    pub code: Option<u64>,
    pub time_ns: u64,
    /// The silent corruptions that started in it, counted in trials of the first campaign as if that were a
    /// uniform sample.
    pub sdc: f64,
    /// Whether it took no faults, since it is not among the chosen kernels.
    #[serde(default)]
    pub left_out: bool,
    pub offers: Vec<Offer>,
    /// Why it has no offers.
    pub obstacle: Option<String>,
}

/// One way to protect a kernel, with its measured cost.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    #[serde(flatten)]
    pub choice: Choice,
    /// The time that it adds over all the kernel's launches, with the votes on what the host then
    /// reads.
    pub added_ns: u64,
    /// The kernel's corruptions that it lets through, as measured. Replicas are taken to let none.
    #[serde(default)]
    pub leaves: f64,
}

impl KernelCosts {
    pub fn is_layer(&self) -> bool {
        self.mangled.starts_with(LAYER)
    }

    /// The offer for `choice`. If there is none, as for an unprotected kernel, the cheapest offer.
    pub fn offer_or_cheapest(&self, choice: Option<Choice>) -> Option<&Offer> {
        let taken = self.offers.iter().find(|offer| Some(offer.choice) == choice);
        taken.or(self.offers.iter().min_by_key(|offer| offer.added_ns))
    }

    /// The corruptions that taking this offer removes.
    pub(crate) fn gain(&self, offer: Option<Offer>) -> f64 {
        offer.map_or(0.0, |offer| (self.sdc - offer.leaves).max(0.0))
    }
}

/// A kernel's corruptions in `campaign`, scaled to this many `trials` of the unprotected program.
/// They are rounded up to a binary fraction, so that their sums are exact in any order.
pub(crate) fn corruptions(campaign: &Strata, over: LaunchScope, kernel: &str, trials: u64) -> f64 {
    const STEPS: f64 = 65536.0;
    (campaign.per_run_in(kernel, over) * trials as f64 * STEPS - 1e-3).ceil().max(0.0) / STEPS + 0.0
}

/// Two kernels of which one directly follows the other. The times are summed over all places where
/// it does: `leave_ns` is added if only the first runs inside the mirrors, and `enter_ns` if only
/// the second does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adjacency {
    pub from: usize,
    pub to: usize,
    pub leave_ns: u64,
    pub enter_ns: u64,
}

/// For each kernel of the model, the offer that is taken; `None` leaves it unprotected.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan(pub Vec<Option<Offer>>);

/// Whether a kernel runs inside the mirrors. One that shares its inputs brings its own copies and
/// vote, so to its neighbours it is like one that isn't protected.
pub(crate) fn is_inside(offer: Option<Offer>) -> bool {
    offer.is_some_and(|offer| offer.choice.sphere == Sphere::All)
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
    /// The device time that a plan adds, with its borders.
    pub fn added_ns(&self, Plan(taken): &Plan) -> u64 {
        let border =
            |pair: &Adjacency| pair.cost(is_inside(taken[pair.from]), is_inside(taken[pair.to]));
        let kernels: u64 = taken.iter().flatten().map(|offer| offer.added_ns).sum();
        kernels + self.borders.iter().map(border).sum::<u64>()
    }

    /// The same as a share of the unprotected device time.
    pub fn overhead(&self, plan: &Plan) -> f64 {
        self.added_ns(plan) as f64 / self.device_ns.max(1) as f64
    }

    /// The corruptions of all kernels.
    pub fn sdc(&self) -> f64 {
        self.kernels.iter().map(|kernel| kernel.sdc).sum()
    }

    /// The share of the corruptions that a plan is expected to remove; 1 if there are none at all.
    pub fn removed(&self, Plan(taken): &Plan) -> f64 {
        let left =
            self.kernels.iter().zip(taken).map(|(kernel, offer)| kernel.sdc - kernel.gain(*offer));
        1.0 - self.share(left.sum())
    }

    /// This many corruptions as a share of all.
    pub fn share(&self, corruptions: f64) -> f64 {
        corruptions / self.sdc().max(f64::MIN_POSITIVE)
    }

    /// The entries of a plan's file, one for each kernel with PTX.
    pub fn entries(&self, Plan(taken): &Plan) -> Vec<PlanEntry> {
        let entry = |(kernel, offer): (&KernelCosts, &Option<Offer>)| PlanEntry {
            name: kernel.name.clone(),
            is_layer: kernel.is_layer(),
            choice: offer.map(|offer| offer.choice),
            code: kernel.code,
        };
        self.kernels
            .iter()
            .zip(taken)
            .filter(|(kernel, _)| !kernel.mangled.is_empty())
            .map(entry)
            .collect()
    }
}
