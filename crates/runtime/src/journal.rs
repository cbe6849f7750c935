//! Does operations on the device, and shows them to the supervisor.

use crate::{Platform, Result, State, Stop, Supervisor};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::PAGE;
use warpguard_device::pages::{self, Reconcile};
use warpguard_device::{
    self as device, Backing, Device, DeviceInfo, KernelId, LaunchShape, Relay, Resources,
};
use warpguard_ptx::Module;
use warpguard_recording::{Memory, Op};

pub struct Journal {
    pub platform: Arc<dyn Platform>,
    pub memory: Memory,
    /// Start and end of the pages that the host uses without a trace: to the log they hold zeros.
    pub hidden: BTreeMap<u64, u64>,
    /// Buffers that kernels can now reach, of which the supervisor is yet to hear.
    pub exposed: Vec<u64>,
    /// A launch may still be running.
    pub busy: bool,
    supervisor: Option<Box<dyn Supervisor>>,
}

impl Journal {
    pub fn new(
        platform: Arc<dyn Platform>,
        supervisor: Option<Box<dyn Supervisor>>,
    ) -> Result<Journal> {
        let memory = Memory::live(platform.device())?;
        Ok(Journal {
            platform,
            memory,
            hidden: BTreeMap::new(),
            exposed: Vec::new(),
            busy: false,
            supervisor,
        })
    }

    pub fn device(&self) -> &dyn Device {
        self.platform.device()
    }

    /// Calls the supervisor; gives the default if there is none.
    pub fn ask<T: Default>(
        &mut self,
        call: impl FnOnce(&mut dyn Supervisor, State) -> std::result::Result<T, Stop>,
    ) -> Result<T> {
        let exposed = std::mem::take(&mut self.exposed);
        let Some(supervisor) = &mut self.supervisor else { return Ok(T::default()) };
        let device = Logged { device: self.platform.device(), hidden: &self.hidden };
        let state = State { device: &device, memory: &self.memory };
        for address in exposed {
            supervisor.observe(state, &Op::Expose { address })?;
        }
        Ok(call(supervisor.as_mut(), state)?)
    }

    pub fn before(&mut self) -> Result<()> {
        self.ask(|supervisor, state| supervisor.before(state))
    }

    pub fn observe(&mut self, op: &Op<&[u8]>) -> Result<()> {
        self.ask(|supervisor, state| supervisor.observe(state, op))
    }

    /// Does an operation that changes memory.
    pub fn apply(&mut self, op: &Op<&[u8]>) -> Result<()> {
        self.before()?;
        self.ask(|supervisor, state| supervisor.before_change(state, op))?;
        self.memory.apply(self.platform.device(), op)?;
        self.observe(op)
    }

    /// Reads for the program, and logs that.
    pub fn read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        match self.supervisor {
            Some(_) => self.ask(|supervisor, state| supervisor.read(state, address, data))?,
            None => self.device().read(address, data)?,
        }
        self.saw(address, data)
    }

    /// Waits for launches that a supervisor has left running.
    pub fn drain(&mut self) -> Result<()> {
        if std::mem::take(&mut self.busy) { Ok(self.device().synchronize()?) } else { Ok(()) }
    }

    /// Logs that the host has seen `data` at `address`.
    pub fn saw(&mut self, address: u64, data: &[u8]) -> Result<()> {
        let len = data.len() as u64;
        self.observe(&Op::Read { address, len, data: Some(data), dtype: None, name: None })
    }
}

/// The device, with zeros in the hidden pages, as a replay of the log has. It has the trait's own
/// timer, linking and overlapped copies, which no supervisor uses.
struct Logged<'a> {
    device: &'a dyn Device,
    hidden: &'a BTreeMap<u64, u64>,
}

impl Device for Logged<'_> {
    fn hash_pages(&self, address: u64, len: u64) -> device::Result<Vec<u64>> {
        let mut hashes = self.device.hash_pages(address, len)?;
        if address.is_multiple_of(PAGE) && !self.hidden.is_empty() {
            let zeros = pages::hash(&[0; PAGE as usize]);
            let index = |at: u64| (at.saturating_sub(address).min(len) / PAGE) as usize;
            for (&start, &end) in self.hidden {
                hashes[index(start)..index(end)].fill(zeros);
            }
        }
        Ok(hashes)
    }

    fn read(&self, address: u64, data: &mut [u8]) -> device::Result<()> {
        self.device.read(address, data)?;
        let len = data.len() as u64;
        let index = |at: u64| at.saturating_sub(address).min(len) as usize;
        self.hidden.iter().for_each(|(&start, &end)| data[index(start)..index(end)].fill(0));
        Ok(())
    }

    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }
    fn map(&self, range: Range<u64>, backing: Backing) -> device::Result<()> {
        self.device.map(range, backing)
    }
    fn write(&self, address: u64, data: &[u8]) -> device::Result<()> {
        self.device.write(address, data)
    }
    fn fill(&self, address: u64, len: u64, pattern: u32) -> device::Result<()> {
        self.device.fill(address, len, pattern)
    }
    fn copy(&self, to: u64, from: u64, len: u64) -> device::Result<()> {
        self.device.copy(to, from, len)
    }
    fn compile(&self, module: &Module, kernel: &str) -> device::Result<KernelId> {
        self.device.compile(module, kernel)
    }
    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> device::Result<()> {
        self.device.launch(kernel, shape, params)
    }
    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> device::Result<()> {
        self.device.launch_together(launches)
    }
    fn relay(&self, lanes: usize, next: &mut Relay) -> device::Result<()> {
        self.device.relay(lanes, next)
    }
    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> device::Result<Resources> {
        self.device.resources(kernel, shape)
    }
    fn synchronize(&self) -> device::Result<()> {
        self.device.synchronize()
    }
    fn reserve_stack(&self, bytes: u32) -> device::Result<()> {
        self.device.reserve_stack(bytes)
    }
    fn reconcile(&self, range: Range<u64>, action: Reconcile) -> device::Result<()> {
        self.device.reconcile(range, action)
    }
    fn reorder(&self, seed: u64) {
        self.device.reorder(seed);
    }
}
