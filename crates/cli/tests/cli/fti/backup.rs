//! The macros of `cuda_backup.h`, for programs without MPI.

use super::{build, unsupervised};
use crate::support::{Answer, Desk, on_both_devices, sabotage};
use std::process::Command;
use warpguard_testkit::root;

on_both_devices!(
    the_macros_without_mpi_resume_their_launch,
    all_that_a_launch_writes_is_saved_and_all_that_it_reads_is_checked,
    a_launch_that_would_be_wrong_is_refused,
    host_threads_take_turns_with_their_launches
);

fn saving(desk: &Desk, source: &str, args: &[&str]) -> Command {
    let mut command = unsupervised(desk, &build(desk, source, ""), args);
    command.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0");
    command
}

fn pointers(desk: &Desk, way: &str) -> Command {
    saving(desk, "tests/programs/backup_pointers.cu", &[way])
}

#[track_caller]
fn resumes_only_as_it_was_saved(desk: &Desk, way: &str, differences: &[&str]) {
    for other in differences {
        Answer::of(pointers(desk, way).env("OTHER", other)).fails(3, &["other arguments or data"]);
    }
    let again = Answer::of(&mut pointers(desk, way));
    again.fails(0, &["goes on from block"]);
    assert_eq!(again.stdout, "2000\n", "{way}");
}

fn all_that_a_launch_writes_is_saved_and_all_that_it_reads_is_checked(desk: &Desk) {
    for (way, differences) in [
        ("saved", &["output-pointer", "input-pointer", "block", "constant"][..]),
        ("plain", &["input-data"]),
        ("struct", &["field"]),
        ("freed", &[]),
        ("variable", &[]),
        ("handled-error", &[]),
    ] {
        assert_ne!(Answer::of(sabotage(&mut pointers(desk, way), "after 1 0")).code, 0, "{way}");
        resumes_only_as_it_was_saved(desk, way, differences);
    }
}

fn a_launch_that_would_be_wrong_is_refused(desk: &Desk) {
    Answer::of(&mut pointers(desk, "no-continue")).fails(3, &["never came to its CONTINUE"]);
    // Only the CPU device promises that one allocation begins where the other ends.
    if desk.device == "cpu" {
        Answer::of(&mut pointers(desk, "end")).fails(3, &["ends where an argument points"]);
    }
}

#[test]
fn a_restart_checks_the_pointers_in_the_sample_of_version_1() {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/backup-layout"), "saved");
    resumes_only_as_it_was_saved(&desk, "halves", &["output-pointer"]);
}

#[test]
fn the_sample_of_version_2_resumes_in_another_build_only_on_request() {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples/v2/checkpoints/backup"), "saved");
    let mut job = saving(&desk, "tests/programs/backup.cu", &[]);
    Answer::of(job.env("PLAIN", "1")).fails(3, &["another build"]);
    let again = Answer::of(job.env("WARPGUARD_SAME_KERNELS", "1"));
    again.fails(0, &["launch 1 goes on from block"]);
    assert_eq!(again.stdout, format!("{}\n", 3 * 5 * 11 * 19 + 1));
}

fn host_threads_take_turns_with_their_launches(desk: &Desk) {
    assert_eq!(Answer::of(&mut pointers(desk, "threads")).success().stdout, "12000\n");
}

fn the_macros_without_mpi_resume_their_launch(desk: &Desk) {
    let backup = build(desk, "tests/programs/backup.cu", "");
    let run = |args: &[&str], trouble: &str| {
        let mut command = desk.command(&[&["run", "--", "env"], args, &[&backup]].concat());
        Answer::of(sabotage(command.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0"), trouble))
    };
    let right = format!("{}\n", 3 * 5 * 11 * 19 + 1);
    let plain = desk.ask(&["run", "--", &backup]);
    assert!(plain.stdout == right && plain.stderr.contains("nothing is saved"));
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/backup"), "saved");
    let from_sample = run(&[], "");
    assert!(from_sample.stdout == right && from_sample.stderr.contains("goes on from block 264"));
    let mut resumed = String::new();
    for manifests in 1.. {
        if run(&[], &format!("after {manifests} 0")).code == 0 {
            break;
        }
        run(&["STEP=2"], "").fails(3, &["other arguments or data"]);
        let again = run(&[], "").success();
        assert_eq!(again.stdout, right);
        resumed += &again.stderr;
    }
    assert!(
        resumed.contains("launch 0 goes on from block")
            && resumed.contains("launch 1 goes on from block"),
        "{resumed}"
    );
}
