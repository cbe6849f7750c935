//! Programs whose device code is linked from several units.

use crate::support::{
    CommandOutput, TestFolder, command_like, on_both_devices, path_string, with_checkpoint_failure,
    words,
};
use std::path::Path;
use std::process::Command;
use warpguard_testkit::{cached, cuda_libraries, nvcc};

on_both_devices!(
    relocatable_code_is_covered,
    slow_each_unit_keeps_the_options_of_its_build,
    slow_a_link_that_can_not_be_repeated_is_refused,
);

/// Builds the two units of `linked.cu`. The second also gets `other_flags`.
fn linked(flags: &str, other_flags: &str) -> String {
    let sources = ["tests/programs/linked.cu", "tests/programs/linked_other.cu"].map(Path::new);
    let compiler = |flags: &str, output: &Path| {
        let mut command = Command::new(nvcc());
        command.args(words(flags)).args(["-rdc=true", "-o"]).arg(output);
        command
    };
    let other = cached("other.o", &sources[1..], &[flags, other_flags], |output| {
        let mut command = compiler(&format!("-c {flags} {other_flags}"), output);
        command.arg(sources[1]);
        command
    });
    path_string(cached("linked", &sources, &[flags, other_flags], |output| {
        let mut command = compiler(&format!("-cudart shared {flags}"), output);
        command.arg(sources[0]).arg(&other).arg("-L").arg(cuda_libraries());
        command
    }))
}

fn relocatable_code_is_covered(folder: &TestFolder) {
    let app = linked("-arch=sm_90 -lineinfo", "");
    let (output, _) = folder.run("--protect tmr", &["--", &app]);
    assert_eq!(output.success().stdout, "fused\nok\n");

    let results = folder.inject("-n 100", &["--", &app]);
    assert!(results.summary["covered"] == 1.0 && results.count("sdc") > 0);
    let report = folder.path("report.html");
    let (results, page) = (path_string(results.folder), path_string(report.clone()));
    folder.warpguard(&["report", &results, "--out", &page]).success();
    let page = std::fs::read_to_string(report).unwrap();
    assert!(page.contains("linked.cu") && page.contains("linked_other.cu"));

    let mut job = folder.command(&["run", "--checkpoint", "saved", "--every", "0s", "--", &app]);
    CommandOutput::of(with_checkpoint_failure(&mut job, "term 3 0")).assert_exit(75, &[]);
    let resumed = CommandOutput::of(with_checkpoint_failure(&mut job, ""));
    assert_eq!(resumed.success().stdout, "fused\nok\n");
}

fn slow_each_unit_keeps_the_options_of_its_build(folder: &TestFolder) {
    let builds = [
        ("-arch=sm_90", "--fmad=false", "rounded\nok\n"),
        ("-arch=sm_80 -G", "", "rounded\nok\n"),
        ("-arch=compute_80", "", "fused\nok\n"),
    ];
    for (flags, other_flags, expected) in builds {
        let app = linked(flags, other_flags);
        let (output, _) = folder.run("--protect dmr --deterministic .", &["--", &app]);
        assert_eq!(output.success().stdout, expected, "{flags}");
        if folder.device == "cuda" {
            let native = CommandOutput::of(&mut command_like(&folder.command(&["run"]), &app));
            assert_eq!(native.success().stdout, expected, "{flags}");
        }
    }
}

fn slow_a_link_that_can_not_be_repeated_is_refused(folder: &TestFolder) {
    let builds = [
        ("-arch=sm_90", "-DNESTED", "dynamic parallelism"),
        ("-arch=compute_80", "-DNESTED", "dynamic parallelism"),
        ("-arch=sm_90", "-G", "different code"),
        ("-arch=sm_90", "-gencode=arch=compute_90,code=lto_90", "-dlto"),
    ];
    for (flags, other_flags, reason) in builds {
        let (output, _) = folder.run("--protect dmr", &["--", &linked(flags, other_flags)]);
        output.assert_exit(3, &[reason]);
    }
}
