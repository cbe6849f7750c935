//! Host memory that kernels reach, however the pointer was formed, and that other threads write.

use crate::support::{
    CommandOutput, TestFolder, in_parallel, on_both_devices, portable_program, words,
};
use serde_json::json;
use warpguard_passes::{Watch, alias, prepare, watch};
use warpguard_testkit::{assemble, ptx};

on_both_devices!(
    protection_follows_every_pointer,
    a_campaign_sees_what_kernels_write_to_host_memory,
    a_checkpointed_run_follows_pointers_too,
    what_another_thread_writes_is_kept,
    a_recording_refuses_an_unforeseen_access_to_host_memory
);

/// The target `reach.cu`. `ways` names the ways in which its kernels are to reach host memory.
fn target(ways: &str) -> Vec<String> {
    let program = portable_program("tests/programs/reach.cu");
    ["--", &program].into_iter().chain(words(ways)).map(String::from).collect()
}

fn run_reach(folder: &TestFolder, flags: &str, ways: &str) -> CommandOutput {
    let target = target(ways);
    folder.warpguard(&[words(flags), target.iter().map(String::as_str).collect()].concat())
}

#[track_caller]
fn assert_protected(folder: &TestFolder, flags: &str, ways: &str) {
    let target = target(ways);
    let (output, summary) =
        folder.run(flags, &target.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(output.success().stdout, "ok\n", "{flags} {ways}");
    assert_eq!(summary["protected_launches"], summary["launches"], "{flags} {ways}");
    assert_eq!(summary["detected"], 0, "{flags} {ways}");
}

fn protection_follows_every_pointer(folder: &TestFolder) {
    let all = "offset code end biased same_pointer kept_pointer registered_code registered_pieces";
    let runs = [
        ("--protect dmr", all),
        ("--protect tmr", all),
        ("--protect tmr --sphere outputs --scheme serial", "code end same_pointer"),
        ("--protect dmr --scheme cpu --cpu-copies all", all),
        ("--protect dmr --vote host --retries 0", all),
        ("--protect tmr --guard", "end same_pointer"),
        ("--protect dmr", "biased"),
    ];
    in_parallel(runs.into_iter(), |(flags, ways)| assert_protected(folder, flags, ways));
    for flags in ["run", "run --protect dmr --kernel through"] {
        run_reach(folder, flags, all).success();
    }
}

fn a_campaign_sees_what_kernels_write_to_host_memory(folder: &TestFolder) {
    in_parallel(
        [
            "poll_pinned",
            "poll_managed",
            "offset",
            "code",
            "end",
            "biased",
            "same_pointer",
            "registered_code registered_again",
        ]
        .into_iter(),
        |way| {
            let target = target(way);
            let target: Vec<&str> = target.iter().map(String::as_str).collect();
            // Each loaded value is tripled and stored, or is a pointer.
            let flags = format!("-n {} --group load --bit 2", folder.process_trials(12));
            let replayed = folder.inject(&flags, &target);
            assert!(replayed.count("sdc") > 0 && replayed.count("masked") == 0, "{way}");
            if folder.device == "cpu" || way == "code" {
                replayed.assert_same_outcomes(
                    &folder.inject(&format!("{flags} --isolate process"), &target),
                );
            }
        },
    );
}

fn a_checkpointed_run_follows_pointers_too(folder: &TestFolder) {
    run_reach(folder, "run --checkpoint plain --every 1ms", "end same_pointer").success();
    assert_protected(
        folder,
        "--protect dmr --checkpoint protected --every 1ms",
        "end same_pointer",
    );
    run_reach(folder, "run --checkpoint refused", "offset")
        .assert_exit(3, &["WARPGUARD_SHARE_PINNED=1"]);
}

fn what_another_thread_writes_is_kept(folder: &TestFolder) {
    for flags in ["--protect dmr", "--protect tmr"] {
        assert_protected(folder, flags, "concurrent");
    }
}

fn a_recording_refuses_an_unforeseen_access_to_host_memory(folder: &TestFolder) {
    for ways in ["late", "end late"] {
        run_reach(folder, "record --out late.wgr", ways)
            .assert_exit(3, &["WARPGUARD_SHARE_PINNED=1"]);
    }
    let target = target("late");
    for flags in ["inject -n 20", "run --protect tmr"] {
        let mut command = folder.command(&words(flags));
        CommandOutput::of(command.args(&target).env("WARPGUARD_SHARE_PINNED", "1")).success();
    }
}

/// On a GPU, the access in the first case would be to an illegal address.
#[test]
fn protection_ends_the_run_at_an_unforeseen_access_to_host_memory() {
    for (ways, code) in [("late", 86), ("end late", 3)] {
        let output = run_reach(&TestFolder::new("cpu"), "run --protect tmr", ways);
        assert_eq!(output.stdout, "");
        output.assert_exit(code, &["WARPGUARD_SHARE_PINNED=1"]);
    }
}

#[test]
fn a_write_to_device_memory_by_the_host_is_never_undone() {
    let folder = TestFolder::new("cpu");
    run_reach(&folder, "run", "device_write").success();
    for flags in ["--protect dmr", "--protect tmr", "--protect dmr --retries 0"] {
        let output = run_reach(&folder, &format!("run {flags}"), "device_write");
        assert_eq!(output.stdout, "");
        output.assert_exit(86, &["device memory"]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_that_may_use_the_heap_are_not_covered() {
    let folder = TestFolder::new("cuda");
    run_reach(&folder, "run --protect dmr", "heap").assert_exit(3, &["`allocate`", "malloc"]);
    run_reach(&folder, "run --protect dmr --allow-uncovered allocate", "heap")
        .assert_exit(3, &["`first_through`", "heap"]);
    let flags = "run --json --protect dmr --allow-uncovered allocate|first_through";
    let summary = run_reach(&folder, flags, "heap").success().json();
    assert_eq!(json!([summary["launches"], summary["protected_launches"]]), json!([3, 1]));
    assert_eq!(run_reach(&folder, "inject --json -n 20", "heap").success().json()["trials"], 20);
}

#[test]
fn ptxas_takes_watched_kernels() {
    let registered = [warpguard_device::Alias { host: 0x5555_0000_0000, len: 64, copy: 1 << 44 }];
    for build in ["-lineinfo", "-G"] {
        let module = warpguard_ptx::parse(&ptx("tests/programs/calls.cu", &[build])).unwrap();
        let names =
            warpguard_passes::variables(&module).map(|variable| (variable.name.clone(), 512));
        let placement = warpguard_passes::Placement { module: 0, variables: names.collect() };
        for kernel in module.kernels() {
            let aliased = alias(prepare(&module, &kernel.name, &placement).unwrap(), &registered);
            for how in [Watch::Any, Watch::PagesOfSnapshot] {
                assemble(
                    &watch(&aliased.to_ptx(), &kernel.name, how).unwrap().to_string(),
                    "sm_90",
                )
                .unwrap();
            }
        }
    }
}
