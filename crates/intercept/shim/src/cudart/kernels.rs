//! The runtime API's kernels and variables, which nvcc's generated code registers before `main`,
//! and its launches.

use crate::args::{In, Out, Text};
use crate::constants::*;
use crate::cpu_driver::device::note_cudart_use;
use crate::cpu_driver::functions as cpu;
use crate::driver::launch::{Attribute, Config, Pointers};
use crate::driver::modules;
use crate::entry::{Call, Code, Status, entries};
use crate::handles;
use crate::process::lock;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;

const INVALID_CONFIGURATION: Code = Code(cudaError::cudaErrorInvalidConfiguration as i32);
const INVALID_SYMBOL: Code = Code(cudaError::cudaErrorInvalidSymbol as i32);
const MISSING_CONFIGURATION: Code = Code(cudaError::cudaErrorMissingConfiguration as i32);
const INVALID_DEVICE_FUNCTION: Code = Code(cudaError::cudaErrorInvalidDeviceFunction as i32);

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Dim3([u32; 3]);

/// `cudaLaunchConfig_t`
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct LaunchConfig {
    grid: Dim3,
    block: Dim3,
    shared: u64,
    stream: Handle,
    attributes: In<Attribute>,
    attribute_count: u32,
}

/// The start of `cudaFuncAttributes`, which is all that versions 12 and 13 define.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct FunctionAttributes {
    sizes: [u64; 3],
    others: [u32; 13],
}

/// The attributes behind the fields of [`FunctionAttributes`], in the order of those fields.
const SIZE_ATTRIBUTES: [i32; 3] = [
    CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
];
const OTHER_ATTRIBUTES: [i32; 13] = [
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    CU_FUNC_ATTRIBUTE_NUM_REGS,
    CU_FUNC_ATTRIBUTE_PTX_VERSION,
    CU_FUNC_ATTRIBUTE_BINARY_VERSION,
    CU_FUNC_ATTRIBUTE_CACHE_MODE_CA,
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
    CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
    CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
];

#[derive(Clone)]
struct Variable {
    module: Handle,
    name: String,
    /// Whether the host's symbol is a pointer, which the shim must set to the variable's address.
    managed: bool,
}

/// The registered kernels and variables, each by the address of its symbol on the host.
static FUNCTIONS: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());
static VARIABLES: Mutex<BTreeMap<usize, Variable>> = Mutex::new(BTreeMap::new());

/// The most launch configurations that a thread can have pending. They nest, since evaluating a
/// launch's arguments may launch another kernel.
const NESTING: usize = 8;
thread_local! {
    // An array needs no destructor, so it is still there when the program's destructors launch
    // kernels.
    static PENDING: [Cell<Option<LaunchConfig>>; NESTING] =
        const { [const { Cell::new(None) }; NESTING] };
}

/// The handle of a kernel, given the address of its host stub or a `cudaKernel_t`.
pub fn function(address: usize) -> Status<Handle> {
    let handle = lock(&FUNCTIONS).get(&address).copied().unwrap_or(address);
    handles::function(handle).map(|_| handle).or(Err(INVALID_DEVICE_FUNCTION))
}

/// The device address and size of the variable whose host symbol is at `address`.
pub fn symbol(address: usize) -> Status<(u64, u64)> {
    let Variable { module, name, .. } =
        lock(&VARIABLES).get(&address).cloned().ok_or(INVALID_SYMBOL)?;
    modules::variable(module, &name, None)?.ok_or(INVALID_SYMBOL)
}

fn register(module: Handle, address: usize, name: Text, managed: bool) -> Status {
    lock(&VARIABLES).insert(address, Variable { module, name: name.get()?, managed });
    Ok(())
}

fn launch(
    call: &Call,
    address: usize,
    config: LaunchConfig,
    params: Pointers,
    cooperative: bool,
) -> Status {
    let LaunchConfig { grid, block, stream, attributes, attribute_count, .. } = config;
    // No device has that much, so the launch is refused later.
    let shared = config.shared.try_into().unwrap_or(u32::MAX);
    let config =
        Config { grid: grid.0, block: block.0, shared, stream, attributes, attribute_count };
    let mut launch = config.launch(function(address)?, params, In::null())?;
    launch.shape.validate().map_err(|_| launch.refuse(INVALID_CONFIGURATION))?;
    launch.shape.cooperative |= cooperative;
    launch.run(call)
}

/// A configuration with no launch attributes.
fn plain(grid: Dim3, block: Dim3, shared: u64, stream: Handle) -> LaunchConfig {
    LaunchConfig { grid, block, shared, stream, attributes: In::null(), attribute_count: 0 }
}

