//! Picks a plan for a goal, and holds it against fresh measurements.

use crate::{Model, Offer, Plan, Timing};
use serde::{Deserialize, Serialize};
use warpguard_campaign::{Rate, Result, Summary, percent};
use warpguard_protect::Redundancy;

/// The most plans that are timed in one search for a budget, and that are verified in all.
const TIMINGS: usize = 6;
const VERIFICATIONS: u64 = 4;
/// A campaign without a corruption shows that there is nothing to remove, if it rules out this rate.
const NEGLIGIBLE: f64 = 0.01;

/// With both, the cheapest plan for the target must be within the budget.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Goal {
    /// The share of device time that may be added.
    pub budget: Option<f64>,
    /// The share of silent corruptions to remove.
    pub target: Option<f64>,
    /// The most that the interval of the scaled rate under the plan may reach.
    #[serde(default)]
    pub max_sdc: Option<f64>,
}

/// Tries plans out.
pub trait Judge {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing>;

    /// A campaign on the protected program. Each `round`, from 1 on, has faults of its own.
    fn inject(&mut self, model: &Model, plan: &Plan, round: u64) -> Result<Summary>;
}

pub struct Verified {
    pub plan: Plan,
    pub timing: Timing,
    /// `None` for the empty plan.
    pub campaign: Option<Summary>,
    /// Corruptions for each fault that the unprotected program would meet in the same time.
    pub sdc_after: Rate,
    pub removed: Rate,
    /// The plans that were verified, this one among them.
    pub rounds: u64,
    /// How the goal is missed, if it is.
    pub miss: Option<String>,
}

struct Search<'a> {
    model: &'a mut Model,
    goal: Goal,
    before: &'a Summary,
    judge: &'a mut dyn Judge,
    /// The latest overhead of each plan that has been timed.
    timed: Vec<(Plan, f64)>,
    /// The plans that removed too little.
    weak: Vec<Plan>,
}

/// `before` is the campaign that `model` has its corruptions from. The model learns from each
/// verification that misses the target.
pub fn search(
    model: &mut Model,
    goal: Goal,
    before: &Summary,
    judge: &mut dyn Judge,
) -> Result<Verified> {
    let mut search = Search { model, goal, before, judge, timed: Vec::new(), weak: Vec::new() };
    search.try_ranges()?;
    let mut plan = search.choose()?;
    for round in 1.. {
        let verified = search.verify(plan, round)?;
        if verified.miss.is_none() || round == VERIFICATIONS {
            return Ok(verified);
        }
        let known = search.model.clone();
        search.learn(&verified);
        plan = search.choose()?;
        if plan == verified.plan || search.weak.contains(&plan) {
            *search.model = known;
            return Ok(verified);
        }
    }
    unreachable!("the last round returns")
}

