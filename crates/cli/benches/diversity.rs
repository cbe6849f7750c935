//! Permanent faults against each scheme; and on a GPU, the cost of `--sample` and the errors of the
//! scheduler model. It fails if a target is missed. The arguments `table`, `sample` and `model` choose
//! its parts; all run by default.
//!
//! The model has two known errors. It leaves out the instructions that protection adds: a replica
//! of `conv2d` reads its filter from global memory, and has one more barrier under `reshape`. It
//! also assumes that `maxpool` moves 151 MB where the GPU moves 84 MB, so that waiting for tickets
//! seems to cost nothing.

mod support;

use std::process::ExitCode;
use support::{print_machine, printed_times, run_for_json, run_parts, warpguard};
use warpguard_protect::Scheme;
use warpguard_testkit::{cuda_libraries, program};

/// How many faults must fire.
const FAULTS: u64 = 2000;
const LAUNCHES: f64 = 10_000.0;

fn table(gpu: bool) -> bool {
    // A GPU may move a small grid off the broken SM, so there every SM gets blocks.
    let (side, trials) = if gpu { ("256", 2500) } else { ("32", FAULTS) };
    let (matmul, mut met) = (program("examples/matmul.cu", &["-cudart", "shared"]), true);
    let schemes = Scheme::ALL.iter().filter(|scheme| !matches!(scheme, Scheme::Auto | Scheme::Cpu));
    for scheme in [None].into_iter().chain(schemes.map(Some)) {
        let folder = tempfile::tempdir().expect("a folder");
        let mut command =
            warpguard(&["inject", "--json", "-n", &trials.to_string(), "--duration", "permanent"]);
        if let Some(scheme) = scheme {
            command.args(["--protect", "dmr", "--vote", "host", "--scheme", &scheme.to_string()]);
        }
        command.arg("--out").arg(folder.path()).arg("--").arg(&matmul).arg(side);
        let inherited = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
        command.env("LD_LIBRARY_PATH", format!("{}:{inherited}", cuda_libraries().display()));
        let summary = run_for_json(&mut command, |_| false);
        println!("{}: {}", scheme.map_or("none".into(), Scheme::to_string), summary["outcomes"]);
        let fired = trials - summary["outcomes"]["not_activated"].as_u64().expect("a count");
        met &= !matches!(scheme, Some(Scheme::Half | Scheme::Srrs))
            || (fired >= FAULTS && summary["sdc_rate"]["estimate"] == 0.0);
    }
    met
}

fn sample() -> bool {
    let timer = program("crates/cli/benches/diversity.cu", &["-O2"]);
    let micros = |flags, steps: f64| {
        printed_times(flags, &timer, &[&LAUNCHES.to_string(), &steps.round().to_string()])[0] * 1e6
            / LAUNCHES
    };
    let [few, many] = [1e3, 11e3].map(|steps| micros("", steps));
    let cost = |wanted: f64| {
        let steps = (1e3 + (wanted - few) / (many - few) * 1e4).max(1.0);
        let (plain, sampled) = (micros("", steps), micros("--protect dmr --sample 0.01", steps));
        println!(
            "launches of {plain:.1} µs take {:.3} times as long under --sample 0.01",
            sampled / plain
        );
        sampled / plain
    };
    [200.0, 13.0].map(cost)[0] <= 1.03
}

/// Each policy's time over that of one copy, as modelled and as measured. Neither has a vote.
fn model() -> bool {
    const KERNELS: [&str; 5] = ["conv2d", "relu", "wavelet", "maxpool", "matmul"];
    // The model has no caches, so the images are larger than those.
    let side = |kernel: &str| if kernel == "matmul" { "1024" } else { "4096" };
    let timer = &program("crates/cli/benches/protection.cu", &["-O2"]);
    let measure = |flags: &str| {
        let times = |kernels: &[&str]| {
            printed_times(flags, timer, &[&[side(kernels[0])], kernels].concat())
        };
        Vec::from_iter(KERNELS.chunk_by(|a, b| side(a) == side(b)).flat_map(times))
    };
    let machine = run_for_json(&mut warpguard(&["doctor", "--json"]), |_| false);
    let gpu = if machine["gpus"][0].to_string().contains("H200") { "h200" } else { "h100" };
    let simulate = |kernel: &str| {
        let mut command = warpguard(&["simulate", "--json", "--gpu", gpu, "--launch", "1", "--"]);
        run_for_json(command.arg(timer).args([side(kernel), kernel]), |_| false)
    };
    let modelled = std::thread::scope(|scope| {
        let all = KERNELS.map(|kernel| scope.spawn(move || simulate(kernel)));
        all.map(|thread| thread.join().expect("it has been modelled"))
    });
    let (plain, mut met) = (measure(""), true);
    let time = |at: usize, policy: &str| {
        modelled[at]["policies"][policy]["time"].as_f64().expect("a time")
    };
    println!("| Modelled / measured | {} |", KERNELS.join(" | "));
    let cell = |at| format!("{:.0} / {:.0} µs", time(at, "none") * 1e6, plain[at] * 1e6);
    println!("| `none` | {} |", Vec::from_iter((0..KERNELS.len()).map(cell)).join(" | "));
    for (policy, scheme) in
        [("default", "streams"), ("half", "half"), ("srrs", "srrs"), ("reshape", "reshape")]
    {
        let measured = measure(&format!("--protect dmr --scheme {scheme}"));
        let cell = |at| {
            let (model, real) = (time(at, policy) / time(at, "none"), measured[at] / plain[at]);
            met &= (model / real - 1.0).abs() <= 0.2;
            format!("{model:.2} / {real:.2} ({:+.0}%)", 100.0 * (model / real - 1.0))
        };
        println!("| `{policy}` | {} |", Vec::from_iter((0..KERNELS.len()).map(cell)).join(" | "));
    }
    met
}

fn main() -> ExitCode {
    if print_machine() {
        return run_parts(&[("table", &|| table(true)), ("sample", &sample), ("model", &model)]);
    }
    println!("`sample` and `model` are skipped: they need a GPU");
    run_parts(&[("table", &|| table(false))])
}
