//! Finds every plan that no other beats in both cost and gain.
//!
//! Kernels are decided one by one. A decided kernel is *open* while it has an undecided neighbour,
//! and later costs depend only on which open kernels are inside the mirrors. Among partial plans
//! that agree on that, one that is beaten stays beaten, and is dropped. Programs are mostly chains
//! and loops, so few kernels are open at once.

use crate::model::is_inside;
use crate::{Adjacency, Model, Offer, Plan};
use std::collections::BTreeMap;

/// The most kernels that are kept open. Past it, the oldest is closed early.
const MOST_OPEN: usize = 10;

/// The plans that no other beats in both cost and gain.
pub struct Frontier {
    /// The empty plan comes first. Each later one costs more and removes more than the one before.
    pub plans: Vec<Plan>,
    /// Whether no kernel was closed early, so that no better plan can have been lost.
    pub exact: bool,
}

/// A plan for the kernels that are decided so far.
#[derive(Clone, Default)]
struct Partial {
    cost: u64,
    gain: f64,
    taken: Vec<Option<Offer>>,
}

fn unbeaten(mut plans: Vec<Partial>) -> Vec<Partial> {
    plans.sort_by(|a, b| a.cost.cmp(&b.cost).then(b.gain.total_cmp(&a.gain)));
    plans.dedup_by(|dearer, kept| dearer.gain <= kept.gain);
    plans
}

impl Model {
    pub fn frontier(&self) -> Frontier {
        let mut needed_until = vec![0; self.kernels.len()];
        for &Adjacency { from, to, .. } in &self.borders {
            needed_until[from.min(to)] = needed_until[from.min(to)].max(from.max(to));
        }
        let (mut open, mut plans, mut exact) = (Vec::new(), vec![Partial::default()], true);
        for next in 0..self.kernels.len() {
            open.push(next);
            open.retain(|&kernel| needed_until[kernel] > next);
            if open.len() > MOST_OPEN {
                (exact, _) = (false, open.remove(0));
            }
            let mut groups: BTreeMap<Vec<bool>, Vec<Partial>> = BTreeMap::new();
            for longer in self.extend(&plans, next) {
                let inside = open.iter().map(|&kernel| is_inside(longer.taken[kernel])).collect();
                groups.entry(inside).or_default().push(longer);
            }
            plans = groups.into_values().flat_map(unbeaten).collect();
        }
        Frontier {
            plans: unbeaten(plans).into_iter().map(|plan| Plan(plan.taken)).collect(),
            exact,
        }
    }

