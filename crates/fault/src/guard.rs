//! Runs guarded launches on a device.

use crate::lasting::Broken;
use crate::{Census, Fault, Fired, Guarded, Halt, Halted, Place, Unit};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use warpguard_device::layout::{self, CONTROL, COUNTS, GRANULE, GRID_WORKSPACE};
use warpguard_device::{Backing, Device, Error, KernelId, LaunchShape, Result};
use warpguard_passes::instrument::{self, Interface, BuildKind, Options};
use warpguard_passes::sandbox::{ControlBlock, KernelParams, TALLY_OFFSET, TALLY_SLOTS};

/// What a launch does besides its work.
#[derive(Debug, Clone)]
pub enum Strike<'a> {
    /// Nothing, unless a fault that lasts has begun.
    Nothing,
    /// It is prepared only to compile it, and won't run.
    Rehearsal,
    /// A fault in memory, or one that lasts, is left to [`Guard::corrupt`].
    Inject(&'a Fault),
    /// Adds up its sites and fuel, for [`Guard::tally`]; with `types`, it also keeps the type map.
    Tally { types: bool },
    /// Writes the number of sites of each thread of these blocks to `layout::COUNTS`.
    Count(Range<u64>),
    /// A survey or jobs, with the orders that only they have.
    Blocks(KernelParams),
}

struct Build {
    kernel: KernelId,
    interface: Interface,
}

/// The compiled kernels and the control memory of one device.
pub struct Guard {
    builds: HashMap<(u32, Options), Build>,
    /// The mapped part of each mirror's dirty map, and of the counts.
    dirty: [Range<u64>; layout::MIRRORS as usize],
    counts: u64,
    stack: u32,
    echo: bool,
    /// Of the latest injection: the build, or the word that was hit.
    struck: Option<std::result::Result<(u32, Options), Fired>>,
    broken: Option<Broken<(u32, Options)>>,
}

impl Guard {
    /// With `echo`, kernels print.
    pub fn new(device: &dyn Device, echo: bool) -> Result<Guard> {
        if device.info().architecture < 70 {
            return Err(Error::Unsupported(format!(
                "{} is older than Volta, so faults can't be contained on it; use --device cpu",
                device.info().name
            )));
        }
        device.map(CONTROL..CONTROL + GRANULE, Backing::Device)?;
        let origins =
            std::array::from_fn(|n| layout::dirty_byte(layout::ORIGIN + layout::mirror(n as u32)));
        let dirty = origins.map(|origin| origin..origin);
        Ok(Guard {
            builds: HashMap::new(),
            dirty,
            counts: 0,
            stack: 0,
            echo,
            struck: None,
            broken: None,
        })
    }

    /// Maps the dirty map for the memory in `extent`, in so many mirrors.
    pub fn cover(&mut self, device: &dyn Device, extent: &Range<u64>, mirrors: u32) -> Result<()> {
        for (dirty, offset) in self.dirty.iter_mut().zip((0..mirrors).map(layout::mirror)) {
            let start =
                (layout::dirty_byte(extent.start + offset) / GRANULE * GRANULE).min(dirty.start);
            let end =
                layout::dirty_byte(extent.end + offset).next_multiple_of(GRANULE).max(dirty.end);
            for range in [start..dirty.start, dirty.end..end].into_iter().filter(|r| !r.is_empty())
            {
                device.map(range, Backing::Device)?;
            }
            *dirty = start..end;
        }
        Ok(())
    }

    /// Makes the first `len` bytes of the counts zeros.
    pub fn clear_counts(&mut self, device: &dyn Device, len: u64) -> Result<()> {
        let size = len.next_multiple_of(GRANULE);
        if size > self.counts {
            device.map(COUNTS + self.counts..COUNTS + size, Backing::Device)?;
            self.counts = size;
        }
        device.fill(COUNTS, len, 0)
    }

    /// Marks pages that something other than a guarded kernel writes.
    pub fn mark(device: &dyn Device, address: u64, len: u64) -> Result<()> {
        let Some(last) = len.checked_sub(1) else { return Ok(()) };
        let first = layout::dirty_byte(address);
        device.fill(first, layout::dirty_byte(address + last) - first + 1, 0x0101_0101)
    }

    /// Forgets what kernels have reported.
    pub fn clear(&mut self, device: &dyn Device) -> Result<()> {
        self.struck = None;
        device.fill(CONTROL, TALLY_OFFSET + 16 * TALLY_SLOTS, 0)
    }

