//! Tells whether a call is the one that an earlier run made. The hashes are part of the stored log.

use crate::moved::host_pointers;
use std::collections::HashMap;
use std::hash::Hasher;
use twox_hash::XxHash3_64;
use warpguard_device::{Alias, LaunchShape};
use warpguard_recording::Op;
use warpguard_runtime::NativeLaunch;

/// Two hashes of a call. Calls match if either hash does.
#[derive(Debug, Clone, Copy)]
pub struct Fingerprint {
    pub exact: u64,
    /// The hash with zeros in place of pointers to this process's memory, which differ from run to
    /// run.
    pub movable: u64,
}

impl Fingerprint {
    pub fn of(kind: &str, numbers: &[u64], data: &[u8]) -> Fingerprint {
        let mut exact = XxHash3_64::new();
        exact.write(kind.as_bytes());
        numbers.iter().for_each(|number| exact.write(&number.to_le_bytes()));
        let (mut movable, mut start) = (exact.clone(), 0);
        exact.write(data);
        for (index, _) in host_pointers(data) {
            movable.write(&data[start..8 * index]);
            movable.write(&[0; 8]);
            start = 8 * index + 8;
        }
        let exact = exact.finish();
        if start > 0 {
            movable.write(&data[start..]);
        }
        Fingerprint { exact, movable: if start > 0 { movable.finish() } else { exact } }
    }

    pub fn matches(self, other: Fingerprint) -> bool {
        self.exact == other.exact || self.movable == other.movable
    }
}

/// Makes the fingerprints of a run's calls. They don't depend on where its registered memory lies.
#[derive(Default)]
pub struct Fingerprints {
    /// The hash of the command line that warpguard was given for the program.
    command: u64,
    /// Those of black boxes whose parameters don't count, by the ID, the shape and the clusters.
    black_boxes: HashMap<(u32, LaunchShape, Option<[u32; 3]>), Fingerprint>,
    /// A number for each kernel, by its module and name. A kernel has an ID for each set of aliases.
    numbers: HashMap<(u32, String), u32>,
    numbers_by_id: Vec<u32>,
}

impl Fingerprints {
    pub fn new(command: &[String]) -> Fingerprints {
        let command = XxHash3_64::oneshot(command.join("\0").as_bytes());
        Fingerprints { command, ..Fingerprints::default() }
    }

    /// Some of an opaque launch's arguments can't be compared, so the command that they may come from
    /// counts too. A restart can always be given the same one. `params` are those that can.
    pub fn of_opaque(
        &mut self,
        launch: &NativeLaunch,
        cluster: Option<[u32; 3]>,
        params: &[u8],
    ) -> Fingerprint {
        let compute = || {
            let LaunchShape { grid, block, shared, .. } = launch.shape;
            let sizes = [grid.x, grid.y, grid.z, block.x, block.y, block.z, shared];
            let sizes = sizes.into_iter().chain(cluster.unwrap_or([1; 3])).map(u64::from);
            let [name, params] = [launch.code.name.as_bytes(), params].map(XxHash3_64::oneshot);
            let numbers: Vec<u64> = sizes.chain([name, self.command, params]).collect();
            Fingerprint::of("opaque", &numbers, &[])
        };
        match launch.code.black_box.filter(|_| params.is_empty()) {
            Some(usage) => *self
                .black_boxes
                .entry((usage.kernel.id, launch.shape, cluster))
                .or_insert_with(compute),
            None => compute(),
        }
    }

    /// An operation's fingerprint, and its description for messages. `None` if it isn't logged
    /// here: reads and launches have their own hooks, and a kernel counts only at its first use.
    pub fn of_operation(
        &mut self,
        op: &Op<&[u8]>,
        aliases: &[Alias],
    ) -> Option<(Fingerprint, &'static str)> {
        let of = Fingerprint::of;
        Some(match *op {
            Op::Module { ptx, .. } => (of("module", &[], ptx), "the loading of its kernels"),
            Op::Kernel { module, ref name, .. } => {
                let next = self.numbers.len() as u32;
                let number = *self.numbers.entry((module, name.clone())).or_insert(next);
                self.numbers_by_id.push(number);
                (number == next)
                    .then(|| (of("kernel", &[], name.as_bytes()), "the first use of a kernel"))?
            }
            Op::Alloc { address, size } => (of("alloc", &[address, size], &[]), "an allocation"),
            Op::Free { address } => (of("free", &[address], &[]), "the freeing of a buffer"),
            Op::Expose { address } => (of("expose", &[address], &[]), "the sharing of host memory"),
            Op::Write { address, data } => {
                let data = Alias::with_arena_addresses(aliases, data);
                (Fingerprint::of("write", &[address], &data), "a copy to the device")
            }
            Op::Fill { address, len, pattern } => {
                (of("fill", &[address, len, pattern.into()], &[]), "a memset")
            }
            Op::Copy { to, from, len } => {
                (of("copy", &[to, from, len], &[]), "a copy on the device")
            }
            _ => return None,
        })
    }

    pub fn of_launch(
        &self,
        kernel: u32,
        &LaunchShape { grid, block, shared, .. }: &LaunchShape,
        params: &[u8],
        aliases: &[Alias],
    ) -> Fingerprint {
        let kernel = self.numbers_by_id[kernel as usize];
        let numbers = [kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared];
        Fingerprint::of(
            "launch",
            &numbers.map(u64::from),
            &Alias::with_arena_addresses(aliases, params),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_of_the_host_may_differ() {
        let of = |word: u64| {
            Fingerprint::of("write", &[], [1, word, 2].map(u64::to_le_bytes).as_flattened())
        };
        let (stack, heap) = (0u8, Box::new(0u8));
        assert!(of(&raw const stack as u64).matches(of(&raw const *heap as u64)));
        for word in [7, warpguard_device::layout::ORIGIN, 0x4000 << 32] {
            assert!(of(word).matches(of(word)) && !of(word).matches(of(word + 256)));
        }
    }
}
