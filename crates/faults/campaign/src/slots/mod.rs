//! Runs faults in floating-point data through black boxes, many side by side.
//!
//! A *slot* is a copy of the program's memory, in which black boxes run with their pointers shifted.
//! The machine moves through the script without a fault. Each run starts from its memory at the launch
//! of the run's first fault, and stops once the slot's memory is right again.
//!
//! Where a batch's samples are independent, one run has a trial in most samples. The others are *controls*,
//! which must keep their results. Neither the shifting nor the independence is assumed: see [`probe`].
//! Samples may also interact only under rare values. So the results of shared runs are held back until all
//! have ended, and are dropped if any control has changed.
//!
//! A trial that gets no result here is left to a replay of whole launches.

mod judge;
mod memory;
mod probe;
mod tail;
mod wave;

use crate::data::{Region, Regions};
use crate::launch_replay::{Ending, Rules};
use memory::SlotMemory;
use probe::Route;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};
use tail::Tail;
use warpguard_device::RangeSet;
use warpguard_device::pages::mix;
use warpguard_error::Result;
use warpguard_fault::{Damage, Elements, Evidence, Fault, Limits, Patcher, Place};
use warpguard_replay::Machine;
use warpguard_results::Isolation;

/// Fewer trials than this aren't worth a probe.
const WORTH_A_PROBE: usize = 4;
/// So many of a batch's trials get a control each, and every run has one at least. An interaction shows in a
/// control about as often as in a trial. So on average, at most one trial in 1,000 is changed by one that
/// stays unseen.
const CONTROLLED: u64 = 400;
/// Results wait about this long for the slots to be compared.
const COMPARE_EVERY: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub struct Candidate {
    pub number: usize,
    pub fault: Fault,
}

pub enum Event {
    /// These trials are about to run in so many slots. With none, a probe is.
    Running(Vec<usize>, u32),
    Survived,
    Done(Vec<TrialResult>),
}

/// A trial's number, and how it has ended.
type TrialResult = (usize, (Evidence, Ending));

type Tell<'a> = dyn FnMut(Event) -> Result<()> + 'a;

/// The trials of one run, in the order of their launches. If there are several, each has a sample.
type Run = Vec<(Candidate, Option<u64>)>;

pub struct Slots<'a, 's> {
    memory: SlotMemory<'s>,
    rules: Rules<'a>,
    regions: &'a Regions,
    limits: Limits,
    /// The number of samples in the script's last result, if it has enough for a run to share them.
    samples: Option<u64>,
    /// By the launch and the buffer.
    routes: HashMap<(usize, usize), Route>,
}

impl<'a, 's> Slots<'a, 's> {
    /// `None` if no trial could run in a slot. `written` is what the script's steps write.
    pub fn new(
        machine: &mut Machine<'s>,
        rules: Rules<'a>,
        regions: &'a Regions,
        written: RangeSet,
    ) -> Result<Option<Self>> {
        let (settings, limits) = (rules.settings, Limits::fault_free(rules.settings.max_steps));
        let is_wanted = settings.isolation <= Isolation::Parallel
            && settings.protection.is_none()
            && !rules.baseline.unsteady;
        let first = regions.first_launch().filter(|_| is_wanted);
        let Some(tail) = first.and_then(|launch| Tail::find(machine, launch)) else {
            return Ok(None);
        };
        let last_shape =
            machine.script.reads.iter().map(|read| &read.shape).rfind(|shape| shape.len() > 1);
        let samples = last_shape.map(|shape| shape[0]).filter(|samples| *samples > 2);
        let memory = SlotMemory::new(machine, tail, written, limits)?;
        Ok(memory.map(|memory| Slots {
            memory,
            rules,
            regions,
            limits,
            samples,
            routes: HashMap::new(),
        }))
    }

