//! The log of a program's device calls, and its file format (see `docs/formats.md`).
//!
//! A recording is one ordered list of [operations](Op) on the address space that all devices
//! share, so it replays anywhere. [`Memory`] does the part of a replay that isn't a launch.

mod error;
mod frame;
mod label;
mod memory;
mod op;
mod reader;
mod writer;

pub use error::Error;
pub use frame::{VERSION, has_magic};
pub use label::{Label, MARK_PREFIX, NamedBuffer};
pub use memory::Memory;
pub use op::{Header, NativeCall, Op, Opaque, RecordedLaunch, Refused, Repeat};
pub use reader::{Recording, Span};
pub use writer::{Writer, seal, seal_with};
