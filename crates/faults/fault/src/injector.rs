//! Runs sandboxed launches that count fault sites or take a fault.

use crate::lasting::ActiveFault;
use crate::{Census, Damage, Fault, Fired, Moment, Patcher, Place, SiteCounts, Unit};
use std::ops::Range;
use warpguard_device::layout::{self, CONTROL, GRID_WORKSPACE};
use warpguard_device::{Device, Result};
use warpguard_passes::instrument::BuildKind;
use warpguard_passes::sandbox::{ControlBlock, KernelParams, TALLY_OFFSET, TALLY_SLOTS};
use warpguard_sandbox::{BuildKey, PendingLaunch, Sandbox, SandboxedLaunch};

/// Whether a launch counts fault sites or injects a fault.
#[derive(Debug, Clone)]
pub enum LaunchMode<'a> {
    /// It does neither. A lasting fault that has begun still hits it.
    Plain,
    /// It injects a transient fault in code. Other faults are left to [`Injector::begin_fault`].
    Inject(&'a Fault),
    /// It adds up its sites and fuel, for [`Injector::tally`]. With `types`, it also notes the type of each store.
    Tally { types: bool },
    /// It writes the number of sites of each thread of these blocks to `layout::COUNTS`.
    Count(Range<u64>),
    /// It is a part of block replay, with the parameters that only those builds have.
    BlockReplay(KernelParams),
}

/// Where the latest transient fault went.
enum Injected {
    InBuild(BuildKey),
    InMemory(Fired),
}

/// A [`Sandbox`], and the fault that its launches take.
pub struct Injector {
    pub sandbox: Sandbox,
    pub counts: SiteCounts,
    injected: Option<Injected>,
    /// `None` until the first fault in data.
    patcher: Option<Patcher>,
    lasting: Option<ActiveFault<BuildKey>>,
}

impl Injector {
    /// Without `prints`, a kernel's `printf` only adds to a hash.
    pub fn new(device: &dyn Device, prints: bool) -> Result<Injector> {
        let sandbox = Sandbox::new(device, prints)?;
        Ok(Injector {
            sandbox,
            counts: SiteCounts::default(),
            injected: None,
            patcher: None,
            lasting: None,
        })
    }

    /// Erases what kernels have reported.
    pub fn clear(&mut self, device: &dyn Device) -> Result<()> {
        self.injected = None;
        Sandbox::clear(device)
    }

    pub fn clear_tallies(device: &dyn Device) -> Result<()> {
        device.fill(CONTROL + TALLY_OFFSET, 16 * TALLY_SLOTS, 0)
    }

    pub fn launch(
        &mut self,
        device: &dyn Device,
        sandboxed: &SandboxedLaunch,
        mode: LaunchMode,
    ) -> Result<()> {
        let (kernel, shape, params) = self.prepare(device, sandboxed, mode)?;
        device.launch(kernel, &shape, &params)?;
        if sandboxed.kind == BuildKind::Wgmma {
            // That build doesn't mark the pages that it writes.
            let Range { start, end } = sandboxed.extent;
            Sandbox::mark(device, start, end - start)?;
        }
        if shape.cooperative {
            device.fill(GRID_WORKSPACE, 8, 0)?;
        }
        Ok(())
    }

    /// Does all of [`launch`](Self::launch) but start the kernel.
    pub fn prepare(
        &mut self,
        device: &dyn Device,
        sandboxed: &SandboxedLaunch,
        mode: LaunchMode,
    ) -> Result<PendingLaunch> {
        let Injector { sandbox, injected, lasting, .. } = self;
        sandbox.prepare_with(device, sandboxed, |build, sites, plain| {
            if mode.injects_in_code() {
                *injected = Some(Injected::InBuild(build));
            }
            let params = mode.params(plain);
            lasting.as_mut().map_or(params, |fault| fault.next_params(build, sites, params))
        })
    }

    /// Call this before the fault's launch. It injects a fault in memory, and starts a lasting one.
    pub fn begin_fault(
        &mut self,
        device: &dyn Device,
        fault: &Fault,
        extent: &Range<u64>,
    ) -> Result<()> {
        self.lasting = fault.duration().lasts().then(|| ActiveFault::new(*fault));
        if let (Place::Memory { address }, Unit::Replica(mirror)) = (fault.place, fault.unit) {
            let word = extent.contains(&address).then_some(address + layout::mirror(mirror));
            let fired = word.map(|word| corrupt_memory(device, fault, word)).transpose()?;
            word.map_or(Ok(()), |word| Sandbox::mark(device, word, 1))?;
            self.injected = fired.flatten().map(Injected::InMemory);
        }
        Ok(())
    }

