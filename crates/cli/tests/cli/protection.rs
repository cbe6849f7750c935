//! `run --protect` without a fault. The programs check themselves against the host.

use crate::support::{
    CommandOutput, TestFolder, every_protection, in_parallel, on_both_devices, path_string,
    portable_program, words,
};
use serde_json::{Value, json};
use std::collections::HashMap;
use warpguard_testkit::program;

on_both_devices!(
    the_examples_are_unchanged,
    every_scheme_is_right_for_every_feature,
    shared_inputs_and_votes_on_the_host_are_right_too,
    sandboxed_and_debug_builds_are_right_too,
    a_refusal_names_a_scheme_that_works,
    half_and_srrs_keep_copies_apart + scattered,
    auto_chooses_the_scheme_by_the_class_of_the_kernel,
    only_chosen_kernels_are_protected,
    a_kernel_that_varies_is_never_left_out_silently,
    slow_thrust_and_other_kinds_of_program_are_protected,
    a_late_launch_exits_86,
    results_that_are_never_read_are_voted_on_at_the_exit
);

/// The features of `replicated.cu` that every scheme must accept.
pub const FEATURES: &str = "end_pointer in_place atomics pointers variables generic shared three_axes streams managed printing";
const PRINTED: &str = "thread 70 has 21.50, 1099511627776%\nok\n";

/// Runs these features of `replicated.cu`. Returns the output and the summary.
pub fn run_features(folder: &TestFolder, flags: &str, features: &str) -> (CommandOutput, Value) {
    let program = portable_program("tests/programs/replicated.cu");
    folder.run(flags, &[&["--", &program], &words(features)[..]].concat())
}

#[track_caller]
pub fn assert_all_protected(flags: &str, summary: &Value) {
    assert!(summary["launches"].as_u64() > Some(0), "{flags}");
    assert_eq!(summary["protected_launches"], summary["launches"], "{flags}: {summary}");
    assert_eq!((&summary["detected"], &summary["uncovered"]), (&json!(0), &json!([])), "{flags}");
}

/// The environment turns off the driver's cache, and makes any use of freed memory show.
fn results_that_are_never_read_are_voted_on_at_the_exit(folder: &TestFolder) {
    let flags = words("run --protect dmr --scheme serial --deterministic stamp --");
    let mut command =
        folder.command(&[&flags[..], &[&portable_program("tests/programs/disagrees.cu")]].concat());
    CommandOutput::of(command.env("CUDA_CACHE_DISABLE", "1").env("MALLOC_PERTURB_", "165"))
        .assert_exit(86, &["could not be corrected"]);
}

fn the_examples_are_unchanged(folder: &TestFolder) {
    for name in ["conv2d", "matmul", "relu", "wavelet", "maxpool", "bfs", "cifar10/cifar10"] {
        let target = ["--", &portable_program(&format!("examples/{name}.cu"))];
        let plain = folder.run("", &target).0.success().stdout;
        in_parallel(every_protection(), |flags| {
            let (output, summary) = folder.run(&flags, &target);
            if flags.ends_with("cpu") && output.stderr.contains("is approximate") {
                return assert_eq!(name, "cifar10/cifar10");
            }
            assert_eq!(output.success().stdout, plain, "{name} {flags}");
            assert_all_protected(&flags, &summary);
        });
    }
}

fn every_scheme_is_right_for_every_feature(folder: &TestFolder) {
    in_parallel(every_protection(), |flags| {
        let mut all = format!("float_atomics {FEATURES}");
        all += if flags.ends_with("rmt-thread-x") { "" } else { " warps" };
        all += if flags.contains("rmt-thread") { "" } else { " large_blocks" };
        all += if flags.ends_with("cpu") { "" } else { " approximate" };
        let (output, summary) = run_features(folder, &format!("{flags} --rtol 1e-4"), &all);
        assert_eq!(output.success().stdout, PRINTED, "{flags}");
        assert_all_protected(&flags, &summary);
    });
}

fn shared_inputs_and_votes_on_the_host_are_right_too(folder: &TestFolder) {
    for flags in [
        "--protect dmr --scheme serial --sphere outputs",
        "--protect tmr --scheme streams --sphere outputs",
        "--protect tmr --sphere outputs --vote host",
        "--protect dmr --vote host",
        "--protect dmr --retries 0",
        "--protect tmr --eager",
        "--protect dmr --scheme cpu --cpu-copies all",
    ] {
        let (output, summary) = run_features(folder, flags, FEATURES);
        assert_eq!(output.success().stdout, PRINTED, "{flags}");
        assert_all_protected(flags, &summary);
        let rows = summary["protection"].as_array().unwrap();
        let sphere = |name: &str| &rows.iter().find(|row| row["name"] == name).unwrap()["sphere"];
        assert_eq!(sphere("transpose") == "outputs", flags.contains("outputs"));
        assert_eq!(sphere("walk"), "all");
    }
}

