//! When a campaign stops, and how wide its interval must be for that.
//!
//! A campaign that decides from its results when to stop does so more often when it is lucky. Each
//! point at which it checks them is a *look*, and the interval at each look leaves out a smaller
//! tail than the campaign as a whole may have. The looks depend only on the counts, so a resumed
//! campaign stops where an uninterrupted one would.

use crate::stats::{self, TAIL};
use crate::validity::BLIND_AFTER;
use crate::{LaunchScope, Strata, percent};
use warpguard_error::{Error, Result};

const DEFAULT_TRIALS: u64 = 1000;
/// The share of the tail that each look has when the goal is a margin. The tests compute the
/// coverage exactly.
const MARGIN_TAIL: f64 = 0.4;
/// A gate runs at least this many trials.
const GATE_TRIALS: u64 = 200;
/// A gate gives up after doubling the fewest trials that can pass this often.
const GATE_DOUBLINGS: u32 = 12;
/// Where it takes many trials to pass, a gate first looks whether it has already failed. Those
/// early looks lie a factor of `EARLY_STEP` apart, start at `EARLY_TRIALS` or more, and together
/// have the share `EARLY_TAIL` of the tail.
const EARLY_STEP: u64 = 8;
const EARLY_TRIALS: u64 = 500;
const EARLY_TAIL: f64 = 0.1;
/// A gate that may run more trials takes its judge for blind only after the judge has missed wrong
/// data in this many.
const SURELY_BLIND: u64 = 300;

/// When to stop. A campaign can be resumed with another goal.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Goal {
    /// The number of trials; with a margin, the most that may run.
    pub trials: Option<u64>,
    /// Run until the interval is within this of the estimate.
    pub margin: Option<f64>,
    /// Whether the margin is for the rate per run, and not for the rate per fault.
    pub margin_per_run: bool,
    /// The limit of a gate. Without a number of trials, it runs until it can decide.
    pub limit: Option<f64>,
    /// The chance that the truth may lie beyond each end of the final interval.
    pub tail: f64,
    /// The level that the verdict states. Its campaigns may share a tail, and so each have a smaller one.
    pub confidence: f64,
}

impl Default for Goal {
    fn default() -> Goal {
        Goal {
            trials: None,
            margin: None,
            margin_per_run: false,
            limit: None,
            tail: TAIL,
            confidence: stats::CONFIDENCE,
        }
    }
}

/// A point at which a campaign checks its results to decide whether to stop.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Look {
    pub trials: u64,
    /// The tail of the intervals at this look.
    pub tail: f64,
}

/// The share of a tail for the look with this index, in a sequence of any length. The shares add up to 1.
pub fn share_of_tail(index: u32) -> f64 {
    1.0 / (f64::from(index + 1) * f64::from(index + 2))
}

/// The fewest trials in which a gate can pass.
pub fn trials_to_pass(strata: &Strata, limit: f64, tail: f64) -> u64 {
    let is_enough = |trials: u64| strata.gated_at_best(trials, tail).high <= limit;
    let mut passes =
        (0..50).map(|power| 1 << power).find(|trials| is_enough(*trials)).unwrap_or(1 << 50);
    let mut fails = passes / 2;
    while fails + 1 < passes {
        let middle = (fails + passes) / 2;
        *if is_enough(middle) { &mut passes } else { &mut fails } = middle;
    }
    passes
}

impl Goal {
    /// The goal for each shard. Shards don't see each other's results, so their number of trials is
    /// fixed in advance.
    pub fn for_shards(self, strata: &Strata) -> Goal {
        let needed = self.margin.map(|margin| {
            (stats::trials_for_any_rate(margin, self.tail) as f64 * strata.thinning()).ceil() as u64
        });
        let trials = needed.into_iter().chain(self.trials).min().unwrap_or(DEFAULT_TRIALS);
        Goal { trials: Some(trials), margin: None, ..self }
    }

    /// The limit, if the gate takes part in the choice of when to stop.
    fn stopping_limit(&self) -> Option<f64> {
        self.limit.filter(|_| self.trials.is_none() || self.margin.is_some())
    }

    /// Fails if the gate would fail even without a corruption.
    pub fn require_enough_trials(&self, strata: &Strata) -> Result<()> {
        let Some((limit, trials)) = self.limit.zip(self.trials) else { return Ok(()) };
        let share = self.stopping_limit().map_or(1.0, |_| (1.0 - EARLY_TAIL) * share_of_tail(0));
        let needed = trials_to_pass(strata, limit, share * self.tail);
        if trials >= needed {
            return Ok(());
        }
        Err(Error::Input(format!(
            "--max-sdc {} can never pass with -n {trials}: even with no corruption, the interval would reach {}. \
             It takes at least {needed} trials; leave out -n, and the gate runs as many as it needs",
            percent(limit),
            strata.gated_at_best(trials, share * self.tail).at_most(),
        )))
    }

