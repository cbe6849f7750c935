//! The runtime's state, and its allocations.

use crate::host_memory::HostMemory;
use crate::journal::Journal;
use crate::modules::Modules;
use crate::reach::Signs;
use crate::{Error, Mapping, Result, Supervisor};
use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use warpguard_device::layout::{BASE, END, ORIGIN, PAGE};
use warpguard_device::{self as device, Backing, Device, KernelId, LaunchShape};
use warpguard_recording::Op;

/// A device whose host-backed memory lies in this process, and what else the runtime needs to know.
pub trait Platform: Send + Sync {
    fn device(&self) -> &dyn Device;

    /// Launches, waits, and gives the time on the device in nanoseconds.
    fn timed_launch(
        &self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> device::Result<u64> {
        let start = std::time::Instant::now();
        self.device().launch(kernel, shape, params)?;
        self.device().synchronize()?;
        Ok(start.elapsed().as_nanos() as u64)
    }

    /// Whether a kernel can reach memory at this address, which lies outside the layout.
    fn is_foreign(&self, _address: u64) -> bool {
        false
    }

    /// Whether this is ordinary memory of the process, on a device whose kernels can reach that.
    fn is_pageable(&self, _address: u64) -> bool {
        false
    }

    /// Whether the process has memory at all these addresses.
    fn is_mapped(&self, _range: Range<u64>) -> bool {
        true
    }

    /// The most host memory that the program may pin or manage, in bytes.
    fn host_limit(&self) -> u64 {
        u64::MAX
    }

    /// Told of each launch that has run, with the reason if it isn't covered.
    fn launched(&self, _name: &str, _uncovered: Option<&str>) {}
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Pinned,
    Managed,
    /// The program's own host memory, which it has registered.
    Registered,
}

/// The allocation that holds an address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pointer {
    pub kind: Kind,
    pub start: u64,
    pub len: u64,
}

/// Each call is done when it returns, as far as any later call can tell.
pub struct Runtime {
    pub(crate) journal: Journal,
    pub(crate) host: HostMemory,
    pub(crate) modules: Modules,
    pub(crate) signs: Signs,
    /// A kernel that calls `malloc` has run. The device's heap lies outside the arena.
    pub(crate) uses_heap: bool,
    /// The bytes of each thread's call stack.
    pub(crate) stack_limit: u32,
    /// The allocations that are the program's to free, which those of variables are not, and
    /// whether each ends with the context.
    owned: HashMap<u64, bool>,
    /// The number of the latest allocation or registration at each address, and how many there were.
    serials: HashMap<u64, u64>,
    issued: u64,
    /// Bytes allocated above and below the origin.
    used: [u64; 2],
    /// Where each mapping of host memory starts.
    seams: BTreeSet<u64>,
}

impl Runtime {
    pub fn new(
        platform: Arc<dyn Platform>,
        supervisor: Option<Box<dyn Supervisor>>,
    ) -> Result<Runtime> {
        let (host, modules, owned, serials, issued, used, seams) = Default::default();
        Ok(Runtime {
            journal: Journal::new(platform, supervisor)?,
            host,
            modules,
            signs: Signs::default(),
            uses_heap: false,
            stack_limit: warpguard_passes::sandbox::DEFAULT_STACK_LIMIT,
            owned,
            serials,
            issued,
            used,
            seams,
        })
    }

    /// Whether an address lies in warpguard's address space, where no call may be forwarded.
    pub fn is_ours(address: u64) -> bool {
        (BASE..END).contains(&address)
    }

    /// Zero-filled memory.
    pub fn allocate(&mut self, size: u64, kind: Kind) -> Result<u64> {
        let address = self.claim(size, kind)?;
        self.owned.insert(address, true);
        Ok(address)
    }

    /// The same from a pool, whose memory belongs to no context and so outlives a [reset](Self::reset).
    pub fn allocate_from_pool(&mut self, size: u64, kind: Kind) -> Result<u64> {
        let address = self.claim(size, kind)?;
        self.owned.insert(address, false);
        Ok(address)
    }

    pub(crate) fn claim(&mut self, size: u64, kind: Kind) -> Result<u64> {
        let full = || device::Error::OutOfMemory(format!("no room for {size} bytes"));
        let on_host = kind != Kind::Device;
        let limit = if on_host {
            self.journal.platform.host_limit()
        } else {
            self.journal.device().info().memory
        };
        if size > limit.saturating_sub(self.used[usize::from(on_host)]) {
            return Err(full().into());
        }
        let arena = self.journal.memory.arena();
        self.seams.insert(arena.extent().start);
        let address =
            if on_host { self.find_host(size) } else { arena.find(size, Backing::Device) };
        let address = address.ok_or_else(full)?;
        self.journal.apply(&Op::Alloc { address, size })?;
        self.used[usize::from(on_host)] += size;
        self.number(address);
        if on_host {
            self.journal.device().synchronize()?;
            self.host.add(&mut self.journal, address, size, kind)?;
        }
        Ok(address)
    }

