//! The files of trials in the real program: whose they are, who sees them, and when they have changed.
//!
//! The programs are scripts around `habits.cu`, whose output shows the faults of its first two blocks.

use crate::support::{Answer, Desk, Results, in_place_of, on_both_devices, portable, words};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

on_both_devices!(a_file_is_judged_and_left_alone_wherever_it_lies);

const JUDGE: &str = "-n 8 --group fp32 --judge program";
const SCRIPT: [&str; 2] = ["--", "./script"];

fn write_program(desk: &Desk, name: &str, body: &str) {
    // A file that this process has had open for writing may be busy in another test's child.
    desk.write("text", format!("#!/bin/sh\n{body}\n"));
    assert!(
        Command::new("cp").args([desk.path("text"), desk.path(name)]).status().unwrap().success()
    );
    fs::set_permissions(desk.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

/// Makes `./script` of `body`, and gives what `./app plain` prints without a fault.
fn script(desk: &Desk, body: &str) -> String {
    desk.copy_in(portable("tests/programs/habits.cu").as_ref(), "app");
    write_program(desk, "script", body);
    desk.ask(&words("run -- ./app plain")).success().stdout
}

/// The faults that `habits.cu` shows have the one outcome, and the others are masked.
#[track_caller]
fn shown_faults_are(outcome: &str, results: &Results) {
    for row in &results.rows {
        assert_eq!(row.outcome, if row.block < Some(2) { outcome } else { "masked" }, "{row:?}");
    }
    assert!(results.count(outcome) > 0);
}

fn read(desk: &Desk, name: &str) -> String {
    fs::read_to_string(desk.path(name)).unwrap()
}

fn a_file_is_judged_and_left_alone_wherever_it_lies(desk: &Desk) {
    let right = script(desk, r#"./app plain >"$1""#);
    fs::create_dir(desk.path("../side")).unwrap();
    symlink("../side", desk.path("linked")).unwrap();
    symlink("../side/out", desk.path("link")).unwrap();
    let absolute = desk.path("../side/out").display().to_string();
    let places = [&absolute, "link", "linked/out", "../side/out"];
    for path in places.into_iter().take(if desk.device == "cpu" { 4 } else { 1 }) {
        let chosen = if path == absolute { &[][..] } else { &["--file", path][..] };
        shown_faults_are("sdc", &desk.inject(JUDGE, &[chosen, &SCRIPT, &[path]].concat()));
        assert_eq!(read(desk, "../side/out"), right);
    }
}

#[test]
fn standard_error_and_what_only_a_faulty_run_does_are_judged() {
    let desk = Desk::new("cpu");
    desk.write("right", script(&desk, r#"./app plain | cmp -s - right || eval "$1""#));
    desk.write("../log", "mine\n");
    for deed in ["echo bad >&2", "echo bad >>../log", "rm ../log", ": >../new"] {
        shown_faults_are("sdc", &desk.inject(JUDGE, &[&SCRIPT[..], &[deed]].concat()));
        assert!(read(&desk, "../log") == "mine\n" && !desk.path("../new").exists());
    }
}

#[test]
fn the_first_runs_output_never_passes_for_a_trials() {
    let desk = Desk::new("cpu");
    let body = r#"out=$(./app plain); [ "$out" != "$(cat right)" ] || echo "$out" >../out"#;
    desk.write("right", script(&desk, body));
    let check = ["--check", "cmp right ../out && echo spoilt >../out"];
    shown_faults_are("sdc", &desk.inject(JUDGE, &[check, SCRIPT].concat()));
    assert_eq!(read(&desk, "../out"), read(&desk, "right"));
}

#[test]
fn an_inherited_file_is_private_too() {
    let desk = Desk::new("cpu");
    let right = script(&desk, "./app plain >&3");
    let own = desk.command(&words(&format!("inject --json --out o {JUDGE} -- ./script")));
    let mut shell = in_place_of(&own, "sh");
    shell.args(["-c", r#""$0" "$@" 3>log"#]).arg(own.get_program()).args(own.get_args());
    let answer = Answer::of(shell.stdin(Stdio::null())).success();
    shown_faults_are("sdc", &Results::read(&answer.stdout, &desk.path("o")));
    assert_eq!(read(&desk, "log"), right);
}

#[test]
fn every_trial_finds_the_inputs_that_the_first_run_found() {
    let desk = Desk::new("cpu");
    let judged_if_told =
        r#"[ "$told" != yes ] || ./app plain; [ "$told" = yes ] || ./app plain >/dev/null"#;
    let ask = |body: &str, shell_line: &str, out: &str| {
        script(&desk, &format!("{body}\n{judged_if_told}"));
        let inject =
            desk.command(&words(&format!("inject --json --out {out} {JUDGE} -- ./script")));
        let mut shell = in_place_of(&inject, "bash");
        shell.args(["-c", shell_line]).arg(inject.get_program()).args(inject.get_args());
        Answer::of(shell.stdin(Stdio::null()))
    };
    desk.write("settings", "yes\n");
    let saved =
        ask(r#"told=$(cat settings 2>&-); echo "$told" >settings"#, r#""$0" "$@""#, "saved");
    shown_faults_are("sdc", &Results::read(&saved.success().stdout, &desk.path("saved")));
    let opened = ask("read -r told <&3", r#""$0" "$@" 3<settings"#, "opened");
    shown_faults_are("sdc", &Results::read(&opened.success().stdout, &desk.path("opened")));
    ask("read -r told <&3", r#""$0" "$@" 3< <(echo yes)"#, "piped")
        .fails(3, &["a pipe as /dev/fd/3"]);
    ask("", r#"told=no "$0" "$@""#, "stored").success();
    ask("", r#"told=yes "$0" "$@""#, "stored").fails(2, &["was masked, and is now sdc"]);
}

#[test]
fn where_trials_cannot_be_traced_none_runs_in_the_program() {
    let desk = Desk::new("cpu");
    script(&desk, "./app plain >out");
    // A process has only one tracer.
    let under_a_tracer = |flags: &str| {
        let mut command = desk.command(&words(&format!("inject {flags} -- ./script")));
        command.stdout(Stdio::null()).stderr(fs::File::create(desk.path("said")).unwrap());
        warpguard_tracer::observe(&mut command).unwrap().0.unwrap().code()
    };
    assert_eq!(under_a_tracer("-n 8"), Some(0));
    assert_eq!(under_a_tracer(JUDGE), Some(3));
    assert!(read(&desk, "said").contains("could overwrite your files"));
}

#[test]
fn trials_are_reused_only_while_all_that_they_depend_on_is_unchanged() {
    let desk = Desk::new("cpu");
    script(&desk, "read -r _; LD_PRELOAD=$LD_PRELOAD:./libown.so ./app plain; cat data");
    write_program(&desk, "check", "cat limit");
    let build = |number: u32| {
        desk.write("own.c", format!("int own = {number};"));
        let mut compiler = Command::new(warpguard_testkit::tool(&["cc"]));
        compiler.args(words("-shared own.c -o libown.so")).current_dir(desk.path(""));
        assert!(compiler.status().unwrap().success());
    };
    build(1);
    words("data limit input unread").iter().for_each(|name| desk.write(name, "1\n"));
    let inject = || {
        let line = "inject --out o -n 2 --judge program --check ./check -- ./script";
        let input = fs::File::open(desk.path("input")).unwrap();
        Answer::of(desk.command(&words(line)).stdin(input))
    };
    inject().success();
    for name in words("app libown.so data check limit input") {
        let before = fs::read(desk.path(name)).unwrap();
        let append = |text: &str| {
            let mut shell = Command::new("sh");
            assert!(shell.args(["-c", text]).arg(desk.path(name)).status().unwrap().success());
        };
        append(r#"echo >>"$0""#);
        let named = if name == "input" { "/dev/stdin" } else { name };
        inject().fails(2, &[&format!("another version of {named}")]);
        append(&format!(r#"truncate -s {} "$0""#, before.len()));
    }
    desk.write("unread", "2");
    inject().fails(0, &["already held 2"]);
}

#[test]
fn a_file_that_changes_during_a_campaign_ends_it() {
    let desk = Desk::new("cpu");
    // A faulty run says so through one pipe, and waits at another.
    let body = "./app plain | cmp -s - right || { echo >said; read -r _ <go; cat right; }";
    desk.write("right", script(&desk, body));
    assert!(Command::new("mkfifo").args([desk.path("said"), desk.path("go")]).status().is_ok());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            read(&desk, "said");
            desk.write("right", "changed");
            desk.write("go", "\n");
        });
        let line = format!("inject --threads 1 {JUDGE} -- ./script");
        desk.ask(&words(&line)).fails(2, &["right has changed while the campaign ran"]);
    });
}

#[test]
fn a_kill_counts_only_if_the_fault_brings_it_about_again() {
    let desk = Desk::new("cpu");
    desk.write("right", script(&desk, r#"./app plain | cmp -s - right || eval "$1""#));
    fs::create_dir(desk.path("cache")).unwrap();
    // Only in the driver's cache can one run leave a mark for the next.
    let once = "[ -e cache/index ] || { : >cache/index; kill -9 $$; }; echo bad >cache/mine";
    for (outcome, deed) in [("sdc", once), ("crash", "kill -9 $$")] {
        let line = format!("inject --json --out {outcome} -n 3 --group fp32 --judge program");
        let mut command = desk.command(&[&words(&line)[..], &SCRIPT, &[deed]].concat());
        let answer = Answer::of(command.env("CUDA_CACHE_PATH", desk.path("cache"))).success();
        shown_faults_are(outcome, &Results::read(&answer.stdout, &desk.path(outcome)));
    }
    assert!(desk.path("cache/index").exists() && !desk.path("cache/mine").exists());
}

#[test]
fn a_full_temporary_folder_is_no_outcome_and_endless_output_is_a_hang() {
    let desk = Desk::new("cpu");
    desk.write("right", script(&desk, r#"./app plain | cmp -s - right || eval "$1""#));
    let flags = "-n 2 --group fp32 --judge program";
    let endless = desk.inject(flags, &[&SCRIPT[..], &["cat /dev/zero"]].concat());
    shown_faults_are("hang", &endless);

    fs::create_dir(desk.path("../small")).unwrap();
    let with_room = |size: &str, deed: &str| {
        let own = desk.command(&words(&format!("inject --out o {flags} -- ./script")));
        let mount = r#"mount -t tmpfs -o size=$0 none "$TMPDIR" || exit 77; exec "$@""#;
        let mut command = in_place_of(&own, "unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", mount, size]);
        command.arg(own.get_program()).args(own.get_args()).arg(deed);
        Answer::of(command.env("TMPDIR", desk.path("../small")).stdin(Stdio::null()))
    };
    let large = "head -c 4000000 /dev/zero >large";
    let at_the_start = with_room("16k", large);
    if at_the_start.code == 77 || at_the_start.stderr.starts_with("unshare:") {
        return eprintln!("this system can't mount a small file system: {}", at_the_start.stderr);
    }
    at_the_start.fails(3, &["small is full", "TMPDIR"]);
    with_room("2m", large).fails(3, &["small is full"]);
    with_room("20m", large).success();
    let summary = read(&desk, "o/summary.json");
    shown_faults_are("sdc", &Results::read(&summary, &desk.path("o")));
}
