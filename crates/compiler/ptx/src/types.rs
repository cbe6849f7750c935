//! Fundamental types and state spaces.

use strum::{Display, EnumString, IntoStaticStr};

/// A fundamental or packed PTX type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[rustfmt::skip]
pub enum Type {
    Pred,
    B8, B16, B32, B64, B128,
    U8, U16, U32, U64, U16x2,
    S8, S16, S32, S64, S16x2,
    F16, F16x2, BF16, BF16x2, TF32, F32, F32x2, F64, E4M3x2, E5M2x2,
    TexRef, SamplerRef, SurfRef,
}

impl Type {
    /// Reads a modifier, without its dot.
    pub fn from_name(name: &str) -> Option<Type> {
        name.parse().ok()
    }

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub const fn bits(self) -> u32 {
        use Type::*;
        match self {
            Pred => 1,
            B8 | U8 | S8 => 8,
            B16 | U16 | S16 | F16 | BF16 | E4M3x2 | E5M2x2 => 16,
            B32 | U32 | S32 | U16x2 | S16x2 | F16x2 | BF16x2 | TF32 | F32 => 32,
            B64 | U64 | S64 | F32x2 | F64 | TexRef | SamplerRef | SurfRef => 64,
            B128 => 128,
        }
    }

    /// The narrowest of `.b8` to `.b128` that has at least so many bits.
    pub fn untyped(bits: u32) -> Type {
        Type::narrowest([Type::B8, Type::B16, Type::B32, Type::B64], bits).unwrap_or(Type::B128)
    }

    /// As [`untyped`](Self::untyped), up to `.u64`.
    pub fn unsigned(bits: u32) -> Type {
        Type::narrowest([Type::U8, Type::U16, Type::U32], bits).unwrap_or(Type::U64)
    }

    /// As [`untyped`](Self::untyped), up to `.s64`.
    pub fn signed(bits: u32) -> Type {
        Type::narrowest([Type::S8, Type::S16, Type::S32], bits).unwrap_or(Type::S64)
    }

    fn narrowest<const N: usize>(types: [Type; N], bits: u32) -> Option<Type> {
        types.into_iter().find(|ty| ty.bits() >= bits)
    }

    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Type::S8 | Type::S16 | Type::S32 | Type::S64 | Type::S16x2)
    }

    pub fn is_unsigned(self) -> bool {
        matches!(self, Type::U8 | Type::U16 | Type::U32 | Type::U64 | Type::U16x2)
    }

    /// The untyped `.bN` types.
    pub fn is_bits(self) -> bool {
        matches!(self, Type::B8 | Type::B16 | Type::B32 | Type::B64 | Type::B128)
    }

    /// `f16` and `bf16`, alone or in pairs.
    pub fn is_half(self) -> bool {
        matches!(self, Type::F16 | Type::F16x2 | Type::BF16 | Type::BF16x2)
    }

    pub fn is_float(self) -> bool {
        self.is_half()
            || matches!(self, Type::TF32 | Type::F32 | Type::F32x2 | Type::F64)
            || matches!(self, Type::E4M3x2 | Type::E5M2x2)
    }

    /// Handles of textures, samplers and surfaces.
    pub fn is_opaque(self) -> bool {
        matches!(self, Type::TexRef | Type::SamplerRef | Type::SurfRef)
    }
}

/// A state space. An access that names none is generic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Space {
    Reg,
    Param,
    Local,
    Shared,
    Const,
    Global,
    Tex,
}

impl Space {
    /// Reads a modifier, without its dot. Sub-spaces such as `shared::cta` give their space.
    pub fn from_name(name: &str) -> Option<Space> {
        name.split("::").next()?.parse().ok()
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}
