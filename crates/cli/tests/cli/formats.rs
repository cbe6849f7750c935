//! What earlier releases stored must open in this one. The samples are never changed; a new format
//! version adds its own.

use crate::support::{Results, TestFolder, path_string, rows, words};
use warpguard_testkit::root;

/// These samples and the next test's together hold every kind of operation.
#[test]
fn recordings_of_version_1_replay_with_their_recorded_results() {
    for name in ["variables", "recordings/calls", "recordings/host_memory"] {
        let sample = path_string(root().join(format!("tests/samples/v1/{name}.wgr")));
        let output = TestFolder::new("cpu").warpguard(&["run", "--json", &sample]).success();
        assert!(output.json()["launches"].as_u64() > Some(0));
        assert!(!output.stderr.contains("differ"), "{name}: {}", output.stderr);
    }
}

#[test]
fn a_recording_of_version_2_runs_its_black_boxes_again() {
    let sample = path_string(root().join("tests/samples/v2/black_boxes.wgr"));
    let output = TestFolder::new("cpu").warpguard(&["run", "--json", &sample]).success();
    assert_eq!(output.json()["black_boxes_replayed"], 24);
    assert!(!output.stderr.contains("differ"), "{}", output.stderr);
}

#[test]
fn opaque_launches_of_version_1_take_faults_in_their_accumulators() {
    let sample = path_string(root().join("tests/samples/v1/recordings/warpgroup.wgr"));
    let results = TestFolder::new("cpu").inject("--group accumulator --bit 30 -n 20", &[&sample]);
    assert_eq!((results.count("sdc"), &results.summary["sites"]), (20, &2048.into()));
}

#[test]
fn folders_of_version_1_make_a_report_and_their_plan_runs() {
    let folder = TestFolder::new("cpu");
    let [old, hardened] = ["campaign", "hardened"]
        .map(|name| path_string(root().join("tests/samples/v1").join(name)));
    folder.warpguard(&["report", &old, &hardened, "--csv", "trials.csv"]).success();
    let report = std::fs::read_to_string(folder.path("report.html")).unwrap();
    for part in
        ["of faults corrupt", "Protecting 2 of 2 kernels", "atomicAdd(sum", "replica 1: SM 66"]
    {
        assert!(report.contains(part), "{part}");
    }
    assert_eq!(
        std::fs::read_to_string(folder.path("trials.csv")).unwrap().lines().count(),
        1 + 40 + 2 * 60
    );
    let flags = ["run", "--json", "--strict", "--plan", &format!("{hardened}/plan.toml")];
    let output = folder
        .warpguard(&[&flags[..], &[&format!("{hardened}/before/recording.wgr")]].concat())
        .success();
    assert_eq!(output.json()["protected_launches"], 2);
}

/// Resumes a copy of a sample campaign from 40 trials to 60, and checks that the 40 are unchanged.
fn resume(sample: &str, flags: &str) -> (TestFolder, Results) {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("tests/samples").join(sample), "old");
    let stored = rows(&folder.path("old")).unwrap();
    folder.warpguard(&["report", "old"]).success();
    let command = format!("inject --json --out old -n 60 {flags} old/recording.wgr");
    let output = folder.warpguard(&words(&command)).success();
    let resumed = Results::read(&output.stdout, &folder.path("old"));
    assert_eq!(
        (&resumed.rows[..40], &resumed.summary["resumed_trials"]),
        (&stored[..], &40.into())
    );
    // This verifies every checksum.
    folder.warpguard(&["report", "old"]).success();
    (folder, resumed)
}

#[test]
fn results_of_each_version_resume_and_their_ids_name_the_same_faults() {
    let in_data = "--group output --shape mixed --top-k 1 --range block";
    for (sample, flags) in [("v1/campaign", ""), ("v2/campaign", ""), ("v3/campaign", in_data)] {
        let (folder, resumed) = resume(sample, flags);
        let fresh = folder.inject(&format!("-n 60 {flags}"), &["old/recording.wgr"]);
        assert_eq!(resumed.rows, fresh.rows);
    }
}
