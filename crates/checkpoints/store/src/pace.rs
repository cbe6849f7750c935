//! How many blocks of a kernel fit into a quantum.

use std::time::Duration;

/// For one kernel in one shape. It counts in whole waves, since a part of one leaves SMs idle.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// The blocks that the device runs at once.
    wave: u64,
    /// As last measured, in seconds.
    per_wave: f64,
}

impl Pace {
    pub fn new(wave: u64) -> Pace {
        Pace { wave: wave.max(1), per_wave: f64::INFINITY }
    }

    pub fn forget(&mut self) {
        *self = Pace::new(self.wave);
    }

    /// The waves that come nearest to the quantum, and at least one.
    pub fn blocks(&self, quantum: Duration) -> u64 {
        ((quantum.as_secs_f64() / self.per_wave).round() as u64).max(1).saturating_mul(self.wave)
    }

    /// The blocks that may be under way at once, where slices overlap: a wave, and the whole waves
    /// in most of a quantum. The rest of that is for blocks that end late. `None` until it is measured.
    pub fn under_way(&self, quantum: Duration) -> Option<u64> {
        let more = (0.75 * quantum.as_secs_f64() / self.per_wave) as u64;
        self.per_wave.is_finite().then_some(more.saturating_add(1).saturating_mul(self.wave))
    }

    pub fn note(&mut self, blocks: u64, took: Duration) {
        self.per_wave = self.implied(blocks, took);
    }

    /// Of several times that so many blocks took.
    pub fn note_slowest(&mut self, all: impl Iterator<Item = (u64, Duration)>) {
        let slowest = all.map(|(blocks, took)| self.implied(blocks, took)).reduce(f64::max);
        self.per_wave = slowest.unwrap_or(self.per_wave);
    }

    /// A wave that is part empty may be quicker than a full one, so it never passes for one.
    fn implied(&self, blocks: u64, took: Duration) -> f64 {
        let (took, waves) = (took.as_secs_f64().max(1e-9), blocks as f64 / self.wave as f64);
        match waves < 1.0 {
            true if self.per_wave.is_finite() => self.per_wave.max(took),
            true => took,
            false => took / waves,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_is_the_waves_that_come_nearest_to_the_quantum() {
        let (mut pace, quantum) = (Pace::new(100), Duration::from_millis(1));
        assert_eq!(pace.blocks(quantum), 100);
        pace.note(150, Duration::from_micros(330));
        assert_eq!(pace.blocks(quantum), 500);
        pace.note(3, Duration::from_micros(20));
        assert_eq!(pace.blocks(quantum), 500);
        pace.note(100, Duration::from_micros(460));
        assert_eq!(pace.blocks(quantum), 200);
        pace.note(500, Duration::from_secs(1));
        assert_eq!([pace.blocks(quantum), pace.blocks(Duration::ZERO)], [100, 100]);
    }
}
