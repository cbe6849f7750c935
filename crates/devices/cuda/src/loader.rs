//! Loads the modules of a recording as they are. They stay loaded until the context ends.

use crate::CudaDevice;
use crate::driver::function::LARGE_CLUSTERS;
use crate::kernels::Entry;
use crate::locked_device::LockedDevice;
use std::ffi::CString;
use warpguard_device::native::{Loader, ModuleId};
use warpguard_device::{Error, KernelId, Result};

fn c_string(name: &str) -> Result<CString> {
    CString::new(name).map_err(|_| Error::Unsupported(format!("`{name}` has a zero byte")))
}

impl Loader for CudaDevice {
    fn load(&self, code: &[u8]) -> Result<ModuleId> {
        let (code, mut module) = ([code, &[0]].concat(), 0);
        self.with_lock(|LockedDevice { driver, .. }| {
            let (options, values) = (std::ptr::null(), std::ptr::null_mut());
            // SAFETY: the code is a whole cubin, or text that ends in a zero.
            unsafe {
                driver.cuModuleLoadDataEx(&mut module, code.as_ptr().cast(), 0, options, values)
            }?;
            Ok(ModuleId(module))
        })
    }

    fn kernel(&self, module: ModuleId, name: &str) -> Result<(KernelId, usize)> {
        let (name, mut function) = (c_string(name)?, 0);
        let (mut offsets, mut offset, mut len, mut size) = (Vec::new(), 0, 0, 0);
        self.with_lock(|LockedDevice { driver, kernels, .. }| {
            // SAFETY: the module is loaded, and these only write their results.
            unsafe {
                driver.cuModuleGetFunction(&mut function, module.0, name.as_ptr())?;
                // It fails only on a GPU that has no clusters.
                let _ = driver.cuFuncSetAttribute(function, LARGE_CLUSTERS, 1);
                while driver
                    .cuFuncGetParamInfo(function, offsets.len(), &mut offset, &mut len)
                    .is_ok()
                {
                    offsets.push(offset as u64);
                    size = offset + len;
                }
            }
            Ok((kernels.add(Entry::Adopted(function, offsets)), size))
        })
    }

    fn variable(&self, module: ModuleId, name: &str) -> Option<(u64, u64)> {
        let (name, mut address, mut len) = (c_string(name).ok()?, 0, 0);
        let found = self.with_lock(|LockedDevice { driver, .. }| {
            // SAFETY: the module is loaded.
            Ok(unsafe {
                driver.cuModuleGetGlobal_v2(&mut address, &mut len, module.0, name.as_ptr())
            }?)
        });
        found.ok().map(|()| (address, len))
    }
}
