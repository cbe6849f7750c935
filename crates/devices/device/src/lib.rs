//! The [`Device`] trait, and the one address space that every device presents.

mod alias;
mod arena;
mod compare;
mod element;
mod launch;
pub mod layout;
pub mod pages;
pub mod printf;

pub use alias::Alias;
pub use arena::{ALIGN, Allocation, Arena};
pub use compare::{Contents, Difference, Tolerance};
pub use element::ElementType;
pub use launch::{Dim3, LaunchShape};

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Instant;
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
    /// A kernel did what hardware stops a context for. Guarded kernels never do.
    #[error("{message}")]
    Fault { kind: FaultKind, message: String },
    /// Any other failure of the device or its driver.
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Cuda,
    Cpu,
}

impl std::fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            DeviceKind::Cuda => "cuda",
            DeviceKind::Cpu => "cpu",
        })
    }
}

/// Whose tensor cores the CPU device rounds like.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TensorCores {
    #[default]
    Hopper,
    Ampere,
}

impl TensorCores {
    pub const ALL: [TensorCores; 2] = [TensorCores::Hopper, TensorCores::Ampere];
    /// It carries the choice into the programs that warpguard starts.
    pub const VARIABLE: &str = "WARPGUARD_TENSOR_CORES";

    pub fn chosen() -> TensorCores {
        let name = std::env::var(Self::VARIABLE).unwrap_or_default();
        Self::ALL.into_iter().find(|own| own.to_string() == name).unwrap_or_default()
    }
}

impl std::fmt::Display for TensorCores {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(["hopper", "ampere"][*self as usize])
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    /// The compute capability: 90 for 9.0.
    pub architecture: u32,
    pub sm_count: u32,
    /// The most shared memory that one block can have, in bytes.
    pub max_shared: u32,
    pub memory: u64,
    /// Block `n` of a launch always runs on SM `n % sm_count`.
    pub round_robin: bool,
    pub threads_per_sm: u32,
    /// The peaks: the SMs' cycles, and the bytes of device memory, in a second.
    pub clock: u64,
    pub bandwidth: u64,
    /// A GPU's place on the bus, as `0000:3b:00.0`.
    pub bus_id: Option<String>,
}

/// What a kernel takes of an SM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resources {
    /// For each thread.
    pub registers: u32,
    /// The blocks that one SM can hold at once.
    pub resident: u32,
}

/// What stands behind mapped addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    Device,
    /// Host memory that this process can also use directly, at the same addresses.
    Host,
}

/// A kernel that one device has compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct KernelId(pub u32);

/// Gives the launches of [`Device::relay`].
pub type Relay<'a> = dyn FnMut(usize) -> Option<(KernelId, LaunchShape, Vec<u8>)> + 'a;

/// Something that runs PTX in the address space of [`layout`].
///
/// Operations take effect in the order of the calls. Those that return no data may return before
/// they are done, so a kernel's fault can surface in a later call. Any thread may call.
pub trait Device: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Backs unmapped addresses with zeros. Both ends are multiples of [`layout::GRANULE`].
    fn map(&self, range: Range<u64>, backing: Backing) -> Result<()>;

    fn write(&self, address: u64, data: &[u8]) -> Result<()>;

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()>;

    /// Sets each byte at `address + i` to byte `i % 4` of the little-endian `pattern`.
    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()>;

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()>;

    /// Compiles one kernel of a module that has no global or constant variables of its own.
    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId>;

    /// As [`compile`](Self::compile), but each function alone, for the kernel's limit on `registers`.
    /// That is much quicker for a large module, and makes calls cost more.
    fn compile_and_link(&self, module: &Module, kernel: &str, _registers: u32) -> Result<KernelId> {
        self.compile(module, kernel)
    }

    /// `params` holds the kernel's parameters as [`warpguard_ptx::analysis::Layout`] packs them.
    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()>;

    /// Launches that may run at the same time, as on streams of their own. Later operations wait
    /// for all of them.
    fn launch_together(&self, launches: &[(KernelId, LaunchShape, Vec<u8>)]) -> Result<()> {
        launches.iter().try_for_each(|(kernel, shape, params)| self.launch(*kernel, shape, params))
    }

    /// Starts each launch that `next` gives, beside the latest ones, whose number it is told. If it
    /// gives none or `lanes` are running, the oldest is waited for and it is asked again, until
    /// nothing runs. `next` must not call the device.
    fn relay(&self, _lanes: usize, next: &mut Relay) -> Result<()> {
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

    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Resources>;

    /// Waits for all operations, and lets the kernels' `printf` output out.
    fn synchronize(&self) -> Result<()>;

    /// Starts the one stopwatch, after all operations so far.
    fn start_timer(&self) -> Result<Instant> {
        self.synchronize().map(|()| Instant::now())
    }

    /// Waits for all operations, and gives the nanoseconds from the start to their end.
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
