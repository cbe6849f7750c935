//! A machine whose replay is protected.
//!
//! The protector that a real run has does the work, votes and retries included. Its mirrors are
//! part of the machine's snapshot, and its state is saved and restored with that.

use super::Machine;
use crate::script::Call;
use std::ops::Range;
use warpguard_device::Backing;
use warpguard_device::layout::{SNAPSHOT_OFFSET, mirror};
use warpguard_error::{Error, Result};
use warpguard_fault::{InjectionTarget, ProtectedRun, RunSnapshot, SiteSelection};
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
        self.injector.sandbox.cover(device, extent, policy.mirrors())?;
        for offset in (1..policy.mirrors()).map(|number| mirror(number) + SNAPSHOT_OFFSET) {
            device.map(start + offset..end + offset, Backing::Device).map_err(|error| {
                let (copies, size) = (2 * policy.mirrors(), self.script.memory() >> 20);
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
        let Some(protected) =
            self.protected.as_mut().filter(|protected| protected.detected.is_none())
        else {
            return Ok(None);
        };
        let is_launch = matches!(event, Event::Launch(_));
        match protected.run.feed(
            &*self.device,
            &mut self.injector,
            self.block_replay.as_mut(),
            event,
        ) {
            Ok(done) => {
                if is_launch {
                    protected.replicas = if done == Handled::Fully {
                        protected.run.protector.latest_replicas()
                    } else {
                        1
                    };
                }
                return Ok(Some(done));
            }
            Err(protect::Error::Detected(message)) => protected.detected = Some(message),
            Err(other) => return Err(other.into()),
        }
        Ok(None)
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
