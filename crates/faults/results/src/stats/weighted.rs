//! The rate of a population whose parts were sampled with different densities.
//!
//! A trial weighs its part's size over that part's trials. The upper end is the quantile of the weighted
//! share of hits when each weight is multiplied by an exponential random number, and one more hit with
//! the largest weight is added. The lower end is the same for misses. With equal weights that is exactly
//! Clopper and Pearson's interval. With unequal ones, a saddlepoint approximation gives the quantile.

use super::{Rate, bisect, normal_quantile};

/// The approximation can be off by a few percent of the tail, so it is given a smaller one.
const APPROXIMATION_ALLOWANCE: f64 = 0.9;

/// A part of a population, in which every member was as likely to be drawn as any other.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Part {
    pub size: f64,
    /// Hits and trials are whole numbers, except in a forecast.
    pub hits: f64,
    pub trials: f64,
}

/// The trials of a population, by its parts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Sample(pub Vec<Part>);

impl Sample {
    /// The weighted rate. The truth lies beyond each end of its interval with a chance of at most
    /// `tail`. A part with no trials may have any rate.
    pub fn rate(&self, tail: f64) -> Rate {
        let parts = self.0.iter().filter(|part| part.size > 0.0);
        let (tried, untried): (Vec<Part>, Vec<Part>) = parts.partition(|part| part.trials > 0.0);
        let size = |parts: &[Part]| parts.iter().map(|part| part.size).sum::<f64>();
        let Rate { estimate, low, high } = match tried[..] {
            [] => return Rate::UNKNOWN,
            [only] => Rate::binomial(only.hits, only.trials, tail),
            _ => {
                let hits: f64 = tried.iter().map(|part| part.size * part.hits / part.trials).sum();
                let turned = |part: &Part| Part { hits: part.trials - part.hits, ..*part };
                let misses: Vec<Part> = tried.iter().map(turned).collect();
                let z = normal_quantile(APPROXIMATION_ALLOWANCE * tail);
                let (low, high) = (1.0 - upper(&misses, z), upper(&tried, z));
                Rate { estimate: hits / size(&tried), low, high }
            }
        };
        let known = size(&tried) / (size(&tried) + size(&untried));
        Rate { estimate, low: low * known, high: high * known + (1.0 - known) }
    }

    /// The forecast for `factor` times the trials, at the same rates.
    pub fn times(&self, factor: f64) -> Sample {
        let grown =
            |part: &Part| Part { hits: part.hits * factor, trials: part.trials * factor, ..*part };
        Sample(self.0.iter().map(grown).collect())
    }
}

/// The upper end of the interval. `z` is the normal quantile of the tail.
fn upper(parts: &[Part], z: f64) -> f64 {
    if parts.iter().all(|part| part.hits >= part.trials) {
        return 1.0;
    }
    let heaviest = parts.iter().map(|part| part.size / part.trials).fold(0.0, f64::max);
    // Each group of trials: its number, its weight, and 1 for hits or 0 for misses.
    let mut groups = vec![[1.0, 1.0, 1.0]];
    for &Part { size, hits, trials } in parts {
        let weight = size / trials / heaviest;
        groups.extend([[hits, weight, 1.0], [trials - hits, weight, 0.0]]);
    }
    groups.retain(|[count, ..]| *count > 0.0);
    let total: f64 = groups.iter().map(|[count, weight, _]| count * weight).sum();
    let hits: f64 = groups.iter().map(|[count, weight, hit]| count * weight * hit).sum();
    bisect([hits / total, 1.0], 1e-10, |rate| deviation(&groups, rate) < z)[1]
}

