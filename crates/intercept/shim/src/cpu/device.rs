//! The CPU device's attributes, and the limits of its one context.

use super::{TEXTURE_LIMITS, info};
use crate::constants::*;
use crate::entry::{Code, INVALID, Status};
use crate::locks::lock;
use std::sync::Mutex;
use warpguard_cuda::driver::Handle;

/// The handle of every context that the program creates. The context ends when the last reference
/// to it is released.
pub const CONTEXT: Handle = 0x100;
/// The handle of the default memory pool.
pub const POOL: Handle = 0x200;
pub const THREADS_PER_SM: u32 = 2048;
pub const BLOCKS_PER_SM: u32 = 32;
/// The shared memory that a block has without opting in to more.
pub const SHARED: u32 = 48 << 10;

/// The context's limits, indexed by `CUlimit`: the stack, the printf buffer, the heap, and so on.
static LIMITS: Mutex<[u64; 7]> = Mutex::new([1024, 1 << 20, 8 << 20, 2, 2048, 64, 0]);

/// The value of a `CUdevice_attribute`, or of the equal `cudaDeviceAttr`. Any that is not listed is
/// a feature that the device lacks.
pub fn attribute(which: i32) -> u32 {
    match which {
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        | CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X
        | CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => 1024,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => 64,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X | CU_DEVICE_ATTRIBUTE_MAX_PITCH => i32::MAX as u32,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y | CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => 65535,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK => SHARED,
        CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY
        | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK
        | CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR => 65536,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE | CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT => 32,
        // In kHz.
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE | CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => 1_000_000,
        CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT | CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => 512,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => info().sm_count,
        CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 4 << 20,
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => THREADS_PER_SM,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => info().architecture / 10,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => info().architecture % 10,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        | CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => info().max_shared,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR => BLOCKS_PER_SM,
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
        | CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
        | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
        | CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        | CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
        | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED
        | CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => 1,
        _ => TEXTURE_LIMITS.iter().find(|limit| limit.0 == which).map_or(0, |(_, value, _)| *value),
    }
}

/// Fails unless the ordinal names the one device.
pub fn check(device: i32) -> Status {
    if device == 0 { Ok(()) } else { Err(Code(CUDA_ERROR_INVALID_DEVICE)) }
}

pub fn set_limit(limit: i32, value: u64) -> Status {
    lock(&LIMITS).get_mut(limit as usize).map(|limit| *limit = value).ok_or(INVALID)
}

pub fn limit(limit: i32) -> Status<u64> {
    lock(&LIMITS).get(limit as usize).copied().ok_or(INVALID)
}
