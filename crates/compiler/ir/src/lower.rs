//! Turns a syntax tree into the IR, by resolving each name to what it declares.
//!
//! This step is called *lowering*. It also flattens nested blocks, and refuses code that uses a
//! name which is not declared.

use crate::ids::Id;
use crate::module::new_id;
use crate::{Address, Base, Directive, DirectiveKind, Function, FunctionId, Instruction, Label};
use crate::{Module, Operand, Origin, Predicate, Refusal, Reg, Space, Special, Statement};
use crate::{Var, Variable, verify};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use warpguard_ptx as ptx;
use warpguard_ptx::analysis::{Declarations, flatten, reachable};

/// Lowers one kernel and the functions and variables that it uses. Debug information other than
/// source lines is dropped. Only what a program launches is ever compiled, so kernels are taken one at a time.
pub fn lower(module: &ptx::Module, kernel: &str) -> Result<Module, Refusal> {
    if !module.function(kernel).is_some_and(|function| function.is_kernel) {
        return Err(Refusal::new(format!("the module has no kernel `{kernel}`")));
    }
    let mut lowering = ModuleLowering::new(module, FunctionId::Program);
    let mut lowered = lowering.lower(reachable(module, kernel))?;
    lowered.variables.retain(|variable| lowering.used_variables.contains(&variable.var));
    lowered.externals.retain(|function| lowering.used_functions.contains(&function.id));
    // Nothing outside the kernel refers to these any more.
    for variable in lowered.variables.iter_mut().map(|variable| &mut variable.declaration) {
        if variable.space == Space::Shared && !variable.is_extern() {
            variable.linkage = None;
        }
    }
    for function in lowered.functions.iter_mut().filter(|function| !function.is_kernel) {
        function.linkage = None;
    }
    verify(&lowered).map(|()| lowered)
}

/// Lowers all functions and variables of a module.
pub fn lower_all(module: &ptx::Module) -> Result<Module, Refusal> {
    let lowered = ModuleLowering::new(module, FunctionId::Program).lower(module.definitions())?;
    verify(&lowered).map(|()| lowered)
}

/// Lowers the functions in one of a pass's own PTX files. They count as [added](Origin::Added).
///
/// # Panics
/// If the text is not valid PTX.
pub fn lower_library(text: &str) -> Vec<Function> {
    let module = ptx::parse(text).expect("a pass's own PTX is valid");
    let lowered = ModuleLowering::new(&module, FunctionId::Added).lower(module.definitions());
    let mut functions = lowered.expect("a pass's own PTX declares all that it uses").functions;
    for function in &mut functions {
        function.origin = Origin::Added;
        function.instructions_mut().for_each(|instruction| instruction.origin = Origin::Added);
    }
    functions
}

struct ModuleLowering<'a> {
    module: &'a ptx::Module,
    /// The module's own variables and functions, by name.
    variables: HashMap<&'a str, Var>,
    functions: HashMap<&'a str, FunctionId>,
    static_count: u32,
    used_variables: HashSet<Var>,
    used_functions: HashSet<FunctionId>,
}

impl<'a> ModuleLowering<'a> {
    fn new(module: &'a ptx::Module, defined: fn(Arc<str>) -> FunctionId) -> Self {
        let mut functions = HashMap::new();
        for function in module.functions() {
            let name = function.name.as_str();
            if function.body.is_some() {
                functions.insert(name, defined(name.into()));
            } else {
                functions.entry(name).or_insert_with(|| FunctionId::External(name.into()));
            }
        }
        let (variables, used_variables, used_functions) = Default::default();
        ModuleLowering {
            module,
            variables,
            functions,
            static_count: 0,
            used_variables,
            used_functions,
        }
    }

    fn new_static(&mut self, space: Space) -> Var {
        self.static_count += 1;
        Var { id: Id::Static(self.static_count), space }
    }

    fn lower(
        &mut self,
        definitions: impl IntoIterator<Item = &'a ptx::Function>,
    ) -> Result<Module, Refusal> {
        let source = self.module;
        if source.address_size != Some(64) {
            return Err(Refusal::new("the PTX has 32-bit addresses; compile it for a 64-bit host"));
        }
        let target = source.target.iter().filter(|word| *word != "debug").cloned().collect();
        let mut module = Module::new(source.version, target, Vec::new());
        for item in &source.items {
            match item {
                ptx::Item::Variable(declaration) => {
                    self.declare(declaration, &mut module.variables)
                }
                ptx::Item::Directive(directive) => {
                    let directive = Directive::from_ptx(directive);
                    if matches!(directive.kind, DirectiveKind::File | DirectiveKind::Pragma) {
                        module.directives.push(directive);
                    }
                }
                ptx::Item::Function(declared) => {
                    let id = &self.functions[declared.name.as_str()];
                    let is_new = !module.externals.iter().any(|known| known.id == *id);
                    if matches!(id, FunctionId::External(_)) && is_new {
                        module.externals.push(self.function(declared)?);
                    }
                }
            }
        }
        for definition in definitions {
            module.functions.push(self.function(&flatten(definition))?);
        }
        Ok(module)
    }

