//! A short, seeded run of each target, and the inputs that have failed before.

use warpguard_fuzz::{TARGETS, Target, mutate};
use warpguard_testkit::root;

const MUTATIONS: usize = 400;

#[test]
fn changed_samples_are_accepted_or_refused_and_never_cause_a_panic() {
    for Target { name, seeds, check } in TARGETS {
        let seeds = seeds();
        assert!(seeds.iter().any(|seed| check(seed)), "{name}: no seed gets through");
        let changed = |at: usize| mutate(&seeds[at % seeds.len()], at as u64);
        let accepted = (0..MUTATIONS).filter(|at| check(&changed(*at))).count();
        assert!((1..MUTATIONS).contains(&accepted), "{name}: {accepted} are accepted");
    }
}

#[test]
fn inputs_that_have_failed_cause_no_panic() {
    let mut replayed = 0;
    for Target { name, check, .. } in TARGETS {
        let folder = root().join("crates/support/fuzz/found").join(name);
        for file in folder.read_dir().into_iter().flatten() {
            check(&std::fs::read(file.unwrap().path()).unwrap());
            replayed += 1;
        }
    }
    assert!(replayed > 0);
}
