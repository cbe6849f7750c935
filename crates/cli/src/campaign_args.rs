//! The flags of the commands that run campaigns.

use crate::common_args::{Common, TargetArgs};
use crate::fault_args::{FaultFlags, FaultKind};
use crate::outcome_args::OutcomeFlags;
use crate::protection::Protection;
use crate::values;
use clap::{Args, value_parser};
use std::path::PathBuf;
use warpguard_results::{Goal, Settings, Shard};
use warpguard_workflow::{CombinedOptions, Error, HardenOptions, InjectOptions, Result};

/// The share of silent corruptions that `harden` removes if it is given no goal.
const DEFAULT_TARGET: f64 = 0.95;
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
    /// The level of the intervals, and of the bound over several campaigns [default: 95%]
    #[arg(long, value_name = "P", value_parser = values::confidence)]
    confidence: Option<f64>,
    /// A file with a line of further arguments for each input of the program; each gets its campaigns
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
    /// A TOML file with the hardware's raw failure rates, to get failures per hour and rows for an FMEDA
    #[arg(long, value_name = "FILE")]
    rates: Option<PathBuf>,
    /// Run until the interval of the SDC rate is within this of its estimate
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

impl Inject {
    /// The campaign of each group and duration. There is at least one.
    pub fn options(&self) -> Result<CombinedOptions> {
        let Inject { trials, margin, max_sdc: limit, shard, .. } = *self;
        let rates = self.rates.as_deref().map(warpguard_workflow::read_rates).transpose()?;
        let goal = Goal { trials, margin, limit, ..Goal::default() };
        let goal = self.confidence.map_or(goal, |confidence| Goal {
            confidence,
            tail: (1.0 - confidence) / 2.0,
            ..goal
        });
        let campaign = |kind| {
            let allow_uncovered = self.allow_uncovered.clone();
            Ok(InjectOptions { settings: self.settings(kind)?, goal, shard, allow_uncovered })
        };
        let campaigns =
            self.faults.kinds(rates.as_ref())?.into_iter().map(campaign).collect::<Result<_>>()?;
        let options = CombinedOptions { campaigns, inputs: self.inputs.clone(), rates };
        if shard.is_some() && !options.is_single() {
            return Err(Error::Input("several campaigns don't run in shards; give one --group and --duration, and no --inputs or --rates".into()));
        }
        Ok(options)
    }

    fn settings(&self, kind: FaultKind) -> Result<Settings> {
        let settings = self.faults.settings(kind, self.outcomes.settings()?);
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
}

#[derive(Args)]
#[command(
    mut_arg("trials", |arg| arg.help("The trials that each campaign begins with; more are added where that settles the goal [default: 4000]")),
    mut_arg("max_sdc", |arg| arg.help("Exit 1 if the interval of the SDC rate per run under the plan reaches above this")),
    mut_arg("protect", |arg| arg.help("The redundancy of the kernels that the plan protects [default: dmr; with --cheapest, also duplicate, checksum and range]")),
    mut_arg("scheme", |arg| arg.help("Use only this scheme [default: each kernel's cheaper of half and srrs, which guarantee diversity]")),
    mut_arg("sphere", |arg| arg.help("Use only this sphere [default: each kernel's cheapest]")),
    mut_args(|arg| match arg.get_id().as_str() {
        "shard" | "confidence" | "inputs" | "rates" | "sm" | "lane" | "opcode" | "duration" | "active" | "sample" | "self_test" | "bound" | "clamp" | "plan" | "deadline" | "stagger" | "audit" | "audit_log" => arg.hide(true),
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
        let Inject { confidence, inputs, rates, faults, .. } = &self.campaign;
        let kinds = faults.kinds(None)?;
        if kinds.len() > 1 || confidence.is_some() || inputs.is_some() || rates.is_some() {
            return Err(Error::Input("harden takes one group and one input, at 95% confidence; for more, try its plan with `inject --plan FILE`".into()));
        }
        let settings = faults.settings(kinds[0], self.campaign.outcomes.settings()?);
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
