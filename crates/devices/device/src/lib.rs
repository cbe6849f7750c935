//! The [`Device`] trait, and the one address space that every device presents.

mod alias;
mod arena;
pub mod capture_output;
mod compare;
mod element;
mod growing_area;
mod launch;
pub mod layout;
pub mod native;
pub mod pages;
pub mod printf;
mod range_set;

pub use alias::Alias;
pub use arena::{ALIGN, Allocation, Arena, granules};
pub use compare::{Contents, Difference, Tolerance, is_likely_integer};
pub use element::ElementType;
pub use growing_area::GrowingArea;
pub use launch::{Dim3, LaunchShape};
pub use native::NativeDevice;
pub use range_set::RangeSet;

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Instant;
use strum::{Display, EnumString, VariantArray};
use warpguard_ptx::Module;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// There is no such device on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// The device can't compile or run this PTX. The message names the line where it can.
    #[error("{0}")]
    Unsupported(String),
    /// The launch asks for more threads, blocks or shared memory than the device allows.
    #[error("invalid launch: {0}")]
    InvalidLaunch(String),
    #[error("out of device memory: {0}")]
    OutOfMemory(String),
    /// A kernel made an error for which hardware ends the context. Sandboxed kernels never do.
    #[error("{message}")]
    Fault { kind: FaultKind, message: String },
    /// Any other failure of the device or its driver.
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    IllegalAddress,
    MisalignedAddress,
    IllegalInstruction,
    StackOverflow,
    Trap,
    Assert,
    /// Every thread waits for another. Hardware would hang.
    Deadlock,
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum DeviceKind {
    Cuda,
    Cpu,
}

/// The GPU generation whose tensor cores the CPU device imitates in its rounding.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TensorCores {
    #[default]
    Hopper,
    Ampere,
}

impl TensorCores {
    pub const ALL: [TensorCores; 2] = *Self::VARIANTS.as_array().unwrap();
    /// The environment variable that passes the choice to the programs that warpguard starts.
    pub const VARIABLE: &str = "WARPGUARD_TENSOR_CORES";

    /// The choice in this process's environment, or else the default.
    pub fn chosen() -> TensorCores {
        let name = std::env::var(Self::VARIABLE).unwrap_or_default();
        name.parse().unwrap_or_default()
    }
}

/// A device's identity, limits and peak rates.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    /// The compute capability: 90 for 9.0.
    pub architecture: u32,
    pub sm_count: u32,
    /// The most shared memory that one block can have, in bytes.
    pub max_shared: u32,
    /// The size of the device's memory, in bytes.
    pub memory: u64,
    /// Whether block `n` of a launch always runs on SM `n % sm_count`.
    pub round_robin: bool,
    pub threads_per_sm: u32,
    /// The SMs' peak clock rate, in cycles per second.
    pub clock: u64,
    /// The peak bandwidth of device memory, in bytes per second.
    pub bandwidth: u64,
    /// A GPU's PCI address, such as `0000:3b:00.0`.
    pub bus_id: Option<String>,
}

/// How much of an SM a kernel uses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resources {
    /// The registers of each thread.
    pub registers: u32,
    /// The blocks that one SM can hold at once.
    pub resident: u32,
}

/// The kind of memory behind mapped addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Device,
    /// Host memory that this process can also use directly, at the same addresses.
    Host,
    /// Device memory for addresses that must be valid although nothing is kept there. Many of them
    /// may share the same bytes.
    Filler,
}

/// A kernel that one device has compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelId(pub u32);

/// The source of launches for [`Device::launch_pipelined`]. It is told how many launches are still running,
/// and returns the next one, or `None` if it has none for now.
pub type NextLaunch<'a> = dyn FnMut(usize) -> Option<(KernelId, LaunchShape, Vec<u8>)> + 'a;

