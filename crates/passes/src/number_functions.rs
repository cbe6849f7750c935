//! Gives functions addresses of our own, and turns indirect calls into direct ones.
//!
//! A real address differs between devices, and between two builds of one kernel, so a pointer that
//! a program stores would not survive a replay. With numbers, a bad call target is also plain to
//! see: it matches no function, and traps.

use crate::Refusal;
use crate::build::{Arg, Code, op, unless};
use crate::extract::definitions_mut;
use crate::names::{function_name, symbol_of};
use std::collections::HashMap;
use warpguard_ptx::analysis::address_taken;
use warpguard_ptx::{
    Function, Instruction, Item, Module, Operand, Space, Statement, Type, Variable,
};

/// The parameter of a dispatcher that says which function to call.
const TARGET: &str = "call$target";

/// The number of each device function. Recordings hold these, so the formula is fixed.
pub fn function_addresses(module: &Module, id: u32) -> HashMap<&str, u64> {
    let first = 0x1000_0000_0000 + (u64::from(id) << 28);
    let functions = module.definitions().filter(|function| !function.is_kernel);
    functions.map(|function| function.name.as_str()).zip((first..).step_by(128)).collect()
}

/// An indirect call becomes a call of a dispatcher, which takes the target as one more argument.
/// The arguments of a call serve that call alone, so the choice can't be made at the call site.
pub fn number_functions(prepared: &mut Module, whole: &Module, id: u32) -> Result<(), Refusal> {
    let addresses = function_addresses(whole, id);
    let mut signatures: Vec<Signature> = Vec::new();
    for function in definitions_mut(prepared) {
        let mut code = Code::new("call");
        let mut prototypes = HashMap::new();
        for statement in function.body.take().unwrap_or_default() {
            match statement {
                Statement::Prototype { name, returns, params, .. } => {
                    prototypes.insert(name, Signature::new(&returns, &params));
                }
                Statement::Instruction(mut instruction) => {
                    match instruction.call().map(|call| call.prototype) {
                        Some(Some(prototype)) => {
                            let signature = prototypes.get(prototype).cloned().flatten();
                            let unusual = || Refusal::of(&instruction, "has no usable prototype");
                            signatures.push(signature.ok_or_else(unusual)?);
                            redirect(&mut code, &mut instruction, signatures.len() - 1);
                        }
                        Some(None) => {}
                        None => replace_addresses(&mut instruction, &addresses),
                    }
                    code.push(instruction);
                }
                other => code.statement(other),
            }
        }
        function.body = Some(code.finish());
    }
    let candidates = if signatures.is_empty() { Vec::new() } else { address_taken(whole) };
    for (index, signature) in signatures.iter().enumerate() {
        let fitting = candidates.iter().filter(|candidate| signature.fits(candidate));
        let targets: Vec<_> = fitting.map(|f| (*f, addresses[f.name.as_str()])).collect();
        let function = dispatcher(index, signature, &targets);
        prepared.items.insert(0, Item::Function(Function { body: None, ..function.clone() }));
        prepared.items.push(Item::Function(function));
    }
    Ok(())
}

fn replace_addresses(instruction: &mut Instruction, addresses: &HashMap<&str, u64>) {
    for operand in &mut instruction.operands {
        if let Some(address) = operand.as_name().and_then(|name| addresses.get(&*symbol_of(name))) {
            *operand = address.operand();
        }
    }
}

#[derive(Clone)]
struct Signature {
    returns: Vec<Variable>,
    params: Vec<Variable>,
}

impl Signature {
    fn new(returns: &[Variable], params: &[Variable]) -> Option<Signature> {
        let plain = returns.iter().chain(params).all(|variable| variable.space == Space::Param);
        plain.then(|| Signature {
            returns: renamed(returns, "result"),
            params: renamed(params, "argument"),
        })
    }

    fn fits(&self, function: &Function) -> bool {
        let same = |a: &[Variable], b: &[Variable]| {
            a.iter().map(Variable::size).eq(b.iter().map(Variable::size))
        };
        same(&self.returns, &function.returns) && same(&self.params, &function.params)
    }
}

