//! `warpguard harden`.

use crate::inject::Subject;
use crate::out_folder::{BEFORE, OutFolder, Owner, PLAN};
use crate::output::write_json;
use crate::target::Loaded;
use crate::{Session, Target, plan};
use std::path::{Path, PathBuf};
use warpguard_campaign::{
    self as campaign, Error, KernelSummary, Result, Script, Settings, Uncovered,
};
use warpguard_device::DeviceKind;
use warpguard_harden::{
    Candidates, CurvePoint, Goal, Judge, Model, Plan, Summary, Timing, Verified,
};
use warpguard_profile::{Bench, Energy, Grain, Meter, median_times};
use warpguard_protect::{Audit, Choice, Kernels, Policy, Scheme};

/// An earlier verdict keeps its audit until the new one is written.
const NEW_AUDIT: &str = "audit.draft";

pub struct Hardening {
    /// Of both campaigns, with no protection.
    pub settings: Settings,
    pub trials: campaign::Goal,
    pub goal: Goal,
    pub candidates: Candidates,
    /// All that a plan runs with, but for its choice of kernels.
    pub policy: Policy,
}

pub struct Hardened {
    pub summary: Summary,
    pub plan: PathBuf,
    pub report: PathBuf,
}

struct Examiner<'a, 's> {
    session: &'a Session<'a>,
    subject: Subject<'s>,
    asked: &'a Hardening,
    folder: &'a Path,
    /// Of the unprotected program.
    sites: u64,
    /// A process has one GPU device at a time, so it is closed for each campaign.
    bench: Option<Bench<'s>>,
    /// The folder of the latest campaign.
    after: Option<String>,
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
    let Loaded { recording, program } = session.load(target)?;
    let script = Script::new(&recording)?;
    script.require_covered_launch()?;
    session.require_coverage(&script.uncovered())?;
    let subject = Subject { script: &script, program: program.as_ref() };
    let identity = session.identity(subject, &asked.settings)?;
    let mut first =
        OutFolder::find(out, &format!("{}-harden", target.short_name()), Owner::Harden, &identity)?;
    let (before, _) = session.conduct(subject, &identity, |_| asked.trials, &mut first)?;
    let folder = &first.root;

    let mut examiner =
        Examiner { session, subject, asked, folder, sites: before.sites, bench: None, after: None };
    session.observer.stage("profiling");
    let profile = warpguard_profile::profile(examiner.bench()?, &script.targets(&asked.settings)?)?;
    let stage = |text: &str| session.observer.stage(text);
    let mut model =
        warpguard_harden::measure(examiner.bench()?, &script, &before, &asked.candidates, &stage)?;
    let uncovered = [before.uncovered.clone(), unprotectable(&model, &before)].concat();
    session.require_coverage(&uncovered)?;
    let Verified { plan, timing, campaign, sdc_after, removed, rounds, miss } =
        warpguard_harden::search(&mut model, asked.goal, &before, &mut examiner)?;

