//! Opcodes, and methods that read an instruction's modifiers and operands.

use crate::{Instruction, Operand, Space, Type};
use strum::{EnumString, IntoStaticStr};

/// The opcodes that warpguard knows by name. That doesn't mean that a pass supports them: the IR's
/// `effects` states what each one does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[rustfmt::skip]
pub enum Opcode {
    Abs, Activemask, Add, Addc, Alloca, And, Atom, Bar, Barrier, Bfe, Bfi, Bfind, Bmsk, Bra, Brev,
    Brkpt, Brx, Call, Clz, Cnot, Copysign, Cos, Cp, Createpolicy, Cvt, Cvta, Div, Dp2a, Dp4a, Elect,
    Ex2, Exit, Fence, Fma, Fns, Getctarank, Griddepcontrol, Isspacep, Ld, Ldmatrix, Ldu, Lg2, Lop3,
    Mad, Mad24, Madc, Mapa, Match, Max, Mbarrier, Membar, Min, Mma, Mov, Movmatrix, Mul, Mul24,
    Nanosleep, Neg, Not, Or, Pmevent, Popc, Prefetch, Prefetchu, Prmt, Rcp, Red, Redux, Rem, Ret,
    Rsqrt, Sad, Selp, Set, Setmaxnreg, Setp, Shf, Shfl, Shl, Shr, Sin, Slct, Sqrt, St, Stmatrix, Sub,
    Subc, Suld, Suq, Sured, Sust, Szext, Tanh, Testp, Tex, Tld4, Trap, Txq, Vote, Wgmma, Wmma, Xor,
    Unknown,
}

impl Opcode {
    pub fn from_name(name: &str) -> Opcode {
        name.parse().unwrap_or(Opcode::Unknown)
    }
}

/// The operands of a `call`.
#[derive(Debug, Clone, Copy)]
pub struct Call<'a> {
    pub returns: &'a [Operand],
    /// A function, or the register that holds its address.
    pub callee: &'a str,
    pub arguments: &'a [Operand],
    /// The prototype or target list of an indirect call.
    pub prototype: Option<&'a str>,
}

impl Instruction {
    pub fn opcode(&self) -> Opcode {
        Opcode::from_name(&self.name)
    }

    /// Whether the instruction has this modifier, which is given without its dot.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.iter().any(|found| found == modifier)
    }

    /// The type modifiers in order. With two, the first is the result's.
    pub fn types(&self) -> impl Iterator<Item = Type> {
        self.modifiers.iter().filter_map(|modifier| Type::from_name(modifier))
    }

    /// The first type modifier.
    pub fn ty(&self) -> Option<Type> {
        self.types().next()
    }

    /// The first state space named; `None` means generic.
    pub fn space(&self) -> Option<Space> {
        self.modifiers.iter().find_map(|modifier| Space::from_name(modifier))
    }

    /// The N of `.vN`, or 1.
    pub fn vector(&self) -> u32 {
        [("v2", 2), ("v4", 4), ("v8", 8)]
            .into_iter()
            .find_map(|(modifier, count)| self.has(modifier).then_some(count))
            .unwrap_or(1)
    }

    /// Every name in its operands, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.operands.iter().flat_map(Operand::names)
    }

    /// The operands of a `call`. `None` for any other instruction, and for a malformed call.
    pub fn call(&self) -> Option<Call<'_>> {
        fn list(operands: &[Operand]) -> (&[Operand], &[Operand]) {
            match operands {
                [Operand::List(list), rest @ ..] => (list, rest),
                rest => (&[], rest),
            }
        }
        if self.opcode() != Opcode::Call {
            return None;
        }
        let (returns, rest) = list(&self.operands);
        let (callee, rest) = rest.split_first()?;
        let (arguments, rest) = list(rest);
        let prototype = rest.first().and_then(Operand::as_name);
        Some(Call { returns, callee: callee.as_name()?, arguments, prototype })
    }
}
