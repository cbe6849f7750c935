//! Times plans and runs campaigns, as the search of `harden` asks.

use super::{Hardening, NEW_AUDIT};
use crate::Session;
use crate::inject::Subject;
use crate::out_folder::{OutFolder, Owner};
use std::path::Path;
use warpguard_error::Result;
use warpguard_harden::{Effort, Judge, Measured, Model, Plan, Timing};
use warpguard_profile::{Bench, Energy, Grain, Meter, median_times, median_times_until};
use warpguard_protect::{Audit, Choice, Kernels, Policy, Scheme};
use warpguard_results::{Identity, Settings};

pub struct Examiner<'a, 's> {
    session: &'a Session<'a>,
    subject: Subject<'s>,
    asked: &'a Hardening,
    /// The unprotected campaign, and its latest summary.
    identity: Identity,
    first: OutFolder,
    before: Option<warpguard_results::Summary>,
    /// A process has one GPU device at a time, so it is closed for each campaign.
    bench: Option<Bench<'s>>,
    /// The folder of the latest protected campaign.
    pub after: Option<String>,
}

impl<'a, 's> Examiner<'a, 's> {
    pub fn new(
        session: &'a Session<'a>,
        subject: Subject<'s>,
        asked: &'a Hardening,
        identity: Identity,
        first: OutFolder,
    ) -> Self {
        Examiner {
            session,
            subject,
            asked,
            identity,
            first,
            before: None,
            bench: None,
            after: None,
        }
    }

    pub fn folder(&self) -> &Path {
        &self.first.root
    }

    pub fn before(&self) -> &warpguard_results::Summary {
        self.before.as_ref().expect("the unprotected campaign comes first")
    }

    fn goal(&self, Effort { trials, tail }: Effort) -> warpguard_results::Goal {
        let (trials, margin) = match (trials, self.asked.margin) {
            (None, Some(margin)) => (self.asked.trials, Some(margin)),
            _ => (trials.or(Some(self.asked.base())), None),
        };
        warpguard_results::Goal { trials, margin, margin_per_run: true, limit: None, tail }
    }

    pub fn bench(&mut self) -> Result<&mut Bench<'s>> {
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

    pub fn policy(&self, model: &Model, plan: &Plan) -> Policy {
        let mut policy = self.asked.policy.unobserved();
        policy.kernels = Kernels::Plan(model.entries(plan));
        policy
    }

    pub fn energy(&mut self, policy: &Policy) -> Result<Option<Energy>> {
        self.session.observer.stage("measuring the plan's energy");
        let bench = self.bench()?;
        let Some(meter) = Meter::find(bench.device().info()) else { return Ok(None) };
        let mut run = || bench.replay(Some(&policy.kernels), Grain::Run).map(drop);
        run().and_then(|()| meter.measure(run))
    }

    /// A program that is too large to audit is still hardened. A broken guarantee is an error.
    pub fn audit(&mut self, policy: &Policy, notes: &mut Vec<String>) -> Result<Option<Audit>> {
        self.session.observer.stage("auditing the plan");
        let mut policy = policy.clone();
        (policy.audit, policy.audit_sample) = (true, true);
        (self.bench, policy.audit_log) = (None, Some(self.folder().join(NEW_AUDIT)));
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
        let budget = self.asked.goal.budget;
        let (kernels, bench) = (Kernels::Plan(model.entries(plan)), self.bench()?);
        if plan.is_empty() {
            let [plain] = median_times(|| Ok([bench.replay(None, Grain::Run)?]))?;
            return Ok(Timing::unchanged(&plain));
        }
        let measure =
            || Ok([bench.replay(None, Grain::Run)?, bench.replay(Some(&kernels), Grain::Run)?]);
        let both = median_times_until(measure, |both| Timing::of(both.each_ref()).settles(budget))?;
        Ok(Timing::of(both.each_ref()))
    }

    fn inject(
        &mut self,
        model: &Model,
        plan: &Plan,
        round: u64,
        effort: Effort,
    ) -> Result<Measured> {
        self.bench = None;
        let (mut policy, own) = (self.policy(model, plan), &self.asked.settings);
        policy.allow_uncovered = None;
        let settings = Settings {
            seed: own.seed.wrapping_add(round),
            protection: Some(policy),
            ..own.clone()
        };
        let identity = self.session.identity(self.subject, &settings)?;
        let mut folder =
            OutFolder::numbered(&self.folder().join("after"), Owner::Inject, &identity);
        let (goal, demands) = (self.goal(effort), self.asked.demands());
        let (summary, _) =
            self.session.conduct(self.subject, &identity, goal, demands, &mut folder)?;
        self.after = folder.root.file_name().map(|name| name.to_string_lossy().into_owned());
        Ok(Measured::new(summary.strata, summary.tail))
    }

    fn inject_plain(&mut self, effort: Effort) -> Result<Measured> {
        self.bench = None;
        let (goal, demands) = (self.goal(effort), self.asked.demands());
        let (summary, _) =
            self.session.conduct(self.subject, &self.identity, goal, demands, &mut self.first)?;
        // Only this campaign has enough wrong data to tell whether the judge sees it.
        demands.require(&summary.invalid, self.session.strict)?;
        let summary = self.before.insert(summary);
        Ok(Measured::new(summary.strata.clone(), summary.tail))
    }
}