/// Something that runs PTX in the address space of [`layout`].
///
/// Operations take effect in the order of the calls. Those that return no data may return before
/// they are done, so a kernel's fault can surface in a later call. Any thread may call.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// The device itself, for kernels that run as they are. If this is a wrapper around a device,
    /// the two have separate kernel IDs.
    fn native(&self) -> &dyn NativeDevice;

    /// Backs unmapped addresses with zeros. Both ends are multiples of [`layout::GRANULE`].
    fn map(&self, range: Range<u64>, backing: Backing) -> Result<()>;

    fn write(&self, address: u64, data: &[u8]) -> Result<()>;

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()>;

    /// Sets each byte at `address + i` to byte `i % 4` of the little-endian `pattern`.
    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()>;

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()>;

    /// Compiles one kernel of a module that has no global or constant variables of its own.
    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId>;

    /// As [`compile`](Self::compile), but compiles each function separately, within the kernel's
    /// limit on `registers`, and links them. That is much quicker for a large module, but calls
    /// cost more.
    fn compile_and_link(&self, module: &Module, kernel: &str, _registers: u32) -> Result<KernelId> {
        self.compile(module, kernel)
    }

    /// Launches a kernel. `params` holds its parameters as [`warpguard_ptx::analysis::Layout`]
    /// packs them.
    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()>;

    /// Starts launches that may run at the same time, as on separate streams. Later operations wait
    /// for all of them.
    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> Result<()> {
        launches.iter().try_for_each(|(kernel, shape, params)| self.launch(*kernel, shape, params))
    }

    /// Runs a pipeline of launches, of which up to `lanes` overlap.
    ///
    /// Each launch that `next` returns starts at once. When `next` returns `None`, or `lanes`
    /// launches are running, this waits for the oldest one and asks again. It returns once `next`
    /// has no launch and nothing runs. `next` must not call the device.
    fn launch_pipelined(&self, _lanes: usize, next: &mut NextLaunch) -> Result<()> {
        while let Some((kernel, shape, params)) = next(0) {
            self.launch(kernel, &shape, &params)?;
            self.synchronize()?;
        }
        Ok(())
    }

    /// Copies between device and host-backed memory while a kernel runs. Each copy is `[to, from,
    /// len]`, lies within one mapping at either end, and touches nothing that the others use. Later
    /// operations wait for all of it.
    fn overlap(
        &self,
        launch: Option<&(KernelId, LaunchShape, Vec<u8>)>,
        copies: &[[u64; 3]],
    ) -> Result<()> {
        copies.iter().try_for_each(|&[to, from, len]| self.copy(to, from, len))?;
        launch.map_or(Ok(()), |(kernel, shape, params)| self.launch(*kernel, shape, params))
    }

    /// The kernel's use of an SM when it is launched in this shape.
    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Resources>;

    /// Waits for all operations, and flushes the kernels' `printf` output.
    fn synchronize(&self) -> Result<()>;

    /// Starts the device's only timer, once all operations so far are done.
    fn start_timer(&self) -> Result<Instant> {
        self.synchronize().map(|()| Instant::now())
    }

    /// Waits for all operations, and returns the nanoseconds from the timer's start to their end.
    fn stop_timer(&self, started: Instant) -> Result<u64> {
        self.synchronize().map(|()| started.elapsed().as_nanos() as u64)
    }

    /// Gives each thread of later launches a call stack of at least `bytes`.
    fn reserve_stack(&self, bytes: u32) -> Result<()>;

    /// [`pages::hash`] of each [`layout::PAGE`] bytes from `address` on; the last may be shorter.
    fn hash_pages(&self, address: u64, len: u64) -> Result<Vec<u64>>;

    /// Does `action` to every page of `range` that is marked in the dirty map. See [`pages`].
    fn reconcile(&self, range: Range<u64>, action: pages::Reconcile) -> Result<()>;

    /// Runs the blocks and warps of later launches in another order, which depends only on `seed`;
    /// 0 is the usual order. This shows up results that depend on scheduling. Hardware, which has
    /// its own variation, ignores it.
    fn reorder(&self, _seed: u64) {}
}

impl From<Error> for warpguard_error::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Failed(_) => Self::Tool(error.to_string()),
            _ => Self::Target(error.to_string()),
        }
    }
}
