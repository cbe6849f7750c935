//! Kernels that run as they are: their protection, checkpoints and recordings. The programs check
//! themselves against the host.

use crate::support::{CommandOutput, TestFolder, in_parallel, on_both_devices, path_string, words};
use serde_json::{Value, json};
use warpguard_testkit::program;

on_both_devices!(
    each_kernel_takes_the_route_that_it_needs,
    a_planted_corruption_is_corrected_on_each_route,
    a_result_that_varies_is_told_from_a_fault,
    a_kernel_may_write_the_variable_of_another_module,
    a_write_to_the_host_that_no_vote_would_see_is_refused,
    a_grid_that_needs_the_whole_device_gets_it,
    a_broken_sm_is_outvoted_and_avoided,
    a_sample_takes_whole_runs_of_launches,
    a_host_that_polls_a_flag_never_hangs,
    a_restart_restores_the_variables,
    a_replay_runs_them_again,
);

const FEATURES: &str =
    "managed pinned parameters table stored disguised disguised_later variables printing flag";
const PRINTED: &str = "the kernel sees 5\nthe kernel sees 6\nok\n";

/// A folder whose commands see no PTX, and the build of `black_boxes.cu` that has these features.
fn without_ptx(folder: &TestFolder, features: &str) -> (TestFolder, String) {
    let variables = features.contains("variables").then_some("-DVARIABLES");
    let flags: Vec<&str> = ["-cudart", "shared"].into_iter().chain(variables).collect();
    (folder.with_black_boxes(), path_string(program("tests/programs/black_boxes.cu", &flags)))
}

fn run(folder: &TestFolder, flags: &str, features: &str) -> (CommandOutput, Value) {
    let (folder, program) = without_ptx(folder, features);
    folder.run(flags, &[&["--", &program], &words(features)[..]].concat())
}

#[track_caller]
pub fn assert_protected(summary: &Value, corrected: u64) {
    assert_eq!(summary["protected_launches"], summary["launches"], "{summary}");
    assert_eq!([&summary["detected"], &summary["corrected"]], [corrected; 2], "{summary}");
    assert_eq!(summary["uncovered"], json!([]));
}

/// The values of `key` in the summary's rows for a kernel, without repeats.
fn values<'a>(summary: &'a Value, kernel: &str, key: &str) -> Vec<&'a str> {
    let rows = summary["protection"].as_array().unwrap().iter().filter(|row| row["name"] == kernel);
    let mut found: Vec<&str> = rows.filter_map(|row| row[key].as_str()).collect();
    found.dedup();
    found
}

fn each_kernel_takes_the_route_that_it_needs(folder: &TestFolder) {
    let all = ["dmr", "tmr", "dmr --eager --vote host", "tmr --scheme serial"];
    in_parallel(all.into_iter(), |protect| {
        let (output, summary) = run(folder, &format!("--protect {protect} --strict"), FEATURES);
        let output = output.success();
        assert_eq!(output.stdout, PRINTED);
        assert_protected(&summary, 0);
        for kernel in ["mix_backwards", "say", "count", "weigh"] {
            assert_eq!(values(&summary, kernel, "route"), ["shifted"], "{kernel}: {summary}");
        }
        for kernel in ["mix_each", "mix_disguised"] {
            assert_eq!(values(&summary, kernel, "route"), ["repeated"], "{kernel}: {summary}");
        }
        let diversity = if protect.ends_with("serial") { "same-sms" } else { "disjoint-sms" };
        assert_eq!(values(&summary, "mix", "diversity"), [diversity]);
        assert!(output.stderr.contains("as a black box, repeated"), "{}", output.stderr);
    });
}

fn a_planted_corruption_is_corrected_on_each_route(folder: &TestFolder) {
    let features = ["parameters", "table", "stored", "variables"];
    in_parallel(features.into_iter(), |feature| {
        let [first, second] = if feature == "variables" { [5, 9] } else { [3, 5] };
        for protect in [
            format!("dmr --plant {first}:0,{second}:1"),
            format!("tmr --plant {first}:0,{second}:2"),
        ] {
            let (output, summary) = run(folder, &format!("--protect {protect}"), feature);
            assert_eq!(output.success().stdout, "ok\n");
            assert_protected(&summary, 2);
        }
    });
    let (output, _) = run(folder, "--protect dmr --retries 0 --plant 3", "parameters");
    output.assert_exit(86, &["could not be corrected", "mix"]);
    run(folder, "--protect dmr --plant 1000", "parameters").0.assert_exit(2, &["--plant"]);
}

fn a_result_that_varies_is_told_from_a_fault(folder: &TestFolder) {
    for protect in ["--protect dmr", "--protect tmr"] {
        run(folder, protect, "parameters varies").0.assert_exit(3, &["`stamp`", "varies"]);
        let allowed = format!("{protect} --allow-uncovered stamp");
        let (output, summary) = run(folder, &allowed, "varies parameters");
        assert_eq!(output.success().stdout, "ok\n");
        assert_eq!([&summary["detected"], &summary["uncovered"][0]["launches"]], [0, 2]);
        let (output, summary) =
            run(folder, &format!("{protect} --rtol 1e-5 --dtype f32"), "rounding");
        assert_eq!(output.success().stdout, "ok\n");
        assert_protected(&summary, 0);
    }
    let (output, _) = run(folder, "--protect dmr --rtol 1e-9 --dtype f32", "rounding");
    output.assert_exit(86, &["more than the tolerance"]);
}