    /// Extends each plan by each choice for the kernel `next` that can be best.
    fn extend(&self, plans: &[Partial], next: usize) -> Vec<Partial> {
        let kernel = &self.kernels[next];
        let beats = |a: &Offer, b: &Offer| {
            is_inside(Some(*a)) == is_inside(Some(*b))
                && a.added_ns < b.added_ns
                && a.leaves <= b.leaves
        };
        let offers = kernel
            .offers
            .iter()
            .filter(|offer| !kernel.offers.iter().any(|other| beats(other, offer)));
        let offers = offers.copied().map(Some);
        let choices: Vec<Option<Offer>> = std::iter::once(None).chain(offers).collect();
        let borders: Vec<_> =
            self.borders.iter().filter(|border| border.from.max(border.to) == next).collect();
        let longer = |plan: &Partial, choice: Option<Offer>| {
            let taken = [&plan.taken[..], &[choice]].concat();
            let crossing = borders.iter().map(|border| {
                border.cost(is_inside(taken[border.from]), is_inside(taken[border.to]))
            });
            let cost = plan.cost + choice.map_or(0, |offer| offer.added_ns) + crossing.sum::<u64>();
            Partial { cost, gain: plan.gain + kernel.gain(choice), taken }
        };
        plans.iter().flat_map(|plan| choices.iter().map(|choice| longer(plan, *choice))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KernelCosts;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use warpguard_protect::{Choice, Redundancy, Scheme, Sphere};

    /// A kernel, and what it costs to leave and to enter the mirrors just before this launch of it.
    type TestLaunch = (usize, u64, u64);

    fn kernel() -> impl Strategy<Value = KernelCosts> {
        let offer = (any::<bool>(), 1..100u64, 0..40u64).prop_map(|(shares, added_ns, leaves)| {
            let sphere = if shares { Sphere::Outputs } else { Sphere::All };
            Offer {
                choice: Choice { sphere, ..Choice::new(Redundancy::Dmr, Scheme::Half) },
                added_ns,
                leaves: leaves.saturating_sub(20) as f64,
            }
        });
        (0..30u64, vec(offer, 0..3)).prop_map(|(sdc, offers)| KernelCosts {
            sdc: sdc as f64,
            offers,
            ..Default::default()
        })
    }

    fn model(kernels: Vec<KernelCosts>, launches: &[TestLaunch]) -> Model {
        let border = |pair: &[TestLaunch]| Adjacency {
            from: pair[0].0,
            to: pair[1].0,
            leave_ns: pair[1].1,
            enter_ns: pair[1].2,
        };
        Model { device_ns: 1000, kernels, borders: launches.windows(2).map(border).collect() }
    }

    /// Cost and gain, by walking through the launches as a protected run does.
    fn walk(model: &Model, launches: &[TestLaunch], taken: &[Option<Offer>]) -> (u64, u64) {
        let (mut cost, mut mirrored) =
            (taken.iter().flatten().map(|offer| offer.added_ns).sum(), None);
        for &(kernel, leave, enter) in launches {
            let now = taken[kernel].is_some_and(|offer| offer.choice.sphere == Sphere::All);
            cost += if mirrored.replace(now) != Some(!now) {
                0
            } else if now {
                enter
            } else {
                leave
            };
        }
        (
            cost,
            model
                .kernels
                .iter()
                .zip(taken)
                .map(|(kernel, offer)| {
                    offer.map_or(0, |offer| (kernel.sdc as u64).saturating_sub(offer.leaves as u64))
                })
                .sum(),
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_is_what_exhaustive_search_finds(
            kernels in vec(kernel(), 7),
            launches in vec((0..7usize, 0..60u64, 0..60u64), 1..20),
        ) {
            let model = model(kernels, &launches);
            let mut all = vec![Vec::new()];
            for kernel in &model.kernels {
                let choices = || kernel.offers.iter().copied().map(Some).chain([None]);
                all = all.iter().flat_map(|plan| choices().map(|choice| [&plan[..], &[choice]].concat())).collect();
            }
            let mut cheapest = BTreeMap::new();
            for (cost, gain) in all.iter().map(|plan| walk(&model, &launches, plan)) {
                cheapest.entry(gain).and_modify(|least: &mut u64| *least = cost.min(*least)).or_insert(cost);
            }
            let beaten = |gain: u64, cost: u64| cheapest.range(gain + 1..).any(|(_, other)| *other <= cost);
            let best = cheapest.iter().map(|(&gain, &cost)| (cost, gain)).filter(|&(cost, gain)| !beaten(gain, cost));

            let Frontier { plans, exact } = model.frontier();
            let found: Vec<_> = plans.iter().map(|plan| walk(&model, &launches, &plan.0)).collect();
            prop_assert_eq!(&found, &best.collect::<Vec<_>>());
            prop_assert!(exact && plans.iter().zip(found).all(|(plan, (cost, _))| model.added_ns(plan) == cost));
        }
    }

    #[test]
    fn a_tangled_program_still_gets_the_plans_at_both_ends() {
        let offer =
            Offer { choice: Choice::new(Redundancy::Dmr, Scheme::Half), added_ns: 10, leaves: 0.0 };
        let kernel =
            |sdc: u32| KernelCosts { sdc: sdc.into(), offers: vec![offer], ..Default::default() };
        let launches: Vec<TestLaunch> =
            (0..600).map(|at| ((at * at / 7 + at) % 40, 3, 2)).collect();
        let model = model((1..=40).map(kernel).collect(), &launches);
        let Frontier { plans, exact } = model.frontier();
        assert!(!exact && plans[0].is_empty());
        assert_eq!(
            plans.last().map(|plan| (model.removed(plan), model.added_ns(plan))),
            Some((1.0, 400))
        );
    }
}
