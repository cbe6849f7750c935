//! The [`Launcher`] trait, through which a protector starts all its kernels, and its plain
//! implementation.
//!
//! Other launchers add the sandbox or a fault, so a campaign tests the very code that protects real
//! runs. A launcher is given a [`Batch`]: launches of one [`Build`], which is a kernel as
//! protection has rewritten it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use warpguard_device::{Device, KernelId, LaunchShape, Result};
use warpguard_passes::Prepared;
use warpguard_passes::replicate::Prologue;

/// A kernel that a protector has made: a replica, the voter, or one that checks its ranges.
pub struct Build {
    /// Tells the builds of one protector apart.
    pub id: u32,
    pub name: String,
    pub body: Prepared,
    /// The code that maps a block of the launch to a replica and a block of the program. Only a replica has it.
    pub prologue: Option<Prologue>,
    /// It reads its inputs from the arena, whichever replica it is.
    pub shares_inputs: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BatchRole {
    /// Some replicas of the program's launch with this number.
    Replicas { launch: u64, is_retry: bool },
    /// A comparison in which a thread runs about this many instructions.
    Voter { steps: u64 },
}

/// Launches of one build that may run at the same time.
pub struct Batch<'a> {
    pub build: &'a Build,
    pub role: BatchRole,
    pub launches: &'a [(LaunchShape, Vec<u8>)],
    /// The blocks of one replica and the threads of each, as fault IDs count them.
    pub blocks: u64,
    pub threads: u64,
    /// The CPU device, if they run there and not on the program's own.
    pub cpu: Option<&'a dyn Device>,
    /// The range of the arena that the program uses, and the number of mirrors that have it.
    pub extent: Range<u64>,
    pub mirrors: u32,
    pub stack_limit: u32,
}

/// The kernels that the sandbox has stopped while the others went on: the reason for each replica,
/// and whether the voter was stopped.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stopped {
    pub replicas: [Option<String>; 3],
    pub voter: bool,
}

/// Starts a protector's kernels. It is also told of the protector's own writes and reads, which
/// block replay has to follow.
pub trait Launcher {
    /// Compiles what `run` would, so that this doesn't count toward a deadline.
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()>;

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()>;

    /// The kernels that were stopped since the last call.
    fn stopped(&mut self, _device: &dyn Device) -> Result<Stopped> {
        Ok(Stopped::default())
    }

    /// Whether kernels may only run where all of each mirror is mapped.
    fn is_sandboxed(&self) -> bool {
        false
    }

    /// The protector itself has written to a mirror.
    fn wrote(&mut self, _device: &dyn Device, _address: u64, _len: u64) -> Result<()> {
        Ok(())
    }

    /// The protector itself has copied memory.
    fn copied(&mut self, device: &dyn Device, to: u64, _from: u64, len: u64) -> Result<()> {
        self.wrote(device, to, len)
    }

    /// Comes before the protector reads what a kernel has reported there.
    fn before_report_read(&mut self, _range: &Range<u64>) {}

    /// Comes before each vote.
    fn before_vote(&mut self, _request: &VoteRequest) {}
}

/// What a vote is about.
pub struct VoteRequest<'a> {
    /// In the arena's addresses.
    pub ranges: &'a [Range<u64>],
    pub mirrors: &'a [u32],
    /// No difference is tolerated.
    pub exact: bool,
    /// All the memory that is corrected after a mismatch.
    pub scope: &'a [Range<u64>],
}

/// Launches kernels as they are.
#[derive(Default)]
pub struct PlainLauncher {
    /// By the build, and whether it is on the CPU device.
    kernels: BTreeMap<(u32, bool), KernelId>,
}

impl PlainLauncher {
    pub(crate) fn kernel(
        &mut self,
        device: &dyn Device,
        build: &Build,
        on_cpu: bool,
    ) -> Result<KernelId> {
        Ok(match self.kernels.entry((build.id, on_cpu)) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => {
                let module = match &build.prologue {
                    Some(prologue) => prologue.attach(&build.body).to_ptx(),
                    None => build.body.to_ptx(),
                };
                *entry.insert(device.compile(&module, &build.name)?)
            }
        })
    }
}

impl Build {
    /// The shape of a launch, with what the prologue needs.
    pub fn fit(&self, shape: LaunchShape) -> LaunchShape {
        self.prologue.as_ref().map_or(shape, |prologue| prologue.fit(shape))
    }
}

impl Launcher for PlainLauncher {
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        let device = batch.cpu.unwrap_or(device);
        let kernel = self.kernel(device, batch.build, batch.cpu.is_some())?;
        // A shape may need a build with fewer registers.
        let mut shapes = batch.launches.iter().map(|(shape, _)| batch.build.fit(*shape));
        shapes.try_for_each(|shape| device.resources(kernel, &shape).map(drop))
    }

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        let device = batch.cpu.unwrap_or(device);
        let kernel = self.kernel(device, batch.build, batch.cpu.is_some())?;
        if let [(shape, params)] = batch.launches {
            return device.launch(kernel, &batch.build.fit(*shape), params);
        }
        let launches = batch.launches.iter();
        let launches =
            launches.map(|(shape, params)| (kernel, batch.build.fit(*shape), params.clone()));
        device.launch_together(&launches.collect::<Vec<_>>())
    }
}
