//! Decides which registered memory has a copy in the arena, and so is within kernels' reach.
//!
//! A kernel's access to a registration that has none is an illegal address in every replica and replay.

use crate::{Kind, Mapping, Reach, Result, Runtime};
use std::ops::{Range, RangeInclusive};
use warpguard_device::layout::PAGE;

/// The most registrations that a covered kernel can reach. Each adds three instructions to every
/// access of every kernel.
pub const MOST_ALIASES: usize = 64;
/// Up to this many bytes of registered memory cost little to track. They get copies without any
/// hint, if the program has asked for them to be mapped.
const CHEAP_TO_FOLLOW: u64 = 1 << 20;

/// A copy has the same offset from a multiple of this as its original, which suits the widest
/// access. `malloc` aligns to this too, so the original's address doesn't show in the log.
const ALIGNMENT: u64 = 16;

/// The addresses that count as pointers to a registration. They begin a little before it, as a
/// pointer for indices that start at 1 does.
pub(crate) fn pointers_to(registration: &Range<u64>) -> RangeInclusive<u64> {
    registration.start.saturating_sub(PAGE)..=registration.end
}

impl Runtime {
    /// A range that holds every pointer to a registration without a copy; `None` if all have
    /// copies.
    pub(crate) fn span_of_registrations(&self) -> Option<RangeInclusive<u64>> {
        let [first, last] =
            [self.host.without_copies().next()?, self.host.without_copies().next_back()?];
        Some(*pointers_to(&first).start()..=last.end)
    }

    /// Gives a copy to the registrations that `pointer` leads to, and to those that adjoin them: a large
    /// array may be registered in pieces.
    pub(crate) fn copy_registrations_at(&mut self, pointer: u64) -> Result<()> {
        let all: Vec<Range<u64>> = self.host.without_copies().collect();
        for pieces in all.chunk_by(|a, b| a.end == b.start) {
            if pieces.iter().any(|piece| pointers_to(piece).contains(&pointer)) {
                pieces.iter().try_for_each(|piece| self.copy_registration(piece.clone()))?;
            }
        }
        Ok(())
    }

    /// Before each launch, frees the copies of memory that is gone, and makes those that the
    /// supervisor wants without a hint.
    pub(crate) fn review_registrations(&mut self) -> Result<()> {
        if !self.host.has_registrations() {
            return Ok(());
        }
        // CUDA lets a program free memory that is still registered.
        for alias in self.journal.view.aliases.clone() {
            if !self.journal.platform.is_mapped(alias.host..alias.host + alias.len) {
                self.host.take_copy(alias.host).map_or(Ok(()), |copy| self.release(copy))?;
            }
        }
        let mut wanted: Vec<Range<u64>> = self.host.without_copies().collect();
        match self.journal.with_supervisor(|supervisor, _| Ok(supervisor.reach()))? {
            _ if self.hints.everything || !self.journal.is_supervised() => {}
            Reach::Everything => {}
            Reach::DryRun | Reach::Recorded(_) => {
                wanted.retain(|range| self.host.mapping(range.start) == Some(Mapping::Requested));
                let size: u64 = wanted.iter().map(|range| range.end - range.start).sum();
                let count = wanted.len() + self.journal.view.aliases.len();
                wanted.retain(|_| size <= CHEAP_TO_FOLLOW && count <= MOST_ALIASES);
            }
            Reach::Pointers => wanted.clear(),
        }
        wanted.into_iter().try_for_each(|range| self.copy_registration(range))
    }

    fn copy_registration(&mut self, original: Range<u64>) -> Result<()> {
        if !self.journal.platform.is_mapped(original.clone()) {
            return Ok(());
        }
        let alignment =
            self.journal.with_supervisor(|supervisor, _| Ok(supervisor.registered_alignment()))?;
        let size =
            original.start % alignment.unwrap_or(ALIGNMENT) + (original.end - original.start);
        let copy = self.claim(size, Kind::Registered)?;
        self.host.set_copy(&mut self.journal, original, copy)
    }
}
