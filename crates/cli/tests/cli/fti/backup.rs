//! The macros of `cuda_backup.h`, for programs without MPI.

use super::{build, program_command};
use crate::support::{CommandOutput, TestFolder, on_both_devices, with_checkpoint_failure};
use std::process::Command;
use warpguard_testkit::root;

on_both_devices!(
    the_macros_without_mpi_resume_their_launch,
    all_that_a_launch_writes_is_saved_and_all_that_it_reads_is_checked,
    a_launch_that_would_be_wrong_is_refused,
    host_threads_take_turns_with_their_launches
);

fn checkpointed_program(folder: &TestFolder, source: &str, args: &[&str]) -> Command {
    let mut command = program_command(folder, &build(folder, source, ""), args);
    command.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0");
    command
}

fn pointers_program(folder: &TestFolder, way: &str) -> Command {
    checkpointed_program(folder, "tests/programs/backup_pointers.cu", &[way])
}

#[track_caller]
fn assert_resumes_only_as_saved(folder: &TestFolder, way: &str, differences: &[&str]) {
    for other in differences {
        CommandOutput::of(pointers_program(folder, way).env("OTHER", other))
            .assert_exit(3, &["other arguments or data"]);
    }
    let again = CommandOutput::of(&mut pointers_program(folder, way));
    again.assert_exit(0, &["goes on from block"]);
    assert_eq!(again.stdout, "2000\n", "{way}");
}

fn all_that_a_launch_writes_is_saved_and_all_that_it_reads_is_checked(folder: &TestFolder) {
    for (way, differences) in [
        ("saved", &["output-pointer", "input-pointer", "block", "constant"][..]),
        ("plain", &["input-data"]),
        ("struct", &["field"]),
        ("freed", &[]),
        ("variable", &[]),
        ("handled-error", &[]),
    ] {
        assert_ne!(
            CommandOutput::of(with_checkpoint_failure(
                &mut pointers_program(folder, way),
                "after 1 0"
            ))
            .code,
            0,
            "{way}"
        );
        assert_resumes_only_as_saved(folder, way, differences);
    }
}

fn a_launch_that_would_be_wrong_is_refused(folder: &TestFolder) {
    CommandOutput::of(&mut pointers_program(folder, "no-continue"))
        .assert_exit(3, &["never came to its CONTINUE"]);
    // Only the CPU device promises that one allocation begins where the other ends.
    if folder.device == "cpu" {
        CommandOutput::of(&mut pointers_program(folder, "end"))
            .assert_exit(3, &["ends where an argument points"]);
    }
}

#[test]
fn a_restart_checks_the_pointers_in_the_sample_of_version_1() {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/backup-layout"), "saved");
    assert_resumes_only_as_saved(&folder, "halves", &["output-pointer"]);
}

#[test]
fn the_sample_of_version_2_resumes_in_another_build_only_on_request() {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("tests/samples/v2/checkpoints/backup"), "saved");
    let mut job = checkpointed_program(&folder, "tests/programs/backup.cu", &[]);
    CommandOutput::of(job.env("PLAIN", "1")).assert_exit(3, &["another build"]);
    let again = CommandOutput::of(job.env("WARPGUARD_SAME_KERNELS", "1"));
    again.assert_exit(0, &["launch 1 goes on from block"]);
    assert_eq!(again.stdout, format!("{}\n", 3 * 5 * 11 * 19 + 1));
}

fn host_threads_take_turns_with_their_launches(folder: &TestFolder) {
    assert_eq!(
        CommandOutput::of(&mut pointers_program(folder, "threads")).success().stdout,
        "12000\n"
    );
}

fn the_macros_without_mpi_resume_their_launch(folder: &TestFolder) {
    let backup = build(folder, "tests/programs/backup.cu", "");
    let run = |args: &[&str], failure: &str| {
        let mut command = folder.command(&[&["run", "--", "env"], args, &[&backup]].concat());
        CommandOutput::of(with_checkpoint_failure(
            command.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0"),
            failure,
        ))
    };
    let expected = format!("{}\n", 3 * 5 * 11 * 19 + 1);
    let plain = folder.warpguard(&["run", "--", &backup]);
    assert!(plain.stdout == expected && plain.stderr.contains("nothing is saved"));
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/backup"), "saved");
    let from_sample = run(&[], "");
    assert!(
        from_sample.stdout == expected && from_sample.stderr.contains("goes on from block 264")
    );
    let mut resumed = String::new();
    for manifests in 1.. {
        if run(&[], &format!("after {manifests} 0")).code == 0 {
            break;
        }
        run(&["STEP=2"], "").assert_exit(3, &["other arguments or data"]);
        let again = run(&[], "").success();
        assert_eq!(again.stdout, expected);
        resumed += &again.stderr;
    }
    assert!(
        resumed.contains("launch 0 goes on from block")
            && resumed.contains("launch 1 goes on from block"),
        "{resumed}"
    );
}
