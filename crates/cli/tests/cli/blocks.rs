//! Block replay gives each trial the same result as launch replay.

use crate::generated::workload;
use crate::support::{
    Results, Row, TestFolder, every_protection, in_parallel, on_both_devices, portable_program,
    words,
};
use warpguard_testkit::{assemble, sample, scaled};

on_both_devices!(
    the_examples_agree,
    other_memory_calls_and_judges_agree,
    slow_generated_kernels_agree_in_blocks_launches_and_shards,
    protected_programs_agree
);

pub const FAULTS: [&str; 6] =
    ["gp", "address", "int --model random", "load --model two-bits --rtol 1e-4", "pred", "memory"];

/// Runs a campaign with block replay and with launch replay, and checks that they agree.
/// Returns the first one's results, and the share of its trials that block replay settled.
#[track_caller]
pub fn compare_replays(folder: &TestFolder, flags: &str, target: &[&str]) -> (Results, f64) {
    let blocks = folder.inject(flags, target);
    let launches = folder.inject(&format!("{flags} --isolate launch"), target);
    let count =
        |results: &Results, path: &str| results.summary[format!("{path}_trials")].as_u64().unwrap();
    let trials = blocks.rows.len() as u64;
    assert_eq!(
        ["block", "parallel", "launch", "process"]
            .map(|path| count(&blocks, path))
            .iter()
            .sum::<u64>(),
        trials
    );
    assert_eq!((count(&launches, "block"), launches.rows.len() as u64), (0, trials));
    assert_same_trials(folder, &blocks, &launches, &format!("{flags} {target:?}"));
    let share = count(&blocks, "block") as f64 / trials as f64;
    (blocks, share)
}

/// Asserts that two campaigns have the same trials.
///
/// On a GPU, a fault that sends a thread to another's data makes a race, which differs from run to
/// run. So there a few trials may differ, but not in whether they run to their end.
#[track_caller]
pub fn assert_same_trials(folder: &TestFolder, first: &Results, second: &Results, what: &str) {
    let key = |row: &Row| (row.id.clone(), row.outcome.clone(), row.before, row.after);
    let pairs = first.rows.iter().zip(&second.rows);
    let differing: Vec<_> = pairs
        .filter(|(a, b)| if folder.device == "cpu" { a != b } else { key(a) != key(b) })
        .collect();
    let racy = |(a, b): &(&Row, &Row)| {
        let ran_through = |row: &Row| !["crash", "hang"].contains(&row.outcome.as_str());
        (&a.id, a.before) == (&b.id, b.before) && ran_through(a) && ran_through(b)
    };
    let allowed = if folder.device == "cpu" { 0 } else { first.rows.len() / 50 };
    assert!(differing.len() <= allowed && differing.iter().all(racy), "{what}: {differing:#?}");
}

fn the_examples_agree(folder: &TestFolder) {
    for name in
        sample(3, ["conv2d", "matmul", "relu", "wavelet", "maxpool", "cifar10/cifar10", "bfs"])
    {
        let program = portable_program(&format!("examples/{name}.cu"));
        let images = name.contains("cifar").then_some("8");
        let (_, share) = compare_replays(
            folder,
            "-n 1000",
            &["--", &program].into_iter().chain(images).collect::<Vec<_>>(),
        );
        // In `bfs`, several blocks mark the same nodes, so block replay settles fewer trials.
        let expected = if name == "bfs" { 0.1..0.9 } else { 0.85..1.0 };
        assert!(expected.contains(&share) || name == "matmul" && share == 1.0, "{name}: {share}");
    }
}

fn other_memory_calls_and_judges_agree(folder: &TestFolder) {
    let relay = portable_program("tests/programs/relay.cu");
    for faults in sample(2, FAULTS.iter().filter(|faults| **faults != "pred")) {
        let (_, share) =
            compare_replays(folder, &format!("-n 600 --group {faults}"), &["--", &relay]);
        assert!(share > 0.5, "{faults}: {share}");
    }
    let (judged, _) = compare_replays(folder, "-n 40 --judge program", &["--", &relay]);
    assert!(judged.summary["process_trials"] != 0 && judged.summary["block_trials"] != 0);
    // This program's registered memory lies elsewhere in each run, unless the system lets us fix
    // its address. So both campaigns use one recording.
    let shared = portable_program("tests/programs/host_memory.cu");
    folder.warpguard(&["record", "--out", "shared.wgr", "--", &shared]).success();
    compare_replays(folder, "-n 400", &["shared.wgr"]);
    for name in sample(1, ["variables", "calls", "printing", "streams"]) {
        compare_replays(
            folder,
            "-n 400",
            &["--", &portable_program(&format!("tests/programs/{name}.cu"))],
        );
    }
}

