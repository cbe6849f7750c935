//! The flags of the commands that run campaigns.

use crate::common_args::{Common, TargetArgs};
use crate::protection::Protection;
use crate::values;
use clap::{Args, ValueEnum, value_parser};
use std::ops::Range;
use std::path::PathBuf;
use warpguard_device::ElementType;
use warpguard_fault::{self as fault, BitErrorRate, Group, Model, Shape, Tolerance};
use warpguard_results::{Goal, Isolation, Judge, Settings, Shard};
use warpguard_workflow::{Error, HardenOptions, InjectOptions, Result};

/// The share of silent corruptions that `harden` removes if it is given no goal.
const DEFAULT_TARGET: f64 = 0.95;
/// The default of `--active`, in percent.
const DEFAULT_ACTIVE_PERCENT: u8 = 10;
/// SQLite's integers are signed.
const MAX_TRIALS: u64 = i64::MAX as u64;

#[derive(Args)]
pub struct Inject {
    #[command(flatten)]
    pub target: TargetArgs,
    #[command(flatten)]
    pub common: Common,
    /// The folder for results; the same command resumes in it [default: a new one in warpguard-out]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// The number of trials over all shards, or the most with --margin [default: 1000, or as many as --max-sdc needs]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_TRIALS))]
    trials: Option<u64>,
    /// Run until the 95% interval of the SDC rate is within this of its estimate
    #[arg(long, value_name = "P", value_parser = values::margin)]
    margin: Option<f64>,
    /// Run only this part of the trials; K counts from 0 [default: by the rank under MPI or Slurm]
    #[arg(long, value_name = "K/N")]
    pub shard: Option<Shard>,
    /// Exit 1 unless the SDC rate per run is shown to be at most this, and 3 if the experiment is not valid
    #[arg(long, value_name = "P", value_parser = values::share)]
    pub max_sdc: Option<f64>,
    /// Let these kernels take no faults, because they are not covered or are left out
    #[arg(long, value_name = "REGEX")]
    allow_uncovered: Option<String>,
    #[command(flatten)]
    faults: FaultFlags,
    #[command(flatten)]
    outcomes: OutcomeFlags,
    #[command(flatten)]
    pub protection: Protection,
}

#[derive(Args)]
#[command(next_help_heading = "Faults")]
struct FaultFlags {
    /// The same seed gives the same faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The values that faults hit
    #[arg(long, default_value = "gp", value_parser = values::one_of(&Group::ALL))]
    group: Group,
    /// How a value changes
    #[arg(long, default_value = "bit", value_parser = values::one_of(&Model::ALL))]
    model: Model,
    /// Always hit this bit, counted from the lowest, and only values that have it
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(0..64))]
    bit: Option<u32>,
    /// How long a fault lasts
    #[arg(long, default_value = "transient")]
    duration: DurationChoice,
    /// The share of kernel runs in which an intermittent fault is active, from 1% to 99% [default: 10%]
    #[arg(long, value_name = "P", value_parser = values::whole_percent)]
    active: Option<u8>,
    /// Hit, and protect, only kernels whose mangled or plain name matches
    #[arg(long, value_name = "REGEX")]
    kernel: Option<String>,
    /// Only these launches, counted from 0; B is left out
    #[arg(long, value_name = "A..B", value_parser = values::launches)]
    launch: Option<Range<u64>>,
    /// Only launches inside an NVTX range whose name matches, such as a network's layer
    #[arg(long, value_name = "REGEX")]
    range: Option<String>,
    /// Only buffers whose name matches: activations with --group output, weights with --group memory
    #[arg(long, value_name = "REGEX")]
    buffer: Option<String>,
    /// The elements that a fault in data changes
    #[arg(long, default_value = "element", value_parser = values::one_of(&Shape::ALL))]
    shape: Shape,
    /// The number of faults in data that each trial has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    faults: u32,
    /// Flip each bit of the data with this chance; the trials take several rates in turn
    #[arg(long, value_name = "P,...", value_delimiter = ',')]
    bit_error_rate: Vec<BitErrorRate>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DurationChoice {
    /// One value, once
    Transient,
    /// Every result of one opcode, in one lane of one SM; --kernel then only chooses what is protected
    Permanent,
    /// As permanent, but only in some kernel runs
    Intermittent,
}

