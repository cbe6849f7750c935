//! Does operations on the device, and shows them to the supervisor.

use crate::variables::NativeVariables;
use crate::view::View;
use crate::{HostAccess, Platform, Result, State, Stop, Supervisor};
use std::sync::Arc;
use warpguard_device::Device;
use warpguard_recording::{Memory, Op};

pub struct Journal {
    pub platform: Arc<dyn Platform>,
    pub memory: Memory,
    pub view: View,
    pub variables: NativeVariables,
    /// Buffers that kernels can now reach, and of which the supervisor has not yet been told.
    pub exposed: Vec<u64>,
    /// Whether a launch may still be running.
    pub busy: bool,
    supervisor: Option<Box<dyn Supervisor>>,
}

impl Journal {
    pub fn new(
        platform: Arc<dyn Platform>,
        supervisor: Option<Box<dyn Supervisor>>,
    ) -> Result<Journal> {
        let mut memory = Memory::live(platform.device())?;
        if supervisor.as_deref().is_some_and(Supervisor::wants_distant_memory) {
            memory.start_distant();
        }
        if supervisor.as_deref().is_some_and(Supervisor::takes_native_state) {
            memory.end_host_memory_distant();
        }
        let access = supervisor.as_deref().map_or(HostAccess::Unwatched, Supervisor::host_access);
        let view = View::new(platform.clone(), access);
        let (variables, exposed, busy) = Default::default();
        Ok(Journal { platform, memory, view, variables, exposed, busy, supervisor })
    }

    /// The real device, which the supervisor sees through the [`View`].
    pub fn device(&self) -> &dyn Device {
        self.platform.device()
    }

    pub fn is_supervised(&self) -> bool {
        self.supervisor.is_some()
    }

    /// Calls the supervisor, after telling it of newly exposed buffers. With no supervisor, the
    /// result is the default.
    pub fn with_supervisor<T: Default>(
        &mut self,
        call: impl FnOnce(&mut dyn Supervisor, State) -> std::result::Result<T, Stop>,
    ) -> Result<T> {
        let exposed = std::mem::take(&mut self.exposed);
        let Some(supervisor) = &mut self.supervisor else { return Ok(T::default()) };
        let (view, variables) = (&self.view, &self.variables);
        let state = State { device: view, memory: &self.memory, view, variables };
        for address in exposed {
            supervisor.observe(state, &Op::Expose { address })?;
        }
        Ok(call(supervisor.as_mut(), state)?)
    }

    /// Tells the supervisor that memory is about to change.
    pub fn before(&mut self) -> Result<()> {
        self.with_supervisor(|supervisor, state| supervisor.before(state))
    }

    /// Logs an operation that has been done.
    pub fn observe(&mut self, op: &Op<&[u8]>) -> Result<()> {
        self.with_supervisor(|supervisor, state| supervisor.observe(state, op))
    }

    /// Does an operation that changes memory, and logs it.
    pub fn apply(&mut self, op: &Op<&[u8]>) -> Result<()> {
        self.before()?;
        self.with_supervisor(|supervisor, state| supervisor.before_change(state, op))?;
        // An allocation bypasses the view. A new host buffer is hidden from the supervisor, or is
        // zeroed for it when it is shared.
        let is_allocation = matches!(op, Op::Alloc { .. });
        self.memory.apply(if is_allocation { self.platform.device() } else { &self.view }, op)?;
        self.observe(op)
    }

    /// Reads device memory for the program, and logs the read.
    pub fn read(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        self.view.require_no_missed_buffer()?;
        match self.supervisor {
            Some(_) => {
                self.with_supervisor(|supervisor, state| supervisor.read(state, address, data))?
            }
            None => self.device().read(address, data)?,
        }
        self.log_read(address, data)
    }

    /// Waits for launches that a supervisor has left running.
    pub fn drain(&mut self) -> Result<()> {
        if std::mem::take(&mut self.busy) { Ok(self.device().synchronize()?) } else { Ok(()) }
    }

    /// Logs that the host has seen `data` at `address`.
    pub fn log_read(&mut self, address: u64, data: &[u8]) -> Result<()> {
        let len = data.len() as u64;
        self.observe(&Op::Read { address, len, data: Some(data), dtype: None, name: None })
    }
}
