//! The evidence that a trial gathers, and the outcome that it counts as.

use crate::{Difference, Halted};
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};
use warpguard_protect::Suspect;

/// What a trial counts as.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// The host read only right data.
    Masked,
    /// The host read errors, all within the tolerance.
    Tolerable,
    /// Silent data corruption: the host read wrong data, and nothing reported it.
    Sdc,
    /// Protection, or the program itself, reported an error.
    Detected,
    /// Protection found the fault and repaired it.
    Corrected,
    Crash,
    Hang,
    /// The trial could not be followed to its end.
    Unresolved,
    /// The fault never fired.
    NotActivated,
}

impl Outcome {
    pub const ALL: [Outcome; 9] = {
        use Outcome::*;
        [Masked, Tolerable, Sdc, Detected, Corrected, Crash, Hang, Unresolved, NotActivated]
    };

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The proof that a fault fired, as the kernel itself reported it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fired {
    /// The PTX line and its mnemonic; `None` for a fault in memory.
    pub instruction: Option<(u32, String)>,
    pub source: Option<(String, u32)>,
    pub width: u32,
    pub before: u64,
    pub after: u64,
    /// For a fault that lasts, the first launch in which it fired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launch: Option<u64>,
}

/// All that a trial has shown so far.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    pub fired: Option<Fired>,
    pub halted: Option<Halted>,
    /// The errors in what the host read, up to the first read with an intolerable one.
    pub difference: Difference,
    /// Why the trial couldn't be followed to its end.
    pub unresolved: Option<String>,
    /// Whether the program made other device calls than the recorded ones, or ended before them.
    /// What it read from then on has not been compared.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub left_recorded_calls: bool,
    /// Whether the real program has read a tolerable error, and has yet to make some of the recorded calls.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_calls_left: bool,
    /// Whether protection found the fault and repaired it.
    pub corrected: bool,
    /// The message with which protection stopped the program, if it did.
    pub detected: Option<String>,
    /// For a lasting fault: the number of votes that found it, and of those after which the program
    /// went on.
    #[serde(default)]
    pub votes: Option<[u64; 2]>,
    /// The SMs that sampling has named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub suspects: Vec<Suspect>,
}

impl Evidence {
    /// The outcome, judged by the data that the host reads.
    pub fn outcome(&self) -> Outcome {
        match self.outcome_by_data() {
            Outcome::Masked | Outcome::Tolerable if self.corrected => Outcome::Corrected,
            other => other,
        }
    }

    /// The same, whether or not protection has repaired anything.
    pub fn outcome_by_data(&self) -> Outcome {
        match self.halted {
            _ if self.fired.is_none() => Outcome::NotActivated,
            Some(halted) if halted.halt.is_hang() => Outcome::Hang,
            Some(_) => Outcome::Crash,
            None if self.unresolved.is_some() => Outcome::Unresolved,
            None if self.difference.intolerable > 0 => Outcome::Sdc,
            None if self.detected.is_some() => Outcome::Detected,
            None if self.difference.is_none() => Outcome::Masked,
            None => Outcome::Tolerable,
        }
    }

    /// Notes that no later read can be compared. Unless the program's output `is_judged`, that leaves the
    /// trial unresolved, for this `reason`.
    pub fn leave_recorded_calls(&mut self, is_judged: bool, reason: &str) {
        self.left_recorded_calls = true;
        if !is_judged {
            self.unresolved = Some(reason.into());
        }
    }

    /// Why the trial was stopped, if it was.
    pub fn reason(&self) -> Option<String> {
        let halt = self.halted.map(|halted| halted.halt.to_string());
        halt.or(self.unresolved.clone()).or(self.detected.clone())
    }

    /// The reason for a trial that ends at a black box which could run.
    pub fn reached_black_box(name: &str) -> String {
        format!(
            "corrupted data that is not known to be floating-point would reach `{}`, which has no sandbox",
            warpguard_ptx::plain_name(name)
        )
    }

    /// The reason for a trial that ends at a launch which can't run in the sandbox.
    pub fn reached_uncovered(name: &str) -> String {
        format!(
            "corrupted data would reach `{}`, which is not covered",
            warpguard_ptx::plain_name(name)
        )
    }
}
