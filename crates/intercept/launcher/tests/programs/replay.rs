//! The oracle for recordings: a replay must give every read and digest that the program had.

use std::sync::{Mutex, PoisonError};
use warpguard_cpu::CpuDevice;
use warpguard_cuda::CudaDevice;
use warpguard_device::{Device, DeviceKind};
use warpguard_passes::Placement;
use warpguard_recording::{Memory, Op, Recording};

pub fn check(recording: &Recording, device: DeviceKind) {
    static GPU: Mutex<()> = Mutex::new(());
    match device {
        DeviceKind::Cpu => replay(recording, &CpuDevice::new(2).unwrap()),
        DeviceKind::Cuda => {
            let _alone = GPU.lock().unwrap_or_else(PoisonError::into_inner);
            replay(recording, &CudaDevice::open().unwrap());
        }
    }
}

fn replay(recording: &Recording, device: &dyn Device) {
    let mut memory = Memory::replayed(device).unwrap();
    let (mut modules, mut kernels) = (Vec::new(), Vec::new());
    for (index, op) in recording.ops().enumerate() {
        memory.apply(device, &op).unwrap();
        match op {
            Op::Module { id, ptx, variables } => {
                let module = warpguard_ptx::parse(std::str::from_utf8(ptx).unwrap()).unwrap();
                modules.push((module, Placement { module: id, variables }));
            }
            Op::Kernel { module, name, aliases, .. } => {
                let (module, placement) = &modules[module as usize];
                let prepared = warpguard_passes::prepare(module, &name, placement).unwrap();
                kernels.push(
                    device
                        .compile(&warpguard_passes::alias(prepared, &aliases).to_ptx(), &name)
                        .unwrap(),
                );
            }
            Op::StackLimit { bytes } => device.reserve_stack(bytes).unwrap(),
            Op::Launch(launch) => {
                assert!(launch.nanos > 0, "operation {index} has no time");
                device
                    .launch(kernels[launch.kernel as usize], &launch.shape, launch.params)
                    .unwrap();
            }
            Op::Opaque(opaque) => {
                let digest = opaque.digest.map(|_| memory.digest(device).unwrap());
                assert_eq!(digest, opaque.digest, "memory differs before operation {index}");
            }
            Op::Read { address, len, data, .. } => {
                let mut bytes = vec![0; len as usize];
                device.read(address, &mut bytes).unwrap();
                assert!(Some(&bytes[..]) == data, "operation {index} reads other bytes");
            }
            _ => {}
        }
    }
}
