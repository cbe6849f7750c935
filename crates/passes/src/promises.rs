//! Takes back what a program has promised to `ptxas`, where a pass makes it untrue.

use crate::extract::definitions_mut;
use warpguard_ptx::analysis::Layout;
use warpguard_ptx::{Instruction, Module, Opcode, Statement};

/// The most bytes of parameters that a kernel may have before PTX 8.1.
const FEW_PARAMETERS: u64 = 4352;

/// After a branch or a load that is marked as uniform, `ptxas` may keep one value for all lanes.
pub fn allow_divergence(instruction: &mut Instruction) {
    use Opcode::*;
    match instruction.opcode() {
        Bra | Brx | Call | Ret => instruction.modifiers.retain(|modifier| modifier != "uni"),
        Ldu => instruction.name = "ld".to_owned(),
        _ => {}
    }
}

/// `ptxas` refuses dynamic shared memory in a kernel that asks to spill there. The module is flat.
pub fn allow_dynamic_shared(module: &mut Module) {
    let spills = |statement: &Statement| matches!(statement, Statement::Directive(own) if own.text.contains("enable_smem_spilling"));
    for body in definitions_mut(module).flat_map(|function| &mut function.body) {
        body.retain(|statement| !spills(statement));
    }
}

/// Raises the version of a module for Volta or later, if its kernel's parameters have outgrown it.
pub fn allow_parameters(module: &mut Module) {
    if module.kernels().any(|kernel| Layout::of(&kernel.params).size > FEW_PARAMETERS) {
        module.version = module.version.max((8, 1));
    }
}