    /// The next look, given that the results at the `last` one are `strata`; `None` if the goal is
    /// reached.
    pub fn next(&self, last: Option<Look>, strata: &Strata) -> Option<Look> {
        let next = match (self.stopping_limit(), self.margin) {
            (Some(limit), _) => self.next_for_gate(limit, last, strata),
            (None, Some(margin)) => self.next_for_margin(margin, last, strata),
            (None, None) => {
                Some(Look { trials: self.trials.unwrap_or(DEFAULT_TRIALS), tail: self.tail })
            }
        }?;
        // SQLite's integers are signed.
        let trials = next.trials.min(self.trials.unwrap_or(i64::MAX as u64));
        last.is_none_or(|last| trials > last.trials).then_some(Look { trials, ..next })
    }

    /// The width of the interval as a multiple of the margin, over all launches or over those that
    /// are read, whichever is wider. It is 0 without a margin.
    pub fn excess(&self, strata: &Strata, tail: f64) -> f64 {
        let Some(margin) = self.margin else { return 0.0 };
        let width = |over: LaunchScope| {
            let scale = if self.margin_per_run { strata.exposure(over) } else { 1.0 };
            strata.corruptions(over).rate(tail).margin() * scale
        };
        let differs =
            (1.0..strata.sites(LaunchScope::All)).contains(&strata.sites(LaunchScope::Read));
        width(LaunchScope::All).max(if differs { width(LaunchScope::Read) } else { 0.0 }) / margin
    }

    fn next_for_margin(&self, margin: f64, last: Option<Look>, strata: &Strata) -> Option<Look> {
        let tail = MARGIN_TAIL * self.tail;
        let Some(Look { trials, .. }) = last else {
            // Even without a single hit, it takes this many.
            let least = (tail.ln() / (1.0 - margin).ln()).ceil() as u64;
            return Some(Look { trials: least.max(100), tail });
        };
        let excess = self.excess(strata, tail);
        let needed = (trials as f64 * excess * excess).ceil() as u64;
        let trials = needed.clamp(trials + trials / 50 + 1, 4 * trials);
        (excess > 1.0 && any_counts(strata)).then_some(Look { trials, tail })
    }

    /// Every look has a share of the tail, so the interval holds at all of them at once.
    fn next_for_gate(&self, limit: f64, last: Option<Look>, strata: &Strata) -> Option<Look> {
        let tail = |index| (1.0 - EARLY_TAIL) * self.tail * share_of_tail(index);
        let least = trials_to_pass(strata, limit, tail(0));
        // Strata get their shares of the trials only roughly.
        let least = (least + least / 32).max(GATE_TRIALS);
        if let Some(last) = last {
            let is_open = is_undecided(limit, strata, last.tail)
                && last.trials < least.saturating_mul(1 << GATE_DOUBLINGS);
            if !(is_open || self.excess(strata, last.tail) > 1.0) || !any_counts(strata) {
                return None;
            }
        }
        let early = (1..=16).rev().map(|steps| Look {
            trials: least / EARLY_STEP.pow(steps),
            tail: EARLY_TAIL * self.tail / f64::from(1 << steps),
        });
        let main = (0..40)
            .map(|index| Look { trials: least.saturating_mul(1 << index), tail: tail(index) });
        let mut looks = early.filter(|look| look.trials >= EARLY_TRIALS).chain(main);
        looks.find(|look| last.is_none_or(|last| look.trials > last.trials))
    }
}

/// Whether any trial counts towards a rate.
fn any_counts(strata: &Strata) -> bool {
    strata.0.iter().any(|stratum| stratum.outcomes.corruptions().1 > 0)
}

