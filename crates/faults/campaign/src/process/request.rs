//! What a run of the real program is told about the baseline and about its fault.

use super::Rerun;
use crate::baseline::Baseline;
use serde::Serialize;
use std::path::Path;
use warpguard_error::{Error, Result};
use warpguard_fault::{
    Answers, Damage, ExpectedCall, Fault, SiteSelection, TrialConfig, TrialRequest,
};
use warpguard_launcher::Mode;
use warpguard_replay::{Script, Step, Work};
use warpguard_results::{Judge, Settings};

pub(super) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value)
        .map_err(|error| Error::Tool(format!("{}: {error}", path.display())))?;
    std::fs::write(path, json).map_err(Error::io(path))
}

/// What the shim needs to know of the baseline.
pub(super) fn config(
    script: &Script,
    settings: &Settings,
    baseline: &Baseline,
    sites: &[Option<SiteSelection>],
    scratch: &Path,
) -> TrialConfig {
    let expected_call = |step: &Step| match *step {
        Step::Change(_) => None,
        Step::Read(index) if script.reads[index].implied => {
            Some(ExpectedCall::Final(baseline.reads[index]))
        }
        Step::Read(index) => Some(ExpectedCall::Read(baseline.reads[index])),
        Step::Launch(index) => Some(match &script.launches[index].work {
            Work::Opaque(opaque) => ExpectedCall::Opaque { digest: opaque.digest },
            Work::Kernel(call) => ExpectedCall::Launch {
                kernel: call.kernel,
                shape: call.shape,
                limits: baseline.limits(script, index),
                printed: baseline.launches[index].printed,
            },
        }),
    };
    let names = || script.kernels.iter().map(|kernel| kernel.name.clone());
    TrialConfig {
        events: script.steps.iter().filter_map(expected_call).collect(),
        exposed: script.exposures(),
        reference: scratch.join(Rerun::REFERENCE),
        kernels: names().collect(),
        targets: names()
            .zip(sites)
            .filter(|(_, sites)| sites.is_some())
            .map(|(name, _)| name)
            .collect(),
        sites: settings.selection(),
        other_limits: baseline.other_limits(),
        tolerance: settings.tolerance,
        to_the_end: settings.judge != Judge::Device,
        gives_crashes: gives_crashes(settings),
        unguarded: settings.unguarded,
        answered_calls: None,
        protection: (settings.protection.clone())
            .zip(baseline.protection.as_ref().map(|protection| protection.limits.to_vec())),
    }
}

/// Whether a kernel's crash is the program's to handle. Under protection, it ends the program.
pub(crate) fn gives_crashes(settings: &Settings) -> bool {
    settings.judge != Judge::Device && settings.protection.is_none()
}

/// A fault, with what a run of the real program can't find out about it.
#[derive(Clone)]
pub struct TrialFault {
    pub fault: Fault,
    pub damage: Option<Damage>,
    pub may_reach_black_boxes: bool,
    pub answers: Option<Answers>,
}

/// Writes the request for one run into its folder `files`. Returns it, with the shim's mode that
/// names it.
pub(super) fn write_request(
    config: &Path,
    fault: Option<&TrialFault>,
    files: &Path,
) -> Result<(TrialRequest, Mode)> {
    let request = TrialRequest {
        config: config.to_owned(),
        fault: fault.map(|trial| trial.fault),
        damage: fault.and_then(|trial| trial.damage.clone()),
        may_reach_black_boxes: fault.is_some_and(|trial| trial.may_reach_black_boxes),
        answers: fault.and_then(|trial| trial.answers.clone()),
        evidence: files.join("evidence.json"),
    };
    let path = files.join("trial-request.json");
    write_json(&path, &request)?;
    Ok((request, Mode::Trial { order: path }))
}
