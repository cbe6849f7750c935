//! Walks a module for a pass that adds code to each access that may be to global memory.

use warpguard_ir::{Access, AccessKind, Base, Builder, Flow, Instruction, Module, Reg, Space};
use warpguard_ir::{Statement, ToOperand, at};

/// What a pass adds to each function. No fault hits any of it.
pub trait AccessPass {
    const NAME: &'static str;

    /// Emits code at the function's start.
    fn enter(&self, _code: &mut Builder) {}

    /// Emits code before an access. It may return a register that replaces the base of the address.
    fn access(&self, code: &mut Builder, instruction: &Instruction, access: &Access)
    -> Option<Reg>;

    /// Emits code before each return, exit or call, and at the function's end.
    fn leave(&self, _code: &mut Builder) {}
}

/// The module's global variables must have moved to the arena.
pub fn apply<P: AccessPass>(pass: &P, mut module: Module) -> Module {
    for function in &mut module.functions {
        let mut code = Builder::new(P::NAME, function);
        pass.enter(&mut code);
        // Nothing may come between the stores of a call's arguments and the call.
        let mut is_leaving = false;
        for mut statement in std::mem::take(&mut function.body) {
            if let Statement::Instruction(instruction) = &mut statement {
                let was_leaving = std::mem::replace(&mut is_leaving, leaves(instruction));
                if is_leaving && !was_leaving {
                    pass.leave(&mut code);
                }
                if let Some(access) = arena_access(instruction)
                    && let Some(base) = pass.access(&mut code, instruction, &access)
                {
                    let moved = at(base, access.address.offset);
                    instruction.operands[access.operand] = moved.to_operand();
                }
            }
            is_leaving &= !matches!(statement, Statement::Label(_));
            code.keep(statement);
        }
        pass.leave(&mut code);
        code.finish(function);
    }
    module
}

/// Whether an instruction leaves the function, or stores an argument or a result on the way to that.
fn leaves(instruction: &Instruction) -> bool {
    let effects = instruction.effects();
    matches!(effects.flow, Flow::Return | Flow::Exit | Flow::Call)
        || effects.accesses().any(|access| access.writes() && access.space == Some(Space::Param))
}

/// An instruction's read or write that may be in the arena. One that names its variable is to
/// shared or local memory, since all other variables have been replaced by their addresses.
pub fn arena_access(instruction: &Instruction) -> Option<Access> {
    instruction.global_access().filter(|access| {
        access.kind != AccessKind::Prefetch && !matches!(access.address.base, Base::Variable(_))
    })
}
