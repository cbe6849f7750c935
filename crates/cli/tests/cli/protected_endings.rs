//! How a protected run ends, and what it leaves.

use crate::support::{CommandOutput, TestFolder, portable_program, words};
use serde_json::{Value, json};

fn run(folder: &TestFolder, flags: &str, ending: &str) -> (CommandOutput, Value) {
    let program = portable_program("tests/programs/endings.cu");
    folder.run(flags, &[&["--", &program], &words(ending)[..]].concat())
}

#[test]
fn a_forked_child_is_protected_and_counted() {
    let folder = TestFolder::new("cpu");
    for ending in ["child", "late_child"] {
        let (output, summary) = run(&folder, "--protect dmr", ending);
        assert!(output.success().stdout.contains("child 2"));
        assert_eq!(json!([summary["launches"], summary["protected_launches"]]), json!([4, 4]));
    }
    let (output, _) = run(&folder, "--protect dmr", "varying_child");
    assert!(!output.stdout.contains("child"));
    output.assert_exit(3, &["`sum` can't be protected", "--allow-uncovered '^sum$'"]);
}

#[test]
fn a_kernel_fault_ends_a_program_that_would_ignore_it() {
    let folder = TestFolder::new("cpu");
    for flags in ["--protect dmr", "--protect tmr --checkpoint saved"] {
        let (output, summary) = run(&folder, flags, "ignores_fault");
        assert_eq!(output.stdout, "");
        output.assert_exit(86, &["a kernel faulted"]);
        assert!(summary["stopped"].is_string());
    }
}

#[test]
fn the_program_keeps_its_user_signals() {
    let folder = TestFolder::new("cpu");
    for (flags, signal) in
        [("--protect dmr", "SIGUSR1"), ("", "SIGUSR2"), ("--checkpoint saved", "SIGUSR2")]
    {
        let (output, summary) = run(&folder, flags, signal);
        assert_eq!((output.success().stdout.as_str(), &summary["launches"]), ("ok\n", &json!(1)));
    }
}

#[test]
fn a_signal_handler_may_exit_in_the_middle_of_a_call() {
    let folder = TestFolder::new("cpu");
    for ending in ["exits_in_handler", "exits_in_handler launching"].repeat(4) {
        assert_eq!(run(&folder, "--protect dmr", ending).0.code, 7);
    }
}

#[test]
fn a_run_removes_none_of_its_own_inputs() {
    let folder = TestFolder::new("cpu");
    for (command, problem) in [
        ("run --summary mine", "no target"),
        ("run --summary mine mine", "given for two things"),
        ("run --summary mine -- ./mine", "given for two things"),
        ("run --plan mine --audit-log mine -- ./app", "given for two things"),
        ("run --protect dmr --summary mine --audit-log mine -- ./app", "given for two things"),
    ] {
        folder.write("mine", "kept");
        folder.warpguard(&words(command)).assert_exit(2, &[problem]);
        assert_eq!(std::fs::read(folder.path("mine")).unwrap(), b"kept", "{command}");
    }
}

#[test]
fn a_failed_run_leaves_nothing_of_an_earlier_one() {
    let (folder, program) = (TestFolder::new("cpu"), portable_program("tests/programs/endings.cu"));
    let flags = words("run --summary run.json --audit-log starts.csv");
    for rest in [
        &["--protect", "dmr", "--", &program, "varying_child"][..],
        &["--protect", "dmr", "--", "./absent"],
        &["--plan", "absent.toml", "--", &program, "child"],
    ] {
        folder.write("run.json", "earlier");
        folder.write("starts.csv", "earlier");
        assert_ne!(folder.warpguard(&[&flags[..], rest].concat()).code, 0);
        for name in ["run.json", "starts.csv"] {
            assert!(
                !std::fs::read(folder.path(name)).is_ok_and(|left| left.starts_with(b"earlier"))
            );
        }
    }
}
