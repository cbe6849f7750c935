//! The types of data in buffers.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// The type of a buffer's elements. A variant's [tag](Self::tag) depends on its position.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ElementType {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

use ElementType::*;

impl ElementType {
    pub const ALL: [ElementType; 12] = *Self::VARIANTS.as_array().unwrap();

    /// The tag of data that a kernel stored, of a type that isn't clear. Data that no kernel stored
    /// has the tag 0.
    pub const UNCLEAR: u8 = 1;

    /// Added to the tag of a floating-point type if the kernel may only have copied the value, which may
    /// then be of any type.
    pub const COPIED: u8 = 0x80;

    /// The byte that stands for this type in the [type map](crate::layout::TYPE_MAP).
    pub fn tag(self) -> u8 {
        self as u8 + 2
    }

    /// `None` for a tag that names no type: 0, or [`UNCLEAR`](Self::UNCLEAR).
    pub fn from_tag(tag: u8) -> Option<ElementType> {
        Self::ALL.get(usize::from((tag & !Self::COPIED).checked_sub(2)?)).copied()
    }

    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        match self {
            I8 | U8 => 1,
            F16 | Bf16 | I16 | U16 => 2,
            F32 | I32 | U32 => 4,
            F64 | I64 | U64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F16 | Bf16 | F32 | F64)
    }
}

impl std::str::FromStr for ElementType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = Self::ALL.map(|ty| ty.to_string());
        let found = names.iter().position(|name| name.eq_ignore_ascii_case(text));
        found
            .map(|at| Self::ALL[at])
            .ok_or_else(|| format!("`{text}` is none of {}", names.join(", ")))
    }
}
