//! Estimates how many blocks of a kernel run in a quantum, which is the time that one slice of a
//! launch should take.

use std::time::Duration;

/// The speed of one kernel in one launch shape. It counts in whole waves, since a partial wave
/// leaves SMs idle.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// The blocks that the device runs at once.
    wave: u64,
    /// The seconds that a wave took when last measured. Infinite before the first measurement.
    per_wave: f64,
}

impl Pace {
    pub fn new(wave: u64) -> Pace {
        Pace { wave: wave.max(1), per_wave: f64::INFINITY }
    }

    /// Discards the measurements.
    pub fn forget(&mut self) {
        *self = Pace::new(self.wave);
    }

    /// The blocks of the next slice: the number of waves that comes nearest to the quantum, and at
    /// least one wave.
    pub fn blocks(&self, quantum: Duration) -> u64 {
        ((quantum.as_secs_f64() / self.per_wave).round() as u64).max(1).saturating_mul(self.wave)
    }

    /// How many blocks may be in flight when slices overlap: one wave, plus the whole waves that
    /// fit into three quarters of a quantum. The last quarter is for blocks that end late. `None`
    /// before the first measurement.
    pub fn under_way(&self, quantum: Duration) -> Option<u64> {
        let more = (0.75 * quantum.as_secs_f64() / self.per_wave) as u64;
        self.per_wave.is_finite().then_some(more.saturating_add(1).saturating_mul(self.wave))
    }

    /// The time that so many blocks should take. `None` before the first measurement.
    pub fn time(&self, blocks: u64) -> Option<Duration> {
        Duration::try_from_secs_f64(self.per_wave * (blocks as f64 / self.wave as f64).max(1.0))
            .ok()
    }

    /// Records the time that a slice of `blocks` took.
    pub fn note(&mut self, blocks: u64, took: Duration) {
        self.per_wave = self.implied(blocks, took);
    }

    /// Records the slowest of several slices, each given as its blocks and its time.
    pub fn note_slowest(&mut self, all: impl Iterator<Item = (u64, Duration)>) {
        let slowest = all.map(|(blocks, took)| self.implied(blocks, took)).reduce(f64::max);
        self.per_wave = slowest.unwrap_or(self.per_wave);
    }

    /// The seconds per wave that a slice implies. A partial wave may be quicker than a full one, so
    /// it never lowers the estimate.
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
