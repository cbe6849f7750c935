//! Finds out, by trying, how the faults in one buffer at one launch can run.
//!
//! A *probe* changes many of the buffer's elements at once. It must give the same results in a slot as
//! in the machine's own memory, and not those without a fault. Otherwise some kernel has found its
//! data by a pointer that wasn't shifted.
//!
//! If the results have samples, one probe changes half of the buffer's samples, and another the rest.
//! The samples are independent if neither probe changes the results of the other's. That must also hold for
//! two more probes, with other halves and with the campaign's own faults, which may be far larger.

use super::Slots;
use super::wave::{Finished, step_of};
use crate::data::Region;
use warpguard_device::pages::mix;
use warpguard_error::Result;
use warpguard_fault::{Corruption, Damage, Elements, Group, Model, Moment};
use warpguard_replay::{Machine, Step};

/// A probe changes about this many elements of a large buffer.
const CHANGED: u64 = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// Not in a slot.
    Alone,
    /// One trial in each slot.
    InSlot,
    /// A trial in each sample of each slot.
    InSample,
}

/// Which of two probes has a sample. Each `seed` divides the samples in another way.
fn half(sample: u64, seed: u64) -> usize {
    (if sample < 2 && seed == 0 { sample } else { mix(seed, sample) % 2 }) as usize
}

/// A high bit of the fraction, so that no number becomes infinite.
fn mild(size: u8, _: u64) -> Corruption {
    let bit = match size {
        2 => 6,
        4 => 22,
        _ => 51,
    };
    Corruption { model: Model::Bit, bit: Some(bit), draw: 0 }
}

impl<'s> Slots<'_, 's> {
    /// Two probes that together change many elements of the regions. `corruption` gets the size of each, and a
    /// random number.
    fn probes(
        &self,
        regions: &[&Region],
        moment: Moment,
        seed: u64,
        corruption: impl Fn(u8, u64) -> Corruption,
    ) -> [Damage; 2] {
        let mut probes = [Damage::default(), Damage::default()];
        let every = regions.iter().map(|region| region.elements()).sum::<u64>().div_ceil(CHANGED);
        for region in regions {
            for first in (0..region.elements()).step_by(every as usize) {
                let index = first + mix(6, first) % every.min(region.elements() - first);
                let element =
                    Elements::one(region.range.start + index * u64::from(region.size), region.size);
                let probe = self.sample_of(region, element).map_or(0, |sample| half(sample, seed));
                probes[probe].add(
                    moment,
                    element,
                    corruption(region.size, mix(7, element.address)),
                );
            }
        }
        probes.map(Damage::finish)
    }

    /// Whether each of two probes has changed only the results of its own samples.
    fn keeps_to_its_samples(&self, finished: &[Finished], seed: u64) -> Result<bool> {
        let keeps = |(probe, run)| self.changes_only(run, &|sample| half(sample, seed) == probe);
        Ok(finished.len() == 2
            && finished.iter().enumerate().map(keeps).collect::<Result<Vec<_>>>()? == [true; 2])
    }

    /// `regions` are all those of one buffer at one launch.
    pub(super) fn probe(&self, machine: &mut Machine<'s>, regions: &[&Region]) -> Result<Route> {
        let (launch, settings) = (regions[0].launch, self.rules.settings);
        let moment = Moment { launch: launch as u64, is_after: settings.group == Group::Output };
        let probes = self.probes(regions, moment, 0, mild);
        let runs: Vec<_> = probes
            .iter()
            .map(|probe| &probe.patches[..])
            .filter(|patches| !patches.is_empty())
            .collect();

        machine.seek(launch, self.limits)?;
        let digest = machine.measure()?.digest;
        let finished = self.memory.run_wave(machine, launch, &runs, false)?;
        machine.mark_all()?;
        let is_left_alone = machine.measure()?.digest == digest;
        machine.restore()?;
        let first =
            probes.iter().find(|probe| !probe.patches.is_empty()).expect("a region has elements");
        let is_same = self.is_same_in_own_memory(machine, (first, moment), &finished[0].results)?;
        if !is_left_alone || !is_same || self.changed_reads(&finished[0])?.is_empty() {
            return Ok(Route::Alone);
        }
        if !self.keeps_to_its_samples(&finished, 0)? {
            return Ok(Route::InSlot);
        }
        let own =
            |_, draw| Corruption { model: settings.model, bit: settings.bit, draw: draw as u32 };
        let seed = launch as u64 + 1;
        let probes = self.probes(regions, moment, seed, own);
        machine.seek(launch, self.limits)?;
        let finished = self.memory.run_wave(
            machine,
            launch,
            &[&probes[0].patches, &probes[1].patches],
            false,
        )?;
        Ok(if self.keeps_to_its_samples(&finished, seed)? {
            Route::InSample
        } else {
            Route::InSlot
        })
    }

    /// Runs a probe on the machine itself, and compares what the host reads with a slot's `results`.
    fn is_same_in_own_memory(
        &self,
        machine: &mut Machine<'s>,
        (probe, moment): (&Damage, Moment),
        results: &[u8],
    ) -> Result<bool> {
        let (script, tail) = (machine.script, &self.memory.tail);
        let first = script.launches[moment.launch as usize].step;
        for (at, step) in script.steps.iter().enumerate().skip(first) {
            if at == step_of(script, moment) {
                let patcher = machine.injector.patcher(&*machine.device)?;
                patcher.load(&*machine.device, probe.patches.iter().copied())?;
                patcher.apply(&*machine.device, 0..probe.patches.len())?;
            }
            machine.step(step, self.limits)?;
            if let Step::Read(index) = *step {
                let (read, (.., offset)) =
                    (&script.reads[index], tail.reads[index - tail.reads[0].1]);
                let mut data = vec![0; read.len as usize];
                machine.device.read(read.address, &mut data)?;
                if !results[offset as usize..].starts_with(&data) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
