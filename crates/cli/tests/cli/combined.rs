//! Several campaigns with one bound, and the rows for an FMEDA.

use crate::support::{CommandOutput, TestFolder, path_string, portable_program, rows, words};
use serde_json::Value;
use std::io::Write;
use warpguard_testkit::root;

fn rate(name: &str, group: &str, duration: &str, fit: u32) -> String {
    format!("[[rate]]\nname = '{name}'\ngroup = '{group}'\nduration = '{duration}'\nfit = {fit}\n")
}

fn combined(folder: &TestFolder, flags: &str) -> Value {
    folder.warpguard(&words(&format!("inject --json {flags}"))).success().json()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, within: f64) {
    assert!((number(value) - expected).abs() <= within, "{value}, not {expected}");
}

#[test]
fn each_part_is_the_campaign_of_its_own_and_the_worst_sets_the_bound() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    folder.write("inputs.txt", "\u{feff}# sizes\r\n32\r\n\r\n '48' \r\n");
    let command = format!("--group gp,pred --inputs inputs.txt -n 60 --out all -- {program}");
    let all = combined(&folder, &command);
    let parts = all["parts"].as_array().unwrap();
    let kinds = ["32", "48"].into_iter().flat_map(|size| [(size, "gp"), (size, "pred")]);
    assert_eq!((parts.len(), &all["trials"]), (4, &240.into()));
    for (part, (size, group)) in parts.iter().zip(kinds) {
        // Four intervals hold at once with 95% if each holds with 98.75%.
        let flags = format!("--group {group} -n 60 --confidence 98.75%");
        let alone = folder.inject(&flags, &["--", &program, size]);
        let stored = rows(&folder.path("all").join(part["folder"].as_str().unwrap())).unwrap();
        assert_eq!(stored, alone.rows);
        assert_near(&part["sdc_rate"]["high"], number(&alone.summary["sdc_rate"]["high"]), 1e-9);
    }
    let highest = parts.iter().map(|part| number(&part["sdc_rate"]["high"])).fold(0.0, f64::max);
    assert_eq!(number(&all["sdc_rate"]["high"]), highest);
    assert_eq!(combined(&folder, &command), all, "it resumes");

    let gate = |limit| {
        let command = format!("inject --max-sdc {limit} {}", command.replace("all", limit));
        folder.warpguard(&words(&command))
    };
    gate("99.9%").assert_exit(0, &["--max-sdc passed"]);
    gate("20%").assert_exit(1, &["--max-sdc failed"]);

    let other = format!("inject --seed 2 {command}");
    folder.warpguard(&words(&other)).assert_exit(2, &["--seed 1"]);
    assert!(folder.path("all/report.html").exists(), "a refusal changes nothing");

    // A report must not state a bound for trials that have changed.
    let more = format!("inject --group gp -n 90 --out all/input-1-transient-gp -- {program} 32");
    folder.warpguard(&words(&more)).success();
    folder.warpguard(&["report", "all"]).assert_exit(2, &["input-1-transient-gp has changed"]);
}

#[test]
fn the_interval_has_the_level_that_was_asked_for() {
    let folder = TestFolder::new("cpu");
    let target = [folder.known_workload(&["low_byte"], "1")];
    for confidence in [0.9, 0.999] {
        let flags = format!("-n 200 --group load --bit 8 --confidence {confidence}");
        // With no corruption in n trials, the upper end p has (1 - p)^n = the tail.
        let high = 1.0 - f64::powf((1.0 - confidence) / 2.0, 1.0 / 200.0);
        assert_near(&folder.inject(&flags, &target).summary["sdc_rate"]["high"], high, 1e-6);
    }
}

#[test]
fn the_rows_of_an_fmeda_have_the_known_shares() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    let lasting = rate("=lanes", "load", "permanent", 10);
    let rates = [lasting, rate("a", "load", "transient", 300), rate("b", "load", "transient", 100)];
    folder.write("rates.toml", rates.concat());
    let plain = combined(&folder, &format!("--rates rates.toml -n 2000 --out plain {workload}"));
    let found = plain["fmeda"]["rows"].as_array().unwrap();
    let expected =
        [("a", 300.0), ("b", 100.0), ("total", 400.0), ("=lanes", 10.0), ("total", 10.0)];
    assert_eq!(found.len(), expected.len());
    for (row, (element, fit)) in found.iter().zip(expected) {
        // 8 of the 32 bits are used.
        assert_eq!((&row["element"], number(&row["raw_fit"])), (&element.into(), fit));
        assert_near(&row["safe"], 0.75, 0.04);
        assert_near(&row["detected"], 0.0, 1e-9);
        assert_near(&row["failures_per_hour"], 0.25 * fit * 1e-9, 0.04 * fit * 1e-9);
        assert!(number(&row["residual_fit_at_most"]) > 0.25 * fit);
        assert!(row["diagnostic_coverage"].is_null());
    }
    let csv = std::fs::read_to_string(folder.path("plain/fmeda.csv")).unwrap();
    assert!(csv.lines().count() == 6 && csv.contains("\n'=lanes,permanent,load,"), "{csv}");

    // Two replicas double the loads, and the vote finds each one that matters.
    folder.write("rates.toml", rate("a", "load", "transient", 300));
    let flags = format!("--rates rates.toml -n 1000 --protect dmr --out dmr {workload}");
    let protected = combined(&folder, &flags);
    let (row, reference) = (&protected["fmeda"]["rows"][0], &protected["parts"][1]);
    assert!(number(&row["exposed_fit"]) >= 600.0 && number(&row["detected"]) > 0.1, "{row}");
    assert_eq!((number(&row["residual"]), number(&row["diagnostic_coverage"])), (0.0, 1.0));
    let least = 1.0
        - number(&row["residual_fit_at_most"]) / (300.0 * number(&reference["sdc_rate"]["low"]));
    assert_near(&row["diagnostic_coverage_at_least"], least, 1e-9);
    assert_eq!(protected["sdc_rate"]["estimate"], 0.0, "the reference is no part of the bound");
}

