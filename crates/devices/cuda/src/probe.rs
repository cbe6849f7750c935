//! Finds this machine's driver and GPUs, without creating a context.

use crate::driver::{Driver, Failure};
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use std::ffi::CStr;
use std::path::PathBuf;
use warpguard_device::{DeviceInfo, DeviceKind, Error, Result};

/// The driver and the GPUs that [`probe`] has found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Probe {
    pub driver_path: PathBuf,
    /// The newest CUDA version that the driver serves: 13000 for 13.0.
    pub driver_version: u32,
    /// At least one, in the driver's order.
    pub gpus: Vec<DeviceInfo>,
}

/// Describes the driver and its GPUs. If either is missing, the error is [`Error::Unavailable`] and
/// names a remedy.
pub fn probe() -> Result<Probe> {
    let driver = Driver::system()?;
    let gpus = devices(&driver)?.into_iter().map(|device| describe(&driver, device));
    Ok(Probe {
        gpus: gpus.collect::<std::result::Result<_, _>>()?,
        driver_path: driver.path()?,
        driver_version: driver.version()?,
    })
}

/// Initialises the driver, and gives at least one `CUdevice`.
pub fn devices(driver: &Driver) -> Result<Vec<i32>> {
    let unavailable = |cause: &str| {
        Error::Unavailable(format!(
            "no usable GPU ({cause}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use \
             `--device cpu`"
        ))
    };
    // SAFETY: these only write their results.
    let list = || unsafe {
        let mut count = 0;
        driver.cuInit(0)?;
        driver.cuDeviceGetCount(&mut count)?;
        let device = |ordinal| {
            let mut device = 0;
            driver.cuDeviceGet(&mut device, ordinal).map(|()| device)
        };
        (0..count).map(device).collect::<std::result::Result<Vec<_>, Failure>>()
    };
    match list() {
        Ok(devices) if devices.is_empty() => Err(unavailable("the driver lists none")),
        Ok(devices) => Ok(devices),
        Err(failure) => Err(unavailable(&failure.message)),
    }
}

/// The properties of a `CUdevice`.
pub fn describe(driver: &Driver, device: i32) -> std::result::Result<DeviceInfo, Failure> {
    let (mut name, mut memory) = ([0u8; 256], 0);
    // SAFETY: the name has room for the length given, and one zero more.
    unsafe {
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)?;
        driver.cuDeviceTotalMem_v2(&mut memory, device)?;
    }
    let attribute = |name: CUdevice_attribute| driver.attribute(device, name as i32);
    let wide = |name| attribute(name).map(u64::from);
    let [domain, bus, slot] = [
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
    ]
    .map(attribute);
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        architecture: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        sm_count: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        round_robin: false,
        threads_per_sm: attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
        clock: wide(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? * 1000,
        // Clock rates are in kHz, the bus width is in bits, and data moves on both edges of the
        // clock.
        bandwidth: 2
            * wide(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?
            * 1000
            * wide(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?
            / 8,
        bus_id: Some(format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?)),
        max_shared: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        memory,
    })
}