    /// An external declaration may stand beside the definition of the same variable, which replaces it.
    fn declare(&mut self, declaration: &'a ptx::Variable, declared: &mut Vec<Variable>) {
        match self.variables.get(declaration.name.as_str()) {
            Some(_) if declaration.is_extern() => return,
            Some(earlier) => declared.retain(|known| known.var != *earlier || !known.is_extern()),
            None => {}
        }
        let var = self.new_static(declaration.space);
        self.variables.insert(&declaration.name, var);
        declared.push(Variable { var, declaration: declaration.clone() });
    }

    fn function(&mut self, flat: &ptx::Function) -> Result<Function, Refusal> {
        let function = Function {
            is_kernel: flat.is_kernel,
            linkage: flat.linkage.clone(),
            attribute: flat.attribute.clone(),
            directives: flat.directives.iter().map(Directive::from_ptx).collect(),
            origin: Origin::from_ptx(flat.line, None),
            ..Function::new(self.functions[flat.name.as_str()].clone())
        };
        let (registers, locals) = Default::default();
        FunctionLowering { module: self, function, registers, locals }.lower(flat)
    }
}

struct FunctionLowering<'m, 'a, 'f> {
    module: &'m mut ModuleLowering<'a>,
    function: Function,
    /// The declarations of registers so far. A register gets its ID at its first use.
    registers: Declarations<'f>,
    /// The labels, and the variables and registers that have their IDs.
    locals: HashMap<&'f str, Operand>,
}

impl<'f> FunctionLowering<'_, '_, 'f> {
    fn lower(mut self, flat: &'f ptx::Function) -> Result<Function, Refusal> {
        self.function.returns = flat.returns.iter().map(|result| self.variable(result)).collect();
        self.function.params = flat.params.iter().map(|param| self.variable(param)).collect();
        for name in flat.statements().filter_map(ptx::Statement::label) {
            let label = Label(new_id(&mut self.function.names, name));
            self.locals.insert(name, Operand::Label(label));
        }
        for statement in flat.statements() {
            let lowered = self.statement(statement)?;
            self.function.body.extend(lowered);
        }
        Ok(self.function)
    }

    fn variable(&mut self, declaration: &'f ptx::Variable) -> Variable {
        let (name, space) = (declaration.name.as_str(), declaration.space);
        let var = match space {
            Space::Reg | Space::Param | Space::Local => {
                Var { id: new_id(&mut self.function.names, name), space }
            }
            _ => self.module.new_static(space),
        };
        let variable = Variable { var, declaration: declaration.clone() };
        let operand = variable.as_register().map_or(Operand::Variable(var, 0), Operand::Reg);
        self.locals.insert(name, operand);
        variable
    }

    fn statement(&mut self, statement: &'f ptx::Statement) -> Result<Option<Statement>, Refusal> {
        let origin = self.function.origin;
        let refuse = |problem: String| Refusal::at(origin, format!("a list of targets {problem}"));
        Ok(Some(match statement {
            ptx::Statement::Instruction(instruction) => {
                Statement::Instruction(self.instruction(instruction)?)
            }
            ptx::Statement::Variable(register) if register.space == Space::Reg => {
                self.registers.add(register);
                return Ok(None);
            }
            ptx::Statement::Variable(variable) => Statement::Variable(self.variable(variable)),
            ptx::Statement::Label(name) => Statement::Label(self.label(name).map_err(refuse)?),
            ptx::Statement::Prototype { name, returns, params, tail } => Statement::Prototype {
                name: self.label(name).map_err(refuse)?,
                returns: returns.clone(),
                params: params.clone(),
                tail: tail.clone(),
            },
            ptx::Statement::Targets { name, directive, targets } => {
                self.targets(name, directive == "calltargets", targets).map_err(refuse)?
            }
            ptx::Statement::Directive(directive) => match Directive::from_ptx(directive) {
                Directive { kind: DirectiveKind::Loc, .. } => return Ok(None),
                other => Statement::Directive(other),
            },
            ptx::Statement::Block(_) => unreachable!("the function has been flattened"),
        }))
    }

    fn targets(
        &mut self,
        name: &'f str,
        are_functions: bool,
        targets: &'f [String],
    ) -> Result<Statement, String> {
        let name = self.label(name)?;
        if !are_functions {
            let targets = targets.iter().map(|target| self.label(target));
            return Ok(Statement::BranchTargets {
                name,
                targets: targets.collect::<Result<_, _>>()?,
            });
        }
        let targets = targets.iter().map(|target| match self.resolve(target)? {
            Operand::Function(id) => Ok(id),
            _ => Err(format!("names `{target}`, which is not a function")),
        });
        Ok(Statement::CallTargets { name, targets: targets.collect::<Result<_, _>>()? })
    }

