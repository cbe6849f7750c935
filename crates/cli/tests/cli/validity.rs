//! Experiments that show nothing, which every command names and a gate refuses.

use crate::support::{Desk, on_both_devices, portable, words};
use serde_json::{Value, json};
use warpguard_recording::{Op, Recording, Writer};

on_both_devices!(each_cause_is_named_and_refused, integers_that_pass_through_floats_are_not_nans);

fn causes(summary: &Value) -> Vec<&str> {
    summary["invalid"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| own["cause"].as_str().unwrap())
        .collect()
}

fn each_cause_is_named_and_refused(desk: &Desk) {
    let program = portable("tests/programs/experiments.cu");
    for (mode, cause) in [
        ("nan", "nan_reference"),
        ("no_blocks", "refused_launches"),
        ("too_much_shared", "refused_launches"),
        ("unread", "blind_judge"),
    ] {
        let results = desk.inject("-n 5", &["--", &program, mode]);
        assert_eq!(causes(&results.summary), [cause], "{mode}");
        // The recording alone tells it too.
        let recording = results.folder.join("recording.wgr");
        let ask = |command: &str| {
            desk.ask(&[&words(command)[..], &[recording.to_str().unwrap()]].concat())
        };
        assert_eq!(causes(&ask("doctor --json").success().json()), [cause]);
        for command in ["inject --max-sdc 99%", "inject --strict", "harden"] {
            ask(command).fails(3, &[cause]);
        }
    }
    for (mode, unread) in [("sound", 0.0), ("cleared", 0.5)] {
        let summary = desk.inject("-n 5 --strict", &["--", &program, mode]).summary;
        assert_eq!(
            [&summary["invalid"], &summary["unread_launches"]],
            [&json!([]), &json!(unread)]
        );
    }
}

fn integers_that_pass_through_floats_are_not_nans(desk: &Desk) {
    let target = ["--", &portable("tests/programs/experiments.cu"), "integers"];
    let results = desk.inject("-n 200 --group load --bit 1 --atol 1e-3", &target);
    assert_eq!(results.count("sdc"), 200);
    assert!(causes(&results.summary).is_empty());
}

#[test]
fn a_recording_that_lacks_a_write_passes_no_gate() {
    let desk = Desk::new("cpu");
    let first = desk.inject("-n 1", &["--", &portable("tests/programs/experiments.cu"), "sound"]);
    let original = Recording::open(&first.folder.join("recording.wgr")).unwrap();
    let mut writer = Writer::create(&desk.path("short.wgr"), original.header()).unwrap();
    original
        .ops()
        .filter(|op| !matches!(op, Op::Write { .. }))
        .for_each(|op| writer.append(&op).unwrap());
    writer.finish().unwrap();
    desk.ask(&words("inject --max-sdc 99% short.wgr")).fails(3, &["replay_differs"]);
    assert!(causes(&desk.inject("-n 1", &["out0/recording.wgr"]).summary).is_empty());
}

#[test]
fn a_judge_that_never_sees_wrong_data_passes_no_gate() {
    let (desk, program) = (Desk::new("cpu"), portable("tests/programs/experiments.cu"));
    let ask = |flags: &str, mode| {
        let command = format!("inject --json --judge program --group load --bit 30 {flags} --");
        desk.ask(&[&words(&command)[..], &[&program, mode]].concat())
    };
    ask("-n 8 --max-sdc 50%", "sound").fails(1, &["--max-sdc failed"]);
    // Too few trials to call the judge blind, but the gate would pass only because of it.
    assert!(causes(&ask("-n 8", "silent").success().json()).is_empty());
    ask("-n 8 --max-sdc 50%", "silent").fails(3, &["blind_judge"]);
    assert_eq!(causes(&ask("-n 24", "silent").success().json()), ["blind_judge"]);
    ask("-n 8 --max-sdc 50% --check true", "sound").fails(3, &["blind_judge"]);
}
