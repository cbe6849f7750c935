//! Strata, launches that nothing reads, and gates, on kernels whose rates follow from `kernels/flow.ptx`.

use crate::support::{CommandOutput, Results, TestFolder, on_both_devices, words};
use serde_json::{Value, json};
use std::fs;

on_both_devices!(
    a_launch_is_unread_unless_its_results_reach_the_host,
    a_large_kernel_starves_no_small_one,
    unread_launches_do_not_help_to_pass_a_gate,
    the_sites_of_the_voter_do_not_help_to_pass_a_gate
);

/// A sign that is flipped in `step` always corrupts, and one in `idle` never.
const SIGNS: &str = "--group fp32 --bit 31";

/// Writes a workload whose output is `out`. Each launch is a kernel and its two arguments.
fn workload(folder: &TestFolder, launches: &[&str]) -> &'static str {
    folder.write("flow.ptx", include_str!("../kernels/flow.ptx"));
    let buffer =
        |name| format!("{name} = {{ dtype = 'f32', shape = 32, fill = 'constant', value = 1 }}\n");
    let launch = |line: &&str| {
        let [kernel, first, second] = words(line)[..] else { panic!("{line}") };
        let second = if kernel == "mark" { second.to_owned() } else { format!("'{second}'") };
        format!(
            "[[launch]]\nkernel = '{kernel}'\ngrid = 1\nblock = 32\nargs = ['{first}', {second}]\n"
        )
    };
    let (buffers, launches) = (
        ["a", "b", "c", "out"].map(buffer).concat(),
        String::from_iter(launches.iter().map(launch)),
    );
    folder.write(
        "flow.toml",
        format!("ptx = 'flow.ptx'\noutputs = ['out']\n[buffers]\n{buffers}{launches}"),
    );
    "flow.toml"
}

fn inject(folder: &TestFolder, flags: &str) -> CommandOutput {
    folder.warpguard(&words(&format!("inject --json {flags} flow.toml")))
}

#[track_caller]
fn assert_exact_rate(rate: &Value, truth: f64) {
    let [low, estimate, high] = ["low", "estimate", "high"].map(|key| rate[key].as_f64().unwrap());
    assert!(
        (estimate - truth).abs() < 1e-9 && low <= truth && truth <= high,
        "{rate}, not {truth}"
    );
}

fn a_launch_is_unread_unless_its_results_reach_the_host(folder: &TestFolder) {
    let pipeline = ["step a b", "idle b c", "step c out"];
    let cases: [(Vec<&str>, f64); 8] = [
        (pipeline.into(), 0.0),
        (pipeline.repeat(4), 0.75),
        (vec!["step out out"; 5], 0.0),
        // Memory is the same after each round, but every round takes the results of the one before.
        (["idle out a", "idle a out"].repeat(3), 0.0),
        (vec!["step a b", "step b c", "step a out", "step a c"], 0.75),
        (vec!["mark out 0"; 4], 0.75),
        (vec!["mark out 0", "mark out 1", "mark out 2"], 0.0),
        (vec!["step a b", "check b out"], 0.0),
    ];
    for (launches, share) in cases {
        let found =
            folder.warpguard(&["doctor", "--json", workload(folder, &launches)]).success().json();
        assert_eq!(
            (&found["unread_launches"], &found["invalid"]),
            (&json!(share), &json!([])),
            "{launches:?}"
        );
    }
}

