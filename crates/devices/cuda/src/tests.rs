//! Checks against the definitions in [`warpguard_device::pages`], and the tests on hardware.

use crate::CudaDevice;
use std::ops::Range;
use warpguard_device::layout::{
    CONTROL, DIRTY_MAP, GRANULE, ORIGIN, PAGE, SNAPSHOT_OFFSET, dirty_byte,
};
use warpguard_device::pages::{self, Reconcile};
use warpguard_device::{Backing, Device, Dim3, Error, LaunchShape};

pub const SCRATCH: u64 = CONTROL;
const MEMORY: Range<u64> = ORIGIN - GRANULE..ORIGIN + 4 * GRANULE;
const LEN: usize = (MEMORY.end - MEMORY.start) as usize;

fn noise(seed: u64) -> Vec<u8> {
    (0..LEN as u64 / 8).flat_map(|index| pages::mix(index, seed).to_le_bytes()).collect()
}

fn read(device: &dyn Device, address: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    device.read(address, &mut bytes).unwrap();
    bytes
}

fn map(device: &dyn Device) {
    let snapshot = MEMORY.start + SNAPSHOT_OFFSET..MEMORY.end + SNAPSHOT_OFFSET;
    let dirty = DIRTY_MAP..dirty_byte(MEMORY.end).next_multiple_of(GRANULE);
    for range in [MEMORY, snapshot, dirty, SCRATCH..SCRATCH + GRANULE] {
        device.map(range, Backing::Device).unwrap();
    }
}

pub fn check_hashes(device: &dyn Device, hash: impl Fn(u64, u64) -> Vec<u64>) {
    map(device);
    let bytes = noise(1);
    device.write(MEMORY.start, &bytes).unwrap();
    for (start, len) in [(0, 9 * 4096), (8, 4096 + 8), (3, 2 * 4096 + 5), (4096, 1), (LEN - 13, 13)]
    {
        let expected: Vec<u64> =
            bytes[start..][..len].chunks(PAGE as usize).map(pages::hash).collect();
        assert_eq!(
            hash(MEMORY.start + start as u64, len as u64),
            expected,
            "{len} bytes at {start}"
        );
    }
}

pub fn check_reconcile(device: &dyn Device, reconcile: impl Fn(Range<u64>, Reconcile)) {
    map(device);
    let (page, before) = (PAGE as usize, noise(2));
    let mut now = before.clone();
    let mut marks = vec![0; LEN / page];
    // Page 1 differs but isn't marked, page 2 is marked but the same, and the last is out of range.
    now[page] ^= 1;
    marks[2] = 1;
    for index in [0, 3, 64, 65, 127, 2047, 2048, 2100, LEN / page - 2, LEN / page - 1] {
        now[index * page + index % page] ^= 0x10;
        now[(index + 1) * page - 1] ^= 0x80;
        marks[index] = 1 + (index % 255) as u8;
    }
    now[3 * page..4 * page].fill(7);
    let dirty: Vec<_> =
        (0..marks.len() - 1).filter(|&i| marks[i] != 0).map(|i| i * page..(i + 1) * page).collect();
    let differences = dirty.iter().map(|p| {
        pages::difference(MEMORY.start + p.start as u64, &now[p.clone()], &before[p.clone()])
    });
    let total = differences.fold(5, u64::wrapping_add);

    let sum = SCRATCH + 8;
    for action in [Reconcile::Measure { sum }, Reconcile::Commit { sum }, Reconcile::Restore] {
        let places = [MEMORY.start, MEMORY.start + SNAPSHOT_OFFSET, dirty_byte(MEMORY.start), sum];
        let mut expected =
            [now.clone(), before.clone(), marks.clone(), 5u64.to_le_bytes().to_vec()];
        places.iter().zip(&expected).for_each(|(&at, bytes)| device.write(at, bytes).unwrap());
        reconcile(MEMORY.start..MEMORY.end - PAGE, action);
        for range in dirty.iter().cloned() {
            match action {
                Reconcile::Measure { .. } => continue,
                Reconcile::Commit { .. } => {
                    expected[1][range.clone()].copy_from_slice(&now[range.clone()])
                }
                Reconcile::Restore => {
                    expected[0][range.clone()].copy_from_slice(&before[range.clone()])
                }
            }
            expected[2][range.start / page] = 0;
        }
        if action != Reconcile::Restore {
            expected[3] = total.to_le_bytes().to_vec();
        }
        for (at, bytes) in places.into_iter().zip(expected) {
            assert!(read(device, at, bytes.len()) == bytes, "{action:?} at {at:#x}");
        }
    }
}

