//! The C library, under Open MPI.

mod backup;
mod calls;
mod kernels;

use crate::support::{Answer, Desk, in_place_of, mpirun, sabotage, side_by_side, text, words};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpguard_testkit::{cached, program, root, tool};

/// `saved/local` has a folder for each node.
const CONFIG: &str = "[Basic]\nckpt_dir = saved/local\nglbl_dir = saved/global\nmeta_dir = saved/meta\nenable_dcp = 1
    [Restart]\nfailure = 0\nexec_id = NULL\n[Advanced]\nlocal_test = 1\nnode_size = 1\n";

fn flags(desk: &Desk) -> String {
    desk.ask(&words("fti-config --cflags --libs")).success().stdout
}

/// The settings are in `[Basic]`, unless they begin another section.
fn desk_with(settings: &str) -> Desk {
    let desk = Desk::new("cpu");
    desk.write("config.fti", format!("{CONFIG}[Basic]\n{settings}\n"));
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

/// A job of `tests/programs/NAME.c`.
fn c_program(desk: &Desk, name: &str, args: &str) -> Command {
    let source = PathBuf::from(format!("tests/programs/{name}.c"));
    let built = cached(name, &[&source], &[&flags(desk)], |output| compile(desk, &source, output));
    let mut command = Command::new(built);
    command.args(words(args)).current_dir(desk.path(""));
    command
}

fn ring(desk: &Desk, ranks: &str, args: &str, trouble: &str) -> Answer {
    Answer::of(&mut mpirun(ranks, sabotage(&mut c_program(desk, "fti_calls", args), trouble)))
}

fn build(desk: &Desk, source: &str, more: &str) -> String {
    text(program(source, &words(&format!("-cudart shared {more} {}", flags(desk)))))
}

/// On a GPU the program runs by itself, so that the library asks the real driver about its memory.
fn unsupervised(desk: &Desk, program: &str, args: &[&str]) -> Command {
    let mut command = desk.command(&[&["run", "--", program], args].concat());
    if desk.device == "cuda" {
        command = in_place_of(&command, program);
        command.args(args);
    }
    command
}

fn unbroken(ranks: &str, steps: usize) -> String {
    ring(&desk_with(""), ranks, &"s".repeat(steps), "").success().stdout
}

fn last_number(text: &str, before: &str) -> u32 {
    text.rsplit_once(before)
        .map_or(0, |(_, rest)| rest.split([' ', '\n']).next().unwrap().parse().unwrap())
}

fn conditions(desk: &Desk) -> Vec<String> {
    let found = desk.ask(&words("checkpoint verify --json saved")).json();
    found["checkpoints"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| format!("{} {}", found["level"], found["condition"].as_str().unwrap()))
        .collect()
}

fn lose(desk: &Desk, nodes: &[u32]) {
    nodes.iter().for_each(|node| {
        fs::remove_dir_all(desk.path(&format!("saved/local/node{node}"))).unwrap()
    });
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
    ring(&desk, "4", "3i1 0", "").fails(7, &["of 5 ranks, and there are 4", "set aside"]);
    assert_eq!(conditions(&desk), ["3 whole", "2 whole"]);
    lose(&desk, &[0, 1]);
    ring(&desk, "5", "3i1 1", "")
        .fails(7, &["passed over checkpoint number 2", "resumed after step 1"]);
    lose(&desk, &[0, 2, 4]);
    let afresh = ring(&desk, "5", "321", "");
    afresh.fails(0, &["level 3 can't rebuild 3 of its ranks", "set aside", "saved step 3"]);
    assert_eq!(
        (afresh.stdout, conditions(&desk)),
        (right, vec!["3 broken".into(), "2 broken".into()])
    );
}

#[test]
fn a_damaged_differential_falls_back_to_the_layer_before_it() {
    let desk = desk_with("");
    ring(&desk, "2", "8888 3", "").fails(7, &["saved step 3"]);
    let execution = fs::read_dir(desk.path("saved/global")).unwrap().next().unwrap().unwrap();
    fs::write(execution.path().join("global/checkpoint-3/rank-1.data"), "damaged").unwrap();
    let again = ring(&desk, "2", "8888", "").success();
    assert_eq!(
        (last_number(&again.stderr, "resumed after step "), again.stdout),
        (2, unbroken("2", 4))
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
    for (settings, levels, code, part) in [
        ("ckpt_io = 5", "1", 3, "config.fti:13: `ckpt_io` is `5`; warpguard lacks FTI's HDF5"),
        ("[Advanced]\nlocal_test = 0", "2", 0, "level 2 needs two nodes"),
        ("", "9", 0, "HDF5"),
        ("ckpt_dir = config.fti/x", "1", 3, "is a file; name a folder"),
    ] {
        let answer = ring(&desk_with(settings), "2", levels, "");
        assert!(!answer.stderr.contains("saved step"));
        answer.fails(code, &[part]);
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
    ring(&desk, "2", "11", "").fails(3, &["another job is running"]);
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
