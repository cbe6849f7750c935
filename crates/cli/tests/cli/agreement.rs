//! One fault has one outcome: in a replay and in the real program, on both devices, on any number
//! of threads.

use crate::support::{Answer, Desk, Row, on_both_devices, portable, text};
use warpguard_testkit::{program, root};

const EXAMPLES: [&str; 7] =
    ["conv2d", "matmul", "relu", "wavelet", "maxpool", "bfs", "cifar10/cifar10"];

on_both_devices!(
    replay_agrees_with_the_program_on_the_examples,
    replay_agrees_with_the_program_in_every_group,
    replay_agrees_with_the_program_on_other_memory_and_calls,
    a_fault_can_be_run_again,
);

fn example(name: &str) -> String {
    portable(&format!("examples/{name}.cu"))
}

fn replay_agrees(desk: &Desk, flags: &str, target: &[&str]) {
    let flags = format!("-n {} {flags}", desk.in_processes(100));
    let (replayed, real) =
        (desk.inject(&flags, target), desk.inject(&format!("{flags} --isolate process"), target));
    assert_eq!(real.summary["process_trials"], real.summary["trials"]);
    assert_eq!(replayed.count("not_activated"), 0);
    replayed.agrees_with(&real);
    assert!(
        replayed
            .rows
            .iter()
            .zip(&real.rows)
            .all(|(a, b)| (a.before, a.after) == (b.before, b.after))
    );
}

fn replay_agrees_with_the_program_on_the_examples(desk: &Desk) {
    EXAMPLES.iter().for_each(|name| replay_agrees(desk, "", &["--", &example(name)]));
}

fn replay_agrees_with_the_program_in_every_group(desk: &Desk) {
    for flags in [
        "fp32 --rtol 1e-3",
        "int --model two-bits",
        "load --model random",
        "pred",
        "address",
        "memory --model zero",
    ] {
        replay_agrees(desk, &format!("--group {flags}"), &["--", &example("cifar10/cifar10")]);
    }
}

fn replay_agrees_with_the_program_on_other_memory_and_calls(desk: &Desk) {
    for name in ["host_memory", "variables", "calls", "printing", "streams"] {
        replay_agrees(desk, "", &["--", &portable(&format!("tests/programs/{name}.cu"))]);
    }
    replay_agrees(desk, "", &["--", &portable("tests/programs/hazards.cu"), "pointers"]);
    replay_agrees(desk, "", &["--", &portable("tests/programs/habits.cu"), "silent"]);
}

fn a_fault_can_be_run_again(desk: &Desk) {
    let matmul = example("matmul");
    let results = desk.inject("-n 60 --seed 4", &["--", &matmul]);
    let right = desk.ask(&["run", "--", &matmul]).success().stdout;
    let recording = text(results.folder.join("recording.wgr"));
    for outcome in ["masked", "sdc", "crash"] {
        let row = results.rows.iter().find(|row| row.outcome == outcome).unwrap();
        let live = desk.ask(&["run", "--fault", &row.id, "--summary", "run.json", "--", &matmul]);
        assert_eq!(live.stdout == right, outcome == "masked", "{}", live.stderr);
        assert_eq!(live.code == 86, outcome == "crash");
        let summary: serde_json::Value =
            serde_json::from_slice(&std::fs::read(desk.path("run.json")).unwrap()).unwrap();
        assert_eq!(
            summary["fault"],
            desk.ask(&["run", "--json", "--fault", &row.id, &recording]).json()["fault"]
        );
        assert_eq!(summary["fault"]["outcome"], outcome);
        assert_eq!(summary["fault"]["value_after"], format!("{:#x}", row.after.unwrap()));
        assert!(summary["fault"]["source_file"].as_str().unwrap().ends_with("matmul.cu"));
    }
    desk.ask(&["run", "--fault", &results.rows[0].id, "--", &example("relu")])
        .fails(2, &["not a fault of this target"]);
}

