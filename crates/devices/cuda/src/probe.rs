//! What this machine has, found without creating a context.

use crate::driver::{Driver, Failure};
use std::ffi::CStr;
use std::path::PathBuf;
use warpguard_device::{DeviceInfo, DeviceKind, Error, Result};

const CLOCK_KHZ: i32 = 13;
const SM_COUNT: i32 = 16;
const PCI_BUS: i32 = 33;
const PCI_DEVICE: i32 = 34;
const MEMORY_CLOCK_KHZ: i32 = 36;
const MEMORY_BUS_BITS: i32 = 37;
const THREADS_PER_SM: i32 = 39;
const PCI_DOMAIN: i32 = 50;
const CAPABILITY_MAJOR: i32 = 75;
const CAPABILITY_MINOR: i32 = 76;
const MAX_SHARED_OPT_IN: i32 = 97;

pub type Gpu = DeviceInfo;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Probe {
    pub driver_path: PathBuf,
    /// The newest CUDA version that the driver serves: 13000 for 13.0.
    pub driver_version: u32,
    /// At least one, in the driver's order.
    pub gpus: Vec<Gpu>,
}

/// [`Error::Unavailable`], with a remedy, if there is no driver or no GPU.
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
pub fn describe(driver: &Driver, device: i32) -> std::result::Result<Gpu, Failure> {
    let (mut name, mut memory) = ([0u8; 256], 0);
    // SAFETY: the name has room for the length given, and one zero more.
    unsafe {
        driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)?;
        driver.cuDeviceTotalMem_v2(&mut memory, device)?;
    }
    let attribute = |attribute| driver.attribute(device, attribute);
    let wide = |own| attribute(own).map(u64::from);
    let [domain, bus, slot] = [PCI_DOMAIN, PCI_BUS, PCI_DEVICE].map(attribute);
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        architecture: attribute(CAPABILITY_MAJOR)? * 10 + attribute(CAPABILITY_MINOR)?,
        sm_count: attribute(SM_COUNT)?,
        round_robin: false,
        threads_per_sm: attribute(THREADS_PER_SM)?,
        clock: wide(CLOCK_KHZ)? * 1000,
        // Data moves on both edges of the clock.
        bandwidth: 2 * wide(MEMORY_CLOCK_KHZ)? * 1000 * wide(MEMORY_BUS_BITS)? / 8,
        bus_id: Some(format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?)),
        max_shared: attribute(MAX_SHARED_OPT_IN)?,
        memory,
    })
}
