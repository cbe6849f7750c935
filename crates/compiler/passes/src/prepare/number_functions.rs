//! Gives functions addresses of our own, and turns indirect calls into direct ones.
//!
//! A real address differs between devices, and between two builds of one kernel, so a pointer that
//! a program stores would not survive a replay. With numbers, a bad call target is also plain to
//! see: it matches no function, and traps.

use std::collections::HashMap;
use warpguard_ir::{Builder, Function, FunctionId, Instruction, Module, Operand, Refusal, Reg};
use warpguard_ir::{Space, Statement, ToOperand, Type, Variable, at, op, when};
use warpguard_ptx as ptx;
use warpguard_ptx::analysis::address_taken;

/// The number of each device function. Recordings hold these, so the formula is fixed.
pub fn function_addresses(module: &ptx::Module, module_id: u32) -> HashMap<&str, u64> {
    let first = 0x1000_0000_0000 + (u64::from(module_id) << 28);
    let functions = module.definitions().filter(|function| !function.is_kernel);
    functions.map(|function| function.name.as_str()).zip((first..).step_by(128)).collect()
}

/// An indirect call becomes a call of a dispatcher, which takes the target as one more argument.
/// The arguments of a call serve that call alone, so the choice can't be made at the call site.
pub fn number_functions(
    module: &mut Module,
    whole: &ptx::Module,
    module_id: u32,
) -> Result<(), Refusal> {
    let addresses = function_addresses(whole, module_id);
    let mut dispatched: Vec<Signature> = Vec::new();
    for function in &mut module.functions {
        let (mut code, mut prototypes) = (Builder::new("call", function), HashMap::new());
        for statement in std::mem::take(&mut function.body) {
            match statement {
                Statement::Prototype { name, returns, params, .. } => {
                    prototypes.insert(name, Signature { returns, params });
                }
                Statement::Instruction(mut instruction) => {
                    match instruction.call().map(|call| (call.prototype, call.callee.clone())) {
                        Some((Some(prototype), target)) => {
                            let usable =
                                prototypes.get(&prototype).filter(|found| found.is_plain());
                            let refuse = || Refusal::of(&instruction, "has no usable prototype");
                            dispatched.push(usable.ok_or_else(refuse)?.clone());
                            let target = code.argument(Type::B64, target);
                            instruction
                                .redirect_call(dispatcher_id(dispatched.len() - 1), [target]);
                        }
                        Some((None, _)) => {}
                        None => replace_addresses(&mut instruction, &addresses),
                    }
                    code.push(instruction);
                }
                other => code.keep(other),
            }
        }
        code.finish(function);
    }
    let candidates = if dispatched.is_empty() { Vec::new() } else { address_taken(whole) };
    for (index, signature) in dispatched.iter().enumerate() {
        let fitting = candidates.iter().filter(|candidate| signature.fits(candidate));
        let targets = fitting.map(|target| (target.name.as_str(), addresses[target.name.as_str()]));
        module.functions.push(dispatcher(dispatcher_id(index), signature, targets));
    }
    Ok(())
}

fn replace_addresses(instruction: &mut Instruction, addresses: &HashMap<&str, u64>) {
    for operand in &mut instruction.operands {
        if let Operand::Function(FunctionId::Program(name)) = operand
            && let Some(address) = addresses.get(&**name)
        {
            *operand = address.to_operand();
        }
    }
}

#[derive(Clone)]
struct Signature {
    returns: Vec<ptx::Variable>,
    params: Vec<ptx::Variable>,
}

impl Signature {
    /// Whether nothing is passed in a register.
    fn is_plain(&self) -> bool {
        self.returns.iter().chain(&self.params).all(|variable| variable.space == Space::Param)
    }

    fn fits(&self, function: &ptx::Function) -> bool {
        let have_equal_sizes = |a: &[ptx::Variable], b: &[ptx::Variable]| {
            a.iter().map(ptx::Variable::size).eq(b.iter().map(ptx::Variable::size))
        };
        have_equal_sizes(&self.returns, &function.returns)
            && have_equal_sizes(&self.params, &function.params)
    }
}

fn dispatcher_id(index: usize) -> FunctionId {
    FunctionId::added(&format!("wg$dispatch{index}"))
}

/// A function that compares its last argument with each target's address, and calls the one that matches.
fn dispatcher<'a>(
    id: FunctionId,
    signature: &Signature,
    targets: impl Iterator<Item = (&'a str, u64)>,
) -> Function {
    let mut function = Function::new(id);
    let mut code = Builder::new("call", &function);
    let returns = new_variables(&mut code, &signature.returns, "result");
    let params = new_variables(&mut code, &signature.params, "argument");
    let target = code.variable(ptx::Variable::scalar(Space::Param, Type::B64, "call$target"));
    let address = code.compute(op!(Ld.Param.B64, at(target.var, 0)));
    let values: Vec<_> = params.iter().map(|param| load(&mut code, param)).collect();
    for (number, (name, target_address)) in targets.enumerate() {
        let matches = code.compute(op!(Setp.Eq.B64, address, target_address));
        let next = code.skip_unless(when(matches));
        let arguments = new_variables(&mut code, &signature.params, &format!("argument{number}_"));
        let results = new_variables(&mut code, &signature.returns, &format!("result{number}_"));
        arguments.iter().chain(&results).for_each(|variable| _ = code.declare(variable.clone()));
        for (argument, value) in arguments.iter().zip(&values) {
            store(&mut code, argument, value);
        }
        let list = |variables: &[Variable]| variables.iter().map(|v| v.var.to_operand()).collect();
        let callee = FunctionId::Program(name.into());
        code.push(Instruction::new_call(list(&results), callee, list(&arguments)));
        for (result, returned) in results.iter().zip(&returns) {
            let value = load(&mut code, result);
            store(&mut code, returned, &value);
        }
        code.push(op!(Ret));
        code.place(next);
    }
    code.push(op!(Trap));
    code.push(op!(Ret));
    code.finish(&mut function);
    (function.returns, function.params) = (returns, params.into_iter().chain([target]).collect());
    function
}

/// New variables with the types and sizes of `models`.
fn new_variables(code: &mut Builder, models: &[ptx::Variable], prefix: &str) -> Vec<Variable> {
    let new = |(index, model): (usize, &ptx::Variable)| {
        code.variable(ptx::Variable { name: format!("call${prefix}{index}"), ..model.clone() })
    };
    models.iter().enumerate().map(new).collect()
}

fn load(code: &mut Builder, variable: &Variable) -> Vec<Reg> {
    let load = |(ty, offset)| code.compute(op!(Ld.Param[ty], at(variable.var, offset)));
    variable.pieces().map(load).collect()
}

fn store(code: &mut Builder, variable: &Variable, values: &[Reg]) {
    for ((ty, offset), value) in variable.pieces().zip(values) {
        code.push(op!(St.Param[ty], at(variable.var, offset), value));
    }
}
