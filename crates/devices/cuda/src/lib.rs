//! The device that runs PTX on an NVIDIA GPU. The driver is loaded at run time.

mod adopted;
mod device;
pub mod driver;
mod jit;
mod kernel;
mod kernels;
mod loader;
mod locked_device;
mod native;
mod pages;
mod probe;
mod session;
mod sets;
mod space;
#[cfg(test)]
mod tests;

pub use device::CudaDevice;
pub use probe::{Probe, describe, probe};