    fn instruction(&mut self, parsed: &'f ptx::Instruction) -> Result<Instruction, Refusal> {
        let modifiers = parsed.modifiers.iter().map(String::as_str);
        let mut instruction = Instruction::from_words(&parsed.name, modifiers);
        instruction.origin = Origin::from_ptx(parsed.line, parsed.source);
        let mut resolve = || -> Result<_, String> {
            let predicate = match &parsed.predicate {
                Some(ptx::Predicate { register, negated }) => {
                    Some(Predicate { reg: self.register(register)?, negated: *negated })
                }
                None => None,
            };
            Ok((predicate, self.operands(&parsed.operands)?))
        };
        let (predicate, operands) = resolve().map_err(|why| Refusal::of(&instruction, &why))?;
        Ok(Instruction { predicate, operands, ..instruction })
    }

    fn operands(&mut self, parsed: &'f [ptx::Operand]) -> Result<Vec<Operand>, String> {
        parsed.iter().map(|operand| self.operand(operand)).collect()
    }

    /// An error continues a sentence whose subject is the instruction.
    fn operand(&mut self, parsed: &'f ptx::Operand) -> Result<Operand, String> {
        const EXPRESSION: &str = "has an operand that is an expression";
        Ok(match parsed {
            ptx::Operand::Name(name) => self.resolve(name)?,
            ptx::Operand::Not(name) => Operand::Not(self.register(name)?),
            ptx::Operand::Offset(name, offset) => match self.resolve(name)? {
                Operand::Reg(reg) => Operand::Sum(reg, *offset),
                Operand::Variable(var, _) => Operand::Variable(var, *offset),
                _ => return Err(EXPRESSION.into()),
            },
            ptx::Operand::Int(value) => Operand::Int(*value),
            ptx::Operand::F32(bits) => Operand::F32(*bits),
            ptx::Operand::F64(bits) => Operand::F64(*bits),
            ptx::Operand::Address { base, offset } => {
                let base = match base.as_deref().map(|name| self.resolve(name)).transpose()? {
                    Some(Operand::Reg(reg)) => Base::Reg(reg),
                    Some(Operand::Variable(var, _)) => Base::Variable(var),
                    Some(_) => return Err(EXPRESSION.into()),
                    None => Base::Zero,
                };
                Operand::Address(Address { base, offset: *offset })
            }
            ptx::Operand::Bracket(parts) => Operand::Bracket(self.operands(parts)?),
            ptx::Operand::Vector(parts) => Operand::Vector(self.operands(parts)?),
            ptx::Operand::List(parts) => Operand::List(self.operands(parts)?),
            ptx::Operand::Pair(first, second) => {
                Operand::Pair(Box::new([self.operand(first)?, self.operand(second)?]))
            }
            // A name inside text would escape every pass.
            ptx::Operand::Raw(text) if ptx::has_names(text) => return Err(EXPRESSION.into()),
            ptx::Operand::Raw(text) => Operand::Expression(text.clone()),
        })
    }

    /// A function's own names hide those of the module, and both hide special registers.
    fn resolve(&mut self, name: &'f str) -> Result<Operand, String> {
        let (whole, suffix) = name.split_once('.').map_or((name, None), |(a, b)| (a, Some(b)));
        if !self.locals.contains_key(whole)
            && let Some(declaration) = self.registers.get(whole)
        {
            let id = new_id(&mut self.function.names, whole);
            let reg = Reg { id, ty: declaration.ty, elements: declaration.vector as u8 };
            self.locals.insert(whole, Operand::Reg(reg));
        }
        match (self.locals.get(whole), suffix) {
            (Some(Operand::Reg(reg)), Some(suffix)) => {
                return Ok(Operand::Part(*reg, suffix.into()));
            }
            (Some(local), None) => return Ok(local.clone()),
            _ => {}
        }
        if let Some(var) = self.module.variables.get(name) {
            self.module.used_variables.insert(*var);
            Ok(Operand::Variable(*var, 0))
        } else if let Some(id) = self.module.functions.get(name) {
            self.module.used_functions.insert(id.clone());
            Ok(Operand::Function(id.clone()))
        } else if name == "_" {
            Ok(Operand::Sink)
        } else {
            let special = Special::from_name(name).map(Operand::Special);
            special.ok_or_else(|| format!("uses `{name}`, which is not declared"))
        }
    }

    fn register(&mut self, name: &'f str) -> Result<Reg, String> {
        self.resolve(name)?
            .as_reg()
            .ok_or_else(|| format!("uses `{name}`, which is not a register"))
    }

    fn label(&mut self, name: &'f str) -> Result<Label, String> {
        self.resolve(name)?
            .as_label()
            .ok_or_else(|| format!("names `{name}`, which is not a label"))
    }
}
