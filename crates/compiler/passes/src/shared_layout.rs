//! Where shared variables lie, for passes that put them all into one dynamic array.

use std::collections::HashMap;
use warpguard_ir::{Function, Module, Refusal, Space, Var, Variable};
use warpguard_ptx::analysis::Layout;

pub struct SharedLayout {
    /// The offset of each shared variable. The dynamic ones all start at `static_size`.
    pub offsets: HashMap<Var, u32>,
    pub static_size: u32,
    pub align: u32,
}

impl SharedLayout {
    pub fn of(module: &Module, kernel: &Function) -> Result<SharedLayout, Refusal> {
        let shared = || module.all_variables().filter(|variable| variable.space == Space::Shared);
        let (dynamic, sized): (Vec<_>, Vec<_>) =
            shared().partition(|variable| variable.is_extern());
        let layout = Layout::of(&sized);
        let dynamic_align = dynamic.iter().map(|variable| variable.alignment()).fold(16, u32::max);
        let static_size = layout.size.next_multiple_of(dynamic_align.into());
        if static_size > 1 << 20 {
            let problem = "the kernel declares over 1 MiB of shared memory";
            return Err(Refusal::at(kernel.origin, problem));
        }
        let (mut offsets, static_size) = (offsets(&sized, &layout), static_size as u32);
        offsets.extend(dynamic.iter().map(|variable| (variable.var, static_size)));
        let align = shared().map(|variable| variable.alignment()).fold(16, u32::max);
        Ok(SharedLayout { offsets, static_size, align })
    }
}

/// The offset of each of the variables that `layout` was made from.
pub fn offsets(variables: &[&Variable], layout: &Layout) -> HashMap<Var, u32> {
    let offsets = layout.offsets.iter().map(|offset| *offset as u32);
    variables.iter().map(|variable| variable.var).zip(offsets).collect()
}
