//! Runs cases on a device, again with more room where they need it.

mod ending;
mod pipeline;
mod region;
mod tune;

use crate::outcome::{EXCERPT, Limits, Outcome, Ran};
use crate::{Batch, Error, Result, Times};
use ending::{Needs, Report};
use region::Region;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;
use tune::Tuning;
use warpguard_device::{Device, DeviceKind, Dim3, KernelId, LaunchShape};
use warpguard_wasm::abi::{Header, Launch, NARROW_STEPS, REGISTERS, Ticket};
use warpguard_wasm::{Build, KERNEL, MAX_MEMORY, Program, Room};

/// The most output of one launch, unless it has a single case.
const OUTPUT_BYTES: usize = 104 << 20;
/// Up to this many instructions compile as a whole within seconds, to the fastest code.
const SMALL_MODULE: usize = 10_000;

#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    pub limits: Limits,
    /// The heap and the added stack of a case's first run. By default, the program decides.
    pub first_room: Option<u32>,
    /// By default, the fastest that is measured.
    pub block_size: Option<u32>,
    /// Transfers and kernels take turns, so that each can be timed.
    pub no_overlap: bool,
}

type Prepared = (KernelId, LaunchShape, Vec<u8>);

pub struct Machine<'a> {
    device: &'a dyn Device,
    program: &'a Program<'a>,
    settings: Settings,
    first: Needs,
    kernels: HashMap<Build, KernelId>,
    image: u64,
    inputs: Region,
    outputs: Region,
    work: Region,
    /// For each case's output in a first run. It follows what cases have needed.
    output_room: usize,
    tuning: Tuning,
    times: Times,
    /// The cases that needed more memory, and the most that served one.
    grown: (u64, u32),
}

/// Where the tickets lie behind a batch's inputs, and where they end.
fn packed(batch: &Batch) -> (usize, usize) {
    (batch.inputs.len(), batch.inputs.len() + Ticket::SIZE * batch.cases.len())
}

impl<'a> Machine<'a> {
    /// The device has nothing mapped yet.
    pub fn new(
        device: &'a dyn Device,
        program: &'a Program<'a>,
        settings: Settings,
    ) -> Result<Self> {
        let (mut room, Limits { heap, stack, .. }) = (program.first_room(), settings.limits);
        if program.layout.capacity(Room { stack, heap, calls: 0 }) > MAX_MEMORY.into() {
            return Err(Error::Input(
                "a case can have 1 GiB in all; lower --max-memory or --max-stack".into(),
            ));
        }
        if let Some(bytes) = settings.first_room {
            let stack = if program.layout.fitted { room.stack.max(bytes) } else { 0 };
            let more = |size: u32| if size > 0 { bytes } else { 0 };
            room = Room { stack, heap: more(room.heap), calls: more(room.calls) };
        }
        let mut image = Region::on_device(0);
        let address = image.reserve(device, program.layout.image.len() + 16)?;
        device.write(address, &program.layout.image)?;
        Ok(Machine {
            device,
            program,
            settings,
            first: Needs { room: ending::within(room, &settings.limits), bytewise: false },
            kernels: HashMap::new(),
            image: address,
            inputs: Region::on_device(1),
            outputs: Region::on_device(2),
            work: Region::on_device(3),
            output_room: 16 * EXCERPT,
            tuning: Tuning::new(device.info().kind, settings.block_size),
            times: Times::default(),
            grown: (0, 0),
        })
    }

    /// Runs one batch to its end.
    pub fn outcomes(&mut self, batch: Batch) -> Result<Vec<Outcome>> {
        let mut all = Vec::new();
        self.run_alone(batch, &mut |ran| {
            all.extend(ran.outcomes);
            Ok(())
        })?;
        Ok(all)
    }

    fn is_gpu(&self) -> bool {
        self.device.info().kind == DeviceKind::Cuda
    }