fn a_large_kernel_starves_no_small_one(folder: &TestFolder) {
    let target = [workload(folder, &["step a b", "idle b out"])];
    let whole = folder.inject(&format!("{SIGNS} -n 220"), &target);
    let small = &whole.summary["kernels"][0];
    assert!((18..=22).contains(&small["trials"].as_u64().unwrap()), "{small}");
    assert_exact_rate(&whole.summary["sdc_rate"], 0.001);
    // The report weighs its trials too: the one bit that is hit has this rate, and not one of 9%.
    let report = fs::read_to_string(whole.folder.join("report.html")).unwrap();
    let families =
        report.split_once("instruction group").unwrap().1.split_once("</table>").unwrap().0;
    assert!(families.contains(">0.10%"), "{families}");

    for shard in 0..3 {
        let output =
            inject(folder, &format!("{SIGNS} -n 220 --shard {shard}/3 --out shards/{shard}"));
        assert_exact_rate(&output.success().json()["sdc_rate"], 0.001);
    }
    let merge = |limit| {
        folder.warpguard(&["merge", "--json", "--out", "all", "--max-sdc", limit, "shards"])
    };
    merge("1%").assert_exit(1, &["--max-sdc failed"]);
    let merged = Results::read(&merge("5%").success().stdout, &folder.path("all"));
    merged.assert_same_outcomes(&whole);
    assert_eq!(merged.summary["gate"], json!({"limit": 0.05, "passed": true}));
    assert_eq!(merged.summary["sdc_rate"], whole.summary["sdc_rate"]);
    let resumed = inject(folder, &format!("{SIGNS} -n 300 --out all")).success();
    Results::read(&resumed.stdout, &folder.path("all"))
        .assert_same_outcomes(&folder.inject(&format!("{SIGNS} -n 300"), &target));
}

fn unread_launches_do_not_help_to_pass_a_gate(folder: &TestFolder) {
    workload(folder, &["step a out"; 100]);
    let output = inject(folder, &format!("{SIGNS} --max-sdc 10%"));
    output.assert_exit(1, &["--max-sdc failed"]);
    let summary = output.json();
    assert_eq!(summary["unread_launches"], 0.99);
    assert_exact_rate(&summary["sdc_rate"], 0.01);
    assert_exact_rate(&summary["sdc_rate_read"], 1.0);
}

fn the_sites_of_the_voter_do_not_help_to_pass_a_gate(folder: &TestFolder) {
    let target = [workload(folder, &["step a b", "step b c", "mark c 0", "step c out"])];
    plan_that_protects_mark(folder);
    let [plain, protected] = ["", "--plan plan.toml"]
        .map(|flags| folder.inject(&format!("-n 1000 {flags}"), &target).summary);
    let number = |value: &Value| value.as_f64().unwrap();
    let exposure = number(&protected["sites"]) / number(&plain["sites"]);
    assert!(exposure > 5.0 && protected["exposure"] == exposure, "{exposure}");
    assert!(protected["strata"].as_array().unwrap().iter().any(|stratum| stratum["voter"] == true));
    // The corruptions that remain are those that `step` causes in the unprotected program.
    let (step, per_run) = (&plain["kernels"][0], &protected["sdc_rate_per_run"]);
    let left = |end: &str| {
        number(&step["sdc_rate"][end]) * number(&step["sites"]) / number(&plain["sites"])
    };
    assert!(
        number(&per_run["low"]) < left("high") && left("low") < number(&per_run["high"]),
        "{per_run}"
    );
    assert!(number(&protected["sdc_rate"]["high"]) < 0.1 && left("low") > 0.2);
    inject(folder, "--plan plan.toml --max-sdc 10%").assert_exit(1, &["per run"]);
    inject(folder, "--protect dmr --max-sdc 10%").assert_exit(0, &["--max-sdc passed"]);
}

/// A wrong address in `step` can reach `out`, although nothing reads what it stores without a fault.
#[test]
fn corruptions_that_start_in_unread_launches_still_count() {
    let folder = TestFolder::new("cpu");
    workload(&folder, &["mark out 0", "step a c", "step a c", "step a c"]);
    let flags = "--group address --bit 9";
    let output = inject(
        &folder,
        &format!("{flags} --max-sdc 10% --plan {}", plan_that_protects_mark(&folder)),
    );
    output.assert_exit(1, &["--max-sdc failed"]);
    assert_eq!(output.json()["sdc_rate_read"]["estimate"], 0.0);
    let summary = folder
        .warpguard(&words(&format!("harden --json {flags} -n 500 --target 90% flow.toml")))
        .json();
    assert!(
        summary["unread_counted"] == true && summary["protected"].to_string().contains("step"),
        "{summary}"
    );
}

/// Writes the plan, and returns its file's name.
fn plan_that_protects_mark(folder: &TestFolder) -> &'static str {
    let entry = |name, protect| format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\n");
    folder.write("plan.toml", entry("mark", "dmr") + &entry("step", "none"));
    "plan.toml"
}

