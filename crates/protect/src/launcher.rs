//! The way from a protector to the device.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use warpguard_device::{Device, KernelId, LaunchShape, Result};
use warpguard_passes::replicate::Prologue;
use warpguard_passes::Prepared;

/// A kernel that a protector has made: a replica, the voter, or one that checks its ranges.
pub struct Build {
    /// Tells the builds of one protector apart.
    pub id: u32,
    pub name: String,
    pub body: Prepared,
    /// Only a replica has one.
    pub prologue: Option<Prologue>,
    /// It reads its inputs from the arena, whichever replica it is.
    pub shares_inputs: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Some replicas of the program's launch with this number. On a retry, they run `again`.
    Replicas { launch: u64, again: bool },
    /// A comparison in which a thread runs about this many instructions.
    Voter { steps: u64 },
}

/// Launches of one build that may run at the same time.
pub struct Batch<'a> {
    pub build: &'a Build,
    pub role: Role,
    pub launches: &'a [(LaunchShape, Vec<u8>)],
    /// The blocks of one replica and the threads of each, as fault IDs count them.
    pub blocks: u64,
    pub threads: u64,
    /// The CPU device, if they run there and not on the program's own.
    pub helper: Option<&'a dyn Device>,
    /// The addresses of the arena that each of so many mirrors has.
    pub extent: Range<u64>,
    pub mirrors: u32,
    pub stack_limit: Option<u32>,
}

/// Why kernels were stopped without harm to the others.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stopped {
    pub replicas: [Option<String>; 3],
    pub voter: bool,
}

pub trait Launcher {
    /// Compiles what `run` would, so that this doesn't count toward a deadline.
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()>;

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()>;

    /// Since the last call.
    fn stopped(&mut self, _device: &dyn Device) -> Result<Stopped> {
        Ok(Stopped::default())
    }

    /// Whether kernels may only run where all of each mirror is mapped.
    fn is_guarded(&self) -> bool {
        false
    }

    /// The protector itself has written to a mirror.
    fn wrote(&mut self, _device: &dyn Device, _address: u64, _len: u64) -> Result<()> {
        Ok(())
    }

    fn copied(&mut self, device: &dyn Device, to: u64, _from: u64, len: u64) -> Result<()> {
        self.wrote(device, to, len)
    }

    /// Comes before the protector reads what a kernel has reported there.
    fn looks(&mut self, _range: &Range<u64>) {}

    /// Comes before each vote.
    fn votes(&mut self, _ballot: &Ballot) {}
}

/// What a vote is about.
pub struct Ballot<'a> {
    /// In the arena's addresses.
    pub ranges: &'a [Range<u64>],
    pub mirrors: &'a [u32],
    /// No difference is tolerated.
    pub exact: bool,
    /// All that is put right after a mismatch.
    pub scope: &'a [Range<u64>],
}

/// Launches kernels as they are.
#[derive(Default)]
pub struct Plain {
    /// By the build, and whether it is on the helper.
    kernels: BTreeMap<(u32, bool), KernelId>,
}

impl Plain {
    pub(crate) fn kernel(
        &mut self,
        device: &dyn Device,
        build: &Build,
        on_helper: bool,
    ) -> Result<KernelId> {
        Ok(match self.kernels.entry((build.id, on_helper)) {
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

impl Launcher for Plain {
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        let device = batch.helper.unwrap_or(device);
        let kernel = self.kernel(device, batch.build, batch.helper.is_some())?;
        // A shape may need a build with fewer registers.
        let mut shapes = batch.launches.iter().map(|(shape, _)| batch.build.fit(*shape));
        shapes.try_for_each(|shape| device.resources(kernel, &shape).map(drop))
    }

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        let device = batch.helper.unwrap_or(device);
        let kernel = self.kernel(device, batch.build, batch.helper.is_some())?;
        if let [(shape, params)] = batch.launches {
            return device.launch(kernel, &batch.build.fit(*shape), params);
        }
        let launches = batch.launches.iter();
        let launches =
            launches.map(|(shape, params)| (kernel, batch.build.fit(*shape), params.clone()));
        device.launch_together(&launches.collect::<Vec<_>>())
    }
}

/// The device that the program uses, and the way in which kernels get there.
pub struct On<'a> {
    pub device: &'a dyn Device,
    pub launcher: &'a mut dyn Launcher,
}

impl On<'_> {
    pub(crate) fn write(&mut self, address: u64, data: &[u8]) -> Result<()> {
        self.device.write(address, data)?;
        self.launcher.wrote(self.device, address, data.len() as u64)
    }

    pub(crate) fn fill(&mut self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.device.fill(address, len, pattern)?;
        self.launcher.wrote(self.device, address, len)
    }

    pub(crate) fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        self.device.copy(to, from, len)?;
        self.launcher.copied(self.device, to, from, len)
    }

    pub(crate) fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let mut bytes = [[0; 8]; N];
        self.device.read(address, bytes.as_flattened_mut())?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    pub(crate) fn bytes(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.device.read(range.start, &mut bytes)?;
        Ok(bytes)
    }
}
