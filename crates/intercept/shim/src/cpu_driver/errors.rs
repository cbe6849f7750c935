//! The names of the errors that the CPU device gives.

use crate::args::Out;
use crate::entry::entries;
use std::ffi::CStr;

/// Its name in the driver API, its name in the runtime API, and its description.
pub fn describe(code: i32) -> [usize; 3] {
    let texts: [&CStr; 3] = match code {
        0 => [c"CUDA_SUCCESS", c"cudaSuccess", c"no error"],
        1 => [c"CUDA_ERROR_INVALID_VALUE", c"cudaErrorInvalidValue", c"invalid argument"],
        2 => [c"CUDA_ERROR_OUT_OF_MEMORY", c"cudaErrorMemoryAllocation", c"out of memory"],
        3 => [
            c"CUDA_ERROR_NOT_INITIALIZED",
            c"cudaErrorInitializationError",
            c"initialization error",
        ],
        4 => [c"CUDA_ERROR_DEINITIALIZED", c"cudaErrorCudartUnloading", c"driver shutting down"],
        9 => [
            c"CUDA_ERROR_UNKNOWN",
            c"cudaErrorInvalidConfiguration",
            c"invalid configuration argument",
        ],
        12 => [c"CUDA_ERROR_UNKNOWN", c"cudaErrorInvalidPitchValue", c"invalid pitch argument"],
        13 => [c"CUDA_ERROR_UNKNOWN", c"cudaErrorInvalidSymbol", c"invalid device symbol"],
        21 => [
            c"CUDA_ERROR_UNKNOWN",
            c"cudaErrorInvalidMemcpyDirection",
            c"invalid copy direction for memcpy",
        ],
        52 => [
            c"CUDA_ERROR_UNKNOWN",
            c"cudaErrorMissingConfiguration",
            c"__global__ function call is not configured",
        ],
        98 => {
            [c"CUDA_ERROR_UNKNOWN", c"cudaErrorInvalidDeviceFunction", c"invalid device function"]
        }
        100 => {
            [c"CUDA_ERROR_NO_DEVICE", c"cudaErrorNoDevice", c"no CUDA-capable device is detected"]
        }
        101 => [c"CUDA_ERROR_INVALID_DEVICE", c"cudaErrorInvalidDevice", c"invalid device ordinal"],
        201 => [
            c"CUDA_ERROR_INVALID_CONTEXT",
            c"cudaErrorDeviceUninitialized",
            c"invalid device context",
        ],
        301 => [c"CUDA_ERROR_FILE_NOT_FOUND", c"cudaErrorFileNotFound", c"file not found"],
        400 => [
            c"CUDA_ERROR_INVALID_HANDLE",
            c"cudaErrorInvalidResourceHandle",
            c"invalid resource handle",
        ],
        500 => [c"CUDA_ERROR_NOT_FOUND", c"cudaErrorSymbolNotFound", c"named symbol not found"],
        600 => [c"CUDA_ERROR_NOT_READY", c"cudaErrorNotReady", c"device not ready"],
        700 => [
            c"CUDA_ERROR_ILLEGAL_ADDRESS",
            c"cudaErrorIllegalAddress",
            c"an illegal memory access was encountered",
        ],
        710 => [c"CUDA_ERROR_ASSERT", c"cudaErrorAssert", c"device-side assert triggered"],
        712 => [
            c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
            c"cudaErrorHostMemoryAlreadyRegistered",
            c"part or all of the requested memory range is already mapped",
        ],
        713 => [
            c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
            c"cudaErrorHostMemoryNotRegistered",
            c"pointer does not correspond to a registered memory region",
        ],
        714 => [
            c"CUDA_ERROR_HARDWARE_STACK_ERROR",
            c"cudaErrorHardwareStackError",
            c"hardware stack error",
        ],
        715 => [
            c"CUDA_ERROR_ILLEGAL_INSTRUCTION",
            c"cudaErrorIllegalInstruction",
            c"an illegal instruction was encountered",
        ],
        716 => {
            [c"CUDA_ERROR_MISALIGNED_ADDRESS", c"cudaErrorMisalignedAddress", c"misaligned address"]
        }
        719 => {
            [c"CUDA_ERROR_LAUNCH_FAILED", c"cudaErrorLaunchFailure", c"unspecified launch failure"]
        }
        720 => [
            c"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
            c"cudaErrorCooperativeLaunchTooLarge",
            c"too many blocks in cooperative launch",
        ],
        800 => [c"CUDA_ERROR_NOT_PERMITTED", c"cudaErrorNotPermitted", c"operation not permitted"],
        801 => [c"CUDA_ERROR_NOT_SUPPORTED", c"cudaErrorNotSupported", c"operation not supported"],
        _ => [c"CUDA_ERROR_UNKNOWN", c"cudaErrorUnknown", c"unknown error"],
    };
    texts.map(|text| text.as_ptr() as usize)
}

entries! {
    ENTRIES: Cpu;

    fn cuGetErrorName(_, code: i32, out: Out<usize>) {
        out.set(describe(code)[0])
    }
    fn cuGetErrorString(_, code: i32, out: Out<usize>) {
        out.set(describe(code)[2])
    }
}
