//! `warpguard test`: what programs can do, and how they can fail.

use crate::support::{CommandOutput, TestFolder, on_both_devices, path_string, words};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::process::Command;
use warpguard_testkit::{assemble, embedded_examples, module, root, sample, tool};

on_both_devices!(
    the_examples_match_the_host_compiler,
    every_crash_stays_within_its_case,
    the_c_library_works,
    streams_take_any_alignment_and_are_buffered_as_pipes,
    a_long_suite_keeps_its_order,
);

/// The arguments that name a program for `warpguard test`. A GPU gets the compiled module instead of
/// the sources, since its machine may have no clang.
pub fn program(folder: &TestFolder, sources: &[&str], flags: &[&str]) -> Vec<String> {
    let module = module(folder.command(&["test"]).get_program(), sources, flags);
    if folder.device == "cuda" {
        let no_checks = flags.iter().filter(|flag| **flag == "--no-checks");
        return [path_string(module)]
            .into_iter()
            .chain(no_checks.map(ToString::to_string))
            .collect();
    }
    let rooted = |flag: &&str| flag.replace("-I", &format!("-I{}/", root().display()));
    sources
        .iter()
        .map(|source| path_string(root().join(source)))
        .chain(flags.iter().map(rooted))
        .collect()
}

/// Formats `cases` as JSON Lines.
pub fn lines(cases: impl IntoIterator<Item = Value>) -> String {
    cases.into_iter().map(|case| format!("{case}\n")).collect()
}

