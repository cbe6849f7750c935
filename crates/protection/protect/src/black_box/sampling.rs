//! Chooses the launches that `--sample` protects in a program with black boxes.
//!
//! The first protected launch after an unprotected one copies all memory. Such programs have much
//! memory and short launches, so the sample is made of long runs of launches.

use crate::Sample;
use crate::memory::Layout;

/// A run has at least this many launches, and one for each so many bytes of memory.
const LEAST_LAUNCHES: u64 = 512;
const BYTES_PER_LAUNCH: u64 = 1 << 20;

#[derive(Default)]
pub struct SampledRuns {
    /// The number of the first launch after the present run.
    end: u64,
    is_sampled: bool,
    /// The sum of the sample's share over all runs, less the runs that it has taken. It starts at a
    /// random fraction, so the runs are evenly spaced and each is equally likely.
    credit: Option<f64>,
}

impl SampledRuns {
    /// Whether the sample has the launch with this number. The numbers must not decrease.
    pub fn takes(&mut self, sample: Sample, launch: u64, memory: &Layout) -> bool {
        if launch >= self.end {
            let start = || (sample.random(launch) >> 11) as f64 / (1u64 << 53) as f64;
            let credit = self.credit.get_or_insert_with(start);
            self.is_sampled = *credit + sample.share >= 1.0;
            *credit += sample.share - f64::from(u8::from(self.is_sampled));
            self.end = launch + LEAST_LAUNCHES.max(memory.size() / BYTES_PER_LAUNCH);
        }
        self.is_sampled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_its_share_of_the_launches_in_whole_runs() {
        for (seed, share) in [(1, 0.01), (2, 0.3), (3, 1.0)] {
            let (mut runs, memory) = (SampledRuns::default(), Layout::default());
            let all = 0..200 * LEAST_LAUNCHES;
            let taken = all.filter(|&launch| runs.takes(Sample { share, seed }, launch, &memory));
            assert_eq!(taken.count() as u64, (200.0 * share) as u64 * LEAST_LAUNCHES);
        }
    }
}
