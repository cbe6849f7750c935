//! What checkpoints cost. It fails if a target is missed.
//!
//! The arguments `levels`, `slices` and `host` choose parts. `TMPDIR` chooses the disk; `slices` needs a GPU.
//!
//! A faster disk needs more cores to meet the targets. At level 2, the copy for the next node must
//! be read, sent and hashed, and the plain write does none of that.

mod support;

use std::process::{Command, ExitCode};
use support::{print_machine, printed_times, run_for_json, run_parts, warpguard};
use warpguard_testkit::{program, root, tool};

const MIB: u64 = 128;
const RANKS: u64 = 4;
const CONFIG: &str =
    "[Basic]\nckpt_dir = local\nglbl_dir = global\nmeta_dir = meta\nnode_size = 1\ngroup_size = 4
enable_dcp = 1\nverbosity = 3\n[Advanced]\nlocal_test = 1\n";

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().expect("it starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("text")
}

fn levels() -> bool {
    let folder = tempfile::tempdir().expect("a temporary folder");
    std::fs::write(folder.path().join("config.fti"), CONFIG).expect("room");
    let (flags, source) = (
        stdout_of(&mut warpguard(&["fti-config", "--cflags", "--libs"])),
        root().join("crates/cli/benches/checkpoints.c"),
    );
    stdout_of(
        Command::new(tool(&["mpicc"]))
            .arg("-O2")
            .arg(source)
            .args(flags.split_whitespace())
            .current_dir(&folder),
    );
    let job = format!("--allow-run-as-root --oversubscribe -n {RANKS} ./a.out {MIB}");
    let text = stdout_of(Command::new(tool(&["mpirun"])).args(job.split(' ')).current_dir(&folder));
    let numbers: Vec<f64> = text.split_whitespace().flat_map(str::parse).collect();
    let mut met = true;
    for ((level, limit), [ours, plain]) in
        (1..).zip([1.3, 1.3, 1.6, 1.3]).zip(numbers.as_chunks().0)
    {
        println!(
            "level {level}: {ours:.2} s, {:.2} times a plain {plain:.2} s (at most {limit})",
            ours / plain
        );
        met &= ours / plain <= limit;
    }
    let listed = run_for_json(
        warpguard(&["checkpoint", "list", "--json", "."]).current_dir(&folder),
        |_| false,
    );
    let share =
        listed["checkpoints"][0]["bytes"].as_f64().expect("a size") / ((RANKS * MIB) << 20) as f64;
    println!(
        "with 1% of the pages changed, a differential checkpoint stores {:.2}% (at most 3)",
        100.0 * share
    );
    println!("the library takes {} MiB of a rank's memory (at most 256)", numbers[8]);
    met && share <= 0.03 && numbers[8] < 256.0
}

fn slices(gpu: bool) -> bool {
    const LARGE: [&str; 2] = ["4096", "matmul"];
    const LAUNCHES: f64 = 6.0;
    if !gpu {
        println!("the cost of slices is not measured, since there is no GPU");
        return true;
    }
    let (timer, folder) = (
        program("crates/cli/benches/protection.cu", &["-O2"]),
        tempfile::tempdir().expect("a folder"),
    );
    let saving = format!("--checkpoint {}", folder.path().display());
    // One process differs from the next by half a percent, so it is the median of some pairs.
    let ratio = |flags: &str, args: &[&str], pairs: usize| {
        let time = |flags: &str| printed_times(flags, &timer, args)[0];
        let mut all: Vec<f64> =
            (0..pairs).map(|_| time(&format!("{saving}{flags}")) / time("")).collect();
        all.sort_by(f64::total_cmp);
        all[pairs / 2]
    };
    let [matmul, relu] = [["1024", "matmul"], ["8192", "relu"]].map(|args| ratio("", &args, 5));
    println!(
        "matmul 1024 takes {matmul:.3} times as long (at most 1.03), and a ReLU of 64M {relu:.3} (1.1)"
    );
    println!("500 launches of 4 µs take {:.2} times as long", ratio("", &["0", "short-chain"], 1));
    let sliced = |quantum: &str| {
        let flags = format!(" --quantum {quantum}");
        let mut command = warpguard(&["run", "--json", "--quantum", quantum, "--checkpoint"]);
        let summary =
            run_for_json(command.arg(folder.path()).arg("--").arg(&timer).args(LARGE), |_| false);
        let [count, longest] = ["slices", "longest_slice_ns"]
            .map(|key| summary["checkpointing"][key].as_f64().expect("a number"));
        println!(
            "matmul 4096,{flags}: {:.3} times as long; its {LAUNCHES} launches ran in {count} slices of up to {longest} ns",
            ratio(&flags, &LARGE, 1)
        );
        (count, longest)
    };
    let [(waves, _), (_, longest), ..] = ["0s", "1ms", "10ms", "1s"].map(sliced);
    let wave = printed_times("", &timer, &LARGE)[0] * 1e9 * LAUNCHES / waves;
    println!("a wave takes {wave:.0} ns, and a slice of 1ms may take that much more");
    let protected =
        |flags: &str| printed_times(&format!("--protect dmr{flags}"), &timer, &LARGE)[0];
    let alone = protected("");
    for quantum in ["1ms", "10ms"] {
        let ratio = protected(&format!(" {saving} --quantum {quantum}")) / alone;
        println!("under dmr, --quantum {quantum}: {ratio:.3} times as long as without checkpoints");
    }
    matmul <= 1.03 && relu <= 1.1 && longest <= 1e6 + wave
}

/// Measures what the journal of files and the log of times cost. This part has no target.
fn host() -> bool {
    let timer = program("crates/cli/benches/host_calls.cu", &["-O2", "-cudart", "shared"]);
    let folder = tempfile::tempdir().expect("a folder");
    let [file, saved] =
        ["lines", "saved"].map(|name| folder.path().join(name).display().to_string());
    let [plain, traced] = ["--threads 1".into(), format!("--checkpoint {saved}")]
        .map(|flags| printed_times(&flags, &timer, &[&file]));
    for ((call, plain), traced) in
        ["open", "write", "gettimeofday"].into_iter().zip(plain).zip(traced)
    {
        println!(
            "{call} takes {:.3} µs, and {:.3} µs under --checkpoint",
            1e6 * plain,
            1e6 * traced
        );
    }
    true
}

fn main() -> ExitCode {
    let gpu = print_machine();
    run_parts(&[("levels", &levels), ("slices", &|| slices(gpu)), ("host", &host)])
}
