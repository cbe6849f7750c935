//! The C library, under Open MPI.

use crate::support::{
    Answer, Desk, in_place_of, mpirun, on_both_devices, sabotage, side_by_side, text, words,
};
use std::fs;
use std::path::Path;
use std::process::Command;
use warpguard_testkit::{cached, program, root, tool};

on_both_devices!(
    a_kill_inside_a_kernel_gives_the_unbroken_result,
    the_macros_without_mpi_resume_their_launch,
    a_launch_that_may_write_unsaved_memory_is_named,
    a_restart_needs_the_same_pointers_and_blocks,
    host_threads_take_turns_with_their_launches,
    a_checkpoint_waits_for_the_program_s_own_context
);

/// `saved/local` has a folder for each node.
const CONFIG: &str = "[Basic]\nckpt_dir = saved/local\nglbl_dir = saved/global\nmeta_dir = saved/meta\nenable_dcp = 1
    [Restart]\nfailure = 0\nexec_id = NULL\n[Advanced]\nlocal_test = 1\nnode_size = 1\n";

fn flags(desk: &Desk) -> String {
    desk.ask(&words("fti-config --cflags --libs")).success().stdout
}

fn desk_with(settings: &str) -> Desk {
    let desk = Desk::new("cpu");
    desk.write("config.fti", format!("{CONFIG}{settings}\n"));
    desk
}

fn compile(desk: &Desk, source: &Path, output: &Path) -> Command {
    let mut command = Command::new(tool(&["mpicc"]));
    command
        .args(["-Wall", "-Wextra", "-Werror", "-o"])
        .arg(output)
        .arg(source)
        .args(words(&flags(desk)));
    command
}

fn ring(desk: &Desk, ranks: &str, args: &str, trouble: &str) -> Answer {
    let source = Path::new("tests/programs/fti_calls.c");
    let mut own = Command::new(cached("fti_calls", &[source], &[&flags(desk)], |output| {
        compile(desk, source, output)
    }));
    Answer::of(&mut mpirun(
        ranks,
        sabotage(own.args(words(args)).current_dir(desk.path("")), trouble),
    ))
}

fn unbroken(ranks: &str, steps: usize) -> String {
    ring(&desk_with(""), ranks, &"s".repeat(steps), "").success().stdout
}

fn last_number(text: &str, before: &str) -> u32 {
    text.rsplit_once(before)
        .map_or(0, |own| own.1.split([' ', '\n']).next().unwrap().parse().unwrap())
}

fn conditions(desk: &Desk) -> Vec<String> {
    let found = desk.ask(&words("checkpoint verify --json saved")).json();
    found["checkpoints"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| format!("{} {}", own["level"], own["condition"].as_str().unwrap()))
        .collect()
}

fn lose(desk: &Desk, nodes: &[u32]) {
    nodes
        .iter()
        .for_each(|own| fs::remove_dir_all(desk.path(&format!("saved/local/node{own}"))).unwrap());
}

