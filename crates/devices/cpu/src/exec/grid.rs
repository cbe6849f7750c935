//! Runs the blocks of a launch, on one thread or several.
//!
//! Blocks start in order. A worker runs one block to its end if it can, and takes on more only
//! while those that it has keep yielding, since they may be waiting for one that hasn't started.
//! If all of them are deadlocked, it [gives the first most of the time](Worker::watched_round), so
//! that this one runs out of fuel sooner.
//! For tests of placement, it can [scatter](Worker::scatter) them instead.

use super::block::{Block, WarpPool};
use super::context::Fault;
use super::float_mode::FloatMode;
use super::launch::{GridContext, LaunchBuffers};
use super::printf;
use crate::memory::Memory;
use crate::program::Program;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use warpguard_device::{Error, LaunchShape, Result, pages};

/// After this many rounds in which no resident block ends, a worker doubles its resident blocks.
const STALLED_ROUNDS: u32 = 4;
/// After this many rounds of nothing but waiting, blocks count as deadlocked. That is enough for
/// each lane of a warp to have run.
const DEADLOCK_ROUNDS: u32 = 80;
/// The time slices that one deadlocked block then gets in each round.
const DEADLOCK_TIME_SLICES: u32 = 1024;
/// The least work that is worth a thread of its own.
const MIN_WORK_PER_THREAD: Duration = Duration::from_micros(250);
/// Output beyond this much doesn't wait for a synchronisation.
const MAX_PENDING_OUTPUT: usize = 8 << 20;

/// Runs launches, and keeps their buffers and their output from one to the next.
pub struct Executor {
    /// See [`Device::reorder`](warpguard_device::Device::reorder).
    pub seed: u64,
    /// If blocks are scattered: the state of the random choices.
    scatter: Option<u64>,
    /// The first runs on the calling thread.
    workers: Vec<Worker>,
    buffers: LaunchBuffers,
    output: Vec<u8>,
}

impl Executor {
    pub fn new(threads: usize, scatter: Option<u64>) -> Executor {
        let workers = (0..threads.max(1)).map(|_| Worker::default()).collect();
        Executor {
            seed: 0,
            scatter,
            workers,
            buffers: LaunchBuffers::default(),
            output: Vec::new(),
        }
    }

    /// Writes what kernels have printed to the standard output.
    pub fn flush(&mut self) {
        warpguard_device::printf::write_stdout(&std::mem::take(&mut self.output));
    }

    /// Runs a launch on `sms`, or on all SMs if that is empty. Returns `false` if its blocks waited
    /// for more blocks than those hold, so that the others had to be started too.
    pub fn launch(
        &mut self,
        program: &mut Program,
        memory: &mut Memory,
        shape: &LaunchShape,
        params: &[u8],
        sms: &[u32],
    ) -> Result<bool> {
        let launch = &self.buffers.prepare(program, memory, shape, params, sms, self.seed)?;
        let queue = Queue { next: AtomicU64::new(0), end: AtomicU64::new(shape.grid.count()) };
        let alone = launch.program.ordered || shape.cooperative;
        let workers = if alone { &mut self.workers[..1] } else { &mut self.workers[..] };
        match &mut self.scatter {
            Some(state) => workers[0].scatter(launch, &queue, state),
            None => run(launch, &queue, workers),
        }

        let failures = workers.iter_mut().filter_map(|worker| worker.failure.take());
        let failure = failures.min_by_key(|failure| failure.turn);
        let mut printed: Vec<_> = workers.iter_mut().flat_map(|w| w.printed.drain(..)).collect();
        if !alone {
            printed.retain(|(turn, _)| failure.as_ref().is_none_or(|first| *turn <= first.turn));
            printed.sort_by_key(|(turn, _)| *turn);
        }
        self.output.extend(printed.into_iter().flat_map(|(_, text)| text));
        let had_room = !std::mem::take(&mut workers[0].lacked_room);
        let result = failure.map_or(Ok(had_room), |failure| Err(failure.report(launch)));
        if self.output.len() > MAX_PENDING_OUTPUT {
            self.flush();
        }
        result
    }
}

