//! Ctrl-C and other signals, and commands that meet in one folder.

use crate::support::{Answer, Desk, await_that, portable, rows, words};
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};

/// In a process group of its own, as a shell starts a command in front.
fn start(desk: &Desk, args: &[&str]) -> Child {
    let mut command = desk.command(args);
    // SAFETY: `signal` is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGINT, libc::SIG_DFL))) };
    command.process_group(0).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// A negative number is a group.
fn send(process: i32, signal: i32) {
    // SAFETY: it is a child of ours that hasn't been reaped.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

/// Presses Ctrl-C, which must end the command, and gives its standard error.
fn interrupt(child: Child) -> String {
    send(-(child.id() as i32), libc::SIGINT);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGINT));
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The processes that have this word among their arguments.
fn processes_with(word: &str) -> usize {
    let lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|own| fs::read(own.path().join("cmdline")));
    lines.filter(|own| own.split(|byte| *byte == 0).any(|own| own == word.as_bytes())).count()
}

#[test]
fn ctrl_c_keeps_the_trials_and_says_so() {
    let desk = Desk::new("cpu");
    let target = desk.known(&["low_byte"], "2");
    let child = start(&desk, &["inject", "--out", "o", "-n", "100000000", target]);
    await_that(|| rows(&desk.path("o")).is_ok_and(|own| own.len() >= 500));
    assert!(interrupt(child).contains("the same command resumes"));
    let kept = rows(&desk.path("o")).unwrap().len();
    let again = desk.ask(&["inject", "--json", "--out", "o", "-n", "500", target]).success().json();
    assert!(again["trials"] == 500 && rows(&desk.path("o")).unwrap().len() >= kept);
}

#[test]
fn ctrl_c_keeps_the_checkpoint_and_says_so() {
    let (desk, relu) = (Desk::new("cpu"), portable("examples/relu.cu"));
    let script = r#""$0" 32; : > ready; while sleep 0.05; do :; done"#;
    let flags = words("run --checkpoint saved --every 0s -- sh -c");
    let child = start(&desk, &[&flags[..], &[script, &relu]].concat());
    await_that(|| desk.path("ready").exists());
    assert!(interrupt(child).contains("The latest checkpoint stays"));
    let listed = desk.ask(&words("checkpoint verify --json saved")).success().json();
    assert_eq!(listed["checkpoints"][0]["condition"], "whole");
}

#[test]
fn ctrl_c_leaves_a_suites_earlier_results_and_says_so() {
    let desk = Desk::new("cpu");
    desk.write("endless.c", "int main(void) { for (volatile unsigned i = 0;; i++); }");
    desk.write("cases.jsonl", "{}\n");
    fs::create_dir(desk.path("out")).unwrap();
    desk.write("out/results", "earlier");
    let files = || desk.path("out").read_dir().unwrap().count();
    let line = "test endless.c --cases cases.jsonl --max-steps 1e10 --results out/results";
    let child = start(&desk, &words(line));
    await_that(|| files() == 2);
    assert!(interrupt(child).contains("The suite has no verdict"));
    await_that(|| files() == 1);
    assert_eq!(fs::read(desk.path("out/results")).unwrap(), b"earlier");
}

