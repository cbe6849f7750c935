//! The modelled GPU, and what a launch asks of it.

use crate::SchedulerPolicy;
use serde::Serialize;

const WARP: u64 = 32;
/// A warp's registers are handed out in pieces of this size.
const REGISTER_GRANULE: u64 = 256;

/// The description of a GPU. It has at least two SMs. All numbers are above 0, except that the
/// three times in microseconds may be 0.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Gpu {
    pub name: String,
    pub sms: u32,
    /// The threads that one SM holds. The next three fields are per SM too.
    pub threads: u64,
    pub registers: u64,
    pub shared_bytes: u64,
    pub blocks: u64,
    /// The lanes of one SM that compute in each cycle.
    pub cores: u64,
    pub clock_mhz: f64,
    pub bandwidth_gb_s: f64,
    /// The cycles from one instruction of a warp to its next, on an SM that is otherwise idle.
    pub instruction_cycles: f64,
    /// The fixed time of any block.
    pub block_us: f64,
    /// The time that the host takes for each launch.
    pub launch_us: f64,
    /// The time that a block takes to find its place under `half` and `srrs`; 0 where hardware
    /// places it.
    pub claim_us: f64,
}

/// A kernel launch, reduced to its size, its resources and the amount of its work.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelledLaunch {
    pub kernel: String,
    pub blocks: u64,
    /// The threads of one block.
    pub threads: u64,
    /// The registers of one thread.
    pub registers: u64,
    pub shared_bytes: u64,
    /// The instructions that the warps of one block issue together.
    pub instructions: f64,
    /// The bytes that one block moves to or from memory.
    pub bytes: f64,
    /// How many of the program's blocks each block runs in turn. It is 1 unless the launch is
    /// reshaped.
    pub rounds: f64,
    /// Whether its blocks can be split into smaller ones.
    pub divisible: bool,
    /// Whether the host first waits for all earlier launches, as it does for a copy.
    pub waits: bool,
}

/// Threads, registers, bytes of shared memory and blocks.
pub type Resources = [u64; 4];

impl Gpu {
    pub(crate) fn sm_capacity(&self) -> Resources {
        [self.threads, self.registers, self.shared_bytes, self.blocks]
    }

    /// How many blocks of the launch an SM holds at once.
    pub fn resident(&self, launch: &ModelledLaunch) -> u64 {
        let each = self.sm_capacity().into_iter().zip(launch.needs());
        each.filter_map(|(room, need)| room.checked_div(need)).min().unwrap_or(0)
    }

    /// The time of a block that has an SM to itself, and the share of that SM that it then uses.
    /// Each SM has an equal part of the memory's bandwidth.
    pub(crate) fn block_time(
        &self,
        launch: &ModelledLaunch,
        policy: SchedulerPolicy,
    ) -> (f64, f64) {
        let cycle = 1e3 / self.clock_mhz;
        let issuing = launch.instructions * cycle * WARP as f64 / self.cores as f64;
        let busy = issuing.max(launch.bytes * f64::from(self.sms) / self.bandwidth_gb_s);
        let chain = launch.instructions / launch.warps() as f64 * self.instruction_cycles * cycle;
        let claim = if matches!(policy, SchedulerPolicy::Half | SchedulerPolicy::Srrs) {
            self.claim_us
        } else {
            0.0
        };
        let alone = (1e3 * (self.block_us * launch.rounds + claim) + chain).max(busy).max(1.0);
        (alone, busy / alone)
    }
}

impl ModelledLaunch {
    fn warps(&self) -> u64 {
        self.threads.div_ceil(WARP)
    }

    /// What one block takes of an SM.
    pub(crate) fn needs(&self) -> Resources {
        let registers = (WARP * self.registers).next_multiple_of(REGISTER_GRANULE);
        [self.warps() * WARP, self.warps() * registers, self.shared_bytes, 1]
    }

    /// The same work, divided into `blocks` blocks of `threads` threads.
    fn regrouped(&self, blocks: u64, threads: u64) -> ModelledLaunch {
        let scale = self.blocks as f64 / blocks as f64;
        ModelledLaunch {
            blocks,
            threads,
            instructions: self.instructions * scale,
            bytes: self.bytes * scale,
            ..self.clone()
        }
    }

    /// The heavy-to-friendly protocol: divides blocks until an SM holds two, and then coarsens threads
    /// until the launch takes at most half of the device.
    pub(crate) fn reshaped(&self, gpu: &Gpu) -> ModelledLaunch {
        let divided = (1..=if self.divisible { self.warps() } else { 1 }).map(|pieces| {
            let threads = self.warps().div_ceil(pieces) * WARP;
            self.regrouped(self.blocks * self.threads.div_ceil(threads), threads)
        });
        let divided = divided
            .into_iter()
            .find(|launch| gpu.resident(launch) >= 2)
            .unwrap_or_else(|| self.clone());
        let half = (gpu.resident(&divided) * u64::from(gpu.sms) / 2).max(1);
        let blocks = divided.blocks.div_ceil(divided.blocks.div_ceil(half));
        ModelledLaunch {
            rounds: divided.blocks as f64 / blocks as f64,
            ..divided.regrouped(blocks, divided.threads)
        }
    }
}
