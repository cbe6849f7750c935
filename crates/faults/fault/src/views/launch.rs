//! Takes all views through one launch.

use super::memory::{JOBS, Kernel, ROWS};
use super::{Tracer, ViewResult, Views, settled};
use crate::blocks::{AccessTrace, MOST_BLOCKS};
use crate::{BuildKind, Injector, LaunchMode, ReplayResult, Sandbox, SandboxedLaunch};
use warpguard_device::layout::{PAGE, SNAPSHOT_OFFSET, VIEW_HEADER};
use warpguard_device::{Device, Dim3, Result};
use warpguard_passes::block_replay::{LINE, ViewHeader, ViewRecord};
use warpguard_passes::sandbox::{ControlBlock, KernelParams};

/// The most pairs of a sparse view and a block. Each has a bit.
const MOST_PAIRS: u64 = 1 << 32;
/// One thread gives jobs to all blocks that share a line. If they are more, the view becomes whole.
const MOST_SHARERS: u64 = 1024;

impl Views {
    /// Runs a launch without a fault, and then in each view. It must not be cooperative, and its kernel must be one that
    /// [runs in views](warpguard_passes::block_replay::runs_in_views). Without a `tracer`, as for a
    /// kernel whose blocks can't run alone, all views become whole.
    pub fn launch(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        tracer: Tracer,
        launch: &SandboxedLaunch,
    ) -> Result<()> {
        let grid = launch.grid();
        if grid.count() > MOST_BLOCKS {
            self.give_up();
        }
        let pairs = self.memory.records.len() as u64 * grid.count();
        let tracer = tracer.filter(|_| pairs <= MOST_PAIRS);
        let is_too_large =
            |view: usize| tracer.is_none() || self.memory.records[view].lines > self.most_lines;
        let large = self.views_where(|view| !self.is_whole(view) && is_too_large(view));
        self.make_whole(device, &large, self.memory.extent.start)?;

        let header = &mut self.memory.header;
        [header.grid_x, header.grid_y, header.grid_z] = [grid.x, grid.y, grid.z].map(u64::from);
        (header.job_count, header.kept_count) = (0, 0);
        self.memory.records.iter_mut().for_each(|record| record.lines = 0);
        let sparse = self.views_where(|view| !self.is_whole(view));
        match tracer.filter(|_| !sparse.is_empty()) {
            Some(tracer) => {
                let trace = tracer.record(device, injector, launch, grid.count())?;
                self.run_jobs(injector, launch, &trace, &sparse)?
            }
            None if self.is_idle() => {
                return injector.launch(device, launch, LaunchMode::Plain);
            }
            None => {
                injector.launch(device, launch, LaunchMode::Plain)?;
                self.memory.upload(device)?
            }
        }

        let whole = self.views_where(|view| self.is_whole(view));
        if !whole.is_empty() {
            // The device's counts are newer than the host's, so only what lies before them is written.
            let header = ViewHeader { jobs: ROWS, is_whole: 1, ..self.memory.header };
            device.write(VIEW_HEADER, &header.to_bytes()[..ViewHeader::BEFORE_COUNTS])?;
            self.memory.set_rows(device, &whole)?;
            let rows = Dim3::new(grid.count() as u32, whole.len() as u32, 1);
            self.launch_in_views(device, injector, launch, rows)?;
        }
        for view in &whole {
            self.active.get_mut(view).into_iter().for_each(|active| active.until_counted -= 1);
        }
        let counted =
            self.views_where(|view| self.is_whole(view) && self.active[&view].until_counted == 0);
        self.memory.run_in(device, &counted, (Kernel::FindCorrupted, self.memory.lines()), &[])?;
        self.memory.download(device)?;
        self.memory.swap_lists();
        self.take_reports(injector);
        self.make_sparse(device, &counted)
    }

    fn launch_in_views(
        &mut self,
        device: &dyn Device,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        grid: Dim3,
    ) -> Result<()> {
        let mut launch = launch.with_build(BuildKind::InViews);
        launch.launch.shape.grid = grid;
        self.blocks_run += grid.count();
        let (origin, epoch) = (self.memory.extent.start, self.memory.header.epoch);
        injector.launch(
            device,
            &launch,
            LaunchMode::BlockReplay(KernelParams { origin, epoch, ..KernelParams::default() }),
        )
    }

