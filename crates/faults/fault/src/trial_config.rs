//! What a campaign tells a trial in the real program.

use crate::{Answers, Damage, Evidence, Expected, Fault, Limits, SiteSelection, Tolerance};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use warpguard_device::LaunchShape;
use warpguard_protect::Policy;

/// What all process trials of a campaign are told about the run without a fault.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TrialConfig {
    /// The device calls of the recorded run, in order.
    pub events: Vec<ExpectedCall>,
    /// The host buffers that kernels came to reach: the number of launches before that, and the
    /// address.
    pub exposed: Vec<(u64, u64)>,
    /// The file of a [`Reference`](crate::Reference).
    pub reference: PathBuf,
    /// The names of the kernels, by their number in `events`.
    pub kernels: Vec<String>,
    /// The names of the kernels that take faults.
    pub targets: BTreeSet<String>,
    /// The fault sites in those kernels.
    pub sites: SiteSelection,
    /// The limits of a launch that the run without a fault didn't make.
    pub other_limits: Limits,
    pub tolerance: Tolerance,
    /// Whether the program runs to its end, whatever it reads.
    pub to_the_end: bool,
    /// Whether a kernel's crash is returned to the program as a CUDA error, and doesn't end it.
    pub gives_crashes: bool,
    /// Whether corrupted data may reach kernels that can't run in the sandbox.
    pub unguarded: bool,
    /// If trials have [`Answers`], and no kernel runs: the hash of each recorded change, launch and read.
    pub answered_calls: Option<Vec<u64>>,
    /// The policy, and the limits for the replicas of each launch.
    pub protection: Option<(Policy, Vec<Limits>)>,
}

/// A device call that the program made when it was recorded.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExpectedCall {
    /// `printed` is a hash of the kernel's output, or `None` if that varies without any fault.
    Launch {
        kernel: u32,
        shape: LaunchShape,
        limits: Limits,
        printed: Option<u64>,
    },
    /// A launch that can't run in the sandbox, with the digest that memory should have before it.
    Opaque {
        digest: Option<u64>,
    },
    Read(Expected),
    /// A buffer as the last launch leaves it, in a program that reads nothing.
    Final(Expected),
}

/// One process trial.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TrialRequest {
    /// The file with the [`TrialConfig`].
    pub config: PathBuf,
    /// `None` for a run without a fault, which is judged from its start.
    pub fault: Option<Fault>,
    /// What the fault does, if it is in data.
    pub damage: Option<Damage>,
    /// A replay has shown that what the fault corrupts may reach black boxes.
    pub may_reach_black_boxes: bool,
    pub answers: Option<Answers>,
    /// Where to keep the [`Evidence`] up to date.
    pub evidence: PathBuf,
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    serde_json::from_slice(&bytes).map_err(|error| format!("{}: {error}", path.display()))
}

impl TrialRequest {
    /// What the trial found; `None` if the program never got as far as the fault's launch.
    pub fn read_evidence(&self) -> Result<Option<Evidence>, String> {
        self.evidence.exists().then(|| read_json(&self.evidence)).transpose()
    }
}
