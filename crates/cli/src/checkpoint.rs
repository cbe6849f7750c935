//! The flags of `run --checkpoint`, and the commands `checkpoint` and `fti-config`.

use crate::output::{GATE_FAILED, Stdout, json};
use crate::print::table;
use crate::terminal::{printable, say};
use crate::values;
use clap::{ArgGroup, Args, Subcommand};
use std::path::PathBuf;
use std::time::Duration;
use warpguard_report::units;
use warpguard_workflow::{self as workflow, CheckpointInfo, Checkpointing, Condition, Result};

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct CheckpointFlags {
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

impl CheckpointFlags {
    /// `None` without `--checkpoint`.
    pub fn options(&self) -> Option<Checkpointing> {
        let quantum = self.quantum.unwrap_or(Duration::from_millis(1));
        Some(Checkpointing {
            folder: self.checkpoint.clone()?,
            every: self.every,
            quantum,
            stateless: self.stateless.clone(),
            is_rehearsal: false,
            command: Vec::new(),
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
    let checkpoints = workflow::checkpoints(&args.folders, verify)?;
    let text = if args.json {
        json(&serde_json::json!({"checkpoints": checkpoints}))
    } else {
        printable(&listing(&checkpoints))
    };
    Stdout::take(false)?.write(&text)?;
    if checkpoints.is_empty() {
        say("there is no checkpoint in these folders");
    }
    let fails = checkpoints.is_empty()
        || checkpoints.iter().any(|info| info.condition == Condition::Broken);
    Ok(if verify && fails { GATE_FAILED } else { 0 })
}

/// A table for each execution, followed by the problems of its checkpoints.
fn listing(checkpoints: &[CheckpointInfo]) -> String {
    let row = |info: &CheckpointInfo| {
        let level = info.level.map(|level| {
            format!(
                "{level}{}",
                if info.differential == Some(true) { ", differential" } else { "" }
            )
        });
        let known = [
            info.id.map(|id| id.to_string()),
            level,
            info.ranks.map(|count| count.to_string()),
            info.bytes.map(units::bytes),
            info.time.clone(),
        ];
        let condition = format!("{:?}", info.condition).to_lowercase();
        [info.number.to_string()]
            .into_iter()
            .chain(known.map(|cell| cell.unwrap_or("-".into())))
            .chain([condition])
            .collect()
    };
    let execution = |group: &[CheckpointInfo]| {
        let head = ["number", "ID", "level", "ranks", "stored", "taken (UTC)", "condition"]
            .map(String::from)
            .into();
        let rows: Vec<Vec<String>> = [head].into_iter().chain(group.iter().map(row)).collect();
        let problems = group.iter().flat_map(|info| {
            info.problems.iter().map(|problem| format!("  {}: {problem}\n", info.number))
        });
        format!("{}\n{}{}", group[0].execution, table(&rows), problems.collect::<String>())
    };
    checkpoints
        .chunk_by(|a, b| a.execution == b.execution)
        .map(execution)
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn fti_config(args: &FtiConfig) -> Result<i32> {
    let (cflags, libs) = workflow::library_flags()?;
    let flags: Vec<String> = [(args.cflags, cflags), (args.libs, libs)]
        .into_iter()
        .filter_map(|(is_wanted, flags)| is_wanted.then_some(flags))
        .collect();
    Stdout::take(false)?.write(&(flags.join(" ") + "\n")).map(|()| 0)
}
