//! One fault has one outcome: in a replay and in the real program, on both devices, on any number
//! of threads.

use crate::support::{
    CommandOutput, Row, TestFolder, on_both_devices, path_string, portable_program,
};
use warpguard_testkit::{program, root, sample, scaled};

const EXAMPLES: [&str; 7] =
    ["conv2d", "matmul", "relu", "wavelet", "maxpool", "bfs", "cifar10/cifar10"];

on_both_devices!(
    replay_agrees_with_the_program_on_the_examples,
    replay_agrees_with_the_program_in_every_group,
    slow_replay_agrees_with_the_program_on_other_memory_and_calls,
    a_fault_can_be_run_again,
);

fn example(name: &str) -> String {
    portable_program(&format!("examples/{name}.cu"))
}

fn check_replay_agrees(folder: &TestFolder, flags: &str, target: &[&str]) {
    let flags = format!("-n {} {flags}", folder.process_trials(scaled(50, 100)));
    let (replayed, real) = (
        folder.inject(&flags, target),
        folder.inject(&format!("{flags} --isolate process"), target),
    );
    assert_eq!(real.summary["process_trials"], real.summary["trials"]);
    assert_eq!(replayed.count("not_activated"), 0);
    replayed.assert_same_outcomes(&real);
    assert!(
        replayed
            .rows
            .iter()
            .zip(&real.rows)
            .all(|(a, b)| (a.before, a.after) == (b.before, b.after))
    );
}

fn replay_agrees_with_the_program_on_the_examples(folder: &TestFolder) {
    sample(2, EXAMPLES).for_each(|name| check_replay_agrees(folder, "", &["--", &example(name)]));
}

fn replay_agrees_with_the_program_in_every_group(folder: &TestFolder) {
    for flags in sample(
        2,
        [
            "fp32 --rtol 1e-3",
            "int --model two-bits",
            "load --model random",
            "pred",
            "address",
            "memory --model zero",
        ],
    ) {
        check_replay_agrees(
            folder,
            &format!("--group {flags}"),
            &["--", &example("cifar10/cifar10")],
        );
    }
}

fn slow_replay_agrees_with_the_program_on_other_memory_and_calls(folder: &TestFolder) {
    for name in sample(1, ["host_memory", "variables", "calls", "printing", "streams"]) {
        check_replay_agrees(
            folder,
            "",
            &["--", &portable_program(&format!("tests/programs/{name}.cu"))],
        );
    }
    check_replay_agrees(
        folder,
        "",
        &["--", &portable_program("tests/programs/hazards.cu"), "pointers"],
    );
    check_replay_agrees(
        folder,
        "",
        &["--", &portable_program("tests/programs/habits.cu"), "silent"],
    );
}

fn a_fault_can_be_run_again(folder: &TestFolder) {
    let matmul = example("matmul");
    let results = folder.inject("-n 60 --seed 4", &["--", &matmul]);
    let expected = folder.warpguard(&["run", "--", &matmul]).success().stdout;
    let recording = path_string(results.folder.join("recording.wgr"));
    for outcome in ["masked", "sdc", "crash"] {
        let row = results.rows.iter().find(|row| row.outcome == outcome).unwrap();
        let live =
            folder.warpguard(&["run", "--fault", &row.id, "--summary", "run.json", "--", &matmul]);
        assert_eq!(live.stdout == expected, outcome == "masked", "{}", live.stderr);
        assert_eq!(live.code == 86, outcome == "crash");
        let summary: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.path("run.json")).unwrap()).unwrap();
        assert_eq!(
            summary["fault"],
            folder.warpguard(&["run", "--json", "--fault", &row.id, &recording]).json()["fault"]
        );
        assert_eq!(summary["fault"]["outcome"], outcome);
        assert_eq!(summary["fault"]["value_after"], format!("{:#x}", row.after.unwrap()));
        assert!(summary["fault"]["source_file"].as_str().unwrap().ends_with("matmul.cu"));
    }
    folder
        .warpguard(&["run", "--fault", &results.rows[0].id, "--", &example("relu")])
        .assert_exit(2, &["not a fault of this target"]);
}

#[test]
fn a_fault_that_makes_a_race_is_flagged() {
    let (folder, relu) = (TestFolder::new("cpu"), example("relu"));
    // Bit 10 of an address is one block further, so a store then races with that block's store.
    let results = folder.inject("-n 24 --group address --bit 10", &["--", &relu]);
    let recording = path_string(results.folder.join("recording.wgr"));
    let mut races = 0;
    for row in &results.rows {
        let output = folder.warpguard(&["run", "--json", "--fault", &row.id, &recording]).json();
        let race = output["fault"]["race"].as_bool().unwrap();
        assert!(!race || row.instruction.as_deref() == Some("st.global.f32"), "{row:?}");
        races += u32::from(race);
    }
    assert!(races > 0);
}

