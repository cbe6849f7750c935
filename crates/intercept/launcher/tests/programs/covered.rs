//! Programs whose every launch is covered. Each gives the same operations on both devices.

use crate::harness::{Program, scale_image, source};
use std::process::Command;
use warpguard_device::DeviceKind;
use warpguard_recording::Op;
use warpguard_testkit as testkit;

macro_rules! on_both_devices {
    ($($name:ident),*) => {
        mod cpu {
            $(#[test]
            fn $name() {
                super::$name(super::DeviceKind::Cpu);
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                super::$name(super::DeviceKind::Cuda);
            })*
        }
    };
}

on_both_devices!(
    streams,
    per_thread_streams,
    lz4,
    debug_build,
    threads,
    cooperative,
    host_memory,
    copies,
    variables,
    calls,
    printing,
    bad_calls,
    both_apis,
    driver_with_ptx,
    driver_with_fat_binary,
    driver_with_cubin,
    driver_link,
    driver_arrays,
    cuda12,
    slow_thrust
);

fn streams_with(device: DeviceKind, flags: &[&str]) {
    let run = Program::new(device, "streams.cu", flags).check_covered(3);
    assert_eq!(run.stdout(), "callback saw 1034\nok\n");
    assert_eq!(run.summary(), "write 4096, add x2, read 4096, add, read 4096");
}

fn streams(device: DeviceKind) {
    streams_with(device, &[]);
}

fn per_thread_streams(device: DeviceKind) {
    streams_with(device, &["--default-stream", "per-thread"]);
}

fn lz4(device: DeviceKind) {
    streams_with(device, &["--compress-mode=speed"]);
}

fn debug_build(device: DeviceKind) {
    streams_with(device, &["-G"]);
}

fn threads(device: DeviceKind) {
    let recording = Program::new(device, "threads.cu", &[]).check_covered(100).recording();
    assert_eq!(recording.ops().filter(|op| matches!(op, Op::Read { .. })).count(), 4);
}

fn cooperative(device: DeviceKind) {
    let run = Program::new(device, "cooperative.cu", &[]).check_covered(2);
    assert_eq!(run.summary(), "reverse, through_shared, read 1024");
    let shape = |op| {
        if let Op::Launch(l) = op { Some((l.shape.cooperative, l.shape.shared)) } else { None }
    };
    assert_eq!(
        run.recording().ops().filter_map(shape).collect::<Vec<_>>(),
        [(true, 0), (false, 61440)]
    );
}

fn host_memory(device: DeviceKind) {
    let run = Program::new(device, "host_memory.cu", &[]).check_covered(5);
    // Writes end at the last byte that changed. Each buffer joins the reads once kernels reach it.
    let expected = [
        "write 4, write 1, count, read 4",
        "write 253, twice, read 256, read 4",
        "write 254, twice, read 256 x2, read 4",
        "write 8, write 254, twice_through, read 256 x3, read 4",
        "write 254, twice, read 256 x4, read 4",
        "copy 256, read 256, fill 8, read 256",
    ];
    assert_eq!(run.summary(), expected.join(", "));
}

fn copies(device: DeviceKind) {
    let run = Program::new(device, "copies.cu", &[]).check_covered(1);
    let expected = [
        "write 40 x12, negate, fill 8 x4, read 36 x6",
        "write 40 x4, fill 4 x4, copy 4 x4, read 40 x4",
        "write 240 x2, copy 480, read 480",
    ];
    assert_eq!(run.summary(), expected.join(", "));
}

fn variables(device: DeviceKind) {
    let run = Program::new(device, "variables.cu", &[]).check_covered(3);
    let expected = [
        "write 16, write 4, write 8 x2, weigh, read 16, scale, read 4",
        "write 16, write 4, write 8, fill 16, read 16, weigh, read 16, read 4",
    ];
    assert_eq!(run.summary(), expected.join(", "));
}

fn calls(device: DeviceKind) {
    let summary = Program::new(device, "calls.cu", &[]).check_covered(2).summary();
    assert!(summary.starts_with("stack 4096, "), "{summary}");
    assert!(summary.ends_with("read 16, construct, evaluate, read 128"), "{summary}");
}

