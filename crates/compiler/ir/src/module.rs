//! The IR's modules, functions, statements and variables.
//!
//! A *reserved* register or variable is one that a pass names with a constant: see
//! [`Reg::reserved`].

use crate::ids::Id;
use crate::{Directive, FunctionId, Instruction, Label, Origin, Reg, Space, Type, Var};
use std::sync::Arc;
use warpguard_ptx as ptx;

/// Flat functions and the variables that they share. Addresses have 64 bits.
#[derive(Debug, Clone, PartialEq)]
pub struct Module {
    /// The version of PTX, major and minor.
    pub version: (u32, u32),
    /// The words of `.target`, such as `sm_90a`.
    pub target: Vec<String>,
    /// `.file` and `.pragma`.
    pub directives: Vec<Directive>,
    pub variables: Vec<Variable>,
    /// The functions that are declared and not defined. Their bodies are empty.
    pub externals: Vec<Function>,
    /// In the order of the program's text, on which the numbers of fault sites depend.
    pub functions: Vec<Function>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Function {
    pub id: FunctionId,
    pub is_kernel: bool,
    /// `visible`, `extern` or `weak`.
    pub linkage: Option<String>,
    /// The text of `.attribute(...)`.
    pub attribute: Option<String>,
    pub returns: Vec<Variable>,
    pub params: Vec<Variable>,
    pub directives: Vec<Directive>,
    /// Registers need no declarations here: printing adds them.
    pub body: Vec<Statement>,
    /// Reserved registers that the body only reads, since a later pass puts code in front that sets them.
    pub set_by_prologue: Vec<Reg>,
    pub origin: Origin,
    /// The name of each local ID. Two may have the same.
    pub(crate) names: Vec<Arc<str>>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Statement {
    Instruction(Instruction),
    Label(Label),
    Variable(Variable),
    /// The table of a `brx.idx`.
    BranchTargets {
        name: Label,
        targets: Vec<Label>,
    },
    /// The functions that an indirect call may run.
    CallTargets {
        name: Label,
        targets: Vec<FunctionId>,
    },
    /// The signature of an indirect call.
    Prototype {
        name: Label,
        returns: Vec<ptx::Variable>,
        params: Vec<ptx::Variable>,
        tail: String,
    },
    Directive(Directive),
}

/// A parameter, or a variable in memory. It dereferences to its declaration, for its name, type and size.
#[derive(Debug, Clone, PartialEq)]
pub struct Variable {
    pub var: Var,
    pub declaration: ptx::Variable,
}

impl std::ops::Deref for Variable {
    type Target = ptx::Variable;

    fn deref(&self) -> &ptx::Variable {
        &self.declaration
    }
}

impl AsRef<ptx::Variable> for Variable {
    fn as_ref(&self) -> &ptx::Variable {
        &self.declaration
    }
}

impl Variable {
    /// Declares a [reserved](Var::reserved) variable as an array of bytes. Without a length it is
    /// external, which for shared memory means that each launch gives its size.
    pub fn reserved_bytes(var: Var, align: u32, len: Option<u64>) -> Variable {
        let mut declaration = ptx::Variable::bytes(var.space, reserved_name(var), align, len);
        declaration.linkage = len.is_none().then(|| "extern".into());
        Variable { var, declaration }
    }

    /// Declares a [reserved](Var::reserved) variable as one value.
    pub fn reserved_scalar(var: Var, ty: Type) -> Variable {
        Variable { var, declaration: ptx::Variable::scalar(var.space, ty, reserved_name(var)) }
    }

    /// The register, if this is a parameter that is passed in one.
    pub fn as_register(&self) -> Option<Reg> {
        let reg = Reg { id: self.var.id, ty: self.ty, elements: self.vector as u8 };
        (self.var.space == Space::Reg).then_some(reg)
    }

    /// The types and offsets of the widest pieces in which the variable can be copied.
    pub fn pieces(&self) -> impl Iterator<Item = (Type, i64)> + use<> {
        let divides = |ty: &Type| {
            self.alignment() >= ty.bytes() && self.size().is_multiple_of(ty.bytes().into())
        };
        let ty = [Type::B64, Type::B32, Type::B16].into_iter().find(divides).unwrap_or(Type::B8);
        (0..self.size() as i64).step_by(ty.bytes() as usize).map(move |offset| (ty, offset))
    }

    pub fn origin(&self) -> Origin {
        Origin::from_ptx(self.line, None)
    }
}

fn reserved_name(var: Var) -> &'static str {
    let Id::Reserved(name) = var.id else { panic!("{var:?} is not reserved") };
    name
}

impl Module {
    pub fn new(version: (u32, u32), target: Vec<String>, functions: Vec<Function>) -> Module {
        let (directives, variables, externals) = Default::default();
        Module { version, target, directives, variables, externals, functions }
    }

