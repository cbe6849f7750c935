//! Printing what was parsed must not change what `ptxas` makes of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use object::{Object, ObjectSection};
use warpguard_ptx::parse;
use warpguard_testkit::{assemble, cached, ptx, root, tool};

const FEATURES: &str = "crates/compiler/ptx/tests/sources/features.cu";

/// Round-trips `text`, which must hold each of `landmarks`, or the test has lost its point.
#[track_caller]
fn check(text: &str, landmarks: &[&str]) {
    for landmark in landmarks {
        assert!(text.contains(landmark), "the compiler no longer emits `{landmark}`");
    }
    let module = parse(text).unwrap_or_else(|error| {
        panic!("{error}\n{}", text.lines().nth(error.line as usize - 1).unwrap_or_default())
    });
    let printed = module.to_string();
    let again = parse(&printed).expect("printed PTX parses").to_string();
    assert!(printed == again, "printing is not a fixed point");

    // The tree doesn't tell `[a+0]` from `[a]`, and with debugging on, ptxas really adds the zero.
    let text = text.replace("+0]", "]");
    let [original, ours] =
        [&text, &printed].map(|text| sections(&assemble(text, &module.target[0]).unwrap()));
    assert!(original.keys().any(|name| name.starts_with(".text.")), "there is no code to compare");
    assert_eq!(Vec::from_iter(original.keys()), Vec::from_iter(ours.keys()));
    let changed = Vec::from_iter(original.keys().filter(|name| original[*name] != ours[*name]));
    assert!(changed.is_empty(), "these sections changed: {changed:?}");
}

/// An object's sections, but for the copy of the PTX text and the table of its line numbers.
fn sections(cubin: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let file = object::File::parse(cubin).unwrap();
    file.sections()
        .map(|section| (section.name().unwrap().to_owned(), section.data().unwrap().to_vec()))
        .filter(|(name, _)| !name.contains("nv_debug_ptx") && !name.contains("nv_debug_line_sass"))
        .collect()
}

fn clang(flags: &[&str]) -> String {
    let source = Path::new("crates/compiler/ptx/tests/sources/clang.cu");
    let path = cached("clang.ptx", &[source], flags, |output| {
        let mut command = Command::new(tool(&["clang++-19", "clang++"]));
        command.args(["--cuda-device-only", "--cuda-gpu-arch=sm_80", "-nocudainc", "-nocudalib"]);
        command.args(["-Xclang", "-target-feature", "-Xclang", "+ptx75", "-S"]);
        command.args(flags).arg(source).arg("-o").arg(output);
        command
    });
    std::fs::read_to_string(path).unwrap()
}

fn triton(kernel: &str) -> String {
    let source = Path::new("crates/compiler/ptx/tests/sources/triton_kernels.py");
    let path = cached("triton.ptx", &[source], &[kernel], |output| {
        let python = root().join(".toolchain/python/bin/python");
        assert!(python.exists(), "Triton is missing. Run scripts/test.sh, which installs it.");
        let mut command = Command::new(python);
        command.arg(source).arg(kernel).arg(output);
        command
    });
    std::fs::read_to_string(path).unwrap()
}

#[test]
fn the_examples() {
    for name in ["bfs", "cifar10/cifar10", "conv2d", "matmul", "maxpool", "relu", "wavelet"] {
        check(&ptx(format!("examples/{name}.cu"), &[]), &[".entry"]);
    }
}

#[test]
fn nvcc_by_default() {
    check(&ptx(FEATURES, &[]), &[".callprototype", "0xFF00(", ".managed", "tex.2d", "wmma.mma"]);
}

#[test]
fn nvcc_with_debugging() {
    check(&ptx(FEATURES, &["-G"]), &[", debug", ".debug_info"]);
}

#[test]
fn nvcc_with_line_numbers() {
    check(&ptx(FEATURES, &["-lineinfo"]), &[".file", "inlined_at"]);
}

#[test]
fn nvcc_for_hopper() {
    check(&ptx(FEATURES, &["-arch=sm_90a"]), &["sm_90a", ".reqnctapercluster", "mapa"]);
}

#[test]
fn slow_thrust_and_cub() {
    check(&ptx("tests/programs/thrust.cu", &[]), &["DeviceRadixSort", "DeviceScan", "shfl.sync"]);
}

#[test]
fn cutlass() {
    let flags = ["-arch=sm_80", "--expt-relaxed-constexpr", "-I.toolchain/cutlass/include"];
    let text = ptx("crates/compiler/ptx/tests/sources/cutlass_gemm.cu", &flags);
    check(&text, &["mma.sync", "ldmatrix", "cp.async"]);
}

#[test]
fn clang_optimised() {
    check(&clang(&["-O2"]), &["LLVM", ".callprototype"]);
}

#[test]
fn clang_with_debugging() {
    check(&clang(&["-O0", "-g"]), &["LLVM", ".debug_info"]);
}

#[test]
fn triton_softmax() {
    check(&triton("softmax"), &[".reqntid", "ex2.approx"]);
}

#[test]
fn triton_dot() {
    check(&triton("dot"), &["wgmma.mma_async"]);
}

#[test]
fn spellings_that_only_people_write() {
    let text = include_str!("sources/by_hand.ptx");
    check(text, &[]);
    check(&text.replace('\n', "\r\n"), &[]);
}

#[test]
fn unknown_instructions_and_directives_are_kept() {
    let text = include_str!("sources/unknown.ptx");
    let (_comment, code) = text.split_once('\n').unwrap();
    assert_eq!(parse(text).unwrap().to_string(), code);
}

#[test]
fn the_comparison_sees_a_changed_instruction() {
    let text = ptx("examples/relu.cu", &["-lineinfo"]);
    let [original, changed] = [text.clone(), text.replace("max.f32", "min.f32")]
        .map(|text| sections(&assemble(&text, "sm_90").unwrap()));
    assert_ne!(original, changed);
}
