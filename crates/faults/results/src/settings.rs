//! What the user asks of a campaign.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use strum::{EnumString, IntoStaticStr};
use warpguard_error::{Error, Result};
use warpguard_fault::{Duration, Group, Model, SiteSelection, Tolerance};
use warpguard_protect::Policy;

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

    /// Whether trials can't be judged by replays alone.
    pub fn needs_program(&self) -> bool {
        self.isolation == Isolation::Process || self.judge != Judge::Device || self.unguarded
    }

    /// Fails if the settings contradict each other, or need a program that isn't there.
    pub fn validate(&self, has_program: bool) -> Result<()> {
        let _ = kernel_filter(self.kernel.as_deref())?;
        self.protection.as_ref().map_or(Ok(()), Policy::validate).map_err(Error::Input)?;
        let problem = if self.needs_program() && !has_program {
            "--isolate process, --judge program and --unguarded need the program itself; give it after `--`"
        } else if self.bit.is_some() && matches!(self.model, Model::Random | Model::Zero) {
            "--bit goes with a --model that changes bits; random and zero change the whole value"
        } else if self.model.sticks() && !self.duration.lasts() {
            "only a fault that lasts can stick; add --duration permanent or intermittent"
        } else if self.duration.lasts() && (self.group == Group::Memory || self.group.hits_terms())
        {
            "a fault that lasts hits the results of an opcode; choose another --group, such as load or accumulator"
        } else if self.duration.lasts() && self.launches.is_some() {
            "a fault that lasts is there in every launch; leave out --launch"
        } else if !self.selection().admits(64) {
            "--bit is at most 63, and 62 for two bits"
        } else {
            return Ok(());
        };
        Err(Error::Input(problem.into()))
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
