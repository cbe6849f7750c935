//! Campaigns in parts: by flag, under Open MPI, and merged.

use crate::support::{
    CommandOutput, Results, TestFolder, on_both_devices, path_string, portable_program, rows, words,
};
use serde_json::json;
use std::process::{Command, Stdio};
use warpguard_testkit::{program, root, tool};

on_both_devices!(
    merged_shards_are_the_whole_campaign,
    mpirun_gives_each_rank_its_shard,
    each_rank_of_an_mpi_program_is_recorded
);

fn shard(folder: &TestFolder, flags: &str, target: &str) -> CommandOutput {
    folder.warpguard(&[&["inject"], &words(flags)[..], &[target]].concat())
}

/// Merges `folders` into `all`. Returns the merged results and the command's standard error.
fn merge(folder: &TestFolder, folders: &str) -> (Results, String) {
    let output = folder
        .warpguard(&[&["merge", "--json", "--out", "all"], &words(folders)[..]].concat())
        .success();
    (Results::read(&output.stdout, &folder.path("all")), output.stderr)
}

#[track_caller]
fn assert_same_campaign(merged: &Results, whole: &Results) {
    if whole.summary["device"] == "cpu" {
        assert_eq!(merged.rows, whole.rows);
    }
    // On a GPU, the size of the error varies where a stray write races with the right one.
    merged.assert_same_outcomes(whole);
    for key in [
        "trials",
        "outcomes",
        "voter",
        "sdc_rate",
        "kernels",
        "sites",
        "protection",
        "missing_shards",
    ] {
        assert_eq!(merged.summary[key], whole.summary[key], "{key}");
    }
}

fn mpirun(folder: &TestFolder, ranks: &str, args: &[&str]) -> CommandOutput {
    CommandOutput::of(&mut crate::support::mpirun(ranks, &folder.command(args)))
}

fn merged_shards_are_the_whole_campaign(folder: &TestFolder) {
    for name in ["conv2d", "matmul", "relu", "wavelet", "maxpool", "bfs", "cifar10/cifar10"] {
        let flags = if name == "relu" { "-n 100 --protect dmr" } else { "-n 100" };
        let whole =
            folder.inject(flags, &["--", &portable_program(&format!("examples/{name}.cu"))]);
        let (recording, parent) =
            (path_string(whole.folder.join("recording.wgr")), name.replace('/', "-"));
        for index in 0..3 {
            shard(folder, &format!("{flags} --shard {index}/3 --out {parent}/%r"), &recording)
                .success();
        }
        assert_same_campaign(&merge(folder, &format!("{parent}/2 {parent} {parent}/0")).0, &whole);
        std::fs::remove_dir_all(folder.path("all")).unwrap();
    }
}

fn mpirun_gives_each_rank_its_shard(folder: &TestFolder) {
    let target = ["--", &portable_program("examples/wavelet.cu"), "300"];
    mpirun(folder, "3", &[&["inject", "-n", "200", "--out", "parts"], &target[..]].concat())
        .success();
    assert_eq!(
        [0, 1, 2].map(|index| rows(&folder.path(&format!("parts/shard-{index}"))).unwrap().len()),
        [67, 67, 66]
    );
    assert_same_campaign(&merge(folder, "parts").0, &folder.inject("-n 200", &target));
    std::fs::remove_dir_all(folder.path("all")).unwrap();

    mpirun(folder, "2", &[&["inject", "--max-sdc", "1%"], &target[..]].concat())
        .assert_exit(2, &["to `merge`"]);
    mpirun(folder, "2", &[&["inject", "--margin", "10%"], &target[..]].concat()).success();
    let entry = std::fs::read_dir(folder.path("warpguard-out")).unwrap().next().unwrap().unwrap();
    let (merged, _) = merge(folder, &format!("warpguard-out/{}", entry.file_name().display()));
    let rate = |end: &str| merged.summary["sdc_rate"][end].as_f64().unwrap();
    assert!(merged.summary["missing_shards"].is_null() && rate("high") - rate("low") <= 0.2);
}

fn each_rank_of_an_mpi_program_is_recorded(folder: &TestFolder) {
    let shown = Command::new(tool(&["mpicc"])).arg("-showme").output().unwrap().stdout;
    let shown = String::from_utf8(shown).unwrap();
    let flags = words(&shown)
        .into_iter()
        .filter(|flag| ["-I", "-L", "-l"].iter().any(|start| flag.starts_with(start)));
    let ranks = path_string(program(
        "tests/programs/ranks.cu",
        &flags.chain(["-cudart", "shared"]).collect::<Vec<_>>(),
    ));
    let refused = mpirun(folder, "2", &["record", "--out", "rank.wgr", "--", &ranks]);
    refused.assert_exit(2, &["all 2 ranks would write rank.wgr", "%r"]);
    assert_eq!(
        mpirun(folder, "2", &["record", "--out", "rank%r.wgr", "--", &ranks]).success().stdout,
        "ok\nok\n"
    );
    mpirun(folder, "2", &["inject", "-n", "50", "--out", "own", "rank%r.wgr"]).success();
    let sites = [0, 1].map(|rank| {
        let alone = folder.inject("-n 50", &[&format!("rank{rank}.wgr")]);
        assert_eq!(rows(&folder.path(&format!("own/rank-{rank}"))).unwrap(), alone.rows);
        alone.summary["sites"].as_u64().unwrap()
    });
    assert_eq!(2 * sites[0], sites[1]);
    folder
        .warpguard(&["merge", "--out", "all", "own"])
        .assert_exit(2, &["not shards of one campaign", "other kernels or launches"]);
}

