//! A campaign's sites in strata, and the weighted rates that follow from their trials.

use crate::stats::{Part, Sample};
use crate::{Counts, Rate};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use warpguard_fault::Outcome;

/// The share of the trials that is divided equally among the strata, as the least that each gets.
const FLOOR: f64 = 0.2;

/// Tells a layer's name from a kernel's mangled one, which has no space.
pub const LAYER: &str = "layer ";

/// The sites of one kernel in one layer, or of the votes that follow it. The field names are its JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stratum {
    /// The kernel's mangled name. Lasting faults have a single stratum, in which it is empty.
    pub kernel: String,
    /// The innermost NVTX range of its launches, if they have one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub layer: String,
    /// Whether the sites are those of the votes.
    pub voter: bool,
    /// Whether nothing reads the results of its launches.
    pub unread: bool,
    pub sites: u64,
    /// The sites of the same launches in the unprotected program.
    pub plain_sites: u64,
    /// Strata with the same number are sampled as one, each site as likely as any other.
    pub pool: u32,
    /// The share of the trials that it is to get.
    pub share: f64,
    pub outcomes: Counts,
    /// Under `--judge program`, the trials in which the host read wrong data and the judge saw
    /// that.
    pub wrong_seen: u64,
    /// Those in which the host read wrong data and the judge missed it.
    pub wrong_unseen: u64,
}

impl Stratum {
    fn corruptions(&self) -> u64 {
        self.outcomes.corruptions().0
    }

    fn trials(&self) -> u64 {
        self.outcomes.corruptions().1
    }
}

/// The launches that a rate is over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LaunchScope {
    All,
    /// Those whose results something reads.
    Read,
}

