//! Walks a function for a pass that adds code to each access that may be to global memory.

use crate::build::Code;
use crate::extract::definitions_mut;
use crate::replicate::{Access, accesses};
use std::collections::HashSet;
use warpguard_ptx::{Instruction, Module, Opcode, Operand, Space, Statement, Variable};

/// The parts of an access's address.
pub struct Address {
    pub access: Access,
    /// A 64-bit register, or 0.
    pub base: Operand,
    pub offset: i64,
}

/// What a pass adds to each function. None of it has a line, so no fault hits it.
pub trait AccessPass {
    /// Keeps its names apart from those of other passes.
    const PREFIX: &'static str;

    fn enter(&self, _code: &mut Code) {}

    /// Emits what comes before the access, and may give another base for it.
    fn access(&self, code: &mut Code, access: &Instruction, address: &Address) -> Option<String>;

    /// Comes before each return, exit or call, and at the function's end.
    fn leave(&self, _code: &mut Code) {}
}

pub fn apply<P: AccessPass>(pass: &P, module: &Module) -> Module {
    let mut result = module.clone();
    for function in definitions_mut(&mut result) {
        let body = function.body.take().unwrap_or_default();
        let mut variables = HashSet::new();
        variables.extend(module.variables().chain(&function.params).filter_map(in_memory));
        collect_variables(&body, &mut variables);
        let mut code = Code::new(P::PREFIX);
        pass.enter(&mut code);
        emit(pass, &mut code, &body, &variables);
        pass.leave(&mut code);
        function.body = Some(code.finish());
    }
    result
}

fn in_memory(variable: &Variable) -> Option<&str> {
    (variable.space != Space::Reg).then_some(&variable.name)
}

fn collect_variables<'a>(statements: &'a [Statement], names: &mut HashSet<&'a str>) {
    for statement in statements {
        match statement {
            Statement::Variable(variable) => names.extend(in_memory(variable)),
            Statement::Block(inner) => collect_variables(inner, names),
            _ => {}
        }
    }
}

fn emit(pass: &impl AccessPass, code: &mut Code, body: &[Statement], variables: &HashSet<&str>) {
    // Nothing may come between the stores of a call's arguments and the call.
    let mut has_left = false;
    for statement in body {
        match statement {
            Statement::Block(inner) => {
                let start = code.mark();
                emit(pass, code, inner, variables);
                code.enclose(start);
            }
            Statement::Instruction(original) => {
                let mut instruction = original.clone();
                let leaves = match original.opcode() {
                    Opcode::Ret | Opcode::Exit | Opcode::Call => true,
                    Opcode::St => original.space() == Some(Space::Param),
                    _ => false,
                };
                if leaves && !has_left {
                    pass.leave(code);
                }
                has_left = leaves;
                if let Some(address) = address_of(original, variables)
                    && let Some(base) = pass.access(code, original, &address)
                {
                    instruction.operands[address.access.operand] =
                        Operand::address(base, address.offset);
                }
                code.statement(Statement::Instruction(instruction));
            }
            other => {
                has_left &= !matches!(other, Statement::Label(_));
                code.statement(other.clone());
            }
        }
    }
}

/// In a prepared module, an access that names its variable is to shared or local memory.
fn address_of(instruction: &Instruction, variables: &HashSet<&str>) -> Option<Address> {
    let is_hint = matches!(instruction.opcode(), Opcode::Prefetch | Opcode::Prefetchu);
    let access = accesses(instruction).filter(|_| !is_hint)?;
    let Operand::Address { base, offset } = &instruction.operands[access.operand] else {
        return None;
    };
    let base = match base {
        Some(name) if variables.contains(name.as_str()) => return None,
        Some(register) => Operand::Name(register.clone()),
        None => Operand::Int(0),
    };
    Some(Address { access, base, offset: *offset })
}
