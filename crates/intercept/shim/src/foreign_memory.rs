//! The device memory that the program has mapped itself, or imported from another process.
//!
//! Under a supervisor, the driver is asked about each pointer. A plain run has no time for that,
//! and no arena to tell pointers by, so it looks them up in this list.

use crate::locks::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The end of each range, by its start.
static RANGES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
static ANY: AtomicBool = AtomicBool::new(false);

static MAY_EXIST: AtomicBool = AtomicBool::new(false);

/// Whether kernels may be able to reach any device memory that warpguard has not allocated, in this
/// list or not.
pub fn may_exist() -> bool {
    any() || MAY_EXIST.load(Relaxed)
}

/// Notes that the driver has given the program such memory, at addresses that aren't listed here.
pub fn note_unlisted() {
    MAY_EXIST.store(true, Relaxed);
}

/// Whether the program has ever had such memory.
pub fn any() -> bool {
    ANY.load(Relaxed)
}

/// Whether any 64-bit word of a launch's parameters points into such memory.
pub fn points_into(params: &[u8]) -> bool {
    let ranges = lock(&RANGES);
    let inside = |word: u64| ranges.range(..=word).next_back().is_some_and(|(_, &end)| word < end);
    params.as_chunks().0.iter().copied().map(u64::from_le_bytes).any(inside)
}

pub fn add(address: u64, len: u64) {
    lock(&RANGES).insert(address, address.saturating_add(len));
    ANY.store(true, Relaxed);
}

/// Forgets the ranges that start within these bytes.
pub fn remove(address: u64, len: u64) {
    lock(&RANGES).retain(|start, _| !(address..address.saturating_add(len)).contains(start));
}