    /// The definition of a function.
    pub fn function(&self, id: &FunctionId) -> Option<&Function> {
        self.functions.iter().find(|function| function.id == *id)
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Function> {
        self.functions.iter().filter(|function| function.is_kernel)
    }

    pub fn kernels_mut(&mut self) -> impl Iterator<Item = &mut Function> {
        self.functions.iter_mut().filter(|function| function.is_kernel)
    }

    /// The instructions of all functions.
    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.functions.iter().flat_map(Function::instructions)
    }

    /// The variables of the module and then those that its functions declare, without their parameters.
    pub fn all_variables(&self) -> impl Iterator<Item = &Variable> {
        self.variables.iter().chain(self.functions.iter().flat_map(Function::variables))
    }

    /// Raises the version and the target, where they are lower. `architecture` is 80 for `sm_80`.
    pub fn require(&mut self, version: (u32, u32), architecture: u32) {
        self.version = self.version.max(version);
        if ptx::architecture(&self.target) < Some(architecture) {
            self.target = vec![format!("sm_{architecture}")];
        }
    }

    /// The path and the line of the source that an instruction was compiled from.
    pub fn source_of(&self, instruction: &Instruction) -> Option<(String, u32)> {
        let source = instruction.origin.source()?;
        let mut files = self.directives.iter().filter_map(|found| found.to_ptx().source_file());
        files.find(|(index, _)| *index == source.file).map(|(_, path)| (path, source.line))
    }
}

impl Function {
    /// A device function without parameters or code.
    pub fn new(id: FunctionId) -> Function {
        Function {
            id,
            is_kernel: false,
            linkage: None,
            attribute: None,
            returns: Vec::new(),
            params: Vec::new(),
            directives: Vec::new(),
            body: Vec::new(),
            set_by_prologue: Vec::new(),
            origin: Origin::Added,
            names: Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.id.name()
    }

    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.body.iter().filter_map(|statement| match statement {
            Statement::Instruction(instruction) => Some(instruction),
            _ => None,
        })
    }

    pub fn instructions_mut(&mut self) -> impl Iterator<Item = &mut Instruction> {
        self.body.iter_mut().filter_map(|statement| match statement {
            Statement::Instruction(instruction) => Some(instruction),
            _ => None,
        })
    }

    /// The variables that the body declares.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.body.iter().filter_map(|statement| match statement {
            Statement::Variable(variable) => Some(variable),
            _ => None,
        })
    }

    /// The results and then the parameters.
    pub fn signature(&self) -> impl Iterator<Item = &Variable> {
        self.returns.iter().chain(&self.params)
    }

    /// Each register that the body uses, once, in the order of first use.
    pub fn registers(&self) -> Vec<Reg> {
        let (mut seen, mut registers) = (std::collections::HashSet::new(), Vec::new());
        let mut note = |reg: Option<Reg>| registers.extend(reg.filter(|reg| seen.insert(*reg)));
        for instruction in self.instructions() {
            note(instruction.predicate.map(|predicate| predicate.reg));
            for operand in &instruction.operands {
                operand.for_each_leaf(&mut |leaf| note(leaf.register()));
            }
        }
        registers
    }

    /// What the program or a pass has called a register. Use it for messages, and never to identify one.
    pub fn register_name(&self, reg: Reg) -> &str {
        self.name_of(reg.id)
    }

    /// As [`register_name`](Self::register_name).
    pub fn label_name(&self, label: Label) -> &str {
        self.name_of(label.0)
    }

    /// As [`register_name`](Self::register_name). `None` for a variable that is not the function's own.
    pub fn variable_name(&self, var: Var) -> Option<&str> {
        (!matches!(var.id, Id::Static(_))).then(|| self.name_of(var.id))
    }

    pub(crate) fn name_of(&self, id: Id) -> &str {
        match id {
            Id::Local(index) => &self.names[index as usize],
            Id::Reserved(name) => name,
            Id::Static(_) => unreachable!("only variables are static, and they hold their names"),
        }
    }
}

/// Makes a local ID with this name.
pub(crate) fn new_id(names: &mut Vec<Arc<str>>, name: impl Into<Arc<str>>) -> Id {
    names.push(name.into());
    Id::Local(names.len() as u32 - 1)
}
