//! Runs the real program again with a fault, and judges the outcome.

use super::answered::hashes_of_calls;
use super::first_run::Stamps;
use super::judge::{Outputs, ProgramJudge, require_steady};
use super::private::{PrivateRun, failed};
use super::request::{TrialFault, config, gives_crashes, write_json, write_request};
use super::{Output, Program, ProgramExit};
use crate::baseline::Baseline;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{Evidence, Outcome, SiteSelection, TrialConfig};
use warpguard_replay::Script;
use warpguard_results::{Judge, Settings};
use warpguard_tracer::Limits;

/// How often a trial must run out of memory before that counts as the fault's doing, and not the
/// machine's.
const ATTEMPTS: u32 = 3;

/// Runs trials in the real program, each with private files.
pub struct Rerun<'s> {
    program: &'s Program,
    device: DeviceKind,
    scratch: PathBuf,
    config: PathBuf,
    /// The files that the first run has left, and that trials don't see.
    hidden: BTreeSet<PathBuf>,
    /// The files that runs without a fault have read, which must not change.
    stamps: Stamps,
    unguarded: bool,
    /// Whether a kernel's crash is returned to the program.
    gives_crashes: bool,
    /// Whether results depend on scheduling while the program's own output is their judge.
    may_vary: bool,
    limits: Limits,
    /// Whether a run without a fault seems out of memory too: the program kills some of its own
    /// processes, or allocates until that fails.
    always_out_of_memory: bool,
    /// The judge of the program's output, with the outputs of a run without a fault.
    judge: Option<(ProgramJudge<'s>, Outputs)>,
}

/// A finished run, whose files still exist.
struct Run {
    files: PrivateRun,
    finish: ProgramExit,
    evidence: Option<Evidence>,
}

impl Run {
    /// Whether the run shows a sign of too little memory: a process was killed, or an allocation
    /// failed.
    fn ran_out_of_memory(&self) -> bool {
        self.finish.report.out_of_memory
            || self.finish.traced.as_ref().is_some_and(|run| run.was_killed)
    }

    /// The time and disk space that a trial may take, if this run had no fault. Kernels in the
    /// sandbox stop by themselves, so this is for the host's loops.
    fn limits(&self) -> Limits {
        let written = self.finish.traced.as_ref().map_or(0, |run| run.written);
        Limits {
            time: 20 * self.finish.took + Duration::from_secs(10),
            written: 20 * written + (64 << 20),
        }
    }
}

impl<'s> Rerun<'s> {
    /// The name of the file of fault-free results, in the scratch folder.
    pub const REFERENCE: &'static str = "reference";

    /// Checks that the program, without a fault, does again what was recorded. If it `is_answered`, no
    /// kernel runs, and each trial needs its answers.
    pub fn new(
        program: &'s Program,
        script: &Script,
        settings: &Settings,
        baseline: &Baseline,
        (sites, is_answered): (&[Option<SiteSelection>], bool),
        scratch: &Path,
    ) -> Result<Self> {
        let path =
            scratch.join(if is_answered { "answered-config.json" } else { "trial-config.json" });
        let answered_calls = is_answered.then(|| hashes_of_calls(script));
        write_json(
            &path,
            &TrialConfig { answered_calls, ..config(script, settings, baseline, sites, scratch) },
        )?;
        let mut rerun = Rerun {
            program,
            device: if is_answered { DeviceKind::Cpu } else { program.device },
            scratch: scratch.to_owned(),
            config: path,
            hidden: BTreeSet::new(),
            stamps: program.first_run().stamps.clone(),
            unguarded: settings.unguarded,
            gives_crashes: gives_crashes(settings),
            may_vary: settings.judge != Judge::Device && baseline.unsteady,
            limits: Limits::NONE,
            always_out_of_memory: false,
            judge: None,
        };
        let mut first = rerun.choose_hidden_files()?;
        (rerun.limits, rerun.always_out_of_memory) = (first.limits(), first.ran_out_of_memory());
        if let Judge::Program { check, files, ignore_lines } = &settings.judge {
            let judge = ProgramJudge::new(check, files, ignore_lines, program.first_run())?;
            let (outputs, read_by_check) = judge.require_right(&mut first.files)?;
            rerun.stamps.add(&read_by_check);
            drop(first);
            if !judge.has_check() {
                let second = rerun.run_without_fault()?;
                require_steady(&outputs, &judge.outputs(&second.files)?)?;
            }
            rerun.judge = Some((judge, outputs));
        }
        Ok(rerun)
    }

