//! Kernel launches.

use crate::args::In;
use crate::constants::*;
use crate::entry::{Call, Code, INVALID, Status, entries};
use crate::graphs::capture;
use crate::handles::{self, Function};
use crate::process::{self, process, real_driver};
use crate::serve::serve;
use crate::work::{KernelWork, Work};
use crate::{foreign_memory, gpu};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use warpguard_cuda::driver::{Driver, Handle, fault_kind};
use warpguard_device::{Dim3, LaunchShape};
use warpguard_runtime::{Obstacle, Signature};

/// No kernel needs to opt in to this much dynamic shared memory, unless it has much static.
const SURELY_ALLOWED_SHARED: u32 = 16 << 10;

/// In a plain run, the context of the first launch.
static FIRST_CONTEXT: AtomicUsize = AtomicUsize::new(0);

/// A pointer to each parameter's value, or `extra`'s list of keys and values.
pub type Pointers = In<In<u8>>;

/// `CUlaunchAttribute` and `cudaLaunchAttribute`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Config {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub stream: Handle,
    pub attributes: In<Attribute>,
    pub attribute_count: u32,
}

/// The arguments of a call that launches a kernel, whichever function the program has used.
pub struct LaunchCall {
    pub handle: Handle,
    pub shape: LaunchShape,
    /// The blocks of a cluster, if an attribute of the launch asks for more than one.
    pub cluster: Option<[u32; 3]>,
    /// An event that the launch records.
    pub event: Option<Handle>,
    pub stream: Handle,
    pub params: Pointers,
    pub extra: Pointers,
}

impl Config {
    pub fn new(grid: [u32; 3], block: [u32; 3], shared: u32, stream: Handle) -> Config {
        Config { grid, block, shared, stream, attributes: In::null(), attribute_count: 0 }
    }

    pub fn launch(&self, handle: Handle, params: Pointers, extra: Pointers) -> Status<LaunchCall> {
        let dim = |[x, y, z]: [u32; 3]| Dim3::new(x, y, z);
        let shape = LaunchShape {
            shared: self.shared,
            ..LaunchShape::new(dim(self.grid), dim(self.block))
        };
        let stream = self.stream;
        let mut launch =
            LaunchCall { handle, shape, cluster: None, event: None, stream, params, extra };
        for index in 0..self.attribute_count as usize {
            let Attribute { id, value, .. } = self.attributes.at(index)?;
            set_attribute(&mut launch.shape, &mut launch.cluster, id, &value);
            if [CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT, CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT]
                .contains(&id)
            {
                launch.event = Some(value[0] as Handle | (value[1] as Handle) << 32)
                    .filter(|event| *event != 0);
            }
        }
        Ok(launch)
    }
}

/// Applies a `CUlaunchAttribute`, if it is one of those that can change a kernel's result.
pub fn set_attribute(
    shape: &mut LaunchShape,
    cluster: &mut Option<[u32; 3]>,
    id: u32,
    value: &[u32],
) {
    match id {
        CU_LAUNCH_ATTRIBUTE_COOPERATIVE => shape.cooperative = value[0] != 0,
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
            *cluster = value.first_chunk().copied().filter(|dims| dims.iter().any(|&n| n > 1))
        }
        _ => {}
    }
}

/// Lets the next launch's context count as the first, if the first is the one that ends.
pub fn context_ends(context: Handle) {
    let _ = FIRST_CONTEXT.compare_exchange(context, 0, Relaxed, Relaxed);
}

fn attribute(driver: &Driver, function: Handle, attribute: i32) -> Status<u32> {
    let mut value = 0;
    // SAFETY: the function is the program's, which vouches for it.
    unsafe { driver.cuFuncGetAttribute(&mut value, attribute, function) }?;
    Ok(value as u32)
}

impl LaunchCall {
    pub fn run(&self, call: &Call) -> Status {
        self.try_to_run(call).map_err(|code| self.refuse(code))
    }

