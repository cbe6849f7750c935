//! Does a program's device calls: it manages the program's memory and modules, and runs its
//! launches.
//!
//! A [`Runtime`] does each of the program's calls at once and in one order, and tells a
//! [`Supervisor`] what it did, as the operations of a recording. Those operations are called the
//! log.
//!
//! A launch is covered if warpguard can rewrite its kernel and knows all the memory that it uses,
//! so that a replay can repeat it. Any other launch is opaque: it takes no faults, and its kernel
//! runs as it is, as a black box.

mod black_box;
mod effects;
pub mod emulation;
mod error;
mod flags;
mod graph;
mod host_memory;
pub mod image;
mod journal;
mod kernel;
mod launch;
mod launch_record;
mod mappings;
mod modules;
mod obstacle;
mod platform;
mod pointer;
mod reach;
mod recorder;
mod registered;
mod runtime;
mod shadows;
mod supervisor;
pub mod textures;
mod transfer;
mod variables;
mod view;

pub use black_box::{BlackBox, OwnBuild};
pub use error::{Error, Result};
pub use graph::{Graph, GraphStep, PerGraph};
pub use host_memory::Mapping;
pub use kernel::{Kernel, Signature};
pub use launch::{GRAPH_LAUNCH, LaunchRequest};
pub use launch_record::{
    BlackBoxUse, Code, Launch, Native, NativeLaunch, OpaqueDetails, Ptx, PtxLaunch, Stream,
};
pub use obstacle::Obstacle;
pub use platform::Platform;
pub use pointer::{Kind, Pointer};
pub use reach::NEAR;
pub use recorder::Recorder;
pub use runtime::Runtime;
pub use supervisor::{HostAccess, Launched, Reach, State, Stop, Supervisor};
pub use transfer::{Extent, Region, Side};
pub use variables::{FindVariable, Variable, Variables};