fn sandboxed_and_debug_builds_are_right_too(folder: &TestFolder) {
    let debug = path_string(program("tests/programs/replicated.cu", &["-cudart", "shared", "-G"]));
    for scheme in ["auto", "streams", "reshape", "rmt-block-y", "rmt-thread-y", "cpu"] {
        let flags = format!("--protect tmr --scheme {scheme} --guard");
        let (output, summary) = run_features(folder, &flags, FEATURES);
        assert_eq!(output.success().stdout, PRINTED, "{flags}");
        assert_all_protected(&flags, &summary);
        // Such a build passes the result of each atomic on, whether or not anything uses it.
        let flags = format!("--protect dmr --scheme {scheme} --deterministic histogram");
        let (output, summary) =
            folder.run(&flags, &[&["--", &debug], &words(FEATURES)[..]].concat());
        assert_eq!(output.success().stdout, PRINTED, "{flags} -G");
        assert_all_protected(&flags, &summary);
    }
}

fn a_refusal_names_a_scheme_that_works(folder: &TestFolder) {
    for (scheme, feature, reason, instead) in [
        ("rmt-thread-x", "warps", "form a warp", "rmt-block-x"),
        ("rmt-thread-y", "large_blocks", "2048 threads", "rmt-block-x"),
        ("cpu", "approximate", "`sin.approx.f32` is approximate", "auto"),
    ] {
        let (output, _) =
            run_features(folder, &format!("--protect dmr --scheme {scheme}"), feature);
        output.assert_exit(3, &[reason, &format!("`--scheme {instead}` can")]);
        run_features(folder, &format!("--protect dmr --scheme {instead}"), feature).0.success();
    }
}

/// The test checks the log itself, and then compares its findings with warpguard's audit.
fn half_and_srrs_keep_copies_apart(folder: &TestFolder) {
    let matmul = portable_program("examples/matmul.cu");
    let side = if folder.device == "cpu" { 160 } else { 2048 };
    for (protect, copies) in [("dmr", 2), ("tmr", 3)] {
        for (scheme, stagger, side) in
            [("half", 1000, side), ("srrs", 1000, side), ("half", 50_000, 40), ("srrs", 50_000, 16)]
        {
            let flags = format!(
                "--protect {protect} --scheme {scheme} --stagger {stagger}ns --audit-log starts.csv"
            );
            let (output, summary) = folder.run(&flags, &["--", &matmul, &side.to_string()]);
            output.success();
            let mut blocks: HashMap<u64, Vec<[u64; 3]>> = HashMap::new();
            for line in std::fs::read_to_string(folder.path("starts.csv")).unwrap().lines().skip(1)
            {
                let row: Vec<u64> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
                blocks.entry(row[2]).or_default().push([row[1], row[3], row[4]]);
            }
            assert_eq!(blocks.len(), usize::div_ceil(side, 16).pow(2));
            let (mut gaps, mut owners) = (Vec::new(), HashMap::new());
            for starts in blocks.values() {
                assert_eq!(starts.len(), copies);
                for (index, [replica, sm, time]) in starts.iter().enumerate() {
                    assert!(scheme == "srrs" || *owners.entry(sm).or_insert(replica) == replica);
                    assert!(starts[..index].iter().all(|other| other[1] != *sm), "{flags}");
                    gaps.extend(starts[..index].iter().map(|other| other[2].abs_diff(*time)));
                }
            }
            let least = *gaps.iter().min().unwrap();
            assert!(least >= stagger, "{flags}: {least}");
            let audit = json!({"pairs": gaps.len(), "same_sm": 0, "min_stagger_ns": least});
            assert_eq!(summary["audit"], audit);
        }
    }
    let (_, summary) = folder.run("--protect dmr --scheme rmt-thread-x --audit", &["--", &matmul]);
    assert_eq!([&summary["audit"]["pairs"], &summary["audit"]["same_sm"]], [16, 16]);
}

fn auto_chooses_the_scheme_by_the_class_of_the_kernel(folder: &TestFolder) {
    for (example, size, class, scheme) in [
        ("relu", "512", "short", "half"),
        ("matmul", "32", "friendly", "half"),
        ("relu", "1000000", "heavy", "srrs"),
    ] {
        let target = ["--", &portable_program(&format!("examples/{example}.cu")), size];
        let row = &folder.run("--protect dmr --audit", &target).1["protection"][0];
        assert_eq!([&row["class"], &row["scheme"]], [class, scheme]);
    }
    let target = ["--", &portable_program("tests/programs/cooperative.cu")];
    let (output, summary) = folder.run("--protect tmr", &target);
    assert!(output.success().stderr.contains("tmr, serial; it is cooperative"));
    assert_all_protected("cooperative", &summary);

    let target = ["--", &portable_program("examples/relu.cu"), "1000000"];
    let factors =
        &folder.run("--protect dmr --scheme reshape", &target).1["protection"][0]["reshaping"];
    assert!(factors["coarsening"].as_u64() > Some(1), "{factors}");
    let (_, summary) = run_features(folder, "--protect tmr --scheme reshape", "large_blocks");
    assert_eq!(summary["protection"][0]["reshaping"]["division"], 2);
}

