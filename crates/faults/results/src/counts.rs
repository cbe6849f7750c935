//! The number of trials with each outcome, which JSON has as a map by the outcomes' names.

use crate::Rate;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use warpguard_fault::Outcome;

/// The number of trials with each outcome.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts([u64; Outcome::ALL.len()]);

impl Counts {
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn add(&mut self, other: &Counts) {
        Outcome::ALL.into_iter().for_each(|outcome| self[outcome] += other[outcome]);
    }

    /// The number of silent corruptions, and that of the trials that count. An unresolved trial may
    /// have been a corruption, so it is counted as one; a fault that never fired is no trial.
    pub fn corruptions(&self) -> (u64, u64) {
        (self[Outcome::Sdc] + self[Outcome::Unresolved], self.total() - self[Outcome::NotActivated])
    }

    /// The unweighted rate, which is right only for trials that are a uniform sample.
    pub(crate) fn sdc_rate(&self, tail: f64) -> Rate {
        let (hits, trials) = self.corruptions();
        Rate::binomial(hits as f64, trials as f64, tail)
    }
}

impl Index<Outcome> for Counts {
    type Output = u64;

    fn index(&self, outcome: Outcome) -> &u64 {
        &self.0[outcome as usize]
    }
}

impl IndexMut<Outcome> for Counts {
    fn index_mut(&mut self, outcome: Outcome) -> &mut u64 {
        &mut self.0[outcome as usize]
    }
}

impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        Outcome::ALL
            .into_iter()
            .try_for_each(|outcome| map.serialize_entry(outcome.name(), &self[outcome]))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Counts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Counts, D::Error> {
        let named = HashMap::<Outcome, u64>::deserialize(deserializer)?;
        Ok(Counts(Outcome::ALL.map(|outcome| named.get(&outcome).copied().unwrap_or(0))))
    }
}
