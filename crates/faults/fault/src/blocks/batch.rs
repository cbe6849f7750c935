//! Replays single blocks of a traced launch, for many trials in one launch.
//!
//! Each block of each trial is a *job*. A trial's jobs work on private copies of the lines that
//! they write or that the trial has corrupted, and find those through a hash table.
//!
//! Several host threads each fill a batch and read its results. They take turns at the device.

use super::access_trace::{AccessTrace, Footprint, MOST_PRIVATE};
use super::delta::{CLEAN, Delta, Line, xor};
use super::memory::gather;
use super::table::{self, Entry};
use crate::{ActiveTrial, Fault, Injector, LaunchMode, Place, SandboxedLaunch, in_parallel};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, RwLock};
use warpguard_device::layout::{JOBS, PAGE, PRIVATE, SNAPSHOT_OFFSET, TABLES};
use warpguard_device::{Dim3, GrowingArea, Result};
use warpguard_passes::block_replay::{BlockJob, Cell, LINE};
use warpguard_passes::instrument::BuildKind;
use warpguard_passes::sandbox::ControlBlock;
use warpguard_sandbox::Sandbox;

/// A batch takes more trials until it has this many jobs, or this many private lines.
const JOBS_AT_ONCE: usize = 1 << 14;
const LINES_AT_ONCE: usize = 1 << 16;

/// The blocks of a launch that one trial needs to have replayed.
pub struct BlockRequest<'a> {
    /// In ascending order. A request with a fault has exactly one block.
    pub blocks: Vec<u32>,
    /// The fault to inject, with its block numbered consecutively over all replicas.
    pub fault: Option<&'a Fault>,
    pub trial: ActiveTrial,
    /// Whether the trial is now as the launch leaves it. If not, only a replay of the whole launch can tell.
    pub has_run: bool,
}

/// The fault-free contents of every line that a trial may need a private copy of, before and after
/// the launch. `lines` has their addresses in ascending order.
struct LineContents {
    lines: Vec<u64>,
    before: Vec<Line>,
    after: Vec<Line>,
}

/// A private line of one trial: its index in [`LineContents`], a bit for each word that the trial's
/// jobs own, and its exclusive or with the fault-free line.
type PrivateLine<'a> = (usize, u16, &'a Line);

/// The jobs of one launch, with their tables and private lines. Its buffers are reused from one
/// launch to the next, since allocating them costs more than filling them.
#[derive(Default)]
struct Batch {
    jobs: Vec<u8>,
    tables: Vec<Entry>,
    /// For each private line, its index in [`LineContents`] and the words that its jobs own.
    lines: Vec<(u32, u16)>,
    data: Vec<Line>,
    /// For each request, its index and its ranges in `jobs` and `lines`.
    members: Vec<(usize, Range<usize>, Range<usize>)>,
}

/// Where the device keeps one batch.
struct BatchMemory {
    jobs: GrowingArea,
    tables: GrowingArea,
    private: GrowingArea,
}

/// Packs requests into batches and runs them on the device.
pub struct BatchRunner {
    threads: usize,
    memory: Mutex<BatchMemory>,
    spare_batches: Mutex<Vec<Batch>>,
}

const NO_PANIC: &str = "no thread panics";

impl LineContents {
    fn fetch(trace: &AccessTrace, mut lines: Vec<u64>) -> Result<LineContents> {
        lines.sort_unstable();
        lines.dedup();
        let before = gather(trace.device, lines.iter().map(|line| line + SNAPSHOT_OFFSET))?;
        Ok(LineContents { before, after: gather(trace.device, lines.iter().copied())?, lines })
    }

    /// The index of the line at this address.
    fn find(&self, line: u64) -> usize {
        self.lines.partition_point(|known| *known < line)
    }
}

impl BatchRunner {
    pub fn new(threads: usize) -> BatchRunner {
        let [jobs, tables, private] = [JOBS, TABLES, PRIVATE].map(GrowingArea::at);
        let memory = Mutex::new(BatchMemory { jobs, tables, private });
        BatchRunner { threads, memory, spare_batches: Mutex::default() }
    }

