//! Chooses the block size and the order of the cases, by running one batch in each way.

use super::DeviceEngine;
use crate::{Batch, Result};
use warpguard_device::DeviceKind;
use warpguard_wasm::abi::Ticket;

/// A batch that takes longer than this many seconds is not run again for the sake of tuning.
const MAX_TUNED_SECONDS: f64 = 0.5;
/// A change has to save this share of the time.
const MIN_GAIN: f64 = 0.05;

pub(super) struct Tuning {
    pub block_size: u32,
    /// Similar cases share a warp.
    pub grouped: bool,
    /// The other block sizes to try.
    others: &'static [u32],
    /// How many more full batches run before the one that is measured. `None` once tuning is done.
    /// On the CPU device, where kernels take nearly all the time, tuning pays only for a long
    /// suite.
    wait: Option<u32>,
}

impl Tuning {
    pub fn new(kind: DeviceKind, fixed: Option<u32>) -> Tuning {
        let (block_size, others, wait): (_, &[u32], _) = match kind {
            DeviceKind::Cuda => (64, &[32, 128, 256], 0),
            DeviceKind::Cpu => (32, &[], 8),
        };
        let others = if fixed.is_some() { &[] } else { others };
        Tuning { block_size: fixed.unwrap_or(block_size), grouped: false, others, wait: Some(wait) }
    }
}

/// The batch's tickets in the order of the threads. If `grouped`, cases with similar arguments and
/// input are put side by side, since they tend to take the same paths.
pub(super) fn tickets(batch: &Batch, grouped: bool) -> Vec<[u8; Ticket::SIZE]> {
    let mut cases: Vec<_> = batch.cases.iter().collect();
    if grouped {
        let start = |bytes: &[u8]| {
            u64::from_be_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
        };
        cases.sort_by_cached_key(|case| {
            let (args, stdin) = batch.input(case);
            (start(args), args.len(), stdin.len(), start(stdin))
        });
    }
    cases.into_iter().map(|case| case.ticket.bytes()).collect()
}

impl DeviceEngine<'_> {
    /// Measures the alternatives on this batch, if tuning is due.
    pub(super) fn tune(&mut self, batch: &Batch) -> Result<()> {
        let due = self.tuning.wait == Some(0);
        self.tuning.wait = self.tuning.wait.and_then(|wait| wait.checked_sub(1));
        if !due {
            return Ok(());
        }
        let room = self.room_for(batch.cases.len());
        let measure = |engine: &mut Self, places| {
            let (kernel, shape, params) = engine.prepare(batch, engine.first, places, room)?;
            let seconds = engine.timed(|device| device.launch(kernel, &shape, &params))?;
            engine.times.tuning += seconds;
            Ok::<_, crate::Error>(seconds)
        };
        let places = self.upload(batch, room)?;
        let mut best = measure(self, places)?;
        if best > MAX_TUNED_SECONDS {
            return Ok(());
        }
        for &size in self.tuning.others {
            let kept = std::mem::replace(&mut self.tuning.block_size, size);
            match measure(self, places)? {
                seconds if seconds < best * (1.0 - MIN_GAIN) => best = seconds,
                _ => self.tuning.block_size = kept,
            }
        }
        self.tuning.grouped = true;
        let places = self.upload(batch, room)?;
        self.tuning.grouped = measure(self, places)? < best * (1.0 - 2.0 * MIN_GAIN);
        Ok(())
    }
}
