//! The driver's functions, loaded at run time. A missing library or symbol is an error.
//!
//! Constants and types come from `cudarc`, but its functions can't be used: they panic on a missing
//! symbol, and inside the shim they would load the shim itself. Results stay integers, because a
//! newer driver may return a value that `cudarc`'s enum lacks.

use cudarc::driver::sys::{
    CUdevResource, CUlaunchConfig, CUlimit, CUmemAccessDesc, CUmemAllocationProp,
};
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use warpguard_device::{Error, FaultKind};

/// A context, stream, event, module or function. 0 is null.
pub type Handle = usize;

/// The `CUresult`s that warpguard tells apart.
pub mod code {
    use cudarc::driver::sys::CUresult::*;

    pub const INVALID_VALUE: i32 = CUDA_ERROR_INVALID_VALUE as i32;
    pub const OUT_OF_MEMORY: i32 = CUDA_ERROR_OUT_OF_MEMORY as i32;
    pub const NOT_INITIALIZED: i32 = CUDA_ERROR_NOT_INITIALIZED as i32;
    pub const INVALID_DEVICE: i32 = CUDA_ERROR_INVALID_DEVICE as i32;
    pub const INVALID_CONTEXT: i32 = CUDA_ERROR_INVALID_CONTEXT as i32;
    pub const FILE_NOT_FOUND: i32 = CUDA_ERROR_FILE_NOT_FOUND as i32;
    pub const INVALID_HANDLE: i32 = CUDA_ERROR_INVALID_HANDLE as i32;
    pub const NOT_FOUND: i32 = CUDA_ERROR_NOT_FOUND as i32;
    pub const NOT_READY: i32 = CUDA_ERROR_NOT_READY as i32;
    pub const ILLEGAL_ADDRESS: i32 = CUDA_ERROR_ILLEGAL_ADDRESS as i32;
    pub const LAUNCH_OUT_OF_RESOURCES: i32 = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES as i32;
    pub const ASSERT: i32 = CUDA_ERROR_ASSERT as i32;
    pub const ALREADY_REGISTERED: i32 = CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED as i32;
    pub const NOT_REGISTERED: i32 = CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED as i32;
    pub const STACK_ERROR: i32 = CUDA_ERROR_HARDWARE_STACK_ERROR as i32;
    pub const ILLEGAL_INSTRUCTION: i32 = CUDA_ERROR_ILLEGAL_INSTRUCTION as i32;
    pub const MISALIGNED_ADDRESS: i32 = CUDA_ERROR_MISALIGNED_ADDRESS as i32;
    pub const INVALID_ADDRESS_SPACE: i32 = CUDA_ERROR_INVALID_ADDRESS_SPACE as i32;
    pub const INVALID_PC: i32 = CUDA_ERROR_INVALID_PC as i32;
    pub const LAUNCH_FAILED: i32 = CUDA_ERROR_LAUNCH_FAILED as i32;
    pub const COOPERATIVE_LAUNCH_TOO_LARGE: i32 = CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE as i32;
    pub const INVALID_CLUSTER_SIZE: i32 = CUDA_ERROR_INVALID_CLUSTER_SIZE as i32;
    pub const NOT_PERMITTED: i32 = CUDA_ERROR_NOT_PERMITTED as i32;
    pub const NOT_SUPPORTED: i32 = CUDA_ERROR_NOT_SUPPORTED as i32;
}

/// The `CUfunction_attribute`s that warpguard uses.
pub mod function {
    use cudarc::driver::sys::CUfunction_attribute::*;

    pub const MAX_THREADS: i32 = CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK as i32;
    pub const STATIC_SHARED: i32 = CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as i32;
    pub const REGISTERS: i32 = CU_FUNC_ATTRIBUTE_NUM_REGS as i32;
    /// The width, height and depth of the clusters that a function requires.
    pub const CLUSTER: [i32; 3] = [
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH as i32,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT as i32,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH as i32,
    ];
    pub const LARGE_CLUSTERS: i32 = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED as i32;
    pub const PTX_VERSION: i32 = CU_FUNC_ATTRIBUTE_PTX_VERSION as i32;
    pub const MAX_DYNAMIC_SHARED: i32 = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as i32;
}

