//! `profile`, against counts that follow from reading the kernels.

use crate::support::{TestFolder, on_both_devices, path_string, portable_program, words};
use serde_json::{Value, json};
use warpguard_passes::{Placement, counted, prepare, silence, variables};
use warpguard_testkit::{assemble, program, ptx};

on_both_devices!(
    counters_are_those_of_the_source,
    what_is_not_measured_is_absent,
    every_kind_of_kernel_is_counted
);

fn profile(folder: &TestFolder, flags: &str, target: &[&str]) -> Value {
    folder.warpguard(&[&["profile", "--json"], &words(flags)[..], target].concat()).success().json()
}

fn kernel<'a>(profile: &'a Value, name: &str) -> &'a Value {
    let mut all = profile["kernels"].as_array().unwrap().iter();
    all.find(|kernel| kernel["name"] == name).unwrap_or_else(|| panic!("no {name} in {profile}"))
}

fn counters_are_those_of_the_source(folder: &TestFolder) {
    let debug = path_string(program("tests/programs/patterns.cu", &["-cudart", "shared", "-G"]));
    // In the debug build, accesses are generic and functions are called.
    for build in [portable_program("tests/programs/patterns.cu"), debug] {
        let all = profile(folder, "", &["--", &build]);
        for (name, efficiency, read) in [
            ("gather<1>", 1.0, 3 * 1024),
            ("gather<2>", 0.5, 2048),
            ("gather<8>", 0.125, 8192),
            ("broadcast", 0.125, 8 * 32),
        ] {
            let counters = kernel(&all, name);
            assert_eq!(
                [&counters["global_load_efficiency"], &counters["bytes_read"]],
                [&json!(efficiency), &json!(read)],
                "{name}"
            );
            assert_eq!(
                counters["bytes_written"].as_u64(),
                counters["launches"].as_u64().map(|launches| launches * 1024)
            );
            assert_eq!(
                [&counters["warp_efficiency"], &counters["shared_efficiency"]],
                [&json!(1.0), &Value::Null]
            );
        }
        for (name, efficiency, bytes) in [
            ("banks<float, 1>", 1.0, 256),
            ("banks<float, 2>", 0.5, 512),
            ("banks<float, 32>", 1.0 / 32.0, 8192),
            ("banks<float, 33>", 1.0, 8448),
            ("banks<double, 1>", 1.0, 512),
        ] {
            let counters = kernel(&all, name);
            assert_eq!(
                [&counters["shared_efficiency"], &counters["shared_bytes"]],
                [&json!(efficiency), &json!(bytes)],
                "{name}"
            );
        }
        let quarter = kernel(&all, "quarter");
        assert!((0.25..0.26).contains(&quarter["warp_efficiency"].as_f64().unwrap()), "{quarter}");
        assert_eq!(
            [&quarter["instructions"]["fp32"], &quarter["bound"]],
            [&json!(64 * 4000), &json!("compute")]
        );
        assert_eq!(
            [&all["launches"], &all["to_device_bytes"], &all["to_host_bytes"]],
            [12, 2048, 1024]
        );
    }
    let some = profile(
        folder,
        "--kernel gather --launch 1..4",
        &["--", &portable_program("tests/programs/patterns.cu")],
    );
    assert_eq!(some["kernels"].as_array().unwrap().len(), 2);
    assert_eq!([&some["kernels"][0]["launches"], &some["kernels"][0]["bytes_read"]], [2, 2048]);
}

fn what_is_not_measured_is_absent(folder: &TestFolder) {
    let all =
        profile(folder, "--out here", &["--", &portable_program("examples/relu.cu"), "1000000"]);
    let (relu, gpu) = (kernel(&all, "relu"), folder.device == "cuda");
    assert_eq!([&relu["bound"], &relu["class"]], ["memory", "heavy"]);
    assert_eq!([&relu["occupancy"], &relu["sm_share"]], [1.0, 1.0]);
    assert_eq!([relu["registers"].is_u64(), all["energy"]["watts"].as_f64() > Some(1.0)], [gpu; 2]);
    assert!(
        ["device_ns", "to_device_ns", "to_host_ns"].iter().all(|key| all[key].as_u64() > Some(0))
    );
    assert!(all["estimates"].as_array().unwrap().contains(&json!("bound")));
    let kept: Value =
        serde_json::from_slice(&std::fs::read(folder.path("here/profile.json")).unwrap()).unwrap();
    assert_eq!(kept, all);
    folder
        .warpguard(&["profile", folder.known_workload(&["wild"], "1")])
        .assert_exit(3, &["`wild`", "address"]);
}

/// The replays print nothing, however many there are.
fn every_kind_of_kernel_is_counted(folder: &TestFolder) {
    let replicated = portable_program("tests/programs/replicated.cu");
    let features =
        [&["--", &replicated, "warps", "unordered"], &words(crate::protection::FEATURES)[..]]
            .concat();
    for target in [
        &features[..],
        &["--", &portable_program("tests/programs/cooperative.cu")],
        &["--", &portable_program("tests/programs/calls.cu")],
    ] {
        let output = folder.warpguard(&[&["profile", "--json"], target].concat()).success();
        assert!(!output.stderr.contains("thread 70"));
        let kernels = output.json()["kernels"].as_array().unwrap().clone();
        assert!(
            !kernels.is_empty()
                && kernels.iter().all(|kernel| kernel["warp_efficiency"].as_f64() > Some(0.0))
        );
    }
}

#[test]
fn ptxas_takes_the_kernels_of_a_profile() {
    for (source, build) in [
        ("hazards", "-lineinfo"),
        ("replicated", "-G"),
        ("patterns", "-lineinfo"),
        ("printing", "-O2"),
    ] {
        let module =
            warpguard_ptx::parse(&ptx(format!("tests/programs/{source}.cu"), &[build])).unwrap();
        let placed = variables(&module).map(|variable| (variable.name.clone(), 1 << 45));
        let placement = Placement { module: 0, variables: placed.collect() };
        for kernel in module.kernels() {
            let timed = prepare(&module, &kernel.name, &placement);
            for build in [timed, counted(&module, &kernel.name, &placement, 1 << 46)] {
                assemble(&silence(build.unwrap()).to_ptx().to_string(), "sm_90").unwrap();
            }
        }
    }
}