fn only_chosen_kernels_are_protected(folder: &TestFolder) {
    let plan = path_string(warpguard_testkit::root().join("tests/samples/v1/plan.toml"));
    std::fs::copy(plan, folder.path("plan.toml")).unwrap();
    for (flags, protected) in [
        ("--protect dmr --kernel twice", 3),
        ("--protect tmr --kernel advance|walk", 4),
        ("--protect dmr --launch 1..4", 3),
        ("--plan plan.toml --strict", 7),
    ] {
        let (output, summary) = run_features(folder, flags, "in_place pointers");
        output.success();
        assert_eq!([&summary["launches"], &summary["protected_launches"]], [8, protected]);
        assert_eq!(summary["uncovered"], json!([]));
    }
    let all = "in_place pointers atomics";
    run_features(folder, "--plan plan.toml", all)
        .0
        .assert_exit(3, &["`histogram`", "the plan doesn't name it"]);
    let plan = std::fs::read_to_string(folder.path("plan.toml")).unwrap();
    folder.write("plan.toml", format!("allow_uncovered = 'histo'\n{plan}"));
    let (output, summary) = run_features(folder, "--plan plan.toml", all);
    assert!(output.success().stderr.contains("NOT PROTECTED; the plan doesn't name it"));
    assert_eq!(summary["uncovered"][0]["name"], "histogram");
    let ways = summary["protection"].as_array().unwrap().iter();
    let ways: Vec<_> =
        ways.map(|row| json!([row["protect"], row["scheme"], row["sphere"]])).collect();
    let planned = json!([
        ["dmr", "half", "all"],
        ["tmr", "streams", "outputs"],
        [null, null, null],
        ["tmr", "srrs", "all"]
    ]);
    assert_eq!(json!(ways[..4]), planned);
}

fn a_kernel_that_varies_is_never_left_out_silently(folder: &TestFolder) {
    for (feature, kernel, remedy) in
        [("unordered", "append", "--deterministic"), ("float_atomics", "total", "--rtol")]
    {
        let (both, allowed) = (format!("atomics {feature}"), format!("--allow-uncovered {kernel}"));
        let (output, summary) =
            run_features(folder, &format!("--protect dmr --strict {allowed}"), &both);
        assert!(output.success().stderr.contains(&format!("{kernel} (1 launch): NOT PROTECTED")));
        assert_eq!(summary["uncovered"][0]["name"], kernel);
        let (output, _) = run_features(folder, &format!("--protect dmr {allowed}"), feature);
        output.assert_exit(3, &["no launch was protected", remedy]);
        for flags in ["--protect dmr", "--protect dmr --allow-uncovered histogram"] {
            let (output, _) = run_features(folder, flags, &both);
            assert_eq!(output.stdout, "");
            output.assert_exit(3, &[kernel, remedy]);
        }
    }
}

fn slow_thrust_and_other_kinds_of_program_are_protected(folder: &TestFolder) {
    for name in ["calls", "variables", "streams", "threads", "copies", "host_memory"] {
        let target = ["--", &portable_program(&format!("tests/programs/{name}.cu"))];
        for flags in ["--protect dmr", "--protect tmr"] {
            let (output, summary) = folder.run(flags, &target);
            output.success();
            assert_all_protected(name, &summary);
        }
    }
    let target = ["--", &portable_program("tests/programs/thrust.cu"), "6000"];
    let (output, summary) = folder.run("--protect dmr --audit --allow-uncovered cub", &target);
    output.success();
    assert!(summary["protected_launches"].as_u64() > Some(0));
}

#[test]
fn the_counts_hold_however_the_program_ends() {
    let (_, summary) = run_features(&TestFolder::new("cpu"), "--protect dmr", "abrupt");
    assert_all_protected("abrupt", &summary);
    assert_eq!(summary["protection"][0]["launches"], 10);
}

fn a_late_launch_exits_86(folder: &TestFolder) {
    let target = ["--", &portable_program("examples/matmul.cu")];
    let (output, summary) = folder.run("--protect dmr --deadline 60s", &target);
    assert!(output.success().stderr.contains("The longest launch took"));
    assert!(summary["worst_launch_ns"].as_u64() > Some(0));
    let (output, _) = folder.run("--protect dmr --deadline 1us", &target);
    output.assert_exit(86, &["launch 0 of `matmul` missed its deadline"]);
    assert_eq!(output.stdout, "");
}
