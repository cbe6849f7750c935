//! The C library that implements FTI's interface, under Open MPI.

mod backup;
mod calls;
mod kernels;

use crate::support::{
    CommandOutput, TestFolder, command_like, in_parallel, mpirun, path_string,
    with_checkpoint_failure, words,
};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpguard_testkit::{cached, program, root, sample, tool};

/// `saved/local` has a folder for each node.
const CONFIG: &str = "[Basic]\nckpt_dir = saved/local\nglbl_dir = saved/global\nmeta_dir = saved/meta\nenable_dcp = 1
    [Restart]\nfailure = 0\nexec_id = NULL\n[Advanced]\nlocal_test = 1\nnode_size = 1\n";

/// The compiler's and linker's flags for the library.
fn flags(folder: &TestFolder) -> String {
    folder.warpguard(&words("fti-config --cflags --libs")).success().stdout
}

/// A folder whose `config.fti` has these settings too. They are in `[Basic]`, unless they begin
/// another section.
fn folder_with(settings: &str) -> TestFolder {
    let folder = TestFolder::new("cpu");
    folder.write("config.fti", format!("{CONFIG}[Basic]\n{settings}\n"));
    folder
}

fn compile(folder: &TestFolder, source: &Path, output: &Path) -> Command {
    let mut command = Command::new(tool(&["mpicc"]));
    command
        .args(["-Wall", "-Wextra", "-Werror", "-o"])
        .arg(output)
        .arg(source)
        .args(words(&flags(folder)));
    command
}

/// Builds `tests/programs/NAME.c`, and returns a command that runs it.
fn c_program(folder: &TestFolder, name: &str, args: &str) -> Command {
    let source = PathBuf::from(format!("tests/programs/{name}.c"));
    let built =
        cached(name, &[&source], &[&flags(folder)], |output| compile(folder, &source, output));
    let mut command = Command::new(built);
    command.args(words(args)).current_dir(folder.path(""));
    command
}

/// Runs `fti_calls.c`, a ring of ranks that saves a checkpoint after each step. `args` has a level
/// for each step, and then perhaps the step before which it exits with 7.
fn run_ring(folder: &TestFolder, ranks: &str, args: &str, failure: &str) -> CommandOutput {
    CommandOutput::of(&mut mpirun(
        ranks,
        with_checkpoint_failure(&mut c_program(folder, "fti_calls", args), failure),
    ))
}

fn build(folder: &TestFolder, source: &str, more: &str) -> String {
    path_string(program(source, &words(&format!("-cudart shared {more} {}", flags(folder)))))
}

/// A command that runs `program` on the folder's device. On a GPU it runs without `warpguard`, so
/// that the library asks the real driver about its memory.
fn program_command(folder: &TestFolder, program: &str, args: &[&str]) -> Command {
    let mut command = folder.command(&[&["run", "--", program], args].concat());
    if folder.device == "cuda" {
        command = command_like(&command, program);
        command.args(args);
    }
    command
}

fn uninterrupted_output(ranks: &str, steps: usize) -> String {
    run_ring(&folder_with(""), ranks, &"s".repeat(steps), "").success().stdout
}

/// The number that follows the last `before` in `text`, or 0 if there is no `before`.
fn last_number(text: &str, before: &str) -> u32 {
    text.rsplit_once(before)
        .map_or(0, |(_, rest)| rest.split([' ', '\n']).next().unwrap().parse().unwrap())
}

/// The level and the condition of each checkpoint, such as `3 whole`.
fn conditions(folder: &TestFolder) -> Vec<String> {
    let found = folder.warpguard(&words("checkpoint verify --json saved")).json();
    found["checkpoints"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| format!("{} {}", found["level"], found["condition"].as_str().unwrap()))
        .collect()
}

/// Deletes the local storage of these nodes.
fn lose_nodes(folder: &TestFolder, nodes: &[u32]) {
    nodes.iter().for_each(|node| {
        fs::remove_dir_all(folder.path(&format!("saved/local/node{node}"))).unwrap()
    });
}

