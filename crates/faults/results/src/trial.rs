//! One fault, and what came of it.

use crate::Isolation;
use warpguard_fault::{Evidence, Fault, Outcome};

/// A finished trial.
#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    pub fault: Fault,
    /// The mangled name of its launch's kernel.
    pub kernel: String,
    pub outcome: Outcome,
    pub evidence: Evidence,
    /// Where the outcome was settled.
    pub path: Isolation,
}

