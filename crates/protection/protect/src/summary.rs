//! What protection did in a run. The field names are its JSON.
//!
//! The summary has a *row*, a [`KernelProtection`], for each kernel and each way in which it was
//! protected.

use crate::{Bound, Choice, Product, Redundancy, Scheme, Sphere};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use strum::{Display, VariantArray};
use warpguard_ptx::{demangle, plain_name};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    pub protected_launches: u64,
    /// The votes that found a fault, and those of them after which the program could go on.
    pub detected: u64,
    pub corrected: u64,
    /// How often a graph was protected as a whole, and not kernel by kernel.
    #[serde(default)]
    pub protected_graphs: u64,
    /// How many corruptions `--plant` has made.
    #[serde(default)]
    pub planted: u64,
    /// `None` unless it was asked for.
    pub audit: Option<Audit>,
    /// The longest launch with its vote and retries; `None` unless each launch is voted on.
    pub worst_launch_ns: Option<u64>,
    /// A row for each way in which a kernel ran.
    pub kernels: Vec<KernelProtection>,
    /// The layers of the plan that have had a launch.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub layers: BTreeSet<String>,
    #[serde(default)]
    pub suspects: Vec<Suspect>,
    /// The self-tests that were passed. One that fails stops the program.
    #[serde(default)]
    pub self_tests: u64,
    /// After a restart, what this run would have made of the launches before its checkpoint. They aren't counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<KernelProtection>,
}

/// An SM that keeps running the copy that is wrong.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suspect {
    pub sm: u32,
    /// If the evidence is from black boxes, which can't tell these SMs apart: all of them. `sm` is
    /// then the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group: Vec<u32>,
    /// The mismatches that were traced to one copy, and those in which this SM ran part of that copy.
    pub mismatches: u64,
    pub implicated: u64,
    /// The most for any other SM.
    pub runner_up: u64,
    /// The launch at which it was named.
    pub launch: u64,
}

impl std::fmt::Display for Suspect {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Suspect { sm, group, mismatches, implicated, runner_up, launch } = self;
        if !group.is_empty() {
            return write!(
                f,
                "One of the SMs {group:?} is suspect: this group ran the wrong copy in {implicated} of {mismatches} mismatches, \
                 and no other in more than {runner_up}. Black boxes that run on a set of SMs avoid it after launch {launch}"
            );
        }
        write!(
            f,
            "SM {sm} is suspect: it ran the wrong copy in {implicated} of {mismatches} mismatches, and no other SM in more than \
             {runner_up}. Protected kernels avoid it after launch {launch}; the others don't"
        )
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Audit {
    /// Pairs of copies of one block, and those of them that started on the same SM.
    pub pairs: u64,
    pub same_sm: u64,
    /// The least time between the starts of a pair; `None` if no pair ran on one device.
    pub min_stagger_ns: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelProtection {
    pub name: String,
    pub mangled: String,
    pub launches: u64,
    /// These three are `None` if it ran unprotected. The scheme is never `auto`.
    pub protect: Option<Redundancy>,
    pub scheme: Option<Scheme>,
    pub sphere: Option<Sphere>,
    /// These two are set for a black box. Any other protected kernel has been rewritten.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub diversity: Option<Diversity>,
    /// Set if the scheme `auto` has chosen by it.
    pub class: Option<Class>,
    pub reshaping: Option<Reshaping>,
    /// For `range`, the largest that was in force.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bound: Option<Bound>,
    /// For `checksum`: the product, and the smallest error that its check sees in all launches, as a share
    /// of a typical element.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub product: Option<Product>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub smallest_error: Option<Bound>,
    /// For `range` and `checksum`, the launches that ran more than once.
    #[serde(default)]
    pub repeated: u64,
    /// For `range` that clamps, the launches whose sums it changed.
    #[serde(default)]
    pub clamped: u64,
    /// Why it runs in another way than was asked, or is left out.
    pub note: Option<String>,
    /// Why it runs unprotected, although it was not left out.
    pub uncovered: Option<String>,
    /// Its code is not what the plan was made for.
    pub changed: bool,
}

/// How the replicas of a black box are kept apart.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Route {
    /// Each has its pointers moved into a mirror of its own.
    #[default]
    Shifted,
    /// One after another, at the same addresses and from the same snapshot.
    Repeated,
}

/// Whether one broken SM can corrupt two replicas of a black box.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "kebab-case")]
pub enum Diversity {
    #[strum(to_string = "on disjoint SMs")]
    DisjointSms,
    #[strum(to_string = "on the same SMs, one after another")]
    SameSms,
}

/// How the copies of a launch can overlap.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Class {
    /// It has no loop and at most a block for each SM, so it ends about as soon as it starts.
    Short,
    /// The device holds all copies at once.
    Friendly,
    /// The device can't hold all copies at once.
    Heavy,
}

