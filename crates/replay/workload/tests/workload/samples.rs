//! The committed workloads.

use crate::{Folder, KERNELS, record};
use std::fs;
use warpguard_recording::Op;
use warpguard_testkit::{ptx, root};

fn describe(op: &Op<Vec<u8>>) -> String {
    let hex = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
    match op {
        Op::Alloc { address, size } => format!("alloc {address:#x} {size}\n"),
        Op::Write { address, data } => format!("write {address:#x} {}\n", hex(data)),
        Op::Module { id, variables, .. } => format!("module {id} {variables:x?}\n"),
        Op::Kernel { id, module, name, .. } => format!("kernel {id} of {module} {name}\n"),
        Op::Launch(launch) => format!(
            "launch {} {} {} shared {} cooperative {} {}\n",
            launch.kernel,
            launch.shape.grid,
            launch.shape.block,
            launch.shape.shared,
            launch.shape.cooperative,
            hex(&launch.params)
        ),
        Op::Read { address, len, data: None, dtype: Some(dtype), name: Some(name) } => {
            format!("read {address:#x} {len} {dtype} {name}\n")
        }
        Op::Label(_) => String::new(),
        other => panic!("a workload has no {other:?}"),
    }
}

/// This also pins the generators: other values would change what every saved fault ID means.
#[test]
fn version_1_keeps_its_meaning() {
    let ops = record(&root().join("crates/replay/workload/tests/v1/workload.toml")).unwrap();
    let described = String::from_iter(ops.iter().map(describe));
    assert!(described == include_str!("../v1/recording.txt"), "it now gives:\n{described}");
}

#[test]
fn files_saved_on_windows_mean_the_same() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let folder = Folder::new();
    folder.add("kernels.ptx", windows(KERNELS));
    folder.add("input.npy", include_bytes!("../v1/input.npy"));
    let ops = folder.record(windows(include_str!("../v1/workload.toml"))).unwrap();
    assert_eq!(String::from_iter(ops.iter().map(describe)), include_str!("../v1/recording.txt"));
}

#[test]
fn the_network_loads() {
    let ops = record(&root().join("examples/cifar10/workload.toml")).unwrap();
    assert_eq!(ops.iter().filter(|op| op.is_launch()).count(), 13);
    assert!(describe(ops.last().unwrap()).ends_with(" 40 f32 probabilities\n"));
}

/// nvcc writes absolute paths. This leaves those of the repository relative to its root, and the
/// toolkit's headers by name alone.
fn without_local_paths(ptx: &str) -> String {
    let line = |line: &str| match line.split('"').collect::<Vec<_>>()[..] {
        [start, path, end] if start.trim_start().starts_with(".file") => {
            let from = path.rfind("examples/cifar10/").or(path.rfind('/').map(|slash| slash + 1));
            format!("{start}\"{}\"{end}\n", &path[from.unwrap_or(0)..])
        }
        _ => format!("{line}\n"),
    };
    ptx.lines().map(line).collect()
}

/// Leaves out the names of inlined functions, into which nvcc hashes the source's absolute path.
fn without_debug_strings(ptx: &str) -> &str {
    ptx.split_once("\t.section\t.debug_str").map_or(ptx, |(code, _)| code)
}

#[test]
fn the_networks_ptx_is_current() {
    let current = without_local_paths(&ptx("examples/cifar10/cifar10.cu", &["-lineinfo"]));
    let path = root().join("examples/cifar10/cifar10.ptx");
    if std::env::var_os("WARPGUARD_UPDATE").is_some() {
        fs::write(&path, &current).unwrap();
    }
    assert!(
        without_debug_strings(&fs::read_to_string(&path).unwrap())
            == without_debug_strings(&current),
        "cifar10.ptx is stale. Run `WARPGUARD_UPDATE=1 scripts/test.sh the_networks_ptx`."
    );
}