#[test]
fn the_number_of_threads_changes_nothing() {
    let (folder, network) =
        (TestFolder::new("cpu"), path_string(root().join("examples/cifar10/workload.toml")));
    let one = folder.inject("-n 400 --threads 1", &[&network]);
    assert_eq!(one.rows, folder.inject("-n 400 --threads 5", &[&network]).rows);
    assert_ne!(one.rows, folder.inject("-n 400 --seed 2", &[&network]).rows);
}

#[test]
#[ignore = "needs a GPU"]
fn the_devices_agree_on_each_others_recordings() {
    let (cpu, gpu) = (TestFolder::new("cpu"), TestFolder::new("cuda"));
    let hazards = portable_program("tests/programs/hazards.cu");
    let examples = EXAMPLES.map(|name| vec![example(name)]);
    for (command, index) in examples.into_iter().chain([vec![hazards, "pointers".into()]]).zip(0..)
    {
        let command: Vec<&str> =
            ["--"].into_iter().chain(command.iter().map(String::as_str)).collect();
        let [by_cpu, by_gpu] = [&cpu, &gpu].map(|folder| {
            let file = path_string(folder.path(&format!("{index}.wgr")));
            (
                folder
                    .warpguard(&[&["record", "--out", &file], &command[..]].concat())
                    .success()
                    .stdout,
                file,
            )
        });
        assert_eq!(by_cpu.0, by_gpu.0);
        let (on_cpu, on_gpu) =
            (cpu.inject("-n 1000", &[&by_gpu.1]), gpu.inject("-n 1000", &[&by_cpu.1]));
        // A note would say that the results are not the recorded ones.
        assert_eq!(
            [&on_cpu, &on_gpu].map(|results| results.summary["notes"].to_string()),
            ["[]"; 2]
        );
        // A fault that sends one thread to another's data makes a race, which either may win.
        let differing = on_cpu.rows.iter().zip(&on_gpu.rows).filter(|(a, b)| {
            assert_eq!((&a.id, a.before, a.after), (&b.id, b.before, b.after));
            a.outcome != b.outcome
        });
        let differing: Vec<_> = differing.collect();
        let depends_on_order = |row: &Row| ["masked", "sdc"].contains(&row.outcome.as_str());
        assert!(differing.len() <= 10, "{differing:#?}");
        assert!(
            differing.iter().all(|(a, b)| depends_on_order(a) && depends_on_order(b)),
            "{differing:#?}"
        );
        let is_race = |(row, _): &&(&Row, &Row)| {
            cpu.warpguard(&["run", "--json", "--fault", &row.id, &by_gpu.1]).json()["fault"]["race"]
                == true
        };
        let races = differing.iter().filter(is_race).count();
        println!("{command:?}: {} differ, {races} of them in another order too", differing.len());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_devices_agree_within_the_intervals_where_scheduling_matters() {
    for target in [
        ["--", &portable_program("tests/programs/thrust.cu"), "6000"],
        ["--", &portable_program("tests/programs/hazards.cu"), "waits"],
    ] {
        TestFolder::new("cpu")
            .inject("-n 1000", &target)
            .assert_intervals_overlap(&TestFolder::new("cuda").inject("-n 1000", &target));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn sandboxed_kernels_give_the_results_of_a_default_build() {
    let (folder, hazards) =
        (TestFolder::new("cuda"), path_string(program("tests/programs/hazards.cu", &[])));
    for kernels in ["waits", "pointers", "blocks"] {
        let native = CommandOutput::of(std::process::Command::new(&hazards).arg(kernels)).success();
        let results = folder.inject("-n 30", &["--", &hazards, kernels]);
        let masked = results.rows.iter().find(|row| row.outcome == "masked").unwrap();
        assert_eq!(
            folder
                .warpguard(&["run", "--fault", &masked.id, "--", &hazards, kernels])
                .success()
                .stdout,
            native.stdout
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn triton_kernels_under_pytorch_take_faults() {
    let (folder, script) =
        (TestFolder::new("cuda"), path_string(root().join("tests/programs/torch_triton.py")));
    let results = folder.inject("-n 500", &["--", "python3", &script]);
    let kernels = results.summary["kernels"].as_array().unwrap();
    assert!(
        kernels.len() >= 2 && kernels.iter().all(|kernel| kernel["trials"] != 0),
        "{kernels:?}"
    );
    assert!(results.count("sdc") > 0 && results.count("masked") > 0);
    assert!((0.0..1.0).contains(&results.summary["covered"].as_f64().unwrap()));
    assert!(!results.summary["uncovered"].as_array().unwrap().is_empty());
}
