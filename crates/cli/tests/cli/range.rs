//! `--protect range`, on kernels that work in place and on the classifier.

use crate::support::{TestFolder, ampere_program, on_both_devices, path_string, words};
use serde_json::json;
use warpguard_testkit::{assemble, ptx, root, sample};

on_both_devices!(
    values_that_no_fault_hit_are_never_changed,
    a_second_run_starts_from_the_same_memory_and_hides_no_fault,
    slow_range_checks_remove_misclassifications,
    slow_harden_chooses_range_checks_and_their_bounds
);

/// The target that runs the digit classifier in these number formats.
fn classifier(formats: &str) -> Vec<String> {
    let start = [
        "--".into(),
        ampere_program("examples/digits/digits.cu"),
        path_string(root().join("examples/digits")),
    ];
    start.into_iter().chain(formats.split(' ').map(String::from)).collect()
}

fn borrowed(all: &[String]) -> Vec<&str> {
    all.iter().map(String::as_str).collect()
}

/// The program adds to its tiles in place, and they hold NaNs, infinities and huge values.
fn values_that_no_fault_hit_are_never_changed(folder: &TestFolder) {
    let target = ["--", &ampere_program("tests/programs/tiles.cu")];
    let plain = folder.run("", &target).0.success().stdout;
    for flags in ["", "--bound 1", "--bound 1e30 --retries 0"] {
        let (output, summary) =
            folder.run(&format!("--protect range --allow-uncovered move {flags}"), &target);
        assert_eq!(output.success().stdout, plain, "{flags}");
        assert_eq!([&summary["protected_launches"], &summary["detected"]], [40, 0]);
        assert_eq!(summary["uncovered"][0]["name"], "move");
    }
    let (clamped, summary) =
        folder.run("--protect range --bound 1000 --clamp --kernel tile", &target);
    assert!(clamped.stderr.contains("(1 clamped)"), "{}", clamped.stderr);
    assert!(clamped.success().stdout != plain && summary["detected"] == 20);
    let gemm = ampere_program("examples/gemm.cu");
    folder
        .warpguard(
            &[&words("inject --protect range --bound 1 --clamp --")[..], &[&gemm, "f16"]].concat(),
        )
        .assert_exit(3, &["has a sum of its own", "raise the bound"]);
}

fn a_second_run_starts_from_the_same_memory_and_hides_no_fault(folder: &TestFolder) {
    let program = ampere_program("tests/programs/strided.cu");
    for target in [&["--", &program][..], &["--", &program, "masked"]] {
        let (output, summary) = folder.run("--protect range", target);
        assert_eq!(
            (&*output.success().stdout, &summary["protection"][0]["repeated"]),
            ("16\n176\n", &json!(2))
        );
        // A product of 1 becomes -1, which stays within any bound, or infinite.
        let [small, large] = [15, 14].map(|bit| {
            ["", "--protect range"].map(|protect| {
                folder
                    .inject(&format!("-n 60 --group mma --launch 0 --bit {bit} {protect}"), target)
                    .count("sdc")
            })
        });
        assert!(
            small[0] > 10 && small[1] > 10 && large[0] > 10 && large[1] == 0,
            "{small:?} {large:?}"
        );
    }
}

#[test]
fn a_profile_counts_the_loads_of_tiles_and_of_copies() {
    let folder = TestFolder::new("cpu");
    let read = |target: &[&str]| {
        folder.warpguard(&[&["profile", "--json", "--"], target].concat()).success().json()["kernels"][0]["bytes_read"].clone()
    };
    // Four tiles, whose even and odd columns are loaded apart.
    assert_eq!(read(&[&ampere_program("tests/programs/strided.cu")]), 4 * 2 * 1024);
    assert_eq!(read(&[&ampere_program("examples/gemm.cu"), "f16"]), 2 * 128 * 128 * 2);
}

fn slow_range_checks_remove_misclassifications(folder: &TestFolder) {
    let target = classifier("tf32 bf16 f16");
    let target = borrowed(&target);
    assert!(folder.run("", &target).0.success().stdout.ends_with("\n235 of 256 right\n"));
    let before = folder.inject("-n 3000 --group mma", &target);
    // Without a bound a trial takes far longer, so that campaign has the first of the same faults.
    for (trials, flags, share) in
        sample(1, [(1000, "", 0.2), (3000, "--bound 50", 0.2), (3000, "--bound 50 --clamp", 0.9)])
    {
        let after =
            folder.inject(&format!("-n {trials} --group mma --protect range {flags}"), &target);
        let wrong = before.rows[..trials].iter().filter(|row| row.outcome == "sdc").count();
        assert!(wrong > trials / 150, "{wrong}");
        assert!(after.count("sdc") as f64 <= share * wrong as f64, "{flags}: {}", after.summary);
        assert_eq!(after.count("corrected") == 0, flags.contains("clamp"));
    }
    let [blocks, launches, processes] = ["auto", "launch", "process"].map(|isolation| {
        folder.inject(
            &format!(
                "-n {} --group mma --bit 14 --protect range --bound 50 --isolate {isolation}",
                folder.process_trials(24)
            ),
            &target,
        )
    });
    assert_eq!(blocks.rows, launches.rows);
    blocks.assert_same_outcomes(&processes);
}

fn slow_harden_chooses_range_checks_and_their_bounds(folder: &TestFolder) {
    let target = classifier("bf16");
    let target = borrowed(&target);
    let flags =
        words("harden --json --out h --group mma --bit 14 -n 400 --target 80% --protect range");
    let summary = folder.warpguard(&[&flags[..], &target].concat()).success().json();
    let choice = &summary["plan"][0]["choice"];
    assert!(choice["protect"] == "range" && choice["bound"].as_f64() > Some(1.0), "{choice}");
    let (output, run) = folder.run("--plan h/plan.toml --strict", &target);
    output.success();
    assert_eq!([&run["protection"][0]["bound"], &run["detected"]], [&choice["bound"], &json!(0)]);
}

#[test]
fn flags_that_conflict_with_range_checks_are_refused() {
    let folder = TestFolder::new("cpu");
    let known = folder.known_workload(&["low_byte"], "1");
    for (flags, code, part) in [
        ("range", 3, "only tensor cores"),
        ("range --scheme half", 2, "no replicas"),
        ("range --guard", 2, "need replicas"),
        ("range --clamp", 2, "--bound"),
        ("dmr --bound 3", 2, "--protect range"),
    ] {
        folder.run(&format!("--protect {flags}"), &[known]).0.assert_exit(code, &[part]);
    }
}

#[test]
fn ptxas_takes_the_checks_and_every_lowered_tile() {
    let module = warpguard_ptx::parse(&ptx("tests/programs/tiles.cu", &["-arch=sm_80"])).unwrap();
    let prepare = |name| warpguard_passes::prepare(&module, name, &Default::default()).unwrap();
    let tiles = module
        .kernels()
        .filter(|kernel| kernel.name.contains("tile"))
        .map(|kernel| prepare(&kernel.name));
    let checked = tiles.zip([true, false, false].into_iter().cycle());
    let checked = checked
        .map(|(kernel, clamp)| warpguard_passes::check_ranges(&kernel, clamp).unwrap().to_ptx());
    let text = warpguard_ptx::combine(checked.collect()).unwrap().to_string();
    assert!(text.matches(".entry").count() == 20 && !text.contains("wmma."));
    assemble(&text, "sm_90").unwrap();
}
