//! The names of a kernel's registers and labels change no outcome, even where they are those of warpguard's own code.

use crate::support::{TestFolder, words};
use regex::{Captures, Regex};
use std::collections::{BTreeSet, HashMap};
use std::fs;
use warpguard_device::pages::mix;
use warpguard_testkit::root;

/// nvcc's names for registers.
const REGISTER: &str = r"%(?:p|rs?|rd|fd?)\d+\b";

/// Gives each register of `text` a seeded choice among `names`, and gives its labels names that look like
/// those that warpguard adds.
fn rename(text: &str, names: &BTreeSet<String>, seed: u64) -> String {
    let regex = |pattern| Regex::new(pattern).unwrap();
    let declare_each = |found: &Captures| {
        let names =
            (0..found[2].parse().unwrap()).map(|index: u32| format!("{}{index}", &found[1]));
        names.collect::<Vec<_>>().join(", ")
    };
    let text = regex(r"(%\w+)<(\d+)>").replace_all(text, declare_each);
    let (mut unused, mut chosen) = (Vec::from_iter(names.iter().cloned()), HashMap::new());
    let choose = |found: &Captures| {
        let count = chosen.len() as u64;
        let next = || match unused.len() as u64 {
            0 => format!("%other{count}"),
            left => unused.swap_remove((mix(seed, count) % left) as usize),
        };
        chosen.entry(found[0].to_owned()).or_insert_with(next).clone()
    };
    regex(REGISTER).replace_all(&text, choose).replace("$L__BB", "$L_")
}

#[test]
fn renamed_registers_give_the_same_faults_and_outcomes() {
    let folder = TestFolder::new("cpu");
    folder.copy_in(&root().join("examples/cifar10"), "");
    let original = fs::read_to_string(folder.path("cifar10.ptx")).unwrap();
    // The new names are those that the passes give to the registers that they add.
    let rewritten = folder
        .warpguard(&words("ptx cifar10.ptx --pass jobs --protect tmr --scheme half"))
        .success()
        .stdout;
    let (declaration, nvcc_register) =
        (Regex::new(r"\.reg \.\w+\s+(%\w+);").unwrap(), Regex::new(REGISTER).unwrap());
    let added = declaration.captures_iter(&rewritten).map(|found| found[1].to_owned());
    let names: BTreeSet<String> = added.filter(|name| !nvcc_register.is_match(name)).collect();
    assert!(names.len() > 20, "{names:?}");

    let campaigns = ["-n 150", "-n 40 --group address --protect dmr --scheme half --guard"];
    let run = || campaigns.map(|flags| folder.inject(flags, &["workload.toml"]));
    let expected = run();
    for seed in 0..2 {
        folder.write("cifar10.ptx", rename(&original, &names, seed));
        run()
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| found.assert_same_outcomes(expected));
    }
}
