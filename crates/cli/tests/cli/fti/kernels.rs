//! `FTI_Protect_Kernel`: restarts inside a kernel, and the rules that they need.

use super::{CONFIG, build, desk_with, last_number, lose, unsupervised};
use crate::support::{Answer, Desk, mpirun, on_both_devices, sabotage, words};
use std::fs;
use std::process::Command;
use warpguard_testkit::root;

on_both_devices!(
    a_kill_inside_a_kernel_gives_the_unbroken_result,
    a_checkpoint_waits_for_the_program_s_own_context,
    a_resumed_kernel_gives_the_right_result,
    a_launch_that_could_not_be_resumed_ends_the_first_run,
    a_restart_whose_launch_differs_is_refused
);

const WITH_MPI: &str = "-ccbin mpicxx -DOMPI_SKIP_MPICXX";

fn one_rank(desk: &Desk, args: &[&str]) -> Command {
    let program = build(desk, "tests/programs/fti_kernel.cu", WITH_MPI);
    mpirun("1", &unsupervised(desk, &program, args))
}

#[test]
fn a_kernel_goes_on_from_the_sample_of_each_version() {
    for version in ["v1", "v2"] {
        let desk = Desk::new("cpu");
        desk.copy_in(&root().join(format!("tests/samples/{version}/checkpoints/fti-kernel")), "");
        let mut job = one_rank(&desk, &[]);
        // The sample is of another build.
        let answer = Answer::of(job.env("WARPGUARD_SAME_KERNELS", "1"));
        answer.fails(0, &["kernel 1 goes on from block 264 of 600"]);
        assert_eq!(answer.stdout, format!("{}\n", 600 * 601 / 2));
    }
}

fn a_checkpoint_waits_for_the_program_s_own_context(desk: &Desk) {
    desk.write("config.fti", CONFIG);
    let steps = if desk.device == "cpu" { "1000" } else { "50000000" };
    assert_eq!(Answer::of(&mut one_rank(desk, &["context", steps])).success().stdout, "7\n");
}

#[test]
fn a_head_needs_no_kernel_under_run() {
    let desk = desk_with("head = 1\nnode_size = 2");
    let heat = build(&desk, "examples/heat/heat.cu", WITH_MPI);
    for protect in ["", "--protect dmr"] {
        let flags = format!("run --threads 1 {protect} --");
        let command =
            desk.command(&[&words(&flags)[..], &[&heat, "config.fti", "64", "1"]].concat());
        assert!(!Answer::of(&mut mpirun("2", &command)).success().stdout.is_empty());
    }
}

fn a_kill_inside_a_kernel_gives_the_unbroken_result(desk: &Desk) {
    let heat = build(desk, "examples/heat/heat.cu", WITH_MPI);
    let run = |protect: &str, trouble: &str| {
        let mut command = desk.command(
            &[
                &words(&format!("run --threads 1 {protect} --"))[..],
                &[&heat, "config.fti", "1100", "2"],
            ]
            .concat(),
        );
        Answer::of(&mut mpirun("2", sabotage(&mut command, trouble)))
    };
    fs::copy(root().join("examples/heat/config.fti"), desk.path("config.fti")).unwrap();
    let right = run("", "").success().stdout;
    for protect in ["", "--protect dmr"] {
        desk.write("config.fti", format!("{CONFIG}[Basic]\nckpt_l2 = 1e-9\n"));
        let mut places = Vec::new();
        let last = loop {
            // Rank 0 writes two copies of each manifest, and perhaps one when it resumes.
            let answer = run(protect, "after 4 0");
            places.extend(
                answer
                    .stderr
                    .lines()
                    .filter(|line| line.contains("goes on from"))
                    .map(String::from),
            );
            if answer.code == 0 {
                break answer;
            }
            assert!(answer.code == 137 && places.len() < 40, "{}", answer.stderr);
            lose(desk, &[places.len() as u32 % 2]);
        };
        assert_eq!(last.stdout, right);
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
fn start_afresh(desk: &Desk) {
    desk.write("config.fti", format!("{CONFIG}[Basic]\nckpt_l1 = 1e-9\n"));
}

fn rules(desk: &Desk, way: &str, variables: &[(&str, &str)]) -> Answer {
    let program = build(desk, "tests/programs/fti_rules.cu", WITH_MPI);
    Answer::of(mpirun("1", &unsupervised(desk, &program, &[way])).envs(variables.iter().copied()))
}

fn interrupt(desk: &Desk, way: &str) {
    start_afresh(desk);
    rules(desk, way, &[("STOP", "4")]).fails(7, &[]);
}

/// What `fti_rules.cu` prints after its eight launches.
fn right_result() -> String {
    let (last, _) = (0..8).fold((0, 0), |(from, to), _| (to + 3 * from + 7, from));
    format!("{last}\n")
}

fn a_resumed_kernel_gives_the_right_result(desk: &Desk) {
    for way in ["reused-id", "helper", "swap-and-protect", "handled-error"] {
        interrupt(desk, way);
        let again = rules(desk, way, &[]);
        again.fails(0, &["goes on from block"]);
        assert_eq!(again.stdout, right_result(), "{way}");
    }
}

fn a_launch_that_could_not_be_resumed_ends_the_first_run(desk: &Desk) {
    for (way, cause) in [
        ("no-continue", "never came to its CONTINUE"),
        ("kernel-pointer", "never came to its CONTINUE"),
        ("late-continue", "before its CONTINUE"),
        ("surface", "gets a texture or a surface"),
        ("surface-in-memory", "whose handle is in an allocation of 32 bytes"),
        ("large-table", "unprotected memory in an allocation of 24 bytes"),
        ("counter", "protect the counter"),
        ("output", "writes to unprotected memory in an allocation of 32 bytes"),
        ("variable", "writes to unprotected memory in the module variable `tally`"),
    ] {
        start_afresh(desk);
        rules(desk, way, &[]).fails(3, &[cause]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_that_can_reach_the_device_s_heap_is_not_saved() {
    let desk = Desk::new("cuda");
    start_afresh(&desk);
    let program = build(&desk, "tests/programs/fti_rules.cu", &format!("{WITH_MPI} -DHEAP"));
    Answer::of(&mut mpirun("1", &unsupervised(&desk, &program, &["heap"])))
        .fails(3, &["the device's heap"]);
}

fn a_restart_whose_launch_differs_is_refused(desk: &Desk) {
    for (way, cause) in [("swap", "pointers lead elsewhere"), ("swap-elsewhere", "another order")] {
        interrupt(desk, way);
        rules(desk, way, &[]).fails(3, &[cause]);
    }
    interrupt(desk, "plain");
    for (other, cause) in [
        ("constant", "`factor` has other contents"),
        ("input", "32 bytes has other contents"),
        ("argument", "has another value"),
    ] {
        rules(desk, "plain", &[("OTHER", other)]).fails(3, &[cause]);
    }
    assert_eq!(rules(desk, "plain", &[]).success().stdout, right_result());
}