    /// Takes each request's trial through the launch, where that can be done by blocks.
    pub fn run(
        &mut self,
        trace: &AccessTrace,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        requests: &mut [BlockRequest],
    ) -> Result<()> {
        let footprints =
            trace.footprints(requests.iter().flat_map(|request| request.blocks.iter().copied()))?;
        let changed =
            requests.iter().flat_map(|request| request.trial.delta.lines()).map(|(line, _)| *line);
        let written = footprints.values().flatten().map(|(line, _)| *line);
        let contents = LineContents::fetch(trace, changed.chain(written).collect())?;
        let index_lines = |(block, lines): (u32, Footprint)| {
            let indexed =
                lines.into_iter().map(|(line, words)| (contents.find(line), words, &CLEAN));
            (block, indexed.collect())
        };
        let footprints: HashMap<u32, Vec<PrivateLine>> =
            footprints.into_iter().map(index_lines).collect();
        let pages = trace.pages.iter().map(|page| trace.access_map.within(*page));
        let hot =
            pages.fold((u64::MAX, 0), |(low, high), page| (low.min(page), high.max(page + PAGE)));

        let injector = RwLock::new(injector);
        let run_batch = |requests: &mut [BlockRequest]| {
            let mut batch = self.spare_batches.lock().expect(NO_PANIC).pop().unwrap_or_default();
            let mut lines = Vec::new();
            for (number, request) in requests.iter().enumerate() {
                if private_lines(request, &footprints, &contents, &mut lines).is_some() {
                    batch.add(trace, &contents, (number, request), &lines, hot);
                }
            }
            if !batch.members.is_empty() {
                self.memory.lock().expect(NO_PANIC).run(trace, &injector, launch, &mut batch)?;
            }
            for (number, jobs, lines) in &batch.members {
                let BlockRequest { fault, trial, has_run, .. } = &mut requests[*number];
                let Some(control) = batch.control(jobs) else { continue };
                if let Some(fault) = fault {
                    trial.evidence.fired = injector.read().expect(NO_PANIC).fired(&control, fault);
                }
                trial.evidence.halted = Sandbox::halted(&control);
                (trial.delta, *has_run) = (batch.delta(&contents, &trial.delta, lines), true);
            }
            batch.clear();
            self.spare_batches.lock().expect(NO_PANIC).push(batch);
            Ok(())
        };
        in_parallel(self.threads, split(requests, &footprints), run_batch).into_iter().collect()
    }
}

/// Splits the requests into those of each batch.
fn split<'r, 'a>(
    requests: &'r mut [BlockRequest<'a>],
    footprints: &HashMap<u32, Vec<PrivateLine>>,
) -> impl Iterator<Item = &'r mut [BlockRequest<'a>]> {
    let (mut jobs, mut lines) = (0, 0);
    requests.split_inclusive_mut(move |request| {
        let written = request.blocks.iter().filter_map(|block| footprints.get(block)).map(Vec::len);
        jobs += request.blocks.len();
        lines += MOST_PRIVATE.min(request.trial.delta.lines().len() + written.sum::<usize>());
        let is_full = jobs >= JOBS_AT_ONCE || lines >= LINES_AT_ONCE;
        (jobs, lines) = if is_full { (0, 0) } else { (jobs, lines) };
        is_full
    })
}

impl BatchMemory {
    /// Runs the batch's jobs, and fetches them and their private lines into it.
    fn run(
        &mut self,
        trace: &AccessTrace,
        injector: &RwLock<&mut Injector>,
        launch: &SandboxedLaunch,
        batch: &mut Batch,
    ) -> Result<()> {
        let device = trace.device;
        self.jobs.write(device, &batch.jobs)?;
        self.tables.write(device, batch.tables.as_flattened())?;
        // A job with no private line still needs its address to be one of the device's.
        self.private.reserve(device, LINE)?;
        self.private.write(device, batch.data.as_flattened())?;
        let mut launch = launch.with_build(BuildKind::BlockJobs);
        launch.launch.shape.grid = Dim3::new((batch.jobs.len() / BlockJob::SIZE) as u32, 1, 1);
        launch.role.halts = 0;
        injector.write().expect(NO_PANIC).launch(
            device,
            &launch,
            LaunchMode::BlockReplay(trace.params()),
        )?;
        device.read(JOBS, &mut batch.jobs)?;
        device.read(PRIVATE, batch.data.as_flattened_mut())
    }
}

/// Fills `lines` with the lines that are corrupted and those that the request's blocks write, in
/// ascending order. Returns `None` if a block can't be replayed alone, or the lines are too many.
fn private_lines<'a>(
    request: &'a BlockRequest,
    footprints: &HashMap<u32, Vec<PrivateLine<'a>>>,
    contents: &LineContents,
    lines: &mut Vec<PrivateLine<'a>>,
) -> Option<()> {
    lines.clear();
    lines.extend(
        request.trial.delta.lines().iter().map(|(line, bits)| (contents.find(*line), 0, bits)),
    );
    for block in &request.blocks {
        lines.extend(footprints.get(block)?);
        (lines.len() <= MOST_PRIVATE).then_some(())?;
    }
    // The sort is stable, so a line that differs stays ahead of its repeats.
    lines.sort_by_key(|line| line.0);
    lines.dedup_by(|repeat, kept| (repeat.0 == kept.0).then(|| kept.1 |= repeat.1).is_some());
    Some(())
}

