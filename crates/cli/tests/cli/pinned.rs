//! Seeded campaigns on the examples, whose fault IDs and outcomes users have stored.
//!
//! A snapshot here changes only if the meaning of an ID or of an outcome does. The snapshots are made
//! with the nvcc that `scripts/toolchain.sh` installs.

use crate::support::{Results, TestFolder, ampere_program, portable_program};
use std::collections::BTreeMap;
use warpguard_device::pages::hash;
use warpguard_testkit::root;

/// The outcomes, the first fault's ID, and a hash of all that is stored about each trial.
fn digest(results: &Results) -> String {
    let mut counts = BTreeMap::<&str, u32>::new();
    results.rows.iter().for_each(|row| *counts.entry(&row.outcome).or_default() += 1);
    let rows = results.rows.iter().map(|row| {
        format!(
            "{:?}\n",
            (&row.id, &row.outcome, &row.instruction, row.before, row.after, row.elements)
        )
    });
    let hash = hash(rows.collect::<String>().as_bytes());
    format!("{counts:?}\n  {} ... {hash:016x}", results.rows[0].id)
}

#[track_caller]
fn check(name: &str, target: &[&str], campaigns: &[&str]) {
    let folder = TestFolder::new("cpu");
    let describe = |flags: &&str| {
        format!("{flags}\n  {}\n", digest(&folder.inject(&format!("--seed 7 {flags}"), target)))
    };
    let text: String = campaigns.iter().map(describe).collect();
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn each_example_keeps_its_outcomes() {
    for (name, size) in [
        ("bfs", "256"),
        ("conv2d", "24"),
        ("matmul", "24"),
        ("maxpool", "32"),
        ("relu", "500"),
        ("wavelet", "300"),
    ] {
        let program = portable_program(&format!("examples/{name}.cu"));
        check(name, &["--", &program, size], &["-n 200", "-n 50 --protect dmr"]);
    }
}

#[test]
fn each_kind_of_fault_and_of_protection_keeps_its_outcomes() {
    let workload = root().join("examples/cifar10/workload.toml");
    let campaigns = [
        "-n 100 --isolate launch",
        "-n 100 --group address",
        "-n 100 --group pred",
        "-n 100 --group load --model random",
        "-n 100 --group memory --model zero",
        "-n 100 --group fp32 --rtol 0.001",
        "-n 20 --group fp32 --duration permanent",
        "-n 40 --protect tmr --scheme srrs --guard",
        "-n 40 --protect dmr --scheme rmt-block-x --sphere outputs",
        "-n 40 --protect dmr --scheme reshape --retries 0 --vote host",
    ];
    check("cifar10", &[workload.to_str().unwrap()], &campaigns);
}

#[test]
fn tensor_core_faults_keep_their_outcomes() {
    let campaigns = ["-n 30 --group mma", "-n 30 --group accumulator --protect range"];
    check("gemm", &["--", &ampere_program("examples/gemm.cu"), "f16"], &campaigns);
}
