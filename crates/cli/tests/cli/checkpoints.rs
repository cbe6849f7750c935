//! `run --checkpoint` on unmodified programs, and `checkpoint list` and `verify`.

use crate::support::{
    CommandOutput, TestFolder, every_protection, in_parallel, on_both_devices, path_string,
    portable_program, with_checkpoint_failure, words,
};
use serde_json::{Value, json};
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::time::Duration;
use warpguard_testkit::{assemble, program, ptx, root, sample};

on_both_devices!(
    a_run_that_is_stopped_repeatedly_gives_the_uninterrupted_result,
    kills_lose_only_the_work_since_the_last_checkpoint,
    the_checkpoint_of_another_run_is_refused_and_kept,
    signals_save_and_stop_inside_a_kernel,
    slices_change_no_result,
    overlapping_slices_run_each_block_once,
    data_that_replicas_differ_on_is_never_saved
);

/// Flags that put one wave of blocks in each slice, and save a checkpoint after every slice.
const SAVE_ALWAYS: &str = "--checkpoint saved --every 0s --quantum 0s --threads 2";

/// Runs `target` with this checkpoint failure, if any. Returns the output and the summary.
fn run(folder: &TestFolder, flags: &str, failure: &str, target: &[&str]) -> (CommandOutput, Value) {
    _ = fs::remove_file(folder.path("run.json"));
    let mut command = folder
        .command(&[&words(&format!("run --summary run.json {flags} --"))[..], target].concat());
    let output = CommandOutput::of(with_checkpoint_failure(&mut command, failure));
    (
        output,
        serde_json::from_slice(&fs::read(folder.path("run.json")).unwrap_or_default())
            .unwrap_or_default(),
    )
}

fn a_run_that_is_stopped_repeatedly_gives_the_uninterrupted_result(folder: &TestFolder) {
    let program = portable_program("tests/programs/stages.cu");
    let uninterrupted = run(folder, "", "", &[&program]).0.success().stdout;
    for protect in ["", "--protect dmr"] {
        let mut skipped = Vec::new();
        let summary = loop {
            let (output, summary) =
                run(folder, &format!("{SAVE_ALWAYS} {protect}"), "term 0 0", &[&program]);
            assert_eq!(summary["resumed"], !skipped.is_empty());
            let count = |key: &str| summary[key].as_u64().unwrap();
            assert!(count("protected_launches") <= count("launches"), "{summary}");
            skipped.push(summary["blocks_skipped"].as_u64().unwrap());
            if output.code != 75 {
                assert_eq!(output.success().stdout, uninterrupted);
                break summary;
            }
            assert!(
                uninterrupted.starts_with(&output.stdout)
                    && summary["checkpoints"] != 0
                    && skipped.len() < 200
            );
        };
        // On a GPU, each of these launches is one wave.
        assert!(
            skipped.is_sorted() && skipped.len() > if folder.device == "cpu" { 12 } else { 2 },
            "{skipped:?}"
        );
        assert_eq!([&summary["launches"], &summary["detected"]], [6, 0]);
        assert_eq!(
            folder.warpguard(&words("checkpoint list --json saved")).json(),
            json!({"checkpoints": []})
        );
    }
}

/// Registered memory lies elsewhere in each run.
#[test]
fn what_kernels_wrote_to_host_memory_is_restored() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/reach.cu"));
    for protect in ["", "--protect dmr"] {
        let flags = format!("{SAVE_ALWAYS} {protect}");
        let next = || run(&folder, &flags, "term 0 0", &[&program, "end", "same_pointer"]).0;
        let (stops, last) =
            (0..50).map(|stops| (stops, next())).find(|run| run.1.code != 75).unwrap();
        assert_eq!(last.success().stdout, "ok\n");
        assert!(stops > 3, "{stops}");
    }
}

