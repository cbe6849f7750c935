//! The [`Context`] that a protector hands to each call of a *method*, the code that carries out one
//! kind of protection.
//!
//! It holds the state that all methods share, and has the functions through which they read and
//! write device memory.

use crate::builds::Builds;
use crate::memory::{Layout, Mirrors};
use crate::{Batch, BatchRole, Build, Error, Launcher, Policy, Summary, Vote};
use std::ops::Range;
use std::time::Instant;
use warpguard_device::layout::{ORIGIN, mirror};
use warpguard_device::{Device, LaunchShape, Result};
use warpguard_recording::Op;

/// Opens a CPU device with room for mirrors. It is called when one is first needed.
pub type OpenCpu = Box<dyn Fn() -> Result<Box<dyn Device>> + Send>;

/// How far the program has come.
#[derive(Clone, Default)]
pub struct Program {
    pub memory: Layout,
    pub launches: u64,
    /// The bytes of each thread's call stack, as of the latest launch.
    pub stack_limit: u32,
}

/// What the process around a protector provides, and what it may do.
pub struct Host {
    pub open_cpu: OpenCpu,
    /// Gets the message for a late launch when its time starts, and `None` when it has ended.
    pub timer: Box<dyn FnMut(Option<String>) + Send>,
    /// Something may write the program's device memory without a call to CUDA.
    pub expects_outside_writes: bool,
}

/// The results that protection has gathered for its caller.
#[derive(Default)]
pub struct Report {
    pub summary: Summary,
    /// The summary's row of the latest launch.
    pub latest_row: usize,
    /// How often a row has changed in more than its number of launches.
    pub row_changes: u64,
    /// The text of each `printf` that has been checked.
    pub output: Vec<Vec<u8>>,
    /// The next launch runs more blocks of the latest, and doesn't count as another.
    pub continues_launch: bool,
}

impl Report {
    pub fn count_launch(&mut self, row: usize) {
        self.summary.count(row, u64::from(!std::mem::take(&mut self.continues_launch)));
        self.latest_row = row;
    }
}

pub struct Context<'a> {
    pub device: &'a dyn Device,
    pub launcher: &'a mut dyn Launcher,
    pub policy: &'a Policy,
    pub program: &'a mut Program,
    pub mirrors: &'a mut Mirrors,
    pub builds: &'a mut Builds,
    pub host: &'a mut Host,
    pub report: &'a mut Report,
}

/// Writes go through these functions, so that the launcher is told of them.
impl Context<'_> {
    pub fn write(&mut self, address: u64, data: &[u8]) -> Result<()> {
        self.device.write(address, data)?;
        self.launcher.wrote(self.device, address, data.len() as u64)
    }

    pub fn fill(&mut self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.device.fill(address, len, pattern)?;
        self.launcher.wrote(self.device, address, len)
    }

    fn copy(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        self.device.copy(to, from, len)?;
        self.launcher.copied(self.device, to, from, len)
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let mut bytes = [[0; 8]; N];
        self.device.read(address, bytes.as_flattened_mut())?;
        Ok(bytes.map(u64::from_le_bytes))
    }

    pub fn read(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.device.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Copies ranges of the arena's addresses from one mirror to others.
    pub fn copy_mirror(
        &mut self,
        ranges: &[Range<u64>],
        from: u32,
        to: impl IntoIterator<Item = u32>,
    ) -> Result<()> {
        for to in to {
            for Range { start, end } in ranges {
                self.copy(start + mirror(to), start + mirror(from), end - start)?;
            }
        }
        Ok(())
    }

    /// Copies ranges of the arena to a mirror, which needn't have been mapped there.
    pub fn save_in_mirror(&mut self, ranges: &[Range<u64>], mirror: u32) -> crate::Result<()> {
        ranges.iter().try_for_each(|range| self.mirrors.map(self.device, range))?;
        Ok(self.copy_mirror(ranges, 0, [mirror])?)
    }

    /// Does in each of these mirrors what `op` does in the arena.
    pub fn repeat_in_mirrors(&mut self, op: &Op<&[u8]>, mirrors: Range<u32>) -> Result<()> {
        for offset in mirrors.map(mirror) {
            match *op {
                Op::Alloc { address, size } => self.fill(address + offset, size, 0)?,
                Op::Fill { address, len, pattern } => self.fill(address + offset, len, pattern)?,
                Op::Copy { to, from, len } => self.copy(to + offset, from + offset, len)?,
                Op::Write { address, data } => self.write(address + offset, data)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Maps all of the program's memory in every mirror.
    pub fn map_mirrors(&mut self) -> crate::Result<()> {
        if self.launcher.is_sandboxed() {
            self.mirrors.fill_gap(self.device, &self.program.memory)?;
        }
        self.mirrors.map_all(self.device, &self.program.memory)
    }

    /// Repeats in these mirrors a change that the host has just made. With `--vote device`, an upload
    /// crosses the bus once and is copied on the device. With `--vote host`, each mirror gets its own.
    pub fn repeat_change(&mut self, op: &Op<&[u8]>, mirrors: Range<u32>) -> Result<()> {
        match *op {
            Op::Write { address, data }
                if address >= ORIGIN && self.policy.vote == Vote::Device =>
            {
                let range = address..address + data.len() as u64;
                self.copy_mirror(std::slice::from_ref(&range), 0, mirrors)
            }
            _ => self.repeat_in_mirrors(op, mirrors),
        }
    }

    /// Counts the launches of a graph, given the summary's row for each.
    pub fn count_launches(&mut self, rows: &[usize]) {
        self.program.launches += rows.len() as u64;
        rows.iter().for_each(|&row| self.report.count_launch(row));
    }

    /// Does the `work` of a launch with its vote, within the policy's deadline. If it `is_timed`, its
    /// time counts toward the summary's longest.
    pub fn within_deadline(
        &mut self,
        number: u64,
        name: &str,
        is_timed: bool,
        work: impl FnOnce(&mut Self) -> crate::Result<()>,
    ) -> crate::Result<()> {
        let (started, deadline) = (Instant::now(), self.policy.deadline);
        let late = deadline
            .map(|limit| format!("launch {number} of `{name}` missed its deadline of {limit:?}"));
        late.as_ref().inspect(|late| (self.host.timer)(Some((*late).clone())));
        let outcome = work(self);
        late.as_ref().inspect(|_| (self.host.timer)(None));
        let took = started.elapsed();
        if is_timed {
            let worst = &mut self.report.summary.worst_launch_ns;
            *worst = (*worst).max(Some(took.as_nanos() as u64));
        }
        outcome?;
        match late.filter(|_| Some(took) > deadline) {
            Some(late) => Err(Error::Detected(format!("{late}: it took {took:?}"))),
            None => Ok(()),
        }
    }

    /// Launches of `build` on the program's device, which can reach every mirror.
    pub fn batch<'b>(
        &self,
        build: &'b Build,
        role: BatchRole,
        launches: &'b [(LaunchShape, Vec<u8>)],
    ) -> Batch<'b> {
        let (memory, Range { start, end }) = (&self.program.memory, self.program.memory.extent());
        Batch {
            build,
            role,
            launches,
            blocks: launches[0].0.grid.count(),
            threads: launches[0].0.block.count(),
            cpu: None,
            extent: start..memory.distant().map_or(end, |distant| distant.end),
            mirrors: self.mirrors.count(),
            stack_limit: self.program.stack_limit,
        }
    }
}
