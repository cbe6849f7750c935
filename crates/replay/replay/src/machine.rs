//! One device that replays a script, and keeps one snapshot of it.
//!
//! Memory and snapshot differ only in dirty pages, so going back to the snapshot, moving it forward
//! and comparing with it all cost as much as the pages that were written, however large the memory
//! and however long the recording.

mod protected;

pub use protected::{OpenCpu, Protected};

use crate::script::{Call, Read, Script, ScriptLaunch, Step};
use crate::{BlackBoxRole, BlackBoxes};
use std::ops::Range;
use warpguard_device::layout::{CONTROL, SNAPSHOT_OFFSET, dirty_byte, mirror};
use warpguard_device::pages::Reconcile;
use warpguard_device::{Backing, Device};
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BlockReplay, BuildKind, InjectionTarget, Injector, LaunchMode, Limits, Sandbox,
    SandboxedLaunch, SiteSelection,
};
use warpguard_passes::sandbox::{ControlBlock, ControlField};
use warpguard_protect::Event;
use warpguard_recording::Op;

/// The most threads whose sites are counted in one run of a launch.
const COUNTED_THREADS: u64 = 1 << 23;
/// Where the control block has the two halves of a [`Digest`].
const DIGESTS: [u64; 2] =
    [CONTROL + ControlField::Digest.offset(), CONTROL + ControlField::Mirrors.offset()];

/// A device with a script's memory mapped on it, and a snapshot of that memory.
pub struct Machine<'a> {
    pub device: Box<dyn Device>,
    pub injector: Injector,
    pub script: &'a Script<'a>,
    /// For each kernel, its fault sites if it takes faults.
    sites: Vec<Option<SiteSelection>>,
    /// The snapshot holds the state before this step.
    position: usize,
    /// The snapshot's digest. That of empty memory is 0.
    digest: Digest,
    /// The digest after the launch that the snapshot stands before, once it is known.
    digest_ahead: Option<Digest>,
    pub protected: Option<Protected>,
    /// It is set only while trials run by block replay, and is then told of each step.
    pub block_replay: Option<BlockReplay>,
    /// Whether what kernels print is written out.
    echo: bool,
    /// The black boxes that it runs. It takes the results of all others from the recording.
    pub black_boxes: BlackBoxes,
    /// The latest launch was a black box that has run, so its recorded results are not needed.
    skips_effects: bool,
}

/// The digests of the arena and of the other mirrors.
pub type Digest = (u64, u64);

/// The threads whose sites are counted: those of a launch, or of one of its votes.
#[derive(Debug, Clone, Copy)]
pub struct CountedThreads {
    pub launch: usize,
    pub vote: Option<u32>,
    pub blocks: u64,
    pub threads: u64,
}

impl<'a> Machine<'a> {
    /// `sites` has the fault sites of each kernel that takes faults. With `echo`, what kernels
    /// print is written out.
    pub fn new(
        device: Box<dyn Device>,
        script: &'a Script<'a>,
        sites: Vec<Option<SiteSelection>>,
        echo: bool,
    ) -> Result<Self> {
        let Range { start, end } = script.extent;
        let mut injector = Injector::new(&*device, echo)?;
        injector.sandbox.cover(&*device, &script.extent, 1)?;
        for offset in [0, SNAPSHOT_OFFSET] {
            device.map(start + offset..end + offset, Backing::Device).map_err(|error| {
                Error::from(error).within(&format!(
                    "a replay needs twice the program's {} MiB",
                    script.memory() >> 20
                ))
            })?;
        }
        Ok(Machine {
            device,
            injector,
            script,
            sites,
            position: 0,
            digest: (0, 0),
            digest_ahead: None,
            protected: None,
            block_replay: None,
            echo,
            black_boxes: BlackBoxes::default(),
            skips_effects: false,
        })
    }

    /// From now on, it runs the black boxes that this device can run again. Nothing guards them, so
    /// the device's context may not survive that.
    pub fn load_black_boxes(&mut self) -> Result<()> {
        self.black_boxes = BlackBoxes::load(&*self.device, self.script)?;
        self.rewind()
    }

