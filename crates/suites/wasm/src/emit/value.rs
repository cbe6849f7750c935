//! The values on WebAssembly's operand stack, and what the translator knows about them.

use warpguard_ir::{Operand, Reg, ToOperand, Type};

#[derive(Clone, Copy)]
pub(super) struct Value {
    /// `B32` or `B64`, for integers and floats alike.
    pub ty: Type,
    pub storage: Storage,
    pub known: Known,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    /// The bits of a constant.
    Constant(i64),
    Register(Reg),
    /// The register of a WebAssembly local, which may be overwritten while the value is on the stack.
    Local(Reg),
    /// The result of a comparison, which has not yet been converted to 0 or 1.
    Predicate(Reg),
}

/// What is known about a value as an address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Known {
    Nothing,
    /// It is the stack pointer, which is always aligned and within the stack.
    StackPointer,
    /// It is aligned, and starts a stack frame of this many bytes.
    Frame(u32),
    /// It probably points into a table of constants.
    Table,
    /// It took more than additions to compute. LLVM uses only additions for an address that steps
    /// through an array, so prefetching for this one would not help.
    Derived,
}

impl Value {
    pub fn new(ty: Type, storage: Storage) -> Value {
        Value { ty, storage, known: Known::Nothing }
    }

    pub fn constant(ty: Type, bits: i64) -> Value {
        Value::new(ty, Storage::Constant(bits))
    }

    pub fn as_constant(self) -> Option<i64> {
        if let Storage::Constant(bits) = self.storage { Some(bits) } else { None }
    }

    /// Panics for a constant.
    pub fn register(self) -> Reg {
        self.to_operand().as_reg().expect("the value is in a register")
    }
}

impl From<Reg> for Value {
    fn from(reg: Reg) -> Value {
        Value::new(reg.ty, Storage::Register(reg))
    }
}

impl ToOperand for Value {
    fn to_operand(&self) -> Operand {
        match self.storage {
            Storage::Constant(bits) => Operand::Int(bits),
            Storage::Register(reg) | Storage::Local(reg) | Storage::Predicate(reg) => {
                Operand::Reg(reg)
            }
        }
    }
}

/// The signed integer type that is as wide as `ty`.
pub(super) fn signed(ty: Type) -> Type {
    Type::signed(ty.bits())
}

/// The unsigned integer type that is as wide as `ty`.
pub(super) fn unsigned(ty: Type) -> Type {
    Type::unsigned(ty.bits())
}

/// The floating-point type that is as wide as `ty`, which has 32 or 64 bits.
pub(super) fn float(ty: Type) -> Type {
    if ty.bits() == 32 { Type::F32 } else { Type::F64 }
}
