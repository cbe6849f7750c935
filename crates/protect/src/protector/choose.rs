//! Chooses how a launch is protected, and notes that in the summary.

use super::{Protector, Verdict};
use crate::builds::Builds;
use crate::memory::Layout;
use crate::plan::{Call, Kernel};
use crate::range::Checked;
use crate::schemes::{Decision, Planner};
use crate::vote::Leeway;
use crate::work::Work;
use crate::{Choice, Error, KernelProtection, Kernels, Policy, Redundancy, Result, Scheme, Sphere};
use std::sync::Arc;
use warpguard_device::Device;

pub(super) enum Planned {
    Replicas(Arc<Work>),
    Checked(Checked),
    Plain(Verdict),
}

/// For a launch that the policy wants. The error is why it can't be protected, unless it is left out on purpose.
fn choose(
    kernel: &mut Kernel,
    call: &Call,
    builds: &mut Builds,
    memory: &Layout,
    policy: &Policy,
) -> std::result::Result<(Choice, Option<Leeway>), Option<String>> {
    let choice = kernel.choice.clone().map_err(Some)?.ok_or(None)?;
    if choice.protect != Redundancy::Range {
        return kernel.leeway(call, memory, policy).map(|own| (choice, own)).map_err(Some);
    }
    let obstacle = match builds.checked(call.kernel, call.prepared, policy.clamp) {
        None => "range checks only tensor cores, and it uses none; give it dmr in a plan",
        Some(_) if kernel.traits.prints || call.shape.cooperative => {
            "it prints or is cooperative, so range can't run it again; use dmr"
        }
        Some(_) => return Ok((Choice::range(choice.bound), None)),
    };
    Err(Some(obstacle.into()))
}

fn named(kernel: &Kernel) -> KernelProtection {
    KernelProtection {
        name: kernel.name.clone(),
        mangled: kernel.mangled.clone(),
        changed: kernel.changed,
        ..Default::default()
    }
}

impl Protector {
    /// An earlier run of the program has done the next launch. If it has a `call`, the summary notes what this
    /// run would have made of it.
    pub fn skip_launch(&mut self, call: Option<&Call>) {
        let Protector { policy, state, summary, builds, kernels, .. } = self;
        let wanted = policy.wants(state.launches);
        state.launches += 1;
        let Some(call) = call else { return };
        let kernel =
            kernels.entry(call.kernel).or_insert_with(|| Kernel::new(call.prepared, policy));
        let chosen =
            if wanted { choose(kernel, call, builds, &state.memory, policy) } else { Err(None) };
        let row = KernelProtection {
            protect: chosen.as_ref().ok().map(|own| own.0.protect),
            uncovered: chosen.err().flatten(),
            ..named(kernel)
        };
        if !summary.skipped.contains(&row) {
            summary.skipped.push(row);
        }
    }

    /// The summary counts the launch, however it is to run.
    pub(super) fn plan(
        &mut self,
        device: &dyn Device,
        call: &Call,
        number: u64,
    ) -> Result<Planned> {
        let new = u64::from(!std::mem::take(&mut self.continues));
        let Protector { policy, state, summary, builds, kernels, rows, .. } = self;
        let kernel =
            kernels.entry(call.kernel).or_insert_with(|| Kernel::new(call.prepared, policy));
        if kernel.changed && policy.strict {
            return Err(Error::Refused(format!(
                "the plan was made for other code of `{}`; run `harden` again",
                kernel.name
            )));
        }
        let wanted = policy.wants(number);
        let usual = wanted && policy.sample.is_none() && state.suspicion.suspects.is_empty();
        if let Some((work, row)) = usual.then(|| kernel.precedent(call)).flatten() {
            summary.count(row, new);
            self.latest_row = row;
            return Ok(Planned::Replicas(work));
        }
        let sampled = policy.sample.is_none_or(|own| {
            wanted && *state.firsts.entry(call.kernel).or_insert(number) == number
                || own.takes(number)
        });
        let chosen = match kernel.choice {
            Ok(Some(_)) if !sampled => Err(None),
            _ if !wanted => Err(None),
            _ => choose(kernel, call, builds, &state.memory, policy),
        };
        let (choice @ Choice { protect, scheme, sphere, bound }, leeway) = match chosen {
            Ok(chosen) => chosen,
            Err(uncovered) => {
                let note = uncovered.is_none().then(|| match &policy.kernels {
                    _ if !wanted => "--launch leaves it out".into(),
                    _ if matches!(kernel.choice, Ok(Some(_))) => "--sample leaves it out".into(),
                    Kernels::Plan(_) => "the plan leaves it out".into(),
                    Kernels::Matching { .. } => "--kernel leaves it out".into(),
                });
                let row = summary.row(KernelProtection {
                    note,
                    uncovered: uncovered.clone(),
                    ..named(kernel)
                });
                summary.count(row, new);
                self.latest_row = row;
                return Ok(Planned::Plain(uncovered.map_or(Verdict::LeftOut, Verdict::Uncovered)));
            }
        };
        let checks = (protect == Redundancy::Range)
            .then(|| builds.checked(call.kernel, call.prepared, policy.clamp));
        if let Some(build) = checks.flatten() {
            let (protect, scheme, sphere) = (Some(protect), Some(scheme), Some(sphere));
            self.latest_row =
                summary.row(KernelProtection { protect, scheme, sphere, ..named(kernel) });
            summary.count(self.latest_row, new);
            let output = kernel.sole_output(call, &state.memory);
            return Ok(Planned::Checked(Checked {
                name: kernel.name.clone(),
                build,
                bound,
                output,
            }));
        }
        let shares = sphere == Sphere::Outputs && scheme != Scheme::Cpu;
        let outputs = shares.then(|| kernel.outputs(call, &state.memory)).flatten();
        let avoided = state.suspicion.avoided();
        // The sample's high bits have chosen this launch, so they aren't random any more.
        let random = policy.sample.map(|own| u64::from(own.random(number) as u32));
        let rotation = random.map_or(0, |own| {
            state.suspicion.rotation(device.info().sm_count, protect.copies(), own)
        });
        let (work, decision) =
            Planner { device, builds, policy, kernel, call, choice, outputs, avoided, rotation }
                .plan(leeway)?;
        let (shares, work) = (work.outputs.is_some(), Arc::new(work));
        let row = *rows.entry((call.kernel, decision, shares)).or_insert_with(|| {
            let Decision { scheme, class, reshaping, note } = decision;
            let unshared = (sphere == Sphere::Outputs && !shares).then_some(match scheme {
                Scheme::Cpu => "the CPU device needs its own copy of the inputs",
                _ => {
                    "its outputs can't be told from its inputs, so each replica has a copy of both"
                }
            });
            let note =
                note.into_iter().chain(unshared).map(String::from).reduce(|a, b| a + "; " + &b);
            let (protect, sphere) =
                (Some(protect), Some(if shares { Sphere::Outputs } else { Sphere::All }));
            summary.row(KernelProtection {
                protect,
                scheme: Some(scheme),
                sphere,
                class,
                reshaping,
                note,
                ..named(kernel)
            })
        });
        if usual && sphere == Sphere::All && work.leeway.is_none() {
            kernel.set_precedent(call, (work.clone(), row));
        }
        summary.count(row, new);
        self.latest_row = row;
        Ok(Planned::Replicas(work))
    }
}
