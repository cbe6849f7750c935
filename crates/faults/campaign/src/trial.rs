//! One trial by replay.

use crate::baseline::Baseline;
use warpguard_error::Result;
use warpguard_fault::{Difference, Evidence, Fault, LaunchMode, Sandbox, Tolerance, Unit};
use warpguard_passes::sandbox::ControlBlock;
use warpguard_recording::Op;
use warpguard_replay::{Digest, Machine};
use warpguard_replay::{Step, Work};

/// Where a replay left a trial.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The evidence is complete.
    Settled,
    /// The host read a tolerable error, and might have gone on differently.
    Diverged,
    /// Corrupted memory came to a launch that can't be guarded.
    Unguardable,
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
    // Where runs differ, the digest after the launch has to come from this very snapshot.
    let own_digest = match script.launches[first].call() {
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
            run.evidence.unresolved = Some(
                "the host read a tolerable error, and only the program can show what follows"
                    .into(),
            );
            return Ok((run.evidence, Ending::Diverged));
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
                    let facts = baseline.launches[index];
                    run.printed =
                        run.printed.zip(facts.printed).map(|(sum, own)| sum.wrapping_add(own));
                    // Looking costs a wait for the device, so look ever less often.
                    let look = (index - first + 1).is_power_of_two()
                        || script.kernels[call.kernel as usize].prints;
                    let right = own_digest.filter(|_| index == first).unwrap_or(facts.digest);
                    let control = look.then(|| run.machine.measure()).transpose()?;
                    control.is_some_and(|own| run.is_certain(&own, right))
                }
                Work::Opaque(opaque) => {
                    // The other mirrors are out of date from here on, whatever they hold.
                    run.machine.opaque()?;
                    let (control, right) =
                        (run.machine.measure()?, baseline.launches[index].digest.0);
                    let settled = run.is_certain(&control, (right, control.mirrors));
                    if !(settled || lasts && control.digest == right) {
                        run.evidence.unresolved = Some(Evidence::unguardable(&opaque.name));
                        return Ok((run.evidence, Ending::Unguardable));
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
    run.stopped()?;
    Ok((run.evidence, Ending::Settled))
}

struct Run<'a, 's> {
    machine: &'a mut Machine<'s>,
    baseline: &'a Baseline,
    fault: &'a Fault,
    evidence: Evidence,
    /// What should have been printed so far; `None` while that isn't known.
    printed: Option<u64>,
}

impl Run<'_, '_> {
    /// Takes in what kernels and the protector have reported, and says if that ends the program.
    fn hear(&mut self, control: &ControlBlock) -> bool {
        let (injector, run) = (&self.machine.injector, self.machine.run());
        self.evidence.fired = match run {
            Some(run) => run.fired(injector, control, self.fault),
            None => injector.fired(control, self.fault),
        };
        self.evidence.halted = Sandbox::halted(control);
        run.inspect(|own| own.add_evidence(&mut self.evidence, self.fault.duration().lasts()));
        self.evidence.detected = self.machine.detected().cloned();
        self.evidence.halted.is_some() || self.evidence.detected.is_some()
    }

    fn stopped(&mut self) -> Result<bool> {
        Ok(self.hear(&Sandbox::report(&*self.machine.device)?))
    }

    /// Whether the outcome is certain, given the digest that memory should have.
    fn is_certain(&mut self, control: &ControlBlock, digest: Digest) -> bool {
        let to_come = match self.fault.unit {
            Unit::Replica(_) => false,
            Unit::Vote(_) => !self.machine.has_reached_target(),
            Unit::All => true,
        };
        if self.hear(control) || self.evidence.fired.is_none() && !to_come {
            return true;
        }
        if self.printed.replace(control.printed).is_some_and(|right| right != control.printed) {
            self.evidence.difference = Difference::unmeasured(1);
            return true;
        }
        (control.digest, control.mirrors) == digest && !to_come
    }

    fn read(&mut self, index: usize, tolerance: &Tolerance) -> Result<bool> {
        let Baseline { reference, reads, .. } = self.baseline;
        let script = self.machine.script;
        self.machine.release(&script.reads[index])?;
        let found = reference.compare_device(&*self.machine.device, &reads[index], tolerance)?;
        // After a halt, the program would never have got to this read.
        if !found.is_none() && self.stopped()? {
            return Ok(true);
        }
        self.evidence.difference.add(&found);
        Ok(found.intolerable > 0)
    }
}
