//! Permanent and intermittent faults.

use crate::support::{Row, TestFolder, in_parallel, on_both_devices, portable_program, words};

on_both_devices!(
    a_broken_lane_hits_every_warp,
    a_fault_can_be_aimed_at_an_sm_a_lane_and_an_opcode,
    an_intermittent_fault_is_active_in_its_share_of_runs,
    a_fault_waits_for_the_kernel_that_uses_its_opcode,
    only_diverse_schemes_stop_a_broken_lane,
    replay_agrees_with_the_program,
);

/// The lane that a trial's fault is in, according to its ID.
fn lane(row: &Row) -> u32 {
    row.id.split('.').find_map(|part| part.strip_prefix("lane")?.parse().ok()).unwrap()
}

/// With a block for each SM and more, a GPU's scheduler can't move the work off the broken one.
const GRID: &str = "1024";

fn a_broken_lane_hits_every_warp(folder: &TestFolder) {
    let target = [folder.known_workload(&["low_byte"], "1")];
    let flags = "--duration permanent --group load -n 400";
    let flipped = folder.inject(flags, &target);
    for row in flipped.rows.iter().filter(|row| row.outcome != "not_activated") {
        let shows = row.flipped() < 0x100;
        assert_eq!((&*row.outcome, row.elements), if shows { ("sdc", 2) } else { ("masked", 0) });
    }
    // Thread t loads t + 1, which is even in the odd lanes.
    for (model, harmed) in [("stuck-1", 1), ("stuck-0", 0)] {
        let stuck = folder.inject(&format!("{flags} --model {model} --bit 0"), &target);
        assert!(stuck.count("sdc") > 0);
        for row in stuck.rows.iter().filter(|row| row.outcome != "not_activated") {
            assert_eq!(row.outcome == "sdc", lane(row) % 2 == harmed, "{row:?}");
        }
    }
    if folder.device == "cpu" {
        assert_eq!((&flipped.summary["sites"], flipped.count("not_activated")), (&32.into(), 0));
        let all = folder
            .inject("--duration permanent -n 1", &[folder.known_workload(&["low_byte"], "3")]);
        assert_eq!(all.summary["sites"], 3 * 32 * 5, "three SMs and five opcodes");
    }
}

fn a_fault_can_be_aimed_at_an_sm_a_lane_and_an_opcode(folder: &TestFolder) {
    let target = [folder.known_workload(&["low_byte"], GRID)];
    let aimed = folder.inject("--duration permanent --sm 2 --lane 7 --opcode ^and -n 20", &target);
    assert_eq!(aimed.summary["sites"], 1);
    for row in &aimed.rows {
        assert!(row.id.contains(".sm2.") && lane(row) == 7, "{row:?}");
        assert_eq!(row.instruction.as_deref(), Some("and.b32"));
    }
    for (flags, message) in
        [("--sm 2", "aim a fault that lasts"), ("--duration permanent --opcode fma", "--opcode")]
    {
        let command = format!("inject {flags} {}", target[0]);
        folder.warpguard(&words(&command)).assert_exit(2, &[message]);
    }
}

fn an_intermittent_fault_is_active_in_its_share_of_runs(folder: &TestFolder) {
    let flags = "--duration intermittent --active 25% --group load -n 1000";
    let once = folder.inject(flags, &[folder.known_workload(&["low_byte"], "1")]);
    let thrice = folder.inject(flags, &[folder.known_workload(&["low_byte"; 3], "1")]);
    assert!(thrice.rows.iter().any(|row| row.launch == 2));
    if folder.device == "cpu" {
        once.assert_rate("not_activated", 0.75);
        thrice.assert_rate("not_activated", 0.75f64.powi(3));
        // Only the last launch's result is read, and 8 of the 32 bits show.
        thrice.assert_rate("sdc", 0.25 * 0.25);
    }
}

