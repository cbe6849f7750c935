//! How the device judge and the program judge decide that a result is wrong. Most tests run a mode
//! of `tests/programs/habits.cu`.

use crate::support::{
    CommandOutput, Results, TestFolder, on_both_devices, portable_program, words,
};
use std::fs;

on_both_devices!(
    only_what_was_stored_as_a_float_is_compared_as_one,
    results_that_vary_get_a_tolerance,
    a_tolerable_read_is_followed_into_the_program,
    a_program_that_reads_nothing_is_judged_by_its_buffers,
    the_outcome_of_a_kernel_crash_depends_on_how_the_program_handles_it
);

fn habits() -> String {
    portable_program("tests/programs/habits.cu")
}

fn only_what_was_stored_as_a_float_is_compared_as_one(folder: &TestFolder) {
    let target = ["--", &habits(), "records"];
    // As floats, the IDs are NaN or tiny. Only the values, all 3, are floats.
    for (flags, float) in [("", "sdc"), ("--atol 1e-3", "tolerable")] {
        for row in folder.inject(&format!("-n 200 --group memory --bit 3 {flags}"), &target).rows {
            let is_float = row.before == Some(3f32.to_bits().into());
            assert_eq!(row.outcome, if is_float { float } else { "sdc" }, "{row:?}");
        }
    }
    folder.inject("-n 50 --group fp32 --bit 0 --rtol 1e-6", &target).assert_rate("tolerable", 1.0);
}

fn results_that_vary_get_a_tolerance(folder: &TestFolder) {
    let refused = folder.warpguard(&["inject", "--", &habits(), "atomics"]);
    refused.assert_exit(3, &["results vary without any fault", "`sum`", "atomically", "--rtol"]);
    let tolerance = &refused.stderr[refused.stderr.rfind("--rtol").unwrap()..];
    let results =
        folder.inject(&format!("-n 300 --group load {tolerance}"), &["--", &habits(), "atomics"]);
    assert!(results.summary["kernels"][0]["depends_on_scheduling"].is_string());
    assert!((1..150).contains(&results.count("sdc")));
}

fn a_tolerable_read_is_followed_into_the_program(folder: &TestFolder) {
    // An error of one unit in the last place is within the tolerance until the host scales it up.
    let flags = "-n 6 --group fp32 --bit 0 --launch 0";
    let target = ["--", &habits(), "feedback"];
    let grows = folder.inject(&format!("{flags} --atol 2e-7"), &target);
    assert_eq!((grows.count("sdc"), &grows.summary["process_trials"]), (6, &6.into()));
    assert_eq!(folder.inject(&format!("{flags} --atol 1e-4"), &target).count("tolerable"), 6);

    let recorded = folder.inject(
        &format!("{flags} --atol 2e-7"),
        &[grows.folder.join("recording.wgr").to_str().unwrap()],
    );
    assert_eq!(
        (recorded.count("unresolved"), &recorded.summary["sdc_rate"]["estimate"]),
        (6, &1.0.into())
    );
}

#[test]
fn a_program_that_launches_after_reading_may_react_to_its_last_read() {
    let (folder, target) = (TestFolder::new("cpu"), ["--", &habits(), "converges"]);
    let results = folder.inject("-n 4 --group fp32 --bit 0 --launch 1 --atol 1e-4", &target);
    assert_eq!(results.count("unresolved"), 4);
}

#[test]
fn halves_that_pass_through_a_float4_are_not_compared_as_floats() {
    let program = portable_program("tests/programs/halves.cu");
    for mode in ["stored", "copied"] {
        let flags = "-n 40 --group fp16 --bit 15 --rtol 1e-2";
        TestFolder::new("cpu").inject(flags, &["--", &program, mode]).assert_rate("sdc", 1.0);
    }
}

#[test]
fn other_output_is_not_tolerable_once_the_program_has_left_its_recorded_calls() {
    let flags = "-n 3 --group fp32 --bit 0 --launch 0 --atol 1e-4 --judge program";
    for habit in ["tries_again", "gives_up", "quits"] {
        let results = TestFolder::new("cpu").inject(flags, &["--", &habits(), habit]);
        assert_eq!(results.count("sdc"), 3, "{habit}");
    }
    let results = TestFolder::new("cpu")
        .inject(&flags.replace("program", "device"), &["--", &habits(), "quits"]);
    assert_eq!(results.count("unresolved"), 3);
}

fn a_program_that_reads_nothing_is_judged_by_its_buffers(folder: &TestFolder) {
    folder.inject("-n 50 --group fp32", &["--", &habits(), "silent"]).assert_rate("sdc", 1.0);
}

/// The program prints only the results of its first two blocks, so faults there are silent
/// corruptions. Faults in the other blocks must have the outcome `otherwise`.
fn assert_only_the_first_half_matters(results: &Results, otherwise: &str) {
    assert!(
        results
            .rows
            .iter()
            .all(|row| row.outcome == if row.block < Some(2) { "sdc" } else { otherwise }),
        "{:?}",
        results.rows
    );
    results.assert_rate("sdc", 0.5);
}

