//! Launches a protector's kernels in the sandbox, so that replicas and votes can take faults.

use crate::{
    ActiveTrial, BlockReplay, Fault, Fired, Injector, LaunchMode, Place, ReplayResult,
    SiteSelection, Unit,
};
use std::ops::Range;
use warpguard_device::layout::COUNTS;
use warpguard_device::{Device, Result};
use warpguard_protect::{Batch, BatchRole, Containment, Launcher, Policy, Stopped, VoteRequest};
use warpguard_sandbox::{Sandbox, SandboxedLaunch};

/// Which of a protector's kernels count their fault sites or take a fault.
/// Votes are numbered from 0, between one protected launch and the next.
#[derive(Debug, Clone, Default)]
pub enum InjectionTarget {
    #[default]
    Nothing,
    /// Each of them adds its [`SiteTally`].
    Tally,
    /// As [`LaunchMode::Count`], in the replicas of a launch or in one of its votes. The blocks of all
    /// replicas are numbered consecutively.
    Count {
        launch: u64,
        vote: Option<u32>,
        blocks: Range<u64>,
        threads: u64,
    },
    Inject(Fault),
}

/// The fault sites in the replicas of one launch, or in one of its votes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SiteTally {
    pub launch: u64,
    pub vote: Option<u32>,
    /// The blocks of one replica, and the threads of each.
    pub blocks: u64,
    pub threads: u64,
    pub sites: u64,
    /// The fuel that its busiest thread used.
    pub fuel: u64,
}

/// What an [`InjectingLauncher`] keeps from one launch to the next.
pub struct LauncherState {
    sites: Option<SiteSelection>,
    pub containment: Containment,
    /// A snapshot is kept, so every page that the protector writes must be marked as dirty.
    marks_writes: bool,
    /// Which kernels count their sites or take a fault.
    pub target: InjectionTarget,
    /// Whether the target's kernel has been launched.
    pub reached_target: bool,
    /// The latest protected launch, and the number of votes since.
    pub position: Option<(u64, u32)>,
    pub tallies: Vec<SiteTally>,
    /// For the replicas that run on the CPU device, beside the program's own device.
    cpu_injector: Option<Injector>,
    /// Where the fault fired, if that was in a replica on the CPU device.
    pub fired_on_cpu: Option<Fired>,
}

impl LauncherState {
    pub fn new(policy: &Policy, sites: Option<SiteSelection>, marks_writes: bool) -> LauncherState {
        LauncherState {
            sites,
            containment: Containment::new(policy),
            marks_writes,
            target: InjectionTarget::Nothing,
            reached_target: false,
            position: None,
            tallies: Vec::new(),
            cpu_injector: None,
            fired_on_cpu: None,
        }
    }

    fn launches<'a>(&self, batch: &Batch<'a>) -> Vec<SandboxedLaunch<'a>> {
        let with_sites = |launch| SandboxedLaunch { sites: self.sites, ..launch };
        self.containment.launches(batch).map(with_sites).collect()
    }

    /// Moves on to a batch, and returns its launch and vote. Returns `None` for a retry, which
    /// takes no fault and isn't counted, and for a vote before any launch.
    fn advance(&mut self, role: BatchRole) -> Option<(u64, Option<u32>)> {
        match role {
            BatchRole::Replicas { is_retry: true, .. } => None,
            BatchRole::Replicas { launch, .. } => Some((self.position.insert((launch, 0)).0, None)),
            BatchRole::Voter { .. } => {
                let (launch, votes) = self.position.as_mut()?;
                *votes += 1;
                Some((*launch, Some(*votes - 1)))
            }
        }
    }

    /// The fault, if it is in this batch. Its block is then numbered among those of all replicas.
    fn fault_in(&self, position: (u64, Option<u32>), batch: &Batch) -> Option<Fault> {
        let InjectionTarget::Inject(fault) = self.target else { return None };
        let Place::Thread { block, .. } = fault.place else { return None };
        let is_here = match fault.unit {
            Unit::Vote(vote) => position == (fault.launch, Some(vote)),
            Unit::Replica(_) => position == (fault.launch, None) && block < batch.blocks,
            Unit::All => false,
        };
        is_here.then(|| fault.numbered_over_replicas(batch.blocks).0)
    }

    fn add_tally(
        &mut self,
        (launch, vote): (u64, Option<u32>),
        batch: &Batch,
        (sites, fuel): (u64, u64),
    ) {
        let Batch { blocks, threads, .. } = *batch;
        match self.tallies.last_mut().filter(|last| (last.launch, last.vote) == (launch, vote)) {
            Some(last) => (last.sites, last.fuel) = (last.sites + sites, last.fuel.max(fuel)),
            None => self.tallies.push(SiteTally { launch, vote, blocks, threads, sites, fuel }),
        }
    }
}

/// The [`Launcher`] that a protector has during a trial.
pub struct InjectingLauncher<'a> {
    pub state: &'a mut LauncherState,
    /// The injector of the program's device.
    pub injector: &'a mut Injector,
    /// If there is one, it is told of every write, copy, launch and vote in the mirrors.
    pub block_replay: Option<&'a mut BlockReplay>,
}

