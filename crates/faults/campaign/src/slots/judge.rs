//! Judges the trials of a finished run, as a replay of whole launches would.

use super::Slots;
use super::wave::Finished;
use crate::launch_replay::{Ending, diverged};
use warpguard_error::Result;
use warpguard_fault::{Damage, Evidence, Patch};

/// A read in which a run differs from the baseline.
pub struct ChangedRead<'a> {
    step: usize,
    index: usize,
    data: &'a [u8],
}

/// The eight bytes that held a trial's first element before its fault.
fn witness(damage: &Damage, patches: &[Patch], before: &[u32]) -> u64 {
    let Some((moment, address)) = damage.witness() else { return 0 };
    let word = |address| {
        let found =
            patches.binary_search_by_key(&(moment, address), |patch| (patch.moment, patch.address));
        found.map_or(0, |at| u64::from(before[at]))
    };
    word(address) | word(address + 4) << 32
}

impl Slots<'_, '_> {
    pub(super) fn changed_reads<'a>(&self, run: &'a Finished) -> Result<Vec<ChangedRead<'a>>> {
        let (baseline, mut changed) = (self.rules.baseline, Vec::new());
        for &(step, index, offset) in
            self.memory.tail.reads.iter().filter(|(step, ..)| run.steps.contains(step))
        {
            let expected = &baseline.reads[index];
            let data = &run.results[offset as usize..][..expected.len as usize];
            if *baseline.reference.data(expected, 0, data.len())? != *data {
                changed.push(ChangedRead { step, index, data });
            }
        }
        Ok(changed)
    }

    /// The bytes of each sample in a read, if it consists of samples.
    fn sample_size(&self, read: usize) -> Option<usize> {
        let read = &self.memory.tail.script.reads[read];
        let samples = self
            .samples
            .filter(|samples| read.shape.len() > 1 && read.shape[0].is_multiple_of(*samples))?;
        Some((read.len / samples) as usize)
    }

    /// Whether a run has changed nothing but the results of the samples that `may_change`.
    pub(super) fn changes_only(
        &self,
        run: &Finished,
        may_change: &dyn Fn(u64) -> bool,
    ) -> Result<bool> {
        for ChangedRead { index, data, .. } in self.changed_reads(run)? {
            let Some(size) = self.sample_size(index) else { return Ok(false) };
            let right = self.rules.baseline.reference.data(
                &self.rules.baseline.reads[index],
                0,
                data.len(),
            )?;
            let mut samples = (0..).zip(data.chunks(size).zip(right.chunks(size)));
            if samples.any(|(sample, (found, right))| !may_change(sample) && found != right) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Judges one trial of a run that had these `patches`. With a `sample`, only that is the trial's.
    pub(super) fn judge(
        &self,
        (run, patches, reads): (&Finished, &[Patch], &[ChangedRead]),
        damage: &Damage,
        sample: Option<u64>,
    ) -> Result<(Evidence, Ending)> {
        let fired = Some(damage.fired(witness(damage, patches, &run.before)));
        let (mut evidence, mut changes) = (Evidence { fired, ..Evidence::default() }, Vec::new());
        // The first step at which the host may act on an error that it has read.
        let mut reaction = None;
        for &ChangedRead { step, index, data } in reads {
            if reaction.is_some_and(|reaction| reaction < step) {
                break;
            }
            let part = sample
                .zip(self.sample_size(index))
                .map(|(sample, size)| (sample as usize * size, size));
            let (offset, size) = part.unwrap_or((0, data.len()));
            let found = self.rules.compare(
                (index, offset as u64),
                &data[offset..][..size],
                &mut changes,
            )?;
            evidence.difference.add(&found);
            if found.intolerable > 0 {
                return Ok((evidence, Ending::Settled));
            } else if !found.is_none() && reaction.is_none() {
                let mut later = self.memory.tail.script.steps[step..].iter();
                reaction = later
                    .position(crate::launch_replay::may_depend_on_reads)
                    .map(|distance| step + distance);
            }
        }
        match reaction {
            Some(_) => Ok(diverged(evidence)),
            None => self.rules.conclude(self.memory.tail.script, evidence, &changes),
        }
    }
}
