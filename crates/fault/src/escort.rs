//! Launches a protector's kernels under the guard: for `--guard`, and for faults.

use crate::{
    Fate, Fault, Fired, Follower, Guard, Guarded, Halt, Limits, Place, Rider, Role, SiteSelection,
    Strike, Unit,
};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{CONTROL, COUNTS};
use warpguard_device::{Device, Result};
use warpguard_passes::sandbox::{DEFAULT_STACK_LIMIT, HALT_SLOTS, ReplicaRole};
use warpguard_protect::{self as protect, Ballot, Batch, Launcher, Policy, Stopped};

/// Keeps a protector's builds apart from the program's own kernels.
const PROTECTED: u32 = 1 << 31;
const VOTER_SLOT: usize = 3;
const SLOTS: Range<u64> = CONTROL + HALT_SLOTS[0]..CONTROL + HALT_SLOTS[VOTER_SLOT] + 16;

/// What kernels do besides their work. Votes count from 0, from a protected launch up to the next.
#[derive(Debug, Clone, Default)]
pub enum Aim {
    #[default]
    Nothing,
    /// Note the [`Share`] of each.
    Tally,
    /// As [`Strike::Count`], in the replicas of a launch or in one of its votes. The blocks of all
    /// replicas are numbered through.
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
pub struct Share {
    pub launch: u64,
    pub vote: Option<u32>,
    /// The blocks of one replica, and the threads of each.
    pub blocks: u64,
    pub threads: u64,
    pub sites: u64,
    /// Of its busiest thread.
    pub fuel: u64,
}

/// What is kept from one launch to the next.
pub struct Escort {
    sites: Option<SiteSelection>,
    contains: bool,
    time: Option<u64>,
    /// For the replicas of each launch, and for those of any further one.
    pub limits: (Arc<[Limits]>, Limits),
    /// A snapshot is kept, so all that is written must be marked.
    pub marks: bool,
    pub aim: Aim,
    /// The kernel that was aimed at has been launched.
    pub reached: bool,
    /// The latest protected launch, and the votes since.
    pub position: Option<(u64, u32)>,
    pub shares: Vec<Share>,
    /// The guard of the CPU device that helps, and the proof of a fault that fired there.
    helper: Option<Guard>,
    pub fired_on_helper: Option<Fired>,
}

impl Escort {
    pub fn new(policy: &Policy, sites: Option<SiteSelection>) -> Escort {
        // A hung replica may use up half of the time. The rest is for the others, and for a retry.
        let time = policy.deadline.filter(|_| policy.guard).map(|own| own.as_nanos() as u64 / 2);
        let mut limits = Limits::fault_free(policy.max_steps);
        limits.patience = limits.patience.min(time.map_or(u64::MAX, |time| time / 1000));
        Escort {
            sites,
            contains: policy.guard,
            time,
            limits: (Arc::default(), limits),
            marks: false,
            aim: Aim::Nothing,
            reached: false,
            position: None,
            shares: Vec::new(),
            helper: None,
            fired_on_helper: None,
        }
    }

