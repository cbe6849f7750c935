//! The processes that write a checkpoint together.

use crate::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// All members make each call, in one order, but for [`exchange`](Team::exchange). None can fail: the loss
/// of a member ends them all.
pub trait Team: Send {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Gives each value the largest that any member has in its place.
    fn largest(&self, values: &mut [u64]);
    /// Fills `all` with each member's `own`, which are equally long.
    fn gather_bytes(&self, own: &[u8], all: &mut [u8]);
    fn share_bytes(&self, root: usize, bytes: &mut [u8]);
    /// Does all at once. Messages between two members match in their order, and a member may be its own peer.
    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]);
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("messages have only plain fields")
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    serde_json::from_slice(bytes).expect("all members run the same code")
}

impl dyn Team + '_ {
    fn longest(&self, bytes: &mut Vec<u8>) {
        let mut len = [bytes.len() as u64];
        self.largest(&mut len);
        bytes.resize(len[0] as usize, b' ');
    }

    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Vec<T> {
        let mut own = encode(own);
        self.longest(&mut own);
        let mut all = vec![0; own.len() * self.size()];
        self.gather_bytes(&own, &mut all);
        all.chunks(own.len()).map(decode).collect()
    }

    /// Only `root` calls `make`.
    pub fn share<T: Serialize + DeserializeOwned>(
        &self,
        root: usize,
        make: impl FnOnce() -> T,
    ) -> T {
        let mut bytes = if self.rank() == root { encode(&make()) } else { Vec::new() };
        self.longest(&mut bytes);
        self.share_bytes(root, &mut bytes);
        decode(&bytes)
    }

    /// Fails on all members, with the same error, if it has failed on one.
    pub fn agree<T>(&self, own: Result<T>) -> Result<T> {
        let mut failed = [if own.is_err() { (self.size() - self.rank()) as u64 } else { 0 }];
        self.largest(&mut failed);
        if failed == [0] {
            return own;
        }
        let error = self.share(self.size() - failed[0] as usize, || own.err());
        Err(error.expect("that member has failed"))
    }

    pub fn barrier(&self) {
        self.largest(&mut [0]);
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

    fn largest(&self, _values: &mut [u64]) {}

    fn gather_bytes(&self, own: &[u8], all: &mut [u8]) {
        all.copy_from_slice(own);
    }

    fn share_bytes(&self, _root: usize, _bytes: &mut [u8]) {}

    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]) {
        receives.iter_mut().zip(sends).for_each(|(to, from)| to.1.copy_from_slice(from.1));
    }
}
