//! Implements [`NativeDevice`] for a GPU.

use crate::CudaDevice;
use crate::driver::{Driver, Failure, Handle};
use crate::locked_device::LockedDevice;
use crate::pages::Builtin;
use crate::sets::Set;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use warpguard_device::native::{Call, GraphId, Loader, Occupancy, Place, VariableCopy};
use warpguard_device::{Dim3, Error, LaunchShape, NativeDevice, Result};

/// The threads in a block of `occupy.ptx`. Whole blocks fill the SM of any GPU.
const OCCUPYING_THREADS: u32 = 512;
/// How long the host waits for those blocks to start.
const START_TIME: Duration = Duration::from_millis(50);
/// The most copies that `copy_many.ptx` takes, and the most bytes for which it is worth using.
const COPIES_IN_KERNEL: usize = 170;
const LONGEST_IN_KERNEL: u64 = 16 << 10;

impl LockedDevice<'_> {
    fn set(&self, set: u32) -> Result<Set> {
        let found = self.session.sets.chosen.get(set as usize).map(|(_, set)| *set);
        found.ok_or_else(|| Error::Failed(format!("the GPU has no set {set} of SMs")))
    }

    fn call_on(&mut self, stream: Handle, call: &Call) -> Result<()> {
        let function = self.kernels.function(self.driver, self.info, call)?;
        function.launch(self.driver, stream, call)
    }

    /// See [`NativeDevice::ends_on_set`].
    fn ends_on_set(&mut self, gpu: i32, call: &Call, set: u32, patience: u64) -> Result<bool> {
        let (driver, sets) = (self.driver, &mut self.session.sets);
        let all = 0..sets.group_count(driver, gpu);
        let free = sets.chosen.get(set as usize).map_or(&[][..], |(groups, _)| groups);
        let others: Vec<u32> = all.filter(|group| !free.contains(group)).collect();
        let others = sets.get(driver, gpu, &others)?;
        self.session.wait(driver)?;
        let address = self.session.stage(driver, 12)?;
        // SAFETY: `stage` gave room for three aligned words, which only the kernel shares.
        let [released, started, timed_out] = unsafe { &*(address as *const [AtomicU32; 3]) };
        [released, started, timed_out].iter().for_each(|flag| flag.store(0, SeqCst));
        let blocks = others.sms * (self.info.threads_per_sm / OCCUPYING_THREADS);
        let shape = LaunchShape::new(Dim3::new(blocks, 1, 1), Dim3::new(OCCUPYING_THREADS, 1, 1));
        let (info, params) = (self.info, [address, patience].map(u64::to_le_bytes).concat());
        self.builtin(Builtin::Occupy)?.start(driver, info, others.stream, &shape, &params)?;
        let begun = Instant::now();
        while started.load(SeqCst) < blocks && begun.elapsed() < START_TIME {
            std::hint::spin_loop();
        }
        let were_occupied = started.load(SeqCst) == blocks;
        let ran = self.call_on(self.session.stream, call);
        let ran = ran.and_then(|()| Ok(self.session.wait(driver)?));
        let has_ended_in_time = were_occupied && timed_out.load(SeqCst) == 0;
        released.store(1, SeqCst);
        // SAFETY: the stream is ours.
        unsafe { driver.cuStreamSynchronize(others.stream) }?;
        ran.map(|()| has_ended_in_time)
    }
}

/// Ends the capture of a stream, and returns the executable graph.
fn instantiate(driver: &Driver, stream: Handle) -> std::result::Result<Handle, Failure> {
    let (mut graph, mut executable) = (0, 0);
    // SAFETY: the stream is ours, and the executable graph doesn't need the one that it came from.
    unsafe {
        driver.cuStreamEndCapture(stream, &mut graph)?;
        let made = driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0);
        driver.cuGraphDestroy(graph).and(made).map(|()| executable)
    }
}

impl NativeDevice for CudaDevice {
    fn groups(&self) -> u32 {
        let count =
            |locked: LockedDevice| locked.session.sets.group_count(locked.driver, self.gpu());
        self.with_lock(|locked| Ok(count(locked))).unwrap_or(0)
    }

    fn divide(&self, sets: &[Vec<u32>]) -> Result<Vec<u32>> {
        self.with_lock(|LockedDevice { driver, session, .. }| {
            session.sets.group_count(driver, self.gpu());
            session.sets.chosen.clear();
            for groups in sets {
                let set = session.sets.get(driver, self.gpu(), groups)?;
                session.sets.chosen.push((groups.clone(), set));
            }
            Ok(session.sets.chosen.iter().map(|(_, set)| set.sms).collect())
        })
    }