    /// The launch with a copy of its parameters. It fails if the driver would refuse it.
    pub fn to_work(&self) -> Status<KernelWork> {
        let function = handles::function(self.handle)?;
        self.check(&function)?;
        let LaunchCall { handle, shape, cluster, .. } = *self;
        Ok(KernelWork { params: self.pack(&function)?, function, handle, shape, cluster })
    }

    /// Returns `code`, which the program gets in place of this launch. A recording run reports the
    /// refusal, since many programs never check for it.
    pub fn refuse(&self, code: Code) -> Code {
        if matches!(process().config.job.mode, warpguard_protocol::Mode::Record { .. }) {
            let name = handles::function(self.handle).map(|function| function.kernel.name.clone());
            let note =
                warpguard_protocol::Note::Refused(name.unwrap_or("an unknown kernel".into()));
            let noted = process().reporter.note(&note);
            noted.unwrap_or_else(|error| process::fail(format!("reporting: {error}")));
        }
        code
    }

    fn try_to_run(&self, call: &Call) -> Status {
        let stream = call.stream(self.stream);
        if let Some(driver) = real_driver().filter(|_| !process().serves) {
            let function = handles::function(self.handle)?;
            call.forward()?;
            return self.count(driver, &function, stream);
        } else if capture::takes(call, stream, || self.to_work().map(Work::Launch))? {
            crate::nvtx::note_captured_launch();
            return crate::graphs::note_kernel(self.handle);
        }
        let work = self.to_work()?;
        let is_ours =
            real_driver().is_none_or(|driver| gpu::runs_in_runtime_context(driver, stream));
        let obstacle = obstacle(&work.function, self.handle, self.cluster, is_ours);
        let was_healthy = crate::serve::healthy().is_ok();
        let launched = serve(|runtime| {
            work.run(runtime, stream, obstacle, &|| call.forward())?;
            self.event.filter(|_| is_ours).map_or(Ok(()), super::events::record)
        });
        ignore_own_fault(launched, was_healthy)
    }

    /// Counts a launch that was only forwarded. This is all that a plain run adds to a launch, so
    /// it must stay cheap.
    fn count(&self, driver: &Driver, function: &Function, stream: Handle) -> Status {
        if capture::is_capturing(stream) == Ok(true) {
            return Ok(());
        }
        let (kernel, context) = (&function.kernel, driver.current_context());
        let first =
            FIRST_CONTEXT.compare_exchange(0, context, Relaxed, Relaxed).err().unwrap_or(context);
        let foreign = || {
            let points = foreign_memory::any()
                && self.pack(function).is_ok_and(|p| foreign_memory::points_into(&p));
            points.then_some(Obstacle::ForeignMemory)
        };
        let usual = *function
            .counter
            .get_or_init(|| process::counter(&kernel.name, kernel.uncovered().as_deref()));
        let covered = usual == warpguard_protocol::Counter::COVERED;
        let obstacle = || obstacle(function, self.handle, self.cluster, first == context);
        match covered.then(|| obstacle().or_else(foreign)).flatten() {
            Some(obstacle) => process::count(&kernel.name, Some(obstacle.reason())),
            None => process().reporter.count(usual),
        }
        Ok(())
    }