/// Fills and copies at odd places, across the origin and across mappings, against a model.
fn check_transfers(device: &dyn Device, below: Backing) {
    device.map(MEMORY.start..ORIGIN, below).unwrap();
    (ORIGIN..MEMORY.end)
        .step_by(GRANULE as usize)
        .for_each(|at| device.map(at..at + GRANULE, Backing::Device).unwrap());
    assert!(read(device, MEMORY.start, LEN).iter().all(|&byte| byte == 0));
    let (mut model, granule) = (noise(3), GRANULE as usize);
    device.write(MEMORY.start, &model).unwrap();
    let at = |offset: usize| MEMORY.start + offset as u64;
    for (start, len, pattern) in [
        (granule - 5, 23, 0x01020304),
        (2 * granule - 9, 1001, 0x05060708),
        (3 * granule - 1, 2, 0x09090909),
        (granule + 101, 2, 0x0A0B0C0Du32),
    ] {
        device.fill(at(start), len as u64, pattern).unwrap();
        (0..len).for_each(|i| model[start + i] = pattern.to_le_bytes()[i % 4]);
    }
    for (to, from, len) in [
        (7, granule + 3, 999),
        (3 * granule - 50, granule - 77, 300),
        (50, 5000, 99),
        (2 * granule + 9, 2 * granule, 64),
    ] {
        device.copy(at(to), at(from), len as u64).unwrap();
        model.copy_within(from..from + len, to);
    }
    assert!(read(device, MEMORY.start, LEN) == model);
    let hashes: Vec<u64> = model.chunks(PAGE as usize).map(pages::hash).collect();
    assert!(device.hash_pages(MEMORY.start, LEN as u64).unwrap() == hashes);

    assert!(
        device.fill(MEMORY.end - 1, 2, 0).is_err() && device.hash_pages(MEMORY.end, 1).is_err()
    );
    assert!(device.reconcile(MEMORY, Reconcile::Restore).is_err());
    assert!(device.map(ORIGIN..ORIGIN + GRANULE, Backing::Device).is_err());
}

/// A kernel that keeps 100 values alive, too many for 1024 threads, and copies them.
pub fn register_heavy_kernel(bounds: &str) -> String {
    let loads: String =
        (0..100).map(|i| format!("ld.volatile.global.u32 %r{i}, [%at+{}];\n", 4 * i)).collect();
    let stores: String = (0..100)
        .map(|i| format!("st.volatile.global.u32 [%at+{}], %r{i};\n", 400 + 4 * i))
        .collect();
    format!(
        ".version 7.0\n.target sm_60\n.address_size 64\n.visible .entry k(.param .u64 p) {bounds} {{\n\
         .reg .b32 %r<100>;\n.reg .b64 %at;\nld.param.u64 %at, [p];\n{loads}{stores}ret;\n}}"
    )
}

fn check_launches(device: &dyn Device) {
    device.map(ORIGIN..ORIGIN + GRANULE, Backing::Device).unwrap();
    device.fill(ORIGIN, 400, 1).unwrap();
    let text = register_heavy_kernel("");
    let kernel = device.compile(&warpguard_ptx::parse(&text).unwrap(), "k").unwrap();
    let plain = LaunchShape::new(Dim3::new(1, 1, 1), Dim3::new(1024, 1, 1));
    let cooperative = LaunchShape {
        grid: Dim3::new(2 * device.info().sm_count, 1, 1),
        block: Dim3::new(512, 1, 1),
        cooperative: true,
        shared: 0,
    };
    let bounded = warpguard_ptx::parse(&register_heavy_kernel(".maxntid 512")).unwrap();
    let bounded = device.compile(&bounded, "k").unwrap();
    let most_shared = LaunchShape { shared: device.info().max_shared, ..plain };
    for (kernel, shape) in
        [(kernel, plain), (kernel, most_shared), (kernel, cooperative), (bounded, cooperative)]
    {
        device.fill(ORIGIN + 400, 400, 0).unwrap();
        device.launch(kernel, &shape, &ORIGIN.to_le_bytes()).unwrap();
        assert_eq!(read(device, ORIGIN + 400, 400), [1, 0, 0, 0].repeat(100));
    }
    let too_much_shared = LaunchShape { shared: device.info().max_shared + 1, ..plain };
    assert!(matches!(
        device.launch(kernel, &too_much_shared, &ORIGIN.to_le_bytes()),
        Err(Error::InvalidLaunch(_))
    ));

    let broken = warpguard_ptx::parse(&text.replace("ret;", "frobnicate.b32 %r0;")).unwrap();
    let error = device.compile(&broken, "k").unwrap_err();
    assert!(matches!(&error, Error::Unsupported(text) if text.contains("frobnicate")), "{error}");
}

/// One test, since a process can have one device at a time.
#[test]
#[ignore = "needs a GPU"]
fn the_gpu_keeps_the_devices_contract() {
    let open = || CudaDevice::open().unwrap();
    let first = open();
    assert!(CudaDevice::open().is_err());
    assert_eq!(first.info(), &crate::probe().unwrap().gpus[0]);
    check_hashes(&first, |address, len| first.hash_pages(address, len).unwrap());
    drop(first);
    let second = open();
    check_reconcile(&second, |range, action| second.reconcile(range, action).unwrap());
    drop(second);
    check_transfers(&open(), Backing::Device);
    check_transfers(&open(), Backing::Host);
    check_launches(&open());
}

#[test]
fn a_missing_driver_is_an_error_with_a_remedy() {
    let error = crate::driver::Driver::load("libno-such-driver.so".as_ref()).err().unwrap();
    assert!(matches!(error, Error::Unavailable(text) if text.contains("--device cpu")));
    // A library that lacks the symbols gives errors too.
    let other = crate::driver::Driver::load("libm.so.6".as_ref()).unwrap();
    assert!(other.version().unwrap_err().message.contains("lacks cuDriverGetVersion"));
}
