//! A protector whose kernels take faults. Replays and trials in the real program both use it.

use crate::launcher::{InjectingLauncher, LauncherState};
use crate::{
    BlockReplay, Evidence, Fault, Fired, InjectionTarget, Injector, SiteSelection, SiteTally,
};
use std::sync::Arc;
use warpguard_device::{Device, pages};
use warpguard_passes::sandbox::ControlBlock;
use warpguard_protect::{Event, Handled, OpenCpu, Policy, Protector, Result, Snapshot};
use warpguard_sandbox::Limits;

/// A [`Protector`], with the state of the launcher that injects faults into its kernels.
pub struct ProtectedRun {
    pub protector: Protector,
    launcher: LauncherState,
    /// How many votes had found a fault, and had corrected one, when the target was set.
    earlier_votes: [u64; 2],
}

/// What a [`ProtectedRun`] knows at one point of a program.
#[derive(Clone)]
pub struct RunSnapshot {
    protector: Snapshot,
    position: Option<(u64, u32)>,
}

impl ProtectedRun {
    /// With `marks_writes`, every page that the protector writes is marked as dirty.
    pub fn new(
        policy: &Policy,
        open_cpu: OpenCpu,
        sites: Option<SiteSelection>,
        marks_writes: bool,
    ) -> Result<ProtectedRun> {
        let protector = Protector::new(policy.clone(), open_cpu)?;
        let launcher = LauncherState::new(policy, sites, marks_writes);
        Ok(ProtectedRun { protector, launcher, earlier_votes: [0; 2] })
    }

    /// Sets the limits of the replicas of each launch, and those of any later launch.
    pub fn set_limits(&mut self, each: Arc<[Limits]>, later: Limits) {
        self.launcher.containment.limits = (each, later);
    }

    /// As [`Protector::feed`].
    pub fn feed(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        block_replay: Option<&mut BlockReplay>,
        event: Event,
    ) -> Result<Handled> {
        let launcher = &mut InjectingLauncher { state: &mut self.launcher, injector, block_replay };
        self.protector.feed(device, launcher, event)
    }

    pub fn set_target(&mut self, target: InjectionTarget) {
        let launcher = &mut self.launcher;
        (launcher.target, launcher.reached_target, launcher.fired_on_cpu) = (target, false, None);
        let summary = self.protector.summary();
        self.earlier_votes = [summary.detected, summary.corrected];
    }

    /// Whether the target's kernel has been launched.
    pub fn has_reached_target(&self) -> bool {
        self.launcher.reached_target
    }

    /// Adds what votes have found since the target was set. Their numbers are noted only if the
    /// fault `lasts`, since no other can meet several.
    pub fn add_evidence(&self, evidence: &mut Evidence, lasts: bool) {
        let summary = self.protector.summary();
        let corrected = summary.corrected.saturating_sub(self.earlier_votes[1]);
        evidence.corrected = corrected > 0;
        evidence.votes = lasts.then(|| [summary.detected - self.earlier_votes[0], corrected]);
        evidence.suspects.clone_from(&summary.suspects);
    }

    /// As [`Injector::fired`], on whichever device the replica ran.
    pub fn fired(
        &self,
        injector: &Injector,
        control: &ControlBlock,
        fault: &Fault,
    ) -> Option<Fired> {
        self.launcher.fired_on_cpu.clone().or_else(|| injector.fired(control, fault))
    }

    /// What was tallied since the last call.
    pub fn take_tallies(&mut self) -> Vec<SiteTally> {
        std::mem::take(&mut self.launcher.tallies)
    }

    /// Takes what the replicas have agreed to print, and with `prints` writes it out. Returns a
    /// hash of it that ignores its order.
    pub fn take_output(&mut self, prints: bool) -> u64 {
        let output = self.protector.take_output();
        if prints {
            warpguard_device::printf::write_stdout(&output.concat());
        }
        output.iter().fold(0, |sum, text| sum.wrapping_add(pages::hash(text)))
    }

    pub fn snapshot(&self) -> RunSnapshot {
        RunSnapshot { protector: self.protector.snapshot(), position: self.launcher.position }
    }

    pub fn restore(&mut self, snapshot: &RunSnapshot) {
        self.protector.restore(&snapshot.protector);
        self.launcher.position = snapshot.position;
    }
}
