//! The commands in the manual and in each `--help` work as they are written, and the links lead somewhere.

use crate::support::{
    CommandOutput, FAST_MPI_ENV, TestFolder, ampere_program, command_like, in_parallel,
    path_string, portable_program, words,
};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpguard_testkit::{cuda_libraries, nvcc, ptx, root, sample};

/// Parts of the manual's commands that take too long or can't work here, and what replaces them.
const SUBSTITUTIONS: [(&str, &str); 10] = [
    ("inject --judge program", "inject -n 50 --judge program"),
    ("-n 1000 --group gp --model bit", "-n 50 --group gp --model bit"),
    ("-n 1000 --out evidence", "-n 20 --out evidence"),
    ("-n 10000000", "-n 80"),
    ("-n 1000000", "-n 80"),
    ("viterbi 100000", "viterbi 20"),
    ("--cross-check 1000", "--cross-check 5"),
    ("-- ./classes", "-- ./classes 10"),
    ("5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e", "$FAULT"),
    // Without a GPU, as its page says.
    ("./heat config.fti", "warpguard run -- ./heat config.fti 32"),
];

/// Messages with which a command may exit 1. A run that succeeds leaves no checkpoint to verify, and
/// whether a plan meets its goal depends on measured times.
const VERDICTS: [&str; 2] = ["there is no checkpoint", "The goal is not met"];

/// Shell functions that adapt the commands to a machine without a GPU, where the tests may run as root.
const PRELUDE: &str = r#"
nvcc() { "$NVCC" -cudart shared -L"$CUDART" "$@"; }
mpirun() { command mpirun --allow-run-as-root --oversubscribe "$@"; }
"#;

const ADD: &str = r#"#include <stdio.h>
#include <stdlib.h>
int add(int a, int b) { return a + b; }
int main(int argc, char **argv) {
    printf("%d\n", argc < 3 ? 0 : add(atoi(argv[1]), atoi(argv[2])));
}
"#;

fn pages() -> Vec<PathBuf> {
    let in_folder =
        |folder| root().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = ["", "docs", "docs/guide"].into_iter().flat_map(in_folder);
    all.filter(|path| {
        path.extension().is_some_and(|end| end == "md") && !path.ends_with("CHANGELOG.md")
    })
    .collect()
}

/// The page's fenced code blocks in this language.
fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let blocks = text.split("```").filter_map(|block| block.strip_prefix(&format!("{language}\n")));
    blocks.map(str::to_owned).collect()
}

/// Makes a folder with the files that the manual's commands expect. Also returns the ID of a fault
/// of `./app`.
fn example_folder() -> (TestFolder, String) {
    let (folder, program) = (TestFolder::new("cpu"), "tests/programs/manual.cu");
    let link = |from: PathBuf, names: &str| {
        words(names).iter().for_each(|name| symlink(&from, folder.path(name)).unwrap())
    };
    link(portable_program(program).into(), "classify");
    folder.copy_in(Path::new(&portable_program(program)), "app");
    link(root().join(program), "scale.cu");
    link(crate::networks::network("").into(), "network");
    link(root().join("examples"), "examples");
    link(ampere_program("examples/gemm.cu").into(), "gemm");
    link(ampere_program("examples/digits/digits.cu").into(), "digits");
    folder.copy_in(&root().join(program), "app.cu");
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/local"), "Local");
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/global"), "Global");
    folder.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/meta"), "Meta");
    folder.copy_in(&root().join("crates/cli/benches/checkpoints.c"), "app.c");
    fs::create_dir(folder.path("saved")).unwrap();
    folder.write("hopper_gemm", "#!/bin/sh\nexec ./gemm f16\n");
    fs::set_permissions(
        folder.path("hopper_gemm"),
        folder.path("app").metadata().unwrap().permissions(),
    )
    .unwrap();

    words("scale.ptx kernel.ptx").iter().for_each(|name| folder.write(name, ptx(program, &[])));
    folder.write("workload.toml", &blocks(&root().join("docs/workloads.md"), "toml")[0]);
    let header = format!("{:117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (4096,)}");
    folder.write("x.npy", [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), &[63; 4 * 4096]].concat());

    words("add.c filter.c decoder.c").iter().for_each(|name| folder.write(name, ADD));
    folder.write("util.c", "int unused;\n");
    folder.write("cases.jsonl", &blocks(&root().join("docs/test-cases.md"), "json")[0]);
    folder
        .write("add.config", "input: int a 1\ninput: int b 2\nresult: int sum function: add RET\n");
    folder.write("tests.txt", "1 3 4\n");
    folder.write("frames.bin", [0; 688]);
    folder.write("rates.toml", &blocks(&root().join("docs/assessment.md"), "toml")[0]);

    let entry = |name| format!("[[kernel]]\nname = '{name}'\nprotect = 'dmr'\nscheme = 'serial'\n");
    folder.write("plan.toml", ["scale", "dense"].map(entry).concat());
    folder.warpguard(&words("record --out app.wgr -- ./app")).success();
    let campaign = folder.inject("-n 20", &["--", "./app"]);
    words("results old new").iter().for_each(|name| folder.copy_in(&campaign.folder, name));
    let fault = campaign.rows.iter().find(|row| row.outcome == "masked").unwrap().id.clone();
    (folder, fault)
}

