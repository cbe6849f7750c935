//! The command line: the list of commands, and the flags of those that have few.
//!
//! The doc comments on commands, fields and values are the text of `--help`.

use crate::campaign_args::{Harden, Inject};
use crate::checkpoint::{Checkpoint, CheckpointFlags, FtiConfig};
use crate::common_args::{Common, TargetArgs};
use crate::outcome_args::OutcomeFlags;
use crate::protection::Protection;
use crate::ptx::Ptx;
use crate::suite::Test;
use crate::values;
use clap::{Args, Parser, Subcommand, value_parser};
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::PathBuf;
use warpguard_fault::Fault;
use warpguard_results::Settings;
use warpguard_workflow::Result;

/// Finds out how a CUDA program fails under hardware faults and makes it survive them, with no
/// change to its source.
#[derive(Parser)]
#[command(name = "warpguard", version, max_term_width = 100)]
#[command(after_help = "Examples:\n  warpguard demo\n  warpguard inject -- ./app\n\n\
                        Exit codes: 0 done, 1 a gate failed, 2 bad arguments or input, 3 the target can't be handled, \
                        75 stopped after a checkpoint, 86 a fault was detected and not corrected.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a fault-injection campaign
    #[command(after_help = "Example:\n  warpguard inject -n 10000 --group fp32 -- ./app input.dat")]
    Inject(Box<Inject>),
    /// Run a target once: plain, protected, checkpointed, or with one fault
    #[command(
        after_help = "Examples:\n  warpguard run --protect dmr --audit -- ./app\n  warpguard run --checkpoint saved --every 10min -- ./app\n  warpguard run --fault 5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e -- ./app"
    )]
    Run(Box<Run>),
    /// Find the cheapest protection that meets a goal, and verify it by injection
    #[command(
        after_help = "Examples:\n  warpguard harden --target 95% -- ./app\n  warpguard harden --budget 20% --scheme auto --out hardened -- ./app"
    )]
    Harden(Box<Harden>),
    /// Measure the time, resources and energy of each kernel
    #[command(after_help = "Example:\n  warpguard profile -- ./app input.dat")]
    Profile(Profile),
    /// Compare scheduler policies for redundant kernels on a modelled GPU
    #[command(
        after_help = "Example:\n  warpguard simulate --gpu gtx1050ti --out modelled -- ./app"
    )]
    Simulate(Simulate),
    /// Run a C program's test suite, one case a thread
    #[command(
        after_help = "Compiler flags with one dash, such as -I, -D, -O1, -std=c99 and -funsigned-char, are passed on.\n\n\
                      Examples:\n  warpguard test filter.c -Iinclude --cases cases.jsonl --junit report.xml\n  \
                      warpguard test decoder.c --cases frames.bin --record-size 688 --bless\n  \
                      warpguard test add.c --config add.config --cases tests.txt --results out.jsonl"
    )]
    Test(Box<Test>),
    /// Join the shards of a campaign
    #[command(
        after_help = "Example:\n  mpirun warpguard inject -n 1000000 --out shards app.wgr\n  warpguard merge --out all shards"
    )]
    Merge(Merge),
    /// Make one HTML file of results, or export their trials
    #[command(
        after_help = "Example:\n  warpguard report old new --out compare.html --csv trials.csv"
    )]
    Report(Report),
    /// Save a program's device calls, to replay on any machine
    #[command(after_help = "Example:\n  warpguard record --out app.wgr -- ./app input.dat")]
    Record(Record),
    /// List or verify checkpoints
    #[command(subcommand, after_help = "Example:\n  warpguard checkpoint verify Local Global Meta")]
    Checkpoint(Checkpoint),
    /// Print the compiler's flags for a program that uses fti.h or cuda_backup.h
    #[command(
        after_help = "Example:\n  mpicc app.c $(warpguard fti-config --cflags --libs) -o app"
    )]
    FtiConfig(FtiConfig),
    /// Say what this machine has, and what of a target is covered
    #[command(after_help = "Example:\n  warpguard doctor -- ./app")]
    Doctor(Doctor),
    /// Print PTX after the named passes
    #[command(after_help = "Example:\n  warpguard ptx kernel.ptx --pass guard")]
    Ptx(Ptx),
    /// Harden a built-in neural network, and write a report; it needs no GPU and no CUDA
    #[command(after_help = "Example:\n  warpguard demo --out tour")]
    Demo(Demo),
    /// Print a script that completes warpguard's commands and flags
    #[command(after_help = "Example:\n  warpguard completions bash > warpguard.bash\n\n\
                      Source that file, or save it as ~/.local/share/bash-completion/completions/warpguard. \
                      For zsh, save it as _warpguard in a folder of $fpath; for fish, as ~/.config/fish/completions/warpguard.fish.")]
    Completions { shell: clap_complete::Shell },
    /// Run the trials that a campaign sends
    #[command(hide = true, name = warpguard_campaign::follower::COMMAND)]
    Follow,
}

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    pub common: Common,
    /// The folder for the network, the plan and the report
    #[arg(long, value_name = "DIR", default_value = "warpguard-demo")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub common: Common,
    /// Write the summary to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
    /// Save what a recording or workload reads, as raw NAME.bin files in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Inject one fault, by the ID that a campaign gave it
    #[arg(long, value_name = "ID")]
    pub fault: Option<Fault>,
    /// Protect only kernels whose mangled or plain name matches
    #[arg(long, value_name = "REGEX", requires = "protect", conflicts_with = "plan")]
    kernel: Option<String>,
    /// Protect only these launches, counted from 0; B is left out
    #[arg(long, value_name = "A..B", requires = "protected", conflicts_with = "fault", value_parser = values::launches)]
    launch: Option<Range<u64>>,
    /// Let these kernels run unprotected if they can't be protected
    #[arg(long, value_name = "REGEX", requires = "protected")]
    allow_uncovered: Option<String>,
    #[command(flatten)]
    pub checkpointing: CheckpointFlags,
    #[command(flatten)]
    pub protection: Protection,
    #[command(flatten)]
    outcomes: OutcomeFlags,
}

