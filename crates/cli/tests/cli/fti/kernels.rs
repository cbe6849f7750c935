//! `FTI_Protect_Kernel`: restarts inside a kernel, and the rules that they need.

use super::{CONFIG, build, folder_with, last_number, lose_nodes, program_command};
use crate::support::{
    CommandOutput, TestFolder, mpirun, on_both_devices, with_checkpoint_failure, words,
};
use std::fs;
use std::process::Command;
use warpguard_testkit::{root, sample};

on_both_devices!(
    a_kill_inside_a_kernel_gives_the_uninterrupted_result,
    a_checkpoint_waits_for_a_context_that_the_program_created,
    a_resumed_kernel_gives_the_right_result,
    a_launch_that_could_not_be_resumed_ends_the_first_run,
    a_restart_whose_launch_differs_is_refused
);

const WITH_MPI: &str = "-ccbin mpicxx -DOMPI_SKIP_MPICXX";

fn one_rank(folder: &TestFolder, args: &[&str]) -> Command {
    let program = build(folder, "tests/programs/fti_kernel.cu", WITH_MPI);
    mpirun("1", &program_command(folder, &program, args))
}

#[test]
fn a_kernel_resumes_from_the_sample_of_each_version() {
    for version in ["v1", "v2"] {
        let folder = TestFolder::new("cpu");
        folder.copy_in(&root().join(format!("tests/samples/{version}/checkpoints/fti-kernel")), "");
        let mut job = one_rank(&folder, &[]);
        // The sample is of another build.
        let output = CommandOutput::of(job.env("WARPGUARD_SAME_KERNELS", "1"));
        output.assert_exit(0, &["kernel 1 goes on from block 264 of 600"]);
        assert_eq!(output.stdout, format!("{}\n", 600 * 601 / 2));
    }
}

fn a_checkpoint_waits_for_a_context_that_the_program_created(folder: &TestFolder) {
    folder.write("config.fti", CONFIG);
    let steps = if folder.device == "cpu" { "1000" } else { "50000000" };
    assert_eq!(
        CommandOutput::of(&mut one_rank(folder, &["context", steps])).success().stdout,
        "7\n"
    );
}

#[test]
fn a_head_needs_no_kernel_under_run() {
    let folder = folder_with("head = 1\nnode_size = 2");
    let heat = build(&folder, "examples/heat/heat.cu", WITH_MPI);
    for protect in ["", "--protect dmr"] {
        let flags = format!("run --threads 1 {protect} --");
        let command =
            folder.command(&[&words(&flags)[..], &[&heat, "config.fti", "64", "1"]].concat());
        assert!(!CommandOutput::of(&mut mpirun("2", &command)).success().stdout.is_empty());
    }
}

fn a_kill_inside_a_kernel_gives_the_uninterrupted_result(folder: &TestFolder) {
    let heat = build(folder, "examples/heat/heat.cu", WITH_MPI);
    let run = |protect: &str, failure: &str| {
        let mut command = folder.command(
            &[
                &words(&format!("run --threads 1 {protect} --"))[..],
                &[&heat, "config.fti", "1100", "2"],
            ]
            .concat(),
        );
        CommandOutput::of(&mut mpirun("2", with_checkpoint_failure(&mut command, failure)))
    };
    fs::copy(root().join("examples/heat/config.fti"), folder.path("config.fti")).unwrap();
    let expected = run("", "").success().stdout;
    for protect in sample(1, ["", "--protect dmr"]) {
        folder.write("config.fti", format!("{CONFIG}[Basic]\nckpt_l2 = 1e-9\n"));
        let mut places = Vec::new();
        let last = loop {
            // Rank 0 writes two copies of each manifest, and perhaps one when it resumes.
            let output = run(protect, "after 4 0");
            places.extend(
                output
                    .stderr
                    .lines()
                    .filter(|line| line.contains("goes on from"))
                    .map(String::from),
            );
            if output.code == 0 {
                break output;
            }
            assert!(output.code == 137 && places.len() < 40, "{}", output.stderr);
            lose_nodes(folder, &[places.len() as u32 % 2]);
        };
        assert_eq!(last.stdout, expected);
        let inside = |place: &&String| last_number(place, "block ") < last_number(place, " of ");
        assert!(
            ["kernel 1", "kernel 2"]
                .iter()
                .all(|kernel| places.iter().any(|place| place.contains(kernel))),
            "{places:?}"
        );
        assert!(places.iter().find(inside).is_some(), "{places:?}");
    }
}