#[test]
fn a_fault_that_makes_a_race_is_flagged() {
    let (desk, relu) = (Desk::new("cpu"), example("relu"));
    // Bit 10 of an address is one block further, so a store then meets that block's own.
    let results = desk.inject("-n 24 --group address --bit 10", &["--", &relu]);
    let recording = text(results.folder.join("recording.wgr"));
    let mut races = 0;
    for row in &results.rows {
        let answer = desk.ask(&["run", "--json", "--fault", &row.id, &recording]).json();
        let race = answer["fault"]["race"].as_bool().unwrap();
        assert!(!race || row.instruction.as_deref() == Some("st.global.f32"), "{row:?}");
        races += u32::from(race);
    }
    assert!(races > 0);
}

#[test]
fn the_number_of_threads_changes_nothing() {
    let (desk, network) = (Desk::new("cpu"), text(root().join("examples/cifar10/workload.toml")));
    let one = desk.inject("-n 400 --threads 1", &[&network]);
    assert_eq!(one.rows, desk.inject("-n 400 --threads 5", &[&network]).rows);
    assert_ne!(one.rows, desk.inject("-n 400 --seed 2", &[&network]).rows);
}

#[test]
#[ignore = "needs a GPU"]
fn the_devices_agree_on_each_others_recordings() {
    let (cpu, gpu) = (Desk::new("cpu"), Desk::new("cuda"));
    let hazards = portable("tests/programs/hazards.cu");
    let examples = EXAMPLES.map(|name| vec![example(name)]);
    for (command, index) in examples.into_iter().chain([vec![hazards, "pointers".into()]]).zip(0..)
    {
        let command: Vec<&str> =
            ["--"].into_iter().chain(command.iter().map(String::as_str)).collect();
        let [by_cpu, by_gpu] = [&cpu, &gpu].map(|desk| {
            let file = text(desk.path(&format!("{index}.wgr")));
            (desk.ask(&[&["record", "--out", &file], &command[..]].concat()).success().stdout, file)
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
        let by_order = |row: &Row| ["masked", "sdc"].contains(&row.outcome.as_str());
        assert!(differing.len() <= 10, "{differing:#?}");
        assert!(differing.iter().all(|(a, b)| by_order(a) && by_order(b)), "{differing:#?}");
        let is_race = |(row, _): &&(&Row, &Row)| {
            cpu.ask(&["run", "--json", "--fault", &row.id, &by_gpu.1]).json()["fault"]["race"]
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
        ["--", &portable("tests/programs/thrust.cu"), "6000"],
        ["--", &portable("tests/programs/hazards.cu"), "waits"],
    ] {
        Desk::new("cpu")
            .inject("-n 1000", &target)
            .overlaps(&Desk::new("cuda").inject("-n 1000", &target));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn guarded_kernels_give_the_results_of_a_default_build() {
    let (desk, hazards) = (Desk::new("cuda"), text(program("tests/programs/hazards.cu", &[])));
    for kernels in ["waits", "pointers", "blocks"] {
        let native = Answer::of(std::process::Command::new(&hazards).arg(kernels)).success();
        let results = desk.inject("-n 30", &["--", &hazards, kernels]);
        let masked = results.rows.iter().find(|row| row.outcome == "masked").unwrap();
        assert_eq!(
            desk.ask(&["run", "--fault", &masked.id, "--", &hazards, kernels]).success().stdout,
            native.stdout
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn triton_kernels_under_pytorch_take_faults() {
    let (desk, script) = (Desk::new("cuda"), text(root().join("tests/programs/torch_triton.py")));
    let results = desk.inject("-n 500", &["--", "python3", &script]);
    let kernels = results.summary["kernels"].as_array().unwrap();
    assert!(
        kernels.len() >= 2 && kernels.iter().all(|kernel| kernel["trials"] != 0),
        "{kernels:?}"
    );
    assert!(results.count("sdc") > 0 && results.count("masked") > 0);
    assert!((0.0..1.0).contains(&results.summary["covered"].as_f64().unwrap()));
    assert!(!results.summary["uncovered"].as_array().unwrap().is_empty());
}
