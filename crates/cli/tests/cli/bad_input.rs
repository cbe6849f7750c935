//! Bad input gets the right exit code, and a message with the remedy.

use crate::support::{
    CommandOutput, TestFolder, on_both_devices, path_string, portable_program, words,
};
use std::fs;
use warpguard_testkit::program;

on_both_devices!(a_program_that_cannot_take_faults_is_refused);

fn a_program_that_cannot_take_faults_is_refused(folder: &TestFolder) {
    let habits = portable_program("tests/programs/habits.cu");
    folder
        .warpguard(&["inject", "--", &habits, "fails"])
        .assert_exit(3, &["fails without any fault", "exit status: 7", "no input file"]);
    folder.warpguard(&["run", "--", &habits, "fails"]).assert_exit(7, &["no input file"]);
    for command in [&["inject"][..], &["run"], &["doctor"], &["record", "--out", "idle.wgr"]] {
        folder
            .warpguard(&[command, &["--", &habits, "idle"]].concat())
            .assert_exit(3, &["launched no kernel"]);
    }
    let no_ptx = path_string(program(
        "examples/relu.cu",
        &["-cudart", "shared", "-arch", "compute_90", "-code", "sm_90"],
    ));
    folder.warpguard(&["inject", "--", &no_ptx]).assert_exit(3, &["no PTX", "compute_"]);
    folder.warpguard(&["run", "--strict", "--", &no_ptx]).assert_exit(3, &["no PTX"]);
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0, "nothing is left behind");
}

#[test]
fn the_static_runtime_needs_a_gpu() {
    let (folder, relu) = (TestFolder::new("cpu"), path_string(program("examples/relu.cu", &[])));
    folder.warpguard(&["inject", "--", &relu]).assert_exit(3, &["-cudart shared"]);
    folder.warpguard(&["run", "--", &relu]).assert_exit(3, &["-cudart shared"]);
    let through_a_script = ["inject", "--", "sh", "-c", "exec \"$0\"", &relu];
    CommandOutput::of(folder.command(&through_a_script).env("CUDA_VISIBLE_DEVICES", ""))
        .assert_exit(3, &["-cudart shared"]);
    let gpu = TestFolder::new("cuda");
    CommandOutput::of(gpu.command(&["inject", "--", &relu]).env("CUDA_VISIBLE_DEVICES", ""))
        .assert_exit(3, &["--device cpu"]);
}

#[test]
fn errors_in_ptx_name_their_line() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    let whole = fs::read_to_string(folder.path("known.ptx")).unwrap();
    folder.write("known.ptx", whole.replace("%word, 0xff;", "%word, 0xff"));
    folder.warpguard(&["ptx", "known.ptx"]).assert_exit(2, &["known.ptx:18:2", "expected"]);
    folder.warpguard(&["inject", workload]).assert_exit(2, &["known.ptx", "18"]);
    folder.write("known.ptx", &whole[..400]);
    folder.warpguard(&["ptx", "known.ptx"]).assert_exit(2, &["known.ptx:"]);
    folder.write("known.ptx", whole.replace("and.b32 %word", "frobnicate.b32 %word"));
    assert!(
        folder
            .warpguard(&["ptx", "known.ptx"])
            .success()
            .stdout
            .contains("frobnicate.b32 %word, %word, 255;")
    );
    folder.warpguard(&["inject", workload]).assert_exit(3, &["frobnicate", "PTX line 17"]);
}

#[test]
fn a_truncated_or_damaged_recording_is_refused() {
    let folder = TestFolder::new("cpu");
    folder
        .warpguard(&["record", "--out", "whole.wgr", "--", &portable_program("examples/relu.cu")])
        .success();
    let mut bytes = fs::read(folder.path("whole.wgr")).unwrap();
    for length in [3, 10, 100, bytes.len() / 2, bytes.len() - 17, bytes.len() - 1] {
        folder.write("cut.wgr", &bytes[..length]);
        folder
            .warpguard(&["inject", "cut.wgr"])
            .assert_exit(2, &["cut.wgr is cut short", "record the program again"]);
    }
    bytes[5000] ^= 1;
    folder.write("damaged.wgr", &bytes);
    folder.warpguard(&["run", "damaged.wgr"]).assert_exit(2, &["damaged at byte"]);
    bytes[8] = 9;
    folder.write("newer.wgr", &bytes);
    folder.warpguard(&["run", "newer.wgr"]).assert_exit(2, &["version 9", "upgrade"]);
    folder.write("notes.txt", "mine");
    folder.warpguard(&["inject", "notes.txt"]).assert_exit(2, &["not a recording"]);
    folder
        .warpguard(&["record", "--out", "notes.txt", "--", "true"])
        .assert_exit(2, &["another --out"]);
}

#[test]
fn bad_arguments_get_their_remedy() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    for (flags, part) in [
        ("--kernel nothing", "choose from low_byte"),
        ("--kernel (", "--kernel"),
        ("--launch 1..3", "launches are 0..1"),
        ("--group fp64", "another --group"),
        ("--group load --bit 32", "--bit"),
        ("--model zero --bit 3", "--bit goes with"),
        ("--model two-bits --bit 63", "62"),
        ("--isolate process", "need the program"),
        ("--check true", "add --judge program"),
        ("--max-sdc 5", "fraction"),
        ("-n 0", "--trials"),
    ] {
        folder
            .warpguard(&[&["inject", workload], &words(flags)[..]].concat())
            .assert_exit(2, &[part]);
    }
    folder.warpguard(&["inject"]).assert_exit(2, &["no target"]);
    folder.warpguard(&["inject", "missing.toml"]).assert_exit(2, &["missing.toml"]);
    folder.warpguard(&["inject", "--", "./missing"]).assert_exit(2, &["./missing"]);
    folder
        .warpguard(&["inject", &portable_program("examples/relu.cu")])
        .assert_exit(2, &["put `--` before it"]);
    folder.warpguard(&["run", "--fault", "17", workload]).assert_exit(2, &["not a fault's ID"]);
    assert!(!folder.path("warpguard-out").exists());
}
