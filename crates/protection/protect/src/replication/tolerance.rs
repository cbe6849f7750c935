//! Finds the kernels whose replicas may differ without any fault, and where rounding may make them differ.

use crate::Policy;
use crate::context::Context;
use crate::kernel::Kernel;
use crate::method::Request;
use std::collections::HashMap;
use std::ops::Range;
use warpguard_device::{ElementType, Tolerance};

/// Buffers whose elements may differ within a tolerance.
#[derive(Debug, Clone, Default)]
pub struct BufferTolerance {
    pub tolerance: Tolerance,
    pub buffers: Vec<(Range<u64>, ElementType)>,
}

impl BufferTolerance {
    /// `None` outside its buffers.
    pub fn type_at(&self, address: u64) -> Option<ElementType> {
        self.buffers.iter().find(|(buffer, _)| buffer.contains(&address)).map(|(_, ty)| *ty)
    }

    /// Whether two replicas' values agree. One allocation may also hold integers that the launch
    /// doesn't write, so the type is as uncertain as that of copied data.
    pub fn allows(&self, a: &[u8], b: &[u8], ty: Option<ElementType>) -> bool {
        let is_near =
            |found, right| self.tolerance.compare_stored(found, right, ty, true).intolerable == 0;
        ty.is_some() && is_near(a, b) && is_near(b, a)
    }
}

fn adds_floats_in_any_order(kernel: &Kernel) -> bool {
    let scheduling = kernel.traits.scheduling;
    scheduling.float_atomics || scheduling.polls && kernel.traits.adds_floats
}

/// How the kernel's results depend on the order in which its threads run, unless the policy allows for that.
pub fn order_dependence(kernel: &Kernel, policy: &Policy) -> Option<String> {
    const CONSEQUENCE: &str = "so its copies may differ without any fault";
    const REMEDY: &str = "if its result is always the same, say so with --deterministic";
    let scheduling = kernel.traits.scheduling;
    if policy.is_deterministic(&kernel.mangled) {
        None
    } else if scheduling.ordered_atomics {
        Some(format!(
            "it uses the results of atomics, or exchanges values with them, {CONSEQUENCE}; {REMEDY}"
        ))
    } else if scheduling.observes_hardware {
        Some(format!(
            "it reads a clock, or its SM's number or its warp's place there, {CONSEQUENCE}; {REMEDY}"
        ))
    } else if adds_floats_in_any_order(kernel) && policy.tolerance.is_exact() {
        Some(format!(
            "it adds floating-point values in an order that varies, {CONSEQUENCE}; give --rtol or --atol, or --deterministic if its result is the same in any order"
        ))
    } else {
        None
    }
}

/// Where the replicas of a launch may differ by rounding. The error is why that can't be told.
///
/// Read as floats, all small integers are within any tolerance of each other. So the tolerance holds
/// only in buffers to which the launch writes nothing but floats of one type.
pub fn for_launch(
    context: &Context,
    request: &mut Request,
) -> Result<Option<BufferTolerance>, String> {
    let (tolerance, memory, launch) =
        (context.policy.tolerance, &context.program.memory, request.launch);
    if !adds_floats_in_any_order(request.kernel) || tolerance.is_exact() {
        return Ok(None);
    } else if let Some(ty) = tolerance.dtype {
        let buffers = memory.all().into_iter().map(|range| (range, ty)).collect();
        return Ok(Some(BufferTolerance { tolerance, buffers }));
    }
    let stores = request.kernel.stores(launch.params, launch.code.prepared, memory);
    let mut types: HashMap<Range<u64>, Option<ElementType>> = HashMap::new();
    for store in &stores {
        for buffer in store.buffers.iter().flatten() {
            types.entry(buffer.clone()).or_insert(store.ty).take_if(|ty| Some(*ty) != store.ty);
        }
    }
    let has_type =
        |buffer: &Option<Range<u64>>| buffer.as_ref().is_some_and(|buffer| types[buffer].is_some());
    let mut sums = stores
        .iter()
        .filter(|store| store.is_atomic && store.ty.is_some_and(ElementType::is_float));
    if !sums.all(|sum| !sum.buffers.is_empty() && sum.buffers.iter().all(has_type)) {
        return Err("it adds floating-point values atomically, in memory whose type isn't clear; give --dtype".into());
    }
    let floats =
        types.into_iter().filter_map(|(buffer, ty)| Some((buffer, ty.filter(|ty| ty.is_float())?)));
    Ok(Some(BufferTolerance { tolerance, buffers: floats.collect() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_may_differ_in_floats_but_not_in_words_that_look_like_integers() {
        let tolerance = Tolerance { atol: 1e-3, ..Tolerance::default() };
        let tolerance = BufferTolerance { tolerance, buffers: Vec::new() };
        let allows = |a: u32, b: u32| {
            tolerance.allows(&a.to_le_bytes(), &b.to_le_bytes(), Some(ElementType::F32))
        };
        assert!(allows(1f32.to_bits(), 1.0001f32.to_bits()) && allows(0, 1e-9f32.to_bits()));
        for (a, b) in [(125, 127), (0, 152), (152, 0), (i32::MAX as u32 - 1, i32::MAX as u32)] {
            assert!(!allows(a, b), "{a} and {b}");
        }
    }
}
