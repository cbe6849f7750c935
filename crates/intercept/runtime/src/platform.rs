//! What the runtime needs from the device and the process that it runs in.

use std::ops::Range;
use warpguard_device::native::{Call, Place};
use warpguard_device::{self as device, Device, KernelId, LaunchShape};

/// A device whose host-backed memory lies in this process, and what else the runtime needs to know.
pub trait Platform: Send + Sync {
    fn device(&self) -> &dyn Device;

    /// Launches, waits, and gives the time on the device in nanoseconds.
    fn timed_launch(
        &self,
        kernel: KernelId,
        shape: &LaunchShape,
        params: &[u8],
    ) -> device::Result<u64> {
        let start = std::time::Instant::now();
        self.device().launch(kernel, shape, params)?;
        self.device().synchronize()?;
        Ok(start.elapsed().as_nanos() as u64)
    }

    /// As [`timed_launch`](Self::timed_launch), for a kernel that runs as it is.
    fn timed_call(&self, call: &Call) -> device::Result<u64> {
        let started = self.device().start_timer()?;
        self.device().native().call(call, Place::Anywhere)?;
        self.device().stop_timer(started)
    }

    /// False if no address is [foreign](Self::is_foreign) or [pageable](Self::is_pageable).
    fn may_reach_outside(&self) -> bool {
        false
    }

    /// Whether a kernel can reach memory at this address, which lies outside the layout.
    fn is_foreign(&self, _address: u64) -> bool {
        false
    }

    /// Whether this is ordinary memory of the process, on a device whose kernels can reach that.
    fn is_pageable(&self, _address: u64) -> bool {
        false
    }

    /// Whether the process has memory at all these addresses.
    fn is_mapped(&self, _range: Range<u64>) -> bool {
        true
    }

    /// The most host memory that the program may pin or manage, in bytes.
    fn host_limit(&self) -> u64 {
        u64::MAX
    }

    /// The counter for launches of `name`, with the reason if they aren't covered.
    fn counter(&self, _name: &str, _uncovered: Option<&str>) -> usize {
        0
    }

    /// Called for each launch that has run.
    fn count(&self, _counter: usize) {}
}
