//! Decides whether a launch may be sliced by the pace of earlier launches. A warm-up can be far
//! shorter than the launch after it, which would then run in one piece and could not be stopped.

use std::time::Duration;
use warpguard_passes::replicate::is_address;

/// This many launches time their first wave, and so do this many launches whose arguments have
/// changed.
const TIMED_LAUNCHES: u32 = 8;
/// More than the delay that a busy machine adds to a slice.
const NOISE: Duration = Duration::from_millis(50);

/// How far the measured pace of one kernel in one shape can be relied on.
#[derive(Default)]
pub struct PaceConfidence {
    /// The latest launch's parameters, with zeros for its pointers.
    numbers: Vec<u8>,
    launches: u32,
    changes: u32,
}

impl PaceConfidence {
    /// Records a launch, and returns whether it may use the pace of earlier ones.
    pub fn trusts_launch(&mut self, mut params: Vec<u8>) -> bool {
        let words = params.as_chunks_mut().0.iter_mut();
        words.filter(|word| is_address(u64::from_le_bytes(**word))).for_each(|word| *word = [0; 8]);
        let has_changed = params != self.numbers;
        self.numbers = params;
        self.launches = self.launches.saturating_add(1);
        self.changes = self.changes.saturating_add(has_changed.into());
        self.launches > TIMED_LAUNCHES && (!has_changed || self.changes > TIMED_LAUNCHES)
    }

    /// Whether a launch with the latest one's numbers would be trusted.
    pub fn is_established(&self) -> bool {
        self.launches > TIMED_LAUNCHES
    }

    /// Records the time of a slice that should have taken about a quantum. One that took far longer
    /// resets the confidence.
    pub fn note(&mut self, took: Duration, quantum: Duration) {
        if is_far_longer(took, quantum) {
            *self = PaceConfidence::default();
        }
    }
}

pub fn is_far_longer(took: Duration, expected: Duration) -> bool {
    took > 4 * expected + NOISE
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpguard_device::layout::FIRST_ALLOCATION;

    #[test]
    fn it_comes_with_launches_and_goes_with_new_numbers_or_a_long_slice() {
        let mut confidence = PaceConfidence::default();
        let trusted = |confidence: &mut PaceConfidence, numbers: &mut dyn Iterator<Item = u64>| {
            let params = |(turn, number): (usize, u64)| {
                [FIRST_ALLOCATION + 256 * turn as u64, number].map(u64::to_le_bytes).concat()
            };
            numbers.enumerate().filter(|launch| confidence.trusts_launch(params(*launch))).count()
        };
        assert_eq!(trusted(&mut confidence, &mut [1; 100].into_iter()), 92);
        assert_eq!(trusted(&mut confidence, &mut [500, 500].into_iter()), 1);
        assert_eq!(trusted(&mut confidence, &mut (0..100)), 94);
        confidence.note(Duration::from_millis(20), Duration::from_millis(1));
        assert_eq!(trusted(&mut confidence, &mut (0..10)), 10);
        confidence.note(Duration::from_secs(1), Duration::from_millis(1));
        assert_eq!(trusted(&mut confidence, &mut (0..10)), 2);
    }
}
