//! `warpguard test`: when a case passes, and what is reported about it.

use crate::suites::{lines, run_suite};
use crate::support::{TestFolder, words};
use serde_json::json;
use std::fs;

/// A program that prints a line, and then ends as its first argument says.
const SELF_TEST: &str = r#"#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    printf("valve <%d> is shut\n", argc);
    if (argc > 1 && argv[1][0] == 'a') abort();
    if (argc > 1 && argv[1][0] == 'r') printf("%d", rand());
    return argc > 1 ? atoi(argv[1]) : 0;
}"#;

fn self_test_folder(device: &'static str) -> TestFolder {
    let folder = TestFolder::new(device);
    folder.write("main.c", SELF_TEST);
    folder
}

#[test]
fn a_case_expects_exit_0_unless_it_or_its_saved_run_says_otherwise() {
    let folder = self_test_folder("native");
    folder.write("c.csv", "id,args,exit\nsays,3,3\nsilent,3,\nfine,0,\n");
    let (output, results) = run_suite(&folder, &["main.c"], "--cases c.csv");
    assert_eq!((output.code, &output.json()["passed"]), (1, &json!(2)));
    assert_eq!(results[1]["reason"], "the exit code is 3, not 0");
    let blessed = run_suite(&folder, &["main.c"], "--cases c.csv --bless").0.success();
    assert!(blessed.stderr.contains("1 of 3 cases exited with another code"), "{}", blessed.stderr);
    run_suite(&folder, &["main.c"], "--cases c.csv").0.success();
}

#[test]
fn a_suite_that_expects_nothing_is_refused() {
    let folder = self_test_folder("native");
    folder.write("c.jsonl", "{}\n{}");
    for cases in ["c.jsonl", "c.jsonl --record-size 1"] {
        let command = format!("test main.c --junit out.xml --cases {cases}");
        folder
            .warpguard(&words(&command))
            .assert_exit(2, &["c.jsonl.expected", "--bless", "--results"]);
        assert!(fs::read_to_string(folder.path("out.xml")).unwrap().contains("errors=\"1\""));
    }
    run_suite(&folder, &["main.c"], "--cases c.jsonl").0.success();

    // Nothing is saved of a case that crashes.
    folder.write("crash.jsonl", r#"{"args": ["abort"]}"#);
    assert_eq!(folder.warpguard(&words("test main.c --cases crash.jsonl --bless")).code, 1);
    folder.write("main.c", "int main(void) { return 0; }");
    folder.warpguard(&words("test main.c --cases crash.jsonl")).assert_exit(2, &["--bless"]);
}

#[test]
fn a_case_or_an_expectation_in_the_wrong_place_is_refused() {
    let folder = self_test_folder("native");
    folder.write("above.csv", "first,1,0\nid,args,exit\nsecond,0,0\n");
    folder.write("nested.jsonl", r#"{"exit": 0, "check": {"stdout": "other"}}"#);
    folder
        .warpguard(&words("test main.c --cases above.csv"))
        .assert_exit(2, &["above.csv:1", "above the header"]);
    folder
        .warpguard(&words("test main.c --cases nested.jsonl"))
        .assert_exit(2, &["`stdout`", "inside `check`"]);
}

#[test]
fn labels_and_what_a_case_printed_reach_the_results_and_junit() {
    for device in ["cpu", "native"] {
        let folder = self_test_folder(device);
        folder.write(
            "c.csv",
            "id,Requirement,args,exit,status\na,\"R<1>\n&2\",0,0,draft\nb,,1,0,\nc,R3,abort,0,\n",
        );
        let output =
            folder.warpguard(&words("test main.c --cases c.csv --junit out.xml --results out"));
        assert_eq!(
            (output.code, output.stdout.matches("stdout: valve <2> is shut").count()),
            (1, 2)
        );
        assert!(output.stderr.contains("not checked: `Requirement`, `status`"));
        let first =
            fs::read_to_string(folder.path("out")).unwrap().lines().next().unwrap().to_owned();
        assert_eq!(
            first.parse::<serde_json::Value>().unwrap(),
            json!({"id": "a", "status": "passed", "stdout": "valve <2> is shut\n", "exit": 0,
                   "Requirement": "R<1>\n&2", "case.status": "draft"})
        );
        let xml = fs::read_to_string(folder.path("out.xml")).unwrap();
        let document = roxmltree::Document::parse(&xml).unwrap();
        let all = |tag| document.descendants().filter(move |node| node.has_tag_name(tag));
        let values: Vec<_> = all("property").map(|node| node.attribute("value").unwrap()).collect();
        assert_eq!(values, ["R<1>\n&2", "draft", "R3"]);
        let printed: Vec<_> = all("system-out").map(|node| node.text().unwrap()).collect();
        assert_eq!(printed, ["valve <2> is shut\n"; 2], "{device}");
    }
}

#[test]
fn a_cross_check_that_fails_is_a_failure_in_junit() {
    let folder = self_test_folder("cpu");
    folder.write("c.jsonl", lines([json!({"args": ["rand"], "Exit": 0, "covers": [7, 8]})]));
    let (output, results) =
        run_suite(&folder, &["main.c"], "--cases c.jsonl --cross-check 1 --junit out.xml");
    assert_eq!(
        (output.code, &results[0]["status"], &results[0]["covers"]),
        (1, &json!("passed"), &json!([7, 8]))
    );
    let xml = fs::read_to_string(folder.path("out.xml")).unwrap();
    assert!(xml.contains("tests=\"2\" failures=\"1\"") && xml.contains("<failure"), "{xml}");
}
