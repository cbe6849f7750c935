//! Runs each command: calls the workflow crate with the parsed arguments, prints the result and
//! chooses the exit code.

use crate::args::{Cli, Command, Demo, Doctor, Merge, Profile, Record, Report, Run, Simulate};
use crate::campaign_args::{Harden, Inject};
use crate::common_args::Common;
use crate::output::{GATE_FAILED, Stdout, clear_output_file, json};
use crate::terminal::{Terminal, say};
use crate::{checkpoint, print, print_costs, ptx, shutdown, suite};
use clap::{CommandFactory, Parser, ValueHint};
use std::path::Path;
use warpguard_device::{DeviceKind, TensorCores};
use warpguard_results::percent;
use warpguard_workflow::{
    self as workflow, CampaignResult, DETECTED, Error, Result, Session, Target,
};

/// Runs the command, and returns the process's exit code.
pub fn execute(command: Command) -> Result<i32> {
    match command {
        Command::Inject(args) => inject(&args),
        Command::Run(args) => run(&args),
        Command::Harden(args) => harden(&args),
        Command::Profile(args) => profile(&args),
        Command::Simulate(args) => simulate(&args),
        Command::Test(args) => suite::test(&args),
        Command::Merge(args) => merge(&args),
        Command::Report(args) => report(&args),
        Command::Record(args) => record(&args),
        Command::Checkpoint(args) => checkpoint::checkpoint(&args),
        Command::FtiConfig(args) => checkpoint::fti_config(&args),
        Command::Doctor(args) => doctor(&args),
        Command::Ptx(args) => ptx::ptx(&args),
        Command::Demo(args) => demo(args),
        Command::Follow => workflow::follow().map(|never| match never {}),
        Command::Completions { shell } => completions(shell),
    }
}

/// Opens a session and calls `work` in it. Returns the result, and the standard output on which to
/// print its summary.
fn in_session<T>(common: &Common, work: impl FnOnce(&Session) -> Result<T>) -> Result<(T, Stdout)> {
    let mut device = common.device.kind();
    if let Some(cores) = common.tensor_cores {
        if device.replace(DeviceKind::Cpu) == Some(DeviceKind::Cuda) {
            return Err(Error::Input(
                "--tensor-cores is for the CPU device; a GPU has its own".into(),
            ));
        }
        // SAFETY: no other thread runs yet.
        unsafe { std::env::set_var(TensorCores::VARIABLE, cores.to_string()) };
    }
    let (stdout, terminal) = (Stdout::take(common.json)?, Terminal::default());
    let mut session =
        Session::new(device, common.threads.map(Into::into), common.strict, &terminal)?;
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    session.command = std::iter::once("warpguard".into()).chain(words).collect();
    shutdown::remove_at_end(session.scratch());
    Ok((work(&session)?, stdout))
}

fn inject(args: &Inject) -> Result<i32> {
    let (target, mut options) = (args.target.required()?, args.options()?);
    if !options.is_single() {
        return inject_combined(args, &target, options);
    }
    let options = options.campaigns.remove(0);
    let (result, stdout) = in_session(&args.common, |session| {
        workflow::inject(session, &target, options, args.out.as_deref())
    })?;
    finish_campaign(result, &stdout, args.common.json)
}

fn merge(args: &Merge) -> Result<i32> {
    let merged =
        workflow::merge(&args.folders, &args.out, args.max_sdc, args.strict, &Terminal::default())?;
    finish_campaign(merged, &Stdout::take(false)?, args.json)
}

fn inject_combined(
    args: &Inject,
    target: &workflow::Target,
    options: workflow::CombinedOptions,
) -> Result<i32> {
    let (workflow::CombinedResult { summary, folder, notes, refusal }, stdout) =
        in_session(&args.common, |session| {
            workflow::inject_combined(session, target, options, args.out.as_deref())
        })?;
    notes.iter().for_each(|note| say(&format!("note: {note}")));
    stdout.write_summary(args.common.json, &summary, print::combined)?;
    let rows = if summary.fmeda.is_some() && refusal.is_none() { ", with fmeda.csv" } else { "" };
    say(&format!("Results and report.html are in {}{rows}", folder.display()));
    refusal.map_or(Ok(()), Err)?;
    summary.gate_verdict().inspect(|verdict| say(verdict));
    Ok(if summary.gate.is_none_or(|gate| gate.passed) { 0 } else { GATE_FAILED })
}

/// Prints a campaign's summary, and returns the exit code that its gate decides.
fn finish_campaign(result: CampaignResult, stdout: &Stdout, as_json: bool) -> Result<i32> {
    let summary = &result.summary;
    summary.notes.iter().for_each(|note| say(&format!("note: {note}")));
    stdout.write_summary(as_json, summary, print::campaign)?;
    say(&print::next_steps(&result));
    result.refusal.map_or(Ok(()), Err)?;
    summary.gate_verdict().inspect(|verdict| say(verdict));
    Ok(if summary.gate.is_none_or(|gate| gate.passed) { 0 } else { GATE_FAILED })
}

fn harden(args: &Harden) -> Result<i32> {
    let (Inject { target, common, out, .. }, options) = (&args.campaign, args.options()?);
    if let Some(budget) = options.goal.budget.filter(|budget| (5.0..=100.0).contains(budget)) {
        say(&format!(
            "note: the budget is {} more time; for {budget}%, write the % sign",
            percent(budget)
        ));
    }
    let target = target.required()?;
    let (hardened, stdout) =
        in_session(common, |session| workflow::harden(session, &target, &options, out.as_deref()))?;
    let summary = &hardened.summary;
    summary.notes.iter().for_each(|note| say(&format!("note: {note}")));
    if common.json {
        say(&summary.verdict());
    }
    stdout.write_summary(common.json, summary, print_costs::hardened)?;
    say(&format!(
        "The plan is {}, and the report is {}",
        hardened.plan.display(),
        hardened.report.display()
    ));
    Ok(if summary.met { 0 } else { GATE_FAILED })
}

