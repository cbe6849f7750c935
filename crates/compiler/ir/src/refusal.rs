//! The error of a pass that can't handle a kernel safely.
//!
//! A refusal is no bug: the kernel then counts as not covered, or the command tells the user why it
//! can't go on.

use crate::{Instruction, Origin};

/// Why a kernel can't be lowered or rewritten.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{reason}{}", line.map(|line| format!(" (PTX line {line})")).unwrap_or_default())]
pub struct Refusal {
    /// `None` if no single line is the cause.
    pub line: Option<u32>,
    pub reason: String,
}

impl Refusal {
    pub fn new(reason: impl Into<String>) -> Refusal {
        Refusal { line: None, reason: reason.into() }
    }

    pub fn at(origin: Origin, reason: impl Into<String>) -> Refusal {
        Refusal { line: origin.line(), reason: reason.into() }
    }

    /// `problem` continues a sentence whose subject is the instruction, as in "is malformed".
    pub fn of(instruction: &Instruction, problem: &str) -> Refusal {
        Refusal::at(instruction.origin, format!("`{}` {problem}", instruction.mnemonic()))
    }
}
