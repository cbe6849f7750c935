//! Runs kernels so that they can neither fault nor hang the device, whatever their registers hold.
//!
//! [`warpguard_passes::sandbox`] rewrites the kernels. This crate is the host's side: it compiles those
//! builds, maps the memory that they report to, and reads their reports. Users know it as `--guard`.
//! Protection uses it to contain a replica, and fault injection to contain a fault.

mod launch;
mod sandbox;

pub use launch::{Limits, Role, SandboxedLaunch};
pub use sandbox::{BuildKey, Halted, PendingLaunch, Sandbox};