    /// Hides as many of the first run's outputs as the program can do without, so that they can't pass
    /// for a trial's own. Gives a run without a fault that didn't see them.
    fn choose_hidden_files(&mut self) -> Result<Run> {
        let first = self.program.first_run();
        let here = std::env::current_dir().map_err(Error::input(Path::new(".")))?;
        let run = self.run_hiding_one_of(first.sets_to_hide(&here))?;
        // A file that this run wrote again is no cache, wherever it lies.
        let changes = run.files.tracer.changes().map_err(failed(run.files.folder(), &here))?;
        let is_visible =
            |path: &PathBuf| !path.ancestors().any(|ancestor| self.hidden.contains(ancestor));
        let is_output =
            |path: &PathBuf| first.wrote(path) && !first.accesses.updated.contains(path);
        let again: Vec<PathBuf> =
            changes.into_keys().filter(is_output).filter(is_visible).collect();
        if again.is_empty() {
            return Ok(run);
        }
        drop(run);
        let unread = again.iter().filter(|path| !first.accesses.read.contains(*path));
        let all = self.hidden.iter().chain(&again).cloned().collect();
        let some = self.hidden.iter().chain(unread).cloned().collect();
        let mut sets = vec![all, some, self.hidden.clone()];
        sets.dedup();
        self.run_hiding_one_of(sets)
    }

    /// Hides the first of `sets` with which the program repeats itself, and gives that run.
    fn run_hiding_one_of(&mut self, sets: Vec<BTreeSet<PathBuf>>) -> Result<Run> {
        let mut sets = sets.into_iter().peekable();
        loop {
            self.hidden = sets.next().unwrap_or_default();
            match self.run_without_fault() {
                Err(Error::Target(_)) if sets.peek().is_some() => {}
                result => return result,
            }
        }
    }

    /// A warning, if the judge has nothing to look at.
    pub fn note(&self) -> Option<String> {
        let blind = |(judge, right): &&(ProgramJudge, Outputs)| {
            !judge.has_check() && right.values().flatten().all(Vec::is_empty)
        };
        self.judge.as_ref().filter(blind).map(|_| "the program puts out nothing that is compared, so only its exit code can show an error".into())
    }

    fn run_without_fault(&self) -> Result<Run> {
        let run = self.run(None, Limits::NONE)?;
        if let Some(why) = &run.finish.report.failure {
            return Err(not_repeatable(why));
        }
        if let Some(halted) = run.evidence.as_ref().and_then(|evidence| evidence.halted) {
            return Err(not_repeatable(&format!("a kernel is stopped for {}", halted.halt)));
        }
        let evidence = run.evidence.clone().unwrap_or_default();
        if evidence.difference.intolerable > 0 && !self.may_vary {
            return Err(not_repeatable("it reads other results than when it was recorded"));
        }
        if let Some(message) = &evidence.detected {
            return Err(not_repeatable(message));
        }
        if evidence.unresolved.is_some() {
            return Err(not_repeatable("its memory differs from the recording's"));
        }
        run.finish
            .require_success(Output::Captured(run.files.folder()))
            .map_err(|error| error.within("run again, with private files"))?;
        Ok(run)
    }

    fn run(&self, fault: Option<&TrialFault>, limits: Limits) -> Result<Run> {
        let mut files = PrivateRun::new(&self.scratch, &self.hidden)?;
        let folder = files.folder().to_owned();
        let (request, mode) = write_request(&self.config, fault, &folder)?;
        let (exchange, private) = (folder.join("exchange"), Some((&mut files.tracer, limits)));
        let finish = self.program.run_on(
            self.device,
            mode,
            &exchange,
            Output::Captured(&folder),
            private,
        )?;
        finish.traced.iter().try_for_each(|run| self.stamps.require_unchanged(&run.read))?;
        Ok(Run { evidence: request.read_evidence().map_err(Error::Tool)?, files, finish })
    }

    /// Runs the program with a fault. It is run again if the machine may have ended it: by a lack
    /// of memory, or by having grown slow.
    fn run_with(&self, fault: &TrialFault) -> Result<Run> {
        let (mut limits, mut attempts) = (self.limits, 0);
        loop {
            let run = self.run(Some(fault), limits)?;
            if run.finish.status.is_none() {
                let now = self.run_without_fault()?.limits();
                if now.time <= 3 * limits.time / 2 {
                    return Ok(run);
                }
                limits.time = now.time;
            } else if !run.ran_out_of_memory() || self.always_out_of_memory {
                return Ok(run);
            } else if self.run(None, Limits::NONE)?.ran_out_of_memory() {
                return Err(Error::Tool(
                    "memory is short: runs without a fault are killed too, or get none on the device; free some, or lower --threads".into(),
                ));
            } else {
                attempts += 1;
                if attempts == ATTEMPTS {
                    return Ok(run);
                }
            }
        }
    }

