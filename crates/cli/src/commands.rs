//! From arguments to library calls, and from their results to output and exit codes.

use crate::args::{
    Cli, Command, Common, Demo, Doctor, Merge, Profile, Record, Report, Run, Simulate,
};
use crate::campaign_args::{Harden, Inject};
use crate::terminal::{Results, Terminal, printable, say};
use crate::{checkpoint, ending, print, print_costs, ptx, suite};
use clap::{CommandFactory, Parser, ValueHint};
use serde::Serialize;
use warpguard_device::{DeviceKind, TensorCores};
use warpguard_results::percent;
use warpguard_workflow::{self as workflow, DETECTED, Error, Injected, Result, Session};

pub const GATE_FAILED: i32 = 1;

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
        Command::Completions { shell } => completions(shell),
    }
}

/// Calls `work` in a session, and gives its result with the way to standard output.
fn in_session<T>(
    common: &Common,
    work: impl FnOnce(&Session) -> Result<T>,
) -> Result<(T, Results)> {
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
    let (results, terminal) = (Results::take(common.json)?, Terminal::default());
    let mut session =
        Session::new(device, common.threads.map(Into::into), common.strict, &terminal)?;
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    session.command = std::iter::once("warpguard".into()).chain(words).collect();
    ending::remove_at_end(session.scratch());
    Ok((work(&session)?, results))
}

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("summaries have only plain fields") + "\n"
}

fn inject(args: &Inject) -> Result<i32> {
    let (target, asked) = (args.target.required()?, args.injection()?);
    let (injected, results) = in_session(&args.common, |session| {
        workflow::inject(session, &target, asked, args.out.as_deref())
    })?;
    verdict(injected, &results, args.common.json)
}

fn merge(args: &Merge) -> Result<i32> {
    let merged =
        workflow::merge(&args.folders, &args.out, args.max_sdc, args.strict, &Terminal::default())?;
    verdict(merged, &Results::take(false)?, args.json)
}

fn verdict(injected: Injected, results: &Results, as_json: bool) -> Result<i32> {
    let summary = &injected.summary;
    summary.notes.iter().for_each(|note| say(&format!("note: {note}")));
    results.write(&if as_json { json(summary) } else { printable(&print::campaign(summary)) })?;
    say(&print::pointers(&injected));
    injected.refusal.map_or(Ok(()), Err)?;
    summary.gate_verdict().inspect(|verdict| say(verdict));
    Ok(if summary.gate.is_none_or(|gate| gate.passed) { 0 } else { GATE_FAILED })
}

fn harden(args: &Harden) -> Result<i32> {
    let (Inject { target, common, out, .. }, asked) = (&args.campaign, args.hardening()?);
    if let Some(budget) = asked.goal.budget.filter(|own| (5.0..=100.0).contains(own)) {
        say(&format!(
            "note: the budget is {} more time; for {budget}%, write the % sign",
            percent(budget)
        ));
    }
    let target = target.required()?;
    let (hardened, results) =
        in_session(common, |session| workflow::harden(session, &target, &asked, out.as_deref()))?;
    let summary = &hardened.summary;
    summary.notes.iter().for_each(|note| say(&format!("note: {note}")));
    if common.json {
        say(&summary.verdict());
    }
    results.write(&if common.json {
        json(summary)
    } else {
        printable(&print_costs::hardened(summary))
    })?;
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
    let own = &mut args.campaign;
    (own.target.file, own.common, own.out) = (Some(workload), common, Some(out));
    harden(&args)
}

fn completions(shell: clap_complete::Shell) -> Result<i32> {
    /// Only with this hint does bash's script keep a name with spaces whole. It offers folders too.
    fn as_files(command: clap::Command) -> clap::Command {
        command.mut_subcommands(as_files).mut_args(|arg| match arg.get_value_hint() {
            ValueHint::AnyPath => arg.value_hint(ValueHint::FilePath),
            _ => arg,
        })
    }
    let (mut script, all) = (Vec::new(), Cli::command());
    let mut command = if shell == clap_complete::Shell::Bash { as_files(all) } else { all };
    clap_complete::generate(shell, &mut command, "warpguard", &mut script);
    Results::take(false)?.write(&String::from_utf8_lossy(&script)).map(|()| 0)
}