    /// Takes the `sparse` views through a launch that has just been traced. Some may become whole instead.
    fn run_jobs(
        &mut self,
        injector: &mut Injector,
        launch: &SandboxedLaunch,
        trace: &AccessTrace,
        sparse: &[usize],
    ) -> Result<()> {
        let (device, memory) = (trace.device, &mut self.memory);
        let (epoch, in_turn, listed) =
            (trace.epoch.into(), trace.in_turn.into(), memory.header.line_count);
        memory.header = ViewHeader { jobs: JOBS, epoch, in_turn, is_whole: 0, ..memory.header };
        let most_jobs = memory.clear_jobs(device, trace.grid.count())?;
        memory.upload(device)?;
        memory.run(device, Kernel::SelectBlocks, listed, &[listed, MOST_SHARERS])?;
        memory.download(device)?;
        let (jobs, start) = (memory.header.job_count.min(most_jobs), memory.extent.start);
        let unfit: Vec<usize> =
            sparse.iter().copied().filter(|view| self.is_whole(*view)).collect();
        self.make_whole(device, &unfit, start + SNAPSHOT_OFFSET)?;
        let mut written = 0;
        if jobs > 0 {
            let (first, last) =
                trace.pages.first().zip(trace.pages.last()).unwrap_or((&start, &start));
            written = (last + PAGE - first) / LINE;
            self.memory.run(
                device,
                Kernel::ListWritten,
                written,
                &[(first - start) / LINE, written],
            )?;
            self.memory.run(device, Kernel::PrepareJobs, jobs, &[jobs])?;
            self.launch_in_views(device, injector, launch, Dim3::new(jobs as u32, 1, 1))?;
        }
        self.memory.run(
            device,
            Kernel::FinishJobs,
            listed + jobs * written / trace.grid.count() / 2,
            &[],
        )
    }

    /// Ends the trials that the launch has halted, and the sparse ones whose memory is right again.
    fn take_reports(&mut self, injector: &Injector) {
        let control = |&ViewRecord { halt, line, site, before, .. }: &ViewRecord| ControlBlock {
            halt,
            line,
            site,
            before,
            ..ControlBlock::default()
        };
        for view in std::mem::take(&mut self.fresh) {
            let (record, Some(active)) =
                (&mut self.memory.records[view], self.active.get_mut(&view))
            else {
                continue;
            };
            let fired = active.evidence.fired.take();
            active.evidence.fired =
                fired.or_else(|| injector.fired(&control(record), &active.request.fault));
            record.blocks = 0;
            if active.evidence.fired.is_none() {
                self.finish(view, |_| ViewResult::Ended(ReplayResult::Unsure));
            }
        }
        for view in self.views_where(|_| true) {
            let record = &self.memory.records[view];
            match (Sandbox::halted(&control(record)), self.is_whole(view)) {
                (Some(_), false) => self.finish(view, |_| ViewResult::Again { stays_whole: true }),
                (halted @ Some(_), true) => {
                    self.finish(view, |evidence| settled(crate::Evidence { halted, ..evidence }))
                }
                (None, false) if record.lines == 0 => self.finish(view, settled),
                (None, _) => {}
            }
        }
    }

    /// Of the whole views whose lines have just been `counted`, makes those sparse that have few.
    fn make_sparse(&mut self, device: &dyn Device, counted: &[usize]) -> Result<()> {
        let (mut sparse, mut added) = (Vec::new(), 0);
        for &view in counted {
            let (record, Some(active)) =
                (&mut self.memory.records[view], self.active.get_mut(&view))
            else {
                continue;
            };
            if record.lines == 0 {
                self.finish(view, settled);
            } else if record.lines > self.most_lines || active.request.stays_whole {
                active.wait_longer();
            } else {
                (record.is_whole, added) = (0, added + record.lines);
                sparse.push(view);
            }
        }
        if !sparse.is_empty() {
            device.write(VIEW_HEADER, &self.memory.header.to_bytes())?;
            self.memory.run_in(
                device,
                &sparse,
                (Kernel::ListPrivate, self.memory.lines() / 32),
                &[],
            )?;
            self.memory.header.line_count += added;
        }
        Ok(())
    }
}
