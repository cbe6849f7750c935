//! Which instructions a fault can hit.

use serde::{Deserialize, Serialize};
use warpguard_ptx::analysis::Declarations;
use warpguard_ptx::{Function, Instruction, Module, Opcode, Space, Type};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Group {
    /// Any result in a general-purpose register.
    Gp,
    Fp32,
    Fp64,
    Fp16,
    Int,
    Load,
    Pred,
    /// The address of one access.
    Address,
    /// Stored data, before a launch. It has no sites in code.
    Memory,
    /// One product in a tensor core's dot product, which is then accumulated as the device does.
    Mma,
    /// The same product; it is subtracted from the result, and the faulty one is added.
    MmaSubtract,
    /// A result of `mma` or `wgmma`. No other group reaches a kernel that uses `wgmma`.
    Accumulator,
}

impl Group {
    pub const ALL: [Group; 12] = {
        use Group::*;
        [Gp, Fp32, Fp64, Fp16, Int, Load, Pred, Address, Memory, Mma, MmaSubtract, Accumulator]
    };

    pub fn hits_terms(self) -> bool {
        matches!(self, Group::Mma | Group::MmaSubtract)
    }
}

impl std::fmt::Display for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase().replace("subtract", "-subtract"))
    }
}

/// The values that count as fault sites.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selection {
    pub group: Group,
    /// Only values that have this bit.
    pub bit: Option<u32>,
    /// A fault is tied to an SM, a lane and an opcode: see [`lasting`](super::lasting).
    #[serde(default)]
    pub lasting: bool,
    /// `redux` belongs to the group of its type, as it did when the first fault IDs were made.
    #[serde(default)]
    pub typed_redux: bool,
}

/// An instruction that a fault can hit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Site {
    pub line: u32,
    pub instruction: String,
    /// The file and line that it was compiled from.
    pub source: Option<(String, u32)>,
    /// The bits in each value that can be hit.
    pub widths: Vec<u32>,
}

/// A register, and its width in bits.
pub type Value = (String, u32);

impl Selection {
    /// All values of the group, for transient faults.
    pub fn of(group: Group) -> Selection {
        Selection { group, bit: None, lasting: false, typed_redux: false }
    }

    pub fn admits(&self, width: u32) -> bool {
        self.bit.is_none_or(|bit| bit < width)
    }

    /// Whether [`typed_redux`](Self::typed_redux) changes the sites of a prepared kernel.
    pub fn depends_on_redux(&self, prepared: &Module) -> bool {
        let mut all = prepared.definitions().flat_map(Function::instructions);
        all.any(|own| self.group.has_results_of(own, true) != self.group.has_results_of(own, false))
    }

    /// The results of `instruction` that are in this selection.
    pub(super) fn results(&self, instruction: &Instruction, names: &Declarations) -> Vec<Value> {
        if instruction.line == 0 || !self.group.has_results_of(instruction, self.typed_redux) {
            return Vec::new();
        }
        let registers = instruction.destinations().into_iter();
        let typed =
            registers.filter_map(|name| Some((name.to_owned(), names.register(name)?.bits())));
        let wanted = |width: u32| (width == 1) == (self.group == Group::Pred) && self.admits(width);
        typed.filter(|(_, width)| wanted(*width)).collect()
    }
}

impl Group {
    fn has_results_of(self, instruction: &Instruction, typed_redux: bool) -> bool {
        use Opcode::*;
        let opcode = instruction.opcode();
        let moves =
            matches!(opcode, Mov | Cvta | Selp | Slct | Ld | Ldu | Ldmatrix | Atom | Createpolicy);
        let collective = matches!(
            opcode,
            Shfl | Vote | Match | Activemask | Elect | Bar | Barrier | Mma | Movmatrix
        ) || opcode == Redux && !typed_redux;
        let computed = instruction.ty().filter(|_| !moves && !collective);
        match self {
            // The callee's instructions make a call's result.
            Group::Gp | Group::Pred => opcode != Call,
            Group::Fp32 => matches!(computed, Some(Type::F32 | Type::F32x2 | Type::TF32)),
            Group::Fp64 => computed == Some(Type::F64),
            Group::Fp16 => computed.is_some_and(Type::is_half),
            Group::Int => computed.is_some_and(|ty| !ty.is_float()),
            Group::Load => {
                matches!(opcode, Ld | Ldu | Ldmatrix) && instruction.space() != Some(Space::Param)
            }
            Group::Accumulator => opcode == Mma,
            Group::Address | Group::Memory | Group::Mma | Group::MmaSubtract => false,
        }
    }
}
