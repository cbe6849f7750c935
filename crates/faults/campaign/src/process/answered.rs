//! Trials in the real program whose device calls a replay answers. They need no CUDA context, so they
//! run on the CPU device's shim, on all cores.

use super::Rerun;
use crate::runner::TrialRunner;
use std::io::Write;
use tempfile::NamedTempFile;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    Answers, Fault, LaunchMode, Sandbox, hash_of_change, hash_of_launch, hash_of_read,
};
use warpguard_replay::{Machine, Script, ScriptLaunch, Step};
use warpguard_results::Isolation;

/// Answers, with their file.
pub struct AnswersFile(
    pub Answers,
    #[expect(dead_code, reason = "dropping it removes the file")] NamedTempFile,
);

/// The hash of each change, launch and read of a script.
pub(super) fn hashes_of_calls(script: &Script) -> Vec<u64> {
    let hash = |step: &Step| match *step {
        Step::Change(ref op) => hash_of_change(op),
        Step::Launch(index) => script.launches[index].call().map(|call| {
            hash_of_launch(
                &call.shape,
                &call.params,
                &script.kernels[call.kernel as usize].used_params,
            )
        }),
        Step::Read(index) => {
            Some(hash_of_read(script.reads[index].address, script.reads[index].len))
        }
    };
    script.steps.iter().filter_map(hash).collect()
}

impl<'s> TrialRunner<'s> {
    /// Whether all that the host learns from the device is in the script's reads.
    fn can_be_answered(&self) -> bool {
        let (script, settings) = (self.script, &self.settings);
        settings.isolation != Isolation::Process
            && settings.protection.is_none()
            && settings.duration.is_transient()
            && self.regions.is_none()
            && !self.baseline.unsteady
            && script.launches.iter().map(ScriptLaunch::call).all(|call| call.is_some())
            && !script.kernels.iter().any(|kernel| kernel.prints)
            && !script.reads.iter().any(|read| read.implied)
            && script.exposures().is_empty()
    }

    /// The runner of answered trials, which is set up on first use. `None` if the program doesn't repeat its
    /// recorded calls on the CPU device's shim, as when it has CUDA's runtime linked in.
    pub fn answered(&self) -> Option<&Rerun<'s>> {
        let TrialRunner { script, settings, baseline, kernel_sites, scratch, .. } = self;
        let program = self.program.filter(|_| self.can_be_answered())?;
        let set_up =
            || Rerun::new(program, script, settings, baseline, (kernel_sites, true), scratch).ok();
        self.answered.get_or_init(set_up).as_ref()
    }

    /// Replays a fault to the script's end, whatever the host reads.
    pub fn find_answers(&self, machine: &mut Machine<'s>, fault: &Fault) -> Result<AnswersFile> {
        let (script, first) = (self.script, fault.launch as usize);
        let mut file = NamedTempFile::new_in(&self.scratch).map_err(Error::io(&self.scratch))?;
        let (mut answers, mut len) =
            (Answers { file: file.path().into(), ..Answers::default() }, 0);
        self.seek(machine, first)?;
        for step in &script.steps[script.launches[first].step..] {
            match *step {
                Step::Change(ref op) => machine.change(op)?,
                Step::Read(index) => {
                    let expected = &self.baseline.reads[index];
                    let mut data = vec![0; expected.len as usize];
                    machine.device.read(expected.address, &mut data)?;
                    if *self.baseline.reference.data(expected, 0, data.len())? != *data {
                        file.write_all(&data).map_err(Error::io(&self.scratch))?;
                        answers.reads.insert(index, len);
                        len += expected.len;
                    }
                }
                Step::Launch(index) => {
                    let call = script.launches[index].call().expect("all launches are covered");
                    let mode =
                        if index == first { LaunchMode::Inject(fault) } else { LaunchMode::Plain };
                    machine.launch(call, self.baseline.limits(script, index), mode)?;
                    let control = Sandbox::report(&*machine.device)?;
                    answers.fired =
                        answers.fired.or_else(|| machine.injector.fired(&control, fault));
                    answers.halted = Sandbox::halted(&control).map(|halted| (index as u64, halted));
                    if answers.halted.is_some() {
                        break;
                    }
                }
            }
        }
        Ok(AnswersFile(answers, file))
    }
}
