//! Runs trials side by side in [`Views`], in passes through the recording, and decides where that pays.

use crate::launch_replay::may_depend_on_reads;
use crate::runner::TrialRunner;
use std::sync::atomic::Ordering::Relaxed;
use warpguard_device::{Arena, DeviceKind};
use warpguard_error::Result;
use warpguard_fault::{
    BlockReplay, Evidence, ReplayResult, Sandbox, ViewRequest, ViewResult, Views,
};
use warpguard_recording::Op;
use warpguard_replay::{Machine, Script, ScriptLaunch, Step, follow};
use warpguard_results::Isolation;

/// Views take at most this share of a GPU's memory, in percent.
const GPU_PERCENT: u64 = 50;
/// On the CPU device, each worker's views take at most this many bytes, or else 8 copies of memory
/// if all workers' then fit into a quarter of the machine's.
const CPU_ROOM: u64 = 128 << 20;
/// A trial's view is copied and compared once: three passes over memory.
const PASSES: u64 = 3;
/// On a GPU, launch replay waits about so long for each trial, and for each of its launches.
const TRIAL_NANOS: u64 = 100_000;
const LAUNCH_NANOS: u64 = 8_000;
/// On the CPU device, a thread of a program's kernel takes about as long as so many bytes of a view.
const BYTES_PER_THREAD: u64 = 4;
/// On a GPU, trials with more launches to go than this skip block replay, if their view is no larger.
const LONG_RUN: usize = 32;
const QUICK_VIEW: u64 = 128 << 20;

fn suits(script: &Script, launch: &ScriptLaunch) -> bool {
    launch.call().is_some_and(|call| {
        script.kernels[call.kernel as usize].runs_in_views && !call.shape.cooperative
    })
}

impl<'s> TrialRunner<'s> {
    /// `None` if no trial of this campaign can run in a view.
    pub fn set_up_views(&self, machine: &Machine, workers: usize) -> Option<Views> {
        let (script, settings, installed) =
            (self.script, &self.settings, machine.device.info().memory);
        let is_possible = settings.isolation <= Isolation::Parallel
            && settings.protection.is_none()
            && settings.duration.is_transient()
            && settings.metric.is_none()
            && self.regions.is_none()
            && !self.baseline.unsteady;
        let room = match self.device {
            DeviceKind::Cuda => installed / 100 * GPU_PERCENT,
            DeviceKind::Cpu => {
                (8 * script.memory()).min(installed / 4 / workers as u64).max(CPU_ROOM)
            }
        };
        let (mut arena, mut data) = (Arena::default(), 0);
        for step in script.steps.iter().filter(|_| is_possible) {
            if let Step::Change(op @ (Op::Alloc { .. } | Op::Free { .. })) = step {
                follow(&mut arena, op);
                data = data.max(arena.allocations().map(|allocation| allocation.size).sum());
            }
        }
        Views::new(&script.extent, data, room).filter(|_| is_possible)
    }

    /// For each launch, whether a view is quicker for its trials than launch replay.
    pub fn launches_for_views(&self, machine: &Machine) -> Vec<bool> {
        let (script, mut work) = (self.script, 0u64);
        let (cost, bandwidth) = (PASSES * script.memory(), machine.device.info().bandwidth);
        let is_quicker = |launch: &ScriptLaunch| {
            let threads =
                launch.call().map_or(0, |call| call.shape.grid.count() * call.shape.block.count());
            let is_worth = match self.device {
                DeviceKind::Cuda => {
                    work += LAUNCH_NANOS + launch.nanos;
                    cost as f64 / bandwidth as f64 * 1e9 < (TRIAL_NANOS + work) as f64
                }
                // It runs one block at a time, so only the launches in a sparse view are quicker.
                DeviceKind::Cpu => {
                    let later = work;
                    work = work.saturating_add(threads);
                    cost / BYTES_PER_THREAD < later
                }
            };
            work = if suits(script, launch) { work } else { 0 };
            suits(script, launch) && (is_worth || self.settings.isolation == Isolation::Parallel)
        };
        let mut all: Vec<bool> = script.launches.iter().rev().map(is_quicker).collect();
        all.reverse();
        all
    }

