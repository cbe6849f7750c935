//! Typed access to the entries that a store keeps about its campaign.

use super::Store;
use crate::{Population, Provenance, Strata, Summary};
use warpguard_error::Result;

impl Store {
    /// `None` while the campaign is unfinished.
    pub fn summary(&self) -> Result<Option<Summary>> {
        self.get("summary").map(Option::flatten)
    }

    pub fn set_summary(&self, summary: &Summary) -> Result<()> {
        self.set("summary", summary)
    }

    pub fn provenance(&self) -> Result<Option<Provenance>> {
        self.get("provenance")
    }

    pub fn set_provenance(&self, provenance: &Provenance) -> Result<()> {
        self.set("provenance", provenance)
    }

    /// The stored population; `None` for results of version 1, which are a uniform sample.
    pub fn population(&self) -> Result<Option<Population>> {
        self.get("population")
    }

    /// For a merge: takes over the population of one of its shards, with the pools of the merged `strata`.
    pub fn take_population(&self, shard: &Store, strata: &Strata) -> Result<()> {
        let Some(mut population) = shard.population()? else { return Ok(()) };
        population
            .strata
            .0
            .iter_mut()
            .zip(&strata.0)
            .for_each(|(stratum, merged)| stratum.pool = merged.pool);
        self.set_population(&population)
    }

    pub fn set_population(&self, population: &Population) -> Result<()> {
        self.set("population", population)
    }
}
