//! Block replay gives each trial what launch replay does.

use crate::generated::workload;
use crate::support::{
    Desk, Results, Row, every_protection, on_both_devices, portable, side_by_side, words,
};
use warpguard_testkit::assemble;

on_both_devices!(
    the_examples_agree,
    other_memory_calls_and_judges_agree,
    generated_kernels_agree_in_blocks_launches_and_shards,
    protected_programs_agree
);

const FAULTS: [&str; 6] =
    ["gp", "address", "int --model random", "load --model two-bits --rtol 1e-4", "pred", "memory"];

/// Gives the campaign by blocks, and the share of its trials that they settled.
#[track_caller]
fn agree(desk: &Desk, flags: &str, target: &[&str]) -> (Results, f64) {
    let blocks = desk.inject(flags, target);
    let launches = desk.inject(&format!("{flags} --isolate launch"), target);
    let count =
        |results: &Results, path: &str| results.summary[format!("{path}_trials")].as_u64().unwrap();
    let trials = blocks.rows.len() as u64;
    assert_eq!(
        ["block", "launch", "process"].map(|own| count(&blocks, own)).iter().sum::<u64>(),
        trials
    );
    assert_eq!((count(&launches, "block"), launches.rows.len() as u64), (0, trials));
    same(desk, &blocks, &launches, &format!("{flags} {target:?}"));
    let share = count(&blocks, "block") as f64 / trials as f64;
    (blocks, share)
}

/// On a GPU, a fault that sends a thread to another's data makes a race, which differs from run to
/// run. So there a few trials may differ, but not in whether they run to their end.
#[track_caller]
fn same(desk: &Desk, first: &Results, second: &Results, what: &str) {
    let key = |row: &Row| (row.id.clone(), row.outcome.clone(), row.before, row.after);
    let pairs = first.rows.iter().zip(&second.rows);
    let differing: Vec<_> = pairs
        .filter(|(a, b)| if desk.device == "cpu" { a != b } else { key(a) != key(b) })
        .collect();
    let racy = |(a, b): &(&Row, &Row)| {
        let ran_through = |row: &Row| !["crash", "hang"].contains(&row.outcome.as_str());
        (&a.id, a.before) == (&b.id, b.before) && ran_through(a) && ran_through(b)
    };
    let allowed = if desk.device == "cpu" { 0 } else { first.rows.len() / 50 };
    assert!(differing.len() <= allowed && differing.iter().all(racy), "{what}: {differing:#?}");
}

fn the_examples_agree(desk: &Desk) {
    for name in ["conv2d", "matmul", "relu", "wavelet", "maxpool", "cifar10/cifar10", "bfs"] {
        let program = portable(&format!("examples/{name}.cu"));
        let images = name.contains("cifar").then_some("8");
        let (_, share) =
            agree(desk, "-n 1000", &["--", &program].into_iter().chain(images).collect::<Vec<_>>());
        // In the search, blocks mark the same nodes.
        let expected = if name == "bfs" { 0.1..0.9 } else { 0.85..1.0 };
        assert!(expected.contains(&share) || name == "matmul" && share == 1.0, "{name}: {share}");
    }
}

fn other_memory_calls_and_judges_agree(desk: &Desk) {
    let relay = portable("tests/programs/relay.cu");
    for faults in FAULTS.iter().filter(|own| **own != "pred") {
        let (_, share) = agree(desk, &format!("-n 600 --group {faults}"), &["--", &relay]);
        assert!(share > 0.5, "{faults}: {share}");
    }
    let (judged, _) = agree(desk, "-n 40 --judge program", &["--", &relay]);
    assert!(judged.summary["process_trials"] != 0 && judged.summary["block_trials"] != 0);
    // Its registered memory lies elsewhere in each run, unless the system lets us fix that.
    let shared = portable("tests/programs/host_memory.cu");
    desk.ask(&["record", "--out", "shared.wgr", "--", &shared]).success();
    agree(desk, "-n 400", &["shared.wgr"]);
    for name in ["variables", "calls", "printing", "streams"] {
        agree(desk, "-n 400", &["--", &portable(&format!("tests/programs/{name}.cu"))]);
    }
}

