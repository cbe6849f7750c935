//! What FTI's calls give at a restart, in the orders in which programs make them.

use super::{c_program, conditions, desk_with, lose};
use crate::support::{Answer, Desk, await_that, mpirun};
use std::fs;

fn script(desk: &Desk, calls: &str) -> Answer {
    Answer::of(&mut mpirun("2", &c_program(desk, "fti_script", calls)))
}

#[track_caller]
fn check(desk: &Desk, calls: &str, results: &str) {
    assert_eq!(script(desk, calls).success().stdout, results, "{calls}");
}

/// A desk with a checkpoint of level 1, whose variables are protected by these calls.
fn saved(protect: &str) -> Desk {
    let desk = desk_with("");
    script(&desk, &format!("init {protect} set save")).success();
    desk
}

#[test]
fn a_job_with_nothing_to_recover_starts_over_and_saves_again() {
    let desk = saved("doubles");
    lose(&desk, &[1]);
    check(&desk, "init status doubles set save", "-2 0 0 0 1");
    check(&desk, "init status doubles recover sum finalize", "0 1 0 0 40 0");
    assert_eq!(conditions(&desk), ["1 broken"]);
}

#[test]
fn a_restart_lasts_until_all_is_recovered_and_names_have_ids_of_their_own() {
    let desk = saved("named doubles");
    check(&desk, "init doubles recover-var status named snapshot status sum", "0 0 0 1 0 0 0 42");
    check(&desk, "init unknown-name", "0 -1");
}

#[test]
fn a_checkpoint_that_was_never_loaded_outlasts_finalize() {
    let desk = saved("named doubles");
    check(&desk, "init finalize", "0 0");
    check(&desk, "init doubles recover-var finalize", "0 0 0 0");
    check(&desk, "init named doubles recover sum finalize", "0 0 0 0 42 0");
    assert!(conditions(&desk).is_empty());
}

#[test]
fn init_may_be_repeated_and_each_rank_recovers_by_itself() {
    let desk = saved("init doubles");
    check(&desk, "init doubles init recover-alone sum save", "0 0 0 0 40 1");
}

#[test]
fn a_variable_of_another_type_or_element_size_is_refused() {
    for (then, now) in [("doubles", "longs"), ("halves", "quarters")] {
        let desk = saved(then);
        check(&desk, &format!("init {now} recover recover-var sum"), "0 0 -2 -2 0");
        script(&desk, &format!("init {now} snapshot")).fails(3, &["has the type"]);
        check(&desk, &format!("init {then} recover sum"), "0 0 0 40");
    }
}

#[test]
fn after_a_failed_init_a_call_that_should_save_or_load_ends_the_job() {
    let desk = Desk::new("cpu");
    for call in ["save", "snapshot", "recover"] {
        script(&desk, &format!("init doubles {call}")).fails(3, &["has failed: config.fti"]);
    }
}

#[test]
fn a_job_that_would_save_too_little_says_so() {
    let desk = desk_with("");
    script(&desk, "doubles init save").fails(3, &["would lack variable 0"]);
    script(&desk, "init doubles snapshot").fails(0, &["will never save"]);
}

#[test]
fn two_jobs_from_one_file_never_take_each_other_s_state() {
    let desk = desk_with("");
    let task = |number: &str, calls: &str| {
        let mut job = mpirun("1", &c_program(&desk, "fti_script", calls));
        Answer::of(job.env("SLURM_ARRAY_TASK_ID", number))
    };
    let (calls, waiting) = ("init doubles set save wait", desk.path("waiting"));
    std::thread::scope(|scope| {
        let first = scope.spawn(|| task("1", calls));
        await_that(|| waiting.exists());
        task("2", calls).fails(3, &["another job is running from"]);
        fs::remove_file(&waiting).unwrap();
        first.join().unwrap().success();
    });
    task("2", calls).fails(3, &["the checkpoint is of another job"]);
    assert_eq!(task("1", "init doubles recover sum").success().stdout, "0 0 0 40");
}

#[test]
fn launches_from_two_host_threads_are_refused() {
    script(&desk_with(""), "init threads").fails(3, &["two host threads"]);
}