fn renamed(variables: &[Variable], prefix: &str) -> Vec<Variable> {
    let rename = |(index, variable): (usize, &Variable)| Variable {
        name: format!("call${prefix}{index}"),
        ..variable.clone()
    };
    variables.iter().enumerate().map(rename).collect()
}

fn dispatcher_name(index: usize) -> String {
    format!("wg$dispatch{index}")
}

fn redirect(code: &mut Code, instruction: &mut Instruction, index: usize) {
    let Some(call) = instruction.call() else { return };
    let arguments = [call.arguments, &[code.argument(Type::B64, call.callee)]].concat();
    instruction.operands = call_operands(call.returns.to_vec(), &dispatcher_name(index), arguments);
}

pub fn call_operands(returns: Vec<Operand>, callee: &str, arguments: Vec<Operand>) -> Vec<Operand> {
    let returns = (!returns.is_empty()).then_some(Operand::List(returns));
    returns.into_iter().chain([callee.operand(), Operand::List(arguments)]).collect()
}

/// A variable's bytes in the largest pieces that all its uses are aligned for.
pub fn pieces(variable: &Variable) -> impl Iterator<Item = (Type, i64)> + use<> {
    let ty = [Type::B64, Type::B32, Type::B16].into_iter().find(|ty| {
        variable.alignment() >= ty.bytes() && variable.size().is_multiple_of(ty.bytes().into())
    });
    let ty = ty.unwrap_or(Type::B8);
    (0..variable.size() as i64).step_by(ty.bytes() as usize).map(move |offset| (ty, offset))
}

fn load(code: &mut Code, variable: &Variable) -> Vec<String> {
    let load = |(ty, offset): (Type, i64)| {
        let load = op!(format!("ld.param.{}", ty.name()), Operand::address(&variable.name, offset));
        code.value(if ty == Type::B8 { Type::B16 } else { ty }, load)
    };
    pieces(variable).map(load).collect()
}

fn store(code: &mut Code, variable: &Variable, values: &[String]) {
    for ((ty, offset), value) in pieces(variable).zip(values) {
        code.push(op!(
            format!("st.param.{}", ty.name()),
            Operand::address(&variable.name, offset),
            value
        ));
    }
}

fn dispatcher(index: usize, signature: &Signature, targets: &[(&Function, u64)]) -> Function {
    let mut code = Code::new("call");
    let address = code.value(Type::B64, op!("ld.param.b64", Operand::address(TARGET, 0)));
    let values: Vec<_> = signature.params.iter().map(|param| load(&mut code, param)).collect();
    for (number, (target, target_address)) in targets.iter().enumerate() {
        let next = code.label();
        let found = code.value(Type::Pred, op!("setp.eq.b64", address, target_address));
        code.guarded(unless(&found), op!("bra", next));
        let arguments = renamed(&signature.params, &format!("argument{number}_"));
        let results = renamed(&signature.returns, &format!("result{number}_"));
        for variable in arguments.iter().chain(&results) {
            code.statement(Statement::Variable(variable.clone()));
        }
        arguments
            .iter()
            .zip(&values)
            .for_each(|(argument, value)| store(&mut code, argument, value));
        let names =
            |list: &[Variable]| list.iter().map(|variable| variable.name.operand()).collect();
        code.push(Instruction::new(
            "call",
            call_operands(names(&results), &function_name(&target.name), names(&arguments)),
        ));
        for (result, own) in results.iter().zip(&signature.returns) {
            let value = load(&mut code, result);
            store(&mut code, own, &value);
        }
        code.push(op!("ret"));
        code.place(&next);
    }
    code.push(op!("trap"));
    code.push(op!("ret"));
    let target = Variable::scalar(Space::Param, Type::B64, TARGET);
    Function {
        linkage: None,
        is_kernel: false,
        attribute: None,
        returns: signature.returns.clone(),
        name: dispatcher_name(index),
        params: signature.params.iter().cloned().chain([target]).collect(),
        directives: Vec::new(),
        body: Some(code.finish()),
        line: 0,
    }
}