entries! {
    ENTRIES: Cudart;

    fn __cudaRegisterFatBinary(call, wrapper: In<u8>) {
        note_cudart_use();
        call.set_return_value(Out::capture(|out| modules::load(call, out, wrapper))?)
    }
    /// Modules stay loaded, since a destructor may still launch.
    fn __cudaRegisterFatBinaryEnd | __cudaUnregisterFatBinary | __cudaRegisterUnifiedTable
        | __cudaRegisterHostVar(_)
    {
        Ok(())
    }

    fn __cudaRegisterFunction(_, module: Handle, address: usize, _device: usize, name: Text) {
        let handle = handles::fresh();
        handles::add_function(handle, handles::image(module)?, name.get()?, true);
        lock(&FUNCTIONS).insert(address, handle);
        Ok(())
    }
    fn __cudaRegisterVar(_, module: Handle, address: usize, _device: usize, name: Text) {
        register(module, address, name, false)
    }
    fn __cudaRegisterManagedVar(_, module: Handle, pointer: usize, _device: usize, name: Text) {
        register(module, pointer, name, true)
    }

    /// The host is about to use one of the module's managed variables.
    fn __cudaInitModule(call, module: Handle) {
        let variables = lock(&VARIABLES).clone();
        for (pointer, variable) in variables {
            if variable.managed && variable.module == module {
                let (address, _) = symbol(pointer)?;
                // SAFETY: nvcc's code registered this pointer for us to set.
                unsafe { (pointer as *mut u64).write(address) };
                lock(&VARIABLES).insert(address as usize, Variable { managed: false, ..variable });
            }
        }
        call.set_return_value(1)
    }

    fn __cudaPushCallConfiguration(_, grid: Dim3, block: Dim3, shared: u64, stream: Handle) {
        PENDING.with(|pending| {
            let free = pending.iter().find(|slot| slot.get().is_none());
            free.ok_or(INVALID_CONFIGURATION)?.set(Some(plain(grid, block, shared, stream)));
            Ok(())
        })
    }
    fn __cudaPopCallConfiguration(
        _, grid: Out<Dim3>, block: Out<Dim3>, shared: Out<u64>, stream: Out<Handle>
    ) {
        let config = PENDING.with(|pending| pending.iter().rev().find_map(Cell::take));
        let config = config.ok_or(MISSING_CONFIGURATION)?;
        grid.set(config.grid).and(block.set(config.block))?;
        shared.set(config.shared).and(stream.set(config.stream))
    }

    fn __cudaGetKernel | cudaGetKernel | cudaGetFuncBySymbol(_, out: Out<Handle>, address: usize) {
        out.set(function(address)?)
    }
    fn cudaLaunchKernel | __cudaLaunchKernel(
        call, address: usize, grid: Dim3, block: Dim3, params: Pointers, shared: u64, stream: Handle
    ) {
        launch(call, address, plain(grid, block, shared, stream), params, false)
    }
    fn cudaLaunchCooperativeKernel(
        call, address: usize, grid: Dim3, block: Dim3, params: Pointers, shared: u64, stream: Handle
    ) {
        launch(call, address, plain(grid, block, shared, stream), params, true)
    }
    fn cudaLaunchKernelExC(call, config: In<LaunchConfig>, address: usize, params: Pointers) {
        launch(call, address, config.get()?, params, false)
    }

    fn cudaFuncGetAttributes(_, out: Out<FunctionAttributes>, address: usize) {
        let limits = cpu::limits(function(address)?)?;
        let attribute = |which| limits.attribute(which).unwrap_or(0);
        out.set(FunctionAttributes {
            sizes: SIZE_ATTRIBUTES.map(|which| attribute(which).into()),
            others: OTHER_ATTRIBUTES.map(attribute),
        })
    }
    fn cudaFuncSetAttribute | cudaKernelSetAttributeForDevice(
        call, at: usize, which: i32, to: u32
    ) {
        cpu::cuFuncSetAttribute(call, function(at)?, which, to)
    }
    fn cudaFuncSetCacheConfig | cudaFuncSetSharedMemConfig(_, address: usize) {
        function(address).map(drop)
    }
    fn cudaFuncGetName(call, out: Out<usize>, address: usize) {
        cpu::cuFuncGetName(call, out, function(address)?)
    }
    fn cudaFuncGetParamInfo(call, at: usize, index: usize, offset: Out<usize>, size: Out<usize>) {
        cpu::cuFuncGetParamInfo(call, function(at)?, index, offset, size)
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor
        | cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        call, out: Out<u32>, at: usize, threads: u32, shared: u64
    ) {
        cpu::cuOccupancyMaxActiveBlocksPerMultiprocessor(call, out, function(at)?, threads, shared)
    }
    fn cudaOccupancyAvailableDynamicSMemPerBlock(call, out: Out<u64>, at: usize, blocks: u32) {
        cpu::cuOccupancyAvailableDynamicSMemPerBlock(call, out, function(at)?, blocks)
    }

    fn cudaLibraryLoadData(call, out: Out<Handle>, data: In<u8>) {
        modules::load(call, out, data)
    }
    fn cudaLibraryLoadFromFile(call, out: Out<Handle>, path: Text) {
        modules::cuModuleLoad(call, out, path)
    }
    fn cudaLibraryUnload(call, library: Handle) {
        modules::cuModuleUnload(call, library)
    }
    fn cudaLibraryGetKernel(call, out: Out<Handle>, library: Handle, name: Text) {
        modules::cuLibraryGetKernel(call, out, library, name)
    }
    fn cudaLibraryGetGlobal | cudaLibraryGetManaged(
        call, out: Out<u64>, size: Out<u64>, library: Handle, name: Text
    ) {
        modules::cuModuleGetGlobal_v2(call, out, size, library, name)
    }
}
