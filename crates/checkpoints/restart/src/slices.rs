//! Runs a launch in slices of about a quantum. One that fits into a quantum runs whole, with its own code.
//!
//! The host must wait for a slice to learn its time. It needn't for a whole launch whose time is known.

use crate::confidence::{PaceConfidence, is_far_longer};
use crate::overlap::Overlap;
use crate::slice_run::{MAX_SLICE_BLOCKS, SliceRun};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::time::{Duration, Instant};
use warpguard_device::{self as device, Device, DeviceKind, KernelId, LaunchShape};
use warpguard_ir::analysis::used_parameters;
use warpguard_passes::Prepared;
use warpguard_passes::{slice, slice_of};
use warpguard_protect::{LiveProtection, Slice};
use warpguard_runtime::{Launch, Launched, Ptx, PtxLaunch, State, Stop, Supervisor};
use warpguard_store::Pace;

/// Marks the ID of a kernel's sliced build.
const SLICED: u32 = 1 << 30;
/// The slices that a GPU works on at once.
const LANES: usize = 4;
/// A slice that ends with a vote is this many times as long as the shortest such.
const SLICE_TO_VOTE_RATIO: u32 = 4;
/// The host waits for the launches that it has left running once they add up to so many quanta. That
/// bounds the wait for a checkpoint, and shows if they have become slower.
const QUANTA_AHEAD: u32 = 32;

/// A kernel's compiled builds, and what has been measured of it.
pub struct Kernel {
    pub name: String,
    whole: KernelId,
    /// The build that can run a part of the grid, or why there is none. It is made when it is first
    /// needed.
    sliced: Option<Result<(Prepared, KernelId), String>>,
    used_params: Vec<Range<usize>>,
    paces: HashMap<LaunchShape, (Pace, MinSliceTime, PaceConfidence)>,
}

/// The least time that a slice takes when each ends with a vote on all memory. If that time filled
/// the quantum, slices would shrink to one wave, and nearly all the time would go into votes.
#[derive(Default)]
struct MinSliceTime {
    /// The first slice doesn't count, since its replicas are compiled in it.
    is_compiled: bool,
    shortest: Option<Duration>,
}

impl MinSliceTime {
    fn note(&mut self, took: Duration) {
        if std::mem::replace(&mut self.is_compiled, true) {
            self.shortest = Some(self.shortest.map_or(took, |shortest| shortest.min(took)));
        }
    }

    /// The quantum, lengthened where votes would take too much of it. A quantum of 0 is kept, since
    /// it asks for single waves.
    fn stretch(&self, quantum: Duration) -> Duration {
        self.shortest
            .filter(|_| !quantum.is_zero())
            .map_or(quantum, |shortest| quantum.max(shortest * SLICE_TO_VOTE_RATIO))
    }
}

pub struct Slicer {
    kernels: HashMap<u32, Kernel>,
    quantum: Duration,
    /// The blocks that the CPU device runs at once.
    threads: u64,
    /// Whether a short launch may still be running when its call returns.
    pub may_leave_running: bool,
    /// The expected time of the launches that were left running since the host last waited here.
    ahead: Duration,
}

impl Kernel {
    /// The parameters, with zeros for the bytes that the kernel never reads, since padding may hold
    /// anything.
    pub fn significant(&self, params: &[u8]) -> Vec<u8> {
        let mut kept = vec![0; params.len()];
        for range in &self.used_params {
            kept.get_mut(range.clone())
                .into_iter()
                .for_each(|bytes| bytes.copy_from_slice(&params[range.clone()]));
        }
        kept
    }
}

impl Slicer {
    pub fn new(quantum: Duration, threads: usize) -> Slicer {
        let (kernels, may_leave_running, ahead) = Default::default();
        Slicer { kernels, quantum, threads: threads as u64, may_leave_running, ahead }
    }

    /// The kernel with this ID, if its launches in this shape have been timed and need no slices.
    pub fn known_to_be_short(&self, id: u32, shape: &LaunchShape) -> Option<&Kernel> {
        let kernel = self.kernels.get(&id)?;
        let (pace, _, confidence) = kernel.paces.get(shape)?;
        let is_short = pace.blocks(self.quantum) >= shape.grid.count();
        (confidence.is_established() && is_short).then_some(kernel)
    }

    /// Waits for all earlier work, so that the next slice can be timed. If the launches that were left
    /// running take far longer than expected, all kernels are timed anew.
    fn catch_up(&mut self, device: &dyn Device) -> device::Result<()> {
        let (started, expected) = (Instant::now(), std::mem::take(&mut self.ahead));
        device.synchronize()?;
        if !expected.is_zero() && is_far_longer(started.elapsed(), expected) {
            let paces = self.kernels.values_mut().flat_map(|kernel| kernel.paces.values_mut());
            paces.for_each(|(_, _, confidence)| *confidence = PaceConfidence::default());
        }
        Ok(())
    }

