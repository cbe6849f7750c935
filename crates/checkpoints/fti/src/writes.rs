//! Finds protected kernels that write unprotected memory. A restart passes over kernels, so it would lack those writes.
//!
//! Such memory is hashed before and after a launch. That is too slow for large inputs at every launch, so one that
//! stays the same over a site's first launches is then hashed only at each checkpoint.

use crate::arguments::Arguments;
use crate::memory::{Region, allocation_id, hash_of};
use crate::pointers::Pointers;
use crate::reach::Reach;
use std::collections::{BTreeMap, HashMap};
use warpguard_store::{Error, Result};

/// A buffer with at most this many unprotected bytes is hashed at every launch.
const SMALL: u64 = 64 << 10;
/// A site's first launches hash every buffer. Two are enough to show whether the host changes a
/// buffer between launches.
const FIRST_LAUNCHES: u64 = 2;

/// The unprotected parts of a buffer.
struct Watched {
    label: String,
    parts: Vec<Region>,
    /// The driver's ID of the allocation.
    driver_id: Option<u64>,
    hash: u64,
    host_changes_it: bool,
    /// A launch that may have written it since it was hashed.
    unchecked_launch: Option<String>,
}

/// Watches the unprotected memory that launches can write.
#[derive(Default)]
pub struct Writes {
    /// The number of launches from each site.
    launches: HashMap<usize, u64>,
    pointers: Pointers,
    /// Indexed by the buffer's address.
    watched: BTreeMap<usize, Watched>,
    /// What was hashed before the present launch: its label, its parts and their hash.
    before_launch: Vec<(String, Vec<Region>, u64)>,
}

impl Watched {
    fn refresh(&mut self) -> Result<()> {
        let hash = hash_of(self.parts.iter().copied())?;
        if let Some(launch) = self.unchecked_launch.take().filter(|_| hash != self.hash) {
            return Err(Error(format!(
                "{} is not protected and has changed, and {launch} may have written it; protect it, or pass it as a pointer to const",
                self.label
            )));
        }
        self.host_changes_it |= hash != self.hash;
        self.hash = hash;
        Ok(())
    }
}

impl Writes {
    /// Hashes the unprotected memory that this launch may write, where that is needed.
    pub fn begin_launch(&mut self, arguments: &Arguments, mut reach: Reach) -> Result<()> {
        reach.require_bounds(arguments)?;
        let launches = self.launches.entry(arguments.site).or_default();
        *launches += 1;
        let is_early = *launches <= FIRST_LAUNCHES;
        self.pointers.follow(&mut reach, arguments, is_early)?;
        self.before_launch.clear();
        for buffer in reach.buffers.iter().filter(|buffer| !buffer.is_const) {
            let (address, parts) = (buffer.region.address, reach.unsaved(buffer.region));
            let earlier = self.watched.remove(&address);
            if parts.is_empty() {
                continue;
            }
            let driver_id = allocation_id(address);
            let is_small = parts.iter().map(|part| part.len).sum::<u64>() <= SMALL;
            let watched =
                match earlier.filter(|old| old.parts == parts && old.driver_id == driver_id) {
                    Some(mut watched) => {
                        if is_early || is_small || watched.host_changes_it {
                            watched.refresh()?;
                        } else {
                            watched.unchecked_launch = Some(arguments.to_string());
                        }
                        watched
                    }
                    None => {
                        let hash = hash_of(parts.iter().copied())?;
                        Watched {
                            label: buffer.label.clone(),
                            parts,
                            driver_id,
                            hash,
                            host_changes_it: false,
                            unchecked_launch: None,
                        }
                    }
                };
            if watched.unchecked_launch.is_none() {
                self.before_launch.push((
                    buffer.label.clone(),
                    watched.parts.clone(),
                    watched.hash,
                ));
            }
            self.watched.insert(address, watched);
        }
        for neighbour in &reach.neighbours {
            if !is_early && neighbour.region.len > SMALL {
                continue;
            }
            let parts = reach.unsaved(neighbour.region);
            let hash = hash_of(parts.iter().copied())?;
            self.before_launch.push((neighbour.label.clone(), parts, hash));
        }
        Ok(())
    }

    /// Fails if the present launch has written unprotected memory so far.
    pub fn check_launch(&self, arguments: &Arguments) -> Result<()> {
        for (label, parts, hash) in &self.before_launch {
            if hash_of(parts.iter().copied())? != *hash {
                return Err(Error(format!(
                    "{arguments} writes to unprotected memory in {label}, which a restart would lack; give all of it to FTI_Protect"
                )));
            }
        }
        Ok(())
    }

    /// Before a checkpoint: fails if an earlier launch may have written unprotected memory.
    pub fn check_earlier_launches(
        &mut self,
        arguments: &Arguments,
        protected: Vec<(i64, Region)>,
    ) -> Result<()> {
        self.pointers.check_unscanned(&mut Reach::of(arguments, protected)?)?;
        self.watched.retain(|address, watched| allocation_id(*address) == watched.driver_id);
        self.watched
            .values_mut()
            .filter(|watched| watched.unchecked_launch.is_some())
            .try_for_each(Watched::refresh)
    }
}
