//! A machine whose replay is protected.
//!
//! The protector that a real run has does the work, votes and retries included. Its mirrors are
//! part of the machine's snapshot, and its state is saved and restored with that.

use super::Machine;
use crate::script::{BlackBoxRole, Call, Script};
use std::ops::Range;
use warpguard_device::layout::{SNAPSHOT_OFFSET, mirror};
use warpguard_device::{Backing, Device};
use warpguard_error::{Error, Result};
use warpguard_fault::{
    BlockReplay, InjectionTarget, Injector, ProtectedRun, RunSnapshot, Sandbox, SiteSelection,
};
use warpguard_protect::{self as protect, Event, Handled, Policy};

/// Opens the CPU device on which the scheme `cpu` runs its replicas.
pub type OpenCpu = fn() -> warpguard_device::Result<Box<dyn warpguard_device::Device>>;

/// The protection of a machine, with its saved states.
pub struct Protected {
    pub run: ProtectedRun,
    /// The protector's state before the first step.
    first: RunSnapshot,
    /// The protector's state at the machine's snapshot.
    saved: RunSnapshot,
    /// A sum of hashes of what the replicas have printed.
    pub printed: u64,
    /// The number of replicas of the latest launch.
    pub replicas: u32,
    /// Why the protector has stopped the program. It does nothing more until it is restored.
    detected: Option<String>,
}

impl Protected {
    pub fn rewind(&mut self) {
        self.saved = self.first.clone();
        self.restore();
    }

    pub fn commit(&mut self) {
        self.saved = self.run.snapshot();
    }

    fn feed(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        block_replay: Option<&mut BlockReplay>,
        script: &Script,
        event: Event,
    ) -> Result<Option<Handled>> {
        if self.detected.is_some() {
            return Ok(None);
        } else if !script.prepare_protector(&mut self.run.protector, &event) {
            return Ok(Some(Handled::Fully));
        }
        let (is_launch, had_black_boxes) =
            (matches!(event, Event::Launch(_)), self.run.protector.has_active_black_boxes());
        let outcome = self.run.feed(device, injector, block_replay, event);
        // Black boxes mark nothing, and a vote may run them again.
        for number in (0..self.run.protector.mirrors()).filter(|_| had_black_boxes) {
            Sandbox::mark(device, script.extent.start + mirror(number), script.memory())?;
        }
        match outcome {
            Ok(done) => {
                if is_launch {
                    self.replicas = if done == Handled::Fully {
                        self.run.protector.latest_replicas()
                    } else {
                        1
                    };
                }
                return Ok(Some(done));
            }
            Err(protect::Error::Detected(message)) => self.detected = Some(message),
            Err(other) => return Err(other.into()),
        }
        Ok(None)
    }

    pub fn restore(&mut self) {
        self.run.restore(&self.saved);
        self.run.set_target(InjectionTarget::Nothing);
        self.detected = None;
    }
}

impl<'a> Machine<'a> {
    /// Protects all later replays. With `sites`, the replicas and the voter can take faults.
    pub fn add_protection(
        &mut self,
        policy: &Policy,
        open_cpu: OpenCpu,
        sites: Option<SiteSelection>,
    ) -> Result<()> {
        let (device, extent @ Range { start, end }) = (&*self.device, &self.script.extent);
        let mut run = ProtectedRun::new(policy, Box::new(open_cpu), sites, true)?;
        run.protector.reserve(device, extent)?;
        if self.script.black_box_role == BlackBoxRole::Target {
            self.black_boxes.introduce(&mut run.protector);
            run.protector.expect_black_boxes(device)?;
        }
        let mirrors = run.protector.mirrors();
        self.injector.sandbox.cover(device, extent, mirrors)?;
        for offset in (1..mirrors).map(|number| mirror(number) + SNAPSHOT_OFFSET) {
            device.map(start + offset..end + offset, Backing::Device).map_err(|error| {
                let (copies, size) = (2 * mirrors, self.script.memory() >> 20);
                Error::from(error).within(&format!(
                    "a protected replay needs {copies} times the program's {size} MiB"
                ))
            })?;
        }
        let (first, saved) = (run.snapshot(), run.snapshot());
        self.protected =
            Some(Protected { run, first, saved, printed: 0, replicas: 1, detected: None });
        self.rewind()
    }

    /// Passes an event to the protector. Returns `None` if there is none, or it has stopped the
    /// program.
    pub fn feed(&mut self, event: Event) -> Result<Option<Handled>> {
        let Machine { device, injector, block_replay, protected, script, .. } = self;
        let Some(protected) = protected else { return Ok(None) };
        protected.feed(&**device, injector, block_replay.as_mut(), script, event)
    }

    /// Fills the mirrors for a black box now, and not at its launch, where they would take over a fault in
    /// memory.
    pub fn fill_mirrors_for(&mut self, launch: usize) -> Result<()> {
        if self.protected.is_none() || !self.runs_black_box(launch) {
            return Ok(());
        }
        self.feed(Event::ResumeBlackBoxes).and_then(|_| self.mark_all())
    }

    /// Offers an opaque launch to the protector. Returns `false` if the caller is still to run it.
    pub(super) fn offer_black_box(&mut self, launch: usize) -> Result<bool> {
        let Machine { device, injector, protected, script, black_boxes, block_replay, .. } = self;
        let Some(protected) = protected else { return Ok(false) };
        let event = Event::Launch(black_boxes.for_protector(script, launch).into());
        let handled = protected.feed(&**device, injector, block_replay.as_mut(), script, event)?;
        Ok(handled.is_none_or(|handled| handled == Handled::Fully))
    }

    /// Offers a launch to the protector. Returns `false` if the caller is still to run it. With
    /// `echo`, what the replicas agree to print is written out.
    pub fn launch_protected(&mut self, call: &Call<'a>, echo: bool) -> Result<bool> {
        let handled = self.feed(Event::Launch(self.script.ptx_launch(call).into()))?;
        let Some(protected) = &mut self.protected else { return Ok(false) };
        protected.printed = protected.printed.wrapping_add(protected.run.take_output(echo));
        Ok(handled.is_none_or(|handled| handled == Handled::Fully))
    }

    pub fn run(&self) -> Option<&ProtectedRun> {
        self.protected.as_ref().map(|protected| &protected.run)
    }

    pub fn set_target(&mut self, target: InjectionTarget) {
        self.protected.iter_mut().for_each(|protected| protected.run.set_target(target.clone()));
    }

    /// Whether the injection target's kernel has been launched. Without protection that is always
    /// so.
    pub fn has_reached_target(&self) -> bool {
        self.run().is_none_or(ProtectedRun::has_reached_target)
    }

    /// The message with which protection has stopped the program, if it has.
    pub fn detected(&self) -> Option<&String> {
        self.protected.as_ref()?.detected.as_ref()
    }
}
