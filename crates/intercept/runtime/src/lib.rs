//! One program's life on a device.
//!
//! A [`Runtime`] does each of the program's calls at once and in one order, and tells a
//! [`Supervisor`] what it did, as the operations of a recording.

mod error;
mod host_memory;
pub mod image;
mod journal;
mod kernel;
mod launch;
mod launch_record;
mod modules;
mod obstacle;
mod reach;
mod recorder;
mod registered;
mod runtime;
mod shadows;
mod supervisor;
mod transfer;
mod view;

pub use error::{Error, Result};
pub use host_memory::Mapping;
pub use kernel::{Kernel, Signature};
pub use launch::{GRAPH_LAUNCH, LaunchRequest, RunNatively};
pub use launch_record::{Code, Launch, Native, NativeLaunch, Ptx, PtxLaunch, Stream};
pub use obstacle::Obstacle;
pub use recorder::Recorder;
pub use runtime::{Kind, Platform, Pointer, Runtime};
pub use supervisor::{HostAccess, Launched, Reach, State, Stop, Supervisor};
pub use transfer::{Extent, Region, Side};
