//! Runs the warps of one block, and keeps its shared memory and barriers.

use super::context::{Common, Context, Fault, Outcome, Region};
use super::launch::Launch;
use super::registers::Registers;
use super::warp::{Arrival, Pause, Warp};
use crate::machine::{BARRIERS, LANES, SM_COUNT, first_lane, lanes};
use crate::program::Row;
use warpguard_device::FaultKind;

/// The cycles from the start of one block on an SM to the start of the next.
const CYCLES_PER_WAVE: u64 = 1 << 16;

/// A warp with its registers. It is taken from a worker's spares when it first runs and goes back
/// when it exits, so warps that run one after another use the same cache lines.
#[derive(Default)]
pub struct Seat {
    warp: Warp,
    file: Vec<Row>,
    dead: u32,
}

// The seats move between lists all the time, and are large.
#[allow(clippy::vec_box)]
pub type Spares = Vec<Box<Seat>>;

#[derive(Default, Clone, Copy)]
struct Barrier {
    arrivals: u32,
    /// The warps that it waits for; all that haven't exited if `None`.
    expected: Option<u32>,
    /// A bit for each warp.
    waiting: u32,
    votes: [u32; 2],
}

#[derive(Default)]
pub struct Block {
    pub common: Common,
    /// Its place in the order in which blocks start.
    pub turn: u64,
    shared: Vec<u64>,
    seats: Vec<Option<Box<Seat>>>,
    barriers: [Barrier; BARRIERS],
    /// A bit for each warp that hasn't exited, and for each that waits at a barrier.
    live: u32,
    waiting: u32,
}

impl Block {
    pub fn start(&mut self, launch: &Launch, turn: u64) {
        let index = launch.order.block(turn);
        let at = launch.shape.grid.coordinates(index);
        self.turn = turn;
        self.common.index = index;
        self.common.only_waits = false;
        self.common.coordinates = [at.x, at.y, at.z];
        self.common.sm = (index % u64::from(SM_COUNT)) as u32;
        self.common.clock = index / u64::from(SM_COUNT) * CYCLES_PER_WAVE;
        self.shared.clear();
        self.shared.resize(launch.shared_bytes.div_ceil(8) as usize, 0);
        self.seats.clear();
        self.seats.resize_with(launch.threads.len(), || None);
        self.barriers = Default::default();
        self.live = u32::MAX >> (LANES - launch.threads.len());
        self.waiting = 0;
    }

    /// Runs until the block is done, which gives true, or some warp wants other blocks to run.
    pub fn run(&mut self, launch: &Launch, spares: &mut Spares) -> Outcome<bool> {
        let mut yielded = false;
        while self.live != 0 && !yielded {
            if self.live == self.waiting {
                return Err(self.deadlock(launch));
            }
            for &warp in &launch.order.warps {
                if (self.live & !self.waiting) >> warp & 1 == 0 {
                    continue;
                }
                match self.run_warp(launch, warp, spares)? {
                    Pause::Yielded => yielded = true,
                    Pause::Arrived(arrival) => self.arrive(warp, arrival),
                    Pause::Exited => {
                        spares.extend(self.seats[warp].take());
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

    fn run_warp(&mut self, launch: &Launch, warp: usize, spares: &mut Spares) -> Outcome<Pause> {
        let program = launch.program;
        let seat = self.seats[warp].get_or_insert_with(|| {
            let mut seat = spares.pop().unwrap_or_default();
            let threads = (launch.shape.block.count() as usize - warp * LANES).min(LANES);
            seat.dead = !(u32::MAX >> (LANES - threads));
            seat.warp.reset(program, !seat.dead);
            if seat.file.len() < program.rows {
                seat.file.resize(program.rows, Row([0; LANES]));
            }
            seat
        });
        let shared_bytes = launch.shared_bytes.into();
        let mut context = Context {
            // SAFETY: the file has the program's rows, and the warp runs only its operations.
            registers: unsafe { Registers::new(&mut seat.file, &program.pool, seat.dead) },
            launch,
            block: &mut self.common,
            shared: Region::over(
                self.shared.as_mut_ptr(),
                program.first_shared.into(),
                shared_bytes,
            ),
            local: seat.warp.stacks.region(),
            warp,
        };
        let pause = seat.warp.run(&mut context);
        seat.dead = context.registers.dead;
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
        } else if let Some(seat) = &mut self.seats[warp] {
            seat.warp.release([0; 2]);
        }
        self.open_if_full(arrival.barrier);
    }

    fn open_if_full(&mut self, number: usize) {
        let barrier = self.barriers[number];
        if barrier.arrivals >= barrier.expected.unwrap_or(self.live.count_ones()) {
            for warp in lanes(barrier.waiting) {
                self.seats[warp].iter_mut().for_each(|seat| seat.warp.release(barrier.votes));
            }
            self.waiting &= !barrier.waiting;
            self.barriers[number] = Barrier::default();
        }
    }

    #[cold]
    fn deadlock(&self, launch: &Launch) -> Box<Fault> {
        let warp = first_lane(self.waiting);
        let strand = self.seats[warp].as_ref().and_then(|seat| seat.warp.at_barrier());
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
