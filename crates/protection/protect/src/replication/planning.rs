//! Plans the replicas of each launch, notes the plan in the summary, and keeps plans for later launches.
//!
//! A *plan* here is a [`ReplicatedLaunch`]: the real launches that make up one protected launch. It
//! is not the user's plan file.

use super::launch::ReplicatedLaunch;
use super::schemes::{Decision, Planner, ReplicaBuilds};
use super::suspicion::Suspicion;
use super::tolerance;
use crate::context::Context;
use crate::method::Request;
use crate::{Choice, Error, KernelProtection, Result, Scheme, Sphere};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::LaunchShape;
use warpguard_ir::analysis::RootSet;

/// The plans that are kept for each kernel.
const MOST_RECENT_PLANS: usize = 8;

#[derive(Default)]
pub struct Plans {
    pub replicas: ReplicaBuilds,
    /// By the kernel's ID, the newest first. Planning takes the host nearly as long as a launch does.
    recent: HashMap<u32, Vec<RecentPlan>>,
    /// The summary's row by the kernel's ID, the decision, and whether the replicas share their inputs.
    rows: HashMap<(u32, Decision, bool), usize>,
}

/// A plan that holds for any launch with this shape, and with pointers in these arguments.
struct RecentPlan {
    key: (LaunchShape, RootSet),
    launch: Arc<ReplicatedLaunch>,
    row: usize,
}

impl Plans {
    pub fn forget(&mut self) {
        self.recent.clear();
        self.rows.clear();
    }

    /// Plans a launch, or reuses a recent plan with the new arguments. Also counts the launch in
    /// the summary.
    pub fn plan(
        &mut self,
        context: &mut Context,
        request: &mut Request,
        suspicion: &Suspicion,
    ) -> Result<Arc<ReplicatedLaunch>> {
        let (id, params) = (request.launch.code.id, request.launch.params);
        let key = (request.launch.shape, request.kernel.pointers(params));
        let can_reuse = context.policy.sample.is_none() && suspicion.suspects.is_empty();
        let recent = self.recent.get_mut(&id).filter(|_| can_reuse);
        if let Some(plan) = recent.and_then(|plans| plans.iter_mut().find(|plan| plan.key == key)) {
            if plan.launch.params != params {
                params.clone_into(&mut Arc::make_mut(&mut plan.launch).params);
            }
            context.report.count_launch(plan.row);
            return Ok(plan.launch.clone());
        }
        let (launch, decision) = self.plan_anew(context, request, suspicion)?;
        let (shares_inputs, launch) = (launch.outputs.is_some(), Arc::new(launch));
        let row = *self.rows.entry((id, decision, shares_inputs)).or_insert_with(|| {
            context.report.summary.row(describe(request, decision, shares_inputs))
        });
        if can_reuse && request.choice.sphere == Sphere::All && launch.tolerance.is_none() {
            let plans = self.recent.entry(id).or_default();
            plans.insert(0, RecentPlan { key, launch: launch.clone(), row });
            plans.truncate(MOST_RECENT_PLANS);
        }
        context.report.count_launch(row);
        Ok(launch)
    }

    fn plan_anew(
        &mut self,
        context: &mut Context,
        request: &mut Request,
        suspicion: &Suspicion,
    ) -> Result<(ReplicatedLaunch, Decision)> {
        let tolerance = tolerance::for_launch(context, request).map_err(Error::Refused)?;
        let Request { launch, choice, number, .. } = *request;
        let shares_inputs = choice.sphere == Sphere::Outputs && choice.scheme != Scheme::Cpu;
        let outputs = shares_inputs
            .then(|| {
                request.kernel.outputs(launch.params, launch.code.prepared, &context.program.memory)
            })
            .flatten();
        // The sample's high bits have chosen this launch, so they aren't random any more.
        let random = context.policy.sample.map(|sample| u64::from(sample.random(number) as u32));
        let sms = context.device.info().sm_count;
        Planner {
            device: context.device,
            builds: context.builds,
            replicas: &mut self.replicas,
            policy: context.policy,
            kernel: request.kernel,
            launch,
            choice,
            outputs,
            avoided: suspicion.avoided(),
            rotation: random
                .map_or(0, |random| suspicion.rotation(sms, choice.protect.copies(), random)),
        }
        .plan(tolerance)
    }
}

/// The summary's row for launches that were planned in this way.
fn describe(request: &Request, decision: Decision, shares_inputs: bool) -> KernelProtection {
    let Decision { scheme, class, reshaping, note } = decision;
    let why_not_shared =
        (request.choice.sphere == Sphere::Outputs && !shares_inputs).then_some(match scheme {
            Scheme::Cpu => "the CPU device needs its own copy of the inputs",
            _ => "its outputs can't be told from its inputs, so each replica has a copy of both",
        });
    let note = note
        .into_iter()
        .chain(why_not_shared)
        .map(String::from)
        .reduce(|all, next| all + "; " + &next);
    let sphere = if shares_inputs { Sphere::Outputs } else { Sphere::All };
    let row = KernelProtection { class, reshaping, note, ..request.kernel.row() };
    KernelProtection::of(Choice { scheme, sphere, ..request.choice }, row)
}
