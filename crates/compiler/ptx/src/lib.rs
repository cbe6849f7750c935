//! The syntax of PTX: a parser, a printer and a linker.
//!
//! The [syntax tree](ast) is generic, so an instruction or directive that this crate has never
//! heard of survives a round trip. Passes work on the typed form in `warpguard-ir`.

pub mod analysis;
pub mod ast;
mod combine;
mod decode;
mod edit;
mod error;
mod initialiser;
mod lexer;
mod link;
mod names;
mod parser;
mod printer;
mod types;

pub use ast::*;
pub use combine::combine;
pub use decode::{Call, Opcode};
pub use edit::edit_mnemonics;
pub use error::ParseError;
pub use lexer::has_names;
pub use link::{LinkError, is_renamed, link};
pub use names::{demangle, plain_name, spellings};
pub use parser::{MAX_TEXT, parse};
pub use types::{Space, Type};
