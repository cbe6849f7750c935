//! What counts as wrong; see `habits.cu`.

use crate::support::{Answer, Desk, Results, on_both_devices, portable, words};
use std::fs;

on_both_devices!(
    only_what_was_stored_as_a_float_is_compared_as_one,
    results_that_vary_get_a_tolerance,
    a_tolerable_read_is_followed_into_the_program,
    a_program_that_reads_nothing_is_judged_by_its_buffers,
    a_crash_is_the_programs_to_handle
);

fn habits() -> String {
    portable("tests/programs/habits.cu")
}

fn only_what_was_stored_as_a_float_is_compared_as_one(desk: &Desk) {
    let target = ["--", &habits(), "records"];
    // As floats, the IDs are NaN or tiny. Only the values, all 3, are floats.
    for (flags, float) in [("", "sdc"), ("--atol 1e-3", "tolerable")] {
        for row in desk.inject(&format!("-n 200 --group memory --bit 3 {flags}"), &target).rows {
            let is_float = row.before == Some(3f32.to_bits().into());
            assert_eq!(row.outcome, if is_float { float } else { "sdc" }, "{row:?}");
        }
    }
    desk.inject("-n 50 --group fp32 --bit 0 --rtol 1e-6", &target).has_rate("tolerable", 1.0);
}

fn results_that_vary_get_a_tolerance(desk: &Desk) {
    let refused = desk.ask(&["inject", "--", &habits(), "atomics"]);
    refused.fails(3, &["results vary without any fault", "`sum`", "atomically", "--rtol"]);
    let tolerance = &refused.stderr[refused.stderr.rfind("--rtol").unwrap()..];
    let results =
        desk.inject(&format!("-n 300 --group load {tolerance}"), &["--", &habits(), "atomics"]);
    assert!(results.summary["kernels"][0]["depends_on_scheduling"].is_string());
    assert!((1..150).contains(&results.count("sdc")));
}

fn a_tolerable_read_is_followed_into_the_program(desk: &Desk) {
    // An error of one unit in the last place is within the tolerance until the host scales it up.
    let flags = "-n 6 --group fp32 --bit 0 --launch 0";
    let target = ["--", &habits(), "feedback"];
    let grows = desk.inject(&format!("{flags} --atol 2e-7"), &target);
    assert_eq!((grows.count("sdc"), &grows.summary["process_trials"]), (6, &6.into()));
    assert_eq!(desk.inject(&format!("{flags} --atol 1e-4"), &target).count("tolerable"), 6);

    let recorded = desk.inject(
        &format!("{flags} --atol 2e-7"),
        &[grows.folder.join("recording.wgr").to_str().unwrap()],
    );
    assert_eq!(
        (recorded.count("unresolved"), &recorded.summary["sdc_rate"]["estimate"]),
        (6, &1.0.into())
    );
}

fn a_program_that_reads_nothing_is_judged_by_its_buffers(desk: &Desk) {
    desk.inject("-n 50 --group fp32", &["--", &habits(), "silent"]).has_rate("sdc", 1.0);
}

/// The program puts out the results of its first two blocks.
fn only_the_first_half_matters(results: &Results, otherwise: &str) {
    assert!(
        results
            .rows
            .iter()
            .all(|row| row.outcome == if row.block < Some(2) { "sdc" } else { otherwise }),
        "{:?}",
        results.rows
    );
    results.has_rate("sdc", 0.5);
}

#[test]
fn the_program_judge_sees_only_what_is_put_out() {
    let desk = Desk::new("cpu");
    let target = ["--", &habits(), "plain"];
    only_the_first_half_matters(
        &desk.inject("-n 60 --group fp32 --judge program", &target),
        "masked",
    );
    let replayed = desk.inject("-n 120 --judge program", &target);
    replayed.agrees_with(&desk.inject("-n 120 --judge program --isolate process", &target));
    assert!(replayed.summary["process_trials"].as_u64() < Some(120));
}

