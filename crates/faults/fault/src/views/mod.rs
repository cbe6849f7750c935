//! Trials whose errors spread run side by side, each in a *view*: its own copy of the program's memory.
//!
//! Like block replay, views advance together with one run that has no fault. But their memory stays on
//! the device, and one launch runs the blocks of them all.
//!
//! - In a *whole* view every block runs, just as in launch replay. A trial starts in this way.
//! - A *sparse* view holds only its *private* lines, which are those that are corrupted. An access trace
//!   tells which blocks touch them, and only those run, as *jobs* under the rules of block replay.
//!
//! A view becomes sparse while little of it is corrupted, and whole when much is, or when a launch has
//! blocks that can't run alone. A trial whose job strays must start again, and then stays whole.

mod host_calls;
mod launch;
mod memory;

use crate::blocks::TraceRecorder;
use crate::injector::corrupt_memory;
use crate::{Evidence, Fault, Place, ReplayResult};
use memory::{Kernel, ViewMemory};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use warpguard_device::layout::VIEWS;
use warpguard_device::{Device, Error, Result};
use warpguard_passes::block_replay::{LINE, ViewRecord};
use warpguard_passes::sandbox::KernelParams;

/// The most views. A grid has at most 65,535 rows.
const MOST_VIEWS: u64 = 8192;
/// A job costs about as much as this many blocks of a whole view.
const JOB_COST: u64 = 3;

/// A trial that is to get a view.
#[derive(Debug, Clone, Copy)]
pub struct ViewRequest {
    pub trial: usize,
    pub fault: Fault,
    pub stays_whole: bool,
}

/// What a view has found out about a trial.
#[derive(Debug, Clone, PartialEq)]
pub enum ViewResult {
    Ended(ReplayResult),
    /// It must start again: no view was free, or a job has strayed.
    Again {
        stays_whole: bool,
    },
}

/// A trial that has a view.
struct ActiveView {
    request: ViewRequest,
    evidence: Evidence,
    /// For a whole view, the launches until its corrupted lines are counted. 1 means the next.
    until_counted: u32,
    /// That number, for the next time that the view becomes whole or stays so. It doubles each time.
    next_wait: u32,
}

/// Keeps the views up to date. The caller reports each step of the run without a fault to it.
pub struct Views {
    memory: ViewMemory,
    /// The number of views that there is room for.
    capacity: usize,
    /// With more corrupted lines than this, a view is whole.
    most_lines: u64,
    /// By their views.
    active: BTreeMap<usize, ActiveView>,
    free: BTreeSet<usize>,
    /// The views whose fault is in the coming launch.
    fresh: Vec<usize>,
    /// The blocks that have run in views since the caller last took this.
    pub blocks_run: u64,
    /// The trials that have finished since the caller last took them.
    pub results: Vec<(usize, ViewResult)>,
}

