//! Pointers to registered memory in a checkpoint, which lies elsewhere in the run that loads it.

use std::borrow::Cow;
use std::collections::HashSet;
use warpguard_device::Alias;
use warpguard_runtime::Stop;

/// The pointers to registered memory that the host has given to the device, as addresses in the arena.
#[derive(Default)]
pub struct GivenPointers(HashSet<u64>);

fn words(data: &[u8]) -> impl Iterator<Item = u64> {
    data.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

impl GivenPointers {
    /// Takes note of an upload, or of a launch's parameters.
    pub fn note(&mut self, aliases: &[Alias], data: &[u8]) {
        for alias in aliases {
            self.0.extend(words(data).filter_map(|word| alias.in_arena(word)));
        }
    }

    /// `data`, which was saved with the aliases `then`, with its pointers as they are `now`. A word that only
    /// looks like a pointer may be a number, so one that the host never gave is refused.
    pub fn update<'a>(
        &self,
        then: &[Alias],
        now: &[Alias],
        data: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, Stop> {
        let mut result = Cow::Borrowed(data);
        for old in then.iter().filter(|alias| !now.contains(alias)) {
            // The program may have unregistered it since.
            let Some(new) = now.iter().find(|alias| alias.copy == old.copy) else { continue };
            for (index, word) in words(data).enumerate() {
                let Some(address) = old.in_arena(word) else { continue };
                if !self.0.contains(&address) {
                    return Err(computed());
                }
                let pointer = new.host + (address - new.copy);
                result.to_mut()[8 * index..][..8].copy_from_slice(&pointer.to_le_bytes());
            }
        }
        Ok(result)
    }
}

fn computed() -> Stop {
    Stop::Refused(
        "the checkpoint holds a pointer to registered memory that a kernel has computed, and that \
         memory lies elsewhere in this run. The checkpoint is kept; take the memory from cudaHostAlloc"
            .into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pointers_that_the_host_gave_are_moved() {
        let [then, now] = [0x5000, 0x7000].map(|host| [Alias { host, len: 64, copy: 0x100 }]);
        let bytes = |words: [u64; 2]| words.map(u64::to_le_bytes).concat();
        let mut given = GivenPointers::default();
        given.note(&now, &bytes([0x7008, 9]));
        assert_eq!(given.update(&then, &now, &bytes([3, 0x5008])).unwrap(), bytes([3, 0x7008]));
        assert!(given.update(&then, &now, &bytes([3, 0x5010])).is_err());
        assert_eq!(given.update(&then, &then, &bytes([3, 0x5010])).unwrap(), bytes([3, 0x5010]));
    }
}
