//! Detects buffers that the host swaps between launches, through pointers that no checkpoint holds.
//!
//! The arguments of the resumed launch would show such a swap, but that launch may not use those
//! buffers. So a checkpoint also holds the order in which every other launch site has used its
//! buffers, and the restart must continue that order.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A site that goes through more sets of pointers than this is not considered to rotate them.
const MAX_PERIOD: usize = 8;

/// The sets of pointers, as hashes, that one launch site has given to its kernel. The field names
/// are the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rotation {
    last: u64,
    /// The set that has followed each. `None` once a set has come twice in a row, or has had two successors.
    successors: Option<BTreeMap<u64, u64>>,
    /// This value comes from a checkpoint, and the site has not launched since.
    #[serde(skip, default = "is_restored")]
    is_restored: bool,
}

fn is_restored() -> bool {
    true
}

impl Rotation {
    pub fn new(pointers: u64) -> Rotation {
        Rotation { last: pointers, successors: Some(BTreeMap::new()), is_restored: false }
    }

    /// Notes a launch. Gives `false` if it is the first after a restart, and breaks an order that had always held.
    pub fn advance(&mut self, pointers: u64) -> bool {
        let last = std::mem::replace(&mut self.last, pointers);
        let is_restored = std::mem::take(&mut self.is_restored);
        let Some(successors) = &mut self.successors else { return true };
        let had_rotated = !successors.is_empty();
        let is_in_order =
            pointers != last && *successors.entry(last).or_insert(pointers) == pointers;
        if !is_in_order || successors.len() > MAX_PERIOD {
            self.successors = None;
        }
        is_in_order || !had_rotated || !is_restored
    }
}

#[cfg(test)]
mod tests {
    use super::Rotation;

    #[test]
    fn a_restart_must_keep_only_an_order_that_has_always_held() {
        for (before, after, is_accepted) in [
            (&[1, 2, 1][..], 2, true),
            (&[1, 2, 1], 1, false),
            (&[1, 2], 2, false),
            (&[1, 2, 3, 1], 3, false),
            (&[1, 1], 2, true),
            (&[1, 2, 1, 1, 2], 2, true),
        ] {
            let mut rotation = Rotation::new(before[0]);
            assert!(before[1..].iter().all(|pointers| rotation.advance(*pointers)));
            let mut restored: Rotation =
                serde_json::from_value(serde_json::to_value(rotation).unwrap()).unwrap();
            assert_eq!(restored.advance(after), is_accepted, "{before:?}, {after}");
        }
    }
}
