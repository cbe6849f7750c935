//! Trials in views, and those whose calls a replay answers, end as they do in the real program.

use crate::blocks::{FAULTS, assert_same_trials};
use crate::generated::workload;
use crate::support::{Results, TestFolder, in_parallel, on_both_devices, portable_program, words};
use warpguard_testkit::{sample, scaled};

on_both_devices!(
    long_programs_agree_in_views_launches_and_processes,
    generated_kernels_agree_in_views_and_launches,
    the_examples_agree_in_views_and_launches,
    answered_trials_agree_with_those_on_the_device,
);

fn count(results: &Results, key: &str) -> usize {
    results.summary[key].as_u64().unwrap() as usize
}

fn spreading(args: &str) -> Vec<String> {
    let program = portable_program("tests/programs/spreading.cu");
    ["--", &program].into_iter().chain(words(args)).map(str::to_owned).collect()
}

fn inject(folder: &TestFolder, flags: &str, target: &[String]) -> Results {
    folder.inject(flags, &target.iter().map(String::as_str).collect::<Vec<_>>())
}

#[track_caller]
fn compare(folder: &TestFolder, flags: &str, target: &[String]) -> Results {
    let views = inject(folder, &format!("{flags} --isolate parallel"), target);
    let launches = inject(folder, &format!("{flags} --isolate launch"), target);
    assert_same_trials(folder, &views, &launches, &format!("{flags} {target:?}"));
    views
}

fn long_programs_agree_in_views_launches_and_processes(folder: &TestFolder) {
    let programs = ["stencil 48 12", "copies 32 8", "eliminate 22 21", "chase 24 12 3"];
    let faults = sample(1, FAULTS[1..].iter().copied().chain(["gp --dtype f32 --rtol 0.01"]));
    let cases =
        faults.into_iter().chain(["gp"]).flat_map(|faults| programs.map(|args| (faults, args)));
    in_parallel(cases, |(faults, args)| {
        let views = compare(folder, &format!("-n 90 --group {faults}"), &spreading(args));
        assert!(count(&views, "parallel_trials") > 45, "{faults} {args}: {}", views.summary);
        let flags = format!("-n {} --group {faults} --isolate", folder.process_trials(8));
        let [views, processes] = ["parallel", "process"]
            .map(|way| inject(folder, &format!("{flags} {way}"), &spreading(args)));
        views.assert_same_outcomes(&processes);
    });
}

#[test]
fn only_the_blocks_that_an_error_has_reached_run() {
    // An error moves by one cell in a launch, so it reaches at most 9 of the 64 blocks.
    let flags = "-n 20 --group fp32 --launch 0 --isolate parallel";
    let results = inject(&TestFolder::new("cpu"), flags, &spreading("stencil 128 11"));
    let later = count(&results, "blocks_in_views") - 20 * 64;
    assert!(
        (10 * results.count("sdc") as usize..=20 * 10 * 9).contains(&later),
        "{}",
        results.summary
    );
    assert!(results.count("sdc") > 10);
}

fn generated_kernels_agree_in_views_and_launches(folder: &TestFolder) {
    let seeds =
        std::env::var("WARPGUARD_SEEDS").map_or(scaled(6, 48), |seeds| seeds.parse().unwrap());
    in_parallel(0..seeds, |seed| {
        let flags = format!("-n 100 --group {}", FAULTS[seed as usize % FAULTS.len()]);
        let views = compare(folder, &flags, &[workload(folder, seed)]);
        assert_eq!(count(&views, "parallel_trials"), 100, "{seed}");
    });
}

fn the_examples_agree_in_views_and_launches(folder: &TestFolder) {
    for name in sample(2, ["conv2d", "matmul", "wavelet", "maxpool", "cifar10/cifar10", "bfs"]) {
        let target = ["--".into(), portable_program(&format!("examples/{name}.cu"))];
        assert!(count(&compare(folder, "-n 100", &target), "parallel_trials") > 90, "{name}");
    }
}

fn answered_trials_agree_with_those_on_the_device(folder: &TestFolder) {
    let trials = folder.process_trials(30);
    // The last program uploads what it has read, so its answers don't hold.
    let cases = [
        ("--group fp32 --rtol 0.01", "stencil 20 6 3", true),
        ("--judge program", "chase 12 6 2", true),
        ("--group fp32 --rtol 0.01 --launch 0", "stencil 20 6 3 feedback", false),
    ];
    in_parallel(cases.into_iter(), |(flags, args, is_answered)| {
        let flags = format!("-n {trials} {flags}");
        let answered = inject(folder, &flags, &spreading(args));
        answered.assert_same_outcomes(&inject(
            folder,
            &format!("{flags} --isolate process"),
            &spreading(args),
        ));
        let in_program = count(&answered, "process_trials");
        assert!(in_program > 0, "{args}");
        assert_eq!(
            count(&answered, "answered_trials"),
            if is_answered { in_program } else { 0 },
            "{args}"
        );
    });
}
