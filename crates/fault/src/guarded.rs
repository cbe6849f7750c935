//! What a guard must know of one launch.

use crate::{Group, SiteSelection};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use warpguard_device::{Device, Dim3, LaunchShape};
use warpguard_passes::instrument::{BuildKind, Options};
use warpguard_passes::sandbox::{ReplicaRole};
use warpguard_passes::replicate::Prologue;
use warpguard_passes::Prepared;

/// When a thread counts as hung.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limits {
    pub fuel: u64,
    pub patience: u64,
}

impl Limits {
    /// For a run without a fault.
    pub fn fault_free(steps: u64) -> Limits {
        Limits { fuel: steps.min(1 << 62), patience: 1 << 22 }
    }

    /// For a launch whose busiest thread used this much without a fault. How long threads wait for
    /// other blocks varies from run to run, so kernels that `poll` get more.
    pub fn after(used: u64, polls: bool) -> Limits {
        let (factor, spare) = if polls { (50, 2_000_000) } else { (10, 100_000) };
        let fuel = used.saturating_mul(factor).saturating_add(spare).min(1 << 62);
        Limits { fuel, patience: (fuel / 8).min(1 << 30) }
    }
}

/// One launch, and all that its guard must know.
#[derive(Clone)]
pub struct Guarded<'a> {
    /// Tells kernels apart; the same number always comes with the same `prepared`.
    pub kernel: u32,
    pub prepared: &'a Prepared,
    /// The kernel's fault sites, if it takes faults.
    pub sites: Option<SiteSelection>,
    pub shape: LaunchShape,
    pub params: &'a [u8],
    /// The program's memory at this point.
    pub extent: Range<u64>,
    pub stack_limit: u32,
    pub limits: Limits,
    pub role: Role<'a>,
}

/// What a launch is to a protected program. The default is one that isn't protected.
#[derive(Clone, Copy)]
pub struct Role<'a> {
    /// The mirrors that it may reach.
    pub mirrors: u32,
    pub standing: ReplicaRole,
    pub prologue: Option<&'a Prologue>,
    /// See [`KernelParams::halts`](warpguard_passes::sandbox::KernelParams::halts).
    pub halts: u64,
    /// The nanoseconds that a thread may run.
    pub time: Option<u64>,
    pub mode: BuildKind,
}

impl Default for Role<'_> {
    fn default() -> Self {
        Role {
            mirrors: 1,
            standing: ReplicaRole::Unreplicated,
            prologue: None,
            halts: 0,
            time: None,
            mode: BuildKind::WholeLaunch,
        }
    }
}

impl Guarded<'_> {
    /// A survey takes no faults.
    pub fn in_mode(&self, mode: BuildKind) -> Self {
        let mode = if self.role.mode == BuildKind::Wgmma { BuildKind::Wgmma } else { mode };
        let sites = self.sites.filter(|_| mode != BuildKind::AccessTrace);
        Guarded { sites, role: Role { mode, ..self.role }, ..self.clone() }
    }

    /// As block replay numbers its blocks.
    pub(crate) fn grid(&self) -> Dim3 {
        self.role.prologue.map_or(self.shape.grid, |own| own.grid(&self.shape, self.params))
    }

    pub(crate) fn options(&self, device: &dyn Device) -> Options {
        let LaunchShape { grid, block, cooperative, .. } = self.shape;
        let threads = block.count() as u32;
        let resident = grid.count().div_ceil(device.info().sm_count.into());
        Options {
            sites: self.sites.filter(|sites| sites.group != Group::Memory),
            // Few builds serve many block sizes; up to 256 threads, registers are no limit.
            threads: if cooperative { threads } else { threads.next_multiple_of(256) },
            resident_blocks: if cooperative { resident as u32 } else { 1 },
            stack_limit: self.stack_limit,
            mirrors: self.role.mirrors,
            role: self.role.standing,
            timed: self.role.time.is_some(),
            kind: self.role.mode,
        }
    }
}
