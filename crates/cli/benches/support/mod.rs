//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

use serde_json::Value;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

pub fn warpguard(args: &[&str]) -> Command {
    let mut command = Command::new(
        std::env::var_os("WARPGUARD_BIN").unwrap_or(env!("CARGO_BIN_EXE_warpguard").into()),
    );
    command.args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `command` to its end, and returns the JSON that it prints. While it runs, `meanwhile` is
/// called with its process ID again and again, until that returns `false`.
pub fn run_for_json(command: &mut Command, mut meanwhile: impl FnMut(u32) -> bool) -> Value {
    let mut child = command.spawn().expect("warpguard starts");
    while child.try_wait().expect("the child is ours").is_none() && meanwhile(child.id()) {}
    let output = child.wait_with_output().expect("the child is ours");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).expect("a summary")
}

/// The most memory that a running process has had, in KiB.
pub fn peak_memory(process: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// The GPU memory that all processes use, in MiB.
fn gpu_memory_in_use() -> u64 {
    let query = Command::new("nvidia-smi")
        .args(["--query-gpu=memory.used", "--format=csv,noheader,nounits"])
        .output();
    let text = String::from_utf8(query.expect("nvidia-smi starts").stdout).expect("text");
    text.lines().filter_map(|line| line.trim().parse::<u64>().ok()).sum()
}

/// The peak of GPU memory in MiB that `work` adds. `work` is given a function that takes one
/// sample, and must call it repeatedly.
pub fn gpu_memory_taken(work: impl FnOnce(&mut dyn FnMut() -> bool)) -> u64 {
    let idle = gpu_memory_in_use();
    let mut most = idle;
    work(&mut || {
        most = most.max(gpu_memory_in_use());
        std::thread::sleep(Duration::from_millis(20));
        true
    });
    most - idle
}

/// Prints what the benchmark runs on, and says whether that is a GPU.
pub fn print_machine() -> bool {
    let machine = run_for_json(&mut warpguard(&["doctor", "--json"]), |_| false);
    let gpu = machine["device"] == "cuda";
    println!(
        "on {}",
        if gpu { machine["gpus"][0].to_string() } else { format!("{} cores", machine["cores"]) }
    );
    gpu
}

/// The numbers that `timer` prints under `warpguard run`. With no flags, warpguard has no part in it.
pub fn printed_times(flags: &str, timer: &Path, args: &[&str]) -> Vec<f64> {
    let mut command = Command::new(timer);
    if !flags.is_empty() {
        command = warpguard(&["run"]);
        command.args(flags.split(' ')).arg("--").arg(timer);
    }
    let output = command.args(args).output().expect("the program starts");
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).expect("text");
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Runs the parts that the arguments name, or all. Each says whether it met its targets.
pub fn run_parts(parts: &[(&str, &dyn Fn() -> bool)]) -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted =
        parts.iter().filter(|(name, _)| args.is_empty() || args.iter().any(|arg| arg == name));
    let missed: Vec<&str> = wanted.filter(|(_, run)| !run()).map(|(name, _)| *name).collect();
    if missed.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("a target is missed in: {}", missed.join(", "));
    ExitCode::FAILURE
}