    /// Whether the launch with this index is a black box that it runs.
    pub fn runs_black_box(&self, launch: usize) -> bool {
        self.black_boxes.call(self.script, launch).is_some()
    }

    /// The program's memory in each mirror.
    fn mirrors(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Range { start, end } = self.script.extent;
        let count =
            self.protected.as_ref().map_or(1, |protected| protected.run.protector.mirrors());
        (0..count).map(mirror).map(move |offset| start + offset..end + offset)
    }

    /// Goes back to the state before the first step.
    pub fn rewind(&mut self) -> Result<()> {
        for Range { start, end } in self.mirrors() {
            self.device.fill(start, end - start, 0)?;
            self.device.fill(start + SNAPSHOT_OFFSET, end - start, 0)?;
            self.device.fill(dirty_byte(start), dirty_byte(end) - dirty_byte(start), 0)?;
        }
        (self.position, self.digest, self.digest_ahead) = (0, (0, 0), None);
        self.skips_effects = false;
        self.protected.iter_mut().for_each(Protected::rewind);
        self.injector.end_lasting_fault();
        let operations = self.black_boxes.first_operations(self.script);
        for op in &operations {
            op.borrowed().store(&*self.device)?;
            if self.script.black_box_role == BlackBoxRole::Target {
                self.feed(Event::Changed(&op.borrowed()))?;
            }
        }
        self.black_boxes.distribute(&*self.device)?;
        if operations.is_empty() {
            Ok(())
        } else {
            self.mark_all().and_then(|()| self.commit(0).map(drop))
        }
    }

    /// Whether the next step's change is the result of a black box that has run.
    pub fn skips(&self, op: &Op<&[u8]>) -> bool {
        self.skips_effects && matches!(op, Op::Effect { .. })
    }

    /// Applies the host's change to memory, and tells protection and block replay of it.
    pub fn change(&mut self, op: &Op<&[u8]>) -> Result<()> {
        if self.skips(op) {
            return Ok(());
        }
        self.feed(Event::WillChange(op))?;
        op.store(&*self.device)?;
        op.written().map_or(Ok(()), |(address, len)| Sandbox::mark(&*self.device, address, len))?;
        match (&mut self.block_replay, op, op.written()) {
            (Some(block_replay), &Op::Copy { to, from, len }, _) => {
                block_replay.copied(to, from, len)
            }
            (Some(block_replay), _, Some((address, len))) => block_replay.wrote(address, len),
            _ => {}
        }
        self.feed(Event::Changed(op)).map(drop)
    }

    /// Lets protection vote on the memory that the host is about to read.
    pub fn before_read(&mut self, read: &Read) -> Result<()> {
        self.feed(Event::Read { address: read.address, len: read.len, data: None }).map(drop)
    }

    /// Runs a launch that has no PTX if it can, and otherwise only tells protection of it.
    pub fn launch_opaque(&mut self, launch: usize) -> Result<()> {
        self.black_boxes.prepare(&*self.device, self.script, launch)?;
        let is_protected = self.offer_black_box(launch)?;
        self.skips_effects = self.runs_black_box(launch);
        if self.skips_effects && !is_protected {
            self.black_boxes.launch(&*self.device, self.script, launch)?;
            self.black_boxes.collect(&*self.device, 0)?;
        }
        if self.skips_effects { self.mark_all() } else { Ok(()) }
    }

    /// Takes note that any of the program's memory may have been written, in any mirror.
    pub fn mark_all(&self) -> Result<()> {
        Ok(self.mirrors().try_for_each(|range| {
            Sandbox::mark(&*self.device, range.start, self.script.memory())
        })?)
    }

    /// Tells protection that the program has ended, so that it checks what is left.
    pub fn finish(&mut self) -> Result<()> {
        self.feed(Event::End).map(drop)
    }

    /// Does a step with no fault.
    pub fn step(&mut self, step: &Step<'a>, limits: Limits) -> Result<()> {
        let script = self.script;
        match *step {
            Step::Change(ref op) => self.change(op),
            Step::Read(index) => self.before_read(&script.reads[index]),
            Step::Launch(index) => match script.launches[index].call() {
                Some(call) => self.launch(call, limits, LaunchMode::Plain),
                None => self.launch_opaque(index),
            },
        }
    }

