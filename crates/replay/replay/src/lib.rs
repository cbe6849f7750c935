//! Runs a recording again, without the program that made it.
//!
//! A [`Script`] is a recording made ready for that: its kernels are prepared, and its operations are a
//! list of steps. A [`Machine`] runs a script in the sandbox on one device, and keeps a snapshot of
//! memory to go back to.

mod black_boxes;
mod kernel;
mod labels;
mod machine;
mod script;
mod uncovered;
mod wgmma;

pub use black_boxes::BlackBoxes;
pub use kernel::Kernel;
pub use labels::{Labels, Named};
pub use machine::{CountedThreads, Digest, Machine, OpenCpu, Protected};
pub use script::{BlackBoxRole, Call, Read, Script, ScriptLaunch, Step, Work, follow};
pub use uncovered::Uncovered;
