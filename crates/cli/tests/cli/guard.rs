//! The sandbox: no injected fault may crash or hang a device.
//!
//! The CPU device checks every address and finds every deadlock. Either would end a campaign with an
//! error, so a campaign that succeeds shows that the sandbox held.

use crate::support::{TestFolder, on_both_devices, path_string, portable_program};
use std::collections::BTreeSet;
use warpguard_testkit::program;

on_both_devices!(
    endless_waits_are_stopped,
    pointers_and_calls_are_checked,
    debug_builds_are_sandboxed_too,
    blocks_do_not_wait_for_a_crashed_one,
    slow_thrust_takes_faults,
    a_workload_that_is_wrong_by_itself_is_contained
);

/// Runs campaigns of many kinds, and returns the reasons for which trials were stopped.
fn stop_reasons(folder: &TestFolder, target: &[&str], trials: u32) -> BTreeSet<String> {
    let kinds = [
        "--model bit",
        "--model random",
        "--model zero",
        "--group pred",
        "--group address",
        "--group memory",
    ];
    let campaigns = kinds.map(|kind| folder.inject(&format!("-n {trials} {kind}"), target));
    campaigns.into_iter().flat_map(|results| results.rows).filter_map(|row| row.reason).collect()
}

#[track_caller]
fn assert_has_reasons(reasons: &BTreeSet<String>, wanted: &[&str]) {
    wanted.iter().for_each(|part| {
        assert!(reasons.iter().any(|reason| reason.contains(part)), "no `{part}` in {reasons:?}")
    });
}

fn endless_waits_are_stopped(folder: &TestFolder) {
    let reasons =
        stop_reasons(folder, &["--", &portable_program("tests/programs/hazards.cu"), "waits"], 400);
    assert_has_reasons(&reasons, &["wait for each other", "warp mask", "address"]);
}

fn pointers_and_calls_are_checked(folder: &TestFolder) {
    let reasons = stop_reasons(
        folder,
        &["--", &portable_program("tests/programs/hazards.cu"), "pointers"],
        1500,
    );
    assert_has_reasons(&reasons, &["stack overflow", "call target", "assertion", "address"]);
}

fn debug_builds_are_sandboxed_too(folder: &TestFolder) {
    let debug = path_string(program("tests/programs/hazards.cu", &["-cudart", "shared", "-G"]));
    assert_has_reasons(&stop_reasons(folder, &["--", &debug, "pointers"], 200), &["address"]);
    assert_has_reasons(&stop_reasons(folder, &["--", &debug, "waits"], 60), &["address"]);
}

fn blocks_do_not_wait_for_a_crashed_one(folder: &TestFolder) {
    assert_has_reasons(
        &stop_reasons(
            folder,
            &["--", &portable_program("tests/programs/hazards.cu"), "blocks"],
            60,
        ),
        &["runs too long", "address"],
    );
}

fn slow_thrust_takes_faults(folder: &TestFolder) {
    let results =
        folder.inject("-n 150", &["--", &portable_program("tests/programs/thrust.cu"), "6000"]);
    assert_eq!(results.summary["covered"], 1.0);
    assert!(results.count("sdc") > 0 && results.count("masked") > 0 && results.count("crash") > 0);
    let kernels = results.summary["kernels"].as_array().unwrap();
    assert!(kernels.iter().any(|kernel| kernel["depends_on_scheduling"].is_string()));
}

fn a_workload_that_is_wrong_by_itself_is_contained(folder: &TestFolder) {
    let endless = folder.known_workload(&["endless"], "1");
    folder
        .warpguard(&["run", "--max-steps", "100000", endless])
        .assert_exit(3, &["`endless`", "PTX line", "--max-steps"]);
    folder
        .warpguard(&["inject", folder.known_workload(&["low_byte", "wild"], "1")])
        .assert_exit(3, &["launch 1 of `wild`", "address", "PTX line"]);
}
