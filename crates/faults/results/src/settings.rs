//! What the user asks of a campaign.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use strum::{EnumString, IntoStaticStr};
use warpguard_error::{Error, Result};
use warpguard_fault::{BitErrorRate, Duration, Group, Model, Shape, SiteSelection, Tolerance};
use warpguard_protect::{Choice, Policy, Sphere};

/// All that decides which faults are drawn and what they count as. Results store it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub seed: u64,
    pub group: Group,
    pub model: Model,
    /// The bit that every fault changes, if it is fixed.
    pub bit: Option<u32>,
    #[serde(default, skip_serializing_if = "Duration::is_transient")]
    pub duration: Duration,
    /// A regular expression for the kernels that take faults.
    pub kernel: Option<String>,
    pub launches: Option<Range<u64>>,
    /// A regular expression for the NVTX ranges whose launches take faults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub range: Option<String>,
    /// A regular expression for the buffers that take faults.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub buffer: Option<String>,
    #[serde(default, skip_serializing_if = "Shape::is_element")]
    pub shape: Shape,
    /// How many faults each trial has, if it has more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub faults: Option<u32>,
    /// The chances that a bit flips. The trials take them in turn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bit_error_rates: Vec<BitErrorRate>,
    #[serde(default, skip_serializing_if = "LaneAim::is_anywhere")]
    pub aim: LaneAim,
    /// For `--top-k`, the length of a row of scores, in place of that of a buffer's shape.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub classes: Option<u64>,
    /// A shell command that judges what the host reads, in place of a tolerance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<String>,
    pub tolerance: Tolerance,
    pub judge: Judge,
    pub isolation: Isolation,
    /// Whether corrupted data may reach kernels that can't run in the sandbox.
    pub unguarded: bool,
    /// About how many instructions a thread may run in one launch, without a fault.
    pub max_steps: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection: Option<Policy>,
    /// See [`SiteSelection::typed_redux`]. Only a fault's ID sets it, so no campaign stores it.
    #[serde(skip)]
    pub typed_redux: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            seed: 1,
            group: Group::Gp,
            model: Model::Bit,
            bit: None,
            duration: Duration::Transient,
            kernel: None,
            launches: None,
            range: None,
            buffer: None,
            shape: Shape::Element,
            faults: None,
            bit_error_rates: Vec::new(),
            aim: LaneAim::default(),
            classes: None,
            metric: None,
            tolerance: Tolerance::default(),
            judge: Judge::Device,
            isolation: Isolation::Block,
            unguarded: false,
            max_steps: 1_000_000_000,
            protection: None,
            typed_redux: false,
        }
    }
}

impl Settings {
    /// The fault sites that kernels are built with.
    pub fn selection(&self) -> SiteSelection {
        let (lasting, typed_redux) = (self.duration.lasts(), self.typed_redux);
        SiteSelection { lasting, typed_redux, ..self.model.selection(self.group, self.bit) }
    }

    /// The number of copies of memory that faults in stored data can hit.
    pub fn stored_copies(&self) -> u32 {
        self.protection
            .as_ref()
            .filter(|policy| policy.mirrors_everything())
            .map_or(1, Policy::mirrors)
    }

    pub fn has_several_faults(&self) -> bool {
        self.faults.is_some() || !self.bit_error_rates.is_empty()
    }

    /// Whether faults hit the elements of buffers, which needs no PTX. Plain faults of the group
    /// `memory` hit any word at any launch instead.
    pub fn hits_elements(&self) -> bool {
        let is_aimed =
            self.buffer.is_some() || self.has_several_faults() || !self.shape.is_element();
        self.group == Group::Output || self.group == Group::Memory && is_aimed
    }

    /// Whether trials can't be judged by replays alone.
    pub fn needs_program(&self) -> bool {
        self.isolation == Isolation::Process || self.judge != Judge::Device
    }

    /// Fails if the settings contradict each other, or need a program that isn't there.
    pub fn validate(&self, has_program: bool) -> Result<()> {
        let _ = kernel_filter(self.kernel.as_deref())?;
        let _ = (name_filter("--range", &self.range)?, name_filter("--buffer", &self.buffer)?);
        let _ = name_filter("--opcode", &self.aim.opcode)?;
        self.protection.as_ref().map_or(Ok(()), Policy::validate).map_err(Error::Input)?;
        self.validate_for_data().map_err(|problem| Error::Input(problem.into()))?;
        let problem = if self.needs_program() && !has_program {
            "--isolate process and --judge program need the program itself; give it after `--`"
        } else if self.bit.is_some() && matches!(self.model, Model::Random | Model::Zero) {
            "--bit goes with a --model that changes bits; random and zero change the whole value"
        } else if !self.aim.is_anywhere() && !self.duration.lasts() {
            "--sm, --lane and --opcode aim a fault that lasts; give only --duration permanent or intermittent"
        } else if self.model.sticks() && !self.duration.lasts() {
            "only a fault that lasts can stick; add --duration permanent or intermittent"
        } else if self.duration.lasts() && (self.group.hits_data() || self.group.hits_terms()) {
            "a fault that lasts hits the results of an opcode; choose another --group, such as load or accumulator"
        } else if self.duration.lasts() && (self.launches.is_some() || self.range.is_some()) {
            "a fault that lasts is there in every launch; leave out --launch and --range"
        } else if !self.selection().admits(64) {
            "--bit is at most 63, and 62 for two bits"
        } else {
            return Ok(());
        };
        Err(Error::Input(problem.into()))
    }

