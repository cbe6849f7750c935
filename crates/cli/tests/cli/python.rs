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
    CommandOutput::of(&mut command).assert_exit(0, &["Ran 6 tests"]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_package_takes_models_of_pytorch() {
    let folder = TestFolder::new("cuda");
    CommandOutput::of(&mut tests(&folder, Path::new("python3"), "test_torch"))
        .assert_exit(0, &["OK"]);
}