/// The `CUlimit` on each thread's stack.
pub const STACK_LIMIT: i32 = CUlimit::CU_LIMIT_STACK_SIZE as i32;

/// The fault that a `CUresult` stands for, if it is one.
pub fn fault_kind(result: i32) -> Option<FaultKind> {
    Some(match result {
        code::ILLEGAL_ADDRESS | code::INVALID_ADDRESS_SPACE => FaultKind::IllegalAddress,
        code::ASSERT => FaultKind::Assert,
        code::STACK_ERROR => FaultKind::StackOverflow,
        code::ILLEGAL_INSTRUCTION | code::INVALID_PC => FaultKind::IllegalInstruction,
        code::MISALIGNED_ADDRESS => FaultKind::MisalignedAddress,
        code::LAUNCH_FAILED => FaultKind::Trap,
        _ => return None,
    })
}

/// A driver call that failed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub code: i32,
    pub message: String,
}

impl From<Failure> for Error {
    fn from(Failure { code, message }: Failure) -> Error {
        match fault_kind(code) {
            Some(kind) => Error::Fault { kind, message },
            None if code == code::OUT_OF_MEMORY => Error::OutOfMemory(message),
            None => Error::Failed(message),
        }
    }
}

macro_rules! driver {
    ($($name:ident($($arg:ident: $ty:ty),*);)*) => {
        /// The NVIDIA driver's library. It stays loaded for the life of the process, since it
        /// doesn't survive unloading.
        #[allow(non_snake_case)]
        pub struct Driver {
            library: usize,
            $($name: Option<unsafe extern "C" fn($($ty),*) -> i32>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn bind(library: usize) -> Driver {
                Driver {
                    library,
                    // SAFETY: the signatures below are those of `cuda.h`.
                    $($name: symbol(library, stringify!($name)).map(|address| unsafe {
                        std::mem::transmute::<usize, unsafe extern "C" fn($($ty),*) -> i32>(address)
                    }),)*
                }
            }

            $(
                /// # Safety
                /// The arguments must be as the driver's manual requires.
                pub unsafe fn $name(&self, $($arg: $ty),*) -> Result<(), Failure> {
                    let function = self.$name.ok_or_else(|| missing(stringify!($name)))?;
                    // SAFETY: the caller vouches for the arguments.
                    self.check(stringify!($name), unsafe { function($($arg),*) })
                }
            )*
        }
    };
}

driver! {
    cuInit(flags: u32);
    cuDriverGetVersion(version: &mut i32);
    cuGetErrorName(code: i32, name: &mut *const c_char);
    cuDeviceGetCount(count: &mut i32);
    cuDeviceGet(device: &mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut c_char, len: i32, device: i32);
    cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32);
    cuDeviceTotalMem_v2(bytes: &mut u64, device: i32);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32);
    cuDevicePrimaryCtxRelease_v2(device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxGetDevice(device: &mut i32);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: &mut Handle);
    cuCtxGetLimit(value: &mut u64, limit: i32);
    cuCtxSetLimit(limit: i32, value: u64);
    cuStreamCreate(stream: &mut Handle, flags: u32);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    cuStreamGetCtx(stream: Handle, context: &mut Handle);
    cuStreamIsCapturing(stream: Handle, status: &mut i32);
    cuThreadExchangeStreamCaptureMode(mode: &mut i32);
    cuEventCreate(event: &mut Handle, flags: u32);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    // Drivers before CUDA 12.8 lack its `_v2`.
    cuEventElapsedTime(millis: &mut f32, start: Handle, end: Handle);
    cuMemAddressReserve(address: &mut u64, len: u64, align: u64, wanted: u64, flags: u64);
    cuMemAddressFree(address: u64, len: u64);
    cuMemGetAllocationGranularity(bytes: &mut u64, properties: &CUmemAllocationProp, which: i32);
    cuMemCreate(memory: &mut u64, len: u64, properties: &CUmemAllocationProp, flags: u64);
    cuMemRelease(memory: u64);
    cuMemMap(address: u64, len: u64, offset: u64, memory: u64, flags: u64);
    cuMemUnmap(address: u64, len: u64);
    cuMemSetAccess(address: u64, len: u64, access: *const CUmemAccessDesc, count: usize);
    cuMemHostAlloc(address: &mut u64, len: u64, flags: u32);
    cuMemFreeHost(address: u64);
    cuMemHostRegister_v2(address: u64, len: u64, flags: u32);
    cuMemHostUnregister(address: u64);
    cuMemHostGetDevicePointer_v2(device: &mut u64, host: u64, flags: u32);
    cuMemGetAddressRange_v2(start: &mut u64, len: &mut u64, address: u64);
    cuPointerGetAttribute(value: &mut u64, attribute: i32, address: u64);
    cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: Handle);
    cuMemcpy3DAsync_v2(copy: *const c_void, stream: Handle);
    cuArrayDestroy(array: Handle);
    cuMemsetD8Async(address: u64, value: u8, count: u64, stream: Handle);
    cuMemsetD32Async(address: u64, value: u32, count: u64, stream: Handle);
    cuModuleLoadDataEx(
        module: &mut Handle, image: *const c_char, count: u32, options: *const i32,
        values: *mut usize
    );
    cuLinkCreate_v2(count: u32, options: *const i32, values: *mut usize, linker: &mut Handle);
    cuLinkAddData_v2(
        linker: Handle, kind: i32, data: *const c_char, len: usize, name: *const c_char,
        count: u32, options: *const i32, values: *mut usize
    );
    cuLinkComplete(linker: Handle, image: &mut *const c_char, len: &mut usize);
    cuLinkDestroy(linker: Handle);
    cuModuleUnload(module: Handle);
    cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    cuKernelGetFunction(function: &mut Handle, kernel: Handle);
    cuFuncLoad(function: Handle);
    cuFuncGetName(name: &mut *const c_char, function: Handle);
    cuFuncGetModule(module: &mut Handle, function: Handle);
    cuFuncGetParamInfo(function: Handle, index: usize, offset: &mut usize, len: &mut usize);
    cuKernelGetName(name: &mut *const c_char, kernel: Handle);
    cuKernelGetLibrary(library: &mut Handle, kernel: Handle);
    cuFuncGetAttribute(value: &mut i32, attribute: i32, function: Handle);
    cuFuncSetAttribute(function: Handle, attribute: i32, value: i32);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: &mut i32, function: Handle, threads: i32, shared: usize
    );
    cuLaunchKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, params: *const *const c_void, extra: *const *const c_void
    );
    cuLaunchKernelEx(
        config: &CUlaunchConfig, function: Handle, params: *const *const c_void,
        extra: *const *const c_void
    );
    cuModuleGetGlobal_v2(address: &mut u64, len: &mut u64, module: Handle, name: *const c_char);
    cuDeviceGetDevResource(device: i32, resource: &mut CUdevResource, kind: i32);
    cuDevSmResourceSplitByCount(
        groups: *mut CUdevResource, count: &mut u32, all: &CUdevResource, rest: &mut CUdevResource,
        flags: u32, size: u32
    );
    cuDevResourceGenerateDesc(description: &mut Handle, groups: *mut CUdevResource, count: u32);
    cuGreenCtxCreate(context: &mut Handle, description: Handle, device: i32, flags: u32);
    cuGreenCtxDestroy(context: Handle);
    cuGreenCtxStreamCreate(stream: &mut Handle, context: Handle, flags: u32, priority: i32);
    cuStreamBeginCapture_v2(stream: Handle, mode: i32);
    cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphDestroy(graph: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: &mut usize);
    cuGraphNodeGetType(node: Handle, kind: &mut u32);
    cuGraphGetEdges_v2(
        graph: Handle, from: *mut Handle, to: *mut Handle, data: *mut u64, count: &mut usize
    );
    cuGraphKernelNodeGetParams_v2(node: Handle, params: *mut c_void);
    cuGraphKernelNodeGetAttribute(node: Handle, attribute: u32, value: &mut [u64; 8]);
    cuGraphMemcpyNodeGetParams(node: Handle, params: *mut c_void);
    cuGraphMemsetNodeGetParams(node: Handle, params: *mut c_void);
    cuGraphHostNodeGetParams(node: Handle, params: *mut c_void);
    cuGraphChildGraphNodeGetGraph(node: Handle, graph: &mut Handle);
    cuGraphEventRecordNodeGetEvent(node: Handle, event: &mut Handle);
    cuGraphEventWaitNodeGetEvent(node: Handle, event: &mut Handle);
    cuGraphAddEmptyNode(node: &mut Handle, graph: Handle, after: *const Handle, count: usize);
    cuStreamGetCaptureInfo_v3(
        stream: Handle, status: &mut i32, id: usize, graph: &mut Handle, nodes: usize,
        edges: usize, count: usize
    );
    cuEventSynchronize(event: Handle);
    cuStreamQuery(stream: Handle);
    cuLaunchCooperativeKernel(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32,
        stream: Handle, params: *const *const c_void
    );
}

