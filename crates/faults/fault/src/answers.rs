//! Lets the real program run a trial with no kernel: a replay has found what its host reads.
//!
//! That holds only while the program makes exactly the recorded calls, with the recorded data. So each
//! call is compared by a hash, and a program that departs from them is run again on the device.

use crate::{Fired, Halted};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::hash::Hasher;
use std::ops::Range;
use std::path::PathBuf;
use twox_hash::XxHash3_64;
use warpguard_device::LaunchShape;
use warpguard_recording::Op;

/// The failure with which a trial ends if its answers no longer hold.
pub const NEEDS_DEVICE: &str = "it makes other device calls than the recorded ones";

/// What a replay with the fault has given.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Answers {
    pub fired: Option<Fired>,
    /// The launch that the sandbox has stopped, if any.
    pub halted: Option<(u64, Halted)>,
    /// For each read that differs from the fault-free one, its index and where `file` has its data.
    pub reads: BTreeMap<usize, u64>,
    pub file: PathBuf,
}

/// The hash of a change that the host makes to memory; `None` for any other operation.
pub fn hash_of_change(op: &Op<&[u8]>) -> Option<u64> {
    let (words, data) = match *op {
        Op::Alloc { address, size } => ([0, address, size, 0], &[][..]),
        Op::Free { address } => ([1, address, 0, 0], &[][..]),
        Op::Write { address, data } => ([2, address, 0, 0], data),
        Op::Fill { address, len, pattern } => ([3, address, len, pattern.into()], &[][..]),
        Op::Copy { to, from, len } => ([4, to, from, len], &[][..]),
        _ => return None,
    };
    Some(XxHash3_64::oneshot_with_seed(
        XxHash3_64::oneshot(words.map(u64::to_le_bytes).as_flattened()),
        data,
    ))
}

/// The hash of a launch's arguments, of which the kernel reads the ranges in `used`.
pub fn hash_of_launch(shape: &LaunchShape, params: &[u8], used: &[Range<usize>]) -> u64 {
    let mut hash = XxHash3_64::with_seed(shape.shared.into());
    used.iter().filter_map(|range| params.get(range.clone())).for_each(|bytes| hash.write(bytes));
    hash.finish()
}

pub fn hash_of_read(address: u64, len: u64) -> u64 {
    XxHash3_64::oneshot([address, len].map(u64::to_le_bytes).as_flattened())
}
