//! Replays blocks of a surveyed launch for many trials side by side.

use super::delta::{CLEAN, Delta, Line, xor};
use super::memory::{Room, gather};
use super::survey::{Footprint, MOST_PRIVATE, Survey};
use super::table::{self, Entry};
use crate::{Fault, Fired, Halted, Injector, LaunchMode, Place, SandboxedLaunch};
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::{JOBS, PAGE, PRIVATE, SNAPSHOT_OFFSET, TABLES};
use warpguard_device::{Dim3, Result};
use warpguard_passes::block_replay::{BlockJob, Cell, LINE};
use warpguard_passes::instrument::BuildKind;
use warpguard_passes::sandbox::ControlBlock;
use warpguard_sandbox::Sandbox;

/// One launch takes on trials until it has this many jobs, or private lines.
const JOBS_AT_ONCE: usize = 1 << 14;
const LINES_AT_ONCE: usize = 1 << 16;

/// What a trial needs of a launch.
pub struct BlockRequest<'a> {
    /// In order. With a fault, there is one, and the fault has its block's number over all replicas.
    pub blocks: Vec<u32>,
    pub delta: &'a Delta,
    pub fault: Option<&'a Fault>,
}

/// What an request has shown for certain.
pub struct Finding {
    pub fired: Option<Fired>,
    pub halted: Option<Halted>,
    pub delta: Delta,
}

/// The lines that trials may have to themselves, as the launch found them and left them.
struct Contents {
    lines: Vec<u64>,
    before: Vec<Line>,
    after: Vec<Line>,
}

/// A line of one trial: its place in the contents, the words that its jobs own, and how it differs.
type Private<'a> = (usize, u16, &'a Line);

/// It is kept from one launch to the next, since fresh memory costs more than filling it.
#[derive(Default)]
struct Batch {
    jobs: Vec<u8>,
    tables: Vec<Entry>,
    /// Each line's place in the contents, and the words that its jobs own.
    lines: Vec<(u32, u16)>,
    data: Vec<Line>,
    /// Each request's number, jobs and lines.
    members: Vec<(usize, Range<usize>, Range<usize>)>,
}

pub struct Bench {
    jobs: Room,
    tables: Room,
    private: Room,
    /// The host fills and reads one while the other runs.
    batches: [Batch; 2],
}

impl Default for Bench {
    fn default() -> Self {
        Bench {
            jobs: Room::at(JOBS),
            tables: Room::at(TABLES),
            private: Room::at(PRIVATE),
            batches: Default::default(),
        }
    }
}

impl Contents {
    fn fetch(survey: &Survey, mut lines: Vec<u64>) -> Result<Contents> {
        lines.sort_unstable();
        lines.dedup();
        let before = gather(survey.device, lines.iter().map(|line| line + SNAPSHOT_OFFSET))?;
        Ok(Contents { before, after: gather(survey.device, lines.iter().copied())?, lines })
    }

    fn find(&self, line: u64) -> usize {
        self.lines.partition_point(|own| *own < line)
    }
}

impl Bench {
    /// For each request, `None` if only a replay of the whole launch can tell.
    pub fn run(
        &mut self,
        survey: &Survey,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        requests: &[BlockRequest],
    ) -> Result<Vec<Option<Finding>>> {
        let footprints =
            survey.footprints(requests.iter().flat_map(|own| own.blocks.iter().copied()))?;
        let changed = requests.iter().flat_map(|own| own.delta.lines()).map(|(line, _)| *line);
        let written = footprints.values().flatten().map(|(line, _)| *line);
        let contents = Contents::fetch(survey, changed.chain(written).collect())?;
        let place = |(block, lines): (u32, Footprint)| {
            (
                block,
                lines
                    .into_iter()
                    .map(|(line, words)| (contents.find(line), words, &CLEAN))
                    .collect(),
            )
        };
        let footprints: HashMap<u32, Vec<Private>> = footprints.into_iter().map(place).collect();
        let pages = survey.pages.iter().map(|page| survey.atlas.within(*page));
        let hot =
            pages.fold((u64::MAX, 0), |(low, high), own| (low.min(own), high.max(own + PAGE)));

        let mut findings: Vec<_> = requests.iter().map(|_| None).collect();
        let ([mut batch, mut running], mut lines) = (std::mem::take(&mut self.batches), Vec::new());
        let mut waiting = requests.iter().enumerate();
        loop {
            while !batch.is_full()
                && let Some((number, request)) = waiting.next()
            {
                if private_lines(request, &footprints, &contents, &mut lines).is_some() {
                    batch.add(survey, &contents, (number, request), &lines, hot);
                }
            }
            if !running.members.is_empty() {
                survey.device.read(JOBS, &mut running.jobs)?;
                survey.device.read(PRIVATE, running.data.as_flattened_mut())?;
            } else if batch.members.is_empty() {
                break;
            }
            if !batch.members.is_empty() {
                self.launch(survey, injector, launch, &batch)?;
            }
            for (number, jobs, lines) in &running.members {
                let fired =
                    |control: &ControlBlock| injector.fired(control, requests[*number].fault?);
                findings[*number] =
                    running.finding(&contents, requests[*number].delta, jobs, lines, fired);
            }
            running.clear();
            std::mem::swap(&mut batch, &mut running);
        }
        self.batches = [batch, running];
        Ok(findings)
    }

