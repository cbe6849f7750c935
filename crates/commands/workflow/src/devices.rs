//! Chooses a device, and opens it.

use warpguard_campaign::Devices;
use warpguard_cpu::CpuDevice;
use warpguard_cuda::CudaDevice;
use warpguard_device::{Device, DeviceKind};
use warpguard_error::Result;
use warpguard_protect::Policy;

/// The copies of the program's memory that a replay takes, rounded up.
const COPIES: u64 = 4;
/// What a CPU device needs besides those.
const DEVICE_OVERHEAD: u64 = 16 << 20;
/// Each CPU device reserves a tebibyte of the process's address space. With mirrors and a helper
/// device, it reserves eight.
const MAX_DEVICES: usize = 64;
const MAX_PROTECTED_DEVICES: usize = 12;

#[derive(Debug, Clone)]
pub struct ChosenDevice {
    pub kind: DeviceKind,
    /// The GPU's name, or why the CPU device was chosen. It is shown to the user.
    pub why: String,
    /// In bytes.
    pub memory: u64,
    /// The newest CUDA version that the driver supports; `None` for the CPU device.
    pub driver: Option<String>,
}

/// Without `wanted`, chooses a GPU if there is a usable one, and else the CPU device.
pub fn choose(wanted: Option<DeviceKind>) -> Result<ChosenDevice> {
    let cpu = |why: &str| {
        Ok(ChosenDevice {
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
        Ok(probe) => Ok(ChosenDevice {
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
    open_with(kind, threads, protection.is_some())
}

pub(crate) fn open_with(
    kind: DeviceKind,
    threads: usize,
    needs_mirrors: bool,
) -> Result<Box<dyn Device>> {
    Ok(match (kind, needs_mirrors) {
        (DeviceKind::Cuda, _) => Box::new(CudaDevice::open()?),
        (DeviceKind::Cpu, false) => Box::new(CpuDevice::new(threads)?),
        (DeviceKind::Cpu, true) => Box::new(CpuDevice::with_mirrors(threads)?),
    })
}

/// Opens the CPU device that runs replicas for the scheme `cpu` in a replay. Sandboxed kernels use
/// only one thread.
pub fn open_helper() -> warpguard_device::Result<Box<dyn Device>> {
    Ok(Box::new(CpuDevice::with_mirrors(1)?))
}

/// Opens one GPU, or as many CPU devices as threads and memory allow, so that trials run side by
/// side. `memory` is the program's, in bytes.
pub fn open_for_campaign(
    kind: DeviceKind,
    threads: usize,
    memory: u64,
    protection: Option<&Policy>,
) -> Result<Devices> {
    let memory = memory * u64::from(protection.map_or(1, Policy::mirrors));
    let affordable = available_memory() / 2 / (COPIES * memory + DEVICE_OVERHEAD);
    let most = if protection.is_some() { MAX_PROTECTED_DEVICES } else { MAX_DEVICES };
    let count =
        if kind == DeviceKind::Cpu { threads.min(affordable as usize).clamp(1, most) } else { 1 };
    (0..count).map(|_| open(kind, threads / count, protection)).collect()
}

/// The bytes that this process can still take: what the machine has available, or less if its control group says so.
fn available_memory() -> u64 {
    let number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let machine =
        read("/proc/meminfo").split_once("MemAvailable:").and_then(|(_, rest)| number(rest));
    let groups = read("/proc/self/cgroup");
    let group = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let limit = |group: &std::path::Path| {
        number(&read(&format!("/sys/fs/cgroup{}/memory.max", group.display())))
    };
    let limits = std::path::Path::new(group).ancestors().filter_map(limit);
    limits.fold(machine.unwrap_or(0) << 10, u64::min)
}
