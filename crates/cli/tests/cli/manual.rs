//! The commands in the manual and in each `--help` work as they are written, and the links lead somewhere.

use crate::support::{
    Answer, Desk, QUICK_MPI, for_ampere, in_place_of, portable, side_by_side, text, words,
};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use warpguard_testkit::{cuda_libraries, nvcc, ptx, root};

/// What takes too long, or is one user's own, and what stands for it.
const STAND_INS: [(&str, &str); 7] = [
    ("-n 10000000", "-n 80"),
    ("-n 1000000", "-n 80"),
    ("viterbi 100000", "viterbi 20"),
    ("--cross-check 1000", "--cross-check 5"),
    ("-- ./classes", "-- ./classes 10"),
    ("5e1f03aa.r0.l3.b17.t5.gp-212.bit.9c41d07e", "$FAULT"),
    // Without a GPU, as its page says.
    ("./heat config.fti", "warpguard run -- ./heat config.fti 32"),
];

/// Verdicts that exit 1: a run that ends well leaves no checkpoint, and a plan's cost is measured.
const VERDICTS: [&str; 2] = ["there is no checkpoint", "The goal is not met"];

/// What a shell has to know for a machine without a GPU, on which the tests may run as root.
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

fn blocks(page: &Path, language: &str) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let blocks = text.split("```").filter_map(|own| own.strip_prefix(&format!("{language}\n")));
    blocks.map(str::to_owned).collect()
}

/// The files that the commands take a user to have, and the ID of a fault.
fn furnish() -> (Desk, String) {
    let (desk, program) = (Desk::new("cpu"), "tests/programs/manual.cu");
    let link = |from: PathBuf, names: &str| {
        words(names).iter().for_each(|name| symlink(&from, desk.path(name)).unwrap())
    };
    link(portable(program).into(), "classify");
    desk.copy_in(Path::new(&portable(program)), "app");
    link(root().join(program), "scale.cu");
    link(root().join("examples"), "examples");
    link(for_ampere("examples/gemm.cu").into(), "gemm");
    link(for_ampere("examples/digits/digits.cu").into(), "digits");
    desk.copy_in(&root().join(program), "app.cu");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/local"), "Local");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/global"), "Global");
    desk.copy_in(&root().join("tests/samples/v1/checkpoints/fti/saved/meta"), "Meta");
    desk.copy_in(&root().join("crates/cli/benches/checkpoints.c"), "app.c");
    fs::create_dir(desk.path("saved")).unwrap();
    desk.write("hopper_gemm", "#!/bin/sh\nexec ./gemm f16\n");
    fs::set_permissions(
        desk.path("hopper_gemm"),
        desk.path("app").metadata().unwrap().permissions(),
    )
    .unwrap();

    words("scale.ptx kernel.ptx").iter().for_each(|name| desk.write(name, ptx(program, &[])));
    desk.write("workload.toml", &blocks(&root().join("docs/workloads.md"), "toml")[0]);
    let header = format!("{:117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (4096,)}");
    desk.write("x.npy", [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), &[63; 4 * 4096]].concat());

    words("add.c filter.c decoder.c").iter().for_each(|name| desk.write(name, ADD));
    desk.write("util.c", "int unused;\n");
    desk.write("cases.jsonl", &blocks(&root().join("docs/test-cases.md"), "json")[0]);
    desk.write("add.config", "input: int a 1\ninput: int b 2\nresult: int sum function: add RET\n");
    desk.write("tests.txt", "1 3 4\n");
    desk.write("frames.bin", [0; 688]);

    let entry = |name| format!("[[kernel]]\nname = '{name}'\nprotect = 'dmr'\nscheme = 'serial'\n");
    desk.write("plan.toml", ["scale", "dense"].map(entry).concat());
    desk.ask(&words("record --out app.wgr -- ./app")).success();
    let campaign = desk.inject("-n 20", &["--", "./app"]);
    words("results old new").iter().for_each(|name| desk.copy_in(&campaign.folder, name));
    let fault = campaign.rows.iter().find(|own| own.outcome == "masked").unwrap().id.clone();
    (desk, fault)
}

