//! Follows the pointers that are stored in memory, which may change between launches. `writes.rs` uses
//! this to find all memory that a kernel may write.
//!
//! A small buffer is scanned for pointers at every launch. That is too slow for a large one, so a launch follows the
//! pointers of its last scan, and the next scan finds those that are new. That scan comes at the latest before a
//! checkpoint. A pointer that is overwritten or freed before it is missed.

use crate::arguments::Arguments;
use crate::memory::{Region, allocation_id};
use crate::reach::{Reach, SMALL};
use std::collections::{BTreeMap, BTreeSet};
use warpguard_store::{Error, Result};

/// A launch, with its number among all protected launches.
struct NumberedLaunch {
    number: u64,
    label: String,
}

/// What a buffer held when it was last scanned.
struct Scan {
    /// The driver's ID of the allocation.
    driver_id: Option<u64>,
    hash: u64,
    /// The number of the first launch since which every scan has given `hash`.
    unchanged_since: u64,
    /// The buffers that it points into.
    targets: BTreeSet<Region>,
    /// It has got a new target before, so every launch scans it.
    is_repointed: bool,
    /// The first launch that has reached it since the scan.
    unscanned_launch: Option<NumberedLaunch>,
}

/// The pointers in all memory that launches have reached.
#[derive(Default)]
pub struct Pointers {
    /// The number of the next launch to run.
    next_launch: u64,
    scans: BTreeMap<Region, Scan>,
}

impl Pointers {
    /// Adds to `reach` all buffers that pointers in memory lead to. With `scans_all`, large buffers are
    /// scanned too; the caller sets it for the first launches from each place in the source.
    pub fn follow(&mut self, reach: &mut Reach, launch: &Arguments, scans_all: bool) -> Result<()> {
        let mut index = 0;
        while let Some(region) = reach.buffers.get(index).map(|buffer| buffer.region) {
            index += 1;
            let reusable = self.scans.get_mut(&region).filter(|scan| {
                !scans_all
                    && region.len > SMALL
                    && !scan.is_repointed
                    && scan.driver_id == allocation_id(region.address)
            });
            let Some(scan) = reusable else {
                self.scan(reach, region)?;
                continue;
            };
            scan.unscanned_launch.get_or_insert_with(|| NumberedLaunch {
                number: self.next_launch,
                label: launch.to_string(),
            });
            let is_const = false;
            scan.targets.iter().for_each(|target| _ = reach.add_buffer(target.address, is_const));
        }
        self.next_launch += 1;
        Ok(())
    }

    /// Before a checkpoint: fails if a launch may have written unprotected memory through a pointer
    /// that wasn't followed.
    pub fn check_unscanned(&mut self, reach: &mut Reach) -> Result<()> {
        self.scans.retain(|region, scan| allocation_id(region.address) == scan.driver_id);
        let unscanned = self.scans.iter().filter(|(_, scan)| scan.unscanned_launch.is_some());
        let regions: Vec<Region> = unscanned.map(|(region, _)| *region).collect();
        regions.into_iter().try_for_each(|region| self.scan(reach, region))
    }

    fn scan(&mut self, reach: &mut Reach, region: Region) -> Result<()> {
        let (driver_id, (hash, targets)) = (allocation_id(region.address), reach.scan(region)?);
        let earlier = self.scans.remove(&region).filter(|scan| scan.driver_id == driver_id);
        let new_targets = earlier.as_ref().map(|scan| &targets - &scan.targets).unwrap_or_default();
        let unchanged = earlier.as_ref().filter(|scan| scan.hash == hash);
        let scan = Scan {
            driver_id,
            hash,
            unchanged_since: unchanged.map_or(self.next_launch, |scan| scan.unchanged_since),
            targets,
            is_repointed: !new_targets.is_empty()
                || earlier.as_ref().is_some_and(|scan| scan.is_repointed),
            unscanned_launch: None,
        };
        self.scans.insert(region, scan);
        match earlier.and_then(|scan| scan.unscanned_launch) {
            Some(launch) => self.require_unwritten(reach, new_targets, &launch),
            None => Ok(()),
        }
    }

    /// Fails unless each of these buffers, and each that they lead to, is protected or is known to
    /// be as it was before `launch`.
    fn require_unwritten(
        &mut self,
        reach: &mut Reach,
        mut pending: BTreeSet<Region>,
        launch: &NumberedLaunch,
    ) -> Result<()> {
        let mut checked = BTreeSet::new();
        while let Some(region) = pending.pop_first() {
            self.scan(reach, region)?;
            let scan = &self.scans[&region];
            if scan.unchanged_since > launch.number && !reach.unsaved(region).is_empty() {
                return Err(Error(format!(
                    "a large buffer has come to point to an allocation of {} bytes that is not protected, and {} may have written it; give all of it to FTI_Protect",
                    region.len, launch.label
                )));
            }
            checked.insert(region);
            pending.extend(scan.targets.difference(&checked));
        }
        Ok(())
    }
}
