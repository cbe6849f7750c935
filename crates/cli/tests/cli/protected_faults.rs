//! Faults in protected programs: in the replicas, in the code that is added to them, and in the voter.

use crate::protection::FEATURES;
use crate::support::{
    Results, TestFolder, every_protection, in_parallel, on_both_devices, portable_program, words,
};
use warpguard_testkit::{sample, scaled};

on_both_devices!(
    no_fault_in_a_replica_is_silent,
    no_scheme_lets_a_fault_through,
    no_thread_strays_into_another_mirror,
    replay_agrees_with_the_protected_program,
    a_fault_is_corrected_or_exits_86,
    unprotected_kernels_still_corrupt,
    a_replica_that_always_hangs_is_reported
);

/// Counts the trials that weren't in the voter and had this outcome.
fn in_replicas(results: &Results, outcome: &str) -> u64 {
    results.count(outcome) - results.summary["voter"]["outcomes"][outcome].as_u64().unwrap()
}

/// Asserts that no fault corrupted a result silently, and that some were corrected.
#[track_caller]
fn assert_protection_holds(results: &Results, flags: &str) {
    let mut wrong =
        results.rows.iter().filter(|row| ["sdc", "unresolved"].contains(&&*row.outcome));
    assert_eq!(wrong.next(), None, "{flags}");
    assert!(in_replicas(results, "corrected") > 0, "{flags}");
    if flags.contains("--guard") {
        assert_eq!([results.count("crash"), results.count("hang")], [0; 2], "{flags}");
        // Copies in one block can spoil each other, and `tmr` has no retry.
        let share_a_block = flags.contains("tmr --scheme rmt-thread");
        assert!(share_a_block || results.count("detected") == 0, "{flags}");
    }
}

fn no_fault_in_a_replica_is_silent(folder: &TestFolder) {
    for (name, size) in sample(
        2,
        [
            ("conv2d", "20"),
            ("matmul", "17"),
            ("relu", "300"),
            ("wavelet", "300"),
            ("maxpool", "36"),
        ],
    ) {
        let target = ["--", &portable_program(&format!("examples/{name}.cu")), size];
        assert!(folder.inject("-n 200", &target).count("sdc") > 10);
        let trials = if folder.device == "cpu" { scaled(2000, 10_000) } else { 500 };
        for flags in &["dmr", "tmr"].map(|redundancy| format!("-n {trials} --protect {redundancy}"))
        {
            let results = folder.inject(flags, &target);
            assert_protection_holds(&results, flags);
            assert_eq!(results.count("not_activated"), 0);
            assert!(results.summary["voter"]["trials"].as_u64() > Some(0));
            println!(
                "{name} {flags}: {}, voter {}",
                results.summary["outcomes"], results.summary["voter"]
            );
        }
    }
}

#[test]
fn the_tolerance_of_a_float_sum_excuses_no_error_of_an_earlier_launch() {
    // The first launch writes small integers, which as floats are all within the tolerance.
    let target = ["--", &portable_program("tests/programs/habits.cu"), "one_buffer"];
    for redundancy in ["dmr", "tmr"] {
        let flags = format!("-n 300 --launch 0 --protect {redundancy} --atol 1e-3");
        assert_protection_holds(&TestFolder::new("cpu").inject(&flags, &target), &flags);
    }
    // Nor does it excuse a small error in floats: of the launch before the first sum, or in memory
    // between the two sums.
    for faults in ["-n 20 --launch 1 --group fp32 --bit 0", "-n 200 --launch 3 --group memory"] {
        let flags = format!("{faults} --protect dmr --atol 1e-3");
        let results = TestFolder::new("cpu").inject(&flags, &target);
        assert_protection_holds(&results, &flags);
        assert_eq!(results.count("tolerable"), 0, "{flags}");
    }
}

