//! Gives each replica of a black box a set of SMs, and traces mismatches to a group of SMs.
//!
//! A black box can't be kept off one SM, only off a whole group. So the search for a broken SM ends
//! with a group.

use super::passes::Passes;
use crate::context::Context;
use crate::replication::Suspicion;
use crate::{Error, Result, Suspect};
use std::collections::BTreeSet;
use warpguard_device::native::Place;

#[derive(Default)]
pub struct Sets {
    /// The groups of each replica's set. It is empty if the device can't be divided.
    groups: Vec<Vec<u32>>,
    /// The SMs in each set.
    sizes: Vec<u32>,
    rotation: u64,
    /// The evidence against each group.
    suspicion: Suspicion,
    /// The divisions that are known to share no SM.
    verified: BTreeSet<Vec<Vec<u32>>>,
}

impl Sets {
    pub fn is_divided(&self) -> bool {
        !self.groups.is_empty()
    }

    /// The smallest set's number, and its SMs.
    pub fn smallest(&self) -> (u32, u32) {
        (0..).zip(self.sizes.iter().copied()).min_by_key(|(_, sms)| *sms).unwrap_or_default()
    }

    /// Divides the device among so many replicas. Returns whether the sets have changed.
    pub fn divide(&mut self, context: &Context, passes: &mut Passes, copies: u32) -> Result<bool> {
        let (device, avoided) = (context.device.native(), self.suspicion.avoided());
        let count = device.groups();
        let trusted: Vec<u32> = (0..count).filter(|group| !avoided.contains(group)).collect();
        let mut groups = Vec::new();
        if trusted.len() >= copies as usize {
            if let Some(sample) = context.policy.sample {
                let random = sample.random(context.program.launches);
                self.rotation = self.suspicion.rotation_in_steps(count, copies, random, 1);
            }
            let size = trusted.len() / copies as usize;
            groups.resize(copies as usize, Vec::new());
            for (index, &group) in trusted.iter().enumerate() {
                let set = (index + self.rotation as usize) % trusted.len() / size;
                groups[set.min(copies as usize - 1)].push(group);
            }
        }
        if groups == self.groups {
            return Ok(false);
        }
        self.sizes = device.divide(&groups)?;
        self.groups = groups;
        if self.is_divided() && self.verified.insert(self.groups.clone()) {
            require_disjoint(context, passes, copies)?;
        }
        passes.place = if avoided.is_empty() { Place::Anywhere } else { Place::Set(0) };
        Ok(true)
    }

    /// Makes the next [`divide`](Self::divide) tell the device again, as after a new context.
    pub fn forget(&mut self) {
        self.groups.clear();
    }

    /// Counts a mismatch against the set of the replica that was wrong.
    pub fn blame(&mut self, context: &mut Context, passes: &Passes, set: u32) -> Result<()> {
        let (device, known) = (context.device.native(), self.suspicion.suspects.len());
        let (count, copies) = (device.groups(), self.groups.len() as u32);
        if context.policy.sample.is_none() || !self.is_divided() || !self.suspicion.has_room(count)
        {
            return Ok(());
        }
        let ran = self.groups[set as usize].iter().copied().collect();
        let launch = context.program.launches.saturating_sub(1);
        self.suspicion.add(count, copies, &ran, launch, self.rotation);
        let Some(found) = self.suspicion.suspects.get(known) else { return Ok(()) };
        device.divide(&[vec![found.sm]])?;
        let group = passes.sms_of(context, 0)?;
        device.divide(&self.groups)?;
        let sm = group.first().copied().unwrap_or_default();
        context.report.summary.suspects.push(Suspect { sm, group, ..found.clone() });
        Ok(())
    }
}

/// Fails if blocks of two sets run on the same SM, as they can under MPS.
fn require_disjoint(context: &Context, passes: &Passes, copies: u32) -> Result<()> {
    let mut seen = BTreeSet::new();
    for set in 0..copies {
        if let Some(sm) = passes.sms_of(context, set)?.into_iter().find(|sm| !seen.insert(*sm)) {
            return Err(Error::Refused(format!(
                "the sets of SMs for the replicas share SM {sm}, as they can under MPS; use \
                 `--scheme serial`, or the whole device"
            )));
        }
    }
    Ok(())
}
