//! What protection costs on a GPU, against the program on its own. It fails if a target is missed.
//!
//! The arguments `targets`, `duplicate`, `checksum`, `memory` and `table` choose its parts; all run by default.

mod support;

use std::process::ExitCode;
use support::{gpu_memory_taken, print_machine, printed_times, run_for_json, run_parts, warpguard};
use warpguard_protect::Scheme;
use warpguard_testkit::program;

const SIDE: &str = "4096";
/// `matmul` is last, since a vote covers all memory that was ever allocated.
const EXAMPLES: [&str; 5] = ["conv2d", "relu", "wavelet", "maxpool", "matmul"];

/// The seconds for each kernel of `protection.cu`.
fn times(flags: &str, side: &str, kernels: &[&str]) -> Vec<f64> {
    let timer = program("crates/cli/benches/protection.cu", &["-O2"]);
    printed_times(flags, &timer, &[&[side], kernels].concat())
}

fn ratios(flags: &str, side: &str, kernels: &[&str], plain: &[f64]) -> Vec<f64> {
    times(flags, side, kernels).iter().zip(plain).map(|(time, plain)| time / plain).collect()
}

fn targets() -> bool {
    let (mut met, kernels) = (true, ["iterate", "matmul"]);
    let plain = times("", SIDE, &kernels);
    for (protect, limit) in [("dmr", 2.15), ("tmr", 3.2)] {
        let found = ratios(&format!("--protect {protect} --eager"), SIDE, &kernels, &plain);
        println!(
            "{protect}, auto: {kernels:?} take {found:.3?} times {plain:.4?} s (at most {limit})"
        );
        met &= found.iter().all(|ratio| *ratio <= limit);
    }
    let (chains, mut best) = (["chain", "short-chain"], f64::MAX);
    let plain = times("", SIDE, &chains);
    println!("a launch of {chains:?} takes {:.1?} µs", [0, 1].map(|index| plain[index] / 500e-6));
    for scheme in ["auto", "streams", "rmt-block-x"] {
        let found = ratios(&format!("--protect tmr --scheme {scheme}"), SIDE, &chains, &plain);
        println!("tmr, {scheme}: they take {found:.3?} times as long");
        best = best.min(found[0]);
    }
    println!("the best for `chain` is {best:.3} (at most 1.4)");
    met && best <= 1.4
}

/// With `--eager`, the time includes the host's check.
fn duplicate() -> bool {
    let (kernels, limits) = (["relu", "conv2d"], [1.15, 1.7]);
    let found =
        ratios("--protect duplicate --eager", "8192", &kernels, &times("", "8192", &kernels));
    println!("duplicate: {kernels:?} take {found:.3?} times as long (at most {limits:?})");
    found.iter().zip(limits).all(|(ratio, limit)| *ratio <= limit)
}

/// The first launch finds the product, and doesn't count in the median.
fn checksum() -> bool {
    let found = ratios("--protect checksum", SIDE, &["matmul"], &times("", SIDE, &["matmul"]))[0];
    println!("checksum: matmul takes {found:.3} times as long (at most 1.1)");
    found <= 1.1
}

fn memory() -> bool {
    let (values, relu) = (1u64 << 27, program("examples/relu.cu", &["-O2"]));
    // It has an input and an output of floats.
    let program_mib = (2 * 4 * values) >> 20;
    let fits = |&(flags, copies): &(&str, u64)| {
        let mut command = warpguard(&["run", "--json"]);
        command.args(flags.split(' ')).arg("--").arg(&relu).arg(values.to_string());
        let (used, limit) = (
            gpu_memory_taken(|watch| _ = run_for_json(&mut command, |_| watch())),
            copies * program_mib + 1024,
        );
        println!("{flags}: relu with {program_mib} MiB takes {used} MiB (at most {limit})");
        used <= limit
    };
    let cases = [("--protect dmr", 3), ("--protect tmr", 3), ("--protect dmr --retries 0", 2)];
    cases.iter().filter(|case| fits(case)).count() == cases.len()
}

/// The CPU device needs minutes for what a GPU does in milliseconds, so it gets a size of its own.
fn table() -> bool {
    println!("| Scheme | {} |\n|{}", EXAMPLES.join(" | "), " --- |".repeat(EXAMPLES.len() + 1));
    let schemes =
        Scheme::ALL.iter().filter(|scheme| **scheme != Scheme::Cpu).map(Scheme::to_string);
    let others =
        ["serial --sphere outputs", "streams --sphere outputs", "auto --vote host", "auto --guard"];
    for (side, rows) in
        [(SIDE, schemes.chain(others.map(String::from)).collect()), ("128", vec!["cpu".to_owned()])]
    {
        let plain = times("", side, &EXAMPLES);
        let cells: Vec<_> = plain.iter().map(|time| format!("{:.0} µs", time * 1e6)).collect();
        println!("| unprotected, side {side} | {} |", cells.join(" | "));
        for row in rows {
            let [two, three] = ["dmr", "tmr"].map(|protect| {
                ratios(
                    &format!("--protect {protect} --eager --scheme {row}"),
                    side,
                    &EXAMPLES,
                    &plain,
                )
            });
            let cells: Vec<_> =
                two.iter().zip(three).map(|(a, b)| format!("{a:.2} / {b:.2}")).collect();
            println!("| `{row}` | {} |", cells.join(" | "));
        }
    }
    true
}

fn main() -> ExitCode {
    if !print_machine() {
        println!("skipped: it needs a GPU");
        return ExitCode::SUCCESS;
    }
    run_parts(&[
        ("targets", &targets),
        ("duplicate", &duplicate),
        ("checksum", &checksum),
        ("memory", &memory),
        ("table", &table),
    ])
}
