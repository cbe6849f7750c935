//! `warpguard harden`.

mod examiner;

use crate::inject::Subject;
use crate::out_folder::{BEFORE, OutFolder, Owner, PLAN};
use crate::output::write_json;
use crate::target::Loaded;
use crate::validity::{Demands, require_limit};
use crate::{Session, Target, plan};
use examiner::Examiner;
use std::path::{Path, PathBuf};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_harden::{
    Candidates, CurvePoint, Goal, Judge, Model, Plan, Summary, Trials, Verified,
};
use warpguard_protect::Policy;
use warpguard_replay::{Script, Uncovered};
use warpguard_results::{Gate, KernelSummary, Settings};

/// An earlier verdict keeps its audit until the new one is written.
const NEW_AUDIT: &str = "audit.draft";

/// A cheaper plan is worth the trials that the unprotected program runs in this time. Protected ones take
/// several times as long.
const SPARE_SECONDS: f64 = 3.0;

pub struct Hardening {
    /// Of both campaigns, with no protection.
    pub settings: Settings,
    /// The trials that each campaign begins with, or the margin that it first reaches with at most those.
    pub trials: Option<u64>,
    pub margin: Option<f64>,
    pub goal: Goal,
    pub candidates: Candidates,
    /// All that a plan runs with, but for its choice of kernels.
    pub policy: Policy,
}

impl Hardening {
    /// `harden` must tell a few corruptions that are left from none.
    const USUAL_TRIALS: u64 = 4000;

    /// The size of a campaign that is doubled where more trials are needed.
    fn base(&self) -> u64 {
        self.trials.filter(|_| self.margin.is_none()).unwrap_or(Self::USUAL_TRIALS)
    }

    fn demands(&self) -> Demands<'_> {
        Demands { gate: Some("harden"), allow_uncovered: self.policy.allow_uncovered.as_deref() }
    }
}

pub struct Hardened {
    pub summary: Summary,
    pub plan: PathBuf,
    pub report: PathBuf,
}

