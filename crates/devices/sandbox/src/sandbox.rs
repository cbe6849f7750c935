//! Compiles and keeps the sandboxed *builds* of one device's kernels, and maps the memory that they
//! report to. A kernel has a build for each set of [`Options`].
//!
//! That memory has two parts. The *control block* says whether the sandbox has stopped a thread,
//! and why. The *dirty map* has a byte for each page, which kernels set when they write to it.

use crate::SandboxedLaunch;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Mutex;
use std::thread;
use warpguard_device::layout::{self, CONTROL, GRANULE};
use warpguard_device::{Backing, Device, Error, KernelId, LaunchShape, Result};
use warpguard_passes::injection::Site;
use warpguard_passes::instrument::{Interface, Options, instrument};
use warpguard_passes::sandbox::{ControlBlock, Halt, KernelParams, TALLY_OFFSET, TALLY_SLOTS};
use warpguard_ptx::plain_name;

/// A kernel's ID, and the options of one of its builds.
pub type BuildKey = (u32, Options);

/// What [`Device::launch`] takes.
pub type PendingLaunch = (KernelId, LaunchShape, Vec<u8>);

/// The sandbox has stopped a thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Halted {
    pub halt: Halt,
    /// The PTX line, where the sandbox knows it.
    pub line: Option<u32>,
}

struct Build {
    kernel: KernelId,
    interface: Interface,
}

pub struct Sandbox {
    builds: HashMap<BuildKey, Build>,
    /// The mapped part of each mirror's dirty map, in which kernels mark the pages that they write.
    dirty: [Range<u64>; layout::MIRRORS as usize],
    /// The bytes of real stack that each thread has.
    stack: u32,
    prints: bool,
}

impl Sandbox {
    /// Without `prints`, a kernel's `printf` only adds to a hash.
    pub fn new(device: &dyn Device, prints: bool) -> Result<Sandbox> {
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
        Ok(Sandbox { builds: HashMap::new(), dirty, stack: 0, prints })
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

    /// Marks pages that something other than a sandboxed kernel writes.
    pub fn mark(device: &dyn Device, address: u64, len: u64) -> Result<()> {
        let Some(last) = len.checked_sub(1) else { return Ok(()) };
        let first = layout::dirty_byte(address);
        device.fill(first, layout::dirty_byte(address + last) - first + 1, 0x0101_0101)
    }

    /// Erases what kernels have reported.
    pub fn clear(device: &dyn Device) -> Result<()> {
        device.fill(CONTROL, TALLY_OFFSET + 16 * TALLY_SLOTS, 0)
    }

    /// Compiles on all cores what these launches need. A kernel that fails is left to its launch,
    /// which reports it.
    pub fn build_ahead<'a>(
        &mut self,
        device: &dyn Device,
        launches: impl Iterator<Item = SandboxedLaunch<'a>>,
    ) {
        let wanted: HashMap<_, _> = launches
            .map(|sandboxed| ((sandboxed.launch.code.id, sandboxed.options(device)), sandboxed))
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

    /// Compiles the build if need be, and maps its memory. Returns what the caller must launch.
    pub fn prepare(
        &mut self,
        device: &dyn Device,
        sandboxed: &SandboxedLaunch,
    ) -> Result<PendingLaunch> {
        self.prepare_with(device, sandboxed, |_, _, params| params)
    }

    /// As [`prepare`](Self::prepare). `amend` gets the build and its fault sites, and may change the
    /// parameters that the sandbox adds.
    pub fn prepare_with(
        &mut self,
        device: &dyn Device,
        sandboxed: &SandboxedLaunch,
        amend: impl FnOnce(BuildKey, &[Site], KernelParams) -> KernelParams,
    ) -> Result<PendingLaunch> {
        let SandboxedLaunch { launch, extent, limits, role, .. } = sandboxed;
        let options = sandboxed.options(device);
        let key = (launch.code.id, options);
        self.cover(device, extent, options.mirrors)?;
        let Build { kernel, interface } = match self.builds.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(compile(device, sandboxed, &options)?),
        };
        let added = KernelParams {
            low: extent.start,
            size: extent.end - extent.start,
            fuel: limits.fuel,
            patience: limits.patience,
            time: role.time.unwrap_or(0),
            halts: role.halts,
            flags: if self.prints { KernelParams::ECHO } else { 0 },
            ..KernelParams::default()
        };
        let added = amend(key, &interface.sites, added);
        if interface.needs.stack > self.stack {
            self.stack = interface.needs.stack;
            device.reserve_stack(self.stack)?;
        }
        let misfit =
            || Error::InvalidLaunch("its arguments don't fit the kernel's parameters".into());
        let (shape, params) =
            interface.launch(&launch.shape, launch.params, added).ok_or_else(misfit)?;
        Ok((*kernel, role.prologue.map_or(shape, |prologue| prologue.fit(shape)), params))
    }

    /// The fault sites of one build.
    pub fn sites(&self, key: &BuildKey) -> &[Site] {
        self.builds.get(key).map_or(&[], |build| &build.interface.sites)
    }

    pub fn all_sites(&self) -> impl Iterator<Item = &Site> {
        self.builds.values().flat_map(|build| &build.interface.sites)
    }

    /// Waits for the device, and gives what kernels have reported.
    pub fn report(device: &dyn Device) -> Result<ControlBlock> {
        let mut bytes = [0; ControlBlock::SIZE];
        device.read(CONTROL, &mut bytes)?;
        Ok(ControlBlock::from_bytes(&bytes))
    }

    /// Brings reports from a second device to the main one. A word of `main` that isn't zero stays.
    pub fn merge_reports(second: &dyn Device, main: &dyn Device, range: Range<u64>) -> Result<()> {
        let words = || vec![[0u8; 8]; ((range.end - range.start) / 8) as usize];
        let (mut found, mut kept) = (words(), words());
        second.read(range.start, found.as_flattened_mut())?;
        main.read(range.start, kept.as_flattened_mut())?;
        let unset = kept.iter_mut().zip(found).filter(|(kept, _)| **kept == [0; 8]);
        unset.for_each(|(kept, found)| *kept = found);
        main.write(range.start, kept.as_flattened())
    }

    /// Why and where a thread was stopped, if one was.
    pub fn halted(control: &ControlBlock) -> Option<Halted> {
        Some(Halted {
            halt: Halt::from_code(control.halt)?,
            line: (control.line != 0).then_some(control.line as u32),
        })
    }
}

fn compile(device: &dyn Device, sandboxed: &SandboxedLaunch, options: &Options) -> Result<Build> {
    let prepared = sandboxed.launch.code.prepared;
    let refused =
        |refusal| Error::Unsupported(format!("`{}`: {refusal}", plain_name(prepared.name())));
    let (module, interface) =
        instrument(prepared, sandboxed.role.prologue, options).map_err(refused)?;
    Ok(Build { kernel: device.compile(&module.to_ptx(), prepared.name())?, interface })
}