    /// Refuses a launch that the driver would refuse for the program's own build, before a
    /// supervisor sees it.
    fn check(&self, function: &Function) -> Status {
        let LaunchShape { grid, block, shared, cooperative } = self.shape;
        self.shape.validate().or(Err(INVALID))?;
        let definition = function.kernel.definition().ok().map(|(_, definition)| definition);
        let required = definition
            .filter(|kernel| !counts_clusters(kernel))
            .and_then(|kernel| kernel.directive_values("reqntid"));
        let differs = |required: Vec<u32>| {
            required.into_iter().chain([1; 2]).zip([block.x, block.y, block.z]).any(|(a, b)| a != b)
        };
        let (max_threads, max_shared, resident) = match real_driver() {
            // The driver checks a black box itself, apart from a limit that a repeated launch overrides.
            Some(_) if definition.is_none() && shared <= SURELY_ALLOWED_SHARED => return Ok(()),
            Some(driver) if definition.is_none() => {
                let handle = function.in_context(driver, self.handle)?;
                let limit =
                    attribute(driver, handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?;
                return if shared > limit { Err(INVALID) } else { Ok(()) };
            }
            Some(driver) => {
                let handle = function.in_context(driver, self.handle)?;
                // SAFETY: the function is the program's. Loading it now keeps that out of its time.
                let _ = unsafe { driver.cuFuncLoad(handle) };
                let resident =
                    if cooperative { resident_blocks(driver, handle, &self.shape)? } else { 0 };
                (
                    attribute(driver, handle, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
                    attribute(driver, handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)?,
                    resident,
                )
            }
            None => {
                let limits = function.limits();
                (limits.max_threads, limits.max_dynamic_shared, limits.resident_blocks(&self.shape))
            }
        };
        if block.count() > max_threads.into()
            || shared > max_shared
            || required.is_some_and(differs)
        {
            return Err(INVALID);
        }
        if cooperative && grid.count() > resident {
            return Err(Code(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE));
        }
        Ok(())
    }

    /// Copies the launch's parameters into one buffer, laid out as the kernel declares them.
    fn pack(&self, function: &Function) -> Status<Vec<u8>> {
        let signature = function.kernel.signature_or(|| signature(function, self.handle));
        if self.params.is_null() && !signature.params.is_empty() {
            let (buffer, len) = self.buffer()?;
            if buffer.is_null() || len < signature.size() {
                return Err(INVALID);
            }
            // SAFETY: the program vouches for its buffer.
            return Ok(unsafe {
                signature.pack(|index| buffer.pointer().add(signature.params[index].0))
            });
        }
        let source = |index| self.params.at(index).map_or(std::ptr::null(), In::pointer);
        if (0..signature.params.len()).any(|index| source(index).is_null()) {
            return Err(INVALID);
        }
        // SAFETY: the program vouches for its parameters.
        Ok(unsafe { signature.pack(source) })
    }

    /// The packed parameters that `extra` names, and their size.
    fn buffer(&self) -> Status<(In<u8>, usize)> {
        let (mut buffer, mut len) = (In::null(), 0);
        for index in (0..).step_by(2) {
            match self.extra.at(index)?.pointer() as usize {
                CU_LAUNCH_PARAM_END_AS_INT => break,
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = self.extra.at(index + 1)?,
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => {
                    len = self.extra.at(index + 1)?.cast().get()?
                }
                _ => return Err(INVALID),
            }
        }
        Ok((buffer, len))
    }
}

/// As on a GPU, a launch itself succeeds, and the next call reports its fault.
pub fn ignore_own_fault(launched: Status, was_healthy: bool) -> Status {
    launched.or_else(
        |code| if was_healthy && fault_kind(code.0).is_some() { Ok(()) } else { Err(code) },
    )
}

/// What keeps a launch from being covered, apart from its kernel's PTX and the memory that it uses.
pub fn obstacle(
    function: &Function,
    handle: Handle,
    cluster: Option<[u32; 3]>,
    in_runtime_context: bool,
) -> Option<Obstacle> {
    if !in_runtime_context {
        return Some(Obstacle::OtherContext);
    }
    let of_function = function.obstacle.get_or_init(|| {
        let Ok((module, definition)) = function.kernel.definition() else {
            let is_old =
                real_driver().is_some_and(|driver| driver.symbol("cuFuncGetParamInfo").is_none());
            return is_old.then_some(Obstacle::OldDriver);
        };
        // Libraries choose their launches by the architecture that the driver reports.
        let reported = |driver| {
            attribute(
                driver,
                function.in_context(driver, handle).ok()?,
                CU_FUNC_ATTRIBUTE_PTX_VERSION,
            )
            .ok()
        };
        if real_driver()
            .and_then(reported)
            .is_some_and(|reported| Some(reported) != module.architecture())
        {
            return Some(Obstacle::OtherPtx);
        }
        let cluster = definition.directive_values("reqnctapercluster").unwrap_or_default();
        (counts_clusters(definition) || cluster.iter().any(|&blocks| blocks > 1))
            .then_some(Obstacle::Cluster)
    });
    of_function.or(cluster.map(|_| Obstacle::Cluster)).or_else(|| {
        function.kernel.image.ptx().ok()?;
        let ask = || has_cluster_attribute(function, handle);
        let set = if process().serves { ask() } else { *function.clustered.get_or_init(ask) };
        set.then_some(Obstacle::ClusterAttribute)
    })
}

/// Whether `cuFuncSetAttribute` has put the kernel in clusters, which shows in neither its PTX nor its
/// launch.
fn has_cluster_attribute(function: &Function, handle: Handle) -> bool {
    let Some(driver) = real_driver() else {
        return function.cluster.iter().any(|blocks| blocks.load(Relaxed) > 1);
    };
    function.in_context(driver, handle).is_ok_and(|handle| {
        let several = |which| attribute(driver, handle, which).is_ok_and(|blocks| blocks > 1);
        REQUIRED_CLUSTER.into_iter().any(several)
    })
}

/// Whether the kernel has `__block_size__`. Its grid then counts clusters, and its launch gives no
/// block size.
fn counts_clusters(kernel: &warpguard_ptx::Function) -> bool {
    kernel.directives.iter().any(|directive| directive.name == "blocksareclusters")
}

/// How many blocks of this shape fit on the GPU at once.
fn resident_blocks(driver: &Driver, function: Handle, shape: &LaunchShape) -> Status<u64> {
    let (mut blocks, mut gpu) = (0, 0);
    let (threads, shared) = (shape.block.count() as i32, shape.shared as usize);
    // SAFETY: these only write their results.
    unsafe {
        driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &mut blocks,
            function,
            threads,
            shared,
        )?;
        driver.cuCtxGetDevice(&mut gpu)?;
    }
    Ok(blocks as u64 * u64::from(warpguard_cuda::describe(driver, gpu)?.sm_count))
}

/// Asks the real driver for a kernel's parameters. Before CUDA 12.4 it can't tell, and the list is
/// empty.
fn signature(function: &Function, handle: Handle) -> Signature {
    let found =
        real_driver().and_then(|driver| Some((driver, function.in_context(driver, handle).ok()?)));
    // SAFETY: the function is the program's.
    found.map(|(driver, handle)| unsafe { driver.cuFuncLoad(handle) });
    let param = |index| {
        let ((driver, handle), mut offset, mut size) = (found?, 0, 0);
        // SAFETY: it only writes its results, and fails past the last parameter.
        unsafe { driver.cuFuncGetParamInfo(handle, index, &mut offset, &mut size) }.ok()?;
        Some((offset, size))
    };
    Signature { params: (0..).map_while(param).collect() }
}

entries! {
    ENTRIES: Always;

    fn cuLaunchKernel(
        call, handle: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, params: Pointers, extra: Pointers
    ) {
        let config = Config::new([gx, gy, gz], [bx, by, bz], shared, stream);
        config.launch(handle, params, extra)?.run(call)
    }

    fn cuLaunchCooperativeKernel(
        call, handle: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, params: Pointers
    ) {
        let config = Config::new([gx, gy, gz], [bx, by, bz], shared, stream);
        let mut launch = config.launch(handle, params, In::null())?;
        launch.shape.cooperative = true;
        launch.run(call)
    }

    fn cuLaunchKernelEx(
        call, config: In<Config>, handle: Handle, params: Pointers, extra: Pointers
    ) {
        config.get()?.launch(handle, params, extra)?.run(call)
    }
}
