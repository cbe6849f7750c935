//! Counts of trials that keep each trial's weight, since small kernels get more than their share.

use crate::campaign::Campaign;
use warpguard_error::Result;
use warpguard_fault::Outcome;
use warpguard_results::{LaunchScope, Part, Population, Rate, Row, Sample};

/// Some trials, by the pool that they were drawn from. A part's size is the sum of its trials' weights.
#[derive(Debug, Clone, Default)]
pub struct Hits(Vec<(u32, Part)>);

/// One trial. Its weight is 1 in a uniform sample.
#[derive(Clone, Copy)]
pub struct Hit {
    pool: u32,
    pub weight: f64,
    sdc: bool,
}

impl Hits {
    pub fn add(&mut self, Hit { pool, weight, sdc }: Hit) {
        self.add_part(pool, Part { size: weight, hits: sdc.into(), trials: 1.0 });
    }

    fn add_part(&mut self, pool: u32, part: Part) {
        match self.0.iter_mut().find(|(known, _)| *known == pool) {
            Some((_, total)) => {
                total.size += part.size;
                total.hits += part.hits;
                total.trials += part.trials;
            }
            None => self.0.push((pool, part)),
        }
    }

    pub fn join(&mut self, other: &Hits) {
        other.0.iter().for_each(|&(pool, part)| self.add_part(pool, part));
    }

    fn parts(&self) -> impl Iterator<Item = Part> {
        self.0.iter().map(|(_, part)| *part)
    }

    pub fn trials(&self) -> u64 {
        self.parts().map(|part| part.trials as u64).sum()
    }

    pub fn sdc(&self) -> u64 {
        self.parts().map(|part| part.hits as u64).sum()
    }

    /// The corruptions that a uniform sample would have had here.
    pub fn weighted_sdc(&self) -> f64 {
        self.parts().map(|part| part.size / part.trials * part.hits).sum()
    }

    pub fn rate(&self, tail: f64) -> Rate {
        Sample(self.parts().collect()).rate(tail)
    }
}

/// Gives each trial its weight.
pub struct Weights {
    /// `None` for a uniform sample.
    population: Option<Population>,
    /// For each stratum, its pool and its weight.
    strata: Vec<(u32, f64)>,
}

impl Weights {
    pub fn of(Campaign { store, summary, .. }: &Campaign) -> Result<Weights> {
        let weights = summary.strata.0.iter().zip(summary.strata.weights(LaunchScope::All));
        Ok(Weights {
            population: summary
                .strata
                .is_weighted()
                .then(|| store.population())
                .transpose()?
                .flatten(),
            strata: weights
                .map(|(stratum, weight)| (stratum.pool, weight * summary.trials as f64))
                .collect(),
        })
    }

    /// For each launch, the weight of its trials and of those in its votes. It is empty for a uniform sample.
    pub fn by_launch(&self) -> Vec<[f64; 2]> {
        let Some(population) = &self.population else { return Vec::new() };
        let weight = |launch, voter| {
            self.strata.get(population.stratum_of(launch, voter)).map_or(1.0, |found| found.1)
        };
        (0..population.launch_count())
            .map(|launch| [weight(launch, false), weight(launch, true)])
            .collect()
    }

    pub fn hit(&self, row: &Row) -> Hit {
        let stratum = self
            .population
            .as_ref()
            .map(|population| population.stratum_of(row.launch, row.hit_voter()));
        let (pool, weight) =
            stratum.and_then(|at| self.strata.get(at).copied()).unwrap_or((0, 1.0));
        Hit { pool, weight, sdc: matches!(row.outcome, Outcome::Sdc | Outcome::Unresolved) }
    }
}