/// Runs all blocks. The calling thread starts alone, and spawns others once it sees that enough
/// work is left. A small launch thus pays nothing for them, and no thread outlives a launch.
fn run(launch: &GridContext, queue: &Queue, workers: &mut [Worker]) {
    let (first, others) = workers.split_first_mut().expect("there is a worker");
    if others.is_empty() {
        return first.work(launch, queue, &mut || {});
    }
    let started = Instant::now();
    let mut idle = others.iter_mut();
    let mut helpers = 0;
    thread::scope(|scope| {
        first.work(launch, queue, &mut || {
            let (done, end) = (queue.next.load(Relaxed), queue.end.load(Relaxed));
            if idle.len() == 0 || done >= end {
                return;
            }
            // The time so far and the remaining work, both in units of `MIN_WORK_PER_THREAD`. An
            // estimate from less than a tenth of a unit is too rough.
            let elapsed = started.elapsed().div_duration_f64(MIN_WORK_PER_THREAD);
            let shares = (elapsed * (end - done) as f64 / done as f64).min((end - done) as f64);
            while elapsed > 0.1
                && f64::from(helpers + 2) <= shares
                && let Some(worker) = idle.next()
            {
                // If no thread can be had, the others do its share.
                let work = move || worker.work(launch, queue, &mut || {});
                drop(thread::Builder::new().spawn_scoped(scope, work));
                helpers += 1;
            }
        });
    });
}

/// Hands out blocks by their turn, which is their position in the order of starting.
struct Queue {
    next: AtomicU64,
    /// A fault lowers this to its block's turn. Earlier blocks still run, so the fault that is
    /// reported is the same for any number of threads.
    end: AtomicU64,
}

impl Queue {
    fn take(&self) -> Option<u64> {
        Some(self.next.fetch_add(1, Relaxed)).filter(|turn| *turn < self.end.load(Relaxed))
    }
}

/// A fault, and the block in which it happened.
struct Failure {
    turn: u64,
    block: u64,
    fault: Box<Fault>,
}

impl Failure {
    fn report(self, launch: &GridContext) -> Error {
        let Fault { kind, what, line, thread, report } = *self.fault;
        printf::write_stderr(&report);
        let name = &launch.program.name;
        let block = launch.shape.grid.coordinates(self.block);
        let thread = launch.shape.block.coordinates(thread as u64);
        let message =
            format!("kernel `{name}`, PTX line {line}, block {block}, thread {thread}: {what}");
        Error::Fault { kind, message }
    }
}

/// The state of one host thread that runs blocks.
#[derive(Default)]
struct Worker {
    /// The resident blocks come first, in the order in which they started; then spare ones.
    blocks: Vec<Block>,
    warp_pool: WarpPool,
    /// What blocks have printed, with each block's turn.
    printed: Vec<(u64, Vec<u8>)>,
    failure: Option<Failure>,
    /// Blocks have waited for others that didn't fit on the launch's SMs.
    lacked_room: bool,
}

impl Worker {
    /// Runs blocks until there are no more, and calls `between` after each round.
    fn work(&mut self, launch: &GridContext, queue: &Queue, between: &mut dyn FnMut()) {
        let _mode = FloatMode::standard();
        let mut window = launch.room() as usize;
        let mut resident = 0;
        let mut wanted = if launch.shape.cooperative { window } else { 1 };
        let (mut stalls, mut waits) = (0, 0);
        loop {
            while resident < wanted
                && let Some(turn) = queue.take()
            {
                self.start(launch, resident, turn);
                resident += 1;
            }
            if resident == 0 || self.blocks[0].turn >= queue.end.load(Relaxed) {
                return;
            }
            // No other block can start, and no other worker has any.
            let has_all = resident == window || queue.next.load(Relaxed) >= queue.end.load(Relaxed);
            let left =
                if launch.program.ordered && has_all && (waits > 0 || stalls == STALLED_ROUNDS - 1)
                {
                    self.watched_round(launch, resident, &mut waits)
                } else {
                    self.round(launch, resident)
                };
            let Some(left) = left else {
                let turn = self.failure.as_ref().map_or(0, |failure| failure.turn);
                queue.end.fetch_min(turn, Relaxed);
                return;
            };
            if waits >= DEADLOCK_ROUNDS
                && resident == window
                && window < launch.order.window as usize
            {
                (window, self.lacked_room) = (launch.order.window as usize, true);
            }
            stalls = if left == resident { stalls + 1 } else { 0 };
            resident = left;
            wanted = resident.max(1);
            if stalls == STALLED_ROUNDS {
                (wanted, stalls) = ((2 * resident).min(window), 0);
            }
            between();
        }
    }