    fn call(&self, call: &Call, place: Place) -> Result<()> {
        self.with_lock_unjoined(|mut locked| {
            let (driver, main) = (locked.driver, locked.session.stream);
            match place {
                Place::Mirror(mirror) => {
                    locked.session.sets.fork(driver, main)?;
                    locked.call_on(locked.set(mirror)?.stream, call)
                }
                Place::Set(set) => {
                    locked.session.sets.join(driver, main)?;
                    let set = locked.set(set)?;
                    set.order(driver, main, set.stream)?;
                    let launched = locked.call_on(set.stream, call);
                    set.order(driver, set.stream, main)?;
                    launched
                }
                Place::Anywhere => {
                    locked.session.sets.join(driver, main)?;
                    locked.call_on(main, call)
                }
            }
        })
    }

    fn occupancy(&self, call: &Call) -> Result<Occupancy> {
        self.with_lock_unjoined(|LockedDevice { driver, info, kernels, .. }| {
            kernels.function(driver, info, call)?.occupancy(driver, call)
        })
    }

    fn ends_on_set(&self, call: &Call, set: u32, patience: u64) -> Result<bool> {
        self.with_lock(|mut locked| locked.ends_on_set(self.gpu(), call, set, patience))
    }

    /// A module of cuDNN has hundreds of small variables, so one kernel copies many.
    fn copy_variables(&self, copies: &mut dyn Iterator<Item = VariableCopy>) -> Result<()> {
        let (short, others): (Vec<_>, Vec<_>) =
            copies.partition(|copy| copy.is_global && copy.len <= LONGEST_IN_KERNEL);
        if short.is_empty() && others.is_empty() {
            return Ok(());
        }
        self.with_lock(|mut locked| {
            let (driver, info, stream) = (locked.driver, locked.info, locked.session.stream);
            for VariableCopy { to, from, len, .. } in others {
                // SAFETY: the driver checks that both ends are device memory.
                unsafe { driver.cuMemcpyDtoDAsync_v2(to, from, len, stream) }?;
            }
            for copies in short.chunks(COPIES_IN_KERNEL) {
                let words = copies.iter().flat_map(|copy| [copy.to, copy.from, copy.len]);
                let mut params: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
                params.resize(24 * COPIES_IN_KERNEL, 0);
                let shape =
                    LaunchShape::new(Dim3::new(copies.len() as u32, 1, 1), Dim3::new(1024, 1, 1));
                locked.builtin(Builtin::CopyMany)?.start(driver, info, stream, &shape, &params)?;
            }
            Ok(())
        })
    }

    fn read_variable(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.with_lock(|LockedDevice { driver, session, .. }| {
            let (to, len) = (data.as_mut_ptr() as u64, data.len() as u64);
            // SAFETY: the driver checks the variable, and `data` outlives the wait.
            unsafe { driver.cuMemcpyDtoHAsync_v2(to, address, len, session.stream) }?;
            Ok(session.wait(driver)?)
        })
    }

    fn loader(&self) -> Option<&dyn Loader> {
        Some(self)
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<GraphId> {
        self.with_lock(|LockedDevice { driver, session, .. }| {
            let mode = CU_STREAM_CAPTURE_MODE_RELAXED as i32;
            // SAFETY: the stream is ours.
            Ok(unsafe { driver.cuStreamBeginCapture_v2(session.stream, mode) }?)
        })?;
        let outcome = work();
        self.with_lock(|LockedDevice { driver, session, .. }| {
            let executable = instantiate(driver, session.stream);
            outcome?;
            session.graphs.push(executable?);
            Ok(GraphId(session.graphs.len() as u32 - 1))
        })
    }

    fn launch_graph(&self, graph: GraphId) -> Result<()> {
        self.with_lock(|LockedDevice { driver, session, .. }| {
            // SAFETY: the graph and the stream are ours.
            Ok(unsafe { driver.cuGraphLaunch(session.graphs[graph.0 as usize], session.stream) }?)
        })
    }

    /// Each call has a stream of its own in place of the main one.
    fn side_by_side(&self, count: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
        let (main, streams) = self.with_lock(|LockedDevice { driver, session, .. }| {
            Ok((session.stream, session.begin_fork(driver, count)?))
        })?;
        let outcome = streams.into_iter().enumerate().try_for_each(|(index, stream)| {
            self.with_lock_unjoined(|locked| {
                Ok(_ = std::mem::replace(&mut locked.session.stream, stream))
            })?;
            work(index)
        });
        let joined = self.with_lock_unjoined(|LockedDevice { driver, session, .. }| {
            session.stream = main;
            Ok(session.end_fork(driver, count)?)
        });
        outcome.and(joined)
    }

    fn free_graph(&self, graph: GraphId) {
        let _ = self.with_lock_unjoined(|LockedDevice { driver, session, .. }| {
            let executable = std::mem::take(&mut session.graphs[graph.0 as usize]);
            // SAFETY: the graph is ours, and the driver lets its launches end first.
            Ok(unsafe { driver.cuGraphExecDestroy(executable) }?)
        });
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn ptxas_takes_its_kernels() {
        warpguard_testkit::assemble(include_str!("copy_many.ptx"), "sm_90").unwrap();
        warpguard_testkit::assemble(include_str!("occupy.ptx"), "sm_90").unwrap();
    }
}
