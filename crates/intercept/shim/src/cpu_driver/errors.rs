//! The names and descriptions of the errors that the CPU device gives.

use crate::args::Out;
use crate::constants::cudaError;
use crate::entry::entries;
use std::ffi::CStr;

pub struct ErrorText {
    code: i32,
    /// Both names end in a zero byte, since they go to C.
    driver_name: &'static str,
    pub runtime_name: &'static str,
    pub description: &'static CStr,
}

/// The runtime API's name gives the code, since only that API has a name for every error.
macro_rules! error {
    ($driver_name:ident, $runtime_name:ident, $description:literal) => {
        ErrorText {
            code: cudaError::$runtime_name as i32,
            driver_name: concat!(stringify!($driver_name), "\0"),
            runtime_name: concat!(stringify!($runtime_name), "\0"),
            description: $description,
        }
    };
}

static UNKNOWN: ErrorText = error!(CUDA_ERROR_UNKNOWN, cudaErrorUnknown, c"unknown error");
static ERRORS: &[ErrorText] = &[
    error!(CUDA_SUCCESS, cudaSuccess, c"no error"),
    error!(CUDA_ERROR_INVALID_VALUE, cudaErrorInvalidValue, c"invalid argument"),
    error!(CUDA_ERROR_OUT_OF_MEMORY, cudaErrorMemoryAllocation, c"out of memory"),
    error!(CUDA_ERROR_NOT_INITIALIZED, cudaErrorInitializationError, c"initialization error"),
    error!(CUDA_ERROR_DEINITIALIZED, cudaErrorCudartUnloading, c"driver shutting down"),
    error!(CUDA_ERROR_UNKNOWN, cudaErrorInvalidConfiguration, c"invalid configuration argument"),
    error!(CUDA_ERROR_UNKNOWN, cudaErrorInvalidPitchValue, c"invalid pitch argument"),
    error!(CUDA_ERROR_UNKNOWN, cudaErrorInvalidSymbol, c"invalid device symbol"),
    error!(
        CUDA_ERROR_UNKNOWN,
        cudaErrorInvalidMemcpyDirection, c"invalid copy direction for memcpy"
    ),
    error!(
        CUDA_ERROR_UNKNOWN,
        cudaErrorMissingConfiguration, c"__global__ function call is not configured"
    ),
    error!(CUDA_ERROR_UNKNOWN, cudaErrorInvalidDeviceFunction, c"invalid device function"),
    error!(CUDA_ERROR_UNKNOWN, cudaErrorInvalidChannelDescriptor, c"invalid channel descriptor"),
    error!(
        CUDA_ERROR_UNKNOWN,
        cudaErrorInvalidFilterSetting, c"linear filtering not supported for non-float type"
    ),
    error!(
        CUDA_ERROR_UNKNOWN,
        cudaErrorInvalidNormSetting, c"read as normalized float not supported for data type"
    ),
    error!(CUDA_ERROR_NO_DEVICE, cudaErrorNoDevice, c"no CUDA-capable device is detected"),
    error!(CUDA_ERROR_INVALID_DEVICE, cudaErrorInvalidDevice, c"invalid device ordinal"),
    error!(CUDA_ERROR_INVALID_CONTEXT, cudaErrorDeviceUninitialized, c"invalid device context"),
    error!(CUDA_ERROR_FILE_NOT_FOUND, cudaErrorFileNotFound, c"file not found"),
    error!(CUDA_ERROR_INVALID_HANDLE, cudaErrorInvalidResourceHandle, c"invalid resource handle"),
    error!(CUDA_ERROR_NOT_FOUND, cudaErrorSymbolNotFound, c"named symbol not found"),
    error!(CUDA_ERROR_NOT_READY, cudaErrorNotReady, c"device not ready"),
    error!(
        CUDA_ERROR_ILLEGAL_ADDRESS,
        cudaErrorIllegalAddress, c"an illegal memory access was encountered"
    ),
    error!(CUDA_ERROR_ASSERT, cudaErrorAssert, c"device-side assert triggered"),
    error!(
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
        cudaErrorHostMemoryAlreadyRegistered,
        c"part or all of the requested memory range is already mapped"
    ),
    error!(
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
        cudaErrorHostMemoryNotRegistered,
        c"pointer does not correspond to a registered memory region"
    ),
    error!(CUDA_ERROR_HARDWARE_STACK_ERROR, cudaErrorHardwareStackError, c"hardware stack error"),
    error!(
        CUDA_ERROR_ILLEGAL_INSTRUCTION,
        cudaErrorIllegalInstruction, c"an illegal instruction was encountered"
    ),
    error!(CUDA_ERROR_MISALIGNED_ADDRESS, cudaErrorMisalignedAddress, c"misaligned address"),
    error!(CUDA_ERROR_LAUNCH_FAILED, cudaErrorLaunchFailure, c"unspecified launch failure"),
    error!(
        CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
        cudaErrorCooperativeLaunchTooLarge, c"too many blocks in cooperative launch"
    ),
    error!(CUDA_ERROR_NOT_PERMITTED, cudaErrorNotPermitted, c"operation not permitted"),
    error!(CUDA_ERROR_NOT_SUPPORTED, cudaErrorNotSupported, c"operation not supported"),
];

pub fn describe(code: i32) -> &'static ErrorText {
    ERRORS.iter().find(|error| error.code == code).unwrap_or(&UNKNOWN)
}

entries! {
    ENTRIES: Cpu;

    fn cuGetErrorName(_, code: i32, out: Out<usize>) {
        out.set(describe(code).driver_name.as_ptr() as usize)
    }
    fn cuGetErrorString(_, code: i32, out: Out<usize>) {
        out.set(describe(code).description.as_ptr() as usize)
    }
}
