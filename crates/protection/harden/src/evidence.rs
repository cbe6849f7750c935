//! What the two campaigns prove of a plan, and how many more trials would settle it.
//!
//! A goal is met only if a bound meets it. All bounds of one search together are wrong with a chance of at
//! most [`TAIL`]: the unprotected campaign has a share of that, each verified plan has one, and each of those
//! is divided among the sizes that its campaign may grow to.

use crate::Goal;
use warpguard_error::Result;
use warpguard_results::{LaunchScope, Rate, Strata, TAIL, share_of_tail, trials_to_pass};

/// The unprotected campaign's share of the tail.
const BEFORE_SHARE: f64 = 0.25;
/// The share of the tail for each plan that is verified, in order.
pub(crate) const PLAN_SHARES: [f64; 4] = [0.375, 0.1875, 0.09375, 0.09375];
/// A campaign without a corruption shows that there is nothing to remove, if it rules out this rate.
pub(crate) const NEGLIGIBLE: f64 = 0.01;
/// A campaign may always grow to `GROWTH` times its first size. It may also grow to
/// `BEYOND_THE_BEST` times what a plan without any corruption would need, up to `MOST_TRIALS`. A
/// plan that needs more is too close to call.
const GROWTH: u64 = 16;
const BEYOND_THE_BEST: u64 = 8;
const MOST_TRIALS: u64 = 1 << 21;
/// A forecast from few trials is often too hopeful, so a campaign grows by at most this factor at a time.
const STEP: u64 = 8;
/// For the forecast of a plan that hasn't run: the factor by which it multiplies the sites, and the
/// normal quantile of its intervals.
const USUAL_EXPOSURE: f64 = 3.0;
const USUAL_Z: f64 = 3.2;

/// How many trials the campaigns of a search have.
#[derive(Debug, Clone, Copy)]
pub struct Trials {
    /// The first size of a campaign, which is doubled where more trials are needed.
    pub base: u64,
    /// The most trials that are spent on a plan while a stronger one could be proved with fewer.
    pub spare: u64,
}

/// Whether campaigns with `factor` times the trials are likely to prove that at most the share `allowed` is
/// left. The first campaign has `all` corruptions, and a plan leaves `left` of them.
pub(crate) fn is_provable(left: f64, all: f64, allowed: f64, factor: f64) -> bool {
    let after = factor / USUAL_EXPOSURE;
    let most = ((left * after).sqrt() + USUAL_Z / 2.0).powi(2) / after;
    left == 0.0 || most <= allowed * (all - USUAL_Z * (all / factor).sqrt())
}

/// A size that a campaign is to have, and the tail of its intervals at that size.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CampaignSize {
    /// `None` for the first size, which the user chooses.
    pub trials: Option<u64>,
    pub tail: f64,
}

/// The results of a campaign, and the tail of its intervals.
#[derive(Debug, Clone, PartialEq)]
pub struct Measured {
    pub strata: Strata,
    pub tail: f64,
    /// The launches that corruptions are counted in. All campaigns of a search take it from the
    /// first.
    pub over: LaunchScope,
}

impl Measured {
    pub fn new(strata: Strata, tail: f64) -> Measured {
        Measured { over: strata.harmful(), strata, tail }
    }

    /// The rate of silent corruptions per run.
    pub fn rate(&self) -> Rate {
        self.strata.per_run(self.over, self.tail)
    }

    /// Crashes and hangs per run.
    pub fn crashes(&self) -> Rate {
        self.strata.crashes().rate(self.tail).times(self.strata.exposure(LaunchScope::All))
    }

    /// The rate per run and the rate that `--max-sdc` looks at: as they are, or as they would be at
    /// the size `effort` if the trials go on alike.
    fn forecast(&self, effort: Option<CampaignSize>) -> [Rate; 2] {
        let Some(CampaignSize { trials: Some(trials), tail }) = effort else {
            return [self.rate(), self.strata.gated(self.tail)];
        };
        let factor = trials as f64 / self.strata.trials().max(1) as f64;
        let rate = self.strata.corruptions(self.over).times(factor).rate(tail);
        [rate.times(self.strata.exposure(self.over)), self.strata.gated_forecast(factor, tail)]
    }
}

/// The share of the corruptions that is removed. Each end takes the worse ends of both rates.
pub(crate) fn removed(before: Rate, after: Rate) -> Rate {
    let share = |after: f64, before: f64| 1.0 - after / before.max(f64::EPSILON);
    Rate {
        estimate: share(after.estimate, before.estimate),
        low: share(after.high, before.low),
        high: share(after.low, before.high),
    }
}

/// The sizes of one campaign: `base` trials, doubled any number of times.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sizes {
    pub base: u64,
    /// The campaign's share of the tail.
    pub share: f64,
}

impl Sizes {
    /// The sizes of the unprotected campaign.
    pub fn of_before(base: u64) -> Sizes {
        Sizes { base, share: BEFORE_SHARE }
    }