    fn number(&mut self, start: u64) {
        self.issued += 1;
        self.serials.insert(start, self.issued);
    }

    /// Host buffers share no page, so that one can be hidden from page hashes. None lies across two
    /// mappings, since the driver would refuse it in a copy that we only forward.
    fn find_host(&self, size: u64) -> Option<u64> {
        let room = size.max(1).checked_next_multiple_of(PAGE)?;
        let mut arena = Cow::Borrowed(self.journal.memory.arena());
        loop {
            let address = arena.find(room, Backing::Host)?;
            let Some(&seam) = self.seams.range(address + 1..address + room).next() else {
                return Some(address);
            };
            arena.to_mut().claim(seam, address + room - seam)?;
        }
    }

    /// Frees what [`allocate`](Self::allocate) gave. It counts as a synchronisation.
    pub fn free(&mut self, address: u64) -> Result<()> {
        if self.owned.remove(&address).is_none() {
            return Err(Error::InvalidValue);
        }
        self.release(address)
    }

    pub(crate) fn release(&mut self, address: u64) -> Result<()> {
        self.synchronize()?;
        self.host.remove(&mut self.journal, address)?;
        let size = self.journal.memory.arena().containing(address).map_or(0, |found| found.size);
        self.used[usize::from(address < ORIGIN)] -= size;
        self.journal.apply(&Op::Free { address })
    }

    /// Bytes of device memory that are allocated.
    pub fn used(&self) -> u64 {
        self.used[0]
    }

    pub fn pointer(&self, address: u64) -> Option<Pointer> {
        if !(ORIGIN..END).contains(&address) {
            return self.host.pointer(address);
        }
        let found = self.journal.memory.arena().containing(address)?;
        Some(Pointer { kind: Kind::Device, start: found.address, len: found.size })
    }

    /// A number for the allocation that holds `address`, which no other has had or will have.
    pub fn serial(&self, address: u64) -> Option<u64> {
        self.serials.get(&self.pointer(address)?.start).copied()
    }

    /// Notes that the program has registered memory of its own.
    ///
    /// # Safety
    /// The memory must stay readable until it is unregistered, and writable if kernels write it.
    pub unsafe fn register(&mut self, address: u64, len: u64, mapping: Mapping) -> Result<()> {
        if address == 0
            || len == 0
            || address.checked_add(len).is_none()
            || Runtime::is_ours(address)
        {
            return Err(Error::InvalidValue);
        }
        self.host.register(address, len, mapping).map(|()| self.number(address))
    }

    pub fn unregister(&mut self, address: u64) -> Result<()> {
        self.synchronize()?;
        self.host.unregister(address)?.map_or(Ok(()), |copy| self.release(copy))
    }

    /// The program asks for the device's pointer to host memory, which is the host's own. It is a
    /// sign that kernels will use that memory.
    pub fn device_pointer(&mut self, address: u64) -> Result<u64> {
        self.host.pointer(address).ok_or(Error::InvalidValue)?;
        self.host.expose(&mut self.journal, address)?;
        self.copy_registrations_at(address).map(|()| address)
    }

    /// The program has waited for the device, and may now look at all memory that it shares with
    /// it.
    pub fn synchronize(&mut self) -> Result<()> {
        self.journal.drain()?;
        self.host.shadows.log_reads(&mut self.journal)?;
        self.journal.ask(|supervisor, state| supervisor.synchronized(state))
    }

    /// Waits for the device, for a call that only the driver sees, such as the timing of an event.
    pub fn drain(&mut self) -> Result<()> {
        self.journal.drain()
    }

    pub fn set_stack_limit(&mut self, bytes: u32) -> Result<()> {
        self.journal.device().reserve_stack(bytes)?;
        self.stack_limit = bytes;
        self.journal.observe(&Op::StackLimit { bytes })
    }

    /// The program's context ends: all that it allocated there is freed, and variables start afresh.
    pub fn reset(&mut self) -> Result<()> {
        let ending = self.owned.iter().filter(|(_, ends)| **ends);
        let mut owned: Vec<u64> = ending.map(|(address, _)| *address).collect();
        owned.sort_unstable();
        owned.into_iter().try_for_each(|address| self.free(address))?;
        self.host.registrations().into_iter().try_for_each(|address| self.unregister(address))?;
        self.synchronize()?;
        self.journal.before()?;
        self.modules.reset();
        self.uses_heap = false;
        self.journal.ask(|supervisor, state| supervisor.context_ends(state))
    }

    /// From now on, the host or another device may write device memory directly.
    pub fn expect_outside_writes(&mut self) -> Result<()> {
        self.journal.ask(|supervisor, _| {
            supervisor.expect_outside_writes();
            Ok(())
        })
    }

    /// The program is in no device call.
    pub fn between_calls(&mut self) -> Result<()> {
        self.journal.ask(|supervisor, state| supervisor.between_calls(state))
    }

    /// The program exits.
    pub fn finish(&mut self) -> Result<()> {
        self.synchronize()?;
        self.journal.ask(|supervisor, state| supervisor.finish(state))
    }
}
