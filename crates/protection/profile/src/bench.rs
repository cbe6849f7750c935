//! Replays a script at full speed, outside the sandbox, and times it.

use crate::vote_timer::VoteTimer;
use crate::{Border, Times};
use std::ops::Range;
use std::time::Instant;
use warpguard_device::layout::mirror;
use warpguard_device::{Backing, Device, KernelId};
use warpguard_error::{Error, Result};
use warpguard_passes::Prepared;
use warpguard_protect::{
    self as protect, Event, Handled, Kernels, Launcher, Policy, Protector, Summary,
};
use warpguard_ptx::plain_name;
use warpguard_recording::Op;
use warpguard_replay::{BlackBoxes, Call, OpenCpu, Read, Script, Step, Work};

/// How finely a replay is timed. Each stop of the timer waits for the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Granularity {
    /// Launches follow each other as in the program.
    Run,
    /// Each launch is timed by itself.
    Launches,
    /// As `Launches`. Wherever memory has grown, it also times leaving the mirrors and entering
    /// them again.
    Borders,
}

/// A device with a script's kernels compiled for it, on which replays are timed.
pub struct Bench<'s> {
    pub(crate) device: Box<dyn Device>,
    pub(crate) script: &'s Script<'s>,
    /// The build of each of the script's kernels.
    pub(crate) kernels: Vec<KernelId>,
    pub(crate) black_boxes: BlackBoxes,
    /// For some launches, another build to run instead.
    pub(crate) substitutes: Vec<Option<KernelId>>,
    protection: Option<(Protector, Box<dyn Launcher + Send>)>,
    /// Whether the protector takes part in the replay that is under way.
    protects: bool,
    /// The kernel of the latest launch.
    pub latest: Option<usize>,
    /// Whether protection has refused the latest event.
    pub refused: bool,
    buffer: Vec<u8>,
}

/// Compiles each kernel of a script, as `build` gives it and without its `printf`.
pub(crate) fn compile_all(
    device: &dyn Device,
    script: &Script,
    build: impl Fn(usize) -> Result<Prepared>,
) -> Result<Vec<KernelId>> {
    let compile = |(index, kernel): (usize, &warpguard_replay::Kernel)| {
        let module = warpguard_passes::silence(build(index)?).to_ptx();
        let within = |error| {
            Error::from(error).within(&format!("the kernel `{}`", plain_name(&kernel.name)))
        };
        device.compile(&module, &kernel.name).map_err(within)
    };
    script.kernels.iter().enumerate().map(compile).collect()
}

impl<'s> Bench<'s> {
    /// The script must already have been replayed in the sandbox, since a bad one could harm the
    /// device.
    pub fn new(device: Box<dyn Device>, script: &'s Script<'s>) -> Result<Self> {
        device.map(script.extent.clone(), Backing::Device)?;
        let calls = script.launches.iter().filter_map(|launch| launch.call());
        calls
            .map(|call| call.stack_limit)
            .chain(script.stack_limit)
            .max()
            .map_or(Ok(()), |limit| device.reserve_stack(limit))?;
        let kernels = compile_all(&*device, script, |at| Ok(script.kernels[at].prepared.clone()))?;
        let black_boxes = BlackBoxes::load(&*device, script)?;
        Ok(Bench {
            device,
            script,
            kernels,
            black_boxes,
            substitutes: Vec::new(),
            protection: None,
            protects: false,
            latest: None,
            refused: false,
            buffer: Vec::new(),
        })
    }

