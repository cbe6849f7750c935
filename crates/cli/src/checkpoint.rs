//! The flags of `run --checkpoint`, and the commands `checkpoint` and `fti-config`.

use crate::commands::{GATE_FAILED, json};
use crate::print::{counted, short, table};
use crate::terminal::{Results, printable, say};
use crate::values;
use clap::{ArgGroup, Args, Subcommand};
use std::path::PathBuf;
use std::time::Duration;
use warpguard_report::units;
use warpguard_workflow::{
    self as workflow, Checkpointed, Checkpointing, Condition, Listed, Result,
};

/// One that takes longer is worth a word.
const LONG_SLICE_NS: u64 = 2_000_000_000;

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct Saving {
    /// Save here on SIGUSR1, and on SIGTERM (then exit 75); resume if it holds a checkpoint
    #[arg(long, value_name = "DIR", conflicts_with_all = ["fault", "out"])]
    pub checkpoint: Option<PathBuf>,
    /// Also save this long after the last checkpoint, such as 500ms or 10min
    #[arg(long, value_name = "TIME", requires = "checkpoint", value_parser = values::time)]
    every: Option<Duration>,
    /// About how long a kernel runs before it can be stopped; a longer one may cost less [default: 1ms]
    #[arg(long, value_name = "TIME", requires = "checkpoint", value_parser = values::time)]
    quantum: Option<Duration>,
    /// Allow these launches without PTX, which keep nothing outside the program's allocations
    #[arg(long, value_name = "REGEX", requires = "checkpoint")]
    stateless: Option<String>,
}

impl Saving {
    pub fn asked(&self) -> Option<Checkpointing> {
        let quantum = self.quantum.unwrap_or(Duration::from_millis(1));
        Some(Checkpointing {
            folder: self.checkpoint.clone()?,
            every: self.every,
            quantum,
            stateless: self.stateless.clone(),
            is_rehearsal: false,
        })
    }
}

#[derive(Subcommand)]
pub enum Checkpoint {
    /// List the committed checkpoints
    #[command(after_help = "Example:\n  warpguard checkpoint list saved")]
    List(Folders),
    /// Read every byte of them; exit 1 if one can't be restored, or there is none
    #[command(after_help = "Example:\n  warpguard checkpoint verify Local Global Meta")]
    Verify(Folders),
}

#[derive(Args)]
pub struct Folders {
    /// The folder of `run --checkpoint`, those of an FTI configuration, or one that holds them
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("flags").required(true).multiple(true).args(["cflags", "libs"])))]
pub struct FtiConfig {
    /// The flags for compiling
    #[arg(long)]
    cflags: bool,
    /// The flags for linking, which go after the program's own files
    #[arg(long)]
    libs: bool,
}

pub fn checkpoint(command: &Checkpoint) -> Result<i32> {
    let (args, verify) = match command {
        Checkpoint::List(args) => (args, false),
        Checkpoint::Verify(args) => (args, true),
    };
    let all = workflow::checkpoints(&args.folders, verify)?;
    let text = if args.json {
        json(&serde_json::json!({"checkpoints": all}))
    } else {
        printable(&listing(&all))
    };
    Results::take(false)?.write(&text)?;
    if all.is_empty() {
        say("there is no checkpoint in these folders");
    }
    let fails = all.is_empty() || all.iter().any(|own| own.condition == Condition::Broken);
    Ok(if verify && fails { GATE_FAILED } else { 0 })
}

fn listing(all: &[Listed]) -> String {
    let row = |own: &Listed| {
        let level = own.level.map(|level| {
            format!("{level}{}", if own.differential == Some(true) { ", differential" } else { "" })
        });
        let known = [
            own.id.map(|own| own.to_string()),
            level,
            own.ranks.map(|own| own.to_string()),
            own.bytes.map(units::bytes),
            own.time.clone(),
        ];
        let condition = format!("{:?}", own.condition).to_lowercase();
        [own.number.to_string()]
            .into_iter()
            .chain(known.map(|own| own.unwrap_or("-".into())))
            .chain([condition])
            .collect()
    };
    let execution = |own: &[Listed]| {
        let head = ["number", "ID", "level", "ranks", "stored", "taken (UTC)", "condition"]
            .map(String::from)
            .into();
        let rows: Vec<Vec<String>> = [head].into_iter().chain(own.iter().map(row)).collect();
        let problems = own.iter().flat_map(|own| {
            own.problems.iter().map(|problem| format!("  {}: {problem}\n", own.number))
        });
        format!("{}\n{}{}", own[0].execution, table(&rows), problems.collect::<String>())
    };
    all.chunk_by(|a, b| a.execution == b.execution).map(execution).collect::<Vec<_>>().join("\n")
}

pub fn fti_config(args: &FtiConfig) -> Result<i32> {
    let (cflags, libs) = workflow::library_flags()?;
    let flags: Vec<String> = [(args.cflags, cflags), (args.libs, libs)]
        .into_iter()
        .filter(|own| own.0)
        .map(|own| own.1)
        .collect();
    Results::take(false)?.write(&(flags.join(" ") + "\n")).map(|()| 0)
}

/// For the summary of a run.
pub fn describe(own: &Checkpointed) -> String {
    let Some(details) = &own.checkpointing else { return String::new() };
    let mut text = String::new();
    if own.resumed {
        let (launches, blocks) = (
            counted(details.launches_skipped, "launch", "launches"),
            counted(own.blocks_skipped, "block", "blocks"),
        );
        text += &format!("Resumed after {launches}, and skipped {blocks} in all\n");
    }
    text += &format!(
        "Took {}, {} inside a kernel\n",
        counted(own.checkpoints, "checkpoint", "checkpoints"),
        details.mid_kernel
    );
    for kernel in &details.uninterrupted {
        text += &format!("  {} is saved only at its end: {}\n", short(&kernel.name), kernel.reason);
    }
    if details.longest_slice_ns > LONG_SLICE_NS && details.uninterrupted.is_empty() {
        let seconds = details.longest_slice_ns as f64 / 1e9;
        text += &format!(
            "  A stop could have waited {seconds:.1} s for a slice; with --quantum 0s, each is one wave of blocks\n"
        );
    }
    text + if details.suspended {
        "Stopped on request; the same command goes on from the latest checkpoint\n"
    } else {
        ""
    }
}
