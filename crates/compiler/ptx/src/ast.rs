//! The syntax tree. `Display` prints any node as PTX.

use crate::{Space, Type};

/// One PTX file.
#[derive(Debug, Clone, PartialEq)]
pub struct Module {
    /// The ISA version, major and minor.
    pub version: (u32, u32),
    /// The words of `.target`, such as `sm_90a` and `debug`.
    pub target: Vec<String>,
    pub address_size: Option<u32>,
    pub items: Vec<Item>,
}

/// A top-level declaration or directive.
#[derive(Debug, Clone, PartialEq)]
pub enum Item {
    Variable(Variable),
    Function(Function),
    /// `.file`, `.section`, `.pragma`, `.alias`, or one that we don't know.
    Directive(Directive),
}

/// A directive that is kept as text.
#[derive(Debug, Clone, PartialEq)]
pub struct Directive {
    /// The name, without its dot.
    pub name: String,
    /// All that follows the name, with the closing `;` or `}` if it has one.
    pub text: String,
}

/// A kernel or a device function, defined or only declared.
#[derive(Debug, Clone, PartialEq)]
pub struct Function {
    /// `visible`, `extern` or `weak`.
    pub linkage: Option<String>,
    /// Whether it is an `.entry` and not a `.func`.
    pub is_kernel: bool,
    /// The text of `.attribute(...)`, if any.
    pub attribute: Option<String>,
    pub returns: Vec<Variable>,
    pub name: String,
    pub params: Vec<Variable>,
    /// `.maxntid`, `.noreturn` and the like.
    pub directives: Vec<Directive>,
    /// `None` for a declaration.
    pub body: Option<Vec<Statement>>,
    pub line: u32,
}

/// A variable, register or parameter.
#[derive(Debug, Clone, PartialEq)]
pub struct Variable {
    pub linkage: Option<String>,
    pub space: Space,
    pub align: Option<u32>,
    /// 1 for a scalar, else the N of `.vN`.
    pub vector: u32,
    pub ty: Type,
    /// As written, such as `.ptr .global .align 16` or `.attribute(.managed)`.
    pub attributes: Vec<String>,
    pub name: String,
    /// The N of `%r<N>`, which declares `%r0` to `%r(N-1)`.
    pub count: Option<u32>,
    /// Array dimensions; `None` for `[]`.
    pub dims: Vec<Option<u64>>,
    pub init: Option<Init>,
    pub line: u32,
}

/// A variable's initialiser. Floating-point values are held as their bits.
#[derive(Debug, Clone, PartialEq)]
pub enum Init {
    List(Vec<Init>),
    Int(i64),
    F32(u32),
    F64(u64),
    /// `name+offset` or `generic(name)+offset`; with `mask`, the byte that `0xFF00(...)` selects.
    Address {
        name: String,
        offset: i64,
        generic: bool,
        mask: Option<u64>,
    },
    /// An expression that we don't evaluate.
    Raw(String),
}

/// One element of a function's body.
#[derive(Debug, Clone, PartialEq)]
pub enum Statement {
    Instruction(Instruction),
    Label(String),
    Variable(Variable),
    Block(Vec<Statement>),
    /// `name: .callprototype (returns) _ (params);`
    Prototype {
        name: String,
        returns: Vec<Variable>,
        params: Vec<Variable>,
        tail: String,
    },
    /// `name: .branchtargets ...;` or `name: .calltargets ...;`
    Targets {
        name: String,
        directive: String,
        targets: Vec<String>,
    },
    Directive(Directive),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Instruction {
    pub predicate: Option<Predicate>,
    /// The opcode as written: `ld` in `ld.global.f32`.
    pub name: String,
    /// The modifiers, without their dots: `global` and `f32` in `ld.global.f32`.
    pub modifiers: Vec<String>,
    pub operands: Vec<Operand>,
    /// The line of the parsed text, from 1. It is 0 for code that a pass added.
    pub line: u32,
    /// The line of the CUDA source, from the latest `.loc`.
    pub source: Option<SourceLine>,
}

/// The condition on which an instruction runs: `@register` or `@!register`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Predicate {
    pub register: String,
    pub negated: bool,
}

