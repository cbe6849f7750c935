//! Input files mean the same whatever their encoding, line ends, blank lines and case of keys.

use crate::support::{TestFolder, words};
use std::fs;
use warpguard_testkit::sample;

type Encoder = fn(&str) -> Vec<u8>;

const ENCODERS: [Encoder; 3] = [
    |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
    |text| format!("\n{}", text.replace('\n', "\n \n")).into(),
    |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
];

/// Asserts that `key` in the JSON output of `command` stays the same when the file `name` gets all
/// the `changes` and is saved by each of the encoders. Restores the file afterwards.
#[track_caller]
fn assert_same_meaning(
    folder: &TestFolder,
    name: &str,
    command: &str,
    key: &str,
    changes: &[(&str, &str)],
) {
    let plain = fs::read_to_string(folder.path(name)).unwrap();
    let result = || folder.warpguard(&words(command)).success().json()[key].clone();
    let (expected, mut changed) = (result(), plain.clone());
    assert!(!expected.is_null());
    for (from, to) in changes {
        assert!(changed.contains(from), "{from}");
        changed = changed.replace(from, to);
    }
    for bytes in ENCODERS.map(|encode| encode(&changed)).into_iter().chain([plain.into()]) {
        folder.write(name, bytes);
        assert_eq!(result(), expected);
    }
}

#[test]
fn workloads_ptx_plans_and_gpu_files_may_be_saved_in_any_style() {
    let folder = TestFolder::new("cpu");
    folder.known_workload(&["low_byte"], "2");
    let inject = "inject --json -n 100 known.toml";
    let keys = [
        ("[buffers]", "[Buffers]"),
        ("dtype = 'u32'", "DType = 'U32'"),
        ("'iota', start", "'Iota', START"),
        ("[[launch]]\nkernel", "[[LAUNCH]]\nKernel"),
    ];
    assert_same_meaning(&folder, "known.toml", inject, "outcomes", &keys);
    assert_same_meaning(&folder, "known.ptx", inject, "outcomes", &[]);

    folder.write(
        "plan.toml",
        "vote = 'host'\n[[kernel]]\nname = 'low_byte'\nprotect = 'tmr'\nscheme = 'srrs'\n",
    );
    let keys = [("protect = 'tmr'", "Protect = 'TMR'"), ("scheme = 'srrs'", "SCHEME = 'SRRS'")];
    assert_same_meaning(
        &folder,
        "plan.toml",
        "run --json --plan plan.toml known.toml",
        "protection",
        &keys,
    );

    folder.copy_in(&warpguard_testkit::root().join("tests/samples/v1/gpu.toml"), "gpu.toml");
    let keys = [("sms", "SMs"), ("clock_mhz", "Clock_MHz")];
    assert_same_meaning(
        &folder,
        "gpu.toml",
        "simulate --json --gpu gpu.toml known.toml",
        "policies",
        &keys,
    );
}

#[test]
fn a_key_in_two_spellings_is_refused() {
    let folder = TestFolder::new("cpu");
    let plain = fs::read_to_string(folder.path(folder.known_workload(&["low_byte"], "2"))).unwrap();
    folder.write("known.toml", plain + "Grid = 3\n");
    folder
        .warpguard(&words("run known.toml"))
        .assert_exit(2, &["known.toml:11", "`grid` is given twice"]);
}

#[test]
fn cases_in_json_may_be_saved_in_any_style() {
    let folder = TestFolder::new("cpu");
    folder.write("count.c", "int main(int argc, char **argv) { return argc; }");
    folder.write("c.jsonl", "{\"args\": [\"a\"], \"exit\": 2}\n");
    let command = "test count.c --json --cases c.jsonl";
    assert_same_meaning(
        &folder,
        "c.jsonl",
        command,
        "unchecked",
        &[("args", "Args"), ("exit", "EXIT")],
    );
    for (case, problem) in
        [(r#"{"exit": 1, "Exit": 2}"#, "twice"), (r#"{"Exitt": 1}"#, "did you mean `exit`")]
    {
        folder.write("c.jsonl", case);
        folder.warpguard(&words(command)).assert_exit(2, &["c.jsonl:1", problem]);
    }
}

#[test]
fn cases_in_csv_may_be_saved_in_any_style() {
    let folder = TestFolder::new("cpu");
    folder.write(
        "echo.c",
        "#include <stdio.h>\nint main(int c, char **v) { printf(\"[%s]\", v[1]); }",
    );
    folder.write("c.csv", "id,arg1,stdout\na,x,[x]\nb, y,[ y]\n");
    let command = "test echo.c --json --cases c.csv";
    for separator in sample(1, [";", "\t", ", "]) {
        assert_same_meaning(
            &folder,
            "c.csv",
            command,
            "passed",
            &[(",", separator), ("id", "My cases\nID")],
        );
    }
    folder.write("c.csv", "id, arg1, stdout\na, \"x\", [x]\n");
    folder.warpguard(&words(command)).assert_exit(2, &["c.csv:2", "space before its quote"]);
}

#[test]
fn cases_in_a_legacy_encoding_are_refused() {
    let folder = TestFolder::new("cpu");
    folder.write("a.c", "int main(void) { return 0; }");
    for (name, bytes) in
        [("c.csv", &b"id,stdout\n1,caf\xe9\n"[..]), ("c.jsonl", b"\n{\"stdout\": \"caf\xe9\"}")]
    {
        folder.write(name, bytes);
        folder
            .warpguard(&["test", "a.c", "--cases", name])
            .assert_exit(2, &[&format!("{name}:2"), "as UTF-8"]);
    }
}
