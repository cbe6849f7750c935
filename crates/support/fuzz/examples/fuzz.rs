//! libFuzzer's entry. `scripts/fuzz.sh` builds and starts it.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};
use warpguard_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("WARPGUARD_FUZZ").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| panic!("the targets are {:?}", TARGETS.map(|target| target.name)))
});

fn corpus() -> PathBuf {
    env::var_os("WARPGUARD_CORPUS").expect("scripts/fuzz.sh names the corpus").into()
}

libfuzzer_sys::fuzz_target!(
    init: for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(corpus().join(format!("seed-{number}")), seed).expect("room in the corpus");
    },
    |input: &[u8]| {
        (TARGET.check)(input);
    }
);

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    if seed.is_multiple_of(2) {
        return libfuzzer_sys::fuzzer_mutate(data, size, most);
    }
    let changed = warpguard_fuzz::mutate(&data[..size], seed.into());
    let len = changed.len().min(most);
    data[..len].copy_from_slice(&changed[..len]);
    len
});