fn profile(args: &Profile) -> Result<i32> {
    let target = args.target.required()?;
    let (profile, results) = in_session(&args.common, |session| {
        workflow::profile(session, &target, &args.settings(), args.out.as_deref())
    })?;
    results.write(&if args.common.json {
        json(&profile)
    } else {
        printable(&print_costs::profile(&profile))
    })?;
    Ok(0)
}

fn simulate(Simulate { gpu, pulse, profile: args }: &Simulate) -> Result<i32> {
    let (target, gpu) = (args.target.required()?, workflow::read_gpu(gpu)?);
    let (simulation, results) = in_session(&args.common, |session| {
        workflow::simulate(session, &target, &args.settings(), &gpu, *pulse, args.out.as_deref())
    })?;
    results.write(&if args.common.json {
        json(&simulation)
    } else {
        printable(&print_costs::simulation(&simulation))
    })?;
    say(&match &args.out {
        Some(folder) => format!("The report is {}", folder.join(workflow::SIMULATION).display()),
        None => "For a report with the timeline, add --out DIR".into(),
    });
    Ok(0)
}

fn report(args: &Report) -> Result<i32> {
    let reported = workflow::report(&args.folders, args.out.as_deref(), args.csv.as_deref())?;
    if args.json {
        let name = |path: &std::path::Path| path.to_string_lossy().into_owned();
        let names = serde_json::json!({"report": name(&reported.report), "csv": reported.csv.as_deref().map(name)});
        Results::take(false)?.write(&json(&names))?;
    }
    say(&format!("The report is {}", reported.report.display()));
    Ok(0)
}

/// Removes what an earlier run wrote to `path`, which must not pass for this run's if that fails.
/// It also tries the path: finding out after a long run that it can't be written would lose the result.
fn make_way(path: &std::path::Path) -> Result<()> {
    let clear = || {
        // A link, as /dev/stdout is, stays. What it leads to may be a log that is only added to.
        let is_link = path.is_symlink();
        let is_stream = is_link && ["/dev", "/proc"].iter().any(|folder| path.starts_with(folder));
        let mut options = std::fs::File::options();
        let file = options.create(true).append(true).open(path)?;
        match (file.metadata()?.is_file() && !is_stream, is_link) {
            (true, false) => std::fs::remove_file(path).or_else(|_| file.set_len(0)),
            (true, true) => file.set_len(0),
            (false, _) => Ok(()),
        }
    };
    clear().map_err(Error::input(path))
}

fn run(args: &Run) -> Result<i32> {
    let asked = args.target.required().and_then(|target| Ok((target, args.settings()?)));
    args.summary.iter().chain(&args.protection.audit_log).try_for_each(|path| make_way(path))?;
    let (target, settings) = asked?;
    let (ran, results) = in_session(&args.common, |session| match args.saving.asked() {
        Some(asked) => {
            ending::say_on_interrupt(
                "The latest checkpoint stays, if there is one. SIGTERM saves before it stops.",
            );
            workflow::run_checkpointed(session, &target, &settings, &asked)
        }
        None => {
            workflow::run(session, &target, args.fault.as_ref(), &settings, args.out.as_deref())
        }
    })?;
    if let Some(path) = &args.summary {
        std::fs::write(path, json(&ran.summary)).map_err(Error::input(path))?;
    }
    if args.common.json {
        results.write(&json(&ran.summary))?;
    }
    say(print::run(&ran.summary).trim_end());
    ran.refusal.map_or(Ok(ran.code), Err)
}

fn record(args: &Record) -> Result<i32> {
    let (name, rest) = args.command.split_first().expect("the parser requires a program");
    let (recorded, results) =
        in_session(&args.common, |session| workflow::record(session, name, rest, &args.out))?;
    if args.common.json {
        results.write(&json(&recorded))?;
    }
    say(print::recorded(&recorded, &args.out).trim_end());
    Ok(0)
}

fn doctor(args: &Doctor) -> Result<i32> {
    let (diagnosis, results) = in_session(&args.common, |session| {
        workflow::doctor(session, args.target.optional().as_ref())
    })?;
    results.write(&if args.common.json {
        json(&diagnosis)
    } else {
        printable(&print::diagnosis(&diagnosis))
    })?;
    if matches!(diagnosis.self_test, workflow::SelfTest::Failed { .. }) {
        return Ok(DETECTED);
    }
    diagnosis.error.map_or(Ok(0), Err)
}
