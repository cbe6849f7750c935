//! `--protect duplicate`: each thread computes twice, and a launch that fails runs again.

use crate::blocks::compare_replays;
use crate::protection::{FEATURES, assert_all_protected, run_features};
use crate::support::{TestFolder, in_parallel, on_both_devices, portable_program, words};
use std::process::Command;
use warpguard_testkit::{assemble, ptx, sample, tool};

on_both_devices!(
    programs_without_a_fault_are_unchanged,
    a_launch_that_runs_again_gives_the_right_result,
    what_cannot_run_again_is_detected,
    the_examples_lose_their_corruptions,
    harden_takes_it_only_where_diversity_is_given_up
);

const FLAGS: &str = "--protect duplicate";

fn programs_without_a_fault_are_unchanged(folder: &TestFolder) {
    // Unlike replicas, the two results agree in any order of the atomics.
    let features =
        FEATURES.replace("printing", "float_atomics warps large_blocks approximate unordered");
    let (output, summary) = run_features(folder, FLAGS, &features);
    assert_eq!(output.success().stdout, "ok\n");
    assert_all_protected(FLAGS, &summary);
    run_features(folder, FLAGS, "printing").0.assert_exit(3, &["it prints", "dmr"]);

    let program = portable_program("tests/programs/reruns.cu");
    for kind in ["in_place", "carry", "call"] {
        let plain = folder.run("", &["--", &program, kind]).0.success().stdout;
        assert_eq!(folder.run(FLAGS, &["--", &program, kind]).0.success().stdout, plain);
    }
    let plain = folder.run("", &["--", &program, "in_place"]).0.success().stdout;
    assert_eq!(folder.run_with_stops(FLAGS, &[&program, "in_place"]).1.stdout, plain);
}

fn a_launch_that_runs_again_gives_the_right_result(folder: &TestFolder) {
    let program = portable_program("tests/programs/reruns.cu");
    let entry = |(name, protect)| format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\n");
    folder.write("plan.toml", [("mix", "dmr"), ("accumulate", "duplicate")].map(entry).concat());
    let alone = ["chain", "in_place", "neighbour", "count", "call", "carry", "shrink"]
        .map(|kind| (kind, FLAGS));
    in_parallel(alone.into_iter().chain([("in_place", "--plan plan.toml")]), |(kind, flags)| {
        let results = folder.inject(&format!("{flags} -n 300"), &["--", &program, kind]);
        let wrong: Vec<_> = results
            .rows
            .iter()
            .filter(|row| ["sdc", "detected"].contains(&&*row.outcome))
            .collect();
        assert!(wrong.is_empty() && results.count("corrected") > 80, "{kind} {flags}: {wrong:#?}");
    });
    for kind in ["predicated", "shrink"] {
        let results =
            folder.inject(&format!("{FLAGS} --group pred -n 150"), &["--", &program, kind]);
        assert_eq!(results.count("corrected") + results.count("masked"), 150, "{kind}");
    }
    // A real run has other moments at which it checks.
    let (flags, target) =
        (format!("{FLAGS} -n {}", folder.process_trials(30)), ["--", &program, "in_place"]);
    let replayed = compare_replays(folder, &flags, &target).0;
    folder.inject(&format!("{flags} --isolate process"), &target).assert_same_outcomes(&replayed);
}

fn what_cannot_run_again_is_detected(folder: &TestFolder) {
    let program = portable_program("tests/programs/reruns.cu");
    for (flags, kind) in ["stray", "take", "fill", "saturate"]
        .map(|kind| ("", kind))
        .into_iter()
        .chain([("--retries 0", "in_place")])
    {
        let results = folder.inject(&format!("{FLAGS} {flags} -n 150"), &["--", &program, kind]);
        assert_eq!(results.count("sdc"), 0, "{kind}");
        let row = results.rows.iter().find(|row| row.outcome == "detected").unwrap();
        let (output, _) =
            folder.run(&format!("{FLAGS} {flags} --fault {}", row.id), &["--", &program, kind]);
        output.assert_exit(86, &["got two different results"]);
    }
}