/// The second checkpoint is the one that is broken off. The store's own tests kill each of the ranks.
#[test]
fn a_kill_at_every_step_of_every_level_leaves_the_old_checkpoint_or_the_new() {
    let expected = uninterrupted_output("3", 2);
    in_parallel(sample(1, ["1", "2", "3", "4", "8"]), |level| {
        let (first, steps, mut seen) = (folder_with(""), level.repeat(2), Vec::new());
        run_ring(&first, "3", &format!("{steps} 1"), "").assert_exit(7, &["saved step 1"]);
        for step in 0.. {
            let folder = TestFolder::new("cpu");
            folder.copy_in(&first.path(""), "");
            let killed = run_ring(&folder, "3", &format!("{steps}1 2"), &format!("kill {step} 0"));
            if level != "1" {
                lose_nodes(&folder, &[step % 3]);
            }
            let again = run_ring(&folder, "3", &steps, "").success();
            seen.push(last_number(&again.stderr, "resumed after step "));
            assert_eq!(again.stdout, expected);
            if killed.code == 7 {
                break;
            }
        }
        assert!(
            seen.len() > 12 && seen[0] == 1 && seen.ends_with(&[2]) && !seen.contains(&0),
            "{level}: {seen:?}"
        );
    });
}

#[test]
fn lost_nodes_are_rebuilt_within_the_promise_and_named_beyond_it() {
    let (folder, expected) = (folder_with("group_size = 5"), uninterrupted_output("5", 3));
    run_ring(&folder, "5", "3i1 1", "").assert_exit(7, &[]);
    lose_nodes(&folder, &[1, 2]);
    assert_eq!(conditions(&folder), ["3 repairable"]);
    run_ring(&folder, "5", "3i1 2", "").assert_exit(7, &["rebuilt 4", "resumed after step 1"]);
    assert_eq!(conditions(&folder), ["3 whole", "2 whole"]);
    run_ring(&folder, "4", "3i1 0", "")
        .assert_exit(7, &["of 5 ranks, and there are 4", "set aside"]);
    assert_eq!(conditions(&folder), ["3 whole", "2 whole"]);
    lose_nodes(&folder, &[0, 1]);
    run_ring(&folder, "5", "3i1 1", "")
        .assert_exit(7, &["passed over checkpoint number 2", "resumed after step 1"]);
    lose_nodes(&folder, &[0, 2, 4]);
    let afresh = run_ring(&folder, "5", "321", "");
    afresh.assert_exit(0, &["level 3 can't rebuild 3 of its ranks", "set aside", "saved step 3"]);
    assert_eq!(
        (afresh.stdout, conditions(&folder)),
        (expected, vec!["3 broken".into(), "2 broken".into()])
    );
}

#[test]
fn a_damaged_differential_falls_back_to_the_layer_before_it() {
    let folder = folder_with("");
    run_ring(&folder, "2", "8888 3", "").assert_exit(7, &["saved step 3"]);
    let execution = fs::read_dir(folder.path("saved/global")).unwrap().next().unwrap().unwrap();
    fs::write(execution.path().join("global/checkpoint-3/rank-1.data"), "damaged").unwrap();
    let again = run_ring(&folder, "2", "8888", "").success();
    assert_eq!(
        (last_number(&again.stderr, "resumed after step "), again.stdout),
        (2, uninterrupted_output("2", 4))
    );
}

#[test]
fn a_full_disk_fails_the_checkpoint_and_keeps_the_last() {
    let folder = folder_with("");
    run_ring(&folder, "3", "333 2", "full 16 1").assert_exit(7, &["saved step 1", "No space left"]);
    assert_eq!(conditions(&folder), ["3 whole"]);
    let again = run_ring(&folder, "3", "333", "").success();
    assert_eq!(
        (last_number(&again.stderr, "resumed after step "), again.stdout),
        (1, uninterrupted_output("3", 3))
    );
}