#[test]
fn slow_a_killed_shard_is_named_and_resumes() {
    let (folder, network) =
        (TestFolder::new("cpu"), path_string(root().join("examples/cifar10/workload.toml")));
    shard(&folder, "-n 6000 --shard 0/3 --out s/0", &network).success();
    let second =
        ["inject", "-n", "6000", "--threads", "1", "--shard", "1/3", "--out", "s/1", &network];
    // This shard is given far more trials than it will get to, so it can't end before it is killed.
    let endless = second.map(|word| if word == "6000" { "600000000" } else { word });
    let mut child = folder.command(&endless).stderr(Stdio::null()).spawn().unwrap();
    while !folder.path("s/1/recording.wgr").exists()
        || rows(&folder.path("s/1")).map_or(true, |stored| stored.is_empty())
    {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    child.kill().and_then(|()| child.wait()).unwrap();

    let (merged, stderr) = merge(&folder, "s");
    assert!(
        stderr.contains("shard 1/3 in s/1 is unfinished")
            && stderr.contains("missing shards: 1, 2."),
        "{stderr}"
    );
    assert_eq!(
        [&merged.summary["trials"], &merged.summary["missing_shards"]],
        [&json!(2000), &json!([1, 2])]
    );
    folder
        .warpguard(&["merge", "--strict", "--out", "all", "s"])
        .assert_exit(3, &["missing shards"]);

    assert!(folder.warpguard(&second).success().stderr.contains("which already held"));
    let (merged, _) = merge(&folder, "s");
    assert_eq!((merged.rows.len(), &merged.summary["missing_shards"]), (4000, &json!([2])));
    let output =
        folder.warpguard(&["inject", "--json", "-n", "6000", "--out", "all", &network]).success();
    assert_same_campaign(
        &Results::read(&output.stdout, &folder.path("all")),
        &folder.inject("-n 6000", &[&network]),
    );
    folder.warpguard(&["merge", "--out", "all", "s"]).assert_exit(2, &["holds results of its own"]);
}

#[test]
fn shards_of_different_campaigns_are_refused() {
    let folder = TestFolder::new("cpu");
    let known = folder.known_workload(&["low_byte"], "1");
    shard(&folder, "-n 10 --shard 0/2 --out first", known).success();
    for (flags, part) in
        [("1/2 --seed 2", "seed"), ("1/3", "3 shards, not 2"), ("1/2 --protect dmr", "protection")]
    {
        _ = std::fs::remove_dir_all(folder.path("other"));
        shard(&folder, &format!("-n 10 --out other --shard {flags}"), known).success();
        folder
            .warpguard(&["merge", "--out", "all", "first", "other"])
            .assert_exit(2, &["not shards of one campaign", part]);
        folder
            .warpguard(&["merge", "--out", "all", "other", "first"])
            .assert_exit(2, &["not shards of one campaign"]);
    }
    shard(&folder, "-n 10 --shard 1/2 --out first", known).assert_exit(2, &["the shard 0/2"]);
    shard(&folder, "--shard 2/2", known).assert_exit(2, &["K from 0"]);
    folder
        .warpguard(&["merge", "--out", "first", "first"])
        .assert_exit(2, &["holds results of its own"]);
    folder.warpguard(&["merge", "--out", "all", "nowhere"]).assert_exit(2, &["nowhere"]);
    assert!(!folder.path("all").exists());
}

#[test]
fn a_merge_says_what_it_lacks_and_replaces_nothing_better() {
    let folder = TestFolder::new("cpu");
    let known = folder.known_workload(&["low_byte"], "1");
    shard(&folder, "-n 7 --out s", known).success();
    let first = shard(&folder, "-n 20 --shard 0/2 --out s/0", known).success();
    assert!(first.stdout.contains("only the shard 0/2"));
    shard(&folder, "-n 40 --shard 1/2 --out s/1", known).success();
    folder
        .warpguard(&["merge", "--strict", "--out", "all", "s"])
        .assert_exit(3, &["s/0 has run with -n 20"]);
    shard(&folder, "-n 40 --shard 0/2 --out s/0", known).success();
    let (merged, stderr) = merge(&folder, "s");
    assert!(merged.rows.len() == 40 && !stderr.contains("already held"), "{stderr}");

    folder.warpguard(&["merge", "--out", "all", "s/0"]).assert_exit(2, &["a merge of 40 trials"]);
    folder.warpguard(&["merge", "--out", "again", "all"]).assert_exit(2, &["it is a merge"]);
    shard(&folder, "-n 99 --seed 2 --out other", known).success();
    folder
        .warpguard(&["merge", "--out", "all", "other"])
        .assert_exit(2, &["campaign with --seed 1"]);
    let fewer = shard(&folder, "-n 10 --shard 0/2 --out s/0", known).success();
    assert!(fewer.stderr.contains("trials of a larger -n"));
}
