//! The matrix product of `examples/matmul.cu` on one core, against the same loops in scalar C.

use std::process::Command;
use std::time::Instant;
use warpguard_cpu::CpuDevice;
use warpguard_device::layout::{FIRST_ALLOCATION, GRANULE, ORIGIN};
use warpguard_device::{Backing, Device, Dim3, LaunchShape};
use warpguard_testkit as testkit;

const BLOCK: u32 = 16;

fn scalar_c(n: u32, repeats: u32) -> f64 {
    let source = std::path::Path::new("crates/devices/cpu/benches/matmul.c");
    let flags = ["-O2", "-fno-tree-vectorize"];
    let program = testkit::cached("matmul-c", &[source], &flags, |output| {
        let mut command = Command::new(testkit::tool(&["cc", "gcc", "clang"]));
        command.arg(source).args(flags).arg("-o").arg(output);
        command
    });
    let output = Command::new(program).args([n, repeats].map(|x| x.to_string())).output().unwrap();
    assert!(output.status.success(), "the C program failed");
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

fn on_device(n: u32, repeats: u32) -> f64 {
    let module = warpguard_ptx::parse(&testkit::ptx("examples/matmul.cu", &[])).unwrap();
    let device = CpuDevice::new(1).unwrap();
    let kernel = device.compile(&module, &module.kernels().next().unwrap().name).unwrap();
    let bytes = 4 * u64::from(n * n);
    let [a, b, c, end] = [0, 1, 2, 3].map(|index| FIRST_ALLOCATION + index * bytes);
    device.map(ORIGIN..end.next_multiple_of(GRANULE), Backing::Device).unwrap();
    device.fill(a, 2 * bytes, 1f32.to_bits()).unwrap();
    let mut params = [a, b, c].map(u64::to_le_bytes).concat();
    params.extend(n.to_le_bytes());
    let blocks = n.div_ceil(BLOCK);
    let shape = LaunchShape::new(Dim3::new(blocks, blocks, 1), Dim3::new(BLOCK, BLOCK, 1));
    let time = |_| {
        let start = Instant::now();
        device.launch(kernel, &shape, &params).unwrap();
        start.elapsed().as_secs_f64()
    };
    let best = (0..repeats).map(time).fold(f64::INFINITY, f64::min);
    let mut last = [0; 4];
    device.read(end - 4, &mut last).unwrap();
    assert_eq!(f32::from_le_bytes(last), n as f32);
    best
}

fn main() {
    println!("{:>6} {:>14} {:>14} {:>6}", "side", "scalar C, ms", "device, ms", "ratio");
    for (n, repeats) in [(16, 2000), (64, 200), (250, 20), (256, 20), (1000, 3), (1024, 3)] {
        let (c, device) = (1e3 * scalar_c(n, repeats), 1e3 * on_device(n, repeats));
        println!("{n:>6} {c:>14.4} {device:>14.4} {:>6.2}", device / c);
    }
}