impl LaunchScope {
    fn has(self, stratum: &Stratum) -> bool {
        self == LaunchScope::All || !stratum.unread
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
/// All strata of a campaign.
#[serde(transparent)]
pub struct Strata(pub Vec<Stratum>);

impl Strata {
    fn sum(&self, over: LaunchScope, of: impl Fn(&Stratum) -> u64) -> f64 {
        self.0.iter().filter(|stratum| over.has(stratum)).map(|stratum| of(stratum) as f64).sum()
    }

    pub fn sites(&self, over: LaunchScope) -> f64 {
        self.sum(over, |stratum| stratum.sites)
    }

    pub fn trials(&self) -> u64 {
        self.0.iter().map(|stratum| stratum.outcomes.total()).sum()
    }

    /// Gives every site the same chance.
    pub fn allocate_uniformly(&mut self) {
        let all = self.sites(LaunchScope::All);
        self.0
            .iter_mut()
            .for_each(|stratum| (stratum.pool, stratum.share) = (0, stratum.sites as f64 / all));
    }

    /// Gives each stratum trials in proportion to its sites, with two exceptions. Launches that are read
    /// get at least half, and no stratum gets less than its part of [`FLOOR`]. Strata that end up equally
    /// dense stay in one pool, so most campaigns are a plain uniform sample.
    pub fn allocate(&mut self) {
        let (all, read) = (self.sites(LaunchScope::All), self.sites(LaunchScope::Read));
        let (floor, halved) = (FLOOR / self.0.len() as f64, 0.0 < read && read < all / 2.0);
        for (stratum, separate_pool) in self.0.iter_mut().zip(2..) {
            let (pool, among) = match (halved, stratum.unread) {
                (false, _) => (0, all),
                (true, false) => (0, 2.0 * read),
                (true, true) => (1, 2.0 * (all - read)),
            };
            let share = stratum.sites as f64 / among;
            (stratum.pool, stratum.share) =
                if share < floor { (separate_pool, floor) } else { (pool, share) };
        }
        let total: f64 = self.0.iter().map(|stratum| stratum.share).sum();
        self.0.iter_mut().for_each(|stratum| stratum.share /= total);
    }

    /// Whether some sites were more likely to be drawn than others.
    pub fn is_weighted(&self) -> bool {
        self.0.iter().any(|stratum| stratum.pool != self.0[0].pool)
    }

    /// The number of trials that it takes to match one trial of a uniform sample, in the stratum
    /// that is sampled most thinly.
    pub fn thinning(&self) -> f64 {
        let of = |over: LaunchScope| {
            let (sites, strata) =
                (self.sites(over), self.0.iter().filter(|stratum| over.has(stratum)));
            strata.map(|stratum| stratum.sites as f64 / sites / stratum.share).fold(1.0, f64::max)
        };
        if self.is_weighted() { of(LaunchScope::All).max(of(LaunchScope::Read)) } else { 1.0 }
    }

    /// Sums the strata of each pool. `count` gives a stratum's hits and trials, or `None` to leave
    /// it out.
    fn pools(&self, count: impl Fn(&Stratum) -> Option<[f64; 2]>) -> BTreeMap<u32, Part> {
        let mut pools = BTreeMap::<u32, Part>::new();
        for stratum in &self.0 {
            let Some([hits, trials]) = count(stratum) else { continue };
            let part = pools.entry(stratum.pool).or_default();
            part.size += stratum.sites as f64;
            (part.hits, part.trials) = (part.hits + hits, part.trials + trials);
        }
        pools
    }

    fn sample(&self, chosen: impl Fn(&Stratum) -> bool, hits: impl Fn(&Stratum) -> u64) -> Sample {
        let count = |stratum: &Stratum| {
            chosen(stratum).then(|| [hits(stratum) as f64, stratum.trials() as f64])
        };
        Sample(self.pools(count).into_values().collect())
    }

    /// The sample of silent corruptions per fault.
    pub fn corruptions(&self, over: LaunchScope) -> Sample {
        self.sample(|stratum| over.has(stratum), Stratum::corruptions)
    }

    /// As [`corruptions`](Self::corruptions), in one kernel and its votes.
    pub fn corruptions_in(&self, kernel: &str, over: LaunchScope) -> Sample {
        self.sample(|stratum| stratum.kernel == kernel && over.has(stratum), Stratum::corruptions)
    }

    /// As [`corruptions`](Self::corruptions), in one layer.
    pub fn corruptions_in_layer(&self, layer: &str) -> Sample {
        self.sample(|stratum| stratum.layer == layer, Stratum::corruptions)
    }

    /// The sample of these outcomes per fault.
    pub fn sample_of(&self, over: LaunchScope, outcomes: &[Outcome]) -> Sample {
        let hits =
            |stratum: &Stratum| outcomes.iter().map(|outcome| stratum.outcomes[*outcome]).sum();
        self.sample(|stratum| over.has(stratum), hits)
    }

    /// The sample of crashes and hangs per fault.
    pub fn crashes(&self) -> Sample {
        self.sample_of(LaunchScope::All, &[Outcome::Crash, Outcome::Hang])
    }

    /// The rate per run of these outcomes, over the launches that a [gate](Self::gated) would choose for them.
    pub fn highest_per_run(&self, outcomes: &[Outcome], tail: f64) -> (LaunchScope, Rate) {
        self.highest(tail, |over| self.sample_of(over, outcomes))
    }

    /// The rate per run of these outcomes among all faults, even those that never fired. Protection
    /// makes a lasting fault fire more often, so only this rate can be compared with the unprotected program's.
    pub fn per_run_of_all(&self, outcomes: &[Outcome], over: LaunchScope, tail: f64) -> Rate {
        let count = |stratum: &Stratum| {
            let hits: u64 = outcomes.iter().map(|outcome| stratum.outcomes[*outcome]).sum();
            over.has(stratum).then(|| [hits as f64, stratum.outcomes.total() as f64])
        };
        Sample(self.pools(count).into_values().collect()).rate(tail).times(self.exposure(over))
    }

    /// The factor by which protection has multiplied the sites. A rate per fault times this is the
    /// rate per run: the corruptions for each fault that the unprotected program would meet.
    pub fn exposure(&self, over: LaunchScope) -> f64 {
        let plain = self.sum(over, |stratum| stratum.plain_sites);
        if plain > 0.0 && self.sites(over) > 0.0 { self.sites(over) / plain } else { 1.0 }
    }

    /// What the reader of a rate per fault must know if protection has multiplied the sites.
    pub fn exposure_note(&self) -> Option<String> {
        let exposure = self.exposure(LaunchScope::All);
        (exposure > 1.005).then(|| {
            format!("protection gives {exposure:.2} times as many places to hit, so compare the rate per run with an unprotected program's, as a gate does")
        })
    }

    /// The rate of silent corruptions per run. See [`exposure`](Self::exposure).
    pub fn per_run(&self, over: LaunchScope, tail: f64) -> Rate {
        self.corruptions(over).rate(tail).times(self.exposure(over))
    }

    /// The part of the estimate per run that starts in one kernel, or in a layer whose name follows
    /// [`LAYER`].
    pub fn per_run_in(&self, name: &str, over: LaunchScope) -> f64 {
        let weights = self.weights(over);
        let has = |stratum: &Stratum| {
            name.strip_prefix(LAYER).map_or(stratum.kernel == name, |layer| stratum.layer == layer)
        };
        let in_kernel = self.0.iter().zip(weights).filter(|(stratum, _)| has(stratum));
        in_kernel.map(|(stratum, weight)| weight * stratum.corruptions() as f64).sum::<f64>()
            * self.exposure(over)
    }

    /// The launches in which corruptions have started: all, if any was in one that nothing reads.
    pub fn harmful(&self) -> LaunchScope {
        let in_unread = self.0.iter().any(|stratum| stratum.unread && stratum.corruptions() > 0);
        if in_unread { LaunchScope::All } else { LaunchScope::Read }
    }

    /// For each stratum, the share of the sites that one of its trials stands for.
    pub fn weights(&self, over: LaunchScope) -> Vec<f64> {
        let pools = self.pools(|stratum| over.has(stratum).then(|| [0.0, stratum.trials() as f64]));
        let tried: f64 =
            pools.values().filter(|pool| pool.trials > 0.0).map(|pool| pool.size).sum();
        let weight = |stratum: &Stratum| match pools.get(&stratum.pool) {
            Some(pool) if over.has(stratum) && pool.trials > 0.0 => pool.size / pool.trials / tried,
            _ => 0.0,
        };
        self.0.iter().map(weight).collect()
    }

    /// The rate per run over the launches that are read; or over all launches where that reaches
    /// higher, since a fault in an unread launch can still write to a wrong address.
    fn highest(&self, tail: f64, sample: impl Fn(LaunchScope) -> Sample) -> (LaunchScope, Rate) {
        let rate = |over| (over, sample(over).rate(tail).times(self.exposure(over)));
        let read = rate(LaunchScope::Read);
        let all = self.0.iter().any(|stratum| stratum.unread).then(|| rate(LaunchScope::All));
        all.filter(|all| all.1.high > read.1.high).unwrap_or(read)
    }

    fn gated_by(&self, tail: f64, sample: impl Fn(LaunchScope) -> Sample) -> Rate {
        self.highest(tail, sample).1
    }

    /// The rate that a gate compares with its limit.
    pub fn gated(&self, tail: f64) -> Rate {
        self.gated_forecast(1.0, tail)
    }

    /// The [gate's rate](Self::gated) after `factor` times the trials, if the rates stay as they
    /// are.
    pub fn gated_forecast(&self, factor: f64, tail: f64) -> Rate {
        self.gated_by(tail, |over| self.corruptions(over).times(factor))
    }

    /// The [gate's rate](Self::gated) after this many trials, if none of them corrupts.
    pub fn gated_at_best(&self, trials: u64, tail: f64) -> Rate {
        self.gated_by(tail, |over| {
            let count = |stratum: &Stratum| {
                over.has(stratum).then_some([0.0, stratum.share * trials as f64])
            };
            Sample(self.pools(count).into_values().collect())
        })
    }

    /// As [`gated`](Self::gated), but as long as the judge has seen no wrong data at all, what it
    /// missed counts as corruption.
    pub fn gated_with_unseen(&self, tail: f64) -> Rate {
        let distrust = u64::from(self.never_seen() > 0);
        let hits = |stratum: &Stratum| stratum.corruptions() + distrust * stratum.wrong_unseen;
        self.gated_by(tail, |over| self.sample(|stratum| over.has(stratum), hits))
    }

    /// The trials in which the host read wrong data, if the judge saw it in none of them; else 0.
    pub fn never_seen(&self) -> u64 {
        let seen = self.0.iter().any(|stratum| stratum.wrong_seen > 0);
        self.0.iter().filter(|_| !seen).map(|stratum| stratum.wrong_unseen).sum()
    }

    /// Whether both divide the same launches in the same way, so that their trials can be added.
    pub fn matches(&self, other: &Strata) -> bool {
        let key = |stratum: &Stratum| (stratum.kernel.clone(), stratum.voter, stratum.unread);
        self.0.iter().map(key).eq(other.0.iter().map(key))
    }

    /// Adds the trials of strata that [match](Self::matches).
    pub fn add(&mut self, other: &Strata) {
        // Shards of a program whose counts vary may have pooled differently. Each stratum alone is a
        // uniform sample in all of them.
        let apart = self.0.iter().zip(&other.0).any(|(stratum, other)| stratum.pool != other.pool);
        for ((stratum, other), separate_pool) in self.0.iter_mut().zip(&other.0).zip(2..) {
            stratum.outcomes.add(&other.outcomes);
            stratum.wrong_seen += other.wrong_seen;
            stratum.wrong_unseen += other.wrong_unseen;
            stratum.pool = if apart { separate_pool } else { stratum.pool };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::TAIL;

    fn allocated(sites: &[(u64, bool)]) -> Strata {
        let stratum = |&(sites, unread): &(u64, bool)| Stratum {
            sites,
            plain_sites: sites,
            unread,
            ..Stratum::default()
        };
        let mut strata = Strata(sites.iter().map(stratum).collect());
        strata.allocate();
        strata
    }

    #[test]
    fn strata_of_like_sizes_are_one_uniform_sample() {
        let strata = allocated(&[(300, false), (100, false)]);
        assert!(!strata.is_weighted());
        assert_eq!([strata.0[0].share, strata.0[1].share], [0.75, 0.25]);
    }

    #[test]
    fn neither_a_large_kernel_nor_a_timing_loop_starves_the_rest() {
        let strata = allocated(&[(1, false), (1000, false), (1_000_000, true)]);
        let shares: Vec<f64> = strata.0.iter().map(|stratum| stratum.share).collect();
        assert!(shares[0] > 0.03 && shares[1] > 0.45 && shares[2] > 0.45, "{shares:?}");
    }

    #[test]
    fn a_rate_is_weighted_by_sites_and_scaled_by_the_unprotected_ones() {
        let mut strata = allocated(&[(10, false), (990, false)]);
        strata.0[1].plain_sites = 10;
        strata.0[0].outcomes[Outcome::Sdc] = 100;
        strata.0[1].outcomes[Outcome::Masked] = 900;
        let found = [strata.corruptions(LaunchScope::All).rate(TAIL), strata.gated(TAIL)];
        assert!((found[0].estimate - 0.01).abs() + (found[1].estimate - 0.5).abs() < 1e-12);
        assert!(found[1].low > 0.4, "{found:?}");
    }
}
