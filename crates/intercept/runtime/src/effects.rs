//! Finds out what opaque launches have written, by comparing the hashes of pages.

use crate::State;
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::layout::PAGE;
use warpguard_device::{Result, pages};
use warpguard_recording::Op;

/// The memory of a replay that skips the opaque launches from some point on, as hashes of its pages.
pub struct SkippingReplay {
    /// The address of the first page, and the hashes at that point.
    start: u64,
    hashes: Vec<u64>,
    /// The pages that other operations have changed since; `None` if their contents aren't known.
    changed: HashMap<u64, Option<u64>>,
}

impl SkippingReplay {
    /// Starts from memory as it is now.
    pub fn new(state: State) -> Result<SkippingReplay> {
        let (start, hashes) =
            (state.memory.arena().extent().start, state.memory.page_hashes(state.device)?);
        Ok(SkippingReplay { start, hashes, changed: HashMap::new() })
    }

    /// The [digest](warpguard_recording::Memory::digest) at its start.
    pub fn first_digest(&self) -> u64 {
        pages::combine(&self.hashes)
    }

    /// Takes note of an operation that has just been done, and that the replay does too.
    pub fn follow(&mut self, state: State, op: &Op<&[u8]>) -> Result<()> {
        let Some((address, len)) = op.written() else { return Ok(()) };
        let touched = (address / PAGE * PAGE..address + len).step_by(PAGE as usize);
        self.changed.extend(touched.map(|page| (page, None)));
        // What the replay copies may be out of date. Any other write is the same there as here.
        let (start, end) = (address.next_multiple_of(PAGE), (address + len) / PAGE * PAGE);
        if start < end && !matches!(op, Op::Copy { .. }) {
            let hashes = state.device.hash_pages(start, end - start)?.into_iter().map(Some);
            self.changed.extend((start..).step_by(PAGE as usize).zip(hashes));
        }
        Ok(())
    }

    /// The runs of pages in which it may differ from memory as it is now.
    pub fn differences(&self, state: State) -> Result<Vec<Range<u64>>> {
        let zeros = pages::hash(&[0; PAGE as usize]);
        let own = |page: u64| {
            let first =
                page.checked_sub(self.start).and_then(|at| self.hashes.get((at / PAGE) as usize));
            self.changed.get(&page).copied().unwrap_or(Some(first.copied().unwrap_or(zeros)))
        };
        let pages = state.memory.arena().extent().step_by(PAGE as usize);
        let now = pages.zip(state.memory.page_hashes(state.device)?);
        let differing: Vec<u64> =
            now.filter(|&(page, hash)| own(page) != Some(hash)).map(|(page, _)| page).collect();
        let runs = differing.chunk_by(|a, b| a + PAGE == *b);
        Ok(runs.map(|run| run[0]..run[run.len() - 1] + PAGE).collect())
    }
}
