//! One trial by a replay of whole launches.

use crate::baseline::Baseline;
use warpguard_error::Result;
use warpguard_fault::{Difference, Evidence, Fault, LaunchMode, Sandbox, Tolerance, Unit};
use warpguard_passes::sandbox::ControlBlock;
use warpguard_recording::Op;
use warpguard_replay::{Digest, Machine, Step, Work};

/// Where a replay left a trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The evidence is complete.
    Settled,
    /// The host read a tolerable error, and might have gone on differently.
    Diverged,
    /// Corrupted memory reached a launch that can't run in the sandbox.
    ReachedUncovered,
}

/// Runs `fault` on a machine that is at its launch, and stops once the outcome is certain.
pub fn replay(
    machine: &mut Machine,
    baseline: &Baseline,
    tolerance: &Tolerance,
    fault: &Fault,
) -> Result<(Evidence, Ending)> {
    let script = machine.script;
    let (first, lasts) = (fault.launch as usize, fault.duration().lasts());
    // Where runs differ, the right digest after the launch has to come from this very snapshot.
    let first_digest = match script.launches[first].call() {
        Some(call) if baseline.unsteady && !lasts => {
            machine.digest_ahead(call, baseline.limits(script, first))?
        }
        _ => None,
    };
    let mut run = Run { machine, baseline, fault, evidence: Evidence::default(), printed: Some(0) };
    for step in &script.steps[script.launches[first].step..] {
        let continues = !matches!(step, Step::Read(_) | Step::Change(Op::Free { .. }));
        if continues && !run.evidence.difference.is_none() {
            run.stopped()?;
            return Ok(run.diverged());
        }
        let settled = match *step {
            Step::Change(ref op) => run.machine.change(op).map(|()| false)?,
            Step::Read(index) => run.read(index, tolerance)?,
            Step::Launch(index) => match &script.launches[index].work {
                Work::Kernel(call) => {
                    let mode =
                        if index == first { LaunchMode::Inject(fault) } else { LaunchMode::Plain };
                    run.machine.injector.set_launch(index as u64);
                    run.machine.launch(call, baseline.limits(script, index), mode)?;
                    let measured = baseline.launches[index];
                    run.printed =
                        run.printed.zip(measured.printed).map(|(sum, hash)| sum.wrapping_add(hash));
                    // Measuring the digest costs a wait for the device, so it is done ever less
                    // often.
                    let measures = (index - first + 1).is_power_of_two()
                        || script.kernels[call.kernel as usize].prints;
                    let right = first_digest.filter(|_| index == first).unwrap_or(measured.digest);
                    let control = measures.then(|| run.machine.measure()).transpose()?;
                    control.is_some_and(|control| run.is_certain(&control, right))
                }
                Work::Opaque(opaque) => {
                    // The other mirrors are out of date from here on, whatever they hold.
                    run.machine.skip_opaque_launch()?;
                    let (control, right) =
                        (run.machine.measure()?, baseline.launches[index].digest.0);
                    let settled = run.is_certain(&control, (right, control.mirrors));
                    if !(settled || lasts && control.digest == right) {
                        run.evidence.unresolved = Some(Evidence::reached_uncovered(&opaque.name));
                        return Ok((run.evidence, Ending::ReachedUncovered));
                    }
                    settled
                }
            },
        };
        if settled || run.machine.detected().is_some() && run.stopped()? {
            return Ok((run.evidence, Ending::Settled));
        }
    }
    run.machine.finish()?;
    if !run.stopped()? && !run.evidence.difference.is_none() && script.launches_after_reading() {
        return Ok(run.diverged());
    }
    Ok((run.evidence, Ending::Settled))
}

/// A trial whose replay is under way.
struct Run<'a, 's> {
    machine: &'a mut Machine<'s>,
    baseline: &'a Baseline,
    fault: &'a Fault,
    evidence: Evidence,
    /// The sum of hashes of what should have been printed so far; `None` while that isn't known.
    printed: Option<u64>,
}

impl Run<'_, '_> {
    /// Ends the replay of a trial in which the host may react to a tolerable error.
    fn diverged(mut self) -> (Evidence, Ending) {
        let reason = "the host read a tolerable error, and only the program can show what follows";
        self.evidence.unresolved = Some(reason.into());
        (self.evidence, Ending::Diverged)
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

    /// Whether the outcome is certain, given the digest that memory should have.
    fn is_certain(&mut self, control: &ControlBlock, digest: Digest) -> bool {
        let may_still_fire = match self.fault.unit {
            Unit::Replica(_) => false,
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
    fn read(&mut self, index: usize, tolerance: &Tolerance) -> Result<bool> {
        let Baseline { reference, reads, .. } = self.baseline;
        let script = self.machine.script;
        self.machine.before_read(&script.reads[index])?;
        let found = reference.compare_device(&*self.machine.device, &reads[index], tolerance)?;
        // After a halt, the program would never have got to this read.
        if !found.is_none() && self.stopped()? {
            return Ok(true);
        }
        self.evidence.difference.add(&found);
        Ok(found.intolerable > 0)
    }
}
