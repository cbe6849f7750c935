//! Tensor cores: programs that use them, their sandbox, and faults in the terms of their dot products.

use crate::support::{CommandOutput, TestFolder, ampere_program, on_both_devices, words};
use warpguard_fault::{Fault, Place};
use warpguard_testkit::{assemble, cuda_libraries, root, sample};

on_both_devices!(
    the_sandbox_contains_faults_in_tensor_core_kernels,
    tensor_core_programs_run_plain_and_protected,
    a_term_fault_changes_one_result_by_the_error_of_its_product
);

const FORMATS: [&str; 3] = ["f16", "bf16", "tf32"];

fn the_sandbox_contains_faults_in_tensor_core_kernels(folder: &TestFolder) {
    std::fs::copy(root().join("crates/cli/tests/kernels/tensor.ptx"), folder.path("tensor.ptx"))
        .unwrap();
    folder.write(
        "tensor.toml",
        "ptx = 'tensor.ptx'\noutputs = ['out']\n[buffers]\nin = { dtype = 'f16', shape = 256, fill = 'uniform' }
        out = { dtype = 'f32', shape = 128 }\n[[launch]]\nkernel = 'tile'\ngrid = 1\nblock = 32\nargs = ['in', 'out']",
    );
    for (flags, stop) in [("", "hang"), ("--model zero", "crash"), ("--group address", "crash")] {
        let results = folder.inject(&format!("-n 600 {flags}"), &["tensor.toml"]);
        assert!(results.count(stop) > 0 && results.count("sdc") > 10, "{flags}");
    }
}

fn tensor_core_programs_run_plain_and_protected(folder: &TestFolder) {
    let (tiles, gemm) =
        (ampere_program("tests/programs/tiles.cu"), ampere_program("examples/gemm.cu"));
    for target in
        [&["--", &tiles][..], &["--", &gemm, "f16"], &["--", &gemm, "bf16"], &["--", &gemm, "tf32"]]
    {
        let plain = folder.run("--strict", target).0.success().stdout;
        assert!(plain.ends_with("ok\n"));
        assert_eq!(folder.run("--strict --protect dmr", target).0.success().stdout, plain);
    }
}

/// The value of a product's bits.
fn decode(format: &str, bits: u64) -> f64 {
    match format {
        "f16" => half::f16::from_bits(bits as u16).to_f64(),
        "bf16" => f32::from_bits((bits as u32) << 16).into(),
        _ => f32::from_bits((bits as u32) << 13).into(),
    }
}

/// One warp of `wmma` on small whole numbers, so that every product and sum is exact.
fn a_term_fault_changes_one_result_by_the_error_of_its_product(folder: &TestFolder) {
    let (a, b) = (|at: u32| at * 7 % 13 + 1, |at: u32| at * 5 % 11 + 1);
    for (format, sum) in [("f16", "f32"), ("f16", "f16"), ("bf16", "f32"), ("tf32", "f32")] {
        let (k, dtype, types) = match format {
            "tf32" => (8, "f32", "f32.tf32.tf32.f32".into()),
            "bf16" => (16, format, "f32.bf16.bf16.f32".into()),
            _ => (16, format, format!("{sum}.{sum}")),
        };
        let list = |name: &str, count: u32| {
            (0..count).map(|index| format!("%{name}{index}")).collect::<Vec<_>>().join(", ")
        };
        let inputs = if format == "f16" { 8 } else { 4 };
        let [x, y, z] =
            [list("a", inputs), list("b", inputs), list("c", if sum == "f16" { 4 } else { 8 })];
        let ptx = format!(
            ".version 7.0\n.target sm_80\n.address_size 64\n.entry k(.param .u64 a, .param .u64 b, .param .u64 c) {{
            .reg .b32 %a<8>, %b<8>, %c<8>; .reg .b64 %at;
            ld.param.u64 %at, [a]; wmma.load.a.sync.aligned.row.m16n16k{k}.global.{format} {{{x}}}, [%at];
            ld.param.u64 %at, [b]; wmma.load.b.sync.aligned.col.m16n16k{k}.{format} {{{y}}}, [%at];
            ld.param.u64 %at, [c]; wmma.load.c.sync.aligned.row.m16n16k{k}.{sum} {{{z}}}, [%at];
            wmma.mma.sync.aligned.row.col.m16n16k{k}.{types} {{{z}}}, {{{x}}}, {{{y}}}, {{{z}}};
            wmma.store.d.sync.aligned.row.m16n16k{k}.{sum} [%at], {{{z}}};\nret;\n}}"
        );
        folder.write("k.ptx", ptx);
        let [left, right] = [a, b].map(|element| (0..16 * k).map(element).collect::<Vec<_>>());
        folder.write(
            "k.toml",
            format!(
                "ptx = 'k.ptx'\noutputs = ['c']\n[buffers]\na = {{ dtype = '{dtype}', values = {left:?} }}
                b = {{ dtype = '{dtype}', values = {right:?} }}\nc = {{ dtype = '{sum}', shape = 256 }}
                [[launch]]\nkernel = 'k'\ngrid = 1\nblock = 32\nargs = ['a', 'b', 'c']"
            ),
        );
        let sign = if format == "tf32" { 18 } else { 15 };
        for group in ["mma", "mma-subtract"] {
            let ptx = folder
                .warpguard(&words(&format!("ptx k.ptx --pass jobs --group {group}")))
                .success()
                .stdout;
            assemble(&ptx, "sm_90").unwrap();
            let results =
                folder.inject(&format!("-n 300 --group {group} --bit {sign}"), &["k.toml"]);
            for row in &results.rows {
                let fault: Fault = row.id.parse().unwrap();
                let Place::Thread { thread, occurrence, .. } = fault.place else { panic!() };
                // Each of its two tiles is one instruction, or two for tf32.
                let (pick, step, terms) =
                    (fault.corruption.pick(), occurrence as u32, if k == 8 { 4 } else { 16 });
                let (tile, term) = (step * terms / k, step * terms % k + pick / 4 % terms);
                let (i, j) = (thread / 4 + pick / 2 % 2 * 8, 8 * tile + thread % 4 * 2 + pick % 2);
                let product = f64::from(a(i * k + term) * b(j * k + term));
                assert_eq!(
                    [row.before, row.after].map(|bits| decode(format, bits.unwrap())),
                    [product, -product],
                    "{row:?}"
                );
                let right =
                    f64::from((0..k).map(|index| a(i * k + index) * b(j * k + index)).sum::<u32>());
                assert_eq!(
                    (row.elements, row.errors),
                    (1, [Some(2.0 * product), Some(2.0 * product / right)]),
                    "{row:?}"
                );
            }
            let report = std::fs::read_to_string(results.folder.join("report.html")).unwrap();
            assert!(report.contains(&format!(
                "in {} products",
                format.replace("f16", "FP16").replace("bFP", "BF").to_uppercase()
            )));
        }
    }
}