#[test]
fn a_gate_takes_the_trials_that_it_needs_or_says_that_it_has_too_few() {
    let folder = TestFolder::new("cpu");
    workload(&folder, &["step a b", "idle b out"]);
    let gate = |flags: &str| inject(&folder, &format!("{SIGNS} --out gate {flags}"));
    gate("--max-sdc 1% -n 300").assert_exit(2, &["can never pass with -n 300", "leave out -n"]);
    gate("--max-sdc 1").assert_exit(2, &["write the % sign"]);
    gate("--max-sdc 0").assert_exit(2, &["no number of trials"]);
    assert!(!folder.path("gate").exists());

    // The rate is 0.1%.
    let trials = |summary: &Value| summary["trials"].as_u64().unwrap();
    let [loose, tight] =
        ["10%", "0.3%"].map(|limit| gate(&format!("--max-sdc {limit}")).success().json());
    assert!(trials(&loose) == 200 && (1500..8000).contains(&trials(&tight)), "{tight}");
    assert!(tight["tail"].as_f64() < Some(0.0125) && tight["resumed_trials"] == 200);
    let failed = gate("--max-sdc 0.001%");
    failed.assert_exit(1, &["--max-sdc failed"]);
    assert!(trials(&failed.json()) < 2000, "it would take 500,000 to pass");
}

#[test]
fn the_summary_and_the_top_of_the_report_say_what_the_verdict_is_about() {
    let folder = TestFolder::new("cpu");
    workload(&folder, &["step a out"]);
    inject(&folder, "-n 50 --rtol 0.125 --max-sdc 25% --out gate").assert_exit(1, &[]);
    let summary: Value =
        serde_json::from_slice(&fs::read(folder.path("gate/summary.json")).unwrap()).unwrap();
    assert_eq!(summary["gate"], json!({"limit": 0.25, "passed": false}));
    assert_eq!(
        [&summary["judge"], &summary["tolerance"]["rtol"]],
        [&json!("device"), &json!(0.125)]
    );
    assert_eq!(summary["warpguard_version"], env!("CARGO_PKG_VERSION"));
    let report = fs::read_to_string(folder.path("gate/report.html")).unwrap();
    let top = report.split_once("<h2>").unwrap().0;
    let known =
        [&summary["date"], &summary["warpguard_version"], &summary["hashes"]["device_data"]];
    for part in
        known.map(|value| value.as_str().unwrap()).into_iter().chain(["above 25.0%", "rtol 0.125"])
    {
        assert!(top.contains(part), "{part}");
    }
    folder.write(
        "flow.toml",
        fs::read_to_string(folder.path("flow.toml")).unwrap().replace("value = 1", "value = 2"),
    );
    let other = &folder.inject("-n 1", &["flow.toml"]).summary["hashes"];
    assert!(
        other["kernels"] == summary["hashes"]["kernels"]
            && other["device_data"] != summary["hashes"]["device_data"]
    );
}

#[test]
fn a_gate_refuses_launches_that_are_left_out_unless_they_are_allowed() {
    let folder = TestFolder::new("cpu");
    workload(&folder, &["step a b", "idle b out"]);
    let gate = |flags: &str| inject(&folder, &format!("{SIGNS} --max-sdc 10% {flags}"));
    for flags in ["--kernel idle", "--launch 1", "--kernel idle --allow-uncovered other"] {
        gate(flags).assert_exit(3, &["uncovered", "1 launch of `step`", "--allow-uncovered"]);
    }
    gate("--kernel idle --allow-uncovered (").assert_exit(2, &["--allow-uncovered"]);
    assert_eq!(
        gate("--kernel idle --allow-uncovered ^step$").success().json()["invalid"],
        json!([])
    );

    let harden = |flags: &str| {
        folder.warpguard(&words(&format!(
            "harden {SIGNS} -n 200 --kernel step --out h {flags} flow.toml"
        )))
    };
    harden("").assert_exit(3, &["1 launch of `idle`"]);
    harden("--allow-uncovered idle").success();
    gate("--plan h/plan.toml --launch 0").success();

    inject(&folder, "-n 40 --kernel idle --shard 0/2 --out shard").success();
    folder.warpguard(&words("merge --out all --max-sdc 90% shard")).assert_exit(3, &["`step`"]);
    assert!(
        fs::read_to_string(folder.path("all/report.html"))
            .unwrap()
            .contains("is not valid: uncovered")
    );
}
