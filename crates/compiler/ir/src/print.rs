//! Turns the IR back into a syntax tree.
//!
//! Each ID is printed under its own name where that is free, and with more `$` in front where it is not.
//! Registers start with `%` and nothing else does, so the two kinds never meet.

use crate::ids::Id;
use crate::{Base, Function, FunctionId, Instruction, Module, Operand, Reg, Space, Special};
use crate::{Statement, Var, Variable};
use std::collections::{BTreeMap, HashMap, HashSet};
use warpguard_ptx as ptx;

impl Module {
    /// The module as PTX. Instructions keep their lines in the program's text, and added ones have line 0.
    pub fn to_ptx(&self) -> ptx::Module {
        let symbols = Symbols::of(self);
        let directives = self.directives.iter().map(|directive| directive.to_ptx());
        let mut items: Vec<_> = directives.map(ptx::Item::Directive).collect();
        let print = |function| FunctionPrinter::new(&symbols, function).function();
        let definitions: Vec<_> = self.functions.iter().map(print).collect();
        let callees = definitions.iter().filter(|function| !function.is_kernel);
        let declarations = self.externals.iter().map(|external| print(external).declaration());
        let declarations = declarations.chain(callees.map(ptx::Function::declaration));
        items.extend(declarations.map(ptx::Item::Function));
        // An initialiser may name a function, so variables follow the declarations.
        for variable in &self.variables {
            let name = symbols.variables[&variable.var].clone();
            items.push(ptx::Item::Variable(ptx::Variable { name, ..variable.declaration.clone() }));
        }
        items.extend(definitions.into_iter().map(ptx::Item::Function));
        let (version, target) = (self.version, self.target.clone());
        ptx::Module { version, target, address_size: Some(64), items }
    }
}

/// The printed names of what all functions can see.
#[derive(Default)]
struct Symbols {
    functions: HashMap<FunctionId, String>,
    variables: HashMap<Var, String>,
    taken: HashSet<String>,
}

impl Symbols {
    fn of(module: &Module) -> Symbols {
        let mut symbols = Symbols::default();
        // Kernels are launched by their names, and external functions are linked by theirs.
        for function in module.externals.iter().chain(module.kernels()) {
            symbols.taken.insert(function.name().into());
            symbols.functions.insert(function.id.clone(), function.name().into());
        }
        for function in module.functions.iter().filter(|function| !function.is_kernel) {
            let name = symbols.take_name(function.name());
            symbols.functions.insert(function.id.clone(), name);
        }
        let is_static = |variable: &&Variable| matches!(variable.var.id, Id::Static(_));
        let inner = module.functions.iter().flat_map(Function::variables).filter(is_static);
        for variable in module.variables.iter().chain(inner) {
            let name = symbols.take_name(&variable.name);
            symbols.variables.insert(variable.var, name);
        }
        symbols
    }

    /// Takes a free name that is as close to `wanted` as can be.
    fn take_name(&mut self, wanted: &str) -> String {
        let name = free_name(wanted, |name| self.taken.contains(name));
        self.taken.insert(name.clone());
        name
    }
}

/// A name for something other than a register.
fn free_name(wanted: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.replace('%', "$");
    while is_taken(&name) || Special::from_name(&name).is_some() {
        name.insert(0, '$');
    }
    name
}

/// Splits `%r12` into `%r` and 12, if a declaration such as `%r<13>` can cover the name.
fn numbered(name: &str) -> Option<(&str, u32)> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &name[prefix.len()..];
    let number = digits.parse().ok().filter(|number| *number < 1 << 20)?;
    (digits == "0" || !digits.starts_with('0')).then_some((prefix, number))
}

/// Whether a register of this name, or others that are declared along with it, would hide a special register.
fn hides_special(name: &str) -> bool {
    let is_special = |name: &str| Special::from_name(name).is_some();
    let is_like_special = |(prefix, _)| [0, 64].iter().any(|n| is_special(&format!("{prefix}{n}")));
    is_special(name) || numbered(name).is_some_and(is_like_special)
}

