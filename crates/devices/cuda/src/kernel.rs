//! Compiling a kernel with the driver's JIT, and launching it.

use crate::driver::function::{MAX_DYNAMIC_SHARED, MAX_THREADS, REGISTERS, STATIC_SHARED};
use crate::driver::{Driver, Failure, Handle, code, fault_kind};
use crate::jit;
use std::ffi::{CStr, CString, c_void};
use warpguard_device::{DeviceInfo, Error, LaunchShape, Resources, Result};
use warpguard_ptx::analysis::Layout;
use warpguard_ptx::{Directive, Item, Module};

const REGISTERS_PER_SM: u64 = 65536;

/// A compiled kernel. All methods need the device's context to be current.
pub struct Kernel {
    name: CString,
    /// The PTX. It is kept for builds with fewer registers, and to compile it again in a new
    /// context.
    text: CString,
    layout: Layout,
    /// The limit on registers, if functions are compiled separately. See [`jit::load`].
    linked: Option<u32>,
    /// The builds so far. The first has no limit on registers.
    builds: Vec<Build>,
}

/// The kernel as compiled for one limit on registers.
struct Build {
    module: Handle,
    function: Handle,
    registers: Option<u32>,
    max_threads: u64,
    static_shared: u32,
    /// The dynamic shared memory that the function has opted in to.
    dynamic_shared: u32,
}

impl Kernel {
    pub fn compile(
        driver: &Driver,
        module: &Module,
        name: &str,
        linked: Option<u32>,
    ) -> Result<Kernel> {
        let unsupported = |problem| Error::Unsupported(format!("`{name}` {problem}"));
        let function = module.function(name).filter(|function| function.is_kernel);
        let layout = Layout::of(&function.ok_or_else(|| unsupported("is no kernel"))?.params);
        let c_string =
            |text: String| CString::new(text).map_err(|_| unsupported("has a zero byte"));
        let (name, text) = (c_string(name.to_owned())?, c_string(module.to_string())?);
        let mut kernel = Kernel { name, text, layout, linked, builds: Vec::new() };
        kernel.build(driver, None)?;
        Ok(kernel)
    }

    /// The offsets of its parameters.
    pub fn offsets(&self) -> &[u64] {
        &self.layout.offsets
    }

