//! Reads a kernel's parameters by name where the compiler goes through a register.
//!
//! nvcc reaches the fields of a structure by `mov r, param` and `ld.param [r+8]`. No such register
//! exists in machine code, so it should not be a fault site, nor make the sandbox copy the structure.

use std::collections::HashMap;
use warpguard_ir::{AccessKind, Base, Function, Instruction, Module, Opcode, Operand, Reg};
use warpguard_ir::{Space, Statement, Var};

pub fn fold_parameters(module: &mut Module) {
    for kernel in module.kernels_mut() {
        let aliases = aliases(kernel);
        let defines_alias = |statement: &Statement| match statement {
            Statement::Instruction(instruction) => {
                takes_address(instruction).is_some_and(|(reg, _)| aliases.contains_key(&reg))
            }
            _ => false,
        };
        kernel.body.retain(|statement| !defines_alias(statement));
        for operand in kernel.instructions_mut().flat_map(|found| &mut found.operands) {
            if let Operand::Address(address) = operand
                && let Base::Reg(reg) = address.base
                && let Some(param) = aliases.get(&reg)
            {
                address.base = Base::Variable(*param);
            }
        }
    }
}

/// The registers that always hold the address of one parameter, and are used only to load from it.
fn aliases(kernel: &Function) -> HashMap<Reg, Var> {
    let is_parameter = |var: Var| kernel.params.iter().any(|param| param.var == var);
    let mut aliases = HashMap::new();
    for (reg, var) in kernel.instructions().filter_map(takes_address) {
        if is_parameter(var) {
            aliases.entry(reg).or_insert(var);
        }
    }
    for instruction in kernel.instructions() {
        let defines_alias =
            takes_address(instruction).is_some_and(|(reg, var)| aliases.get(&reg) == Some(&var));
        let loads_parameter = (instruction.effects().accesses())
            .any(|access| access.kind == AccessKind::Read && access.space == Some(Space::Param));
        let mut other_uses = if defines_alias { Vec::new() } else { instruction.writes() };
        other_uses.extend(instruction.reads().into_iter().filter(|_| !loads_parameter));
        other_uses.iter().for_each(|reg| _ = aliases.remove(reg));
    }
    aliases
}

/// The register and the variable of a `mov` that takes a variable's address.
fn takes_address(instruction: &Instruction) -> Option<(Reg, Var)> {
    match (instruction.opcode, instruction.operands.as_slice()) {
        (Opcode::Mov, [Operand::Reg(reg), Operand::Variable(var, 0)]) => Some((*reg, *var)),
        _ => None,
    }
}
