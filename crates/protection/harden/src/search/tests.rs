//! The search, with a judge whose answers are known.

use super::*;
use crate::{KernelCosts, Spread, measure_before};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use std::collections::HashMap;
use warpguard_fault::Outcome;
use warpguard_protect::{Choice, Scheme};
use warpguard_results::{Strata, Stratum};

/// Each kernel has this many sites, and as many trials in the first campaign.
const SITES: u64 = 1000;

/// A judge that answers from known rates and costs.
#[derive(Default)]
struct FakeEvaluator {
    /// For each kernel: its sites that corrupt, and the share of them that its protection lets through.
    truth: Vec<(u64, f64)>,
    /// The real cost over the model's, and how far its upper end lies above that.
    scale: f64,
    noise: f64,
    /// A protected kernel has this many times the sites.
    growth: u64,
    /// Without it, each campaign has exactly the expected counts.
    random: Option<ChaCha8Rng>,
    /// By round; 0 is the unprotected one.
    campaigns: HashMap<u64, Strata>,
}

impl FakeEvaluator {
    fn base(&self) -> u64 {
        SITES * self.truth.len() as u64
    }

    fn campaign(
        &mut self,
        round: u64,
        plan: &Plan,
        CampaignSize { trials, tail }: CampaignSize,
    ) -> Measured {
        let protected = |index: usize| plan.0.get(index).is_some_and(Option::is_some);
        let stratum = |index: usize| Stratum {
            kernel: index.to_string(),
            sites: if protected(index) { self.growth * SITES } else { SITES },
            plain_sites: SITES,
            ..Stratum::default()
        };
        let (trials, empty) =
            (trials.unwrap_or(self.base()), (0..self.truth.len()).map(stratum).collect());
        let strata = self.campaigns.entry(round).or_insert(Strata(empty));
        strata.allocate_uniformly();
        for (index, (stratum, &(sdc, leak))) in strata.0.iter_mut().zip(&self.truth).enumerate() {
            let rate =
                sdc as f64 * if protected(index) { leak } else { 1.0 } / stratum.sites as f64;
            let more = (stratum.share * trials as f64).round() as u64 - stratum.outcomes.total();
            let hits = match &mut self.random {
                Some(random) if rate > 0.0 => (0..more)
                    .filter(|_| f64::from(random.next_u32()) < rate * 2f64.powi(32))
                    .count() as u64,
                _ => (rate * more as f64).round() as u64,
            };
            stratum.outcomes[Outcome::Sdc] += hits;
            stratum.outcomes[Outcome::Masked] += more - hits;
        }
        Measured::new(strata.clone(), tail)
    }

    fn search(
        &mut self,
        believed: &[(u64, u64)],
        budget: Option<f64>,
        target: Option<f64>,
    ) -> (Vec<bool>, Verified) {
        self.pursue(believed, Goal { budget, target, max_sdc: None })
    }

    /// `believed` has each kernel's corruptions and cost in the model, of a run that takes 1000. A kernel with
    /// a cost of 0 can't be protected.
    fn pursue(&mut self, believed: &[(u64, u64)], goal: Goal) -> (Vec<bool>, Verified) {
        let (choice, base) = (Choice::new(Redundancy::Dmr, Scheme::Half), self.base());
        let before = measure_before(goal, base, |effort| self.inject_plain(effort)).unwrap();
        let kernel = |(index, &(sdc, added_ns)): (usize, &(u64, u64))| KernelCosts {
            mangled: index.to_string(),
            sdc: match self.random {
                Some(_) => corruptions(
                    &before.strata,
                    before.over,
                    &index.to_string(),
                    before.strata.trials(),
                ),
                None => (sdc * before.strata.trials() / base) as f64,
            },
            offers: Vec::from_iter((added_ns > 0).then_some(Offer {
                choice,
                added_ns,
                leaves: 0.0,
            })),
            ..Default::default()
        };
        let kernels = believed.iter().enumerate().map(kernel).collect();
        let mut model = Model { device_ns: 1000, kernels, borders: Vec::new() };
        let found =
            search(&mut model, goal, before, Trials { base, spare: 64 * base }, self).unwrap();
        (found.plan.0.iter().map(Option::is_some).collect(), found)
    }
}

impl Evaluator for FakeEvaluator {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing> {
        let added = self.scale * model.added_ns(plan) as f64;
        let (device_ns, none) = ([1000, (1000.0 + added) as u64], [[0; 2]; 2]);
        let overhead = [1.0, 1.0 + self.noise].map(|factor| (factor * added / 1000.0).max(0.0));
        let spread = Spread {
            device_ns: device_ns.map(|time| [time; 2]),
            to_device_ns: none,
            to_host_ns: none,
            overhead,
        };
        Ok(Timing { device_ns, spread: Some(spread), ..Timing::default() })
    }

    fn inject(
        &mut self,
        _: &Model,
        plan: &Plan,
        round: u64,
        effort: CampaignSize,
    ) -> Result<Measured> {
        Ok(self.campaign(round, plan, effort))
    }

    fn inject_plain(&mut self, effort: CampaignSize) -> Result<Measured> {
        Ok(self.campaign(0, &Plan::default(), effort))
    }
}

const KERNELS: [(u64, u64); 3] = [(600, 100), (300, 200), (100, 400)];

fn judge_of(truth: &[u64]) -> FakeEvaluator {
    FakeEvaluator {
        truth: truth.iter().map(|sdc| (*sdc, 0.0)).collect(),
        scale: 1.0,
        growth: 2,
        ..FakeEvaluator::default()
    }
}

