//! Kernels that use textures and surfaces.

use crate::support::{
    CommandOutput, TestFolder, command_like, every_protection, in_parallel, on_both_devices,
    path_string, portable_program, with_checkpoint_failure, words,
};
use warpguard_testkit::{assemble, program, ptx};

on_both_devices!(
    each_form_gives_the_bits_of_the_hardware,
    slow_each_form_gives_the_bits_of_the_hardware_on_many_objects,
    a_program_with_textures_is_protected,
    slow_every_scheme_protects_a_program_with_textures,
    faults_hit_the_results_of_texture_instructions,
    slow_no_fault_in_any_form_gets_past_the_sandbox,
    a_restart_has_what_kernels_wrote_to_arrays,
);

/// What `texture_forms` prints without warpguard on an H200, for the arguments beside each.
const RECORDED: [([&str; 2], &str); 2] = [
    (["40", "64"], include_str!("../kernels/textures-hopper.txt")),
    (["120", "2048"], include_str!("../kernels/textures-hopper-many.txt")),
];

fn smoothing() -> String {
    portable_program("tests/programs/textures.cu")
}

fn check_forms(folder: &TestFolder, (arguments, expected): ([&str; 2], &str)) {
    let app = portable_program("tests/programs/texture_forms.cu");
    // A plain run on a GPU would use the hardware.
    let flags = if folder.device == "cuda" { "--strict --protect dmr" } else { "--strict" };
    let (output, _) = folder.run(flags, &[&["--", &app], &arguments[..]].concat());
    assert_eq!(output.success().stdout, expected);
    if folder.device == "cuda" {
        let mut native = command_like(&folder.command(&["run"]), &app);
        assert_eq!(CommandOutput::of(native.args(arguments)).success().stdout, expected);
    }
}

/// On the CPU device, an access or a loop that the sandbox has missed ends the campaign with an error.
fn slow_no_fault_in_any_form_gets_past_the_sandbox(folder: &TestFolder) {
    let app = portable_program("tests/programs/texture_forms.cu");
    for flags in ["--model random", "--group address", "--group pred", "--group memory"] {
        let campaign =
            |more| folder.inject(&format!("-n 1000 {flags} {more}"), &["--", &app, "2", "8"]);
        let by_blocks = campaign("");
        // On a GPU, a fault may start a race.
        if folder.device == "cpu" {
            by_blocks.assert_same_outcomes(&campaign("--isolate launch"));
        }
    }
}

fn each_form_gives_the_bits_of_the_hardware(folder: &TestFolder) {
    check_forms(folder, RECORDED[0]);
}

fn slow_each_form_gives_the_bits_of_the_hardware_on_many_objects(folder: &TestFolder) {
    check_forms(folder, RECORDED[1]);
}

fn assert_protected(folder: &TestFolder, flags: &str) {
    let (output, summary) = folder.run(flags, &["--", &smoothing()]);
    assert_eq!((output.success().stdout.as_str(), &summary["launches"]), ("ok\n", &4.into()));
}

fn a_program_with_textures_is_protected(folder: &TestFolder) {
    assert_protected(folder, "--protect tmr --guard");
    let results = folder.inject("-n 60 --protect dmr", &["--", &smoothing()]);
    assert!(results.count("sdc") == 0 && results.count("corrected") > 0);
}

fn slow_every_scheme_protects_a_program_with_textures(folder: &TestFolder) {
    in_parallel(every_protection(), |flags| assert_protected(folder, &flags));
    assert_protected(folder, "--protect dmr --sphere outputs");
}

fn faults_hit_the_results_of_texture_instructions(folder: &TestFolder) {
    let app = smoothing();
    let loads = folder.inject("-n 100 --group load", &["--", &app]);
    // In each of 4 launches, 78 threads use one result of each of two instructions, and one thread
    // loads a variable.
    assert_eq!(loads.summary["sites"], 4 * (78 * 2 + 1));
    let hits = |name: &str| loads.rows.iter().any(|row| row.instruction.as_deref() == Some(name));
    assert!(hits("tex.2d.v4.f32.f32") && hits("tex.1d.v4.s32.s32") && loads.count("sdc") > 0);
    // A fault in a handle or in a surface's coordinate ends its trial, and leaves the device alone.
    let all = folder.inject("-n 300 --model random", &["--", &app]);
    assert!(all.count("crash") > 0 && all.summary["covered"] == 1.0);
    // The words of the two arrays, whose rows are padded to 16, the biases, a copy of the image,
    // and a variable. The table of descriptors isn't among them.
    let memory = folder.inject("-n 20 --group memory", &["--", &app]);
    assert_eq!(memory.summary["sites"], 4 * (2 * 16 * 6 + 7 + 78 + 1));
}

/// Stops the program at each checkpoint, until it finishes.
fn in_many_runs(folder: &TestFolder, flags: &str, target: &[&str]) {
    let line = format!("run --checkpoint saved --every 0s {flags} --");
    let mut command = folder.command(&[&words(&line), target].concat());
    with_checkpoint_failure(&mut command, "term 1 0");
    let mut outputs = std::iter::repeat_with(|| CommandOutput::of(&mut command)).take(40);
    outputs.next().unwrap().assert_exit(75, &[]);
    assert_eq!(outputs.find(|output| output.code != 75).unwrap().success().stdout, "ok\n");
}

fn a_restart_has_what_kernels_wrote_to_arrays(folder: &TestFolder) {
    in_many_runs(folder, "", &[&smoothing()]);
}

#[test]
fn slow_ptxas_accepts_each_form_with_protection_and_faults() {
    let folder = TestFolder::new("cpu");
    folder.write("k.ptx", ptx("tests/programs/texture_forms.cu", &[]));
    let rewritten = folder.warpguard(&words("ptx k.ptx --pass inject --protect dmr")).success();
    assemble(&rewritten.stdout, "sm_90").unwrap();
}

#[test]
fn a_wrong_use_of_an_object_fails_its_launch() {
    let (folder, app) = (TestFolder::new("cpu"), smoothing());
    for way in ["1", "2", "3"] {
        let (output, _) = folder.run("", &["--", &app, way]);
        assert!(output.code != 0 && output.stdout.contains("gave 719"), "{}", output.stdout);
        assert!(output.stderr.contains("PTX line"), "{}", output.stderr);
    }
    folder.run("", &["--", &app, "native"]).0.assert_exit(3, &["tex.level"]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_drivers_arrays_stay_in_step_for_work_that_is_not_covered() {
    let folder = TestFolder::new("cuda");
    let without_ptx = ["-cudart", "shared", "-gencode=arch=compute_90,code=sm_90"];
    let without_ptx = path_string(program("tests/programs/textures.cu", &without_ptx));
    let recorded = folder.warpguard(&["record", "--out", "a.wgr", "--", &without_ptx, "native"]);
    assert_eq!(recorded.stdout, "ok\n");
    let protected = "--protect dmr --allow-uncovered .";
    assert_eq!(folder.run(protected, &["--", &smoothing(), "native"]).0.success().stdout, "ok\n");
    // A campaign fails unless its replay gives what was recorded.
    folder.inject("-n 5", &["--", &smoothing(), "native"]);
    in_many_runs(&folder, "", &[&smoothing(), "native"]);
}