fn printing(device: DeviceKind) {
    let run = Program::new(device, "printing.cu", &[]).check_covered(1);
    assert_eq!(run.stdout(), "before\nthread 0 of the kernel has 2.50\nok\n");
}

/// Never native, so that no bad call can reach a card.
fn bad_calls(device: DeviceKind) {
    let run = Program::new(device, "bad_calls.cu", &[]).succeed(true);
    assert_eq!(run.report.launches, 1);
}

fn both_apis(device: DeviceKind) {
    let run = Program::new(device, "both_apis.cu", &["-lcuda"]).check_covered(1);
    assert_eq!(run.summary(), "fill 128, increment, read 128");
}

fn driver_with(device: DeviceKind, flags: &[&str]) {
    let program = Program::new(DeviceKind::Cuda, "driver.c", &["-lcuda", "-cudart", "none"]);
    let run = Program { device, ..program }.arg(scale_image(flags)).check_covered(4);
    let once = "write 4, fill 128, fill 4, scale, write 4, read 4, scale, read 128";
    assert_eq!(run.summary(), [once, once].join(", "));
    for op in run.recording().ops() {
        if let Op::Launch(launch) = op {
            assert_eq!(launch.params[..8], [2, 0, 0, 0, 0, 0, 0, 0]);
        }
    }
}

fn driver_link(device: DeviceKind) {
    let program = Program::new(DeviceKind::Cuda, "driver_link.c", &["-lcuda", "-cudart", "none"]);
    let run = Program { device, ..program }.check_covered(1);
    assert!(run.summary().ends_with("k, read 4"), "{}", run.summary());
}

fn driver_arrays(device: DeviceKind) {
    let program = Program::new(DeviceKind::Cuda, "driver_arrays.c", &["-lcuda", "-cudart", "none"]);
    Program { device, ..program }.check_covered(1);
}

fn driver_with_ptx(device: DeviceKind) {
    driver_with(device, &["-ptx"]);
}

fn driver_with_fat_binary(device: DeviceKind) {
    driver_with(device, &["-fatbin"]);
}

fn driver_with_cubin(device: DeviceKind) {
    let architecture = match device {
        DeviceKind::Cpu => 90,
        DeviceKind::Cuda => warpguard_cuda::probe().unwrap().gpus[0].architecture,
    };
    driver_with(device, &["-cubin", "-lineinfo", &format!("-arch=sm_{architecture}")]);
}

/// Its DT_RPATH leads to NVIDIA's runtime, which the stand-in must win against.
fn cuda12(device: DeviceKind) {
    let source = source("cuda12.c");
    let path = testkit::cached("cuda12", &[&source], &[], |output| {
        let toolkit = testkit::root().join(".toolchain/cuda12");
        std::fs::copy(
            toolkit.join("lib/libcudart.so.12"),
            output.with_file_name("libcudart.so.12"),
        )
        .unwrap();
        let mut command = Command::new("cc");
        command.arg(&source).arg("-I").arg(toolkit.join("include"));
        command.arg("-I").arg(testkit::cuda_libraries().join("../include"));
        command.arg(output.with_file_name("libcudart.so.12")).arg("-o").arg(output);
        command.arg("-Wl,--disable-new-dtags,-rpath,$ORIGIN/unfinished");
        command
    });
    let run = Program::at(device, path).arg(scale_image(&["-fatbin"])).check_covered(1);
    assert_eq!(run.summary(), "write 4, write 1, scale, read 4");
}

fn slow_thrust(device: DeviceKind) {
    let (plain, recorded) = Program::new(device, "thrust.cu", &[]).check();
    assert!(plain.launches >= 3);
    assert_eq!((plain.uncovered, recorded.report.uncovered), (vec![], vec![]));
}

#[test]
fn a_managed_variable_outlives_a_reset() {
    let run = Program::new(DeviceKind::Cpu, "managed_reset.cu", &[]).check_covered(1);
    assert_eq!(run.summary(), "write 4, read 4, write 1, twice, read 4");
}

#[test]
fn seldom_used_calls_keep_the_manuals_promises() {
    Program::new(DeviceKind::Cpu, "promises.cu", &["-lcuda"]).check_covered(1);
}