/// Whether more trials could change a gate's answer.
fn is_undecided(limit: f64, strata: &Strata, tail: f64) -> bool {
    let rate = strata.gated(tail);
    match strata.never_seen() {
        _ if rate.low > limit => false,
        0 => rate.high > limit,
        unseen if unseen < BLIND_AFTER => strata.gated_with_unseen(tail).high > limit,
        unseen => unseen < SURELY_BLIND,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::binomial_chances;
    use crate::{Rate, Stratum};
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use std::collections::{BTreeMap, HashMap};
    use warpguard_fault::Outcome;

    fn stratum(sites: u64, hits: u64, trials: u64) -> Stratum {
        let mut stratum = Stratum { sites, plain_sites: sites, share: 1.0, ..Stratum::default() };
        (stratum.outcomes[Outcome::Sdc], stratum.outcomes[Outcome::Masked]) = (hits, trials - hits);
        stratum
    }

    /// Follows every course that a campaign can take, with its chance, and checks that the chance
    /// of missing the truth at each end is within the tail. Courses that are too unlikely to follow
    /// count as misses.
    fn check_coverage(goal: Goal, rates: impl Iterator<Item = f64>) {
        let first = goal.next(None, &Strata(vec![stratum(1, 0, 0)])).unwrap();
        let mut known = HashMap::<(u64, u64), (Rate, Option<Look>)>::new();
        for rate in rates {
            let (mut beyond, mut lost) = ([0.0; 2], 0.0);
            // For each coming look, the chance of each number of hits at it.
            let mut open = BTreeMap::new();
            open.insert(
                first.trials,
                (first, Vec::from_iter(binomial_chances(first.trials, rate))),
            );
            while let Some((trials, (look, courses))) = open.pop_first() {
                for (hits, chance) in courses {
                    if chance < 1e-6 {
                        lost += chance;
                        continue;
                    }
                    let (found, next) = *known.entry((trials, hits)).or_insert_with(|| {
                        let strata = Strata(vec![stratum(1, hits, trials)]);
                        (strata.gated(look.tail), goal.next(Some(look), &strata))
                    });
                    let Some(next) = next else {
                        beyond[0] += chance * f64::from(rate < found.low);
                        beyond[1] += chance * f64::from(rate > found.high);
                        continue;
                    };
                    let none = || (next, (0..=next.trials).map(|hits| (hits, 0.0)).collect());
                    let (_, later) = open.entry(next.trials).or_insert_with(none);
                    let likely = (rate * (next.trials - trials) as f64) as u64;
                    let steps = binomial_chances(next.trials - trials, rate);
                    for (more, step) in
                        steps.take_while(|&(more, step)| more <= likely || step > 1e-13)
                    {
                        later[(hits + more) as usize].1 += chance * step;
                    }
                }
            }
            assert!(beyond[0].max(beyond[1]) + lost <= TAIL, "{rate}: {beyond:?} and {lost}");
        }
    }

    fn steps(count: u32, up_to: f64) -> impl Iterator<Item = f64> {
        (1..=count).map(move |step| up_to * f64::from(step) / f64::from(count))
    }

    #[test]
    fn a_margin_leaves_each_tail_exactly_as_small_as_it_says() {
        let goal = |margin| Goal { margin: Some(margin), ..Goal::default() };
        // Stopping matters most at rates of a few margins, and the other end mirrors this one.
        check_coverage(goal(0.01), steps(100, 0.03).chain([0.010_001, 1.0 / 99.0]));
        check_coverage(goal(0.07), steps(100, 0.5).chain([0.070_01]));
        check_coverage(Goal { trials: Some(900), ..goal(0.01) }, steps(60, 0.06));
    }

    #[test]
    fn a_gate_that_stops_by_itself_leaves_each_tail_as_small_as_it_says() {
        let goal = |limit| Goal { limit: Some(limit), ..Goal::default() };
        // Rates near the limit take too long to follow to the end, so those campaigns have a cap.
        check_coverage(goal(0.01), steps(8, 0.004).chain([0.025, 0.04, 0.1, 0.5]));
        let capped = Goal { trials: Some(4000), margin: Some(0.5), ..goal(0.02) };
        check_coverage(capped, steps(40, 0.04).chain([0.020_01]));
    }

    #[test]
    fn weighted_campaigns_that_stop_by_themselves_keep_their_tails() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let margin = Goal { margin: Some(0.03), ..Goal::default() };
        let gate = Goal { limit: Some(0.03), trials: Some(2000), margin: Some(0.5), ..margin };
        for (goal, rates) in [[0.0, 0.032], [0.9, 0.015], [0.5, 0.04], [1.0, 0.1]]
            .into_iter()
            .flat_map(|rates| [(margin, rates), (gate, rates)])
        {
            let (truth, mut beyond) = (0.02 * rates[0] + 0.98 * rates[1], [0; 2]);
            let mut empty = Strata(vec![stratum(2, 0, 0), stratum(98, 0, 0)]);
            empty.allocate();
            for _ in 0..100 {
                let (mut strata, mut last) = (empty.clone(), None);
                while let Some(look) = goal.next(last, &strata) {
                    for (stratum, rate) in strata.0.iter_mut().zip(rates) {
                        let wanted = (stratum.share * look.trials as f64) as u64;
                        for _ in stratum.outcomes.total()..wanted {
                            let hit = f64::from(random.next_u32()) < rate * f64::from(u32::MAX);
                            stratum.outcomes[if hit { Outcome::Sdc } else { Outcome::Masked }] += 1;
                        }
                    }
                    last = Some(look);
                }
                let found = strata.gated(last.unwrap().tail);
                beyond[0] += u32::from(truth < found.low);
                beyond[1] += u32::from(truth > found.high);
            }
            assert!(beyond[0].max(beyond[1]) <= 5, "{goal:?}, {rates:?}: {beyond:?}");
        }
    }

    #[test]
    fn the_steps_reach_a_margin_without_going_far_past_it() {
        let (goal, mut last) = (Goal { margin: Some(0.01), ..Goal::default() }, None::<Look>);
        let half = |trials| Strata(vec![stratum(1, trials / 2, trials)]);
        while let Some(next) = goal.next(last, &half(last.map_or(0, |look| look.trials))) {
            last = Some(next);
        }
        // By the normal approximation, a tail of 1% takes 13,530.
        assert!((13_530..14_200).contains(&last.unwrap().trials), "{last:?}");
    }

    #[test]
    fn the_fewest_trials_that_pass_are_those_of_the_rule_for_no_hits() {
        let mut strata = Strata(vec![stratum(10, 0, 0)]);
        assert_eq!([0.01, 0.001].map(|limit| trials_to_pass(&strata, limit, TAIL)), [368, 3688]);
        strata.0[0].plain_sites = 1;
        assert_eq!(trials_to_pass(&strata, 0.01, TAIL), 3688);
    }
}
