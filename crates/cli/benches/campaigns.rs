//! The speed of campaigns on each path, and their memory. It fails if a target is missed.
//!
//! The arguments `speed`, `scale` and `memory` choose parts. It uses a GPU if there is one.

mod support;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use support::{answer, gpu_memory_taken, introduce_the_machine, peak_memory, run_parts, warpguard};
use warpguard_testkit::program;

/// On a GPU: launch replay in trials a second, and over a process for each trial.
const BY_LAUNCHES: f64 = 300.0;
const OVER_PROCESSES: f64 = 100.0;
/// On the CPU device: block replay of the matrix product over launch replay.
const OVER_LAUNCHES: f64 = 30.0;
const MILLION: u64 = 1_000_000;

struct Subject {
    program: PathBuf,
    size: &'static str,
}

struct Measured {
    summary: Value,
    /// Of the whole command.
    seconds: f64,
    /// The command's own peak, in KiB.
    memory: u64,
}

impl Subject {
    fn new(source: &str, size: &'static str, gpu: bool) -> Subject {
        let runtime = if gpu { "static" } else { "shared" };
        Subject { program: program(source, &["-O2", "-cudart", runtime]), size }
    }

    fn ask(&self, folder: &Path, flags: &[&str], meanwhile: impl FnMut(u32) -> bool) -> Value {
        let mut command = warpguard(flags);
        command.current_dir(folder).args(["--json", "--"]).arg(&self.program).arg(self.size);
        answer(&mut command, meanwhile)
    }

    fn inject(&self, trials: u64, isolate: &str, mut meanwhile: impl FnMut() -> bool) -> Measured {
        let (folder, started) = (tempfile::tempdir().expect("a temporary folder"), Instant::now());
        let (flags, mut memory) = (["inject", "-n", &trials.to_string(), "--isolate", isolate], 0);
        let summary = self.ask(folder.path(), &flags, |child| {
            memory = peak_memory(child).unwrap_or(memory);
            if !meanwhile() {
                std::thread::sleep(Duration::from_millis(10));
            }
            true
        });
        Measured { summary, seconds: started.elapsed().as_secs_f64(), memory }
    }

    /// Plain blocks a second. A trial runs at least one.
    fn ceiling(&self, blocks: f64) -> f64 {
        let profile = self.ask(&std::env::temp_dir(), &["profile"], |_| false);
        1e9 * blocks / profile["device_ns"].as_f64().expect("a time")
    }
}

impl Measured {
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
        let subject = Subject::new(source, size, gpu);
        let paths = [0, 1, 2]
            .map(|at| subject.inject(trials[at], ["auto", "launch", "process"][at], || false));
        let [block, launch, process] = paths.each_ref().map(|own| own.number("trials_per_second"));
        let whole = trials[0] as f64 / paths[0].seconds;
        println!(
            "{source} {size}, in trials a second: {block:.0} by blocks ({whole:.0} over the whole command, with {:.2}% \
             falling back), {launch:.0} by launches, {process:.2} in processes: {:.1} and {:.0} times as many. \
             The ceiling is {:.0} plain blocks a second",
            100.0 * paths[0].number("launch_trials") / trials[0] as f64,
            block / launch,
            block / process,
            subject.ceiling(blocks)
        );
        met &= match gpu {
            true => whole >= target && launch >= BY_LAUNCHES && launch >= OVER_PROCESSES * process,
            false => size != side || block >= OVER_LAUNCHES * launch,
        };
    }
    met
}

/// The kernel is so small that the host's share shows.
fn scale(gpu: bool) -> bool {
    let subject = Subject::new("examples/relu.cu", "64", gpu);
    let [few, many] = [MILLION, 10 * MILLION].map(|trials| {
        let own = subject.inject(trials, "auto", || false);
        println!("{trials} trials take {:.1} s and {} MiB", own.seconds, own.memory >> 10);
        own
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
    let (subject, own) = (Subject::new("examples/relu.cu", "134217728", gpu), 1024);
    let used = gpu_memory_taken(|watch| _ = subject.inject(200, "auto", watch));
    println!(
        "relu with {own} MiB: the campaign takes {used} MiB of GPU memory (at most {})",
        4 * own + 1024
    );
    used <= 4 * own + 1024
}

fn main() -> ExitCode {
    let gpu = introduce_the_machine();
    run_parts(&[("speed", &|| speed(gpu)), ("scale", &|| scale(gpu)), ("memory", &|| memory(gpu))])
}
