//! Rates and their intervals.

mod weighted;

pub use weighted::{Part, Sample};

use serde::{Deserialize, Serialize};
use statrs::function::beta::beta_reg;
use statrs::function::erf::erfc_inv;

/// An estimate with its two-sided interval, which usually covers the truth at least 95% of the time.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

/// The usual level of an interval, and the chance that the truth may then lie beyond each end.
pub const CONFIDENCE: f64 = 0.95;
pub const TAIL: f64 = 0.025;
/// Beyond this many hits and as many misses, the beta function's series converges too slowly, and
/// Wilson's interval with a continuity correction agrees with the exact one to many digits.
const EXACT_UP_TO: f64 = 10_000.0;
/// The rounding error that is ignored, in units of the last digit that is shown.
const FLOAT_ERROR: f64 = 1e-9;

impl Rate {
    /// The rate when there are no trials.
    pub const UNKNOWN: Rate = Rate { estimate: 0.0, low: 0.0, high: 1.0 };

    /// Clopper and Pearson's interval, for a number of trials that was fixed in advance.
    pub fn of(hits: u64, trials: u64) -> Rate {
        Rate::binomial(hits as f64, trials as f64, TAIL)
    }

    pub fn binomial(hits: f64, trials: f64, tail: f64) -> Rate {
        if trials == 0.0 {
            return Rate::UNKNOWN;
        }
        let high = 1.0 - lower(trials - hits, trials, tail);
        Rate { estimate: hits / trials, low: lower(hits, trials, tail), high }
    }

    /// Scales the estimate and both ends.
    pub fn times(self, factor: f64) -> Rate {
        Rate { estimate: self.estimate * factor, low: self.low * factor, high: self.high * factor }
    }

    /// The larger distance from the estimate to an end.
    pub fn margin(&self) -> f64 {
        (self.high - self.estimate).max(self.estimate - self.low)
    }

    /// The lower end in percent, rounded down, so that the text claims no more than the trials show.
    pub fn at_least(&self) -> String {
        rounded(self.low, |units| (units + FLOAT_ERROR).floor())
    }

    /// The upper end in percent, rounded up. Adding 0 takes the sign off a zero.
    pub fn at_most(&self) -> String {
        rounded(self.high, |units| (units - FLOAT_ERROR).ceil() + 0.0)
    }

    pub fn interval(&self) -> String {
        format!("{} to {}", self.at_least(), self.at_most())
    }
}

/// Formats a share in percent, with enough digits that it is never shown as 0 or 100% unless it is.
pub fn percent(share: f64) -> String {
    format!("{:.*}%", digits(share), share * 100.0)
}

/// Formats a level of confidence, such as `95%` or `99.9%`.
pub fn level(confidence: f64) -> String {
    format!("{}%", (confidence * 1e11).round() / 1e9)
}

/// Formats a share in percent. `round` gets it in units of its last digit.
fn rounded(share: f64, round: fn(f64) -> f64) -> String {
    let (digits, scale) = (digits(share), 10f64.powi(digits(share) as i32));
    format!("{:.digits$}%", round(share * 100.0 * scale) / scale)
}

/// The number of decimals with which a share is shown in percent.
fn digits(share: f64) -> usize {
    let nearest_end = if share > 1.0 { 0.0 } else { share.abs().min(1.0 - share) * 100.0 };
    if nearest_end > 0.0 { (1.0 - nearest_end.log10().floor()).clamp(1.0, 9.0) as usize } else { 1 }
}

/// The point beyond which the standard normal distribution has this tail.
fn normal_quantile(tail: f64) -> f64 {
    std::f64::consts::SQRT_2 * erfc_inv(2.0 * tail)
}

/// Narrows `[below, above]` down to the point at which `is_below` stops holding, within a relative `error`.
fn bisect(mut ends: [f64; 2], error: f64, is_below: impl Fn(f64) -> bool) -> [f64; 2] {
    for _ in 0..80 {
        let middle = (ends[0] + ends[1]) / 2.0;
        ends[usize::from(!is_below(middle))] = middle;
        if ends[1] - ends[0] <= error * ends[1] {
            break;
        }
    }
    ends
}

