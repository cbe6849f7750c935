//! From PTX to a loaded module, through the driver's compiler.

use crate::driver::{Driver, Failure, Handle};
use std::ffi::CStr;

const MAX_REGISTERS: i32 = 0;
const ERROR_LOG: i32 = 5;
const ERROR_LOG_SIZE: i32 = 6;
const INPUT_PTX: i32 = 1;

/// With `linked`, each function is compiled alone, for at most that many registers. Otherwise they
/// share registers, which takes a large module several times as long. The context must be
/// current, and `log` gets the compiler's errors.
pub fn load(
    driver: &Driver,
    ptx: &CStr,
    linked: Option<u32>,
    log: &mut [u8],
) -> Result<Handle, Failure> {
    let options = [ERROR_LOG, ERROR_LOG_SIZE, MAX_REGISTERS];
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
        let name = c"application".as_ptr();
        let loaded = driver
            .cuLinkAddData_v2(linker, INPUT_PTX, ptx.as_ptr(), len, name, 0, options, values)
            .and_then(|()| driver.cuLinkComplete(linker, &mut image, &mut 0))
            .and_then(|()| driver.cuModuleLoadDataEx(&mut module, image, 0, options, values));
        driver.cuLinkDestroy(linker).and(loaded).map(|()| module)
    }
}
