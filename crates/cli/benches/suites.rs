//! `warpguard test` on the embedded examples, against the same cases inside one host process.
//!
//! The arguments `speed`, `memory` and `compile` choose parts. For `speed`, a GPU gets a million cases,
//! which take 15 GB in `TMPDIR`, and the CPU device 20,000. Each part runs without the run-time
//! checks and with them. The targets are for a GPU, and those on speed are for `--no-checks`.

mod support;

use serde_json::Value;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use support::{peak_memory, print_machine, run_for_json, run_parts, warpguard};
use warpguard_testkit::{embedded_examples, host_program, module};

/// The cases repeat after so many.
const DISTINCT: u64 = 1 << 17;
/// The least speed-ups of the device over one core, and over 16.
const RATIOS: [f64; 2] = [100.0, 10.0];
/// The name and the flags of each build. The first has the targets on speed.
const BUILDS: [(&str, &[&str]); 2] = [("without checks", &["--no-checks"]), ("with checks", &[])];

/// The time of the cases in one host process on this many threads: the better of gcc's and clang's
/// builds.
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

/// A saved module, and the flags that it was built with.
struct Build {
    module: PathBuf,
    flags: &'static [&'static str],
}

impl Build {
    fn new(sources: &[&str], compiler_flags: &[&str], flags: &'static [&'static str]) -> Build {
        let all_flags = [compiler_flags, flags].concat();
        Build { module: module(warpguard(&[]).get_program(), sources, &all_flags), flags }
    }

    /// The cases expect nothing, so it asks only for their results.
    fn command(&self, cases: &Path) -> Command {
        let mut command = warpguard(&["test", "--json", "--results", "/dev/null"]);
        command.arg(&self.module).args(self.flags).arg("--cases").arg(cases);
        command
    }

    /// Returns the summary, and the seconds of the whole command. `cache` is the driver's folder
    /// for compiled kernels.
    fn run(&self, cases: &Path, flags: &[&str], cache: &Path) -> (Value, f64) {
        let (mut command, started) = (self.command(cases), Instant::now());
        let output = command.args(flags).env("CUDA_CACHE_PATH", cache).output().expect("it starts");
        let seconds = started.elapsed().as_secs_f64();
        let summary: Value = serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
        // An example may reject its input with an exit code, but every case must run to its end.
        assert!(summary["crashed"] == 0 && summary["timeout"] == 0, "{summary}");
        (summary, seconds)
    }
}

/// One build of one example. Times are in seconds.
struct Measurement {
    device: f64,
    kernels: f64,
    transfers: f64,
    /// The host's time on one core, and on all.
    host: [f64; 2],
    /// The whole command, with the driver's cache empty and then filled.
    cold: f64,
    cached: f64,
    /// The whole command for a single case.
    fixed: f64,
    block_size: Value,
}

impl Measurement {
    fn take(build: &Build, cases: &Path, size: &str, host: [f64; 2], cache: &Path) -> Measurement {
        let flags = ["--record-size", size];
        let [(_, cold), (summary, cached)] = [(); 2].map(|()| build.run(cases, &flags, cache));
        let apart = build.run(cases, &["--record-size", size, "--no-overlap"], cache).0;
        let [device, kernels, transfers] =
            [(&summary, "device"), (&apart, "kernels"), (&apart, "transfers")]
                .map(|(summary, key)| summary["seconds"][key].as_f64().expect("seconds"));
        let (single, mut record) =
            (cases.with_extension("one"), vec![0; size.parse().expect("a size")]);
        File::open(cases).and_then(|mut file| file.read_exact(&mut record)).expect("a case");
        std::fs::write(&single, record).expect("room");
        let (fixed, block_size) =
            (build.run(&single, &flags, cache).1, summary["block_size"].clone());
        Measurement { device, kernels, transfers, host, cold, cached, fixed, block_size }
    }

    fn is_limited_by_transfers(&self) -> bool {
        self.device <= 2.0 * self.transfers
    }

    fn ratios(&self) -> [f64; 2] {
        self.host.map(|seconds| seconds / self.device)
    }

    fn print(&self, name: &str, build: &str, count: u64) {
        let Measurement {
            device, kernels, transfers, host: [one, all], cold, cached, fixed, ..
        } = *self;
        // The whole command's time is a line through that of one case and that of all.
        let gain = (one - (cached - fixed)) / count as f64;
        let from = if gain > 0.0 { format!("{:.0} cases", fixed / gain) } else { "never".into() };
        let [device, kernels, transfers, one, all, cold, cached] =
            [device, kernels, transfers, one, all, cold, cached].map(|seconds| seconds * 1e3);
        let [against_one, against_all] = self.ratios();
        println!(
            "| {name}{} | {build} | {device:.1} | {kernels:.1} | {transfers:.1} | {one:.0} | {all:.0} | {against_one:.2}, {against_all:.2} | {cold:.0} | {cached:.0} | {} | {from} |",
            if self.is_limited_by_transfers() { "*" } else { "" },
            self.block_size
        );
    }
}

