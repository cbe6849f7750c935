//! Times plans and runs their campaigns on behalf of the search in `warpguard_harden`.

use super::{HardenOptions, NEW_AUDIT};
use crate::Session;
use crate::inject::CampaignTarget;
use crate::out_folder::{OutFolder, Owner};
use std::path::Path;
use warpguard_error::Result;
use warpguard_harden::{CampaignSize, Evaluator, Measured, Model, Plan, Timing};
use warpguard_profile::{Bench, Energy, Granularity, Meter, median_times, median_times_until};
use warpguard_protect::{Audit, Choice, Kernels, Policy, Scheme};
use warpguard_results::{Identity, Settings};

pub struct PlanEvaluator<'a, 's> {
    session: &'a Session<'a>,
    campaign_target: CampaignTarget<'s>,
    options: &'a HardenOptions,
    /// The identity of the unprotected campaign.
    identity: Identity,
    out_folder: OutFolder,
    /// The latest summary of the unprotected campaign.
    before: Option<warpguard_results::Summary>,
    /// The device for timing. It is closed before each campaign, since a process can have only one
    /// GPU device open.
    bench: Option<Bench<'s>>,
    /// The folder of the latest protected campaign.
    pub after: Option<String>,
}

impl<'a, 's> PlanEvaluator<'a, 's> {
    pub fn new(
        session: &'a Session<'a>,
        campaign_target: CampaignTarget<'s>,
        options: &'a HardenOptions,
        identity: Identity,
        out_folder: OutFolder,
    ) -> Self {
        PlanEvaluator {
            session,
            campaign_target,
            options,
            identity,
            out_folder,
            before: None,
            bench: None,
            after: None,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.out_folder.root
    }

    pub fn before(&self) -> &warpguard_results::Summary {
        self.before.as_ref().expect("the unprotected campaign comes first")
    }

    fn goal(&self, CampaignSize { trials, tail }: CampaignSize) -> warpguard_results::Goal {
        let (trials, margin) = match (trials, self.options.margin) {
            (None, Some(margin)) => (self.options.trials, Some(margin)),
            _ => (trials.or(Some(self.options.base_trials())), None),
        };
        warpguard_results::Goal { trials, margin, margin_per_run: true, tail, ..Default::default() }
    }

    /// The device for timing, which is opened if it isn't open.
    pub fn bench(&mut self) -> Result<&mut Bench<'s>> {
        let HardenOptions { policy, candidates, .. } = self.options;
        Ok(match &mut self.bench {
            Some(bench) => bench,
            none => {
                let mut policy = policy.unobserved();
                policy.kernels = Kernels::Matching {
                    pattern: None,
                    choice: Choice::new(candidates.protect, Scheme::Serial),
                };
                none.insert(self.session.bench(self.campaign_target.script, Some(&policy))?)
            }
        })
    }

    pub fn policy(&self, model: &Model, plan: &Plan) -> Policy {
        let mut policy = self.options.policy.unobserved();
        policy.kernels = Kernels::Plan(model.entries(plan));
        policy
    }

    /// Measures a run's energy under `policy`. Returns `None` if the device has no meter.
    pub fn energy(&mut self, policy: &Policy) -> Result<Option<Energy>> {
        self.session.observer.stage("measuring the plan's energy");
        let bench = self.bench()?;
        let Some(meter) = Meter::find(bench.device().info()) else { return Ok(None) };
        let mut run = || bench.replay(Some(&policy.kernels), Granularity::Run).map(drop);
        run().and_then(|()| meter.measure(run))
    }

    /// Runs the plan once with an audit. A broken guarantee is an error. A program that is too
    /// large to audit gets a note and `None`, and is still hardened.
    pub fn audit(&mut self, policy: &Policy, notes: &mut Vec<String>) -> Result<Option<Audit>> {
        self.session.observer.stage("auditing the plan");
        let mut policy = policy.clone();
        (policy.audit, policy.audit_sample) = (true, true);
        (self.bench, policy.audit_log) = (None, Some(self.folder().join(NEW_AUDIT)));
        let mut bench = self.session.bench(self.campaign_target.script, Some(&policy))?;
        match bench.replay(Some(&policy.kernels), Granularity::Run) {
            Ok(_) => Ok(bench.summary().audit),
            Err(error) if bench.refused => {
                notes.push(format!("the plan is not audited: {error}"));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

impl Evaluator for PlanEvaluator<'_, '_> {
    fn time(&mut self, model: &Model, plan: &Plan) -> Result<Timing> {
        self.session.observer.stage("timing a plan");
        let budget = self.options.goal.budget;
        let (kernels, bench) = (Kernels::Plan(model.entries(plan)), self.bench()?);
        if plan.is_empty() {
            let [plain] = median_times(|| Ok([bench.replay(None, Granularity::Run)?]))?;
            return Ok(Timing::unchanged(&plain));
        }
        let measure = || {
            Ok([
                bench.replay(None, Granularity::Run)?,
                bench.replay(Some(&kernels), Granularity::Run)?,
            ])
        };
        let both = median_times_until(measure, |both| Timing::of(both.each_ref()).settles(budget))?;
        Ok(Timing::of(both.each_ref()))
    }

    fn inject(
        &mut self,
        model: &Model,
        plan: &Plan,
        round: u64,
        effort: CampaignSize,
    ) -> Result<Measured> {
        self.bench = None;
        let (mut policy, unprotected) = (self.policy(model, plan), &self.options.settings);
        policy.allow_uncovered = None;
        let settings = Settings {
            seed: unprotected.seed.wrapping_add(round),
            protection: Some(policy),
            ..unprotected.clone()
        };
        let identity = self.session.identity(self.campaign_target, &settings)?;
        let mut folder =
            OutFolder::numbered(&self.folder().join("after"), Owner::Inject, &identity);
        let (goal, requirements) = (self.goal(effort), self.options.requirements());
        let (summary, _) = self.session.run_campaign(
            self.campaign_target,
            &identity,
            goal,
            requirements,
            &mut folder,
        )?;
        self.after = folder.root.file_name().map(|name| name.to_string_lossy().into_owned());
        Ok(Measured::new(summary.strata, summary.tail))
    }

    fn inject_plain(&mut self, effort: CampaignSize) -> Result<Measured> {
        self.bench = None;
        let (goal, requirements) = (self.goal(effort), self.options.requirements());
        let (summary, _) = self.session.run_campaign(
            self.campaign_target,
            &self.identity,
            goal,
            requirements,
            &mut self.out_folder,
        )?;
        // Only the unprotected campaign has enough corrupted data to tell whether the judge sees
        // it.
        requirements.require(&summary.invalid, self.session.strict)?;
        let summary = self.before.insert(summary);
        Ok(Measured::new(summary.strata.clone(), summary.tail))
    }
}
