//! Refuses what the sandbox can't make safe.
//!
//! That is any instruction whose effects aren't completely known, any call of code outside the
//! kernel's PTX other than `printf` and a failed `assert`, clusters of blocks, and vector or
//! 128-bit registers.

use warpguard_ir::{Function, FunctionId, Instruction, Knowledge, Module, Operand, Refusal};
use warpguard_ir::{Special, Variable};

pub fn check(module: &Module) -> Result<(), Refusal> {
    for function in &module.functions {
        if function.directives.iter().any(|directive| directive.kind.requires_clusters()) {
            return Err(Refusal::at(function.origin, "the kernel runs in clusters of blocks"));
        }
        check_registers(function)?;
        for instruction in function.instructions() {
            if let Some(problem) = problem(instruction) {
                return Err(Refusal::of(instruction, &problem));
            }
        }
    }
    Ok(())
}

fn check_registers(function: &Function) -> Result<(), Refusal> {
    let parameters = function.params.iter().filter_map(Variable::as_register);
    let mut registers = function.registers().into_iter().chain(parameters);
    let Some(reg) = registers.find(|reg| reg.elements > 1 || reg.bits() > 64) else {
        return Ok(());
    };
    let uses_it = |user: &&Instruction| user.reads().contains(&reg) || user.writes().contains(&reg);
    let origin = function.instructions().find(uses_it).map_or(function.origin, |user| user.origin);
    let name = function.register_name(reg);
    Err(Refusal::at(origin, format!("`{name}` is a vector or 128-bit register")))
}

/// What is wrong with an instruction, as the rest of a sentence that starts with it.
fn problem(instruction: &Instruction) -> Option<String> {
    let is_expression = |leaf: &Operand| matches!(leaf, Operand::Expression(_));
    let has_brackets =
        instruction.operands.iter().any(|found| matches!(found, Operand::Bracket(_)));
    if instruction.operands.iter().flat_map(Operand::leaves).any(is_expression) {
        return Some("has an operand that is an expression".into());
    } else if instruction.effects().knowledge != Knowledge::Complete || has_brackets {
        return Some("can't be guarded against faults".into());
    }
    if let Some(callee @ FunctionId::External(name)) = instruction.callee()
        && !callee.is_printf()
        && !callee.is_failed_assertion()
    {
        return Some(format!("runs `{name}`, which is outside the kernel's PTX"));
    }
    let is_size = |special: &_| matches!(special, Special::TotalSmemSize | Special::AggrSmemSize);
    let size = instruction.specials().find(is_size)?;
    Some(format!("reads `{size}`, which the guard changes"))
}
