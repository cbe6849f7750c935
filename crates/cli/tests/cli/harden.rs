//! `harden`, from a program to a plan that `run` and `inject` take. No test depends on a time.

use crate::support::{
    CommandOutput, TestFolder, on_both_devices, path_string, portable_program, words,
};
use serde_json::{Value, json};
use std::fs;
use warpguard_testkit::root;

on_both_devices!(
    slow_the_plan_for_the_network_is_optimal_and_meets_its_target,
    a_goal_that_cannot_be_met_still_gives_a_plan,
    a_plan_keeps_the_options_that_it_was_verified_with
);

fn harden(folder: &TestFolder, flags: &str, target: &[&str]) -> CommandOutput {
    folder.warpguard(&[&["harden", "--json", "--out", "out"], &words(flags)[..], target].concat())
}

fn campaign_summary(folder: &TestFolder, campaign: &Value) -> Value {
    let path = folder.path("out").join(campaign.as_str().unwrap()).join("summary.json");
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// The time that a plan adds, and the SDC rate that it removes. `taken` has the offer that the plan
/// takes for each kernel, or `None` if it leaves that kernel unprotected.
fn cost_and_gain(model: &Value, taken: &[Option<&Value>]) -> (f64, f64) {
    let inside = |kernel: &Value| {
        taken[number(kernel) as usize].is_some_and(|offer| offer["sphere"] == "all")
    };
    let borders = model["borders"].as_array().unwrap().iter().map(|border| {
        match (inside(&border["from"]), inside(&border["to"])) {
            (true, false) => number(&border["leave_ns"]),
            (false, true) => number(&border["enter_ns"]),
            _ => 0.0,
        }
    });
    let cost = taken.iter().flatten().map(|offer| number(&offer["added_ns"])).chain(borders).sum();
    let kernels = model["kernels"].as_array().unwrap().iter().zip(taken);
    (
        cost,
        kernels
            .filter(|(_, offer)| offer.is_some())
            .map(|(kernel, _)| number(&kernel["sdc"]))
            .sum(),
    )
}

fn slow_the_plan_for_the_network_is_optimal_and_meets_its_target(folder: &TestFolder) {
    let network = path_string(root().join("examples/cifar10/workload.toml"));
    let summary = harden(folder, "--target 45% -n 2000 --cheapest --protect dmr", &[&network])
        .success()
        .json();
    let (before, after) =
        (campaign_summary(folder, &summary["before"]), campaign_summary(folder, &summary["after"]));
    let rounds = number(&summary["verifications"]);
    assert_eq!([number(&before["seed"]), number(&after["seed"])], [1.0, 1.0 + rounds]);
    assert_eq!(summary["sdc_before"], before["sdc_rate"]);
    assert!(number(&summary["removed"]["low"]) >= 0.45);
    let exposure = number(&after["sites"]) / number(&before["sites"]);
    let scaled = number(&after["sdc_rate"]["estimate"]) * exposure;
    assert!(exposure > 1.3 && (number(&summary["sdc_after"]["estimate"]) - scaled).abs() < 1e-12);
    assert!(scaled <= 0.55 * number(&before["sdc_rate"]["estimate"]));

    let (model, mut plans) = (&summary["model"], vec![Vec::new()]);
    let kernels = model["kernels"].as_array().unwrap();
    let offers = |kernel: usize| kernels[kernel]["offers"].as_array().unwrap().iter();
    for (kernel, costs) in kernels.iter().enumerate() {
        assert!(offers(kernel).len() >= 8, "{costs}");
        let choices = || offers(kernel).map(Some).chain([None]);
        plans = plans
            .iter()
            .flat_map(|plan| choices().map(|offer| [&plan[..], &[offer]].concat()))
            .collect();
    }
    let taken = |kernel: usize| {
        let choice = &summary["plan"][kernel]["choice"];
        offers(kernel)
            .find(|offer| ["scheme", "sphere"].iter().all(|key| offer[key] == choice[key]))
    };
    let (cost, gain) = cost_and_gain(model, &(0..kernels.len()).map(taken).collect::<Vec<_>>());
    let as_good = plans
        .iter()
        .map(|plan| cost_and_gain(model, plan))
        .filter(|&(_, other_gain)| other_gain >= gain);
    assert_eq!(cost, as_good.map(|(other_cost, _)| other_cost).fold(f64::MAX, f64::min));
    let all: f64 = kernels.iter().map(|kernel| number(&kernel["sdc"])).sum();
    assert!(gain >= 0.45 * all, "{gain} of {all}");

    let (output, run) = folder.run("--plan out/plan.toml --strict", &[&network]);
    output.success();
    let rows = run["protection"].as_array().unwrap().iter().filter(|row| row["protect"] == "dmr");
    assert_eq!(json!(rows.map(|row| &row["name"]).collect::<Vec<_>>()), summary["protected"]);
    assert!(summary["audit"]["pairs"].as_u64() > Some(0));
    let report = fs::read_to_string(folder.path("out/report.html")).unwrap();
    assert!(report.contains("of silent corruptions") && report.contains("sum += weights["));
}

fn a_goal_that_cannot_be_met_still_gives_a_plan(folder: &TestFolder) {
    // Without a tolerance the second kernel can't be protected, though its sum is the same in any order.
    let target = ["--", &portable_program("tests/programs/hardened.cu")];
    let output = harden(folder, "--target 99% -n 400 --scheme serial", &target);
    output.assert_exit(1, &["The goal is not met", "the target is 99.0%", "doesn't guarantee"]);
    let uncovered = &output.json()["uncovered"][0];
    assert!(uncovered["name"] == "total" && uncovered["reason"].to_string().contains("--rtol"));
    assert!(!fs::read_to_string(folder.path("out/report.html")).unwrap().contains("Every launch"));
    harden(folder, "--strict -n 400 --scheme serial", &target).assert_exit(3, &["total"]);
    folder.warpguard(&["report", "out"]).success();
    assert_eq!(
        [&output.json()["protected"], &output.json()["met"]],
        [&json!(["scale"]), &json!(false)]
    );

    let edited = fs::read_to_string(folder.path("out/plan.toml")).unwrap() + "# mine\n";
    folder.write("out/plan.toml", &edited);
    let output = harden(folder, "--budget 0 -n 400 --scheme srrs", &target);
    output.assert_exit(1, &["no protection fits within the budget", "plan.1.toml"]);
    let summary = output.json();
    assert_eq!([&summary["protected"], &summary["overhead"]], [&json!([]), &json!(0.0)]);
    assert_eq!(campaign_summary(folder, &summary["before"])["resumed_trials"], 400);
    assert_eq!(fs::read_to_string(folder.path("out/plan.1.toml")).unwrap(), edited);
    folder.run("--plan out/plan.toml", &target).0.success();
}

fn a_plan_keeps_the_options_that_it_was_verified_with(folder: &TestFolder) {
    let target = ["--", &portable_program("tests/programs/hardened.cu")];
    let flags = "--budget 1e9 -n 400 --protect tmr --scheme half --sphere all --rtol 1e-6 --guard --vote host";
    assert_eq!(
        harden(folder, flags, &target).success().json()["protected"],
        json!(["scale", "total"])
    );
    let (output, run) = folder.run("--plan out/plan.toml --strict", &target);
    assert!(output.success().stderr.contains("The longest launch"));
    assert_eq!(
        [&run["protected_launches"], &run["protection"][1]["protect"]],
        [&json!(2), &json!("tmr")]
    );

    let other = path_string(warpguard_testkit::program(
        "tests/programs/hardened.cu",
        &["-cudart", "shared", "-DSHIFT"],
    ));
    let (output, run) = folder.run("--plan out/plan.toml", &["--", &other]);
    assert!(output.success().stderr.contains("the plan was made for other code of `scale`;"));
    assert_eq!([&run["protection"][0]["changed"], &run["protection"][1]["changed"]], [true, false]);
    folder
        .run("--plan out/plan.toml --strict", &["--", &other])
        .0
        .assert_exit(3, &["`scale`", "harden"]);
}

#[test]
fn by_default_the_plan_is_diverse_and_its_verdict_is_complete() {
    let folder = TestFolder::new("cpu");
    let output =
        harden(&folder, "-n 100 --target 90%", &[folder.known_workload(&["low_byte"], "1")]);
    output.assert_exit(0, &["Crashes and hangs per run are", "transient faults of group gp"]);
    let summary = output.json();
    let offers = summary["model"]["kernels"][0]["offers"].as_array().unwrap();
    assert!(
        offers.iter().all(|offer| offer["scheme"] == "half" || offer["scheme"] == "srrs"),
        "{offers:?}"
    );
    assert_eq!(summary["gate"], json!({"limit": 0.9, "passed": true}));
    assert_eq!((&summary["invalid"], &summary["judge"]), (&json!([]), &json!("device")));

    // 100 trials can't prove that much, so more were added.
    let (before, after) = (
        campaign_summary(&folder, &summary["before"]),
        campaign_summary(&folder, &summary["after"]),
    );
    assert!(number(&summary["removed"]["low"]) >= 0.9 && number(&after["trials"]) > 100.0);
    for (key, campaign) in [("crashes_before", &before), ("crashes_after", &after)] {
        let fatal = |stratum: &Value| {
            let counts = stratum["outcomes"].as_object().unwrap();
            let rate = (number(&counts["crash"]) + number(&counts["hang"]))
                / counts.values().map(number).sum::<f64>();
            rate * number(&stratum["sites"]) / number(&before["sites"])
        };
        let counted: f64 = campaign["strata"].as_array().unwrap().iter().map(fatal).sum();
        assert!(
            (number(&summary[key]["estimate"]) / counted - 1.0).abs() < 0.1,
            "{key}: {counted}"
        );
    }
    let timing = &summary["timing"];
    for (median, spread) in
        (0..2).map(|at| (&timing["device_ns"][at], &timing["spread"]["device_ns"][at]))
    {
        assert!((number(&spread[0])..=number(&spread[1])).contains(&number(median)));
    }
}

#[test]
fn wrong_flags_and_folders_are_refused() {
    let folder = TestFolder::new("cpu");
    let known = folder.known_workload(&["low_byte"], "1");
    for (flags, part) in [
        ("--budget=-1", "--budget"),
        ("--target 95", "fraction"),
        ("--max-sdc 1", "% sign"),
        ("--plan plan.toml", "inject --plan"),
        ("--deadline 5ms", "run --plan"),
        ("--kernel none", "low_byte"),
    ] {
        harden(&folder, flags, &[known]).assert_exit(2, &[part]);
    }
    folder.warpguard(&["inject", "-n", "5", "--out", "out", known]).success();
    harden(&folder, "", &[known]).assert_exit(2, &["results of `inject`"]);
    folder
        .warpguard(&[
            "harden",
            "-n",
            "50",
            "--max-sdc",
            "1e-9",
            "--scheme",
            "serial",
            "--out",
            "h",
            known,
        ])
        .assert_exit(1, &[]);
    assert!(fs::read_to_string(folder.path("h/plan.toml")).unwrap().contains("--max-sdc failed"));
    for file in ["h/plan.toml", "h/before/results.sqlite"] {
        folder.warpguard(&["report", "h", "--csv", file]).assert_exit(2, &["would overwrite"]);
    }
    folder.write("h/plan.toml", "[[kernel]]\nname = \"low_byte\"\nprotect = \"none\"\n");
    folder.warpguard(&["report", "h"]).success();
    assert!(fs::read_to_string(folder.path("h/report.html")).unwrap().contains("has been edited"));
    folder.warpguard(&["inject", "--out", "h", known]).assert_exit(2, &["results of `harden`"]);
}

#[test]
fn a_verdict_says_what_was_left_out_and_a_margin_holds_for_the_scaled_rate() {
    let (folder, program) =
        (TestFolder::new("cpu"), portable_program("tests/programs/hardened.cu"));
    let flags = "--kernel scale --allow-uncovered total --margin 3% --scheme serial --sphere outputs --target 50%";
    let output = harden(&folder, flags, &["--", &program]);
    assert!(output.stderr.contains("nothing of the 1 launch that --kernel"), "{}", output.stderr);
    let summary = output.json();
    assert_eq!(summary["model"]["kernels"][1]["left_out"], true);
    assert!(number(&summary["sdc_after"]["high"]) - number(&summary["sdc_after"]["low"]) <= 0.06);
}
