//! `warpguard harden`: measures a program without protection, searches for the cheapest plan that
//! meets the goal, and writes the plan with its report.

mod evaluator;

use crate::inject::CampaignTarget;
use crate::out_folder::{BEFORE, OutFolder, Owner, PLAN};
use crate::output::write_json;
use crate::target::LoadedTarget;
use crate::validity::{Requirements, validate_max_sdc};
use crate::{Session, Target, plan};
use evaluator::PlanEvaluator;
use std::path::{Path, PathBuf};
use warpguard_device::DeviceKind;
use warpguard_error::{Error, Result};
use warpguard_fault::Group;
use warpguard_harden::{
    Candidates, CurvePoint, Evaluator, Goal, Model, Plan, Summary, Trials, Verified,
};
use warpguard_protect::Policy;
use warpguard_replay::Uncovered;
use warpguard_results::{Gate, KernelSummary, Settings};

/// The audit log is written under this name first, so that an earlier result keeps its own log
/// until the new result is written.
const NEW_AUDIT: &str = "audit.draft";

/// To confirm a cheaper plan, the search may spend as many extra trials as the unprotected program
/// runs in this time, within 1 to 64 times the first campaign's. Protected trials take several times as long.
const SPARE_SECONDS: f64 = 3.0;

pub struct HardenOptions {
    /// The settings of the unprotected campaign. A campaign that verifies a plan adds that plan, and
    /// has another seed.
    pub settings: Settings,
    /// The trials that each campaign begins with. With `margin`, this is their upper limit.
    pub trials: Option<u64>,
    /// Each campaign first runs until its interval reaches no further than this from its rate.
    pub margin: Option<f64>,
    pub goal: Goal,
    pub candidates: Candidates,
    /// The policy that a plan runs under. Its choice of kernels is replaced by the plan's.
    pub policy: Policy,
}

impl HardenOptions {
    /// More than `inject` runs by default, since `harden` must tell a few remaining corruptions
    /// from none.
    const DEFAULT_TRIALS: u64 = 4000;

    /// A campaign's first size, which is doubled where more trials are needed.
    fn base_trials(&self) -> u64 {
        self.trials.filter(|_| self.margin.is_none()).unwrap_or(Self::DEFAULT_TRIALS)
    }

    fn requirements(&self) -> Requirements<'_> {
        Requirements {
            gate: Some("harden"),
            allow_uncovered: self.policy.allow_uncovered.as_deref(),
        }
    }
}

pub struct HardenResult {
    pub summary: Summary,
    pub plan: PathBuf,
    pub report: PathBuf,
}