    fn guarded<'a>(&self, batch: &Batch<'a>, index: usize) -> Guarded<'a> {
        let (build, (shape, params)) = (batch.build, &batch.launches[index]);
        let mut role =
            Role { mirrors: batch.mirrors, prologue: build.prologue.as_ref(), ..Role::default() };
        let limits = match batch.role {
            protect::Role::Voter { steps } => {
                role.halts = if self.contains { HALT_SLOTS[VOTER_SLOT] } else { 0 };
                Limits::after(steps, false)
            }
            protect::Role::Replicas { launch, .. } => {
                role.standing = role.prologue.map_or(ReplicaRole::Unreplicated, |_| ReplicaRole::Replica);
                if self.contains {
                    let mirrors = if build.shares_inputs { batch.mirrors } else { 1 };
                    role = Role {
                        standing: ReplicaRole::Contained,
                        mirrors,
                        halts: HALT_SLOTS[0],
                        time: self.time,
                        ..role
                    };
                }
                self.limits.0.get(launch as usize).copied().unwrap_or(self.limits.1)
            }
        };
        Guarded {
            kernel: PROTECTED | build.id,
            prepared: &build.body,
            sites: self.sites,
            shape: *shape,
            params,
            extent: batch.extent.clone(),
            stack_limit: batch.stack_limit.unwrap_or(DEFAULT_STACK_LIMIT),
            limits,
            role,
        }
    }

    /// Moves on to a batch, and gives its launch and vote. A retry is neither hit nor counted.
    fn advance(&mut self, role: protect::Role) -> Option<(u64, Option<u32>)> {
        match role {
            protect::Role::Replicas { again: true, .. } => None,
            protect::Role::Replicas { launch, .. } => {
                Some((self.position.insert((launch, 0)).0, None))
            }
            protect::Role::Voter { .. } => {
                let (launch, votes) = self.position.as_mut()?;
                *votes += 1;
                Some((*launch, Some(*votes - 1)))
            }
        }
    }

    /// The fault, if it is in this batch, with its block numbered through all replicas.
    fn fault_in(&self, at: (u64, Option<u32>), batch: &Batch) -> Option<Fault> {
        let Aim::Inject(fault) = self.aim else { return None };
        let Place::Thread { block, .. } = fault.place else { return None };
        let here = match fault.unit {
            Unit::Vote(vote) => at == (fault.launch, Some(vote)),
            Unit::Replica(_) => at == (fault.launch, None) && block < batch.blocks,
            Unit::All => false,
        };
        here.then(|| fault.through_replicas(batch.blocks).0)
    }

    fn add_share(
        &mut self,
        (launch, vote): (u64, Option<u32>),
        batch: &Batch,
        (sites, fuel): (u64, u64),
    ) {
        match self.shares.last_mut().filter(|last| (last.launch, last.vote) == (launch, vote)) {
            Some(last) => (last.sites, last.fuel) = (last.sites + sites, last.fuel.max(fuel)),
            None => self.shares.push(Share {
                launch,
                vote,
                blocks: batch.blocks,
                threads: batch.threads,
                sites,
                fuel,
            }),
        }
    }
}

/// An escort, with the guard of the program's device.
pub struct Escorted<'a> {
    pub escort: &'a mut Escort,
    pub guard: &'a mut Guard,
    /// It hears of all that happens to the mirrors.
    pub follower: Option<&'a mut Follower>,
}

impl Escorted<'_> {
    fn mark(&self, device: &dyn Device, address: u64, len: u64) -> Result<()> {
        if self.escort.marks { Guard::mark(device, address, len) } else { Ok(()) }
    }

    /// The device that a batch runs on, and its guard.
    fn place<'d>(
        &mut self,
        device: &'d dyn Device,
        batch: &Batch<'d>,
    ) -> Result<(&'d dyn Device, &mut Guard)> {
        let Some(helper) = batch.helper else {
            self.guard.cover(device, &batch.extent, batch.mirrors)?;
            return Ok((device, self.guard));
        };
        let guard = match &mut self.escort.helper {
            Some(guard) => guard,
            none => none.insert(Guard::new(helper, false)?),
        };
        guard.cover(helper, &batch.extent, batch.mirrors)?;
        Ok((helper, guard))
    }
}

/// Adds to words of the program's device those that aren't zero on the helper.
fn carry(helper: &dyn Device, device: &dyn Device, Range { start, end }: Range<u64>) -> Result<()> {
    let [mut found, mut kept] = [(); 2].map(|()| vec![[0u8; 8]; ((end - start) / 8) as usize]);
    helper.read(start, found.as_flattened_mut())?;
    device.read(start, kept.as_flattened_mut())?;
    kept.iter_mut()
        .zip(found)
        .filter(|(kept, _)| **kept == [0; 8])
        .for_each(|(kept, found)| *kept = found);
    device.write(start, kept.as_flattened())
}

