//! `warpguard test`: the run-time checks, and the platform that programs see.

use crate::suites::{bless_natively, lines, program, test};
use crate::support::{Desk, on_both_devices, text, words};
use serde_json::json;
use std::fs;
use warpguard_testkit::{assemble, module, root};

on_both_devices!(
    each_error_is_found_at_its_line,
    a_correct_program_raises_no_alarm,
    errors_clocks_and_byte_order_are_as_on_linux,
    without_checks_constants_and_output_are_still_kept,
);

const ERRORS: &str = "tests/suites/errors.c";

/// A part of the reason, and the errors that have it.
const REASONS: [(&str, &[&str]); 19] = [
    ("a null access", &["null"]),
    (
        "on the stack",
        &[
            "stack",
            "before",
            "vla",
            "alloca",
            "strcpy",
            "memcpy",
            "strlen",
            "by value",
            "stack rows",
        ],
    ),
    ("a global variable", &["global", "initialised", "table", "memcmp", "global rows", "section"]),
    ("ranges overlap", &["overlap", "overlapping strings"]),
    ("outside its array", &["member", "last member"]),
    ("on the heap", &["heap", "heap before", "aligned", "grown", "write", "qsort", "heap rows"]),
    ("after it was freed", &["freed", "freed large", "moved"]),
    ("it frees a pointer", &["free twice", "free local"]),
    ("the end of its block", &["scope"]),
    ("has returned", &["returned", "returned and reused", "kept address"]),
    (
        "that was never set",
        &[
            "unset variable",
            "unset member",
            "unset heap",
            "unset byte",
            "unset half",
            "unset digit",
            "unset text",
            "unset output",
            "unset copy",
            "unset argument",
            "unset after realloc",
        ],
    ),
    ("no function of that type", &["function type"]),
    ("a write to a constant", &["tiny constant", "literal"]),
    ("stack overflow", &["recursion"]),
    ("an undefined shift", &["shift"]),
    ("integer overflow", &["add", "multiply", "negate"]),
    ("the lowest integer by -1", &["remainder"]),
    ("a float that", &["convert"]),
    ("`__builtin_clz`", &["clz"]),
];

fn each_error_is_found_at_its_line(desk: &Desk) {
    let errors = || {
        REASONS.iter().flat_map(|(reason, names)| names.iter().map(move |name| (*name, *reason)))
    };
    let pair = |(name, _)| [0, 1].map(|wrong| json!({"args": [name, wrong], "stdout": "started"}));
    desk.write("cases", lines(errors().flat_map(pair)));
    let source = fs::read_to_string(root().join(ERRORS)).unwrap();
    let line_of = |name: &str| {
        let find = |mark: String| source.lines().position(|line| line.contains(&mark));
        1 + find(format!(" [{name}] ")).or(find(format!("IS(\"{name}\")"))).unwrap()
    };
    // In local memory, and then in global memory.
    for room in ["", "--memory 128K"] {
        let flags = format!("--cases cases --max-stack 256K {room}");
        let (answer, results) = test(desk, &program(desk, &[ERRORS], &[]), &flags);
        assert_eq!((answer.code, results.len()), (1, 2 * errors().count()), "{}", answer.stderr);
        for ((name, reason), [correct, wrong]) in errors().zip(results.as_chunks().0) {
            assert_eq!(correct["status"], "passed", "{name}: {correct}");
            assert_eq!(
                [&wrong["status"], &wrong["stdout"]],
                ["crashed", "started"],
                "{name}: {wrong}"
            );
            let (said, place) =
                (wrong["reason"].as_str().unwrap(), format!("errors.c:{})", line_of(name)));
            assert!(said.contains(reason) && said.ends_with(&place), "{name}: {said}");
        }
    }
}

fn a_correct_program_raises_no_alarm(desk: &Desk) {
    let source = "tests/suites/sound.c";
    desk.write(
        "cases",
        lines((0..48).map(|size| json!({"args": [size], "stdin": "line\n".repeat(size % 3)}))),
    );
    bless_natively(desk, &[source], "--cases cases");
    let (answer, results) = test(desk, &program(desk, &[source], &[]), "--cases cases");
    assert_eq!((answer.code, results.len()), (0, 48), "{}", answer.stdout);
    assert_eq!((&answer.json()["checks"], &answer.json()["unchecked"]), (&json!(true), &json!(0)));
}

fn errors_clocks_and_byte_order_are_as_on_linux(desk: &Desk) {
    let source = "tests/suites/platform.c";
    let stdout = "1 0 11\n34 34 33 34 0 0 9 0 0 22 0 2 Invalid argument\n0 1 0 1 1 5\n";
    desk.write("cases", lines([json!({"stdin": "12345", "stdout": stdout})]));
    bless_natively(desk, &[source], "--cases cases");
    let (answer, results) = test(desk, &program(desk, &[source], &[]), "--cases cases");
    assert_eq!(answer.code, 0, "{}{}", answer.stdout, answer.stderr);
    assert_eq!(results[0]["stderr"], "kept: No such file or directory\n");
}

