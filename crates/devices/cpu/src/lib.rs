//! A device that runs PTX on the processor, a warp at a time.
//!
//! ```text
//! PTX ─ isa ─► operations on virtual registers ─ compile ─► Program ─ exec ─► memory
//! ```
//!
//! `isa` says what each instruction means, `compile` orders the code and allocates registers, and
//! `exec` runs warps, blocks and grids. Every call finishes before it returns.

mod compile;
mod exec;
mod isa;
mod machine;
mod memory;
mod native;
mod program;
mod softfloat;

use exec::{Executor, Extensions};
use memory::{Memory, Placement};
use program::Program;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use warpguard_device::pages::Reconcile;
use warpguard_device::{
    Backing, Device, DeviceInfo, DeviceKind, Error, KernelId, LaunchShape, NativeDevice, Resources,
    Result, TensorCores, layout,
};
use warpguard_ptx::Module;

/// With a seed in this variable, blocks start on any SM and go on in any order, as on a GPU.
const SCATTER: &str = "WARPGUARD_SCATTER";

/// Runs kernels on the processor, with the results of an H100.
pub struct CpuDevice {
    info: DeviceInfo,
    extensions: Extensions,
    tensor_cores: TensorCores,
    state: Mutex<State>,
}

struct State {
    memory: Memory,
    kernels: Vec<Program>,
    executor: Executor,
    native: native::NativeState,
}

impl CpuDevice {
    /// A device with memory of its own, which uses up to `threads` threads. A process can have
    /// many. [`Backing::Host`] memory is no more visible to the host than any other.
    pub fn new(threads: usize) -> Result<CpuDevice> {
        Self::with(threads, Placement::Anywhere, layout::END)
    }

    /// As [`new`](Self::new), with room for the mirrors of a protected program. That takes four
    /// times as many of the process's addresses.
    pub fn with_mirrors(threads: usize) -> Result<CpuDevice> {
        Self::with(threads, Placement::Anywhere, layout::MIRRORS_END)
    }

    /// A device whose memory lies at the layout's own addresses, so that the host can use its
    /// pointers. A process can have one at a time.
    pub fn in_place(threads: usize) -> Result<CpuDevice> {
        Self::with(threads, Placement::InPlace, layout::ADDRESSES_END)
    }

    /// Compiles later kernels as for a processor with no vector extensions. Results are the same.
    pub fn without_extensions(mut self) -> CpuDevice {
        self.extensions = Extensions::NONE;
        self
    }

    /// Compiles later kernels with this arithmetic, whatever the environment says.
    pub fn with_tensor_cores(self, tensor_cores: TensorCores) -> CpuDevice {
        CpuDevice { tensor_cores, ..self }
    }

    fn with(threads: usize, placement: Placement, end: u64) -> Result<CpuDevice> {
        let scatter = std::env::var(SCATTER).ok().and_then(|seed| seed.parse().ok());
        let state = State {
            memory: Memory::reserve(placement, end)?,
            kernels: Vec::new(),
            executor: Executor::new(threads, scatter),
            native: Default::default(),
        };
        let info = DeviceInfo {
            kind: DeviceKind::Cpu,
            name: match TensorCores::chosen() {
                TensorCores::Hopper => "warpguard CPU device".into(),
                other => format!("warpguard CPU device (--tensor-cores {other})"),
            },
            architecture: machine::ARCHITECTURE,
            sm_count: machine::SM_COUNT,
            max_shared: machine::MAX_SHARED,
            memory: memory::installed(),
            round_robin: scatter.is_none(),
            threads_per_sm: machine::WARPS_PER_SM * machine::LANES as u32,
            clock: machine::CLOCK,
            bandwidth: machine::BANDWIDTH,
            bus_id: None,
        };
        Ok(CpuDevice {
            info,
            extensions: Extensions::detect(),
            tensor_cores: TensorCores::chosen(),
            state: Mutex::new(state),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn find(kernels: &mut [Program], kernel: KernelId) -> Result<&mut Program> {
    let none = || Error::InvalidLaunch(format!("this device has no kernel number {}", kernel.0));
    kernels.get_mut(kernel.0 as usize).ok_or_else(none)
}

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn native(&self) -> &dyn NativeDevice {
        self
    }

    fn map(&self, range: Range<u64>, _: Backing) -> Result<()> {
        self.state().memory.map(range)
    }

    fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        self.state().memory.write(address, data)
    }

    fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.state().memory.read(address, data)
    }

    fn fill(&self, address: u64, len: u64, pattern: u32) -> Result<()> {
        self.state().submit(native::Work::Fill { address, len, pattern })
    }

    fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        self.state().submit(native::Work::Copy { to, from, len })
    }

    fn compile(&self, module: &Module, kernel: &str) -> Result<KernelId> {
        let program = compile::compile(module, kernel, self.extensions, self.tensor_cores)?;
        let kernels = &mut self.state().kernels;
        kernels.push(program);
        Ok(KernelId(kernels.len() as u32 - 1))
    }

    fn launch(&self, kernel: KernelId, shape: &LaunchShape, params: &[u8]) -> Result<()> {
        let State { memory, kernels, executor, .. } = &mut *self.state();
        executor.launch(find(kernels, kernel)?, memory, shape, params, &[]).map(drop)
    }

    /// Every kernel is reported to use few enough registers for an SM to be full.
    fn resources(&self, kernel: KernelId, shape: &LaunchShape) -> Result<Resources> {
        shape.validate()?;
        let shared = find(&mut self.state().kernels, kernel)?.static_shared;
        let by_shared = machine::MAX_SHARED / shared.saturating_add(shape.shared).max(1);
        let resident = machine::blocks_per_sm(shape.block.count() as u32).min(by_shared);
        Ok(Resources { registers: machine::REGISTERS, resident })
    }

    fn synchronize(&self) -> Result<()> {
        self.state().executor.flush();
        Ok(())
    }

    /// Stacks grow as needed, up to the most that CUDA gives a thread.
    fn reserve_stack(&self, bytes: u32) -> Result<()> {
        if bytes > machine::MAX_LOCAL {
            let most = machine::MAX_LOCAL;
            return Err(Error::OutOfMemory(format!(
                "a stack of {bytes} bytes; {most} is the most"
            )));
        }
        Ok(())
    }

    fn hash_pages(&self, address: u64, len: u64) -> Result<Vec<u64>> {
        self.state().memory.hash_pages(address, len)
    }

    fn reconcile(&self, range: Range<u64>, action: Reconcile) -> Result<()> {
        self.state().memory.reconcile(range, action)
    }

    fn reorder(&self, seed: u64) {
        self.state().executor.seed = seed;
    }
}