#[test]
fn a_restart_compares_launches_that_are_not_covered() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/reach.cu"));
    // The script's exit code keeps the checkpoint.
    let job = |variable: &str, extra: &[&str]| {
        let script = ["--", "sh", "-c", "\"$0\" many_registered && exit ${CODE:-0}", &program];
        let flags = format!("run {SAVE_ALWAYS}");
        let mut command = folder.command(&[&words(&flags)[..], &script, extra].concat());
        CommandOutput::of(command.env(variable, "9"))
    };
    job("CODE", &[]).assert_exit(9, &[]);
    for (variable, extra) in [("THREADS", &[][..]), ("OFFSET", &[]), ("SAME", &["other"])] {
        job(variable, extra).assert_exit(3, &["a launch that isn't covered", "is kept"]);
    }
    job("SAME", &[]).assert_exit(0, &["Resumed"]);
}

fn kills_lose_only_the_work_since_the_last_checkpoint(folder: &TestFolder) {
    let program = portable_program("tests/programs/stages.cu");
    let uninterrupted = run(folder, "", "", &[&program]).0.success().stdout;
    for step in (0..32).step_by(if folder.device == "cpu" { 1 } else { 3 }) {
        let (kind, code, part) =
            if step % 4 == 3 { ("full", 3, "No space") } else { ("kill", 137, "") };
        run(folder, SAVE_ALWAYS, &format!("{kind} {step} 0"), &[&program])
            .0
            .assert_exit(code, &[part]);
        let whole = folder.warpguard(&words("checkpoint verify saved")).code == 0;
        let (output, summary) = run(folder, "--checkpoint saved", "", &[&program]);
        assert_eq!(
            (output.success().stdout, &summary["resumed"]),
            (uninterrupted.clone(), &json!(whole))
        );
        assert!(whole || step < 12, "{step}");
    }
}

fn the_checkpoint_of_another_run_is_refused_and_kept(folder: &TestFolder) {
    let program = portable_program("tests/programs/stages.cu");
    run(folder, SAVE_ALWAYS, "after 4 0", &[&program]).0.assert_exit(137, &[]);
    let listed = || folder.warpguard(&words("checkpoint verify --json saved")).success().stdout;
    let before = listed();
    run(folder, SAVE_ALWAYS, "", &[&program, "2"])
        .0
        .assert_exit(3, &["a copy to the device", "is kept"]);
    run(folder, SAVE_ALWAYS, "", &[&portable_program("examples/relu.cu")])
        .0
        .assert_exit(3, &["doesn't repeat"]);
    run(folder, SAVE_ALWAYS, "", &["true"]).0.assert_exit(3, &["ended before", "is kept"]);
    assert_eq!(listed(), before);

    let good = fs::read(folder.path("saved/warpguard-calls.log")).unwrap();
    folder.write("saved/warpguard-calls.log", [&[good[0] ^ 1], &good[1..]].concat());
    run(folder, SAVE_ALWAYS, "", &[&program])
        .0
        .assert_exit(3, &["calls.log is damaged", "to start afresh"]);
    let verdict = folder.warpguard(&words("checkpoint verify saved"));
    assert!(verdict.code == 1 && verdict.stdout.contains("broken"));
    folder.write("saved/warpguard-calls.log", good);
    assert_eq!(run(folder, SAVE_ALWAYS, "", &[&program]).1["resumed"], true);
}

fn signals_save_and_stop_inside_a_kernel(folder: &TestFolder) {
    let target = [
        &*portable_program("examples/matmul.cu"),
        if folder.device == "cpu" { "640" } else { "4096" },
    ];
    let uninterrupted = run(folder, "", "", &target).0.success().stdout;
    let in_launch = || {
        let found = folder.warpguard(&words("checkpoint list --json saved")).json();
        let newest = &found["checkpoints"].as_array().unwrap().last()?["number"];
        let mut image =
            fs::File::open(folder.path(&format!("saved/checkpoint-{newest}/rank-0.data"))).ok()?;
        // The file ends with its index, which says how many of the launch's blocks have run.
        let mut end = [0; 256];
        image.seek(SeekFrom::End(-256)).and_then(|_| image.read_exact(&mut end)).ok()?;
        let end = String::from_utf8_lossy(&end);
        Some(!end.rsplit_once("\"blocks\":").expect(&end).1.starts_with('0'))
    };
    let interrupt = || {
        _ = fs::remove_dir_all(folder.path("saved"));
        let mut command = folder
            .command(&[&words("run --threads 1 --checkpoint saved --")[..], &target].concat());
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let id = child.id();
        let signal = |name| {
            let kill = Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status();
            assert!(kill.unwrap().success());
        };
        while !folder.path("saved/warpguard-calls.log").exists() {
            std::thread::sleep(Duration::from_millis(1));
        }
        while child.try_wait().unwrap().is_none() {
            signal("USR1");
            if in_launch() == Some(true) {
                signal("TERM");
                break;
            }
        }
        child.wait().unwrap()
    };
    // On a busy machine, a GPU can get through the kernel between two signals.
    let ending = (0..5).map(|_| interrupt()).find(|status| !status.success());
    assert_eq!(ending.map(|status| status.code()), Some(Some(75)), "{ending:?}");
    let (output, summary) = run(folder, "--checkpoint saved", "", &target);
    assert!(
        output.success().stdout == uninterrupted && summary["blocks_skipped"].as_u64() > Some(0)
    );
}

