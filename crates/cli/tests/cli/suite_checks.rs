//! `warpguard test`: the run-time checks, and the platform that programs see.

use crate::suites::{bless_natively, lines, program, run_suite};
use crate::support::{TestFolder, on_both_devices, path_string, words};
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

/// A part of each reason for a crash, and the errors of `errors.c` that must give that reason.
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
    (
        "a global variable",
        &[
            "global",
            "initialised",
            "table",
            "memcmp",
            "global rows",
            "section",
            "unterminated",
            "after literal",
        ],
    ),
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

fn each_error_is_found_at_its_line(folder: &TestFolder) {
    let errors = || {
        REASONS.iter().flat_map(|(reason, names)| names.iter().map(move |name| (*name, *reason)))
    };
    let pair = |(name, _)| [0, 1].map(|wrong| json!({"args": [name, wrong], "stdout": "started"}));
    folder.write("cases", lines(errors().flat_map(pair)));
    let source = fs::read_to_string(root().join(ERRORS)).unwrap();
    let line_of = |name: &str| {
        let find = |mark: String| source.lines().position(|line| line.contains(&mark));
        1 + find(format!(" [{name}] ")).or(find(format!("IS(\"{name}\")"))).unwrap()
    };
    // The cases run in local memory, and then in global memory.
    for memory_flag in ["", "--memory 128K"] {
        let flags = format!("--cases cases --max-stack 256K {memory_flag}");
        let (output, results) = run_suite(folder, &program(folder, &[ERRORS], &[]), &flags);
        assert_eq!((output.code, results.len()), (1, 2 * errors().count()), "{}", output.stderr);
        for ((name, reason), [correct, wrong]) in errors().zip(results.as_chunks().0) {
            assert_eq!(correct["status"], "passed", "{name}: {correct}");
            assert_eq!(
                [&wrong["status"], &wrong["stdout"]],
                ["crashed", "started"],
                "{name}: {wrong}"
            );
            let (message, place) =
                (wrong["reason"].as_str().unwrap(), format!("errors.c:{})", line_of(name)));
            assert!(message.contains(reason) && message.ends_with(&place), "{name}: {message}");
        }
    }
}

fn a_correct_program_raises_no_alarm(folder: &TestFolder) {
    let source = "tests/suites/sound.c";
    folder.write(
        "cases",
        lines((0..48).map(|size| json!({"args": [size], "stdin": "line\n".repeat(size % 3)}))),
    );
    bless_natively(folder, &[source], "--cases cases");
    let (output, results) = run_suite(folder, &program(folder, &[source], &[]), "--cases cases");
    assert_eq!((output.code, results.len()), (0, 48), "{}", output.stdout);
    assert_eq!((&output.json()["checks"], &output.json()["unchecked"]), (&json!(true), &json!(0)));
}

fn errors_clocks_and_byte_order_are_as_on_linux(folder: &TestFolder) {
    let source = "tests/suites/platform.c";
    let stdout = "1 0 11\n34 34 33 34 0 0 9 0 0 22 0 2 Invalid argument\n0 1 0 1 1 5\n";
    folder.write("cases", lines([json!({"stdin": "12345", "stdout": stdout})]));
    bless_natively(folder, &[source], "--cases cases");
    let (output, results) = run_suite(folder, &program(folder, &[source], &[]), "--cases cases");
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    assert_eq!(results[0]["stderr"], "kept: No such file or directory\n");
}

