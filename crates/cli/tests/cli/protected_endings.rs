//! How a protected run ends, and what it leaves.

use crate::support::{Answer, Desk, portable, words};
use serde_json::{Value, json};

fn run(desk: &Desk, flags: &str, ending: &str) -> (Answer, Value) {
    let program = portable("tests/programs/endings.cu");
    desk.run(flags, &[&["--", &program], &words(ending)[..]].concat())
}

#[test]
fn a_forked_child_is_protected_and_counted() {
    let desk = Desk::new("cpu");
    for ending in ["child", "late_child"] {
        let (answer, summary) = run(&desk, "--protect dmr", ending);
        assert!(answer.success().stdout.contains("child 2"));
        assert_eq!(json!([summary["launches"], summary["protected_launches"]]), json!([4, 4]));
    }
    let (answer, _) = run(&desk, "--protect dmr", "varying_child");
    assert!(!answer.stdout.contains("child"));
    answer.fails(3, &["`sum` can't be protected", "--allow-uncovered '^sum$'"]);
}

#[test]
fn a_kernel_s_fault_ends_a_program_that_would_ignore_it() {
    let desk = Desk::new("cpu");
    for flags in ["--protect dmr", "--protect tmr --checkpoint saved"] {
        let (answer, summary) = run(&desk, flags, "ignores_fault");
        assert_eq!(answer.stdout, "");
        answer.fails(86, &["a kernel faulted"]);
        assert!(summary["stopped"].is_string());
    }
}

#[test]
fn the_user_signals_are_the_program_s() {
    let desk = Desk::new("cpu");
    for (flags, signal) in
        [("--protect dmr", "SIGUSR1"), ("", "SIGUSR2"), ("--checkpoint saved", "SIGUSR2")]
    {
        let (answer, summary) = run(&desk, flags, signal);
        assert_eq!((answer.success().stdout.as_str(), &summary["launches"]), ("ok\n", &json!(1)));
    }
}

#[test]
fn a_signal_s_handler_may_exit_in_the_middle_of_a_call() {
    let desk = Desk::new("cpu");
    for ending in ["exits_in_handler", "exits_in_handler launching"].repeat(4) {
        assert_eq!(run(&desk, "--protect dmr", ending).0.code, 7);
    }
}

#[test]
fn a_failed_run_leaves_nothing_of_an_earlier_one() {
    let (desk, program) = (Desk::new("cpu"), portable("tests/programs/endings.cu"));
    let flags = words("run --summary run.json --audit-log starts.csv");
    for rest in [
        &["--protect", "dmr", "--", &program, "varying_child"][..],
        &["--protect", "dmr", "--", "./absent"],
        &["--plan", "absent.toml", "--", &program, "child"],
    ] {
        desk.write("run.json", "earlier");
        desk.write("starts.csv", "earlier");
        assert_ne!(desk.ask(&[&flags[..], rest].concat()).code, 0);
        for name in ["run.json", "starts.csv"] {
            assert!(!std::fs::read(desk.path(name)).is_ok_and(|left| left.starts_with(b"earlier")));
        }
    }
}
