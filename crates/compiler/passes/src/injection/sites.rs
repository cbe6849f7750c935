//! Decides which instructions and results a fault can hit, for each `--group`.
//!
//! A [`Site`] here is an instruction in the code. Each execution of it by a thread is one of the
//! fault sites that a campaign draws from.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};
use warpguard_ir::{Family, Flow, Instruction, Module, Opcode, Reg, Type};

/// A kind of value that faults hit.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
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
    /// What a launch has written, right after it. It has no sites in code, so it reaches every kernel.
    Output,
}

impl Group {
    pub const ALL: &[Group] = Group::VARIANTS;

    /// Whether its faults hit data in memory, and no instruction.
    pub fn hits_data(self) -> bool {
        matches!(self, Group::Memory | Group::Output)
    }

    /// Whether its faults hit single products inside a tensor core.
    pub fn hits_terms(self) -> bool {
        matches!(self, Group::Mma | Group::MmaSubtract)
    }
}

/// The values that count as fault sites.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SiteSelection {
    pub group: Group,
    /// Only values that have this bit.
    pub bit: Option<u32>,
    /// A fault is tied to an SM, a lane and an opcode: see [`lasting`](super::lasting).
    #[serde(default)]
    pub lasting: bool,
    /// Counts the warp reduction `redux` as arithmetic of its type. It is needed to read older
    /// fault IDs, which number the sites in that way.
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

impl Site {
    pub(super) fn new(module: &Module, instruction: &Instruction, widths: Vec<u32>) -> Site {
        let (line, source) =
            (instruction.origin.line().unwrap_or(0), module.source_of(instruction));
        let name = instruction.stands_for.as_deref().map_or(instruction.mnemonic(), str::to_owned);
        Site { line, instruction: name, source, widths }
    }
}

impl SiteSelection {
    /// All values of the group, for transient faults.
    pub fn of(group: Group) -> SiteSelection {
        SiteSelection { group, bit: None, lasting: false, typed_redux: false }
    }

    /// Whether a value of this width has the bit that the selection asks for.
    pub fn admits(&self, width: u32) -> bool {
        self.bit.is_none_or(|bit| bit < width)
    }

    /// Whether [`typed_redux`](Self::typed_redux) changes the sites of a prepared kernel.
    pub fn depends_on_redux(&self, prepared: &Module) -> bool {
        let has_results = |instruction, typed| self.group.has_results_of(instruction, typed);
        prepared.instructions().any(|found| has_results(found, true) != has_results(found, false))
    }

    /// The results of `instruction` that are in this selection.
    pub(super) fn results(&self, instruction: &Instruction) -> Vec<Reg> {
        if !instruction.origin.is_program()
            || !self.group.has_results_of(instruction, self.typed_redux)
        {
            return Vec::new();
        }
        let mut results = instruction.writes();
        results.retain(|reg| {
            (reg.ty == Type::Pred) == (self.group == Group::Pred) && self.admits(reg.bits())
        });
        results
    }
}

impl Group {
    fn has_results_of(self, instruction: &Instruction, typed_redux: bool) -> bool {
        let effects = instruction.effects();
        let computes = match effects.family {
            Family::Move | Family::Load | Family::Store | Family::Tensor => false,
            Family::Sync => typed_redux && instruction.opcode == Opcode::Redux,
            _ => true,
        };
        let computed = instruction.ty().filter(|_| computes);
        match self {
            // The callee's instructions make a call's result.
            Group::Gp | Group::Pred => effects.flow != Flow::Call,
            Group::Fp32 => matches!(computed, Some(Type::F32 | Type::F32x2 | Type::TF32)),
            Group::Fp64 => computed == Some(Type::F64),
            Group::Fp16 => computed.is_some_and(Type::is_half),
            Group::Int => computed.is_some_and(|ty| !ty.is_float()),
            Group::Load => effects.family == Family::Load || instruction.stands_for.is_some(),
            Group::Accumulator => instruction.opcode == Opcode::Mma,
            Group::Address | Group::Memory | Group::Output | Group::Mma | Group::MmaSubtract => {
                false
            }
        }
    }
}
