//! Fetches scattered parts of device memory for block replay.

use warpguard_device::{Device, Result};

/// Starting a transfer costs about as much as moving this many bytes, so smaller gaps are read
/// along.
const GAP: u64 = 32 << 10;
/// The most bytes that are read in one transfer.
pub const PIECE: u64 = 4 << 20;

/// Reads the `N` bytes at each address, in few transfers. The addresses must be in ascending order.
pub fn gather<const N: usize>(
    device: &dyn Device,
    addresses: impl Iterator<Item = u64>,
) -> Result<Vec<[u8; N]>> {
    let addresses: Vec<u64> = addresses.collect();
    let (mut found, mut piece) = (Vec::with_capacity(addresses.len()), Vec::new());
    for run in addresses.chunk_by(|a, b| b - a <= GAP && a / PIECE == b / PIECE) {
        piece.resize((run[run.len() - 1] - run[0]) as usize + N, 0);
        device.read(run[0], &mut piece)?;
        let part = |address: &u64| piece[(address - run[0]) as usize..].first_chunk().copied();
        found.extend(run.iter().filter_map(part));
    }
    Ok(found)
}

pub fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}
