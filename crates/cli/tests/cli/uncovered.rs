//! Launches that can't be sandboxed, as a recording from a GPU holds them.

use crate::support::{TestFolder, on_both_devices, path_string};
use warpguard_recording::{Op, Opaque, Recording, Writer};
use warpguard_testkit::program;

on_both_devices!(corrupted_data_never_reaches_an_uncovered_launch);

/// Adds an opaque launch, three times as long as the others together, before the last launch.
fn with_a_library_call(folder: &TestFolder) -> &'static str {
    let first = folder.inject("-n 1", &[folder.known_workload(&["low_byte", "low_byte"], "1")]);
    let original = Recording::open(&first.folder.join("recording.wgr")).unwrap();
    let mut writer = Writer::create(&folder.path("mixed.wgr"), original.header()).unwrap();
    let mut launches = 0;
    for mut op in original.ops() {
        if let Op::Launch(launch) = &mut op {
            (launch.nanos, launches) = (500, launches + 1);
            if launches == 2 {
                let opaque = Opaque {
                    repeat: None,
                    name: "library".into(),
                    reason: "it has no PTX".into(),
                    nanos: 3000,
                    digest: None,
                };
                let input = u64::from_le_bytes(launch.params[..8].try_into().unwrap());
                writer.append(&Op::Opaque(opaque)).unwrap();
                writer.append(&Op::Effect { address: input, data: &[7; 256] }).unwrap();
            }
        }
        writer.append(&op).unwrap();
    }
    writer.finish().unwrap();
    "mixed.wgr"
}

fn corrupted_data_never_reaches_an_uncovered_launch(folder: &TestFolder) {
    let recording = with_a_library_call(folder);
    let results = folder.inject("-n 400 --group load", &[recording]);
    for row in &results.rows {
        let harm = if row.launch == 0 { "unresolved" } else { "sdc" };
        assert_eq!(row.outcome, if row.flipped() < 256 { harm } else { "masked" });
        assert_eq!(row.before == Some(0x0707_0707), row.launch == 2);
    }
    let counted = (results.count("sdc") + results.count("unresolved")) as f64 / 400.0;
    assert_eq!(
        (&results.summary["sdc_rate"]["estimate"], &results.summary["covered"]),
        (&counted.into(), &0.25.into())
    );
    assert_eq!(results.summary["uncovered"][0]["reason"], "it has no PTX");
    assert!(
        folder
            .warpguard(&["inject", "-n", "9", recording])
            .success()
            .stdout
            .contains("take 25.0% of the device time")
    );
    folder
        .warpguard(&["inject", "--strict", recording])
        .assert_exit(3, &["library: it has no PTX"]);
    let gate = |flags: &[&str]| {
        folder.warpguard(
            &[&["inject", "--max-sdc", "90%", "--group", "load", recording], flags].concat(),
        )
    };
    gate(&[]).assert_exit(3, &["uncovered", "1 launch of `library`"]);
    gate(&["--strict", "--allow-uncovered", "library"]).success();
    folder
        .warpguard(&["inject", "--kernel", "library", recording])
        .assert_exit(3, &["not covered"]);
}

#[test]
fn a_verdict_on_chosen_launches_claims_no_cover_of_the_rest() {
    let folder = TestFolder::new("cpu");
    let (partly, wholly) =
        (with_a_library_call(&folder), folder.known_workload(&["low_byte", "low_byte"], "2"));
    for (target, scope) in [
        (
            partly,
            "in the chosen launches; without a choice, faults could hit kernels that take 25.0% of the device time.",
        ),
        (wholly, "in the chosen launches.\nThat says nothing of the 1 launch"),
    ] {
        let printed =
            folder.warpguard(&["inject", "-n", "9", "--launch", "0", target]).success().stdout;
        assert!(printed.contains(scope), "{printed}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_real_program_stops_before_an_uncovered_launch_by_default() {
    let (folder, habits) =
        (TestFolder::new("cuda"), path_string(program("tests/programs/habits.cu", &[])));
    // The values that are hit never become addresses, so the kernel can't crash without a sandbox.
    let (flags, target) = ("-n 4 --group fp32 --bit 22", ["--", &habits, "graph"]);
    let replayed = folder.inject(flags, &target);
    assert_eq!(replayed.count("unresolved"), 4);
    replayed.assert_same_outcomes(&folder.inject(&format!("{flags} --isolate process"), &target));
    assert_eq!(folder.inject(&format!("{flags} --unguarded"), &target).count("sdc"), 4);
}