fn data_that_replicas_differ_on_is_never_saved(folder: &TestFolder) {
    let flags = format!("{SAVE_ALWAYS} --protect dmr --scheme serial --deterministic stamp");
    let (output, summary) =
        run(folder, &flags, "", &[&portable_program("tests/programs/disagrees.cu")]);
    output.assert_exit(86, &["could not be corrected"]);
    assert_eq!(
        [&summary["checkpointing"]["slices"], &summary["checkpointing"]["mid_kernel"]],
        [1, 0]
    );
}

fn slices_change_no_result(folder: &TestFolder) {
    let examples = ["conv2d", "relu", "wavelet", "maxpool", "bfs", "cifar10/cifar10"]
        .map(|name| format!("examples/{name}.cu"));
    let others = [
        "calls",
        "cooperative",
        "copies",
        "host_memory",
        "managed_reset",
        "printing",
        "streams",
        "thrust",
        "variables",
    ];
    for source in sample(
        4,
        examples.into_iter().chain(others.map(|name| format!("tests/programs/{name}.cu"))),
    ) {
        let program = portable_program(&source);
        let plain = run(folder, "", "", &[&program]).0.success().stdout;
        assert_eq!(
            run(folder, "--checkpoint saved --quantum 0s", "", &[&program]).0.success().stdout,
            plain,
            "{source}"
        );
        if !source.contains("printing") {
            run(folder, SAVE_ALWAYS, "after 6 0", &[&program]);
            assert_eq!(
                run(folder, "--checkpoint saved", "", &[&program]).0.success().stdout,
                plain,
                "{source}"
            );
        }
    }
}

fn overlapping_slices_run_each_block_once(folder: &TestFolder) {
    let target = [
        &*portable_program("tests/programs/waves.cu"),
        if folder.device == "cpu" { "24" } else { "6000" },
    ];
    let (output, summary) = run(folder, "--checkpoint saved --threads 2", "", &target);
    assert_eq!(output.success().stdout, "each block ran once\n");
    assert!(summary["checkpointing"]["slices"].as_u64() > Some(8), "{summary}");

    // The first checkpoint of each run follows a single wave, and the second follows overlapping slices.
    let (flags, mut skipped) = ("--checkpoint saved --every 0s --threads 2", vec![0]);
    for _ in 0..2 {
        let (output, summary) = run(folder, flags, "term 24 0", &target);
        output.assert_exit(75, &[]);
        assert!(summary["checkpointing"]["mid_kernel"].as_u64() > Some(1), "{summary}");
        skipped.extend(summary["blocks_skipped"].as_u64());
    }
    let (output, summary) = run(folder, "--checkpoint saved --every 2ms --threads 2", "", &target);
    assert_eq!(output.success().stdout, "each block ran once\n");
    assert!(summary["blocks_skipped"].as_u64() > skipped.last().copied(), "{summary}");
}

#[test]
fn every_scheme_protects_slices_and_counts_their_launch_once() {
    let program = portable_program("examples/matmul.cu");
    let plain = run(&TestFolder::new("cpu"), "", "", &[&program, "40"]).0.success().stdout;
    in_parallel(every_protection(), |flags| {
        let (folder, flags) = (TestFolder::new("cpu"), format!("{SAVE_ALWAYS} {flags} --strict"));
        run(&folder, &flags, "after 3 0", &[&program, "40"]);
        let (output, summary) = run(&folder, &flags, "", &[&program, "40"]);
        assert_eq!(output.success().stdout, plain, "{flags}");
        assert_eq!(
            [&summary["launches"], &summary["protected_launches"], &summary["detected"]],
            [1, 1, 0],
            "{flags}"
        );
    });
}