fn slow_generated_kernels_agree_in_blocks_launches_and_shards(folder: &TestFolder) {
    let seeds = std::env::var("WARPGUARD_SEEDS")
        .map_or(if folder.device == "cpu" { scaled(12, 48) } else { 6 }, |seeds| {
            seeds.parse().unwrap()
        });
    let shares = std::sync::Mutex::new(Vec::new());
    in_parallel(0..seeds, |seed| {
        let name = workload(folder, seed);
        let protection = every_protection().nth(seed as usize / 2 % 22).filter(|_| seed % 4 == 3);
        // A scheme may refuse a kernel.
        let protection =
            protection.filter(|flags| folder.run(flags, &[&name]).0.code == 0).unwrap_or_default();
        let flags = format!("-n 400 --group {} {protection}", FAULTS[seed as usize / 4 % 6]);
        let (whole, share) = compare_replays(folder, &flags, &[&name]);
        shares.lock().unwrap().push(share);
        for index in 0..2 {
            folder
                .warpguard(&words(&format!(
                    "inject {flags} --shard {index}/2 --out s{seed}/%r {name}"
                )))
                .success();
        }
        let merged =
            folder.warpguard(&words(&format!("merge --json --out m{seed} s{seed}"))).success();
        assert_same_trials(
            folder,
            &Results::read(&merged.stdout, &folder.path(&format!("m{seed}"))),
            &whole,
            &name,
        );
    });
    let shares = shares.into_inner().unwrap();
    assert!(shares.iter().sum::<f64>() > 0.4 * seeds as f64, "{shares:?}");
}

fn protected_programs_agree(folder: &TestFolder) {
    let relay = portable_program("tests/programs/relay.cu");
    let options = ["", "--guard", "--sphere outputs", "--kernel smooth", "--vote host", "--eager"];
    let others =
        ["--retries 0", "--group memory", "--group address", "--sphere outputs --group memory"];
    let each = every_protection()
        .zip(options.iter().cycle())
        .map(|(protection, more)| format!("{protection} {more}"));
    let plan = |name, protect| {
        format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\nscheme = 'serial'\n")
    };
    folder.write(
        "plan.toml",
        [plan("fill", "none"), plan("smooth", "dmr"), plan("pack", "tmr")].concat(),
    );
    let all = each
        .chain(others.map(|option| format!("--protect dmr {option}")))
        .chain(["--plan plan.toml".into()]);
    in_parallel(sample(8, all), |flags| {
        let (results, share) = compare_replays(folder, &format!("-n 400 {flags}"), &["--", &relay]);
        assert!(share > 0.1 || flags.contains("cpu"), "{flags}: {share}");
        let found = results.count("corrected") + results.count("detected");
        assert_eq!(found == 0, flags.contains("outputs --group memory"), "{flags}");
    });
}

#[test]
fn blocks_that_communicate_are_replayed_in_whole_launches() {
    let (folder, hazards) = (TestFolder::new("cpu"), portable_program("tests/programs/hazards.cu"));
    assert_eq!(folder.inject("-n 100", &["--", &hazards, "blocks"]).summary["block_trials"], 0);
    // All three blocks write the same words.
    let known = folder.known_workload(&["low_byte"], "3");
    assert_eq!(compare_replays(&folder, "-n 100", &[known]).1, 0.0);
}

#[test]
fn ptxas_accepts_the_builds_for_block_replay() {
    let folder = TestFolder::new("cpu");
    workload(&folder, 5);
    folder.write("relay.ptx", warpguard_testkit::ptx("tests/programs/relay.cu", &["-G"]));
    for flags in sample(
        2,
        [
            "5.ptx",
            "relay.ptx",
            "5.ptx --protect tmr --scheme half",
            "5.ptx --protect dmr --scheme reshape",
        ],
    ) {
        for pass in ["survey", "jobs", "views"]
            .into_iter()
            .filter(|pass| *pass != "views" || !flags.contains("protect"))
        {
            let output =
                folder.warpguard(&words(&format!("ptx {flags} --pass {pass}"))).success().stdout;
            for target in ["sm_75", "sm_90"] {
                assemble(&output, target).unwrap_or_else(|error| panic!("{flags} {pass}: {error}"));
            }
        }
    }
}
