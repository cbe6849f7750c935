//! Faults in data, and through black boxes. The oracles are the host's own version of a network, and
//! the slower ways of running a trial.

use crate::support::{CommandOutput, Results, Row, TestFolder, command_like};
use crate::support::{in_parallel, on_both_devices, path_string, portable_program, words};
use std::collections::BTreeSet;
use warpguard_testkit::program;

on_both_devices!(
    each_outcome_is_that_of_the_same_change_by_a_hook,
    trials_side_by_side_end_as_they_do_alone,
    the_real_program_gives_the_same_outcomes,
    faults_in_instructions_go_on_only_in_floats,
    a_trial_may_have_several_faults,
    protection_corrects_faults_in_data,
    harden_chooses_among_layers_and_its_plan_runs,
);

/// Hides the PTX of `network.cu`, and leaves that of `network_ptx.cu`.
const HIDDEN: &[(&str, &str)] = &[("WARPGUARD_BLACK_BOX", "dense"), ("WARPGUARD_WAIT_LIMIT", "5")];

pub fn hidden(folder: &TestFolder) -> TestFolder {
    TestFolder::new(folder.device).with(HIDDEN)
}

/// The build of `network.cu` that has these features.
pub fn network(features: &str) -> String {
    let flags = words("-cudart shared -ldl tests/programs/network_ptx.cu");
    let variables = features.contains("variables").then_some("-DVARIABLES");
    path_string(program("tests/programs/network.cu", &[&flags[..], variables.as_slice()].concat()))
}

fn inject(folder: &TestFolder, flags: &str, features: &str) -> Results {
    folder.inject(flags, &[&["--", &network(features)], &words(features)[..]].concat())
}

fn refusal(folder: &TestFolder, flags: &str, features: &str) -> CommandOutput {
    let program = network(features);
    folder
        .warpguard(&[&["inject"], &words(flags)[..], &["--", &program], &words(features)].concat())
}

fn count(results: &Results, key: &str) -> u64 {
    results.summary[key].as_u64().unwrap()
}

#[track_caller]
fn assert_same_rows(a: &Results, b: &Results) {
    let differing = a.rows.iter().zip(&b.rows).find(|(a, b)| a != b);
    assert!(a.rows.len() == b.rows.len() && differing.is_none(), "{differing:#?}");
}

fn each_outcome_is_that_of_the_same_change_by_a_hook(folder: &TestFolder) {
    let without_ptx = &hidden(folder);
    let cases = [
        (without_ptx, "--group output", 1000),
        (without_ptx, "--group memory --buffer weight|images", 300),
        (folder, "--group output", 200),
    ];
    in_parallel(cases.into_iter(), |(folder, flags, trials)| {
        let results = inject(folder, &format!("{flags} --top-k 1 -n {trials} --strict"), "warm");
        let line = |row: &Row| {
            let (buffer, index) = row.buffer.as_ref().unwrap();
            format!("{buffer} {index} {}\n", row.flipped())
        };
        let hooks = results.folder.join("hooks");
        std::fs::write(&hooks, results.rows.iter().map(line).collect::<String>()).unwrap();
        let mut command = command_like(&folder.command(&["run"]), network(""));
        command.env("LD_LIBRARY_PATH", warpguard_testkit::root().join(".toolchain/cuda/lib"));
        let judged =
            CommandOutput::of(command.arg("hooks").stdin(std::fs::File::open(hooks).unwrap()));
        assert_eq!(judged.stdout.lines().count(), trials);
        for (row, expected) in results.rows.iter().zip(judged.success().stdout.lines()) {
            assert_eq!(
                format!("{} {}", row.outcome, row.wrong_samples.unwrap()),
                expected,
                "{row:?}"
            );
        }
        assert!(["masked", "tolerable", "sdc"].iter().all(|outcome| results.count(outcome) > 0));
        let is_parallel = count(&results, "parallel_trials") as usize > trials * 9 / 10;
        assert_eq!(is_parallel, std::ptr::eq(folder, without_ptx), "{}", results.summary);
        assert_eq!(
            (&results.summary["invalid"], count(&results, "samples")),
            (&serde_json::json!([]), 8)
        );
    });
}

