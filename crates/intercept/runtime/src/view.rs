//! The device as a supervisor sees it.
//!
//! A pinned buffer is hidden until kernels can reach it: the host uses it without a trace, and the
//! supervisor sees zeros there, as a replay of the log has. Kernels are [watched](Watch), so that one
//! which reaches a hidden buffer all the same doesn't go unnoticed.

use crate::{HostAccess, Platform, Stop};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use warpguard_device::layout::{
    BASE, GRANULE, HOST_ACCESSED, ORIGIN, PAGE, PRIVATE_HOST_OFFSET, accessed_bytes,
};
use warpguard_device::pages::{self, Reconcile};
use warpguard_device::{
    Alias, Backing, Device, DeviceInfo, KernelId, LaunchShape, NativeDevice, NextLaunch, Resources,
    Result,
};
use warpguard_passes::{Watch, watch};
use warpguard_ptx::Module;

/// What to do about a kernel that reaches pinned memory unexpectedly.
pub const SHARE_PINNED: &str = "set WARPGUARD_SHARE_PINNED=1, which treats all such memory as \
                                within every kernel's reach";

/// Wraps the real device for a supervisor. It keeps [`Device`]'s default timer, linking and
/// overlapped copies, which no supervisor uses.
pub struct View {
    pub platform: Arc<dyn Platform>,
    access: HostAccess,
    /// The start and end of the pages of each hidden buffer.
    pub hidden: BTreeMap<u64, u64>,
    /// The start and end of each allocation of the host that kernels can reach.
    pub shared: BTreeMap<u64, u64>,
    pub aliases: Vec<Alias>,
    /// The lowest address of any host buffer so far.
    lowest: u64,
    /// The lowest address of any host buffer that kernels have been able to reach.
    lowest_shared: u64,
    /// A [`KernelId`] of this view is an index here.
    kernels: Mutex<Vec<Builds>>,
    /// What has been written to host-visible memory since the launch began, other than by kernels.
    stores: Mutex<Vec<Range<u64>>>,
    /// A kernel has run that notes only whether it accesses any host-visible memory, and that note
    /// has not been read since.
    has_unread_note: AtomicBool,
}

/// One kernel, and its compiled form for each way of watching it.
struct Builds {
    module: Module,
    name: String,
    compiled: HashMap<Option<Watch>, KernelId>,
}

/// A page of host-visible memory that kernels have accessed.
pub struct Accessed {
    pub page: u64,
    pub is_written: bool,
}

