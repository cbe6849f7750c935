//! `warpguard test`: the files that it reads and writes.

use crate::suites::{lines, run_suite};
use crate::support::{CommandOutput, TestFolder, words};
use serde_json::json;
use std::fs;
use std::process::Command;
use warpguard_testkit::root;

const ECHO: &str = "#include <stdio.h>\nint main(int argc, char **argv) {
    for (int at = 1; at < argc; at++) printf(\"[%s]\", argv[at]);
    for (int byte; (byte = getchar()) != EOF;) putchar(byte);
    return argc - 1; }";

fn echo_folder() -> TestFolder {
    let folder = TestFolder::new("cpu");
    folder.write("echo.c", ECHO);
    folder
}

fn shapes_folder(device: &'static str) -> TestFolder {
    let folder = TestFolder::new(device);
    folder.copy_in(&root().join("tests/suites"), "");
    folder
}

#[test]
fn every_format_gives_the_same_cases() {
    let folder = echo_folder();
    let rows = "ID,args,stdin,stdout,exit\na,3 '#4 5',\"x\ny\",\"[3][#4 5]x\ny\",2\n\nb,#,,[#],1\n";
    let utf16: Vec<u8> = format!("\u{feff}{}", rows.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let json = "{\"id\": \"a\", \"args\": [3, \"#4 5\"], \"stdin_hex\": \"780a79\", \"exit\": 2}\n\n{\"id\": \"b\", \"args\": [\"#\"], \"exit\": 1}";
    folder.write("config", "stdin: char* text\ninput: int a 1\ninput: char* b 2");
    for (name, contents, flags) in [
        ("plain.csv", rows.into(), ""),
        (
            "excel.CSV",
            format!("\u{feff}My cases;;\n;;\n{}", rows.replace(',', ";"))
                .replace('\n', "\r\n")
                .into(),
            "",
        ),
        ("wide.tsv", utf16, ""),
        ("columns", "arg2,id,arg1,stdin,exit\n#4 5,a,3,\"x\ny\",2\n,b,#,,1".into(), "--format csv"),
        ("cases.jsonl", format!("\u{feff}{}", json.replace('\n', "\r\n")).into(), ""),
    ] {
        folder.write(name, contents);
        let (output, results) = run_suite(&folder, &["echo.c"], &format!("--cases {name} {flags}"));
        output.success();
        let expected = [("a", "[3][#4 5]x\ny", 2), ("b", "[#]", 1)];
        assert_eq!(
            results,
            expected.map(
                |(id, out, exit)| json!({"id": id, "status": "passed", "stdout": out, "exit": exit})
            ),
            "{name}"
        );
    }
    folder.write("piece", "y");
    folder.write("tests.txt", "# two cases\r\na 3 \"#4 \\\"5\" <\"x\" < piece\r\n\r\nb # \r\n");
    let (_, results) = run_suite(&folder, &["echo.c"], "--cases tests.txt --config config");
    assert_eq!([&results[0]["stdout"], &results[1]["stdout"]], ["[3][#4 \"5]x\ny", "[#]"]);
    folder.write("cases.bin", b"ab\xff\0");
    let (_, results) = run_suite(&folder, &["echo.c"], "--cases cases.bin --record-size 2");
    assert_eq!(
        [&results[0]["stdout"], &results[1]["stdout_hex"], &results[1]["id"]],
        ["ab", "ff00", "2"]
    );
}

#[test]
fn a_malformed_case_names_its_line_and_nothing_is_lost() {
    let folder = echo_folder();
    let late = "{}\n".repeat(3000) + "{\"args\": \"a\"}";
    for (name, contents, parts) in [
        ("a.jsonl", "{}\n\n{\"stdot\": \"\"}", &["a.jsonl:3", "`stdout`"][..]),
        ("a.jsonl", &late, &["a.jsonl:3001"]),
        ("a.jsonl", "{\"args\": [1.50]}", &["a.jsonl:1", "quotes"]),
        ("a.jsonl", "{\"exit\": 256}", &["a.jsonl:1", "255"]),
        ("a.jsonl", "{\"args\": [\"\\u0000\"]}", &["zero byte"]),
        ("a.jsonl", "{\"results\": {\"x\": 1}}", &["--config"]),
        ("a.jsonl", "[{}]", &["--format"]),
        ("a.jsonl", "\n", &["no cases"]),
        ("a.csv", "title\nid,stdin\na,\"1\n2\"\n\nb\n", &["a.csv:6", "1 cells"]),
        ("a.csv", "id,exit\r\na,0\r\n\r\nb,x\r\n", &["a.csv:4", "`exit`"]),
        ("a.csv", "id,stdin\na,1,2", &["a.csv:2", "quote"]),
        ("a.csv", "id,stdin\na,\"1\nb,2\n", &["a.csv:2", "quote"]),
        ("a.csv", "stdin,stdout\na,a\n\"\",\"\"\n", &["a.csv:3", "`id`"]),
        ("a.csv", "id,stdin\nz,\na,\"1\nb,2\nc,\"3\"\n", &["a.csv:3", "closing quote"]),
        ("a.csv", "id,stdin\r\na,\"1\" \r\n", &["a.csv:2", "closing quote"]),
        ("a.csv", "id,\"a\"b\n", &["a.csv:1", "closing quote"]),
        ("a.jsonl", "{\"tag\": 1, \"exit\": 1, \"exit\": 0}", &["twice"]),
        ("a.csv", "id\ra\rb\r", &["CR alone"]),
        ("a.jsonl", "{\"exit\": \"1\"}", &["`exit` takes"]),
        ("a.csv", "id,stdouts\n", &["a.csv:1", "`stdout`"]),
        ("a.csv", "1,2\n3,4", &["no header"]),
        ("a.bin", "abc", &["--record-size"]),
        ("a.bin --record-size 2", "abc", &["a.bin:2", "1 bytes"]),
    ] {
        folder.write(words(name)[0], contents);
        folder.write("kept", "old");
        folder
            .warpguard(&words(&format!("test echo.c --results kept --cases {name}")))
            .assert_exit(2, parts);
        assert_eq!(fs::read(folder.path("kept")).unwrap(), b"old");
    }
}

#[test]
fn bad_programs_and_flags_get_their_remedy() {
    let folder = echo_folder();
    folder.write("cases", r#"{"exit": 0}"#);
    folder.write("broken.c", "int main(void) {\n return missing; }");
    folder.write("broken.wasm", b"\0asm\x01\0\0\0\x01");
    folder.write("empty.wasm", b"\0asm\x01\0\0\0");
    for (flags, part) in [
        ("broken.c", "broken.c:2"),
        ("absent.c", "absent.c"),
        ("broken.wasm", "not WebAssembly"),
        ("empty.wasm", "_start"),
        ("empty.wasm --cross-check 1", "need C"),
        ("echo.c -c", "leave out -c"),
        ("echo.c --case x", "no case `x`"),
        ("echo.c --results cases", "overwritten"),
        ("echo.c --junit no/folder", "no/folder"),
        ("echo.c --bless --expected broken.c", "won't replace"),
        ("echo.c --max-memory 1000M --max-stack 100M", "1 GiB"),
    ] {
        folder.warpguard(&words(&format!("test --cases cases {flags}"))).assert_exit(2, &[part]);
    }
    let without =
        |args| CommandOutput::of(folder.command(&words(args)).env("WARPGUARD_CLANG", "no-clang"));
    without("test echo.c --cases cases").assert_exit(3, &["apt-get install"]);
    assert!(without("doctor").success().stdout.contains("wasi-libc"));
}

#[test]
fn a_failure_shows_its_diff_and_a_command_that_runs_it_again() {
    let (folder, id) = (echo_folder(), "<b> & \"$(it's)\"\u{1b}");
    let failing = json!({"id": id, "stdin": "a\nb]]>\n", "stdout": "a\nc\n", "exit": 1});
    folder.write("my cases", lines([json!({"id": "fine", "stdout": ""}), failing]));
    let args = ["test", "echo.c", "--cases", "my cases", "--junit", "out.xml"];
    let output = folder.warpguard(&args);
    assert_eq!(output.code, 1);
    for part in [
        "(my cases:2): the output differs; the exit code is 0, not 1",
        "- \"c\\n\"\n    + \"b]]>\\n\"",
        "1 passed, 1 failed",
    ] {
        assert!(
            output.stdout.contains(part) && !output.stdout.contains('\u{1b}'),
            "{}",
            output.stdout
        );
    }
    let xml = fs::read_to_string(folder.path("out.xml")).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let find = |tag| document.descendants().find(|node| node.has_tag_name(tag)).unwrap();
    assert_eq!(
        ["tests", "failures", "errors"].map(|name| find("testsuite").attribute(name).unwrap()),
        ["2", "1", "0"]
    );
    assert_eq!(
        find("failure").parent().unwrap().attribute("name").unwrap(),
        id.replace('\u{1b}', "\u{fffd}")
    );
    assert!(find("failure").text().unwrap().contains("b]]>"));

    let summary = folder.warpguard(&[&args[..], &["--json"]].concat()).json();
    let rerun = summary["failures"][0]["rerun"].as_str().unwrap();
    let again =
        CommandOutput::of(Command::new("sh").args(["-c", rerun]).current_dir(folder.path("")));
    assert!(again.stdout.contains("1 case: 0 passed, 1 failed"), "{rerun}: {}", again.stderr);
}

#[test]
fn a_blessed_run_is_expected_until_the_cases_change() {
    let folder = echo_folder();
    let cases = |stdin: &[&str]| {
        folder.write("cases", lines(stdin.iter().map(|digits| json!({"stdin_hex": digits}))))
    };
    cases(&["41", "ff"]);
    run_suite(&folder, &["echo.c"], "--cases cases --bless").0.success();
    assert_eq!(
        run_suite(&folder, &["echo.c"], "--cases cases --case 2").0.success().json()["unchecked"],
        0
    );
    folder.write("changed.c", ECHO.replace("putchar(byte)", "putchar(byte & 127)"));
    let (_, results) = run_suite(&folder, &["changed.c"], "--cases cases");
    assert_eq!([&results[0]["status"], &results[1]["status"]], ["passed", "failed"]);
    for (changed, part) in [
        (&["41", "fe"][..], "another input"),
        (&["41"], "more cases"),
        (&["41", "ff", ""], "ends before"),
    ] {
        cases(changed);
        run_suite(&folder, &["echo.c"], "--cases cases").0.assert_exit(2, &[part, "--bless"]);
    }
}

#[test]
fn a_configuration_reaches_variables_calls_and_custom_types() {
    let corners =
        |a: [i32; 2], b: [i32; 2]| json!([{"x": a[0], "y": a[1]}, {"x": b[0], "y": b[1]}]);
    let expected = [
        json!({"sums": [30, 70], "used": 2, "total": 100, "label": "ab", "late": 30, "area": null, "width": null,
               "box": {"corners": corners([1, 2], [3, 4]), "weight": 0.1, "flags": [1, 200]}}),
        json!({"sums": [-4, 14], "used": 2, "total": 10, "label": "\"\\", "late": null, "area": 20, "width": 4,
               "box": {"corners": corners([0, 9], [7, 7]), "weight": 3.0, "flags": [1, 200]}}),
    ];
    for device in ["cpu", "native"] {
        let (output, results) = run_suite(
            &shapes_folder(device),
            &["shapes.c"],
            "--config shapes.config --cases shapes.tests --bless",
        );
        output.success();
        assert_eq!(
            [&results[0]["results"], &results[1]["results"]],
            expected.each_ref(),
            "{device}"
        );
    }
}

#[test]
fn a_wrong_configuration_or_test_file_names_its_line() {
    let folder = shapes_folder("cpu");
    let whole = fs::read_to_string(folder.path("shapes.config")).unwrap();
    for (config, tests, parts) in [
        ("\nreslt: int a variable: a", "1", &["config:2", "`result`"][..]),
        ("result: int a", "1", &["config:1", "variable: V"]),
        ("result: int a variable: absent", "1", &["config:1", "no variable `absent`"]),
        ("result: int a function: absent RET", "1", &["never calls"]),
        ("result: int a function: bound RET", "1", &["returns nothing"]),
        ("result: int a function: area ARG 3", "1", &["only 2 arguments"]),
        ("result: int a variable: sums", "1", &["array"]),
        ("result: Nothing a variable: used", "1", &["include:"]),
        ("input: int sums[n]", "1", &["no earlier integer input"]),
        (&whole, "\n1 2 1 2 3", &["tests:2", "`points` takes 4 values"]),
        (&whole, "1 1 1 x 1 1 a", &["tests:1", "whole number"]),
        (&whole, "1 1 1 0X80000000 1 1 a", &["tests:1", "can't hold 0X80000000"]),
        (&whole, "1 1 1 1 1e999 1 a", &["tests:1", "too large"]),
        (&whole, "1 1 1 1 1 1 a 4294967296", &["tests:1", "`height` can't hold"]),
        (&whole, "1 1 1 1 1 1 \"a\"1", &["tests:1", "closing quote"]),
        (&whole, "1 1 1 1 1 1 a 1 extra", &["tests:1", "`extra`"]),
        (&whole, "1 1 1 1 1 1 a <absent", &["tests:1", "absent"]),
    ] {
        folder.write("config", config);
        folder.write("tests", tests);
        run_suite(&folder, &["shapes.c"], "--config config --cases tests").0.assert_exit(2, parts);
    }
    folder.write("tests", format!("1 5 {} 1 a", "1 ".repeat(15)));
    let (_, results) = run_suite(&folder, &["shapes.c"], "--config shapes.config --cases tests");
    assert!(results[0]["stderr"].as_str().unwrap().contains("points: the case has more values"));
}

#[test]
fn a_configuration_never_takes_the_wrong_variable_or_value() {
    let folder = TestFolder::new("cpu");
    folder.write("other.c", "static int twin; int get(void) { return twin; }");
    folder.write(
        "main.c",
        "unsigned char small; static int twin; void fill(int *to) { if (to) *to = 4; }
         void main(int argc, char **argv, char **environment) { int first = 1, second = first, filled;
         { int small = twin; } fill(&filled); fill(0); small += !*environment; }",
    );
    let run = |config: &str, tests: &str, flags: &str| {
        folder.write("config", config);
        folder.write("tests", tests);
        run_suite(
            &folder,
            &["main.c", "other.c"],
            &format!("--config config --cases tests {flags}"),
        )
    };
    run("input: int twin", "1 1", "").0.assert_exit(2, &["several variables"]);
    run("input: int first", "1 1", "").0.assert_exit(2, &["declare it alone"]);
    let config = "input: int small\nresult: int small variable: small\nresult: int filled function: fill ARG 1";
    let results = run(config, "1 0X1E\n2 300\n3 -0x1", "--bless").1;
    assert_eq!(
        (&results[0]["results"], &results[0]["exit"]),
        (&json!({"small": 31, "filled": 4}), &json!(0))
    );
    assert!(
        results[1..].iter().all(|result| result["reason"].as_str().unwrap().contains("can't hold"))
    );
    folder.write("unset.c", "int main(void) { int some[2]; some[1] = 5; }");
    folder.write("unset", "result: int some[2] variable: some");
    folder.write("one", "1");
    let unset = run_suite(&folder, &["unset.c"], "--config unset --cases one").1;
    assert_eq!(unset[0]["results"], json!({"some": [null, 5]}));
    run(&format!("{config}\nresult: int more variable: second"), "1 0X1E", "")
        .0
        .assert_exit(2, &["other results", "--bless"]);
}

#[test]
fn the_saved_run_of_version_1_still_counts() {
    let folder = shapes_folder("cpu");
    folder.copy_in(&root().join("tests/samples/v1/shapes.expected"), "saved");
    let flags = "--config shapes.config --cases shapes.tests --expected saved";
    assert_eq!(run_suite(&folder, &["shapes.c"], flags).0.success().json()["unchecked"], 0);
    folder.write(
        "shapes.c",
        fs::read_to_string(folder.path("shapes.c")).unwrap().replace("{1, 200}", "{1, 201}"),
    );
    assert_eq!(
        run_suite(&folder, &["shapes.c"], flags).1[1]["reason"],
        "`box.flags[1]` is 201, not 200"
    );
}