impl Search<'_> {
    /// What `range` removes depends on the data and the judge, so a campaign of its own measures it.
    fn try_ranges(&mut self) -> Result<()> {
        let checks = |own: &Offer| own.choice.protect == Redundancy::Range;
        let plan = Plan(
            self.model.kernels.iter().map(|own| own.offers.iter().copied().find(checks)).collect(),
        );
        if plan.is_empty() || self.model.sdc() == 0 {
            return Ok(());
        }
        let after = self.judge.inject(self.model, &plan, VERIFICATIONS + 1)?;
        for kernel in &mut self.model.kernels {
            let leaves = corruptions(&after, &kernel.mangled, self.before);
            kernel.offers.iter_mut().filter(|own| checks(own)).for_each(|own| own.leaves = leaves);
        }
        Ok(())
    }

    fn choose(&mut self) -> Result<Plan> {
        let mut plans = self.model.frontier().plans;
        if let Some(target) = self.goal.target {
            let serves = |plan: &Plan| self.serves(plan, target) && self.may_pass_gate(plan);
            plans.truncate(plans.iter().position(serves).map_or(plans.len(), |first| first + 1));
        }
        let Some(budget) = self.goal.budget else { return Ok(plans.pop().unwrap_or_default()) };
        // The model times launches one at a time, and a run lets them overlap. So each timing sets the
        // scale by which the next plan is guessed, between the best that fits and the first that doesn't.
        let (mut fits, mut fails, mut next) = (0, plans.len(), plans.len() - 1);
        for _ in 0..TIMINGS {
            if fits + 1 >= fails {
                break;
            }
            let overhead = self.overhead(&plans[next])?;
            *if overhead <= budget { &mut fits } else { &mut fails } = next;
            let scale = overhead.max(0.0) / self.model.overhead(&plans[next]);
            let guess = plans.partition_point(|plan| scale * self.model.overhead(plan) <= budget);
            next = guess.saturating_sub(1).min(fails.saturating_sub(1)).max(fits + 1);
        }
        Ok(plans.swap_remove(fits))
    }

    fn overhead(&mut self, plan: &Plan) -> Result<f64> {
        if let Some((_, known)) = self.timed.iter().rfind(|(own, _)| own == plan) {
            return Ok(*known);
        }
        self.time(plan).map(|timing| timing.overhead())
    }

    fn time(&mut self, plan: &Plan) -> Result<Timing> {
        let timing = self.judge.time(self.model, plan)?;
        self.timed.push((plan.clone(), timing.overhead()));
        Ok(timing)
    }

    fn verify(&mut self, plan: Plan, round: u64) -> Result<Verified> {
        let (timing, before) = (self.time(&plan)?, self.before.sdc_rate);
        let campaign =
            (!plan.is_empty()).then(|| self.judge.inject(self.model, &plan, round)).transpose()?;
        let (sdc_after, removed) = match &campaign {
            None => (before, Rate { estimate: 0.0, low: 0.0, high: 0.0 }),
            Some(Summary { sdc_rate: Rate { estimate, low, high }, sites, .. }) => {
                let exposure = *sites as f64 / self.before.sites as f64;
                let [estimate, low, high] = [estimate, low, high].map(|own| own * exposure);
                // What starts in the other kernels stays, however lucky the verification was.
                let most = self.model.removed(&plan);
                let removed = Rate {
                    estimate: (1.0 - estimate / before.estimate).min(most),
                    low: (1.0 - high / before.low).min(most),
                    high: 1.0 - low / before.high,
                };
                (Rate { estimate, low, high }, removed)
            }
        };
        let found =
            Verified { plan, timing, campaign, sdc_after, removed, rounds: round, miss: None };
        Ok(Verified { miss: self.miss(&found), ..found })
    }

    fn miss(&self, Verified { plan, timing, sdc_after, removed, .. }: &Verified) -> Option<String> {
        let (Goal { budget, target, max_sdc }, overhead) = (self.goal, timing.overhead());
        let miss = match (budget, target) {
            _ if self.model.sdc() == 0 => (sdc_after.high > NEGLIGIBLE)
                .then(|| "the trials are too few to show that nothing is needed; raise -n".into()),
            (Some(budget), _) if overhead > budget => Some(format!(
                "the plan adds {}, and the budget is {}",
                percent(overhead),
                percent(budget)
            )),
            (_, Some(target)) if removed.estimate + 1e-12 < target => Some(format!(
                "the best plan{} removes {}, and the target is {}{}",
                budget.map_or("", |_| " within the budget"),
                percent(removed.estimate.max(0.0)),
                percent(target),
                self.price(target).map_or(String::new(), |own| {
                    format!("; the cheapest plan for that adds {}", percent(own))
                })
            )),
            (_, Some(target)) if target > 0.0 && removed.low <= 0.0 => {
                Some("the trials are too few to be sure of any gain; raise -n".into())
            }
            (Some(budget), None) if plan.is_empty() => {
                Some(format!("no protection fits within the budget of {}", percent(budget)))
            }
            (Some(_), None) if removed.estimate <= 0.0 => {
                Some("the best plan within the budget removes nothing".into())
            }
            _ => None,
        };
        let limit = max_sdc.filter(|limit| sdc_after.high > *limit).map(|limit| {
            let (high, limit) = (sdc_after.at_most(), percent(limit));
            format!("--max-sdc failed, since the interval reaches {high}, above {limit}")
        });
        miss.into_iter().chain(limit).reduce(|first, second| first + "; and " + &second)
    }

    /// The overhead of the plan for the target, if it was timed and is over the budget.
    fn price(&self, target: f64) -> Option<f64> {
        let serving = self.timed.iter().filter(|own| self.serves(&own.0, target));
        let least = serving.map(|own| own.1).min_by(f64::total_cmp)?;
        (least > self.goal.budget?).then_some(least)
    }

    /// Shares are compared as they were typed, whatever their last bits.
    fn serves(&self, plan: &Plan, target: f64) -> bool {
        self.model.removed(plan) + 1e-12 >= target && !self.weak.contains(plan)
    }

    fn may_pass_gate(&self, plan: &Plan) -> bool {
        let left = self.before.sdc_rate.high * (1.0 - self.model.removed(plan));
        self.goal.max_sdc.is_none_or(|limit| left <= limit)
    }

    /// A kernel that was left out may corrupt more than the first campaign saw.
    fn learn(&mut self, Verified { plan, campaign, sdc_after, removed, .. }: &Verified) {
        let is_weak = self.goal.target > Some(removed.estimate)
            || self.goal.max_sdc.is_some_and(|limit| sdc_after.high > limit);
        let Some(after) = campaign.as_ref().filter(|_| is_weak) else { return };
        self.weak.push(plan.clone());
        for (kernel, _) in self.model.kernels.iter_mut().zip(&plan.0).filter(|own| own.1.is_none())
        {
            kernel.sdc = kernel.sdc.max(corruptions(after, &kernel.mangled, self.before));
        }
    }
}

/// Those of a kernel in the campaign `after`, counted in trials of the one `before`.
fn corruptions(after: &Summary, mangled: &str, before: &Summary) -> u64 {
    let per_trial = |own: &Summary| own.sites as f64 / own.outcomes.corruptions().1 as f64;
    let row = after.kernels.iter().find(|row| row.mangled == mangled);
    let seen = row.map_or(0, |row| row.outcomes.corruptions().0);
    (seen as f64 * (per_trial(after) / per_trial(before))).ceil() as u64
}

#[cfg(test)]
mod tests;
