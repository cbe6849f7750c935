//! The CPU device, and the part of the driver API that a real driver would answer by itself.

pub mod device;
pub mod errors;
pub mod functions;
pub mod streams;

pub use device::{CONTEXT, set_limit};
pub use functions::Limits;
pub use streams::{check_event, check_stream};

use crate::process::{self, process};
use crate::serve::DefaultFloats;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use warpguard_cpu::CpuDevice;
use warpguard_device::{Device, DeviceInfo};
use warpguard_runtime::Platform;
use warpguard_runtime::image::Target;

pub static TABLES: &[&[&crate::entry::Entry]] =
    &[device::ENTRIES, errors::ENTRIES, functions::ENTRIES, streams::ENTRIES];

pub struct Cpu(CpuDevice);

static CPU: LazyLock<Arc<Cpu>> = LazyLock::new(|| {
    // The device's threads inherit the state of the floating-point unit.
    let _floats = DefaultFloats::set();
    let device = CpuDevice::in_place(process().assignment.job.threads);
    Arc::new(Cpu(device
        .unwrap_or_else(|error| process::fail(format!("the CPU device can't start: {error}")))))
});

impl Platform for Cpu {
    fn device(&self) -> &dyn Device {
        &self.0
    }

    fn is_mapped(&self, range: Range<u64>) -> bool {
        process::is_mapped(range)
    }

    fn host_limit(&self) -> u64 {
        host_limit()
    }

    fn launched(&self, name: &str, uncovered: Option<&str>) {
        process::count(name, uncovered);
    }
}

pub fn platform() -> Arc<Cpu> {
    CPU.clone()
}

pub fn info() -> &'static DeviceInfo {
    CPU.0.info()
}

/// Modules are loaded before `main`, which is too early to start the device: the program may fork.
pub fn target() -> Target {
    Target { architecture: ARCHITECTURE, driver: None }
}

/// The architecture whose PTX the device prefers. It tries any other too.
const ARCHITECTURE: u32 = 90;

/// A third of the machine's memory, since a managed buffer has a shadow of the same size.
pub fn host_limit() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let (pages, size) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    (pages as u64).saturating_mul(size as u64) / 3
}
