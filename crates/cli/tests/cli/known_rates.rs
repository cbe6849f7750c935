//! Kernels whose outcomes are known by reasoning; see `kernels/known.ptx`.

use crate::support::{TestFolder, on_both_devices};

on_both_devices!(
    a_load_matters_only_in_the_bits_that_are_used,
    each_format_has_its_own_sites,
    sites_are_drawn_from_executed_instructions,
    an_address_crashes_unless_it_stays_aligned_and_mapped,
    stored_data_matters_only_where_it_is_used,
    a_loop_that_misses_its_end_hangs,
    an_error_that_is_overwritten_is_masked,
);

fn a_load_matters_only_in_the_bits_that_are_used(folder: &TestFolder) {
    let workload = folder.known_workload(&["low_byte"], "1");
    for (model, rate) in
        [("bit", 8.0 / 32.0), ("two-bits", 8.0 / 31.0), ("random", 255.0 / 256.0), ("zero", 1.0)]
    {
        let results = folder.inject(&format!("-n 1500 --group load --model {model}"), &[workload]);
        results.assert_rate("sdc", rate);
        assert_eq!(results.summary["sites"], 64);
        for row in &results.rows {
            assert_eq!(row.before, row.thread.map(|thread| thread + 1));
            assert_eq!(row.instruction.as_deref(), Some("ld.global.u32"));
            assert_eq!(
                (row.outcome.as_str(), row.elements),
                if row.flipped() & 0xff == 0 { ("masked", 0) } else { ("sdc", 1) }
            );
        }
    }
    folder.inject("-n 50 --group load --bit 7", &[workload]).assert_rate("sdc", 1.0);
    folder.inject("-n 50 --group load --bit 8", &[workload]).assert_rate("masked", 1.0);
    // Five instructions compute, and three of their results are addresses of 64 bits.
    assert_eq!(folder.inject("-n 1", &[workload]).summary["sites"], 7 * 64);
    assert_eq!(folder.inject("-n 1 --group int", &[workload]).summary["sites"], 3 * 64);
    assert_eq!(folder.inject("-n 1 --bit 40", &[workload]).summary["sites"], 4 * 64);
}

fn each_format_has_its_own_sites(folder: &TestFolder) {
    let workload = folder.known_workload(&["formats"], "1");
    folder.inject("-n 1000 --group fp32", &[workload]).assert_rate("sdc", 0.5);
    folder.inject("-n 1000 --group fp16", &[workload]).assert_rate("sdc", 0.25);
    // 3.0 with its lowest bit flipped is off by 2^-22.
    folder
        .inject("-n 400 --group fp32 --bit 0 --dtype f32 --atol 3e-7", &[workload])
        .assert_rate("tolerable", 0.5);
    folder
        .inject("-n 400 --group fp32 --bit 0 --dtype f32 --atol 2e-7", &[workload])
        .assert_rate("sdc", 0.5);
}

fn sites_are_drawn_from_executed_instructions(folder: &TestFolder) {
    let results =
        folder.inject("-n 4000 --group fp64", &[folder.known_workload(&["triangle"], "[2, 3]")]);
    assert_eq!(results.summary["sites"], 2 * 64 * 65 / 2);
    results.assert_rate("masked", 1.0);
    // Blocks 2 and 3 are those with y = 1. Pearson's test over eight bins of threads, in each.
    let mut chi_square = 0.0;
    for (block, bin) in (2..4).flat_map(|block| (0..8).map(move |bin| (block, bin))) {
        let expected = 4000.0 * (bin * 8 + 1..=bin * 8 + 8).sum::<u64>() as f64 / 4160.0;
        let found = results
            .rows
            .iter()
            .filter(|row| (row.block, row.thread.unwrap() / 8) == (Some(block), bin))
            .count();
        chi_square += (found as f64 - expected).powi(2) / expected;
    }
    assert!(chi_square < 37.7, "{chi_square} is beyond the 99.9% point for 15 degrees of freedom");
}

fn an_address_crashes_unless_it_stays_aligned_and_mapped(folder: &TestFolder) {
    let results =
        folder.inject("-n 2000 --group address", &[folder.known_workload(&["low_byte"], "1")]);
    // The arena is one granule of 2^21 bytes, and the accesses are of 4.
    for row in &results.rows {
        let stays = (2..21).contains(&row.flipped().ilog2());
        assert_eq!(row.outcome, if stays { "sdc" } else { "crash" }, "{row:?}");
    }
    results.assert_rate("crash", 45.0 / 64.0);
    let jumps = folder.inject("-n 300 --group int", &[folder.known_workload(&["jump_table"], "1")]);
    assert!(jumps.rows.iter().all(|row| (row.outcome == "crash") == (row.flipped() > 1)));
}

fn stored_data_matters_only_where_it_is_used(folder: &TestFolder) {
    // Of 256 words, 64 are read for their low byte, 64 are overwritten, and 128 are output as they are.
    let results =
        folder.inject("-n 3000 --group memory", &[folder.known_workload(&["low_byte"], "1")]);
    assert_eq!(results.summary["sites"], 256);
    results.assert_rate("sdc", (64.0 / 4.0 + 128.0) / 256.0);
}

fn a_loop_that_misses_its_end_hangs(folder: &TestFolder) {
    let workload = folder.known_workload(&["countdown"], "1");
    folder.inject("-n 30 --group int --bit 0", &[workload]).assert_rate("hang", 1.0);
    for row in folder.inject("-n 60 --group pred --launch 0", &[workload]).rows {
        // Leaving early stores 2, unless another thread's 0 comes later.
        assert_eq!(row.outcome == "hang", row.before == Some(0), "{row:?}");
    }
}

fn an_error_that_is_overwritten_is_masked(folder: &TestFolder) {
    let workload = folder.known_workload(
        &["low_byte", "triangle", "triangle", "triangle", "clear", "low_byte"],
        "1",
    );
    let results = folder.inject("-n 400 --group load --bit 0 --kernel ^low_byte$", &[workload]);
    assert!(
        results
            .rows
            .iter()
            .all(|row| row.outcome == if row.launch == 0 { "masked" } else { "sdc" })
    );
    results.assert_rate("sdc", 0.5);
    folder
        .inject("-n 40 --group load --bit 0 --launch 0..5", &[workload])
        .assert_rate("masked", 1.0);
}
