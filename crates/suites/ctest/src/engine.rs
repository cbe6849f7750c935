//! The interface of what runs cases: a device, or the native build.

use crate::{Batch, Outcome, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

/// The outcomes of a batch's cases from `first` on.
pub(crate) struct BatchOutcomes {
    pub batch: Arc<Batch>,
    pub first: usize,
    pub outcomes: Vec<Outcome>,
}

/// Runs batches of cases.
pub(crate) trait Engine: Send {
    /// Runs all batches, and gives `sink` every outcome in order. Through `size`, the engine tells
    /// the reader how many cases the next batches should have.
    fn run(
        &mut self,
        batches: &mut dyn Iterator<Item = Batch>,
        size: &AtomicUsize,
        sink: &mut dyn FnMut(BatchOutcomes) -> Result<()>,
    ) -> Result<()>;

    /// The number of cases in the first batch.
    fn batch_size(&self) -> usize;

    /// Adds the engine's times and settings to the summary.
    fn describe(&self, _summary: &mut crate::Summary) {}
}
