//! One trial by a replay of whole launches.

use crate::baseline::Baseline;
use crate::data::Guard;
use crate::metric::{Change, Metric};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use warpguard_error::Result;
use warpguard_fault::{Damage, Difference, Evidence, Fault, LaunchMode, Moment, Sandbox, Unit};
use warpguard_passes::sandbox::ControlBlock;
use warpguard_recording::Op;
use warpguard_replay::{Digest, Machine, Script, Step};
use warpguard_results::Settings;

const BEFORE_BLACK_BOXES: &str = "the host read a tolerable error, and may pass anything to the kernels without a \
                                  sandbox that follow; --unguarded lets the program go on";

/// Where a replay left a trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The evidence is complete.
    Settled,
    /// The host read a tolerable error, and might have gone on differently.
    Diverged,
    /// Corrupted memory reached a launch that can't run in the sandbox.
    ReachedUncovered,
}

/// What the replays of all trials go by.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub baseline: &'a Baseline,
    pub settings: &'a Settings,
    pub metric: Option<&'a Metric>,
    /// Only a machine that runs black boxes has these.
    pub guards: Option<&'a HashMap<usize, Guard>>,
}

impl Rules<'_> {
    /// Compares a part of a read. A metric's verdict comes later, so the part then joins `changes`.
    pub fn compare(
        &self,
        (read, offset): (usize, u64),
        found: &[u8],
        changes: &mut Vec<Change>,
    ) -> Result<Difference> {
        let Baseline { reference, reads, .. } = self.baseline;
        let mut difference =
            reference.compare_piece(found, offset, &reads[read], &self.settings.tolerance)?;
        if self.metric.is_some() && !difference.is_none() {
            changes.push(Change { read, offset, data: found.to_vec() });
            difference.intolerable = 0;
        }
        Ok(difference)
    }

    /// Ends a trial whose host has read all that it does, and nothing intolerable so far.
    pub fn conclude(
        &self,
        script: &Script,
        mut evidence: Evidence,
        changes: &[Change],
    ) -> Result<(Evidence, Ending)> {
        if let Some(metric) = self.metric.filter(|_| !changes.is_empty()) {
            evidence.difference.intolerable = u64::from(!metric.accepts(changes)?);
        }
        let is_tolerable = !evidence.difference.is_none() && evidence.difference.intolerable == 0;
        Ok(if is_tolerable && script.launches_after_reading() {
            diverged(evidence)
        } else {
            (evidence, Ending::Settled)
        })
    }
}

/// Ends the replay of a trial in which the host may react to a tolerable error.
pub fn diverged(evidence: Evidence) -> (Evidence, Ending) {
    let reason = "the host read a tolerable error, and only the program can show what follows";
    (Evidence { unresolved: Some(reason.into()), ..evidence }, Ending::Diverged)
}

/// Whether the host may have chosen this step by what it has read.
pub fn may_depend_on_reads(step: &Step) -> bool {
    !matches!(step, Step::Read(_) | Step::Change(Op::Free { .. } | Op::Effect { .. }))
}

/// Is told of a trial's evidence before corrupted data reaches a black box, and gets `None` once the
/// device has survived that.
pub type Watch<'a> = dyn FnMut(Option<&Evidence>) -> Result<()> + 'a;

