//! Runs cases on a device. A case that runs out of memory or of room for its output is run again
//! with more.

mod ending;
mod pipeline;
mod region;
mod tune;

use crate::engine::BatchOutcomes;
use crate::outcome::{EXCERPT, Limits, Outcome};
use crate::{Batch, Error, Result, Times};
use ending::{Report, Resources};
use region::Region;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;
use tune::Tuning;
use warpguard_device::{Device, DeviceKind, Dim3, KernelId, LaunchShape};
use warpguard_wasm::abi::{Header, KernelArguments, NARROW_STEPS, REGISTERS, Ticket};
use warpguard_wasm::{Build, KERNEL, MAX_MEMORY, Program, Room};

/// The most output of one launch, unless it has a single case.
const OUTPUT_BYTES: usize = 104 << 20;
/// Up to this many instructions compile as a whole within seconds, to the fastest code.
const SMALL_MODULE: usize = 10_000;

/// How cases are run on a device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Settings {
    pub limits: Limits,
    /// The heap and the added stack of a case's first run. By default, the program decides.
    pub first_room: Option<u32>,
    /// The threads in a block. By default, several sizes are measured and the fastest is used.
    pub block_size: Option<u32>,
    /// Transfers and kernels take turns, so that each can be timed.
    pub no_overlap: bool,
}

/// A compiled kernel, its shape and its packed arguments.
type KernelCall = (KernelId, LaunchShape, Vec<u8>);

/// Runs a program's cases on a device, one case a thread.
pub struct DeviceEngine<'a> {
    device: &'a dyn Device,
    program: &'a Program<'a>,
    settings: Settings,
    /// The resources of a case's first run.
    first: Resources,
    kernels: HashMap<Build, KernelId>,
    /// The device address of the program's initial memory.
    image: u64,
    inputs: Region,
    outputs: Region,
    work: Region,
    /// The room for each case's output in a first run. It adapts to what cases have needed.
    output_room: usize,
    tuning: Tuning,
    times: Times,
    /// How many cases needed more memory, and the most that any of them got.
    grown: (u64, u32),
}

/// Where the tickets lie behind a batch's inputs, and where they end.
fn packed(batch: &Batch) -> (usize, usize) {
    (batch.inputs.len(), batch.inputs.len() + Ticket::SIZE * batch.cases.len())
}

impl<'a> DeviceEngine<'a> {
    /// `device` must have nothing mapped yet.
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
        Ok(DeviceEngine {
            device,
            program,
            settings,
            first: Resources { room: ending::clamp(room, &settings.limits), bytewise: false },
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
        self.run_alone(batch, &mut |finished| {
            all.extend(finished.outcomes);
            Ok(())
        })?;
        Ok(all)
    }

    fn is_gpu(&self) -> bool {
        self.device.info().kind == DeviceKind::Cuda
    }

    /// Chooses the kernel's build. Local memory is used only where it is cheap, since a GPU
    /// reserves it for every thread that it can hold.
    fn build(&self, resources: Resources) -> Build {
        let info = self.device.info();
        let share = info.memory / 8 / u64::from(info.sm_count * info.threads_per_sm);
        let layout = &self.program.layout;
        let is_cheap = !self.is_gpu() || layout.work_bytes(resources.room) <= share;
        let is_local =
            resources.room == self.first.room && layout.fits_local(resources.room) && is_cheap;
        Build {
            local: is_local.then_some(resources.room),
            bytewise: resources.bytewise,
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

    /// Prepares the launch of a batch that is on the device at `inputs`. The caller must still
    /// clear the cases' global memory.
    fn prepare(
        &mut self,
        batch: &Batch,
        resources: Resources,
        [inputs, outputs]: [u64; 2],
        output_room: usize,
    ) -> Result<KernelCall> {
        let build = self.build(resources);
        if !self.kernels.contains_key(&build) {
            let started = Instant::now();
            self.kernels.insert(build, self.compile(build)?);
            self.times.compile += started.elapsed().as_secs_f64();
        }
        let (count, block) = (batch.cases.len() as u32, self.tuning.block_size);
        let launch = KernelArguments {
            tickets: inputs + packed(batch).0 as u64,
            count,
            inputs,
            outputs,
            output_room: output_room as u32,
            max_output: self.settings.limits.output,
            max_heap: self.settings.limits.heap,
            steps: self.settings.limits.steps,
            work: self.work.start(),
            room: resources.room,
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

    /// Puts a batch on the device, and reserves room for its outputs. Returns the addresses of the
    /// inputs and the outputs.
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

    /// Runs the cases at `indices` once, in as many launches as the device's memory requires.
    fn attempt(
        &mut self,
        batch: &Batch,
        indices: &[usize],
        resources: Resources,
        output_room: usize,
    ) -> Result<Vec<Report>> {
        let stride = Header::SIZE + output_room;
        let work = match self.build(resources).local {
            Some(_) => 0,
            None => self.program.layout.work_bytes(resources.room) as usize,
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
            let (kernel, shape, params) = self.prepare(&part, resources, places, output_room)?;
            let running = self.timed(|device| {
                device.fill(start, cleared as u64, 0)?;
                device.launch(kernel, &shape, &params)
            })?;
            let downloading = self.timed(|device| device.read(places[1], &mut slots))?;
            self.times.add(running, uploading + downloading);
            reports.extend(ending::reports(
                &slots,
                stride,
                resources,
                self.program,
                &self.settings.limits,
            )?);
        }
        Ok(reports)
    }

    /// The room for each case's output in a first run of this many cases.
    fn room_for(&self, cases: usize) -> usize {
        let most = (OUTPUT_BYTES / cases.max(1)).saturating_sub(Header::SIZE) / 16 * 16;
        self.output_room.min(most).max(EXCERPT)
    }

    /// Runs one batch to its end, without the pipeline.
    fn run_alone(
        &mut self,
        batch: Batch,
        sink: &mut dyn FnMut(BatchOutcomes) -> Result<()>,
    ) -> Result<()> {
        let all: Vec<usize> = (0..batch.cases.len()).collect();
        let reports = self.attempt(&batch, &all, self.first, self.room_for(all.len()))?;
        self.complete(batch, reports, sink)
    }

    /// Runs cases again until none lacks memory or room for its output, and gives the outcomes to
    /// `sink`.
    fn complete(
        &mut self,
        batch: Batch,
        mut reports: Vec<Report>,
        sink: &mut dyn FnMut(BatchOutcomes) -> Result<()>,
    ) -> Result<()> {
        while let Some(resources) = reports.iter().find_map(|report| report.again) {
            let same: Vec<usize> =
                (0..reports.len()).filter(|at| reports[*at].again == Some(resources)).collect();
            let again = self.attempt(&batch, &same, resources, self.room_for(reports.len()))?;
            same.into_iter().zip(again).for_each(|(at, report)| reports[at] = report);
        }
        for Resources { room, .. } in reports
            .iter()
            .map(|report| report.resources)
            .filter(|resources| resources.room != self.first.room)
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
            while let Some(resources) =
                part.iter().find(|report| report.is_cut).map(|report| report.resources)
            {
                let same =
                    |at: &usize| part[at - first].is_cut && part[at - first].resources == resources;
                let same: Vec<usize> = (first..first + part.len()).filter(same).collect();
                for (at, report) in same.iter().zip(self.attempt(&batch, &same, resources, room)?) {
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
            sink(BatchOutcomes { batch: batch.clone(), first, outcomes })?;
            first = next;
        }
        Ok(())
    }
}
