//! `warpguard test` on the embedded examples, against the same cases inside one host process.
//!
//! The arguments `speed`, `memory` and `compile` choose parts. For `speed`, a GPU gets a million cases,
//! which take 15 GB in `TMPDIR`, and the CPU device 20,000. The targets are for a GPU.

mod support;

use serde_json::Value;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use support::{answer, introduce_the_machine, peak_memory, run_parts, warpguard};
use warpguard_testkit::{embedded_examples, host_program, module};

/// The cases repeat after so many.
const DISTINCT: u64 = 1 << 17;
/// The device against one core, and against 16.
const RATIOS: [f64; 2] = [100.0, 10.0];

/// The best of gcc and clang, on this many threads.
fn host_seconds(source: &str, cases: &Path, size: &str, threads: usize) -> f64 {
    let flags = ["-O3", "-pthread", "-w", "-I.", &format!("-DPROGRAM=\"{source}\"")];
    let time = |compilers: &[&str]| {
        let program = host_program(compilers, &["crates/cli/benches/suites.c", source], &flags);
        let output = Command::new(program).arg(cases).arg(size).arg(threads.to_string()).output();
        String::from_utf8_lossy(&output.expect("it starts").stdout)
            .trim()
            .parse::<f64>()
            .expect("seconds")
    };
    time(&["gcc"]).min(time(&["clang-19", "clang"]))
}

/// The summary, and the seconds of the whole command. `cache` is the driver's, for compiled kernels.
fn run(module: &Path, cases: &Path, flags: &[&str], cache: &Path) -> (Value, f64) {
    let (mut command, started) = (warpguard(&["test", "--json"]), Instant::now());
    command.arg(module).arg("--cases").arg(cases).args(flags).env("CUDA_CACHE_PATH", cache);
    (answer(&mut command, |_| false), started.elapsed().as_secs_f64())
}

fn speed(gpu: bool) -> bool {
    let count: u64 = if gpu { 1_000_000 } else { 20_000 };
    let (folder, cores) = (
        tempfile::tempdir().expect("a folder"),
        std::thread::available_parallelism().map_or(1, usize::from),
    );
    let (cache, program) = (folder.path().join("cache"), warpguard(&[]));
    let ((examples, generator), mut ratios) = (embedded_examples(), Vec::new());
    println!(
        "{count} cases; times in ms; the device's includes transfers; * is within twice its transfers"
    );
    println!(
        "| Example | Device | Kernels | Transfers | 1 core | {cores} cores | Ratios | Command, cold | Cached | Block | Beats 1 core from |"
    );
    let cases_of = |name: &str| folder.path().join(name);
    // Making them all would take longer than the rest, and neither side gains from a repeat.
    let generate = |name: &str| {
        let mut command = Command::new(&generator);
        let made =
            command.arg(name).arg(count.min(DISTINCT).to_string()).output().expect("it starts");
        assert!(made.status.success(), "{name}: {}", String::from_utf8_lossy(&made.stderr));
        let (made, mut file) = (made.stdout, File::create(cases_of(name))?);
        (0..count.div_ceil(DISTINCT)).try_for_each(|_| file.write_all(&made))?;
        file.set_len(made.len() as u64 / count.min(DISTINCT) * count)
    };
    std::thread::scope(|scope| {
        examples.iter().for_each(|own| _ = scope.spawn(|| generate(&own.0).expect("room")));
    });
    for (name, size) in &examples {
        let (source, cases) = (format!("examples/embedded/{name}.c"), cases_of(name));
        let module = module(program.get_program(), &[&source], &[]);
        let [(_, cold), (summary, cached)] =
            [(); 2].map(|()| run(&module, &cases, &["--record-size", size], &cache));
        let apart = run(&module, &cases, &["--record-size", size, "--no-overlap"], &cache).0;
        let [device, kernels, transfers] =
            [(&summary, "device"), (&apart, "kernels"), (&apart, "transfers")]
                .map(|(own, key)| own["seconds"][key].as_f64().expect("seconds"));
        let [one, all] = [1, cores].map(|threads| host_seconds(&source, &cases, size, threads));
        // The whole command's time is a line through that of one case and that of all.
        File::options()
            .write(true)
            .open(&cases)
            .and_then(|own| own.set_len(size.parse().expect("a size")))
            .expect("it is ours");
        let fixed = run(&module, &cases, &["--record-size", size], &cache).1;
        let gain = (one - (cached - fixed)) / count as f64;
        let from = if gain > 0.0 { format!("{:.0} cases", fixed / gain) } else { "never".into() };
        let at_limit = device <= 2.0 * transfers;
        let [device_ms, kernels, transfers, one_ms, all_ms, cold, cached] =
            [device, kernels, transfers, one, all, cold, cached].map(|own| own * 1e3);
        println!(
            "| {name}{} | {device_ms:.1} | {kernels:.1} | {transfers:.1} | {one_ms:.0} | {all_ms:.0} | {:.2}, {:.2} | {cold:.0} | {cached:.0} | {} | {from} |",
            if at_limit { "*" } else { "" },
            one / device,
            all / device,
            summary["block_size"]
        );
        ratios.push((at_limit, [one / device, all / device]));
    }
    let [all, unlimited] = [("all", true), ("those without *", false)].map(|(which, with_all)| {
        let kept: Vec<_> = ratios.iter().filter(|(at_limit, _)| with_all || !at_limit).collect();
        let [one, many] = [0, 1].map(|at| {
            (kept.iter().map(|own| own.1[at].ln()).sum::<f64>() / kept.len() as f64).exp()
        });
        if !kept.is_empty() {
            println!("geometric mean of {which}: {one:.2} times 1 core, {many:.2} times {cores}");
        }
        kept.is_empty() || one >= RATIOS[0] && many * cores as f64 / 16.0 >= RATIOS[1]
    });
    !gpu || all || unlimited
}

