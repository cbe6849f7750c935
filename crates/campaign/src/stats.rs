//! Rates and their intervals.

use serde::{Deserialize, Serialize};
use statrs::function::beta::beta_reg;

/// A share with its two-sided 95% Clopper–Pearson interval, which never covers less than it says.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

const TAIL: f64 = 0.025;
const Z: f64 = 1.959_963_984_540_054;
/// Beyond this many hits and as many misses, the beta function's series converges too slowly, and
/// Wilson's interval with a continuity correction agrees with the exact one to many digits.
const EXACT_UP_TO: u64 = 10_000;
/// In units of the last digit that is shown.
const FLOAT_ERROR: f64 = 1e-9;

impl Rate {
    /// With no trials, the interval is everything.
    pub fn of(hits: u64, trials: u64) -> Rate {
        let estimate = if trials == 0 { 0.0 } else { hits as f64 / trials as f64 };
        Rate { estimate, low: lower(hits, trials), high: 1.0 - lower(trials - hits, trials) }
    }

    /// The larger distance from the estimate to an end.
    pub fn margin(&self) -> f64 {
        (self.high - self.estimate).max(self.estimate - self.low)
    }

    /// The lower end in percent, rounded down, so that the text claims no more than the trials show.
    pub fn at_least(&self) -> String {
        rounded(self.low, |own| (own + FLOAT_ERROR).floor())
    }

    /// The upper end, rounded up. Adding 0 takes the sign off a zero.
    pub fn at_most(&self) -> String {
        rounded(self.high, |own| (own - FLOAT_ERROR).ceil() + 0.0)
    }

    pub fn interval(&self) -> String {
        format!("{} to {}", self.at_least(), self.at_most())
    }
}

/// With enough digits that a share is never shown as 0 or 100% unless it is.
pub fn percent(share: f64) -> String {
    format!("{:.*}%", digits(share), share * 100.0)
}

/// `round` gets the share in units of its last digit.
fn rounded(share: f64, round: fn(f64) -> f64) -> String {
    let (digits, scale) = (digits(share), 10f64.powi(digits(share) as i32));
    format!("{:.digits$}%", round(share * 100.0 * scale) / scale)
}

fn digits(share: f64) -> usize {
    let nearest_end = if share > 1.0 { 0.0 } else { share.abs().min(1.0 - share) * 100.0 };
    if nearest_end > 0.0 { (1.0 - nearest_end.log10().floor()).clamp(1.0, 9.0) as usize } else { 1 }
}

fn lower(hits: u64, trials: u64) -> f64 {
    let (k, n) = (hits as f64, trials as f64);
    if hits == 0 {
        return 0.0;
    }
    if hits.min(trials - hits) > EXACT_UP_TO {
        let k = k - 0.5;
        return (k + Z * Z / 2.0 - Z * (k * (n - k) / n + Z * Z / 4.0).sqrt()) / (n + Z * Z);
    }
    let (mut low, mut high) = (0.0, k / n);
    for _ in 0..80 {
        let middle = (low + high) / 2.0;
        *if beta_reg(k, n - k + 1.0, middle) < TAIL { &mut low } else { &mut high } = middle;
    }
    low
}

/// The trials that bring the interval within `margin`, whatever the rate turns out to be.
pub fn trials_for_any_rate(margin: f64) -> u64 {
    // The normal approximation at a rate of one half, and the exact interval's extra width.
    ((Z / (2.0 * margin)).powi(2) + 1.0 / margin).ceil() as u64 + 2
}

/// How many trials to have next, on the way to an interval within `margin`; `None` once it is.
/// The steps depend only on the counts, so a resumed campaign stops where a whole one would.
pub fn next_size(hits: u64, counted: u64, trials: u64, margin: f64) -> Option<u64> {
    let rate = Rate::of(hits, counted);
    if trials == 0 {
        // Even without a single hit, it takes this many.
        return Some(((TAIL.ln() / (1.0 - margin).ln()).ceil() as u64).max(100));
    }
    if rate.margin() <= margin || counted == 0 {
        return None;
    }
    let needed = trials as f64 * (rate.margin() / margin).powi(2);
    Some((needed.ceil() as u64).clamp(trials + trials / 50 + 1, 4 * trials))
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
            let trials = trials_for_any_rate(margin);
            let widest = (0..=50)
                .map(|own| Rate::of(trials * own / 100, trials).margin())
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

    #[test]
    fn the_steps_reach_a_margin_without_going_far_past_it() {
        let mut trials = 0;
        while let Some(next) = next_size(trials / 2, trials, trials, 0.01) {
            trials = next;
        }
        assert!((9_604..10_200).contains(&trials), "{trials}");
    }
}
