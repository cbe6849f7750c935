//! The shapes of error that faults in instructions leave in the output of matrix products and
//! convolutions, and how closely faults of the group `output` agree with them. `--shape mixed` has its
//! frequencies from here.
//!
//! With the argument `gp`, it runs only the campaigns in instructions.
//!
//! This program is also its own `--metric`, which logs a line for each trial that changed the output.

mod support;

use serde_json::Value;
use std::collections::BTreeSet;
use std::io::{BufRead, Read, Write};
use std::path::Path;
use support::{print_machine, run_for_json, warpguard};
use warpguard_testkit::program;

const TRIALS: &str = "4000";
const SHAPES: [&str; 4] = ["element", "run", "warp", "tile"];
/// Errors are counted above these multiples of a typical element.
const THRESHOLDS: [f64; 3] = [1e-4, 1e-2, 1.0];

fn floats(count: &Value) -> Vec<f32> {
    let mut bytes = vec![[0; 4]; count.as_u64().expect("a size") as usize / 4];
    std::io::stdin().read_exact(bytes.as_flattened_mut()).expect("the data");
    bytes.into_iter().map(f32::from_le_bytes).collect()
}

/// Logs the index of each trial's shape, and its largest error.
fn serve_as_metric(log: &str) {
    let mut log = std::fs::File::create(log).expect("a file");
    let (mut right, mut row) = (Vec::new(), 0);
    while let Some(line) = { std::io::stdin().lock().lines().next() } {
        let message: Value = serde_json::from_str(&line.expect("text")).expect("JSON");
        if let Some(read) = message["reads"].get(0) {
            right = floats(&read["bytes"]);
            row = read["shape"][1].as_u64().map_or(right.len().isqrt(), |row| row as usize);
        } else {
            let found = floats(&message["changes"][0]["bytes"]);
            let wrong: Vec<usize> =
                (0..right.len()).filter(|&at| found[at].to_bits() != right[at].to_bits()).collect();
            let shape =
                match (wrong.len(), BTreeSet::from_iter(wrong.iter().map(|at| at / row)).len()) {
                    (1, _) => 0,
                    (..=16, 1) => 1,
                    (_, 1) => 2,
                    _ => 3,
                };
            let typical =
                (right.iter().map(|value| value * value).sum::<f32>() / right.len() as f32).sqrt();
            let errors =
                wrong.iter().map(|&at| ((found[at] - right[at]).abs() / typical).min(f32::MAX));
            writeln!(log, "{shape} {}", errors.fold(0.0, f32::max)).expect("room");
        }
        println!("right");
    }
}

/// Of the trials that changed the output, the percentage with each shape and above each threshold.
fn campaign(flags: &str, target: &Path, args: &str) -> ([f64; 4], [f64; 3]) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let (log, own) = (folder.path().join("log"), std::env::current_exe().expect("a path"));
    let metric = format!("'{}' metric '{}'", own.display(), log.display());
    let mut command = warpguard(&["inject", "--json", "-n", TRIALS, "--metric", &metric, "--out"]);
    command
        .arg(folder.path().join("out"))
        .args(flags.split(' '))
        .arg("--")
        .arg(target)
        .args(args.split(' '));
    run_for_json(&mut command, |_| false);
    let text = std::fs::read_to_string(log).expect("the metric has written it");
    let parse = |line: &str| {
        line.split_once(' ').and_then(|(shape, error)| shape.parse().ok().zip(error.parse().ok()))
    };
    let trials: Vec<(usize, f64)> = text.lines().filter_map(parse).collect();
    let percent = |has: &dyn Fn(&&(usize, f64)) -> bool| {
        100.0 * trials.iter().filter(has).count() as f64 / trials.len() as f64
    };
    (
        std::array::from_fn(|shape| percent(&|trial| trial.0 == shape)),
        THRESHOLDS.map(|least| percent(&|trial| trial.1 > least)),
    )
}

fn main() {
    if let [_, "metric", log] =
        std::env::args().collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..]
    {
        return serve_as_metric(log);
    }
    print_machine();
    let example =
        |name: &str| program(format!("examples/{name}.cu"), &["-cudart", "shared", "-arch=sm_80"]);
    let flags = "-cudart shared -std=c++17 -DNDEBUG -w --expt-relaxed-constexpr -I.toolchain/cutlass/include -ldl";
    let cutlass = program("crates/cli/benches/shapes.cu", &flags.split(' ').collect::<Vec<_>>());
    let programs = [
        ("matmul", example("matmul"), "64"),
        ("gemm", example("gemm"), "f16 128"),
        ("conv2d", example("conv2d"), "64"),
        ("CUTLASS", cutlass.clone(), "product"),
        ("CUTLASS", cutlass, "convolution"),
    ];
    println!(
        "percent of the changed outputs: with the shapes {SHAPES:?}, and with an error above {THRESHOLDS:?}"
    );
    let (mut mean, is_gp_alone) = ([0.0; 4], std::env::args().any(|arg| arg == "gp"));
    for (name, target, args) in &programs {
        let (shapes, errors) = campaign("--group gp", target, args);
        mean.iter_mut().zip(shapes).for_each(|(sum, share)| *sum += share / programs.len() as f64);
        println!("{name} {args}\n  gp       {shapes:5.1?} {errors:5.1?}");
        for shape in ["element", "mixed"].into_iter().filter(|_| !is_gp_alone) {
            let (shapes, errors) =
                campaign(&format!("--group output --shape {shape}"), target, args);
            println!("  {shape:8} {shapes:5.1?} {errors:5.1?}");
        }
    }
    println!("the mean of gp: {mean:.1?}");
}
