//! The flags that choose a campaign's faults.

use crate::values;
use clap::{Args, ValueEnum, value_parser};
use std::ops::Range;
use warpguard_fault::{BitErrorRate, Duration, Group, Model, Shape};
use warpguard_results::{LaneAim, RawRate, RawRates, Settings};
use warpguard_workflow::{Error, Result};

/// The default of `--active`, in percent.
const DEFAULT_ACTIVE_PERCENT: u8 = 10;

#[derive(Args)]
#[command(next_help_heading = "Faults")]
pub struct FaultFlags {
    /// The same seed gives the same faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The values that faults hit; a list gives a campaign for each [default: gp, or those of --rates]
    #[arg(long, value_delimiter = ',', value_parser = values::one_of(&Group::ALL))]
    group: Vec<Group>,
    /// How a value changes
    #[arg(long, default_value = "bit", value_parser = values::one_of(&Model::ALL))]
    model: Model,
    /// Always hit this bit, counted from the lowest, and only values that have it
    #[arg(long, value_name = "K", value_parser = value_parser!(u32).range(0..64))]
    bit: Option<u32>,
    /// How long a fault lasts; a list gives a campaign for each [default: transient, or those of --rates]
    #[arg(long, value_delimiter = ',')]
    duration: Vec<DurationChoice>,
    /// A fault that lasts is only in this SM
    #[arg(long, value_name = "N")]
    sm: Option<u32>,
    /// A fault that lasts is only in this lane of a warp
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..32))]
    lane: Option<u32>,
    /// A fault that lasts is only in opcodes that match, such as fma.rn.f32
    #[arg(long, value_name = "REGEX")]
    opcode: Option<String>,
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

/// What tells the campaigns of one command apart.
pub type FaultKind = (Group, Duration);

impl FaultFlags {
    /// Each pair of a listed group and duration that there are faults of; without a list, those of the rates.
    pub fn kinds(&self, rates: Option<&RawRates>) -> Result<Vec<FaultKind>> {
        let intermittent = Duration::Intermittent(self.active.unwrap_or(DEFAULT_ACTIVE_PERCENT));
        let of_rate = |&RawRate { group, duration, .. }: &RawRate| match duration {
            Duration::Intermittent(_) => (group, intermittent),
            _ => (group, duration),
        };
        let asked = match rates.filter(|_| self.group.is_empty() && self.duration.is_empty()) {
            Some(RawRates { rates, .. }) => rates.iter().map(of_rate).collect(),
            None => self.listed_kinds(intermittent),
        };
        let mut all = Vec::new();
        for kind in asked {
            all.extend((!all.contains(&kind)).then_some(kind));
        }
        if self.active.is_some() && !all.iter().any(|(_, duration)| *duration == intermittent) {
            return Err(Error::Input("--active goes with --duration intermittent".into()));
        }
        Ok(all)
    }

    /// A pair that has no faults is left out if its group and its duration are each in another pair.
    /// Otherwise it stays, so that its campaign is refused with the reason.
    fn listed_kinds(&self, intermittent: Duration) -> Vec<FaultKind> {
        let duration = |choice: &DurationChoice| match choice {
            DurationChoice::Transient => Duration::Transient,
            DurationChoice::Permanent => Duration::Permanent,
            DurationChoice::Intermittent => intermittent,
        };
        let groups = if self.group.is_empty() { &[Group::Gp] } else { &self.group[..] };
        let mut durations: Vec<Duration> = self.duration.iter().map(duration).collect();
        durations.extend(durations.is_empty().then_some(Duration::Transient));
        let can_last = |group: &Group| !(group.hits_data() || group.hits_terms());
        let may_skip = durations.contains(&Duration::Transient) && groups.iter().any(can_last);
        let pairs = durations
            .iter()
            .flat_map(|&duration| groups.iter().map(move |&group| (group, duration)));
        pairs
            .filter(|(group, duration)| !(may_skip && duration.lasts() && !can_last(group)))
            .collect()
    }

    /// `others` with the settings that these flags decide.
    pub fn settings(&self, (group, duration): FaultKind, others: Settings) -> Settings {
        let FaultFlags { seed, model, bit, shape, sm, lane, .. } = *self;
        Settings {
            seed,
            group,
            model,
            bit,
            duration,
            aim: LaneAim { sm, lane, opcode: self.opcode.clone() },
            kernel: self.kernel.clone(),
            launches: self.launch.clone(),
            range: self.range.clone(),
            buffer: self.buffer.clone(),
            shape,
            faults: Some(self.faults).filter(|count| *count > 1),
            bit_error_rates: self.bit_error_rate.clone(),
            ..others
        }
    }
}
