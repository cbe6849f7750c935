//! The [`Policy`]: all that the user asks of protection, from flags or a plan. A campaign's results
//! store it.

use crate::{Choice, CpuCopies, Plant, Sphere, Vote};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;
use warpguard_device::Tolerance;
use warpguard_device::pages::mix;
use warpguard_ptx::{plain_name, spellings};
use warpguard_runtime::GRAPH_LAUNCH;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanEntry {
    /// The kernel's mangled name, plain name or signature; or the layer's name.
    pub name: String,
    /// It is for the launches in the NVTX range of that name, or with no name for those in no other
    /// entry's range. Either all entries of a plan are, or none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_layer: bool,
    /// `None` leaves it unprotected on purpose.
    pub choice: Option<Choice>,
    /// The [`code_hash`](crate::code_hash) of the kernel for which the choice was made.
    pub code: Option<u64>,
}

/// The kernels that are protected.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kernels {
    /// Those that match a regular expression, or all.
    Matching { pattern: Option<String>, choice: Choice },
    /// The first entry that names a kernel counts. A kernel with none is not covered.
    Plan(Vec<PlanEntry>),
}

/// A random share of the launches.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub share: f64,
    pub seed: u64,
}

impl Sample {
    /// The random number of a launch. Fault IDs depend on the formula.
    pub(crate) fn random(&self, launch: u64) -> u64 {
        mix(mix(3, self.seed), launch)
    }

    /// Whether the sample has the launch with this number.
    pub(crate) fn takes(&self, launch: u64) -> bool {
        ((self.random(launch) >> 11) as f64) < self.share * (1u64 << 53) as f64
    }
}

/// Everything about a protected run. Start from [`Policy::new`], and set the fields that differ.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Policy {
    pub kernels: Kernels,
    /// Only these launches are protected.
    pub launches: Option<Range<u64>>,
    /// Only a random share of those launches is protected. Under `half`, each is voted on at once, and mismatches are traced to an SM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Sample>,
    /// The self-test runs before the first launch, and before any that comes this long after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub self_test: Option<Duration>,
    pub vote: Vote,
    /// How often `dmr` runs again after a mismatch.
    pub retries: u32,
    /// Vote after every launch, and not only when data leaves the replicas.
    pub eager: bool,
    /// Contain a replica that crashes or hangs.
    pub guard: bool,
    /// With `guard`, about how many instructions a thread may run.
    pub max_steps: u64,
    /// The longest that a launch may take, with its vote and retries.
    pub deadline: Option<Duration>,
    /// For `half` and `srrs`, the least time between the starts of two copies of a block.
    pub stagger: Duration,
    /// Check where and when each block starts, and perhaps write that to a CSV file.
    pub audit: bool,
    pub audit_log: Option<PathBuf>,
    /// The log has only some blocks of the first few launches.
    pub audit_sample: bool,
    pub cpu_copies: CpuCopies,
    /// For kernels that add floating-point values in an order that varies.
    pub tolerance: Tolerance,
    /// A regular expression for kernels whose results are known not to depend on scheduling.
    pub deterministic: Option<String>,
    /// `range` keeps accumulators within their bound, and runs nothing again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub clamp: bool,
    /// A regular expression for kernels that may run unprotected if they can't be protected. Before
    /// any other such kernel, a live program is stopped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_uncovered: Option<String>,
    /// A live program is also stopped before a kernel whose code isn't what the plan was made for.
    pub strict: bool,
    /// The corruptions to plant in replicas of black boxes, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plant: Vec<Plant>,
}

/// Whether an option's regular expression matches the kernel. An option that is not given matches none.
fn names_kernel(pattern: Option<&str>, kernel: &str) -> bool {
    pattern.is_some() && kernel_filter(pattern).is_ok_and(|matches| matches(kernel))
}

impl Policy {
    /// The longest [`stagger`](Self::stagger).
    pub const MAX_STAGGER: Duration = Duration::from_millis(10);

    /// Protects every kernel in the same way.
    pub fn new(choice: Choice) -> Policy {
        Policy::of(Kernels::Matching { pattern: None, choice })
    }

    pub fn of(kernels: Kernels) -> Policy {
        Policy {
            kernels,
            launches: None,
            sample: None,
            self_test: None,
            vote: Vote::Device,
            retries: 2,
            eager: false,
            guard: false,
            max_steps: 1_000_000_000,
            deadline: None,
            stagger: Duration::from_micros(1),
            audit: false,
            audit_log: None,
            audit_sample: false,
            cpu_copies: CpuCopies::Second,
            tolerance: Tolerance::default(),
            deterministic: None,
            clamp: false,
            allow_uncovered: None,
            strict: false,
            plant: Vec::new(),
        }
    }

