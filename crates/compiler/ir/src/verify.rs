//! Checks that a module is consistent. Lowering runs this on every input, and debug builds run it after every pass.

use crate::builder::result_type;
use crate::ids::Id;
use crate::{Flow, Function, FunctionId, Instruction, Knowledge, Label, Module, Operand, Refusal};
use crate::{Reg, Statement, Type, Var};
use std::collections::{HashMap, HashSet};

/// The error names the first instruction or function that is wrong.
pub fn verify(module: &Module) -> Result<(), Refusal> {
    let mut functions = HashMap::new();
    for function in module.functions.iter().chain(&module.externals) {
        if functions.insert(&function.id, function).is_some() {
            return Err(refuse(function, "is defined twice"));
        }
    }
    let variables: HashSet<Var> = module.variables.iter().map(|variable| variable.var).collect();
    for function in &module.functions {
        let scope = Scope::of(function, &functions, &variables)?;
        for instruction in function.instructions() {
            scope.check(instruction).map_err(|problem| Refusal::of(instruction, &problem))?;
        }
    }
    Ok(())
}

fn refuse(function: &Function, problem: &str) -> Refusal {
    Refusal::at(function.origin, format!("`{}` {problem}", function.name()))
}

/// All that the instructions of one function may refer to.
struct Scope<'a> {
    function: &'a Function,
    functions: &'a HashMap<&'a FunctionId, &'a Function>,
    module_variables: &'a HashSet<Var>,
    variables: HashSet<Var>,
    labels: HashSet<Label>,
    /// The reserved registers that something writes.
    written: HashSet<Reg>,
}

impl<'a> Scope<'a> {
    fn of(
        function: &'a Function,
        functions: &'a HashMap<&'a FunctionId, &'a Function>,
        module_variables: &'a HashSet<Var>,
    ) -> Result<Self, Refusal> {
        let (mut variables, mut labels) = (HashSet::new(), HashSet::new());
        for variable in function.signature().chain(function.variables()) {
            if !variables.insert(variable.var) {
                return Err(refuse(function, &format!("declares `{}` twice", variable.name)));
            }
        }
        let mut targets_of_tables = Vec::new();
        for statement in &function.body {
            let label = match statement {
                Statement::BranchTargets { name, targets } => {
                    targets_of_tables.extend(targets);
                    name
                }
                Statement::Label(name)
                | Statement::CallTargets { name, .. }
                | Statement::Prototype { name, .. } => name,
                _ => continue,
            };
            if !labels.insert(*label) {
                let name = function.label_name(*label);
                return Err(refuse(function, &format!("has the label `{name}` twice")));
            }
        }
        if !targets_of_tables.iter().all(|target| labels.contains(target)) {
            return Err(refuse(function, "has a jump table with a label that is never placed"));
        }
        let results = function.instructions().flat_map(Instruction::writes);
        let written =
            results.chain(function.set_by_prologue.iter().copied()).filter(is_reserved).collect();
        Ok(Scope { function, functions, module_variables, variables, labels, written })
    }

    /// An error continues a sentence whose subject is the instruction.
    fn check(&self, instruction: &Instruction) -> Result<(), String> {
        for leaf in instruction.operands.iter().flat_map(Operand::leaves) {
            self.check_operand(leaf)?;
        }
        if let Some(predicate) = instruction.predicate {
            self.check_operand(&Operand::Not(predicate.reg))?;
        }
        let effects = instruction.effects();
        match effects.flow {
            Flow::Branch | Flow::BranchTable => {
                instruction.operands.last().and_then(Operand::as_label).ok_or("has no label")?;
            }
            Flow::Call => return self.check_call(instruction),
            _ => {}
        }
        let is_writable =
            |leaf: &&Operand| matches!(leaf, Operand::Reg(_) | Operand::Part(..) | Operand::Sink);
        match instruction.result() {
            _ if effects.knowledge != Knowledge::Complete => Ok(()),
            Some(result) if !result.leaves().iter().all(is_writable) => {
                Err("writes something that is not a declared register".into())
            }
            // `ptxas` checks the program's own types. Those of added code are checked here, for a clear message.
            Some(Operand::Reg(result)) if !instruction.origin.is_program() => {
                self.check_width(*result, instruction)
            }
            _ => Ok(()),
        }
    }

    fn check_operand(&self, leaf: &Operand) -> Result<(), String> {
        if let Some(reg) = leaf.register() {
            if matches!(reg.id, Id::Local(index) if index as usize >= self.function.names.len()) {
                return Err("uses a register of another function".into());
            }
            let name = self.function.register_name(reg);
            if is_reserved(&reg) && !self.written.contains(&reg) {
                return Err(format!("reads `{name}`, which nothing writes"));
            } else if matches!(leaf, Operand::Not(_)) && reg.ty != Type::Pred {
                return Err(format!("tests `{name}`, which is not a predicate"));
            }
        }
        let is_declared = |var| self.variables.contains(var) || self.module_variables.contains(var);
        match (leaf, &leaf.variable()) {
            (_, Some(var)) if !is_declared(var) => {
                Err(format!("uses {var:?}, which is not declared"))
            }
            (Operand::Label(label), _) if !self.labels.contains(label) => {
                Err(format!("names {label:?}, which is never placed"))
            }
            _ => Ok(()),
        }
    }

    fn check_call(&self, instruction: &Instruction) -> Result<(), String> {
        let call = instruction.call().ok_or("names no function")?;
        let Operand::Function(id) = call.callee else {
            return call.prototype.map(drop).ok_or_else(|| "has no usable prototype".into());
        };
        let name = id.name();
        let callee =
            self.functions.get(id).ok_or(format!("runs `{name}`, which is not declared"))?;
        // A last parameter without a length takes any number of arguments.
        let is_variadic = callee.params.last().is_some_and(|last| last.dims.contains(&None));
        match (call.arguments.len(), callee.params.len()) {
            (given, wanted) if given == wanted || is_variadic => Ok(()),
            (given, wanted) => {
                Err(format!("gives `{name}` {given} arguments, and it takes {wanted}"))
            }
        }
    }

    /// Loads and conversions may write a register that is wider than their type.
    fn check_width(&self, result: Reg, instruction: &Instruction) -> Result<(), String> {
        let wanted = result_type(instruction).bits();
        let fits = match (result.ty, instruction.ty()) {
            (Type::Pred, _) => wanted == 1 || instruction.effects().shares_with_lanes,
            (_, Some(ty)) if ty.bits() == 8 => true,
            _ => wanted != 1 && result.bits() * u32::from(result.elements) >= wanted,
        };
        let name = self.function.register_name(result);
        if fits { Ok(()) } else { Err(format!("writes `{name}`, which is a {}", result.ty)) }
    }
}

fn is_reserved(reg: &Reg) -> bool {
    matches!(reg.id, Id::Reserved(_))
}