/// Runs `fault` on a machine that is at its launch, and stops once the outcome is certain. A fault in
/// data comes with its `damage`.
pub fn replay(
    machine: &mut Machine,
    rules: Rules,
    (fault, damage): (&Fault, Option<&Damage>),
    watch: &mut Watch,
) -> Result<(Evidence, Ending)> {
    let (script, first) = (machine.script, fault.launch as usize);
    // Where runs differ, the right digest after the launch has to come from this very snapshot.
    let first_digest = match script.launches[first].call() {
        Some(call) if rules.baseline.unsteady && !fault.duration().lasts() => {
            machine.digest_ahead(call, rules.baseline.limits(script, first))?
        }
        _ => None,
    };
    let mut run = Run {
        machine,
        rules,
        fault,
        damage,
        first_digest,
        evidence: Evidence::default(),
        printed: Some(0),
        changes: Vec::new(),
        is_following: false,
        has_damaged: false,
    };
    for (at, step) in script.steps.iter().enumerate().skip(script.launches[first].step) {
        if may_depend_on_reads(step) && !run.evidence.difference.is_none() {
            run.stopped()?;
            let mut later = script.launches.iter().skip_while(|launch| launch.step < at);
            return Ok(
                match rules.settings.unguarded || later.all(|launch| launch.call().is_some()) {
                    true => diverged(run.evidence),
                    false => (
                        Evidence { unresolved: Some(BEFORE_BLACK_BOXES.into()), ..run.evidence },
                        Ending::ReachedUncovered,
                    ),
                },
            );
        }
        let ending = match *step {
            Step::Change(ref op) => run.machine.change(op).map(|()| None)?,
            Step::Read(index) => run.read(index)?.then_some(Ending::Settled),
            Step::Launch(index) => run.launch(index, watch)?,
        };
        if let Some(ending) = ending {
            return Ok((run.evidence, ending));
        } else if run.machine.detected().is_some() && run.stopped()? {
            return Ok((run.evidence, Ending::Settled));
        }
    }
    run.machine.finish()?;
    if run.stopped()? {
        return Ok((run.evidence, Ending::Settled));
    }
    watch(None)?;
    rules.conclude(script, run.evidence, &run.changes)
}

/// A trial whose replay is under way.
struct Run<'a, 's> {
    machine: &'a mut Machine<'s>,
    rules: Rules<'a>,
    fault: &'a Fault,
    damage: Option<&'a Damage>,
    /// The right digest after the first launch, if it isn't the baseline's.
    first_digest: Option<Digest>,
    evidence: Evidence,
    /// The sum of hashes of what should have been printed so far; `None` while that isn't known.
    printed: Option<u64>,
    changes: Vec<Change>,
    /// A black box has run on data that may be corrupted.
    is_following: bool,
    /// Some of the damage has been done.
    has_damaged: bool,
}

impl Run<'_, '_> {
    /// Runs a launch with the part of the fault that belongs to it. Returns the trial's ending, if
    /// it ends here.
    fn launch(&mut self, index: usize, watch: &mut Watch) -> Result<Option<Ending>> {
        let (script, baseline, first) =
            (self.machine.script, self.rules.baseline, self.fault.launch as usize);
        self.damage(Moment { launch: index as u64, is_after: false })?;
        let call = script.launches[index].call();
        if let Some(call) = call {
            let mode =
                if index == first { LaunchMode::Inject(self.fault) } else { LaunchMode::Plain };
            self.machine.injector.set_launch(index as u64);
            self.machine.launch(call, baseline.limits(script, index), mode)?;
        } else if !self.machine.runs_black_box(index) {
            return self.reach_opaque_launch(index);
        } else if let Some(ending) = self.launch_black_box(index, watch)? {
            return Ok(Some(ending));
        }
        self.damage(Moment { launch: index as u64, is_after: true })?;
        let measured = baseline.launches[index];
        self.printed = self.printed.zip(measured.printed).map(|(sum, hash)| sum.wrapping_add(hash));
        // Measuring the digest costs a wait for the device, so it is done ever less often.
        let measures = (index - first + 1).is_power_of_two()
            || call.is_some_and(|call| script.kernels[call.kernel as usize].prints);
        let right = self.first_digest.filter(|_| index == first).unwrap_or(measured.digest);
        let control = measures.then(|| self.machine.measure()).transpose()?;
        let is_certain = control.is_some_and(|control| self.is_certain(&control, right, index + 1));
        Ok(is_certain.then_some(Ending::Settled))
    }

    fn damage(&mut self, moment: Moment) -> Result<()> {
        let Some(damage) = self.damage else { return Ok(()) };
        self.has_damaged |= !damage.at(moment).is_empty();
        if !moment.is_after && !damage.at(moment).is_empty() {
            self.machine.fill_mirrors_for(moment.launch as usize)?;
        }
        Ok(self.machine.injector.damage(&*self.machine.device, self.fault, damage, moment)?)
    }

    /// The trial goes on past a launch that can't be run only if memory is right.
    fn reach_opaque_launch(&mut self, index: usize) -> Result<Option<Ending>> {
        // The other mirrors are out of date from here on, whatever they hold.
        self.machine.launch_opaque(index)?;
        let (control, right) =
            (self.machine.measure()?, self.rules.baseline.launches[index].digest.0);
        if self.is_certain(&control, (right, control.mirrors), index) {
            return Ok(Some(Ending::Settled));
        } else if control.digest == right {
            return Ok(None);
        }
        self.evidence.unresolved =
            Some(Evidence::reached_uncovered(self.machine.script.kernel_name(index)));
        Ok(Some(Ending::ReachedUncovered))
    }