/// A folder that holds the first campaign already, whole or in part, saves that work.
pub fn harden(
    session: &Session,
    target: &Target,
    asked: &Hardening,
    out: Option<&Path>,
) -> Result<Hardened> {
    asked.settings.validate(matches!(target, Target::Program { .. }))?;
    asked.policy.validate().map_err(Error::Input)?;
    require_limit(asked.goal.max_sdc)?;
    let Loaded { recording, program } = session.load(target)?;
    let script = Script::new(&recording)?;
    session.admit(&script, &asked.settings, asked.demands())?;
    let subject = Subject { script: &script, program: program.as_ref() };
    let identity = session.identity(subject, &asked.settings)?;
    let first =
        OutFolder::find(out, &format!("{}-harden", target.short_name()), Owner::Harden, &identity)?;
    let mut examiner = Examiner::new(session, subject, asked, identity, first);
    let measured = warpguard_harden::measure_before(asked.goal, asked.base(), |effort| {
        examiner.inject_plain(effort)
    })?;
    let (before, folder) = (examiner.before().clone(), &examiner.folder().to_owned());

    session.observer.stage("profiling");
    let profile = warpguard_profile::profile(
        examiner.bench()?,
        &warpguard_campaign::targets(&script, &asked.settings)?,
    )?;
    let stage = |text: &str| session.observer.stage(text);
    let mut model =
        warpguard_harden::measure(examiner.bench()?, &script, &before, &asked.candidates, &stage)?;
    let uncovered = [before.uncovered.clone(), unprotectable(&model, &before)].concat();
    session.require_allowed(&uncovered, asked.demands())?;
    let spare = (before.trials_per_second * SPARE_SECONDS) as u64;
    let trials = Trials {
        base: asked.base(),
        spare: spare.clamp(asked.base(), asked.base().saturating_mul(64)),
    };
    let Verified { plan, timing, before: plain, after, removed, rounds, miss } =
        warpguard_harden::search(&mut model, asked.goal, measured, trials, &mut examiner)?;

    let (policy, mut notes) = (examiner.policy(&model, &plan), examiner.before().notes.clone());
    let (energy, audit) = match plan.is_empty() {
        true => (profile.energy.clone(), None),
        false => (examiner.energy(&policy)?, examiner.audit(&policy, &mut notes)?),
    };
    let names = |plan: &Plan| {
        let protected = model.entries(plan).into_iter().filter(|entry| entry.choice.is_some());
        protected.map(|entry| entry.name).collect::<Vec<_>>()
    };
    let frontier = model.frontier();
    let point = |plan| CurvePoint {
        overhead: model.overhead(plan),
        removed: model.removed(plan),
        protected: names(plan),
    };
    if timing.is_impossible() {
        notes.push("even with more runs, the protected run was measured as faster than the plain one, so the machine's noise hides its cost".into());
    }
    let protected = names(&plan);
    let unhit = before.kernels.iter().filter(|row| row.sites > 0 && row.trials == 0);
    let unhit = unhit.filter_map(|row| model.kernels.iter().find(|own| own.mangled == row.mangled));
    notes.extend(unhit.filter(|own| !protected.contains(&own.name)).map(|own| {
        format!("no fault of the first campaign hit `{}`, so its share is unknown, and it stays unprotected; raise -n", own.name)
    }));
    let shared = model.kernels.iter().filter(|own| !own.mangled.is_empty() && own.code.is_none());
    notes.extend(shared.map(|own| {
        format!("several kernels are named `{}`, so the plan treats them as one, and won't notice if they change", own.name)
    }));
    if session.device.kind == DeviceKind::Cpu {
        notes.push("the costs are those of the CPU device, which runs copies one after another; for a GPU's, run this on that GPU".into());
    }
    if !frontier.exact {
        notes.push("the program's kernels follow each other in too many ways to try all plans, so a cheaper one may exist".into());
    }
    let Goal { budget, target, max_sdc } = asked.goal;
    let summary = Summary {
        gate: max_sdc.or(target).or(budget).map(|limit| Gate { limit, passed: miss.is_none() }),
        invalid: before.invalid.clone(),
        setup: before.setup.clone(),
        faults: Some(before.faults()),
        crashes_before: Some(plain.crashes()),
        crashes_after: Some(after.crashes()),
        unread_counted: plain.over == warpguard_results::Over::All,
        unread_launches: before.unread_launches,
        version: Summary::VERSION,
        device: session.device.kind,
        goal: asked.goal,
        met: miss.is_none(),
        miss,
        sdc_before: plain.rate(),
        sdc_after: after.rate(),
        removed,
        overhead: timing.overhead(),
        protected,
        plan: model.entries(&plan),
        timing,
        energy,
        audit,
        verifications: rounds,
        before: BEFORE.into(),
        after: examiner.after.take().filter(|_| !plan.is_empty()),
        curve: frontier.plans.iter().map(point).collect(),
        exact: frontier.exact,
        model,
        profile,
        covered: before.covered,
        launches_left_out: before.launches_left_out,
        uncovered,
        notes,
    };
    if let Some(kept) = plan::write(&folder.join(PLAN), &summary, &policy)? {
        session.observer.note(&format!("the plan that was there is now {}", kept.display()));
    }
    let log = folder.join(Summary::AUDIT);
    _ = std::fs::remove_file(&log);
    _ = match summary.audit {
        Some(_) => std::fs::rename(folder.join(NEW_AUDIT), &log),
        None => std::fs::remove_file(folder.join(NEW_AUDIT)),
    };
    write_json(&folder.join(Summary::FILE), &summary)?;
    session.observer.stage("writing the report");
    let report = crate::report(std::slice::from_ref(folder), None, None)?.report;
    Ok(Hardened { summary, plan: folder.join(PLAN), report })
}

/// The chosen kernels that no scheme serves.
fn unprotectable(model: &Model, before: &warpguard_results::Summary) -> Vec<Uncovered> {
    let entry = |row: &KernelSummary| {
        let kernel = model.kernels.iter().find(|own| own.mangled == row.mangled)?;
        let reason = format!("it can't be protected: {}", kernel.obstacle.as_ref()?);
        Some(Uncovered { name: kernel.name.clone(), reason, launches: row.launches })
    };
    before.kernels.iter().filter_map(entry).collect()
}
