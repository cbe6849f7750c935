//! `warpguard run`: one run, plain, protected, or with one fault.

use crate::saved_reads::SavedReads;
use crate::target::LoadedTarget;
use crate::{CheckpointSummary, Session, Target, checkpoint, devices, protection};
use serde::Serialize;
use std::path::Path;
use warpguard_campaign::process::{Output, ProgramExit};
use warpguard_campaign::{Campaign, KeepRead};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::{Fault, Outcome, Place};
use warpguard_launcher::{Checkpointing, DETECTED, Mode, SUSPENDED};
use warpguard_protect::{Audit, KernelProtection, Policy, Summary, Suspect};
use warpguard_ptx::plain_name;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Settings, Store, Trial};

pub struct RunResult {
    pub summary: RunSummary,
    /// The program's own exit code. It is 86 if the sandbox or protection stopped the program, and
    /// 75 if a request to stop did.
    pub code: i32,
    /// An error to exit with after the summary is printed, although the run came to its end.
    pub refusal: Option<Error>,
}

impl RunResult {
    fn new(mut summary: RunSummary, code: i32, refusal: Option<Error>) -> RunResult {
        summary.refused = refusal.as_ref().map(Error::to_string);
        RunResult { summary, code, refusal }
    }
}

/// What happened in one run. The field names are its JSON keys.
#[derive(Debug, Clone, Serialize)]
pub struct RunSummary {
    pub device: DeviceKind,
    pub launches: u64,
    pub protected_launches: u64,
    /// How often a graph was protected as a whole.
    pub protected_graphs: u64,
    pub detected: u64,
    pub corrected: u64,
    pub uncovered: Vec<Uncovered>,
    /// How many launches of black boxes a replay has run again.
    pub black_boxes_replayed: u64,
    #[serde(flatten)]
    pub checkpointed: CheckpointSummary,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<Audit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worst_launch_ns: Option<u64>,
    /// How each kernel was protected.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protection: Vec<KernelProtection>,
    /// The SMs that `--sample` has named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<Suspect>,
    /// How many self-tests passed.
    pub self_tests: u64,
    /// Why protection stopped the program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<String>,
    /// Why the run counts as failed, although the program may have ended well.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<FaultSummary>,
}

/// The injected fault and its effect. The field names are its JSON keys.
#[derive(Debug, Clone, Serialize)]
pub struct FaultSummary {
    pub id: String,
    pub outcome: Outcome,
    pub kernel: String,
    /// Whether the run reached the fault's site.
    pub fired: bool,
    pub ptx_line: Option<u32>,
    pub instruction: Option<String>,
    pub source_file: Option<String>,
    pub source_line: Option<u32>,
    pub value_before: Option<String>,
    pub value_after: Option<String>,
    /// How many elements the host read wrong.
    pub elements: u64,
    pub max_abs_error: f64,
    pub max_rel_error: f64,
    pub reason: Option<String>,
    /// Whether another order of threads gives another outcome; `None` if that wasn't tried.
    pub race: Option<bool>,
}

impl From<&Trial> for FaultSummary {
    fn from(Trial { fault, kernel, outcome, evidence, .. }: &Trial) -> Self {
        let fired = evidence.fired.as_ref();
        let (ptx_line, instruction) = fired.and_then(|fired| fired.instruction.clone()).unzip();
        let (source_file, source_line) = fired.and_then(|fired| fired.source.clone()).unzip();
        FaultSummary {
            id: fault.to_string(),
            outcome: *outcome,
            kernel: plain_name(kernel),
            fired: fired.is_some(),
            ptx_line,
            instruction,
            source_file,
            source_line,
            value_before: fired.map(|fired| format!("{:#x}", fired.before)),
            value_after: fired.map(|fired| format!("{:#x}", fired.after)),
            elements: evidence.difference.elements,
            max_abs_error: evidence.difference.max_abs,
            max_rel_error: evidence.difference.max_rel,
            reason: evidence.reason(),
            race: None,
        }
    }
}