    /// The sample that holds all the elements, if their buffer is one of equal samples.
    fn sample_of(&self, region: &Region, elements: Elements) -> Option<u64> {
        let buffer = &self.regions.buffers[region.buffer].range;
        let (len, samples) = (buffer.end - buffer.start, self.samples?);
        let size =
            Some(len / samples).filter(|_| len.is_multiple_of(samples * u64::from(region.size)))?;
        let [first, last] =
            [elements.address, elements.end() - 1].map(|address| (address - buffer.start) / size);
        (first == last).then_some(first)
    }

    /// The route for the faults in a region's buffer at its launch.
    fn route(
        &mut self,
        machine: &mut Machine<'s>,
        region: &Region,
        trials: usize,
        tell: &mut Tell,
    ) -> Result<Route> {
        let key = (region.launch, region.buffer);
        if let Some(known) = self.routes.get(&key) {
            return Ok(*known);
        }
        let all: Vec<&Region> = self
            .regions
            .at_launch(region.launch)
            .iter()
            .filter(|other| other.buffer == region.buffer)
            .collect();
        if trials < WORTH_A_PROBE
            || region.launch < self.memory.tail.first_launch
            || !all.iter().all(|region| region.is_float)
        {
            return Ok(Route::Alone);
        }
        tell(Event::Running(Vec::new(), 5))?;
        let route = self.probe(machine, &all)?;
        self.routes.insert(key, route);
        tell(Event::Survived).map(|()| route)
    }

    /// Makes runs of the candidates that can have a slot, in the order of their first launches.
    fn plan(
        &mut self,
        machine: &mut Machine<'s>,
        candidates: &[Candidate],
        tell: &mut Tell,
    ) -> Result<Vec<Run>> {
        let (regions, mut runs) = (self.regions, Vec::<Run>::new());
        if self.rules.settings.has_several_faults() {
            for region in regions.all() {
                if self.route(machine, region, candidates.len(), tell)? == Route::Alone {
                    return Ok(runs);
                }
            }
            return Ok(candidates.iter().map(|&candidate| vec![(candidate, None)]).collect());
        }
        let mut by_buffer: BTreeMap<_, Vec<(Candidate, &Region, Elements)>> = BTreeMap::new();
        for &candidate in candidates {
            let Place::Data { elements, .. } = candidate.fault.place else { continue };
            let Some(region) = regions.holding(candidate.fault.launch as usize, elements.address)
            else {
                continue;
            };
            by_buffer
                .entry((region.launch, region.buffer))
                .or_default()
                .push((candidate, region, elements));
        }
        // For each sample, the first of the shared runs that may still have room for it.
        let (mut shared, mut next) = (Vec::<Run>::new(), HashMap::<u64, usize>::new());
        let (count, salt) = (
            candidates.len() as u64,
            candidates.first().map_or(0, |first| first.fault.corruption.draw),
        );
        let samples = self.samples.unwrap_or(1);
        let is_control = |run: usize, sample: u64| {
            let seed = mix(run as u64, salt.into());
            sample == seed % samples || mix(sample, seed) % count.max(2 * CONTROLLED) < CONTROLLED
        };
        for trials in by_buffer.into_values() {
            let route = self.route(machine, trials[0].1, trials.len(), tell)?;
            for (candidate, region, elements) in
                trials.into_iter().filter(|_| route != Route::Alone)
            {
                let Some(sample) =
                    self.sample_of(region, elements).filter(|_| route == Route::InSample)
                else {
                    runs.push(vec![(candidate, None)]);
                    continue;
                };
                let next = next.entry(sample).or_default();
                let at = (*next..).find(|&at| !is_control(at, sample)).expect("few are controls");
                shared.resize(shared.len().max(at + 1), Run::new());
                shared[at].push((candidate, Some(sample)));
                *next = at + 1;
            }
        }
        runs.extend(shared.into_iter().filter(|run| !run.is_empty()));
        runs.sort_by_key(|run| run[0].0.fault.launch);
        Ok(runs)
    }