    /// Whether `--launch` includes the launch with this number.
    pub fn wants(&self, launch: u64) -> bool {
        self.launches.as_ref().is_none_or(|range| range.contains(&launch))
    }

    /// Whether the kernel with this mangled name may run unprotected if it can't be protected.
    pub fn allows_uncovered(&self, kernel: &str) -> bool {
        names_kernel(self.allow_uncovered.as_deref(), kernel)
    }

    /// Whether `--deterministic` names the kernel with this mangled name.
    pub(crate) fn is_deterministic(&self, kernel: &str) -> bool {
        names_kernel(self.deterministic.as_deref(), kernel)
    }

    /// The plan's entry for the kernel with this mangled name; `None` if there is no plan or no entry.
    pub(crate) fn plan_entry(&self, kernel: &str) -> Option<&PlanEntry> {
        let Kernels::Plan(entries) = &self.kernels else { return None };
        let names = spellings(kernel);
        entries.iter().find(|entry| !entry.is_layer && names.contains(&entry.name))
    }

    /// The plan's entries, if they are for layers.
    pub fn layers(&self) -> &[PlanEntry] {
        match &self.kernels {
            Kernels::Plan(entries) if entries.first().is_some_and(|entry| entry.is_layer) => {
                entries
            }
            _ => &[],
        }
    }

    /// The layer that is protected in these ranges, if launches outside all ranges are not.
    pub fn layer_protected_by_name(&self, ranges: &[String]) -> Option<&str> {
        let protected = |ranges| {
            self.layer_of(ranges)
                .map(|index| &self.layers()[index])
                .filter(|entry| entry.choice.is_some())
        };
        protected(ranges).filter(|_| protected(&[]).is_none()).map(|entry| &*entry.name)
    }

    /// The index of the entry for the innermost of these ranges that has one.
    pub(crate) fn layer_of(&self, ranges: &[String]) -> Option<usize> {
        let mut names = ranges.iter().rev().map(String::as_str).chain([""]);
        names.find_map(|name| self.layers().iter().position(|entry| entry.name == name))
    }

    /// Whether `--kernel`, or a plan's `none`, leaves out the kernel with this mangled name.
    pub fn leaves_out(&self, kernel: &str) -> bool {
        match &self.kernels {
            Kernels::Matching { pattern, .. } => {
                kernel_filter(pattern.as_deref()).is_ok_and(|matches| !matches(kernel))
            }
            Kernels::Plan(_) => self.plan_entry(kernel).is_some_and(|entry| entry.choice.is_none()),
        }
    }

    /// Whether a launch that can't be protected may run. A graph that can't be taken apart may hold
    /// the very kernels that `--kernel` chooses, so its name being left out doesn't count.
    pub fn admits_uncovered(&self, name: &str) -> bool {
        self.allows_uncovered(name) || name != GRAPH_LAUNCH && self.leaves_out(name)
    }

    pub fn choices(&self) -> Vec<Choice> {
        match &self.kernels {
            Kernels::Matching { choice, .. } => vec![*choice],
            Kernels::Plan(entries) => entries.iter().filter_map(|entry| entry.choice).collect(),
        }
    }

    /// The copies of memory, the arena among them. For `dmr`, the third holds the agreed state.
    pub fn mirrors(&self) -> u32 {
        self.choices().iter().map(|choice| (choice.protect.kind().mirrors)(self)).max().unwrap_or(1)
    }

    /// The most copies of memory that it may take. Black boxes need a snapshot besides the replicas.
    pub fn most_copies(&self) -> u32 {
        let replicas = self.choices().iter().map(|choice| choice.protect.copies()).max();
        replicas
            .filter(|_| self.takes_black_boxes())
            .map_or(self.mirrors(), |replicas| replicas + 1)
    }

    /// Whether it can protect black boxes, which have no sandbox.
    pub fn takes_black_boxes(&self) -> bool {
        !self.guard && self.choices().iter().any(|choice| choice.protect.has_replicas())
    }

    /// Whether all that the host writes goes to every mirror at once.
    pub fn mirrors_everything(&self) -> bool {
        self.choices().iter().any(|choice| choice.sphere == Sphere::All)
    }

    /// The same protection, without the deadline, the audit, the self-test and `strict`, which only
    /// check a run. A deadline makes each launch be voted on, and that is kept.
    pub fn unobserved(&self) -> Policy {
        let eager = self.eager || self.deadline.is_some();
        Policy {
            eager,
            strict: false,
            self_test: None,
            deadline: None,
            audit: false,
            audit_log: None,
            ..self.clone()
        }
    }

