//! `demo`, completions, and what a first run leaves in a new home.

use crate::support::{Answer, Desk, words};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

#[test]
fn the_demo_needs_only_the_program_and_keeps_a_users_edits() {
    let desk = Desk::new("cpu");
    let answer = desk.ask(&words("demo --json")).success();
    assert!(
        answer.stderr.contains("the report is warpguard-demo/report.html"),
        "{}",
        answer.stderr
    );
    assert!(answer.json()["removed"]["estimate"].as_f64() >= Some(0.95));
    let report = fs::read_to_string(desk.path("warpguard-demo/report.html")).unwrap();
    assert!(report.contains("threadIdx"), "it shows no source");

    let workload = "warpguard-demo/examples/cifar10/workload.toml";
    desk.write(workload, "# mine");
    desk.ask(&["demo"]).fails(2, &["not the demo's own"]);
    assert_eq!(fs::read(desk.path(workload)).unwrap(), b"# mine");
}

#[test]
fn the_demo_writes_nothing_into_a_campaigns_folder() {
    let desk = Desk::new("cpu");
    desk.ask(&["inject", "-n", "5", "--out", "out", desk.known(&["low_byte"], "2")]).success();
    desk.ask(&words("demo --out out")).fails(2, &["holds the results of `inject`"]);
    assert!(!desk.path("out/examples").exists());
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let desk = Desk::new("cpu");
    desk.write("completions", desk.ask(&words("completions bash")).success().stdout);
    desk.write("my plan.toml", "");
    for (typed, offered) in [
        ("har", "harden"),
        ("run --prot", "--protect"),
        ("run --scheme sr", "srrs"),
        ("run --plan my", "my plan.toml"),
    ] {
        let script = format!(
            "source completions; COMP_WORDS=(warpguard {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _warpguard warpguard ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; printf '%s\\n' \"${{COMPREPLY[@]}}\""
        );
        let answer =
            Answer::of(Command::new("bash").args(["-c", &script]).current_dir(desk.path("")));
        assert_eq!(answer.success().stdout.trim(), offered);
    }
}

#[test]
fn the_cache_and_the_scratch_folder_are_private() {
    let (desk, home) = (Desk::new("cpu"), tempfile::tempdir().unwrap());
    let mut command =
        desk.command(&["run", "--", "sh", "-c", r#"stat -c %a "$TMPDIR"/warpguard-*; exit 9"#]);
    command.env("HOME", home.path()).env("TMPDIR", home.path()).env_remove("XDG_CACHE_HOME");
    assert_eq!(Answer::of(&mut command).stdout, "700\n");
    assert_eq!(home.path().join(".cache/warpguard").metadata().unwrap().mode() & 0o777, 0o700);
}