impl Class {
    pub const ALL: &[Class] = Self::VARIANTS;
}

/// How the scheme `reshape` has made a launch small enough for all its replicas to run at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reshaping {
    /// How many of the program's threads each one stands for.
    pub coarsening: u32,
    /// The parts that each block is divided into.
    pub division: u32,
    /// The threads take their turns in a loop, and not in as many launches.
    pub looped: bool,
}

impl KernelProtection {
    /// `row`, for launches that are protected as `choice` says.
    pub(crate) fn of(choice: Choice, row: KernelProtection) -> KernelProtection {
        KernelProtection {
            protect: Some(choice.protect),
            scheme: Some(choice.scheme),
            sphere: Some(choice.sphere),
            product: choice.product,
            ..row
        }
    }

    /// The row as it was before any launch.
    pub(crate) fn uncounted(&self) -> KernelProtection {
        KernelProtection {
            launches: 0,
            repeated: 0,
            clamped: 0,
            bound: None,
            smallest_error: None,
            ..self.clone()
        }
    }

    /// `None` if it ran unprotected.
    pub fn choice(&self) -> Option<Choice> {
        Some(Choice {
            protect: self.protect?,
            scheme: self.scheme?,
            sphere: self.sphere?,
            bound: self.bound,
            product: self.product,
        })
    }
}

impl Summary {
    /// Takes in the summary of another process of the same run.
    pub fn add(&mut self, other: Summary) {
        self.protected_launches += other.protected_launches;
        self.detected += other.detected;
        self.corrected += other.corrected;
        self.planted += other.planted;
        self.protected_graphs += other.protected_graphs;
        self.self_tests += other.self_tests;
        self.layers.extend(other.layers);
        self.suspects.extend(other.suspects);
        self.skipped.extend(other.skipped);
        other.audit.inspect(|audit| self.audit.get_or_insert_default().add(audit));
        self.worst_launch_ns = self.worst_launch_ns.max(other.worst_launch_ns);
        for row in other.kernels {
            let at = self.row(row.uncounted());
            self.kernels[at].launches += row.launches;
            self.kernels[at].repeated += row.repeated;
            self.kernels[at].clamped += row.clamped;
            self.kernels[at].bound = self.kernels[at].bound.max(row.bound);
            self.kernels[at].smallest_error =
                self.kernels[at].smallest_error.max(row.smallest_error);
        }
    }

    /// The summary as a run without a restart would have it, with one launch for each of the
    /// skipped rows.
    pub fn unbroken(&self) -> Summary {
        let mut whole = self.clone();
        for row in std::mem::take(&mut whole.skipped) {
            let at = whole.row(row);
            whole.count(at, 1);
        }
        whole
    }

    /// Takes the launches of each row from a later count.
    pub fn catch_up(&mut self, launches: &[u64]) {
        for (row, &later) in (0..self.kernels.len()).zip(launches) {
            self.count(row, later.saturating_sub(self.kernels[row].launches));
        }
    }

    pub(crate) fn count(&mut self, row: usize, launches: u64) {
        let row = &mut self.kernels[row];
        row.launches += launches;
        self.protected_launches += row.protect.map_or(0, |_| launches);
    }

    /// The index of the row that was `row` before any launch; a new one if there is none.
    pub(crate) fn row(&mut self, row: KernelProtection) -> usize {
        let same = |other: &KernelProtection| {
            other.mangled == row.mangled
                && KernelProtection { name: row.name.clone(), ..other.uncounted() } == row
        };
        if let Some(known) = self.kernels.iter().position(same) {
            return known;
        }
        // Kernels with the same plain name are told apart by their whole signatures.
        let (plain, mangled) = (plain_name(&row.mangled), row.mangled.clone());
        self.kernels.push(row);
        let namesake = |other: &&mut KernelProtection| {
            other.name.contains(&plain) && plain_name(&other.mangled) == plain
        };
        let namesakes: Vec<_> = self.kernels.iter_mut().filter(namesake).collect();
        if namesakes.iter().any(|other| other.mangled != mangled) {
            namesakes.into_iter().for_each(|other| other.name = demangle(&other.mangled));
        }
        self.kernels.len() - 1
    }
}

impl Audit {
    pub(crate) fn add(&mut self, other: &Audit) {
        self.pairs += other.pairs;
        self.same_sm += other.same_sm;
        self.min_stagger_ns = self.min_stagger_ns.into_iter().chain(other.min_stagger_ns).min();
    }
}