    /// A GPU reserves local memory for every thread that it can hold.
    fn build(&self, needs: Needs) -> Build {
        let info = self.device.info();
        let share = info.memory / 8 / u64::from(info.sm_count * info.threads_per_sm);
        let layout = &self.program.layout;
        let is_cheap = !self.is_gpu() || layout.work_bytes(needs.room) <= share;
        let is_local = needs.room == self.first.room && layout.fits_local(needs.room) && is_cheap;
        Build {
            local: is_local.then_some(needs.room),
            bytewise: needs.bytewise,
            wide_steps: self.settings.limits.steps > NARROW_STEPS,
            image: self.image,
        }
    }

    fn compile(&self, build: Build) -> Result<KernelId> {
        let module = self.program.kernel(build);
        let size: usize =
            module.definitions().map(|function| function.instructions().count()).sum();
        Ok(match size > SMALL_MODULE {
            true => self.device.compile_and_link(&module, KERNEL, REGISTERS),
            false => self.device.compile(&module, KERNEL),
        }?)
    }

    /// The launch for a batch that lies at `inputs`. Global memory for it is still to be cleared.
    fn prepare(
        &mut self,
        batch: &Batch,
        needs: Needs,
        [inputs, outputs]: [u64; 2],
        output_room: usize,
    ) -> Result<Prepared> {
        let build = self.build(needs);
        if !self.kernels.contains_key(&build) {
            let started = Instant::now();
            self.kernels.insert(build, self.compile(build)?);
            self.times.compile += started.elapsed().as_secs_f64();
        }
        let (count, block) = (batch.cases.len() as u32, self.tuning.block_size);
        let launch = Launch {
            tickets: inputs + packed(batch).0 as u64,
            count,
            inputs,
            outputs,
            output_room: output_room as u32,
            max_output: self.settings.limits.output,
            max_heap: self.settings.limits.heap,
            steps: self.settings.limits.steps,
            work: self.work.start(),
            room: needs.room,
        };
        let shape =
            LaunchShape::new(Dim3::new(count.div_ceil(block), 1, 1), Dim3::new(block, 1, 1));
        Ok((self.kernels[&build], shape, launch.params()))
    }

    /// The seconds that the device takes for `work`.
    fn timed(&self, work: impl FnOnce(&dyn Device) -> warpguard_device::Result<()>) -> Result<f64> {
        let started = self.device.start_timer()?;
        work(self.device)?;
        Ok(self.device.stop_timer(started)? as f64 * 1e-9)
    }

    /// Puts a batch on the device, with room for its outputs.
    fn upload(&mut self, batch: &Batch, output_room: usize) -> Result<[u64; 2]> {
        let (tickets, end) = packed(batch);
        let inputs = self.inputs.reserve(self.device, end)?;
        let outputs =
            self.outputs.reserve(self.device, batch.cases.len() * (Header::SIZE + output_room))?;
        self.device.write(inputs, &batch.inputs)?;
        self.device.write(
            inputs + tickets as u64,
            tune::tickets(batch, self.tuning.grouped).as_flattened(),
        )?;
        Ok([inputs, outputs])
    }

    /// One run of these cases, in as many launches as memory asks for.
    fn attempt(
        &mut self,
        batch: &Batch,
        indices: &[usize],
        needs: Needs,
        output_room: usize,
    ) -> Result<Vec<Report>> {
        let stride = Header::SIZE + output_room;
        let work = match self.build(needs).local {
            Some(_) => 0,
            None => self.program.layout.work_bytes(needs.room) as usize,
        };
        let budget =
            if self.is_gpu() { (self.device.info().memory / 8).min(8 << 30) } else { 256 << 20 };
        let at_once = (budget as usize / work.max(1)).min(OUTPUT_BYTES / stride).max(1);
        let mut reports = Vec::with_capacity(indices.len());
        for indices in indices.chunks(at_once) {
            let part = batch.select(indices.iter().copied());
            let (cleared, mut slots) = (work * indices.len(), vec![0; stride * indices.len()]);
            let start = self.work.reserve(self.device, cleared)?;
            let started = Instant::now();
            let places = self.upload(&part, output_room)?;
            let uploading = started.elapsed().as_secs_f64();
            let (kernel, shape, params) = self.prepare(&part, needs, places, output_room)?;
            let running = self.timed(|device| {
                device.fill(start, cleared as u64, 0)?;
                device.launch(kernel, &shape, &params)
            })?;
            let downloading = self.timed(|device| device.read(places[1], &mut slots))?;
            self.times.add(running, uploading + downloading);
            reports.extend(ending::reports(
                &slots,
                stride,
                needs,
                self.program,
                &self.settings.limits,
            )?);
        }
        Ok(reports)
    }