/// How far `rate` lies above the randomly weighted share of hits, in standard normal units. This is
/// Barndorff-Nielsen's r* for the event that the sum of `weight × (hit − rate)` is positive.
fn deviation(groups: &[[f64; 3]], rate: f64) -> f64 {
    let sum = |term: &dyn Fn(f64) -> f64| -> f64 {
        groups.iter().map(|[count, weight, hit]| count * term(weight * (hit - rate))).sum()
    };
    let [t, _] = bisect([0.0, 1.0 / (1.0 - rate)], 1e-5, |t| sum(&|c| c / (1.0 - c * t)) < 0.0);
    let r = (2.0 * sum(&|c| (-c * t).ln_1p())).max(0.0).sqrt();
    let u = t * sum(&|c| (c / (1.0 - c * t)).powi(2)).sqrt();
    // Near the centre the correction is 0 over 0, and no tail begins there.
    if r < 0.5 { r } else { r + (u / r).ln() / r }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::{TAIL, binomial_chances};
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    fn part(size: f64, hits: u64, trials: u64) -> Part {
        Part { size, hits: hits as f64, trials: trials as f64 }
    }

    #[test]
    fn equal_weights_give_about_the_exact_interval() {
        for hits in [0, 1, 7, 150, 299] {
            let found = Sample(vec![part(3.0, hits, 300), part(1.0, 0, 100)]).rate(TAIL);
            let exact = Rate::of(hits, 400);
            assert!((found.estimate - exact.estimate).abs() < 1e-12);
            assert!(found.low <= exact.low && found.high >= exact.high, "{found:?} {exact:?}");
            assert!(found.high - found.low < 1.05 * (exact.high - exact.low), "{found:?}");
        }
    }

    #[test]
    fn a_part_with_no_trials_may_have_any_rate() {
        let (found, tried) =
            (Sample(vec![part(3.0, 10, 40), part(1.0, 0, 0)]).rate(TAIL), Rate::of(10, 40));
        assert_eq!((found.low, found.high), (0.75 * tried.low, 0.75 * tried.high + 0.25));
    }

    /// Sums the chance of every outcome of two parts, for each pair of rates on a grid.
    #[test]
    fn each_end_of_two_parts_is_exactly_as_safe_as_it_says() {
        let rates = (0..=40).map(|step| (f64::from(step) * std::f64::consts::PI / 80.0).sin());
        let rates: Vec<f64> = rates.map(|rate| (rate * rate).min(1.0)).collect();
        for (share, first, second) in [(0.99, 40, 8), (0.9, 24, 24), (0.5, 6, 60), (0.7, 30, 1)] {
            let of = |a, b| Sample(vec![part(share, a, first), part(1.0 - share, b, second)]);
            let row = |a| (0..=second).map(|b| of(a, b).rate(TAIL)).collect();
            let intervals: Vec<Vec<Rate>> = (0..=first).map(row).collect();
            for (&p, &q) in rates.iter().flat_map(|p| rates.iter().map(move |q| (p, q))) {
                let (truth, mut beyond) = (share * p + (1.0 - share) * q, [0.0; 2]);
                let seconds: Vec<_> = binomial_chances(second, q).collect();
                for (a, chance) in binomial_chances(first, p) {
                    for &(b, other) in &seconds {
                        let Rate { low, high, .. } = intervals[a as usize][b as usize];
                        beyond[0] += chance * other * f64::from(truth < low - 1e-12);
                        beyond[1] += chance * other * f64::from(truth > high + 1e-12);
                    }
                }
                assert!(beyond[0].max(beyond[1]) <= TAIL, "{share}, {p}, {q}: {beyond:?}");
            }
        }
    }

    #[test]
    fn each_end_of_many_parts_is_as_safe_as_it_says() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut uniform = move || random.next_u64() as f64 / u64::MAX as f64;
        for population in 0..24 {
            let mut draw = || (uniform().powi(6), uniform().powi(population % 6), 1.0 + uniform());
            let parts: Vec<(f64, f64, f64)> = (0..8).map(|_| draw()).collect();
            let all: f64 = parts.iter().map(|part| part.0).sum();
            let truth = parts.iter().map(|part| part.0 * part.1).sum::<f64>() / all;
            let mut beyond = [0; 2];
            for _ in 0..300 {
                let mut tried = |&(size, rate, floor): &(f64, f64, f64)| {
                    let trials = (200.0 * size / all).max(3.0 * floor) as u64;
                    part(size, (0..trials).filter(|_| uniform() < rate).count() as u64, trials)
                };
                let found = Sample(parts.iter().map(&mut tried).collect()).rate(TAIL);
                beyond[0] += u32::from(truth < found.low - 1e-12);
                beyond[1] += u32::from(truth > found.high + 1e-12);
            }
            // 7.5 are allowed on average, and three standard deviations for chance.
            assert!(beyond[0].max(beyond[1]) <= 15, "{parts:?}: {beyond:?}");
        }
    }
}