    /// Whether the trials of a launch are to get a view at once, and not try block replay first.
    pub fn prefers_views(&self, launch: usize) -> bool {
        let is_long = self.script.launches.len() - launch > LONG_RUN;
        self.device == DeviceKind::Cuda && is_long && self.script.memory() <= QUICK_VIEW
    }

    /// Runs trials that are in the order of their launches, and gives `done` their results as they come.
    /// That returns whether to go on. The machine ends up rewound.
    pub fn run_in_views(
        &self,
        (machine, block_replay, views): (&mut Machine<'s>, &mut Option<BlockReplay>, &mut Views),
        mut requests: Vec<ViewRequest>,
        done: &mut dyn FnMut(Vec<(usize, ReplayResult)>) -> bool,
    ) -> Result<()> {
        let script = self.script;
        while let Some(first) = requests.first().map(|request| request.fault.launch as usize) {
            self.seek(machine, first)?;
            let (all, mut again) = (std::mem::take(&mut requests), Vec::new());
            let mut waiting = all
                .iter()
                .zip(0..)
                .map(|(request, trial)| ViewRequest { trial, ..*request })
                .peekable();
            let mut take_results = |views: &mut Views| {
                let ended = |(at, result): (usize, ViewResult)| match result {
                    ViewResult::Ended(result) => Some((all[at].trial, result)),
                    ViewResult::Again { stays_whole } => {
                        again.push(ViewRequest { stays_whole, ..all[at] });
                        None
                    }
                };
                done(views.results.drain(..).filter_map(ended).collect())
            };
            for step in &script.steps[script.launches[first].step..] {
                if may_depend_on_reads(step) {
                    views.remove_finished(after_tolerable_error);
                }
                if !take_results(views) {
                    views.give_up();
                    views.results.clear();
                    return machine.rewind();
                } else if views.is_idle() && waiting.peek().is_none() {
                    break;
                }
                let is_due = |request: &ViewRequest| matches!(*step, Step::Launch(index) if index as u64 == request.fault.launch);
                views.begin(&*machine.device, std::iter::from_fn(|| waiting.next_if(is_due)))?;
                self.step(machine, block_replay, views, step)?;
            }
            if script.launches_after_reading() {
                views.remove_finished(after_tolerable_error);
            }
            views.remove_finished(|evidence| Some(ReplayResult::Settled(evidence.clone().into())));
            take_results(views);
            self.blocks_in_views.fetch_add(std::mem::take(&mut views.blocks_run), Relaxed);
            machine.require_running(&Sandbox::report(&*machine.device)?)?;
            // Traces have moved the snapshot.
            machine.rewind()?;
            requests = again;
            requests.sort_by_key(|request| request.fault.launch);
        }
        Ok(())
    }

    fn step(
        &self,
        machine: &mut Machine<'s>,
        block_replay: &mut Option<BlockReplay>,
        views: &mut Views,
        step: &Step<'s>,
    ) -> Result<()> {
        let script = self.script;
        match *step {
            Step::Change(ref op) => {
                views.before_change(&*machine.device, op)?;
                machine.change(op)?;
                Ok(views.after_change(&*machine.device, op)?)
            }
            Step::Read(index) => {
                let expected = &self.baseline.reads[index];
                Ok(views.read(
                    &*machine.device,
                    &self.baseline.reference,
                    expected,
                    &self.settings.tolerance,
                )?)
            }
            Step::Launch(index) => {
                let (launch, limits) =
                    (&script.launches[index], self.baseline.limits(script, index));
                let Some(call) =
                    launch.call().filter(|_| !views.is_idle() && suits(script, launch))
                else {
                    views.give_up();
                    return machine.step(step, limits);
                };
                let tracer = block_replay
                    .as_mut()
                    .filter(|_| self.kernel_suits_blocks(call.kernel as usize));
                let sandboxed = machine.sandboxed(call, limits);
                Ok(views.launch(
                    &*machine.device,
                    &mut machine.injector,
                    tracer.map(BlockReplay::tracer),
                    &sandboxed,
                )?)
            }
        }
    }
}

/// After a tolerable error, only the program can show what follows.
fn after_tolerable_error(evidence: &Evidence) -> Option<ReplayResult> {
    (!evidence.difference.is_none()).then_some(ReplayResult::Unsure)
}
