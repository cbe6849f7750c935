//! Which bytes of its parameters a kernel reads. The rest is padding, whose contents are arbitrary.

use crate::{Function, Operand};
use std::ops::Range;
use warpguard_ptx::analysis::Layout;

/// The ranges of the packed parameters that a kernel can read. A parameter whose address it takes counts in whole.
pub fn used_parameters(kernel: &Function) -> Vec<Range<usize>> {
    parameter_ranges(kernel, |size| Some((0, size)))
}

/// The ranges that a kernel loads directly. What it reads through a parameter's address is left out.
pub fn loaded_parameters(kernel: &Function) -> Vec<Range<usize>> {
    parameter_ranges(kernel, |_| None)
}

/// `if_address_taken` gives the offset and the length that count of such a parameter, from its size.
fn parameter_ranges(
    kernel: &Function,
    if_address_taken: fn(u64) -> Option<(i64, u64)>,
) -> Vec<Range<usize>> {
    let layout = Layout::of(&kernel.params);
    let mut used = Vec::new();
    for instruction in kernel.instructions() {
        let leaves = instruction.inputs().iter().flat_map(Operand::leaves);
        for var in leaves.filter_map(Operand::variable) {
            let Some(index) = kernel.params.iter().position(|param| param.var == var) else {
                continue;
            };
            let access = instruction.effects().accesses().next();
            let part =
                access.and_then(|access| Some((access.address.offset, access.bytes?.into())));
            let Some((offset, len)) =
                part.or_else(|| if_address_taken(kernel.params[index].size()))
            else {
                continue;
            };
            let start = layout.offsets[index].saturating_add_signed(offset);
            used.push(start as usize..start.saturating_add(len) as usize);
        }
    }
    used
}
