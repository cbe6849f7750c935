//! How a case ran, whatever ran it.

use crate::{Batch, Result};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

/// Of a case that met the limit on steps or on output, only this much output is kept.
pub(crate) const EXCERPT: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// In WebAssembly instructions.
    pub steps: u64,
    /// The rest are in bytes.
    pub heap: u32,
    pub stack: u32,
    pub output: u32,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { steps: 200_000_000, heap: 64 << 20, stack: 8 << 20, output: 4 << 20 }
    }
}

impl Limits {
    pub(crate) fn too_much_output(&self) -> Ending {
        Ending::Crashed(format!("it wrote more than {} bytes; raise --max-output", self.output))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Crashed(String),
    TimedOut(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub ending: Ending,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// As `watch.c` writes them.
    pub(crate) results: Vec<u8>,
}

/// The outcomes of a batch's cases from `first` on.
pub(crate) struct Ran {
    pub batch: Arc<Batch>,
    pub first: usize,
    pub outcomes: Vec<Outcome>,
}

pub(crate) trait Engine: Send {
    /// Gives `sink` every outcome, in order. `size` tells the reader how many cases a batch should have.
    fn run(
        &mut self,
        batches: &mut dyn Iterator<Item = Batch>,
        size: &AtomicUsize,
        sink: &mut dyn FnMut(Ran) -> Result<()>,
    ) -> Result<()>;

    fn batch_size(&self) -> usize;

    fn describe(&self, _summary: &mut crate::Summary) {}
}
