//! `warpguard test`: a C program's suite, on a device or natively.

use crate::Session;
use crate::output::replace;
use std::path::Path;
use warpguard_cpu::CpuDevice;
use warpguard_ctest::{Event, Runner, Sources, Suite, Summary};
use warpguard_cuda::CudaDevice;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::{Error, Result};

/// Runs the suite. With `native`, the host compiler's build takes the place of the session's
/// device.
pub fn test(
    session: &Session,
    suite: &Suite,
    native: bool,
    observe: &dyn Fn(Event),
) -> Result<Summary> {
    let device: Option<Box<dyn Device>> = match session.device.kind {
        _ if native => None,
        DeviceKind::Cuda => Some(Box::new(CudaDevice::open()?)),
        DeviceKind::Cpu => Some(Box::new(CpuDevice::in_place(session.threads)?)),
    };
    // A cache that can't be made is no error: compiling only takes longer.
    let cache = warpguard_launcher::cache_folder().ok().map(|folder| folder.join("modules"));
    let cache = cache.filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let mut runner = Runner::native(session.threads, session.scratch());
    runner.cache = cache.as_deref();
    if let Some(device) = &device {
        // SAFETY: a GPU and a CPU device that is in place both share their host-backed memory.
        runner = unsafe { runner.on(&**device) };
    }
    suite.run(&runner, observe).map_err(convert)
}

/// Saves the module for a machine that has no clang, and gives the compiler's warnings.
pub fn save_module(session: &Session, sources: &Sources, path: &Path) -> Result<String> {
    if path.extension().is_none_or(|extension| extension != "wasm") {
        return Err(Error::Input(format!("{}: a module's name ends in .wasm", path.display())));
    }
    let module = sources.build(session.scratch()).map_err(convert)?;
    replace(path, |draft| std::fs::write(draft, &module.bytes))?;
    Ok(module.warnings)
}

fn convert(error: warpguard_ctest::Error) -> Error {
    match error {
        warpguard_ctest::Error::Input(text) => Error::Input(text),
        warpguard_ctest::Error::Target(text) => Error::Target(text),
    }
}
