//! What earlier releases stored must open in this one. The samples are never changed; a new format
//! version adds its own.

use crate::support::{Desk, Results, rows, text};
use warpguard_testkit::root;

/// Between them and the next test's, they have every operation.
#[test]
fn recordings_of_version_1_replay_with_their_recorded_results() {
    for name in ["variables", "recordings/calls", "recordings/host_memory"] {
        let sample = text(root().join(format!("tests/samples/v1/{name}.wgr")));
        let answer = Desk::new("cpu").ask(&["run", "--json", &sample]).success();
        assert!(answer.json()["launches"].as_u64() > Some(0));
        assert!(!answer.stderr.contains("differ"), "{name}: {}", answer.stderr);
    }
}

#[test]
fn opaque_launches_of_version_1_take_faults_in_their_accumulators() {
    let sample = text(root().join("tests/samples/v1/recordings/warpgroup.wgr"));
    let results = Desk::new("cpu").inject("--group accumulator --bit 30 -n 20", &[&sample]);
    assert_eq!((results.count("sdc"), &results.summary["sites"]), (20, &2048.into()));
}

#[test]
fn folders_of_version_1_make_a_report_and_their_plan_runs() {
    let desk = Desk::new("cpu");
    let [old, hardened] =
        ["campaign", "hardened"].map(|own| text(root().join("tests/samples/v1").join(own)));
    desk.ask(&["report", &old, &hardened, "--csv", "trials.csv"]).success();
    let report = std::fs::read_to_string(desk.path("report.html")).unwrap();
    for part in
        ["of faults corrupt", "Protecting 2 of 2 kernels", "atomicAdd(sum", "replica 1: SM 66"]
    {
        assert!(report.contains(part), "{part}");
    }
    assert_eq!(
        std::fs::read_to_string(desk.path("trials.csv")).unwrap().lines().count(),
        1 + 40 + 2 * 60
    );
    let flags = ["run", "--json", "--strict", "--plan", &format!("{hardened}/plan.toml")];
    let ran =
        desk.ask(&[&flags[..], &[&format!("{hardened}/before/recording.wgr")]].concat()).success();
    assert_eq!(ran.json()["protected_launches"], 2);
}

/// Resumes a copy of a sample that has 40 trials, which must then be the campaign's first.
fn resume(sample: &str) -> (Desk, Results) {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples").join(sample), "old");
    let stored = rows(&desk.path("old")).unwrap();
    desk.ask(&["report", "old"]).success();
    let answer =
        desk.ask(&["inject", "--json", "--out", "old", "-n", "60", "old/recording.wgr"]).success();
    let resumed = Results::read(&answer.stdout, &desk.path("old"));
    assert_eq!(
        (&resumed.rows[..40], &resumed.summary["resumed_trials"]),
        (&stored[..], &40.into())
    );
    // This verifies every checksum.
    desk.ask(&["report", "old"]).success();
    (desk, resumed)
}

#[test]
fn results_of_each_version_resume_and_their_ids_name_the_same_faults() {
    for (desk, resumed) in ["v1/campaign", "v2/campaign"].map(resume) {
        assert_eq!(resumed.rows, desk.inject("-n 60", &["old/recording.wgr"]).rows);
    }
}
