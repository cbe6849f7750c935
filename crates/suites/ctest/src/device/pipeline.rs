//! Keeps the host, the bus and the device busy at once.
//!
//! In each step, five batches each move one stage on: into pinned memory, to the device, through
//! the kernel, back, and out of pinned memory. Each buffer exists twice, and neighbouring batches
//! use different ones.

use super::ending::{self, Report};
use super::region::Region;
use super::{DeviceEngine, OUTPUT_BYTES, packed, tune};
use crate::engine::{BatchOutcomes, Engine};
use crate::{Batch, Result, Summary};
use std::sync::atomic::{AtomicUsize, Ordering};
use warpguard_wasm::abi::{CASES_PER_SM, Header};

/// The first batch is run alone. It shows how much output to expect, and fails early.
const FIRST_BATCH: usize = 1024;

/// An engine on a device whose host-backed memory this process can use.
pub(crate) struct Pipeline<'a>(DeviceEngine<'a>);

/// A batch on its way through the pipeline.
struct StagedBatch {
    batch: Batch,
    output_room: usize,
    /// The addresses of the pinned input, the device's input, the device's output and the pinned
    /// output.
    places: [u64; 4],
}

impl StagedBatch {
    fn output_bytes(&self) -> usize {
        self.batch.cases.len() * (Header::SIZE + self.output_room)
    }

    /// # Safety
    /// Its pinned input is mapped in this process, and nothing else uses it.
    unsafe fn load(&self, grouped: bool) {
        let (tickets, end) = packed(&self.batch);
        // SAFETY: as above; `end` bytes were reserved.
        let pinned = unsafe { std::slice::from_raw_parts_mut(self.places[0] as *mut u8, end) };
        pinned[..tickets].copy_from_slice(&self.batch.inputs);
        pinned[tickets..].copy_from_slice(tune::tickets(&self.batch, grouped).as_flattened());
    }
}

impl<'a> DeviceEngine<'a> {
    /// # Safety
    /// The device's host-backed memory must lie at the same addresses in this process.
    pub(crate) unsafe fn pipelined(self) -> Pipeline<'a> {
        Pipeline(self)
    }

    /// Moves each batch on by one stage. Returns the reports of the batch in the last stage, if
    /// there is one.
    fn step(&mut self, stages: &[Option<StagedBatch>; 5]) -> Result<Option<Vec<Report>>> {
        let [loading, uploading, running, downloading, unloading] = stages;
        let up = uploading
            .iter()
            .map(|staged| [staged.places[1], staged.places[0], packed(&staged.batch).1 as u64]);
        let down = downloading
            .iter()
            .map(|staged| [staged.places[3], staged.places[2], staged.output_bytes() as u64]);
        let copies: Vec<_> = up.chain(down).collect();
        let prepare = |staged: &StagedBatch| {
            self.prepare(
                &staged.batch,
                self.first,
                [staged.places[1], staged.places[2]],
                staged.output_room,
            )
        };
        let launch = running.as_ref().map(prepare).transpose()?;
        let (grouped, resources, program, limits) =
            (self.tuning.grouped, self.first, self.program, self.settings.limits);
        std::thread::scope(|scope| {
            // SAFETY: the batch that last used this buffer was uploaded in the step before.
            loading.as_ref().map(|staged| scope.spawn(move || unsafe { staged.load(grouped) }));
            let unload = move |staged: &StagedBatch| {
                // SAFETY: the download ended in the step before, and this step's goes to the other buffer.
                let slots = unsafe {
                    std::slice::from_raw_parts(staged.places[3] as *const u8, staged.output_bytes())
                };
                ending::reports(
                    slots,
                    Header::SIZE + staged.output_room,
                    resources,
                    program,
                    &limits,
                )
            };
            let reports = unloading.as_ref().map(|staged| scope.spawn(move || unload(staged)));
            if self.settings.no_overlap {
                let transfers = self.timed(|device| device.overlap(None, &copies))?;
                let kernels = self.timed(|device| device.overlap(launch.as_ref(), &[]))?;
                self.times.add(kernels, transfers);
            } else if launch.is_some() || !copies.is_empty() {
                self.times.device +=
                    self.timed(|device| device.overlap(launch.as_ref(), &copies))?;
            }
            reports.map(|thread| thread.join().expect("it doesn't panic")).transpose()
        })
    }

    /// The best number of cases in a batch. On a GPU that is whole waves: a case mostly waits for
    /// its own loads, so a partial wave takes as long as a full one.
    fn full_batch(&self) -> usize {
        let wave = (self.device.info().sm_count * CASES_PER_SM) as usize;
        let most = if self.is_gpu() { wave * ((1 << 17) / wave).max(1) } else { 1 << 12 };
        (OUTPUT_BYTES / (Header::SIZE + self.output_room)).clamp(FIRST_BATCH, most)
    }
}

impl Engine for Pipeline<'_> {
    fn batch_size(&self) -> usize {
        FIRST_BATCH
    }

    fn run(
        &mut self,
        batches: &mut dyn Iterator<Item = Batch>,
        size: &AtomicUsize,
        sink: &mut dyn FnMut(BatchOutcomes) -> Result<()>,
    ) -> Result<()> {
        let engine = &mut self.0;
        // Global memory is sized for each launch, so such a build runs one batch at a time.
        let alone = if engine.build(engine.first).local.is_some() { 1 } else { usize::MAX };
        for batch in batches.take(alone) {
            engine.run_alone(batch, sink)?;
            size.store(engine.full_batch(), Ordering::Relaxed);
        }
        let buffers = |side: u64| {
            [
                Region::pinned(side),
                Region::on_device(4 + side),
                Region::on_device(6 + side),
                Region::pinned(2 + side),
            ]
        };
        let (mut buffers, mut stages) = ([0, 1].map(buffers), [const { None }; 5]);
        let mut batches = batches.fuse();
        loop {
            buffers.swap(0, 1);
            stages.rotate_right(1);
            if let Some(batch) = batches.next() {
                if batch.cases.len() > FIRST_BATCH {
                    engine.tune(&batch)?;
                }
                let mut staged = StagedBatch {
                    output_room: engine.room_for(batch.cases.len()),
                    batch,
                    places: [0; 4],
                };
                let (input, output) = (packed(&staged.batch).1, staged.output_bytes());
                for (at, len) in [input, input, output, output].into_iter().enumerate() {
                    staged.places[at] = buffers[0][at].reserve(engine.device, len)?;
                }
                stages[0] = Some(staged);
            }
            if stages.iter().all(Option::is_none) {
                return Ok(());
            }
            if let Some((reports, staged)) = engine.step(&stages)?.zip(stages[4].take()) {
                engine.complete(staged.batch, reports, sink)?;
                size.store(engine.full_batch(), Ordering::Relaxed);
            }
        }
    }

    fn describe(&self, summary: &mut Summary) {
        let DeviceEngine { times, tuning, grown: (cases, room), settings, .. } = &self.0;
        let compile = summary.seconds.compile + times.compile;
        summary.seconds = crate::Times { compile, ..*times };
        if !settings.no_overlap {
            (summary.seconds.kernels, summary.seconds.transfers) = (None, None);
        }
        (summary.block_size, summary.grouped) = (Some(tuning.block_size), tuning.grouped);
        summary.run_again = *cases;
        if *cases > 100 && cases * 10 > summary.cases {
            summary.notes.push(format!(
                "{cases} cases ran again with more memory; --memory {}K would spare them that",
                room.div_ceil(1024)
            ));
        }
    }
}
