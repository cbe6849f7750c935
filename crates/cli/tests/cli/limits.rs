//! The limits of docs/input.md: a file that exceeds one gets an error message, and crashes nothing.

use crate::support::{CommandOutput, TestFolder, words};
use std::fs::File;
use std::process::Command;

#[test]
fn a_file_that_is_too_large_is_refused_unread() {
    let folder = TestFolder::new("cpu");
    folder.known_workload(&["low_byte"], "2");
    folder.write("a.c", "int main(void) { return 0; }");
    folder.write("c.jsonl", "{}");
    for (name, command, limit) in [
        ("big.ptx", "ptx big.ptx", "512 MiB"),
        ("big.toml", "run big.toml", "64 MiB"),
        ("big.toml", "run --plan big.toml known.toml", "64 MiB"),
        ("big.toml", "simulate --gpu big.toml known.toml", "64 MiB"),
        ("big.config", "test a.c --config big.config --cases c.jsonl", "1 MiB"),
        ("big.wasm", "test big.wasm --cases c.jsonl", "256 MiB"),
        ("big.csv", "test a.c --cases big.csv", "256 MiB"),
        ("known.ptx", "run known.toml", "512 MiB"),
    ] {
        // The file is sparse, so it takes no room on the disk.
        File::create(folder.path(name)).unwrap().set_len(1 << 36).unwrap();
        folder.warpguard(&words(command)).assert_exit(2, &[name, limit]);
    }
}

#[test]
fn deep_nesting_and_large_shorthands_are_refused() {
    let folder = TestFolder::new("cpu");
    let (deep, head) = ("[".repeat(100_000), ".version 8.0\n.target sm_90\n.entry k {\n");
    folder.write("a.c", "int main(void) { return 0; }");
    let targets = "t: .branchtargets L<16000000>;\n".repeat(1000);
    for (name, text, command, problem) in [
        ("a.toml", format!("ptx = {deep}{}", "]".repeat(100_000)), "run a.toml", "recurs"),
        ("a.jsonl", format!("{{\"id\": {deep}"), "test a.c --cases a.jsonl", "recursion limit"),
        ("a.ptx", format!("{head}ld {deep}"), "ptx a.ptx", "200 deep"),
        ("a.ptx", format!("{head}{targets}}}"), "ptx a.ptx", "64 MiB"),
    ] {
        folder.write(name, text);
        folder.warpguard(&words(command)).assert_exit(2, &[name, problem]);
    }
}

#[test]
fn a_long_chain_of_calls_does_not_overflow_our_stack() {
    let folder = TestFolder::new("cpu");
    let link = |at: usize| format!(".func f{at}() {{ call f{}; ret; }}\n", at + 1);
    let chain: String = (0..5000).rev().map(link).collect();
    let head = ".version 8.0\n.target sm_90\n.address_size 64\n.func f5000() { ret; }\n";
    folder.write("a.ptx", format!("{head}{chain}.entry k() {{ call f0; ret; }}"));
    let program = folder.command(&["ptx"]).get_program().to_owned();
    let mut small = Command::new("sh");
    small.args(["-c", r#"ulimit -s 512; exec "$0" ptx a.ptx --pass guard"#]).arg(program);
    assert!(
        CommandOutput::of(small.current_dir(folder.path(""))).success().stdout.contains("f5000")
    );
}
