//! The modelled GPU, and what a launch asks of it.

use crate::Policy;
use serde::Serialize;

const WARP: u64 = 32;
/// A warp's registers are handed out in pieces of this size.
const REGISTER_GRANULE: u64 = 256;

/// All numbers are above 0, but for the three times; and it has at least two SMs.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Gpu {
    pub name: String,
    pub sms: u32,
    /// What one SM holds.
    pub threads: u64,
    pub registers: u64,
    pub shared_bytes: u64,
    pub blocks: u64,
    /// The lanes of one SM that compute in each cycle.
    pub cores: u64,
    pub clock_mhz: f64,
    pub bandwidth_gb_s: f64,
    /// From one instruction of a warp to its next, on an SM that is otherwise idle.
    pub instruction_cycles: f64,
    /// What any block takes, and what the host takes for each launch.
    pub block_us: f64,
    pub launch_us: f64,
    /// What a block takes to find its place under `half` and `srrs`; 0 where hardware places it.
    pub claim_us: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Launch {
    pub kernel: String,
    pub blocks: u64,
    /// Of one block; `registers` are those of one thread.
    pub threads: u64,
    pub registers: u64,
    pub shared_bytes: u64,
    /// What the warps of one block issue together, and the bytes that it moves to or from memory.
    pub instructions: f64,
    pub bytes: f64,
    /// The program's blocks that one of its own does in turn.
    pub rounds: f64,
    /// Its blocks can be split into smaller ones.
    pub divisible: bool,
    /// The host first waits for all earlier launches, as it does for a copy.
    pub waits: bool,
}

/// Threads, registers, bytes of shared memory and blocks.
pub type Room = [u64; 4];

impl Gpu {
    pub(crate) fn room(&self) -> Room {
        [self.threads, self.registers, self.shared_bytes, self.blocks]
    }

    /// The blocks of a launch that an SM holds at once.
    pub fn resident(&self, launch: &Launch) -> u64 {
        let each = self.room().into_iter().zip(launch.needs());
        each.filter_map(|(room, need)| room.checked_div(need)).min().unwrap_or(0)
    }

    /// The time of a block that has an SM to itself, and the share of that SM that it then uses.
    /// Each SM has an equal part of the memory's bandwidth.
    pub(crate) fn pace(&self, launch: &Launch, policy: Policy) -> (f64, f64) {
        let cycle = 1e3 / self.clock_mhz;
        let issuing = launch.instructions * cycle * WARP as f64 / self.cores as f64;
        let busy = issuing.max(launch.bytes * f64::from(self.sms) / self.bandwidth_gb_s);
        let chain = launch.instructions / launch.warps() as f64 * self.instruction_cycles * cycle;
        let claim = if matches!(policy, Policy::Half | Policy::Srrs) { self.claim_us } else { 0.0 };
        let alone = (1e3 * (self.block_us * launch.rounds + claim) + chain).max(busy).max(1.0);
        (alone, busy / alone)
    }
}

impl Launch {
    fn warps(&self) -> u64 {
        self.threads.div_ceil(WARP)
    }

    pub(crate) fn needs(&self) -> Room {
        let registers = (WARP * self.registers).next_multiple_of(REGISTER_GRANULE);
        [self.warps() * WARP, self.warps() * registers, self.shared_bytes, 1]
    }

    /// The same work in other blocks.
    fn recut(&self, blocks: u64, threads: u64) -> Launch {
        let scale = self.blocks as f64 / blocks as f64;
        Launch {
            blocks,
            threads,
            instructions: self.instructions * scale,
            bytes: self.bytes * scale,
            ..self.clone()
        }
    }

    /// The heavy-to-friendly protocol: divides blocks until an SM holds two, and then coarsens threads
    /// until the launch takes at most half of the device.
    pub(crate) fn reshaped(&self, gpu: &Gpu) -> Launch {
        let divided = (1..=if self.divisible { self.warps() } else { 1 }).map(|pieces| {
            let threads = self.warps().div_ceil(pieces) * WARP;
            self.recut(self.blocks * self.threads.div_ceil(threads), threads)
        });
        let own =
            divided.into_iter().find(|own| gpu.resident(own) >= 2).unwrap_or_else(|| self.clone());
        let half = (gpu.resident(&own) * u64::from(gpu.sms) / 2).max(1);
        let blocks = own.blocks.div_ceil(own.blocks.div_ceil(half));
        Launch { rounds: own.blocks as f64 / blocks as f64, ..own.recut(blocks, own.threads) }
    }
}
