//! Why a campaign's rate may say nothing about the program. A gate refuses all of these.

use crate::percent;
use serde::{Deserialize, Serialize};
use warpguard_error::{Error, Result};
use warpguard_fault::Contents;

/// A judge counts as blind once it has missed wrong data in this many trials, and seen it in none.
pub const BLIND_AFTER: u64 = 20;
/// The share of infinite results from which a reference is useless. Some results are rightly
/// infinite, such as the distances in a graph, but not nearly all.
const MOST_INFINITE: f64 = 0.99;

/// The kinds of invalid experiment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// Some launches can take no faults.
    Uncovered,
    /// CUDA refused a launch without any fault.
    RefusedLaunches,
    /// The fault-free results are mostly NaN or infinite.
    NanReference,
    /// The judge can't see the errors that faults cause.
    BlindJudge,
    /// A replay doesn't give the recorded results.
    ReplayDiffers,
    /// Protection takes a random share of the launches.
    SampledProtection,
}

/// One reason why an experiment is invalid.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invalid {
    pub cause: Cause,
    /// What was found, and the remedy.
    pub detail: String,
}

impl std::fmt::Display for Invalid {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}: {}", self.cause, self.detail)
    }
}

/// Fails unless `invalid` is empty. `asker` is the flag or command that needs a valid experiment.
pub fn require_valid(invalid: &[Invalid], asker: &str) -> Result<()> {
    if invalid.is_empty() {
        return Ok(());
    }
    let list: String = invalid.iter().map(|item| format!("\n  {item}")).collect();
    Err(Error::Target(format!("{asker} needs a valid experiment, and this is none:{list}")))
}

impl Invalid {
    /// `None` unless too many results are NaN or infinite. `contents` is what the host reads of the
    /// kernels' results, without a fault.
    pub fn of_reference(contents: &Contents) -> Option<Invalid> {
        let share = |bytes: u64| bytes as f64 / contents.stored.max(1) as f64;
        let (nan, not_finite) = (share(contents.nan), share(contents.nan + contents.infinite));
        let found = match () {
            () if nan > 0.5 => format!("{} of the results are NaN", percent(nan)),
            () if not_finite >= MOST_INFINITE => {
                format!("{} of the results are infinite or NaN", percent(not_finite))
            }
            () => return None,
        };
        let detail = format!(
            "without any fault, {found}, and most faults leave such a result as it is; use an input that gives numbers, or --dtype if the data is of integers"
        );
        Some(Invalid { cause: Cause::NanReference, detail })
    }

    /// `how` says where the replay of a recording first differs from the recorded results.
    pub fn replay_differs(how: &str) -> Invalid {
        let detail = format!(
            "a replay doesn't give the recorded results, {how}, and no kernel's rounding or scheduling explains that, so faults would hit another computation; if the target is a saved recording, give the program itself, and otherwise look for reads of uninitialised shared or local memory with compute-sanitizer"
        );
        Invalid { cause: Cause::ReplayDiffers, detail }
    }

    pub fn sampled_protection() -> Invalid {
        let detail = "each real run protects other launches, and the trials protect one fixed choice of them; leave out --sample, and give no protection for the rate of the launches that it leaves out";
        Invalid { cause: Cause::SampledProtection, detail: detail.into() }
    }

    pub fn nothing_is_read() -> Invalid {
        let detail = "nothing that the host reads comes from the launches that take faults, so their errors can't show; copy their results back, or choose other launches";
        Invalid { cause: Cause::BlindJudge, detail: detail.into() }
    }

    /// Whether it was found in the trials, and not before them.
    pub fn is_from_trials(&self) -> bool {
        self.cause == Cause::BlindJudge && *self != Invalid::nothing_is_read()
    }

    /// For a judge that has missed wrong data in this many trials, and seen it in none.
    pub fn never_seen(trials: u64) -> Invalid {
        let detail = format!(
            "the host read wrong data in {trials} of the trials, and the judge found none of those wrong; make the program put out its results and any --check test them, or use --judge device"
        );
        Invalid { cause: Cause::BlindJudge, detail }
    }
}