#[test]
fn a_restart_prints_all_that_kernels_have_printed() {
    let program = portable_program("tests/programs/chatter.cu");
    for protect in ["", "--protect dmr", "--protect tmr --scheme serial"] {
        let (folder, mut runs) = (TestFolder::new("cpu"), 0);
        let printed = loop {
            let (output, _) =
                run(&folder, &format!("{SAVE_ALWAYS} {protect}"), "term 0 0", &[&program]);
            runs += 1;
            if output.code != 75 || runs == 50 {
                break output.success().stdout;
            }
        };
        let mut blocks: Vec<u32> =
            printed.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        blocks.sort_unstable();
        assert!(runs > 2 && blocks == Vec::from_iter(0..12), "{protect}: {runs} runs, {blocks:?}");
    }
}

#[test]
fn a_restart_fails_as_an_uninterrupted_run_would_if_nothing_is_protected() {
    let program = portable_program("tests/programs/stages.cu");
    let plan = |kernel| {
        format!("allow_uncovered = '.'\n[[kernel]]\nname = \"{kernel}\"\nprotect = \"dmr\"\n")
    };
    // Both launches of `rotate` lie before the checkpoint.
    let first = TestFolder::new("cpu");
    while run(&first, SAVE_ALWAYS, "term 0 0", &[&program]).1["launches"].as_u64().unwrap() < 5 {}
    for (flags, code, part) in [
        ("--protect dmr --kernel rotat$", 2, "matches no kernel"),
        ("--protect dmr --launch 6..", 2, "selects no launch"),
        ("--protect range --allow-uncovered .", 3, "no launch was protected"),
        ("--plan absent.toml", 3, "no such kernel"),
        ("--protect dmr --kernel rotate", 0, "Resumed after"),
        ("--protect dmr --launch 0", 0, "Resumed after"),
        ("--plan rotate.toml", 0, "Resumed after"),
    ] {
        let (folder, flags) = (TestFolder::new("cpu"), format!("{SAVE_ALWAYS} {flags}"));
        ["absent", "rotate"]
            .iter()
            .for_each(|kernel| folder.write(&format!("{kernel}.toml"), plan(kernel)));
        folder.copy_in(&first.path("saved"), "saved");
        let (output, summary) = run(&folder, &flags, "", &[&program]);
        output.assert_exit(code, &[part]);
        assert!(summary["resumed"] == true && summary["protected_launches"] == 0, "{flags}");
        assert!(!output.stderr.contains("since the restart"), "{}", output.stderr);
    }
}

#[test]
fn a_second_launch_times_its_own_first_wave() {
    let flags = "--checkpoint saved --quantum 100h --threads 2";
    let summary =
        run(&TestFolder::new("cpu"), flags, "", &[&portable_program("tests/programs/waves.cu")]).1;
    assert_eq!([&summary["launches"], &summary["checkpointing"]["slices"]], [2, 4]);
}

#[test]
fn the_audit_log_counts_blocks_over_all_slices() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("examples/matmul.cu"));
    let flags = "--checkpoint saved --quantum 0s --threads 2 --protect dmr --audit-log a.csv";
    run(&folder, flags, "", &[&program, "40"]).0.success();
    let log = fs::read_to_string(folder.path("a.csv")).unwrap();
    let blocks = log.lines().filter_map(|line| line.strip_prefix("0,1,")?.split(',').next());
    assert_eq!(blocks.collect::<String>(), "012345678");
}

#[test]
fn a_plan_applies_to_a_sliced_kernel() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("examples/matmul.cu"));
    folder.warpguard(&["harden", "-n", "200", "--out", "h", "--", &program, "40"]).success();
    let (output, summary) =
        run(&folder, &format!("{SAVE_ALWAYS} --plan h/plan.toml --strict"), "", &[&program, "40"]);
    output.success();
    assert!(summary["checkpointing"]["mid_kernel"] == 4 && summary["protected_launches"] == 1);
}

