//! Host memory that a program has registered, and the copy of it in the arena.

use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// A range of registered host memory. The program and its kernels use the addresses from `host` on,
/// and a kernel's accesses are redirected to `copy`. The field names are part of the format of
/// recordings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Alias {
    pub host: u64,
    pub len: u64,
    pub copy: u64,
}

impl Alias {
    /// Translates a pointer into this memory, or to its end, to the copy. `None` for any other
    /// pointer.
    pub fn in_arena(&self, pointer: u64) -> Option<u64> {
        let offset = pointer.wrapping_sub(self.host);
        (offset <= self.len).then(|| self.copy + offset)
    }

    /// `data` with each aligned pointer into registered memory, or to its end, replaced by one into the
    /// copy. The result is the same in every run, wherever the host's memory lies.
    pub fn with_arena_addresses<'a>(aliases: &[Alias], data: &'a [u8]) -> Cow<'a, [u8]> {
        let mut result = Cow::Borrowed(data);
        for alias in aliases {
            for (index, word) in data.as_chunks::<8>().0.iter().enumerate() {
                if let Some(address) = alias.in_arena(u64::from_le_bytes(*word)) {
                    result.to_mut()[8 * index..][..8].copy_from_slice(&address.to_le_bytes());
                }
            }
        }
        result
    }
}
