//! What a campaign tells a trial in the real program.

use crate::{Evidence, Expected, Fault, Limits, SiteSelection, Tolerance};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use warpguard_device::LaunchShape;
use warpguard_protect::Policy;

/// What all process trials of a campaign are told about the run without a fault.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TrialConfig {
    pub events: Vec<ExpectedCall>,
    /// The host buffers that kernels came to reach, each with the number of launches before that.
    pub exposed: Vec<(u64, u64)>,
    /// The file of a [`Reference`](crate::Reference).
    pub reference: PathBuf,
    /// The names of the kernels, by their number in `events`.
    pub kernels: Vec<String>,
    /// The kernels that take faults, and where.
    pub targets: BTreeSet<String>,
    pub sites: SiteSelection,
    /// For a launch that the run without a fault didn't make.
    pub other_limits: Limits,
    pub tolerance: Tolerance,
    /// The program runs to its end, whatever it reads.
    pub to_the_end: bool,
    /// A kernel's crash is given to the program as CUDA's error, and doesn't end it.
    pub gives_crashes: bool,
    /// Corrupted data may reach kernels that can't be guarded.
    pub unguarded: bool,
    /// With the limits for the replicas of each launch.
    pub protection: Option<(Policy, Vec<Limits>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExpectedCall {
    /// `printed` is `None` if the kernel's output varies by itself.
    Launch {
        kernel: u32,
        shape: LaunchShape,
        limits: Limits,
        printed: Option<u64>,
    },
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
    pub config: PathBuf,
    /// `None` for a run without a fault, which is judged from its start.
    pub fault: Option<Fault>,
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
