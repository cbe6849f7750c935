//! The files of trials in the real program: whose they are, who sees them, and when they have changed.
//!
//! The programs are scripts around `habits.cu`, whose output shows the faults of its first two blocks.

use crate::support::{
    CommandOutput, Results, TestFolder, command_like, on_both_devices, portable_program, words,
};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

on_both_devices!(a_file_is_judged_and_left_alone_wherever_it_lies);

const JUDGE: &str = "-n 8 --group fp32 --judge program";
const SCRIPT: [&str; 2] = ["--", "./script"];

fn write_program(folder: &TestFolder, name: &str, body: &str) {
    // A file that this process has had open for writing may be busy in another test's child.
    folder.write("text", format!("#!/bin/sh\n{body}\n"));
    assert!(
        Command::new("cp")
            .args([folder.path("text"), folder.path(name)])
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(folder.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

/// Writes `./script` with this `body`, and returns what `./app plain` prints without a fault.
fn script(folder: &TestFolder, body: &str) -> String {
    folder.copy_in(portable_program("tests/programs/habits.cu").as_ref(), "app");
    write_program(folder, "script", body);
    folder.warpguard(&words("run -- ./app plain")).success().stdout
}

/// Asserts that the faults that show in the output of `habits.cu` have `outcome`, and that the
/// others are masked.
#[track_caller]
fn assert_visible_faults_are(outcome: &str, results: &Results) {
    for row in &results.rows {
        assert_eq!(row.outcome, if row.block < Some(2) { outcome } else { "masked" }, "{row:?}");
    }
    assert!(results.count(outcome) > 0);
}

fn read(folder: &TestFolder, name: &str) -> String {
    fs::read_to_string(folder.path(name)).unwrap()
}

fn a_file_is_judged_and_left_alone_wherever_it_lies(folder: &TestFolder) {
    let expected = script(folder, r#"./app plain >"$1""#);
    fs::create_dir(folder.path("../side")).unwrap();
    symlink("../side", folder.path("linked")).unwrap();
    symlink("../side/out", folder.path("link")).unwrap();
    let absolute = folder.path("../side/out").display().to_string();
    let places = [&absolute, "link", "linked/out", "../side/out"];
    for path in places.into_iter().take(if folder.device == "cpu" { 4 } else { 1 }) {
        let chosen = if path == absolute { &[][..] } else { &["--file", path][..] };
        assert_visible_faults_are(
            "sdc",
            &folder.inject(JUDGE, &[chosen, &SCRIPT, &[path]].concat()),
        );
        assert_eq!(read(folder, "../side/out"), expected);
    }
}

#[test]
fn standard_error_and_what_only_a_faulty_run_does_are_judged() {
    let folder = TestFolder::new("cpu");
    folder.write("right", script(&folder, r#"./app plain | cmp -s - right || eval "$1""#));
    folder.write("../log", "mine\n");
    for action in ["echo bad >&2", "echo bad >>../log", "rm ../log", ": >../new"] {
        assert_visible_faults_are("sdc", &folder.inject(JUDGE, &[&SCRIPT[..], &[action]].concat()));
        assert!(read(&folder, "../log") == "mine\n" && !folder.path("../new").exists());
    }
}

#[test]
fn the_output_of_the_first_run_is_never_taken_for_that_of_a_trial() {
    let folder = TestFolder::new("cpu");
    let body = r#"out=$(./app plain); [ "$out" != "$(cat right)" ] || echo "$out" >../out"#;
    folder.write("right", script(&folder, body));
    let check = ["--check", "cmp right ../out && echo spoilt >../out"];
    assert_visible_faults_are("sdc", &folder.inject(JUDGE, &[check, SCRIPT].concat()));
    assert_eq!(read(&folder, "../out"), read(&folder, "right"));
}

#[test]
fn an_inherited_file_is_private_too() {
    let folder = TestFolder::new("cpu");
    let expected = script(&folder, "./app plain >&3");
    let inject = folder.command(&words(&format!("inject --json --out o {JUDGE} -- ./script")));
    let mut shell = command_like(&inject, "sh");
    shell.args(["-c", r#""$0" "$@" 3>log"#]).arg(inject.get_program()).args(inject.get_args());
    let output = CommandOutput::of(shell.stdin(Stdio::null())).success();
    assert_visible_faults_are("sdc", &Results::read(&output.stdout, &folder.path("o")));
    assert_eq!(read(&folder, "log"), expected);
}

#[test]
fn every_trial_finds_the_inputs_that_the_first_run_found() {
    let folder = TestFolder::new("cpu");
    let judged_if_told =
        r#"[ "$told" != yes ] || ./app plain; [ "$told" = yes ] || ./app plain >/dev/null"#;
    let inject_in_shell = |body: &str, shell_line: &str, out: &str| {
        script(&folder, &format!("{body}\n{judged_if_told}"));
        let inject =
            folder.command(&words(&format!("inject --json --out {out} {JUDGE} -- ./script")));
        let mut shell = command_like(&inject, "bash");
        shell.args(["-c", shell_line]).arg(inject.get_program()).args(inject.get_args());
        CommandOutput::of(shell.stdin(Stdio::null()))
    };
    folder.write("settings", "yes\n");
    let saved = inject_in_shell(
        r#"told=$(cat settings 2>&-); echo "$told" >settings"#,
        r#""$0" "$@""#,
        "saved",
    );
    assert_visible_faults_are(
        "sdc",
        &Results::read(&saved.success().stdout, &folder.path("saved")),
    );
    let opened = inject_in_shell("read -r told <&3", r#""$0" "$@" 3<settings"#, "opened");
    assert_visible_faults_are(
        "sdc",
        &Results::read(&opened.success().stdout, &folder.path("opened")),
    );
    inject_in_shell("read -r told <&3", r#""$0" "$@" 3< <(echo yes)"#, "piped")
        .assert_exit(3, &["a pipe as /dev/fd/3"]);
    inject_in_shell("", r#"told=no "$0" "$@""#, "stored").success();
    inject_in_shell("", r#"told=yes "$0" "$@""#, "stored")
        .assert_exit(2, &["was masked, and is now sdc"]);
}

#[test]
fn where_trials_cannot_be_traced_none_runs_in_the_program() {
    let folder = TestFolder::new("cpu");
    script(&folder, "./app plain >out");
    // A process has only one tracer.
    let under_a_tracer = |flags: &str| {
        let mut command = folder.command(&words(&format!("inject {flags} -- ./script")));
        command.stdout(Stdio::null()).stderr(fs::File::create(folder.path("said")).unwrap());
        warpguard_tracer::observe(&mut command).unwrap().0.unwrap().code()
    };
    assert_eq!(under_a_tracer("-n 8"), Some(0));
    assert_eq!(under_a_tracer(JUDGE), Some(3));
    assert!(read(&folder, "said").contains("could overwrite your files"));
}

#[test]
fn trials_are_reused_only_while_all_that_they_depend_on_is_unchanged() {
    let folder = TestFolder::new("cpu");
    script(&folder, "read -r _; LD_PRELOAD=$LD_PRELOAD:./libown.so ./app plain; cat data");
    write_program(&folder, "check", "cat limit");
    let build = |number: u32| {
        folder.write("own.c", format!("int own = {number};"));
        let mut compiler = Command::new(warpguard_testkit::tool(&["cc"]));
        compiler.args(words("-shared own.c -o libown.so")).current_dir(folder.path(""));
        assert!(compiler.status().unwrap().success());
    };
    build(1);
    words("data limit input unread").iter().for_each(|name| folder.write(name, "1\n"));
    let inject = || {
        let line = "inject --out o -n 2 --judge program --check ./check -- ./script";
        let input = fs::File::open(folder.path("input")).unwrap();
        CommandOutput::of(folder.command(&words(line)).stdin(input))
    };
    inject().success();
    for name in words("app libown.so data check limit input") {
        let before = fs::read(folder.path(name)).unwrap();
        let append = |text: &str| {
            let mut shell = Command::new("sh");
            assert!(shell.args(["-c", text]).arg(folder.path(name)).status().unwrap().success());
        };
        append(r#"echo >>"$0""#);
        let named = if name == "input" { "/dev/stdin" } else { name };
        inject().assert_exit(2, &[&format!("another version of {named}")]);
        append(&format!(r#"truncate -s {} "$0""#, before.len()));
    }
    folder.write("unread", "2");
    inject().assert_exit(0, &["already held 2"]);
}

#[test]
fn a_file_that_changes_during_a_campaign_ends_it() {
    let folder = TestFolder::new("cpu");
    // A faulty run says so through one pipe, and waits at another.
    let body = "./app plain | cmp -s - right || { echo >said; read -r _ <go; cat right; }";
    folder.write("right", script(&folder, body));
    assert!(Command::new("mkfifo").args([folder.path("said"), folder.path("go")]).status().is_ok());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            read(&folder, "said");
            folder.write("right", "changed");
            folder.write("go", "\n");
        });
        let line = format!("inject --threads 1 {JUDGE} -- ./script");
        folder
            .warpguard(&words(&line))
            .assert_exit(2, &["right has changed while the campaign ran"]);
    });
}

#[test]
fn a_kill_counts_only_if_the_fault_brings_it_about_again() {
    let folder = TestFolder::new("cpu");
    folder.write("right", script(&folder, r#"./app plain | cmp -s - right || eval "$1""#));
    fs::create_dir(folder.path("cache")).unwrap();
    // Only in the driver's cache can one run leave a mark for the next.
    let once = "[ -e cache/index ] || { : >cache/index; kill -9 $$; }; echo bad >cache/mine";
    for (outcome, action) in [("sdc", once), ("crash", "kill -9 $$")] {
        let line = format!("inject --json --out {outcome} -n 3 --group fp32 --judge program");
        let mut command = folder.command(&[&words(&line)[..], &SCRIPT, &[action]].concat());
        let output =
            CommandOutput::of(command.env("CUDA_CACHE_PATH", folder.path("cache"))).success();
        assert_visible_faults_are(outcome, &Results::read(&output.stdout, &folder.path(outcome)));
    }
    assert!(folder.path("cache/index").exists() && !folder.path("cache/mine").exists());
}

#[test]
fn a_full_temporary_folder_is_no_outcome_and_endless_output_is_a_hang() {
    let folder = TestFolder::new("cpu");
    folder.write("right", script(&folder, r#"./app plain | cmp -s - right || eval "$1""#));
    let flags = "-n 2 --group fp32 --judge program";
    let endless = folder.inject(flags, &[&SCRIPT[..], &["cat /dev/zero"]].concat());
    assert_visible_faults_are("hang", &endless);

    fs::create_dir(folder.path("../small")).unwrap();
    let with_room = |size: &str, action: &str| {
        let inject = folder.command(&words(&format!("inject --out o {flags} -- ./script")));
        let mount = r#"mount -t tmpfs -o size=$0 none "$TMPDIR" || exit 77; exec "$@""#;
        let mut command = command_like(&inject, "unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", mount, size]);
        command.arg(inject.get_program()).args(inject.get_args()).arg(action);
        CommandOutput::of(command.env("TMPDIR", folder.path("../small")).stdin(Stdio::null()))
    };
    let large = "head -c 4000000 /dev/zero >large";
    let at_the_start = with_room("16k", large);
    if at_the_start.code == 77 || at_the_start.stderr.starts_with("unshare:") {
        return eprintln!("this system can't mount a small file system: {}", at_the_start.stderr);
    }
    at_the_start.assert_exit(3, &["small is full", "TMPDIR"]);
    with_room("2m", large).assert_exit(3, &["small is full"]);
    with_room("20m", large).success();
    let summary = read(&folder, "o/summary.json");
    assert_visible_faults_are("sdc", &Results::read(&summary, &folder.path("o")));
}