    /// Starts a whole launch without waiting for it, if it is known to be short.
    fn leave_running(
        &mut self,
        state: State,
        protection: Option<&mut LiveProtection>,
        launch: &PtxLaunch,
    ) -> Result<Option<SliceRun>, Stop> {
        let (quantum, end) = (self.quantum, launch.shape.grid.count());
        let is_allowed = self.may_leave_running && self.ahead < QUANTA_AHEAD * quantum;
        let kernel = self.kernel(state.device, launch.code)?;
        let params = kernel.significant(launch.params);
        let Some((pace, _, confidence)) = kernel.paces.get_mut(&launch.shape) else {
            return Ok(None);
        };
        if !confidence.trusts_launch(params) {
            pace.forget();
        }
        let Some(time) = pace.time(end).filter(|_| is_allowed && pace.blocks(quantum) >= end)
        else {
            return Ok(None);
        };
        let launched = protection.map(|protection| protection.launch(state, launch)).transpose()?;
        if launched != Some(Launched::BySupervisor) {
            state.device.launch(kernel.whole, &launch.shape, launch.params)?;
        }
        self.ahead += time;
        let unprotected =
            if let Some(Launched::Uncovered(reason)) = launched { Some(reason) } else { None };
        Ok(Some(SliceRun { end, slices: 1, unprotected, ..SliceRun::default() }))
    }

    pub fn kernel(
        &mut self,
        device: &dyn Device,
        Ptx { id, prepared, .. }: Ptx,
    ) -> device::Result<&mut Kernel> {
        Ok(match self.kernels.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let name = prepared.name().to_owned();
                let used_params = used_parameters(prepared.kernel());
                let whole = device.compile(&prepared.to_ptx(), &name)?;
                entry.insert(Kernel {
                    name,
                    whole,
                    sliced: None,
                    used_params,
                    paces: HashMap::new(),
                })
            }
        })
    }

    /// Runs blocks from `start` on: one slice, or overlapping ones until a checkpoint `is_due`.
    pub fn run(
        &mut self,
        state: State,
        mut protection: Option<&mut LiveProtection>,
        launch: &PtxLaunch,
        start: u64,
        is_due: impl Fn() -> bool,
    ) -> Result<SliceRun, Stop> {
        let (device, shape, quantum, threads) =
            (state.device, launch.shape, self.quantum, self.threads);
        if start == 0
            && let Some(run) = self.leave_running(state, protection.as_deref_mut(), launch)?
        {
            return Ok(run);
        }
        self.catch_up(device)?;
        let kernel = self.kernel(device, launch.code)?;
        let params = kernel.significant(launch.params);
        let (pace, min_time, confidence) = match kernel.paces.entry(shape) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let wave = match device.info().kind {
                    DeviceKind::Cpu => threads,
                    DeviceKind::Cuda => u64::from(
                        device.resources(kernel.whole, &shape)?.resident * device.info().sm_count,
                    ),
                };
                let mut confidence = PaceConfidence::default();
                confidence.trusts_launch(params);
                entry.insert((Pace::new(wave), MinSliceTime::default(), confidence))
            }
        };
        let total = shape.grid.count();
        let mut blocks =
            start..total.min(start + pace.blocks(min_time.stretch(quantum)).min(MAX_SLICE_BLOCKS));
        let make = || {
            let module = slice(launch.code.prepared).map_err(|refusal| refusal.to_string())?;
            let compiled = device
                .compile(&module.to_ptx(), &kernel.name)
                .map_err(|error| error.to_string())?;
            Ok((module, compiled))
        };
        let timed =
            protection.as_ref().is_some_and(|protection| protection.policy().deadline.is_some());
        let sliced = match () {
            () if blocks == (0..total) => Ok(None),
            () if shape.cooperative => Err("it is cooperative".to_owned()),
            () if timed && start == 0 => Err("--deadline is for a whole launch".to_owned()),
            () => kernel.sliced.get_or_insert_with(make).as_ref().map(Some).map_err(String::clone),
        };
        let (sliced, whole) = match sliced {
            Ok(sliced) => (sliced, None),
            Err(why) if start > 0 => {
                return Err(Stop::Refused(format!(
                    "`{}` can't go on from block {start}: {why}",
                    kernel.name
                )));
            }
            Err(why) => (None, Some(why)),
        };
        if let Some(&(_, compiled)) = sliced
            && protection.is_none()
            && !quantum.is_zero()
            && pace.under_way(quantum).is_some()
        {
            // The CPU device ends each launch before it starts the next.
            let lanes = if device.info().kind == DeviceKind::Cpu { 1 } else { LANES };
            let overlap = Overlap::new(pace, quantum, lanes, start..total);
            return run_overlapped(device, overlap, compiled, &kernel.name, launch, is_due);
        }
        blocks.end = if sliced.is_some() { blocks.end } else { total };
        let (slice_shape, params) = sliced
            .map_or((shape, launch.params.into()), |_| slice_of(&shape, launch.params, &blocks));

        let started = Instant::now();
        let mut run = || {
            let launched = match (protection.as_deref_mut(), sliced) {
                (None, _) => Launched::LeftToRuntime,
                (Some(protection), None) => protection.launch(state, launch)?,
                (Some(protection), Some((prepared, _))) => {
                    let code = Ptx::new(launch.code.id | SLICED, prepared);
                    let part = Launch { code, shape: slice_shape, params: &params[..], ..*launch };
                    protection.launch_slice(
                        state,
                        Slice { launch: part, original: launch.code.prepared, first_block: start },
                    )?
                }
            };
            if launched != Launched::BySupervisor {
                device.launch(
                    sliced.map_or(kernel.whole, |&(_, compiled)| compiled),
                    &slice_shape,
                    &params,
                )?;
            }
            device.synchronize()?;
            Ok(launched)
        };
        let launched = run().map_err(|error| match sliced {
            Some(_) => explain_block_index(error, device, &shape, start),
            None => error,
        })?;
        let took = started.elapsed();
        pace.note(blocks.end - start, took);
        if sliced.is_none() {
            confidence.note(took, min_time.stretch(quantum));
        }
        if launched == Launched::BySupervisor
            && protection.is_some_and(|protection| !protection.has_unchecked_launch())
        {
            min_time.note(took);
        }
        let unprotected =
            if let Launched::Uncovered(reason) = launched { Some(reason) } else { None };
        Ok(SliceRun { end: blocks.end, slices: 1, longest: took, unprotected, whole })
    }
}