/// Of the examples, `fft` has the most input and output together.
fn memory(gpu: bool) -> bool {
    let count: u64 = if gpu { 10_000_000 } else { 100_000 };
    let cases = tempfile::NamedTempFile::new().expect("a file");
    cases.as_file().set_len(count * 1024).expect("a file of zeros");
    let (mut command, mut most) = (warpguard(&["test", "--json", "--record-size", "1024"]), 0);
    let module = module(command.get_program(), &["examples/embedded/fft.c"], &[]);
    let summary = answer(command.arg(module).arg("--cases").arg(cases.path()), |child| {
        most = peak_memory(child).unwrap_or(most);
        std::thread::sleep(Duration::from_millis(10));
        true
    });
    let (passed, seconds, most) = (&summary["passed"], &summary["seconds"]["total"], most / 1024);
    println!("{passed} cases of fft pass in {seconds} s, with {most} MiB (under 2048)");
    summary["passed"] == count && most < 2048
}

fn compile() -> bool {
    let folder = tempfile::tempdir().expect("a folder");
    let [cases, cache] = ["cases", "cache"].map(|name| folder.path().join(name));
    std::fs::write(&cases, "{}").expect("room");
    let library = module(
        warpguard(&[]).get_program(),
        &["tests/suites/library.c", "tests/suites/tree.c"],
        &["-Itests/suites/include", "-DSCALE=1"],
    );
    let [cold, cached] = [(); 2].map(|()| {
        run(&library, &cases, &[], &cache).0["seconds"]["compile"].as_f64().expect("seconds")
    });
    println!(
        "a module with scanf, printf, malloc and math.h compiles for the device in {cold:.1} s (under 20), and cached in {cached:.1} s"
    );
    cold < 20.0
}

fn main() -> ExitCode {
    let gpu = introduce_the_machine();
    run_parts(&[("speed", &|| speed(gpu)), ("memory", &|| memory(gpu)), ("compile", &compile)])
}