/// A line of the source that the PTX was compiled from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SourceLine {
    /// The index of a `.file` directive.
    pub file: u32,
    pub line: u32,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Operand {
    /// A register, special register (`%tid.x`), variable, function, label, or the sink `_`.
    Name(String),
    /// `!predicate`
    Not(String),
    /// `name+offset`, outside brackets.
    Offset(String, i64),
    Int(i64),
    /// `0fXXXXXXXX`
    F32(u32),
    /// `0dXXXXXXXXXXXXXXXX`, or a decimal literal.
    F64(u64),
    /// `[base+offset]`, or `[offset]`.
    Address {
        base: Option<String>,
        offset: i64,
    },
    /// `[a, b, ...]`, as textures and tensor copies take.
    Bracket(Vec<Operand>),
    /// `{a, b}`
    Vector(Vec<Operand>),
    /// `(a, b)`, in a call.
    List(Vec<Operand>),
    /// `a|b`
    Pair(Box<Operand>, Box<Operand>),
    /// An expression that we don't evaluate.
    Raw(String),
}

impl Module {
    /// All functions, whether defined or only declared.
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.items.iter().filter_map(|item| match item {
            Item::Function(function) => Some(function),
            _ => None,
        })
    }

    /// Functions with a body.
    pub fn definitions(&self) -> impl Iterator<Item = &Function> {
        self.functions().filter(|function| function.body.is_some())
    }

    /// The definition of that name.
    pub fn function(&self, name: &str) -> Option<&Function> {
        self.definitions().find(|function| function.name == name)
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Function> {
        self.definitions().filter(|function| function.is_kernel)
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.items.iter().filter_map(|item| match item {
            Item::Variable(variable) => Some(variable),
            _ => None,
        })
    }

    /// The number in the target's name: 90 for `sm_90a`.
    pub fn architecture(&self) -> Option<u32> {
        architecture(&self.target)
    }
}

/// The number in the words of a `.target`: 90 for `sm_90a`.
pub fn architecture(target: &[String]) -> Option<u32> {
    let digits = target.iter().find_map(|word| word.strip_prefix("sm_"))?;
    digits.trim_end_matches(char::is_alphabetic).parse().ok()
}

impl Directive {
    /// The index and the path, if this is a `.file`.
    pub fn source_file(&self) -> Option<(u32, String)> {
        let (index, rest) = self.text.split_once('"').filter(|_| self.name == "file")?;
        Some((index.trim().parse().ok()?, crate::lexer::unquote(rest)))
    }
}

impl Statement {
    /// The name of a label, prototype or list of targets.
    pub fn label(&self) -> Option<&str> {
        match self {
            Statement::Label(name)
            | Statement::Prototype { name, .. }
            | Statement::Targets { name, .. } => Some(name),
            _ => None,
        }
    }
}

impl AsRef<Variable> for Variable {
    fn as_ref(&self) -> &Variable {
        self
    }
}

impl Function {
    /// The function without its body.
    pub fn declaration(&self) -> Function {
        Function {
            linkage: self.linkage.clone(),
            attribute: self.attribute.clone(),
            returns: self.returns.clone(),
            name: self.name.clone(),
            params: self.params.clone(),
            directives: self.directives.clone(),
            body: None,
            ..*self
        }
    }

    /// The body's statements in order, with those of nested blocks in place of the blocks.
    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        let mut stack = vec![self.body.as_deref().unwrap_or_default().iter()];
        std::iter::from_fn(move || {
            loop {
                match stack.last_mut()?.next() {
                    Some(Statement::Block(inner)) => stack.push(inner.iter()),
                    Some(statement) => return Some(statement),
                    None => _ = stack.pop(),
                }
            }
        })
    }

    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.statements().filter_map(|statement| match statement {
            Statement::Instruction(instruction) => Some(instruction),
            _ => None,
        })
    }

    /// The variables and registers that the body declares.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.statements().filter_map(|statement| match statement {
            Statement::Variable(variable) => Some(variable),
            _ => None,
        })
    }

    /// The numbers after a directive such as `maxntid`. `None` if the function lacks the directive,
    /// or if a value isn't a number.
    pub fn directive_values(&self, name: &str) -> Option<Vec<u32>> {
        let directive = self.directives.iter().find(|directive| directive.name == name)?;
        directive.text.split(',').map(|value| value.trim().parse().ok()).collect()
    }
}