#[test]
fn a_hang_is_residual_unless_there_is_a_watchdog() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["countdown"], "1");
    let [without, with] = [false, true].map(|watchdog| {
        folder.write(
            "rates.toml",
            format!("watchdog = {watchdog}\n{}", rate("a", "int", "transient", 1)),
        );
        combined(&folder, &format!("--rates rates.toml -n 60 --out all {workload}"))
    });
    let hangs = number(&with["outcomes"]["hang"]) / 60.0;
    assert!(hangs > 0.2);
    let [without, with] = [without, with].map(|summary| summary["fmeda"]["rows"][0].clone());
    assert_near(&without["residual"], number(&with["residual"]) + hangs, 1e-9);
    assert_near(&with["detected"], number(&without["detected"]) + hangs, 1e-9);
}

#[test]
fn an_experiment_that_is_not_valid_gives_no_rows() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["formats", "low_byte"], "1");
    folder.write("rates.toml", rate("a", "gp", "transient", 1));
    let command = format!("inject --rates rates.toml --launch 1 --out all {workload}");
    folder.warpguard(&words(&command)).assert_exit(3, &["--rates needs a valid experiment"]);
    assert!(!folder.path("all/fmeda.csv").exists());
    let command = format!("inject --rates rates.toml --protect dmr --sample 50% {workload}");
    folder.warpguard(&words(&command)).assert_exit(3, &["sampled_protection"]);
}

#[test]
fn several_inputs_never_share_a_pipe() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/habits.cu"));
    folder.write("inputs.txt", "stdin\nstdin\n");
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"5\n").unwrap();
    let mut command = folder.command(&["inject", "--inputs", "inputs.txt", "--", &program]);
    CommandOutput::of(command.stdin(reader)).assert_exit(2, &["reads the pipe"]);
}

#[test]
fn the_coverage_counts_faults_that_never_fire() {
    let folder = TestFolder::new("cpu");
    folder.write("rates.toml", rate("a", "load", "intermittent", 1));
    // Both replicas run in the broken lane, and the vote gives the fault more chances to fire.
    let flags = "--rates rates.toml -n 400 --protect dmr --active 30% --scheme rmt-thread-y";
    let summary =
        combined(&folder, &format!("{flags} {}", folder.known_workload(&["low_byte"], "1")));
    let found = &summary["fmeda"]["rows"][0]["diagnostic_coverage"];
    let residual = |part: usize| number(&summary["parts"][part]["outcomes"]["sdc"]);
    let exposure = number(&summary["fmeda"]["rows"][0]["exposed_fit"]);
    assert_near(found, 1.0 - exposure * residual(0) / residual(1), 1e-9);
}

#[test]
fn wrong_files_and_flags_are_refused_with_their_place() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    let good = rate("a", "gp", "transient", 5);
    for (flags, text, message) in [
        ("--rates f", String::new(), "add a `[[rate]]` table"),
        ("--rates f", good.replace('5', "-5"), "f:5"),
        ("--rates f", good.replace('5', "nan"), "f:5"),
        ("--rates f", good.replace("gp", "registers"), "f:3"),
        ("--rates f", good.replace("fit", "fits"), "f:5"),
        ("--rates f", format!("version = 2\n{good}"), "upgrade"),
        ("--rates f --group pred", good.clone(), "no campaign has those"),
        (
            "--rates f --group gp,pred",
            good.clone(),
            "has no rate for transient faults of the group pred",
        ),
        ("--rates f --bit 0", good.clone(), "leave out --bit"),
        ("--inputs f", "# none\n".into(), "has no input"),
        ("--inputs f", "16\n'32\n".into(), "f:2"),
        ("--inputs f", "16\n".repeat(1001), "at most 1000 inputs"),
        ("--group gp,pred --shard 0/2", String::new(), "don't run in shards"),
        ("--group memory --duration transient,permanent", String::new(), "choose another --group"),
    ] {
        folder.write("f", text);
        let command = format!("inject --out all {flags} -- {program}");
        folder.warpguard(&words(&command)).assert_exit(2, &[message]);
        assert!(!folder.path("all").exists(), "{flags}");
    }
}

#[test]
fn the_samples_of_version_1_make_a_report_and_resume() {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("tests/samples/v1/combined"), "old");
    let stored = std::fs::read_to_string(folder.path("old/combined.json")).unwrap();
    folder.warpguard(&["report", "old"]).success();
    let report = std::fs::read_to_string(folder.path("old/report.html")).unwrap();
    assert!(report.contains("Rows for an FMEDA") && report.contains("load units"));
    let rates = path_string(root().join("tests/samples/v1/rates.toml"));
    let flags = format!("--rates {rates} -n 20 --out old old/transient-load/recording.wgr");
    assert_eq!(
        combined(&folder, &flags)["fmeda"],
        serde_json::from_str::<Value>(&stored).unwrap()["fmeda"]
    );
}
