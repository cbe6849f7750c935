//! The runtime's state, and its allocations.

use crate::black_box::BlackBoxes;
use crate::flags::Flags;
use crate::graph::Graphs;
use crate::host_memory::HostMemory;
use crate::journal::Journal;
use crate::mappings::Reservations;
use crate::modules::Modules;
use crate::reach::ReachHints;
use crate::textures::Textures;
use crate::{Error, Kind, Mapping, Platform, Pointer, Result, Supervisor};
use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use warpguard_device::layout::{BASE, END, ORIGIN, PAGE, RESERVATIONS};
use warpguard_device::{self as device, Backing};
use warpguard_recording::{Label, Op};

/// The state of one program on one device. Each call is done when it returns, as far as any later
/// call can tell.
pub struct Runtime {
    pub(crate) journal: Journal,
    pub(crate) host: HostMemory,
    pub(crate) modules: Modules,
    pub(crate) textures: Textures,
    pub(crate) flags: Flags,
    /// The program is exiting, and the driver may have shut down.
    pub(crate) has_finished: bool,
    pub(crate) hints: ReachHints,
    pub(crate) black_boxes: BlackBoxes,
    pub(crate) graphs: Graphs,
    pub(crate) reservations: Reservations,
    /// Goes up with each event after which a launch may be handled in another way than before, such
    /// as the unloading of a module.
    pub(crate) generation: u64,
    /// Whether a kernel that calls `malloc` has run. The device's heap lies outside the arena.
    pub(crate) uses_heap: bool,
    /// The bytes of each thread's call stack.
    pub(crate) stack_limit: u32,
    /// The allocations that the program may free, which excludes those of variables. The value is
    /// true if the allocation ends with the context.
    freeable: HashMap<u64, bool>,
    /// The serial number of the latest allocation or registration at each address.
    serials: HashMap<u64, u64>,
    /// The last serial number given out.
    last_serial: u64,
    /// The allocated bytes of device memory, and of host memory.
    pub(crate) used: [u64; 2],
    /// Where each mapping of host memory starts.
    mapping_starts: BTreeSet<u64>,
}

impl Runtime {
    /// Tells the supervisor of a name that the program has given.
    pub fn label(&mut self, label: Label) -> Result<()> {
        self.journal.with_supervisor(|supervisor, state| supervisor.label(state, label))
    }

    pub fn new(
        platform: Arc<dyn Platform>,
        supervisor: Option<Box<dyn Supervisor>>,
    ) -> Result<Runtime> {
        let (host, modules, freeable, serials, last_serial, used, mapping_starts) =
            Default::default();
        let covers_all = supervisor.as_ref().is_none_or(|s| s.covers_links_and_textures());
        if !covers_all {
            crate::image::stop_linking();
        }
        let mut hints = ReachHints::default();
        hints.has_black_boxes = supervisor.as_deref().is_some_and(Supervisor::takes_native_state);
        Ok(Runtime {
            journal: Journal::new(platform, supervisor)?,
            host,
            modules,
            textures: Textures::new(covers_all),
            flags: Flags::default(),
            has_finished: false,
            hints,
            black_boxes: BlackBoxes::default(),
            graphs: Graphs::default(),
            reservations: Reservations::default(),
            generation: 0,
            uses_heap: false,
            stack_limit: warpguard_passes::sandbox::DEFAULT_STACK_LIMIT,
            freeable,
            serials,
            last_serial,
            used,
            mapping_starts,
        })
    }

    /// See [`Supervisor::takes_native_state`]. If not, that state is left to the driver.
    pub fn takes_native_state(&mut self) -> Result<bool> {
        let wanted =
            self.journal.with_supervisor(|supervisor, _| Ok(supervisor.takes_native_state()))?;
        Ok(wanted || !self.journal.is_supervised())
    }

