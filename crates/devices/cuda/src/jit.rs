//! Compiles PTX with the driver's JIT, and loads the result as a module.

use crate::driver::{Driver, Failure, Handle};
use cudarc::driver::sys::CUjit_option::{
    CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_MAX_REGISTERS,
};
use cudarc::driver::sys::CUjitInputType::CU_JIT_INPUT_PTX;
use std::ffi::CStr;

/// Returns the loaded module. The context must be current, and `log` gets the compiler's errors.
///
/// With `linked`, each function is compiled separately, for at most that many registers. Otherwise
/// registers are allocated across functions, which takes several times as long for a large module.
pub fn load(
    driver: &Driver,
    ptx: &CStr,
    linked: Option<u32>,
    log: &mut [u8],
) -> Result<Handle, Failure> {
    let options =
        [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_MAX_REGISTERS]
            .map(|option| option as i32);
    let mut values = [log.as_mut_ptr() as usize, log.len() - 1, linked.unwrap_or(0) as usize];
    let (options, values, mut module) = (options.as_ptr(), values.as_mut_ptr(), 0);
    // SAFETY: the text ends in a zero, and the log has the size that the options state. The options
    // outlive the linker, and the linker's image is loaded before that is destroyed.
    unsafe {
        if linked.is_none() {
            driver.cuModuleLoadDataEx(&mut module, ptx.as_ptr(), 2, options, values)?;
            return Ok(module);
        }
        let (mut linker, mut image, len) = (0, std::ptr::null(), ptx.count_bytes() + 1);
        driver.cuLinkCreate_v2(3, options, values, &mut linker)?;
        let (kind, name) = (CU_JIT_INPUT_PTX as i32, c"application".as_ptr());
        let loaded = driver
            .cuLinkAddData_v2(linker, kind, ptx.as_ptr(), len, name, 0, options, values)
            .and_then(|()| driver.cuLinkComplete(linker, &mut image, &mut 0))
            .and_then(|()| driver.cuModuleLoadDataEx(&mut module, image, 0, options, values));
        driver.cuLinkDestroy(linker).and(loaded).map(|()| module)
    }
}