    /// The index of the build with that limit on registers, which is compiled if there is none yet.
    fn build(&mut self, driver: &Driver, registers: Option<u32>) -> Result<usize> {
        if let Some(index) = self.builds.iter().position(|build| build.registers == registers) {
            return Ok(index);
        }
        let limited = registers.map(|most| limit_registers(&self.text, most)).transpose()?;
        let text = limited.as_ref().unwrap_or(&self.text);
        let mut log = vec![0u8; 4096];
        let linked = self.linked.map(|most| registers.map_or(most, |limit| limit.min(most)));
        let module = jit::load(driver, text, linked, &mut log)
            .map_err(|failure| self.compile_error(failure, text, &log))?;
        let mut function = 0;
        // SAFETY: the module was just loaded, and the name ends in a zero.
        unsafe { driver.cuModuleGetFunction(&mut function, module, self.name.as_ptr()) }
            .map_err(|failure| self.compile_error(failure, text, &log))?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the function was just loaded.
            unsafe { driver.cuFuncGetAttribute(&mut value, attribute, function) }
                .map(|()| value as u32)
        };
        self.builds.push(Build {
            module,
            function,
            registers,
            max_threads: attribute(MAX_THREADS)?.into(),
            static_shared: attribute(STATIC_SHARED)?,
            dynamic_shared: attribute(MAX_DYNAMIC_SHARED)?,
        });
        Ok(self.builds.len() - 1)
    }

    /// Turns a failure to compile into an error with the compiler's log. The log's line numbers
    /// refer to the printed module, which the user doesn't have, so the first such line is quoted.
    fn compile_error(&self, failure: Failure, text: &CStr, log: &[u8]) -> Error {
        if failure.code == code::OUT_OF_MEMORY || fault_kind(failure.code).is_some() {
            return failure.into();
        }
        let log = CStr::from_bytes_until_nul(log).unwrap_or_default().to_string_lossy();
        let line = || {
            let digits = log.split_once("line ")?.1.split(|c: char| !c.is_ascii_digit()).next()?;
            text.to_str().ok()?.lines().nth(digits.parse::<usize>().ok()?.checked_sub(1)?)
        };
        Error::Unsupported(format!(
            "the driver can't compile `{}`: {}: {}{}",
            self.name.to_string_lossy(),
            failure.message,
            log.trim(),
            line().map(|line| format!(" (at `{}`)", line.trim())).unwrap_or_default()
        ))
    }

    /// A function that can be launched in this shape.
    ///
    /// Rewritten kernels need more registers than their originals, so a block or a cooperative grid
    /// that fitted may not fit any more. It then gets a build that spills.
    pub fn fit(
        &mut self,
        driver: &Driver,
        gpu: &DeviceInfo,
        shape: &LaunchShape,
    ) -> Result<Handle> {
        shape.validate()?;
        let unlimited = self.build(driver, None)?;
        if self.builds[unlimited].fits(driver, gpu, shape)? {
            return Ok(self.builds[unlimited].function);
        }
        let blocks =
            if shape.cooperative { shape.grid.count().div_ceil(gpu.sm_count.into()) } else { 1 };
        // Each quarter of an SM has its own registers, and gives them out 8 a thread.
        let threads = blocks.saturating_mul(shape.block.count().next_multiple_of(32));
        let registers = REGISTERS_PER_SM / threads.min(1 << 20).next_multiple_of(128) / 8 * 8;
        if (32..255).contains(&registers) {
            let limited = self.build(driver, Some(registers as u32))?;
            if self.builds[limited].fits(driver, gpu, shape)? {
                return Ok(self.builds[limited].function);
            }
        }
        Err(Error::InvalidLaunch(format!(
            "{} blocks of {} threads of `{}` don't fit on the GPU",
            shape.grid,
            shape.block,
            self.name.to_string_lossy()
        )))
    }

    /// [`fit`](Self::fit), and then [`launch`](Self::launch).
    pub fn start(
        &mut self,
        driver: &Driver,
        gpu: &DeviceInfo,
        stream: Handle,
        shape: &LaunchShape,
        params: &[u8],
    ) -> Result<()> {
        let function = self.fit(driver, gpu, shape)?;
        self.launch(driver, stream, function, shape, params)
    }

    /// Puts a launch on `stream`. `function` is what [`fit`](Self::fit) returned for this shape.
    pub fn launch(
        &self,
        driver: &Driver,
        stream: Handle,
        function: Handle,
        shape: &LaunchShape,
        params: &[u8],
    ) -> Result<()> {
        if params.len() as u64 != self.layout.size {
            let (given, wanted) = (params.len(), self.layout.size);
            return Err(Error::InvalidLaunch(format!("{given} bytes of parameters, not {wanted}")));
        }
        let at = |&offset: &u64| params[offset as usize..].as_ptr().cast::<c_void>();
        let pointers: Vec<_> = self.layout.offsets.iter().map(at).collect();
        let (LaunchShape { grid: g, block: b, shared, .. }, list) = (*shape, pointers.as_ptr());
        // SAFETY: there is a pointer to each parameter's bytes, which the driver copies at once.
        let launched = unsafe {
            if shape.cooperative {
                driver.cuLaunchCooperativeKernel(
                    function, g.x, g.y, g.z, b.x, b.y, b.z, shared, stream, list,
                )
            } else {
                let extra = std::ptr::null();
                driver.cuLaunchKernel(
                    function, g.x, g.y, g.z, b.x, b.y, b.z, shared, stream, list, extra,
                )
            }
        };
        launched.map_err(|failure| match failure.code {
            code::INVALID_VALUE
            | code::LAUNCH_OUT_OF_RESOURCES
            | code::COOPERATIVE_LAUNCH_TOO_LARGE => Error::InvalidLaunch(failure.message),
            _ => failure.into(),
        })
    }

    pub fn unload(&mut self, driver: &Driver) {
        for build in self.builds.drain(..) {
            // SAFETY: the module is ours, and no launch is in flight.
            let _ = unsafe { driver.cuModuleUnload(build.module) };
        }
    }
}

