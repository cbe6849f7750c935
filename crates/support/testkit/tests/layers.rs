//! The layers of the crates.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use warpguard_testkit::root;

/// From the bottom up. A crate may depend only on crates of the layers before its own.
const LAYERS: [&str; 14] = [
    "error ptx simulate testkit",
    "input ir device",
    "passes cpu cuda recording protocol store tracer wasm",
    "runtime workload ctest fti",
    "sandbox launcher",
    "protect",
    "fault restart api",
    "replay shim",
    "results profile",
    "campaign harden",
    "report",
    "workflow",
    "fuzz",
    "cli",
];

/// Each crate, and the crates of lower layers that it must not depend on, even through others.
const FORBIDDEN: [(&str, &str); 6] = [
    // The compiler knows no real device and no file.
    ("passes", "input"),
    ("api", "fault"),
    ("report", "campaign"),
    // These two are loaded into the user's program, and stay small.
    ("shim", "launcher tracer workload"),
    ("fti", "passes runtime tracer"),
    ("campaign", "cpu"),
];

/// Each crate's dependencies within the workspace, without those that only its tests have.
fn dependencies() -> BTreeMap<String, Vec<String>> {
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(root()).output();
    let metadata: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let short_name = |package: &serde_json::Value| match package["name"].as_str()? {
        "warpguard" => Some("cli".to_owned()),
        name => name.strip_prefix("warpguard-").map(str::to_owned),
    };
    let entry = |package: &serde_json::Value| {
        let used =
            package["dependencies"].as_array().unwrap().iter().filter(|used| used["kind"] != "dev");
        (short_name(package).unwrap(), used.filter_map(short_name).collect())
    };
    metadata["packages"].as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn crates_depend_only_on_lower_layers() {
    let layer = |name: &str| {
        let found = LAYERS.iter().position(|layer| layer.split(' ').any(|member| member == name));
        found.unwrap_or_else(|| panic!("give `{name}` a layer here, and a row in ARCHITECTURE.md"))
    };
    for (name, used) in dependencies() {
        let above: Vec<_> = used.iter().filter(|used| layer(used) >= layer(&name)).collect();
        assert!(above.is_empty(), "`{name}` depends on {above:?}, which are not below it");
    }
}

#[test]
fn crates_keep_clear_of_what_they_must_not_know() {
    let dependencies = dependencies();
    for (name, forbidden) in FORBIDDEN {
        let (mut reached, mut pending) = (BTreeSet::new(), vec![name]);
        while let Some(next) = pending.pop() {
            pending.extend(
                dependencies[next].iter().map(String::as_str).filter(|used| reached.insert(*used)),
            );
        }
        for other in forbidden.split(' ') {
            assert!(!reached.contains(other), "`{name}` depends on `{other}`");
        }
    }
}