#[test]
fn a_program_that_notices_has_detected_the_fault() {
    let results = Desk::new("cpu").inject(
        "-n 20 --group fp32 --bit 30 --judge program",
        &["--", &portable("examples/relu.cu")],
    );
    assert_eq!(results.count("detected"), 20);
}

fn a_crash_is_the_programs_to_handle(desk: &Desk) {
    let program = portable("tests/programs/errors.cu");
    // This bit sends a pointer or an index out of bounds. The second launch mends a wrong value.
    let flags = "-n 2 --group load --bit 30 --launch 0";
    let by_device = desk.inject(flags, &["--", &program, "ignores"]);
    assert!(by_device.count("crash") > 0);
    for (habit, outcome) in [
        ("ignores", "sdc"),
        ("launch", "sdc"),
        ("exits", "detected"),
        ("aborts", "crash"),
        ("repairs", "masked"),
    ] {
        let results = desk.inject(&format!("{flags} --judge program"), &["--", &program, habit]);
        for (row, plain) in results.rows.iter().zip(&by_device.rows) {
            let expected = if plain.outcome == "crash" { outcome } else { "masked" };
            assert_eq!((&*row.outcome, &row.reason), (expected, &plain.reason), "{habit}");
        }
    }
}

#[test]
fn trials_have_private_folders() {
    let desk = Desk::new("cpu");
    desk.write("../input.txt", "3");
    fs::create_dir(desk.path("results")).unwrap();
    let target = ["--", &habits(), "files"];
    desk.ask(&[&["run"], &target[..]].concat()).success();
    let right = fs::read(desk.path("results/output.txt")).unwrap();

    let judge = "-n 60 --group fp32 --judge program";
    let ask =
        |flags: &str| desk.ask(&[&["inject"], &words(judge)[..], &words(flags), &target].concat());
    ask("--file results/*.txt").fails(3, &["standard output varies", "--ignore-lines", "took"]);
    ask("--file output.txt").fails(2, &["output.txt matches no file"]);
    ask("--check cat<nowhere").fails(3, &["--check fails without any fault", "nowhere"]);
    only_the_first_half_matters(
        &desk.inject(&format!("{judge} --ignore-lines ^took"), &target),
        "masked",
    );
    assert!(
        desk.inject(&format!("{judge} --ignore-lines ."), &target).summary["notes"]
            .to_string()
            .contains("only its exit code")
    );
    ask("--check ./missing").fails(2, &["can't run"]);
    only_the_first_half_matters(
        &desk.inject(&format!("{judge} --file results/*.txt --ignore-lines ^took"), &target),
        "masked",
    );

    desk.write("right.txt", &right);
    let check =
        ["--check", "grep -q took && cmp right.txt results/output.txt && echo spoilt >right.txt"];
    only_the_first_half_matters(&desk.inject(judge, &[&check[..], &target].concat()), "tolerable");
    assert!(
        ["results/output.txt", "right.txt"]
            .iter()
            .all(|name| fs::read(desk.path(name)).unwrap() == right)
    );
}

#[test]
fn every_run_gets_the_same_standard_input() {
    let desk = Desk::new("cpu");
    desk.write("input.txt", "5\n");
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, b"5\n").unwrap();
    for input in
        [std::process::Stdio::from(fs::File::open(desk.path("input.txt")).unwrap()), reader.into()]
    {
        let mut command = desk.command(&[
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
        assert_eq!(Answer::of(command.stdin(input)).success().json()["outcomes"]["sdc"], 5);
        fs::remove_dir_all(desk.path("warpguard-out")).unwrap();
    }
}

#[test]
fn a_program_with_no_fixed_seed_replays_but_cannot_be_rerun() {
    let desk = Desk::new("cpu");
    desk.inject("-n 20 --group fp32", &["--", &habits(), "unseeded"]).has_rate("sdc", 1.0);
    desk.ask(&["inject", "--isolate", "process", "--", &habits(), "unseeded"])
        .fails(3, &["does not repeat itself", "seed"]);
}
