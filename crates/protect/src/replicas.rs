//! Puts the replicas of one launch, and the voter, on their devices.

use crate::helper::Helper;
use crate::work::{Launch, Round, Work};
use crate::{Batch, Build, On, Protector, Result, Role, Vote, audit, vote};
use std::ops::Range;
use warpguard_device::layout::{FIRST_ALLOCATION, GRID_WORKSPACE, ORIGIN, PRINTED, mirror};
use warpguard_passes::replicate::ReplicaParams;

impl Protector {
    pub(crate) fn batch<'a>(
        &'a self,
        build: &'a Build,
        role: Role,
        launches: &'a [Launch],
    ) -> Batch<'a> {
        let (extent, stack_limit) = (self.state.memory.extent(), self.state.stack_limit);
        let (blocks, threads) = (launches[0].0.grid.count(), launches[0].0.block.count());
        Batch {
            build,
            role,
            launches,
            blocks,
            threads,
            helper: None,
            extent,
            mirrors: self.mirrors,
            stack_limit,
        }
    }

    fn replicas<'a>(
        &'a self,
        work: &'a Work,
        round: &Round,
        role: Role,
        launches: &'a [Launch],
    ) -> Batch<'a> {
        let helper = self.helper.as_ref().filter(|_| round.on_cpu).map(|helper| &*helper.device);
        Batch {
            helper,
            blocks: work.blocks,
            threads: work.threads,
            ..self.batch(&work.build, role, launches)
        }
    }

    /// Maps what the launch needs, and if it is `timed`, compiles that too. The first compiles the voter.
    pub(crate) fn make_ready(
        &mut self,
        on: &mut On,
        work: &Work,
        launch: u64,
        timed: bool,
    ) -> Result<()> {
        let extent = self.state.memory.extent();
        if work.outputs.is_none() || on.launcher.is_guarded() {
            self.mapped.cover(on.device, &extent)?;
        } else {
            let mut needed =
                self.scope(Some(work)).into_iter().chain(Some(ORIGIN..FIRST_ALLOCATION));
            needed.try_for_each(|range| self.mapped.cover(on.device, &range))?;
        }
        if work.rounds.iter().any(|round| round.on_cpu) {
            let helper = match &mut self.helper {
                Some(helper) => helper,
                none => none.insert(Helper::open(&self.open_cpu, self.mirrors)?),
            };
            helper.mapped.cover(&*helper.device, &extent)?;
        }
        for round in work.rounds.iter().filter(|_| timed) {
            let role = Role::Replicas { launch, again: false };
            let launches = work.launches(round, |own| *own, Vec::new());
            let batch = self.replicas(work, round, role, &launches);
            on.launcher.compile(on.device, &batch).map_err(|error| work.explain(round, error))?;
        }
        // The first vote may come as the program exits, when the driver's compiler is torn down.
        // A retry then needs only the builds that have run.
        let is_first = !std::mem::replace(&mut self.has_launched, true);
        if self.policy.vote == Vote::Device && (timed || is_first) {
            let (voter, (launch, steps)) =
                (self.builds.voter(), vote::comparison(on.device.info(), &extent, &[]));
            on.launcher
                .compile(on.device, &self.batch(&voter, Role::Voter { steps }, &[launch]))?;
        }
        Ok(())
    }

    /// Launches the replicas of the program's launch with this number.
    pub(crate) fn run(&mut self, on: &mut On, work: &Work, launch: u64, again: bool) -> Result<()> {
        let recorded = self.policy.audit || work.traced && audit::fits(work);
        self.run_rounds(on, work, Role::Replicas { launch, again }, recorded)?;
        if let Some(total) = &mut self.summary.audit {
            self.placement.check(on)?;
            self.auditor.end(on, work, launch, &self.policy, total)?;
        }
        Ok(())
    }

    /// If they are `recorded`, blocks note where and when they start.
    pub(crate) fn run_rounds(
        &mut self,
        on: &mut On,
        work: &Work,
        role: Role,
        recorded: bool,
    ) -> Result<()> {
        let audit = if recorded { self.auditor.begin(on.device, work)? } else { 0 };
        if work.rounds[0].launches[0].0.cooperative {
            (0..work.copies).try_for_each(|own| on.fill(GRID_WORKSPACE + mirror(own), 8, 0))?;
        }
        let on_cpu = work.rounds.iter().filter(|round| round.on_cpu);
        let on_cpu: Vec<u32> = on_cpu.map(|round| round.launches[0].1.replica as u32).collect();
        let mut carried: Vec<Range<u64>> = Vec::new();
        if let Some(helper) = self.helper.as_ref().filter(|_| !on_cpu.is_empty()) {
            carried = self.state.memory.all();
            carried.push(if work.prints {
                GRID_WORKSPACE..PRINTED.end
            } else {
                GRID_WORKSPACE..GRID_WORKSPACE + 8
            });
            on_cpu.iter().try_for_each(|&replica| helper.load(on, replica, &carried))?;
        }
        for round in &*work.rounds {
            let busy_sets = round.launches[0].1.busy_sets;
            let counters =
                if busy_sets > 0 { self.placement.counters(on.device, busy_sets)? } else { 0 };
            let audit = if round.on_cpu { 0 } else { audit };
            let spare = std::mem::take(&mut self.spare_launches);
            let launches =
                work.launches(round, |own| ReplicaParams { counters, audit, ..*own }, spare);
            let batch = self.replicas(work, round, role, &launches);
            on.launcher.run(on.device, &batch).map_err(|error| work.explain(round, error))?;
            self.spare_launches = launches;
        }
        if let Some(helper) = &self.helper {
            on_cpu.iter().try_for_each(|&replica| helper.store(on, replica, &carried))?;
        }
        Ok(())
    }

    /// The parts of these ranges in which the mirrors may differ.
    pub(crate) fn differing(
        &mut self,
        on: &mut On,
        ranges: &[Range<u64>],
        mirrors: &[u32],
    ) -> Result<Vec<Range<u64>>> {
        // The voter's blocks can't be kept off an SM.
        let distrusted = !self.state.suspicion.suspects.is_empty();
        if self.policy.vote == Vote::Host || distrusted || ranges.is_empty() {
            return Ok(ranges.to_vec());
        }
        let voter = self.builds.voter();
        for range in ranges {
            let (launch, steps) = vote::comparison(on.device.info(), range, mirrors);
            on.launcher.run(on.device, &self.batch(&voter, Role::Voter { steps }, &[launch]))?;
        }
        let found = vote::suspects(on)?;
        if on.launcher.stopped(on.device)?.voter {
            return Ok(ranges.to_vec());
        }
        let parts = ranges.iter().map(|own| own.start.max(found.start)..own.end.min(found.end));
        Ok(parts.filter(|part| !part.is_empty()).collect())
    }
}
