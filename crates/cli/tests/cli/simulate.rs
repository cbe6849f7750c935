//! `warpguard simulate`.

use crate::support::{TestFolder, on_both_devices, path_string, portable_program, words};
use serde_json::Value;
use warpguard_testkit::root;

on_both_devices!(the_example_has_a_kernel_of_each_class);

fn simulate(folder: &TestFolder, flags: &str, target: &[&str]) -> Value {
    folder
        .warpguard(&[&["simulate", "--json"], &words(flags)[..], target].concat())
        .success()
        .json()
}

fn the_example_has_a_kernel_of_each_class(folder: &TestFolder) {
    folder
        .warpguard(&[
            "record",
            "--out",
            "classes.wgr",
            "--",
            &portable_program("examples/classes.cu"),
        ])
        .success();
    let all = simulate(folder, "--out model", &["classes.wgr"]);
    for (row, class) in
        all["kernels"].as_array().unwrap().iter().zip(["short", "friendly", "heavy"])
    {
        assert_eq!(
            (&row["name"], &row["class"]),
            (&format!("{class}_kernel").into(), &class.into())
        );
    }
    let same_sm = ["default", "srrs", "half"]
        .map(|policy| all["policies"][policy]["same_sm"].as_u64() > Some(0));
    assert_eq!((same_sm, &all["policies"]["half"]["pairs"]), ([true, false, false], &198.into()));
    let page = std::fs::read_to_string(folder.path("model/simulation.html")).unwrap();
    assert_eq!(page.matches("<figcaption>").count(), 5);
    assert!(page.contains("launch 2, copy 1: SM 5 for"));

    // As in the paper: serial copies of a long friendly kernel take twice the time.
    let friendly = simulate(folder, "--kernel friendly", &["classes.wgr"])["policies"].clone();
    let cost = |policy: &str| {
        friendly[policy]["time"].as_f64().unwrap() / friendly["default"]["time"].as_f64().unwrap()
    };
    assert!((1.9..2.0).contains(&cost("srrs")) && cost("half") < 1.1, "{friendly}");
}

#[test]
fn a_gpu_is_known_by_name_or_described_in_a_file() {
    let folder = TestFolder::new("cpu");
    let target = [folder.known_workload(&["low_byte"], "3")];
    let sample = path_string(root().join("tests/samples/v1/gpu.toml"));
    for (gpu, sms) in
        [("gtx1050ti", 6), ("Xavier-NX", 6), ("h100", 132), ("h200", 132), (&sample, 4)]
    {
        assert_eq!(simulate(&folder, "--gpu", &[gpu, target[0]])["gpu"]["sms"], sms);
    }
    let original = std::fs::read_to_string(&sample).unwrap();
    let saved = format!("\u{feff}{}", original.replace("Sample", "<b>").replace('\n', "\r\n\r\n"));
    folder.write("é own.toml", saved);
    let [plain, messy] = [&*sample, "é own.toml"]
        .map(|gpu| simulate(&folder, "--out page --gpu", &[gpu, target[0]]));
    assert_eq!(plain["policies"], messy["policies"]);
    assert!(
        !std::fs::read_to_string(folder.path("page/simulation.html"))
            .unwrap()
            .contains("modelled <b>")
    );

    folder
        .warpguard(&["simulate", "--gpu", "a100", target[0]])
        .assert_exit(2, &["a100", "one of gtx1050ti"]);
    for (from, to, code, parts) in [
        ("sms = 4", "sms = 1", 2, ["bad.toml:4", "sms"]),
        ("cores", "core", 2, ["bad.toml:9", "`cores`"]),
        ("launch_us = 10", "", 2, ["bad.toml", "launch_us"]),
        ("clock_mhz = 1000", "clock_mhz = nan", 2, ["bad.toml:10", "clock_mhz"]),
        ("version = 1", "version = 2", 2, ["bad.toml:2", "upgrade"]),
        ("threads = 2048", "threads = 32", 3, ["`low_byte`", "another --gpu"]),
    ] {
        folder.write("bad.toml", original.replace(from, to));
        folder.warpguard(&["simulate", "--gpu", "bad.toml", target[0]]).assert_exit(code, &parts);
    }
}