impl Build {
    /// Whether this build can be launched in this shape. It also opts in to the shape's dynamic
    /// shared memory, and fails if the GPU doesn't have so much.
    fn fits(&mut self, driver: &Driver, gpu: &DeviceInfo, shape: &LaunchShape) -> Result<bool> {
        let shared = u64::from(shape.shared) + u64::from(self.static_shared);
        if shared > gpu.max_shared.into() {
            let limit = gpu.max_shared;
            return Err(Error::InvalidLaunch(format!(
                "{shared} bytes of shared memory; the GPU has {limit}"
            )));
        }
        if shape.shared > self.dynamic_shared {
            // SAFETY: the function is loaded.
            unsafe {
                driver.cuFuncSetAttribute(self.function, MAX_DYNAMIC_SHARED, shape.shared as i32)
            }?;
            self.dynamic_shared = shape.shared;
        }
        let threads = shape.block.count();
        if threads > self.max_threads || !shape.cooperative {
            return Ok(threads <= self.max_threads);
        }
        let resident = resources(driver, self.function, shape)?.resident;
        Ok(shape.grid.count() <= u64::from(resident * gpu.sm_count))
    }
}

/// Returns the PTX with a `.maxnreg` directive on each kernel. The JIT's option for that limit
/// can't serve, since it is ignored where a kernel has launch bounds.
fn limit_registers(text: &CStr, registers: u32) -> Result<CString> {
    let failed =
        |problem: String| Error::Failed(format!("limiting a kernel's registers: {problem}"));
    let mut module =
        warpguard_ptx::parse(&text.to_string_lossy()).map_err(|error| failed(error.to_string()))?;
    for item in &mut module.items {
        if let Item::Function(kernel) = item
            && kernel.is_kernel
        {
            kernel
                .directives
                .retain(|directive| !matches!(&*directive.name, "maxnreg" | "minnctapersm"));
            kernel
                .directives
                .push(Directive { name: "maxnreg".into(), text: registers.to_string() });
        }
    }
    CString::new(module.to_string()).map_err(|error| failed(error.to_string()))
}

/// The registers and occupancy of a loaded function.
pub fn resources(driver: &Driver, function: Handle, shape: &LaunchShape) -> Result<Resources> {
    let (threads, shared) = (shape.block.count() as i32, shape.shared as usize);
    let (mut registers, mut resident) = (0, 0);
    // SAFETY: these only write their results.
    unsafe {
        driver.cuFuncGetAttribute(&mut registers, REGISTERS, function)?;
        driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut resident,
            function,
            threads,
            shared,
        )?;
    }
    Ok(Resources { registers: registers as u32, resident: resident as u32 })
}

#[cfg(test)]
mod tests {
    use super::limit_registers;
    use std::ffi::CString;
    use std::process::Command;

    /// The number of registers that `ptxas` gives the module's only kernel.
    fn registers(ptx: &CString) -> u32 {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("k.ptx"), ptx.as_bytes()).unwrap();
        let mut ptxas = Command::new(warpguard_testkit::ptxas());
        let output = ptxas.args(["-v", "-arch=sm_90", "k.ptx"]).current_dir(&folder).output();
        let log = String::from_utf8(output.unwrap().stderr).unwrap();
        let used = log.split_once("Used ").unwrap_or_else(|| panic!("{log}")).1;
        used.split(' ').next().unwrap().parse().unwrap()
    }

    #[test]
    fn a_limit_on_registers_holds_whatever_the_launch_bounds() {
        for bounds in ["", ".maxntid 512", ".reqntid 512 .minnctapersm 1", ".maxnreg 120"] {
            let unlimited = CString::new(crate::tests::register_heavy_kernel(bounds)).unwrap();
            let limited = limit_registers(&unlimited, 64).unwrap();
            assert!(registers(&unlimited) > 100 && registers(&limited) <= 64, "{bounds}");
        }
    }
}