    /// The room that a first run of this many cases gets.
    fn room_for(&self, cases: usize) -> usize {
        let most = (OUTPUT_BYTES / cases.max(1)).saturating_sub(Header::SIZE) / 16 * 16;
        self.output_room.min(most).max(EXCERPT)
    }

    fn run_alone(&mut self, batch: Batch, sink: &mut dyn FnMut(Ran) -> Result<()>) -> Result<()> {
        let all: Vec<usize> = (0..batch.cases.len()).collect();
        let reports = self.attempt(&batch, &all, self.first, self.room_for(all.len()))?;
        self.complete(batch, reports, sink)
    }

    /// Runs cases again until each has ended for a reason of its own, and has all its output.
    fn complete(
        &mut self,
        batch: Batch,
        mut reports: Vec<Report>,
        sink: &mut dyn FnMut(Ran) -> Result<()>,
    ) -> Result<()> {
        while let Some(needs) = reports.iter().find_map(|report| report.again) {
            let same: Vec<usize> =
                (0..reports.len()).filter(|at| reports[*at].again == Some(needs)).collect();
            let again = self.attempt(&batch, &same, needs, self.room_for(reports.len()))?;
            same.into_iter().zip(again).for_each(|(at, report)| reports[at] = report);
        }
        for Needs { room, .. } in
            reports.iter().map(|report| report.needs).filter(|needs| needs.room != self.first.room)
        {
            self.grown =
                (self.grown.0 + 1, self.grown.1.max(room.stack.max(room.heap).max(room.calls)));
        }
        // A few large outputs are cheaper to make again than to leave room for in every case.
        let mut sizes: Vec<usize> = reports.iter().map(|report| report.output).collect();
        let typical = sizes.len() * 99 / 100;
        if let Some(size) = (!sizes.is_empty()).then(|| *sizes.select_nth_unstable(typical).1) {
            self.output_room = size.next_multiple_of(16).max(EXCERPT);
        }

        let (batch, mut first) = (Arc::new(batch), 0);
        let mut reports = reports.into_iter().peekable();
        while reports.peek().is_some() {
            let (mut count, mut room) = (0, 0);
            let mut fits = |report: &Report| {
                if !report.is_cut {
                    return true;
                }
                let wider = room.max(report.output.next_multiple_of(16));
                let fits = count == 0 || (count + 1) * wider <= OUTPUT_BYTES;
                (count, room) = if fits { (count + 1, wider) } else { (count, room) };
                fits
            };
            let mut part: Vec<Report> = std::iter::from_fn(|| reports.next_if(&mut fits)).collect();
            while let Some(needs) =
                part.iter().find(|report| report.is_cut).map(|report| report.needs)
            {
                let same = |at: &usize| part[at - first].is_cut && part[at - first].needs == needs;
                let same: Vec<usize> = (first..first + part.len()).filter(same).collect();
                for (at, report) in same.iter().zip(self.attempt(&batch, &same, needs, room)?) {
                    if report.is_cut {
                        return Err(Error::Target(
                            "the device gave a case two different results".into(),
                        ));
                    }
                    part[at - first] = report;
                }
            }
            let outcomes: Vec<_> = part.into_iter().map(|report| report.outcome).collect();
            let next = first + outcomes.len();
            sink(Ran { batch: batch.clone(), first, outcomes })?;
            first = next;
        }
        Ok(())
    }
}
