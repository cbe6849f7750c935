//! Describes one launch for the sandbox: the memory that it may access, how long its threads may
//! run, and its part in a protected program.
//!
//! From these follow the [`Options`] with which its kernel is rewritten.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use warpguard_device::{Device, Dim3, LaunchShape};
use warpguard_passes::injection::SiteSelection;
use warpguard_passes::instrument::{BuildKind, Options};
use warpguard_passes::replicate::Prologue;
use warpguard_passes::sandbox::ReplicaRole;
use warpguard_runtime::PtxLaunch;

/// When a thread counts as hung.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Limits {
    /// About how many instructions it may run.
    pub fuel: u64,
    /// How often it may check whether the threads that it waits for have come.
    pub patience: u64,
}

impl Limits {
    /// For a run without a fault, in which a thread may run about `steps` instructions.
    pub fn fault_free(steps: u64) -> Limits {
        Limits { fuel: steps.min(1 << 62), patience: 1 << 22 }
    }

    /// For a launch whose busiest thread `used` this much fuel without a fault. How long threads wait
    /// for other blocks varies from run to run, so a kernel that `polls` memory gets more.
    pub fn after(used: u64, polls: bool) -> Limits {
        let (factor, spare) = if polls { (50, 2_000_000) } else { (10, 100_000) };
        let fuel = used.saturating_mul(factor).saturating_add(spare).min(1 << 62);
        Limits { fuel, patience: (fuel / 8).min(1 << 30) }
    }
}

#[derive(Clone)]
pub struct SandboxedLaunch<'a> {
    pub launch: PtxLaunch<'a>,
    /// The kernel's fault sites, if it takes faults.
    pub sites: Option<SiteSelection>,
    /// The addresses that it may access: the program's memory at this point.
    pub extent: Range<u64>,
    pub limits: Limits,
    pub role: Role<'a>,
    pub kind: BuildKind,
}

/// The part that a launch plays in a protected program. The default is for an unprotected launch.
#[derive(Clone, Copy)]
pub struct Role<'a> {
    /// The number of mirrors that it may reach.
    pub mirrors: u32,
    pub replica: ReplicaRole,
    pub prologue: Option<&'a Prologue>,
    /// See [`KernelParams::halts`](warpguard_passes::sandbox::KernelParams::halts).
    pub halts: u64,
    /// The nanoseconds that a thread may run.
    pub time: Option<u64>,
}

impl Default for Role<'_> {
    fn default() -> Self {
        Role {
            mirrors: 1,
            replica: ReplicaRole::Unreplicated,
            prologue: None,
            halts: 0,
            time: None,
        }
    }
}

impl<'a> SandboxedLaunch<'a> {
    /// An unprotected launch that takes no faults.
    pub fn new(launch: PtxLaunch<'a>, extent: Range<u64>, limits: Limits) -> Self {
        let (role, kind) = (Role::default(), BuildKind::WholeLaunch);
        SandboxedLaunch { launch, sites: None, extent, limits, role, kind }
    }

    /// The same launch with another build. A kernel that uses `wgmma` has only one, and an access
    /// trace takes no faults.
    pub fn with_build(&self, kind: BuildKind) -> Self {
        let kind = if self.kind == BuildKind::Wgmma { BuildKind::Wgmma } else { kind };
        let sites = self.sites.filter(|_| kind != BuildKind::AccessTrace);
        SandboxedLaunch { sites, kind, ..self.clone() }
    }

    /// The grid in which block replay numbers its blocks.
    pub fn grid(&self) -> Dim3 {
        let PtxLaunch { shape, params, .. } = self.launch;
        self.role.prologue.map_or(shape.grid, |prologue| prologue.grid(&shape, params))
    }

    pub(crate) fn options(&self, device: &dyn Device) -> Options {
        let LaunchShape { grid, block, cooperative, .. } = self.launch.shape;
        let threads = block.count() as u32;
        // All blocks of a cooperative launch must fit on the device at once.
        let resident = grid.count().div_ceil(device.info().sm_count.into());
        Options {
            sites: self.sites.filter(|sites| !sites.group.hits_data()),
            // Rounding lets one build serve many block sizes. Up to 256 threads, registers are no limit.
            threads: if cooperative { threads } else { threads.next_multiple_of(256) },
            resident_blocks: if cooperative { resident as u32 } else { 1 },
            stack_limit: self.launch.stack_limit,
            mirrors: self.role.mirrors,
            role: self.role.replica,
            timed: self.role.time.is_some(),
            kind: self.kind,
        }
    }
}
