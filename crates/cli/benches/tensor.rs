//! Faults in tensor cores, and what `range` removes and costs. It fails if a target is missed.
//!
//! The arguments `bits`, `classifier` and `cost` choose parts. It uses a GPU if there is one.
//!
//! The top exponent bit is the worst to flip, because that makes a product below 2 huge, and a zero
//! into 2. A 16-bit output rounds small errors away, and data with more zeros hides more faults.
//! Clamping removes few corruptions, because a sum at the bound is still large enough to change a
//! class.

mod support;

use serde_json::Value;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use support::{print_machine, printed_times, run_for_json, run_parts, warpguard};
use warpguard_testkit::{program, root};

/// Each format, with the bits of its mantissa and of its exponent.
const FORMATS: [(&str, u32, u32); 3] = [("f16", 10, 5), ("bf16", 7, 8), ("tf32", 10, 8)];
const MIN_REMOVED: f64 = 0.9;
const MAX_COST: f64 = 1.05;

fn build(source: &str, gpu: bool) -> PathBuf {
    program(source, &["-O2", "-arch=sm_80", "-cudart", if gpu { "static" } else { "shared" }])
}

fn run(flags: &str, program: &Path, args: &[&str]) -> Value {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut command = warpguard(&flags.split_whitespace().collect::<Vec<_>>());
    command.current_dir(&folder).args(["--json", "--"]).arg(program).args(args);
    run_for_json(&mut command, |_| false)
}

fn corruptions(flags: &str, program: &Path, args: &[&str]) -> u64 {
    let summary = run(&format!("inject --group mma {flags}"), program, args);
    summary["outcomes"]["sdc"].as_u64().expect("a count")
}

fn bits(gpu: bool) -> bool {
    let gemm = build("examples/gemm.cu", gpu);
    println!("| Format | Sign | Exponent, from the top | Mantissa, from the top |");
    for (format, mantissa, exponent) in FORMATS {
        let rates = |bits: Range<u32>| {
            let rate =
                |bit| corruptions(&format!("-n 1000 --rtol 0.05 --bit {bit}"), &gemm, &[format]);
            bits.rev().map(|bit| ((rate(bit) + 5) / 10).to_string()).collect::<Vec<_>>().join(", ")
        };
        let sign = mantissa + exponent;
        let cells = [sign..sign + 1, mantissa..sign, 0..mantissa].map(rates);
        println!("| {format} | {} |", cells.join(" | "));
    }
    true
}

fn classifier(gpu: bool) -> bool {
    let (digits, data) = (build("examples/digits/digits.cu", gpu), root().join("examples/digits"));
    println!("| Formats | Unprotected | By layer | Bound | `--bound` | `--clamp` |");
    let rows = ["f16", "bf16", "tf32", "tf32 bf16 f16"].map(|formats| {
        let args: Vec<&str> = data.to_str().into_iter().chain(formats.split(' ')).collect();
        let count = |flags: &str| corruptions(&format!("-n 20000 {flags}"), &digits, &args);
        let learned = run("run --protect range --kernel dense", &digits, &args);
        let bounds = learned["protection"].as_array().expect("rows").iter();
        let bound = bounds.filter_map(|row| row["bound"].as_f64()).fold(0.0, f64::max);
        let layers = [0, 1, 2].map(|layer| count(&format!("--launch {layer}")).to_string());
        let before = count("");
        let [again, clamped] =
            ["", "--clamp"].map(|flag| count(&format!("--protect range --bound {bound} {flag}")));
        let removed = |after: u64| 1.0 - after as f64 / before as f64;
        println!(
            "| {formats} | {before} | {} | {bound:.1} | {again} ({:.1}% removed) | {clamped} ({:.1}%) |",
            layers.join(", "),
            100.0 * removed(again),
            100.0 * removed(clamped)
        );
        removed(again) >= MIN_REMOVED
    });
    rows.iter().all(|met| *met)
}

fn cost(gpu: bool) -> bool {
    if !gpu {
        println!("the cost of range is not measured, since there is no GPU");
        return true;
    }
    let timer = build("crates/cli/benches/tensor.cu", gpu);
    let [plain, checked] =
        ["", "--protect range"].map(|flags| printed_times(flags, &timer, &["4096"]));
    let ratios: Vec<f64> = checked.iter().zip(&plain).map(|(time, plain)| time / plain).collect();
    println!(
        "f16, bf16 and tf32 take {ratios:.3?} times {plain:.6?} s with range (at most {MAX_COST})"
    );
    ratios.iter().all(|ratio| *ratio <= MAX_COST)
}

fn main() -> ExitCode {
    let gpu = print_machine();
    run_parts(&[
        ("bits", &|| bits(gpu)),
        ("classifier", &|| classifier(gpu)),
        ("cost", &|| cost(gpu)),
    ])
}
