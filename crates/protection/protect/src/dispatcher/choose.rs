//! What the policy chooses for one launch, and what stands in the way of that.

use crate::context::Context;
use crate::kernel::Kernel;
use crate::{Choice, KernelProtection, Policy, Scheme, Sphere};
use std::collections::HashMap;
use warpguard_runtime::{BlackBoxUse, Code, Launch, Ptx};

/// Marks the key of a black box. That of a kernel with PTX is its ID.
const BLACK_BOX: u32 = 1 << 31;
const REGISTERED: &str = "it can't be rewritten, and may reach registered host memory; use \
                          cudaHostAlloc or cudaMalloc";
const SURFACE: &str = "it can't be rewritten, and may write a surface";

/// The key of a launch's kernel, and how it is used if it is a black box. `None` for other work.
pub fn key_of<'a>(launch: &Launch<'a>) -> Option<(u32, Option<BlackBoxUse<'a>>)> {
    match launch.code {
        Code::Ptx(code) => Some((code.id, None)),
        Code::Native(native) => {
            native.black_box.map(|usage| (usage.kernel.id | BLACK_BOX, Some(usage)))
        }
    }
}

pub fn kernel_of<'a>(
    kernels: &'a mut HashMap<u32, Kernel>,
    key: u32,
    launch: &Launch,
    policy: &Policy,
) -> &'a mut Kernel {
    kernels.entry(key).or_insert_with(|| match launch.code {
        Code::Ptx(code) => Kernel::new(code.prepared, policy),
        Code::Native(native) => Kernel::black_box(native.name, policy),
    })
}

/// Why one launch of a black box can't be protected, whatever its kernel.
pub fn obstacle_of(usage: &BlackBoxUse) -> Option<String> {
    let of_memory = usage.reaches_registered_memory.then_some(REGISTERED);
    usage.unmodelled.or(of_memory).or(usage.may_write_surface.then_some(SURFACE)).map(str::to_owned)
}

/// Whether a kernel with PTX loses nothing that was asked for by running as a black box.
pub fn can_be_black_box(context: &Context, code: Ptx, kernel: &Kernel, choice: Choice) -> bool {
    let (policy, traits) = (context.policy, &kernel.traits);
    let may_round = traits.scheduling.float_atomics || traits.scheduling.polls;
    code.is_stateless
        && (choice.scheme, choice.sphere) == (Scheme::Auto, Sphere::All)
        && choice.protect.has_replicas()
        && !(policy.guard || policy.audit || traits.prints || context.program.memory.has_shared())
        && !context.program.memory.has_plain_addresses()
        && (policy.tolerance.is_exact() || !may_round)
}

/// The choice for a launch of a kernel. Under a plan of layers, that depends on the entry for its
/// `layer`, which is noted as launched.
pub fn choice_in_layer(
    context: &mut Context,
    kernel: &Kernel,
    layer: Option<usize>,
) -> std::result::Result<Option<Choice>, String> {
    let (layers, launched) = (context.policy.layers(), &mut context.report.summary.layers);
    match layer.map(|index| &layers[index]) {
        None if layers.is_empty() => kernel.choice.clone(),
        None => {
            Err("it lies in no range that the plan names; add the layer \"\" for such launches"
                .into())
        }
        Some(entry) => {
            if !launched.contains(&entry.name) {
                launched.insert(entry.name.clone());
                context.report.row_changes += 1;
            }
            entry.choice.map_or(Ok(None), |_| kernel.choice.clone())
        }
    }
}

/// The summary's row for the launches of a kernel that `flag` leaves out.
pub fn left_out_row(context: &mut Context, kernel: &mut Kernel, flag: &'static str) -> usize {
    if let Some((_, row)) = kernel.left_out_rows.iter().find(|(known, _)| *known == flag) {
        return *row;
    }
    let row = KernelProtection { note: Some(format!("{flag} leaves it out")), ..kernel.row() };
    let row = context.report.summary.row(row);
    kernel.left_out_rows.push((flag, row));
    row
}