/// Runs the target once. Of `settings`, only the protection and the rules that judge a fault are
/// used. A program shares warpguard's standard streams. A replay without a fault saves what the
/// host reads in `out`.
pub fn run(
    session: &Session,
    target: &Target,
    fault: Option<&Fault>,
    settings: &Settings,
    out: Option<&Path>,
) -> Result<RunResult> {
    if out.is_some() && (fault.is_some() || matches!(target, Target::Program { .. })) {
        return Err(Error::Input("--out saves the results of a recording or workload that runs without a fault; for the summary, use --summary FILE".into()));
    }
    settings.validate(matches!(target, Target::Program { .. }))?;
    let policy = settings.protection.as_ref();
    if let (Target::Program { name, args }, None) = (target, fault) {
        let mode = as_json(policy)?.map_or(Mode::Plain, |policy| Mode::Protect { policy });
        let finish =
            session.program(name, args)?.run(mode, &session.new_folder()?, Output::Shown, None)?;
        return summarise_program_run(session, &finish, policy, CheckpointSummary::default());
    }
    protection::require_no_plant(settings)?;
    let LoadedTarget { recording, program } = session.load(target)?;
    let settings =
        &fault.map_or(Ok(settings.clone()), |fault| aimed_as(fault, target, settings))?;
    let script = match fault {
        Some(_) => session.script_for_faults(&recording, settings)?,
        None => Script::new(&recording)?,
    };
    let has_black_boxes =
        fault.is_none() && policy.is_none() && session.can_replay_black_boxes(&script)?;
    if !has_black_boxes {
        script.require_covered_launch()?;
    }
    session.require_coverage(&protection::not_allowed(policy, &script.uncovered()))?;
    let mut summary = RunSummary::new(session, script.launch_count(), script.uncovered());
    let Some(fault) = fault else {
        policy.map_or(Ok(()), |policy| protection::require_coverable(policy, &script))?;
        let device = devices::open(session.device.kind, session.threads, policy)?;
        let mut saved = out.map(|folder| SavedReads::new(folder, &script));
        let mut keep = |name: &str, data: &[u8]| {
            let note = saved.as_mut().map_or(Ok(None), |saved| saved.save(name, data))?;
            note.inspect(|note| session.observer.note(note));
            Ok(())
        };
        let keep_first: &mut KeepRead =
            if has_black_boxes { &mut |_, _| Ok(()) } else { &mut keep };
        let replayed =
            Campaign::replay_once(&script, device, devices::open_helper, settings, keep_first)?;
        if has_black_boxes {
            summary.black_boxes_replayed = replay_black_boxes(session, &script, &mut keep)?;
        }
        replayed.note.inspect(|note| session.observer.note(note));
        let protected = replayed.protection.unwrap_or_default();
        let checked = policy
            .map_or(Ok(()), |policy| {
                protection::require_admitted(policy, &protected)?;
                protection::require_any_protected(policy, &protected, &summary.uncovered)
            })
            .and(session.require_unchanged(&protected));
        summary.uncovered.extend(Uncovered::by_protection(&protected));
        summary.add(protected);
        summary.stopped = replayed.detected;
        let code = if summary.stopped.is_some() { DETECTED } else { 0 };
        return Ok(RunResult::new(summary, code, checked.err().filter(|_| code == 0)));
    };
    let settings = warpguard_campaign::settings_for(
        &script,
        fault,
        &protection::for_faults(session, settings),
    )?;
    let mut campaign = session.campaign(&script, &settings, program.as_ref())?;
    campaign.notes().iter().for_each(|note| session.observer.note(note));
    session.observer.stage("");
    let (trial, finish) = campaign.reproduce(fault)?;
    summary.fault = Some(FaultSummary { race: campaign.is_race(&trial)?, ..(&trial).into() });
    if let Some(protected) = campaign.protection() {
        summary.uncovered.extend(Uncovered::by_protection(protected));
        summary.add(protected.clone());
        let (corrected, stopped) = (trial.evidence.corrected, trial.outcome == Outcome::Detected);
        let once = [corrected || stopped, corrected].map(u64::from);
        [summary.detected, summary.corrected] = trial.evidence.votes.unwrap_or(once);
        (summary.worst_launch_ns, summary.suspects) = (None, trial.evidence.suspects.clone());
    }
    let code = match finish {
        Some(finish) if finish.report.device_fault.is_some() => DETECTED,
        Some(finish) => finish.code(),
        None if trial.evidence.halted.is_some() || trial.evidence.detected.is_some() => DETECTED,
        None => 0,
    };
    Ok(RunResult::new(summary, code, None))
}