    fn launch(
        &mut self,
        survey: &Survey,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        batch: &Batch,
    ) -> Result<()> {
        let device = survey.device;
        self.jobs.write(device, &batch.jobs)?;
        self.tables.write(device, batch.tables.as_flattened())?;
        // A job with no private line still needs its address to be one of the device's.
        self.private.reserve(device, LINE)?;
        self.private.write(device, batch.data.as_flattened())?;
        let mut launch = launch.with_build(BuildKind::BlockJobs);
        launch.launch.shape.grid = Dim3::new((batch.jobs.len() / BlockJob::SIZE) as u32, 1, 1);
        launch.role.halts = 0;
        injector.launch(device, &launch, LaunchMode::BlockReplay(survey.params()))
    }
}

/// The lines that differ, and those that the request's blocks write, in order.
fn private_lines<'a>(
    request: &BlockRequest<'a>,
    footprints: &HashMap<u32, Vec<Private<'a>>>,
    contents: &Contents,
    lines: &mut Vec<Private<'a>>,
) -> Option<()> {
    lines.clear();
    lines.extend(request.delta.lines().iter().map(|(line, bits)| (contents.find(*line), 0, bits)));
    for block in &request.blocks {
        lines.extend(footprints.get(block)?);
        (lines.len() <= MOST_PRIVATE).then_some(())?;
    }
    // The sort is stable, so a line that differs stays ahead of its repeats.
    lines.sort_by_key(|own| own.0);
    lines.dedup_by(|repeat, kept| (repeat.0 == kept.0).then(|| kept.1 |= repeat.1).is_some());
    Some(())
}

impl Batch {
    fn is_full(&self) -> bool {
        self.jobs.len() >= JOBS_AT_ONCE * BlockJob::SIZE || self.lines.len() >= LINES_AT_ONCE
    }

    fn clear(&mut self) {
        self.jobs.clear();
        self.tables.clear();
        self.lines.clear();
        self.data.clear();
        self.members.clear();
    }

    /// `hot` has the ends of what the launch writes.
    fn add(
        &mut self,
        Survey { atlas, grid, epoch, in_turn, .. }: &Survey,
        contents: &Contents,
        (number, request): (usize, &BlockRequest),
        lines: &[Private],
        hot: (u64, u64),
    ) {
        let (table, first) = (TABLES + 8 * self.tables.len() as u64, self.lines.len());
        let keys = lines.iter().map(|own| atlas.key(contents.lines[own.0]));
        let Some(shift) = table::append(&mut self.tables, keys, (first as u64 * LINE) as u32)
        else {
            return;
        };
        let changed = request.delta.lines().iter().map(|(line, _)| atlas.within(*line));
        let (low, high) =
            changed.fold(hot, |(low, high), own| (low.min(own), high.max(own + LINE)));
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
                [1, 16, 19, 32, 64].map(|own| corruption.flip(own));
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

    fn finding(
        &self,
        contents: &Contents,
        earlier: &Delta,
        jobs: &Range<usize>,
        lines: &Range<usize>,
        fired: impl Fn(&ControlBlock) -> Option<Fired>,
    ) -> Option<Finding> {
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
        let mut earlier = earlier.lines().iter().peekable();
        let line = |(&(at, owned), found): (&(u32, u16), &Line)| {
            let (address, right) = (contents.lines[at as usize], &contents.after[at as usize]);
            let was = earlier.next_if(|own| own.0 == address).map(|own| &own.1);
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
        let delta = Delta::of(all.filter_map(line));
        Some(Finding { fired: fired(&control), halted: Sandbox::halted(&control), delta })
    }
}
