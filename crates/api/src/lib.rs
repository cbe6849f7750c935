//! Diverse redundancy for programs that load their own kernels.
//!
//! A [`Context`] owns a device and its memory. Each launch runs two or three times as its [`Policy`]
//! says, and [`Context::download`] gives only data on which the copies agree. A kernel that can't be
//! protected is an error, and doesn't run. `docs/protection.md` explains the policy.
//!
//! This is `cargo run -p warpguard-api --example saxpy`:
//!
//! ```
#![doc = include_str!("../examples/saxpy.rs")]
//! ```

mod confine;
mod context;
mod error;
mod memory;
mod module;

pub use bytemuck::Pod;
pub use context::Context;
pub use error::{Error, Result};
pub use memory::{Argument, Buffer};
pub use module::{Kernel, Module};
pub use warpguard_device::{DeviceInfo, DeviceKind, Dim3, ElementType, LaunchShape, Tolerance};
pub use warpguard_protect::{
    Audit, Choice, Class, CpuCopies, KernelProtection, Kernels, PlanEntry, Policy, Redundancy,
    Reshaping, Scheme, Sphere, Summary, Vote,
};