/// The settings, with the group of the fault. The several faults of a trial also need their campaign's
/// aim, which is taken from the results beside the recording.
fn aimed_as(fault: &Fault, target: &Target, settings: &Settings) -> Result<Settings> {
    let settings =
        Settings { group: fault.selection().group, duration: fault.duration(), ..settings.clone() };
    let Place::Several { .. } = fault.place else {
        return Ok(Settings { buffer: fault.is_in_data().then(String::new), ..settings });
    };
    let results =
        if let Target::File(file) = target { Some(file.with_file_name(Store::FILE)) } else { None };
    let store = results.filter(|path| path.is_file()).map(|path| Store::read(&path)).transpose()?;
    let Some(campaign) = store.map(|store| store.identity()).transpose()?.flatten() else {
        return Err(Error::Input(format!(
            "where the faults of {fault} are depends on its campaign; give the recording.wgr in the campaign's folder"
        )));
    };
    let Settings { kernel, launches, range, buffer, shape, faults, bit_error_rates, .. } =
        campaign.settings;
    Ok(Settings { kernel, launches, range, buffer, shape, faults, bit_error_rates, ..settings })
}

/// Replays a script that has passed the sandbox once more, and runs its black boxes too. Returns the
/// number of their launches.
fn replay_black_boxes<'s>(
    session: &Session,
    script: &'s Script<'s>,
    keep: &mut KeepRead,
) -> Result<u64> {
    let mut differing = Vec::new();
    session.bench(script, None)?.replay_reads(|index, read, found| {
        differing.extend(read.recorded.is_some_and(|recorded| recorded != found).then_some(index));
        keep(&format!("read-{index}"), found)
    })?;
    if let Some(first) = differing.first() {
        session.observer.note(&format!(
            "with the black boxes run again, {} of {} reads differ from the recording, from read {first} \
             on. A kernel's result may vary by itself; `run --protect dmr` on the program names it",
            differing.len(),
            script.reads.len()
        ));
    }
    Ok(script.launches.iter().filter(|launch| launch.native.is_some()).count() as u64)
}

/// Runs a program with checkpoints. It resumes from its checkpoint if it has one.
pub fn run_checkpointed(
    session: &Session,
    target: &Target,
    settings: &Settings,
    options: &Checkpointing,
) -> Result<RunResult> {
    let Target::Program { name, args } = target else {
        return Err(Error::Input(
            "--checkpoint is for a program; give `-- PROGRAM ARGS...`".into(),
        ));
    };
    settings.validate(true)?;
    let policy = settings.protection.as_ref();
    let (finish, checkpointed) =
        checkpoint::run(session, &session.program(name, args)?, options, as_json(policy)?)?;
    summarise_program_run(session, &finish, policy, checkpointed)
}

fn as_json(policy: Option<&Policy>) -> Result<Option<String>> {
    policy.map(serde_json::to_string).transpose().map_err(|error| Error::Input(error.to_string()))
}

impl RunSummary {
    fn new(session: &Session, launches: u64, uncovered: Vec<Uncovered>) -> RunSummary {
        RunSummary {
            device: session.device.kind,
            launches,
            protected_launches: 0,
            protected_graphs: 0,
            detected: 0,
            corrected: 0,
            uncovered,
            black_boxes_replayed: 0,
            checkpointed: CheckpointSummary::default(),
            audit: None,
            worst_launch_ns: None,
            protection: Vec::new(),
            suspects: Vec::new(),
            self_tests: 0,
            stopped: None,
            refused: None,
            fault: None,
        }
    }

