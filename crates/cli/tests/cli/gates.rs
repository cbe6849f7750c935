//! Strata, launches that nothing reads, and gates, on kernels whose rates follow from `kernels/flow.ptx`.

use crate::support::{Answer, Desk, Results, on_both_devices, words};
use serde_json::{Value, json};
use std::fs;

on_both_devices!(
    a_launch_is_unread_unless_its_results_reach_the_host,
    a_large_kernel_starves_no_small_one,
    a_timing_loop_passes_no_gate,
    a_voter_dilutes_no_gate
);

/// A sign that is flipped in `step` always corrupts, and one in `idle` never.
const SIGNS: &str = "--group fp32 --bit 31";

/// Writes a workload whose output is `out`. Each launch is a kernel and its two arguments.
fn workload(desk: &Desk, launches: &[&str]) -> &'static str {
    desk.write("flow.ptx", include_str!("../kernels/flow.ptx"));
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
    desk.write(
        "flow.toml",
        format!("ptx = 'flow.ptx'\noutputs = ['out']\n[buffers]\n{buffers}{launches}"),
    );
    "flow.toml"
}

fn inject(desk: &Desk, flags: &str) -> Answer {
    desk.ask(&words(&format!("inject --json {flags} flow.toml")))
}

#[track_caller]
fn is_exactly(rate: &Value, truth: f64) {
    let [low, estimate, high] = ["low", "estimate", "high"].map(|key| rate[key].as_f64().unwrap());
    assert!(
        (estimate - truth).abs() < 1e-9 && low <= truth && truth <= high,
        "{rate}, not {truth}"
    );
}

fn a_launch_is_unread_unless_its_results_reach_the_host(desk: &Desk) {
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
        let found = desk.ask(&["doctor", "--json", workload(desk, &launches)]).success().json();
        assert_eq!(
            (&found["unread_launches"], &found["invalid"]),
            (&json!(share), &json!([])),
            "{launches:?}"
        );
    }
}

fn a_large_kernel_starves_no_small_one(desk: &Desk) {
    let target = [workload(desk, &["step a b", "idle b out"])];
    let whole = desk.inject(&format!("{SIGNS} -n 220"), &target);
    let small = &whole.summary["kernels"][0];
    assert!((18..=22).contains(&small["trials"].as_u64().unwrap()), "{small}");
    is_exactly(&whole.summary["sdc_rate"], 0.001);
    // The report weighs its trials too: the one bit that is hit has this rate, and not one of 9%.
    let report = fs::read_to_string(whole.folder.join("report.html")).unwrap();
    let families =
        report.split_once("instruction group").unwrap().1.split_once("</table>").unwrap().0;
    assert!(families.contains(">0.10%"), "{families}");

    for shard in 0..3 {
        let own = inject(desk, &format!("{SIGNS} -n 220 --shard {shard}/3 --out shards/{shard}"));
        is_exactly(&own.success().json()["sdc_rate"], 0.001);
    }
    let merge =
        |limit| desk.ask(&["merge", "--json", "--out", "all", "--max-sdc", limit, "shards"]);
    merge("1%").fails(1, &["--max-sdc failed"]);
    let merged = Results::read(&merge("5%").success().stdout, &desk.path("all"));
    merged.agrees_with(&whole);
    assert_eq!(merged.summary["gate"], json!({"limit": 0.05, "passed": true}));
    assert_eq!(merged.summary["sdc_rate"], whole.summary["sdc_rate"]);
    let resumed = inject(desk, &format!("{SIGNS} -n 300 --out all")).success();
    Results::read(&resumed.stdout, &desk.path("all"))
        .agrees_with(&desk.inject(&format!("{SIGNS} -n 300"), &target));
}

fn a_timing_loop_passes_no_gate(desk: &Desk) {
    workload(desk, &["step a out"; 100]);
    let answer = inject(desk, &format!("{SIGNS} --max-sdc 10%"));
    answer.fails(1, &["--max-sdc failed"]);
    let summary = answer.json();
    assert_eq!(summary["unread_launches"], 0.99);
    is_exactly(&summary["sdc_rate"], 0.01);
    is_exactly(&summary["sdc_rate_read"], 1.0);
}

fn a_voter_dilutes_no_gate(desk: &Desk) {
    let target = [workload(desk, &["step a b", "step b c", "mark c 0", "step c out"])];
    only_mark(desk);
    let [plain, protected] =
        ["", "--plan plan.toml"].map(|own| desk.inject(&format!("-n 1000 {own}"), &target).summary);
    let number = |value: &Value| value.as_f64().unwrap();
    let exposure = number(&protected["sites"]) / number(&plain["sites"]);
    assert!(exposure > 5.0 && protected["exposure"] == exposure, "{exposure}");
    assert!(protected["strata"].as_array().unwrap().iter().any(|own| own["voter"] == true));
    // What is left is what `step` has in the unprotected program.
    let (step, per_run) = (&plain["kernels"][0], &protected["sdc_rate_per_run"]);
    let left = |end: &str| {
        number(&step["sdc_rate"][end]) * number(&step["sites"]) / number(&plain["sites"])
    };
    assert!(
        number(&per_run["low"]) < left("high") && left("low") < number(&per_run["high"]),
        "{per_run}"
    );
    assert!(number(&protected["sdc_rate"]["high"]) < 0.1 && left("low") > 0.2);
    inject(desk, "--plan plan.toml --max-sdc 10%").fails(1, &["per run"]);
    inject(desk, "--protect dmr --max-sdc 10%").fails(0, &["--max-sdc passed"]);
}

