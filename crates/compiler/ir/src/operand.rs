//! The operands of an instruction.
//!
//! Some operands hold others, as the vector `{a, b}` does. One that holds none is a *leaf*.

use crate::{FunctionId, Label, Predicate, Reg, Special, Var};

#[derive(Debug, Clone, PartialEq)]
pub enum Operand {
    Reg(Reg),
    /// `!predicate`
    Not(Reg),
    /// A part of a register, by its suffix: an element of a vector (`.x`) or a video selector (`.b0`).
    Part(Reg, String),
    /// `register+offset`, outside brackets.
    Sum(Reg, i64),
    Special(Special),
    /// `_`, which discards a result.
    Sink,
    Int(i64),
    /// The bits of a floating-point literal.
    F32(u32),
    F64(u64),
    /// A variable's address plus an offset. In a call, the parameter itself.
    Variable(Var, i64),
    Function(FunctionId),
    Label(Label),
    Address(Address),
    /// `[a, b, ...]`, as textures and tensor copies take.
    Bracket(Vec<Operand>),
    /// `{a, b}`
    Vector(Vec<Operand>),
    /// `(a, b)`, in a call.
    List(Vec<Operand>),
    /// `a|b`
    Pair(Box<[Operand; 2]>),
    /// A constant expression that is not evaluated, such as `1<<4`. It holds no names.
    Expression(String),
}

/// `[base+offset]`
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub base: Base,
    pub offset: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Base {
    Reg(Reg),
    Variable(Var),
    /// The offset is the whole address.
    Zero,
}

/// The address `[base+offset]`.
pub fn at(base: impl Into<Base>, offset: i64) -> Address {
    Address { base: base.into(), offset }
}

impl From<Reg> for Base {
    fn from(reg: Reg) -> Base {
        Base::Reg(reg)
    }
}

impl From<Var> for Base {
    fn from(var: Var) -> Base {
        Base::Variable(var)
    }
}

impl Operand {
    pub fn vector(elements: impl IntoIterator<Item = impl ToOperand>) -> Operand {
        Operand::Vector(elements.into_iter().map(|element| element.to_operand()).collect())
    }

    pub fn as_reg(&self) -> Option<Reg> {
        if let Operand::Reg(reg) = self { Some(*reg) } else { None }
    }

    pub fn as_label(&self) -> Option<Label> {
        if let Operand::Label(label) = self { Some(*label) } else { None }
    }

    /// The elements of a vector. Any other operand is its own only element.
    pub fn elements(&self) -> &[Operand] {
        match self {
            Operand::Vector(elements) => elements,
            single => std::slice::from_ref(single),
        }
    }

    /// The operands in it that hold no further operands, in order.
    pub fn leaves(&self) -> Vec<&Operand> {
        let mut leaves = Vec::new();
        self.for_each_leaf(&mut |leaf| leaves.push(leaf));
        leaves
    }

    pub(crate) fn for_each_leaf<'a>(&'a self, visit: &mut impl FnMut(&'a Operand)) {
        match self {
            Operand::Bracket(parts) | Operand::Vector(parts) | Operand::List(parts) => {
                parts.iter().for_each(|part| part.for_each_leaf(visit));
            }
            Operand::Pair(parts) => parts.iter().for_each(|part| part.for_each_leaf(visit)),
            leaf => visit(leaf),
        }
    }

    pub fn for_each_leaf_mut(&mut self, visit: &mut impl FnMut(&mut Operand)) {
        match self {
            Operand::Bracket(parts) | Operand::Vector(parts) | Operand::List(parts) => {
                parts.iter_mut().for_each(|part| part.for_each_leaf_mut(visit));
            }
            Operand::Pair(parts) => parts.iter_mut().for_each(|part| part.for_each_leaf_mut(visit)),
            leaf => visit(leaf),
        }
    }

    /// Every register in the operand, at any depth, in order.
    pub fn registers(&self) -> Vec<Reg> {
        let mut registers = Vec::new();
        self.for_each_leaf(&mut |leaf| registers.extend(leaf.register()));
        registers
    }

    /// The register that a leaf uses, in whatever way.
    pub fn register(&self) -> Option<Reg> {
        match self {
            Operand::Reg(reg) | Operand::Not(reg) => Some(*reg),
            Operand::Part(reg, _) | Operand::Sum(reg, _) => Some(*reg),
            Operand::Address(Address { base: Base::Reg(reg), .. }) => Some(*reg),
            _ => None,
        }
    }

    /// As [`register`](Self::register), to replace it.
    pub fn register_mut(&mut self) -> Option<&mut Reg> {
        match self {
            Operand::Reg(reg)
            | Operand::Not(reg)
            | Operand::Part(reg, _)
            | Operand::Sum(reg, _) => Some(reg),
            Operand::Address(Address { base: Base::Reg(reg), .. }) => Some(reg),
            _ => None,
        }
    }

    /// The variable that a leaf names, as a value or as the base of an address.
    pub fn variable(&self) -> Option<Var> {
        match self {
            Operand::Variable(var, _) => Some(*var),
            Operand::Address(Address { base: Base::Variable(var), .. }) => Some(*var),
            _ => None,
        }
    }
}

/// Anything that can stand as an operand of [`op!`](crate::op).
pub trait ToOperand {
    fn to_operand(&self) -> Operand;
}

impl<T: ToOperand> ToOperand for &T {
    fn to_operand(&self) -> Operand {
        (**self).to_operand()
    }
}

macro_rules! operands {
    ($($($ty:ty)|* => |$value:ident| $operand:expr;)*) => {$($(
        impl ToOperand for $ty {
            fn to_operand(&self) -> Operand {
                let $value = self;
                $operand
            }
        }
    )*)*};
}

operands! {
    i32 | u32 | u64 | usize => |number| Operand::Int(*number as i64);
    i64 => |number| Operand::Int(*number);
    Operand => |operand| operand.clone();
    Reg => |reg| Operand::Reg(*reg);
    Special => |special| Operand::Special(*special);
    Label => |label| Operand::Label(*label);
    Var => |var| Operand::Variable(*var, 0);
    Address => |address| Operand::Address(*address);
    Predicate => |predicate| match predicate.negated {
        true => Operand::Not(predicate.reg),
        false => Operand::Reg(predicate.reg),
    };
    Base => |base| match base {
        Base::Reg(reg) => Operand::Reg(*reg),
        Base::Variable(var) => Operand::Variable(*var, 0),
        Base::Zero => Operand::Int(0),
    };
}
