//! The sites that faults are drawn from, and the draw of each trial.
//!
//! A trial's pool follows from its number alone, and its site from its own stream of random numbers. So
//! trial `n` of a seed is the same fault on any device, in any shard and in any order of work.

use crate::{Settings, Strata, Stratum};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use warpguard_error::{Error, Result};

/// 2⁶⁴ over the golden ratio. Its multiples spread evenly, also those of every Nth trial.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

/// The fault sites of one launch. Each pair has the value for the launch's code, and that for the
/// votes that follow it.
#[derive(Debug, Clone, Default)]
pub struct LaunchSites<'a> {
    /// The kernel's mangled name.
    pub kernel: &'a str,
    /// Its innermost NVTX range, if it has one.
    pub layer: &'a str,
    pub sites: [u64; 2],
    /// Whether nothing reads the results.
    pub unread: [bool; 2],
    /// The number of sites in the unprotected program.
    pub plain_sites: u64,
}

/// A trial whose launch is known, but not yet its thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Draw {
    pub trial: u64,
    pub launch: usize,
    /// Whether the fault is in the votes that follow the launch.
    pub voter: bool,
    /// The index among the sites of the launch or of its votes, which are in the order of blocks,
    /// threads and execution.
    pub site: u64,
    /// The random number that decides how the value is corrupted.
    pub choices: u32,
}

/// All sites that a campaign draws from, in strata. The results store it: counts vary for kernels
/// that wait for each other, and a resumed campaign must draw as before.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Population {
    /// The strata, with no trials counted.
    pub strata: Strata,
    /// For each launch, and for its votes: the number of sites, and the index of their stratum.
    launches: Vec<[(u64, u32); 2]>,
}

impl Population {
    pub fn new(launches: &[LaunchSites], settings: &Settings) -> Result<Population> {
        let (mut strata, mut known) = (Vec::<Stratum>::new(), HashMap::new());
        let mut place = |launch: &LaunchSites, voter: bool| {
            let (sites, unread) = (launch.sites[voter as usize], launch.unread[voter as usize]);
            if sites == 0 {
                return (0, 0);
            }
            let key = (launch.kernel.to_owned(), launch.layer.to_owned(), voter, unread);
            let at = *known.entry(key).or_insert_with_key(|(kernel, layer, ..)| {
                strata.push(Stratum {
                    kernel: kernel.clone(),
                    layer: layer.clone(),
                    voter,
                    unread,
                    ..Stratum::default()
                });
                strata.len() - 1
            });
            let (stratum, plain) = (&mut strata[at], if voter { 0 } else { launch.plain_sites });
            stratum.sites = stratum.sites.saturating_add(sites);
            stratum.plain_sites = stratum.plain_sites.saturating_add(plain);
            (sites, at as u32)
        };
        let launches =
            launches.iter().map(|launch| [place(launch, false), place(launch, true)]).collect();
        if strata.is_empty() {
            let bit = settings.selection().bit.map(|bit| format!(" with a bit {bit}"));
            return Err(Error::Input(format!(
                "the chosen launches have no value of the group `{}`{}; choose another --group{}",
                settings.group,
                bit.as_deref().unwrap_or_default(),
                if bit.is_some() { " or --bit" } else { "" }
            )));
        }
        let mut strata = Strata(strata);
        strata.allocate();
        Ok(Population { strata, launches })
    }

    pub fn launch_count(&self) -> u64 {
        self.launches.len() as u64
    }

    /// The number of sites in a launch and its votes.
    pub fn sites_of(&self, launch: usize) -> u64 {
        self.launches[launch].iter().map(|(sites, _)| sites).sum()
    }

    /// The index of the stratum that a trial belongs to.
    pub fn stratum_of(&self, launch: u64, voter: bool) -> usize {
        self.launches.get(launch as usize).map_or(0, |parts| parts[voter as usize].1 as usize)
    }

