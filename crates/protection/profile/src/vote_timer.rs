//! A launcher that stops the timer of device time when the voter ends.

use std::time::Instant;
use warpguard_device::{Device, Result};
use warpguard_protect::{Batch, BatchRole, Launcher, Stopped};

pub struct VoteTimer<'a> {
    pub launcher: &'a mut dyn Launcher,
    /// When the timer was started, if it is running.
    pub running: &'a mut Option<Instant>,
    /// The time that the timer showed, and when it was stopped.
    pub ended: &'a mut Option<(u64, Instant)>,
}

impl Launcher for VoteTimer<'_> {
    fn compile(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        self.launcher.compile(device, batch)
    }

    fn run(&mut self, device: &dyn Device, batch: &Batch) -> Result<()> {
        self.launcher.run(device, batch)?;
        if let Some(started) =
            self.running.take_if(|_| matches!(batch.role, BatchRole::Voter { .. }))
        {
            *self.ended = Some((device.stop_timer(started)?, Instant::now()));
        }
        Ok(())
    }

    fn stopped(&mut self, device: &dyn Device) -> Result<Stopped> {
        self.launcher.stopped(device)
    }

    fn is_sandboxed(&self) -> bool {
        self.launcher.is_sandboxed()
    }
}
