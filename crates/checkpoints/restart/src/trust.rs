//! Whether a launch may go by the pace of earlier ones. A warm-up can be far shorter than the launch after it,
//! which would then run whole, and could not be stopped.

use std::time::Duration;
use warpguard_passes::replicate::is_address;

/// So many launches time their first wave, and so many of those whose numbers have changed.
const ENOUGH: u32 = 8;
/// More than a busy machine delays a slice.
const NOISE: Duration = Duration::from_millis(50);

/// For one kernel in one shape.
#[derive(Default)]
pub struct Trust {
    /// The latest launch's parameters, with zeros for its pointers.
    numbers: Vec<u8>,
    launches: u32,
    changes: u32,
}

impl Trust {
    /// Takes note of a launch.
    pub fn admits(&mut self, mut params: Vec<u8>) -> bool {
        let words = params.as_chunks_mut().0.iter_mut();
        words.filter(|own| is_address(u64::from_le_bytes(**own))).for_each(|own| *own = [0; 8]);
        let has_changed = params != self.numbers;
        self.numbers = params;
        self.launches = self.launches.saturating_add(1);
        self.changes = self.changes.saturating_add(has_changed.into());
        self.launches > ENOUGH && (!has_changed || self.changes > ENOUGH)
    }

    /// Of a slice that should have taken about a quantum.
    pub fn note(&mut self, took: Duration, quantum: Duration) {
        if took > 4 * quantum + NOISE {
            *self = Trust::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use warpguard_device::layout::FIRST_ALLOCATION;

    #[test]
    fn it_comes_with_launches_and_goes_with_new_numbers_or_a_long_slice() {
        let mut trust = Trust::default();
        let admitted = |trust: &mut Trust, numbers: &mut dyn Iterator<Item = u64>| {
            let params = |(turn, number): (usize, u64)| {
                [FIRST_ALLOCATION + 256 * turn as u64, number].map(u64::to_le_bytes).concat()
            };
            numbers.enumerate().filter(|own| trust.admits(params(*own))).count()
        };
        assert_eq!(admitted(&mut trust, &mut [1; 100].into_iter()), 92);
        assert_eq!(admitted(&mut trust, &mut [500, 500].into_iter()), 1);
        assert_eq!(admitted(&mut trust, &mut (0..100)), 94);
        trust.note(Duration::from_millis(20), Duration::from_millis(1));
        assert_eq!(admitted(&mut trust, &mut (0..10)), 10);
        trust.note(Duration::from_secs(1), Duration::from_millis(1));
        assert_eq!(admitted(&mut trust, &mut (0..10)), 2);
    }
}