/// The second checkpoint is the one that is broken off. The store's own tests kill each of the ranks.
#[test]
fn a_kill_at_every_step_of_every_level_leaves_the_old_checkpoint_or_the_new() {
    let right = unbroken("3", 2);
    side_by_side(["1", "2", "3", "4", "8"].into_iter(), |level| {
        let (first, steps, mut seen) = (desk_with(""), level.repeat(2), Vec::new());
        ring(&first, "3", &format!("{steps} 1"), "").fails(7, &["saved step 1"]);
        for step in 0.. {
            let desk = Desk::new("cpu");
            desk.copy_in(&first.path(""), "");
            let killed = ring(&desk, "3", &format!("{steps}1 2"), &format!("kill {step} 0"));
            if level != "1" {
                lose(&desk, &[step % 3]);
            }
            let again = ring(&desk, "3", &steps, "").success();
            seen.push(last_number(&again.stderr, "resumed after step "));
            assert_eq!(again.stdout, right);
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
    let (desk, right) = (desk_with("group_size = 5"), unbroken("5", 3));
    ring(&desk, "5", "3i1 1", "").fails(7, &[]);
    lose(&desk, &[1, 2]);
    assert_eq!(conditions(&desk), ["3 repairable"]);
    ring(&desk, "5", "3i1 2", "").fails(7, &["rebuilt 4", "resumed after step 1"]);
    assert_eq!(conditions(&desk), ["3 whole", "2 whole"]);
    ring(&desk, "4", "3i1", "").fails(0, &["of 5 ranks, and there are 4", "failure = 0"]);
    assert_eq!(conditions(&desk), ["3 whole", "2 whole"]);
    lose(&desk, &[0, 1]);
    ring(&desk, "5", "3i1 1", "")
        .fails(7, &["passed over checkpoint number 2", "resumed after step 1"]);
    lose(&desk, &[0, 2, 4]);
    let refused = ring(&desk, "5", "321", "");
    refused.fails(0, &["level 3 can't rebuild 3 of its ranks", "none was removed"]);
    assert_eq!(
        (refused.stdout, conditions(&desk)),
        (right, vec!["3 broken".into(), "2 broken".into()])
    );
}

#[test]
fn a_full_disk_fails_the_checkpoint_and_keeps_the_last() {
    let desk = desk_with("");
    ring(&desk, "3", "333 2", "full 16 1").fails(7, &["saved step 1", "No space left"]);
    assert_eq!(conditions(&desk), ["3 whole"]);
    let again = ring(&desk, "3", "333", "").success();
    assert_eq!(
        (last_number(&again.stderr, "resumed after step "), again.stdout),
        (1, unbroken("3", 3))
    );
}

#[test]
fn heads_finish_checkpoints_in_the_background() {
    let right = unbroken("4", 3);
    for level in ["2", "3", "4"] {
        let desk =
            desk_with("head = 1\nnode_size = 3\ninline_l2 = 0\ninline_l3 = 0\ninline_l4 = 0");
        // The second checkpoint waits for the first.
        ring(&desk, "6", &format!("{level}11 2"), "").fails(7, &["the heads do the rest"]);
        assert_eq!(conditions(&desk), [format!("{level} whole"), "1 whole".into()]);
        lose(&desk, &[1]);
        let again = ring(&desk, "6", &level.repeat(3), "").success();
        assert_eq!((last_number(&again.stderr, "resumed after step "), &again.stdout), (1, &right));
        assert!(conditions(&desk).is_empty());
    }
}

#[test]
fn the_last_checkpoint_is_kept_on_request_and_snapshots_follow_the_clock() {
    let desk = desk_with("keep_last_ckpt = 1\nckpt_l2 = 1e-9");
    ring(&desk, "2", "ss", "").fails(0, &["saved step 2"]);
    assert_eq!(conditions(&desk), ["4 whole"]);
    assert!(fs::read_to_string(desk.path("config.fti")).unwrap().contains("failure = 2\n"));
    lose(&desk, &[0, 1]);
    let longer = ring(&desk, "2", "ssss", "").success();
    assert_eq!(
        (last_number(&longer.stderr, "resumed after step "), longer.stdout),
        (2, unbroken("2", 4))
    );
}

#[test]
fn what_it_lacks_or_can_t_promise_is_named() {
    for (settings, levels, part) in [
        ("ckpt_io = 5", "1", "config.fti:12: `ckpt_io` is `5`; warpguard lacks FTI's HDF5"),
        ("local_test = 0", "2", "level 2 needs two nodes"),
        ("", "9", "HDF5"),
        ("failure = 1", "1", "no checkpoint of the execution NULL"),
        ("ckpt_dir = config.fti/x", "1", "is a file; name a folder"),
    ] {
        let answer = ring(&desk_with(settings), "2", levels, "");
        assert!(!answer.stderr.contains("saved step"));
        answer.fails(0, &[part]);
    }
    let desk = desk_with("");
    desk.write("s.c", "#include <fti.h>\nint main(void) { return FTI_SendFile(\"a\", \"b\"); }");
    Answer::of(&mut compile(&desk, &desk.path("s.c"), &desk.path("s")))
        .fails(1, &["lacks the staging"]);
}

#[test]
fn a_running_execution_is_not_resumed_by_a_second_job() {
    let desk = desk_with("");
    ring(&desk, "2", "11 1", "").fails(7, &[]);
    let execution = fs::read_dir(desk.path("saved/meta")).unwrap().next().unwrap().unwrap().path();
    let lock = fs::File::open(execution.join("meta/lock")).unwrap();
    lock.lock().unwrap();
    ring(&desk, "2", "11", "").fails(0, &["another job is running"]);
    assert_eq!(conditions(&desk), ["1 whole"]);
}

#[test]
fn a_restart_takes_the_sample_of_version_1() {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/fti"), "");
    // Each loss makes it fall back: to the partner's copy, to the parity, and to a differential checkpoint.
    for (nodes, step) in [(&[0][..], 4), (&[0, 1], 3), (&[0, 1, 2], 2)] {
        lose(&desk, nodes);
        ring(&desk, "4", &format!("88321 {step}"), "")
            .fails(7, &[&format!("resumed after step {step}")]);
    }
    assert_eq!(ring(&desk, "4", "88321", "").success().stdout, unbroken("4", 5));
}

/// On a GPU the program runs by itself, so that the library asks the real driver about its memory.
fn unsupervised(desk: &Desk, program: &str, args: &[&str]) -> Command {
    let mut own = desk.command(&[&["run", "--", program], args].concat());
    if desk.device == "cuda" {
        own = in_place_of(&own, program);
        own.args(args);
    }
    own
}

fn one_rank(desk: &Desk, args: &[&str]) -> Answer {
    let program = build(desk, "tests/programs/fti_kernel.cu", "-ccbin mpicxx -DOMPI_SKIP_MPICXX");
    Answer::of(&mut mpirun("1", &unsupervised(desk, &program, args))).success()
}

#[test]
fn a_kernel_goes_on_from_the_sample_of_version_1() {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/fti-kernel"), "");
    let Answer { stdout, stderr, .. } = one_rank(&desk, &[]);
    assert_eq!(stdout, format!("{}\n", 600 * 601 / 2));
    assert!(stderr.contains("kernel 1 goes on from block 264 of 600"), "{stderr}");
}

fn a_checkpoint_waits_for_the_program_s_own_context(desk: &Desk) {
    desk.write("config.fti", CONFIG);
    let steps = if desk.device == "cpu" { "1000" } else { "50000000" };
    assert_eq!(one_rank(desk, &["context", steps]).stdout, "7\n");
}

#[test]
fn a_head_needs_no_kernel_under_run() {
    let desk = desk_with("head = 1\nnode_size = 2");
    let heat = build(&desk, "examples/heat/heat.cu", "-ccbin mpicxx -DOMPI_SKIP_MPICXX");
    for protect in ["", "--protect dmr"] {
        let flags = format!("run --threads 1 {protect} --");
        let own = desk.command(&[&words(&flags)[..], &[&heat, "config.fti", "64", "1"]].concat());
        assert!(!Answer::of(&mut mpirun("2", &own)).success().stdout.is_empty());
    }
}

fn pointers(desk: &Desk, way: &str) -> Command {
    let mut own = unsupervised(desk, &build(desk, "tests/programs/backup_pointers.cu", ""), &[way]);
    own.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0");
    own
}

fn a_launch_that_may_write_unsaved_memory_is_named(desk: &Desk) {
    for (way, warning, distance) in [
        ("neighbour", Some("is not saved"), "4096"),
        ("freed", Some("is not saved"), "0"),
        ("end", None, ""),
        ("plain-struct", Some("has a struct that points to memory"), ""),
        ("saved-struct", None, ""),
    ] {
        let Answer { stdout, stderr, .. } = Answer::of(&mut pointers(desk, way)).success();
        assert!(
            warning.map_or(!stderr.contains("at line"), |own| stderr.contains(own)),
            "{way}: {stderr}"
        );
        // Only the CPU device promises where it puts an allocation.
        assert!(desk.device != "cpu" || stdout.trim() == distance, "{way}: {stdout}");
    }
}

fn a_restart_needs_the_same_pointers_and_blocks(desk: &Desk) {
    for way in ["halves", "inputs", "blocks"] {
        assert_ne!(Answer::of(sabotage(&mut pointers(desk, way), "after 1 0")).code, 0);
        Answer::of(pointers(desk, way).env("OTHER", "1")).fails(3, &["other arguments or data"]);
        let again = Answer::of(&mut pointers(desk, way)).success();
        assert!(again.stdout == "2000\n" && again.stderr.contains("goes on from block"), "{way}");
    }
}

#[test]
fn a_restart_checks_the_pointers_in_the_sample_of_version_1() {
    let desk = Desk::new("cpu");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/backup-layout"), "saved");
    Answer::of(pointers(&desk, "halves").env("OTHER", "1")).fails(3, &["other arguments or data"]);
    let again = Answer::of(&mut pointers(&desk, "halves")).success();
    assert_eq!(again.stdout, "2000\n");
    assert!(again.stderr.contains("goes on from block 264"), "{}", again.stderr);
}

fn host_threads_take_turns_with_their_launches(desk: &Desk) {
    assert_eq!(Answer::of(&mut pointers(desk, "threads")).success().stdout, "12000\n");
}

#[test]
fn calls_that_would_spoil_a_restart_are_refused() {
    let desk = desk_with("");
    let run = |body: &str| {
        desk.write("s.c", format!("#include <fti.h>\n#include <pthread.h>
            void *launch(void *none) {{ warpguard_fti_kernel(2); return none; }}
            int main(void) {{ MPI_Init(0, 0); FTI_Init(\"config.fti\", MPI_COMM_WORLD); {body} FTI_Finalize(); return MPI_Finalize(); }}"));
        Answer::of(&mut compile(&desk, &desk.path("s.c"), &desk.path("s"))).success();
        Answer::of(&mut mpirun("1", Command::new(desk.path("s")).current_dir(desk.path(""))))
    };
    let unknown =
        run(r#"int x; printf("%d", FTI_Protect(FTI_getIDFromString("x"), &x, 1, FTI_INTG));"#);
    unknown.fails(0, &["for an unknown name"]);
    assert_eq!(unknown.stdout, "-1");
    // The second thread comes while the first is between the steps of its macro.
    run("pthread_t other; struct warpguard_slice slice; struct warpguard_step step = {1, 1, 1, false};
        warpguard_fti_kernel(1); pthread_create(&other, 0, launch, 0); sleep(2);
        while (warpguard_fti_slice(&slice, step)) {} pthread_join(other, 0);")
        .fails(3, &["two host threads"]);
}

fn build(desk: &Desk, source: &str, more: &str) -> String {
    text(program(source, &words(&format!("-cudart shared {more} {}", flags(desk)))))
}

fn a_kill_inside_a_kernel_gives_the_unbroken_result(desk: &Desk) {
    let heat = build(desk, "examples/heat/heat.cu", "-ccbin mpicxx -DOMPI_SKIP_MPICXX");
    let run = |protect: &str, trouble: &str| {
        let mut own = desk.command(
            &[
                &words(&format!("run --threads 1 {protect} --"))[..],
                &[&heat, "config.fti", "1100", "2"],
            ]
            .concat(),
        );
        Answer::of(&mut mpirun("2", sabotage(&mut own, trouble)))
    };
    fs::copy(root().join("examples/heat/config.fti"), desk.path("config.fti")).unwrap();
    let right = run("", "").success().stdout;
    for protect in ["", "--protect dmr"] {
        desk.write("config.fti", format!("{CONFIG}ckpt_l2 = 1e-9\n"));
        let mut places = Vec::new();
        let last = loop {
            // Rank 0 writes two copies of each manifest, and perhaps one when it resumes.
            let answer = run(protect, "after 4 0");
            places.extend(
                answer.stderr.lines().filter(|own| own.contains("goes on from")).map(String::from),
            );
            if answer.code == 0 {
                break answer;
            }
            assert!(answer.code == 137 && places.len() < 40, "{}", answer.stderr);
            lose(desk, &[places.len() as u32 % 2]);
        };
        assert_eq!(last.stdout, right);
        let inside = |own: &&String| last_number(own, "block ") < last_number(own, " of ");
        assert!(
            ["kernel 1", "kernel 2"]
                .iter()
                .all(|own| places.iter().any(|place| place.contains(own))),
            "{places:?}"
        );
        assert!(places.iter().find(inside).is_some(), "{places:?}");
    }
}

fn the_macros_without_mpi_resume_their_launch(desk: &Desk) {
    let backup = build(desk, "tests/programs/backup.cu", "");
    let run = |args: &[&str], trouble: &str| {
        let mut own = desk.command(&[&["run", "--", "env"], args, &[&backup]].concat());
        Answer::of(sabotage(own.env("BACKUP_DIR", "saved").env("BACKUP_QUANTUM", "0"), trouble))
    };
    let right = format!("{}\n", 3 * 5 * 11 * 19 + 1);
    let plain = desk.ask(&["run", "--", &backup]);
    assert!(plain.stdout == right && plain.stderr.contains("nothing is saved"));
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/backup"), "saved");
    let from_sample = run(&[], "");
    assert!(from_sample.stdout == right && from_sample.stderr.contains("goes on from block 264"));
    run(&["PLAIN=1"], "").fails(0, &["is not saved, since it may write"]);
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