/// Each feature breaks something that a slot or a shared run could wrongly rely on.
fn trials_side_by_side_end_as_they_do_alone(folder: &TestFolder) {
    let cases = [
        ("", "--shape mixed --model random --rtol 0.01"),
        ("blend", "--top-k 2"),
        ("rescale", "--top-k 1 --bit 30"),
        ("pairs", "--top-k 1 --model random"),
        ("table", "--top-k 1"),
        ("variables", "--bit 24"),
        ("unnamed", "--dtype f32 --shape tile --top-k 1 --classes 5"),
    ];
    in_parallel(cases.into_iter(), |(features, flags)| {
        let (folder, flags) = (hidden(folder), format!("--group output -n 250 {flags}"));
        let together = inject(&folder, &flags, features);
        let alone = inject(&folder, &format!("{flags} --isolate launch"), features);
        assert_same_rows(&together, &alone);
        assert!(count(&together, "parallel_trials") > 40, "{features}: {}", together.summary);
        assert_eq!((count(&alone, "parallel_trials"), alone.count("unresolved")), (0, 0));
    });
}

fn the_real_program_gives_the_same_outcomes(folder: &TestFolder) {
    let (folder, trials) = (hidden(folder), folder.process_trials(20));
    let cases = ["--group output --shape warp", "--group memory --faults 3", "--group gp"];
    in_parallel(cases.into_iter(), |flags| {
        let flags = format!("{flags} --top-k 1 -n {trials}");
        let replayed = inject(&folder, &flags, "ptx");
        replayed.assert_same_outcomes(&inject(
            &folder,
            &format!("{flags} --isolate process"),
            "ptx",
        ));
        let recording = path_string(replayed.folder.join("recording.wgr"));
        let row = &replayed.rows[0];
        let (_, summary) = folder.run(&format!("--top-k 1 --fault {}", row.id), &[&recording]);
        assert_eq!(summary["fault"]["outcome"], row.outcome);
    });
}

fn faults_in_instructions_go_on_only_in_floats(folder: &TestFolder) {
    let folder = hidden(folder);
    let floats = inject(&folder, "--group fp32 -n 60", "ptx");
    assert!(floats.count("sdc") > 20 && floats.count("unresolved") == 0, "{}", floats.summary);
    let integers = inject(&folder, "--group int -n 60", "ptx");
    let stopped: Vec<_> = integers.rows.iter().filter(|row| row.outcome == "unresolved").collect();
    assert!(stopped.len() > 5 && stopped[0].reason.as_ref().unwrap().contains("`gather`"));
    let indices = inject(&folder, "--group output --buffer order -n 20", "indices");
    assert_eq!(indices.count("unresolved"), 20);
    // Only the classifier's output has no black box after it.
    let unnamed = inject(&folder, "--group output -n 60", "unnamed");
    let is_last = |row: &Row| row.layer.as_deref() == Some("classifier");
    assert!(unnamed.rows.iter().all(|row| is_last(row) != (row.outcome == "unresolved")));
}

fn a_trial_may_have_several_faults(folder: &TestFolder) {
    let folder = hidden(folder);
    for flags in [
        "--group output --faults 4",
        "--group memory --buffer weight --bit-error-rate 1e-6,1e-4,1e-2",
    ] {
        let flags = format!("{flags} --top-k 1 -n 90");
        let results = inject(&folder, &flags, "");
        assert_same_rows(&results, &inject(&folder, &format!("{flags} --isolate launch"), ""));
        assert_eq!((count(&results, "parallel_trials"), results.count("not_activated")), (90, 0));
        if flags.contains("rate") {
            let report = folder
                .warpguard(&["report", "--json", &path_string(results.folder)])
                .success()
                .json();
            let rates = report["rates"][0]["by_bit_error_rate"].as_array().unwrap();
            let accuracy = |at: usize| rates[at]["accuracy"]["estimate"].as_f64().unwrap();
            // The weights have 43,520 bits.
            assert!(
                accuracy(0) > 0.95 && accuracy(1) < accuracy(0) && accuracy(2) < 0.4,
                "{report}"
            );
        }
    }
}

fn protection_corrects_faults_in_data(folder: &TestFolder) {
    let without_ptx = &hidden(folder);
    let cases = [
        (without_ptx, "dmr", "variables ptx", "corrected"),
        (without_ptx, "tmr", "table", "corrected"),
        (without_ptx, "dmr --retries 0", "", "detected"),
        (folder, "dmr", "", "corrected"),
    ];
    let outputs = cases.into_iter().map(|case| ("output --buffer :", case));
    let weights = ["dmr", "tmr"].map(|protect| {
        ("memory --buffer weight --bit 30", (without_ptx, protect, "", "corrected"))
    });
    in_parallel(outputs.chain(weights), |(faults, (folder, protect, features, outcome))| {
        let results =
            inject(folder, &format!("--group {faults} -n 40 --protect {protect}"), features);
        assert!(results.count(outcome) > 5, "{protect}: {}", results.summary);
        assert_eq!(
            results.count(outcome) + results.count("masked"),
            40,
            "{protect}: {}",
            results.summary
        );
        assert!(results.rows.iter().any(|row| row.id.contains(".r1.")));
    });
}

