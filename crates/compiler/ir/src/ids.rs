//! The identities of registers, labels, variables and functions.
//!
//! Names don't decide identity. A function keeps the names of its IDs only for printing and for messages.

use crate::{Space, Type};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Id {
    /// An index into the names of one function.
    Local(u32),
    /// A global, constant or shared variable of the program. Its number is unique in the module.
    Static(u32),
    /// A constant that a pass defines, so that all its code can refer to it.
    Reserved(&'static str),
}

/// A register of one function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Reg {
    pub(crate) id: Id,
    pub ty: Type,
    /// 1, or the N of a register that is declared as `.vN`.
    pub elements: u8,
}

impl Reg {
    /// A register in which a pass keeps its state. Every function that uses it has its own.
    /// It never collides with a register of the program. By convention `name` starts with that of the pass.
    pub const fn reserved(name: &'static str, ty: Type) -> Reg {
        Reg { id: Id::Reserved(name), ty, elements: 1 }
    }

    pub fn bits(self) -> u32 {
        self.ty.bits()
    }
}

/// A place in the code of one function, or the name of a jump table or call prototype.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Label(pub(crate) Id);

impl Label {
    /// As [`Reg::reserved`].
    pub const fn reserved(name: &'static str) -> Label {
        Label(Id::Reserved(name))
    }
}

/// Refers to a [`Variable`](crate::Variable): a parameter, or something in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Var {
    pub(crate) id: Id,
    pub space: Space,
}

impl Var {
    /// As [`Reg::reserved`]. The pass must also declare it, in a function or in the module.
    pub const fn reserved(name: &'static str, space: Space) -> Var {
        Var { id: Id::Reserved(name), space }
    }
}

/// A function's name, and who defines it. Equal names of different owners are different functions.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum FunctionId {
    /// The program's module defines it.
    Program(Arc<str>),
    /// The module only declares it. The driver or another module defines it.
    External(Arc<str>),
    /// A pass has added it.
    Added(Arc<str>),
}

impl FunctionId {
    pub fn added(name: &str) -> FunctionId {
        FunctionId::Added(name.into())
    }

    pub fn name(&self) -> &str {
        let (FunctionId::Program(name) | FunctionId::External(name) | FunctionId::Added(name)) =
            self;
        name
    }

    /// Whether this is the driver's function behind `printf`.
    pub fn is_printf(&self) -> bool {
        matches!(self, FunctionId::External(name) if &**name == "vprintf")
    }

    /// Whether this is the driver's function that a failed `assert` calls.
    pub fn is_failed_assertion(&self) -> bool {
        matches!(self, FunctionId::External(name) if &**name == "__assertfail")
    }
}
