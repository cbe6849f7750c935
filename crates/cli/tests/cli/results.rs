//! Stored results, goals and gates.

use crate::support::{
    Results, TestFolder, on_both_devices, path_string, portable_program, rows, words,
};
use std::fs;
use std::process::Stdio;
use std::time::Duration;
use warpguard_testkit::root;

on_both_devices!(a_long_recording_takes_faults_throughout, doctor_says_what_is_covered);

/// Starts a campaign in `killed`, and kills it once it has stored a trial. Returns how many it stored.
fn kill_midway(folder: &TestFolder, flags: &str, target: &[&str]) -> usize {
    let args = [&["inject", "--out", "killed"], &words(flags)[..], target].concat();
    let mut child =
        folder.command(&args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !rows(&folder.path("killed")).is_ok_and(|rows| !rows.is_empty()) {
        assert_eq!(child.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(10));
    }
    folder.warpguard(&args).assert_exit(2, &["another command is using killed"]);
    child.kill().unwrap();
    child.wait().unwrap();
    rows(&folder.path("killed")).unwrap().len()
}

#[test]
fn a_killed_campaign_resumes_with_nothing_lost_or_repeated() {
    let (folder, network) =
        (TestFolder::new("cpu"), path_string(root().join("examples/cifar10/workload.toml")));
    let stored = kill_midway(&folder, "-n 12000 --threads 2", &[&network]);
    assert!(stored < 12000);
    let output = folder
        .warpguard(&["inject", "--json", "--out", "killed", "-n", "12000", &network])
        .success();
    let (resumed, whole) = (
        Results::read(&output.stdout, &folder.path("killed")),
        folder.inject("-n 12000", &[&network]),
    );
    assert_eq!(resumed.summary["resumed_trials"], stored);
    assert_eq!(
        (&resumed.rows, &resumed.summary["kernels"]),
        (&whole.rows, &whole.summary["kernels"])
    );
}

#[test]
fn a_program_with_no_fixed_seed_resumes_only_on_its_first_recording() {
    let folder = TestFolder::new("cpu");
    let target = ["--", &portable_program("tests/programs/habits.cu"), "unseeded"];
    kill_midway(&folder, "-n 100000000", &target);
    let again = [&words("inject --out killed -n 50")[..], &target].concat();
    folder.warpguard(&again).assert_exit(2, &["other data", "use killed/recording.wgr"]);
    folder
        .warpguard(&words("inject --out killed -n 50 killed/recording.wgr"))
        .assert_exit(0, &["already held"]);
}

#[test]
fn padding_among_the_arguments_is_not_data() {
    let folder = TestFolder::new("cpu");
    let command = [
        "inject",
        "--out",
        "same",
        "-n",
        "9",
        "--",
        &portable_program("tests/programs/habits.cu"),
        "records",
    ];
    folder.warpguard(&command).success();
    folder.warpguard(&command).assert_exit(0, &["already held 9"]);
}

#[test]
fn a_folder_holds_only_one_campaign() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    let inject = |flags: &str| {
        folder.warpguard(&[&["inject", "--json", workload], &words(flags)[..]].concat())
    };
    let trials = |flags: &str| {
        ["trials", "resumed_trials"]
            .map(|key| inject(flags).success().json()[key].as_u64().unwrap())
    };
    assert_eq!(inject("--out a -n 30").success().json()["resumed_trials"], 0);
    assert_eq!(inject("--out a -n 50").success().json()["resumed_trials"], 30);
    assert_eq!(trials("--out a -n 20"), [20, 20]);
    inject("--out a --seed 2").assert_exit(2, &["with --seed 1", "another --out"]);
    inject("-n 5").assert_exit(0, &["warpguard-out/known-1"]);
    inject("-n 5 --seed 2").assert_exit(0, &["warpguard-out/known-2"]);
    inject("-n 6").assert_exit(0, &["warpguard-out/known-1, which already held 5 trials"]);
    folder.known_workload(&["formats"], "1");
    inject("--out a").assert_exit(2, &["other kernels or launches"]);
    assert_eq!(rows(&folder.path("a")).unwrap().len(), 50);
}

