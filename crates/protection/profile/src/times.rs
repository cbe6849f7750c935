//! What a replay took, in nanoseconds.

use std::time::{Duration, Instant};
use warpguard_error::Result;

/// The fewest and the most runs of a measurement.
const RUNS: [usize; 2] = [3, 201];
/// Between those, runs go on for this long for each thing that is measured.
const MEASURING_TIME: Duration = Duration::from_millis(150);
/// How often the number of runs may be doubled when their medians are not accepted.
const DOUBLINGS: u32 = 3;

/// The times of one replay, or the medians of several.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Times {
    /// From a kernel's start to the end of the work or vote before the host's next copy, summed.
    pub device: u64,
    pub to_device: u64,
    pub to_host: u64,
    /// For each of those three medians, a range that holds the true median 95% of the time. With
    /// fewer than six runs, it is the range of all of them.
    pub spreads: [[u64; 2]; 3],
    /// With [`Granularity::Launches`](crate::Granularity::Launches) or finer: the time of each launch, with the
    /// votes on the reads that follow it.
    pub launches: Vec<u64>,
    /// With [`Granularity::Borders`](crate::Granularity::Borders): what a border after each launch costs.
    pub borders: Vec<Border>,
}

/// The time to leave the mirrors, which is a vote on all memory, and to enter them, which is a copy
/// of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Border {
    pub leave: u64,
    pub enter: u64,
}

/// Calls `measure` once to warm up, and gives the medians of further calls. Measurements that are to
/// be compared are made in one call, so that they see the same clocks and neighbours.
pub fn median_times<const N: usize>(
    measure: impl FnMut() -> Result<[Times; N]>,
) -> Result<[Times; N]> {
    median_times_until(measure, |_| true)
}

/// As [`median_times`], with more runs as long as `accept` refuses the medians, as when noise has
/// made them impossible.
pub fn median_times_until<const N: usize>(
    mut measure: impl FnMut() -> Result<[Times; N]>,
    accept: impl Fn(&[Times; N]) -> bool,
) -> Result<[Times; N]> {
    measure()?;
    let (started, mut runs) = (Instant::now(), Vec::new());
    while runs.len() < RUNS[0]
        || runs.len() < RUNS[1] && started.elapsed() < MEASURING_TIME * N as u32
    {
        runs.push(measure()?);
    }
    for _ in 0..DOUBLINGS {
        if accept(&medians(&runs)) {
            break;
        }
        for _ in 0..runs.len() {
            runs.push(measure()?);
        }
    }
    Ok(medians(&runs))
}

fn medians<const N: usize>(runs: &[[Times; N]]) -> [Times; N] {
    // The rank of the median's lower bound, by the normal approximation of the binomial distribution.
    let count = runs.len() as f64;
    let outer = ((count - 1.96 * count.sqrt() - 1.0) / 2.0).max(0.0) as usize;
    std::array::from_fn(|index| {
        let sorted = |part: &dyn Fn(&Times) -> u64| {
            let mut values: Vec<u64> = runs.iter().map(|run| part(&run[index])).collect();
            values.sort_unstable();
            values
        };
        let median = |part: &dyn Fn(&Times) -> u64| sorted(part)[runs.len() / 2];
        let border = |at: usize| Border {
            leave: median(&|times| times.borders[at].leave),
            enter: median(&|times| times.borders[at].enter),
        };
        let Times { launches, borders, .. } = &runs[0][index];
        let totals = [
            sorted(&|times| times.device),
            sorted(&|times| times.to_device),
            sorted(&|times| times.to_host),
        ];
        let [device, to_device, to_host] = totals.each_ref().map(|values| values[runs.len() / 2]);
        Times {
            device,
            to_device,
            to_host,
            spreads: totals.map(|values| [values[outer], values[runs.len() - 1 - outer]]),
            launches: (0..launches.len()).map(|at| median(&|times| times.launches[at])).collect(),
            borders: (0..borders.len()).map(border).collect(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_of_noise_is_outweighed_by_measuring_again() {
        // The first runs make the plain side look slower than the protected one.
        let mut calls = 0;
        let measure = || {
            calls += 1;
            let plain = if calls <= 1 + RUNS[0] { 900 } else { 100 };
            if calls <= 1 + RUNS[0] {
                std::thread::sleep(MEASURING_TIME);
            }
            Ok([plain, 200].map(|device| Times { device, ..Times::default() }))
        };
        let [plain, protected] =
            median_times_until(measure, |[a, b]| a.device <= b.device).unwrap();
        assert_eq!([plain.device, protected.device], [100, 200]);
        assert_eq!([plain.spreads[0], protected.spreads[0]], [[100, 900], [200, 200]]);
    }
}