    /// Runs those of the candidates that it can. They must be in the order of their launches.
    pub fn run(
        &mut self,
        machine: &mut Machine<'s>,
        candidates: &[Candidate],
        tell: &mut Tell,
    ) -> Result<()> {
        let runs = self.plan(machine, candidates, tell)?;
        let (mut runs, script, mut held) = (&runs[..], machine.script, Vec::new());
        let mut told = HashSet::new();
        while let Some(first) = runs.first() {
            if !self.memory.is_intact(&*machine.device)? {
                self.memory.refresh(machine, self.limits)?;
            }
            let (started, mut launch, mut done) =
                (Instant::now(), first[0].0.fault.launch as usize, Vec::new());
            machine.seek(launch, self.limits)?;
            while let Some(first) =
                runs.first().filter(|_| started.elapsed() < COMPARE_EVERY || done.is_empty())
            {
                let next = first[0].0.fault.launch as usize;
                let steps = &script.steps[script.launches[launch].step..script.launches[next].step];
                steps.iter().try_for_each(|step| machine.step(step, self.limits))?;
                let Some(taken) = self.wave(machine, runs, &mut done, tell)? else {
                    // The samples interact. Trials that have no result yet get a run each.
                    (self.samples, self.routes) = (None, HashMap::new());
                    let open = candidates.iter().filter(|trial| !told.contains(&trial.number));
                    return self.run(machine, &open.copied().collect::<Vec<_>>(), tell);
                };
                (launch, runs) = (next, &runs[taken..]);
            }
            if self.memory.is_intact(&*machine.device)? {
                let (shared, alone): (Vec<_>, Vec<_>) =
                    done.into_iter().partition(|(is_shared, _)| *is_shared);
                held.extend(shared.into_iter().map(|(_, result)| result));
                told.extend(alone.iter().map(|(_, (number, _))| *number));
                tell(Event::Done(alone.into_iter().map(|(_, result)| result).collect()))?;
            } else {
                self.memory.refresh(machine, self.limits)?;
            }
        }
        tell(Event::Done(held))
    }

    /// Runs as many of the first runs as fit, and returns their number; `None` if a control has changed. `done`
    /// gets each result, with whether its run was shared.
    fn wave(
        &self,
        machine: &mut Machine<'s>,
        runs: &[Run],
        done: &mut Vec<(bool, TrialResult)>,
        tell: &mut Tell,
    ) -> Result<Option<usize>> {
        let (mut damages, mut room) = (Vec::new(), Patcher::MOST);
        for run in runs.iter().take(self.memory.slots.len()) {
            let each =
                run.iter().map(|(trial, _)| self.regions.damage(self.rules.settings, &trial.fault));
            let (each, mut all) = (each.collect::<Result<Vec<_>>>()?, Damage::default());
            all.patches.extend(each.iter().flat_map(|damage| &damage.patches));
            let Some(left) = room.checked_sub(all.patches.len()) else { break };
            damages.push((each, all.finish().patches));
            room = left;
        }
        let runs = &runs[..damages.len()];
        tell(Event::Running(
            runs.iter().flatten().map(|(trial, _)| trial.number).collect(),
            runs.len() as u32,
        ))?;
        let patches: Vec<_> = damages.iter().map(|(_, patches)| &patches[..]).collect();
        // Among many trials, some error always lasts.
        let may_stop = runs.iter().any(|run| run.len() == 1);
        let finished = self.memory.run_wave(
            machine,
            runs[0][0].0.fault.launch as usize,
            &patches,
            may_stop,
        )?;
        tell(Event::Survived)?;
        for ((run, (each, patches)), finished) in runs.iter().zip(&damages).zip(&finished) {
            let has_trial = |sample| run.iter().any(|(_, taken)| *taken == Some(sample));
            if run[0].1.is_some() && !self.changes_only(finished, &has_trial)? {
                return Ok(None);
            }
            let reads = self.changed_reads(finished)?;
            for ((trial, sample), damage) in run.iter().zip(each) {
                let ending = self.judge((finished, patches, &reads), damage, *sample)?;
                done.push((sample.is_some(), (trial.number, ending)));
            }
        }
        Ok(Some(runs.len()))
    }
}