impl InjectingLauncher<'_> {
    fn mark(&self, device: &dyn Device, address: u64, len: u64) -> Result<()> {
        if self.state.marks_writes { Sandbox::mark(device, address, len) } else { Ok(()) }
    }

    /// The device that a batch runs on, and its injector.
    fn device_of<'d>(
        &mut self,
        main: &'d dyn Device,
        batch: &Batch<'d>,
    ) -> Result<(&'d dyn Device, &mut Injector)> {
        let (device, injector) = match (batch.cpu, &mut self.state.cpu_injector) {
            (None, _) => (main, &mut *self.injector),
            (Some(cpu), Some(injector)) => (cpu, injector),
            (Some(cpu), none) => (cpu, none.insert(Injector::new(cpu, false)?)),
        };
        injector.sandbox.cover(device, &batch.extent, batch.mirrors)?;
        Ok((device, injector))
    }
}

impl Launcher for InjectingLauncher<'_> {
    fn compile(&mut self, main: &dyn Device, batch: &Batch) -> Result<()> {
        let launches = self.state.launches(batch);
        let (device, injector) = self.device_of(main, batch)?;
        let (kernel, shape, _) = injector.sandbox.prepare(device, &launches[0])?;
        device.resources(kernel, &shape).map(drop)
    }

    fn run(&mut self, main: &dyn Device, batch: &Batch) -> Result<()> {
        let position = self.state.advance(batch.role);
        let fault = position.and_then(|position| self.state.fault_in(position, batch));
        let (mode, counted_bytes) = match (&self.state.target, &fault) {
            (_, Some(fault)) => (LaunchMode::Inject(fault), 0),
            (InjectionTarget::Tally, _) if position.is_some() => {
                (LaunchMode::Tally { types: false }, 0)
            }
            (InjectionTarget::Count { launch, vote, blocks, threads }, _)
                if position == Some((*launch, *vote)) =>
            {
                (LaunchMode::Count(blocks.clone()), 8 * (blocks.end - blocks.start) * threads)
            }
            _ => (LaunchMode::Plain, 0),
        };
        let tallies = matches!(mode, LaunchMode::Tally { .. });
        self.state.reached_target |= fault.is_some() || counted_bytes > 0;
        let launches = self.state.launches(batch);
        let are_replicas = matches!(batch.role, BatchRole::Replicas { .. });
        if let Some(replay) = self.block_replay.as_deref_mut().filter(|_| are_replicas) {
            if batch.cpu.is_some() {
                replay.give_up();
            } else if replay.accepts(&launches) {
                self.injector.sandbox.cover(main, &batch.extent, batch.mirrors)?;
                let run = |launch| replay.launch(main, self.injector, launch, batch.blocks);
                return launches.iter().try_for_each(run);
            }
        }
        let (device, injector) = self.device_of(main, batch)?;
        if batch.cpu.is_some() {
            injector.clear(device)?;
            injector.counts.clear(device, counted_bytes / 8)?;
        } else if tallies {
            Injector::clear_tallies(device)?;
        }
        let pending = launches.iter().map(|launch| injector.prepare(device, launch, mode.clone()));
        device.launch_together(&pending.collect::<Result<Vec<_>>>()?)?;
        if batch.cpu.is_some() {
            let control = Sandbox::report(device)?;
            let fired = fault.and_then(|fault| injector.fired(&control, &fault));
            self.state.fired_on_cpu = self.state.fired_on_cpu.take().or(fired);
            Containment::merge_halts(device, main)?;
            Sandbox::merge_reports(device, main, COUNTS..COUNTS + counted_bytes)?;
        }
        if let Some(position) = position.filter(|_| tallies) {
            self.state.add_tally(position, batch, Injector::tally(device)?);
            Injector::clear_tallies(device)?;
        }
        Ok(())
    }

    fn stopped(&mut self, device: &dyn Device) -> Result<Stopped> {
        self.state.containment.stopped(device)
    }

    fn is_sandboxed(&self) -> bool {
        true
    }

    fn wrote(&mut self, device: &dyn Device, address: u64, len: u64) -> Result<()> {
        self.block_replay.iter_mut().for_each(|replay| replay.wrote(address, len));
        self.mark(device, address, len)
    }

    fn copied(&mut self, device: &dyn Device, to: u64, from: u64, len: u64) -> Result<()> {
        self.block_replay.iter_mut().for_each(|replay| replay.copied(to, from, len));
        self.mark(device, to, len)
    }

    fn before_report_read(&mut self, range: &Range<u64>) {
        let differs = |trial: &mut ActiveTrial| {
            (!trial.delta.within(range).is_empty()).then_some(ReplayResult::Unsure)
        };
        self.block_replay.iter_mut().for_each(|replay| replay.remove_finished(differs));
    }

    fn before_vote(&mut self, request: &VoteRequest) {
        self.block_replay.iter_mut().for_each(|replay| replay.before_vote(request));
    }
}