    /// Prepares for plans that need no more mirrors than `policy`, and share its other settings.
    pub fn add_protection(&mut self, policy: &Policy, open_cpu: OpenCpu) -> Result<()> {
        let mut protector = Protector::new(policy.clone(), Box::new(open_cpu))?;
        protector.reserve(&*self.device, &self.script.extent)?;
        self.black_boxes.introduce(&mut protector);
        self.protection = Some((protector, warpguard_protect::launcher(policy)));
        Ok(())
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// What protection did in the latest replay that had any.
    pub fn summary(&self) -> Summary {
        self.protection
            .as_ref()
            .map(|(protector, _)| protector.summary().clone())
            .unwrap_or_default()
    }

    /// Replays once without timing, and gives `visit` the index and the bytes of each read.
    pub fn replay_reads(
        &mut self,
        mut visit: impl FnMut(usize, &Read, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let script = self.script;
        self.reset_variables()?;
        for step in self.black_boxes.steps(script) {
            match *step {
                Step::Change(ref op) => op.store(&*self.device)?,
                Step::Launch(index) => match script.launches[index].call() {
                    Some(call) => self.launch(index, call)?,
                    None => _ = self.launch_black_box(index)?,
                },
                Step::Read(index) => {
                    let read = &script.reads[index];
                    self.buffer.resize(read.len as usize, 0);
                    self.device.read(read.address, &mut self.buffer)?;
                    visit(index, read, &self.buffer)?;
                }
            }
        }
        Ok(self.device.synchronize()?)
    }

    /// Times one replay, which is protected if there is a `plan`.
    pub fn replay(&mut self, plan: Option<&Kernels>, granularity: Granularity) -> Result<Times> {
        let (script, mut mirrors) = (self.script, 1);
        self.protects = plan.is_some();
        if let Some(((protector, _), plan)) = self.protection.as_mut().zip(plan) {
            protector.start_over(plan.clone());
            mirrors = protector.mirrors();
        }
        let Range { start, end } = script.extent;
        (0..mirrors).try_for_each(|copy| self.device.fill(start + mirror(copy), end - start, 0))?;
        self.reset_variables()?;
        let mut steps = self.black_boxes.steps(script);
        let mut run =
            Run { bench: self, granularity, times: Times::default(), running: None, extent: 0..0 };
        steps.try_for_each(|step| run.step(step))?;
        if run.bench.has_unchecked_launch() {
            run.start()?;
            run.bench.feed(Event::End)?;
        }
        run.stop().map(|()| run.times)
    }

    /// Whether the replay is protected, and has launches that no vote has covered yet.
    fn has_unchecked_launch(&self) -> bool {
        let protection = self.protection.as_ref().filter(|_| self.protects);
        protection.is_some_and(|(protector, _)| protector.has_unchecked_launch())
    }

    fn reset_variables(&mut self) -> Result<()> {
        self.black_boxes
            .first_operations(self.script)
            .iter()
            .try_for_each(|op| self.store(&op.borrowed()))?;
        Ok(self.black_boxes.distribute(&*self.device)?)
    }

    /// Runs a launch that has no PTX, if it can. Returns whether it has.
    fn launch_black_box(&mut self, index: usize) -> Result<bool> {
        // The launch borrows them while the protector is fed.
        let (black_boxes, script) = (std::mem::take(&mut self.black_boxes), self.script);
        let mut launch = || {
            black_boxes.prepare(&*self.device, script, index)?;
            let handled =
                self.feed(Event::Launch(black_boxes.for_protector(script, index).into()))?;
            Ok(handled == Some(Handled::Fully)
                || black_boxes.launch(&*self.device, script, index)?)
        };
        let has_run = launch();
        (self.black_boxes, self.latest) = (black_boxes, None);
        has_run
    }

    /// Passes an event to the protector. Returns `None` in a replay without protection.
    fn feed(&mut self, event: Event) -> Result<Option<Handled>> {
        self.feed_through(event, |protector, device, launcher, event| {
            protector.feed(device, launcher, event)
        })
    }

    /// As [`feed`](Self::feed), through a function that may wrap the usual launcher.
    fn feed_through(
        &mut self,
        event: Event,
        feed: impl FnOnce(
            &mut Protector,
            &dyn Device,
            &mut dyn Launcher,
            Event,
        ) -> protect::Result<Handled>,
    ) -> Result<Option<Handled>> {
        let Some((protector, launcher)) = self.protection.as_mut().filter(|_| self.protects) else {
            return Ok(None);
        };
        if !self.script.prepare_protector(protector, &event) {
            return Ok(Some(Handled::Fully));
        }
        let handled = feed(protector, &*self.device, &mut **launcher, event);
        protector.take_output();
        self.refused = matches!(handled, Err(protect::Error::Refused(_)));
        Ok(Some(handled?))
    }

    /// The nanoseconds that `work` takes on the device.
    fn time(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<u64> {
        let started = self.device.start_timer()?;
        work(self)?;
        Ok(self.device.stop_timer(started)?)
    }

    fn store(&mut self, op: &Op<&[u8]>) -> Result<()> {
        op.store(&*self.device)?;
        self.feed(Event::Changed(op)).map(drop)
    }

    fn launch(&mut self, index: usize, call: &Call) -> Result<()> {
        let Call { kernel, shape, ref params, .. } = *call;
        self.latest = Some(kernel as usize);
        if self.feed(Event::Launch(self.script.ptx_launch(call).into()))? != Some(Handled::Fully) {
            let substitute = self.substitutes.get(index).copied().flatten();
            self.device.launch(
                substitute.unwrap_or(self.kernels[kernel as usize]),
                &shape,
                params,
            )?;
        }
        Ok(())
    }
}

/// A replay that is being timed.
struct Run<'b, 's> {
    bench: &'b mut Bench<'s>,
    granularity: Granularity,
    times: Times,
    /// When the timer of device time was started, if it is running.
    running: Option<Instant>,
    /// The program's memory when a border was last timed.
    extent: Range<u64>,
}

impl Run<'_, '_> {
    fn start(&mut self) -> Result<()> {
        if self.running.is_none() {
            self.running = Some(self.bench.device.start_timer()?);
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        let Some(started) = self.running.take() else { return Ok(()) };
        let took = self.bench.device.stop_timer(started)?;
        self.add(took);
        Ok(())
    }

    fn add(&mut self, took: u64) {
        self.times.device += took;
        self.times.launches.last_mut().into_iter().for_each(|latest| *latest += took);
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let script = self.bench.script;
        match *step {
            Step::Change(ref op) => {
                self.bench.feed(Event::WillChange(op))?;
                match op {
                    Op::Fill { .. } | Op::Copy { .. } | Op::Free { .. } => self.bench.store(op)?,
                    Op::Write { .. } => {
                        self.stop()?;
                        self.times.to_device += self.bench.time(|bench| bench.store(op))?;
                    }
                    _ => self.stop().and_then(|()| self.bench.store(op))?,
                }
            }
            Step::Read(index) => {
                let read = &script.reads[index];
                if self.bench.protects {
                    self.vote(read.address, read.len)?;
                }
                self.stop()?;
                if !read.implied {
                    self.bench.buffer.resize(read.len as usize, 0);
                    let copy = |bench: &mut Bench| {
                        Ok(bench.device.read(read.address, &mut bench.buffer)?)
                    };
                    self.times.to_host += self.bench.time(copy)?;
                }
            }
            Step::Launch(index) => {
                if index == script.labels.start && index > 0 {
                    self.leave_out_warm_up()?;
                }
                if self.granularity > Granularity::Run {
                    self.stop()?;
                    self.times.launches.push(0);
                }
                self.start()?;
                match &script.launches[index].work {
                    Work::Kernel(call) => self.bench.launch(index, call)?,
                    Work::Opaque(opaque) => {
                        // A time from another kind of device would mean nothing here.
                        let same =
                            script.recording.header().device == Some(self.bench.device.info().kind);
                        let has_run = self.bench.launch_black_box(index)?;
                        self.add(if same && !has_run { opaque.nanos } else { 0 });
                    }
                }
                if self.granularity > Granularity::Run {
                    self.stop()?;
                }
                if self.granularity == Granularity::Borders {
                    self.time_border(index)?;
                }
            }
        }
        Ok(())
    }

    /// Forgets the times so far, which are those of the work before the program's mark.
    fn leave_out_warm_up(&mut self) -> Result<()> {
        // Its votes are done now. Protection that was active stays so, as in a program's steady state.
        if self.bench.has_unchecked_launch() {
            self.bench.feed(Event::Suspend)?;
            self.bench.feed(Event::Resume)?;
        }
        self.stop()?;
        let Times { device, to_device, to_host, launches, .. } = &mut self.times;
        (*device, *to_device, *to_host) = (0, 0, 0);
        launches.fill(0);
        Ok(())
    }

    /// Times the vote before a read. Its comparison counts as device time, and fetching its answer
    /// as a copy to the host.
    fn vote(&mut self, address: u64, len: u64) -> Result<()> {
        self.start()?;
        let (running, mut ended) = (&mut self.running, None);
        self.bench.feed_through(
            Event::Read { address, len, data: None },
            |protector, device, launcher, event| {
                protector.feed(
                    device,
                    &mut VoteTimer { launcher, running, ended: &mut ended },
                    event,
                )
            },
        )?;
        if let Some((took, since)) = ended {
            self.add(took);
            self.times.to_host += since.elapsed().as_nanos() as u64;
        }
        Ok(())
    }

    /// Times the border after a launch. Only a protected launch leaves anything to vote on, so
    /// other launches take over the latest border.
    fn time_border(&mut self, launch: usize) -> Result<()> {
        let script = self.bench.script;
        let extent = script.launches[launch].call().map_or(&script.extent, |call| &call.extent);
        let unvoted = self.bench.has_unchecked_launch();
        let mut border = self.times.borders.last().copied().unwrap_or_default();
        if unvoted && *extent != self.extent && launch >= script.labels.start {
            self.extent = extent.clone();
            border = Border {
                leave: self.bench.time(|bench| bench.feed(Event::Suspend).map(drop))?,
                enter: self.bench.time(|bench| bench.feed(Event::Resume).map(drop))?,
            };
        }
        self.times.borders.push(border);
        Ok(())
    }
}
