//! Runs the tests of the Python package, which are in `crates/python/tests`.

use crate::networks::{hidden, network};
use crate::support::{CommandOutput, TestFolder, command_like, words};
use std::path::Path;
use std::process::Command;
use warpguard_testkit::{program, root};

/// The command that runs one file of tests in the folder, with the package and the command under test.
fn tests(folder: &TestFolder, python: &Path, file: &str) -> Command {
    let original = folder.command(&["run"]);
    let mut command = command_like(&original, python);
    let folders = ["crates/python", "crates/python/tests"].map(|folder| root().join(folder));
    command.args(["-B", "-m", "unittest", file]).env("WARPGUARD_BIN", original.get_program());
    command.env("PYTHONPATH", std::env::join_paths(folders).unwrap());
    command
}

#[test]
fn the_package_drives_programs_workloads_and_callables() {
    let folder = hidden(&TestFolder::new("cpu"));
    let library =
        program("tests/programs/library.cu", &words("-cudart shared -shared -Xcompiler -fPIC"));
    let mut command = tests(&folder, &root().join(".toolchain/python/bin/python"), "test_package");
    command.env("NETWORK", network("")).env("LIBRARY", library);
    command.env("WORKLOAD", folder.known_workload(&["low_byte", "low_byte"], "1"));
    CommandOutput::of(&mut command).assert_exit(0, &["Ran 7 tests"]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_package_takes_models_of_pytorch() {
    let folder = TestFolder::new("cuda");
    CommandOutput::of(&mut tests(&folder, Path::new("python3"), "test_torch.Models"))
        .assert_exit(0, &["Ran 7 tests"]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_guides_study_runs() {
    let folder = TestFolder::new("cuda");
    let mut command = tests(&folder, Path::new("python3"), "test_torch.Guide");
    command.env("GUIDE", root().join("docs/guide/study-a-network.md"));
    println!("{}", CommandOutput::of(&mut command).success().stdout);
}

/// It builds the program for release, twice.
#[test]
fn slow_the_wheel_and_the_repository_each_install_and_run_the_demo() {
    let folder = TestFolder::new("cpu");
    let script = r#"set -e
        python3 -m venv builder
        builder/bin/pip wheel --quiet --no-deps "$0"
        for source in warpguard-*.whl "git+file://$0"; do
            python3 -m venv --clear fresh
            fresh/bin/pip install --quiet "$source"
            fresh/bin/python -m warpguard demo --device cpu --out demo
            fresh/bin/python -c 'import warpguard as w; print(w.inject("demo/before/recording.wgr", trials=9))'
            rm -r demo
        done"#;
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(root()).current_dir(folder.path(""));
    let printed = CommandOutput::of(&mut command).success().stdout;
    assert_eq!(printed.matches("of 9 trials").count(), 2, "{printed}");
}
