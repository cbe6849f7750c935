//! A *wave*: one run in each slot, from the launch at which the machine stands to the script's end.

use super::memory::SlotMemory;
use std::ops::Range;
use warpguard_device::layout::PATCHES;
use warpguard_device::{self as device, Device};
use warpguard_error::Result;
use warpguard_fault::{Moment, Patch, Patcher};
use warpguard_replay::{Machine, Script};

/// What one run has given.
pub struct Finished {
    /// The steps that it has run. If they end before the script does, its memory was right again.
    pub steps: Range<usize>,
    pub results: Vec<u8>,
    /// What the word of each of its patches held before.
    pub before: Vec<u32>,
}

/// The step before which the patches of a moment are due.
pub fn step_of(script: &Script, moment: Moment) -> usize {
    script.launches[moment.launch as usize].step + usize::from(moment.is_after)
}

/// The patches of one run: for each of its moments, the step, and the part of the wave's list.
type Schedule = Vec<(usize, Range<usize>)>;

impl SlotMemory<'_> {
    /// Runs each list of patches, which must be in order, in a slot. The machine must be at `launch`.
    pub fn run_wave(
        &self,
        machine: &mut Machine,
        launch: usize,
        runs: &[&[Patch]],
        may_stop: bool,
    ) -> Result<Vec<Finished>> {
        let (script, borders, device) = (self.tail.script, &self.tail.borders, &*machine.device);
        let patcher = machine.injector.patcher(device)?;
        let in_slots = runs.iter().zip(&self.slots).flat_map(|(patches, slot)| {
            patches.iter().map(|&patch| Patch { address: patch.address + slot.offset, ..patch })
        });
        patcher.load(device, in_slots)?;
        let mut listed = 0;
        let mut part = |patches: &[Patch]| {
            listed += patches.len();
            (step_of(script, patches[0].moment), listed - patches.len()..listed)
        };
        let schedules: Vec<Schedule> = runs
            .iter()
            .map(|patches| patches.chunk_by(|a, b| a.moment == b.moment).map(&mut part).collect())
            .collect();
        // The digest covers only what is copied for each run.
        let is_copied =
            |run: usize| runs[run].iter().all(|patch| self.written.contains(patch.address));
        let is_copied: Vec<bool> = (0..runs.len()).map(is_copied).collect();

        let (first, end) = (script.launches[launch].step, script.steps.len());
        let last_patch =
            schedules.iter().filter_map(|schedule| Some(schedule.last()?.0)).max().unwrap_or(first);
        let next_border = borders.partition_point(|border| *border <= last_patch);
        // Each comparison makes the host wait, so they come ever less often.
        let compared = (0..usize::BITS)
            .map(|power| next_border + (1 << power) - 1)
            .take_while(|border| border + 1 < borders.len());
        let compared = compared.filter(|_| may_stop && is_copied.contains(&true));
        let (mut ends, mut from) = (vec![end; runs.len()], first);
        for border in compared.chain([borders.len() - 1]) {
            let to = borders[border];
            device.native().side_by_side(runs.len(), &mut |run| {
                if ends[run] < end {
                    return Ok(());
                } else if from == first {
                    self.slots[run]
                        .reset
                        .map_or(Ok(()), |reset| device.native().launch_graph(reset))?;
                }
                self.advance(device, patcher, (run, &schedules[run]), from..to)?;
                if to < end && is_copied[run] {
                    self.start_slot_digest(device, run)
                } else {
                    Ok(())
                }
            })?;
            if to < end {
                let digests = self.read_digests(device)?;
                for run in (0..runs.len())
                    .filter(|&run| is_copied[run] && digests[run] == self.digests[border])
                {
                    ends[run] = ends[run].min(to);
                }
            }
            from = to;
        }

        let (mut list, size) = (vec![[0; 16]; listed], self.tail.results as usize);
        let mut results = vec![0; runs.len() * size];
        device.read(PATCHES.start, list.as_flattened_mut())?;
        device.read(self.results, &mut results)?;
        for (schedule, _) in schedules.iter().zip(is_copied).filter(|(_, is_copied)| !is_copied) {
            schedule.iter().rev().try_for_each(|(_, part)| patcher.apply(device, part.clone()))?;
        }
        let mut before = list
            .iter()
            .map(|entry| u32::from_le_bytes(*entry.last_chunk().expect("it has 16 bytes")));
        let finished = |run: usize| Finished {
            steps: first..ends[run],
            results: results[run * size..][..size].to_vec(),
            before: before.by_ref().take(runs[run].len()).collect(),
        };
        Ok((0..runs.len()).map(finished).collect())
    }

    /// Starts some steps in a slot. A whole segment with no patch inside it is one graph.
    fn advance(
        &self,
        device: &dyn Device,
        patcher: &Patcher,
        (slot, schedule): (usize, &Schedule),
        steps: Range<usize>,
    ) -> device::Result<()> {
        let (slot, borders, end) =
            (&self.slots[slot], &self.tail.borders, self.tail.script.steps.len());
        let mut due = schedule.iter().skip_while(|(step, _)| *step < steps.start).peekable();
        let mut at = steps.start;
        while at < steps.end || at == end {
            while let Some((_, part)) = due.next_if(|(step, _)| *step == at) {
                patcher.apply(device, part.clone())?;
            }
            at = match borders.binary_search(&at) {
                _ if at == end => break,
                Ok(segment) if due.peek().is_none_or(|(step, _)| *step >= borders[segment + 1]) => {
                    device.native().launch_graph(slot.segments[segment])?;
                    borders[segment + 1]
                }
                _ => self.tail.start(device, slot.site(), at).map(|()| at + 1)?,
            };
        }
        Ok(())
    }
}
