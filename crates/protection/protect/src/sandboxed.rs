//! Launches a protector's kernels in the sandbox, as `--guard` asks.
//!
//! The sandbox *halts* a thread that makes a bad access or runs too long. A replica is *contained*
//! if its halt doesn't stop the others, so that it can be outvoted or run again.

use crate::{Batch, BatchRole, Launcher, PlainLauncher, Policy, Stopped};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::CONTROL;
use warpguard_device::{Device, Result};
use warpguard_passes::sandbox::{HALT_SLOTS, Halt, ReplicaRole};
use warpguard_runtime::{Launch, Ptx};
use warpguard_sandbox::{Limits, Role, Sandbox, SandboxedLaunch};

/// Keeps the IDs of a protector's builds apart from those of the program's own kernels.
const PROTECTED: u32 = 1 << 31;
/// Each replica has a slot for the reason of its halt, and the voter has the last.
const VOTER_SLOT: usize = 3;
const SLOTS: Range<u64> = CONTROL + HALT_SLOTS[0]..CONTROL + HALT_SLOTS[VOTER_SLOT] + 16;

/// The launcher for a run without injected faults.
pub fn launcher(policy: &Policy) -> Box<dyn Launcher + Send> {
    match policy.guard {
        true => Box::new(SandboxedLauncher {
            containment: Containment::new(policy),
            sandboxes: [None, None],
        }),
        false => Box::new(PlainLauncher::default()),
    }
}

/// How a policy's kernels run in the sandbox.
pub struct Containment {
    /// A replica that halts leaves the others running. Without this, a halt is a crash of the program.
    contains: bool,
    /// The nanoseconds that a replica may run.
    time: Option<u64>,
    /// The limits of the replicas of each launch, by its number, and those of any later launch.
    pub limits: (Arc<[Limits]>, Limits),
}

impl Containment {
    pub fn new(policy: &Policy) -> Containment {
        // A hung replica may use up half of the time. The rest is for the others, and for a retry.
        let deadline = policy.deadline.filter(|_| policy.guard);
        let time = deadline.map(|deadline| deadline.as_nanos() as u64 / 2);
        let mut limits = Limits::fault_free(policy.max_steps);
        limits.patience = limits.patience.min(time.map_or(u64::MAX, |time| time / 1000));
        Containment { contains: policy.guard, time, limits: (Arc::default(), limits) }
    }

    /// The batch's launches, each with its role and limits in the sandbox.
    pub fn launches<'a>(&self, batch: &Batch<'a>) -> impl Iterator<Item = SandboxedLaunch<'a>> {
        let (role, limits) = self.role_and_limits(batch);
        let code = Ptx::new(PROTECTED | batch.build.id, &batch.build.body);
        batch.launches.iter().map(move |(shape, params)| {
            let launch =
                Launch { stack_limit: batch.stack_limit, ..Launch::new(code, *shape, params) };
            SandboxedLaunch { role, ..SandboxedLaunch::new(launch, batch.extent.clone(), limits) }
        })
    }

    fn role_and_limits<'a>(&self, batch: &Batch<'a>) -> (Role<'a>, Limits) {
        let role = Role {
            mirrors: batch.mirrors,
            prologue: batch.build.prologue.as_ref(),
            ..Role::default()
        };
        match batch.role {
            BatchRole::Voter { steps } => {
                let halts = if self.contains { HALT_SLOTS[VOTER_SLOT] } else { 0 };
                (Role { halts, ..role }, Limits::after(steps, false))
            }
            BatchRole::Replicas { launch, .. } => {
                let role = match role.prologue {
                    _ if self.contains => Role {
                        replica: ReplicaRole::Contained,
                        mirrors: if batch.build.shares_inputs { batch.mirrors } else { 1 },
                        halts: HALT_SLOTS[0],
                        time: self.time,
                        ..role
                    },
                    Some(_) => Role { replica: ReplicaRole::Replica, ..role },
                    None => role,
                };
                (role, self.limits.0.get(launch as usize).copied().unwrap_or(self.limits.1))
            }
        }
    }

    /// As [`Launcher::stopped`].
    pub fn stopped(&self, device: &dyn Device) -> Result<Stopped> {
        let mut slots = [[[0u8; 8]; 2]; HALT_SLOTS.len()];
        if self.contains {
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

    /// Brings the halts of replicas on the CPU device to the program's device, where they are looked for.
    pub fn merge_halts(cpu: &dyn Device, main: &dyn Device) -> Result<()> {
        [CONTROL..CONTROL + 16, SLOTS]
            .into_iter()
            .try_for_each(|range| Sandbox::merge_reports(cpu, main, range))
    }
}

struct SandboxedLauncher {
    containment: Containment,
    /// Of the program's device and of the CPU device beside it. Each is made at its first launch.
    sandboxes: [Option<Sandbox>; 2],
}

/// The sandbox of the device that a batch runs on.
fn sandbox_of<'s>(
    sandboxes: &'s mut [Option<Sandbox>; 2],
    main: &dyn Device,
    batch: &Batch,
) -> Result<&'s mut Sandbox> {
    // Halts are always read on the program's device, so that needs its control memory in any case.
    for (slot, device) in sandboxes.iter_mut().zip([Some(main), batch.cpu]) {
        if let (None, Some(device)) = (&slot, device) {
            *slot = Some(Sandbox::new(device, false)?);
        }
    }
    let sandbox =
        sandboxes[usize::from(batch.cpu.is_some())].as_mut().expect("it has just been made");
    sandbox.cover(batch.cpu.unwrap_or(main), &batch.extent, batch.mirrors)?;
    Ok(sandbox)
}

impl Launcher for SandboxedLauncher {
    fn compile(&mut self, main: &dyn Device, batch: &Batch) -> Result<()> {
        let (device, sandbox) =
            (batch.cpu.unwrap_or(main), sandbox_of(&mut self.sandboxes, main, batch)?);
        self.containment.launches(batch).take(1).try_for_each(|launch| {
            let (kernel, shape, _) = sandbox.prepare(device, &launch)?;
            device.resources(kernel, &shape).map(drop)
        })
    }

    fn run(&mut self, main: &dyn Device, batch: &Batch) -> Result<()> {
        let (device, sandbox) =
            (batch.cpu.unwrap_or(main), sandbox_of(&mut self.sandboxes, main, batch)?);
        batch.cpu.map_or(Ok(()), Sandbox::clear)?;
        let pending =
            self.containment.launches(batch).map(|launch| sandbox.prepare(device, &launch));
        device.launch_together(&pending.collect::<Result<Vec<_>>>()?)?;
        batch.cpu.map_or(Ok(()), |cpu| Containment::merge_halts(cpu, main))
    }

    fn stopped(&mut self, device: &dyn Device) -> Result<Stopped> {
        match self.sandboxes[0] {
            Some(_) => self.containment.stopped(device),
            None => Ok(Stopped::default()),
        }
    }

    fn is_sandboxed(&self) -> bool {
        true
    }
}
