//! The speed of campaigns on each path, and their memory. It fails if a target is missed.
//!
//! The arguments `speed`, `long`, `launches`, `scale` and `memory` choose parts. It uses a GPU if there is one.

mod support;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use support::{gpu_memory_taken, peak_memory, print_machine, run_for_json, run_parts, warpguard};
use warpguard_testkit::{cuda_libraries, program};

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
    args: String,
}

struct Measurement {
    summary: Value,
    /// The time of the whole command.
    seconds: f64,
    /// The peak memory of the warpguard process, in KiB.
    memory: u64,
}

impl Example {
    fn new(source: &str, args: &str) -> Example {
        Example { program: program(source, &["-O2", "-cudart", "shared"]), args: args.into() }
    }

    fn run(&self, folder: &Path, flags: &[&str], meanwhile: impl FnMut(u32) -> bool) -> Value {
        let (mut command, known) =
            (warpguard(flags), std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
        command.env("LD_LIBRARY_PATH", format!("{}:{known}", cuda_libraries().display()));
        command
            .current_dir(folder)
            .args(["--json", "--"])
            .arg(&self.program)
            .args(self.args.split(' '));
        run_for_json(&mut command, meanwhile)
    }

    fn inject(&self, trials: u64, flags: &str, mut meanwhile: impl FnMut() -> bool) -> Measurement {
        let (folder, started) = (tempfile::tempdir().expect("a temporary folder"), Instant::now());
        let (command, mut memory) = (format!("inject -n {trials} {flags}"), 0);
        let summary =
            self.run(folder.path(), &Vec::from_iter(command.split_whitespace()), |child| {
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
    let (side, blocks, trials) = if gpu {
        ("1024", 4096.0, [10 * MILLION, 5000, 10])
    } else {
        ("256", 256.0, [20_000, 400, 20])
    };
    let mut met = true;
    for (source, size, blocks, target) in [
        ("examples/matmul.cu", side, blocks, 500_000.0),
        ("examples/cifar10/cifar10.cu", "1", 24.0, 20_000.0),
    ] {
        let example = Example::new(source, size);
        let paths = [0, 1, 2].map(|at| {
            example.inject(trials[at], ["", "--isolate launch", "--isolate process"][at], || false)
        });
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

/// A program of many launches, or one whose trials need its host code.
struct LongCase {
    source: &'static str,
    /// The arguments, the blocks of a whole run, and the trials: on a GPU, and on the CPU device.
    sizes: [(&'static str, u32, u64); 2],
    flags: &'static str,
    /// On a GPU, the least trials a second.
    target: f64,
}

const SPREADING: &str = "tests/programs/spreading.cu";
const LONG_CASES: [LongCase; 4] = [
    LongCase {
        source: SPREADING,
        sizes: [("stencil 128 400", 64 * 400, 200_000), ("stencil 128 40", 64 * 40, 1000)],
        flags: "",
        target: 20_000.0,
    },
    LongCase {
        source: SPREADING,
        sizes: [("stencil 2048 1500", 16_384 * 1500, 5000), ("stencil 512 30", 1024 * 30, 500)],
        flags: "",
        target: 500.0,
    },
    LongCase {
        source: SPREADING,
        sizes: [("stencil 128 30 3", 64 * 30, 5000), ("stencil 64 12 3", 16 * 12, 500)],
        flags: "--rtol 0.001",
        target: 300.0,
    },
    LongCase {
        source: "examples/cifar10/cifar10.cu",
        sizes: [("1", 24, 5000), ("1", 24, 500)],
        flags: "--judge program",
        target: 300.0,
    },
];

/// Times whole commands, beside the way in which their trials would run without views and answers.
fn long(gpu: bool) -> bool {
    let is_met = |&LongCase { source, sizes, flags, target }: &LongCase| {
        let (args, blocks, trials) = sizes[usize::from(!gpu)];
        let example = Example::new(source, args);
        let quick = example.inject(trials, flags, || false);
        let (other, few) = if flags.is_empty() { ("launch", 100) } else { ("process", 20) };
        let plain = example
            .inject(few, &format!("{flags} --isolate {other}"), || false)
            .number("trials_per_second");
        let (rate, blocks_each) =
            (trials as f64 / quick.seconds, 1.0 + quick.number("blocks_in_views") / trials as f64);
        println!(
            "{source} {args} {flags}: {rate:.0} trials a second over the whole command (on a GPU at least {target}), {:.1} times \
             those of --isolate {other}. A trial runs at least {blocks_each:.0} blocks, which limits the rate to {:.0}. {} trials had answers",
            rate / plain,
            example.ceiling(blocks.into()) / blocks_each,
            quick.number("answered_trials")
        );
        !gpu || rate >= target
    };
    LONG_CASES.iter().map(is_met).filter(|met| !met).count() == 0
}

/// Checks that a trial's time grows no faster than the launches.
fn launches(gpu: bool) -> bool {
    let (side, count, trials) = if gpu { (128, 400, 20_000) } else { (32, 40, 2000) };
    let [few, many] = [count, 10 * count].map(|count| {
        Example::new(SPREADING, &format!("stencil {side} {count}"))
            .inject(trials, "", || false)
            .seconds
    });
    println!("ten times the launches take {:.1} times the time (at most 10)", many / few);
    many <= 10.0 * few
}

/// Checks that time grows linearly with the trials, and memory not at all. The kernel is so small
/// that the host's share shows.
fn scale() -> bool {
    let example = Example::new("examples/relu.cu", "64");
    let [few, many] = [MILLION, 10 * MILLION].map(|trials| {
        let measurement = example.inject(trials, "", || false);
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
    let (example, program_mib) = (Example::new("examples/relu.cu", "134217728"), 1024);
    let used = gpu_memory_taken(|watch| _ = example.inject(200, "", watch));
    println!(
        "relu with {program_mib} MiB: the campaign takes {used} MiB of GPU memory (at most {})",
        4 * program_mib + 1024
    );
    used <= 4 * program_mib + 1024
}

fn main() -> ExitCode {
    let gpu = print_machine();
    run_parts(&[
        ("speed", &|| speed(gpu)),
        ("long", &|| long(gpu)),
        ("launches", &|| launches(gpu)),
        ("scale", &scale),
        ("memory", &|| memory(gpu)),
    ])
}
