//! Chooses a device, and opens it.

use warpguard_campaign::Devices;
use warpguard_cpu::CpuDevice;
use warpguard_cuda::CudaDevice;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::Result;
use warpguard_protect::Policy;

/// Together, the devices of a campaign take at most three times the program's memory and this.
const SPARE_MEMORY: u64 = 512 << 20;
/// What a CPU device needs besides the program's memory and its snapshot.
const DEVICE_OVERHEAD: u64 = 16 << 20;
/// Each takes a tebibyte of the process's addresses; with mirrors and a helper, eight.
const MOST_DEVICES: usize = 64;
const MOST_PROTECTED: usize = 12;

#[derive(Debug, Clone)]
pub struct Chosen {
    pub kind: DeviceKind,
    /// For people.
    pub why: String,
    /// In bytes.
    pub memory: u64,
    /// The newest CUDA that a GPU's driver serves.
    pub driver: Option<String>,
}

pub fn choose(wanted: Option<DeviceKind>) -> Result<Chosen> {
    let cpu = |why: &str| {
        Ok(Chosen {
            kind: DeviceKind::Cpu,
            why: why.into(),
            memory: CpuDevice::new(1)?.info().memory,
            driver: None,
        })
    };
    if wanted == Some(DeviceKind::Cpu) {
        return cpu("as asked");
    }
    match warpguard_cuda::probe() {
        Ok(probe) => Ok(Chosen {
            kind: DeviceKind::Cuda,
            why: probe.gpus[0].name.clone(),
            memory: probe.gpus[0].memory,
            driver: Some(format!(
                "{}.{}",
                probe.driver_version / 1000,
                probe.driver_version % 1000 / 10
            )),
        }),
        Err(error) if wanted.is_some() => Err(error.into()),
        Err(_) => cpu("no usable GPU; `warpguard doctor` says why"),
    }
}

pub fn open(
    kind: DeviceKind,
    threads: usize,
    protection: Option<&Policy>,
) -> Result<Box<dyn Device>> {
    Ok(match (kind, protection) {
        (DeviceKind::Cuda, _) => Box::new(CudaDevice::open()?),
        (DeviceKind::Cpu, None) => Box::new(CpuDevice::new(threads)?),
        (DeviceKind::Cpu, Some(_)) => Box::new(CpuDevice::with_mirrors(threads)?),
    })
}

/// For the scheme `cpu` in a replay. Guarded kernels use one thread.
pub fn open_helper() -> warpguard_device::Result<Box<dyn Device>> {
    Ok(Box::new(CpuDevice::with_mirrors(1)?))
}

/// On the CPU, trials run side by side on a device each, as far as memory allows.
pub fn open_for_campaign(
    kind: DeviceKind,
    threads: usize,
    memory: u64,
    protection: Option<&Policy>,
) -> Result<Devices> {
    let memory = memory * u64::from(protection.map_or(1, Policy::mirrors));
    let affordable = (3 * memory + SPARE_MEMORY) / (2 * memory + DEVICE_OVERHEAD);
    let most = if protection.is_some() { MOST_PROTECTED } else { MOST_DEVICES };
    let count =
        if kind == DeviceKind::Cpu { threads.min(affordable as usize).clamp(1, most) } else { 1 };
    (0..count).map(|_| open(kind, threads / count, protection)).collect()
}