/// A wrong address in `step` can reach `out`, although nothing reads what it stores without a fault.
#[test]
fn corruptions_that_start_in_unread_launches_still_count() {
    let desk = Desk::new("cpu");
    workload(&desk, &["mark out 0", "step a c", "step a c", "step a c"]);
    let flags = "--group address --bit 9";
    let answer = inject(&desk, &format!("{flags} --max-sdc 10% --plan {}", only_mark(&desk)));
    answer.fails(1, &["--max-sdc failed"]);
    assert_eq!(answer.json()["sdc_rate_read"]["estimate"], 0.0);
    let summary =
        desk.ask(&words(&format!("harden --json {flags} -n 500 --target 90% flow.toml"))).json();
    assert!(
        summary["unread_counted"] == true && summary["protected"].to_string().contains("step"),
        "{summary}"
    );
}

fn only_mark(desk: &Desk) -> &'static str {
    let entry = |name, protect| format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\n");
    desk.write("plan.toml", entry("mark", "dmr") + &entry("step", "none"));
    "plan.toml"
}

#[test]
fn a_gate_takes_the_trials_that_it_needs_or_says_that_it_has_too_few() {
    let desk = Desk::new("cpu");
    workload(&desk, &["step a b", "idle b out"]);
    let gate = |flags: &str| inject(&desk, &format!("{SIGNS} --out gate {flags}"));
    gate("--max-sdc 1% -n 300").fails(2, &["can never pass with -n 300", "leave out -n"]);
    gate("--max-sdc 1").fails(2, &["write the % sign"]);
    gate("--max-sdc 0").fails(2, &["no number of trials"]);
    assert!(!desk.path("gate").exists());

    // The rate is 0.1%.
    let trials = |summary: &Value| summary["trials"].as_u64().unwrap();
    let [loose, tight] =
        ["10%", "0.3%"].map(|limit| gate(&format!("--max-sdc {limit}")).success().json());
    assert!(trials(&loose) == 200 && (1500..8000).contains(&trials(&tight)), "{tight}");
    assert!(tight["tail"].as_f64() < Some(0.0125) && tight["resumed_trials"] == 200);
    let failed = gate("--max-sdc 0.001%");
    failed.fails(1, &["--max-sdc failed"]);
    assert!(trials(&failed.json()) < 2000, "it would take 500,000 to pass");
}

#[test]
fn the_summary_and_the_top_of_the_report_say_what_the_verdict_is_about() {
    let desk = Desk::new("cpu");
    workload(&desk, &["step a out"]);
    inject(&desk, "-n 50 --rtol 0.125 --max-sdc 25% --out gate").fails(1, &[]);
    let summary: Value =
        serde_json::from_slice(&fs::read(desk.path("gate/summary.json")).unwrap()).unwrap();
    assert_eq!(summary["gate"], json!({"limit": 0.25, "passed": false}));
    assert_eq!(
        [&summary["judge"], &summary["tolerance"]["rtol"]],
        [&json!("device"), &json!(0.125)]
    );
    assert_eq!(summary["warpguard_version"], env!("CARGO_PKG_VERSION"));
    let report = fs::read_to_string(desk.path("gate/report.html")).unwrap();
    let top = report.split_once("<h2>").unwrap().0;
    let known =
        [&summary["date"], &summary["warpguard_version"], &summary["hashes"]["device_data"]];
    for part in
        known.map(|own| own.as_str().unwrap()).into_iter().chain(["above 25.0%", "rtol 0.125"])
    {
        assert!(top.contains(part), "{part}");
    }
    desk.write(
        "flow.toml",
        fs::read_to_string(desk.path("flow.toml")).unwrap().replace("value = 1", "value = 2"),
    );
    let other = &desk.inject("-n 1", &["flow.toml"]).summary["hashes"];
    assert!(
        other["kernels"] == summary["hashes"]["kernels"]
            && other["device_data"] != summary["hashes"]["device_data"]
    );
}

#[test]
fn a_gate_refuses_launches_that_are_left_out_unless_they_are_allowed() {
    let desk = Desk::new("cpu");
    workload(&desk, &["step a b", "idle b out"]);
    let gate = |flags: &str| inject(&desk, &format!("{SIGNS} --max-sdc 10% {flags}"));
    for flags in ["--kernel idle", "--launch 1", "--kernel idle --allow-uncovered other"] {
        gate(flags).fails(3, &["uncovered", "1 launch of `step`", "--allow-uncovered"]);
    }
    gate("--kernel idle --allow-uncovered (").fails(2, &["--allow-uncovered"]);
    assert_eq!(
        gate("--kernel idle --allow-uncovered ^step$").success().json()["invalid"],
        json!([])
    );

    let harden = |flags: &str| {
        desk.ask(&words(&format!("harden {SIGNS} -n 200 --kernel step --out h {flags} flow.toml")))
    };
    harden("").fails(3, &["1 launch of `idle`"]);
    harden("--allow-uncovered idle").success();
    gate("--plan h/plan.toml --launch 0").success();

    inject(&desk, "-n 40 --kernel idle --shard 0/2 --out shard").success();
    desk.ask(&words("merge --out all --max-sdc 90% shard")).fails(3, &["`step`"]);
    assert!(
        fs::read_to_string(desk.path("all/report.html"))
            .unwrap()
            .contains("is not valid: uncovered")
    );
}
