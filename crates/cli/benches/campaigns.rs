//! The speed of campaigns on each path, and their memory. It fails if a target is missed.
//!
//! The arguments `speed`, `scale` and `memory` choose parts. It uses a GPU if there is one.
//!
//! On `matmul 1024`, the host is the bottleneck: it prepares and compares 1 KiB for each trial, on
//! one core. A program with many launches is slow for two other reasons. A trial that falls back to
//! launch replay runs all launches after its own, and many launches get too few trials for block
//! replay.

mod support;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use support::{gpu_memory_taken, peak_memory, print_machine, run_for_json, run_parts, warpguard};
use warpguard_testkit::program;

/// On a GPU: the least trials a second of launch replay.
const MIN_LAUNCH_REPLAY_RATE: f64 = 300.0;
/// On a GPU: the least speed-up of launch replay over a process for each trial.
const MIN_SPEEDUP_OVER_PROCESSES: f64 = 100.0;
/// On the CPU device: the least speed-up of block replay over launch replay, for the matrix
/// product.
const MIN_SPEEDUP_OVER_LAUNCHES: f64 = 30.0;
const MILLION: u64 = 1_000_000;

struct Example {
    program: PathBuf,
    size: &'static str,
}

struct Measurement {
    summary: Value,
    /// The time of the whole command.
    seconds: f64,
    /// The peak memory of the warpguard process, in KiB.
    memory: u64,
}

impl Example {
    fn new(source: &str, size: &'static str, gpu: bool) -> Example {
        let runtime = if gpu { "static" } else { "shared" };
        Example { program: program(source, &["-O2", "-cudart", runtime]), size }
    }

    fn run(&self, folder: &Path, flags: &[&str], meanwhile: impl FnMut(u32) -> bool) -> Value {
        let mut command = warpguard(flags);
        command.current_dir(folder).args(["--json", "--"]).arg(&self.program).arg(self.size);
        run_for_json(&mut command, meanwhile)
    }

    fn inject(
        &self,
        trials: u64,
        isolate: &str,
        mut meanwhile: impl FnMut() -> bool,
    ) -> Measurement {
        let (folder, started) = (tempfile::tempdir().expect("a temporary folder"), Instant::now());
        let (flags, mut memory) = (["inject", "-n", &trials.to_string(), "--isolate", isolate], 0);
        let summary = self.run(folder.path(), &flags, |child| {
            memory = peak_memory(child).unwrap_or(memory);
            if !meanwhile() {
                std::thread::sleep(Duration::from_millis(10));
            }
            true
        });
        Measurement { summary, seconds: started.elapsed().as_secs_f64(), memory }
    }

    /// The blocks a second of a run without faults. That bounds the trials a second, since a trial
    /// runs at least one block.
    fn ceiling(&self, blocks: f64) -> f64 {
        let profile = self.run(&std::env::temp_dir(), &["profile"], |_| false);
        1e9 * blocks / profile["device_ns"].as_f64().expect("a time")
    }
}

impl Measurement {
    fn number(&self, key: &str) -> f64 {
        self.summary[key].as_f64().expect("a number")
    }
}

fn speed(gpu: bool) -> bool {
    let (side, blocks, trials) =
        if gpu { ("1024", 4096.0, [MILLION, 5000, 10]) } else { ("256", 256.0, [20_000, 400, 20]) };
    let mut met = true;
    for (source, size, blocks, target) in [
        ("examples/matmul.cu", side, blocks, 100_000.0),
        ("examples/cifar10/cifar10.cu", "1", 24.0, 20_000.0),
    ] {
        let example = Example::new(source, size, gpu);
        let paths = [0, 1, 2]
            .map(|at| example.inject(trials[at], ["auto", "launch", "process"][at], || false));
        let [block, launch, process] =
            paths.each_ref().map(|path| path.number("trials_per_second"));
        let whole = trials[0] as f64 / paths[0].seconds;
        println!(
            "{source} {size}, in trials a second: {block:.0} by blocks ({whole:.0} over the whole command, with {:.2}% \
             falling back), {launch:.0} by launches, {process:.2} in processes: {:.1} and {:.0} times as many. \
             The ceiling is {:.0} plain blocks a second",
            100.0 * paths[0].number("launch_trials") / trials[0] as f64,
            block / launch,
            block / process,
            example.ceiling(blocks)
        );
        met &= match gpu {
            true => {
                whole >= target
                    && launch >= MIN_LAUNCH_REPLAY_RATE
                    && launch >= MIN_SPEEDUP_OVER_PROCESSES * process
            }
            false => size != side || block >= MIN_SPEEDUP_OVER_LAUNCHES * launch,
        };
    }
    met
}

/// Checks that time grows linearly with the trials, and memory not at all. The kernel is so small
/// that the host's share shows.
fn scale(gpu: bool) -> bool {
    let example = Example::new("examples/relu.cu", "64", gpu);
    let [few, many] = [MILLION, 10 * MILLION].map(|trials| {
        let measurement = example.inject(trials, "auto", || false);
        println!(
            "{trials} trials take {:.1} s and {} MiB",
            measurement.seconds,
            measurement.memory >> 10
        );
        measurement
    });
    let (time, memory) = (many.seconds / few.seconds, many.memory as f64 / few.memory as f64);
    println!(
        "that is {time:.1} times the time (at most 11) and {memory:.2} times the memory (1.1)"
    );
    time <= 11.0 && memory <= 1.1
}

fn memory(gpu: bool) -> bool {
    if !gpu {
        println!("the memory of a GPU is not measured, since there is none");
        return true;
    }
    // It has an input and an output of this many floats.
    let (example, program_mib) = (Example::new("examples/relu.cu", "134217728", gpu), 1024);
    let used = gpu_memory_taken(|watch| _ = example.inject(200, "auto", watch));
    println!(
        "relu with {program_mib} MiB: the campaign takes {used} MiB of GPU memory (at most {})",
        4 * program_mib + 1024
    );
    used <= 4 * program_mib + 1024
}

fn main() -> ExitCode {
    let gpu = print_machine();
    run_parts(&[("speed", &|| speed(gpu)), ("scale", &|| scale(gpu)), ("memory", &|| memory(gpu))])
}