#[test]
fn slow_term_faults_agree_on_every_path() {
    let (folder, gemm) = (TestFolder::new("cpu"), ampere_program("examples/gemm.cu"));
    for format in sample(1, FORMATS) {
        let target = ["--", &gemm, format];
        let [blocks, launches, processes] = ["auto", "launch", "process"].map(|isolation| {
            folder.inject(&format!("-n 20 --group mma --isolate {isolation}"), &target)
        });
        assert_eq!((&blocks.rows, &blocks.summary["block_trials"]), (&launches.rows, &20.into()));
        blocks.assert_same_outcomes(&processes);
    }
    let protected = folder.inject("-n 40 --group mma --protect dmr", &["--", &gemm, "f16"]);
    assert!(protected.count("sdc") == 0 && protected.count("corrected") > 20);
}

#[test]
fn ampere_rounds_differently_and_is_another_campaign() {
    let (folder, gemm) = (TestFolder::new("cpu"), ampere_program("examples/gemm.cu"));
    let target = ["--", &gemm, "f16"];
    let [hopper, ampere] =
        ["", "--tensor-cores ampere"].map(|flags| folder.run(flags, &target).0.success().stdout);
    assert_ne!(hopper, ampere);
    folder.inject("-n 2 --tensor-cores ampere", &target);
    folder
        .warpguard(&[&words("inject --out out2"), &target[..]].concat())
        .assert_exit(2, &["--tensor-cores ampere"]);
}

/// `print` must give for `tiles.cu` and each GEMM what they printed on an H100, without warpguard.
fn assert_prints_the_recorded_bits(print: impl Fn(&[&str]) -> String) {
    let (tiles, gemm) =
        (ampere_program("tests/programs/tiles.cu"), ampere_program("examples/gemm.cu"));
    let commands = [&[&*tiles][..], &[&gemm, "f16"], &[&gemm, "bf16"], &[&gemm, "tf32"]];
    assert_eq!(commands.map(print).concat(), include_str!("../kernels/tensor-h100.txt"));
}

#[test]
fn the_cpu_device_has_the_recorded_bits() {
    let folder = TestFolder::new("cpu");
    assert_prints_the_recorded_bits(|command| {
        folder.run("", &[&["--"], command].concat()).0.success().stdout
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_cpu_device_has_the_bits_of_an_h100() {
    assert_prints_the_recorded_bits(|command| {
        let mut native = std::process::Command::new(command[0]);
        CommandOutput::of(native.args(&command[1..]).env("LD_LIBRARY_PATH", library_path()))
            .success()
            .stdout
    });
    let (cpu, gpu, gemm) =
        (TestFolder::new("cpu"), TestFolder::new("cuda"), ampere_program("examples/gemm.cu"));
    for (format, group) in
        FORMATS.into_iter().flat_map(|format| [(format, "mma"), (format, "mma-subtract")])
    {
        let [first, second] = [&cpu, &gpu].map(|folder| {
            folder.inject(&format!("-n 500 --group {group}"), &["--", &gemm, format])
        });
        assert_eq!(first.rows, second.rows);
    }
}

fn library_path() -> String {
    format!(
        "{}:{}",
        cuda_libraries().display(),
        std::env::var("LD_LIBRARY_PATH").unwrap_or_default()
    )
}