#[test]
fn the_program_judge_sees_only_the_output() {
    let folder = TestFolder::new("cpu");
    let target = ["--", &habits(), "plain"];
    assert_only_the_first_half_matters(
        &folder.inject("-n 60 --group fp32 --judge program", &target),
        "masked",
    );
    let replayed = folder.inject("-n 120 --judge program", &target);
    replayed
        .assert_same_outcomes(&folder.inject("-n 120 --judge program --isolate process", &target));
    assert!(replayed.summary["process_trials"].as_u64() < Some(120));
}

#[test]
fn a_program_that_notices_has_detected_the_fault() {
    let results = TestFolder::new("cpu").inject(
        "-n 20 --group fp32 --bit 30 --judge program",
        &["--", &portable_program("examples/relu.cu")],
    );
    assert_eq!(results.count("detected"), 20);
}

fn the_outcome_of_a_kernel_crash_depends_on_how_the_program_handles_it(folder: &TestFolder) {
    let program = portable_program("tests/programs/errors.cu");
    // This bit sends a pointer or an index out of bounds. The second launch mends a wrong value.
    let flags = "-n 2 --group load --bit 30 --launch 0";
    let by_device = folder.inject(flags, &["--", &program, "ignores"]);
    assert!(by_device.count("crash") > 0);
    for (mode, outcome) in [
        ("ignores", "sdc"),
        ("launch", "sdc"),
        ("exits", "detected"),
        ("aborts", "crash"),
        ("repairs", "masked"),
    ] {
        let results = folder.inject(&format!("{flags} --judge program"), &["--", &program, mode]);
        for (row, plain) in results.rows.iter().zip(&by_device.rows) {
            let expected = if plain.outcome == "crash" { outcome } else { "masked" };
            assert_eq!((&*row.outcome, &row.reason), (expected, &plain.reason), "{mode}");
        }
    }
}

#[test]
fn trials_have_private_folders() {
    let folder = TestFolder::new("cpu");
    folder.write("../input.txt", "3");
    fs::create_dir(folder.path("results")).unwrap();
    let target = ["--", &habits(), "files"];
    folder.warpguard(&[&["run"], &target[..]].concat()).success();
    let correct = fs::read(folder.path("results/output.txt")).unwrap();

    let judge = "-n 60 --group fp32 --judge program";
    let inject = |flags: &str| {
        folder.warpguard(&[&["inject"], &words(judge)[..], &words(flags), &target].concat())
    };
    inject("--file results/*.txt")
        .assert_exit(3, &["standard output varies", "--ignore-lines", "took"]);
    inject("--file output.txt").assert_exit(2, &["output.txt matches no file"]);
    inject("--check cat<nowhere").assert_exit(3, &["--check fails without any fault", "nowhere"]);
    assert_only_the_first_half_matters(
        &folder.inject(&format!("{judge} --ignore-lines ^took"), &target),
        "masked",
    );
    assert!(
        folder.inject(&format!("{judge} --ignore-lines ."), &target).summary["notes"]
            .to_string()
            .contains("only its exit code")
    );
    inject("--check ./missing").assert_exit(2, &["can't run"]);
    assert_only_the_first_half_matters(
        &folder.inject(&format!("{judge} --file results/*.txt --ignore-lines ^took"), &target),
        "masked",
    );

    folder.write("right.txt", &correct);
    let check =
        ["--check", "grep -q took && cmp right.txt results/output.txt && echo spoilt >right.txt"];
    assert_only_the_first_half_matters(
        &folder.inject(judge, &[&check[..], &target].concat()),
        "tolerable",
    );
    assert!(
        ["results/output.txt", "right.txt"]
            .iter()
            .all(|name| fs::read(folder.path(name)).unwrap() == correct)
    );
}

#[test]
fn every_run_gets_the_same_standard_input() {
    let folder = TestFolder::new("cpu");
    folder.write("input.txt", "5\n");
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, b"5\n").unwrap();
    for input in [
        std::process::Stdio::from(fs::File::open(folder.path("input.txt")).unwrap()),
        reader.into(),
    ] {
        let mut command = folder.command(&[
            "inject",
            "--json",
            "-n",
            "5",
            "--group",
            "fp32",
            "--isolate",
            "process",
            "--",
            &habits(),
            "stdin",
        ]);
        assert_eq!(CommandOutput::of(command.stdin(input)).success().json()["outcomes"]["sdc"], 5);
        fs::remove_dir_all(folder.path("warpguard-out")).unwrap();
    }
}

#[test]
fn a_program_with_no_fixed_seed_replays_but_cannot_be_rerun() {
    let folder = TestFolder::new("cpu");
    folder.inject("-n 20 --group fp32", &["--", &habits(), "unseeded"]).assert_rate("sdc", 1.0);
    folder
        .warpguard(&["inject", "--isolate", "process", "--", &habits(), "unseeded"])
        .assert_exit(3, &["does not repeat itself", "seed"]);
}
