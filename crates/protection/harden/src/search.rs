//! Picks a plan for a goal, and verifies it with fresh measurements.

use crate::evidence::{self, Growth, NEGLIGIBLE, PLAN_SHARES, Sizes};
use crate::model::corruptions;
use crate::{CampaignSize, Goal, Measured, Model, Offer, Plan, Timing, Trials};
use warpguard_error::Result;
use warpguard_protect::Redundancy;
use warpguard_results::{Rate, percent};

/// The most plans that are timed in one search for a budget.
const TIMINGS: usize = 6;
/// The most plans that are verified.
const VERIFICATIONS: u64 = PLAN_SHARES.len() as u64;

/// Times plans, and runs campaigns on them.
pub trait Evaluator {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing>;

    /// Runs a campaign on the protected program. Each `round`, from 1 on, has faults of its own.
    /// Another call for the same round adds to its trials.
    fn inject(
        &mut self,
        model: &Model,
        plan: &Plan,
        round: u64,
        effort: CampaignSize,
    ) -> Result<Measured>;

    /// Adds trials to the campaign on the unprotected program.
    fn inject_plain(&mut self, effort: CampaignSize) -> Result<Measured>;
}

/// A plan, with the measurements that verify it.
pub struct Verified {
    pub plan: Plan,
    pub timing: Timing,
    /// The campaigns without the plan and with it. For the empty plan they are the same.
    pub before: Measured,
    pub after: Measured,
    pub removed: Rate,
    /// The number of plans that were verified, this one among them.
    pub rounds: u64,
    /// How the goal is missed, if it is.
    pub miss: Option<String>,
}

struct Search<'a> {
    model: &'a mut Model,
    goal: Goal,
    before: Measured,
    /// The number of trials that the model's corruptions are scaled to.
    counted_in: u64,
    trials: Trials,
    evaluator: &'a mut dyn Evaluator,
    /// The upper end of the latest overhead of each plan that has been timed.
    timed: Vec<(Plan, f64)>,
    /// The plans that were not shown to remove enough.
    weak: Vec<Plan>,
}

