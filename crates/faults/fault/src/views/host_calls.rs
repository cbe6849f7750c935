//! Takes all views through the host's writes, copies and reads.

use super::memory::Kernel;
use super::{Views, settled};
use crate::{Difference, Expected, Reference, Tolerance};
use warpguard_device::{Device, Result};
use warpguard_recording::Op;

/// The limit of a tolerance that accepts no error.
const EXACT: [f64; 2] = [-1.0, 0.0];

impl Views {
    /// Call this before the run without a fault makes a change. A sparse view from which a copy takes
    /// corrupted data becomes whole.
    pub fn before_change(&mut self, device: &dyn Device, op: &Op<&[u8]>) -> Result<()> {
        let &Op::Copy { to, from, len } = op else { return Ok(()) };
        if to.abs_diff(from) < len {
            self.give_up();
        }
        let (sparse, start) = (self.views_where(|view| !self.is_whole(view)), from / 4 * 4);
        if sparse.is_empty() || len == 0 {
            return Ok(());
        }
        self.memory.upload(device)?;
        let words = (start, (from + len).next_multiple_of(4) - start);
        let found = self.memory.compare(device, &sparse, words, &[0], [0.0; 4])?;
        let is_corrupted =
            |(_, found): &(usize, Option<Difference>)| !found.is_some_and(|found| found.is_none());
        let views: Vec<usize> =
            sparse.into_iter().zip(found).filter(is_corrupted).map(|(view, _)| view).collect();
        self.make_whole(device, &views, self.memory.extent.start)
    }

    /// Call this once it has made the change.
    pub fn after_change(&mut self, device: &dyn Device, op: &Op<&[u8]>) -> Result<()> {
        let Some((to, len)) = op.written().filter(|(_, len)| *len > 0 && !self.is_idle()) else {
            return Ok(());
        };
        let (from, start) =
            (if let Op::Copy { from, .. } = *op { from } else { to }, self.memory.extent.start);
        self.memory.upload(device)?;
        let views = self.views_where(|_| true);
        self.memory.run_in(
            device,
            &views,
            (Kernel::FollowWrite, len / 4),
            &[to - start, from - start, len],
        )
    }

    /// Compares what each trial's host would read with the arena, which must hold the expected data. Ends
    /// the trials with an intolerable error.
    pub fn read(
        &mut self,
        device: &dyn Device,
        reference: &Reference,
        expected: &Expected,
        tolerance: &Tolerance,
    ) -> Result<()> {
        let views = self.views_where(|_| true);
        if views.is_empty() || expected.len == 0 {
            return Ok(());
        }
        self.memory.upload(device)?;
        let has_words = (expected.address | expected.len).is_multiple_of(4);
        let (start, end) =
            (expected.address / 4 * 4, (expected.address + expected.len).next_multiple_of(4));
        let is_plain = has_words && expected.scores(tolerance).is_none();
        let tags = if is_plain { reference.tags(expected, tolerance)? } else { vec![0].into() };
        let of_floats = if tolerance.is_exact() { EXACT } else { [tolerance.atol, tolerance.rtol] };
        let of_integers = if tolerance.dtype.is_some() { of_floats } else { EXACT };
        let limits = [of_floats[0], of_floats[1], of_integers[0], of_integers[1]];
        let found = self.memory.compare(device, &views, (start, end - start), &tags, limits)?;
        for (view, found) in views.into_iter().zip(found) {
            let difference = match found.filter(|found| is_plain || found.is_none()) {
                Some(difference) => difference,
                None => {
                    let sparse = Vec::from_iter((!self.is_whole(view)).then_some(view));
                    self.make_whole(device, &sparse, self.memory.extent.start)?;
                    let mut moved = *expected;
                    moved.address = self.memory.address(view, expected.address);
                    reference.compare_device(device, &moved, tolerance)?
                }
            };
            self.active
                .get_mut(&view)
                .into_iter()
                .for_each(|active| active.evidence.difference.add(&difference));
            if difference.intolerable > 0 {
                self.finish(view, settled);
            }
        }
        Ok(())
    }
}