/// Runs `warpguard test`, and returns its output and the result of each case.
pub fn run_suite(
    folder: &TestFolder,
    program: &[impl AsRef<str>],
    flags: &str,
) -> (CommandOutput, Vec<Value>) {
    let program: Vec<&str> = program.iter().map(AsRef::as_ref).collect();
    let _ = fs::remove_file(folder.path("results"));
    let output = folder.warpguard(
        &[&["test", "--json", "--results", "results"], &program[..], &words(flags)].concat(),
    );
    let results = fs::read_to_string(folder.path("results")).unwrap_or_default();
    (output, results.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
}

/// Runs the cases in the host compiler's build, and saves its results as the expected ones.
pub fn bless_natively(folder: &TestFolder, sources: &[&str], flags: &str) {
    let mut command = Command::new(folder.command(&["test"]).get_program());
    command.current_dir(folder.path("")).args(words("test --device native --bless"));
    CommandOutput::of(
        command.args(sources.iter().map(|source| root().join(source))).args(words(flags)),
    )
    .success();
}

fn the_examples_match_the_host_compiler(folder: &TestFolder) {
    let ((examples, generator), count) =
        (embedded_examples(), if folder.device == "cuda" { 131_072 } else { 1100 });
    let sizes: Vec<&str> = examples.iter().map(|(_, size)| size.as_str()).collect();
    assert_eq!(sizes, words("2000 4849 2000 1856 1024 512 604 1024 688"));
    for (index, (name, size)) in sample(3, examples.iter().enumerate()) {
        let cases = File::create(folder.path("cases.bin")).unwrap();
        assert!(
            Command::new(&generator)
                .arg(name)
                .arg(count.to_string())
                .stdout(cases)
                .status()
                .unwrap()
                .success()
        );
        let (source, flags) = (
            format!("examples/embedded/{name}.c"),
            format!("--cases cases.bin --record-size {size}"),
        );
        bless_natively(folder, &[&source], &flags);
        // The CPU device takes long enough for one build of each. It still saves both for a GPU.
        let builds = [&[][..], &["--no-checks"]].map(|build| program(folder, &[&source], build));
        let chosen = if folder.device == "cuda" {
            &builds[..]
        } else {
            &builds[usize::from(index % 3 > 0)..][..1]
        };
        for program in chosen {
            let program: Vec<&str> = program.iter().map(String::as_str).collect();
            let summary = folder
                .warpguard(&[&["test", "--json"], &program[..], &words(&flags)].concat())
                .success()
                .json();
            assert_eq!(
                (&summary["passed"], &summary["unchecked"]),
                (&json!(count), &json!(0)),
                "{name}"
            );
        }
        // The cases get past the programs' checks of their input.
        let saved = fs::read_to_string(folder.path("cases.bin.expected")).unwrap();
        assert!(saved.matches("\"exit\":0").count() > count * 9 / 10, "{name}");
    }
}

fn every_crash_stays_within_its_case(folder: &TestFolder) {
    let table = [
        ("null", 8, "crashed", "a null access, at 0x8 ("),
        ("outside", 9_000_000, "crashed", "an access outside the case's memory"),
        ("register", 1, "crashed", "at 0x40020014"),
        ("outside", -9_000_000, "crashed", "outside the case's memory"),
        ("constant", 3, "crashed", "a write to a constant"),
        ("literal", 0, "crashed", "a write to a constant"),
        ("divide", 0, "crashed", "division by zero"),
        ("known zero", 0, "crashed", "division by zero"),
        ("abort", 0, "crashed", "abort"),
        ("assert", 0, "crashed", "abort"),
        ("descend", -1, "crashed", "stack overflow"),
        ("branch", -1, "crashed", "stack overflow"),
        ("array", 90_000_000, "crashed", "stack overflow"),
        ("spin", 1, "timeout", "--max-steps"),
        ("call", 0, "crashed", "a call through a pointer"),
        ("file", 0, "crashed", "it uses a file"),
        ("print", -1, "crashed", "--max-output"),
        ("heap", 9_000_000, "crashed", "--max-memory"),
        ("free", 0, "crashed", "free already"),
        ("divide", 2, "passed", "42\n"),
        ("call", 1, "passed", "42\n"),
        ("descend", 10_000, "passed", "10000\n"),
        ("branch", 30_000, "passed", "1\n"),
        ("array", 100_000, "passed", "9\n"),
        ("heap", 3_000_000, "passed", "7\n"),
        ("misaligned", 1, "passed", "25442\n"),
        ("print", 3000, "passed", &("0123456789abcde\n".repeat(3000) + "1\n")),
    ];
    // Each shares its warp with cases that count a global up from 0.
    let healthy = json!({"args": ["none", 0], "stdout": "1\n", "exit": 0});
    folder.write(
        "cases",
        lines(table.iter().flat_map(|row| [json!({"args": [row.0, row.1]}), healthy.clone()])),
    );
    let program = program(folder, &["tests/suites/mishaps.c"], &[]);
    let (output, results) = run_suite(
        folder,
        &program,
        "--cases cases --max-steps 2e7 --max-stack 1M --max-memory 4M --max-output 64K",
    );
    assert_eq!((output.code, results.len()), (1, 2 * table.len()), "{}", output.stderr);
    for ((kind, _, status, message), pair) in table.iter().zip(results.chunks(2)) {
        assert_eq!(
            (&pair[0]["status"], &pair[1]["status"]),
            (&json!(status), &json!("passed")),
            "{kind}: {}",
            pair[0]
        );
        match pair[0]["reason"].as_str() {
            Some(reason) => assert!(reason.contains(message), "{kind}: {reason}"),
            None => assert_eq!(pair[0]["stdout"], *message, "{kind}"),
        }
    }
    assert!(results[18]["stderr"].as_str().unwrap().contains("number > 0"));
    let summary = output.json();
    assert_eq!(
        ["cases", "passed", "failed", "crashed", "timeout"]
            .map(|key| summary[key].as_u64().unwrap()),
        [54, 35, 0, 18, 1]
    );
}

fn the_c_library_works(folder: &TestFolder) {
    let case = |number: i64| {
        let values: String = (0..number * number % 90)
            .map(|at| format!("{} ", (at * 7919 + number) % 201 - 100))
            .collect();
        let args = [format!("{number:#x}"), "two words".into(), String::new(), "ünï".into()];
        json!({"args": args[..number as usize % 5], "stdin": format!("{values}\nw{number}-ord {}", (number - 20) as f64 * 1.37)})
    };
    folder.write("cases", lines((0..70).map(case).chain([json!({})])));
    let sources = ["tests/suites/library.c", "tests/suites/tree.c"];
    folder.copy_in(&root().join("tests/suites/include"), "include");
    bless_natively(folder, &sources, "--cases cases -I include -D SCALE=12 -funsigned-char");
    let program =
        program(folder, &sources, &["-Itests/suites/include", "-DSCALE=12", "-funsigned-char"]);
    let (output, results) = run_suite(folder, &program, "--cases cases");
    assert_eq!(output.success().json()["unchecked"], 0);
    let expected = "-100 -19 +62\n2 W_X     |0002.250|0x3|2000000014 0.778073197 3.375000e+00 1\n[0x10] 4 16\n62 12 200 0\n";
    folder.write("known", lines([json!({"args": ["0x10"], "stdin": "-19 62 -100 w-x 2.25", "stdout": expected, "exit": 3})]));
    run_suite(folder, &program, "--cases known").0.success();
    assert_eq!((results.len(), &results[5]["stderr"]), (71, &json!("done\n")));
}

fn streams_take_any_alignment_and_are_buffered_as_pipes(folder: &TestFolder) {
    let letters: String = ('0'..='z').collect();
    let case = |at: usize| {
        let (skip, offset, len) = (at % 9, at / 9 % 9, at / 81 * 7);
        let stdout = format!("{}end\n", &letters[skip..skip + len]);
        json!({"args": [skip, offset], "stdin": letters[..skip + len], "stdout": stdout, "exit": 0})
    };
    let unflushed = ["_Exit", "close"]
        .map(|how| json!({"args": [0, 0, how], "stdin": "kept", "stdout": "kept", "exit": 0}));
    folder.write("cases", lines((0..81 * 6).map(case).chain(unflushed)));
    let source = "tests/suites/echo.c";
    bless_natively(folder, &[source], "--cases cases");
    let (output, results) = run_suite(folder, &program(folder, &[source], &[]), "--cases cases");
    assert_eq!((output.success().json()["passed"].as_u64(), results.len()), (Some(488), 488));
}

/// The suite is long enough for transfers to overlap and for tuning, and its outputs outgrow their room.
fn a_long_suite_keeps_its_order(folder: &TestFolder) {
    let count = if folder.device == "cuda" { 900_000 } else { 45_000 };
    let case = |at: usize| match at % 1999 {
        7 => {
            json!({"args": ["print", at % 211], "stdout": "0123456789abcde\n".repeat(at % 211) + "1\n"})
        }
        8 => json!({"args": ["descend", 200], "stdout": "200\n"}),
        9 => json!({"args": ["null", 0]}),
        _ if at.is_multiple_of(2) => {
            json!({"args": ["exit", at % 251], "stdout": "", "exit": at % 251})
        }
        _ => {
            json!({"args": ["divide", 1 + at % 83], "stdout": format!("{}\n", 84 / (1 + at % 83))})
        }
    };
    folder.write("cases", lines((0..count).map(case)));
    for flags in ["", "--no-overlap --block-size 96 --memory 32K"] {
        let (output, results) = run_suite(
            folder,
            &program(folder, &["tests/suites/mishaps.c"], &[]),
            &format!("--cases cases {flags}"),
        );
        assert_eq!(results.len(), count, "{}", output.stderr);
        for (at, result) in results.iter().enumerate() {
            assert_eq!(result["id"], (at + 1).to_string());
            assert_eq!(
                result["status"],
                if at % 1999 == 9 { "crashed" } else { "passed" },
                "{result}"
            );
        }
        let summary = output.json();
        assert_eq!(
            (summary["run_again"] == 0, summary["seconds"]["kernels"].is_null()),
            (!flags.is_empty(), flags.is_empty())
        );
    }
}

#[test]
fn the_native_build_isolates_its_cases_too() {
    let folder = TestFolder::new("native");
    let kinds = [
        ("null", 0),
        ("divide", 0),
        ("abort", 0),
        ("descend", -1),
        ("print", -1),
        ("spin", 1),
        ("exit", 259),
        ("none", 0),
    ];
    folder.write("cases", lines(kinds.map(|(kind, number)| json!({"args": [kind, number]}))));
    let (_, results) = run_suite(
        &folder,
        &[path_string(root().join("tests/suites/mishaps.c"))],
        "--cases cases --max-steps 1000",
    );
    let statuses: Vec<&str> =
        results.iter().map(|result| result["status"].as_str().unwrap()).collect();
    assert_eq!(statuses, words("crashed crashed crashed crashed crashed timeout failed passed"));
    assert_eq!((&results[6]["exit"], &results[7]["stdout"]), (&json!(3), &json!("1\n")));
}

#[test]
fn slow_a_module_that_clang_alone_has_linked_runs_too() {
    let folder = TestFolder::new("cpu");
    let kinds = [
        ("heap", 3_000_000),
        ("descend", 500),
        ("misaligned", 1),
        ("null", 0),
        ("descend", -1),
        ("heap", 90_000_000),
    ];
    folder.write("cases", lines(kinds.map(|(kind, number)| json!({"args": [kind, number]}))));
    for flags in sample(1, ["-O2 -mbulk-memory", "-O0 -Wl,--stack-first"]) {
        let mut clang = Command::new(tool(&["clang-19", "clang"]));
        clang
            .arg("--target=wasm32-wasi")
            .args(words(flags))
            .arg(root().join("tests/suites/mishaps.c"));
        CommandOutput::of(clang.arg("-o").arg(folder.path("ready.wasm"))).success();
        let (_, results) = run_suite(&folder, &["ready.wasm"], "--cases cases --no-checks");
        let message = results
            .iter()
            .map(|result| result["reason"].as_str().or(result["stdout"].as_str()).unwrap());
        let expected =
            ["7\n", "500\n", "25442\n", "a null access", "stack overflow", "it needs a heap"];
        assert!(
            message.clone().count() == 6
                && message.zip(expected).all(|(message, start)| message.starts_with(start)),
            "{flags}: {results:?}"
        );
    }
    assemble(&folder.warpguard(&["ptx", "ready.wasm"]).success().stdout, "sm_90").unwrap();
}

#[test]
fn ptxas_takes_the_kernel_of_a_program() {
    let folder = TestFolder::new("cpu");
    let module = module(folder.command(&["test"]).get_program(), &["examples/embedded/fft.c"], &[]);
    let ptx = folder.warpguard(&["ptx", &path_string(module)]).success().stdout;
    assert!(ptx.contains("ld.local") && !ptx.contains("trap") && !ptx.contains("callprototype"));
    assemble(&ptx, "sm_90").unwrap();
}

#[test]
fn a_module_is_cached_until_anything_changes() {
    let folder = TestFolder::new("cpu");
    folder
        .write("main.c", "#include \"code.h\"\nint main(void) { return CODE + (char)200 / 100; }");
    folder.write("cases", "{}");
    let run = |flags: &str| {
        let mut command = folder
            .command(&words(&format!("test main.c --cases cases --json --results out {flags}")));
        let cached = CommandOutput::of(command.env("XDG_CACHE_HOME", folder.path("cache"))).json()
            ["cached"]
            == true;
        (
            cached,
            serde_json::from_slice::<Value>(&fs::read(folder.path("out")).unwrap()).unwrap()["exit"]
                .as_u64()
                .unwrap(),
        )
    };
    folder.write("code.h", "#define CODE 3");
    assert_eq!([run(""), run(""), run("-funsigned-char")], [(false, 3), (true, 3), (false, 5)]);
    folder.write("code.h", "#define CODE 4");
    assert_eq!(run(""), (false, 4));
    for entry in fs::read_dir(folder.path("cache/warpguard/modules")).unwrap() {
        fs::write(entry.unwrap().path(), "cut short, or damaged").unwrap();
    }
    assert_eq!([run(""), run("")], [(false, 4), (true, 4)]);
}

#[test]
fn a_cross_check_tells_the_size_of_long_from_other_causes() {
    let folder = TestFolder::new("cpu");
    folder.write(
        "main.c",
        "#include <stdio.h>\n#include <stdlib.h>\nint main(int argc, char **argv) {\n\
         unsigned long square = atoi(argv[1]);\n printf(\"%lu\\n\", square ? square * square : rand()); }",
    );
    let check = |numbers: &[u32]| {
        folder.write("cases", lines(numbers.iter().map(|number| json!({"args": [number]}))));
        let (output, _) = run_suite(&folder, &["main.c"], "--cases cases --cross-check 3");
        let check = output.json()["cross_check"].take();
        (
            (
                output.code,
                ["compared", "differing", "explained"].map(|key| check[key].as_u64().unwrap()),
            ),
            check,
        )
    };
    assert_eq!(check(&[1, 2, 3, 4, 5]).0, (0, [3, 0, 0]));
    let (counts, found) = check(&[3, 100_000]);
    assert_eq!(counts, (0, [2, 1, 1]));
    assert!(found["suspects"][0].as_str().unwrap().starts_with("main.c:4: unsigned long"));
    assert_eq!(check(&[100_000, 0]).0, (1, [2, 2, 1]));
}