#[test]
fn heads_finish_checkpoints_in_the_background() {
    let expected = uninterrupted_output("4", 3);
    for level in ["2", "3", "4"] {
        let folder =
            folder_with("head = 1\nnode_size = 3\ninline_l2 = 0\ninline_l3 = 0\ninline_l4 = 0");
        // The second checkpoint waits for the first.
        run_ring(&folder, "6", &format!("{level}11 2"), "")
            .assert_exit(7, &["the heads do the rest"]);
        assert_eq!(conditions(&folder), [format!("{level} whole"), "1 whole".into()]);
        lose_nodes(&folder, &[1]);
        let again = run_ring(&folder, "6", &level.repeat(3), "").success();
        assert_eq!(
            (last_number(&again.stderr, "resumed after step "), &again.stdout),
            (1, &expected)
        );
        assert!(conditions(&folder).is_empty());
    }
}

#[test]
fn the_last_checkpoint_is_kept_on_request_and_snapshots_follow_the_clock() {
    let folder = folder_with("keep_last_ckpt = 1\nckpt_l2 = 1e-9");
    run_ring(&folder, "2", "ss", "").assert_exit(0, &["saved step 2"]);
    assert_eq!(conditions(&folder), ["4 whole"]);
    assert!(fs::read_to_string(folder.path("config.fti")).unwrap().contains("failure = 2\n"));
    lose_nodes(&folder, &[0, 1]);
    let longer = run_ring(&folder, "2", "ssss", "").success();
    assert_eq!(
        (last_number(&longer.stderr, "resumed after step "), longer.stdout),
        (2, uninterrupted_output("2", 4))
    );
}

#[test]
fn missing_features_and_unusable_settings_are_named() {
    for (settings, levels, code, part) in [
        ("ckpt_io = 5", "1", 3, "config.fti:13: `ckpt_io` is `5`; warpguard lacks FTI's HDF5"),
        ("[Advanced]\nlocal_test = 0", "2", 0, "level 2 needs two nodes"),
        ("", "9", 0, "HDF5"),
        ("ckpt_dir = config.fti/x", "1", 3, "is a file; name a folder"),
    ] {
        let output = run_ring(&folder_with(settings), "2", levels, "");
        assert!(!output.stderr.contains("saved step"));
        output.assert_exit(code, &[part]);
    }
    let folder = folder_with("");
    folder.write("s.c", "#include <fti.h>\nint main(void) { return FTI_SendFile(\"a\", \"b\"); }");
    CommandOutput::of(&mut compile(&folder, &folder.path("s.c"), &folder.path("s")))
        .assert_exit(1, &["lacks the staging"]);
}

#[test]
fn a_running_execution_is_not_resumed_by_a_second_job() {
    let folder = folder_with("");
    run_ring(&folder, "2", "11 1", "").assert_exit(7, &[]);
    let execution =
        fs::read_dir(folder.path("saved/meta")).unwrap().next().unwrap().unwrap().path();
    let lock = fs::File::open(execution.join("meta/lock")).unwrap();
    lock.lock().unwrap();
    run_ring(&folder, "2", "11", "").assert_exit(3, &["another job is running"]);
    assert_eq!(conditions(&folder), ["1 whole"]);
}

#[test]
fn a_restart_takes_the_sample_of_version_1() {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/fti"), "");
    // Each loss makes it fall back: to the partner's copy, to the parity, and to a differential checkpoint.
    for (nodes, step) in [(&[0][..], 4), (&[0, 1], 3), (&[0, 1, 2], 2)] {
        lose_nodes(&folder, nodes);
        run_ring(&folder, "4", &format!("88321 {step}"), "")
            .assert_exit(7, &[&format!("resumed after step {step}")]);
    }
    assert_eq!(run_ring(&folder, "4", "88321", "").success().stdout, uninterrupted_output("4", 5));
}
