//! A protector whose kernels take faults, as a replay and a trial in the real program both need it.

use crate::escort::{Escort, Escorted};
use crate::{Aim, Evidence, Fault, Fired, Follower, Guard, Limits, SiteSelection, Share};
use std::sync::Arc;
use warpguard_device::{Device, pages};
use warpguard_passes::sandbox::{ControlBlock};
use warpguard_protect::{On, OpenCpu, Policy, Protector, Result, State};

pub struct Shield {
    pub protector: Protector,
    escort: Escort,
    /// The protector's votes that had found a fault, and had corrected one, when the aim was taken.
    earlier: [u64; 2],
}

/// What a shield knows at one point of a program.
#[derive(Clone)]
pub struct Saved(State, Option<(u64, u32)>);

impl Shield {
    /// With `marks`, all that the protector writes is marked as dirty.
    pub fn new(
        policy: &Policy,
        open_cpu: OpenCpu,
        sites: Option<SiteSelection>,
        marks: bool,
    ) -> Result<Shield> {
        let mut escort = Escort::new(policy, sites);
        escort.marks = marks;
        Ok(Shield { protector: Protector::new(policy.clone(), open_cpu)?, escort, earlier: [0; 2] })
    }

    /// For the replicas of each launch, and of any further one.
    pub fn set_limits(&mut self, each: Arc<[Limits]>, other: Limits) {
        self.escort.limits = (each, other);
    }

    pub fn with<T>(
        &mut self,
        device: &dyn Device,
        guard: &mut Guard,
        follower: Option<&mut Follower>,
        work: impl FnOnce(&mut Protector, &mut On) -> Result<T>,
    ) -> Result<T> {
        let launcher = &mut Escorted { escort: &mut self.escort, guard, follower };
        work(&mut self.protector, &mut On { device, launcher })
    }

    pub fn aim(&mut self, aim: Aim) {
        (self.escort.aim, self.escort.reached, self.escort.fired_on_helper) = (aim, false, None);
        let summary = self.protector.summary();
        self.earlier = [summary.detected, summary.corrected];
    }

    /// Whether the kernel that was aimed at has been launched.
    pub fn has_reached(&self) -> bool {
        self.escort.reached
    }

    /// Adds what the votes have found since the aim was taken. Only a fault that `lasts` can meet several.
    pub fn testify(&self, evidence: &mut Evidence, lasts: bool) {
        let summary = self.protector.summary();
        let corrected = summary.corrected.saturating_sub(self.earlier[1]);
        evidence.corrected = corrected > 0;
        evidence.votes = lasts.then(|| [summary.detected - self.earlier[0], corrected]);
        evidence.suspects.clone_from(&summary.suspects);
    }

    /// As [`Guard::fired`], on whichever device it ran.
    pub fn fired(&self, guard: &Guard, control: &ControlBlock, fault: &Fault) -> Option<Fired> {
        self.escort.fired_on_helper.clone().or_else(|| guard.fired(control, fault))
    }

    /// What was tallied since the last call.
    pub fn take_shares(&mut self) -> Vec<Share> {
        std::mem::take(&mut self.escort.shares)
    }

    /// Takes what the replicas have agreed to print, and gives a sum that ignores its order.
    pub fn take_output(&mut self, echo: bool) -> u64 {
        let output = self.protector.take_output();
        if echo {
            warpguard_device::printf::write_stdout(&output.concat());
        }
        output.iter().fold(0, |sum, text| sum.wrapping_add(pages::hash(text)))
    }

    pub fn save(&self) -> Saved {
        Saved(self.protector.state().clone(), self.escort.position)
    }

    pub fn restore(&mut self, Saved(state, position): &Saved) {
        self.protector.restore(state.clone());
        self.escort.position = *position;
    }
}
