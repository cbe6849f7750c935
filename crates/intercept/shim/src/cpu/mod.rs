//! The runtime's platform on the CPU device, and the state that a real driver would keep for it.

pub mod capture;
pub mod device;
pub mod graphs;
mod limits;
pub mod streams;
mod texture_limits;

pub use device::{CONTEXT, attribute, set_limit};
pub use limits::Limits;
pub use streams::{check_event, check_stream};
pub use texture_limits::{LINEAR_TEXTURE_WIDTH, TEXTURE_LIMITS};

use crate::floats::DefaultFloats;
use crate::process::{self, process};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use warpguard_cpu::CpuDevice;
use warpguard_device::{Device, DeviceInfo};
use warpguard_runtime::Platform;
use warpguard_runtime::image::Target;

pub struct Cpu(CpuDevice);

static CPU: LazyLock<Arc<Cpu>> = LazyLock::new(|| {
    // The device's threads inherit the state of the floating-point unit.
    let _floats = DefaultFloats::set();
    let device = CpuDevice::in_place(process().config.job.threads);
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

    /// The most host memory that the program may pin or manage. It is a third of the machine's,
    /// since a managed buffer has a shadow of the same size.
    fn host_limit(&self) -> u64 {
        host_limit()
    }

    fn counter(&self, name: &str, uncovered: Option<&str>) -> usize {
        process::counter(name, uncovered).0
    }

    fn count(&self, counter: usize) {
        process().reporter.count(warpguard_protocol::Counter(counter));
    }
}

pub fn platform() -> Arc<Cpu> {
    CPU.clone()
}

pub fn info() -> &'static DeviceInfo {
    CPU.0.info()
}

/// Which PTX the CPU device accepts. This doesn't start the device: modules are loaded before
/// `main`, and the program may still fork.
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