impl Driver {
    /// The system's `libcuda.so.1`.
    pub fn system() -> Result<Driver, Error> {
        Driver::load(Path::new("libcuda.so.1"))
    }

    /// Loads the library, and calls nothing in it.
    pub fn load(path: &Path) -> Result<Driver, Error> {
        let name = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        // SAFETY: the name ends in a zero, and the driver's initialisers have no preconditions.
        let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        if library.is_null() {
            // SAFETY: after a failure, `dlerror` gives this thread's message.
            let cause = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
            return Err(Error::Unavailable(format!(
                "no NVIDIA driver ({cause}); install one, or use `--device cpu`"
            )));
        }
        Ok(Driver::bind(library as usize))
    }

    /// The file that was loaded.
    pub fn path(&self) -> Result<PathBuf, Error> {
        let address = self.symbol("cuInit").ok_or_else(|| missing("cuInit"))?;
        // SAFETY: `dladdr` fills in plain data, and the name lives as long as the library.
        let name = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(address as *const c_void, &mut info) == 0 {
                return Err(Error::Failed("the loader doesn't know the driver's file".into()));
            }
            CStr::from_ptr(info.dli_fname)
        };
        std::path::absolute(OsStr::from_bytes(name.to_bytes()))
            .map_err(|error| Error::Failed(format!("the driver's path: {error}")))
    }

    /// The address of any exported function.
    pub fn symbol(&self, name: &str) -> Option<usize> {
        symbol(self.library, name)
    }

    /// The newest CUDA version that the driver serves: 13000 for 13.0.
    pub fn version(&self) -> Result<u32, Failure> {
        let mut version = 0;
        // SAFETY: it only writes the result.
        unsafe { self.cuDriverGetVersion(&mut version) }.map(|()| version as u32)
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(&self, device: i32, attribute: i32) -> Result<u32, Failure> {
        let mut value = 0;
        // SAFETY: it only writes the result.
        unsafe { self.cuDeviceGetAttribute(&mut value, attribute, device) }.map(|()| value as u32)
    }

    /// The calling thread's context; 0 if it has none.
    pub fn current_context(&self) -> Handle {
        let mut context = 0;
        // SAFETY: it only writes the result.
        unsafe { self.cuCtxGetCurrent(&mut context) }.map_or(0, |()| context)
    }

    /// Turns a `CUresult` other than success into an error that names the result and the `call`.
    pub fn check(&self, call: &str, code: i32) -> Result<(), Failure> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: it sets `name` to a static string, or to null.
        let name = unsafe {
            self.cuGetErrorName.map(|get| get(code, &mut name));
            if name.is_null() { c"an error" } else { CStr::from_ptr(name) }
        };
        Err(Failure { code, message: format!("{call} gave {} ({code})", name.to_string_lossy()) })
    }
}

fn symbol(library: usize, name: &str) -> Option<usize> {
    let name = CString::new(name).ok()?;
    // SAFETY: the library is never unloaded, and the name ends in a zero.
    let address = unsafe { libc::dlsym(library as *mut c_void, name.as_ptr()) };
    if address.is_null() {
        // SAFETY: it only clears the error, which the program would otherwise take for its own.
        unsafe { libc::dlerror() };
    }
    (!address.is_null()).then_some(address as usize)
}

fn missing(name: &str) -> Failure {
    Failure {
        code: code::NOT_FOUND,
        message: format!("the NVIDIA driver lacks {name}; upgrade it"),
    }
}
