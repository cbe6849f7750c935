//! Kernels that use `wgmma`. The tests on a GPU need a Hopper.

use crate::black_boxes::assert_protected;
use crate::support::{CommandOutput, TestFolder, on_both_devices, path_string, words};
use std::path::Path;
use std::process::Command;
use warpguard_testkit::{assemble, cached, program, root, tool};

on_both_devices!(
    tritons_products_are_right,
    accumulators_take_faults,
    they_are_protected_as_black_boxes,
    unsupported_faults_are_refused_with_the_reason
);

/// Builds a Triton kernel with these flags, and returns the target that runs it, from `--` on.
fn triton(flags: &str) -> Vec<String> {
    let (source, flags) = (Path::new("tests/programs/warpgroup.py"), words(flags));
    let ptx = cached("warpgroup.ptx", &[source], &flags, |output| {
        let mut command = Command::new(root().join(".toolchain/python/bin/python"));
        command.arg(source).args(&flags).arg(output);
        command
    });
    assert!(std::fs::read_to_string(&ptx).unwrap().contains("wgmma.mma_async"), "{flags:?}");
    let host = program("tests/programs/warpgroup.c", &["-cudart", "none", "-ldl"]);
    vec!["--".into(), path_string(host), path_string(ptx), flags[0].into(), flags[1].into()]
}

fn borrowed(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

fn cutlass() -> String {
    let flags =
        "-std=c++17 -DNDEBUG -w --expt-relaxed-constexpr -I.toolchain/cutlass/include -arch=sm_90a";
    path_string(program("tests/programs/cutlass_hopper.cu", &words(flags)))
}

/// Together, these kernels have each type and swizzle, transposed operands, and an operand in registers.
fn tritons_products_are_right(folder: &TestFolder) {
    for flags in
        ["fp16 plain 64", "bf16 turned 32", "fp16 turned 16", "fp32 plain 32", "bf16 twice 16"]
    {
        let target = triton(flags);
        folder.run("", &borrowed(&target)).0.success();
        let hooked =
            folder.warpguard(&["ptx", &target[2], "--pass", "inject", "--group", "accumulator"]);
        assemble(&hooked.success().stdout, "sm_90a").unwrap();
    }
}

fn accumulators_take_faults(folder: &TestFolder) {
    let target = triton("fp16 plain 32");
    let results = folder.inject("--group accumulator --bit 30 -n 150 --strict", &borrowed(&target));
    // Two launches of two blocks, whose threads each take part in four products.
    assert_eq!(
        (&results.summary["sites"], &results.summary["covered"]),
        (&(2 * 2 * 128 * 4).into(), &1.0.into())
    );
    for row in &results.rows {
        assert!(
            row.instruction.as_ref().unwrap().starts_with("wgmma.mma_async")
                && row.flipped() == 1 << 30,
            "{row:?}"
        );
        // A partial sum is a small whole number. This bit changes it, and with it one result, or the two that it feeds.
        let before = f32::from_bits(row.before.unwrap() as u32);
        assert!(before.fract() == 0.0 && before.abs() < 20.0 && row.outcome == "sdc", "{row:?}");
        assert!(row.elements >= 1 && (row.launch == 0 || row.elements <= 2), "{row:?}");
    }
    assert!([0, 1].iter().all(|launch| results.rows.iter().any(|row| row.launch == *launch)));
    let (_, summary) = folder.run(&format!("--fault {}", results.rows[0].id), &borrowed(&target));
    assert_eq!(summary["fault"]["outcome"], "sdc");
    let recording = path_string(results.folder.join("recording.wgr"));
    folder
        .inject("--group accumulator --bit 30 -n 150", &[&recording])
        .assert_same_outcomes(&results);
    folder.warpguard(&[words("record --out own.wgr"), borrowed(&target)].concat()).success();
    assert!(folder.inject("--group accumulator --bit 0 -n 50", &["own.wgr"]).count("masked") > 25);
}

fn they_are_protected_as_black_boxes(folder: &TestFolder) {
    let (output, summary) =
        folder.run("--protect dmr --plant 1", &borrowed(&triton("fp16 plain 32")));
    output.success();
    assert_protected(&summary, 1);
}

fn unsupported_faults_are_refused_with_the_reason(folder: &TestFolder) {
    let run_triton =
        |flags: &str, kernel| folder.warpguard(&[words(flags), borrowed(&triton(kernel))].concat());
    run_triton("inject --group mma", "fp16 plain 32")
        .assert_exit(3, &["term faults don't reach it", "--group accumulator"]);
    run_triton("inject --group accumulator --judge program", "fp16 plain 32")
        .assert_exit(2, &["only in replays"]);
    run_triton("inject --group accumulator", "fp16 steered 32")
        .assert_exit(3, &["decides a branch or an address", "PTX line"]);
}

#[test]
fn slow_ptxas_takes_the_hooks_in_cutlass() {
    let folder = TestFolder::new("cpu");
    let dump = CommandOutput::of(Command::new(tool(&["cuobjdump"])).arg("-ptx").arg(cutlass()))
        .success()
        .stdout;
    folder.write("k.ptx", &dump[dump.rfind(".version").unwrap()..]);
    let hooked =
        folder.warpguard(&words("ptx k.ptx --pass inject --group accumulator")).success().stdout;
    assert!(
        ["cp.async.bulk.tensor", "setmaxnreg", "%fault_count"]
            .iter()
            .all(|part| hooked.contains(part))
    );
    assemble(
        &hooked.replace(".minnctapersm", ".reqnctapercluster 2, 1, 1\n.minnctapersm"),
        "sm_90a",
    )
    .unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn cutlass_takes_faults_in_its_accumulators() {
    let results = TestFolder::new("cuda")
        .inject("--group accumulator --bit 30 -n 200 --strict", &["--", &cutlass()]);
    // Four tiles of two warpgroups, with 16 products each.
    assert_eq!((results.count("sdc"), &results.summary["sites"]), (200, &(4 * 256 * 16).into()));
}

#[test]
#[ignore = "needs a GPU"]
fn cutlass_with_bulk_copies_is_protected_as_a_black_box() {
    let (output, summary) = TestFolder::new("cuda").run("--protect tmr", &["--", &cutlass()]);
    output.success();
    assert_protected(&summary, 0);
}
