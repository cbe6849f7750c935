//! One piece of work that the program gives to a stream or puts in a graph.

use crate::driver::copy::{self, Transfer};
use crate::entry::{INVALID, Status};
use crate::handles::Function;
use crate::process::real_driver;
use crate::{gpu, watchdog};
use std::ffi::CString;
use std::sync::Arc;
use warpguard_cuda::driver::{Driver, Handle};
use warpguard_device::{KernelId, LaunchShape};
use warpguard_runtime::{
    Error, Extent, LaunchRequest, Obstacle, OwnBuild, Region, Result, Runtime,
};

pub type HostFunction = extern "C" fn(usize);

#[derive(Clone)]
pub enum Work {
    Launch(KernelWork),
    Copy(Transfer),
    Fill(Fill),
    Host(HostFunction, usize),
    RecordEvent(Handle),
    WaitForEvent(Handle),
    /// A child graph.
    Graph(Handle),
    Empty,
    /// Only the driver can do it. The text says what it is.
    Other(&'static str),
}

/// A launch, with a copy of its parameters.
#[derive(Clone)]
pub struct KernelWork {
    pub function: Arc<Function>,
    pub handle: Handle,
    pub shape: LaunchShape,
    /// The blocks of a cluster, if the launch asks for more than one.
    pub cluster: Option<[u32; 3]>,
    /// Packed as the kernel declares them.
    pub params: Vec<u8>,
}

/// A memset. The extent's width is in bytes.
#[derive(Clone, Copy)]
pub struct Fill {
    pub to: Region,
    pub extent: Extent,
    pub pattern: u32,
    /// The bytes of each element.
    pub size: u32,
}

/// The program's own build of a kernel on a GPU.
struct DriverBuild<'a> {
    driver: &'a Driver,
    work: &'a KernelWork,
    stream: Handle,
    forward: &'a dyn Fn() -> Status,
}

impl DriverBuild<'_> {
    fn function(&self) -> Result<Handle> {
        let KernelWork { function, handle, .. } = self.work;
        function.in_context(self.driver, *handle).map_err(|code| Error::Driver(code.0))
    }
}

impl OwnBuild for DriverBuild<'_> {
    fn adopt(&self) -> Result<KernelId> {
        let (function, device) = (self.function()?, gpu::device().ok_or(Error::InvalidValue)?);
        let params =
            self.work.function.kernel.signature().into_iter().flat_map(|found| &found.params);
        // SAFETY: the function is of this context, and the runtime is told before it is unloaded.
        Ok(unsafe { device.adopt(function, params.map(|(offset, _)| *offset as u64).collect()) })
    }

    fn variable(&self, name: &str) -> Option<(u64, u64)> {
        let (mut module, mut address, mut len, name) = (0, 0, 0, CString::new(name).ok()?);
        // SAFETY: these only write their results.
        unsafe {
            self.driver.cuFuncGetModule(&mut module, self.function().ok()?).ok()?;
            self.driver.cuModuleGetGlobal_v2(&mut address, &mut len, module, name.as_ptr()).ok()?;
        }
        Some((address, len))
    }

    fn run(&self) -> Result<u64> {
        gpu::timed(self.stream, self.forward)
    }
}

impl KernelWork {
    /// Hands the launch to the runtime. `forward` must give it to the driver as the program asked.
    pub fn run(
        &self,
        runtime: &mut Runtime,
        stream: Handle,
        obstacle: Option<Obstacle>,
        forward: &dyn Fn() -> Status,
    ) -> Result<()> {
        let build = real_driver().map(|driver| DriverBuild { driver, work: self, stream, forward });
        let request = LaunchRequest {
            kernel: &self.function.kernel,
            stream: warpguard_runtime::Stream(stream as u64),
            shape: self.shape,
            params: &self.params,
            obstacle,
            cluster: self.cluster,
            own_build: build.as_ref().map(|build| build as _),
        };
        crate::nvtx::tell_ranges(runtime)?;
        let shares_host_memory = runtime.shares_host_memory();
        watchdog::launching(&self.function, stream, shares_host_memory, || runtime.launch(&request))
    }
}

impl Work {
    /// Replaces it by work of the same kind. A launch keeps its attributes.
    pub fn replace(&mut self, mut work: Work) -> Status {
        if std::mem::discriminant(self) != std::mem::discriminant(&work) {
            return Err(INVALID);
        } else if let (Work::Launch(old), Work::Launch(new)) = (&self, &mut work) {
            (new.shape.cooperative, new.cluster) = (old.shape.cooperative, old.cluster);
        }
        *self = work;
        Ok(())
    }

    /// Whether the runtime can do it without the driver's help.
    pub fn is_modelled(&self, runtime: &Runtime) -> bool {
        match self {
            Work::Copy(Transfer { to, from, .. }) => {
                [to, from].iter().all(|end| end.is_some_and(|end| copy::is_modelled(runtime, &end)))
            }
            Work::Fill(fill) => copy::is_modelled(runtime, &fill.to),
            Work::Other(_) => false,
            _ => true,
        }
    }
}