fn generated_kernels_agree_in_blocks_launches_and_shards(desk: &Desk) {
    let seeds = std::env::var("WARPGUARD_SEEDS")
        .map_or(if desk.device == "cpu" { 48 } else { 6 }, |own| own.parse().unwrap());
    let shares = std::sync::Mutex::new(Vec::new());
    side_by_side(0..seeds, |seed| {
        let name = workload(desk, seed);
        let protection = every_protection().nth(seed as usize / 2 % 22).filter(|_| seed % 4 == 3);
        // A scheme may refuse a kernel.
        let protection =
            protection.filter(|own| desk.run(own, &[&name]).0.code == 0).unwrap_or_default();
        let flags = format!("-n 400 --group {} {protection}", FAULTS[seed as usize / 4 % 6]);
        let (whole, share) = agree(desk, &flags, &[&name]);
        shares.lock().unwrap().push(share);
        for index in 0..2 {
            desk.ask(&words(&format!("inject {flags} --shard {index}/2 --out s{seed}/%r {name}")))
                .success();
        }
        let merged = desk.ask(&words(&format!("merge --json --out m{seed} s{seed}"))).success();
        same(desk, &Results::read(&merged.stdout, &desk.path(&format!("m{seed}"))), &whole, &name);
    });
    let shares = shares.into_inner().unwrap();
    assert!(shares.iter().sum::<f64>() > 0.4 * seeds as f64, "{shares:?}");
}

fn protected_programs_agree(desk: &Desk) {
    let relay = portable("tests/programs/relay.cu");
    let options = ["", "--guard", "--sphere outputs", "--kernel smooth", "--vote host", "--eager"];
    let others =
        ["--retries 0", "--group memory", "--group address", "--sphere outputs --group memory"];
    let each =
        every_protection().zip(options.iter().cycle()).map(|(own, more)| format!("{own} {more}"));
    let plan = |name, protect| {
        format!("[[kernel]]\nname = '{name}'\nprotect = '{protect}'\nscheme = 'serial'\n")
    };
    desk.write(
        "plan.toml",
        [plan("fill", "none"), plan("smooth", "dmr"), plan("pack", "tmr")].concat(),
    );
    let all = each
        .chain(others.map(|own| format!("--protect dmr {own}")))
        .chain(["--plan plan.toml".into()]);
    side_by_side(all, |flags| {
        let (results, share) = agree(desk, &format!("-n 400 {flags}"), &["--", &relay]);
        assert!(share > 0.1 || flags.contains("cpu"), "{flags}: {share}");
        let found = results.count("corrected") + results.count("detected");
        assert_eq!(found == 0, flags.contains("outputs --group memory"), "{flags}");
    });
}

#[test]
fn blocks_that_communicate_are_replayed_in_whole_launches() {
    let (desk, hazards) = (Desk::new("cpu"), portable("tests/programs/hazards.cu"));
    assert_eq!(desk.inject("-n 100", &["--", &hazards, "blocks"]).summary["block_trials"], 0);
    // All three blocks write the same words.
    let known = desk.known(&["low_byte"], "3");
    assert_eq!(agree(&desk, "-n 100", &[known]).1, 0.0);
}

#[test]
fn ptxas_takes_surveys_and_jobs() {
    let desk = Desk::new("cpu");
    workload(&desk, 5);
    desk.write("relay.ptx", warpguard_testkit::ptx("tests/programs/relay.cu", &["-G"]));
    for flags in [
        "5.ptx",
        "relay.ptx",
        "5.ptx --protect tmr --scheme half",
        "5.ptx --protect dmr --scheme reshape",
    ] {
        for pass in ["survey", "jobs"] {
            let output = desk.ask(&words(&format!("ptx {flags} --pass {pass}"))).success().stdout;
            for target in ["sm_75", "sm_90"] {
                assemble(&output, target).unwrap_or_else(|error| panic!("{flags} {pass}: {error}"));
            }
        }
    }
}
