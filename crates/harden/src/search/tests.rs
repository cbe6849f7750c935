//! The search, with a judge whose answers are known.

use super::*;
use crate::KernelCosts;
use warpguard_campaign::{Counts, KernelSummary};
use warpguard_fault::{Group, Model as Fault, Outcome};
use warpguard_protect::{Choice, Scheme};

/// Each kernel has this many sites, and as many trials in the first campaign.
const SITES: u64 = 1000;

struct World {
    /// For each kernel: its corruptions, and the share of them that its protection lets through.
    truth: Vec<(u64, f64)>,
    /// The real cost over the model's.
    scale: f64,
    /// A protected kernel has this many times the sites.
    growth: u64,
}

impl World {
    fn campaign(&self, protected: impl Fn(usize) -> bool) -> Summary {
        let (mut all, mut kernels) = (Counts::default(), Vec::new());
        for (index, &(sdc, leak)) in self.truth.iter().enumerate() {
            let (sites, sdc) = if protected(index) {
                (self.growth * SITES, (sdc as f64 * leak) as u64)
            } else {
                (SITES, sdc)
            };
            let mut outcomes = Counts::default();
            (outcomes[Outcome::Sdc], outcomes[Outcome::Masked]) = (sdc, sites - sdc);
            all.add(&outcomes);
            let (name, mangled, sdc_rate) = (String::new(), index.to_string(), outcomes.sdc_rate());
            kernels.push(KernelSummary {
                name,
                mangled,
                launches: 1,
                sites,
                trials: sites,
                outcomes,
                sdc_rate,
                depends_on_scheduling: None,
            });
        }
        Summary {
            duration: Default::default(),
            device: warpguard_device::DeviceKind::Cpu,
            device_name: String::new(),
            seed: 1,
            group: Group::Gp,
            model: Fault::Bit,
            trials: all.total(),
            trials_per_second: 0.0,
            resumed_trials: 0,
            block_trials: 0,
            launch_trials: all.total(),
            process_trials: 0,
            sites: all.total(),
            outcomes: all,
            voter: Default::default(),
            covered: 1.0,
            launches_left_out: 0,
            sdc_rate: all.sdc_rate(),
            kernels,
            uncovered: Vec::new(),
            protection: Vec::new(),
            notes: Vec::new(),
            shard: None,
            missing_shards: Vec::new(),
        }
    }

    /// `believed` has each kernel's corruptions and cost in the model, of a run that takes 1000.
    fn search(
        &mut self,
        believed: &[(u64, u64)],
        budget: Option<f64>,
        target: Option<f64>,
    ) -> (Vec<bool>, Verified) {
        self.pursue(believed, Goal { budget, target, max_sdc: None })
    }

    fn pursue(&mut self, believed: &[(u64, u64)], goal: Goal) -> (Vec<bool>, Verified) {
        let choice = Choice::new(Redundancy::Dmr, Scheme::Half);
        let kernel = |(index, &(sdc, added_ns)): (usize, _)| KernelCosts {
            mangled: index.to_string(),
            sdc,
            offers: vec![Offer { choice, added_ns, leaves: 0 }],
            ..Default::default()
        };
        let mut model = Model {
            device_ns: 1000,
            kernels: believed.iter().enumerate().map(kernel).collect(),
            borders: Vec::new(),
        };
        let found = search(&mut model, goal, &self.campaign(|_| false), self).unwrap();
        (found.plan.0.iter().map(Option::is_some).collect(), found)
    }
}

impl Judge for World {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing> {
        Ok(Timing {
            device_ns: [1000, 1000 + (self.scale * model.added_ns(plan) as f64) as u64],
            ..Timing::default()
        })
    }

    fn inject(&mut self, _: &Model, plan: &Plan, _: u64) -> Result<Summary> {
        Ok(self.campaign(|kernel| plan.0[kernel].is_some()))
    }
}

const KERNELS: [(u64, u64); 3] = [(600, 100), (300, 200), (100, 400)];