#[derive(Args)]
#[command(next_help_heading = "Outcomes")]
pub struct OutcomeFlags {
    /// Differences within atol + rtol * |right value| are tolerable
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = values::tolerance)]
    rtol: f64,
    /// See --rtol
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = values::tolerance)]
    atol: f64,
    /// The type of all data that the host reads [default: as the kernels store it]
    #[arg(long, value_parser = values::one_of(&ElementType::ALL))]
    dtype: Option<ElementType>,
    /// A row of scores is tolerable if it has the same K highest classes
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(1..))]
    top_k: Option<u32>,
    /// The length of a row of scores [default: that of the buffer's shape]
    #[arg(long, value_name = "N", requires = "top_k", value_parser = value_parser!(u32).range(2..))]
    classes: Option<u32>,
    /// A shell command that is sent the results of each trial, and answers whether they are right
    #[arg(long, value_name = "CMD")]
    metric: Option<String>,
    /// What counts as wrong: the data that the host reads, or the program's output [default: device]
    #[arg(long)]
    judge: Option<JudgeChoice>,
    /// A shell command that exits 0 for a right result. It runs in the current folder, with the
    /// program's output on its standard input
    #[arg(long, value_name = "CMD")]
    check: Option<String>,
    /// The files to compare besides standard output and error [default: all that the program writes]
    #[arg(long = "file", value_name = "GLOB")]
    files: Vec<String>,
    /// Lines to leave out of that comparison, such as timings
    #[arg(long, value_name = "REGEX")]
    ignore_lines: Vec<String>,
    /// How a trial runs: in the quickest way that is exact, side by side, by whole launches, or in the real program
    #[arg(long, default_value = "auto")]
    isolate: IsolateChoice,
    /// Let any corrupted data reach kernels that have no sandbox, at the risk of faulting the GPU
    #[arg(long)]
    unguarded: bool,
    /// About how many instructions a thread may run in one launch without a fault
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_steps, value_parser = value_parser!(u64).range(1..))]
    max_steps: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum JudgeChoice {
    Device,
    Program,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum IsolateChoice {
    Auto,
    Parallel,
    Launch,
    Process,
}

impl OutcomeFlags {
    /// The settings that these flags decide. The others have their defaults.
    pub fn settings(&self) -> Result<Settings> {
        let patterns: Vec<String> =
            self.ignore_lines.iter().map(|pattern| format!("(?:{pattern})")).collect();
        let program = Judge::Program {
            check: self.check.clone(),
            files: self.files.clone(),
            ignore_lines: (!patterns.is_empty()).then(|| patterns.join("|")),
        };
        let judge = match self.judge {
            Some(JudgeChoice::Program) => program,
            _ if self.check.is_none() && self.files.is_empty() && patterns.is_empty() => Judge::Device,
            _ => return Err(Error::Input("--check, --file and --ignore-lines judge the program's output; add --judge program".into())),
        };
        Ok(Settings {
            tolerance: Tolerance {
                rtol: self.rtol,
                atol: self.atol,
                dtype: self.dtype,
                top_k: self.top_k,
            },
            classes: self.classes.map(u64::from),
            metric: self.metric.clone(),
            judge,
            isolation: match self.isolate {
                IsolateChoice::Auto => Isolation::Block,
                IsolateChoice::Parallel => Isolation::Parallel,
                IsolateChoice::Launch => Isolation::Launch,
                IsolateChoice::Process => Isolation::Process,
            },
            unguarded: self.unguarded,
            max_steps: self.max_steps,
            ..Settings::default()
        })
    }
}

impl Inject {
    pub fn options(&self) -> Result<InjectOptions> {
        let Inject { trials, margin, max_sdc: limit, shard, .. } = *self;
        Ok(InjectOptions {
            settings: self.settings()?,
            goal: Goal { trials, margin, limit, ..Goal::default() },
            shard,
            allow_uncovered: self.allow_uncovered.clone(),
        })
    }

    fn settings(&self) -> Result<Settings> {
        let settings = self.unprotected_settings()?;
        if settings.duration.lasts() && self.margin.is_some() && self.shard.is_some() {
            return Err(Error::Input("shards can't know how many faults that last will fire, so --margin can't be kept; give -n".into()));
        } else if settings.duration.lasts()
            && settings.kernel.is_some()
            && self.protection == Protection::default()
        {
            return Err(Error::Input("a fault that lasts hits every kernel, and --kernel only chooses what is protected; leave it out, or add --protect".into()));
        }
        Ok(Settings { protection: self.protection.policy(&settings)?, ..settings })
    }

    /// The campaign's settings without protection.
    fn unprotected_settings(&self) -> Result<Settings> {
        let flags @ &FaultFlags { seed, group, model, bit, duration, active, shape, .. } =
            &self.faults;
        let duration = match (duration, active) {
            (DurationChoice::Intermittent, _) => {
                fault::Duration::Intermittent(active.unwrap_or(DEFAULT_ACTIVE_PERCENT))
            }
            (_, Some(_)) => {
                return Err(Error::Input("--active goes with --duration intermittent".into()));
            }
            (DurationChoice::Permanent, _) => fault::Duration::Permanent,
            (DurationChoice::Transient, _) => fault::Duration::Transient,
        };
        Ok(Settings {
            seed,
            group,
            model,
            bit,
            duration,
            kernel: flags.kernel.clone(),
            launches: flags.launch.clone(),
            range: flags.range.clone(),
            buffer: flags.buffer.clone(),
            shape,
            faults: Some(flags.faults).filter(|count| *count > 1),
            bit_error_rates: flags.bit_error_rate.clone(),
            ..self.outcomes.settings()?
        })
    }
}

#[derive(Args)]
#[command(
    mut_arg("trials", |arg| arg.help("The trials that each campaign begins with; more are added where that settles the goal [default: 4000]")),
    mut_arg("max_sdc", |arg| arg.help("Exit 1 if the interval of the SDC rate per run under the plan reaches above this")),
    mut_arg("protect", |arg| arg.help("The redundancy of the kernels that the plan protects [default: dmr; with --cheapest, also range]")),
    mut_arg("scheme", |arg| arg.help("Use only this scheme [default: each kernel's cheaper of half and srrs, which guarantee diversity]")),
    mut_arg("sphere", |arg| arg.help("Use only this sphere [default: each kernel's cheapest]")),
    mut_args(|arg| match arg.get_id().as_str() {
        "shard" | "duration" | "active" | "sample" | "self_test" | "bound" | "clamp" | "plan" | "deadline" | "stagger" | "audit" | "audit_log" => arg.hide(true),
        _ => arg,
    })
)]
pub struct Harden {
    /// The device time that may be added, such as 0.2 or 20%
    #[arg(long, value_name = "P", value_parser = values::overhead)]
    budget: Option<f64>,
    /// The share of silent corruptions to remove [default without --budget: 95%]
    #[arg(long = "target", value_name = "P", value_parser = values::share)]
    removed: Option<f64>,
    /// Also choose protection that has no guarantee against faults that last
    #[arg(long)]
    cheapest: bool,
    #[command(flatten)]
    pub campaign: Inject,
}

impl Harden {
    pub fn options(&self) -> Result<HardenOptions> {
        let settings = self.campaign.unprotected_settings()?;
        if settings.duration.lasts() {
            return Err(Error::Input("harden weighs kernels by transient faults; try its plan against faults that last with `inject --plan FILE --duration permanent`".into()));
        }
        let (mut candidates, mut policy) = self.campaign.protection.for_harden(&settings)?;
        if !self.cheapest {
            candidates.keep_diverse();
        }
        policy.allow_uncovered = self.campaign.allow_uncovered.clone();
        let target = self.removed.or(self.budget.is_none().then_some(DEFAULT_TARGET));
        let goal =
            warpguard_harden::Goal { budget: self.budget, target, max_sdc: self.campaign.max_sdc };
        Ok(HardenOptions {
            settings,
            trials: self.campaign.trials,
            margin: self.campaign.margin,
            goal,
            candidates,
            policy,
        })
    }
}