/// Begins a new execution, in which a checkpoint is due at every launch.
fn start_afresh(folder: &TestFolder) {
    folder.write("config.fti", format!("{CONFIG}[Basic]\nckpt_l1 = 1e-9\n"));
}

/// Runs `fti_rules.cu` in this way, with these environment variables.
fn run_rules(folder: &TestFolder, way: &str, variables: &[(&str, &str)]) -> CommandOutput {
    let program = build(folder, "tests/programs/fti_rules.cu", WITH_MPI);
    CommandOutput::of(
        mpirun("1", &program_command(folder, &program, &[way])).envs(variables.iter().copied()),
    )
}

fn interrupt(folder: &TestFolder, way: &str) {
    start_afresh(folder);
    run_rules(folder, way, &[("STOP", "4")]).assert_exit(7, &[]);
}

/// What `fti_rules.cu` prints after its eight launches.
fn expected_result() -> String {
    let (last, _) = (0..8).fold((0, 0), |(from, to), _| (to + 3 * from + 7, from));
    format!("{last}\n")
}

fn a_resumed_kernel_gives_the_right_result(folder: &TestFolder) {
    for way in ["reused-id", "helper", "swap-and-protect", "handled-error"] {
        interrupt(folder, way);
        let again = run_rules(folder, way, &[]);
        again.assert_exit(0, &["goes on from block"]);
        assert_eq!(again.stdout, expected_result(), "{way}");
    }
}

fn a_launch_that_could_not_be_resumed_ends_the_first_run(folder: &TestFolder) {
    for (way, cause) in [
        ("no-continue", "never came to its CONTINUE"),
        ("kernel-pointer", "never came to its CONTINUE"),
        ("late-continue", "before its CONTINUE"),
        ("surface", "gets a texture or a surface"),
        ("surface-in-memory", "whose handle is in an allocation of 32 bytes"),
        ("large-table", "unprotected memory in an allocation of 24 bytes"),
        ("repointed", "writes to unprotected memory in an allocation of 40 bytes"),
        ("repointed-large", "has come to point to an allocation of 40 bytes"),
        ("counter", "protect the counter"),
        ("output", "writes to unprotected memory in an allocation of 32 bytes"),
        ("variable", "writes to unprotected memory in the module variable `tally`"),
    ] {
        start_afresh(folder);
        run_rules(folder, way, &[]).assert_exit(3, &[cause]);
    }
    start_afresh(folder);
    run_rules(folder, "repointed-to-protected", &[]).success();
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_can_reach_the_device_heap_is_not_saved() {
    let folder = TestFolder::new("cuda");
    start_afresh(&folder);
    let program = build(&folder, "tests/programs/fti_rules.cu", &format!("{WITH_MPI} -DHEAP"));
    CommandOutput::of(&mut mpirun("1", &program_command(&folder, &program, &["heap"])))
        .assert_exit(3, &["the device's heap"]);
}

fn a_restart_whose_launch_differs_is_refused(folder: &TestFolder) {
    for (way, cause) in [("swap", "pointers lead elsewhere"), ("swap-elsewhere", "another order")] {
        interrupt(folder, way);
        run_rules(folder, way, &[]).assert_exit(3, &[cause]);
    }
    interrupt(folder, "plain");
    for (other, cause) in [
        ("constant", "`factor` has other contents"),
        ("input", "32 bytes has other contents"),
        ("argument", "has another value"),
    ] {
        run_rules(folder, "plain", &[("OTHER", other)]).assert_exit(3, &[cause]);
    }
    assert_eq!(run_rules(folder, "plain", &[]).success().stdout, expected_result());
}
