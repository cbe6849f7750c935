//! Checks what protection did against what was asked, so that no kernel is left out unnoticed.

use crate::Session;
use std::collections::HashSet;
use warpguard_error::{Error, Result};
use warpguard_protect::{Kernels, PlanEntry, Policy, Summary, uncovered_message};
use warpguard_ptx::spellings;
use warpguard_replay::Work;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::Settings;

/// The settings for runs with faults, which drop audits, deadlines and self-tests. Kernels with
/// hooks for faults are far slower than the program's, so their times mean nothing.
pub fn for_faults(session: &Session, settings: &Settings) -> Settings {
    if settings.protection.as_ref().is_some_and(|policy| policy.audit || policy.deadline.is_some())
    {
        session.observer.note("runs with faults are neither timed nor audited; --deadline only makes each launch be voted on");
    }
    if settings.protection.as_ref().is_some_and(|policy| policy.self_test.is_some()) {
        session.observer.note("runs with faults leave out the self-test");
    }
    Settings {
        protection: settings.protection.as_ref().map(Policy::unobserved),
        ..settings.clone()
    }
}

/// The uncovered kernels that `--allow-uncovered` doesn't name.
pub fn not_allowed(policy: Option<&Policy>, uncovered: &[Uncovered]) -> Vec<Uncovered> {
    let is_allowed = |name| policy.is_some_and(|policy| policy.allows_uncovered(name));
    uncovered.iter().filter(|kernel| !is_allowed(&kernel.name)).cloned().collect()
}

/// Fails if a recording has a launch whose code it can't run, and which the policy would protect.
pub fn require_coverable(policy: &Policy, script: &Script) -> Result<()> {
    let wanted = (0..).zip(&script.launches).filter(|(number, _)| policy.wants(*number));
    let opaque = wanted.filter_map(|(_, launch)| match &launch.work {
        Work::Opaque(opaque) => Some(opaque),
        Work::Kernel(_) => None,
    });
    let mut kernels = opaque.filter(|opaque| !opaque.name.starts_with("cuMemcpy"));
    match kernels.find(|opaque| !policy.admits_uncovered(&opaque.name)) {
        Some(opaque) => {
            let reason = format!(
                "{}. A black box is protected only in the program itself, and not in a replay",
                opaque.reason
            );
            Err(Error::Target(uncovered_message(&opaque.name, &reason)))
        }
        None => Ok(()),
    }
}

/// Fails if a replay left a kernel unprotected that the policy doesn't allow to be.
pub fn require_admitted(policy: &Policy, summary: &Summary) -> Result<()> {
    for row in summary.kernels.iter().filter(|row| !policy.admits_uncovered(&row.mangled)) {
        if let Some(reason) = &row.uncovered {
            return Err(Error::Target(uncovered_message(&row.mangled, reason)));
        }
    }
    Ok(())
}

/// Fails if these settings, which are for a replay or for faults, have `--plant`.
pub fn require_no_plant(settings: &Settings) -> Result<()> {
    match settings.protection.as_ref().is_some_and(|policy| !policy.plant.is_empty()) {
        true => Err(Error::Input("--plant is only for `run -- PROGRAM`, without --fault".into())),
        false => Ok(()),
    }
}

/// Fails if a run has planted fewer corruptions than were asked for.
pub fn require_planted(policy: &Policy, summary: &Summary) -> Result<()> {
    let Some(left) = policy.plant.get(summary.planted as usize) else { return Ok(()) };
    Err(Error::Input(format!(
        "--plant {} has planted nothing, since no protected black box has changed memory from that \
         launch on; give an earlier launch",
        left.launch
    )))
}

/// The message for a protected run that ended because a kernel faulted.
pub fn kernel_faulted(policy: &Policy, fault: &str) -> String {
    let has_replicas = policy.choices().iter().all(|choice| choice.protect.has_replicas());
    let hint =
        if policy.guard || !has_replicas { "" } else { ". --guard contains a replica that faults" };
    format!("a kernel faulted: {fault}{hint}")
}

/// Fails if a run protected nothing, or if its plan is that of another program.
pub fn require_any_protected(
    policy: &Policy,
    summary: &Summary,
    opaque: &[Uncovered],
) -> Result<()> {
    let mut names: Vec<&str> = summary.kernels.iter().map(|row| row.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    let names = names.join(", ");
    let is_absent = |layer: &&PlanEntry| {
        layer.choice.is_some() && !layer.name.is_empty() && !summary.layers.contains(&layer.name)
    };
    if let Some(PlanEntry { name, .. }) = policy.layers().iter().find(is_absent) {
        return Err(Error::Target(format!(
            "the plan protects the layer `{name}`, but no launch lay in an NVTX range of that name. \
             A PyTorch program must call warpguard.name_layers(model)"
        )));
    } else if let (Kernels::Plan(entries), []) = (&policy.kernels, policy.layers()) {
        let launched: HashSet<String> =
            summary.kernels.iter().flat_map(|row| spellings(&row.mangled)).collect();
        let absent =
            entries.iter().find(|entry| entry.choice.is_some() && !launched.contains(&entry.name));
        if let Some(entry) = absent {
            return Err(Error::Target(format!(
                "the plan protects `{}`, but no such kernel was launched; the program's kernels are: {names}",
                entry.name
            )));
        }
    }
    let unprotectable = Uncovered::by_protection(summary);
    let pattern = match &policy.kernels {
        Kernels::Matching { pattern, .. } => pattern,
        // A plan may ask for nothing.
        Kernels::Plan(_) if unprotectable.is_empty() => return Ok(()),
        Kernels::Plan(_) => &None,
    };
    match (unprotectable.first().or(opaque.first().filter(|_| names.is_empty())), pattern) {
        _ if summary.protected_launches > 0 => Ok(()),
        (Some(Uncovered { name, reason, .. }), _) => {
            Err(Error::Target(format!("no launch was protected. `{name}`: {reason}")))
        }
        (None, Some(pattern)) if policy.launches.is_none() => Err(Error::Input(format!(
            "--kernel `{pattern}` matches no kernel, so nothing was protected; choose from {names}"
        ))),
        _ => Err(Error::Input(
            "--launch selects no launch of a chosen kernel, so nothing was protected".into(),
        )),
    }
}

impl Session<'_> {
    /// Notes that kernels have changed since the plan was made, or fails under `--strict`. The
    /// plan's choices were measured and verified for the old code.
    pub(crate) fn require_unchanged(&self, summary: &Summary) -> Result<()> {
        let mut names: Vec<&str> =
            summary.kernels.iter().filter(|row| row.changed).map(|row| &*row.name).collect();
        names.dedup();
        let problem = format!(
            "the plan was made for other code of `{}`; run `harden` again",
            names.join("`, `")
        );
        if names.is_empty() {
            return Ok(());
        } else if self.strict {
            return Err(Error::Target(problem));
        }
        self.observer.note(&problem);
        Ok(())
    }
}