    pub fn first(self) -> CampaignSize {
        CampaignSize { trials: None, tail: TAIL * self.share * share_of_tail(0) }
    }

    /// The most trials, for a campaign that would need `at_best` without any corruption.
    fn most(self, at_best: u64) -> u64 {
        at_best
            .saturating_mul(BEYOND_THE_BEST)
            .min(MOST_TRIALS)
            .max(self.base.saturating_mul(GROWTH))
    }

    /// The next size on the way to `wanted`.
    fn toward(self, measured: &Measured, wanted: CampaignSize) -> CampaignSize {
        let most = measured.strata.trials().saturating_mul(STEP).min(wanted.trials.unwrap_or(0));
        let first = || self.larger(measured, u64::MAX).next();
        self.larger(measured, most).last().or_else(first).unwrap_or(wanted)
    }

    /// The sizes beyond what is `measured`, up to `most` trials.
    fn larger(self, measured: &Measured, most: u64) -> impl Iterator<Item = CampaignSize> + Clone {
        let done = measured.strata.trials();
        let size = move |index: u32| (self.base.saturating_mul(1 << index), index);
        let sizes = (1..40).map(size).filter(move |(trials, _)| (done + 1..=most).contains(trials));
        sizes.map(move |(trials, index)| CampaignSize {
            trials: Some(trials),
            tail: TAIL * self.share * share_of_tail(index),
        })
    }
}

/// Runs the unprotected campaign until it tells the kernels' shares, or shows that there is nothing to remove.
/// `base` is its usual number of trials.
pub fn measure_before(
    goal: Goal,
    base: u64,
    mut run: impl FnMut(CampaignSize) -> Result<Measured>,
) -> Result<Measured> {
    let (sizes, limit) = (Sizes::of_before(base), goal.max_sdc.unwrap_or(1.0).min(NEGLIGIBLE));
    let suffices = |[rate, gated]: [Rate; 2]| match rate.estimate {
        0.0 => gated.high <= limit,
        estimate => rate.low >= estimate / 3.0,
    };
    let mut measured = run(sizes.first())?;
    while !suffices(measured.forecast(None)) {
        let next = sizes
            .larger(&measured, sizes.most(MOST_TRIALS))
            .find(|effort| suffices(measured.forecast(Some(*effort))));
        let Some(next) = next else { break };
        measured = run(sizes.toward(&measured, next))?;
    }
    Ok(measured)
}

impl Goal {
    /// Whether these rates prove all of the goal but its budget. `gated` is what `--max-sdc` looks at.
    fn is_proved(&self, before: Rate, [after, gated]: [Rate; 2]) -> bool {
        let least = removed(before, after).low;
        self.target.map_or(least > 0.0, |target| least >= target)
            && self.max_sdc.is_none_or(|limit| gated.high <= limit)
    }

    /// Finds the least growth of the two campaigns that would prove the goal if the rates stay as
    /// they are, and gives its next step. Returns `None` if the goal is proved, or no growth would
    /// prove it. Neither campaign grows beyond `at_most` trials.
    pub(crate) fn next_growth(
        &self,
        (before, before_sizes): (&Measured, Sizes),
        (after, after_sizes): (&Measured, Sizes),
        at_most: u64,
    ) -> Option<Growth> {
        let allowed = (1.0 - self.target.unwrap_or(0.0)) * before.rate().estimate;
        let allowed = allowed.min(self.max_sdc.unwrap_or(allowed));
        let at_best = trials_to_pass(&after.strata, allowed, after.tail);
        let most = after_sizes.most(at_best).min(at_most);
        let options = |measured: &Measured, sizes: Sizes| -> Vec<_> {
            let efforts = std::iter::once(None).chain(sizes.larger(measured, most).map(Some));
            efforts.map(|effort| (effort, measured.forecast(effort))).collect()
        };
        let (befores, afters) = (options(before, before_sizes), options(after, after_sizes));
        let pairs =
            befores.iter().flat_map(|before| afters.iter().map(move |after| (before, after)));
        let proving = pairs.filter(|(before, after)| self.is_proved(before.1[0], after.1));
        let cost = |efforts: &[Option<CampaignSize>; 2]| {
            efforts.iter().flatten().filter_map(|effort| effort.trials).sum::<u64>()
        };
        let [plain, protected] =
            proving.map(|(before, after)| [before.0, after.0]).min_by_key(cost)?;
        // The protected campaign goes first, since it may show that the other's trials would be wasted.
        match protected {
            Some(wanted) => Some(Growth::After(after_sizes.toward(after, wanted))),
            None => plain.map(|wanted| Growth::Before(before_sizes.toward(before, wanted))),
        }
    }
}

/// The campaign that is to get more trials.
pub(crate) enum Growth {
    Before(CampaignSize),
    After(CampaignSize),
}