    /// Runs one trial, and judges it by the data that the host read and by how the program ended.
    pub fn trial(&self, fault: &TrialFault) -> Result<(Outcome, Evidence)> {
        let mut run = self.run_with(fault)?;
        let ended_early = || {
            Error::Tool(format!(
                "the program ended before the fault's launch, with code {}",
                run.finish.code()
            ))
        };
        let is_unguarded = self.unguarded || fault.may_reach_black_boxes;
        let unguarded_crash = run.finish.report.device_fault.is_some() && is_unguarded;
        if unguarded_crash && !self.gives_crashes {
            return Ok((Outcome::Crash, run.evidence.ok_or_else(ended_early)?));
        }
        run.finish.require_handled()?;
        let mut evidence = run.evidence.take().ok_or_else(ended_early)?;
        if std::mem::take(&mut evidence.has_calls_left)
            && run.finish.status.is_some_and(|status| status.code().is_some())
        {
            evidence.leave_recorded_calls(
                self.judge.is_some(),
                "the program ended early after a tolerable error",
            );
        }
        // After a crash, the program goes on with whatever its buffers hold.
        let by_data = match evidence.outcome_by_data() {
            Outcome::Crash if self.gives_crashes => Outcome::Sdc,
            _ if unguarded_crash => Outcome::Sdc,
            // Its later reads weren't compared, so nothing shows that they were tolerable too.
            Outcome::Tolerable | Outcome::Masked if evidence.left_recorded_calls => Outcome::Sdc,
            other => other,
        };
        if !matches!(by_data, Outcome::Masked | Outcome::Tolerable | Outcome::Sdc)
            || by_data == Outcome::Sdc && self.judge.is_none()
        {
            return Ok((by_data, evidence));
        }
        let outcome = match (run.finish.status, &self.judge) {
            (None, _) if is_unguarded || by_data != Outcome::Masked => Outcome::Hang,
            // The host saw nothing of the fault, so anything else that went wrong is not its doing.
            _ if by_data == Outcome::Masked => {
                let failure = |_| {
                    Error::Tool(format!(
                        "the program ended with code {}, although it read no wrong data",
                        run.finish.code()
                    ))
                };
                run.finish
                    .require_success(Output::Shown)
                    .map(|()| Outcome::Masked)
                    .map_err(failure)?
            }
            (Some(status), _) if status.code().is_none() => Outcome::Crash,
            (_, None) => by_data,
            (Some(status), _) if !status.success() => Outcome::Detected,
            (_, Some((judge, right))) => {
                let same = judge.outputs(&run.files)? == *right;
                let checked = judge.check(&mut run.files)?;
                checked.iter().try_for_each(|check| self.stamps.require_unchanged(&check.read))?;
                match checked.map(|check| check.passed) {
                    Some(false) => Outcome::Sdc,
                    _ if same => Outcome::Masked,
                    Some(true) => Outcome::Tolerable,
                    None => by_data,
                }
            }
        };
        let is_corrected =
            evidence.corrected && matches!(outcome, Outcome::Masked | Outcome::Tolerable);
        Ok((if is_corrected { Outcome::Corrected } else { outcome }, evidence))
    }

    /// Runs the program with `fault` to its end, in the current folder and on the caller's terminal.
    pub fn run_on_real_files(
        program: &Program,
        script: &Script,
        settings: &Settings,
        baseline: &Baseline,
        sites: &[Option<SiteSelection>],
        scratch: &Path,
        fault: &TrialFault,
    ) -> Result<ProgramExit> {
        let files = TempDir::new_in(scratch).map_err(Error::io(scratch))?;
        let path = files.path().join("trial-config.json");
        write_json(
            &path,
            &TrialConfig { to_the_end: true, ..config(script, settings, baseline, sites, scratch) },
        )?;
        let (request, mode) = write_request(&path, Some(fault), files.path())?;
        let mut finish = program.run(mode, &files.path().join("exchange"), Output::Shown, None)?;
        finish.require_handled()?;
        let evidence = request.read_evidence().map_err(Error::Tool)?.unwrap_or_default();
        finish.report.device_fault = finish.report.device_fault.or(evidence.reason());
        Ok(finish)
    }
}

fn not_repeatable(why: &str) -> Error {
    Error::Target(format!(
        "the program does not repeat itself: {why}. Trials in the real program need the same device \
         calls and data in every run, so fix its random seed, and the order of its host threads' calls"
    ))
}