    /// Checks the settings of faults in data, and of the judges for networks.
    fn validate_for_data(&self) -> std::result::Result<(), &'static str> {
        let (tolerance, has_rates) = (&self.tolerance, !self.bit_error_rates.is_empty());
        let judges = [!tolerance.is_exact(), tolerance.top_k.is_some(), self.metric.is_some()];
        let is_aimed =
            self.buffer.is_some() || self.has_several_faults() || !self.shape.is_element();
        let choices = self.protection.as_ref().map(Policy::choices).unwrap_or_default();
        let keeps_replicas =
            |choice: &Choice| choice.protect.has_replicas() && choice.sphere == Sphere::All;
        let votes_at_once = self.protection.as_ref().is_some_and(|policy| {
            policy.unobserved().eager || policy.guard || policy.sample.is_some()
        });
        Err(if is_aimed && !self.group.hits_data() {
            "--buffer, --shape, --faults and --bit-error-rate are for faults in data; add --group output \
             for activations, or --group memory for weights"
        } else if has_rates
            && (self.faults.is_some() || self.model != Model::Bit || !self.shape.is_element())
        {
            "--bit-error-rate flips single bits; leave out --faults, --model and --shape"
        } else if self.has_several_faults() && self.protection.is_some() {
            "protection is tested with one fault in a trial; leave out --faults and --bit-error-rate"
        } else if self.hits_elements() && (votes_at_once || !choices.iter().all(keeps_replicas)) {
            "faults in data would come after the votes of --eager, --guard, --deadline, --sample and --sphere outputs, \
             and after the check of --protect range; test those with another --group"
        } else if judges.into_iter().filter(|is_given| *is_given).count() > 1 {
            "give only one of --top-k, --metric, and --rtol or --atol"
        } else if self.metric.is_some() && self.needs_program() {
            "--metric judges replays; leave out --isolate process and --judge program"
        } else {
            return Ok(());
        })
    }
}

/// Gives the test for whether the pattern of a flag chooses a name. Without one, it chooses all.
pub fn name_filter(flag: &str, pattern: &Option<String>) -> Result<impl Fn(&str) -> bool + use<>> {
    let regex = pattern.as_deref().map(regex::Regex::new).transpose();
    let regex = regex.map_err(|error| Error::Input(format!("{flag}: {error}")))?;
    Ok(move |name: &str| regex.as_ref().is_none_or(|regex| regex.is_match(name)))
}

/// The places that a lasting fault may have. `None` allows all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneAim {
    pub sm: Option<u32>,
    pub lane: Option<u32>,
    /// A regular expression for the mnemonic with its modifiers.
    pub opcode: Option<String>,
}

impl LaneAim {
    pub fn is_anywhere(&self) -> bool {
        *self == LaneAim::default()
    }

    /// Its conditions, each after a comma.
    pub fn describe(&self) -> String {
        let opcode =
            self.opcode.as_ref().map(|pattern| format!(", in opcodes that match `{pattern}`"));
        let parts = [
            self.sm.map(|sm| format!(", on SM {sm}")),
            self.lane.map(|lane| format!(", in lane {lane}")),
            opcode,
        ];
        parts.into_iter().flatten().collect()
    }
}

/// What counts as wrong.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Judge {
    /// The data that the host reads.
    Device,
    /// The program's exit code, output and files.
    Program { check: Option<String>, files: Vec<String>, ignore_lines: Option<String> },
}

/// How a trial runs, from the quickest way to the slowest.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Isolation {
    /// Only the blocks that the fault affects are replayed, wherever that gives what `Launch`
    /// would.
    Block,
    /// Launches are replayed for many trials side by side, wherever that gives what `Launch` would.
    Parallel,
    /// Whole launches are replayed, from a snapshot taken before the fault's launch.
    Launch,
    /// The real program runs.
    Process,
}

impl Isolation {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Gives the test for whether `--kernel` chooses a kernel: by its mangled name, its plain name or
/// its signature.
pub fn kernel_filter(pattern: Option<&str>) -> Result<impl Fn(&str) -> bool + use<>> {
    warpguard_protect::kernel_filter(pattern)
        .map_err(|error| Error::Input(format!("--kernel: {error}")))
}
