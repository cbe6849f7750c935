//! Ctrl-C and other signals, and commands that meet in one folder.

use crate::support::{
    CommandOutput, TestFolder, path_string, portable_program, rows, wait_until, words,
};
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};

/// Starts `warpguard` in a new process group, as a shell starts a foreground command.
fn start(folder: &TestFolder, args: &[&str]) -> Child {
    let mut command = folder.command(args);
    // SAFETY: `signal` is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
    command.process_group(0).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// A negative `process` names a process group.
fn send_signal(process: i32, signal: i32) {
    // SAFETY: it is a child of ours that hasn't been reaped.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

/// Presses Ctrl-C, which must end the command, and returns its standard error.
fn interrupt(child: Child) -> String {
    send_signal(-(child.id() as i32), libc::SIGINT);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGINT));
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Counts the processes that have this word among their arguments.
fn processes_with(word: &str) -> usize {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|entry| fs::read(entry.path().join("cmdline")));
    lines
        .filter(|line| line.split(|byte| *byte == 0).any(|argument| argument == word.as_bytes()))
        .count()
}

#[test]
fn ctrl_c_keeps_the_trials_and_says_so() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "2");
    let child = start(&folder, &["inject", "--out", "o", "-n", "100000000", target]);
    wait_until(|| rows(&folder.path("o")).is_ok_and(|stored| stored.len() >= 500));
    assert!(interrupt(child).contains("the same command resumes"));
    let kept = rows(&folder.path("o")).unwrap().len();
    let again =
        folder.warpguard(&["inject", "--json", "--out", "o", "-n", "500", target]).success().json();
    assert!(again["trials"] == 500 && rows(&folder.path("o")).unwrap().len() >= kept);
}

#[test]
fn ctrl_c_keeps_the_checkpoint_and_says_so() {
    let (folder, relu) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    let script = r#""$0" 32; : > ready; while sleep 0.05; do :; done"#;
    let flags = words("run --checkpoint saved --every 0s -- sh -c");
    let child = start(&folder, &[&flags[..], &[script, &relu]].concat());
    wait_until(|| folder.path("ready").exists());
    assert!(interrupt(child).contains("The latest checkpoint stays"));
    let listed = folder.warpguard(&words("checkpoint verify --json saved")).success().json();
    assert_eq!(listed["checkpoints"][0]["condition"], "whole");
}

