//! What protection and checkpoints cost for PyTorch's programs, against the same steps without
//! warpguard. It needs a GPU, and fails if a target is missed.
//!
//! The arguments `dmr`, `sample` and `checkpoint` choose its parts; all run by default.

mod support;

use std::process::{Command, ExitCode};
use support::{print_machine, run_parts, warpguard};
use warpguard_testkit::root;

/// The mean milliseconds of a step of each program. With no flags, warpguard has no part in it.
fn step_times(flags: &str, names: &[&str], steps: u32) -> Vec<f64> {
    let mut command = Command::new("python3");
    if !flags.is_empty() {
        command = warpguard(&["run"]);
        command.args(flags.split(' ')).args(["--", "python3"]);
    }
    command.arg(root().join("examples/frameworks/networks.py")).args(names);
    let output = command.arg(format!("--steps={steps}")).output().expect("Python starts");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{flags}: {errors}");
    let time = |line: &str| line.strip_suffix(" ms a step")?.rsplit(' ').next()?.parse().ok();
    errors.lines().filter_map(time).collect()
}

/// Prints each program's ratio beside its limit, and returns whether all are within theirs.
fn compare(flags: &str, limits: &[(&str, f64)], steps: u32) -> bool {
    let names: Vec<&str> = limits.iter().map(|(name, _)| *name).collect();
    let [plain, found] = ["", flags].map(|flags| step_times(flags, &names, steps));
    let ratios =
        limits.iter().zip(plain.iter().zip(found)).map(|((name, limit), (plain, found))| {
            println!(
                "{flags}: {name} takes {:.3} times {plain:.3} ms (at most {limit})",
                found / plain
            );
            found / plain <= *limit
        });
    ratios.filter(|is_met| *is_met).count() == limits.len()
}

/// The programs share a process. The small ones come first, since a vote covers all memory.
fn dmr() -> bool {
    let limits = [("resnet-1", 2.5), ("graph", 1.8), ("transformer", 2.5), ("resnet-64", 2.2)];
    compare("--protect dmr", &limits, 100)
}

fn sample() -> bool {
    compare("--protect dmr --sample 1%", &[("resnet-64", 1.02)], 1000)
}

fn checkpoint() -> bool {
    let folder = tempfile::tempdir().expect("a temporary folder");
    compare(&format!("--checkpoint={}", folder.path().display()), &[("training", 1.1)], 400)
}

fn main() -> ExitCode {
    if !print_machine() {
        println!("skipped: it needs a GPU");
        return ExitCode::SUCCESS;
    }
    run_parts(&[("dmr", &dmr), ("sample", &sample), ("checkpoint", &checkpoint)])
}