fn harden_chooses_among_layers_and_its_plan_runs(folder: &TestFolder) {
    let (folder, program) = (hidden(folder), network(""));
    let flags = "harden --json --out out --group output --bit 30 --top-k 1 --target 30% -n 200 --";
    let summary =
        folder.warpguard(&[&words(flags)[..], &[&program, "warm"]].concat()).success().json();
    let protected = summary["protected"].as_array().unwrap();
    assert!(
        (1..11).contains(&protected.len()) && summary["removed"]["low"].as_f64() > Some(0.3),
        "{summary}"
    );
    let after =
        crate::support::rows(&folder.path("out").join(summary["after"].as_str().unwrap())).unwrap();
    let is_protected = |row: &Row| protected.contains(&row.layer.clone().into());
    assert!(
        after.iter().all(|row| row.outcome != if is_protected(row) { "sdc" } else { "corrected" })
    );

    let (output, run) = folder.run("--plan out/plan.toml --plant 0", &["--", &program, "warm"]);
    assert_eq!(output.success().stdout, folder.run("", &["--", &program]).0.stdout);
    assert_eq!([&run["protected_launches"], &run["corrected"]], [protected.len(), 1]);
}

#[test]
fn a_layer_of_a_plan_includes_those_within_it() {
    let folder = hidden(&TestFolder::new("cpu"));
    let sample =
        std::fs::read_to_string(warpguard_testkit::root().join("tests/samples/v2/plan.toml"))
            .unwrap();
    let run = |plan: String| {
        folder.write("plan.toml", plan);
        folder.run("--plan plan.toml", &["--", &network("")])
    };
    let (output, summary) = run(sample.clone());
    assert_eq!(
        (output.success().stdout.lines().count(), &summary["protected_launches"]),
        (8, &3.into())
    );
    run(sample.replace("block1", "block9")).0.assert_exit(3, &["`block9`", "name_layers"]);
    run(sample.replace("name = \"\"", "name = \"other\""))
        .0
        .assert_exit(3, &["no range that the plan names"]);
}

/// This must never run on a GPU.
#[test]
fn a_trial_that_ends_the_context_is_a_crash_and_the_campaign_goes_on() {
    let folder = || {
        TestFolder::new("cpu")
            .with(&[("WARPGUARD_BLACK_BOX", "dense"), ("WARPGUARD_WAIT_LIMIT", "0.3")])
    };
    let flags = "--group output --range relu2 --bit 30 -n 12";
    in_parallel(["crash", "hang"].into_iter(), |outcome| {
        let results = inject(&folder(), flags, outcome);
        let is_huge = |row: &Row| f32::from_bits(row.after.unwrap() as u32) > 1e6;
        assert!(
            results.rows.iter().all(|row| is_huge(row) == (row.outcome == outcome)),
            "{:#?}",
            results.rows
        );
        assert!((1..12).contains(&results.count(outcome)));
    });
    let wild =
        inject(&folder(), "--group output --buffer order --bit 29 --unguarded -n 3", "indices");
    assert_eq!(wild.count("crash"), 3);
}

#[test]
fn faults_are_aimed_and_counted_by_name() {
    let folder = hidden(&TestFolder::new("cpu"));
    let results = inject(&folder, "--group output --range ^block[13]$ --buffer ^dense -n 50", "");
    let layers = results.summary["layers"].as_array().unwrap();
    let names: Vec<_> = layers
        .iter()
        .map(|layer| (layer["name"].as_str().unwrap(), layer["sites"].as_u64().unwrap()))
        .collect();
    assert_eq!(names, [("dense1", 128), ("dense3", 128)]);
    let hit =
        |row: &Row| format!("{} {}", row.layer.as_ref().unwrap(), row.buffer.as_ref().unwrap().0);
    assert_eq!(
        BTreeSet::from_iter(results.rows.iter().map(hit)),
        ["dense1 dense1:out".into(), "dense3 dense3:out".into()].into()
    );

    let other = inject(&folder, "--group gp -n 5", "ptx");
    folder
        .warpguard(&["report", &path_string(results.folder), &path_string(other.folder)])
        .success();
    let report = std::fs::read_to_string(folder.path("report.html")).unwrap();
    for part in ["SDC rate by layer", "dense3:out", "SDC rate by bit", "at two levels"] {
        assert!(report.contains(part), "{part}");
    }
}