fn a_kernel_may_write_the_variable_of_another_module(folder: &TestFolder) {
    let flags = ["-cudart", "shared", "tests/programs/other_module.cu"];
    let target = ["--", &path_string(program("tests/programs/shared_variable.cu", &flags))];
    for flags in ["--protect dmr", "--protect tmr", "--checkpoint saved"] {
        let (output, summary) = folder.with_black_boxes().run(flags, &target);
        assert_eq!((&*output.success().stdout, &summary["detected"]), ("ok\n", &0.into()));
    }
}

fn a_write_to_the_host_that_no_vote_would_see_is_refused(folder: &TestFolder) {
    let (output, _) = run(folder, "--protect dmr", "disguised_pinned");
    output.assert_exit(3, &["`add_disguised`", "changes host memory"]);
    let (output, _) = run(folder, "--protect dmr --kernel mix", "disguised_pinned parameters");
    assert_eq!(output.success().stdout, "ok\n");
}

fn a_grid_that_needs_the_whole_device_gets_it(folder: &TestFolder) {
    let (output, summary) = run(folder, "--protect dmr", "whole_device");
    assert_eq!(output.success().stdout, "ok\n");
    assert_protected(&summary, 0);
    assert_eq!(values(&summary, "reverse", "diversity"), ["same-sms"]);
}

fn a_broken_sm_is_outvoted_and_avoided(folder: &TestFolder) {
    let (output, summary) = run(folder, "--protect tmr --sample 1 --eager", "breaking_sm");
    assert_eq!(output.success().stdout, "ok\n");
    let [suspect] = &summary["suspects"].as_array().unwrap()[..] else { panic!("{summary}") };
    assert!(suspect["group"].as_array().unwrap().contains(&17.into()), "{suspect}");
    assert_eq!(summary["detected"], suspect["mismatches"]);
    run(folder, "--protect dmr", "broken_sm").0.assert_exit(86, &["an SM is broken"]);
}

fn a_sample_takes_whole_runs_of_launches(folder: &TestFolder) {
    let (output, summary) = run(folder, "--protect dmr --sample 20%", "many");
    assert_eq!(output.success().stdout, "ok\n");
    // A kernel's first launch is always protected.
    assert!([1024, 1025].contains(&summary["protected_launches"].as_u64().unwrap()), "{summary}");
}

fn a_host_that_polls_a_flag_never_hangs(folder: &TestFolder) {
    let (folder, program) = without_ptx(folder, "");
    let run = |variable: &str, value: &str| {
        let args = [&words("run --protect dmr --")[..], &[&program, "polled_flag"]].concat();
        CommandOutput::of(folder.command(&args).env(variable, value))
    };
    run("WARPGUARD_WAIT_LIMIT", "0.3").assert_exit(3, &["WARPGUARD_SHARE_PINNED"]);
    assert_eq!(run("WARPGUARD_SHARE_PINNED", "1").success().stdout, "ok\n");
}

fn a_restart_restores_the_variables(folder: &TestFolder) {
    let (folder, program) = without_ptx(folder, "variables");
    for protect in ["", "--protect dmr"] {
        let (stops, output) = folder.run_with_stops(protect, &[&program, "variables", "flag"]);
        assert_eq!(output.stdout, "ok\n");
        assert!(stops >= 8, "{stops}");
    }
}

fn a_replay_runs_them_again(folder: &TestFolder) {
    let (folder, program) = without_ptx(folder, "variables");
    let record = |features: &str| {
        let command = [&words("record --json --out r.wgr --")[..], &[&program], &words(features)];
        folder.warpguard(&command.concat()).success();
        folder.run("", &["r.wgr"])
    };
    let (output, summary) = record("parameters table stored disguised managed");
    assert!(!output.success().stderr.contains("differ"));
    assert_eq!(summary["black_boxes_replayed"], summary["launches"]);
    let profile = folder.warpguard(&words("profile --json r.wgr")).success().json();
    let rows = profile["black_boxes"].as_array().unwrap();
    let row = rows.iter().find(|row| row["name"] == "mix_backwards").unwrap();
    assert!(row["launches"] == 6 && row["time_ns"].as_u64() > Some(0), "{row}");

    // Two launches are given the address of a variable, which lies elsewhere in a replay.
    let (output, summary) = record("variables");
    assert!(!output.success().stderr.contains("differ"));
    assert_eq!([&summary["black_boxes_replayed"], &summary["launches"]], [12, 14]);

    // Only a replay that really runs this kernel gets other values than were recorded.
    record("rounding").0.assert_exit(0, &["differ from the recording"]);
}

/// These kernels have PTX that the rewriter refuses.
#[test]
#[ignore = "needs a GPU"]
fn kernels_with_clusters_are_black_boxes() {
    let program = path_string(program("tests/programs/clusters.cu", &["-arch=sm_90"]));
    for protect in ["--protect dmr", "--protect tmr"] {
        let (output, summary) = TestFolder::new("cuda").run(protect, &["--", &program]);
        assert_eq!(output.success().stdout, "ok\n");
        assert_protected(&summary, 0);
        assert_eq!(values(&summary, "by_attribute", "route"), ["shifted"]);
    }
}
