//! What the shim adds to a launch that it only passes on. It needs a GPU, and fails above 2 µs.

use std::process::{Command, ExitCode};
use warpguard_device::DeviceKind;
use warpguard_launcher::{Job, Mode};

const ROUNDS: usize = 5;
const LIMIT_NANOS: f64 = 2000.0;

fn nanos(command: &mut Command) -> f64 {
    let output = command.output().expect("the program starts");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).trim().parse().expect("the program prints a number")
}

fn median(mut values: [f64; ROUNDS]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[ROUNDS / 2]
}

fn main() -> ExitCode {
    let program = warpguard_testkit::program(
        "crates/intercept/launcher/benches/launch_overhead.cu",
        &["-O2"],
    );
    let gpu = match warpguard_cuda::probe() {
        Ok(probe) => probe.gpus[0].name.clone(),
        Err(error) => {
            eprintln!("nothing was measured: {error}");
            return ExitCode::FAILURE;
        }
    };
    let exchange = tempfile::tempdir().expect("a temporary folder");
    let job = Job { device: DeviceKind::Cuda, threads: 1, mode: Mode::Plain };
    // The two take turns, so that a drift of the machine reaches both.
    let rounds = [(); ROUNDS].map(|()| {
        let mut shimmed =
            warpguard_launcher::command(program.as_ref(), &[], &job, exchange.path()).unwrap();
        let times = (nanos(&mut Command::new(&program)), nanos(&mut shimmed));
        assert!(warpguard_launcher::report(exchange.path()).unwrap().launches > 0);
        times
    });
    let (native, shimmed) = (median(rounds.map(|r| r.0)), median(rounds.map(|r| r.1)));
    let (added, ratio) = (shimmed - native, shimmed / native);
    println!("{gpu}: a launch takes {native} ns natively and {shimmed} ns under the shim");
    println!("added: {added} ns ({ratio:.2} times; the limit is {LIMIT_NANOS} ns)");
    if added <= LIMIT_NANOS { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