impl Launcher for Escorted<'_> {
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        let launch = self.escort.guarded(batch, 0);
        let (device, guard) = self.place(device, batch)?;
        let (kernel, shape, _) = guard.prepare(device, &launch, Strike::Rehearsal)?;
        device.resources(kernel, &shape).map(drop)
    }

    fn run(&mut self, main: &dyn Device, batch: &Batch) -> Result<()> {
        let at = self.escort.advance(batch.role);
        let fault = at.and_then(|at| self.escort.fault_in(at, batch));
        let (strike, counted) = match (&self.escort.aim, &fault) {
            (_, Some(fault)) => (Strike::Inject(fault), 0),
            (Aim::Tally, _) if at.is_some() => (Strike::Tally { types: false }, 0),
            (Aim::Count { launch, vote, blocks, threads }, _) if at == Some((*launch, *vote)) => {
                (Strike::Count(blocks.clone()), 8 * (blocks.end - blocks.start) * threads)
            }
            _ => (Strike::Nothing, 0),
        };
        let tallies = matches!(strike, Strike::Tally { .. });
        self.escort.reached |= fault.is_some() || counted > 0;
        let launches: Vec<_> =
            (0..batch.launches.len()).map(|own| self.escort.guarded(batch, own)).collect();
        let replicas = matches!(batch.role, protect::Role::Replicas { .. });
        if let Some(follower) = self.follower.as_deref_mut().filter(|_| replicas) {
            if batch.helper.is_some() {
                follower.give_up();
            } else if follower.takes(&launches) {
                self.guard.cover(main, &batch.extent, batch.mirrors)?;
                return launches
                    .iter()
                    .try_for_each(|own| follower.launch(main, self.guard, own, batch.blocks));
            }
        }
        let (device, guard) = self.place(main, batch)?;
        if batch.helper.is_some() {
            guard.clear(device).and_then(|()| guard.clear_counts(device, counted))?;
        } else if tallies {
            Guard::clear_tallies(device)?;
        }
        let launches = launches.iter().map(|launch| guard.prepare(device, launch, strike.clone()));
        device.launch_together(&launches.collect::<Result<Vec<_>>>()?)?;
        if batch.helper.is_some() {
            let control = Guard::report(device)?;
            let fired = fault.and_then(|fault| guard.fired(&control, &fault));
            self.escort.fired_on_helper = self.escort.fired_on_helper.take().or(fired);
            for range in [CONTROL..CONTROL + 16, SLOTS, COUNTS..COUNTS + counted] {
                carry(device, main, range)?;
            }
        }
        if let Some(at) = at.filter(|_| tallies) {
            self.escort.add_share(at, batch, Guard::tally(device)?);
            Guard::clear_tallies(device)?;
        }
        Ok(())
    }

    fn stopped(&mut self, device: &dyn Device) -> Result<Stopped> {
        let mut slots = [[[0u8; 8]; 2]; HALT_SLOTS.len()];
        if self.escort.contains {
            device.read(SLOTS.start, slots.as_flattened_mut().as_flattened_mut())?;
        }
        let reasons = slots.map(|slot| {
            let [halt, line] = slot.map(u64::from_le_bytes);
            let place = if line == 0 { String::new() } else { format!(" at PTX line {line}") };
            Halt::from_code(halt).map(|halt| format!("{halt}{place}"))
        });
        if reasons.iter().any(Option::is_some) {
            device.fill(SLOTS.start, SLOTS.end - SLOTS.start, 0)?;
        }
        let [first, second, third, voter] = reasons;
        Ok(Stopped { replicas: [first, second, third], voter: voter.is_some() })
    }

    fn is_guarded(&self) -> bool {
        true
    }

    fn wrote(&mut self, device: &dyn Device, address: u64, len: u64) -> Result<()> {
        self.follower.iter_mut().for_each(|own| own.wrote(address, len));
        self.mark(device, address, len)
    }

    fn copied(&mut self, device: &dyn Device, to: u64, from: u64, len: u64) -> Result<()> {
        self.follower.iter_mut().for_each(|own| own.copied(to, from, len));
        self.mark(device, to, len)
    }

    fn looks(&mut self, range: &Range<u64>) {
        let differs =
            |own: &mut Rider| (!own.delta.within(range).is_empty()).then_some(Fate::Unsure);
        self.follower.iter_mut().for_each(|own| own.dismiss(differs));
    }

    fn votes(&mut self, ballot: &Ballot) {
        self.follower.iter_mut().for_each(|own| own.votes(ballot));
    }
}

/// The launcher for a run with no injected fault.
pub fn launcher(policy: &Policy) -> Box<dyn Launcher + Send> {
    match policy.guard {
        true => Box::new(Containment { escort: Escort::new(policy, None), guard: None }),
        false => Box::new(protect::Plain::default()),
    }
}

struct Containment {
    escort: Escort,
    guard: Option<Guard>,
}

impl Containment {
    fn escorted(&mut self, device: &dyn Device) -> Result<Escorted<'_>> {
        let guard = match &mut self.guard {
            Some(guard) => guard,
            none => none.insert(Guard::new(device, false)?),
        };
        Ok(Escorted { escort: &mut self.escort, guard, follower: None })
    }
}

impl Launcher for Containment {
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        self.escorted(device)?.compile(device, batch)
    }

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        self.escorted(device)?.run(device, batch)
    }

    fn stopped(&mut self, device: &dyn Device) -> Result<Stopped> {
        self.escorted(device)?.stopped(device)
    }

    fn is_guarded(&self) -> bool {
        true
    }
}