/// `sliced` is the sliced build of the kernel `name`.
fn run_overlapped(
    device: &dyn Device,
    mut overlap: Overlap,
    sliced: KernelId,
    name: &str,
    launch: &PtxLaunch,
    is_due: impl Fn() -> bool,
) -> Result<SliceRun, Stop> {
    let mut latest = overlap.left.start;
    let outcome = device.launch_pipelined(overlap.lanes, &mut |running| {
        let blocks = overlap.next(running, Instant::now(), &is_due)?;
        latest = blocks.start;
        let (shape, params) = slice_of(&launch.shape, launch.params, &blocks);
        Some((sliced, shape, params))
    });
    match (outcome, overlap.finish()) {
        // To the program, a launch that is refused has changed nothing.
        (Err(device::Error::InvalidLaunch(why)), SliceRun { slices: 2.., .. }) => {
            Err(Stop::Refused(format!("`{name}` can't go on: {why}")))
        }
        (Err(error), _) => Err(explain_block_index(error.into(), device, &launch.shape, latest)),
        (Ok(()), result) => Ok(result),
    }
}

/// Adds to a fault's message how to find the block in the whole grid. The CPU device counts blocks
/// from the start of the slice, which is `start`.
fn explain_block_index(
    mut stop: Stop,
    device: &dyn Device,
    shape: &LaunchShape,
    start: u64,
) -> Stop {
    if let Stop::Device(device::Error::Fault { message, .. }) = &mut stop
        && device.info().kind == DeviceKind::Cpu
    {
        *message += &format!(
            "; that is its block in a slice, so add {start} for the linear index in the grid of {}",
            shape.grid
        );
    }
    stop
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slices that 10,000 waves of 10 µs take, if each pays 3 ms for a vote and the first 2 s more.
    fn slices(quantum: Duration) -> u64 {
        let (mut pace, mut min_time, mut done, mut count) =
            (Pace::new(1), MinSliceTime::default(), 0, 0);
        while done < 10_000 {
            let waves = pace.blocks(min_time.stretch(quantum));
            let compiling = if count == 0 { 2_000_000 } else { 0 };
            let took = Duration::from_micros(compiling + 3000 + 10 * waves);
            assert!(count == 0 || took < Duration::from_millis(13), "{took:?}");
            pace.note(waves, took);
            min_time.note(took);
            (done, count) = (done + waves, count + 1);
        }
        count
    }

    #[test]
    fn slices_outgrow_a_vote_that_is_longer_than_the_quantum() {
        assert!(slices(Duration::from_millis(1)) < 20);
        assert_eq!(slices(Duration::ZERO), 10_000);
    }
}
