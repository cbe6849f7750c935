//! The device that runs PTX on an NVIDIA GPU. The driver is loaded at run time.

mod device;
pub mod driver;
mod jit;
mod kernel;
mod locked_device;
mod pages;
mod probe;
mod session;
mod space;
#[cfg(test)]
mod tests;

pub use device::CudaDevice;
pub use probe::{Probe, describe, probe};