fn missed() -> Stop {
    Stop::Refused(format!(
        "a kernel has reached pinned memory by a pointer that warpguard didn't foresee; \
         {SHARE_PINNED}"
    ))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The parts of the ranges in `map` that lie within `range`, from last to first. `map` holds each
/// range's end by its start.
fn overlaps(map: &BTreeMap<u64, u64>, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let before_end = map.range(..range.end).rev();
    let overlapping = before_end.take_while(move |(_, end)| **end > range.start);
    overlapping.map(move |(&start, &end)| start.max(range.start)..end.min(range.end))
}

impl View {
    pub fn new(platform: Arc<dyn Platform>, access: HostAccess) -> View {
        View {
            platform,
            access,
            hidden: BTreeMap::new(),
            shared: BTreeMap::new(),
            aliases: Vec::new(),
            lowest: ORIGIN,
            lowest_shared: ORIGIN,
            kernels: Mutex::default(),
            stores: Mutex::default(),
            has_unread_note: AtomicBool::new(false),
        }
    }

    fn real(&self) -> &dyn Device {
        self.platform.device()
    }

    /// Whether the supervisor's kernels work on a private copy of host-visible memory.
    pub fn is_private(&self) -> bool {
        matches!(self.access, HostAccess::Private | HostAccess::PrivateAndMirrored)
    }

    /// Takes note of a new host buffer.
    pub fn add(&mut self, start: u64) -> Result<()> {
        if self.lowest == ORIGIN && self.access != HostAccess::Unwatched {
            let marks = HOST_ACCESSED..accessed_bytes(ORIGIN).next_multiple_of(GRANULE);
            self.real().map(marks, Backing::Device)?;
        }
        self.lowest = self.lowest.min(start);
        Ok(())
    }

    /// From now on kernels can reach this allocation, which to the supervisor holds zeros.
    pub fn share(&mut self, Range { start, end }: Range<u64>) -> Result<()> {
        if self.is_private() {
            let [low, mapped] = [start, self.lowest_shared].map(|at| at / GRANULE * GRANULE);
            if low < mapped {
                self.real().map(self.locate(low)..mapped + PRIVATE_HOST_OFFSET, Backing::Device)?;
            }
            self.real().fill(self.locate(start), end.next_multiple_of(PAGE) - start, 0)?;
        }
        self.lowest_shared = self.lowest_shared.min(start);
        self.shared.insert(start, end);
        Ok(())
    }

    /// Where the device has what the supervisor sees at `address`.
    pub fn locate(&self, address: u64) -> u64 {
        let is_moved = self.is_private() && (BASE..ORIGIN).contains(&address);
        if is_moved { address + PRIVATE_HOST_OFFSET } else { address }
    }

    /// How the supervisor's kernels must be watched now, or `None` if they needn't be.
    pub fn watch(&self) -> Option<Watch> {
        use HostAccess::*;
        match (self.access, self.lowest_shared < ORIGIN) {
            (Unwatched, _) | (PrivateAndMirrored, false) => None,
            (Watched, true) => Some(Watch::Pages),
            (Private | PrivateAndMirrored, true) => Some(Watch::PagesOfPrivateCopy),
            (Watched | Private, false) => (!self.hidden.is_empty()).then_some(Watch::Any),
        }
    }

    /// The real device's ID for a build of one of this view's kernels.
    pub fn build(&self, kernel: KernelId, how: Option<Watch>) -> Result<KernelId> {
        let builds = &mut locked(&self.kernels)[kernel.0 as usize];
        if let Some(compiled) = builds.compiled.get(&how) {
            return Ok(*compiled);
        }
        let watched = how.map(|how| watch(&builds.module, &builds.name, how)).transpose();
        let watched =
            watched.map_err(|refusal| warpguard_device::Error::Unsupported(refusal.to_string()))?;
        let compiled =
            self.real().compile(watched.as_ref().unwrap_or(&builds.module), &builds.name)?;
        builds.compiled.insert(how, compiled);
        Ok(compiled)
    }

    /// Adds a kernel and returns its ID in this view. Nothing is compiled yet.
    pub fn add_kernel(&self, module: &Module, name: &str) -> KernelId {
        let mut kernels = locked(&self.kernels);
        let (module, name) = (module.clone(), name.to_owned());
        kernels.push(Builds { module, name, compiled: HashMap::new() });
        KernelId(kernels.len() as u32 - 1)
    }

    /// The real device's ID for the build that is watched as is needed now.
    fn current(&self, kernel: KernelId) -> Result<KernelId> {
        self.build(kernel, self.watch())
    }

    /// Forgets all accesses so far, before a launch that is watched in this way.
    pub fn begin_launch(&self, how: Option<Watch>) -> Result<()> {
        locked(&self.stores).clear();
        self.has_unread_note.fetch_or(how == Some(Watch::Any), Relaxed);
        let start = accessed_bytes(self.lowest);
        match how {
            None | Some(Watch::Any) => Ok(()),
            Some(_) => self.real().fill(start, accessed_bytes(ORIGIN) - start, 0),
        }
    }

    /// Waits for the kernels, and returns the pages that they have accessed. They must have been
    /// built to note pages.
    pub fn accessed(&self) -> Result<Vec<Accessed>> {
        let start = accessed_bytes(self.lowest);
        let mut marks = vec![[0; 2]; (accessed_bytes(ORIGIN) - start) as usize / 2];
        self.real().read(start, marks.as_flattened_mut())?;
        let pages = (self.lowest..).step_by(PAGE as usize).zip(marks);
        let marked = pages.filter(|(_, marks)| *marks != [0; 2]);
        Ok(marked.map(|(page, [_, written])| Accessed { page, is_written: written != 0 }).collect())
    }

    /// The start of the hidden buffer on this page.
    pub fn hidden_on(&self, page: u64) -> Option<u64> {
        let (&start, &end) = self.hidden.range(..=page).next_back()?;
        (page < end).then_some(start)
    }

    /// See [`State::host_memory_written`](crate::State::host_memory_written).
    pub fn written(&self) -> std::result::Result<Vec<Range<u64>>, Stop> {
        let mut ranges = locked(&self.stores).clone();
        match self.watch() {
            None => ranges.push(BASE..ORIGIN),
            Some(Watch::Any) => {}
            Some(_) => {
                let mut accessed = self.accessed()?;
                if accessed.iter().any(|access| self.hidden_on(access.page).is_some()) {
                    return Err(missed());
                }
                accessed.retain(|access| access.is_written);
                let runs = accessed.chunk_by(|a, b| a.page + PAGE == b.page);
                ranges.extend(runs.map(|run| run[0].page..run[run.len() - 1].page + PAGE));
            }
        }
        Ok(ranges.into_iter().flat_map(|range| overlaps(&self.shared, range)).collect())
    }

    /// See [`State::require_no_missed_buffer`](crate::State::require_no_missed_buffer).
    pub fn require_no_missed_buffer(&self) -> std::result::Result<(), Stop> {
        let mut any = [0];
        if self.has_unread_note.swap(false, Relaxed) {
            self.real().read(HOST_ACCESSED, &mut any)?;
        }
        if any == [0] { Ok(()) } else { Err(missed()) }
    }

    /// Notes a write to `address`, and returns the address on the real device.
    fn target(&self, address: u64, len: u64) -> u64 {
        if (BASE..ORIGIN).contains(&address) {
            locked(&self.stores).push(address..address + len);
        }
        self.locate(address)
    }
}

impl Device for View {
    fn hash_pages(&self, address: u64, len: u64) -> Result<Vec<u64>> {
        let mut hashes = self.real().hash_pages(self.locate(address), len)?;
        if address.is_multiple_of(PAGE) && !self.hidden.is_empty() {
            let zeros = pages::hash(&[0; PAGE as usize]);
            let index = |at: u64| ((at - address) / PAGE) as usize;
            for Range { start, end } in overlaps(&self.hidden, address..address + len) {
                hashes[index(start)..index(end)].fill(zeros);
            }
        }
        Ok(hashes)
    }

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.real().read(self.locate(address), data)?;
        for Range { start, end } in overlaps(&self.hidden, address..address + data.len() as u64) {
            data[(start - address) as usize..(end - address) as usize].fill(0);
        }
        Ok(())
    }

    fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        self.real().write(self.target(address, data.len() as u64), data)
    }

    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.real().fill(self.target(address, len), len, pattern)
    }

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.real().copy(self.target(to, len), self.locate(from), len)
    }

    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId> {
        let id = self.add_kernel(module, kernel);
        self.current(id).map(|_| id)
    }

    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()> {
        self.real().launch(self.current(kernel)?, shape, params)
    }

    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> Result<()> {
        let real = |(kernel, shape, params): &(KernelId, LaunchShape, Vec<u8>)| {
            Ok((self.current(*kernel)?, *shape, params.clone()))
        };
        self.real().launch_together(&launches.iter().map(real).collect::<Result<Vec<_>>>()?)
    }

    /// The real device is locked while it asks for launches. So the first launch is fetched, and
    /// its kernel compiled, beforehand.
    fn launch_pipelined(&self, lanes: usize, next: &mut NextLaunch) -> Result<()> {
        let mut first = next(0);
        let Some((kernel, ..)) = first else { return Ok(()) };
        let build = self.current(kernel)?;
        self.real().launch_pipelined(lanes, &mut |running| {
            let (same, shape, params) = first.take().or_else(|| next(running))?;
            assert_eq!(same, kernel, "a supervisor relays the slices of one kernel");
            Some((build, shape, params))
        })
    }

    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Resources> {
        self.real().resources(self.current(kernel)?, shape)
    }

    fn info(&self) -> &DeviceInfo {
        self.real().info()
    }

    fn native(&self) -> &dyn NativeDevice {
        self.real().native()
    }

    fn map(&self, range: Range<u64>, backing: Backing) -> Result<()> {
        self.real().map(range, backing)
    }

    fn synchronize(&self) -> Result<()> {
        self.real().synchronize()
    }

    fn reserve_stack(&self, bytes: u32) -> Result<()> {
        self.real().reserve_stack(bytes)
    }

    fn reconcile(&self, range: Range<u64>, action: Reconcile) -> Result<()> {
        self.real().reconcile(range, action)
    }

    fn reorder(&self, seed: u64) {
        self.real().reorder(seed);
    }
}