fn the_examples_lose_their_corruptions(folder: &TestFolder) {
    let examples = [
        ("relu", "300"),
        ("conv2d", "20"),
        ("matmul", "17"),
        ("wavelet", "300"),
        ("bfs", "64"),
        ("cifar10/cifar10", "1"),
    ];
    for (name, size) in sample(2, examples) {
        let target = ["--", &portable_program(&format!("examples/{name}.cu")), size];
        for group in ["gp", "pred"] {
            let results = folder.inject(&format!("{FLAGS} --group {group} -n 300"), &target);
            assert!(
                results.count("sdc") == 0 && results.count("corrected") > 30,
                "{name} {group}: {}",
                results.summary
            );
        }
    }
}

fn harden_takes_it_only_where_diversity_is_given_up(folder: &TestFolder) {
    let program = portable_program("examples/relu.cu");
    let harden = |flags: &str| {
        let output = folder
            .warpguard(&words(&format!(
                "harden --target 50% -n 200 --out out {flags} -- {program} 256"
            )))
            .success();
        let summary: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.path("out/harden.json")).unwrap())
                .unwrap();
        (summary["model"]["kernels"][0]["offers"].to_string().contains("duplicate"), output.stdout)
    };
    assert_eq!([harden("").0, harden("--cheapest").0], [false, true]);
    assert!(harden(FLAGS).1.contains("in the same lane"));
    let (_, summary) = folder.run("--plan out/plan.toml", &["--", &program]);
    assert_eq!(summary["protection"][0]["protect"], "duplicate");
}

/// `ptxas` merges what it can see to be equal, which would leave nothing to compare.
#[test]
fn the_machine_code_has_both_computations() {
    let folder = TestFolder::new("cpu");
    for (name, opcodes) in
        [("relu", " FMNMX"), ("conv2d", " FFMA"), ("matmul", " FFMA"), ("maxpool", " FMNMX")]
    {
        folder.write("k.ptx", ptx(format!("examples/{name}.cu"), &[]));
        let [plain, twice] = ["", FLAGS].map(|flags| {
            let output = folder
                .warpguard(&words(&format!("ptx k.ptx --pass place {flags}")))
                .success()
                .stdout;
            // Without unrolling, each instruction of the PTX appears once.
            let rolled =
                output.replacen(".address_size 64", ".address_size 64\n.pragma \"nounroll\";", 1);
            folder.write("k.cubin", assemble(&rolled, "sm_90").unwrap());
            let listing = Command::new(tool(&["nvdisasm"])).arg(folder.path("k.cubin")).output();
            String::from_utf8(listing.unwrap().stdout).unwrap()
        });
        for opcode in [opcodes, " LDG"] {
            let [plain, twice] = [&plain, &twice].map(|listing| listing.matches(opcode).count());
            assert!(
                plain > 0 && twice >= 2 * plain,
                "{name} has{opcode} {plain} and {twice} times"
            );
        }
    }
}

#[test]
fn ptxas_takes_every_kind_of_kernel() {
    let folder = TestFolder::new("cpu");
    let sources = [
        ("tests/programs/reruns.cu", "-G"),
        ("tests/programs/reruns.cu", "-lineinfo"),
        ("examples/gemm.cu", "-arch=sm_80"),
        ("tests/programs/halves.cu", "-arch=sm_80"),
    ];
    for (source, build) in sample(2, sources) {
        folder.write("k.ptx", ptx(source, &[build]));
        for pass in ["place", "inject"] {
            let output =
                folder.warpguard(&words(&format!("ptx k.ptx {FLAGS} --pass {pass}"))).success();
            assemble(&output.stdout, "sm_90").unwrap_or_else(|error| panic!("{source}: {error}"));
        }
    }
}