impl Batch {
    fn clear(&mut self) {
        self.jobs.clear();
        self.tables.clear();
        self.lines.clear();
        self.data.clear();
        self.members.clear();
    }

    /// Adds a request's jobs, unless no table fits its lines. `hot` has the lowest and highest
    /// address that the launch writes.
    fn add(
        &mut self,
        AccessTrace { access_map, grid, epoch, in_turn, .. }: &AccessTrace,
        contents: &LineContents,
        (number, request): (usize, &BlockRequest),
        lines: &[PrivateLine],
        hot: (u64, u64),
    ) {
        let (table, first) = (TABLES + 8 * self.tables.len() as u64, self.lines.len());
        let keys = lines.iter().map(|line| access_map.key(contents.lines[line.0]));
        let Some(shift) = table::append(&mut self.tables, keys, (first as u64 * LINE) as u32)
        else {
            return;
        };
        let changed = request.trial.delta.lines().iter().map(|(line, _)| access_map.within(*line));
        let (low, high) =
            changed.fold(hot, |(low, high), line| (low.min(line), high.max(line + LINE)));
        let mut job = BlockJob {
            grid_x: grid.x.into(),
            grid_y: grid.y.into(),
            grid_z: grid.z.into(),
            in_turn: (*in_turn).into(),
            table,
            shift: shift.into(),
            hot_low: low,
            hot_size: high.saturating_sub(low),
            ..BlockJob::default()
        };
        if let Some(&Fault {
            place: Place::Thread { block, thread, occurrence, .. },
            corruption,
            ..
        }) = request.fault
        {
            (job.first_block, job.blocks) = (block, 1);
            (job.thread, job.target) = (thread.into(), occurrence.saturating_add(1));
            (job.pick, job.keep) = (corruption.pick().into(), corruption.keep(64));
            [job.flip1, job.flip16, job.flip19, job.flip32, job.flip64] =
                [1, 16, 19, 32, 64].map(|width| corruption.flip(width));
        }
        let jobs = self.jobs.len() / BlockJob::SIZE;
        for &block in &request.blocks {
            let Dim3 { x, y, z } = grid.coordinates(block.into());
            let owned = Cell::owned_by(*epoch, block).0.into();
            self.jobs.extend(
                BlockJob { x: x.into(), y: y.into(), z: z.into(), owned, ..job }.to_bytes(),
            );
        }
        self.data.extend(lines.iter().map(|(at, _, bits)| xor(&contents.before[*at], bits)));
        self.lines.extend(lines.iter().map(|&(at, owned, _)| (at as u32, owned)));
        self.members.push((number, jobs..jobs + request.blocks.len(), first..self.lines.len()));
    }

    /// What one request's finished jobs have reported. `None` if one of them accessed memory that it
    /// must not, or the result depends on scheduling.
    fn control(&self, jobs: &Range<usize>) -> Option<ControlBlock> {
        let mut control = ControlBlock::default();
        for job in self.jobs.as_chunks().0[jobs.clone()].iter().map(BlockJob::from_bytes) {
            // Which of two halts comes first is up to the scheduler.
            if job.strayed != 0 || job.halt != 0 && control.halt != 0 && job.halt != control.halt {
                return None;
            } else if control.halt == 0 {
                control = ControlBlock {
                    halt: job.halt,
                    line: job.line,
                    site: job.site,
                    before: job.before,
                    ..control
                };
            }
        }
        Some(control)
    }

    /// How one request's memory differs after the launch. `earlier` is its delta before that.
    fn delta(&self, contents: &LineContents, earlier: &Delta, lines: &Range<usize>) -> Delta {
        let mut earlier = earlier.lines().iter().peekable();
        let line = |(&(at, owned), found): (&(u32, u16), &Line)| {
            let (address, right) = (contents.lines[at as usize], &contents.after[at as usize]);
            let was = earlier.next_if(|line| line.0 == address).map(|line| &line.1);
            if was.is_none() && found == right {
                return None;
            }
            let mut now = xor(found, right);
            let words =
                now.as_chunks_mut::<4>().0.iter_mut().zip(was.unwrap_or(&CLEAN).as_chunks().0);
            for (word, (now, was)) in words.enumerate() {
                *now = if owned >> word & 1 == 1 { *now } else { *was };
            }
            Some((address, now))
        };
        let all = self.lines[lines.clone()].iter().zip(&self.data[lines.clone()]);
        Delta::of(all.filter_map(line))
    }
}