/// Finds and verifies the best plan for a goal. `before` is the campaign that `model` has its
/// corruptions from. The model learns from each verification that misses the target.
pub fn search(
    model: &mut Model,
    goal: Goal,
    before: Measured,
    trials: Trials,
    evaluator: &mut dyn Evaluator,
) -> Result<Verified> {
    let (counted_in, timed, weak) = (before.strata.trials(), Vec::new(), Vec::new());
    let mut search = Search { model, goal, before, counted_in, trials, evaluator, timed, weak };
    let unreplicated = Redundancy::ALL.iter().filter(|protect| !protect.has_replicas());
    // No verification has the faults of these rounds.
    for (protect, round) in unreplicated.zip(VERIFICATIONS + 1..) {
        search.measure_gain(*protect, round)?;
    }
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
    /// What a kind without replicas removes depends on the faults, the data and the judge, so a campaign
    /// of its own measures it.
    fn measure_gain(&mut self, protect: Redundancy, round: u64) -> Result<()> {
        let checks = |offer: &Offer| offer.choice.protect == protect;
        let plan = Plan(
            self.model
                .kernels
                .iter()
                .map(|kernel| kernel.offers.iter().copied().find(checks))
                .collect(),
        );
        if plan.is_empty() || self.model.sdc() == 0.0 {
            return Ok(());
        }
        // This campaign only guides the choice. So it uses none of the probability of a wrong
        // verdict, which the verifications divide among them.
        let effort = Sizes { base: self.trials.base, share: 1.0 }.first();
        let after = self.evaluator.inject(self.model, &plan, round, effort)?;
        for kernel in &mut self.model.kernels {
            let leaves =
                corruptions(&after.strata, self.before.over, &kernel.mangled, self.counted_in);
            kernel
                .offers
                .iter_mut()
                .filter(|offer| checks(offer))
                .for_each(|offer| offer.leaves = leaves);
        }
        Ok(())
    }

    /// The cheapest plan for the target, or the strongest that is timed to be within the budget.
    fn choose(&mut self) -> Result<Plan> {
        let mut plans = self.model.frontier().plans;
        if let Some(target) = self.goal.target {
            let serves = |plan: &Plan| self.serves(plan, target) && self.has_room(plan, target);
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

    /// The upper end of a plan's overhead. The plan is timed unless it has been.
    fn overhead(&mut self, plan: &Plan) -> Result<f64> {
        if let Some((_, known)) = self.timed.iter().rfind(|(timed, _)| timed == plan) {
            return Ok(*known);
        }
        self.time(plan).map(|timing| timing.overhead_at_most())
    }

    fn time(&mut self, plan: &Plan) -> Result<Timing> {
        let timing = self.evaluator.time(self.model, plan)?;
        self.timed.push((plan.clone(), timing.overhead_at_most()));
        Ok(timing)
    }

    fn verify(&mut self, plan: Plan, round: u64) -> Result<Verified> {
        let timing = self.time(&plan)?;
        let (after, removed) = if plan.is_empty() {
            (self.before.clone(), Rate { estimate: 0.0, low: 0.0, high: 0.0 })
        } else {
            let is_worth_trials = self.time_miss(&timing).is_none();
            let after = self.inject(&plan, round, is_worth_trials)?;
            let Rate { estimate, low, high } = evidence::removed(self.before.rate(), after.rate());
            // A plan can't remove SDCs that start in unprotected kernels, so the model's prediction
            // caps the result.
            let most = self.model.removed(&plan);
            (after, Rate { estimate: estimate.min(most), low: low.min(most), high })
        };
        let before = self.before.clone();
        let found = Verified { plan, timing, before, after, removed, rounds: round, miss: None };
        let misses = [self.time_miss(&timing).or(self.gain_miss(&found)), self.limit_miss(&found)];
        let miss = misses.into_iter().flatten().reduce(|first, second| first + "; and " + &second);
        Ok(Verified { miss, ..found })
    }

    /// Runs the campaign on a plan. With `grows`, it and the unprotected campaign get more trials
    /// as long as that would prove the goal.
    fn inject(&mut self, plan: &Plan, round: u64, grows: bool) -> Result<Measured> {
        let sizes = Sizes { base: self.trials.base, share: PLAN_SHARES[round as usize - 1] };
        // All rates are taken over the same launches as the first campaign's.
        let over = self.before.over;
        let over_same_launches = |measured| Measured { over, ..measured };
        let mut after =
            over_same_launches(self.evaluator.inject(self.model, plan, round, sizes.first())?);
        let can_serve = self.goal.target.is_none_or(|target| self.serves(plan, target));
        let strongest = self.model.frontier().plans.pop().unwrap_or_default();
        let has_fallback =
            self.goal.budget.is_none() && self.model.removed(&strongest) > self.model.removed(plan);
        let (at_most, plain) = (
            if has_fallback { self.trials.spare } else { u64::MAX },
            Sizes::of_before(self.trials.base),
        );
        while grows
            && can_serve
            && let Some(growth) =
                self.goal.next_growth((&self.before, plain), (&after, sizes), at_most)
        {
            match growth {
                Growth::Before(effort) => {
                    self.before = over_same_launches(self.evaluator.inject_plain(effort)?)
                }
                Growth::After(effort) => {
                    after =
                        over_same_launches(self.evaluator.inject(self.model, plan, round, effort)?)
                }
            }
        }
        Ok(after)
    }

    /// Says how a timing misses the budget, if it does.
    fn time_miss(&self, timing: &Timing) -> Option<String> {
        let (budget, most) = (self.goal.budget?, timing.overhead_at_most());
        if timing.is_noise() {
            return Some("the protected run was measured as faster than the plain one, so its cost is unknown; run this on a quieter machine".into());
        }
        (most > budget).then(|| {
            format!("the plan adds up to {}, and the budget is {}", percent(most), percent(budget))
        })
    }

    /// Says how a plan fails to be shown to remove enough, if it does.
    fn gain_miss(&self, Verified { plan, after, removed, .. }: &Verified) -> Option<String> {
        let Goal { budget, target, .. } = self.goal;
        let within = budget.map_or("", |_| " within the budget");
        match (budget, target) {
            _ if self.model.sdc() == 0.0 => (after.strata.gated_with_unseen(after.tail).high
                > NEGLIGIBLE)
                .then(|| "the trials are too few to show that nothing is needed; raise -n".into()),
            (_, Some(target)) if removed.estimate + 1e-12 < target => Some(format!(
                "the best plan{within} removes {}, and the target is {}{}",
                percent(removed.estimate.max(0.0)),
                percent(target),
                self.price(target).map_or(String::new(), |overhead| {
                    format!("; the cheapest plan for that adds up to {}", percent(overhead))
                })
            )),
            (_, Some(target)) if target > 0.0 && removed.low < target => Some(format!(
                "the trials show only that the best plan{within} removes at least {}, and the target is {}; {}",
                Rate { low: removed.low.max(0.0), ..*removed }.at_least(),
                percent(target),
                if target < 1.0 {
                    "raise -n"
                } else {
                    "no number of trials can show that, so lower it"
                }
            )),
            (Some(budget), None) if plan.is_empty() => {
                Some(format!("no protection fits within the budget of {}", percent(budget)))
            }
            (Some(_), None) if removed.low <= 0.0 => {
                Some("the best plan within the budget is not shown to remove anything".into())
            }
            _ => None,
        }
    }

    /// Says how a plan misses `--max-sdc`, if it does.
    fn limit_miss(
        &self,
        Verified { plan, after: Measured { strata, tail, .. }, .. }: &Verified,
    ) -> Option<String> {
        // A judge that has never noticed wrong data may be blind, so the wrong data that it missed
        // counts as SDC. A plan that isn't empty was chosen because the judge did report SDCs.
        let rate =
            if plan.is_empty() { strata.gated_with_unseen(*tail) } else { strata.gated(*tail) };
        let limit = self.goal.max_sdc.filter(|limit| rate.high > *limit)?;
        Some(format!(
            "--max-sdc failed, since the interval reaches {}, above {}",
            rate.at_most(),
            percent(limit)
        ))
    }

    /// The overhead of the plan for the target, if it was timed and is over the budget.
    fn price(&self, target: f64) -> Option<f64> {
        let serving = self.timed.iter().filter(|(plan, _)| self.serves(plan, target));
        let least = serving.map(|(_, overhead)| *overhead).min_by(f64::total_cmp)?;
        (least > self.goal.budget?).then_some(least)
    }

    /// Whether the model expects a plan to meet the target, and no verification has contradicted
    /// that. The 1e-12 allows for rounding.
    fn serves(&self, plan: &Plan, target: f64) -> bool {
        self.model.removed(plan) + 1e-12 >= target && !self.weak.contains(plan)
    }

    /// Whether a plan exceeds the target by enough for trials to prove it. Each plan that turned
    /// out too weak halves the SDCs that the next may leave. The last round takes the strongest plan.
    fn has_room(&self, plan: &Plan, target: f64) -> bool {
        let failures = self.weak.len() as u64;
        let room = if failures + 1 < VERIFICATIONS { 0.5f64.powi(failures as i32) } else { 0.0 };
        let left = 1.0 - self.model.removed(plan);
        let passes_gate = |limit: f64| self.before.rate().high * left <= room * limit;
        let (all, factor) = (self.model.sdc(), self.trials.spare as f64 / self.counted_in as f64);
        evidence::is_provable(left * all, all, room * (1.0 - target), factor.max(1.0))
            && self.goal.max_sdc.is_none_or(passes_gate)
    }

    /// Notes a plan that was too weak, and raises the model's corruptions of each unprotected
    /// kernel to what the verification saw, which may be more than the first campaign did.
    fn learn(&mut self, verified @ Verified { plan, after, removed, .. }: &Verified) {
        // A plan that was too slow got no more trials, so only its estimate counts against it.
        let shown =
            if self.time_miss(&verified.timing).is_some() { removed.estimate } else { removed.low };
        let is_weak = self.goal.target > Some(shown) || self.limit_miss(verified).is_some();
        if !is_weak || plan.is_empty() {
            return;
        }
        self.weak.push(plan.clone());
        for (kernel, _) in
            self.model.kernels.iter_mut().zip(&plan.0).filter(|(_, offer)| offer.is_none())
        {
            kernel.sdc = kernel.sdc.max(corruptions(
                &after.strata,
                self.before.over,
                &kernel.mangled,
                self.counted_in,
            ));
        }
    }
}

#[cfg(test)]
mod tests;