fn world(scale: f64) -> World {
    World { truth: KERNELS.map(|own| (own.0, 0.0)).into(), scale, growth: 2 }
}

#[test]
fn dilution_is_not_protection() {
    let (_, found) = World { truth: vec![(500, 1.0)], scale: 1.0, growth: 50 }.search(
        &[(500, 10)],
        None,
        Some(0.9),
    );
    assert_eq!(found.campaign.unwrap().sdc_rate.estimate, 0.01);
    assert_eq!((found.sdc_after.estimate, found.removed.estimate), (0.5, 0.0));
    assert!(found.miss.unwrap().contains("removes 0.0%"));
}

#[test]
fn a_budget_goes_by_what_is_measured() {
    for (scale, expected) in
        [(1.0, [true, true, false]), (0.4, [true; 3]), (2.0, [true, false, false])]
    {
        let (plan, found) = world(scale).search(&KERNELS, Some(0.35), None);
        assert_eq!((&plan[..], found.miss), (&expected[..], None));
    }
    let (plan, found) = world(1.0).search(&KERNELS, Some(0.15), Some(0.9));
    assert_eq!(plan, [true, false, false]);
    let miss = found.miss.unwrap();
    assert!(miss.contains("within the budget removes 60.0%"), "{miss}");
    assert!(miss.ends_with("the cheapest plan for that adds 30.0%"), "{miss}");
}

#[test]
fn a_kernel_that_the_first_campaign_underrated_is_added() {
    let (plan, found) = world(1.0).search(&KERNELS, None, Some(0.9));
    assert_eq!((plan, found.rounds, found.miss), (vec![true, true, false], 1, None));
    let (plan, found) = world(1.0).search(&[(600, 100), (300, 200), (0, 400)], None, Some(0.95));
    assert_eq!((plan, found.rounds, found.miss), (vec![true; 3], 2, None));
}

#[test]
fn a_gate_that_is_stricter_than_the_target_takes_a_stronger_plan() {
    let goal = |limit| Goal { budget: None, target: Some(0.5), max_sdc: Some(limit) };
    // The three plans leave 13%, 3.3% and nothing.
    for (limit, expected) in
        [(0.2, [true, false, false]), (0.1, [true, true, false]), (0.01, [true; 3])]
    {
        let (plan, found) = world(1.0).pursue(&KERNELS, goal(limit));
        assert_eq!((&plan[..], found.rounds, found.miss), (&expected[..], 1, None));
    }
    let (plan, found) = world(1.0).pursue(&[(600, 100), (300, 200), (0, 400)], goal(0.01));
    assert_eq!((plan, found.rounds, found.miss), (vec![true; 3], 2, None));
}

#[test]
fn a_lucky_verification_meets_no_target() {
    let mut lucky = World { truth: vec![(600, 0.0), (0, 0.0)], scale: 1.0, growth: 2 };
    let offers =
        vec![Offer { choice: Choice::new(Redundancy::Dmr, Scheme::Half), added_ns: 1, leaves: 0 }];
    let kernels = vec![
        KernelCosts { sdc: 600, offers, ..Default::default() },
        KernelCosts { sdc: 200, ..Default::default() },
    ];
    let mut model = Model { device_ns: 1000, kernels, borders: Vec::new() };
    let goal = Goal { budget: None, target: Some(0.9), max_sdc: None };
    let found = search(&mut model, goal, &lucky.campaign(|_| false), &mut lucky).unwrap();
    assert_eq!((found.sdc_after.estimate, found.removed.estimate), (0.0, 0.75));
    assert!(found.miss.unwrap().contains("removes 75.0%"));
}

#[test]
fn a_single_corruption_proves_no_gain() {
    let mut world = World { truth: vec![(1, 0.0)], scale: 1.0, growth: 2 };
    let (_, found) = world.search(&[(1, 10)], None, Some(0.9));
    assert!(found.miss.unwrap().contains("raise -n"));
}
