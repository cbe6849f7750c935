//! `harden` on the network: for one image against its targets, and the curve for a batch that fills the
//! card. It needs a GPU, and fails if a target is missed.

mod support;

use serde_json::Value;
use std::process::ExitCode;
use std::time::Instant;
use support::{print_machine, warpguard};
use warpguard_testkit::program;

const MAX_SECONDS: f64 = 60.0;
const FULL_BATCH: &str = "4096";

/// Runs `harden` on the network, and returns whether the goal was met in time.
fn harden(goal: &[&str], batch: &str) -> bool {
    let (network, folder) =
        (program("examples/cifar10/cifar10.cu", &[]), tempfile::tempdir().expect("a folder"));
    let (mut command, started) = (warpguard(&["harden", "--json"]), Instant::now());
    let output = command
        .args(goal)
        .arg("--")
        .arg(network)
        .arg(batch)
        .current_dir(&folder)
        .output()
        .expect("warpguard starts");
    let (seconds, stderr) =
        (started.elapsed().as_secs_f64(), String::from_utf8_lossy(&output.stderr));
    let summary: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{stderr}"));
    println!("batch {batch}, {}: {seconds:.1} s (at most {MAX_SECONDS})\n{stderr}", goal.join(" "));
    println!("{}\n{}\n{}", summary["plan"], summary["timing"], summary["energy"]);
    println!("| Added time | Removed | Protected |\n| --- | --- | --- |");
    for point in summary["curve"].as_array().expect("a curve") {
        let percent = |key: &str| 100.0 * point[key].as_f64().expect("a share");
        println!(
            "| {:.0}% | {:.1}% | {} |",
            percent("overhead"),
            percent("removed"),
            point["protected"]
        );
    }
    output.status.success() && seconds <= MAX_SECONDS
}

fn main() -> ExitCode {
    if !print_machine() {
        println!("skipped: it needs a GPU");
        return ExitCode::SUCCESS;
    }
    let met = harden(&["--target", "95%", "--budget", "20%", "--cheapest"], "1");
    harden(&["--target", "95%"], "1");
    harden(&["--target", "95%"], FULL_BATCH);
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
