//! The device's memory, as the host sees it.

use crate::support::{BUFFER, END, Rig, shape, wrap};
use warpguard_cpu::CpuDevice;
use warpguard_device::layout::{self, GRANULE, ORIGIN, PAGE, SNAPSHOT_OFFSET};
use warpguard_device::pages::{self, Reconcile};
use warpguard_device::{Backing, Device, Error};

fn device() -> CpuDevice {
    Rig::new("").device
}

fn read(device: &CpuDevice, address: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    device.read(address, &mut bytes).unwrap();
    bytes
}

#[test]
fn devices_have_memory_of_their_own() {
    let (first, second) = (device(), device());
    first.fill(BUFFER + 1, 6, 0x0403_0201).unwrap();
    first.copy(BUFFER + 3, BUFFER + 1, 3).unwrap();
    assert_eq!(read(&first, BUFFER, 8), [0, 1, 2, 1, 2, 3, 2, 0]);
    assert_eq!(read(&second, BUFFER, 8), [0; 8]);
    let bytes = read(&first, BUFFER + 1, PAGE + 5);
    let expected: Vec<_> = bytes.chunks(PAGE as usize).map(pages::hash).collect();
    assert_eq!(first.hash_pages(BUFFER + 1, PAGE + 5).unwrap(), expected);
}

#[test]
fn the_host_can_use_only_what_is_mapped() {
    let device = device();
    assert!(device.write(END - 1, &[1, 2]).is_err());
    assert!(device.fill(ORIGIN, u64::MAX, 0).is_err());
    assert!(device.read(0, &mut [0]).is_err());
    assert!(device.map(END..END + PAGE, Backing::Device).is_err());
    assert!(device.map(0..GRANULE, Backing::Device).is_err());
    device.map(END..END + GRANULE, Backing::Device).unwrap();
    device.write(END - 1, &[1, 2]).unwrap();
    assert_eq!(read(&device, END - 2, 4), [0, 1, 2, 0]);
}

#[test]
fn one_device_at_a_time_lies_at_the_hosts_addresses() {
    let rig = Rig::on(CpuDevice::in_place(1).unwrap(), &wrap("", "mov.u32 %r, 42;"));
    rig.run("k", shape(1, 1), 1);
    // SAFETY: the device has mapped this address, and is idle.
    assert_eq!(unsafe { *(BUFFER as *const u32) }, 42);
    assert!(matches!(CpuDevice::in_place(1), Err(Error::Unavailable(_))));
    drop(rig);
    assert!(CpuDevice::in_place(1).is_ok());
}

#[test]
fn only_marked_pages_are_reconciled() {
    let device = device();
    let marks = layout::dirty_byte(ORIGIN) / GRANULE * GRANULE;
    device.map(marks..marks + GRANULE, Backing::Device).unwrap();
    device.map(ORIGIN + SNAPSHOT_OFFSET..END + SNAPSHOT_OFFSET, Backing::Device).unwrap();
    let (marked, unmarked, sum) = ([ORIGIN + 17 * PAGE, END - PAGE], ORIGIN + PAGE, ORIGIN);
    let change = |value| {
        for page in marked {
            device.write(page + 100, &[value]).unwrap();
            device.write(layout::dirty_byte(page), &[1]).unwrap();
        }
    };
    let total = || u64::from_le_bytes(read(&device, sum, 8).try_into().unwrap());
    let range = ORIGIN + PAGE..END;
    device.write(unmarked, &[9]).unwrap();
    change(1);
    let differences = marked.map(|at| pages::difference(at, &read(&device, at, PAGE), &[0; 4096]));
    let difference = differences[0].wrapping_add(differences[1]);

    device.reconcile(range.clone(), Reconcile::Measure { sum }).unwrap();
    assert_eq!(total(), difference);
    device.reconcile(range.clone(), Reconcile::Commit { sum }).unwrap();
    assert_eq!(total(), difference.wrapping_mul(2));
    assert_eq!(read(&device, marks, GRANULE), vec![0; GRANULE as usize]);
    change(2);
    device.reconcile(range, Reconcile::Restore).unwrap();
    assert_eq!(marked.map(|page| read(&device, page + 100, 1)[0]), [1, 1]);
    assert_eq!(read(&device, unmarked, 1), [9]);
    assert_eq!(read(&device, marks, GRANULE), vec![0; GRANULE as usize]);
}