    /// All that decides which code runs. Fault IDs hold a hash of it, so its arrangement is fixed.
    pub fn fingerprint(&self) -> String {
        let word = |choice: &Choice| match choice.protect.has_replicas() {
            true => format!("{} {} {}", choice.protect, choice.scheme, choice.sphere),
            false => format!("{choice} {}", self.clamp),
        };
        let kernels = match &self.kernels {
            Kernels::Matching { pattern, choice } => {
                format!("{} {}", word(choice), pattern.as_deref().unwrap_or_default())
            }
            Kernels::Plan(entries) => entries
                .iter()
                .flat_map(|entry| Some(word(&entry.choice?) + " " + &entry.name + "\n"))
                .collect(),
        };
        let Policy { vote, retries, eager, guard, cpu_copies, .. } = self.unobserved();
        let sample = self
            .sample
            .map(|sample| format!(" {} {}", sample.share, sample.seed))
            .unwrap_or_default();
        format!("{vote} {retries} {eager} {guard} {cpu_copies}{sample}\n{kernels}")
    }

    /// Finds what is wrong before anything has run.
    pub fn validate(&self) -> Result<(), String> {
        if let Kernels::Matching { pattern, .. } = &self.kernels {
            let _ = kernel_filter(pattern.as_deref()).map_err(|e| format!("--kernel: {e}"))?;
        }
        let _ = kernel_filter(self.deterministic.as_deref())
            .map_err(|e| format!("--deterministic: {e}"))?;
        let _ = kernel_filter(self.allow_uncovered.as_deref())
            .map_err(|e| format!("--allow-uncovered: {e}"))?;
        let choices = self.choices();
        let unreplicated =
            choices.iter().map(|choice| choice.protect).find(|protect| !protect.has_replicas());
        let bounded: Vec<_> =
            choices.iter().filter(|choice| choice.protect.takes_bound()).collect();
        if let Some(protect) = unreplicated.filter(|_| self.guard || self.deadline.is_some()) {
            return Err(format!(
                "--guard and --deadline need replicas, and {protect} has none; use dmr or tmr"
            ));
        } else if self.clamp
            && (bounded.is_empty() || bounded.iter().any(|choice| choice.bound.is_none()))
        {
            return Err(
                "--clamp needs --protect range with --bound, or a plan with a bound for each kernel that has range".into()
            );
        } else if !self.layers().is_empty()
            && (unreplicated.is_some() || choices.iter().any(|choice| *choice != choices[0]))
        {
            return Err("a plan must protect all its layers alike, with dmr or tmr".into());
        } else if self.sample.is_some_and(|sample| !(sample.share > 0.0 && sample.share <= 1.0)) {
            return Err("--sample is above 0 and at most 1, such as 0.01 or 1%".into());
        } else if self.self_test.is_some()
            && !choices.iter().any(|choice| choice.protect.has_replicas())
        {
            let chosen = unreplicated.map_or("the plan".into(), |protect| protect.to_string());
            return Err(format!(
                "--self-test checks the placing of replicas, and {chosen} has none; use dmr or tmr"
            ));
        } else if !self.plant.is_empty() && !self.takes_black_boxes() {
            return Err("--plant is for black boxes, which need dmr or tmr without --guard".into());
        } else if self.deadline.is_some_and(|deadline| deadline.is_zero()) {
            return Err("no launch can meet a --deadline of 0".into());
        } else if self.stagger > Policy::MAX_STAGGER {
            return Err(format!("--stagger is at most {:?}", Policy::MAX_STAGGER));
        }
        Ok(())
    }
}

/// Whether a pattern chooses a kernel: by its mangled name, its plain name or its signature.
pub fn kernel_filter(pattern: Option<&str>) -> Result<impl Fn(&str) -> bool + use<>, regex::Error> {
    let regex = regex::Regex::new(pattern.unwrap_or_default())?;
    Ok(move |name: &str| {
        regex.is_match(name) || spellings(name).iter().any(|spelling| regex.is_match(spelling))
    })
}

/// Why a run stops before the kernel with this mangled name, and how to go on without protecting it.
pub fn uncovered_message(kernel: &str, reason: &str) -> String {
    let name = plain_name(kernel);
    let pattern = regex::escape(&name).replace('\'', ".");
    format!(
        "`{name}` can't be protected: {reason}. To run it unprotected, add --allow-uncovered '^{pattern}$'"
    )
}