fn a_fault_waits_for_the_kernel_that_uses_its_opcode(folder: &TestFolder) {
    let target = [folder.known_workload(&["countdown", "formats", "countdown", "low_byte"], GRID)];
    let results = folder.inject("--duration permanent --group load -n 20", &target);
    assert!(results.rows.iter().all(|row| row.launch == 3 && row.outcome != "not_activated"));
    assert_eq!(results.summary["kernels"][2]["trials"], 20);
}

fn only_diverse_schemes_stop_a_broken_lane(folder: &TestFolder) {
    let size = if folder.device == "cpu" { "2048" } else { "262144" };
    let target = ["--", &portable_program("examples/relu.cu"), size];
    let schemes = ["serial", "rmt-thread-x", "half", "srrs"];
    let protections = schemes.into_iter().flat_map(|scheme| [("dmr", scheme), ("tmr", scheme)]);
    in_parallel(protections, |(protect, scheme)| {
        let flags = format!("--duration permanent -n 300 --protect {protect} --scheme {scheme}");
        let results = folder.inject(&format!("{flags} --vote host"), &target);
        let silent = results.count("sdc") + results.count("unresolved");
        match scheme {
            "half" | "srrs" => {
                assert_eq!(silent, 0, "{flags}");
                assert!(results.count("detected") + results.count("corrected") > 20, "{flags}");
            }
            "serial" if folder.device == "cuda" => {}
            _ => assert!(silent > 20, "{flags}"),
        }
    });
}

fn replay_agrees_with_the_program(folder: &TestFolder) {
    let target = ["--", &portable_program("examples/wavelet.cu"), "300"];
    for flags in ["--duration permanent", "--duration intermittent --active 0.5 --protect dmr"] {
        let replayed = folder.inject(&format!("-n 40 {flags}"), &target);
        let real = folder.inject(&format!("-n 40 {flags} --isolate process"), &target);
        assert_eq!(real.summary["process_trials"], 40);
        if folder.device == "cuda" {
            replayed.assert_intervals_overlap(&real);
            continue;
        }
        replayed.assert_same_outcomes(&real);
        let protection = flags.split_once(" --protect").map_or("", |_| "--protect dmr");
        let row = replayed.rows.iter().find(|row| row.elements > 0 || row.outcome == "corrected");
        let Row { id, outcome, .. } = row.unwrap();
        let (_, summary) = folder.run(&format!("--fault {id} {protection}"), &target);
        assert_eq!(summary["fault"]["outcome"], **outcome);
    }
}

#[test]
fn a_campaign_resumes_with_the_same_faults() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte", "formats"], "2");
    let whole = folder.inject("--duration permanent -n 60", &[target]);
    let resume = |trials| {
        folder.warpguard(&words(&format!(
            "inject --json --out twice --duration permanent -n {trials} {target}"
        )))
    };
    resume(25).success();
    whole.assert_same_outcomes(&crate::support::Results::read(
        &resume(60).success().stdout,
        &folder.path("twice"),
    ));
    folder.warpguard(&words("report twice --out twice.html")).success();
    assert!(
        std::fs::read_to_string(folder.path("twice.html")).unwrap().contains("bit (permanent)")
    );
    folder
        .warpguard(&["inject", "--out", "twice", target])
        .assert_exit(2, &["--duration permanent"]);
    folder.warpguard(&["inject", "--out", "once", "-n", "1", target]).success();
    folder
        .warpguard(&words(&format!("inject --out once --duration permanent {target}")))
        .assert_exit(2, &["--duration transient"]);
}

#[test]
fn flags_that_contradict_are_refused() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "1");
    for (command, remedy) in [
        ("inject --model stuck-0", "add --duration"),
        ("inject --active 5%", "--duration intermittent"),
        ("inject --duration intermittent --active 0.001", "whole percentage"),
        ("inject --duration permanent --group memory", "another --group"),
        ("inject --duration permanent --launch 0..1", "leave out --launch"),
        ("inject --duration permanent --margin 5% --shard 0/2", "give -n"),
        ("inject --duration permanent --kernel low", "add --protect"),
        ("harden --duration permanent", "inject --plan"),
    ] {
        folder.warpguard(&words(&format!("{command} {target}"))).assert_exit(2, &[remedy]);
    }
}
