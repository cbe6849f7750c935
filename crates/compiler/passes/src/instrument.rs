//! Makes the builds that a campaign runs: a kernel in the [`sandbox`], with the code of [`injection`]
//! and perhaps of [`block_replay`] added to it.

use crate::block_replay::{self, AccessTrace, BlockJobs, InViews};
use crate::injection::{self, Group, Injection, Site, SiteSelection};
use crate::replicate::Prologue;
use crate::sandbox::{
    self, Config, DEFAULT_STACK_LIMIT, Extension, KernelParams, Needs, ReplicaRole,
};
use crate::{Prepared, verified};
use warpguard_device::LaunchShape;
use warpguard_ir::{Module, Refusal};
use warpguard_ptx::analysis::Layout;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Options {
    /// The sites at which a fault can be injected. With `None`, the kernel is only sandboxed.
    pub sites: Option<SiteSelection>,
    /// The build must be able to run this many threads a block, and this many blocks an SM, although
    /// it needs more registers than the original.
    pub threads: u32,
    pub resident_blocks: u32,
    /// The bytes of stack that the program has asked CUDA for, for each thread.
    pub stack_limit: u32,
    /// The number of mirrors that accesses may reach, the arena among them.
    pub mirrors: u32,
    pub role: ReplicaRole,
    /// Threads also stop once their [time](KernelParams::time) is up.
    pub timed: bool,
    pub kind: BuildKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BuildKind {
    /// It runs the launch as the program made it.
    WholeLaunch,
    /// The same, and it notes which blocks touch each word of memory.
    AccessTrace,
    /// Each block replays one block of a traced launch, as a [`BlockJob`](block_replay::BlockJob).
    BlockJobs,
    /// Each block runs in the view of one trial: see [`ViewHeader`](block_replay::ViewHeader).
    InViews,
    /// It runs the whole launch of a kernel that uses `wgmma`. That can't be sandboxed, and takes
    /// faults only where an analysis shows that they are harmless to the device.
    Wgmma,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            sites: None,
            threads: 1024,
            resident_blocks: 1,
            stack_limit: DEFAULT_STACK_LIMIT,
            mirrors: 1,
            role: ReplicaRole::Unreplicated,
            timed: false,
            kind: BuildKind::WholeLaunch,
        }
    }
}

/// What the host needs to launch an instrumented kernel, and to read its report.
#[derive(Debug, Clone)]
pub struct Interface {
    /// A report names a site by its index here, plus 1.
    pub sites: Vec<Site>,
    pub needs: Needs,
    /// The size of the kernel's own parameters.
    params_size: u64,
}

impl Interface {
    /// The shape and the parameters with which the build runs the program's `shape` and `params`.
    /// `None` if `params` doesn't fit the kernel.
    pub fn launch(
        &self,
        shape: &LaunchShape,
        params: &[u8],
        added: KernelParams,
    ) -> Option<(LaunchShape, Vec<u8>)> {
        if params.len() as u64 != self.params_size {
            return None;
        }
        let (program_shared, all_shared) = self.needs.shared_memory(shape);
        let (shared, dynamic_shared) = (program_shared.into(), shape.shared.into());
        let mut all = params.to_vec();
        all.resize(params.len().next_multiple_of(8), 0);
        KernelParams { shared, dynamic_shared, ..added }.write(&mut all);
        Some((LaunchShape { shared: all_shared, ..*shape }, all))
    }
}

/// Makes one build of a kernel. If the kernel is a replica's body, `prologue` is that replica's,
/// and goes in front of all other code.
pub fn instrument(
    prepared: &Prepared,
    prologue: Option<&Prologue>,
    options: &Options,
) -> Result<(Module, Interface), Refusal> {
    let (mut module, sites, needs) = match options.kind {
        BuildKind::Wgmma => injection::inject_into_wgmma(prepared, options.sites)?,
        BuildKind::WholeLaunch => sandbox_with(prepared, options, None)?,
        BuildKind::AccessTrace => sandbox_with(prepared, options, Some(&AccessTrace))?,
        BuildKind::BlockJobs => sandbox_with(prepared, options, Some(&BlockJobs))?,
        BuildKind::InViews => sandbox_with(prepared, options, Some(&InViews))?,
    };
    if options.kind == BuildKind::BlockJobs {
        prologue.inspect(|prologue| prologue.attach_without_claims(&mut module));
        block_replay::take_identity_from_job(&mut module);
    } else if options.kind == BuildKind::InViews {
        block_replay::take_identity_from_view(&mut module);
    } else {
        prologue.inspect(|prologue| prologue.attach_to_sandboxed(&mut module));
    }
    let params_size = Layout::of(&prepared.kernel().params).size;
    Ok((verified(module), Interface { sites, needs, params_size }))
}

fn sandbox_with(
    prepared: &Prepared,
    options: &Options,
    replay: Option<&dyn Extension>,
) -> Result<(Module, Vec<Site>, Needs), Refusal> {
    let Options { sites, threads, resident_blocks, stack_limit, mirrors, role, timed, kind } =
        *options;
    let runs_jobs = kind == BuildKind::BlockJobs;
    let in_views = (kind == BuildKind::InViews).then_some(block_replay::VIEW_ISOLATION);
    let isolation = runs_jobs.then_some(block_replay::JOB_ISOLATION).or(in_views);
    let config = Config { threads, resident_blocks, stack_limit, mirrors, role, timed, isolation };
    let injection = Injection::new(sites, runs_jobs);
    let extensions: Vec<&dyn Extension> =
        [Some(&injection as _), replay].into_iter().flatten().collect();
    let (module, needs) = sandbox::sandbox(prepared, &config, &extensions)?;
    Ok((module, injection.into_sites(), needs))
}

/// Whether a kernel can run in the sandbox with faults, and if not, why.
pub fn check_sandboxable(prepared: &Prepared) -> Result<(), Refusal> {
    let sites = Some(SiteSelection::of(Group::Gp));
    instrument(prepared, None, &Options { sites, ..Options::default() }).map(drop)
}

/// Whether a kernel that uses `wgmma` can take faults in its accumulators, and if not, why.
pub fn check_wgmma_injection(prepared: &Prepared) -> Result<(), Refusal> {
    instrument(prepared, None, &Options { kind: BuildKind::Wgmma, ..Options::default() }).map(drop)
}