struct FunctionPrinter<'a> {
    symbols: &'a Symbols,
    function: &'a Function,
    names: HashMap<Id, String>,
    taken: HashSet<String>,
    /// The registers that the body must declare.
    registers: Vec<Reg>,
}

impl<'a> FunctionPrinter<'a> {
    fn new(symbols: &'a Symbols, function: &'a Function) -> Self {
        let (names, taken, registers) = Default::default();
        FunctionPrinter { symbols, function, names, taken, registers }
    }

    fn function(mut self) -> ptx::Function {
        let function = self.function;
        let returns = function.returns.iter().map(|result| self.declaration(result)).collect();
        let params = function.params.iter().map(|param| self.declaration(param)).collect();
        let code: Vec<_> = function.body.iter().map(|line| self.statement(line)).collect();
        let registers = self.register_declarations().into_iter().map(ptx::Statement::Variable);
        ptx::Function {
            linkage: function.linkage.clone(),
            is_kernel: function.is_kernel,
            attribute: function.attribute.clone(),
            returns,
            name: self.symbols.functions[&function.id].clone(),
            params,
            directives: function.directives.iter().map(|directive| directive.to_ptx()).collect(),
            body: Some(registers.chain(code).collect()),
            line: function.origin.line().unwrap_or(0),
        }
    }

    /// The name of a label or a local variable.
    fn local(&mut self, id: Id) -> String {
        if let Some(name) = self.names.get(&id) {
            return name.clone();
        }
        let is_taken = |name: &str| self.taken.contains(name) || self.symbols.taken.contains(name);
        let name = free_name(self.function.name_of(id), is_taken);
        self.remember(id, name)
    }

    fn remember(&mut self, id: Id, name: String) -> String {
        self.taken.insert(name.clone());
        self.names.insert(id, name.clone());
        name
    }

    fn register(&mut self, reg: Reg) -> String {
        if let Some(name) = self.names.get(&reg.id) {
            return name.clone();
        }
        self.registers.push(reg);
        self.name_register(reg.id, "")
    }

    fn name_register(&mut self, id: Id, suffix: &str) -> String {
        let mut name = format!("%{}{suffix}", self.function.name_of(id).trim_start_matches('%'));
        // A declaration such as `%<4>` is not valid.
        let is_only_digits = |name: &str| numbered(name).is_some_and(|(prefix, _)| prefix == "%");
        while self.taken.contains(&name) || hides_special(&name) || is_only_digits(&name) {
            name.insert(1, '$');
        }
        self.remember(id, name)
    }

    fn variable(&mut self, var: Var) -> String {
        self.symbols.variables.get(&var).cloned().unwrap_or_else(|| self.local(var.id))
    }

    fn declaration(&mut self, variable: &Variable) -> ptx::Variable {
        let name = match variable.var.space {
            // The suffix keeps a parameter out of the body's numbered declarations.
            Space::Reg => self.name_register(variable.var.id, "_"),
            _ => self.variable(variable.var),
        };
        ptx::Variable { name, ..variable.declaration.clone() }
    }

    /// Registers whose names differ only in a final number share one declaration, if their types agree.
    fn register_declarations(&self) -> Vec<ptx::Variable> {
        let declare = |reg: Reg, name: &str, count| ptx::Variable {
            vector: reg.elements.into(),
            count,
            ..ptx::Variable::scalar(Space::Reg, reg.ty, name)
        };
        let (mut declarations, mut families) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for &reg in &self.registers {
            let name = &self.names[&reg.id];
            match numbered(name) {
                Some((prefix, number)) => families.entry(prefix).or_default().push((reg, number)),
                None => declarations.push(declare(reg, name, None)),
            }
        }
        for (prefix, members) in families {
            let (first, _) = members[0];
            if members.iter().all(|(reg, _)| (reg.ty, reg.elements) == (first.ty, first.elements)) {
                let count = members.iter().map(|(_, number)| number + 1).max();
                declarations.push(declare(first, prefix, count));
            } else {
                let singles =
                    members.iter().map(|(reg, _)| declare(*reg, &self.names[&reg.id], None));
                declarations.extend(singles);
            }
        }
        declarations
    }