#[test]
fn kernels_whose_blocks_wait_are_saved_at_their_end_and_named() {
    let folder = TestFolder::new("cpu");
    let (output, summary) =
        run(&folder, SAVE_ALWAYS, "", &[&portable_program("tests/programs/stages.cu")]);
    output.assert_exit(0, &["swap is saved only at its end: it is cooperative"]);
    assert_eq!(summary["checkpointing"]["uninterrupted"].as_array().unwrap().len(), 1);
    let flags = "--checkpoint saved --quantum 0s --threads 1";
    run(&folder, flags, "", &[&portable_program("tests/programs/thrust.cu")])
        .0
        .assert_exit(0, &["its blocks may wait for each other"]);
}

#[test]
fn a_folder_serves_one_run_and_a_program_without_device_work_stops_too() {
    let folder = TestFolder::new("cpu");
    run(&folder, "--checkpoint saved", "", &["sh", "-c", "exit 75"])
        .0
        .assert_exit(3, &["exited with 75 by itself"]);
    let script = "kill -TERM $PPID; exec sleep 60";
    run(&folder, "--checkpoint saved", "", &["sh", "-c", script])
        .0
        .assert_exit(75, &["Stopped on request"]);
    let lock = fs::File::open(folder.path("saved/lock")).unwrap();
    lock.lock().unwrap();
    run(&folder, "--checkpoint saved", "", &["true"]).0.assert_exit(2, &["another run is using"]);
    folder
        .warpguard(&["run", "--checkpoint", "other", folder.known_workload(&["low_byte"], "1")])
        .assert_exit(2, &["is for a program"]);
    folder.warpguard(&words("checkpoint list absent")).assert_exit(2, &["absent"]);
}

#[test]
fn a_script_that_exits_with_0_loses_no_checkpoint() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/stages.cu"));
    for (script, code, part) in
        [("\"$0\" | cat", 0, "is kept"), ("\"$0\"; kill $PPID; sleep 0.1", 75, "Stopped")]
    {
        run(&folder, SAVE_ALWAYS, "after 24 0", &["sh", "-c", script, &program])
            .0
            .assert_exit(code, &[part]);
        folder.warpguard(&words("checkpoint verify saved")).success();
    }
    let (output, summary) = run(
        &folder,
        "--checkpoint saved",
        "",
        &["sh", "-c", "sleep 600 & \"$0\"; kill $!; wait", &program],
    );
    assert!(output.code == 0 && summary["resumed"] == true);
}

#[test]
fn ptxas_takes_sliced_kernels() {
    let folder = TestFolder::new("cpu");
    for (source, flags) in [
        ("examples/matmul.cu", &[][..]),
        ("tests/programs/stages.cu", &[]),
        ("tests/programs/calls.cu", &["-G"]),
    ] {
        folder.write("k.ptx", ptx(source, flags));
        let sliced = folder.warpguard(&[
            "ptx",
            "k.ptx",
            "--pass",
            "slice",
            "--kernel",
            if source.contains("stages") { "rotate" } else { "" },
        ]);
        assemble(&sliced.success().stdout, "sm_90").unwrap();
    }
}

#[test]
fn the_samples_of_version_1_are_whole() {
    let samples = path_string(root().join("tests/samples/v1/checkpoints"));
    let found = TestFolder::new("cpu")
        .warpguard(&["checkpoint", "verify", "--json", &samples])
        .success()
        .json();
    let all = found["checkpoints"].as_array().unwrap();
    assert!(
        all.len() == 7 && all.iter().all(|checkpoint| checkpoint["condition"] == "whole"),
        "{found}"
    );
}

#[test]
fn a_run_resumes_from_the_sample_of_version_1() {
    let (folder, program) = (
        TestFolder::new("cpu"),
        path_string(program("tests/samples/v1/checkpoints/count.c", &["-ldl", "-cudart", "none"])),
    );
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/run"), "saved");
    let (output, summary) = run(&folder, "--checkpoint saved", "", &[&program]);
    assert_eq!((&*output.success().stdout, &summary["blocks_skipped"]), ("1 1\n2 2\n", &json!(12)));
}