fn no_scheme_lets_a_fault_through(folder: &TestFolder) {
    let program = portable_program("tests/programs/replicated.cu");
    let features = FEATURES.replace("shared", "");
    let target = [&["--", &program], &words(&features)[..]].concat();
    let kinds = [
        "--guard",
        "--group address --guard",
        "--model random --sphere outputs",
        "--group pred --vote host",
        "--model zero --guard --sphere outputs",
    ];
    in_parallel(sample(7, every_protection().zip(kinds.iter().cycle())), |(flags, kind)| {
        let flags = format!("-n {} {flags} {kind}", if folder.device == "cpu" { 200 } else { 60 });
        assert_protection_holds(&folder.inject(&flags, &target), &flags);
    });
    for flags in ["-n 300 --protect dmr --group memory", "-n 300 --protect tmr --group memory"] {
        assert_protection_holds(&folder.inject(flags, &["--", &program, "in_place"]), flags);
    }
}

fn no_thread_strays_into_another_mirror(folder: &TestFolder) {
    let target = ["--", &portable_program("tests/programs/replicated.cu"), "involution"];
    let trials = if folder.device == "cpu" { 1000 } else { 100 };
    for scheme in
        sample(2, ["half", "srrs", "reshape", "rmt-block-x --guard", "rmt-thread-x --guard"])
    {
        for faults in ["--model bit", "--model zero", "--group pred"] {
            let flags = format!("-n {trials} --protect tmr --scheme {scheme} {faults}");
            assert_protection_holds(&folder.inject(&flags, &target), &flags);
        }
    }
}

fn replay_agrees_with_the_protected_program(folder: &TestFolder) {
    let target = ["--", &portable_program("examples/wavelet.cu"), "300"];
    let trials = folder.process_trials(120);
    for flags in sample(
        1,
        [
            "--protect dmr",
            "--protect tmr --scheme rmt-block-x --guard",
            "--protect dmr --retries 0",
        ],
    ) {
        let flags = format!("-n {trials} {flags}");
        let real = folder.inject(&format!("{flags} --isolate process"), &target);
        folder.inject(&flags, &target).assert_same_outcomes(&real);
    }
}

fn a_fault_is_corrected_or_exits_86(folder: &TestFolder) {
    let target = ["--", &portable_program("examples/wavelet.cu"), "300"];
    let expected = folder.run("", &target).0.success().stdout;
    let rerun_fault = |flags: &str, outcome: &str| {
        let results = folder.inject(&format!("-n 60 {flags}"), &target);
        let row = results.rows.iter().find(|row| row.outcome == outcome).unwrap();
        let (output, summary) = folder.run(&format!("{flags} --fault {}", row.id), &target);
        assert_eq!(
            [&summary["fault"]["outcome"], &summary["detected"]],
            [&outcome.into(), &serde_json::json!(1)]
        );
        output
    };
    for flags in ["--protect dmr", "--protect tmr --vote host"] {
        assert_eq!(rerun_fault(flags, "corrected").success().stdout, expected);
    }
    let output = rerun_fault("--protect dmr --retries 0", "detected");
    output.assert_exit(86, &["of the 1200-byte buffer at 0x", "launches 0 to 2, of `wavelet`"]);
    assert_eq!(output.stdout, "");
}

fn unprotected_kernels_still_corrupt(folder: &TestFolder) {
    let kernel = |name, protect| format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\n");
    folder.write("plan.toml", kernel("advance", "dmr") + &kernel("twice", "none"));
    let target = ["--", &portable_program("tests/programs/replicated.cu"), "in_place"];
    let results = folder.inject("-n 1000 --plan plan.toml", &target);
    let silent = |launch| {
        results.rows.iter().filter(|row| row.launch % 2 == launch && row.outcome == "sdc").count()
    };
    assert!(silent(0) == 0 && silent(1) > 0, "{} and {}", silent(0), silent(1));
}

fn a_replica_that_always_hangs_is_reported(folder: &TestFolder) {
    let endless = folder.known_workload(&["endless"], "2");
    let (output, _) = folder.run("--protect dmr --guard --max-steps 100000", &[endless]);
    output.assert_exit(86, &["replica 0 was stopped", "`endless`", "run 3 times", "--max-steps"]);
    let (output, _) =
        folder.run("--protect tmr --guard", &[folder.known_workload(&["low_byte", "wild"], "1")]);
    output.assert_exit(86, &["replica 2 was stopped", "launch 1 of `wild`", "PTX line"]);
}