    pub fn sampler(&self) -> Sampler {
        let mut pools = BTreeMap::<u32, Pool>::new();
        for (launch, parts) in self.launches.iter().enumerate() {
            for (&(sites, stratum), voter) in parts.iter().zip([false, true]) {
                if sites > 0 {
                    let pool = pools.entry(self.strata.0[stratum as usize].pool).or_default();
                    let end = pool.ends.last().unwrap_or(&0) + u128::from(sites);
                    pool.ends.push(end);
                    pool.places.push((launch, voter));
                }
            }
        }
        let mut shares = 0.0;
        for (number, pool) in &mut pools {
            let strata = self.strata.0.iter().filter(|stratum| stratum.pool == *number);
            pool.start = (shares * 2f64.powi(64)) as u64;
            shares += strata.map(|stratum| stratum.share).sum::<f64>();
        }
        Sampler(pools.into_values().collect())
    }
}

/// Strata that are sampled as one, each site as likely as any other.
#[derive(Default)]
struct Pool {
    /// The pool has the trials whose multiple of [`GOLDEN`] lies between this and the next pool's
    /// start.
    start: u64,
    /// For each of `places`, the number of sites in it and in those before it.
    ends: Vec<u128>,
    /// Its launches, each with whether the sites are those of its votes.
    places: Vec<(usize, bool)>,
}

/// Makes the draw of any trial of a [`Population`].
pub struct Sampler(Vec<Pool>);

impl Sampler {
    pub fn draw(&self, seed: u64, trial: u64) -> Draw {
        let turn = trial.wrapping_add(1).wrapping_mul(GOLDEN);
        let Pool { ends, places, .. } =
            &self.0[self.0.partition_point(|pool| pool.start <= turn) - 1];
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        let mut random = ChaCha8Rng::from_seed(key);
        random.set_stream(trial);
        // Totals are so far below 2^128 that the remainder has no bias to speak of.
        let wide = u128::from(random.next_u64()) << 64 | u128::from(random.next_u64());
        let site = wide % ends[ends.len() - 1];
        let at = ends.partition_point(|end| *end <= site);
        let ((launch, voter), start) =
            (places[at], at.checked_sub(1).map_or(0, |previous| ends[previous]));
        Draw { trial, launch, voter, site: (site - start) as u64, choices: random.next_u32() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(launches: &[(&str, u64)]) -> Sampler {
        let launch =
            |&(kernel, sites)| LaunchSites { kernel, sites: [sites, 0], ..Default::default() };
        let launches: Vec<_> = launches.iter().map(launch).collect();
        Population::new(&launches, &Settings::default()).unwrap().sampler()
    }

    #[test]
    fn launches_are_drawn_in_proportion_to_their_sites() {
        let sampler = sampler(&[("a", 1), ("a", 0), ("a", 3), ("b", 6)]);
        let mut hits = BTreeMap::new();
        for draw in (0..20_000).map(|trial| sampler.draw(7, trial)) {
            *hits.entry((draw.launch, draw.site)).or_insert(0) += 1;
        }
        let sites =
            [(0, 0), (2, 0), (2, 1), (2, 2)].into_iter().chain((0..6).map(|site| (3, site)));
        assert!(hits.keys().copied().eq(sites));
        assert!(hits.values().all(|count| (1850..2150).contains(count)), "{hits:?}");
    }

    #[test]
    fn a_small_kernel_gets_its_share_in_every_shard() {
        let sampler = sampler(&[("large", 1 << 40), ("small", 1)]);
        for shards in [1, 2, 3, 8, 11, 64] {
            for shard in 0..shards {
                let draws = (0..1100).map(|nth| sampler.draw(1, nth * shards + shard));
                let small = draws.filter(|draw| draw.launch == 1).count();
                assert!((90..=110).contains(&small), "{shard}/{shards}: {small}");
            }
        }
    }

    /// A stored campaign resumes with these, so they must never change.
    #[test]
    fn the_draws_of_a_seed_are_pinned() {
        let draw = sampler(&[("a", 1 << 40), ("b", 1 << 41)]).draw(1, 5);
        assert_eq!((draw.launch, draw.site, draw.choices), (1, 711_298_047_054, 2_366_035_907));
        let sampler = sampler(&[("large", 1 << 40), ("small", 1)]);
        let small = (0..40).filter(|trial| sampler.draw(1, *trial).launch == 1);
        assert_eq!(small.collect::<Vec<_>>(), [7, 20, 28]);
    }
}
