//! The state that a running warp can reach, and the faults that stop it.

use super::launch::GridContext;
use super::registers::Registers;
use super::tensor::StagingArea;
use crate::machine::LANES;
use crate::program::{Op, Scalar, Special};
use std::sync::LazyLock;
use std::time::Instant;
use warpguard_device::{Dim3, FaultKind};

/// The cycles that pass between two reads of a clock. Time passes only there and in `nanosleep`,
/// so what a kernel reads doesn't depend on the host, or on code that a pass has added.
const CYCLES_PER_READ: u64 = 256;
/// The timer's first reading. A GPU's timer is never near 0 either.
const FIRST_TIME: u64 = 1 << 40;
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub type ExecResult<T = ()> = Result<T, Box<Fault>>;

/// An error in a kernel, which ends the launch.
pub struct Fault {
    pub kind: FaultKind,
    pub what: String,
    pub line: u32,
    /// The thread's linear index in its block.
    pub thread: usize,
    /// What CUDA would print on the standard error.
    pub report: Vec<u8>,
}

/// A range of device addresses that is contiguous in the host's memory.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    /// Where `start` lies for lane 0. It is aligned to 8 bytes.
    pub host: *mut u8,
    /// The distance from one lane's copy to the next; 0 for memory that the lanes share.
    pub stride: u64,
}

impl Region {
    pub const EMPTY: Region = Region { start: 0, len: 0, host: std::ptr::null_mut(), stride: 0 };

    /// Memory that all lanes share. `len` is at most the size of `words`.
    pub fn over(words: *mut u64, start: u64, len: u64) -> Region {
        Region { start, len, host: words.cast(), stride: 0 }
    }
}

/// What the warps of a block have in common, besides memory and barriers.
#[derive(Default)]
pub struct BlockState {
    /// The block's linear index.
    pub index: u64,
    pub coordinates: [u32; 3],
    pub sm: u32,
    /// The block's clock in cycles, which are also nanoseconds.
    pub clock: u64,
    /// What the block has printed.
    pub output: Vec<u8>,
    pub stage: StagingArea,
    /// The scheduler sets this to find out whether the block does anything but wait. Any other work
    /// clears it.
    pub only_waits: bool,
}

/// All that an operation of one warp can read and write.
pub struct Context<'a> {
    pub registers: Registers<'a>,
    pub launch: &'a GridContext<'a>,
    pub block: &'a mut BlockState,
    pub shared: Region,
    pub local: Region,
    /// The warp's index in its block.
    pub warp: usize,
}

impl Context<'_> {
    #[cold]
    pub fn fault(&self, kind: FaultKind, op: &Op, lane: usize, what: String) -> Box<Fault> {
        let thread = self.warp * LANES + lane;
        Box::new(Fault { kind, what, line: op.line, thread, report: Vec::new() })
    }

    pub fn thread(&self, lane: usize) -> Dim3 {
        self.launch.shape.block.coordinates((self.warp * LANES + lane) as u64)
    }

    pub fn scalar(&mut self, Scalar(function): &Scalar, op: &Op, on: u32) {
        let results = function(&self.registers.inputs(op), on);
        self.registers.set_values(op.outputs[0], &results, on);
    }

    pub fn special(&mut self, special: Special, op: &Op, on: u32) {
        let value = match special {
            Special::Thread(axis) => {
                let row = self.launch.threads[self.warp][usize::from(axis)];
                return self.registers.set_row(op.outputs[0], row.0, on);
            }
            Special::Block(axis) => self.block.coordinates[usize::from(axis)].into(),
            Special::Warp => self.warp as u64,
            Special::Sm => self.block.sm.into(),
            Special::ActiveMask => on.into(),
            Special::Timer => START.elapsed().as_nanos() as u64 + FIRST_TIME,
            Special::Clock => {
                self.block.clock += CYCLES_PER_READ;
                self.block.clock
            }
        };
        self.registers.fill(op.outputs[0], value, on);
    }
}