#[test]
fn a_timing_loop_of_black_boxes_does_not_lower_the_gated_rate() {
    let folder = hidden(&TestFolder::new("cpu"));
    let results = inject(
        &folder,
        "--group output --range dense4 --model random --dtype f32 -n 200",
        "repeated unnamed",
    );
    assert_eq!(count(&results, "sites"), 10 * 128);
    let rate = |key: &str| results.summary[key]["estimate"].as_f64().unwrap();
    assert!(rate("sdc_rate") < 0.1 && rate("sdc_rate_read") > 0.5, "{}", results.summary);
}

#[test]
fn a_metric_judges_in_place_of_a_tolerance() {
    let folder = hidden(&TestFolder::new("cpu"));
    let command =
        format!("python3 {}", warpguard_testkit::root().join("tests/programs/metric.py").display());
    for isolate in ["auto", "launch"] {
        let flags = format!("--group output --isolate {isolate} -n 150");
        let judged = folder.inject(&flags, &["--metric", &command, "--", &network("")]);
        judged.assert_same_outcomes(&inject(&folder, &format!("{flags} --atol 0.05"), ""));
        assert!(judged.count("sdc") > 5 && judged.count("tolerable") > 5);
    }
    refusal(&folder, "--group output --metric false", "").assert_exit(2, &["without an answer"]);
}

#[test]
fn what_can_not_be_done_is_refused_with_the_remedy() {
    let folder = hidden(&TestFolder::new("cpu"));
    let cases = [
        ("", "", 3, "--group output"),
        ("--buffer weight", "", 2, "--group memory for weights"),
        ("--group output --buffer weight", "", 2, "For weights, give --group memory"),
        ("--group output --range conv", "", 2, "block0, dense0"),
        ("--group output --range (", "", 2, "--range: "),
        ("--group output --top-k 5", "", 2, "any row of 5 scores"),
        ("--group output --top-k 1 --classes 5", "unnamed", 2, "--dtype"),
        ("--group output --top-k 1 --dtype f32", "unnamed", 2, "--classes"),
        ("--group output --top-k 1 --rtol 0.1", "", 2, "only one of"),
        ("--group output --bit-error-rate 1", "", 2, "below 1"),
        ("--group output --faults 9999999", "", 2, "lower --faults"),
        ("--group output --bit-error-rate 0.1,0.2 --max-sdc 5%", "", 2, "give one"),
        ("--group output --buffer ^dense --max-sdc 90%", "", 3, "which --buffer leaves out"),
        ("--group memory --buffer weight --protect dmr --kernel relu", "", 2, "all launches"),
        ("--group output", "bad_mark", 3, "`many` is no shape"),
    ];
    in_parallel(cases.into_iter(), |(flags, features, code, part)| {
        refusal(&folder, flags, features).assert_exit(code, &[part]);
    });
}

#[test]
fn a_folder_is_not_resumed_with_other_faults_or_with_a_metric() {
    let (folder, program) = (hidden(&TestFolder::new("cpu")), network(""));
    let run = |flags: &str| {
        folder.warpguard(&words(&format!(
            "inject --group output -n 5 --out out {flags} -- {program}"
        )))
    };
    run("--top-k 1").success();
    for flag in [
        "--bit-error-rate 0.1",
        "--faults 2",
        "--shape run",
        "--buffer relu",
        "--range block",
        "--classes 5",
    ] {
        run(&format!("--top-k 1 {flag}")).assert_exit(2, &[&format!("no {}", words(flag)[0])]);
    }
    std::fs::remove_dir_all(folder.path("out")).unwrap();
    let metric = format!(
        "--metric {}",
        warpguard_testkit::root().join("tests/programs/metric.py").display()
    );
    run(&metric).success();
    run(&metric).assert_exit(2, &["a metric, which may have changed"]);
}

#[test]
fn a_captured_kernel_has_no_layer_and_names_no_output() {
    let (folder, program) =
        (hidden(&TestFolder::new("cpu")), portable_program("tests/programs/captured_layer.cu"));
    let plan = |name, protect| format!("[[layer]]\nname = '{name}'\nprotect = '{protect}'\n");
    folder
        .write("plan.toml", format!("version = 2\n{}{}", plan("second", "dmr"), plan("", "none")));
    folder.run("--plan plan.toml", &["--", &program]).0.assert_exit(3, &["`second` is captured"]);
    let rows = folder.inject("--group output --launch 0 -n 20", &["--", &program]).rows;
    assert!(rows.iter().all(|row| row.buffer.as_ref().unwrap().0 == "first"));
}