fn without_checks_constants_and_output_are_still_kept(desk: &Desk) {
    let cases = ["tiny constant", "literal", "null", "add"].map(|name| json!({"args": [name, 1]}));
    desk.write("cases", lines(cases));
    let (answer, results) =
        test(desk, &program(desk, &[ERRORS], &["--no-checks"]), "--cases cases");
    let statuses: Vec<_> =
        results.iter().map(|result| result["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, words("crashed crashed crashed passed"), "{}", answer.stderr);
    assert!(results.iter().all(|result| result["stdout"] == "started"));
    assert_eq!(answer.json()["checks"], false);
}

#[test]
fn ptxas_takes_a_kernel_with_checks() {
    let desk = Desk::new("cpu");
    desk.write("main.c", "#include <stdlib.h>\nint main(int count, char **words) { char line[count]; short *all = malloc(count); line[0] = all[1] = 1; return all[count] + line[1]; }");
    desk.write("large.c", "__attribute__((used)) char large[1 << 16];");
    // With the large array, a case no longer fits into local memory.
    for (sources, is_local) in [("main.c", true), ("main.c large.c", false)] {
        desk.ask(&words(&format!("test {sources} --save-module main.wasm"))).success();
        let ptx = desk.ask(&["ptx", "main.wasm"]).success().stdout;
        assert_eq!(ptx.contains("ld.local"), is_local);
        assemble(&ptx, "sm_90").unwrap();
    }
    desk.write("cases", r#"{"exit": 0}"#);
    desk.ask(&words("test main.wasm --no-checks --cases cases")).fails(2, &["--save-module"]);
    let plain = module(desk.command(&["test"]).get_program(), &[ERRORS], &["--no-checks"]);
    desk.ask(&["test", &text(plain), "--cases", "cases"]).fails(2, &["no run-time checks"]);
}

#[test]
fn checks_work_in_an_unoptimised_freestanding_build() {
    let desk = Desk::new("cpu");
    desk.write("cases", lines(["scope", "overlap"].map(|name| json!({"args": [name, 1]}))));
    let flags = "--cases cases -O0 -ffreestanding";
    let (answer, _) = test(&desk, &[text(root().join(ERRORS))], flags);
    assert_eq!(answer.json()["crashed"], 2, "{}", answer.stdout);
}

#[test]
fn freed_blocks_that_are_held_back_leave_room_in_a_small_heap() {
    let desk = Desk::new("cpu");
    desk.write(
        "main.c",
        "#include <stdlib.h>\nint main(void) { for (int at = 0; at < 200; at++) free(malloc(100)); }",
    );
    desk.write("cases", r#"{"exit": 0}"#);
    desk.ask(&words("test main.c --cases cases --max-memory 4K")).success();
}

#[test]
fn network_headers_define_the_byte_order() {
    let desk = Desk::new("cpu");
    desk.write("main.c", "#include <arpa/inet.h>\nint main(void) { return BYTE_ORDER != 1234; }");
    desk.write("cases", r#"{"exit": 0}"#);
    desk.ask(&words("test main.c --cases cases")).success();
}

#[test]
fn the_finding_of_a_native_sanitizer_is_no_exit_code() {
    let desk = Desk::new("native");
    desk.write("main.c", "int main(int count, char **words) { return 1 << 32 * count; }");
    desk.write("cases", r#"{"exit": 1}"#);
    let (_, results) = test(&desk, &["main.c"], "--cases cases -fsanitize=undefined");
    assert_eq!(results[0]["status"], "crashed");
}

#[test]
fn the_usual_flags_for_checks_work() {
    let desk = Desk::new("cpu");
    desk.write(
        "main.c",
        "int main(int count, char **words) {
            volatile char line[8], *volatile end = line;
            for (int at = 0; at < 8 * count * count; at++) end[at] = 1;
            return (count << 31) * 0; }",
    );
    desk.write("cases", lines([json!({}), json!({"args": ["long"]})]));
    for (flags, reasons) in [
        ("--no-checks -fstack-protector-all", ["", "the stack protector"]),
        ("--no-checks -fsanitize=address,undefined", ["an undefined shift", "an overrun"]),
        ("-O0 -fno-sanitize=shift-base", ["", "an overrun"]),
    ] {
        let (answer, results) = test(&desk, &["main.c"], &format!("--cases cases {flags}"));
        assert_eq!(results.len(), 2, "{}", answer.stderr);
        for (result, reason) in results.iter().zip(reasons) {
            let said = result["reason"].as_str().unwrap_or_default();
            assert!(
                said.starts_with(reason) && said.is_empty() == reason.is_empty(),
                "{flags}: {said}"
            );
        }
    }
}

#[test]
fn warnings_are_shown_each_time_and_undeclared_functions_refused() {
    let desk = Desk::new("cpu");
    desk.write("cases", r#"{"exit": 0}"#);
    desk.write("warned.c", "int main(void) {\n char small = 300; return small - 44; }");
    for _ in 0..2 {
        assert!(
            desk.ask(&words("test warned.c --cases cases")).success().stderr.contains("warned.c:2")
        );
    }
    desk.write("bare.c", "int main(void) { return helper(); } int helper(void) { return 0; }");
    desk.ask(&words("test bare.c -std=gnu89 -w --cases cases")).fails(2, &["bare.c:1", "helper"]);
}

#[test]
fn flags_for_arm_give_its_types() {
    let desk = Desk::new("cpu");
    desk.write(
        "main.c",
        r#"#include <math.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) { long double read; scanf("%Lf", &read);
            printf("%d %d %.2Lf 5%%Lf", (char)200, (int)sizeof read, sqrtl(read) + sqrt(read) + strtold("0.25", 0)); }"#,
    );
    desk.write("cases", lines([json!({"stdin": "6.25", "stdout": "200 8 5.25 5%Lf"})]));
    let flags = "--cases cases -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16";
    let (answer, _) = test(&desk, &["main.c"], flags);
    assert_eq!(answer.code, 0, "{}{}", answer.stdout, answer.stderr);
    test(&desk, &["main.c"], &format!("{flags} --cross-check 1"))
        .0
        .fails(2, &["main.c:4", "long double"]);
}
