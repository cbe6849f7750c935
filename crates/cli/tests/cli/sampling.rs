//! `--sample`, the search for a broken SM, and the self-test.

use crate::support::{TestFolder, in_parallel, on_both_devices, portable_program, words};

on_both_devices!(
    a_share_of_the_launches_is_protected,
    sampling_names_the_broken_sm_and_avoids_it,
    the_self_test_leaves_the_program_as_it_is,
);

fn a_share_of_the_launches_is_protected(folder: &TestFolder) {
    let target = [folder.known_workload(&["low_byte"; 1000], "2")];
    let (output, summary) = folder.run("--protect dmr --sample 20% --audit --strict", &target);
    assert!(output.success().stderr.contains("--sample leaves it out"));
    // The range allows six standard deviations around 200.
    let protected = summary["protected_launches"].as_u64().unwrap();
    assert!((124..=276).contains(&protected), "{summary}");
    assert_eq!(
        (&summary["audit"]["pairs"], &summary["audit"]["same_sm"]),
        (&(2 * protected).into(), &0.into())
    );
    let (output, summary) = folder.run("--protect dmr --sample 1e-15", &target);
    assert_eq!((output.code, &summary["protected_launches"]), (0, &1.into()));
    folder.run("--protect range --sample 1e-15", &target).0.assert_exit(3, &["tensor cores"]);
    folder
        .run("--protect dmr --sample 0.5 --kernel none", &target)
        .0
        .assert_exit(2, &["matches no kernel"]);
    folder.run("--protect dmr --sample 0", &target).0.assert_exit(2, &["above 0"]);
    folder.run("--sample 0.1", &target).0.assert_exit(2, &["add --protect"]);
}

fn sampling_names_the_broken_sm_and_avoids_it(folder: &TestFolder) {
    folder.write("rounds.ptx", include_str!("../kernels/rounds.ptx"));
    let launch = "[[launch]]\nkernel = 'round'\ngrid = 132\nblock = 32\nargs = ['data']\n";
    let buffers = "[buffers]\ndata = { dtype = 'u32', shape = 4224, fill = 'iota' }\n";
    folder.write(
        "rounds.toml",
        format!("ptx = 'rounds.ptx'\noutputs = ['data']\n{buffers}{}", launch.repeat(300)),
    );
    let cases = [("dmr --retries 12", "0.6"), ("tmr", "1")];
    in_parallel(cases.into_iter(), |(protect, share)| {
        let protection = format!("--protect {protect} --sample {share} --vote host");
        let faults = "-n 2 --group load --duration intermittent --active 30%";
        for row in folder.inject(&format!("{faults} {protection}"), &["rounds.toml"]).rows {
            let (output, summary) =
                folder.run(&format!("{protection} --fault {}", row.id), &["rounds.toml"]);
            let [suspect] = &summary["suspects"].as_array().expect(&output.stderr)[..] else {
                panic!("{summary}")
            };
            assert!(row.id.contains(&format!(".sm{}.", suspect["sm"])), "{}: {suspect}", row.id);
            assert!(output.stderr.contains(&format!("SM {} is suspect", suspect["sm"])));
            assert!(summary["corrected"].as_u64() > Some(5) && summary["fault"]["race"].is_null());
            assert_eq!(suspect["implicated"], suspect["mismatches"]);
            // With every launch protected, the fault meets no vote once its SM is avoided.
            assert!(share != "1" || summary["detected"] == suspect["mismatches"], "{summary}");
            assert!(share != "1" || row.outcome == "corrected", "{row:?}");
        }
    });
}

fn the_self_test_leaves_the_program_as_it_is(folder: &TestFolder) {
    assert_eq!(
        folder.warpguard(&words("doctor --json")).success().json()["self_test"]["result"],
        "passed"
    );
    let target = ["--", &portable_program("examples/wavelet.cu"), "300"];
    let plain = folder.run("", &target).0.success().stdout;
    for flags in ["dmr", "tmr --guard", "dmr --sphere outputs --scheme serial --audit"] {
        for (interval, each) in [("1h", false), ("0s", true)] {
            let (output, summary) =
                folder.run(&format!("--protect {flags} --self-test {interval}"), &target);
            assert_eq!(output.success().stdout, plain);
            assert_eq!(
                summary["self_tests"],
                if each { summary["launches"].clone() } else { 1.into() }
            );
            assert_eq!(summary["detected"], 0);
        }
    }
}