    fn add(&mut self, protected: Summary) {
        self.protected_graphs = protected.protected_graphs;
        let Summary {
            protected_launches,
            detected,
            corrected,
            audit,
            worst_launch_ns,
            kernels,
            suspects,
            self_tests,
            ..
        } = protected;
        (self.protected_launches, self.detected, self.corrected) =
            (protected_launches, detected, corrected);
        (self.audit, self.worst_launch_ns, self.protection) = (audit, worst_launch_ns, kernels);
        (self.suspects, self.self_tests) = (suspects, self_tests);
    }
}

/// The result of running the program itself, and not a replay, from what its processes reported.
fn summarise_program_run(
    session: &Session,
    finish: &ProgramExit,
    policy: Option<&Policy>,
    checkpointed: CheckpointSummary,
) -> Result<RunResult> {
    finish.require_handled()?;
    let uncovered = finish.report.uncovered.iter();
    let uncovered = uncovered.map(|item| Uncovered {
        name: plain_name(&item.name),
        reason: item.reason.clone(),
        launches: item.launches,
    });
    let mut summary = RunSummary::new(session, finish.report.launches, uncovered.collect());
    let mut protected = Summary::default();
    for (status, launches) in &finish.report.statuses {
        let unreadable = |error| Error::Tool(format!("the summary of the protected run: {error}"));
        let mut process: Summary = serde_json::from_slice(status).map_err(unreadable)?;
        process.catch_up(launches);
        protected.add(process);
    }
    // A launch counts for the way in which its first slice ran. A later slice that ran in another
    // way leaves a row with no launches.
    protected.kernels.retain(|row| row.launches > 0 || row.protect.is_none());
    let suspended = checkpointed.checkpointing.as_ref().is_some_and(|details| details.suspended);
    let from_the_start = !checkpointed.resumed && !finish.report.restarted;
    let unbroken = protected.unbroken();
    let mut checked = policy.map_or(Ok(()), |policy| {
        protection::require_any_protected(policy, &unbroken, &summary.uncovered)
    });
    // A program that restarts through the checkpoint library never launches the kernels before its
    // checkpoint.
    if let (Err(problem), true) = (&checked, finish.report.restarted) {
        if !protected.kernels.is_empty() {
            session.observer.note(&format!("since the restart: {problem}"));
        }
        checked = Ok(());
    }
    let checked = checked.and(session.require_unchanged(&unbroken));
    let checked = checked
        .and(policy.map_or(Ok(()), |policy| protection::require_planted(policy, &protected)));
    summary.add(protected);
    (summary.stopped, summary.checkpointed) = (finish.report.detected.clone(), checkpointed);
    match (&finish.report.device_fault, policy) {
        (Some(fault), Some(policy)) => {
            summary.stopped.get_or_insert_with(|| protection::kernel_faulted(policy, fault));
        }
        (Some(fault), None) => session.observer.note(&format!("a kernel faulted: {fault}")),
        (None, _) => {}
    }
    // A script may have gone on after one of its programs was stopped.
    let code = if summary.stopped.is_some() {
        DETECTED
    } else if suspended {
        SUSPENDED
    } else {
        finish.code()
    };
    // A program that fails keeps its own exit code, whether or not it got to a launch.
    let launched = if from_the_start || !finish.report.reached {
        session.require_launch(finish)
    } else {
        Ok(())
    };
    let is_head = finish.report.head && finish.report.launches == 0;
    let launched = if code == 0 && !is_head { launched.and(checked) } else { Ok(()) };
    let uncovered = protection::not_allowed(policy, &summary.uncovered);
    if code == SUSPENDED && !suspended && summary.checkpointed.checkpointing.is_some() {
        let why = format!(
            "the program exited with {SUSPENDED} by itself. That code is not passed on, since under --checkpoint it \
             means that a checkpoint was saved on request"
        );
        return Ok(RunResult::new(summary, code, Some(Error::Target(why))));
    }
    let refusal = launched.and(session.require_coverage(&uncovered)).err();
    let refusal = refusal.filter(|_| summary.stopped.is_none());
    Ok(RunResult::new(summary, code, refusal))
}