/// Checks that the packages, benchmarks and scripts that `line` names exist. Returns whether it is a
/// command that the tests don't run, such as one that builds or installs.
fn check_build_command(line: &str) -> bool {
    let words = words(line.split('#').next().unwrap());
    let after = |flag| words.iter().position(|word| *word == flag).map(|at| words[at + 1]);
    let package = after("-p").unwrap_or("warpguard").strip_prefix("warpguard-").unwrap_or("cli");
    let crates = root().join("crates");
    let groups = crates.read_dir().unwrap().map(|group| group.unwrap().path());
    let mut folders = groups.chain([crates]).map(|group| group.join(package));
    let package = folders.find(|folder| folder.join("Cargo.toml").exists()).expect(line);
    if let Some(name) = after("--bench") {
        let source = fs::read_to_string(package.join(format!("benches/{name}.rs"))).expect(line);
        assert!(after("--").is_none_or(|part| source.contains(&format!("(\"{part}\","))), "{line}");
    }
    let paths = [after("--path"), words.iter().copied().find(|word| word.starts_with("scripts/"))];
    assert!(paths.iter().flatten().all(|path| root().join(path).exists()), "{line}");
    words.iter().any(|word| {
        ["cargo", "apt-get", "tar", "sqlite3"].contains(word) || word.starts_with("scripts/")
    })
}

/// Runs each list of commands in a fresh copy of the example folder.
fn run_all(lists: Vec<Vec<String>>) {
    let (template, fault) = example_folder();
    let lists = lists.into_iter().filter(|lines| !lines.is_empty());
    in_parallel(sample(7, lists), |lines| {
        let folder = TestFolder::new("cpu");
        folder.copy_in(&template.path(""), "");
        let warpguard = folder.command(&["ptx"]);
        let bin_folder = Path::new(warpguard.get_program()).parent().unwrap().display();
        for mut line in lines.into_iter().filter(|line| !check_build_command(line)) {
            SUBSTITUTIONS.iter().for_each(|(from, to)| line = line.replace(from, to));
            let mut shell = command_like(&warpguard, "bash");
            shell.args(["-c", &format!("{PRELUDE}{line}")]);
            shell.env("PATH", format!("{bin_folder}:{}", std::env::var("PATH").unwrap()));
            shell.env("NVCC", nvcc()).env("CUDART", cuda_libraries()).env("FAULT", &fault);
            shell.env("HOME", folder.path("")).env("CUDA_VISIBLE_DEVICES", "");
            shell.envs(FAST_MPI_ENV).env("OMPI_MCA_orte_tmpdir_base", folder.path(".."));
            let CommandOutput { code, stdout, stderr } = CommandOutput::of(&mut shell);
            let printed = stdout + &stderr;
            assert_eq!(
                code,
                i32::from(code == 1 && VERDICTS.iter().any(|verdict| printed.contains(verdict))),
                "{line}\n{printed}"
            );
        }
    });
}

#[test]
fn the_commands_of_each_page_work() {
    let lines = |page: PathBuf| {
        blocks(&page, "sh").concat().replace("\\\n", "").lines().map(str::to_owned).collect()
    };
    run_all(pages().into_iter().map(lines).collect());
}

#[test]
fn each_help_has_an_example_that_works() {
    let (folder, mut pending, mut examples) =
        (TestFolder::new("cpu"), vec![Vec::new()], Vec::new());
    while let Some(command) = pending.pop() {
        let program = folder.command(&["ptx"]).get_program().to_owned();
        let help =
            CommandOutput::of(Command::new(program).args(&command).arg("--help")).success().stdout;
        let section = |head: &str| {
            let lines = help.lines().skip_while(|line| !line.starts_with(head)).skip(1);
            Vec::from_iter(lines.take_while(|line| !line.is_empty()))
        };
        let names = section("Commands:").into_iter().filter(|line| !line.starts_with("   "));
        let names = names.map(|line| words(line)[0]).filter(|name| *name != "help");
        pending.extend(names.map(|name| [&command[..], &[name.to_owned()]].concat()));
        let example = section("Example");
        let start = format!("warpguard {}", command.join(" "));
        assert!(example.iter().any(|line| line.contains(&start)), "{start} has no example");
        // The demo has a test of its own.
        examples.push(
            example.into_iter().filter(|line| !line.contains(" demo")).map(str::to_owned).collect(),
        );
    }
    assert!(examples.len() > 15);
    run_all(examples);
}

#[test]
fn links_lead_to_a_file_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        title.chars().filter(kept).collect::<String>().replace(' ', "-")
    };
    for page in pages() {
        let whole = fs::read_to_string(&page).unwrap();
        let links = whole.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = fs::read(file).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            let has_heading = |contents: &str| {
                contents.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(
                target.is_ok_and(|contents| wanted.is_empty() || has_heading(&contents)),
                "{}: {link}",
                path_string(page)
            );
        }
    }
}