    /// A launch as the sandbox takes it.
    pub fn sandboxed<'c>(&self, call: &'c Call<'a>, limits: Limits) -> SandboxedLaunch<'c>
    where
        'a: 'c,
    {
        let kernel = &self.script.kernels[call.kernel as usize];
        SandboxedLaunch {
            sites: self.sites[call.kernel as usize],
            kind: if kernel.uses_wgmma { BuildKind::Wgmma } else { BuildKind::WholeLaunch },
            ..SandboxedLaunch::new(self.script.ptx_launch(call), call.extent.clone(), limits)
        }
    }

    /// Compiles these `kinds` of builds of the `wanted` kernels now, in parallel.
    pub fn build_ahead(
        &mut self,
        limits: Limits,
        kinds: &[BuildKind],
        wanted: impl Fn(usize) -> bool,
    ) {
        let calls = self.script.launches.iter().filter_map(ScriptLaunch::call);
        let calls = calls
            .filter(|call| wanted(call.kernel as usize))
            .map(|call| self.sandboxed(call, limits));
        let launches: Vec<_> = calls
            .flat_map(|launch| kinds.iter().map(move |kind| launch.with_build(*kind)))
            .collect();
        self.injector.sandbox.build_ahead(&*self.device, launches.into_iter());
    }

    /// Runs one launch, under protection or block replay if the machine has them.
    pub fn launch(&mut self, call: &Call<'a>, limits: Limits, mut mode: LaunchMode) -> Result<()> {
        let kernel = &self.script.kernels[call.kernel as usize];
        self.skips_effects = false;
        if let LaunchMode::Inject(fault) = mode {
            self.set_target(InjectionTarget::Inject(*fault));
            self.injector.begin_fault(&*self.device, fault, &call.extent)?;
            mode = if fault.is_in_a_replica() { mode } else { LaunchMode::Plain };
        }
        if self.launch_protected(call, self.echo)? {
            return Ok(());
        }
        let sandboxed = self.sandboxed(call, limits);
        let (device, blocks) = (&*self.device, call.shape.grid.count());
        let block_replay = self
            .block_replay
            .as_mut()
            .and_then(|replay| replay.accepts(std::slice::from_ref(&sandboxed)).then_some(replay));
        let launched = match block_replay {
            Some(block_replay) => {
                block_replay.launch(device, &mut self.injector, &sandboxed, blocks)
            }
            None => self.injector.launch(device, &sandboxed, mode),
        };
        launched.map_err(|error| {
            Error::from(error)
                .within(&format!("the kernel `{}`", warpguard_ptx::plain_name(&kernel.name)))
        })
    }

    /// Erases what kernels have reported and printed.
    pub fn clear(&mut self) -> Result<()> {
        self.protected.iter_mut().for_each(|protected| protected.printed = 0);
        Ok(self.injector.clear(&*self.device)?)
    }

    /// Applies `action` to the dirty pages of each mirror, and reads the control block with whole
    /// digests.
    fn reconcile(&self, action: fn(u64) -> Reconcile) -> Result<ControlBlock> {
        self.device.fill(DIGESTS[0], 16, 0)?;
        for (range, number) in self.mirrors().zip(0..) {
            self.device.reconcile(range, action(DIGESTS[usize::from(number > 0)]))?;
        }
        let control = Sandbox::report(&*self.device)?;
        Ok(ControlBlock {
            digest: control.digest.wrapping_add(self.digest.0),
            mirrors: control.mirrors.wrapping_add(self.digest.1),
            printed: control
                .printed
                .wrapping_add(self.protected.as_ref().map_or(0, |protected| protected.printed)),
            ..control
        })
    }

    /// What kernels have reported, with the digest of memory as it is.
    pub fn measure(&self) -> Result<ControlBlock> {
        self.reconcile(|sum| Reconcile::Measure { sum })
    }

    /// As [`measure`](Self::measure), and memory becomes the snapshot of the state before `step`.
    pub fn commit(&mut self, step: usize) -> Result<ControlBlock> {
        let control = self.reconcile(|sum| Reconcile::Commit { sum })?;
        (self.position, self.digest, self.digest_ahead) =
            (step, (control.digest, control.mirrors), None);
        self.protected.iter_mut().for_each(Protected::commit);
        Ok(control)
    }