fn without_checks_constants_and_output_are_still_kept(folder: &TestFolder) {
    let cases = ["tiny constant", "literal", "null", "add"].map(|name| json!({"args": [name, 1]}));
    folder.write("cases", lines(cases));
    let (output, results) =
        run_suite(folder, &program(folder, &[ERRORS], &["--no-checks"]), "--cases cases");
    let statuses: Vec<_> =
        results.iter().map(|result| result["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, words("crashed crashed crashed passed"), "{}", output.stderr);
    assert!(results.iter().all(|result| result["stdout"] == "started"));
    assert_eq!(output.json()["checks"], false);
}

#[test]
fn ptxas_takes_a_kernel_with_checks() {
    let folder = TestFolder::new("cpu");
    folder.write("main.c", "#include <stdlib.h>\nint main(int count, char **words) { char line[count]; short *all = malloc(count); line[0] = all[1] = 1; return all[count] + line[1]; }");
    folder.write("large.c", "__attribute__((used)) char large[1 << 16];");
    // A saved module replaces the earlier file, and is not written into it.
    folder.write("earlier", "kept");
    fs::hard_link(folder.path("earlier"), folder.path("main.wasm")).unwrap();
    // With the large array, a case no longer fits into local memory.
    for (sources, is_local) in [("main.c", true), ("main.c large.c", false)] {
        folder.warpguard(&words(&format!("test {sources} --save-module main.wasm"))).success();
        let ptx = folder.warpguard(&["ptx", "main.wasm"]).success().stdout;
        assert_eq!(ptx.contains("ld.local"), is_local);
        assemble(&ptx, "sm_90").unwrap();
    }
    assert_eq!(fs::read(folder.path("earlier")).unwrap(), b"kept");
    folder.write("cases", r#"{"exit": 0}"#);
    folder
        .warpguard(&words("test main.wasm --no-checks --cases cases"))
        .assert_exit(2, &["--save-module"]);
    let plain = module(folder.command(&["test"]).get_program(), &[ERRORS], &["--no-checks"]);
    folder
        .warpguard(&["test", &path_string(plain), "--cases", "cases"])
        .assert_exit(2, &["no run-time checks"]);
}

#[test]
fn checks_work_in_an_unoptimised_freestanding_build() {
    let folder = TestFolder::new("cpu");
    folder.write("cases", lines(["scope", "overlap"].map(|name| json!({"args": [name, 1]}))));
    let flags = "--cases cases -O0 -ffreestanding";
    let (output, _) = run_suite(&folder, &[path_string(root().join(ERRORS))], flags);
    assert_eq!(output.json()["crashed"], 2, "{}", output.stdout);
}

#[test]
fn freed_blocks_that_are_held_back_leave_room_in_a_small_heap() {
    let folder = TestFolder::new("cpu");
    folder.write(
        "main.c",
        "#include <stdlib.h>\nint main(void) { for (int at = 0; at < 200; at++) free(malloc(100)); }",
    );
    folder.write("cases", r#"{"exit": 0}"#);
    folder.warpguard(&words("test main.c --cases cases --max-memory 4K")).success();
}

#[test]
fn network_headers_define_the_byte_order() {
    let folder = TestFolder::new("cpu");
    folder.write("main.c", "#include <arpa/inet.h>\nint main(void) { return BYTE_ORDER != 1234; }");
    folder.write("cases", r#"{"exit": 0}"#);
    folder.warpguard(&words("test main.c --cases cases")).success();
}

#[test]
fn the_finding_of_a_native_sanitizer_is_no_exit_code() {
    let folder = TestFolder::new("native");
    folder.write("main.c", "int main(int count, char **words) { return 1 << 32 * count; }");
    folder.write("cases", r#"{"exit": 1}"#);
    let (_, results) = run_suite(&folder, &["main.c"], "--cases cases -fsanitize=undefined");
    assert_eq!(results[0]["status"], "crashed");
}

#[test]
fn the_usual_flags_for_checks_work() {
    let folder = TestFolder::new("cpu");
    folder.write(
        "main.c",
        "int main(int count, char **words) {
            volatile char line[8], *volatile end = line;
            for (int at = 0; at < 8 * count * count; at++) end[at] = 1;
            return (count << 31) * 0; }",
    );
    folder.write("cases", lines([json!({}), json!({"args": ["long"]})]));
    for (flags, reasons) in [
        ("--no-checks -fstack-protector-all", ["", "the stack protector"]),
        ("--no-checks -fsanitize=address,undefined", ["an undefined shift", "an overrun"]),
        ("-O0 -fno-sanitize=shift-base", ["", "an overrun"]),
    ] {
        let (output, results) = run_suite(&folder, &["main.c"], &format!("--cases cases {flags}"));
        assert_eq!(results.len(), 2, "{}", output.stderr);
        for (result, reason) in results.iter().zip(reasons) {
            let message = result["reason"].as_str().unwrap_or_default();
            assert!(
                message.starts_with(reason) && message.is_empty() == reason.is_empty(),
                "{flags}: {message}"
            );
        }
    }
}

#[test]
fn warnings_are_shown_each_time_and_undeclared_functions_refused() {
    let folder = TestFolder::new("cpu");
    folder.write("cases", r#"{"exit": 0}"#);
    folder.write("warned.c", "int main(void) {\n char small = 300; return small - 44; }");
    for _ in 0..2 {
        assert!(
            folder
                .warpguard(&words("test warned.c --cases cases"))
                .success()
                .stderr
                .contains("warned.c:2")
        );
    }
    folder.write("bare.c", "int main(void) { return helper(); } int helper(void) { return 0; }");
    folder
        .warpguard(&words("test bare.c -std=gnu89 -w --cases cases"))
        .assert_exit(2, &["bare.c:1", "helper"]);
}

#[test]
fn flags_for_arm_give_its_types() {
    let folder = TestFolder::new("cpu");
    folder.write(
        "main.c",
        r#"#include <math.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) { long double read; scanf("%Lf", &read);
            printf("%d %d %.2Lf 5%%Lf", (char)200, (int)sizeof read, sqrtl(read) + sqrt(read) + strtold("0.25", 0)); }"#,
    );
    folder.write("cases", lines([json!({"stdin": "6.25", "stdout": "200 8 5.25 5%Lf"})]));
    let flags = "--cases cases -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16";
    let (output, _) = run_suite(&folder, &["main.c"], flags);
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    run_suite(&folder, &["main.c"], &format!("{flags} --cross-check 1"))
        .0
        .assert_exit(2, &["main.c:4", "long double"]);
}