    let (policy, mut notes) = (examiner.policy(&model, &plan), before.notes.clone());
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
    if plan
        .0
        .iter()
        .flatten()
        .any(|own| own.choice.bound.is_none() && !own.choice.scheme.guarantees_diversity())
    {
        notes.push("the plan's schemes don't guarantee that copies differ in SM and time; for that, add --scheme auto".into());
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
    let summary = Summary {
        version: Summary::VERSION,
        device: session.device.kind,
        goal: asked.goal,
        met: miss.is_none(),
        miss,
        sdc_before: before.sdc_rate,
        sdc_after,
        removed,
        overhead: timing.overhead(),
        protected,
        plan: model.entries(&plan),
        timing,
        energy,
        audit,
        verifications: rounds,
        before: BEFORE.into(),
        after: examiner.after.filter(|_| campaign.is_some()),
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
fn unprotectable(model: &Model, before: &campaign::Summary) -> Vec<Uncovered> {
    let entry = |row: &KernelSummary| {
        let kernel = model.kernels.iter().find(|own| own.mangled == row.mangled)?;
        let reason = format!("it can't be protected: {}", kernel.obstacle.as_ref()?);
        Some(Uncovered { name: kernel.name.clone(), reason, launches: row.launches })
    };
    before.kernels.iter().filter_map(entry).collect()
}

impl<'s> Examiner<'_, 's> {
    fn bench(&mut self) -> Result<&mut Bench<'s>> {
        let Hardening { policy, candidates, .. } = self.asked;
        Ok(match &mut self.bench {
            Some(bench) => bench,
            none => {
                let mut policy = policy.unobserved();
                policy.kernels = Kernels::Matching {
                    pattern: None,
                    choice: Choice::new(candidates.protect, Scheme::Serial),
                };
                none.insert(self.session.bench(self.subject.script, Some(&policy))?)
            }
        })
    }

    fn policy(&self, model: &Model, plan: &Plan) -> Policy {
        let mut policy = self.asked.policy.unobserved();
        policy.kernels = Kernels::Plan(model.entries(plan));
        policy
    }

    fn energy(&mut self, policy: &Policy) -> Result<Option<Energy>> {
        self.session.observer.stage("measuring the plan's energy");
        let bench = self.bench()?;
        let Some(meter) = Meter::find(bench.device().info()) else { return Ok(None) };
        let mut run = || bench.replay(Some(&policy.kernels), Grain::Run).map(drop);
        run().and_then(|()| meter.measure(run))
    }

    /// A program that is too large to audit is still hardened. A broken guarantee is an error.
    fn audit(&mut self, policy: &Policy, notes: &mut Vec<String>) -> Result<Option<Audit>> {
        self.session.observer.stage("auditing the plan");
        let mut policy = policy.clone();
        (policy.audit, policy.audit_sample) = (true, true);
        (self.bench, policy.audit_log) = (None, Some(self.folder.join(NEW_AUDIT)));
        let mut bench = self.session.bench(self.subject.script, Some(&policy))?;
        match bench.replay(Some(&policy.kernels), Grain::Run) {
            Ok(_) => Ok(bench.summary().audit),
            Err(error) if bench.refused => {
                notes.push(format!("the plan is not audited: {error}"));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl Judge for Examiner<'_, '_> {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing> {
        self.session.observer.stage("timing a plan");
        let (kernels, bench) = (Kernels::Plan(model.entries(plan)), self.bench()?);
        if plan.is_empty() {
            let [plain] = median_times(|| Ok([bench.replay(None, Grain::Run)?]))?;
            return Ok(Timing::of([&plain; 2]));
        }
        let both = median_times(|| {
            Ok([bench.replay(None, Grain::Run)?, bench.replay(Some(&kernels), Grain::Run)?])
        })?;
        Ok(Timing::of(both.each_ref()))
    }

    fn inject(&mut self, model: &Model, plan: &Plan, round: u64) -> Result<campaign::Summary> {
        self.bench = None;
        let (policy, own) = (self.policy(model, plan), &self.asked.settings);
        let settings = Settings {
            seed: own.seed.wrapping_add(round),
            protection: Some(policy),
            ..own.clone()
        };
        let identity = self.session.identity(self.subject, &settings)?;
        let mut folder = OutFolder::numbered(&self.folder.join("after"), Owner::Inject, &identity);
        // The verdict scales the rate by the added sites, and its interval with it.
        let goal = |sites: u64| match self.asked.trials {
            campaign::Goal::Margin { margin, at_most } => {
                let margin = margin * (self.sites as f64 / sites as f64).min(1.0);
                campaign::Goal::Margin { margin, at_most }
            }
            trials => trials,
        };
        let (summary, _) = self.session.conduct(self.subject, &identity, goal, &mut folder)?;
        self.after = folder.root.file_name().map(|name| name.to_string_lossy().into_owned());
        Ok(summary)
    }
}
