//! Keeps the usual run of the tests short. `scripts/test.sh --all` sets `WARPGUARD_ALL`, and runs everything.

use std::env;
use twox_hash::XxHash3_64;

fn runs_all() -> bool {
    env::var_os("WARPGUARD_ALL").is_some()
}

/// `count` of the items in their order, or all of them in a full run.
///
/// The choice is the same in every run. `WARPGUARD_SAMPLE`, a number, gives another.
pub fn sample<T>(count: usize, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    let items = Vec::from_iter(items);
    let seed = env::var("WARPGUARD_SAMPLE").map_or(0, |seed| seed.parse().expect("a number"));
    let mut chosen = Vec::from_iter(0..items.len());
    chosen.sort_by_key(|index| {
        XxHash3_64::oneshot_with_seed(seed, &[*index as u8, items.len() as u8])
    });
    chosen.truncate(if runs_all() { items.len() } else { count });
    items
        .into_iter()
        .enumerate()
        .filter(move |(index, _)| chosen.contains(index))
        .map(|(_, item)| item)
}

/// `full` in a full run, and otherwise `usual`.
pub fn scaled<T>(usual: T, full: T) -> T {
    if runs_all() { full } else { usual }
}
