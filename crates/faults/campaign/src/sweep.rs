//! A sweep runs many trials by block replay, in one pass through the recording.

use crate::baseline::Baseline;
use warpguard_error::Result;
use warpguard_fault::{
    BlockReplay, Fault, LaunchMode, Limits, ReplayResult, Sandbox, Tolerance, Verdict,
};
use warpguard_recording::Op;
use warpguard_replay::{Machine, Step};

/// Gives the result of each fault, with its index. The faults must be in the order of their
/// launches, and the machine at the first of those. The machine ends up rewound.
pub fn sweep(
    machine: &mut Machine,
    block_replay: &mut Option<BlockReplay>,
    baseline: &Baseline,
    (tolerance, limits): (&Tolerance, Limits),
    faults: &[Fault],
) -> Result<Vec<(usize, ReplayResult)>> {
    machine.block_replay = block_replay.take();
    let done = Sweep { machine, baseline, tolerance, limits }.run(faults);
    *block_replay = machine.block_replay.take();
    done.and_then(|()| machine.rewind())?;
    Ok(block_replay.iter_mut().flat_map(|replay| std::mem::take(&mut replay.results)).collect())
}

struct Sweep<'a, 's> {
    machine: &'a mut Machine<'s>,
    baseline: &'a Baseline,
    tolerance: &'a Tolerance,
    limits: Limits,
}

impl Sweep<'_, '_> {
    fn block_replay(&mut self) -> &mut BlockReplay {
        self.machine.block_replay.as_mut().expect("a sweep has one")
    }

    fn begin(&mut self, step: usize, faults: impl Iterator<Item = (usize, Fault)>) -> Result<()> {
        let Machine { device, block_replay, .. } = &mut *self.machine;
        Ok(block_replay.as_mut().expect("a sweep has one").begin_step(&**device, step, faults)?)
    }

    /// After a tolerable error, only the program can show what follows.
    fn drop_trials_with_tolerable_errors(&mut self) {
        self.block_replay().remove_finished(|trial| {
            (!trial.evidence.difference.is_none()).then_some(ReplayResult::Unsure)
        });
    }

    fn run(&mut self, faults: &[Fault]) -> Result<()> {
        let script = self.machine.script;
        let first = faults.first().map_or(0, |fault| script.launches[fault.launch as usize].step);
        let mut faults = faults.iter().copied().enumerate().peekable();
        for (at, step) in script.steps.iter().enumerate().skip(first) {
            if faults.peek().is_none() && self.block_replay().is_idle() {
                break;
            }
            if !matches!(step, Step::Read(_) | Step::Change(Op::Free { .. })) {
                self.drop_trials_with_tolerable_errors();
            }
            let is_due = |(_, fault): &(usize, Fault)| matches!(*step, Step::Launch(index) if index as u64 == fault.launch);
            let due = std::iter::from_fn(|| faults.next_if(is_due));
            self.begin(at, due)?;
            self.step(step)?;
            self.block_replay().end_step();
        }
        if script.launches_after_reading() {
            self.drop_trials_with_tolerable_errors();
        }
        if !self.block_replay().is_idle() {
            self.begin(script.steps.len(), std::iter::empty())?;
            self.machine.finish()?;
            self.block_replay().remove_finished(|trial| Some(trial.settle()));
        }
        self.machine.require_running(&Sandbox::report(&*self.machine.device)?)
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let script = self.machine.script;
        match *step {
            Step::Change(ref op) => self.machine.change(op),
            Step::Read(index) => {
                self.machine.before_read(&script.reads[index]).and_then(|()| self.read(index))
            }
            Step::Launch(index) => {
                let call = script.launches[index].call();
                match call {
                    Some(call) if !self.block_replay().is_idle() => {
                        // The jobs of block replay get their fuel from this launch's limits.
                        let limits = self.baseline.limits(script, index);
                        self.machine.launch(call, limits, LaunchMode::Plain)?
                    }
                    Some(call) => self.machine.launch(call, self.limits, LaunchMode::Plain)?,
                    None => self.machine.launch_opaque(index)?,
                }
                // Where runs differ, what the host should read isn't known bit for bit.
                if call.is_none() || self.baseline.unsteady {
                    self.block_replay().give_up();
                }
                Ok(())
            }
        }
    }

    /// Compares what each active trial's host would read with the fault-free data.
    fn read(&mut self, index: usize) -> Result<()> {
        let (Baseline { reference, reads, .. }, tolerance) = (self.baseline, self.tolerance);
        Ok(self.block_replay().judge(|trial| {
            let Some(found) = reference.compare_delta(&trial.delta, &reads[index], tolerance)?
            else {
                return Ok(Some(Verdict::Unsure));
            };
            trial.evidence.difference.add(&found);
            Ok((found.intolerable > 0).then_some(Verdict::Settled))
        })?)
    }
}