impl Variable {
    pub fn scalar(space: Space, ty: Type, name: impl Into<String>) -> Variable {
        Variable {
            linkage: None,
            space,
            align: None,
            vector: 1,
            ty,
            attributes: Vec::new(),
            name: name.into(),
            count: None,
            dims: Vec::new(),
            init: None,
            line: 0,
        }
    }

    /// An array of bytes; of no stated length if `len` is `None`.
    pub fn bytes(space: Space, name: impl Into<String>, align: u32, len: Option<u64>) -> Variable {
        Variable { align: Some(align), dims: vec![len], ..Variable::scalar(space, Type::B8, name) }
    }

    /// The size in bytes. An open dimension takes its initialiser's length, and is 0 without one.
    pub fn size(&self) -> u64 {
        let open = match &self.init {
            Some(Init::List(values)) => values.len() as u64,
            _ => 0,
        };
        let element = u64::from(self.ty.bytes() * self.vector);
        self.dims.iter().fold(element, |size, dim| size.saturating_mul(dim.unwrap_or(open)))
    }

    pub fn alignment(&self) -> u32 {
        self.align.unwrap_or(1).max(self.ty.bytes() * self.vector)
    }

    pub fn is_extern(&self) -> bool {
        self.linkage.as_deref() == Some("extern")
    }

    pub fn is_managed(&self) -> bool {
        self.attributes.iter().any(|attribute| attribute.contains(".managed"))
    }
}

impl Instruction {
    /// An instruction without a predicate, from its dotted mnemonic, such as `add.s32`.
    pub fn new(mnemonic: &str, operands: Vec<Operand>) -> Instruction {
        let mut words = mnemonic.split('.').map(str::to_owned);
        let name = words.next().unwrap_or_default();
        Instruction {
            predicate: None,
            name,
            modifiers: words.collect(),
            operands,
            line: 0,
            source: None,
        }
    }

    /// The opcode and its modifiers, as written.
    pub fn mnemonic(&self) -> String {
        self.modifiers.iter().fold(self.name.clone(), |text, modifier| text + "." + modifier)
    }
}

impl Operand {
    pub fn address(base: impl Into<String>, offset: i64) -> Operand {
        Operand::Address { base: Some(base.into()), offset }
    }

    pub fn as_name(&self) -> Option<&str> {
        match self {
            Operand::Name(name) => Some(name),
            _ => None,
        }
    }

    /// Every name in the operand, at any depth, in order.
    pub fn names(&self) -> Vec<&str> {
        match self {
            Operand::Name(name) | Operand::Not(name) | Operand::Offset(name, _) => vec![name],
            Operand::Address { base, .. } => base.as_deref().into_iter().collect(),
            Operand::Bracket(parts) | Operand::Vector(parts) | Operand::List(parts) => {
                parts.iter().flat_map(Operand::names).collect()
            }
            Operand::Pair(first, second) => [first.names(), second.names()].concat(),
            Operand::Int(_) | Operand::F32(_) | Operand::F64(_) | Operand::Raw(_) => Vec::new(),
        }
    }

    /// Calls `visit` on every name in the operand.
    pub fn rename(&mut self, visit: &mut impl FnMut(&mut String)) {
        match self {
            Operand::Name(name) | Operand::Not(name) | Operand::Offset(name, _) => visit(name),
            Operand::Address { base, .. } => base.iter_mut().for_each(visit),
            Operand::Bracket(parts) | Operand::Vector(parts) | Operand::List(parts) => {
                parts.iter_mut().for_each(|part| part.rename(visit));
            }
            Operand::Pair(first, second) => {
                first.rename(visit);
                second.rename(visit);
            }
            Operand::Int(_) | Operand::F32(_) | Operand::F64(_) | Operand::Raw(_) => {}
        }
    }
}
