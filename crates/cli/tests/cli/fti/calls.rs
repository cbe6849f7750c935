//! What FTI's calls give at a restart, in the orders in which programs make them.

use super::{c_program, conditions, folder_with, lose_nodes};
use crate::support::{CommandOutput, TestFolder, mpirun, wait_until};
use std::fs;

/// Runs `fti_script.c` on two ranks. It makes these calls, and prints their results.
fn script(folder: &TestFolder, calls: &str) -> CommandOutput {
    CommandOutput::of(&mut mpirun("2", &c_program(folder, "fti_script", calls)))
}

#[track_caller]
fn check(folder: &TestFolder, calls: &str, results: &str) {
    assert_eq!(script(folder, calls).success().stdout, results, "{calls}");
}

/// A folder with a checkpoint of level 1. `protect` has the calls that protect its variables.
fn folder_with_checkpoint(protect: &str) -> TestFolder {
    let folder = folder_with("");
    script(&folder, &format!("init {protect} set save")).success();
    folder
}

#[test]
fn a_job_with_nothing_to_recover_starts_over_and_saves_again() {
    let folder = folder_with_checkpoint("doubles");
    lose_nodes(&folder, &[1]);
    check(&folder, "init status doubles set save", "-2 0 0 0 1");
    check(&folder, "init status doubles recover sum finalize", "0 1 0 0 40 0");
    assert_eq!(conditions(&folder), ["1 broken"]);
}

#[test]
fn a_restart_lasts_until_all_is_recovered_and_names_have_ids_of_their_own() {
    let folder = folder_with_checkpoint("named doubles");
    check(&folder, "init doubles recover-var status named snapshot status sum", "0 0 0 1 0 0 0 42");
    check(&folder, "init unknown-name", "0 -1");
}

#[test]
fn finalize_keeps_a_checkpoint_that_was_never_loaded() {
    let folder = folder_with_checkpoint("named doubles");
    check(&folder, "init finalize", "0 0");
    check(&folder, "init doubles recover-var finalize", "0 0 0 0");
    check(&folder, "init named doubles recover sum finalize", "0 0 0 0 42 0");
    assert!(conditions(&folder).is_empty());
}

#[test]
fn init_may_be_repeated_and_each_rank_recovers_by_itself() {
    let folder = folder_with_checkpoint("init doubles");
    check(&folder, "init doubles init recover-alone sum save", "0 0 0 0 40 1");
}

#[test]
fn a_variable_of_another_type_or_element_size_is_refused() {
    for (then, now) in [("doubles", "longs"), ("halves", "quarters")] {
        let folder = folder_with_checkpoint(then);
        check(&folder, &format!("init {now} recover recover-var sum"), "0 0 -2 -2 0");
        script(&folder, &format!("init {now} snapshot")).assert_exit(3, &["has the type"]);
        check(&folder, &format!("init {then} recover sum"), "0 0 0 40");
    }
}

#[test]
fn after_a_failed_init_a_call_that_should_save_or_load_ends_the_job() {
    let folder = TestFolder::new("cpu");
    for call in ["save", "snapshot", "recover"] {
        script(&folder, &format!("init doubles {call}"))
            .assert_exit(3, &["has failed: config.fti"]);
    }
}

#[test]
fn a_job_that_would_save_too_little_says_so() {
    let folder = folder_with("");
    script(&folder, "doubles init save").assert_exit(3, &["would lack variable 0"]);
    script(&folder, "init doubles snapshot").assert_exit(0, &["will never save"]);
}

#[test]
fn two_jobs_with_one_configuration_never_share_their_state() {
    let folder = folder_with("");
    let task = |number: &str, calls: &str| {
        let mut job = mpirun("1", &c_program(&folder, "fti_script", calls));
        CommandOutput::of(job.env("SLURM_ARRAY_TASK_ID", number))
    };
    let (calls, waiting) = ("init doubles set save wait", folder.path("waiting"));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| task("1", calls));
        wait_until(|| waiting.exists());
        task("2", calls).assert_exit(3, &["another job is running from"]);
        fs::remove_file(&waiting).unwrap();
        first.join().unwrap().success();
    });
    task("2", calls).assert_exit(3, &["the checkpoint is of another job"]);
    assert_eq!(task("1", "init doubles recover sum").success().stdout, "0 0 0 40");
}

#[test]
fn launches_from_two_host_threads_are_refused() {
    script(&folder_with(""), "init threads").assert_exit(3, &["two host threads"]);
}