/// A command that builds or installs is not run, but what it names must exist.
fn names_what_exists(line: &str) -> bool {
    let words = words(line.split('#').next().unwrap());
    let after = |flag| words.iter().position(|own| *own == flag).map(|at| words[at + 1]);
    let package = after("-p").unwrap_or("warpguard").strip_prefix("warpguard-").unwrap_or("cli");
    let crates = root().join("crates");
    let groups = crates.read_dir().unwrap().map(|group| group.unwrap().path());
    let mut folders = groups.chain([crates]).map(|group| group.join(package));
    let package = folders.find(|folder| folder.join("Cargo.toml").exists()).expect(line);
    if let Some(name) = after("--bench") {
        let source = fs::read_to_string(package.join(format!("benches/{name}.rs"))).expect(line);
        assert!(after("--").is_none_or(|part| source.contains(&format!("(\"{part}\","))), "{line}");
    }
    let paths = [after("--path"), words.iter().copied().find(|own| own.starts_with("scripts/"))];
    assert!(paths.iter().flatten().all(|own| root().join(own).exists()), "{line}");
    words.iter().any(|own| {
        ["cargo", "apt-get", "tar", "sqlite3"].contains(own) || own.starts_with("scripts/")
    })
}

/// Each list of commands gets a folder of its own.
fn run_all(lists: Vec<Vec<String>>) {
    let (furnished, fault) = furnish();
    side_by_side(lists.into_iter(), |lines| {
        let desk = Desk::new("cpu");
        desk.copy_in(&furnished.path(""), "");
        let own = desk.command(&["ptx"]);
        let folder = Path::new(own.get_program()).parent().unwrap().display();
        for mut line in lines.into_iter().filter(|own| !names_what_exists(own)) {
            STAND_INS.iter().for_each(|(from, to)| line = line.replace(from, to));
            let mut shell = in_place_of(&own, "bash");
            shell.args(["-c", &format!("{PRELUDE}{line}")]);
            shell.env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
            shell.env("NVCC", nvcc()).env("CUDART", cuda_libraries()).env("FAULT", &fault);
            shell.env("HOME", desk.path("")).env("CUDA_VISIBLE_DEVICES", "");
            shell.envs(QUICK_MPI).env("OMPI_MCA_orte_tmpdir_base", desk.path(".."));
            let Answer { code, stdout, stderr } = Answer::of(&mut shell);
            let said = stdout + &stderr;
            assert_eq!(
                code,
                i32::from(code == 1 && VERDICTS.iter().any(|own| said.contains(own))),
                "{line}\n{said}"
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
    let (desk, mut pending, mut examples) = (Desk::new("cpu"), vec![Vec::new()], Vec::new());
    while let Some(command) = pending.pop() {
        let program = desk.command(&["ptx"]).get_program().to_owned();
        let help = Answer::of(Command::new(program).args(&command).arg("--help")).success().stdout;
        let section = |head: &str| {
            let lines = help.lines().skip_while(|own| !own.starts_with(head)).skip(1);
            Vec::from_iter(lines.take_while(|own| !own.is_empty()))
        };
        let names = section("Commands:").into_iter().filter(|own| !own.starts_with("   "));
        let names = names.map(|own| words(own)[0]).filter(|own| *own != "help");
        pending.extend(names.map(|own| [&command[..], &[own.to_owned()]].concat()));
        let own = section("Example");
        let start = format!("warpguard {}", command.join(" "));
        assert!(own.iter().any(|line| line.contains(&start)), "{start} has no example");
        // The demo has a test of its own.
        examples.push(
            own.into_iter().filter(|own| !own.contains(" demo")).map(str::to_owned).collect(),
        );
    }
    assert!(examples.len() > 15);
    run_all(examples);
}

#[test]
fn links_lead_to_a_file_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let kept = |own: &char| own.is_alphanumeric() || " -_".contains(*own);
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        title.chars().filter(kept).collect::<String>().replace(' ', "-")
    };
    for page in pages() {
        let whole = fs::read_to_string(&page).unwrap();
        let links = whole.split("](").skip(1).filter_map(|own| own.split(')').next());
        for link in links.filter(|own| !own.starts_with("http")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = fs::read(file).map(|own| String::from_utf8_lossy(&own).into_owned());
            let has =
                |own: &str| own.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            assert!(
                target.is_ok_and(|own| wanted.is_empty() || has(&own)),
                "{}: {link}",
                text(page)
            );
        }
    }
}
