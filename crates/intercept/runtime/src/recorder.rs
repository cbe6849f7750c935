//! The supervisor that writes a recording.

use crate::{HostAccess, Launched, NativeLaunch, Reach, State, Stop, Supervisor};
use std::path::Path;
use warpguard_device::layout::{GRID_WORKSPACE, PAGE};
use warpguard_recording::{Header, Op, Opaque, Writer};

/// The most pages in one [`Op::Effect`].
const EFFECT_PAGES: usize = 4096;

/// Writes each operation to a recording. It finds the effects of opaque launches by comparing page
/// hashes.
pub struct Recorder {
    writer: Writer,
    /// Page hashes from before the opaque launches whose effects are still to be written.
    before: Option<Vec<u64>>,
    /// The digest of memory before the first of those launches, until that launch is written.
    digest: Option<u64>,
}

fn failed(error: impl std::fmt::Display) -> Stop {
    Stop::Failed(format!("recording failed: {error}"))
}

fn hashes(state: State) -> Result<Vec<u64>, Stop> {
    let extent = state.memory.arena().extent();
    state.device.hash_pages(extent.start, extent.end - extent.start).map_err(failed)
}

impl Recorder {
    /// Creates the recording, and fails if the file exists. The process that started the program
    /// seals it afterwards.
    pub fn create(path: &Path, header: &Header) -> Result<Recorder, warpguard_recording::Error> {
        Ok(Recorder { writer: Writer::create(path, header)?, before: None, digest: None })
    }

    /// Writes what the opaque launches did. Nothing else has changed memory since they began.
    fn write_effects(&mut self, state: State) -> Result<(), Stop> {
        let Some(before) = self.before.take() else { return Ok(()) };
        let addresses = state.memory.arena().extent().step_by(PAGE as usize);
        let changed: Vec<u64> = (addresses.zip(before.into_iter().zip(hashes(state)?)))
            .filter(|&(address, (before, now))| before != now && address != GRID_WORKSPACE)
            .map(|(address, _)| address)
            .collect();
        let mut data = Vec::new();
        for pages in
            changed.chunk_by(|a, b| a + PAGE == *b).flat_map(|run| run.chunks(EFFECT_PAGES))
        {
            data.resize(pages.len() * PAGE as usize, 0);
            state.device.read(pages[0], &mut data).map_err(failed)?;
            self.writer.append(&Op::Effect { address: pages[0], data: &data }).map_err(failed)?;
        }
        Ok(())
    }
}

impl Supervisor for Recorder {
    fn host_access(&self) -> HostAccess {
        HostAccess::Watched
    }

    fn reach(&self) -> Reach {
        Reach::DryRun
    }

    fn observe(&mut self, state: State, op: &Op<&[u8]>) -> Result<(), Stop> {
        if let Op::Opaque(opaque) = op {
            let opaque = Opaque { digest: self.digest.take(), ..opaque.clone() };
            return self.writer.append(&Op::Opaque(opaque)).map_err(failed);
        }
        self.write_effects(state)?;
        self.writer.append(op).map_err(failed)
    }

    fn before(&mut self, state: State) -> Result<(), Stop> {
        self.write_effects(state)
    }

    fn before_opaque(&mut self, state: State, _launch: &NativeLaunch) -> Result<Launched, Stop> {
        if self.before.is_none() {
            self.digest = Some(state.memory.digest(state.device).map_err(failed)?);
            self.before = Some(hashes(state)?);
        }
        Ok(Launched::LeftToRuntime)
    }

    fn finish(&mut self, state: State) -> Result<(), Stop> {
        self.write_effects(state)
    }
}