#[test]
fn no_process_of_a_trial_outlives_the_campaign() {
    for signal in [libc::SIGINT, libc::SIGKILL] {
        let (desk, mark) = (Desk::new("cpu"), format!("200.{}{signal}", std::process::id()));
        // Only a trial leads its process group. The script's child then waits.
        let leads = r#"[ "$(cut -d ' ' -f 5 /proc/$$/stat)" = $$ ]"#;
        desk.write("script", format!(r#"{leads} && sleep {mark}; exec "$0" 32"#));
        let line = format!(". {:?}", desk.path("script"));
        let target = ["--", "sh", "-c", &line, &portable("examples/relu.cu")];
        let mut child = start(&desk, &[&words("inject --isolate process")[..], &target].concat());
        await_that(|| processes_with(&mark) > 0);
        send(-(child.id() as i32), signal);
        child.wait().unwrap();
        await_that(|| processes_with(&mark) == 0);
    }
}

#[test]
fn under_run_a_signal_is_the_programs_to_handle() {
    let (desk, relu) = (Desk::new("cpu"), portable("examples/relu.cu"));
    for (trap, signal, code) in [
        ("exit 7", libc::SIGTERM, Some(7)),
        ("exit 8", libc::SIGINT, Some(8)),
        ("-", libc::SIGINT, None),
    ] {
        words("ready s.json").iter().for_each(|own| _ = fs::remove_file(desk.path(own)));
        let script =
            format!(r#"trap '{trap}' INT TERM; "$0" 32; : > ready; while sleep 0.05; do :; done"#);
        let mut child =
            start(&desk, &["run", "--summary", "s.json", "--", "sh", "-c", &script, &relu]);
        await_that(|| desk.path("ready").exists());
        send(child.id() as i32, signal);
        assert_eq!(child.wait().unwrap().code(), code);
        assert!(fs::read_to_string(desk.path("s.json")).unwrap().contains("\"launches\": 1"));
    }
}

#[test]
fn a_program_that_ends_well_on_ctrl_c_replaces_no_recording() {
    let (desk, relu) = (Desk::new("cpu"), portable("examples/relu.cu"));
    let record = |size: &str| {
        _ = fs::remove_file(desk.path("ready"));
        let script = r#"trap 'exit 0' INT; "$0" $1; : > ready; while :; do sleep 0.05; done"#;
        let child =
            start(&desk, &["record", "--out", "a.wgr", "--", "sh", "-c", script, &relu, size]);
        await_that(|| desk.path("ready").exists());
        child
    };
    let first = record("32");
    send(first.id() as i32, libc::SIGINT);
    let output = first.wait_with_output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("may lack its later launches"));
    let earlier = fs::read(desk.path("a.wgr")).unwrap();
    assert!(interrupt(record("64")).contains("a.wgr is kept"));
    assert_eq!(fs::read(desk.path("a.wgr")).unwrap(), earlier);
}

#[test]
fn campaigns_that_start_together_get_a_folder_each() {
    let desk = Desk::new("cpu");
    let target = desk.known(&["low_byte"], "2");
    let all = ["1", "2", "3", "4"]
        .map(|seed| start(&desk, &["inject", "--seed", seed, "-n", "50", target]));
    for output in all.map(|own| own.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let folders = desk.path("warpguard-out").read_dir().unwrap();
    let firsts = folders.map(|own| rows(&own.unwrap().path()).unwrap()[0].id.clone());
    assert_eq!(firsts.collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn a_folder_serves_one_command_and_stays_with_it() {
    let desk = Desk::new("cpu");
    let target = desk.known(&["low_byte"], "2");
    desk.ask(&["inject", "-n", "10", "--shard", "0/2", "--out", "shard", target]).success();
    let mut child = start(&desk, &["harden", "--out", "o", "-n", "100000000", target]);
    await_that(|| rows(&desk.path("o/before")).is_ok_and(|own| !own.is_empty()));
    let ask = |line: &str| Answer::of(&mut desk.command(&words(line)));
    ask("harden --out o known.toml").fails(2, &["another command is using o"]);
    ask("inject --out o/before known.toml").fails(2, &["another command is using o/before"]);
    ask("merge --out o shard").fails(2, &["another command is using o"]);
    ask("record --out o/before/recording.wgr -- true").fails(2, &["belongs to the results"]);
    child.kill().unwrap();
    child.wait().unwrap();
    ask("inject --out o known.toml").fails(2, &["results of `harden`"]);
    ask("merge --out o shard").fails(2, &["results of `harden`"]);
    for command in ["inject", "harden", "profile", "simulate", "run"] {
        ask(&format!("{command} --out known.ptx known.toml")).fails(2, &["is a file"]);
    }
}
