//! One fault, and what came of it.

use crate::Isolation;
use warpguard_fault::{Evidence, Fault, Outcome};

/// A finished trial.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    pub fault: Fault,
    /// The mangled name of its launch's kernel.
    pub kernel: String,
    /// The innermost NVTX range of its launch, if that has one.
    pub layer: Option<String>,
    /// For a fault in data: the buffer's name, and the index of the first element that it changed.
    pub buffer: Option<(String, u64)>,
    /// With `--top-k`, the rows of scores whose classes were wrong.
    pub wrong_samples: Option<u64>,
    pub outcome: Outcome,
    pub evidence: Evidence,
    /// Where the outcome was settled.
    pub path: Isolation,
}

/// The launch that a trial counts for: that of its fault, or for a lasting fault the first in which
/// it fired.
pub fn launch_of(fault: &Fault, evidence: &Evidence) -> u64 {
    evidence.fired.as_ref().and_then(|fired| fired.launch).unwrap_or(fault.launch)
}
