//! `printf` and `assert`, which write to the process's own streams.

use crate::support::{Rig, cuda, shape};
use std::process::Command;
use warpguard_cpu::CpuDevice;
use warpguard_device::{Device, Error, FaultKind};

/// Runs the calling test again in a process of its own, in which this calls `body`. Gives what
/// that wrote to the standard output and the standard error.
fn capture(body: impl FnOnce()) -> (String, String) {
    const CHILD: &str = "WARPGUARD_TEST_CHILD";
    const START: &str = "output:";
    if std::env::var_os(CHILD).is_some() {
        println!("{START}");
        body();
        std::process::exit(0);
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
            "--include-ignored",
        ])
        .env(CHILD, "1")
        .output()
        .unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{out}{errors}");
    (out.split_once(START).unwrap().1.trim_start().into(), errors)
}

fn check_formats<D: Device>(open: impl FnOnce() -> D) {
    let (out, _) = capture(|| {
        let rig = Rig::on(open(), &cuda("printing.cu", &[]));
        let returned = rig.run("formats", shape(1, 1), 2);
        rig.device.synchronize().unwrap();
        println!("{returned:?}");
    });
    let expected = "-1     2|3    |000ff 010 AB +1 z %\n\
        -1099511627776 -2 18446744073709551615 8000000000000000 -3 65535\n\
        1.500000 2.67  1.235e+04 1e-05 1E+20 0x1p+0 -inf\n\
        1 text|   right|left    |cu loc\n\
        0x1234 (nil) (null)\n   \
        1|\n\
        no arguments\n\
        [8, 0]\n";
    assert_eq!(out, expected);
}

#[test]
fn printf_formats_as_a_gpu_does() {
    check_formats(|| CpuDevice::new(1).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_formats_so_too() {
    check_formats(|| warpguard_cuda::CudaDevice::open().unwrap());
}

#[test]
fn output_comes_at_the_synchronisation_in_the_order_of_the_blocks() {
    let (out, _) = capture(|| {
        let rig = Rig::on(CpuDevice::new(4).unwrap(), &cuda("printing.cu", &[]));
        rig.run("each_block", shape(200, 32), 0);
        println!("launched");
        rig.device.synchronize().unwrap();
    });
    let expected: String = (0..200).map(|block| format!("{block}.0 {block}.1 ")).collect();
    assert_eq!(out, format!("launched\n{expected}"));
}

#[test]
fn a_failed_assertion_gives_cudas_message() {
    let (_, errors) = capture(|| {
        let result = Rig::new(&cuda("printing.cu", &[])).try_run("claims", shape(2, 8), &[]);
        assert!(matches!(result, Err(Error::Fault { kind: FaultKind::Assert, .. })), "{result:?}");
    });
    let end = "void claims(unsigned int *): block: [1,0,0], thread: [3,0,0] \
        Assertion `threadIdx.x != 3 || blockIdx.x != 1` failed.\n";
    assert!(errors.contains("printing.cu:") && errors.ends_with(end), "{errors}");
}