/// If `out` already holds the unprotected campaign, whole or in part, its trials are reused.
pub fn harden(
    session: &Session,
    target: &Target,
    options: &HardenOptions,
    out: Option<&Path>,
) -> Result<HardenResult> {
    options.settings.validate(matches!(target, Target::Program { .. }))?;
    options.policy.validate().map_err(Error::Input)?;
    validate_max_sdc(options.goal.max_sdc)?;
    let LoadedTarget { recording, program } = session.load(target)?;
    if options.settings.has_several_faults()
        || options.settings.group == Group::Memory && options.settings.hits_elements()
    {
        return Err(Error::Input(
            "harden weighs each kernel or layer by the single faults that start in it; use --group output, without --faults and --bit-error-rate".into(),
        ));
    }
    let protected =
        Settings { protection: Some(options.policy.clone()), ..options.settings.clone() };
    protected.validate(program.is_some())?;
    let script = session.script_for_faults(&recording, &protected)?;
    session.check_script(&script, &options.settings, options.requirements())?;
    let campaign_target = CampaignTarget { script: &script, program: program.as_ref() };
    let identity = session.identity(campaign_target, &options.settings)?;
    let out_folder =
        OutFolder::find(out, &format!("{}-harden", target.short_name()), Owner::Harden, &identity)?;
    let mut evaluator = PlanEvaluator::new(session, campaign_target, options, identity, out_folder);
    let measured =
        warpguard_harden::measure_before(options.goal, options.base_trials(), |effort| {
            evaluator.inject_plain(effort)
        })?;
    let (before, folder) = (evaluator.before().clone(), &evaluator.folder().to_owned());

    session.observer.stage("profiling");
    let profile = warpguard_profile::profile(
        evaluator.bench()?,
        &warpguard_campaign::targets(&script, &options.settings)?,
    )?;
    let stage = |text: &str| session.observer.stage(text);
    let mut model = warpguard_harden::measure(
        evaluator.bench()?,
        &script,
        &before,
        &options.candidates,
        &stage,
    )?;
    let uncovered = [before.uncovered.clone(), unprotectable(&model, &before)].concat();
    session.require_allowed(&uncovered, options.requirements())?;
    let spare = (before.trials_per_second * SPARE_SECONDS) as u64;
    let trials = Trials {
        base: options.base_trials(),
        spare: spare.clamp(options.base_trials(), options.base_trials().saturating_mul(64)),
    };
    let Verified { plan, timing, before: plain, after, removed, rounds, miss } =
        warpguard_harden::search(&mut model, options.goal, measured, trials, &mut evaluator)?;

    let (policy, mut notes) = (evaluator.policy(&model, &plan), evaluator.before().notes.clone());
    let (energy, audit) = match plan.is_empty() {
        true => (profile.energy.clone(), None),
        false => (evaluator.energy(&policy)?, evaluator.audit(&policy, &mut notes)?),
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
    let unhit =
        unhit.filter_map(|row| model.kernels.iter().find(|kernel| kernel.mangled == row.mangled));
    notes.extend(unhit.filter(|kernel| !protected.contains(&kernel.name)).map(|kernel| {
        format!("no fault of the first campaign hit `{}`, so its share is unknown, and it stays unprotected; raise -n", kernel.name)
    }));
    let same_name = model.kernels.iter().filter(|kernel| {
        kernel.code.is_none() && script.kernels.iter().any(|other| other.name == kernel.mangled)
    });
    notes.extend(same_name.map(|kernel| {
        format!("several kernels are named `{}`, so the plan treats them as one, and won't notice if they change", kernel.name)
    }));
    if session.device.kind == DeviceKind::Cpu {
        notes.push("the costs are those of the CPU device, which runs copies one after another; for a GPU's, run this on that GPU".into());
    }
    if !frontier.exact {
        notes.push("the program's kernels follow each other in too many ways to try all plans, so a cheaper one may exist".into());
    }
    let Goal { budget, target, max_sdc } = options.goal;
    let summary = Summary {
        gate: max_sdc.or(target).or(budget).map(|limit| Gate { limit, passed: miss.is_none() }),
        invalid: before.invalid.clone(),
        setup: before.setup.clone(),
        faults: Some(before.faults()),
        crashes_before: Some(plain.crashes()),
        crashes_after: Some(after.crashes()),
        unread_counted: plain.over == warpguard_results::LaunchScope::All,
        unread_launches: before.unread_launches,
        version: Summary::VERSION,
        device: session.device.kind,
        goal: options.goal,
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
        after: evaluator.after.take().filter(|_| !plan.is_empty()),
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
    // An audit that saw no protected launch has written no log.
    let new_log = folder.join(NEW_AUDIT);
    if summary.audit.is_some() && new_log.exists() {
        std::fs::rename(&new_log, &log).map_err(Error::io(&log))?;
    }
    _ = std::fs::remove_file(new_log);
    write_json(&folder.join(Summary::FILE), &summary)?;
    session.observer.stage("writing the report");
    let report = crate::report(std::slice::from_ref(folder), None, None)?.report;
    Ok(HardenResult { summary, plan: folder.join(PLAN), report })
}

/// The chosen kernels that no scheme can protect.
fn unprotectable(model: &Model, before: &warpguard_results::Summary) -> Vec<Uncovered> {
    let entry = |row: &KernelSummary| {
        let kernel = model.kernels.iter().find(|kernel| kernel.mangled == row.mangled)?;
        let reason = format!("it can't be protected: {}", kernel.obstacle.as_ref()?);
        Some(Uncovered { name: kernel.name.clone(), reason, launches: row.launches })
    };
    let layers =
        model.kernels.iter().filter(|layer| layer.is_layer() && !layer.left_out).filter_map(
            |layer| {
                let reason = format!("it can't be protected: {}", layer.obstacle.as_ref()?);
                Some(Uncovered { name: layer.name.clone(), reason, launches: 0 })
            },
        );
    before.kernels.iter().filter_map(entry).chain(layers).collect()
}
