//! What protection and checkpoints cost for PyTorch's programs, against the same steps without
//! warpguard, and the speed of campaigns against pytorchfi. It needs a GPU, and fails if a target is
//! missed.
//!
//! The arguments `dmr`, `sample`, `checkpoint` and `pytorchfi` choose its parts; all run by default.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use support::{print_machine, run_parts, warpguard};
use warpguard_testkit::root;

const WARM_UP_STEPS: u32 = 10;

/// A process that runs steps on request.
struct Timer(Child);

impl Timer {
    /// With no flags, warpguard has no part in it.
    fn start(flags: &str) -> Timer {
        let mut command = Command::new("python3");
        if !flags.is_empty() {
            command = warpguard(&["run"]);
            command.args(flags.split(' ')).args(["--", "python3"]);
        }
        command.arg(root().join("examples/frameworks/networks.py")).arg("time");
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        Timer(command.spawn().expect("Python starts"))
    }

    fn request(&mut self, name: &str, steps: u32) -> &mut Timer {
        writeln!(self.0.stdin.as_ref().expect("it is piped"), "{name} {steps}").expect("it runs");
        self
    }

    /// The mean milliseconds of the steps that were requested.
    fn answer(&mut self) -> f64 {
        let mut lines = BufReader::new(self.0.stdout.as_mut().expect("it is piped")).lines();
        lines.next().expect("it runs").expect("text").parse().expect("a time")
    }
}

/// Times `rounds` of so many `steps` with and without the flags, in turns, since the host's speed
/// varies. Prints each program's ratio beside its limit, and returns whether all are within theirs.
fn compare(flags: &str, limits: &[(&str, f64)], rounds: usize, steps: u32) -> bool {
    let (mut timers, mut is_met) = (["", flags].map(Timer::start), true);
    for (name, limit) in limits {
        timers.iter_mut().for_each(|timer| _ = timer.request(name, WARM_UP_STEPS));
        timers.iter_mut().for_each(|timer| _ = timer.answer());
        let round = |_| timers.each_mut().map(|timer| timer.request(name, steps).answer());
        let add =
            |sums: [f64; 2], times: [f64; 2]| [0, 1].map(|at| sums[at] + times[at] / rounds as f64);
        let [plain, found] = (0..rounds).map(round).fold([0.0; 2], add);
        println!(
            "{flags}: {name} takes {:.3} times {plain:.3} ms (at most {limit})",
            found / plain
        );
        is_met &= found / plain <= *limit;
    }
    let ends = timers.map(|mut timer| timer.0.wait().expect("it is ours"));
    is_met && ends.iter().all(|status| status.success())
}

/// The programs share a process. The small ones come first, since a vote covers all memory.
fn dmr() -> bool {
    let limits = [("resnet-1", 2.5), ("graph", 1.8), ("transformer", 2.5), ("resnet-64", 2.2)];
    compare("--protect dmr", &limits, 8, 15)
}

/// The rounds together are about long enough for one run of sampled launches. As in `checkpoint`, the
/// first program waits mostly for the host, and the second for the GPU.
fn sample() -> bool {
    compare("--protect dmr --sample 1%", &[("resnet-64", 1.02), ("resnet-128", 1.02)], 42, 10)
}

fn checkpoint() -> bool {
    let folder = tempfile::tempdir().expect("a temporary folder");
    compare(
        &format!("--checkpoint={}", folder.path().display()),
        &[("training", 1.1), ("training-50", 1.1)],
        16,
        6,
    )
}

fn pytorchfi() -> bool {
    let (mut command, package) = (Command::new("python3"), root().join("crates/python"));
    let others = std::env::var_os("PYTHONPATH").unwrap_or_default();
    let folders = [package.clone()].into_iter().chain(std::env::split_paths(&others));
    command.arg(package.join("benches/peer.py")).env("WARPGUARD_BIN", warpguard(&[]).get_program());
    command.env("PYTHONPATH", std::env::join_paths(folders).expect("no path has a colon"));
    command.status().expect("Python starts").success()
}

fn main() -> ExitCode {
    if !print_machine() {
        println!("skipped: it needs a GPU");
        return ExitCode::SUCCESS;
    }
    run_parts(&[
        ("dmr", &dmr),
        ("sample", &sample),
        ("checkpoint", &checkpoint),
        ("pytorchfi", &pytorchfi),
    ])
}