/// The lower end of the interval for `k` hits in `n` trials.
fn lower(k: f64, n: f64, tail: f64) -> f64 {
    if k <= 0.0 {
        return 0.0;
    }
    if k.min(n - k) > EXACT_UP_TO {
        let (k, z) = (k - 0.5, normal_quantile(tail));
        return (k + z * z / 2.0 - z * (k * (n - k) / n + z * z / 4.0).sqrt()) / (n + z * z);
    }
    bisect([0.0, k / n], 1e-12, |rate| beta_reg(k, n - k + 1.0, rate) < tail)[0]
}

/// The number of uniform trials that bring the interval within `margin`, whatever the rate turns
/// out to be.
pub fn trials_for_any_rate(margin: f64, tail: f64) -> u64 {
    // The normal approximation at a rate of one half, and the exact interval's extra width.
    ((normal_quantile(tail) / (2.0 * margin)).powi(2) + 1.0 / margin).ceil() as u64 + 2
}

/// The chance of each number of hits in `trials`, for tests that compute coverage exactly.
#[cfg(test)]
pub fn binomial_chances(trials: u64, rate: f64) -> impl Iterator<Item = (u64, f64)> {
    use statrs::distribution::{Binomial, Discrete};
    let binomial = Binomial::new(rate, trials).unwrap();
    (0..=trials).map(move |hits| (hits, binomial.pmf(hits)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chance of `hits` or more in `trials`, summed term by term.
    fn upper_tail(hits: u64, trials: u64, p: f64) -> f64 {
        let term = |k: u64| {
            statrs::function::factorial::ln_binomial(trials, k)
                + k as f64 * p.ln()
                + (trials - k) as f64 * (-p).ln_1p()
        };
        (hits..=trials.min(hits + 20_000)).map(|k| term(k).exp()).sum()
    }

    #[test]
    fn each_end_leaves_its_tail_outside() {
        for (hits, trials) in
            [(1, 10), (5, 10), (81, 263), (3, 1_000_000), (9_000, 20_000), (400_000, 1_000_000)]
        {
            let rate = Rate::of(hits, trials);
            assert!((upper_tail(hits, trials, rate.low) - TAIL).abs() < 1e-4, "{hits}/{trials}");
            assert!(
                (1.0 - upper_tail(hits + 1, trials, rate.high) - TAIL).abs() < 1e-4,
                "{hits}/{trials}"
            );
        }
    }

    #[test]
    fn small_shares_keep_their_digits() {
        assert_eq!(
            [0.0, 0.000_037, 0.254, 0.999_96, 1.0].map(percent),
            ["0.0%", "0.0037%", "25.4%", "99.9960%", "100.0%"]
        );
    }

    #[test]
    fn a_printed_interval_holds_the_true_one() {
        for (low, high, text) in [
            (0.699_808, 0.770_1, "69.9% to 77.1%"),
            (0.29, 0.56, "29.0% to 56.0%"),
            (0.000_019_9, 0.000_362, "0.0019% to 0.037%"),
            (0.999_969, 0.999_999_91, "99.9969% to 99.9999910%"),
            (0.0, 0.0, "0.0% to 0.0%"),
            (1.0, 1.0, "100.0% to 100.0%"),
        ] {
            assert_eq!(Rate { estimate: low, low, high }.interval(), text);
        }
    }

    #[test]
    fn a_fixed_number_of_trials_serves_any_rate() {
        for margin in [0.3, 0.1, 0.03, 0.01, 0.001] {
            let trials = trials_for_any_rate(margin, TAIL);
            let widest = (0..=50)
                .map(|percent| Rate::of(trials * percent / 100, trials).margin())
                .fold(0.0, f64::max);
            assert!((0.85 * margin..=margin).contains(&widest), "{margin}: {widest}");
        }
    }

    #[test]
    fn no_hits_still_leave_an_upper_end() {
        let rate = Rate::of(0, 1000);
        assert_eq!((rate.estimate, rate.low), (0.0, 0.0));
        assert!((rate.high - (1.0 - TAIL.powf(0.001))).abs() < 1e-9);
        assert_eq!(Rate::of(0, 0), Rate { estimate: 0.0, low: 0.0, high: 1.0 });
    }
}