#[test]
fn a_margin_is_reached_and_a_gate_looks_at_the_upper_end() {
    let folder = TestFolder::new("cpu");
    let workload = folder.known_workload(&["low_byte"], "1");
    let results = folder.inject("--group load --margin 0.02", &[workload]);
    let [low, estimate, high] =
        ["low", "estimate", "high"].map(|key| results.summary["sdc_rate"][key].as_f64().unwrap());
    assert!(high - estimate <= 0.02 && estimate - low <= 0.02 && high - estimate > 0.017);
    let capped = folder.inject("--group load --margin 0.02 -n 500", &[workload]);
    assert!(
        capped.rows.len() == 500
            && capped.summary["notes"].to_string().contains("wider than --margin")
    );

    // No corruption in 100 trials leaves an upper end of 3.62%.
    let gate = |limit| {
        folder.warpguard(&[
            "inject",
            "-n",
            "100",
            "--group",
            "load",
            "--bit",
            "9",
            "--max-sdc",
            limit,
            workload,
        ])
    };
    gate("0.03").assert_exit(2, &["3.7%", "at least 122 trials"]);
    let table = gate("4%").success().stdout;
    assert!(
        table.lines().any(|line| words(line) == words("low_byte 100 100 0 0 0 0.0% 0.0% to 3.7%")),
        "{table}"
    );
}

fn a_long_recording_takes_faults_throughout(folder: &TestFolder) {
    let results = folder.inject(
        "-n 600 --group load",
        &["--", &portable_program("tests/programs/habits.cu"), "long", "30000"],
    );
    // The one load is that of the count, which the host reads a little later.
    assert_eq!((results.count("sdc"), &results.summary["sites"]), (600, &30000.into()));
    assert!(results.rows.iter().all(|row| row.before == Some(row.launch)));
    assert!(results.folder.join("recording.wgr").metadata().unwrap().len() < 400 * 30000);
}

#[test]
fn slow_each_worker_stays_within_four_times_the_buffers() {
    let folder = TestFolder::new("cpu");
    let workload =
        fs::read_to_string(folder.path(folder.known_workload(&["low_byte", "clear"], "1")))
            .unwrap();
    folder.write("large.toml", workload.replace("shape = 192", "shape = 100_000_000"));
    let child = folder
        .command(&words("inject --threads 2 -n 20 large.toml"))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    let pid = child.unwrap().id() as i32;
    // SAFETY: all-zero is a valid `rusage`, and `wait4` writes only to its two arguments.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
        assert_eq!(libc::wait4(pid, &mut status, 0, &mut usage), pid);
        (status, usage)
    };
    assert_eq!(status, 0);
    assert!(
        (400_000_000..2 * 4 * 400_000_000 + (1 << 30)).contains(&(usage.ru_maxrss * 1024)),
        "{} KiB",
        usage.ru_maxrss
    );
}

#[test]
fn a_workload_can_save_its_outputs() {
    let folder = TestFolder::new("cpu");
    folder
        .warpguard(&["run", "--out", "saved", folder.known_workload(&["low_byte"], "1")])
        .success();
    let expected: Vec<u8> = (1..=64u32).chain([0; 128]).flat_map(u32::to_le_bytes).collect();
    assert_eq!(fs::read(folder.path("saved/out.bin")).unwrap(), expected);
}

fn doctor_says_what_is_covered(folder: &TestFolder) {
    let found = folder
        .warpguard(&["doctor", "--json", "--", &portable_program("examples/bfs.cu")])
        .success()
        .json();
    assert_eq!(
        (found["device"].as_str(), found["covered"].as_f64()),
        (Some(folder.device), Some(1.0))
    );
    assert!(!found["kernels"].as_array().unwrap().is_empty());
    assert!(folder.warpguard(&["doctor"]).success().stdout.contains("cuda device:"));
}
