//! PTX as data: a parser, a printer, a typed decode and the analyses that passes need.
//!
//! The [syntax tree](ast) is generic, so an instruction or directive that this crate has never
//! heard of survives a round trip. [`Instruction::opcode`] and its neighbours put types on top.

pub mod analysis;
pub mod ast;
mod decode;
mod edit;
mod error;
mod family;
mod lexer;
mod names;
mod parser;
mod printer;
mod tensor;
mod types;

pub use ast::*;
pub use decode::{Call, Opcode};
pub use edit::edit_mnemonics;
pub use error::ParseError;
pub use family::Family;
pub use names::{demangle, is_special_register, plain_name, spellings, with_prefix};
pub use parser::{MAX_TEXT, parse};
pub use tensor::Mma;
pub use types::{Space, Type};
