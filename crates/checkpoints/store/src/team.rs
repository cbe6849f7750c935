//! The processes that write a checkpoint together.

use crate::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Collective operations, as in MPI. All members make each call in the same order, except
/// [`exchange`](Team::exchange). No call can fail: the loss of a member ends them all.
pub trait Team: Send {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Replaces each value by the largest that any member has at the same index.
    fn all_reduce_max(&self, values: &mut [u64]);
    /// Fills `all` with every member's bytes, in the order of their ranks. `mine` has the same
    /// length on all members.
    fn gather_bytes(&self, mine: &[u8], all: &mut [u8]);
    /// Overwrites `bytes` with those of the member `root`.
    fn broadcast_bytes(&self, root: usize, bytes: &mut [u8]);
    /// Does all these sends and receives at once, each with the given peer. Messages between two
    /// members match in their order, and a member may be its own peer.
    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]);
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("messages have only plain fields")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    serde_json::from_slice(bytes).expect("all members run the same code")
}

impl dyn Team + '_ {
    /// Pads JSON with spaces to the length of the longest member's.
    fn pad_to_longest(&self, bytes: &mut Vec<u8>) {
        let mut len = [bytes.len() as u64];
        self.all_reduce_max(&mut len);
        bytes.resize(len[0] as usize, b' ');
    }

    /// Every member's value, in the order of their ranks.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        let mut mine = encode(value);
        self.pad_to_longest(&mut mine);
        let mut all = vec![0; mine.len() * self.size()];
        self.gather_bytes(&mine, &mut all);
        all.chunks(mine.len()).map(decode).collect()
    }

    /// Gives all members the value that `root` makes. Only `root` calls `make`.
    pub fn broadcast<T: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        make: impl FnOnce() -> T,
    ) -> T {
        let mut bytes = if self.rank() == root { encode(&make()) } else { Vec::new() };
        self.pad_to_longest(&mut bytes);
        self.broadcast_bytes(root, &mut bytes);
        decode(&bytes)
    }

    /// Makes a failure on any member fail on all, with the error of the lowest rank.
    pub fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let mut failed = [if result.is_err() { (self.size() - self.rank()) as u64 } else { 0 }];
        self.all_reduce_max(&mut failed);
        if failed == [0] {
            return result;
        }
        let error = self.broadcast(self.size() - failed[0] as usize, || result.err());
        Err(error.expect("that member has failed"))
    }

    pub fn barrier(&self) {
        self.all_reduce_max(&mut [0]);
    }

    pub fn send(&self, to: usize, value: &impl Serialize) {
        let bytes = encode(value);
        self.exchange(&[(to, &(bytes.len() as u64).to_le_bytes()), (to, &bytes)], &mut []);
    }

    pub fn receive<T: DeserializeOwned>(&self, from: usize) -> T {
        let mut len = [0; 8];
        self.exchange(&[], &mut [(from, &mut len)]);
        let mut bytes = vec![0; u64::from_le_bytes(len) as usize];
        self.exchange(&[], &mut [(from, &mut bytes)]);
        decode(&bytes)
    }
}

/// A team of one.
pub struct Alone;

impl Team for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_reduce_max(&self, _values: &mut [u64]) {}

    fn gather_bytes(&self, mine: &[u8], all: &mut [u8]) {
        all.copy_from_slice(mine);
    }

    fn broadcast_bytes(&self, _root: usize, _bytes: &mut [u8]) {}

    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]) {
        receives.iter_mut().zip(sends).for_each(|(to, from)| to.1.copy_from_slice(from.1));
    }
}
