//! `demo`, completions, and what a first run leaves in a new home.

use crate::support::{CommandOutput, TestFolder, words};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

#[test]
fn the_demo_needs_only_the_program_and_keeps_a_users_edits() {
    let folder = TestFolder::new("cpu");
    let output = folder.warpguard(&words("demo --json")).success();
    assert!(
        output.stderr.contains("the report is warpguard-demo/report.html"),
        "{}",
        output.stderr
    );
    assert!(output.json()["removed"]["estimate"].as_f64() >= Some(0.95));
    let report = fs::read_to_string(folder.path("warpguard-demo/report.html")).unwrap();
    assert!(report.contains("threadIdx"), "it shows no source");

    let workload = "warpguard-demo/examples/cifar10/workload.toml";
    folder.write(workload, "# mine");
    folder.warpguard(&["demo"]).assert_exit(2, &["not the demo's own"]);
    assert_eq!(fs::read(folder.path(workload)).unwrap(), b"# mine");
}

#[test]
fn the_demo_writes_nothing_into_a_campaigns_folder() {
    let folder = TestFolder::new("cpu");
    folder
        .warpguard(&[
            "inject",
            "-n",
            "5",
            "--out",
            "out",
            folder.known_workload(&["low_byte"], "2"),
        ])
        .success();
    folder.warpguard(&words("demo --out out")).assert_exit(2, &["holds the results of `inject`"]);
    assert!(!folder.path("out/examples").exists());
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let folder = TestFolder::new("cpu");
    folder.write("completions", folder.warpguard(&words("completions bash")).success().stdout);
    folder.write("my plan.toml", "");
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
        let output = CommandOutput::of(
            Command::new("bash").args(["-c", &script]).current_dir(folder.path("")),
        );
        assert_eq!(output.success().stdout.trim(), offered);
    }
}

#[test]
fn the_cache_and_the_scratch_folder_are_private() {
    let (folder, home) = (TestFolder::new("cpu"), tempfile::tempdir().unwrap());
    let mut command =
        folder.command(&["run", "--", "sh", "-c", r#"stat -c %a "$TMPDIR"/warpguard-*; exit 9"#]);
    command.env("HOME", home.path()).env("TMPDIR", home.path()).env_remove("XDG_CACHE_HOME");
    assert_eq!(CommandOutput::of(&mut command).stdout, "700\n");
    assert_eq!(home.path().join(".cache/warpguard").metadata().unwrap().mode() & 0o777, 0o700);
}