/// Prints the mean ratios of one build, and says whether they meet the targets.
fn summarize(build: &str, measurements: &[Measurement], cores: usize) -> bool {
    let [all, unlimited] = [("all", true), ("those without *", false)].map(|(which, with_all)| {
        let kept = measurements.iter().filter(|row| with_all || !row.is_limited_by_transfers());
        let ratios: Vec<[f64; 2]> = kept.map(Measurement::ratios).collect();
        let [one, many] = [0, 1].map(|at| {
            (ratios.iter().map(|pair| pair[at].ln()).sum::<f64>() / ratios.len() as f64).exp()
        });
        if !ratios.is_empty() {
            println!(
                "{build}, geometric mean of {which}: {one:.2} times 1 core, {many:.2} times {cores}"
            );
        }
        ratios.is_empty() || one >= RATIOS[0] && many * cores as f64 / 16.0 >= RATIOS[1]
    });
    all || unlimited
}

fn speed(gpu: bool) -> bool {
    let count: u64 = if gpu { 1_000_000 } else { 20_000 };
    let (folder, cores) = (
        tempfile::tempdir().expect("a folder"),
        std::thread::available_parallelism().map_or(1, usize::from),
    );
    let (cache, (examples, generator)) = (folder.path().join("cache"), embedded_examples());
    println!(
        "{count} cases; times in ms; the device's includes transfers; * is within twice its transfers"
    );
    println!(
        "| Example | Build | Device | Kernels | Transfers | 1 core | {cores} cores | Ratios | Command, cold | Cached | Block | Beats 1 core from |"
    );
    let cases_of = |name: &str| folder.path().join(name);
    // Only `DISTINCT` cases are generated, and then repeated. Making them all would take longer
    // than the rest, and neither side gains from a repeat.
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
        examples.iter().for_each(|(name, _)| _ = scope.spawn(|| generate(name).expect("room")));
    });
    let mut measurements = BUILDS.map(|_| Vec::new());
    for (name, size) in &examples {
        let (source, cases) = (format!("examples/embedded/{name}.c"), cases_of(name));
        let host = [1, cores].map(|threads| host_seconds(&source, &cases, size, threads));
        for ((label, flags), rows) in BUILDS.into_iter().zip(&mut measurements) {
            let build = Build::new(&[&source], &[], flags);
            let measurement = Measurement::take(&build, &cases, size, host, &cache);
            measurement.print(name, label, count);
            rows.push(measurement);
        }
        std::fs::remove_file(cases).expect("it is ours");
    }
    let [unchecked, _] = [0, 1].map(|at| summarize(BUILDS[at].0, &measurements[at], cores));
    !gpu || unchecked
}

/// Of the examples, `fft` has the most input and output together.
fn memory(gpu: bool) -> bool {
    let count: u64 = if gpu { 10_000_000 } else { 100_000 };
    let cases = tempfile::NamedTempFile::new().expect("a file");
    cases.as_file().set_len(count * 1024).expect("a file of zeros");
    let met = BUILDS.map(|(label, flags)| {
        let build = Build::new(&["examples/embedded/fft.c"], &[], flags);
        let (mut command, mut most) = (build.command(cases.path()), 0);
        let summary = run_for_json(command.args(["--record-size", "1024"]), |child| {
            most = peak_memory(child).unwrap_or(most);
            std::thread::sleep(Duration::from_millis(10));
            true
        });
        let (passed, seconds, most) =
            (&summary["passed"], &summary["seconds"]["total"], most / 1024);
        println!(
            "{label}, {passed} cases of fft pass in {seconds} s, with {most} MiB (under 2048)"
        );
        summary["passed"] == count && most < 2048
    });
    !met.contains(&false)
}

fn compile() -> bool {
    let folder = tempfile::tempdir().expect("a folder");
    let [cases, cache] = ["cases", "cache"].map(|name| folder.path().join(name));
    std::fs::write(&cases, "{}").expect("room");
    let met = BUILDS.map(|(label, flags)| {
        let sources = ["tests/suites/library.c", "tests/suites/tree.c"];
        let library = Build::new(&sources, &["-Itests/suites/include", "-DSCALE=1"], flags);
        let [cold, cached] = [(); 2].map(|()| {
            library.run(&cases, &[], &cache).0["seconds"]["compile"].as_f64().expect("seconds")
        });
        println!(
            "{label}, a module with scanf, printf, malloc and math.h compiles for the device in {cold:.1} s (under 20), and cached in {cached:.1} s"
        );
        cold < 20.0
    });
    !met.contains(&false)
}

fn main() -> ExitCode {
    let gpu = print_machine();
    run_parts(&[("speed", &|| speed(gpu)), ("memory", &|| memory(gpu)), ("compile", &compile)])
}