fn evaluator(scale: f64) -> FakeEvaluator {
    FakeEvaluator { scale, ..judge_of(&KERNELS.map(|(sdc, _)| sdc)) }
}

#[test]
fn dilution_is_not_protection() {
    let mut evaluator = FakeEvaluator { truth: vec![(500, 1.0)], growth: 50, ..evaluator(1.0) };
    let (_, found) = evaluator.search(&[(500, 10)], None, Some(0.9));
    assert_eq!(found.after.strata.0[0].outcomes[Outcome::Sdc], 10);
    assert_eq!((found.after.rate().estimate, found.removed.estimate), (0.5, 0.0));
    assert!(found.miss.unwrap().contains("removes 0.0%"));
}

#[test]
fn a_budget_goes_by_the_upper_end_of_what_is_measured() {
    for (scale, noise, expected) in [
        (1.0, 0.0, [true, true, false]),
        (0.4, 0.0, [true; 3]),
        (2.0, 0.0, [true, false, false]),
        (1.0, 0.5, [true, false, false]),
    ] {
        let (plan, found) =
            FakeEvaluator { noise, ..evaluator(scale) }.search(&KERNELS, Some(0.35), None);
        assert_eq!((&plan[..], found.miss), (&expected[..], None));
    }
    let (plan, found) = evaluator(1.0).search(&KERNELS, Some(0.15), Some(0.85));
    assert_eq!(plan, [true, false, false]);
    let miss = found.miss.unwrap();
    assert!(miss.contains("within the budget removes 60.0%"), "{miss}");
    assert!(miss.ends_with("the cheapest plan for that adds up to 30.0%"), "{miss}");
}

#[test]
fn impossible_times_meet_no_budget() {
    let (_, found) = evaluator(-0.5).search(&KERNELS, Some(0.35), None);
    assert!(found.miss.unwrap().contains("faster than the plain one"));
}

#[test]
fn a_kernel_that_the_first_campaign_underrated_is_added() {
    let (plan, found) = evaluator(1.0).search(&KERNELS, None, Some(0.8));
    assert_eq!((plan, found.rounds, found.miss), (vec![true, true, false], 1, None));
    let (plan, found) =
        evaluator(1.0).search(&[(600, 100), (300, 200), (0, 400)], None, Some(0.95));
    assert_eq!((plan, found.rounds, found.miss), (vec![true; 3], 2, None));
}

#[test]
fn a_plan_that_only_just_serves_gives_way_to_one_that_can_be_proved() {
    let (plan, found) = evaluator(1.0).search(&KERNELS, None, Some(0.9));
    assert_eq!((plan, found.rounds, found.miss), (vec![true; 3], 1, None));
    // One with a little room gets the trials that it needs.
    let (plan, found) = evaluator(1.0).search(&KERNELS, None, Some(0.88));
    assert_eq!((plan, found.rounds, found.miss), (vec![true, true, false], 1, None));
    assert!(found.after.strata.trials() > 3 * SITES && found.removed.low >= 0.88);
}

#[test]
fn a_gate_that_is_stricter_than_the_target_takes_a_stronger_plan() {
    let goal = |limit| Goal { budget: None, target: Some(0.5), max_sdc: Some(limit) };
    // The three plans leave 13%, 3.3% and nothing.
    for (limit, expected) in
        [(0.2, [true, false, false]), (0.1, [true, true, false]), (0.01, [true; 3])]
    {
        let (plan, found) = evaluator(1.0).pursue(&KERNELS, goal(limit));
        assert_eq!((&plan[..], found.rounds, found.miss), (&expected[..], 1, None));
    }
    let (plan, found) = evaluator(1.0).pursue(&[(600, 100), (300, 200), (0, 400)], goal(0.01));
    assert_eq!((plan, found.rounds, found.miss), (vec![true; 3], 2, None));
}

#[test]
fn a_lucky_verification_meets_no_target() {
    let (_, found) = judge_of(&[600, 0]).search(&[(600, 1), (200, 0)], None, Some(0.9));
    assert_eq!((found.after.rate().estimate, found.removed.estimate), (0.0, 0.75));
    assert!(found.miss.unwrap().contains("removes 75.0%"));
}

#[test]
fn trials_are_added_until_rare_corruptions_are_shown_to_be_gone() {
    let (_, found) = judge_of(&[1]).search(&[(1, 10)], None, Some(0.9));
    assert!(found.miss.is_none() && found.removed.low >= 0.9, "{:?}", found.miss);
    assert!(found.before.strata.trials() > SITES && found.after.strata.trials() > 100 * SITES);
    let (_, found) = judge_of(&[1]).search(&[(1, 10)], None, Some(1.0));
    assert!(found.miss.unwrap().contains("no number of trials"));
}

/// Without the small kernel, a plan removes 94.9%.
#[test]
fn a_target_that_a_plan_just_misses_is_hardly_ever_claimed() {
    let (mut wrong, mut met) = (0, 0);
    for seed in 0..120 {
        let random = Some(ChaCha8Rng::seed_from_u64(seed));
        let mut evaluator = FakeEvaluator { random, ..judge_of(&[186, 10]) };
        let (plan, found) = evaluator.search(&[(0, 10), (0, 500)], None, Some(0.95));
        met += u32::from(found.miss.is_none());
        wrong += u32::from(found.miss.is_none() && !plan[1]);
    }
    assert!(wrong <= 3 && met >= 115, "{wrong} of {met}");
}