    pub fn patcher(&mut self, device: &dyn Device) -> Result<&mut Patcher> {
        Ok(match &mut self.patcher {
            Some(patcher) => patcher,
            none => none.insert(Patcher::new(device)?),
        })
    }

    /// Does the part of a fault in data that is due at this moment.
    pub fn damage(
        &mut self,
        device: &dyn Device,
        fault: &Fault,
        damage: &Damage,
        moment: Moment,
    ) -> Result<()> {
        let replica = if let Unit::Replica(replica) = fault.unit { replica } else { 0 };
        let fired = match damage.at(moment) {
            // At a low bit error rate, a trial may have no fault at all. It counts all the same.
            [] => damage.patches.is_empty().then(|| damage.fired(0)),
            _ => self.patcher(device)?.damage(device, (damage, moment), replica)?,
        };
        self.injected = fired.map(Injected::InMemory).or(self.injected.take());
        Ok(())
    }

    /// Says which launch of the program comes next, so that a lasting fault can report where it first fired.
    pub fn set_launch(&mut self, launch: u64) {
        self.lasting.iter_mut().for_each(|fault| fault.launch = launch);
    }

    pub fn end_lasting_fault(&mut self) {
        self.lasting = None;
    }

    /// The opcodes that lanes have run since [`Census::clear`], of those whose name `is_wanted`.
    pub fn census(&self, device: &dyn Device, is_wanted: impl Fn(&str) -> bool) -> Result<Census> {
        Census::read(
            device,
            self.sandbox
                .all_sites()
                .filter(|site| is_wanted(&site.instruction))
                .map(|site| site.opcode())
                .collect(),
        )
    }

    /// Where the latest injected fault fired, if it did.
    pub fn fired(&self, control: &ControlBlock, fault: &Fault) -> Option<Fired> {
        let (build, launch) = match (&self.lasting, &self.injected) {
            (Some(lasting), _) => {
                lasting.first_run(control.site).map(|(build, launch)| (build, Some(launch)))?
            }
            (None, Some(Injected::InBuild(build))) => (*build, None),
            (None, Some(Injected::InMemory(fired))) => return Some(fired.clone()),
            (None, None) => return None,
        };
        let index = (control.site as u32).checked_sub(1)?;
        let site = self.sandbox.sites(&build).get(index as usize)?;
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

impl LaunchMode<'_> {
    fn injects_in_code(&self) -> bool {
        matches!(
            self,
            LaunchMode::BlockReplay(_)
                | LaunchMode::Inject(Fault { place: Place::Thread { .. }, .. })
        )
    }

    /// Adds this mode's parameters to `plain`, which are those of the sandbox.
    pub(crate) fn params(self, plain: KernelParams) -> KernelParams {
        match self {
            LaunchMode::Tally { types } => {
                let flags =
                    plain.flags | KernelParams::TALLY | if types { KernelParams::TYPES } else { 0 };
                KernelParams { blocks: u64::MAX, flags, ..plain }
            }
            LaunchMode::BlockReplay(KernelParams {
                origin, stride, epoch, width, height, ..
            }) => KernelParams { origin, stride, epoch, width, height, ..plain },
            LaunchMode::Count(Range { start, end }) => KernelParams {
                first_block: start,
                blocks: end - start,
                flags: KernelParams::COUNT_THREADS,
                ..plain
            },
            LaunchMode::Inject(&Fault {
                place: Place::Thread { block, thread, occurrence, .. },
                corruption,
                ..
            }) => KernelParams {
                first_block: block,
                thread: thread.into(),
                target: occurrence.saturating_add(1),
                ..corruption.params(64, plain)
            },
            LaunchMode::Plain | LaunchMode::Inject(_) => plain,
        }
    }
}

/// Returns `None`, and changes nothing, if `address` is not that of a whole word.
pub(crate) fn corrupt_memory(
    device: &dyn Device,
    fault: &Fault,
    address: u64,
) -> Result<Option<Fired>> {
    let size = Fault::word_size(fault.selection());
    if !address.is_multiple_of(size) {
        return Ok(None);
    }
    let mut word = [0; 8];
    device.read(address, &mut word[..size as usize])?;
    let (before, width) = (u64::from_le_bytes(word), 8 * size as u32);
    let after = fault.corruption.apply(before, width);
    device.write(address, &after.to_le_bytes()[..size as usize])?;
    Ok(Some(Fired { instruction: None, source: None, width, before, after, launch: None }))
}