fn demo(Demo { common, out }: Demo) -> Result<i32> {
    let workload = workflow::unpack_demo(&out)?;
    let Command::Harden(mut args) = Cli::parse_from(["warpguard", "harden"]).command else {
        unreachable!("it is the command that was given")
    };
    say(&format!(
        "Hardening a CIFAR-10 network, as `warpguard harden {}` would",
        workload.display()
    ));
    let campaign = &mut args.campaign;
    (campaign.target.file, campaign.common, campaign.out) = (Some(workload), common, Some(out));
    harden(&args)
}

fn completions(shell: clap_complete::Shell) -> Result<i32> {
    /// Marks every path argument as a file. Only with that hint does bash's script keep a name with
    /// spaces whole, and it still offers folders.
    fn as_files(command: clap::Command) -> clap::Command {
        command.mut_subcommands(as_files).mut_args(|arg| match arg.get_value_hint() {
            ValueHint::AnyPath => arg.value_hint(ValueHint::FilePath),
            _ => arg,
        })
    }
    let (mut script, all) = (Vec::new(), Cli::command());
    let mut command = if shell == clap_complete::Shell::Bash { as_files(all) } else { all };
    clap_complete::generate(shell, &mut command, "warpguard", &mut script);
    Stdout::take(false)?.write(&String::from_utf8_lossy(&script)).map(|()| 0)
}

fn profile(args: &Profile) -> Result<i32> {
    let target = args.target.required()?;
    let (profile, stdout) = in_session(&args.common, |session| {
        workflow::profile(session, &target, &args.settings(), args.out.as_deref())
    })?;
    stdout.write_summary(args.common.json, &profile, print_costs::profile)?;
    Ok(0)
}

fn simulate(Simulate { gpu, pulse, profile: args }: &Simulate) -> Result<i32> {
    let (target, gpu) = (args.target.required()?, workflow::read_gpu(gpu)?);
    let (simulation, stdout) = in_session(&args.common, |session| {
        workflow::simulate(session, &target, &args.settings(), &gpu, *pulse, args.out.as_deref())
    })?;
    stdout.write_summary(args.common.json, &simulation, print_costs::simulation)?;
    say(&match &args.out {
        Some(folder) => {
            format!("The report is {}", folder.join(workflow::SIMULATION_REPORT).display())
        }
        None => "For a report with the timeline, add --out DIR".into(),
    });
    Ok(0)
}

fn report(args: &Report) -> Result<i32> {
    let files = workflow::report(&args.folders, args.out.as_deref(), args.csv.as_deref())?;
    if args.json {
        let name = |path: &Path| path.to_string_lossy().into_owned();
        let names = serde_json::json!({"report": name(&files.report), "csv": files.csv.as_deref().map(name), "rates": files.rates});
        Stdout::take(false)?.write(&json(&names))?;
    }
    say(&format!("The report is {}", files.report.display()));
    Ok(0)
}

fn run(args: &Run) -> Result<i32> {
    // Without a target nothing is removed: in `run --summary app.wgr`, the flag has taken it.
    let target = args.target.required()?;
    let target_file = match &target {
        Target::Program { name, .. } => Path::new(name),
        Target::File(path) => path,
    };
    let inputs = [target_file].into_iter().chain(args.protection.plan.as_deref());
    let outputs =
        || args.summary.as_deref().into_iter().chain(args.protection.audit_log.as_deref());
    warpguard_input::require_distinct(inputs, outputs()).map_err(Error::Input)?;
    // An earlier run's files are removed even if the other arguments turn out to be wrong.
    outputs().try_for_each(clear_output_file)?;
    let settings = args.settings()?;
    let (result, stdout) =
        in_session(&args.common, |session| match args.checkpointing.options() {
            Some(options) => {
                shutdown::say_on_interrupt(
                    "The latest checkpoint stays, if there is one. SIGTERM saves before it stops.",
                );
                workflow::run_checkpointed(session, &target, &settings, &options)
            }
            None => {
                workflow::run(session, &target, args.fault.as_ref(), &settings, args.out.as_deref())
            }
        })?;
    if let Some(path) = &args.summary {
        std::fs::write(path, json(&result.summary)).map_err(Error::input(path))?;
    }
    if args.common.json {
        stdout.write(&json(&result.summary))?;
    }
    say(print::run(&result.summary).trim_end());
    result.refusal.map_or(Ok(result.code), Err)
}

fn record(args: &Record) -> Result<i32> {
    let (name, rest) = args.command.split_first().expect("the parser requires a program");
    let (recorded, stdout) =
        in_session(&args.common, |session| workflow::record(session, name, rest, &args.out))?;
    if args.common.json {
        stdout.write(&json(&recorded))?;
    }
    say(print::recorded(&recorded, &args.out).trim_end());
    Ok(0)
}

fn doctor(args: &Doctor) -> Result<i32> {
    let (diagnosis, stdout) = in_session(&args.common, |session| {
        workflow::doctor(session, args.target.optional().as_ref())
    })?;
    stdout.write_summary(args.common.json, &diagnosis, print::diagnosis)?;
    if matches!(diagnosis.self_test, workflow::SelfTest::Failed { .. }) {
        return Ok(DETECTED);
    }
    diagnosis.error.map_or(Ok(0), Err)
}
