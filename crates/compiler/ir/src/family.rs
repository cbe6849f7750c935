//! A coarse grouping of instructions, for reports and for the groups of fault sites.

use crate::Type;
use strum::{Display, VariantArray};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Fp32,
    Fp64,
    Fp16,
    Tensor,
    Int,
    Compare,
    Convert,
    /// Moves, selections, and the passing of parameters.
    Move,
    Load,
    /// Stores and atomics.
    Store,
    /// Barriers, and what the lanes of a warp do together.
    Sync,
    Control,
}

impl Family {
    pub const ALL: &[Family] = Family::VARIANTS;

    pub(crate) fn of_arithmetic(ty: Option<Type>) -> Family {
        match ty {
            None => Family::Control,
            Some(Type::F64) => Family::Fp64,
            Some(ty) if ty.is_half() => Family::Fp16,
            Some(ty) if ty.is_float() => Family::Fp32,
            Some(_) => Family::Int,
        }
    }
}