    fn statement(&mut self, statement: &Statement) -> ptx::Statement {
        match statement {
            Statement::Instruction(instruction) => {
                ptx::Statement::Instruction(self.instruction(instruction))
            }
            Statement::Label(label) => ptx::Statement::Label(self.local(label.0)),
            Statement::Variable(variable) => ptx::Statement::Variable(self.declaration(variable)),
            Statement::BranchTargets { name, targets } => ptx::Statement::Targets {
                name: self.local(name.0),
                directive: "branchtargets".into(),
                targets: targets.iter().map(|target| self.local(target.0)).collect(),
            },
            Statement::CallTargets { name, targets } => ptx::Statement::Targets {
                name: self.local(name.0),
                directive: "calltargets".into(),
                targets: targets.iter().map(|id| self.symbols.functions[id].clone()).collect(),
            },
            Statement::Prototype { name, returns, params, tail } => ptx::Statement::Prototype {
                name: self.local(name.0),
                returns: returns.clone(),
                params: params.clone(),
                tail: tail.clone(),
            },
            Statement::Directive(directive) => ptx::Statement::Directive(directive.to_ptx()),
        }
    }

    fn instruction(&mut self, instruction: &Instruction) -> ptx::Instruction {
        ptx::Instruction {
            predicate: instruction.predicate.map(|predicate| ptx::Predicate {
                register: self.register(predicate.reg),
                negated: predicate.negated,
            }),
            name: instruction.opcode_name().into(),
            modifiers: instruction.modifiers.iter().map(ToString::to_string).collect(),
            operands: self.operands(&instruction.operands),
            line: instruction.origin.line().unwrap_or(0),
            source: instruction.origin.source(),
        }
    }

    fn operands(&mut self, operands: &[Operand]) -> Vec<ptx::Operand> {
        operands.iter().map(|operand| self.operand(operand)).collect()
    }

    fn operand(&mut self, operand: &Operand) -> ptx::Operand {
        use ptx::Operand as Ptx;
        match operand {
            Operand::Reg(reg) => Ptx::Name(self.register(*reg)),
            Operand::Not(reg) => Ptx::Not(self.register(*reg)),
            Operand::Part(reg, suffix) => Ptx::Name(format!("{}.{suffix}", self.register(*reg))),
            Operand::Sum(reg, offset) => Ptx::Offset(self.register(*reg), *offset),
            Operand::Special(special) => Ptx::Name(special.to_string()),
            Operand::Sink => Ptx::Name("_".into()),
            Operand::Int(value) => Ptx::Int(*value),
            Operand::F32(bits) => Ptx::F32(*bits),
            Operand::F64(bits) => Ptx::F64(*bits),
            Operand::Variable(var, 0) => Ptx::Name(self.variable(*var)),
            Operand::Variable(var, offset) => Ptx::Offset(self.variable(*var), *offset),
            // A module may take the address of a function that it has left out.
            Operand::Function(id) => {
                Ptx::Name(self.symbols.functions.get(id).map_or(id.name(), |name| name).into())
            }
            Operand::Label(label) => Ptx::Name(self.local(label.0)),
            Operand::Address(address) => {
                let base = match address.base {
                    Base::Reg(reg) => Some(self.register(reg)),
                    Base::Variable(var) => Some(self.variable(var)),
                    Base::Zero => None,
                };
                Ptx::Address { base, offset: address.offset }
            }
            Operand::Bracket(parts) => Ptx::Bracket(self.operands(parts)),
            Operand::Vector(parts) => Ptx::Vector(self.operands(parts)),
            Operand::List(parts) => Ptx::List(self.operands(parts)),
            Operand::Pair(parts) => {
                Ptx::Pair(self.operand(&parts[0]).into(), self.operand(&parts[1]).into())
            }
            Operand::Expression(text) => Ptx::Raw(text.clone()),
        }
    }
}
