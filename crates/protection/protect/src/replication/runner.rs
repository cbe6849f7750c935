//! Starts the replicas of a planned launch on their devices, after it has mapped their memory.
//!
//! A launch is made in *rounds*. The real launches of one round may run at the same time, and the
//! rounds run one after another.

use super::audit::{self, Auditor};
use super::cpu_replicas::CpuReplicas;
use super::launch::{ReplicatedLaunch, Round, ShapeAndParams};
use super::placement::Placement;
use super::vote::Voter;
use crate::context::Context;
use crate::{Batch, BatchRole, Result, Vote};
use std::ops::Range;
use warpguard_device::layout::{FIRST_ALLOCATION, GRID_WORKSPACE, ORIGIN, PRINTED, mirror};
use warpguard_passes::replicate::ReplicaParams;

#[derive(Default)]
pub struct Runner {
    pub placement: Placement,
    pub voter: Voter,
    auditor: Auditor,
    cpu: Option<CpuReplicas>,
    /// The vectors of the latest round's launches, whose memory the next round reuses.
    spare_launches: Vec<ShapeAndParams>,
    has_launched: bool,
}

impl Runner {
    fn batch<'a>(
        &'a self,
        context: &Context,
        launch: &'a ReplicatedLaunch,
        round: &Round,
        role: BatchRole,
        launches: &'a [ShapeAndParams],
    ) -> Batch<'a> {
        let cpu = self.cpu.as_ref().filter(|_| round.on_cpu).map(|cpu| &*cpu.device);
        Batch {
            cpu,
            blocks: launch.blocks,
            threads: launch.threads,
            ..context.batch(&launch.build, role, launches)
        }
    }

    /// Maps the memory that the launch needs. If it `is_timed`, this also compiles its kernels.
    pub fn make_ready(
        &mut self,
        context: &mut Context,
        launch: &ReplicatedLaunch,
        number: u64,
        is_timed: bool,
    ) -> Result<()> {
        if launch.outputs.is_none() || context.launcher.is_sandboxed() {
            context.map_mirrors()?;
        } else {
            let mut needed = launch
                .scope(&context.program.memory)
                .into_iter()
                .chain(Some(ORIGIN..FIRST_ALLOCATION));
            needed.try_for_each(|range| context.mirrors.map(context.device, &range))?;
        }
        if launch.rounds.iter().any(|round| round.on_cpu) {
            let cpu = match &mut self.cpu {
                Some(cpu) => cpu,
                none => {
                    none.insert(CpuReplicas::open(&context.host.open_cpu, context.mirrors.count())?)
                }
            };
            cpu.mirrors.map_all(&*cpu.device, &context.program.memory)?;
        }
        for round in launch.rounds.iter().filter(|_| is_timed) {
            let role = BatchRole::Replicas { launch: number, is_retry: false };
            let launches = launch.launches(round, |params| *params, Vec::new());
            let batch = self.batch(context, launch, round, role, &launches);
            context
                .launcher
                .compile(context.device, &batch)
                .map_err(|error| launch.explain(round, error))?;
        }
        // The first vote may come as the program exits, when the driver's compiler is gone. So the voter
        // is compiled with the first launch. A retry needs only the builds that have run.
        let is_first = !std::mem::replace(&mut self.has_launched, true);
        if context.policy.vote == Vote::Device && (is_timed || is_first) {
            self.voter.compile(context)?;
        }
        Ok(())
    }

    /// Starts the replicas of the program's launch with this number.
    pub fn run(
        &mut self,
        context: &mut Context,
        launch: &ReplicatedLaunch,
        number: u64,
        is_retry: bool,
    ) -> Result<()> {
        let records_starts =
            context.policy.audit || launch.traces_mismatch_to_sms && audit::fits(launch);
        self.run_rounds(
            context,
            launch,
            BatchRole::Replicas { launch: number, is_retry },
            records_starts,
        )?;
        if context.report.summary.audit.is_some() {
            self.placement.require_all_claimed(context)?;
            self.auditor.end(context, launch, number)?;
        }
        Ok(())
    }

    /// With `records_starts`, each block notes where and when it starts.
    pub fn run_rounds(
        &mut self,
        context: &mut Context,
        launch: &ReplicatedLaunch,
        role: BatchRole,
        records_starts: bool,
    ) -> Result<()> {
        let audit = if records_starts { self.auditor.begin(context.device, launch)? } else { 0 };
        // Each replica has its own barrier for the grid, which must start at zero.
        if launch.rounds[0].launches[0].0.cooperative {
            (0..launch.copies)
                .try_for_each(|replica| context.fill(GRID_WORKSPACE + mirror(replica), 8, 0))?;
        }
        let on_cpu = launch.rounds.iter().filter(|round| round.on_cpu);
        let on_cpu: Vec<u32> = on_cpu.map(|round| round.launches[0].1.replica as u32).collect();
        let mut transferred: Vec<Range<u64>> = Vec::new();
        if let Some(cpu) = self.cpu.as_ref().filter(|_| !on_cpu.is_empty()) {
            transferred = context.program.memory.all();
            transferred
                .push(GRID_WORKSPACE..if launch.prints { PRINTED.end } else { GRID_WORKSPACE + 8 });
            on_cpu.iter().try_for_each(|&replica| cpu.load(context, replica, &transferred))?;
        }
        for round in &*launch.rounds {
            let busy_sets = round.launches[0].1.busy_sets;
            let counters = if busy_sets > 0 {
                self.placement.counters(context.device, busy_sets)?
            } else {
                0
            };
            let audit = if round.on_cpu { 0 } else { audit };
            let spare = std::mem::take(&mut self.spare_launches);
            let launches = launch.launches(
                round,
                |params| ReplicaParams { counters, audit, ..*params },
                spare,
            );
            let batch = self.batch(context, launch, round, role, &launches);
            context
                .launcher
                .run(context.device, &batch)
                .map_err(|error| launch.explain(round, error))?;
            self.spare_launches = launches;
        }
        if let Some(cpu) = &self.cpu {
            on_cpu.iter().try_for_each(|&replica| cpu.store(context, replica, &transferred))?;
        }
        Ok(())
    }
}