    /// Runs a black box, unless data that may be an index or a pointer is corrupted.
    fn launch_black_box(&mut self, index: usize, watch: &mut Watch) -> Result<Option<Ending>> {
        let script = self.machine.script;
        let is_corrupted = self.has_damaged || self.damage.is_none();
        let is_after_ptx =
            index > self.fault.launch as usize && script.launches[index - 1].call().is_some();
        if is_corrupted && (is_after_ptx || !self.is_following) {
            if self.stopped()? {
                return Ok(Some(Ending::Settled));
            }
            watch(Some(&self.evidence))?;
        }
        let has_other_data = self.damage.is_some_and(|damage| damage.has_other_data);
        if is_corrupted && (is_after_ptx || has_other_data) && !self.rules.settings.unguarded {
            let guard = self.rules.guards.and_then(|guards| guards.get(&index));
            let is_following = self.is_following && !has_other_data;
            if !guard
                .map_or(Ok(false), |guard| guard.passes(&*self.machine.device, is_following))?
            {
                self.evidence.unresolved =
                    Some(Evidence::reached_black_box(script.kernel_name(index)));
                return Ok(Some(Ending::ReachedUncovered));
            }
        }
        self.is_following |= is_corrupted;
        self.machine.launch_opaque(index).map(|()| None)
    }

    /// Adds what kernels and the protector have reported to the evidence. Returns whether that ends
    /// the program.
    fn add_reports(&mut self, control: &ControlBlock) -> bool {
        let (injector, run) = (&self.machine.injector, self.machine.run());
        self.evidence.fired = match run {
            Some(run) => run.fired(injector, control, self.fault),
            None => injector.fired(control, self.fault),
        };
        self.evidence.halted = Sandbox::halted(control);
        run.inspect(|run| run.add_evidence(&mut self.evidence, self.fault.duration().lasts()));
        self.evidence.detected = self.machine.detected().cloned();
        self.evidence.halted.is_some() || self.evidence.detected.is_some()
    }

    /// As [`add_reports`](Self::add_reports), with the control block as the device now has it.
    fn stopped(&mut self) -> Result<bool> {
        Ok(self.add_reports(&Sandbox::report(&*self.machine.device)?))
    }

    /// Whether the outcome is certain, given the digest that memory should have before the launch
    /// `next`.
    fn is_certain(&mut self, control: &ControlBlock, digest: Digest, next: usize) -> bool {
        let last_patch = self.damage.and_then(|damage| damage.patches.last());
        let may_still_fire = match self.fault.unit {
            Unit::Replica(_) => last_patch.is_some_and(|patch| patch.moment.launch >= next as u64),
            Unit::Vote(_) => !self.machine.has_reached_target(),
            Unit::All => true,
        };
        if self.add_reports(control) || self.evidence.fired.is_none() && !may_still_fire {
            return true;
        }
        if self.printed.replace(control.printed).is_some_and(|right| right != control.printed) {
            self.evidence.difference = Difference::unmeasured(1);
            return true;
        }
        (control.digest, control.mirrors) == digest && !may_still_fire
    }

    /// Compares one read of the host. Returns whether the outcome is now certain.
    fn read(&mut self, index: usize) -> Result<bool> {
        let Baseline { reference, reads, .. } = self.rules.baseline;
        let read = &self.machine.script.reads[index];
        self.machine.before_read(read)?;
        let device = &*self.machine.device;
        let mut found =
            reference.compare_device(device, &reads[index], &self.rules.settings.tolerance)?;
        if self.rules.metric.is_some() && !found.is_none() {
            let mut data = vec![0; read.len as usize];
            device.read(read.address, &mut data)?;
            found = self.rules.compare((index, 0), &data, &mut self.changes)?;
        }
        // After a halt, the program would never have got to this read.
        if !found.is_none() && self.stopped()? {
            return Ok(true);
        }
        self.evidence.difference.add(&found);
        Ok(found.intolerable > 0)
    }
}
