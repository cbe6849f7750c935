//! Graphs, mappings and kernels that wait for each other. The programs check themselves against the
//! host.

use crate::black_boxes::assert_protected;
use crate::support::{
    CommandOutput, TestFolder, in_parallel, on_both_devices, portable_program, words,
};

on_both_devices!(
    each_kernel_of_a_graph_is_a_protected_launch,
    a_corruption_in_a_graph_is_corrected,
    the_kernels_of_a_graph_take_faults,
    a_restart_goes_on_inside_a_graph,
    memory_that_the_program_maps_is_protected_and_saved,
    a_kernel_that_waits_for_a_later_one_ends_with_the_cause,
);

const FEATURES: [&str; 4] = ["captured", "built", "updated", "memory"];
const LAUNCHES: u64 = 24 + 6 + 9 + 8;

fn each_kernel_of_a_graph_is_a_protected_launch(folder: &TestFolder) {
    let program = portable_program("tests/programs/graphs.cu");
    let target = [&["--", &program], &FEATURES[..]].concat();
    assert_eq!(folder.run("", &target).0.success().stdout, "ok\n");
    let hidden = folder.with_black_boxes();
    let runs = [
        (folder, "dmr"),
        (folder, "tmr --guard"),
        (folder, "dmr --scheme rmt-block-x"),
        (&hidden, "dmr"),
        (&hidden, "tmr"),
    ];
    in_parallel(runs.into_iter(), |(folder, protect)| {
        let (output, summary) = folder.run(&format!("--strict --protect {protect}"), &target);
        assert_eq!((&*output.success().stdout, &summary["launches"]), ("ok\n", &LAUNCHES.into()));
        assert_protected(&summary, 0);
        let is_whole = ["dmr", "tmr"].contains(&protect);
        assert_eq!(summary["protected_graphs"].as_u64() > Some(3), is_whole, "{summary}");
    });
}

/// The vote after the corruption also covers the earlier launches of the whole graph, which `dmr`
/// then has to run again.
fn a_corruption_in_a_graph_is_corrected(folder: &TestFolder) {
    let target = ["--", &portable_program("tests/programs/graphs.cu"), "captured"];
    for protect in ["dmr --plant 16:0", "tmr --plant 16:0"] {
        let (output, summary) = folder.run(&format!("--protect {protect}"), &target);
        assert_eq!(output.success().stdout, "ok\n");
        assert_protected(&summary, 1);
    }
}

fn the_kernels_of_a_graph_take_faults(folder: &TestFolder) {
    let target = ["--", &portable_program("tests/programs/graphs.cu"), "captured", "built"];
    let plain = folder.inject("-n 60 --strict", &target);
    assert!(plain.count("sdc") > 10 && plain.rows.iter().any(|row| row.launch >= 24));
    assert_eq!(folder.inject("-n 60 --protect tmr", &target).count("sdc"), 0);
    let row = plain.rows.iter().find(|row| row.outcome == "sdc").unwrap();
    let (output, summary) = folder.run(&format!("--fault {}", row.id), &target);
    assert!(output.stdout.starts_with("FAILED") && summary["fault"]["outcome"] == "sdc");
}

fn a_restart_goes_on_inside_a_graph(folder: &TestFolder) {
    let program = portable_program("tests/programs/graphs.cu");
    for (folder, protect) in [(folder, ""), (&folder.with_black_boxes(), "--protect dmr")] {
        let (stops, output) = folder.run_with_stops(protect, &[&program, "built", "memory"]);
        assert_eq!(output.stdout, "ok\n");
        assert!(stops >= 6, "{stops}");
    }
}

fn memory_that_the_program_maps_is_protected_and_saved(folder: &TestFolder) {
    let program = portable_program("tests/programs/mappings.cu");
    let hidden = folder.with_black_boxes();
    for (folder, protect) in
        [(folder, "dmr"), (&hidden, "dmr --plant 4"), (&hidden, "tmr --plant 4")]
    {
        let (output, summary) = folder.run(&format!("--protect {protect}"), &["--", &program]);
        assert_eq!(output.success().stdout, "ok\n");
        assert_protected(&summary, protect.contains("plant").into());
    }
    let (stops, output) = hidden.run_with_stops("", &[&program]);
    assert_eq!(output.stdout, "ok\n");
    assert!(stops >= 6, "{stops}");
}

fn a_kernel_that_waits_for_a_later_one_ends_with_the_cause(folder: &TestFolder) {
    let program = portable_program("tests/programs/waits.cu");
    let mut command = folder.command(
        &[&words("run --protect dmr --allow-uncovered consume --")[..], &[&program]].concat(),
    );
    CommandOutput::of(command.env("WARPGUARD_WAIT_LIMIT", "0.3"))
        .assert_exit(3, &["`consume`", "another stream"]);
}