    /// Runs blocks as freely as a GPU may: each starts on any SM that has room, all that fit are
    /// resident, and any of those goes on next.
    fn scatter(&mut self, launch: &GridContext, queue: &Queue, state: &mut u64) {
        let _mode = FloatMode::standard();
        let mut below = |count: usize| {
            *state = pages::mix(0, *state);
            (*state % count as u64) as usize
        };
        let mut room: Vec<u32> =
            (0..launch.order.window as u32).map(|at| launch.sm(at.into())).collect();
        let mut resident = 0;
        loop {
            while !room.is_empty()
                && let Some(turn) = queue.take()
            {
                self.start(launch, resident, turn);
                self.blocks[resident].state.sm = room.swap_remove(below(room.len()));
                resident += 1;
            }
            let Some(at) = (resident > 0).then(|| below(resident)) else { return };
            let Some(ended) = self.advance(launch, at) else { return };
            if ended {
                room.push(self.blocks[at].state.sm);
                resident -= 1;
                self.blocks.swap(at, resident);
            }
        }
    }

    fn start(&mut self, launch: &GridContext, at: usize, turn: u64) {
        if at == self.blocks.len() {
            self.blocks.push(Block::default());
        }
        self.blocks[at].start(launch, turn);
    }

    /// Runs each resident block until it yields, and returns how many haven't ended. `None` after a
    /// fault.
    fn round(&mut self, launch: &GridContext, resident: usize) -> Option<usize> {
        let mut left = 0;
        for at in 0..resident {
            if !self.advance(launch, at)? {
                self.blocks.swap(left, at);
                left += 1;
            }
        }
        Some(left)
    }

    /// A [round](Self::round) that also detects a deadlock. `waits` counts the consecutive rounds
    /// in which all blocks only waited.
    ///
    /// A sandboxed kernel leaves a deadlock when its first thread runs out of fuel. With equal
    /// shares of time, every block would have to use up all of its fuel for that. So the first
    /// block then gets most of the time, which changes no result, since nothing else can happen in
    /// a deadlock.
    fn watched_round(
        &mut self,
        launch: &GridContext,
        resident: usize,
        waits: &mut u32,
    ) -> Option<usize> {
        self.blocks[..resident].iter_mut().for_each(|block| block.state.only_waits = true);
        for _ in 0..if *waits >= DEADLOCK_ROUNDS { DEADLOCK_TIME_SLICES } else { 0 } {
            if self.advance(launch, 0)? || !self.blocks[0].state.only_waits {
                break;
            }
        }
        let left = self.round(launch, resident);
        let blocks = self.blocks[..resident].iter_mut();
        let waiting = blocks.map(|block| std::mem::take(&mut block.state.only_waits));
        *waits = if waiting.filter(|waits| *waits).count() == resident { *waits + 1 } else { 0 };
        left
    }

    /// Runs a resident block until it yields, and says whether it has ended. `None` after a fault.
    fn advance(&mut self, launch: &GridContext, at: usize) -> Option<bool> {
        let block = &mut self.blocks[at];
        let outcome = block.run(launch, &mut self.warp_pool);
        if !block.state.output.is_empty() {
            self.printed.push((block.turn, std::mem::take(&mut block.state.output)));
        }
        let (turn, block) = (block.turn, block.state.index);
        outcome.map_err(|fault| self.failure = Some(Failure { turn, block, fault })).ok()
    }
}