impl Views {
    /// The views take at most `room` bytes together, and none until they are used. `data` is the most
    /// bytes that the program has allocated at once. Returns `None` if too few views fit.
    pub fn new(extent: &Range<u64>, data: u64, room: u64) -> Option<Views> {
        let size = extent.end - extent.start;
        // Each has two lists of its lines. The rest of their memory is less than that of two more views.
        let capacity =
            (room / (size + size / 7)).min((VIEWS.end - VIEWS.start) / size).saturating_sub(2);
        (capacity >= 4).then(|| Views {
            memory: ViewMemory::new(extent.clone()),
            capacity: capacity.min(MOST_VIEWS) as usize,
            most_lines: data / LINE / JOB_COST,
            active: BTreeMap::new(),
            free: BTreeSet::new(),
            fresh: Vec::new(),
            blocks_run: 0,
            results: Vec::new(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.active.is_empty()
    }

    /// A view that no trial has, if there is room for one.
    fn take_free(&mut self, device: &dyn Device) -> Result<Option<usize>> {
        let next = self.memory.records.len();
        if self.free.is_empty() && next <= self.capacity {
            // Mapping memory is slow, so each time makes room for a quarter more.
            let step = next.next_power_of_two().div_ceil(4);
            match self.memory.reserve(device, next.next_multiple_of(step).min(self.capacity)) {
                Err(Error::OutOfMemory(_)) => self.capacity = next - 1,
                other => {
                    other?;
                    self.memory.records.push(ViewRecord::default());
                    return Ok(Some(next));
                }
            }
        }
        Ok(self.free.pop_first())
    }

    /// Gives views to the trials whose fault is in the launch that comes now.
    pub fn begin(
        &mut self,
        device: &dyn Device,
        requests: impl Iterator<Item = ViewRequest>,
    ) -> Result<()> {
        for request @ ViewRequest { trial, fault, stays_whole } in requests {
            let Some(view) = self.take_free(device)? else {
                let unsure =
                    (self.capacity == 0).then_some(ViewResult::Ended(ReplayResult::Unsure));
                self.results.push((trial, unsure.unwrap_or(ViewResult::Again { stays_whole })));
                continue;
            };
            let Range { start, end } = self.memory.extent;
            device.copy(self.memory.address(view, start), start, end - start)?;
            let fired = match fault.place {
                Place::Memory { address } => {
                    corrupt_memory(device, &fault, self.memory.address(view, address))?
                }
                _ => None,
            };
            let KernelParams {
                first_block,
                blocks,
                thread,
                target,
                pick,
                keep,
                flip1,
                flip16,
                flip19,
                flip32,
                flip64,
                ..
            } = crate::LaunchMode::Inject(&fault).params(KernelParams::default());
            self.memory.records[view] = ViewRecord {
                first_block,
                blocks,
                thread,
                target,
                pick,
                keep,
                flip1,
                flip16,
                flip19,
                flip32,
                flip64,
                is_whole: 1,
                ..ViewRecord::default()
            };
            let evidence = Evidence { fired, ..Evidence::default() };
            self.active
                .insert(view, ActiveView { request, evidence, until_counted: 1, next_wait: 1 });
            self.fresh.push(view);
        }
        Ok(())
    }

    fn is_whole(&self, view: usize) -> bool {
        self.memory.records[view].is_whole != 0
    }

    fn views_where(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        self.active.keys().copied().filter(|view| is_wanted(*view)).collect()
    }

    /// Makes sparse views whole, with the memory at `source`.
    fn make_whole(&mut self, device: &dyn Device, views: &[usize], source: u64) -> Result<()> {
        for view in views {
            self.memory.records[*view].is_whole = 1;
            self.active.get_mut(view).into_iter().for_each(ActiveView::wait_longer);
        }
        self.memory.run_in(device, views, (Kernel::MakeWhole, self.memory.lines()), &[source])
    }

    /// Frees a view. Its record says that it is whole, so its lines leave the list.
    fn finish(&mut self, view: usize, result: impl FnOnce(Evidence) -> ViewResult) {
        let Some(ActiveView { request, evidence, .. }) = self.active.remove(&view) else { return };
        self.results.push((request.trial, result(evidence)));
        self.memory.records[view].is_whole = 1;
        self.free.insert(view);
    }

    /// Calls `result_of` for each active trial, and moves those that get a result to `results`.
    pub fn remove_finished(
        &mut self,
        mut result_of: impl FnMut(&Evidence) -> Option<ReplayResult>,
    ) {
        for view in self.views_where(|_| true) {
            if let Some(result) = result_of(&self.active[&view].evidence) {
                self.finish(view, |_| ViewResult::Ended(result));
            }
        }
    }

    /// Leaves every active trial to a replay of whole launches.
    pub fn give_up(&mut self) {
        self.fresh.clear();
        self.remove_finished(|_| Some(ReplayResult::Unsure));
    }
}

fn settled(evidence: Evidence) -> ViewResult {
    ViewResult::Ended(ReplayResult::Settled(evidence.into()))
}

impl ActiveView {
    fn wait_longer(&mut self) {
        (self.until_counted, self.next_wait) = (self.next_wait, self.next_wait.saturating_mul(2));
    }
}

/// What makes access traces, if the device has room for them.
pub type Tracer<'a> = Option<&'a mut TraceRecorder>;

#[cfg(test)]
mod tests {
    use super::memory::KERNELS;

    /// With `INSTA_UPDATE=always`, it writes the file.
    #[test]
    fn the_ptx_is_that_of_its_source() {
        let source = "crates/faults/fault/src/views/kernels.cu";
        let compiled = warpguard_testkit::ptx(source, &["-arch=compute_75"]);
        // It uses nothing that older drivers lack.
        let (_, code) = compiled.split_once(".address_size").unwrap();
        let ptx = format!(
            "// nvcc's output for kernels.cu.\n.version 6.4\n.target sm_70\n.address_size{code}"
        );
        if std::env::var_os("INSTA_UPDATE").is_some() {
            std::fs::write(warpguard_testkit::root().join(source).with_extension("ptx"), ptx)
                .unwrap();
        } else {
            assert!(ptx == KERNELS, "run this test with INSTA_UPDATE=always");
            warpguard_testkit::assemble(KERNELS, "sm_75").unwrap();
        }
    }
}
