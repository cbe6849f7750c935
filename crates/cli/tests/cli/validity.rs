//! Invalid experiments, whose rates would mean nothing. Every command names the cause, and a gate
//! refuses them.

use crate::support::{TestFolder, on_both_devices, portable_program, words};
use serde_json::{Value, json};
use warpguard_recording::{Op, Recording, Writer};

on_both_devices!(each_cause_is_named_and_refused, integers_that_pass_through_floats_are_not_nans);

fn causes(summary: &Value) -> Vec<&str> {
    summary["invalid"]
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["cause"].as_str().unwrap())
        .collect()
}

fn each_cause_is_named_and_refused(folder: &TestFolder) {
    let program = portable_program("tests/programs/experiments.cu");
    for (mode, cause) in [
        ("nan", "nan_reference"),
        ("no_blocks", "refused_launches"),
        ("too_much_shared", "refused_launches"),
        ("unread", "blind_judge"),
    ] {
        let results = folder.inject("-n 5", &["--", &program, mode]);
        assert_eq!(causes(&results.summary), [cause], "{mode}");
        // The cause shows in the recording alone too.
        let recording = results.folder.join("recording.wgr");
        let run_on_recording = |command: &str| {
            folder.warpguard(&[&words(command)[..], &[recording.to_str().unwrap()]].concat())
        };
        assert_eq!(causes(&run_on_recording("doctor --json").success().json()), [cause]);
        for command in ["inject --max-sdc 99%", "inject --strict", "harden"] {
            run_on_recording(command).assert_exit(3, &[cause]);
        }
    }
    for (mode, unread) in [("sound", 0.0), ("cleared", 0.5)] {
        let summary = folder.inject("-n 5 --strict", &["--", &program, mode]).summary;
        assert_eq!(
            [&summary["invalid"], &summary["unread_launches"]],
            [&json!([]), &json!(unread)]
        );
    }
}

fn integers_that_pass_through_floats_are_not_nans(folder: &TestFolder) {
    let target = ["--", &portable_program("tests/programs/experiments.cu"), "integers"];
    let results = folder.inject("-n 200 --group load --bit 1 --atol 1e-3", &target);
    assert_eq!(results.count("sdc"), 200);
    assert!(causes(&results.summary).is_empty());
}

#[test]
fn a_recording_that_lacks_a_write_passes_no_gate() {
    let program = portable_program("tests/programs/experiments.cu");
    // Float atomics may explain a difference, but only in the data that depends on them.
    for (mode, is_refused) in
        [("sound", true), ("atomics_beside_results", true), ("atomics_in_results", false)]
    {
        let folder = TestFolder::new("cpu");
        let first = folder.inject("-n 1", &["--", &program, mode]);
        let original = Recording::open(&first.folder.join("recording.wgr")).unwrap();
        let mut writer = Writer::create(&folder.path("short.wgr"), original.header()).unwrap();
        original
            .ops()
            .filter(|op| !matches!(op, Op::Write { .. }))
            .for_each(|op| writer.append(&op).unwrap());
        writer.finish().unwrap();
        let gate = folder.warpguard(&words("inject -n 20 --max-sdc 99% short.wgr"));
        if is_refused {
            gate.assert_exit(3, &["replay_differs"]);
        } else {
            gate.assert_exit(0, &["differ from those recorded"]);
        }
        assert!(causes(&folder.inject("-n 1", &["out0/recording.wgr"]).summary).is_empty());
    }
}

#[test]
fn a_judge_that_never_sees_wrong_data_passes_no_gate() {
    let (folder, program) =
        (TestFolder::new("cpu"), portable_program("tests/programs/experiments.cu"));
    let inject = |flags: &str, mode| {
        let command = format!("inject --json --judge program --group load --bit 30 {flags} --");
        folder.warpguard(&[&words(&command)[..], &[&program, mode]].concat())
    };
    inject("-n 8 --max-sdc 50%", "sound").assert_exit(1, &["--max-sdc failed"]);
    // Too few trials to call the judge blind, but the gate would pass only because of it.
    assert!(causes(&inject("-n 8", "silent").success().json()).is_empty());
    inject("-n 8 --max-sdc 50%", "silent").assert_exit(3, &["blind_judge"]);
    assert_eq!(causes(&inject("-n 24", "silent").success().json()), ["blind_judge"]);
    inject("-n 8 --max-sdc 50% --check true", "sound").assert_exit(3, &["blind_judge"]);
}