    /// See [`Supervisor::keeps_graphs_whole`].
    pub fn keeps_graphs_whole(&mut self) -> Result<bool> {
        self.journal.with_supervisor(|supervisor, _| Ok(supervisor.keeps_graphs_whole()))
    }

    /// Whether an address lies in warpguard's address space, where no call may be forwarded.
    pub fn is_ours(address: u64) -> bool {
        (BASE..END).contains(&address) || RESERVATIONS.contains(&address)
    }

    /// Allocates zero-filled memory, which lasts until it is freed or the context ends.
    pub fn allocate(&mut self, size: u64, kind: Kind) -> Result<u64> {
        let address = self.claim(size, kind)?;
        self.freeable.insert(address, true);
        Ok(address)
    }

    /// As [`allocate`](Self::allocate), but a pool's memory belongs to no context, and so outlives
    /// a [reset](Self::reset).
    pub fn allocate_from_pool(&mut self, size: u64, kind: Kind) -> Result<u64> {
        let address = self.claim(size, kind)?;
        self.freeable.insert(address, false);
        Ok(address)
    }

    /// Allocates and logs memory, without letting the program free it.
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
        self.mapping_starts.insert(arena.extent().start);
        let address =
            if on_host { self.find_host(size) } else { arena.find(size, Backing::Device) };
        let address = address.ok_or_else(full)?;
        self.claim_at(address, size, kind).map(|()| address)
    }

    /// As [`claim`](Self::claim), at an address that is free.
    pub(crate) fn claim_at(&mut self, address: u64, size: u64, kind: Kind) -> Result<()> {
        let on_host = kind != Kind::Device;
        self.journal.apply(&Op::Alloc { address, size })?;
        self.used[usize::from(on_host)] += size;
        self.assign_serial(address);
        if on_host {
            self.journal.device().synchronize()?;
            self.host.add(&mut self.journal, address, size, kind)?;
        }
        Ok(())
    }

    fn assign_serial(&mut self, start: u64) {
        self.last_serial += 1;
        self.serials.insert(start, self.last_serial);
    }

    /// Finds room for a host buffer. Buffers share no page, so that one can be hidden from page
    /// hashes. None lies across two mappings, since the driver would refuse it in a copy that is
    /// only forwarded.
    fn find_host(&self, size: u64) -> Option<u64> {
        let room = size.max(1).checked_next_multiple_of(PAGE)?;
        let mut arena = Cow::Borrowed(self.journal.memory.arena());
        loop {
            let address = arena.find(room, Backing::Host)?;
            let Some(&boundary) = self.mapping_starts.range(address + 1..address + room).next()
            else {
                return Some(address);
            };
            arena.to_mut().claim(boundary, address + room - boundary)?;
        }
    }

    /// Frees what [`allocate`](Self::allocate) gave. It counts as a synchronisation.
    pub fn free(&mut self, address: u64) -> Result<()> {
        if self.freeable.remove(&address).is_none() {
            return Err(Error::InvalidValue);
        }
        self.release(address)
    }

    /// As [`free`](Self::free), but in the order of the device's work, so the host doesn't wait.
    pub fn free_in_order(&mut self, address: u64) -> Result<()> {
        if address < ORIGIN {
            return self.free(address);
        }
        self.freeable.remove(&address).ok_or(Error::InvalidValue)?;
        self.host.shadows.log_reads(&mut self.journal)?;
        self.forget(address)
    }

    /// Frees what [`claim`](Self::claim) gave.
    pub(crate) fn release(&mut self, address: u64) -> Result<()> {
        self.synchronize()?;
        self.remove_flag(address)?;
        self.forget(address)
    }

    fn forget(&mut self, address: u64) -> Result<()> {
        self.host.remove(&mut self.journal, address)?;
        let size = self.journal.memory.arena().containing(address).map_or(0, |found| found.size);
        self.used[usize::from(address < ORIGIN)] -= size;
        self.journal.apply(&Op::Free { address })
    }

    /// Bytes of device memory that are allocated.
    pub fn used(&self) -> u64 {
        self.used[0]
    }

    /// The allocation or registration that holds `address`, if there is one.
    pub fn pointer(&self, address: u64) -> Option<Pointer> {
        if address < ORIGIN || !Runtime::is_ours(address) {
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
        self.host.register(address, len, mapping).map(|()| self.assign_serial(address))
    }

    pub fn unregister(&mut self, address: u64) -> Result<()> {
        self.synchronize()?;
        self.host.unregister(address)?.map_or(Ok(()), |copy| self.release(copy))
    }

    /// The device's pointer to host memory, which equals the host's. That the program asks for it
    /// is a hint that kernels will use the memory.
    pub fn device_pointer(&mut self, address: u64) -> Result<u64> {
        if !self.add_flag(self.host.pointer(address).ok_or(Error::InvalidValue)?)? {
            self.expose(address)?;
        }
        self.copy_registrations_at(address).map(|()| address)
    }

    /// The program has waited for the device, and may now look at all memory that it shares with
    /// it.
    pub fn synchronize(&mut self) -> Result<()> {
        self.journal.drain()?;
        self.waited()
    }

    /// As [`synchronize`](Self::synchronize), after a wait for only a part of the device's work. The
    /// launches that are still running share no memory with the host.
    pub fn waited(&mut self) -> Result<()> {
        self.journal.view.require_no_missed_buffer()?;
        self.fetch_flags()?;
        self.host.shadows.log_reads(&mut self.journal)?;
        self.journal.with_supervisor(|supervisor, state| supervisor.synchronized(state))
    }

    /// Whether work may still be running on the device.
    pub fn is_busy(&self) -> bool {
        self.journal.busy
    }

    /// Whether kernels can reach memory that the host uses directly.
    pub fn shares_host_memory(&self) -> bool {
        !self.host.shadows.is_empty() || !self.journal.is_supervised() && self.used[1] > 0
    }

    /// Waits for the device, for a call that only the driver sees.
    pub fn drain(&mut self) -> Result<()> {
        self.journal.drain()
    }

    pub fn set_stack_limit(&mut self, bytes: u32) -> Result<()> {
        self.journal.device().reserve_stack(bytes)?;
        (self.stack_limit, self.generation) = (bytes, self.generation + 1);
        self.journal.observe(&Op::StackLimit { bytes })
    }

    /// The program's context ends: all that it allocated there is freed, and variables start afresh.
    pub fn reset(&mut self) -> Result<()> {
        self.forget_black_boxes()?;
        self.graphs = Graphs::default();
        let ending = self.freeable.iter().filter(|(_, ends)| **ends);
        let mut freeable: Vec<u64> = ending.map(|(address, _)| *address).collect();
        freeable.sort_unstable();
        freeable.into_iter().try_for_each(|address| self.free(address))?;
        self.reset_textures()?;
        self.host.registrations().into_iter().try_for_each(|address| self.unregister(address))?;
        self.synchronize()?;
        self.journal.before()?;
        self.modules.reset();
        self.uses_heap = false;
        self.journal.with_supervisor(|supervisor, state| supervisor.context_ends(state))
    }

    /// From now on, the host or another device may write device memory directly.
    pub fn expect_outside_writes(&mut self) -> Result<()> {
        self.journal.with_supervisor(|supervisor, _| {
            supervisor.expect_outside_writes();
            Ok(())
        })
    }

    /// Gives the supervisor a turn while the program is in no device call.
    pub fn between_calls(&mut self) -> Result<()> {
        self.journal.with_supervisor(|supervisor, state| supervisor.between_calls(state))
    }

    /// Waits for the device, and tells the supervisor that the program exits.
    pub fn finish(&mut self) -> Result<()> {
        self.synchronize()?;
        self.has_finished = true;
        self.journal.with_supervisor(|supervisor, state| supervisor.finish(state))
    }
}