    pub fn clear_tallies(device: &dyn Device) -> Result<()> {
        device.fill(CONTROL + TALLY_OFFSET, 16 * TALLY_SLOTS, 0)
    }

    /// Compiles on all cores what these launches need. A kernel that fails is left to its launch,
    /// which reports it.
    pub fn build_ahead<'a>(
        &mut self,
        device: &dyn Device,
        launches: impl Iterator<Item = Guarded<'a>>,
    ) {
        let wanted: HashMap<_, _> = launches
            .map(|own| ((own.kernel, own.options(device)), own))
            .filter(|(key, _)| !self.builds.contains_key(key))
            .collect();
        let cores = thread::available_parallelism().map_or(1, usize::from).min(wanted.len());
        let (queue, builds) = (Mutex::new(wanted.into_iter()), Mutex::new(&mut self.builds));
        let work = || -> Option<()> {
            loop {
                let (key, launch) = queue.lock().ok()?.next()?;
                let build = compile(device, &launch, &key.1).ok()?;
                builds.lock().ok()?.insert(key, build);
            }
        };
        thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    }

    pub fn launch(&mut self, device: &dyn Device, launch: &Guarded, strike: Strike) -> Result<()> {
        let (kernel, shape, params) = self.prepare(device, launch, strike)?;
        device.launch(kernel, &shape, &params)?;
        if launch.role.mode == BuildKind::Wgmma {
            // It doesn't mark what it writes.
            Guard::mark(device, launch.extent.start, launch.extent.end - launch.extent.start)?;
        }
        if shape.cooperative {
            device.fill(GRID_WORKSPACE, 8, 0)?;
        }
        Ok(())
    }

    /// Does all but the launch itself, and gives what is to be launched.
    pub fn prepare(
        &mut self,
        device: &dyn Device,
        launch: &Guarded,
        strike: Strike,
    ) -> Result<(KernelId, LaunchShape, Vec<u8>)> {
        let options = launch.options(device);
        let key = (launch.kernel, options);
        self.cover(device, &launch.extent, options.mirrors)?;
        let runs = !matches!(strike, Strike::Rehearsal);
        let orders = self.orders(launch, strike, key);
        let build = match self.builds.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(compile(device, launch, &options)?),
        };
        let orders = match &mut self.broken {
            Some(broken) if runs => broken.orders(key, &build.interface.sites, orders),
            _ => orders,
        };
        if build.interface.needs.stack > self.stack {
            self.stack = build.interface.needs.stack;
            device.reserve_stack(self.stack)?;
        }
        let misfit =
            || Error::InvalidLaunch("its arguments don't fit the kernel's parameters".into());
        let (shape, params) =
            build.interface.launch(&launch.shape, launch.params, orders).ok_or_else(misfit)?;
        Ok((build.kernel, launch.role.prologue.map_or(shape, |own| own.fit(shape)), params))
    }

    /// Injects a fault if it is one in memory, and begins it if it lasts.
    pub fn corrupt(
        &mut self,
        device: &dyn Device,
        fault: &Fault,
        extent: &Range<u64>,
    ) -> Result<()> {
        self.broken = fault.duration().lasts().then(|| Broken::new(*fault));
        if let (Place::Memory { address }, Unit::Replica(mirror)) = (fault.place, fault.unit) {
            let word = extent.contains(&address).then_some(address + layout::mirror(mirror));
            self.struck =
                word.map(|own| corrupt_memory(device, fault, own)).transpose()?.flatten().map(Err);
        }
        Ok(())
    }

    /// Says which launch of the program comes next, for the proof of a fault that lasts.
    pub fn reach(&mut self, launch: u64) {
        self.broken.iter_mut().for_each(|broken| broken.launch = launch);
    }

    /// Ends a fault that lasts.
    pub fn mend(&mut self) {
        self.broken = None;
    }

    /// What has been tallied since [`Census::clear`].
    pub fn census(&self, device: &dyn Device) -> Result<Census> {
        let sites = self.builds.values().flat_map(|build| &build.interface.sites);
        Census::read(device, sites.map(|site| site.opcode()).collect())
    }

    fn orders(&mut self, launch: &Guarded, strike: Strike, key: (u32, Options)) -> KernelParams {
        let plain = KernelParams {
            low: launch.extent.start,
            size: launch.extent.end - launch.extent.start,
            fuel: launch.limits.fuel,
            patience: launch.limits.patience,
            time: launch.role.time.unwrap_or(0),
            halts: launch.role.halts,
            flags: if self.echo { KernelParams::ECHO } else { 0 },
            ..KernelParams::default()
        };
        match strike {
            Strike::Nothing
            | Strike::Rehearsal
            | Strike::Inject(Fault { place: Place::Memory { .. } | Place::Lane { .. }, .. }) => {
                plain
            }
            Strike::Tally { types } => {
                let flags = plain.flags | KernelParams::TALLY | if types { KernelParams::TYPES } else { 0 };
                KernelParams { blocks: u64::MAX, flags, ..plain }
            }
            Strike::Blocks(KernelParams { origin, stride, epoch, width, height, .. }) => {
                self.struck = Some(Ok(key));
                KernelParams { origin, stride, epoch, width, height, ..plain }
            }
            Strike::Count(Range { start, end }) => KernelParams {
                first_block: start,
                blocks: end - start,
                flags: KernelParams::COUNT_THREADS,
                ..plain
            },
            Strike::Inject(&Fault {
                place: Place::Thread { block, thread, occurrence, .. },
                corruption,
                ..
            }) => {
                self.struck = Some(Ok(key));
                KernelParams {
                    first_block: block,
                    thread: thread.into(),
                    target: occurrence.saturating_add(1),
                    ..corruption.orders(64, plain)
                }
            }
        }
    }

    /// Waits for the device, and gives what kernels have reported.
    pub fn report(device: &dyn Device) -> Result<ControlBlock> {
        let mut bytes = [0; ControlBlock::SIZE];
        device.read(CONTROL, &mut bytes)?;
        Ok(ControlBlock::from_bytes(&bytes))
    }

    pub fn halted(control: &ControlBlock) -> Option<Halted> {
        Some(Halted {
            halt: Halt::from_code(control.halt)?,
            line: (control.line != 0).then_some(control.line as u32),
        })
    }

    /// Where the latest injected fault fired, if it did.
    pub fn fired(&self, control: &ControlBlock, fault: &Fault) -> Option<Fired> {
        let (key, launch) = match (&self.broken, &self.struck) {
            (Some(broken), _) => broken.first_run(control.site).map(|(key, at)| (key, Some(at)))?,
            (None, Some(Ok(key))) => (*key, None),
            (None, word) => return word.clone()?.err(),
        };
        let index = (control.site as u32).checked_sub(1)?;
        let site = self.builds.get(&key)?.interface.sites.get(index as usize)?;
        let width = fault.corruption.width_at(site);
        Some(Fired {
            instruction: Some((site.line, site.instruction.clone())),
            source: site.source.clone(),
            width,
            before: control.before,
            after: fault.corruption.apply(control.before, width),
            launch,
        })
    }

    /// The sites executed, and the most fuel that one thread used, since the last clearing.
    pub fn tally(device: &dyn Device) -> Result<(u64, u64)> {
        let mut bytes = [0; 16 * TALLY_SLOTS as usize];
        device.read(CONTROL + TALLY_OFFSET, &mut bytes)?;
        let mut words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let sites = words.by_ref().take(TALLY_SLOTS as usize).sum();
        Ok((sites, words.max().unwrap_or(0)))
    }
}

fn compile(device: &dyn Device, launch: &Guarded, options: &Options) -> Result<Build> {
    let name = launch.prepared.name();
    let refused = |refusal| Error::Unsupported(format!("`{}`: {refusal}", warpguard_ptx::plain_name(name)));
    let (module, interface) =
        instrument::instrument(launch.prepared, launch.role.prologue, options).map_err(refused)?;
    Ok(Build { kernel: device.compile(&module.to_ptx(), name)?, interface })
}

fn corrupt_memory(device: &dyn Device, fault: &Fault, address: u64) -> Result<Option<Fired>> {
    let size = Fault::word_size(fault.selection());
    if !address.is_multiple_of(size) {
        return Ok(None);
    }
    let mut word = [0; 8];
    device.read(address, &mut word[..size as usize])?;
    let (before, width) = (u64::from_le_bytes(word), 8 * size as u32);
    let after = fault.corruption.apply(before, width);
    device.write(address, &after.to_le_bytes()[..size as usize])?;
    Guard::mark(device, address, size)?;
    Ok(Some(Fired { instruction: None, source: None, width, before, after, launch: None }))
}
