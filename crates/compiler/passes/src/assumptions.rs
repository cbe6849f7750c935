//! Removes what a program has told `ptxas` to assume, where a pass makes it untrue.
//!
//! It also raises the version and the target of the PTX, where added code needs that.

use warpguard_ir::{Flow, Instruction, Module, Opcode, Qualifier, Statement};
use warpguard_ptx::analysis::Layout;

/// The most bytes of parameters that a kernel may have before PTX 8.1.
const FEW_PARAMETERS: u64 = 4352;

/// Removes the promise that a branch or a load is the same in all lanes. With it, `ptxas` may keep
/// one value for the whole warp.
pub fn allow_divergence(instruction: &mut Instruction) {
    if instruction.opcode == Opcode::Ldu {
        instruction.opcode = Opcode::Ld;
    } else if instruction.effects().flow != Flow::Next {
        instruction.remove(Qualifier::Uni);
    }
}

/// Removes a request to spill registers to shared memory. `ptxas` refuses dynamic shared memory in
/// a kernel that has one.
pub fn allow_dynamic_shared(module: &mut Module) {
    let asks_to_spill = |statement: &Statement| match statement {
        Statement::Directive(pragma) => pragma.text.contains("enable_smem_spilling"),
        _ => false,
    };
    for function in &mut module.functions {
        function.body.retain(|statement| !asks_to_spill(statement));
    }
}

/// Raises the target to sm_70. Added code can wait safely only where threads are scheduled independently.
pub fn raise_target_to_volta(module: &mut Module) {
    module.require((6, 3), 70);
}

/// Raises the version of PTX, if the kernel's parameters have outgrown it.
pub fn allow_parameters(module: &mut Module) {
    if module.kernels().any(|kernel| Layout::of(&kernel.params).size > FEW_PARAMETERS) {
        module.require((8, 1), 70);
    }
}
