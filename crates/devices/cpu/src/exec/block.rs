//! Runs the warps of one block, and keeps its shared memory and barriers.

use super::context::{BlockState, Context, ExecResult, Fault, Region};
use super::launch::GridContext;
use super::registers::Registers;
use super::warp::{Arrival, Pause, Warp};
use crate::machine::{BARRIERS, LANES, SM_COUNT, first_lane, lanes};
use crate::program::Row;
use warpguard_device::FaultKind;

/// The cycles from the start of one block on an SM to the start of the next.
const CYCLES_PER_WAVE: u64 = 1 << 16;

/// A warp with its register file. It is taken from a worker's pool when it first runs and goes back
/// when it exits, so warps that run one after another use the same cache lines.
#[derive(Default)]
pub struct ResidentWarp {
    warp: Warp,
    file: Vec<Row>,
    /// The lanes that have exited or never existed.
    dead: u32,
}

// Warps are boxed because they are large, and move between lists all the time.
#[allow(clippy::vec_box)]
pub type WarpPool = Vec<Box<ResidentWarp>>;

#[derive(Default, Clone, Copy)]
struct Barrier {
    arrivals: u32,
    /// How many warps the barrier waits for. `None` means all that haven't exited.
    expected: Option<u32>,
    /// A bit for each warp that waits here.
    waiting: u32,
    /// How many of the threads that have arrived hold the reduced predicate, and how many don't.
    votes: [u32; 2],
}

#[derive(Default)]
pub struct Block {
    pub state: BlockState,
    /// The block's position in the order in which blocks start.
    pub turn: u64,
    shared: Vec<u64>,
    /// Each warp, from its first run until it exits.
    warps: Vec<Option<Box<ResidentWarp>>>,
    barriers: [Barrier; BARRIERS],
    /// A bit for each warp that hasn't exited.
    live: u32,
    /// A bit for each warp that waits at a barrier.
    waiting: u32,
}

impl Block {
    pub fn start(&mut self, launch: &GridContext, turn: u64) {
        let index = launch.order.block(turn);
        let at = launch.shape.grid.coordinates(index);
        self.turn = turn;
        self.state.index = index;
        self.state.only_waits = false;
        self.state.coordinates = [at.x, at.y, at.z];
        self.state.sm = launch.sm(index);
        self.state.clock = index / u64::from(SM_COUNT) * CYCLES_PER_WAVE;
        self.shared.clear();
        self.shared.resize(launch.shared_bytes.div_ceil(8) as usize, 0);
        self.warps.clear();
        self.warps.resize_with(launch.threads.len(), || None);
        self.barriers = Default::default();
        self.live = u32::MAX >> (LANES - launch.threads.len());
        self.waiting = 0;
    }

    /// Runs the block until it ends or a warp yields to other blocks. Returns whether it has ended.
    pub fn run(&mut self, launch: &GridContext, warp_pool: &mut WarpPool) -> ExecResult<bool> {
        let mut yielded = false;
        while self.live != 0 && !yielded {
            if self.live == self.waiting {
                return Err(self.deadlock(launch));
            }
            for &warp in &launch.order.warps {
                if (self.live & !self.waiting) >> warp & 1 == 0 {
                    continue;
                }
                match self.run_warp(launch, warp, warp_pool)? {
                    Pause::Yielded => yielded = true,
                    Pause::Arrived(arrival) => self.arrive(warp, arrival),
                    Pause::Exited => {
                        warp_pool.extend(self.warps[warp].take());
                        self.live &= !(1 << warp);
                        if self.waiting != 0 {
                            (0..BARRIERS).for_each(|barrier| self.open_if_full(barrier));
                        }
                    }
                }
            }
        }
        Ok(self.live == 0)
    }

    fn run_warp(
        &mut self,
        launch: &GridContext,
        warp: usize,
        warp_pool: &mut WarpPool,
    ) -> ExecResult<Pause> {
        let program = launch.program;
        let resident = self.warps[warp].get_or_insert_with(|| {
            let mut resident = warp_pool.pop().unwrap_or_default();
            let threads = (launch.shape.block.count() as usize - warp * LANES).min(LANES);
            resident.dead = !(u32::MAX >> (LANES - threads));
            resident.warp.reset(program, !resident.dead);
            if resident.file.len() < program.rows {
                resident.file.resize(program.rows, Row([0; LANES]));
            }
            resident
        });
        let shared_bytes = launch.shared_bytes.into();
        let mut context = Context {
            // SAFETY: the file has the program's rows, and the warp runs only its operations.
            registers: unsafe { Registers::new(&mut resident.file, &program.pool, resident.dead) },
            launch,
            block: &mut self.state,
            shared: Region::over(
                self.shared.as_mut_ptr(),
                program.first_shared.into(),
                shared_bytes,
            ),
            local: resident.warp.stacks.region(),
            warp,
        };
        let pause = resident.warp.run(&mut context);
        resident.dead = context.registers.dead;
        pause
    }

    fn arrive(&mut self, warp: usize, arrival: Arrival) {
        let barrier = &mut self.barriers[arrival.barrier];
        barrier.arrivals += 1;
        barrier.expected = arrival.threads.map(|threads| threads / LANES as u32);
        barrier.votes = [0, 1].map(|side| barrier.votes[side] + arrival.votes[side]);
        if arrival.waits {
            barrier.waiting |= 1 << warp;
            self.waiting |= 1 << warp;
        } else if let Some(resident) = &mut self.warps[warp] {
            resident.warp.release([0; 2]);
        }
        self.open_if_full(arrival.barrier);
    }

    fn open_if_full(&mut self, number: usize) {
        let barrier = self.barriers[number];
        if barrier.arrivals >= barrier.expected.unwrap_or(self.live.count_ones()) {
            for warp in lanes(barrier.waiting) {
                self.warps[warp]
                    .iter_mut()
                    .for_each(|resident| resident.warp.release(barrier.votes));
            }
            self.waiting &= !barrier.waiting;
            self.barriers[number] = Barrier::default();
        }
    }

    #[cold]
    fn deadlock(&self, launch: &GridContext) -> Box<Fault> {
        let warp = first_lane(self.waiting);
        let strand = self.warps[warp].as_ref().and_then(|resident| resident.warp.at_barrier());
        let strand = strand.expect("a waiting warp is at a barrier");
        Box::new(Fault {
            kind: FaultKind::Deadlock,
            what: "deadlock: all threads of the block wait at barriers that can't fill".into(),
            line: launch.program.code[strand.pc as usize].line,
            thread: warp * LANES + first_lane(strand.lanes),
            report: Vec::new(),
        })
    }
}