    /// Puts memory back as the snapshot has it, and forgets what kernels reported.
    pub fn restore(&mut self) -> Result<()> {
        self.mirrors().try_for_each(|range| self.device.reconcile(range, Reconcile::Restore))?;
        self.black_boxes.distribute(&*self.device)?;
        self.protected.iter_mut().for_each(Protected::restore);
        self.injector.end_lasting_fault();
        self.clear()
    }

    /// Makes memory and snapshot the state before a launch. Going forward is the cheap direction.
    pub fn seek(&mut self, launch: usize, limits: Limits) -> Result<()> {
        let script = self.script;
        let target = script.launches[launch].step;
        if target < self.position {
            self.rewind()?;
        }
        self.restore()?;
        if target == self.position {
            return Ok(());
        }
        script.steps[self.position..target].iter().try_for_each(|step| self.step(step, limits))?;
        // What protects black boxes is not part of a snapshot.
        if self.run().is_some_and(|run| run.protector.has_active_black_boxes()) {
            self.feed(Event::Suspend)?;
        }
        let control = self.commit(target)?;
        self.require_running(&control).and_then(|()| self.clear())
    }

    /// Fails if the sandbox or protection has stopped the program. Call it after steps without a
    /// fault.
    pub fn require_running(&self, control: &ControlBlock) -> Result<()> {
        let halt = Sandbox::halted(control).map(|halted| halted.halt.to_string());
        if let Some(reason) = halt.or(self.detected().cloned()) {
            return Err(Error::Target(format!(
                "a replay without any fault was stopped ({reason}), although earlier ones were not; the program has a race"
            )));
        }
        Ok(())
    }

    /// The digest that memory has after a fault-free run of the launch that the machine is at;
    /// `None` if that run halts.
    pub fn digest_ahead(&mut self, call: &Call<'a>, limits: Limits) -> Result<Option<Digest>> {
        if self.digest_ahead.is_none() {
            self.launch(call, limits, LaunchMode::Plain)?;
            let control = self.measure()?;
            self.digest_ahead =
                Sandbox::halted(&control).is_none().then_some((control.digest, control.mirrors));
            self.restore()?;
        }
        Ok(self.digest_ahead)
    }

    /// Finds `sites`, which are in ascending order, by counting those that each thread executes, some blocks at
    /// a time. The machine must be at the launch.
    ///
    /// Gives each site's thread over the whole grid, and its index within that thread. If there are too few
    /// sites for that, the list is shorter, and their number follows.
    pub fn find_sites(
        &mut self,
        CountedThreads { launch, vote, blocks, threads }: CountedThreads,
        limits: Limits,
        sites: &[u64],
    ) -> Result<(Vec<(u64, u64)>, u64)> {
        let script = self.script;
        let call = script.launches[launch].call().expect("opaque launches have no sites");
        let window = (COUNTED_THREADS / threads).min(blocks);
        let (mut found, mut passed) = (Vec::new(), 0);
        for first in (0..blocks).step_by(window as usize) {
            let blocks = first..blocks.min(first + window);
            self.injector.counts.clear(&*self.device, (blocks.end - first) * threads)?;
            self.set_target(InjectionTarget::Count {
                launch: launch as u64,
                vote,
                blocks: blocks.clone(),
                threads,
            });
            self.launch(call, limits, LaunchMode::Count(blocks))?;
            let mut later = script.steps[script.launches[launch].step + 1..].iter();
            while vote.is_some()
                && !self.has_reached_target()
                && let Some(step) = later.next()
            {
                self.step(step, limits)?;
            }
            if vote.is_some() && !self.has_reached_target() {
                self.finish()?;
            }
            let open = sites[found.len()..].iter().map(|site| site - passed);
            let (places, count) = self.injector.counts.find(&*self.device, open)?;
            found.extend(
                places.into_iter().map(|(thread, index)| (first * threads + thread, index)),
            );
            passed += count;
            self.restore()?;
            if found.len() == sites.len() {
                break;
            }
        }
        Ok((found, passed))
    }
}
