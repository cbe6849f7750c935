//! The intermediate representation (IR): the typed form of PTX that passes read and write.
//!
//! [`lower`] turns a syntax tree into a [`Module`], and [`Module::to_ptx`] turns that back. In between:
//!
//! - Registers, labels and variables are IDs, so no two can be confused, whatever their names.
//! - Opcodes, modifiers and special registers are enums.
//! - Functions are flat: they have no nested blocks.
//! - Each instruction has an [`Origin`], which says whether it is the program's or was added by a pass.
//! - [`Instruction::effects`] is the one place that says what an instruction does.
//!
//! The IR is not in SSA form. Passes add code around the program's instructions and never optimise,
//! so a register may be written many times, as in PTX.

pub mod analysis;
mod builder;
mod directive;
mod effects;
mod family;
mod ids;
mod instruction;
mod lower;
mod mma;
mod modifier;
mod module;
mod operand;
mod print;
mod refusal;
mod special;
mod verify;

pub use builder::Builder;
pub use directive::{Directive, DirectiveKind};
pub use effects::{Access, AccessKind, Effects, Flow, Knowledge, Scope, Steering, Wait};
pub use family::Family;
pub use ids::{FunctionId, Label, Reg, Var};
pub use instruction::{Call, Instruction, Origin, Predicate, unless, when};
pub use lower::{lower, lower_all, lower_library};
pub use mma::Mma;
pub use modifier::{Modifier, Qualifier, words};
pub use module::{Function, Module, Statement, Variable};
pub use operand::{Address, Base, Operand, ToOperand, at};
pub use refusal::Refusal;
pub use special::{Axis, Coordinates, Special};
pub use verify::verify;
pub use warpguard_ptx::{Opcode, Space, Type};