impl Run {
    pub fn settings(&self) -> Result<Settings> {
        let settings = Settings { kernel: self.kernel.clone(), ..self.outcomes.settings()? };
        let mut protection = self.protection.policy(&settings)?;
        if let Some(policy) = &mut protection {
            (policy.launches, policy.strict) = (self.launch.clone(), self.common.strict);
            policy.allow_uncovered = self.allow_uncovered.clone().or(policy.allow_uncovered.take());
            // Each run samples different launches. A run with a fault keeps the fixed seed, so that
            // it samples the launches that its campaign did.
            if let Some(sample) = policy.sample.as_mut().filter(|_| self.fault.is_none()) {
                sample.seed = RandomState::new().hash_one(());
            }
        }
        Ok(Settings { protection, ..settings })
    }
}

#[derive(Args)]
pub struct Profile {
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub common: Common,
    /// Also write profile.json in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Only kernels whose mangled or plain name matches
    #[arg(long, value_name = "REGEX")]
    kernel: Option<String>,
    /// Only these launches, counted from 0; B is left out
    #[arg(long, value_name = "A..B", value_parser = values::launches)]
    launch: Option<Range<u64>>,
    /// About how many instructions a thread may run in one launch
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_steps, value_parser = value_parser!(u64).range(1..))]
    max_steps: u64,
}

impl Profile {
    pub fn settings(&self) -> Settings {
        Settings {
            kernel: self.kernel.clone(),
            launches: self.launch.clone(),
            max_steps: self.max_steps,
            ..Settings::default()
        }
    }
}

#[derive(Args)]
#[command(mut_arg("out", |arg| arg.help("Also write simulation.json, and a report with the timeline, in this folder")))]
pub struct Simulate {
    /// gtx1050ti, xavier-nx, h100, h200, or a file that describes a GPU
    #[arg(long, value_name = "GPU", default_value = "gtx1050ti")]
    pub gpu: PathBuf,
    /// How long a fault that strikes all SMs at once lasts
    #[arg(long, value_name = "TIME", default_value = "1us", value_parser = values::time)]
    pub pulse: std::time::Duration,
    #[command(flatten)]
    pub profile: Profile,
}

#[derive(Args)]
pub struct Merge {
    /// The folders of shards, or folders that hold those
    #[arg(required = true, value_name = "DIR")]
    pub folders: Vec<PathBuf>,
    /// The folder for the whole campaign
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Exit 1 if the interval's upper end is above this; unresolved trials count as SDC
    #[arg(long, value_name = "P", value_parser = values::share)]
    pub max_sdc: Option<f64>,
    /// Exit 3 if a shard is missing, or any launch is not covered
    #[arg(long)]
    pub strict: bool,
    /// Print the summary as JSON, alone on standard output
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Report {
    /// Folders that inject or harden wrote; several are shown side by side
    #[arg(required = true, value_name = "DIR")]
    pub folders: Vec<PathBuf>,
    /// An .html file, or a folder for report.html [default: the one folder, or else the current one]
    #[arg(long, value_name = "PATH")]
    pub out: Option<PathBuf>,
    /// Also write every trial to this file
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// Print as JSON the names of the files, and the rates by buffer, bit and bit error rate
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Record {
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    #[command(flatten)]
    pub common: Common,
    /// A program and its arguments
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub common: Common,
}
