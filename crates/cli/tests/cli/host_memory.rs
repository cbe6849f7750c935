//! Host memory that kernels reach, however the pointer was formed, and that other threads write.

use crate::support::{Answer, Desk, on_both_devices, portable, side_by_side, words};
use serde_json::json;
use warpguard_passes::{Watch, alias, prepare, watch};
use warpguard_testkit::{assemble, ptx};

on_both_devices!(
    protection_follows_every_pointer,
    a_campaign_sees_what_kernels_write_there,
    a_checkpointed_run_follows_pointers_too,
    what_another_thread_writes_is_kept,
    a_recording_refuses_what_it_did_not_foresee
);

fn target(ways: &str) -> Vec<String> {
    let program = portable("tests/programs/reach.cu");
    ["--", &program].into_iter().chain(words(ways)).map(String::from).collect()
}

fn ask(desk: &Desk, flags: &str, ways: &str) -> Answer {
    let target = target(ways);
    desk.ask(&[words(flags), target.iter().map(String::as_str).collect()].concat())
}

#[track_caller]
fn is_protected(desk: &Desk, flags: &str, ways: &str) {
    let target = target(ways);
    let (answer, summary) = desk.run(flags, &target.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(answer.success().stdout, "ok\n", "{flags} {ways}");
    assert_eq!(summary["protected_launches"], summary["launches"], "{flags} {ways}");
    assert_eq!(summary["detected"], 0, "{flags} {ways}");
}

fn protection_follows_every_pointer(desk: &Desk) {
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
    side_by_side(runs.into_iter(), |(flags, ways)| is_protected(desk, flags, ways));
    for flags in ["run", "run --protect dmr --kernel through"] {
        ask(desk, flags, all).success();
    }
}

fn a_campaign_sees_what_kernels_write_there(desk: &Desk) {
    side_by_side(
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
            let flags = format!("-n {} --group load --bit 2", desk.in_processes(12));
            let replayed = desk.inject(&flags, &target);
            assert!(replayed.count("sdc") > 0 && replayed.count("masked") == 0, "{way}");
            if desk.device == "cpu" || way == "code" {
                replayed.agrees_with(&desk.inject(&format!("{flags} --isolate process"), &target));
            }
        },
    );
}

fn a_checkpointed_run_follows_pointers_too(desk: &Desk) {
    ask(desk, "run --checkpoint plain --every 1ms", "end same_pointer").success();
    is_protected(desk, "--protect dmr --checkpoint protected --every 1ms", "end same_pointer");
    ask(desk, "run --checkpoint refused", "offset").fails(3, &["WARPGUARD_SHARE_PINNED=1"]);
}

fn what_another_thread_writes_is_kept(desk: &Desk) {
    for flags in ["--protect dmr", "--protect tmr"] {
        is_protected(desk, flags, "concurrent");
    }
}

fn a_recording_refuses_what_it_did_not_foresee(desk: &Desk) {
    for ways in ["late", "end late"] {
        ask(desk, "record --out late.wgr", ways).fails(3, &["WARPGUARD_SHARE_PINNED=1"]);
    }
    let target = target("late");
    for flags in ["inject -n 20", "run --protect tmr"] {
        let mut command = desk.command(&words(flags));
        Answer::of(command.args(&target).env("WARPGUARD_SHARE_PINNED", "1")).success();
    }
}

/// On a GPU, the first would be an illegal address.
#[test]
fn protection_ends_the_run_at_what_it_did_not_foresee() {
    for (ways, code) in [("late", 86), ("end late", 3)] {
        let answer = ask(&Desk::new("cpu"), "run --protect tmr", ways);
        assert_eq!(answer.stdout, "");
        answer.fails(code, &["WARPGUARD_SHARE_PINNED=1"]);
    }
}

#[test]
fn a_write_to_device_memory_by_the_host_is_never_undone() {
    let desk = Desk::new("cpu");
    ask(&desk, "run", "device_write").success();
    for flags in ["--protect dmr", "--protect tmr", "--protect dmr --retries 0"] {
        let answer = ask(&desk, &format!("run {flags}"), "device_write");
        assert_eq!(answer.stdout, "");
        answer.fails(86, &["device memory"]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_that_may_use_the_heap_are_not_covered() {
    let desk = Desk::new("cuda");
    ask(&desk, "run --protect dmr", "heap").fails(3, &["`allocate`", "malloc"]);
    ask(&desk, "run --protect dmr --allow-uncovered allocate", "heap")
        .fails(3, &["`first_through`", "heap"]);
    let flags = "run --json --protect dmr --allow-uncovered allocate|first_through";
    let summary = ask(&desk, flags, "heap").success().json();
    assert_eq!(json!([summary["launches"], summary["protected_launches"]]), json!([3, 1]));
    assert_eq!(ask(&desk, "inject --json -n 20", "heap").success().json()["trials"], 20);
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
