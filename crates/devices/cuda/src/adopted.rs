//! Launches a loaded function with any attributes, whoever has loaded it.

use crate::driver::function::{CLUSTER, MAX_DYNAMIC_SHARED};
use crate::driver::{Driver, Failure, Handle, code};
use cudarc::driver::sys::CUlaunchAttributeID::{
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
};
use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchConfig};
use std::ffi::c_void;
use warpguard_device::native::{Call, Occupancy};
use warpguard_device::{Error, LaunchShape, Result};

/// A function, and the offsets of its parameters.
#[derive(Clone, Copy)]
pub struct Function<'a> {
    pub handle: Handle,
    pub offsets: &'a [u64],
}

impl Function<'_> {
    pub fn launch(&self, driver: &Driver, stream: Handle, call: &Call) -> Result<()> {
        let launched = self.try_launch(driver, stream, call).or_else(|failure| {
            // The program may have lowered the limit since it made a launch that is repeated now.
            let limit = self.attribute(driver, MAX_DYNAMIC_SHARED)?;
            if failure.code != code::INVALID_VALUE || call.shape.shared <= limit {
                return Err(failure);
            }
            // SAFETY: the function is loaded.
            let set = |bytes: u32| unsafe {
                driver.cuFuncSetAttribute(self.handle, MAX_DYNAMIC_SHARED, bytes as i32)
            };
            set(call.shape.shared)?;
            let launched = self.try_launch(driver, stream, call);
            set(limit).and(launched)
        });
        launched.map_err(|failure| match failure.code {
            code::INVALID_VALUE
            | code::INVALID_CLUSTER_SIZE
            | code::LAUNCH_OUT_OF_RESOURCES
            | code::COOPERATIVE_LAUNCH_TOO_LARGE => Error::InvalidLaunch(failure.message),
            _ => failure.into(),
        })
    }

    fn try_launch(
        &self,
        driver: &Driver,
        stream: Handle,
        call: &Call,
    ) -> std::result::Result<(), Failure> {
        let at = |&offset: &u64| call.params[offset as usize..].as_ptr().cast::<c_void>();
        let pointers: Vec<_> = self.offsets.iter().map(at).collect();
        let LaunchShape { grid, block, shared, cooperative } = call.shape;
        // SAFETY: an attribute is integers, and zeros are one that the driver ignores.
        let mut attributes: [CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        let mut count = 0;
        if cooperative {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
            attributes[count].value.cooperative = 1;
            count += 1;
        }
        if let Some([x, y, z]) = call.cluster {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let size = &mut attributes[count].value;
            (size.clusterDim.x, size.clusterDim.y, size.clusterDim.z) = (x, y, z);
            count += 1;
        }
        let config = CUlaunchConfig {
            gridDimX: grid.x,
            gridDimY: grid.y,
            gridDimZ: grid.z,
            blockDimX: block.x,
            blockDimY: block.y,
            blockDimZ: block.z,
            sharedMemBytes: shared,
            hStream: stream as _,
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        };
        // SAFETY: there is a pointer to each parameter's bytes, which the driver copies at once.
        unsafe {
            driver.cuLaunchKernelEx(&config, self.handle, pointers.as_ptr(), std::ptr::null())
        }
    }

    fn attribute(&self, driver: &Driver, which: i32) -> std::result::Result<u32, Failure> {
        let mut value = 0;
        // SAFETY: the function is loaded.
        unsafe { driver.cuFuncGetAttribute(&mut value, which, self.handle) }.map(|()| value as u32)
    }

    pub fn occupancy(&self, driver: &Driver, call: &Call) -> Result<Occupancy> {
        let required = || CLUSTER.map(|which| self.attribute(driver, which).unwrap_or(1).max(1));
        Ok(Occupancy {
            resident: crate::kernel::resources(driver, self.handle, &call.shape)?.resident,
            cluster: call.cluster.unwrap_or_else(required).iter().product(),
        })
    }
}