#[test]
fn ctrl_c_leaves_a_suites_earlier_results_and_says_so() {
    let folder = TestFolder::new("cpu");
    folder.write("endless.c", "int main(void) { for (volatile unsigned i = 0;; i++); }");
    folder.write("cases.jsonl", "{}\n");
    fs::create_dir(folder.path("out")).unwrap();
    folder.write("out/results", "earlier");
    let files = || folder.path("out").read_dir().unwrap().count();
    let line = "test endless.c --cases cases.jsonl --max-steps 1e10 --results out/results";
    let child = start(&folder, &words(line));
    // The draft of the results is removed by a shell, which starts just after the draft is made.
    let drafts = path_string(folder.path("out"));
    let names_draft = |process: fs::DirEntry| {
        let command = fs::read(process.path().join("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&command).contains(&drafts)
    };
    wait_until(|| files() == 2 && fs::read_dir("/proc").unwrap().flatten().any(names_draft));
    assert!(interrupt(child).contains("The suite has no verdict"));
    wait_until(|| files() == 1);
    assert_eq!(fs::read(folder.path("out/results")).unwrap(), b"earlier");
}

#[test]
fn no_process_of_a_trial_outlives_the_campaign() {
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let (folder, mark) =
            (TestFolder::new("cpu"), format!("200.{}{signal}", std::process::id()));
        // Only a trial leads its process group. The script's child then waits.
        let leads = r#"[ "$(cut -d ' ' -f 5 /proc/$$/stat)" = $$ ]"#;
        folder.write("script", format!(r#"{leads} && sleep {mark}; exec "$0" 32"#));
        let line = format!(". {:?}", folder.path("script"));
        let target = ["--", "sh", "-c", &line, &portable_program("examples/relu.cu")];
        let mut child = start(&folder, &[&words("inject --isolate process")[..], &target].concat());
        wait_until(|| processes_with(&mark) > 0);
        send_signal(-(child.id() as i32), signal);
        child.wait().unwrap();
        wait_until(|| processes_with(&mark) == 0);
    }
}

#[test]
fn under_run_the_program_handles_its_signals() {
    let (folder, relu) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    for (trap, signal, code) in [
        ("exit 7", libc::SIGTERM, Some(7)),
        ("exit 8", libc::SIGINT, Some(8)),
        ("-", libc::SIGINT, None),
    ] {
        words("ready s.json").iter().for_each(|name| _ = fs::remove_file(folder.path(name)));
        let script =
            format!(r#"trap '{trap}' INT TERM; "$0" 32; : > ready; while sleep 0.05; do :; done"#);
        let mut child =
            start(&folder, &["run", "--summary", "s.json", "--", "sh", "-c", &script, &relu]);
        wait_until(|| folder.path("ready").exists());
        send_signal(child.id() as i32, signal);
        assert_eq!(child.wait().unwrap().code(), code);
        assert!(fs::read_to_string(folder.path("s.json")).unwrap().contains("\"launches\": 1"));
    }
}

#[test]
fn a_program_that_exits_with_0_on_ctrl_c_replaces_no_recording() {
    let (folder, relu) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    let record = |size: &str| {
        _ = fs::remove_file(folder.path("ready"));
        let script = r#"trap 'exit 0' INT; "$0" $1; : > ready; while :; do sleep 0.05; done"#;
        let child =
            start(&folder, &["record", "--out", "a.wgr", "--", "sh", "-c", script, &relu, size]);
        wait_until(|| folder.path("ready").exists());
        child
    };
    let first = record("32");
    send_signal(first.id() as i32, libc::SIGINT);
    let output = first.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("may lack its later launches"));
    let earlier = fs::read(folder.path("a.wgr")).unwrap();
    assert!(interrupt(record("64")).contains("a.wgr is kept"));
    assert_eq!(fs::read(folder.path("a.wgr")).unwrap(), earlier);
}

#[test]
fn a_hangup_under_nohup_costs_no_recording() {
    let (folder, relu) = (TestFolder::new("cpu"), portable_program("examples/relu.cu"));
    folder.warpguard(&["record", "--out", "a.wgr", "--", &relu, "32"]).success();
    let earlier = fs::read(folder.path("a.wgr")).unwrap();
    let script = r#"kill -HUP 0; "$0" 64"#;
    let mut command =
        folder.command(&["record", "--out", "a.wgr", "--", "sh", "-c", script, &relu]);
    // SAFETY: `signal` is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGHUP, libc::SIG_IGN))) };
    CommandOutput::of(command.process_group(0)).success();
    assert_ne!(fs::read(folder.path("a.wgr")).unwrap(), earlier);
}

#[test]
fn campaigns_that_start_together_get_a_folder_each() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "2");
    let all = ["1", "2", "3", "4"]
        .map(|seed| start(&folder, &["inject", "--seed", seed, "-n", "50", target]));
    for output in all.map(|child| child.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let folders = folder.path("warpguard-out").read_dir().unwrap();
    let firsts = folders.map(|entry| rows(&entry.unwrap().path()).unwrap()[0].id.clone());
    assert_eq!(firsts.collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn a_folder_serves_one_command_and_stays_with_it() {
    let folder = TestFolder::new("cpu");
    let target = folder.known_workload(&["low_byte"], "2");
    folder.warpguard(&["inject", "-n", "10", "--shard", "0/2", "--out", "shard", target]).success();
    let mut child = start(&folder, &["harden", "--out", "o", "-n", "100000000", target]);
    wait_until(|| rows(&folder.path("o/before")).is_ok_and(|stored| !stored.is_empty()));
    let run_line = |line: &str| CommandOutput::of(&mut folder.command(&words(line)));
    run_line("harden --out o known.toml").assert_exit(2, &["another command is using o"]);
    run_line("inject --out o/before known.toml")
        .assert_exit(2, &["another command is using o/before"]);
    run_line("merge --out o shard").assert_exit(2, &["another command is using o"]);
    run_line("record --out o/before/recording.wgr -- true")
        .assert_exit(2, &["belongs to the results"]);
    child.kill().unwrap();
    child.wait().unwrap();
    run_line("inject --out o known.toml").assert_exit(2, &["results of `harden`"]);
    run_line("merge --out o shard").assert_exit(2, &["results of `harden`"]);
    for command in ["inject", "harden", "profile", "simulate", "run"] {
        run_line(&format!("{command} --out known.ptx known.toml")).assert_exit(2, &["is a file"]);
    }
}
