//! Hashes, snapshots and digests of memory. This is the definition; each device has a fast version.
//!
//! A hash is a wrapping sum over 8-byte words, so threads can compute it in any order, and the
//! digest of a whole memory can be updated from the words that changed.

/// What [`Device::reconcile`](crate::Device::reconcile) does with each dirty page.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reconcile {
    /// Adds the page's [`difference`] from its snapshot to the `u64` at the address `sum`.
    Measure { sum: u64 },
    /// As `Measure`; then copies the page to its snapshot and clears its mark.
    Commit { sum: u64 },
    /// Copies the snapshot over the page and clears its mark.
    Restore,
}

/// One word's term in a hash. For a fixed position it is a bijection (the finaliser of SplitMix64).
/// So changing one word always changes the sum, and any other change goes unseen with a chance of
/// 2^-64.
pub const fn mix(position: u64, word: u64) -> u64 {
    let z = word ^ position.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// The sum of `mix(i, word i)` over little-endian words, the last one padded with zeros.
pub fn hash(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let words = words.iter().chain((!rest.is_empty()).then_some(&last));
    words.zip(0..).fold(0, |sum, (word, i)| sum.wrapping_add(mix(i, u64::from_le_bytes(*word))))
}

/// The sum of `mix(a, now) - mix(a, before)` over the words of a page, where `a` is the word's
/// address.
pub fn difference(address: u64, now: &[u8], before: &[u8]) -> u64 {
    let words = now.as_chunks::<8>().0.iter().zip(before.as_chunks::<8>().0);
    let changed = words.zip((address..).step_by(8)).filter(|((now, before), _)| now != before);
    changed.fold(0, |sum, ((now, before), at)| {
        sum.wrapping_add(mix(at, u64::from_le_bytes(*now)))
            .wrapping_sub(mix(at, u64::from_le_bytes(*before)))
    })
}

/// Combines the hashes of consecutive pages into one.
pub fn combine(hashes: &[u64]) -> u64 {
    hashes.iter().zip(0..).fold(0, |sum, (hash, i)| sum.wrapping_add(mix(i, *hash)))
}
